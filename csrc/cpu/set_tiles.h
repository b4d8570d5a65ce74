// Splits large sets into tiles of points, and iterates over the unordered pairs of tiles.
#pragma once

#include <sched.h>

#include <algorithm>

#include "arguments/sets.h"
#include "cpu/parallel.h"

namespace diffperf::DIFFPERF_TARGET {

constexpr int kTile = 128;  // points at most; a multiple of 16

// Calls `visit` with a value of the type that the points are stored in.
template <class Visitor>
auto dispatch_dtype(DType dtype, Visitor visit) {
    return dtype == DType::float32 ? visit(float{}) : visit(double{});
}

// Compensated summation, because the MMD's three sums cancel.
template <class T>
struct CompensatedSum {
    T high{}, low{};

    DIFFPERF_INLINE void add(T term) {
        const T sum = high + term, added = sum - high;
        low += (high - (sum - added)) + (term - added);
        high = sum;
    }
    DIFFPERF_INLINE void add(const CompensatedSum& other, double multiplicity = 1) {
        add(multiplicity * other.high), add(multiplicity * other.low);
    }
};

inline CompensatedSum<double> sum_compensated_lanes(const CompensatedSum<Doubles>& lanes) {
    CompensatedSum<double> sum;
    for (int lane = 0; lane < kLanes<double>; ++lane) sum.add({lanes.high[lane], lanes.low[lane]});
    return sum;
}

// A zero-initialised Buffer.
template <class T>
class ZeroedBuffer : public Buffer<T> {
public:
    explicit ZeroedBuffer(Index count) : Buffer<T>(count) { memset(static_cast<void*>(*this), 0, count * sizeof(T)); }
};

// Consecutive points of one set.
template <class Stored>
struct Tile {
    Index group, tile_index;  // tile_index runs over all groups
    int set;                  // 0 for x, 1 for y
    Index first;              // within the group's set
    int count;
    Index d;
    const Stored *data, *centre;
    const double* norms;  // squared, about the centre

    // Indices past the end are clamped to the last point.
    DIFFPERF_INLINE const Stored* point(int i) const { return data + min_index(i, count - 1) * d; }
};

// Blocks a job until all earlier rounds on its two tiles have completed.
class OrderingBarrier {
public:
    OrderingBarrier(std::atomic<Index>& a, std::atomic<Index>& b, Index round) : a_(a), b_(b), round_(round) {}

    void wait() const {
        while (a_.load(std::memory_order_acquire) < round_ || b_.load(std::memory_order_acquire) < round_)
            sched_yield();
    }
    void release() const {
        wait();
        a_.store(round_ + 1, std::memory_order_release);
        if (&b_ != &a_) b_.store(round_ + 1, std::memory_order_release);
    }

private:
    std::atomic<Index>&a_, &b_;
    Index round_;
};

template <class Stored>
class TiledSets {
public:
    const Sets sets;
    const Index size, x_tiles, tiles;  // points in a tile; tiles of one group

    explicit TiledSets(const Sets& sets)
        : sets(sets),
          size(get_even_tile_size(max_index(sets.m, sets.n))),
          x_tiles(ceil_div(sets.m, size)),
          tiles(x_tiles + ceil_div(sets.n, size)),
          centres_(sets.groups * sets.d),
          norms_(sets.groups * tiles * kTile),
          squared_mean_distances_(sets.groups) {}

    Index get_point_count(int set) const { return set ? sets.n : sets.m; }
    Index get_total_tile_count() const { return sets.groups * tiles; }

    // The squared distance between the means of x and y.
    double get_squared_mean_distance(Index group) const { return squared_mean_distances_[group]; }

    Tile<Stored> tile(Index tile_index) const {
        const Index group = tile_index / tiles, index = tile_index % tiles;
        const int set = index >= x_tiles;
        const Index first = (index - set * x_tiles) * size;
        const int count = int(min_index(size, get_point_count(set) - first));
        const Stored* data =
            static_cast<const Stored*>(sets.points[set]) + (group * get_point_count(set) + first) * sets.d;
        return {
            group, tile_index, set, first, count, sets.d, data, centres_ + group * sets.d, norms_ + tile_index * kTile};
    }

    template <class Visitor>
    void for_each_tile(Visitor visit) const {
        parallel_for_ranges(get_total_tile_count(), sets.groups * (sets.m + sets.n) * sets.d,
                            [&](Index begin, Index end) {
                                for (Index tile_index = begin; tile_index < end; ++tile_index) visit(tile(tile_index));
                            });
    }

