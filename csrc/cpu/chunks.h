// Inner loops process whole vectors of one type. Other dtypes and tails are staged in a cache-resident buffer.
#pragma once

#include "cpu/vector.h"

namespace diffperf::DIFFPERF_TARGET {

template <class Real>
void convert_from(const Array& array, Index first, Index count, Real* to);
template <class Real>
void convert_to(const Array& array, Index first, Index count, const Real* from);

constexpr Index pad_to_lanes(Index count) { return ceil_div(count, kLanes<float>) * kLanes<float>; }

template <class Real>
DIFFPERF_INLINE bool is_usable_in_place(const Array& array, Index count) {
    return array.dtype == (std::is_same_v<Real, float> ? DType::float32 : DType::float64) &&
           count == pad_to_lanes(count);
}

// `count` elements, followed by zeros up to pad_to_lanes(count).
template <class Real>
DIFFPERF_INLINE const Real* read_chunk(const Array& array, Index first, Index count, Real* buffer) {
    if (is_usable_in_place<Real>(array, count)) return static_cast<const Real*>(array.data) + first;
    convert_from(array, first, count, buffer);
    return buffer;
}

// Prefetches 1 KiB ahead. The hardware prefetcher stops at each page boundary and restarts slowly.
DIFFPERF_INLINE void prefetch_ahead(const void* stream) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(stream) + 1024), 0, 3);
}

// Storage for padded(count) results. `commit` writes them to `array`, unless it is null.
template <class Real>
struct OutputChunk {
    Array array;
    Index first, count;
    Real* data;

    OutputChunk() = default;
    DIFFPERF_INLINE OutputChunk(const Array& array, Index first, Index count, Real* buffer)
        : array(array),
          first(first),
          count(count),
          data(is_direct() ? static_cast<Real*>(array.data) + first : buffer) {}

    DIFFPERF_INLINE bool is_direct() const { return array.data && is_usable_in_place<Real>(array, count); }
    DIFFPERF_INLINE void commit() const {
        if (array.data && !is_direct()) convert_to(array, first, count, data);
    }
};

// Calls `visit(first, count)` on chunks of whole vectors, of at most `max_count` elements, and then on the tail.
template <class Visitor>
DIFFPERF_INLINE void for_each_chunk(Index begin, Index end, Index max_count, Visitor visit) {
    while (begin < end) {
        const Index vector_part = (end - begin) / kLanes<float> * kLanes<float>;
        const Index count = vector_part ? min_index(vector_part, max_count) : end - begin;
        visit(begin, count);
        begin += count;
    }
}

}  // namespace diffperf::DIFFPERF_TARGET
