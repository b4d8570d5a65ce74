// The MMD of large sets: the loss and both gradients from one visit to each pair of tiles.
//
// With W the kernel's derivatives, a point's gradient is Σ_j W_ij (z_i − z_j) = z_i Σ_j W_ij − (W z)_i on centred
// points. Distances and the loss are float64. Float32 data first tries W z in float32, and a group whose terms turn out
// to cancel too much is recomputed in float64.
#include "cpu/pages.h"
#include "cpu/set_distances.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

// Even with duplicate points, whose rounding errors correlate, the float32 error is about 2e-7 of the summed norms of
// the terms of W z.
constexpr double kMaxCancellation = 256;

constexpr int kMinFloat32Dimension = 32;           // with fewer, the kernel's own cost dominates
constexpr double kMinFloat32Derivative = 0x1p-80;  // smaller ones count as zero, since subnormal products are slow

// Below this fraction of their squared norms, the two terms of a pair's gradient cancel too much even for float64.
constexpr double kNearGradientThreshold = 0x1p-20;

// For each point of a tile: Σ_j W_ij, and Σ_j W_ij ‖z_j‖ over the pairs that were multiplied in float32.
struct Totals {
    alignas(64) double derivatives[kTile], lengths[kTile];
};

struct Workspace {
    Distances distances;
    PairMatrix<float> float32_derivatives;
    KernelRow row;
    Totals row_totals, column_totals;
};

template <class Stored>
class SetMmd {
public:
    explicit SetMmd(const SetsArgs& args)
        : args_(args),
          d_(args.sets.d),
          tiled_(args.sets),
          sums_(tiled_),
          totals_(has_gradient() ? tiled_.get_total_tile_count() : 0),
          squared_gradients_(tiled_.get_total_tile_count()),
          modes_(args.sets.groups) {}

    void run() {
        tiled_.compute_centres();
        for (int set = 0; set < 2; ++set) {
            advise_huge_pages({args_.derivatives[set], DType::float64},
                              args_.sets.groups * tiled_.get_point_count(set) * d_);
        }
        for (Index group = 0; group < args_.sets.groups; ++group) {
            modes_[group] = should_try_float32(group) ? Mode::float32 : Mode::float64;
        }
        visit_all();
        bool needs_float64 = false;
        for (Index group = 0; group < args_.sets.groups; ++group) {
            sums_.write_means(group, args_.kernel.options.unbiased, args_.means + 4 * group);
            const bool failed = modes_[group] == Mode::float32 && !(is_accurate(group, 0) && is_accurate(group, 1));
            modes_[group] = failed ? Mode::float64 : Mode::done;
            needs_float64 |= failed;
        }
        if (needs_float64) visit_all();
    }

private:
    enum class Mode { float32, float64, done };
    using Points = Tile<Stored>;

    const SetsArgs& args_;
    const Index d_;
    TiledSets<Stored> tiled_;
    PairSums<Stored> sums_;
    Buffer<Totals> totals_;
    Buffer<double> squared_gradients_;
    Buffer<Mode> modes_;

    bool has_gradient() const { return args_.derivatives[0] || args_.derivatives[1]; }

    double* get_gradient(const Points& tile) const {
        double* all = args_.derivatives[tile.set];
        return all ? all + (tile.group * tiled_.get_point_count(tile.set) + tile.first) * d_ : nullptr;
    }

    // The factor from the kernel's derivative at a pair to the coefficient of its difference.
    double get_pair_factor(int a_set, int b_set) const {
        if (a_set == b_set) return 4 / count_pairs_within(tiled_.get_point_count(a_set), args_.kernel.options.unbiased);
        return -4 / (double(args_.sets.m) * double(args_.sets.n));
    }

    // The root of the mean squared norm.
    double compute_rms_norm(Index group) const {
        double sum = 0;
        for (Index index = 0; index < tiled_.tiles; ++index) {
            const Points tile = tiled_.tile(group * tiled_.tiles + index);
            for (int i = 0; i < tile.count; ++i) sum += tile.norms[i];
        }
        return sqrt(sum / (args_.sets.m + args_.sets.n));
    }

    // A heuristic that avoids failed float32 attempts: cancellation grows as the two means approach each other.
    bool should_try_float32(Index group) const {
        if (!std::is_same_v<Stored, float> || !has_gradient() || d_ < kMinFloat32Dimension) return false;
        return 2.5 * compute_rms_norm(group) < kMaxCancellation * sqrt(tiled_.get_squared_mean_distance(group));
    }