    // Calls `visit(workspace, a, b, barrier)` for each unordered pair of a group's tiles, a = b included.
    //
    // Round r pairs the tiles whose indices sum to r modulo the tile count. So each tile occurs once per round, and the
    // updates that `visit` makes after `barrier.wait()` have the same order for any thread count.
    template <class Workspace, class Visitor>
    void for_each_pair(Visitor visit) const {
        ZeroedBuffer<std::atomic<Index>> rounds(get_total_tile_count());
        const Index work = sets.groups * (sets.m + sets.n) * size * sets.d;
        parallel_for_queue(tiles * get_total_tile_count(), work, [&](JobQueue& queue) {
            Buffer<Workspace> storage(1);
            Workspace& workspace = *new (storage) Workspace;
            for (Index job = queue.take(); job < queue.count; job = queue.take()) {
                const Index round = job / get_total_tile_count(), tile_index = job % get_total_tile_count(),
                            index = tile_index % tiles;
                const Index partner = (round + tiles - index) % tiles;
                if (partner < index) continue;
                Tile<Stored> a = tile(tile_index), b = tile(tile_index - index + partner);
                // The rows are always the earlier points, so that equal sets round identically in all three sums.
                if (b.first < a.first) std::swap(a, b);
                const OrderingBarrier barrier(rounds[a.tile_index], rounds[b.tile_index], round);
                visit(workspace, a, b, barrier);
                barrier.release();
            }
        });
    }

    // Computes each group's mean, and each point's squared distance from it.
    void compute_centres() {
        const Index d = sets.d;
        ZeroedBuffer<double> sums(get_total_tile_count() * d);
        for_each_tile([&](const Tile<Stored>& tile) {
            double* sum = sums + tile.tile_index * d;
            for (int i = 0; i < tile.count; ++i) add_point(tile.point(i), sum);
        });
        for (Index group = 0; group < sets.groups; ++group) compute_group_centre(group, sums + group * tiles * d);
        for_each_tile([&](const Tile<Stored>& tile) {
            double* norms = norms_ + tile.tile_index * kTile;
            for (int i = 0; i < tile.count; ++i) norms[i] = compute_squared_distance(tile.point(i), tile.centre, d);
            std::fill(norms + tile.count, norms + kTile, norms[tile.count - 1]);
        });
    }

    static double compute_squared_distance(const Stored* u, const Stored* v, Index d) {
        constexpr int kSums = 4;
        Doubles sums[kSums] = {};
        const auto add = [&](int sum, Index k) {
            const Doubles gap = load_as<double>(u + k) - load_as<double>(v + k);
            sums[sum] += gap * gap;
        };
        Index k = 0;
        for (; k + kSums * kLanes<double> <= d; k += kSums * kLanes<double>) {
            DIFFPERF_UNROLL
            for (int sum = 0; sum < kSums; ++sum) add(sum, k + sum * kLanes<double>);
        }
        for (; k + kLanes<double> <= d; k += kLanes<double>) add(0, k);
        double total = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
        for (; k < d; ++k) total += square(double(u[k]) - double(v[k]));
        return total;
    }

private:
    ZeroedBuffer<Stored> centres_;
    Buffer<double> norms_, squared_mean_distances_;

    static Index get_even_tile_size(Index points) { return 16 * ceil_div(points, 16 * ceil_div(points, kTile)); }

    template <class T>
    void add_point(const T* __restrict point, double* __restrict sum) const {
        for (Index k = 0, d = sets.d; k < d; ++k) sum[k] += point[k];
    }

    void compute_group_centre(Index group, double* sums) {
        const Index d = sets.d;
        double* set_sums[2] = {sums, sums + x_tiles * d};
        for (Index index = 1; index < tiles; ++index) {
            if (index != x_tiles) add_point(sums + index * d, set_sums[index > x_tiles]);
        }
        double gap = 0;
        const double inverse_count = 1.0 / (sets.m + sets.n), inverse_m = 1.0 / sets.m,
                     inverse_n = 1.0 / max_index(sets.n, 1);
        for (Index k = 0; k < d; ++k) {
            const double x = set_sums[0][k], y = sets.n ? set_sums[1][k] : 0, mean = (x + y) * inverse_count;
            gap += square(x * inverse_m - y * inverse_n);
            // Rounded to float32, so that subtracting it from float32 points is exact in float64.
            centres_[group * d + k] = Stored(fabs(mean) < 1e38 ? double(float(mean)) : mean);
        }
        squared_mean_distances_[group] = gap;
    }
};

}  // namespace diffperf::DIFFPERF_TARGET
