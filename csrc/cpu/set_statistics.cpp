// Other all-pairs statistics: the median distance, KID, and the statistics of a permutation test.
#include <numeric>

#include "cpu/set_distances.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

constexpr uint16_t kBfloat16One = 0x3F80;  // in bfloat16

// SplitMix64's output function, as a number in [0, 1).
DIFFPERF_INLINE double sample_uniform(uint64_t seed, uint64_t index) {
    uint64_t z = seed + index * 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return bit_cast<double>((z ^ (z >> 31)) >> 12 | 0x3FF0000000000000) - 1;
}

struct Range {
    double low, high;
};

// Estimates a range around the median from sampled pairs. It holds about 5% of the pairs, and misses the median with
// probability about 0.001.
template <class Stored>
Range estimate_median_range(const Sets& sets) {
    constexpr int kSample = 4096, kMargin = 105;
    const auto* points = static_cast<const Stored*>(sets.points[0]);
    Buffer<double> buffer(kSample);
    double* const sample = buffer;
    for (int s = 0; s < kSample; ++s) {
        const Index i = Index(sample_uniform(0, 2 * s) * sets.m);
        const Index j = (i + 1 + Index(sample_uniform(0, 2 * s + 1) * (sets.m - 1))) % sets.m;
        const double q = TiledSets<Stored>::compute_squared_distance(points + i * sets.d, points + j * sets.d, sets.d);
        sample[s] = q == q ? q : HUGE_VAL;
    }
    double *const low = sample + kSample / 2 - kMargin, *const high = sample + kSample / 2 + kMargin;
    std::nth_element(sample, low, sample + kSample);
    std::nth_element(low + 1, high, sample + kSample);
    return {*low * (1 - 1e-12), *high * (1 + 1e-12)};  // dot products and differences round differently
}

struct Candidates {
    Distances distances;
    double kept[kTile * kTile];
};

// The lower median over all pairs. Only the distances within a range are kept, and those below it are counted.
template <class Stored>
double find_median(const Sets& sets) {
    constexpr Index kMinPairsToSample = 50000;
    constexpr Range kFullRange{0, HUGE_VAL};
    const Index pairs = sets.m * (sets.m - 1) / 2;
    TiledSets<Stored> tiled(sets);
    tiled.compute_centres();
    Buffer<double> buffer(pairs);
    double* const kept = buffer;
    for (const Range range :
         {pairs < kMinPairsToSample ? kFullRange : estimate_median_range<Stored>(sets), kFullRange}) {
        std::atomic<Index> all_below{0}, all_kept{0};
        tiled.template for_each_pair<Candidates>(
            [&](Candidates& space, const Tile<Stored>& a, const Tile<Stored>& b, const OrderingBarrier&) {
                space.distances.compute(a, b);
                const double low = range.low, high = range.high;
                Index below = 0, count = 0;
                for (int i = 0; i < a.count; ++i) {
                    const double* row = space.distances.q[i];
                    for (int j = a.tile_index == b.tile_index ? i + 1 : 0, columns = b.count; j < columns; ++j) {
                        const double q = row[j];
                        space.kept[count] = q;
                        below += q < low, count += (q >= low) & (q <= high);
                    }
                }
                all_below += below;
                memcpy(kept + all_kept.fetch_add(count), space.kept, count * sizeof(double));
            });
        const Index rank = (pairs - 1) / 2 - all_below;
        if (rank < 0 || rank >= all_kept) continue;
        std::nth_element(kept, kept + rank, kept + all_kept);
        return kept[rank];
    }
    return NAN;
}

struct Products {
    PackedSlices packs;
    PairMatrix<double> products;
    KernelRow row;
};

template <class Stored>
double compute_polynomial_mmd(const Sets& sets) {
    const TiledSets<Stored> tiled(sets);  // not centred, as this kernel depends on the origin
    PairSums<Stored> sums(tiled);
    const double inverse_d = 1.0 / sets.d;
    tiled.template for_each_pair<Products>(
        [&](Products& space, const Tile<Stored>& a, const Tile<Stored>& b, const OrderingBarrier& barrier) {
            space.packs.sum_over_coordinates<Term::product>(a, b, space.products);
            CompensatedSum<Doubles> sum;
            double* values = space.row.values;
            std::fill(values + b.count, values + kTile, 0.0);
            for (int i = 0; i < a.count; ++i) {
                for (int j = 0; j < b.count; ++j) {
                    const double t = inverse_d * space.products[i][j];
                    values[j] = t * (3 + t * (3 + t));  // (t + 1)³ − 1
                }
                if (a.tile_index == b.tile_index) values[i] = 0;
                sum.add(space.row.sum(b.count));
            }
            barrier.wait();
            sums.add(a, b, sum);
        });
    double means[4];
    sums.write_means(0, true, means);
    return means[0];
}

