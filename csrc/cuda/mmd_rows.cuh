// A thread's packets from the rows of one or two tiles of particles.
#pragma once

#include "common/mmd_tile.h"
#include "cuda/memory.cuh"

namespace diffperf::DIFFPERF_TARGET {

template <class Source, int Rows, int Width>
struct TilePackets {
    using Real = typename Source::Real;
    using Stored = std::conditional_t<Source::kInputs == 2, Real, float>;  // IMM has no float64 data

    Packet<Width> packets[Rows][Source::kInputs];

    // Loads zeros for rows past the end of a set, and for all rows if `enabled` is false.
    __device__ __forceinline__ void fetch(const MmdArgs& args, Index group, Pair tile, Index column, bool enabled) {
        DIFFPERF_UNROLL
        for (int r = 0; r < Rows; ++r) {
            const Index row = (r < kTile ? tile.i : tile.j) * kTile + r % kTile;
            DIFFPERF_UNROLL
            for (int k = 0; k < Source::kInputs; ++k) {
                const Index rows = Source::kExact ? get_input_row_count(args, k) : args.m;
                packets[r][k].fetch(args.data[k], (group * rows + row) * args.d + column, enabled && row < rows);
            }
        }
    }

    __device__ __forceinline__ void get(const MmdArgs& args, int lane, Real (&in)[Rows][Source::kInputs]) const {
        DIFFPERF_UNROLL
        for (int r = 0; r < Rows; ++r) {
            DIFFPERF_UNROLL
            for (int k = 0; k < Source::kInputs; ++k)
                in[r][k] = packets[r][k].template get<Stored>(args.data[k].dtype, lane);
        }
    }
};

template <bool Imm, bool OneTile, int Width>
struct MmdVariant {
    static constexpr bool kImm = Imm, kOneTile = OneTile;
    static constexpr int kWidth = Width;
};

// Calls `visit` with the kernel variant for `args`. Groups of several tiles re-read their rows from the cache, and IMM
// rarely has 16-bit x0 and noise, so neither has a variant of width 8.
template <bool Imm, class Visitor>
void dispatch_variant(const MmdArgs& args, Visitor visit) {
    const int width = args.exact ? 1 : select_packet_width(args.data, args.d);
    if (get_point_count(args) > kTile)
        return width == 1 ? visit(MmdVariant<Imm, false, 1>{}) : visit(MmdVariant<Imm, false, 4>{});
    if constexpr (!Imm) {
        if (width == 8) return visit(MmdVariant<Imm, true, 8>{});
    }
    return width == 1 ? visit(MmdVariant<Imm, true, 1>{}) : visit(MmdVariant<Imm, true, 4>{});
}

}  // namespace diffperf::DIFFPERF_TARGET
