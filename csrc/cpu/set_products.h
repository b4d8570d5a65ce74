// Register-blocked products between two tiles of points, and the packing that feeds them.
#pragma once

#include "cpu/set_tiles.h"
#include "cpu/transpose.h"

namespace diffperf::DIFFPERF_TARGET {

constexpr int kDepth = 128;                        // coordinates that are packed at once; a multiple of 32
constexpr int kRows = kVectorBytes == 64 ? 8 : 6;  // of a block of sums, which is two vectors wide
constexpr int kPitch = kTile + 16;                 // of a matrix of pairs, whose columns must not share a cache set
constexpr int kPaddedTile = ceil_div(kTile, kRows) * kRows;

// Float32 partial sums have at most this many terms. With duplicate points the error grows linearly with it.
constexpr int kMaxFloat32Terms = 32;

template <class Real>
constexpr int kWidth = 2 * kLanes<Real>;

// [i][j] belongs to point i of one tile and point j of another. Whole blocks are read, so it starts as zeros.
template <class Real>
struct PairMatrix {
    alignas(64) Real values[kPaddedTile][kPitch] = {};

    DIFFPERF_INLINE Real* operator[](int row) { return values[row]; }
    DIFFPERF_INLINE const Real* operator[](int row) const { return values[row]; }
};

// Cache lines that `sum_block` prefetches, one every two steps. A burst of prefetches would stall the core.
class PrefetchList {
public:
    static constexpr int kCapacity = 64;
    const void* lines[kCapacity];

    PrefetchList() { std::fill_n(lines, kCapacity, this); }
    void clear() { count_ = 0; }

    template <class T>
    DIFFPERF_INLINE void add(const T* first, Index count) {
        for (Index k = 0; k < count; k += 64 / sizeof(T)) lines[count_++ % kCapacity] = first + k;
    }

private:
    unsigned count_ = 0;
};

enum class Term { product, squared_difference };

// c[row][column] (+)= Σ term(a[row][step], b[step][column]) for kRows rows. The steps of b are kWidth apart.
template <class Real, Term Kind, int Vectors, int ARow, int AStep, int CRow>
__attribute__((noinline)) void sum_block(const Real* a, const Real* b, int steps, Real* c, bool accumulates,
                                         const void* const* prefetches) {
    Vector<Real> sums[kRows * Vectors];
    const auto for_each_sum = [](auto visit) __attribute__((always_inline)) {
        DIFFPERF_UNROLL
        for (int s = 0; s < kRows * Vectors; ++s) visit(s, s / Vectors, s % Vectors);
    };
    for_each_sum([&](int s, int, int) { sums[s] = Vector<Real>{}; });
    const auto add_step = [&]() __attribute__((always_inline)) {
        const Vector<Real> columns[2] = {load(b), load(b + (Vectors - 1) * kLanes<Real>)};
        for_each_sum([&](int s, int row, int v) {
            if constexpr (Kind == Term::product) {
                sums[s] += a[row * ARow] * columns[v];
            } else {
                const Vector<Real> gap = a[row * ARow] - columns[v];
                sums[s] += gap * gap;
            }
        });
        a += AStep, b += kWidth<Real>;
    };
    for (; steps >= 2; steps -= 2) __builtin_prefetch(*prefetches++, 0, 2), add_step(), add_step();
    if (steps) add_step();
    if (accumulates) for_each_sum([&](int s, int row, int v) { sums[s] += load(c + row * CRow + v * kLanes<Real>); });
    for_each_sum([&](int s, int row, int v) { store(c + row * CRow + v * kLanes<Real>, sums[s]); });
}

// The first `count` numbers, then zeros.
template <class Real, class Stored>
DIFFPERF_INLINE Vector<Real> load_partial(const Stored* from, int count) {
    if (__builtin_expect(count >= kLanes<Real>, 1)) return load_as<Real>(from);
    Real values[kLanes<Real>];
    DIFFPERF_UNROLL
    for (int lane = 0; lane < kLanes<Real>; ++lane) values[lane] = lane < count ? Real(from[lane]) : 0;
    return load(values);
}

// Up to kDepth coordinates of a tile's points from `first`, minus the centre if `load_centred_labels`.
template <class Stored>
struct Slice {
    const Stored *data, *centre;
    Index d;
    int count, depth;

    Slice(const Tile<Stored>& tile, Index first, bool centred = true)
        : data(tile.data + first),
          centre{centred ? tile.centre + first : kOrigin},
          d(tile.d),
          count(tile.count),
          depth(int(min_index(kDepth, tile.d - first))) {}