// With s the centred labels, a split's MMD is (1 / m + 1 / n)² sᵀ K s. K s is one float32 product for all splits. Each
// tile of K is centred first, or its mean would absorb the digits that distinguish the splits.
template <class Stored>
class SplitStatistics {
public:
    explicit SplitStatistics(const SplitArgs& args)
        : args_(args),
          splits_(args.splits),
          x_fraction_(double(args.m) / args.pooled.m),
          tiled_(args.pooled),
          label_sums_(tiled_.tiles * splits_),
          quadratic_forms_(tiled_.tiles * splits_),
          first_forms_(tiled_.tiles),
          deviations_(tiled_.tiles) {}

    void run() {
        tiled_.compute_centres();
        tiled_.for_each_tile([&](const Points& tile) {
            double* __restrict sums = label_sums_ + tile.tile_index * splits_;
            for (int i = 0; i < tile.count; ++i) {
                const uint16_t* row = get_labels(tile, i);
                for (Index split = 0; split < splits_; ++split) sums[split] += from_bfloat16(row[split]);
            }
            for (Index split = 0; split < splits_; ++split) sums[split] -= x_fraction_ * tile.count;
        });
        tiled_.template for_each_pair<Workspace>([&](Workspace& space, const Points& a, const Points& b,
                                                     const OrderingBarrier& barrier) { visit(space, a, b, barrier); });

        const double scale = 1.0 / args_.m + 1.0 / (args_.pooled.m - args_.m);
        const double zero[kLanes<double>] = {};
        KernelRow diagonal;
        diagonal.compute<false>(args_.kernel, 0, zero, 1);
        const auto compute_statistic = [&](const double* quadratic_forms, Index stride) {
            double sum = 0;
            for (Index tile_index = 0; tile_index < tiled_.tiles; ++tile_index)
                sum += quadratic_forms[tile_index * stride];
            return scale * (scale * sum + diagonal.values[0]);
        };
        args_.statistics[0] = compute_statistic(first_forms_, 1);
        const double deviation = std::accumulate(deviations_ + 0, deviations_ + tiled_.tiles, 0.0);
        args_.statistics[1] = 0x1p-21 * deviation / square(double(args_.pooled.m));
        for (Index split = 0; split < splits_; ++split)
            args_.statistics[2 + split] = compute_statistic(quadratic_forms_ + split, splits_);
    }

private:
    using Points = Tile<Stored>;

    struct Workspace {
        Distances distances;
        PairMatrix<float> weights;
        KernelRow row;
    };

    const SplitArgs& args_;
    const Index splits_;
    const double x_fraction_;
    TiledSets<Stored> tiled_;
    ZeroedBuffer<double> label_sums_, quadratic_forms_, first_forms_;  // per tile, without K's diagonal
    ZeroedBuffer<double> deviations_;  // Σ |k − mean|, which the float32 error grows with

    const uint16_t* get_labels(const Points& tile, int i) const { return args_.labels + (tile.first + i) * splits_; }

    static DIFFPERF_INLINE Floats load_centred_labels(const uint16_t* labels, Index count, float fraction) {
        const Words words = load_partial<uint32_t>(labels, int(min_index(count, kLanes<float>))) << 16;
        return bit_cast<Floats>(words) - fraction;
    }

