// Convolution weights, transformed and packed for `Product`.
#pragma once

#include "cpu/conv_tiles.h"

namespace diffperf::DIFFPERF_TARGET {

// The transformed weights, scaled, as [pair of points][panel of outputs][input][output].
template <class Scheme>
class Filters {
public:
    static constexpr int kPoints = Scheme::kFilterPoints * Scheme::kFilterPoints;

    Filters(const ImageView& weight, float scale)
        : inputs_(weight.channels),
          point_stride_(pad_stride(ceil_div(weight.batch, kPanel) * inputs_ * kPanel)),
          values_(kPoints * point_stride_) {
        const Index runs = ceil_div(inputs_, kPanel);
        parallel_for_queue(ceil_div(weight.batch, kPanel) * runs, kPoints * point_stride_, [&](JobQueue& jobs) {
            for (Index job; (job = jobs.take()) < jobs.count;)
                fill(weight, scale, job / runs * kPanel, job % runs * kPanel);
        });
    }

    Index size() const { return kPoints * point_stride_; }

    float* at(int point, Index first_output, Index input) const {
        return values_ + point % kPoints * point_stride_ + first_output * inputs_ + input * kPanel;
    }

private:
    void fill(const ImageView& weight, float scale, Index first_output, Index first_input) const {
        constexpr int kTaps = Scheme::kTaps;
        const Index outputs = min_index(kPanel, weight.batch - first_output),
                    inputs = min_index(kPanel, inputs_ - first_input);
        alignas(64) float taps[kTaps * kTaps][kPanel][kPanel];
        if (outputs < kPanel) memset(taps, 0, sizeof taps);
        repack_weight<true>(weight, first_output, outputs, first_input, inputs, taps[0][0], kPanel * kPanel, kPanel);
        for (Index c = 0; c < inputs; ++c) {
            for (Index k = 0; k < outputs; k += kLanes<float>) {
                float* const to = at(0, first_output, first_input + c) + k;
                transform<kTaps, Scheme::kFilterPoints, Scheme::filter>(
                    [&](int tap) { return scale * load(&taps[tap][c][k]); },
                    [&](int point, Floats value) { store(to + point * point_stride_, value); });
            }
        }
    }

    const Index inputs_, point_stride_;
    Buffer<float> values_;
};

}  // namespace diffperf::DIFFPERF_TARGET