    template <class Real>
    DIFFPERF_INLINE Vector<Real> vector(int point, int k) const {
        return load_partial<Real>(data + min_index(point, count - 1) * d + k, depth - k) -
               load_partial<Real>(centre + k, depth - k);
    }

private:
    static constexpr Stored kOrigin[kDepth] = {};
};

// The hardware prefetcher misses the large stride between points.
template <class Stored>
DIFFPERF_INLINE void prefetch_slice(PrefetchList& prefetches, const Tile<Stored>& tile, int point, Index first) {
    if (point < tile.count && first < tile.d)
        prefetches.add(tile.point(point) + first, min_index(kDepth, tile.d - first));
}

// Per-thread packing buffers for one slice of each tile.
class PackedSlices {
public:
    // out[i][j] = Σ_k term(a_i[k], b_j[k]). Products use centred points, and differences use the raw points.
    template <Term Kind, class Stored>
    void sum_over_coordinates(const Tile<Stored>& a, const Tile<Stored>& b, PairMatrix<double>& out) {
        constexpr int kColumns = kWidth<double>;
        const bool symmetric = a.tile_index == b.tile_index;
        for (Index first = 0; first < a.d; first += kDepth) {
            const Slice<Stored> rows(a, first, Kind == Term::product), columns(b, first, Kind == Term::product);
            pack_rows(rows), pack_columns(columns);
            int fetched = 0;
            for (int j = 0; j < b.count; j += kColumns) {
                for (int i = 0; i < (symmetric ? min_index(a.count, j + kColumns) : a.count); i += kRows, ++fetched) {
                    prefetches_.clear();
                    prefetch_slice(prefetches_, a, fetched, first + kDepth),
                        prefetch_slice(prefetches_, b, fetched, first + kDepth);
                    sum_block<double, Kind, 2, kDepth, 1, kPitch>(rows_[i], panels_ + j * kDepth, rows.depth,
                                                                  out[i] + j, first > 0, prefetches_.lines);
                }
            }
        }
        for (int i = 0; symmetric && i < a.count; ++i) {
            for (int j = 0; j < i / kColumns * kColumns; ++j) out[i][j] = out[j][i];
        }
    }

    // For each of `rows` rows i of the weights, or columns if Transposed, finds Σ_j weights[i][j] · source(j, k).
    // `source(j, k)` is a vector of coordinates from k on, and `sink(i, k, sums)` takes a block of kRows × kWidth sums.
    // `add_prefetches(prefetches, i, k)` lists the memory that `sink` will access.
    template <bool Transposed, class Real, class Load, class AddPrefetches, class Sink>
    void sum_over_points(const PairMatrix<Real>& weights, int rows, int points, int depth, Load source,
                         AddPrefetches add_prefetches, Sink sink) {
        constexpr int kColumns = kWidth<Real>, kRow = Transposed ? 1 : kPitch, kStep = Transposed ? kPitch : 1;
        constexpr int kRun = std::is_same_v<Real, float> ? kMaxFloat32Terms : kTile;
        Real* panels = get_panels<Real>();
        for (int j = 0; j < points; ++j) {
            for (int k = 0; k < depth; k += kColumns) {
                Real* to = panels + k * kTile + j * kColumns;
                store(to, source(j, k));
                if (k + kLanes<Real> < depth) store(to + kLanes<Real>, source(j, k + kLanes<Real>));
            }
        }
        alignas(64) Real sums[kRows][kColumns] = {};
        for (int k = 0; k < depth; k += kColumns) {
            const auto block = depth - k > kLanes<Real> ? sum_block<Real, Term::product, 2, kRow, kStep, kColumns>
                                                        : sum_block<Real, Term::product, 1, kRow, kStep, kColumns>;
            for (int i = 0; i < rows; i += kRows) {
                prefetches_.clear(), add_prefetches(prefetches_, i, k);
                for (int j = 0; j < points; j += kRun) {
                    const Real* own = Transposed ? weights[j] + i : weights[i] + j;
                    block(own, panels + k * kTile + j * kColumns, int(min_index(kRun, points - j)), sums[0], j > 0,
                          prefetches_.lines + j / 2);
                }
                sink(i, k, sums);
            }
        }
    }

private:
    PrefetchList prefetches_;
    alignas(64) double rows_[kPaddedTile][kDepth];
    alignas(64) double panels_[kTile * kDepth];
    alignas(64) float float32_panels_[kTile * kDepth];

    template <class Real>
    Real* get_panels() {
        if constexpr (std::is_same_v<Real, float>)
            return float32_panels_;
        else
            return panels_;
    }

    template <class Stored>
    void pack_rows(const Slice<Stored> slice) {
        for (int i = 0; i < ceil_div(slice.count, kRows) * kRows; ++i) {
            for (int k = 0; k < slice.depth; k += kLanes<double>)
                store(&rows_[i][k], slice.template vector<double>(i, k));
        }
    }

    // To [panel][coordinate][point].
    template <class Stored>
    void pack_columns(const Slice<Stored> slice) {
        constexpr int kColumns = kWidth<double>, kSide = kLanes<double>;
        for (int j = 0; j < ceil_div(slice.count, kColumns) * kColumns; j += kSide) {
            double* panel = panels_ + j / kColumns * kColumns * kDepth + j % kColumns;
            for (int k = 0; k < slice.depth; k += kSide) {
                Doubles block[kSide];
                DIFFPERF_UNROLL
                for (int row = 0; row < kSide; ++row) block[row] = slice.template vector<double>(j + row, k);
                transpose(block);
                DIFFPERF_UNROLL
                for (int row = 0; row < kSide; ++row) store(panel + (k + row) * kColumns, block[row]);
            }
        }
    }
};

}  // namespace diffperf::DIFFPERF_TARGET
