// Per-channel tables of one sample's group norm, shared by the group norm kernels and the fused convolutions.
#pragma once

#include <utility>
#include <vector>

#include "arguments/norms.h"
#include "cpu/dropout.h"
#include "cpu/strips.h"

namespace diffperf::DIFFPERF_TARGET {

DIFFPERF_INLINE Floats sigmoid(Floats z) {
    const Floats limit = broadcast(80.0f);  // keeps the exponential finite and its inverse normal
    z = z < limit ? z : limit;
    const Floats x = -(z > -limit ? z : -limit);
    const Floats shifted = x * 0x1.715476p0f + 0x1.8p23f;  // its low bits hold round(x / ln 2)
    const Floats r = x - (shifted - 0x1.8p23f) * 0x1.62e43p-1f;
    const Floats series =
        1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return 1 / (1 + series * bit_cast<Floats>((bit_cast<Words>(shifted) + 127) << 23));
}

// The affine map z = (x − centre) · gain + offset, SiLU and dropout, for one strip. Subtracting the centre first keeps
// float32 accurate when the mean is far from zero.
template <bool ChannelsLast>
struct Activation {
    Strip<ChannelsLast> strip;
    Floats centre, gain, offset;
    bool silu;
    const uint32_t* position_keys;  // null without dropout
    Words mask_factor, mask_offset, threshold;
    Floats keep_scale;

    DIFFPERF_INLINE Floats apply_dropout(Floats values, int step) const {
        if (!position_keys) return values;
        const Words word = mask_factor * strip.load_position_values(position_keys, step) + mask_offset;
        return values * (word >= threshold ? keep_scale : Floats{});
    }

    DIFFPERF_INLINE Floats forward(Floats centred, int step) const {
        const Floats z = centred * gain + offset;
        return apply_dropout(silu ? z * sigmoid(z) : z, step);
    }

    DIFFPERF_INLINE std::pair<Floats, Floats> forward_with_tangent(Floats centred, Floats z_dot, int step) const {
        const Floats z = centred * gain + offset, keep_mask = apply_dropout(broadcast(1.0f), step);
        if (!silu) return {z * keep_mask, z_dot * keep_mask};
        const Floats s = sigmoid(z), value = z * s;
        return {value * keep_mask, z_dot * keep_mask * (s + s * (z - value))};
    }

    // Returns grad_z.
    DIFFPERF_INLINE Floats backward(Floats centred, Floats grad, int step) const {
        if (!silu) return apply_dropout(grad, step);
        const Floats z = centred * gain + offset, s = sigmoid(z);
        return apply_dropout(grad, step) * (s + s * (z - z * s));
    }
};

// Computes grad_x from grad_z and the gradients through the group's mean and standard deviation.
struct InputGradient {
    Floats centre, gain, grad_mean, grad_std;

    DIFFPERF_INLINE Floats operator()(Floats centred, Floats grad_z) const {
        return gain * grad_z - grad_mean - grad_std * centred;
    }
};

// Empty without dropout.
inline std::vector<uint32_t> make_position_keys(const GroupNormArgs& args) {
    if (!args.seed.data) return {};
    std::vector<uint32_t> keys(pad_to_lanes(args.positions));
    const RandomWords words(*static_cast<const uint64_t*>(args.seed.data), RandomWords::kKeys);
    for (Index p = 0; p < args.positions; ++p) keys[p] = words(p) >> 1;
    return keys;
}

// Per-thread state. A pass over the elements fills `sums_`, from which the other methods derive the tables.
class GroupTables {
protected:
    GroupTables(const GroupNormArgs& args, const std::vector<uint32_t>& keys)
        : args_(args),
          channels_per_group_(args.channels / args.groups),
          position_keys_(keys.empty() ? nullptr : keys.data()) {
        const Index size = args.channels + kStripLanes;  // a strip's last vector may reach past the end
        for (auto* table : {&centre_, &gain_, &offset_, &grad_mean_, &grad_std_}) table->resize(size);
        for (auto* table : {&mask_factor_, &mask_offset_}) table->resize(size);
        for (auto* table : {&sums_[0], &sums_[1], &sums_[2], &centre_error_}) table->resize(size);
        for (auto* table : {&bias_, &add_, &scale_, &shift_}) table->resize(size);
        weight_.resize(size, 1);
        read_row(args.weight, 0, weight_);
        read_row(args.bias, 0, bias_);
        if (!args.y_dot.data) return;
        for (auto* table : {&weight_dot_, &bias_dot_, &add_dot_, &scale_dot_, &shift_dot_}) table->resize(size);
        for (auto* table : {&centre_dot_, &gain_dot_, &offset_dot_}) table->resize(size);
        sums_[3].resize(size);
        read_row(args.weight_dot, 0, weight_dot_);
        read_row(args.bias_dot, 0, bias_dot_);
    }

    void read_row(const Array& array, Index sample, std::vector<float>& table) const {
        if (array.data) convert_from(array, sample * array.stride, args_.channels, table.data());
    }

