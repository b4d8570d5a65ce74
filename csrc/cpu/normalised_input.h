// Group norm and SiLU fused into a convolution's input: the activations are computed on load and never stored.
#pragma once

#include "arguments/conv.h"
#include "cpu/group_tables.h"
#include "cpu/transpose.h"

namespace diffperf::DIFFPERF_TARGET {

// Per-thread state. Every image is dense and channels-last, with whole vectors of channels.
class NormalisedInput : GroupTables {
public:
    NormalisedInput(const InputNorm& norm, const std::vector<uint32_t>& keys)
        : GroupTables(norm.args, keys), norm_(norm) {}

    // Writes a sample's statistics, identical to those of group_norm_forward.
    void compute_statistics(Index sample) {
        const ChannelRange range = get_all_channels(sample);
        read_modulations(sample), clear_sums(range);
        for_each_strip(sample, [&](const Strip<true> strip, int part) {
            const StripData x = get_strip(norm_.x[part], strip);
            if (strip.position == 0) store(&centre_[strip.channel], load(x[0]));
            sum_moments<false>(strip, x, x);
        });
        for (Index c = 0; c < args_.channels; c += channels_per_group_) write_statistics(sample, c);
        prepared_ = -1;
    }

    // Writes the activations of some pixels of one row, which begin at `position` and `first_channel` of the sample.
    void activate(const float* x, float* to, const Axis pixels, Index sample, Index position, Index first_channel,
                  Index channels) {
        prepare_once(sample);
        for (Index c = 0; c < channels; c += kLanes<float>) {
            const Activation<true> f = make_activation(Strip<true>{0, 0, first_channel + c, position});
            for (int step = 0; step < pixels.size; ++step)
                store(to + step * pixels.packed_stride + c,
                      f.forward(load(x + step * pixels.stride + c) - f.centre, step));
        }
    }

    // Computes the gradients of x and the norm's parameters from `grad`, that of the activations, which is overwritten.
    void backward(Index sample, float* grad) {
        const auto get_grad_strip = [&](const Strip<true>& strip) {
            return StripData(grad + strip.position * args_.channels + strip.channel, args_.channels);
        };
        prepare_once(sample), clear_sums(get_all_channels(sample));
        for_each_strip(sample, [&](const Strip<true> strip, int part) {
            sum_gradients(strip, get_strip(norm_.x[part], strip), get_grad_strip(strip), get_grad_strip(strip));
        });
        for (Index c = 0; c < args_.channels; c += channels_per_group_) finalize_group(sample, c);
        for_each_strip(sample, [&](const Strip<true> strip, int part) {
            const bool has_addend = norm_.grad_addend[part].data;
            const StripData x = get_strip(norm_.x[part], strip), out = get_strip(norm_.grad_x[part], strip),
                            grad_z_strip = get_grad_strip(strip);
            const StripData grad_addend = has_addend ? get_strip(norm_.grad_addend[part], strip) : out;
            const InputGradient compute_grad_x = make_input_gradient(strip);
            for (int step = 0; step < strip.steps; ++step) {
                const Floats value = compute_grad_x(load(x[step]) - compute_grad_x.centre, load(grad_z_strip[step]));
                store(out[step], has_addend ? value + load(grad_addend[step]) : value);
            }
        });
    }

private:
    ChannelRange get_all_channels(Index sample) const { return {sample, 0, args_.channels}; }

    void prepare_once(Index sample) {
        if (std::exchange(prepared_, sample) != sample) read_modulations(sample), prepare(get_all_channels(sample));
    }

    static StripData get_strip(const ImageView& image, const Strip<true>& strip) {
        return {image.data + strip.first, strip.stride};
    }

    // A strip's `first` and `stride` are those of its part, and its `channel` counts through both parts.
    template <class Visitor>
    DIFFPERF_INLINE void for_each_strip(Index sample, Visitor visit) const {
        const Index positions = args_.positions;
        for (Index part = 0, first_channel = 0; part < 2; first_channel += norm_.x[part++].channels) {
            const Index width = norm_.x[part].channels;
            for (Index p = 0; p < positions; p += kStripSteps) {
                const int steps = int(min_index(kStripSteps, positions - p));
                for (Index c = 0; c < width; c += kStripLanes) {
                    const Index first = (sample * positions + p) * width + c;
                    visit(Strip<true>{first, width, first_channel + c, p, steps, kStripLanes}, int(part));
                }
            }
        }
    }

    const InputNorm& norm_;
    Index prepared_ = -1;
};

}  // namespace diffperf::DIFFPERF_TARGET
