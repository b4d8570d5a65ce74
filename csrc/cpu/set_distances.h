// Squared distances between two tiles, from dot products where those are accurate, and the kernel's values on them.
#pragma once

#include "common/mmd_kernel.h"
#include "cpu/set_products.h"

namespace diffperf::DIFFPERF_TARGET {

// The error of ‖u‖² + ‖v‖² − 2 u·v is relative to ‖u‖² + ‖v‖². So a squared distance of at least this fraction of the
// norms loses at most 5 of 53 bits, and a smaller one is recomputed from differences.
constexpr double kNearThreshold = 1.0 / 32;

// If more than one pair in this many is near, recomputing the whole tile is cheaper than recomputing single pairs.
constexpr int kMinPairsPerNearPair = 8;

constexpr int kMaxDirectDimension = 8;  // up to here, dot products save nothing and many pairs are near

struct Pair {
    int i, j;
    double derivative;
};

class Distances {
public:
    PackedSlices packs;
    PairMatrix<double> q;
    Pair near[kTile * kTile];  // sorted by row
    int near_count;

    // Fills q. Returns true if it used dot products, and `near` then holds the recomputed pairs.
    template <class Stored>
    bool compute(const Tile<Stored>& a, const Tile<Stored>& b) {
        if (a.d > kMaxDirectDimension) {
            packs.sum_over_coordinates<Term::product>(a, b, q);
            if (list_near_pairs<true>(a, b, kNearThreshold, a.count * b.count / kMinPairsPerNearPair)) {
                for (const Pair* pair = near; pair < near + near_count; ++pair) {
                    q[pair->i][pair->j] =
                        TiledSets<Stored>::compute_squared_distance(a.point(pair->i), b.point(pair->j), a.d);
                }
                return true;
            }
        }
        packs.sum_over_coordinates<Term::squared_difference>(a, b, q);
        return false;
    }

    // Lists the pairs whose q is below `fraction` of their squared norms. Returns false if there are over `max_count`.
    template <bool HoldsProducts, class Stored>
    bool list_near_pairs(const Tile<Stored>& a, const Tile<Stored>& b, double fraction, int max_count) {
        const double* norms = b.norms;
        const int columns = b.count;
        int count = 0;
        for (int i = 0; i < a.count; ++i) {
            double* row = q[i];
            const double own = a.norms[i];
            Doubles found = {};
            for (int j = 0; j < columns; j += kLanes<double>) {
                const Doubles both = own + load(norms + j);
                const Doubles distance = HoldsProducts ? both - 2 * load(row + j) : load(row + j);
                if (HoldsProducts) store(row + j, distance);
                found = distance < fraction * both ? broadcast(1.0) : found;
            }
            if (sum_lanes(found) == 0) continue;
            for (int j = 0; j < columns; ++j) {
                near[count].i = i, near[count].j = j;
                count += row[j] < fraction * (own + norms[j]);
            }
            if (count > max_count) return false;
        }
        near_count = count;
        return true;
    }
};

// The kernel minus its constant, and its derivative, for one row of distances, zero-padded to whole vectors.
struct KernelRow {
    alignas(64) double values[kTile], derivatives[kTile];

    template <bool WithDerivatives>
    void compute(const SetKernel& kernel, Index group, const double* q, int count) {
        const int padded = int(ceil_div(count, kLanes<double>) * kLanes<double>);
        const double* const scales = kernel.scales + group * kernel.stride;
        if (kernel.options.kernel == Kernel::laplace || kernel.options.kernel == Kernel::rbf) {
            sum_exponentials<WithDerivatives>(kernel, scales, q, padded);
        } else {
            for (Index index = 0; index < kernel.count; ++index) {
                const auto pass = index ? select_pass<WithDerivatives, true>(kernel.options.kernel)
                                        : select_pass<WithDerivatives, false>(kernel.options.kernel);
                pass(kernel.options, scales[index], q, padded, values, derivatives);
            }
        }
        for (int j = count; j < padded; ++j) values[j] = derivatives[j] = 0;
    }