    bool is_accurate(Index group, int set) const {
        if (!args_.derivatives[set]) return true;
        const double factors = get_pair_factor(set, set) * tiled_.get_point_count(set) -
                               get_pair_factor(0, 1) * tiled_.get_point_count(1 - set);
        const double dropped = factors * (0x1p24 * kMinFloat32Derivative * compute_rms_norm(group) + 0x1p-100);
        double lengths = 0, norm = 0;
        for (Index tile_index = group * tiled_.tiles; tile_index < (group + 1) * tiled_.tiles; ++tile_index) {
            const Points tile = tiled_.tile(tile_index);
            if (tile.set != set) continue;
            for (int i = 0; i < tile.count; ++i) lengths += square(totals_[tile_index].lengths[i] + dropped);
            norm += squared_gradients_[tile_index];
        }
        return norm < HUGE_VAL && lengths <= square(kMaxCancellation) * norm;
    }

    void visit_all() {
        const auto for_each_gradient_tile = [&](auto visit) {
            if (!has_gradient()) return;
            tiled_.for_each_tile([&](const Points& tile) {
                if (get_gradient(tile) && modes_[tile.group] != Mode::done) visit(tile);
            });
        };
        for_each_gradient_tile([&](const Points& tile) {
            memset(get_gradient(tile), 0, tile.count * d_ * sizeof(double));
            totals_[tile.tile_index] = {};
        });
        tiled_.template for_each_pair<Workspace>(
            [&](Workspace& space, const Points& a, const Points& b, const OrderingBarrier& barrier) {
                if (modes_[a.group] != Mode::done) visit(space, a, b, barrier);
            });
        for_each_gradient_tile([&](const Points& tile) { add_diagonal_terms(tile); });
    }

    void visit(Workspace& space, const Points& a, const Points& b, const OrderingBarrier& barrier) {
        const bool used_products = space.distances.compute(a, b);
        if (!get_gradient(a) && !get_gradient(b)) return visit_values(space, a, b, barrier);
        // A tile that is full of near pairs cancels too much for float32.
        if (!used_products)
            space.distances.template list_near_pairs<false>(a, b, kNearGradientThreshold, kTile * kTile);
        if constexpr (std::is_same_v<Stored, float>) {
            if (used_products && modes_[a.group] == Mode::float32)
                return visit_derivatives(space, a, b, barrier, space.float32_derivatives);
        }
        visit_derivatives(space, a, b, barrier, space.distances.q);
    }

    template <bool WithDerivatives>
    DIFFPERF_INLINE Doubles evaluate_row(Workspace& space, const Points& a, const Points& b, int i) const {
        space.row.compute<WithDerivatives>(args_.kernel, a.group, space.distances.q[i], b.count);
        if (args_.kernel.options.unbiased && a.tile_index == b.tile_index) space.row.values[i] = 0;
        return space.row.sum(b.count);
    }

    void visit_values(Workspace& space, const Points& a, const Points& b, const OrderingBarrier& barrier) {
        CompensatedSum<Doubles> sum;
        for (int i = 0; i < a.count; ++i) sum.add(evaluate_row<false>(space, a, b, i));
        barrier.wait();
        sums_.add(a, b, sum);
    }

    template <class Real>
    void visit_derivatives(Workspace& space, const Points& a, const Points& b, const OrderingBarrier& barrier,
                           PairMatrix<Real>& derivatives) {
        constexpr bool kIsFloat32 = std::is_same_v<Real, float>;
        alignas(64) double lengths[kTile];
        for (int j = 0; kIsFloat32 && j < kTile; ++j) lengths[j] = sqrt(b.norms[j]);
        Totals &row_totals = space.row_totals, &column_totals = space.column_totals;
        column_totals = {};
        Pair *pair = space.distances.near, *const end = pair + space.distances.near_count;
        CompensatedSum<Doubles> sum;
        for (int i = 0; i < a.count; ++i) {
            sum.add(evaluate_row<true>(space, a, b, i));
            for (; pair < end && pair->i == i; ++pair) {
                const double derivative = std::exchange(space.row.derivatives[pair->j], 0);
                pair->derivative = space.distances.q[i][pair->j] == 0 ? 0 : derivative;
            }
            const double own_length = kIsFloat32 ? sqrt(a.norms[i]) : 0;
            Doubles total = {}, length = {};
            for (int j = 0, columns = b.count; j < columns; j += kLanes<double>) {
                const Doubles derivative = load(space.row.derivatives + j);
                total += derivative;
                store(column_totals.derivatives + j, load(column_totals.derivatives + j) + derivative);
                if constexpr (kIsFloat32) {
                    length += derivative * load(lengths + j);
                    store(column_totals.lengths + j, load(column_totals.lengths + j) + derivative * own_length);
                }
                store(derivatives[i] + j,
                      kIsFloat32 ? (derivative * derivative < square(kMinFloat32Derivative) ? Doubles{} : derivative)
                                 : derivative);
            }
            row_totals.derivatives[i] = sum_lanes(total), row_totals.lengths[i] = sum_lanes(length);
        }
        barrier.wait();
        sums_.add(a, b, sum);
        if (get_gradient(a)) add_gradient<false>(space, a, b, derivatives, row_totals);
        if (get_gradient(b) && a.tile_index != b.tile_index)
            add_gradient<true>(space, b, a, derivatives, column_totals);
    }

