// Layout-independent image traversal. A strip is a run of vectors with the same channels: the lanes are channels in
// channels-last, and positions otherwise.
#pragma once

#include "arguments/norms.h"
#include "cpu/chunks.h"

namespace diffperf::DIFFPERF_TARGET {

constexpr int kStripSteps = 32;
constexpr int kStripLanes = kLanes<float>;

// The channels of consecutive whole groups of one sample.
struct ChannelRange {
    Index sample, first_channel, end_channel;
};

template <bool ChannelsLast>
struct Strip {
    Index first, stride;      // in the tensor
    Index channel, position;  // of the first element
    int steps, lanes;

    // The same for every step.
    template <class T>
    DIFFPERF_INLINE Vector<T> load_channel_values(const T* table) const {
        return ChannelsLast ? load(table + channel) : broadcast(table[channel]);
    }

    template <class T>
    DIFFPERF_INLINE Vector<T> load_position_values(const T* table, int step) const {
        return ChannelsLast ? broadcast(table[position + step]) : load(table + position + step * kStripLanes);
    }

    // Adds each lane of `sums`, which start at lane `offset` of the strip, to its channel's total.
    template <class V>
    DIFFPERF_INLINE void add_to(double* totals, V sums, int offset = 0) const {
        constexpr int kCount = sizeof(V) / sizeof(sums[0]);
        if (!ChannelsLast && lanes == kStripLanes) {
            totals[channel] += sum_lanes(sums);
        } else if (lanes == kStripLanes) {
            for (int lane = 0; lane < kCount; ++lane) totals[channel + offset + lane] += sums[lane];
        } else {
            for (int lane = offset; lane < lanes && lane < offset + kCount; ++lane) {
                totals[channel + (ChannelsLast ? lane : 0)] += sums[lane - offset];
            }
        }
    }
};

template <bool ChannelsLast, class Visitor>
DIFFPERF_INLINE void for_each_strip(const GroupNormArgs& args, const ChannelRange& range, Visitor visit) {
    const Index channels = args.channels, positions = args.positions, base = range.sample * channels * positions;
    if constexpr (ChannelsLast) {
        for (Index p = 0; p < positions; p += kStripSteps) {
            for (Index c = range.first_channel; c < range.end_channel; c += kStripLanes) {
                const int steps = int(min_index(kStripSteps, positions - p)),
                          lanes = int(min_index(kStripLanes, range.end_channel - c));
                visit(Strip<true>{base + p * channels + c, channels, c, p, steps, lanes});
            }
        }
    } else {
        for (Index c = range.first_channel; c < range.end_channel; ++c) {
            for_each_chunk(
                0, positions, kStripSteps * kStripLanes, [&](Index p, Index count) __attribute__((always_inline)) {
                    const int steps = int(ceil_div(count, kStripLanes)), lanes = int(min_index(count, kStripLanes));
                    visit(Strip<false>{base + c * positions + p, kStripLanes, c, p, steps, lanes});
                });
        }
    }
}

// A strip of one tensor as float32 vectors: in place if it can be, otherwise in a buffer.
class StripData {
public:
    DIFFPERF_INLINE StripData(float* first, Index stride) : direct_(true), data_(first), stride_(stride) {}

    template <class S>
    DIFFPERF_INLINE StripData(const Array& array, const S& strip, float* buffer)
        : direct_(is_usable_in_place<float>(array, strip.lanes)),
          data_(direct_ ? static_cast<float*>(array.data) + strip.first : buffer),
          stride_(direct_ ? strip.stride : kStripLanes) {}

    template <class S>
    DIFFPERF_INLINE static StripData read(const Array& array, const S& strip, float* buffer) {
        const StripData data(array, strip, buffer);
        data.for_each_run(strip, [&](Index first, Index count, float* run) { convert_from(array, first, count, run); });
        return data;
    }

    template <class S>
    DIFFPERF_INLINE void commit(const Array& array, const S& strip) const {
        for_each_run(strip, [&](Index first, Index count, float* run) { convert_to(array, first, count, run); });
    }

    // Also prefetches the same step of the next strip, as the hardware prefetcher misses channels-last strides.
    DIFFPERF_INLINE float* operator[](int step) const {
        float* vector = data_ + step * stride_;
        __builtin_prefetch(
            reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(vector) + kStripSteps * stride_ * sizeof(float)),
            0, 2);
        return vector;
    }

private:
    template <class S, class Visitor>
    DIFFPERF_INLINE void for_each_run(const S& strip, Visitor visit) const {
        if (direct_) return;
        if (strip.stride == kStripLanes && strip.lanes == kStripLanes)
            return visit(strip.first, strip.steps * kStripLanes, data_);
        for (int step = 0; step < strip.steps; ++step)
            visit(strip.first + step * strip.stride, strip.lanes, (*this)[step]);
    }

    bool direct_;
    float* data_;
    Index stride_;
};

}  // namespace diffperf::DIFFPERF_TARGET
