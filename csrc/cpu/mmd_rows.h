// One chunk of columns from all rows of a group, as the MMD's inner loops read them.
#pragma once

#include <array>

#include "common/mmd_tile.h"
#include "cpu/chunks.h"
#include "cpu/parallel.h"

namespace diffperf::DIFFPERF_TARGET {

// Also bounds how many terms a float32 lane adds up before its sum moves to float64.
constexpr Index kMmdChunk = 128 * kLanes<float>;

template <class Source>
class GroupRows {
public:
    using Real = typename Source::Real;

    struct Row {
        const Real* inputs[Source::kInputs];

        DIFFPERF_INLINE void get(Index column, Vector<Real>* in) const {
            DIFFPERF_UNROLL
            for (int k = 0; k < Source::kInputs; ++k) in[k] = load(inputs[k] + column);
        }

        DIFFPERF_INLINE void prefetch(Index column) const {
            DIFFPERF_UNROLL
            for (const Real* input : inputs) prefetch_ahead(input + column);
        }

        DIFFPERF_INLINE Particle<Vector<Real>> make_particle(const Source& source, Index column) const {
            Vector<Real> in[Source::kInputs];
            get(column, in);
            return source.make_particle(in);
        }
    };

    explicit GroupRows(const MmdArgs& args)
        : args_(args),
          rows_(ceil_div(get_point_count(args), kTile) * kTile),
          // One vector of padding avoids cache set conflicts between rows.
          pitch_(min_index(kMmdChunk, pad_to_lanes(args.d)) + kLanes<float>),
          buffers_(rows_ * Source::kInputs * pitch_),
          pointers_(rows_) {}

    // Rows past the end of a set read as zeros.
    void seek(Index group, Index first, Index count) {
        alignas(64) static constexpr Real kZeros[kMmdChunk] = {};
        for (Index row = 0; row < rows_; ++row) {
            for (int k = 0; k < Source::kInputs; ++k) {
                const Index rows = get_input_row_count(args_, k);
                Real* buffer = buffers_ + (row * Source::kInputs + k) * pitch_;
                pointers_[row].inputs[k] =
                    row < rows ? read_chunk(args_.data[k], (group * rows + row) * args_.d + first, count, buffer)
                               : kZeros;
            }
        }
    }

    DIFFPERF_INLINE const Row& operator[](Index row) const { return pointers_[row]; }

    // The rows of tile i, and then those of tile j if `Count` has room for them.
    template <int Count>
    DIFFPERF_INLINE std::array<Row, Count> get_tile_rows(Pair tile) const {
        std::array<Row, Count> rows;
        DIFFPERF_UNROLL
        for (int r = 0; r < Count; ++r) rows[r] = pointers_[(r < kTile ? tile.i : tile.j) * kTile + r % kTile];
        return rows;
    }

private:
    const MmdArgs& args_;
    const Index rows_, pitch_;
    Buffer<Real> buffers_;
    Buffer<Row> pointers_;
};

}  // namespace diffperf::DIFFPERF_TARGET
