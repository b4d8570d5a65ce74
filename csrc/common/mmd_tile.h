// Per-element MMD arithmetic on a tile of 4 × 4 particle pairs. docs/design.md has the derivation.
//
// A pair i < j has four sums over D, where c = y_i − y_j:
//     gap form (float32):  e_i·e_j      ‖c‖²   c·e_i          c·e_j
//     exact (float64):     ‖x_i − x_j‖²  ‖c‖²   ‖x_i − y_j‖²   ‖x_j − y_i‖²
// The pair (i, i) has ‖x_i − y_i‖², then the two magnitudes of ParticleSource::add_magnitudes.
#pragma once

#include "arguments/losses.h"
#include "common/mmd_source.h"

namespace diffperf::DIFFPERF_TARGET {

constexpr int kTile = 4;
constexpr int kTileSums = 4 * kTile * kTile;

// Pairs i ≤ j are numbered column by column, both of particles and of tiles.
DIFFPERF_INLINE constexpr Index get_triangle_index(Index i, Index j) { return j * (j + 1) / 2 + i; }
DIFFPERF_INLINE constexpr Index get_triangle_size(Index count) { return get_triangle_index(0, count); }

struct Pair {
    Index i, j;
};

DIFFPERF_INLINE Pair get_triangle_pair(Index index) {
    Index j = Index(sqrtf(2.0f * float(index)));
    while (get_triangle_size(j) > index) --j;
    while (get_triangle_size(j + 1) <= index) ++j;
    return {index - get_triangle_size(j), j};
}

DIFFPERF_INLINE Index count_tiles(const MmdArgs& args) {
    return get_triangle_size(ceil_div(get_point_count(args), kTile));
}

// The offset of the sums of pair i ≤ j in a group's sums.
DIFFPERF_INLINE Index get_sums_offset(Index i, Index j) {
    const Index row = i / kTile, column = j / kTile;
    const Index within = row == column ? get_triangle_index(i % kTile, j % kTile) : i % kTile * kTile + j % kTile;
    return get_triangle_index(row, column) * kTileSums + 4 * within;
}

template <class Source, class V, bool Diagonal>
struct TileSums {
    static constexpr int kRows = Diagonal ? kTile : 2 * kTile;  // the row tile's particles, then the column's
    static constexpr int kCount = Diagonal ? 4 * int(get_triangle_size(kTile)) : kTileSums;

    V sums[kCount] = {};

    DIFFPERF_INLINE void add(const Source& source, const V (&in)[kRows][Source::kInputs]) {
        Particle<V> p[kRows];
        DIFFPERF_UNROLL
        for (int j = 0; j < kRows; ++j) {
            p[j] = source.make_particle(in[j]);
            if constexpr (Diagonal) {
                V* own = sums + 4 * get_triangle_index(j, j);
                const V gap = Source::kExact ? p[j].other - p[j].y : p[j].other;
                own[0] += gap * gap;
                if constexpr (Source::kTracksRounding) source.add_magnitudes(in[j], p[j].y, own[1], own[2]);
            }
            DIFFPERF_UNROLL
            for (int i = 0; i < kTile; ++i) {
                if (Diagonal && i < j) add_pair(sums + 4 * get_triangle_index(i, j), p[i], p[j]);
                if (!Diagonal && j >= kTile) add_pair(sums + 4 * (i * kTile + j - kTile), p[i], p[j]);
            }
        }
    }

    DIFFPERF_INLINE static void add_pair(V* pair, const Particle<V>& i, const Particle<V>& j) {
        const V c = i.y - j.y;
        pair[1] += c * c;
        if constexpr (Source::kExact) {
            const V xx = i.other - j.other, xy = i.other - j.y, yx = j.other - i.y;
            pair[0] += xx * xx, pair[2] += xy * xy, pair[3] += yx * yx;
        } else {
            pair[0] += i.other * j.other, pair[2] += c * i.other, pair[3] += c * j.other;
        }
    }
};

// Accumulates particle j's contribution to the gradients of x_i and y_i, given the pair's four coefficients `k`. In the
// gap form x_i also gets k[0] e_i. With `Folded`, the caller has added every such k[0] to k[1] of (i, i).
template <bool Exact, bool Folded, class V, class Real>
DIFFPERF_INLINE void add_gradient(V& grad_x, V& grad_y, const Particle<V>& i, const Particle<V>& j, const Real* k) {
    const V c = i.y - j.y;
    // One product a statement, so that each becomes a single fused multiply-add.
    grad_x += k[0] * (Exact ? i.other - j.y : Folded ? c : c + i.other);
    grad_x += k[1] * (Exact ? i.other - j.other : j.other);
    grad_y += k[2] * c;
    grad_y += k[3] * (Exact ? i.y - j.other : j.other);
}

}  // namespace diffperf::DIFFPERF_TARGET
