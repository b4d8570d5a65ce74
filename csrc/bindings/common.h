// Helpers of the bindings, which convert the calls of diffperf/backends/ into argument structs.
#pragma once

#include <pybind11/stl.h>

#include <array>
#include <tuple>
#include <vector>

#include "bindings/tensor_caster.h"
#include "kernels.h"

namespace diffperf::bindings {

namespace py = pybind11;

using Arrays = std::vector<Array>;
using StridedArrays = std::vector<Strided>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

inline double* as_doubles(const Array& array) { return static_cast<double*>(array.data); }
inline float* as_floats(const Array& array) { return static_cast<float*>(array.data); }

template <std::size_t N, class List>
void copy_arrays(Array (&arrays)[N], const List& list) {
    for (std::size_t i = 0; i < N && i < list.size(); ++i) arrays[i] = list[i];
}

template <class List, class... Targets>
void unpack(const List& list, Targets&... targets) {
    std::size_t i = 0;
    ((targets = list.at(i++)), ...);
}

template <class Enum>
Enum to_enum(double index) {
    return static_cast<Enum>(static_cast<int>(index));
}

// The class is module-local, because _cpu and _cuda bind the same C++ type.
inline py::class_<Kernels> bind_kernels(py::module_& module) {
    module.attr("revision") = kRevision;
    return py::class_<Kernels>(module, "Kernels", py::module_local());
}

}  // namespace diffperf::bindings