    // Accumulates the contribution of `other` to the gradient of `own`, which indexes the rows of `derivatives`, or its
    // columns if `Transposed`.
    template <bool Transposed, class Real>
    void add_gradient(Workspace& space, const Points& own, const Points& other, const PairMatrix<Real>& derivatives,
                      const Totals& found) {
        const double weight = get_pair_factor(own.set, other.set);
        const Index d = d_;
        const int count = own.count;
        Totals& totals = totals_[own.tile_index];
        for (int i = 0; i < count; ++i) {
            totals.derivatives[i] += weight * found.derivatives[i];
            totals.lengths[i] += fabs(weight * found.lengths[i]);
        }
        for (Index first = 0; first < d; first += kDepth) {
            const Slice<Stored> slice(other, first);
            double* const out = get_gradient(own) + first;
            int fetched = 0;
            const auto source = [slice](int j, int k) { return slice.template vector<Real>(j, k); };
            const auto add_prefetches = [&](PrefetchList& prefetches, int i, int k) {
                for (int row = i; row < min_index(i + kRows, count); ++row)
                    prefetches.add(out + row * d + k, min_index(kWidth<Real>, slice.depth - k));
                for (int point = 0; point < 2; ++point) prefetch_slice(prefetches, other, fetched++, first + kDepth);
            };
            const auto sink = [=](int i, int k, const Real(&sums)[kRows][kWidth<Real>]) {
                const int width = slice.depth - k;
                for (int row = 0; row < min_index(kRows, count - i); ++row) {
                    double* to = out + (i + row) * d + k;
                    if (width >= kWidth<Real>) {
                        for (int at = 0; at < kWidth<Real>; at += kLanes<double>) {
                            store(to + at, load(to + at) - weight * load_as<double>(sums[row] + at));
                        }
                    } else {
                        for (int at = 0; at < width; ++at) to[at] -= weight * sums[row][at];
                    }
                }
            };
            space.distances.packs.sum_over_points<Transposed>(derivatives, count, other.count, slice.depth, source,
                                                              add_prefetches, sink);
        }
        const Distances& distances = space.distances;
        for (const Pair* pair = distances.near; pair < distances.near + distances.near_count; ++pair) {
            if (pair->derivative == 0) continue;
            const int i = Transposed ? pair->j : pair->i, j = Transposed ? pair->i : pair->j;
            add_difference(weight * pair->derivative, own.point(i), other.point(j), get_gradient(own) + i * d);
        }
    }

    void add_difference(double weight, const Stored* u, const Stored* v, double* __restrict to) const {
        Index k = 0;
        const Index d = d_;
        for (; k + kLanes<double> <= d; k += kLanes<double>) {
            store(to + k, load(to + k) + weight * (load_as<double>(u + k) - load_as<double>(v + k)));
        }
        for (; k < d; ++k) to[k] += weight * (double(u[k]) - double(v[k]));
    }

    void add_diagonal_terms(const Points& tile) {
        double sum = 0;
        for (int i = 0; i < tile.count; ++i) {
            double* row = get_gradient(tile) + i * d_;
            add_difference(totals_[tile.tile_index].derivatives[i], tile.point(i), tile.centre, row);
            if (modes_[tile.group] != Mode::float32) continue;
#pragma omp simd reduction(+ : sum)
            for (Index k = 0; k < d_; ++k) sum += row[k] * row[k];
        }
        squared_gradients_[tile.tile_index] = sum;
    }
};

}  // namespace

void sets(const SetsArgs& args) {
    dispatch_dtype(args.sets.dtype, [&](auto stored) { SetMmd<decltype(stored)>(args).run(); });
}

void scale_derivatives(Index groups, Index size, const double* derivatives, Array factors, Array gradient) {
    constexpr Index kSpan = 8192;
    const Index spans = ceil_div(size, kSpan);
    advise_huge_pages(gradient, groups * size);
    dispatch_dtype(gradient.dtype, [&](auto stored) {
        using Stored = decltype(stored);
        parallel_for_ranges(groups * spans, groups * size / 4, [&](Index begin, Index end) {
            for (Index job = begin; job < end; ++job) {
                const Index group = job / spans, first = job % spans * kSpan, count = min_index(kSpan, size - first);
                const double factor = get_coefficient(factors, group), *__restrict from =
                                                                           derivatives + group * size + first;
                Stored* __restrict to = static_cast<Stored*>(gradient.data) + group * size + first;
                for (Index k = 0; k < count; ++k) to[k] = Stored(factor * from[k]);
            }
        });
    });
}

}  // namespace diffperf::DIFFPERF_TARGET
