// The MMD's kernels as functions of a squared distance, and the weights of the three means.
#pragma once

#include "arguments/losses.h"
#include "common/scalar.h"

namespace diffperf::DIFFPERF_TARGET {

struct KernelValue {
    double value;       // minus get_kernel_constant, which cancels in the MMD
    double derivative;  // w.r.t. the squared distance
};

// Evaluates `kernel` with scale w at squared distance q. Adding 0 * q yields NaN for an infinite q, which would
// otherwise give the finite value of a distant pair.
DIFFPERF_INLINE KernelValue evaluate_kernel(Kernel kernel, const MmdOptions& options, double w, double q) {
    if (kernel == Kernel::quadratic) return {-w * q, q == q ? -w : q};
    if (kernel == Kernel::rbf) {
        const Exponential k = compute_exp(-w * q);
        return {k.minus_one + 0 * q, -w * k.value};
    }
    if (kernel == Kernel::pseudo_huber) {
        const double root = sqrt(q + square(options.c));
        return {-w * q / (options.c + root), -0.5 * w / root};
    }
    if (kernel == Kernel::imq) {
        const double root = sqrt(1 + w * q), k = 1 / root;
        return {-w * q * k / (1 + root), -0.5 * w * k * k * k};
    }
    const bool is_clamped = (q < options.eps) | (q == 0);
    const double distance = sqrt(is_clamped ? options.eps : q);
    const double derivative = is_clamped ? 0 : -0.5 * w / distance;
    if (kernel == Kernel::energy) return {-w * distance, derivative};
    const Exponential k = compute_exp(-w * distance);
    return {k.minus_one + 0 * q, derivative * k.value};
}

DIFFPERF_INLINE double get_kernel_constant(Kernel kernel) {
    return kernel == Kernel::laplace || kernel == Kernel::rbf || kernel == Kernel::imq;
}

// The pair count of a within-set mean over `count` points.
DIFFPERF_INLINE double count_pairs_within(Index count, bool unbiased) {
    return double(count) * double(count - unbiased);
}

// Sums of kernel values over pairs, or their means.
struct Terms {
    double xx, yy, xy;

    DIFFPERF_INLINE Terms to_means(Index m, Index n, bool unbiased) const {
        return {xx / count_pairs_within(m, unbiased), yy / count_pairs_within(n, unbiased),
                xy / (double(m) * double(n))};
    }
};

}  // namespace diffperf::DIFFPERF_TARGET