    DIFFPERF_INLINE Doubles sum(int count) const {
        Doubles sum = {};
        for (int j = 0; j < count; j += kLanes<double>) sum += load(values + j);
        return sum;
    }

private:
    // `evaluate_kernel` specialised for exp(−w r), where r is the distance or its square. All scales share the square
    // root, and a scale that is twice the previous one squares its result instead of calling exp.
    template <bool WithDerivatives>
    void sum_exponentials(const SetKernel& kernel, const double* scales, const double* q, int count) {
        alignas(64) double r[kTile], dr_dq[kTile], last[kTile], last_minus_one[kTile];
        const bool is_squared = kernel.options.kernel == Kernel::rbf;
        const Doubles eps = broadcast(kernel.options.eps);
        for (int j = 0; j < count; j += kLanes<double>) {
            const Doubles squared = load(q + j);
            store(values + j, 0 * squared), store(derivatives + j, Doubles{});
            if (is_squared) {
                store(r + j, squared), store(dr_dq + j, broadcast(1.0));
                continue;
            }
            const auto [root, half_inverse] = sqrt_with_derivative(squared < eps ? eps : squared);
            store(r + j, root), store(dr_dq + j, squared < eps || squared == 0 ? Doubles{} : half_inverse);
        }
        for (Index index = 0; index < kernel.count; ++index) {
            const double w = scales[index];
            const auto add = [&](auto exponential_at) __attribute__((always_inline)) {
#pragma omp simd
                for (int j = 0; j < count; ++j) {
                    const Exponential k = exponential_at(j);
                    last[j] = k.value, last_minus_one[j] = k.minus_one, values[j] += k.minus_one;
                    if (WithDerivatives) derivatives[j] -= w * dr_dq[j] * k.value;
                }
            };
            if (index > 0 && w == 2 * scales[index - 1]) {
                add([&](int j) { return Exponential{square(last[j]), last_minus_one[j] * (last_minus_one[j] + 2)}; });
            } else {
                add([&](int j) { return compute_exp(-w * r[j]); });
            }
        }
    }

    // Uses Newton iteration on AVX-512, whose sqrt and division take as long as the rest of a pair's work.
    DIFFPERF_INLINE static std::pair<Doubles, Doubles> sqrt_with_derivative(Doubles x) {
#ifdef __AVX512F__
        const Doubles guess = _mm512_maskz_rsqrt14_pd(_mm512_cmpneq_pd_mask(x, Doubles{}), x);
        Doubles root = x * guess, half_inverse = 0.5 * guess;
        for (int step = 0; step < 2; ++step) {  // each doubles the 14 bits
            const Doubles error = 0.5 - root * half_inverse;
            root += root * error, half_inverse += half_inverse * error;
        }
        return {root + (x - root * root) * half_inverse, half_inverse};
#else
        for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = sqrt(x[lane]);
        return {x, 0.5 / x};
#endif
    }

    // The loop vectorises only where the kernel is a constant.
    template <Kernel Kind, bool WithDerivatives, bool Adds>
    static void pass(const MmdOptions& source_options, double scale, const double* __restrict q, int count,
                     double* __restrict values, double* __restrict derivatives) {
        const MmdOptions options = source_options;
#pragma omp simd
        for (int j = 0; j < count; ++j) {
            const KernelValue k = evaluate_kernel(Kind, options, scale, q[j]);
            values[j] = Adds ? values[j] + k.value : k.value;
            if (WithDerivatives) derivatives[j] = Adds ? derivatives[j] + k.derivative : k.derivative;
        }
    }

    template <bool WithDerivatives, bool Adds>
    static auto select_pass(Kernel kernel) {
        switch (kernel) {
            case Kernel::energy: return pass<Kernel::energy, WithDerivatives, Adds>;
            case Kernel::quadratic: return pass<Kernel::quadratic, WithDerivatives, Adds>;
            case Kernel::pseudo_huber: return pass<Kernel::pseudo_huber, WithDerivatives, Adds>;
            default: return pass<Kernel::imq, WithDerivatives, Adds>;
        }
    }
};

// The sums of a kernel over the pairs xx, yy and xy, kept apart for each tile until the end.
template <class Stored>
class PairSums {
public:
    explicit PairSums(const TiledSets<Stored>& tiled) : tiled_(tiled), sums_(3 * tiled.get_total_tile_count()) {}

    // Call only after the pair's OrderingBarrier::wait.
    void add(const Tile<Stored>& a, const Tile<Stored>& b, const CompensatedSum<Doubles>& sum) {
        const bool within = a.set == b.set;
        sums_[3 * a.tile_index + (within ? a.set : 2)].add(sum_compensated_lanes(sum),
                                                           within && a.tile_index != b.tile_index ? 2 : 1);
    }

    // Writes the MMD and its three terms to `out`.
    void write_means(Index group, bool unbiased, double* out) const {
        const Index m = tiled_.sets.m, n = tiled_.sets.n;
        const double pairs[3] = {count_pairs_within(m, unbiased), count_pairs_within(n, unbiased),
                                 double(m) * double(n)};
        long double means[3];
        for (int term = 0; term < 3; ++term) {
            CompensatedSum<double> sum;
            for (Index index = 0; index < tiled_.tiles; ++index)
                sum.add(sums_[3 * (group * tiled_.tiles + index) + term]);
            means[term] = (static_cast<long double>(sum.high) + sum.low) / pairs[term];
            out[1 + term] = double(means[term]);
        }
        out[0] = double(means[0] + means[1] - 2 * means[2]);
    }

private:
    const TiledSets<Stored>& tiled_;
    ZeroedBuffer<CompensatedSum<double>> sums_;
};

}  // namespace diffperf::DIFFPERF_TARGET
