// Matrices for attention and Muon, stored as panels of kPanel columns, which `Product` accepts as either operand.
#pragma once

#include "arguments/attention.h"
#include "cpu/chunks.h"
#include "cpu/parallel.h"
#include "cpu/products.h"
#include "cpu/transpose.h"

namespace diffperf::DIFFPERF_TARGET {

// A view. Columns are padded to whole vectors.
struct Panels {
    float* data;
    Index rows, columns, panel_stride;

    // One row of padding avoids cache set conflicts between panels.
    static Index get_panel_stride(Index rows) { return (pad_to_lanes(rows) + 1) * kPanel; }
    static Index get_buffer_size(Index rows, Index columns) {
        return ceil_div(columns, kPanel) * get_panel_stride(rows);
    }

    DIFFPERF_INLINE float* at(Index row, Index column) const {
        return data + std::size_t(column) / kPanel * panel_stride + row * kPanel + std::size_t(column) % kPanel;
    }
};

// Panels that own their memory, which is empty if `allocate` is false.
class Matrix : private Buffer<float>, public Panels {
public:
    Matrix(Index rows, Index columns, bool allocate = true)
        : Buffer<float>(allocate ? get_buffer_size(rows, columns) : 0),
          Panels{static_cast<float*>(*this), rows, columns, get_panel_stride(rows)} {}
};

// The tokens of one head of one sample, from `first_token` on.
struct Tokens {
    const HeadsView& tensor;
    Index first;

    Tokens(const HeadsView& tensor, Index head, Index first_token = 0)
        : tensor(tensor),
          first(head / tensor.heads * tensor.sample_stride + head % tensor.heads * tensor.head_stride +
                first_token * tensor.token_stride) {}

    // The hardware prefetcher misses short rows at a large stride.
    DIFFPERF_INLINE void prefetch_after(Index row, Index column) const {
        constexpr Index kRowsAhead = 6;
        const Index element = first + (row + kRowsAhead) * tensor.token_stride + column;
        const Index offset = element * (tensor.array.dtype == DType::float32 ? 4 : 2);
        __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tensor.array.data) + offset));
    }

    // Fills `to`, and zero-pads its row count to a multiple of the vector width.
    void read(const Panels& to) const {
        const Index whole = tensor.array.dtype == DType::float32 ? to.columns / kLanes<float> * kLanes<float> : 0;
        for (Index row = 0; row < to.rows; ++row) {
            const Index start = first + row * tensor.token_stride;
            Index column = 0;
            for (; column < whole; column += kLanes<float>) {
                prefetch_after(row, column);
                store(to.at(row, column), load(static_cast<const float*>(tensor.array.data) + start + column));
            }
            for (; column < to.columns; column += kPanel) {
                prefetch_after(row, column);
                convert_from(tensor.array, start + column, min_index(kPanel, to.columns - column), to.at(row, column));
            }
        }
        for (Index row = to.rows; row < pad_to_lanes(to.rows); ++row) {
            for (Index column = 0; column < to.columns; column += kLanes<float>) store(to.at(row, column), Floats{});
        }
    }

    // Each row is multiplied by its entry of `factors`, if there are any.
    void write(const Panels& from, const float* factors = nullptr) const {
        float buffer[kLanes<float>];
        for (Index row = 0; row < from.rows; ++row) {
            const float factor = factors ? factors[row] : 1;
            for (Index column = 0; column < from.columns; column += kLanes<float>) {
                prefetch_after(row, column);
                const OutputChunk<float> chunk(tensor.array, first + row * tensor.token_stride + column,
                                               min_index(kLanes<float>, from.columns - column), buffer);
                store(chunk.data, load(from.at(row, column)) * factor);
                chunk.commit();
            }
        }
    }
};

// to = factor · fromᵀ, in squares of whole vectors.
inline void transpose(const Panels& from, const Panels& to, float factor) {
    constexpr int kSide = kLanes<float>;
    for (Index row = 0; row < from.rows; row += kSide) {
        for (Index column = 0; column < from.columns; column += kSide) {
            Floats lines[kSide];
            const float* source = from.at(row, column);
            DIFFPERF_UNROLL
            for (int i = 0; i < kSide; ++i) lines[i] = load(source + i * kPanel) * factor;
            transpose(lines);
            float* target = to.at(column, row);
            DIFFPERF_UNROLL
            for (int i = 0; i < kSide; ++i) store(target + i * kPanel, lines[i]);
        }
    }
}

// c (+)= a · b. One panel of b stays in L1 while the rows of a are streamed.
inline void multiply(const Panels& a, const Panels& b, const Panels& c, bool accumulates) {
    for (Index column = 0; column < b.columns; column += kPanel) {
        const Product<kPanel, 1> product{a.data,    b.at(0, column), c.at(0, column),
                                         a.columns, a.panel_stride,  accumulates};
        product.run(int(a.rows), b.columns - column);
    }
}

// c (+)= aᵀ · b. The sum over the rows is split into chunks that fit the cache, which also limits the rounding error.
inline void multiply_transposed(const Panels& a, const Panels& b, const Panels& c, bool accumulates) {
    constexpr Index kSteps = 128;
    for (Index step = 0; step < a.rows; step += kSteps, accumulates = true) {
        for (Index row = 0; row < a.columns; row += kPanel) {
            for (Index column = 0; column < b.columns; column += kPanel) {
                const Product<1, kPanel> product{a.at(step, row),   b.at(step, column),
                                                 c.at(row, column), min_index(kSteps, a.rows - step),
                                                 kPanel * kPanel,   accumulates};
                product.run(int(min_index(kPanel, a.columns - row)), b.columns - column);
            }
        }
    }
}

}  // namespace diffperf::DIFFPERF_TARGET
