// Convolution of one tile, along one axis, as `output(filter(taps) · input(patch))` with a product for each point.
// Applied to rows and then to columns, a scheme turns a convolution into one matrix product for each pair of points.
#pragma once

#include "cpu/vector.h"

namespace diffperf::DIFFPERF_TARGET {

// Winograd's F(4, 3) at the points 0, ±P/8, ±Q/8 and ∞. Their powers are exact in float32.
template <int P, int Q>
struct Winograd {
    static constexpr int kTaps = 3, kFilterPoints = 6, kPoints = 6;
    static constexpr int kPatch = 6, kHalo = 1, kTile = 4;
    static constexpr float p = P / 8.f, q = Q / 8.f, pp = p * p, qq = q * q;
    // The denominators of Lagrange's interpolation.
    static constexpr float kAtZero = 1 / (pp * qq), kAtP = 1 / (2 * pp * (pp - qq)), kAtQ = 1 / (2 * qq * (qq - pp));

    DIFFPERF_INLINE static void input(const Floats* d, Floats* v) {
        const Floats even_p = d[4] - qq * d[2], odd_p = d[3] - qq * d[1];
        const Floats even_q = d[4] - pp * d[2], odd_q = d[3] - pp * d[1];
        v[0] = even_p - pp * (d[2] - qq * d[0]);
        v[1] = even_p + p * odd_p, v[2] = even_p - p * odd_p;
        v[3] = even_q + q * odd_q, v[4] = even_q - q * odd_q;
        v[5] = (d[5] - qq * d[3]) - pp * odd_p;
    }

    DIFFPERF_INLINE static void filter(const Floats* g, Floats* u) {
        const Floats even_p = g[0] + pp * g[2], even_q = g[0] + qq * g[2];
        u[0] = kAtZero * g[0];
        u[1] = kAtP * (even_p + p * g[1]), u[2] = kAtP * (even_p - p * g[1]);
        u[3] = kAtQ * (even_q + q * g[1]), u[4] = kAtQ * (even_q - q * g[1]);
        u[5] = g[2];
    }

    DIFFPERF_INLINE static void output(const Floats* m, Floats* y) {
        const Floats even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
        y[0] = m[0] + even_p + even_q;
        y[1] = p * odd_p + q * odd_q;
        y[2] = pp * even_p + qq * even_q;
        y[3] = m[5] + p * pp * odd_p + q * qq * odd_q;
    }

    // The weight gradient uses these two transposed transforms.

    DIFFPERF_INLINE static void output_transposed(const Floats* y, Floats* m) {
        const Floats even_p = y[0] + pp * y[2], odd_p = y[1] + pp * y[3];
        const Floats even_q = y[0] + qq * y[2], odd_q = y[1] + qq * y[3];
        m[0] = y[0];
        m[1] = even_p + p * odd_p, m[2] = even_p - p * odd_p;
        m[3] = even_q + q * odd_q, m[4] = even_q - q * odd_q;
        m[5] = y[3];
    }

    DIFFPERF_INLINE static void filter_transposed(const Floats* u, Floats* g) {
        const Floats even_p = kAtP * (u[1] + u[2]), even_q = kAtQ * (u[3] + u[4]);
        g[0] = kAtZero * u[0] + even_p + even_q;
        g[1] = p * kAtP * (u[1] - u[2]) + q * kAtQ * (u[3] - u[4]);
        g[2] = u[5] + pp * even_p + qq * even_q;
    }
};

// 36 products for 16 pixels, where the direct sum takes 144. These points round far less than the usual ±1 and ±2.
using Winograd3x3 = Winograd<5, 12>;

// Repeating each pixel, or adding neighbours, multiplies by 1 + x. The point −1 drops out, which leaves 25 products.
struct Resampled {
    using Full = Winograd<4, 8>;
    static constexpr int kTaps = 3, kFilterPoints = 5, kPoints = 5, kHalo = 1;

    template <void (*Line)(const Floats*, Floats*)>
    DIFFPERF_INLINE static void to_points(const Floats* from, Floats* points) {
        Floats all[6];
        Line(from, all);
        points[0] = all[0], points[1] = all[1], points[2] = all[2], points[3] = all[3], points[4] = all[5];
    }

    template <void (*Line)(const Floats*, Floats*)>
    DIFFPERF_INLINE static void from_points(const Floats* points, Floats* to) {
        const Floats all[6] = {points[0], points[1], points[2], points[3], Floats{}, points[4]};
        Line(all, to);
    }

    DIFFPERF_INLINE static void filter(const Floats* g, Floats* u) { to_points<Full::filter>(g, u); }
};

// Repeats each pixel twice, then convolves.
struct Upsampled : Resampled {
    static constexpr int kPatch = 4, kTile = 4;

    DIFFPERF_INLINE static void input(const Floats* d, Floats* v) {
        const Floats repeated[6] = {d[0], d[1], d[1], d[2], d[2], d[3]};
        to_points<Full::input>(repeated, v);
    }
    DIFFPERF_INLINE static void output(const Floats* m, Floats* y) { from_points<Full::output>(m, y); }
    DIFFPERF_INLINE static void output_transposed(const Floats* y, Floats* m) {
        to_points<Full::output_transposed>(y, m);
    }
    DIFFPERF_INLINE static void filter_transposed(const Floats* u, Floats* g) {
        from_points<Full::filter_transposed>(u, g);
    }
};

// Convolves, then adds pairs of pixels: the input gradient of `Upsampled`.
struct Pooled : Resampled {
    static constexpr int kPatch = 6, kTile = 2;

    DIFFPERF_INLINE static void input(const Floats* d, Floats* v) { to_points<Full::input>(d, v); }
    DIFFPERF_INLINE static void output(const Floats* m, Floats* y) {
        Floats full[4];
        from_points<Full::output>(m, full);
        y[0] = full[0] + full[1], y[1] = full[2] + full[3];
    }
};

// A 1×1 convolution: each pixel is a point, and all share one filter.
struct Pointwise {
    static constexpr int kTaps = 1, kFilterPoints = 1, kPoints = 4;
    static constexpr int kPatch = 4, kHalo = 0, kTile = 4;

    DIFFPERF_INLINE static void input(const Floats* d, Floats* v) {
        v[0] = d[0], v[1] = d[1], v[2] = d[2], v[3] = d[3];
    }
    DIFFPERF_INLINE static void filter(const Floats* g, Floats* u) { u[0] = g[0]; }
    static constexpr auto output = input, output_transposed = input, filter_transposed = filter;
};

// Applies `Line` along both axes, from `get(i)` for i < From² to `put(i, vector)` for i < To².
template <int From, int To, void (*Line)(const Floats*, Floats*), class Get, class Put>
DIFFPERF_INLINE void transform(Get get, Put put) {
    Floats intermediate[To][From], from[From], to[To];
    DIFFPERF_UNROLL
    for (int column = 0; column < From; ++column) {
        DIFFPERF_UNROLL
        for (int row = 0; row < From; ++row) from[row] = get(row * From + column);
        Line(from, to);
        DIFFPERF_UNROLL
        for (int row = 0; row < To; ++row) intermediate[row][column] = to[row];
    }
    DIFFPERF_UNROLL
    for (int row = 0; row < To; ++row) {
        Line(intermediate[row], to);
        DIFFPERF_UNROLL
        for (int column = 0; column < To; ++column) put(row * To + column, to[column]);
    }
}

}  // namespace diffperf::DIFFPERF_TARGET