    void read_modulations(Index sample) {
        if (std::exchange(sample_, sample) == sample) return;
        read_row(args_.add, sample, add_);
        read_row(args_.scale, sample, scale_);
        read_row(args_.shift, sample, shift_);
        read_row(args_.add_dot, sample, add_dot_);
        read_row(args_.scale_dot, sample, scale_dot_);
        read_row(args_.shift_dot, sample, shift_dot_);
    }

    double* get_statistics(Index sample, Index channel) const {
        return args_.stats + 2 * (sample * args_.groups + channel / channels_per_group_);
    }

    void clear_sums(const ChannelRange& range) {
        for (auto& sums : sums_) {
            if (!sums.empty()) std::fill(&sums[range.first_channel], &sums[range.end_channel], 0.0);
        }
    }

    // Each channel's first two moments about its first element, which must be in centre_.
    // With a tangent, also the sums of ẋ and of ẋ · (x − that element).
    template <bool WithTangent, class S>
    DIFFPERF_INLINE void sum_moments(const S strip, const StripData x, const StripData x_dot) {
        constexpr int kHalf = kLanes<double>;
        float pivots[kStripLanes];
        store(pivots, strip.load_channel_values(centre_.data()));
        const Doubles pivot[2] = {load_as<double>(pivots), load_as<double>(pivots + kHalf)};
        Doubles first[2] = {}, second[2] = {}, first_dot[2] = {}, second_dot[2] = {};
        for (int step = 0; step < strip.steps; ++step) {
            const float *const values = x[step], *const tangents = WithTangent ? x_dot[step] : nullptr;
            DIFFPERF_UNROLL
            for (int half = 0; half < 2; ++half) {
                const Doubles value = load_as<double>(values + half * kHalf) - pivot[half];
                first[half] += value, second[half] += value * value;
                if constexpr (WithTangent) {
                    const Doubles value_dot = load_as<double>(tangents + half * kHalf);
                    first_dot[half] += value_dot, second_dot[half] += value * value_dot;
                }
            }
        }
        DIFFPERF_UNROLL
        for (int half = 0; half < 2; ++half) {
            strip.add_to(sums_[0].data(), first[half], half * kHalf);
            strip.add_to(sums_[1].data(), second[half], half * kHalf);
            if constexpr (WithTangent) {
                strip.add_to(sums_[2].data(), first_dot[half], half * kHalf);
                strip.add_to(sums_[3].data(), second_dot[half], half * kHalf);
            }
        }
    }

    void write_statistics(Index sample, Index first) {
        const double inverse_count = 1.0 / double(args_.positions);
        const auto channel_mean = [&](Index c) { return centre_[c] + sums_[0][c] * inverse_count + add_[c]; };
        double mean = 0, variance = 0;
        for (Index c = first; c < first + channels_per_group_; ++c) mean += channel_mean(c);
        mean /= double(channels_per_group_);
        for (Index c = first; c < first + channels_per_group_; ++c) {
            variance +=
                sums_[1][c] * inverse_count - square(sums_[0][c] * inverse_count) + square(channel_mean(c) - mean);
        }
        double* out = get_statistics(sample, first);
        out[0] = mean, out[1] = 1 / sqrt(variance / double(channels_per_group_) + args_.eps);
        if (args_.y_dot.data) prepare_tangent(first, out[0], out[1]);
    }

    // ż = (ẋ − centre_dot) · gain + (x − centre) · gain_dot + offset_dot, the derivative of what `prepare` tabulates.
    // It runs first, while centre_ still holds the pivots of the sums.
    void prepare_tangent(Index first, double mean, double rstd) {
        const double inverse_count = 1.0 / double(args_.positions);
        const auto channel_mean_dot = [&](Index c) { return sums_[2][c] * inverse_count + add_dot_[c]; };
        double mean_dot = 0, covariance = 0;
        for (Index c = first; c < first + channels_per_group_; ++c) mean_dot += channel_mean_dot(c);
        mean_dot /= double(channels_per_group_);
        for (Index c = first; c < first + channels_per_group_; ++c) {
            const double pivot_offset = sums_[0][c] * inverse_count,
                         mean_offset = centre_[c] + pivot_offset + add_[c] - mean;
            covariance += (sums_[3][c] - pivot_offset * sums_[2][c]) * inverse_count +
                          mean_offset * (channel_mean_dot(c) - mean_dot);
        }
        const double relative_std_dot = square(rstd) * covariance / double(channels_per_group_);  // σ̇ / σ
        for (Index c = first; c < first + channels_per_group_; ++c) {
            const double scale = 1.0 + scale_[c], gain = rstd * weight_[c] * scale;
            const double gain_dot =
                rstd * (weight_dot_[c] * scale + double(weight_[c]) * scale_dot_[c]) - gain * relative_std_dot;
            const double centre = mean - add_[c], centre_dot = mean_dot - add_dot_[c];
            const double rounding = (centre - float(centre)) * gain_dot + (centre_dot - float(centre_dot)) * gain;
            centre_dot_[c] = float(centre_dot), gain_dot_[c] = float(gain_dot);
            offset_dot_[c] = float(bias_dot_[c] * scale + double(bias_[c]) * scale_dot_[c] + shift_dot_[c] - rounding);
        }
    }

