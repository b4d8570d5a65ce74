// The convolutions.
#pragma once

#include "arguments/norms.h"

namespace diffperf {

// A strided 4-D float32 tensor. For a weight, `batch` is the output channel count. `data` is null for None.
struct ImageView {
    float* data;
    Index batch, channels, height, width;
    Index sample_stride, channel_stride, row_stride, column_stride;

    __attribute__((always_inline)) ImageView slice_channels(Index first, Index count) const {
        ImageView some = *this;
        some.data += first * channel_stride, some.channels = count;
        return some;
    }
};

// Group norm and SiLU fused into the input of a 3 × 3 convolution. Its input is x and a skip connection, concatenated
// along the channels. All tensors are dense and channels-last, with a multiple of 16 channels.
struct InputNorm {
    GroupNormArgs args;  // its x, y and grad_x are unused
    ImageView x[2];
    ImageView grad_x[2], grad_addend[2];  // backward: the outputs, and optional gradients to add to them
};

// The weight is 3 × 3 or 1 × 1. An x or residual with half the height and width of y is upsampled (nearest). In the
// backward passes y is grad_output, and the gradient is written to x, or to weight and bias.
struct ConvArgs {
    ImageView x, weight, y, residual;
    float* bias;
    float scale, residual_scale;
    ImageView skip;         // forward only: concatenated to x along the channels
    const InputNorm* norm;  // optional; if set in a backward pass, only the sizes of x are read
    Index first_channel;    // offset of x in the channels of `norm`
};

struct ConvKernels {
    void (*conv_forward)(const ConvArgs&);
    void (*conv_input_gradient)(const ConvArgs&);
    void (*conv_weight_gradient)(const ConvArgs&);
};

namespace DIFFPERF_TARGET {
void conv_forward(const ConvArgs&);
void conv_input_gradient(const ConvArgs&);
void conv_weight_gradient(const ConvArgs&);
inline constexpr ConvKernels kConvKernels{conv_forward, conv_input_gradient, conv_weight_gradient};
}  // namespace DIFFPERF_TARGET

}  // namespace diffperf
