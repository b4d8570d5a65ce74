// Computes a group's loss and gradient coefficients from its pair sums, in float64, and estimates whether the float32
// sums were accurate enough.
#pragma once

#include "common/mmd_kernel.h"
#include "common/mmd_tile.h"

namespace diffperf::DIFFPERF_TARGET {

// A group falls back from the gap form to float64 if it violates any of these thresholds. kernels/src/mmd_assemble.py
// has the same values.
constexpr double kMaxLossAmplification = 16;          // of the sums' rounding errors, taken as independent
constexpr double kMinDistanceFraction = 1.0 / 64;     // of the squared lengths that a distance is assembled from
constexpr double kMinCancellationRatio = 1.0 / 4096;  // of the squared terms that were summed into c or e

struct Totals {
    Terms terms;
    double loss;      // summed pair by pair, so that the terms cancel while they are small
    double variance;  // of the loss, in units of the sums' squared relative error; infinite if one is unusable

    DIFFPERF_INLINE bool is_accurate() const {
        return variance <= square(kMaxLossAmplification * loss) && variance < INFINITY;
    }
};

// Factors from the kernel's derivative to a gradient coefficient.
struct PairFactors {
    double xx, yy, xy, outer;
    double xx_per_xy, yy_per_xy;  // exactly 1 for the biased MMD of equally large sets

    DIFFPERF_INLINE PairFactors(const MmdArgs& args, const Group& group)
        : xx(4 / count_pairs_within(args.m, args.options.unbiased)),
          yy(4 / count_pairs_within(args.n, args.options.unbiased)),
          xy(-4 / (double(args.m) * double(args.n))),
          outer(group.weight * group.student_out),
          xx_per_xy(-xx / xy),
          yy_per_xy(-yy / xy) {}
};

// Adds the pair i ≤ j to `totals` and saves the coefficients of (i, j) and (j, i).
DIFFPERF_INLINE void assemble_pair(const MmdArgs& args, Index index, const Group& group, const PairFactors& factors,
                                   const double* sums, bool exact, Index i, Index j, Totals& totals) {
    const double* pair = sums + get_sums_offset(i, j);
    const double *diagonal_i = sums + get_sums_offset(i, i), *diagonal_j = sums + get_sums_offset(j, j);
    const double gap_i = diagonal_i[0], gap_j = diagonal_j[0];
    const bool diagonal = i == j;

    double q[4] = {0, 0, gap_i, gap_i};  // x_i to x_j, y_i to y_j, x_i to y_j, x_j to y_i
    if (!diagonal && exact) {
        q[0] = pair[0], q[1] = pair[1], q[2] = pair[2], q[3] = pair[3];
    } else if (!diagonal) {
        q[0] = pair[1] + (2 * (pair[2] - pair[3] - pair[0]) + gap_i + gap_j);
        q[1] = pair[1];
        q[2] = pair[1] + (2 * pair[2] + gap_i);
        q[3] = pair[1] + (gap_j - 2 * pair[3]);
    }

    const bool counted = !(diagonal && args.options.unbiased);
    const bool exists[4] = {j < args.m && counted, j < args.n && counted, i < args.m && j < args.n,
                            j < args.m && i < args.n};
    KernelValue k[4];
    DIFFPERF_UNROLL
    for (int n = 0; n < 4; ++n) {
        k[n] = evaluate_kernel(args.options.kernel, args.options, group.scale, q[n]);
        if (!exists[n]) k[n] = {0, 0};
    }
    const double multiplicity = diagonal ? 0.5 : 1;
    totals.terms.xx += multiplicity * (k[0].value + k[0].value);
    totals.terms.yy += multiplicity * (k[1].value + k[1].value);
    totals.terms.xy += multiplicity * (k[2].value + k[3].value);
    totals.loss -= 0.5 * factors.xy * multiplicity *
                   ((factors.xx_per_xy * k[0].value - k[2].value) + (factors.yy_per_xy * k[1].value - k[3].value));

    const double xx = diagonal ? 0 : factors.xx * k[0].derivative, yy = diagonal ? 0 : factors.yy * k[1].derivative;
    const double xy = factors.xy * k[2].derivative, yx = factors.xy * k[3].derivative;
    const auto save = [&](Index a, Index b, double ab, double ba) {
        double* out = get_pair_coefficients(args, index, a, b);
        out[0] = factors.outer * (exact ? ab : ab + xx), out[1] = factors.outer * (exact ? xx : -xx);
        out[2] = factors.outer * (exact ? yy : ba + yy), out[3] = factors.outer * (exact ? ba : -ba);
    };
    save(i, j, xy, yx);
    save(j, i, yx, xy);
    if (exact) return;

    bool usable = gap_i >= kMinCancellationRatio * diagonal_i[2];
    if (diagonal) {
        totals.variance += square(0.5 * xy * gap_i);
    } else {
        const double c = q[1], factor_i = xx + xy, factor_j = xx + yx;
        totals.variance += square(0.5 * (factor_i + yx + yy) * c) + square(xx) * gap_i * gap_j +
                           square(factor_i) * gap_i * (c + gap_i) + square(factor_j) * gap_j * (c + gap_j);
        usable = usable && c >= kMinCancellationRatio * (diagonal_i[1] + diagonal_j[1]) &&
                 q[0] >= kMinDistanceFraction * (c + gap_i + gap_j) && q[2] >= kMinDistanceFraction * (c + gap_i) &&
                 q[3] >= kMinDistanceFraction * (c + gap_j);
    }
    if (!usable) totals.variance = INFINITY;
}

DIFFPERF_INLINE void write_results(const MmdArgs& args, Index index, const Group& group, const Totals& totals,
                                   bool exact) {
    get_state_header(args, index) = {double(exact), group.flow_map};
    set_element(args.loss, index, group.weight * totals.loss);
    if (!args.terms.data) return;
    const Terms means = totals.terms.to_means(args.m, args.n, args.options.unbiased);
    const double constant = get_kernel_constant(args.options.kernel);
    set_element(args.terms, 3 * index, means.xx + constant);
    set_element(args.terms, 3 * index + 1, means.yy + constant);
    set_element(args.terms, 3 * index + 2, means.xy + constant);
}

}  // namespace diffperf::DIFFPERF_TARGET
