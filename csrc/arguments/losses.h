// The row programs and the MMD of small groups. The options mirror diffperf/backends/interface.py field for field.
#pragma once

#include "arguments/array.h"

namespace diffperf {

enum class RowProgram : int {
    edm_input,
    edm_input_backward,
    edm_output,
    edm_output_backward,
    edm_loss,
    td_loss,
    td_residual,
    scale_rows,
    meanflow_loss,
};
enum class Weighting : int { pair, student, none };
enum class Coupling : int { markov, shared };

struct RowOptions {
    double sigma_data, lam;
    Weighting weighting;
    Coupling coupling;
    double lowest_sigma, highest_sigma, rho, span, stride;
    double power, eps;
};

struct RowsArgs {
    RowProgram program;
    Index batch, d;
    Index span;  // columns summed by one job of a loss
    Array data[5], coefficients[3], outputs[2], loss;
    double* partial_sums;  // (batch, splits); null when a job is a whole row
    RowOptions options;
};

enum class Kernel : int { laplace, rbf, energy, quadratic, pseudo_huber, imq };
enum class Schedule : int { fm, cosine };
enum class Parameterization : int { identity, simple_edm, euler_fm };

struct MmdOptions {
    Kernel kernel;
    double c, eps;
    bool unbiased;
    Schedule schedule;
    Parameterization parameterization;
    double sigma_data, a, b, bandwidth;
    bool tangent;
};

struct MmdArgs {
    Index groups, m, n, d;
    bool imm, exact;
    Array data[4];  // x and y, or f, f_target or df/dt, x0 and noise
    MmdOptions options;
    double* state;
    // Forward only.
    Array coefficients[3];  // scale, or t, r and s
    Index span;
    double* sums;  // (groups, splits, tiles, kTileSums); null when a group is one job
    Array loss, terms;
    // Backward only.
    Array grad_loss, grads[2];
};

struct LossKernels {
    void (*rows)(const RowsArgs&, Stream);
    void (*mmd_forward)(const MmdArgs&, Stream);
    void (*mmd_backward)(const MmdArgs&, Stream);
};

namespace DIFFPERF_TARGET {
void rows(const RowsArgs&, Stream);
void mmd_forward(const MmdArgs&, Stream);
void mmd_backward(const MmdArgs&, Stream);
inline constexpr LossKernels kLossKernels{rows, mmd_forward, mmd_backward};
}  // namespace DIFFPERF_TARGET

}  // namespace diffperf
