// The MMD of large sets, and other statistics of all pairs of points.
#pragma once

#include "arguments/losses.h"

namespace diffperf {

// Two sets for each group, both float32 or both float64. Kernels of one set have n = 0.
struct Sets {
    Index groups, m, n, d;
    DType dtype;
    const void* points[2];
};

// The sum of the kernel over `count` scales. The scales of a group start at scales + group * stride.
struct SetKernel {
    MmdOptions options;
    const double* scales;
    Index count, stride;
};

struct SetsArgs {
    Sets sets;
    SetKernel kernel;
    double* means;           // (groups, 4): the loss, then the xx, yy and xy means minus the kernel's constant
    double* derivatives[2];  // gradients of the loss w.r.t. x and y; null if not required
};

struct SplitArgs {
    Sets pooled;
    SetKernel kernel;
    Index m, splits;
    const std::uint16_t* labels;  // (points, splits) bfloat16: 1 for the m points of x, otherwise 0
    double* statistics;           // float64 MMD of split 0, a rounding error bound, then the MMD of each split
};

struct SetKernels {
    void (*sets)(const SetsArgs&);
    void (*scale_derivatives)(Index groups, Index size, const double* derivatives, Array factors, Array gradient);
    double (*median_squared_distance)(const Sets&);
    double (*polynomial_mmd)(const Sets&);
    void (*draw_splits)(std::uint64_t seed, Index m, Index points, Index splits, std::uint16_t* labels);
    void (*split_statistics)(const SplitArgs&);
};

namespace DIFFPERF_TARGET {
void sets(const SetsArgs&);
void scale_derivatives(Index groups, Index size, const double* derivatives, Array factors, Array gradient);
double median_squared_distance(const Sets&);
double polynomial_mmd(const Sets&);
void draw_splits(std::uint64_t seed, Index m, Index points, Index splits, std::uint16_t* labels);
void split_statistics(const SplitArgs&);
inline constexpr SetKernels kSetKernels{sets,           scale_derivatives, median_squared_distance,
                                        polynomial_mmd, draw_splits,       split_statistics};
}  // namespace DIFFPERF_TARGET

}  // namespace diffperf
