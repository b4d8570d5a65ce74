// Muon. MuonPlan caches the data pointers: querying hundreds of tensors would dominate a small step.
#pragma once

#include <algorithm>

#include "bindings/common.h"

namespace diffperf::bindings {

struct MuonPlan {
    std::vector<MuonMatrix> matrices;
};

// Each entry of `matrices` is (rows, columns, weight, gradient, momentum).
inline MuonPlan muon_plan(const Kernels&, const std::vector<std::tuple<Index, Index, Array, Array, Array>>& matrices) {
    MuonPlan plan;
    for (const auto& [rows, columns, weight, gradient, momentum] : matrices)
        plan.matrices.push_back({rows, columns, as_floats(weight), as_floats(gradient), as_floats(momentum)});
    return plan;
}

inline void muon_step(const Kernels& kernels, const MuonPlan& plan, double lr, double momentum, double weight_decay,
                      double divisor, const std::vector<Index>& unused) {
    std::vector<MuonMatrix> matrices = plan.matrices;
    for (const Index index : unused) matrices.at(index).gradient = nullptr;
    const auto is_unused = [](const MuonMatrix& matrix) { return !matrix.gradient; };
    matrices.erase(std::remove_if(matrices.begin(), matrices.end(), is_unused), matrices.end());
    std::sort(matrices.begin(), matrices.end(),
              [](const auto& a, const auto& b) { return a.estimate_cost() > b.estimate_cost(); });
    if (!matrices.empty())
        kernels.muon_step({matrices.data(), Index(matrices.size()), lr, momentum, weight_decay, divisor});
}

inline void bind_muon(py::class_<Kernels>& kernels) {
    py::class_<MuonPlan>(kernels, "MuonPlan", py::module_local());
    kernels.def("muon_plan", &muon_plan).def("muon_step", &muon_step, WithoutGil());
}

}  // namespace diffperf::bindings
