// Double-float arithmetic, with about 48 significand bits. Consumer GPUs run float64 at 1/64 of the float32 rate.
#pragma once

#include "common/scalar.h"

namespace diffperf::DIFFPERF_TARGET {

// The operators below recover rounding errors, so the compiler must not contract this product into an FMA.
DIFFPERF_INLINE float multiply_unfused(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(a, b);
#else
    const volatile float product = a * b;
    return product;
#endif
}

struct Compensated {
    float high, low;

    Compensated() = default;
    DIFFPERF_INLINE Compensated(float high, float low) : high(high), low(low) {}
    DIFFPERF_INLINE Compensated(double wide) : high(float(wide)), low(float(wide - float(wide))) {}
    DIFFPERF_INLINE double to_double() const { return double(high) + low; }
};

DIFFPERF_INLINE Compensated two_diff(float a, float b) {
    const float total = a - b, rounded_b = a - total;
    return {total, (a - (total + rounded_b)) + (rounded_b - b)};
}

DIFFPERF_INLINE Compensated operator-(Compensated x) { return {-x.high, -x.low}; }

DIFFPERF_INLINE Compensated operator-(Compensated x, float y) {
    const Compensated difference = two_diff(x.high, y);
    return {difference.high, difference.low + x.low};
}

DIFFPERF_INLINE Compensated operator-(Compensated x, Compensated y) {
    const Compensated difference = x - y.high;
    return {difference.high, difference.low - y.low};
}

DIFFPERF_INLINE Compensated operator-(float x, Compensated y) { return -(y - x); }
DIFFPERF_INLINE Compensated operator+(Compensated x, Compensated y) { return x - -y; }
DIFFPERF_INLINE Compensated operator+(Compensated x, float y) { return x - -y; }

DIFFPERF_INLINE Compensated operator*(Compensated k, float x) {
    const float high = multiply_unfused(k.high, x);
    return {high, fmaf(k.low, x, fmaf(k.high, x, -high))};
}

DIFFPERF_INLINE Compensated operator*(Compensated k, Compensated x) {
    const Compensated product = k * x.high;
    return {product.high, fmaf(k.high, x.low, product.low)};
}

// Loss arithmetic on the GPU, with the interface of Float64Math.
struct CompensatedMath {
    using Real = float;
    using Wide = Compensated;
    DIFFPERF_INLINE static Compensated difference(float a, float b) { return two_diff(a, b); }
    DIFFPERF_INLINE static float round(Compensated x) { return x.high + x.low; }
};

}  // namespace diffperf::DIFFPERF_TARGET