    void visit(Workspace& space, const Points& a, const Points& b, const OrderingBarrier& barrier) {
        const bool is_diagonal = a.tile_index == b.tile_index;
        PairMatrix<double>& k = space.distances.q;
        space.distances.compute(a, b);
        alignas(64) double first_split[kTile] = {};
        for (int j = 0; j < b.count; ++j) first_split[j] = from_bfloat16(*get_labels(b, j)) - x_fraction_;
        Doubles sum = {}, first_form = {};
        for (int i = 0; i < a.count; ++i) {
            space.row.template compute<false>(args_.kernel, 0, k[i], b.count);
            if (is_diagonal) space.row.values[i] = 0;
            Doubles form = {};
            for (int j = 0; j < b.count; j += kLanes<double>) {
                const Doubles values = load(space.row.values + j);
                store(k[i] + j, values);
                sum += values, form += values * load(first_split + j);
            }
            first_form += form * (from_bfloat16(*get_labels(a, i)) - x_fraction_);
        }
        const double mean = sum_lanes(sum) / max_index(a.count * (b.count - is_diagonal), 1);
        const double normaliser = convert_to_float32(k, a.count, b.count, is_diagonal, mean, space.weights),
                     multiplicity = is_diagonal ? 1 : 2;

        barrier.wait();
        deviations_[a.tile_index] += multiplicity * normaliser;
        first_forms_[a.tile_index] += multiplicity * sum_lanes(first_form);
        double* const quadratic_forms = quadratic_forms_ + a.tile_index * splits_;
        const double *a_sums = label_sums_ + a.tile_index * splits_, *b_sums = label_sums_ + b.tile_index * splits_;
        for (Index split = 0; split < splits_; ++split) {
            const double squares = a_sums[split] * (1 - 2 * x_fraction_) + a.count * x_fraction_ * (1 - x_fraction_);
            quadratic_forms[split] +=
                multiplicity * mean * (a_sums[split] * b_sums[split] - (is_diagonal ? squares : 0));
        }
        for (Index first = 0; first < splits_; first += kDepth) {
            const int depth = int(min_index(kDepth, splits_ - first)), count = a.count;
            const Index pitch = splits_;
            const uint16_t *labels_a = get_labels(a, 0) + first, *labels_b = get_labels(b, 0) + first;
            const float fraction = float(x_fraction_);
            alignas(64) float found[kDepth] = {};
            const auto source = [=](int j, int at) {
                return load_centred_labels(labels_b + j * pitch + at, depth - at, fraction);
            };
            const auto add_prefetches = [=](PrefetchList& prefetches, int i, int at) {
                for (int row = i; row < min_index(i + kRows, count); ++row)
                    prefetches.add(labels_a + row * pitch + at, 1);
            };
            const auto sink = [=, &found](int i, int at, const float (&sums)[kRows][kWidth<float>]) {
                for (int v = 0; v < min_index(kWidth<float>, depth - at); v += kLanes<float>) {
                    Floats form = {};
                    for (int row = 0; row < min_index(kRows, count - i); ++row) {
                        form += load_centred_labels(labels_a + (i + row) * pitch + at + v, depth - at - v, fraction) *
                                load(sums[row] + v);
                    }
                    store(found + at + v, load(found + at + v) + form);
                }
            };
            space.distances.packs.template sum_over_points<false>(space.weights, count, b.count, depth, source,
                                                                  add_prefetches, sink);
            for (int at = 0; at < depth; ++at) quadratic_forms[first + at] += multiplicity * normaliser * found[at];
        }
    }

    // Writes (k − mean) / Σ |k − mean|, which fits float32, with a zero diagonal. Returns the divisor.
    static double convert_to_float32(PairMatrix<double>& k, int rows, int columns, bool is_diagonal, double mean,
                                     PairMatrix<float>& out) {
        double normaliser = 0x1p-1000;
        for (int i = 0; i < rows; ++i) {
            double* row = k[i];
            if (is_diagonal) row[i] = mean;
#pragma omp simd reduction(+ : normaliser)
            for (int j = 0; j < columns; ++j) normaliser += fabs(row[j] - mean);
        }
        const double inverse = 1 / normaliser;
        for (int i = 0; i < rows; ++i) {
            for (int j = 0; j < columns; ++j) out[i][j] = float((k[i][j] - mean) * inverse);
        }
        return normaliser;
    }
};

}  // namespace

double median_squared_distance(const Sets& sets) {
    return dispatch_dtype(sets.dtype, [&](auto stored) { return find_median<decltype(stored)>(sets); });
}

double polynomial_mmd(const Sets& sets) {
    return dispatch_dtype(sets.dtype, [&](auto stored) { return compute_polynomial_mmd<decltype(stored)>(sets); });
}

// Selection sampling: a point is assigned to x with probability remaining_x / remaining_points.
void draw_splits(uint64_t seed, Index m, Index points, Index splits, uint16_t* labels) {
    constexpr Index kSplitsPerJob = 256;
    parallel_for_ranges(ceil_div(splits, kSplitsPerJob), points * splits, [=](Index begin, Index end) {
        for (Index first = begin * kSplitsPerJob; first < end * kSplitsPerJob; first += kSplitsPerJob) {
            const Index count = min_index(kSplitsPerJob, splits - first);
            double remaining_x[kSplitsPerJob];
            std::fill(remaining_x, remaining_x + kSplitsPerJob, double(m));
            for (Index point = 0; point < points; ++point) {
                const Index at = point * splits + first;
                const double remaining_points = double(points - point);
                for (Index split = 0; split < count; ++split) {
                    const bool is_selected = sample_uniform(seed, at + split) * remaining_points < remaining_x[split];
                    labels[at + split] = is_selected ? kBfloat16One : 0;
                    remaining_x[split] -= is_selected ? 1.0 : 0.0;
                }
            }
        }
    });
}

void split_statistics(const SplitArgs& args) {
    dispatch_dtype(args.pooled.dtype, [&](auto stored) { SplitStatistics<decltype(stored)>(args).run(); });
}

}  // namespace diffperf::DIFFPERF_TARGET
