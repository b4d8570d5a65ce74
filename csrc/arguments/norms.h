// The group norm and the modulated layer norms.
#pragma once

#include "arguments/array.h"

namespace diffperf {

struct GroupNormArgs {
    Index batch, channels, positions, groups;
    bool channels_last, silu;
    double eps;
    std::uint32_t drop_threshold;
    float keep_scale;
    Array x, weight, bias, add, scale, shift, seed;
    double* stats;  // (batch, groups, 2): mean and rstd
    Array y;        // forward: the output; backward: grad_output
    Array grad_x, grad_affine, grad_add, grad_scale, grad_shift;
    // Forward only, read if y_dot is set. A null tangent counts as zero.
    Array x_dot, weight_dot, bias_dot, add_dot, scale_dot, shift_dot, y_dot;
};

struct LayerNormArgs {
    Index batch, tokens, channels;
    Array x, branch, gate, scale;  // backward: x is the tensor that was normalised
    float* stats;                  // (batch, tokens, 3): the mean as the sum of two floats, and 1/σ
    Array y, h;                    // forward: the outputs; backward: their gradients
    // Forward only.
    Array shift;
    double eps;
    Array x_dot, branch_dot, gate_dot, scale_dot, shift_dot, y_dot, h_dot;  // read if y_dot is set; null is zero
    // Backward only.
    Index tokens_per_sum;
    bool from_input;  // x is the forward pass's float32 input, and h is recomputed
    Array grad_x, grad_branch;
    float* sums;  // (2 or 3, batch, chunks, channels): partial gradients of scale, shift and gate
};

struct NormKernels {
    void (*group_norm_forward)(const GroupNormArgs&);
    void (*group_norm_backward)(const GroupNormArgs&);
    void (*layer_norm_forward)(const LayerNormArgs&);
    void (*layer_norm_backward)(const LayerNormArgs&);
};

namespace DIFFPERF_TARGET {
void group_norm_forward(const GroupNormArgs&);
void group_norm_backward(const GroupNormArgs&);
void layer_norm_forward(const LayerNormArgs&);
void layer_norm_backward(const LayerNormArgs&);
inline constexpr NormKernels kNormKernels{group_norm_forward, group_norm_backward, layer_norm_forward,
                                          layer_norm_backward};
}  // namespace DIFFPERF_TARGET

}  // namespace diffperf
