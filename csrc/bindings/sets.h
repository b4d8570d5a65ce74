// The MMD of large sets, and other statistics of all pairs of points.
#pragma once

#include "bindings/losses.h"

namespace diffperf::bindings {

using SetShape = std::array<Index, 4>;  // groups, m, n, d

inline Sets make_sets(const SetShape& shape, Array x, Array y = {}) {
    const auto [groups, m, n, d] = shape;
    return {groups, m, n, d, x.dtype, {x.data, y.data}};
}

inline void sets(const Kernels& kernels, const SetShape& shape, Array x, Array y, Array scales, Index count,
                 Index stride, const MmdOptionList& options, Array means, Array derivatives_x, Array derivatives_y) {
    const SetKernel kernel{make_mmd_options(options), as_doubles(scales), count, stride};
    kernels.sets(
        {make_sets(shape, x, y), kernel, as_doubles(means), {as_doubles(derivatives_x), as_doubles(derivatives_y)}});
}

inline void scale_derivatives(const Kernels& kernels, Index groups, Index size, Array derivatives, Strided factors,
                              Array gradient) {
    kernels.scale_derivatives(groups, size, as_doubles(derivatives), factors, gradient);
}

inline double median_squared_distance(const Kernels& kernels, const SetShape& shape, Array points) {
    return kernels.median_squared_distance(make_sets(shape, points));
}

inline double polynomial_mmd(const Kernels& kernels, const SetShape& shape, Array x, Array y) {
    return kernels.polynomial_mmd(make_sets(shape, x, y));
}

inline void draw_splits(const Kernels& kernels, std::uint64_t seed, Index m, Index points, Index splits, Array labels) {
    kernels.draw_splits(seed, m, points, splits, static_cast<std::uint16_t*>(labels.data));
}

inline void split_statistics(const Kernels& kernels, const SetShape& shape, Array pooled, Array scales, Index count,
                             const MmdOptionList& options, Index m, Index splits, Array labels, Array statistics) {
    const SetKernel kernel{make_mmd_options(options), as_doubles(scales), count, 0};
    const auto* bits = static_cast<const std::uint16_t*>(labels.data);
    kernels.split_statistics({make_sets(shape, pooled), kernel, m, splits, bits, as_doubles(statistics)});
}

template <class Guard>
void bind_sets(py::class_<Kernels>& kernels, Guard guard) {
    kernels.def("sets", &sets, guard).def("scale_derivatives", &scale_derivatives, guard);
    kernels.def("median_squared_distance", &median_squared_distance, guard);
    kernels.def("polynomial_mmd", &polynomial_mmd, guard);
    kernels.def("draw_splits", &draw_splits, guard).def("split_statistics", &split_statistics, guard);
}

}  // namespace diffperf::bindings
