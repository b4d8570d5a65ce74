// Scalar helpers shared by the CPU and CUDA kernels.
//
// Each target compiles into its own namespace, DIFFPERF_TARGET. Otherwise the linker could merge inline functions that
// were compiled for different instruction sets.
#pragma once

#include <math.h>
#include <string.h>

#include <type_traits>

#include "arguments/array.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define DIFFPERF_INLINE __host__ __device__ __forceinline__
#else
#define DIFFPERF_INLINE inline __attribute__((always_inline))
#endif

// Arrays stay in registers only when every index is a constant.
#ifdef __CUDA_ARCH__
#define DIFFPERF_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define DIFFPERF_UNROLL
#else
#define DIFFPERF_UNROLL _Pragma("GCC unroll 64")
#endif

namespace diffperf::DIFFPERF_TARGET {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

DIFFPERF_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
DIFFPERF_INLINE constexpr Index min_index(Index a, Index b) { return a < b ? a : b; }
DIFFPERF_INLINE constexpr Index max_index(Index a, Index b) { return a > b ? a : b; }
DIFFPERF_INLINE constexpr double square(double x) { return x * x; }

template <class To, class From>
DIFFPERF_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// The host's conversions are free of branches, so that loops over them vectorise. All round to nearest even.

DIFFPERF_INLINE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

DIFFPERF_INLINE uint16_t to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const uint32_t bits = bit_cast<uint32_t>(value);
    return uint16_t(value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
#endif
}

DIFFPERF_INLINE float from_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t magnitude = bits & 0x7FFF;
    const uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(float(int(magnitude)) * 0x1p-24f);
    return bit_cast<float>((magnitude < 0x400 ? subnormal : rebiased) | uint32_t(bits & 0x8000) << 16);
#endif
}

DIFFPERF_INLINE uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
    const uint32_t normal = (magnitude - (112u << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so this addition does the rounding.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<uint32_t>(0.5f);
    const uint32_t finite = magnitude < (113u << 23) ? subnormal : normal;
    const uint32_t overflow = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    return uint16_t((magnitude >= (143u << 23) ? overflow : finite) | ((bits >> 16) & 0x8000));
#endif
}

DIFFPERF_INLINE double get_element(const Array& array, Index index) {
    switch (array.dtype) {
        case DType::float32: return static_cast<const float*>(array.data)[index];
        case DType::float16: return from_float16(static_cast<const uint16_t*>(array.data)[index]);
        case DType::bfloat16: return from_bfloat16(static_cast<const uint16_t*>(array.data)[index]);
        default: return static_cast<const double*>(array.data)[index];
    }
}

DIFFPERF_INLINE void set_element(const Array& array, Index index, double value) {
    switch (array.dtype) {
        case DType::float32: static_cast<float*>(array.data)[index] = float(value); break;
        case DType::float16: static_cast<uint16_t*>(array.data)[index] = to_float16(float(value)); break;
        case DType::bfloat16: static_cast<uint16_t*>(array.data)[index] = to_bfloat16(float(value)); break;
        default: static_cast<double*>(array.data)[index] = value;
    }
}

DIFFPERF_INLINE double get_coefficient(const Array& array, Index row) { return get_element(array, row * array.stride); }

struct Exponential {
    double value, minus_one;
};

// exp(x) and expm1(x) from one series. Unlike libm's, it vectorises.
DIFFPERF_INLINE Exponential compute_exp(double x) {
    const double clamped = x < -708 ? -708 : x > 709 ? 709 : x;
    const double shifted = clamped * 0x1.71547652b82fep0 + 0x1.8p52;  // its low bits hold round(x / ln 2)
    const double k = shifted - 0x1.8p52;
    const double r = clamped - k * 0x1.62e42feep-1 - k * 0x1.a39ef35793c76p-33;
    // Separate Horner chains for the even and odd powers halve the dependency chain.
    double even = 0, odd = 0, factorial = 6227020800.0;
    DIFFPERF_UNROLL
    for (int n = 13; n > 1; n -= 2) {
        odd = n == 13 ? 1 / factorial : odd * (r * r) + 1 / factorial;
        even = n == 13 ? n / factorial : even * (r * r) + n / factorial;
        factorial /= n * (n - 1);
    }
    const double series = r + (r * r) * (even + r * odd);
    const double power = x < -708 ? 0 : bit_cast<double>((bit_cast<uint64_t>(shifted) + 1023) << 52);
    return {power * series + power, power * series + (power - 1)};
}

}  // namespace diffperf::DIFFPERF_TARGET
