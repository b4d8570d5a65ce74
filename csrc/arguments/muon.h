// Arguments of the Muon step, which diffperf/reference/muon.py defines.
#pragma once

#include "arguments/array.h"

namespace diffperf {

constexpr float kMuonA = 3.4445f, kMuonB = -4.775f, kMuonC = 2.0315f;
constexpr int kMuonIterations = 5;
constexpr double kMuonUpdateRms = 0.2, kMuonMinNorm = 1e-30;

// Row-major matrices.
struct MuonMatrix {
    Index rows, columns;
    float *weight, *gradient, *momentum;

    // Proportional to the multiply-add count of one step.
    double estimate_cost() const {
        const double side = rows < columns ? rows : columns;
        return side * (17 * side * side + 3.0 * rows * columns);
    }
};

struct MuonArgs {
    const MuonMatrix* matrices;  // sorted by descending cost
    Index count;
    double lr, momentum, weight_decay, divisor;
};

struct MuonKernels {
    void (*muon_step)(const MuonArgs&);
};

namespace DIFFPERF_TARGET {
void muon_step(const MuonArgs&);
inline constexpr MuonKernels kMuonKernels{muon_step};
}  // namespace DIFFPERF_TARGET

}  // namespace diffperf