    void prepare(const ChannelRange& range) {
        const Index sample = range.sample;
        for (Index first = range.first_channel; first < range.end_channel; first += channels_per_group_) {
            const double* stats = get_statistics(sample, first);
            for (Index c = first; c < first + channels_per_group_; ++c) {
                const double centre = stats[0] - add_[c];
                const double scale = 1.0 + scale_[c], gain = stats[1] * weight_[c] * scale;
                centre_[c] = float(centre), centre_error_[c] = centre - centre_[c], gain_[c] = float(gain);
                offset_[c] = float(bias_[c] * scale + shift_[c] - centre_error_[c] * gain);
            }
        }
        if (!position_keys_) return;
        const uint64_t seed = *static_cast<const uint64_t*>(args_.seed.data);
        const RandomWords factors(seed, RandomWords::kFactors), offsets(seed, RandomWords::kOffsets);
        for (Index c = range.first_channel; c < range.end_channel; ++c) {
            mask_factor_[c] = factors(sample * args_.channels + c) | 1;
            mask_offset_[c] = offsets(sample * args_.channels + c);
        }
    }

    template <bool ChannelsLast>
    DIFFPERF_INLINE Activation<ChannelsLast> make_activation(const Strip<ChannelsLast>& strip) const {
        return {strip,
                strip.load_channel_values(centre_.data()),
                strip.load_channel_values(gain_.data()),
                strip.load_channel_values(offset_.data()),
                args_.silu,
                position_keys_,
                strip.load_channel_values(mask_factor_.data()),
                strip.load_channel_values(mask_offset_.data()),
                broadcast(args_.drop_threshold),
                broadcast(args_.keep_scale)};
    }

    // Writes grad_z to `out`, and sums grad_z, grad_z · (x − centre) and x − centre.
    template <bool ChannelsLast>
    DIFFPERF_INLINE void sum_gradients(const Strip<ChannelsLast> strip, const StripData x, const StripData grad,
                                       const StripData out) {
        const Activation<ChannelsLast> f = make_activation(strip);
        Floats sums[3] = {};
        for (int step = 0; step < strip.steps; ++step) {
            const Floats centred = load(x[step]) - f.centre, grad_z = f.backward(centred, load(grad[step]), step);
            sums[0] += grad_z, sums[1] += grad_z * centred, sums[2] += centred;
            store(out[step], grad_z);
        }
        DIFFPERF_UNROLL
        for (int i = 0; i < 3; ++i) strip.add_to(sums_[i].data(), sums[i]);
    }

    template <class S>
    DIFFPERF_INLINE InputGradient make_input_gradient(const S& strip) const {
        return {strip.load_channel_values(centre_.data()), strip.load_channel_values(gain_.data()),
                strip.load_channel_values(grad_mean_.data()), strip.load_channel_values(grad_std_.data())};
    }

    // Writes a group's parameter gradients, and tabulates the gradients through its mean and standard deviation.
    void finalize_group(Index sample, Index first) {
        const double rstd = get_statistics(sample, first)[1], positions = double(args_.positions);
        const auto write = [&](const Array& grad, Index row, Index c, double value) {
            if (grad.data) set_element(grad, row * args_.channels + c, value);
        };
        double grad_mean = 0, grad_std = 0;
        for (Index c = first; c < first + channels_per_group_; ++c) {
            const double grad_offset = sums_[0][c], grad_gain = (sums_[1][c] - centre_error_[c] * grad_offset) * rstd;
            const double scale = 1.0 + scale_[c];
            write(args_.grad_affine, sample, c, scale * grad_gain);
            write(args_.grad_affine, args_.batch + sample, c, scale * grad_offset);
            write(args_.grad_scale, sample, c, weight_[c] * grad_gain + bias_[c] * grad_offset);
            write(args_.grad_shift, sample, c, grad_offset);
            grad_mean += gain_[c] * grad_offset, grad_std += gain_[c] * grad_gain;
        }
        grad_mean /= positions * double(channels_per_group_);
        grad_std *= rstd / (positions * double(channels_per_group_));
        for (Index c = first; c < first + channels_per_group_; ++c) {
            const double constant = grad_mean - centre_error_[c] * grad_std;
            grad_mean_[c] = float(constant), grad_std_[c] = float(grad_std);
            write(args_.grad_add, sample, c, gain_[c] * sums_[0][c] - positions * constant - grad_std * sums_[2][c]);
        }
    }

    const GroupNormArgs& args_;
    const Index channels_per_group_;
    const uint32_t* position_keys_;
    Index sample_ = -1;
    std::vector<float> weight_, bias_, add_, scale_, shift_;
    std::vector<float> centre_, gain_, offset_, grad_mean_, grad_std_;
    std::vector<float> weight_dot_, bias_dot_, add_dot_, scale_dot_, shift_dot_, centre_dot_, gain_dot_, offset_dot_;
    std::vector<uint32_t> mask_factor_, mask_offset_;
    std::vector<double> sums_[4], centre_error_;
};

}  // namespace diffperf::DIFFPERF_TARGET
