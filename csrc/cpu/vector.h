// Vectors as wide as the instruction set that this file is being compiled for.
#pragma once

#include "common/scalar.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace diffperf::DIFFPERF_TARGET {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
    typedef T type __attribute__((vector_size(Bytes)));
};

template <class T>
using Vector = typename VectorOf<T, kVectorBytes>::type;
using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<uint32_t>;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// A vector of Real from as many numbers of type T. Neither load nor store needs alignment.
template <class Real, class T>
DIFFPERF_INLINE Vector<Real> load_as(const T* from) {
    typename VectorOf<T, kLanes<Real> * sizeof(T)>::type stored;
    memcpy(&stored, from, sizeof stored);
    return __builtin_convertvector(stored, Vector<Real>);
}

// GCC 12 widens a vector in halves, which takes four instructions instead of one.
#if defined(__AVX512F__)
template <>
DIFFPERF_INLINE Doubles load_as<double>(const float* from) {
    return _mm512_maskz_cvtps_pd(0xFF, _mm256_loadu_ps(from));
}
#elif defined(__AVX2__)
template <>
DIFFPERF_INLINE Doubles load_as<double>(const float* from) {
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
}
#endif

template <class T>
DIFFPERF_INLINE Vector<T> load(const T* from) {
    return load_as<T>(from);
}

template <class T, class V>
DIFFPERF_INLINE void store(T* to, V values) {
    using Stored = typename VectorOf<T, sizeof(V) / sizeof(values[0]) * sizeof(T)>::type;
    const Stored stored = __builtin_convertvector(values, Stored);
    memcpy(to, &stored, sizeof stored);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
DIFFPERF_INLINE __m256i make_lane_mask(Index count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(int(count)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// Loads the first `count` lanes, and sets the others to zero.
DIFFPERF_INLINE Floats load_partial(const float* from, Index count) {
    if (count >= kLanes<float>) return load(from);
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps(__mmask16((1 << count) - 1), from);
#elif defined(__AVX2__)
    return _mm256_maskload_ps(from, make_lane_mask(count));
#else
    Floats values{};
    for (int lane = 0; lane < count; ++lane) values[lane] = from[lane];
    return values;
#endif
}

DIFFPERF_INLINE void store_partial(float* to, Floats values, Index count) {
    if (count >= kLanes<float>) return store(to, values);
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(to, __mmask16((1 << count) - 1), values);
#elif defined(__AVX2__)
    _mm256_maskstore_ps(to, make_lane_mask(count), values);
#else
    for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
#endif
}

template <class T>
DIFFPERF_INLINE Vector<T> broadcast(T value) {
    return value - Vector<T>{};
}

// Horizontal sum by pairwise reduction.
template <class V>
DIFFPERF_INLINE double sum_lanes(V values) {
    using T = std::remove_reference_t<decltype(values[0])>;
    if constexpr (sizeof(V) == 2 * sizeof(T)) {
        return double(values[0]) + double(values[1]);
    } else {
        typename VectorOf<T, sizeof(V) / 2>::type halves[2];
        memcpy(halves, &values, sizeof values);
        return sum_lanes(halves[0] + halves[1]);
    }
}

}  // namespace diffperf::DIFFPERF_TARGET
