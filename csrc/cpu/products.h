// The matrix product microkernel: a few rows by one panel of columns, accumulated in registers.
#pragma once

#include <array>
#include <utility>

#include "cpu/prefetch.h"

namespace diffperf::DIFFPERF_TARGET {

constexpr int kPanel = 2 * kLanes<float>;
constexpr int kMaxRows = kVectorBytes == 64 ? 12 : 6;  // AVX-512 has twice the registers

constexpr int kStepsPerPrefetch = kVectorBytes == 64 ? 1 : 4;  // narrower vectors leave no issue slots for more

// c[row][column] (+)= Σ a[row][step] · b[step][column], summed in step order for any partition of the rows. After every
// kPanel steps, `a` advances by `run_stride`. The row stride of b and c is kPanel, unless ARow or AStep is
// kRuntimeStride: the operands are then unpacked, and a_stride, b_stride and c_stride apply.
constexpr Index kRuntimeStride = 0;
template <Index ARow, Index AStep>
struct Product {
    const float *a, *b;
    float* c;
    Index steps, run_stride;
    bool accumulates;
    Index a_stride = 0, b_stride = kPanel, c_stride = kPanel;

    // Splits the rows into blocks of nearly equal height, because a short block cannot hide the FMA latency.
    template <class... Prefetchers>
    DIFFPERF_INLINE void run(int rows, Index columns, Prefetchers&... prefetcher) const {
        static constexpr auto kKernels = kernels<decltype(prefetcher.take(0))...>(std::make_index_sequence<kMaxRows>());
        const int pieces = (rows + kMaxRows - 1) / kMaxRows, min_height = rows / max_index(pieces, 1);
        for (int row = 0, taller_count = rows - pieces * min_height; row < rows; --taller_count) {
            const int height = min_height + (taller_count > 0);
            kKernels[columns > kLanes<float>][height - 1](*this, row, prefetcher.take(steps / kStepsPerPrefetch)...);
            row += height;
        }
    }

private:
    template <class... Cursors, std::size_t... Rows>
    static constexpr auto kernels(std::index_sequence<Rows...>) {
        using Heights = std::array<void (*)(const Product&, int, Cursors...), kMaxRows>;
        return std::array{Heights{kernel<Rows + 1, 1, Cursors...>...}, Heights{kernel<Rows + 1, 2, Cursors...>...}};
    }

    template <int Rows, int Vectors, class... Cursors>
    static void kernel(const Product& product, int first_row, Cursors... ahead) {
        Floats sums[Rows][Vectors];
        for_each_sum<Rows, Vectors>([&](int row, int v) { sums[row][v] = Floats{}; });
        const Index a_row = ARow ? ARow : product.a_stride, a_step = AStep ? AStep : product.a_stride;
        const Index b_step = AStep ? kPanel : product.b_stride, c_row = ARow ? kPanel : product.c_stride;
        const float *run = product.a + first_row * a_row, *b = product.b;
        const auto add_steps = [&](const float* a, int steps) __attribute__((always_inline)) {
            (ahead.fetch(), ...);
            DIFFPERF_UNROLL
            for (int step = 0; step < steps; ++step, a += a_step, b += b_step) {
                Floats columns[Vectors];
                for_each_sum<1, Vectors>([&](int, int v) { columns[v] = load(b + v * kLanes<float>); });
                for_each_sum<Rows, Vectors>([&](int row, int v) { sums[row][v] += a[row * a_row] * columns[v]; });
            }
        };
        Index left = product.steps;
        for (; left >= kPanel; left -= kPanel, run += product.run_stride) {
#pragma GCC unroll 4
            for (int step = 0; step < kPanel; step += kStepsPerPrefetch)
                add_steps(run + step * a_step, kStepsPerPrefetch);
        }
#pragma GCC unroll 1
        for (; left > 0; --left, run += a_step) add_steps(run, 1);

        float* c = product.c + first_row * c_row;
        const auto get_address = [&](int row, int v) { return c + row * c_row + v * kLanes<float>; };
        if (product.accumulates)
            for_each_sum<Rows, Vectors>([&](int row, int v) { sums[row][v] += load(get_address(row, v)); });
        for_each_sum<Rows, Vectors>([&](int row, int v) { store(get_address(row, v), sums[row][v]); });
    }

    template <int Rows, int Vectors, class Visitor>
    DIFFPERF_INLINE static void for_each_sum(Visitor visit) {
        DIFFPERF_UNROLL
        for (int row = 0; row < Rows; ++row) {
            DIFFPERF_UNROLL
            for (int v = 0; v < Vectors; ++v) visit(row, v);
        }
    }
};

}  // namespace diffperf::DIFFPERF_TARGET
