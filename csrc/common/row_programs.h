// EDM preconditioning, the TD residual and MeanFlow's loss. Within a sample each is linear, or a weighted square of
// linear forms.
//
// `prepare` computes a program's coefficients once per sample, in float64, and `apply` runs on each element: on vectors
// on the CPU and on scalars in CUDA. A loss's terms cancel, so its linear forms are `Wide` until they are rounded to
// `Real`.
#pragma once

#include "arguments/losses.h"
#include "common/scalar.h"

namespace diffperf::DIFFPERF_TARGET {

// Loss arithmetic on the CPU, where the kernels are memory-bound and float64 is free.
struct Float64Math {
    using Real = double;
    using Wide = double;
    template <class V>
    DIFFPERF_INLINE static V difference(V a, V b) {
        return a - b;
    }
    template <class V>
    DIFFPERF_INLINE static V round(V x) {
        return x;
    }
};

template <class RealType, int Inputs, int Outputs, bool IsLoss = true>
struct ProgramShape {
    using Real = RealType;
    static constexpr int kInputs = Inputs, kOutputs = Outputs;
    static constexpr bool kIsLoss = IsLoss;
    // Inputs at this index and above are not read, and count as zero.
    DIFFPERF_INLINE static int count_active_inputs(const RowsArgs&, Index) { return Inputs; }
    // Writes a sample's loss, given the sum of its squares.
    DIFFPERF_INLINE static void finalize(const RowsArgs& args, Index row, double sum) {
        set_element(args.loss, row, sum / double(args.d));
    }
};

constexpr int kSigma = 0;  // index in RowsArgs::coefficients, for the EDM programs and TdLoss

struct Preconditioning {
    double skip, out, in;
};

DIFFPERF_INLINE Preconditioning compute_preconditioning(double sigma, double sigma_data) {
    const double in = 1 / sqrt(square(sigma) + square(sigma_data));
    return {square(sigma_data * in), sigma * sigma_data * in, in};
}

template <int Inputs, int Outputs>
struct LinearMap : ProgramShape<float, Inputs, Outputs, false> {
    float matrix[Outputs][Inputs];

    template <class V>
    DIFFPERF_INLINE void apply(const V* in, V* out, V&) const {
        DIFFPERF_UNROLL
        for (int o = 0; o < Outputs; ++o) {
            out[o] = matrix[o][0] * in[0];
            if constexpr (Inputs > 1) out[o] += matrix[o][1] * in[1];
        }
    }
};

// (x0, noise) to (x, c_in x), or its transpose.
struct EdmInput : LinearMap<2, 2> {
    DIFFPERF_INLINE void prepare(const RowsArgs& args, Index row) {
        const double sigma = get_coefficient(args.coefficients[kSigma], row);
        const double in = compute_preconditioning(sigma, args.options.sigma_data).in;
        const bool forward = args.program == RowProgram::edm_input;
        matrix[0][0] = 1, matrix[0][1] = float(forward ? sigma : in);
        matrix[1][0] = float(forward ? in : sigma), matrix[1][1] = float(in * sigma);
    }
};

// (f, x) to the denoised sample.
struct EdmOutput : LinearMap<2, 1> {
    DIFFPERF_INLINE void prepare(const RowsArgs& args, Index row) {
        const Preconditioning c =
            compute_preconditioning(get_coefficient(args.coefficients[kSigma], row), args.options.sigma_data);
        matrix[0][0] = float(c.out), matrix[0][1] = float(c.skip);
    }
};

struct EdmOutputBackward : LinearMap<1, 2> {
    DIFFPERF_INLINE void prepare(const RowsArgs& args, Index row) {
        const Preconditioning c =
            compute_preconditioning(get_coefficient(args.coefficients[kSigma], row), args.options.sigma_data);
        matrix[0][0] = float(c.out), matrix[1][0] = float(c.skip);
    }
};

// The backward pass of every loss: the saved derivative times grad_loss, times the saved weight if there is one.
struct ScaleRows : LinearMap<1, 1> {
    enum Coefficient { kGradLoss, kWeight };

    DIFFPERF_INLINE void prepare(const RowsArgs& args, Index row) {
        const double weight = args.coefficients[kWeight].data ? get_coefficient(args.coefficients[kWeight], row) : 1;
        matrix[0][0] = float(get_coefficient(args.coefficients[kGradLoss], row) * weight);
    }
};

// e = (x0 − c_skip x) / c_out − f.
template <class Math>
struct PredictionError {
    typename Math::Wide skip, inverse_out;

    template <class V>
    DIFFPERF_INLINE auto operator()(V f, V x0, V x) const {
        return (x0 - skip * x) * inverse_out - f;
    }
};

// A loss accumulates its squares in `sum` and writes the gradient of the per-sample loss w.r.t. its first input.

template <class Math>
struct EdmLoss : ProgramShape<typename Math::Real, 3, 1> {
    enum Input { kF, kX0, kX };

    PredictionError<Math> error;
    typename Math::Real derivative;

    DIFFPERF_INLINE void prepare(const RowsArgs& args, Index row) {
        const Preconditioning c =
            compute_preconditioning(get_coefficient(args.coefficients[kSigma], row), args.options.sigma_data);
        error = {c.skip, 1 / c.out};
        derivative = -2.0 / double(args.d);
    }

    template <class V>
    DIFFPERF_INLINE void apply(const V* in, V* out, V& sum) const {
        const V e = Math::round(error(in[kF], in[kX0], in[kX]));
        sum += e * e;
        out[0] = derivative * e;
    }
};

template <class Math>
struct TdLoss : ProgramShape<typename Math::Real, 5, 1> {
    enum Input { kF, kX0, kX, kFTarget, kXTarget };

    PredictionError<Math> error, target_error;
    typename Math::Wide gain, target_gain;  // u and v, each times the square root of the weight
    typename Math::Real rounded_gain, lam, derivative;

    DIFFPERF_INLINE static int count_active_inputs(const RowsArgs& args, Index row) {
        const double sigma = get_coefficient(args.coefficients[kSigma], row);
        return sigma >= args.options.lowest_sigma && sigma <= args.options.highest_sigma ? 5 : 3;
    }

    DIFFPERF_INLINE void prepare(const RowsArgs& args, Index row) {
        const RowOptions& o = args.options;
        const double sigma = get_coefficient(args.coefficients[kSigma], row);
        const Preconditioning c = compute_preconditioning(sigma, o.sigma_data);
        error = {c.skip, 1 / c.out};
        lam = o.lam, derivative = -2.0 / double(args.d);
        target_error = {0.0, 0.0}, gain = 1.0, rounded_gain = 1, target_gain = 0.0;
        if (count_active_inputs(args, row) == 3) return;

        const double root = exp(log(sigma) / o.rho), target_root = root + o.span;
        const Preconditioning target = compute_preconditioning(exp(o.rho * log(target_root)), o.sigma_data);
        const double power = o.coupling == Coupling::markov ? 2 * o.rho : o.rho;
        const double u = -compute_exp(power * log1p(o.stride / root)).minus_one * c.out;
        const double v = -compute_exp(power * log1p(o.stride / target_root)).minus_one * target.out;
        const double norm = o.weighting == Weighting::pair      ? sqrt(u * u + v * v)
                            : o.weighting == Weighting::student ? fmax(u, 1e-4)
                                                                : 1;
        gain = u / norm, rounded_gain = u / norm, target_gain = v / norm;
        target_error = {target.skip, 1 / target.out};
    }

    template <class V>
    DIFFPERF_INLINE void apply(const V* in, V* out, V& sum) const {
        const auto wide_e = error(in[kF], in[kX0], in[kX]);
        const V residual = Math::round(gain * wide_e - target_gain * target_error(in[kFTarget], in[kX0], in[kXTarget]));
        const V e = Math::round(wide_e), weighted = lam * e;
        sum += residual * residual + weighted * e;
        out[0] = derivative * (rounded_gain * residual + weighted);
    }
};

template <class Math>
struct TdResidual : ProgramShape<typename Math::Real, 3, 1> {
    enum Input { kD, kDTarget, kX0 };
    enum Coefficient { kGain, kGainTarget, kWeight };

    typename Math::Wide gain_gap, gain_target;
    typename Math::Real weight, derivative;

    DIFFPERF_INLINE void prepare(const RowsArgs& args, Index row) {
        const double gain = get_coefficient(args.coefficients[kGain], row);
        gain_target = get_coefficient(args.coefficients[kGainTarget], row);
        gain_gap = gain - get_coefficient(args.coefficients[kGainTarget], row);
        weight = get_coefficient(args.coefficients[kWeight], row);
        derivative = -2 * weight * gain / double(args.d);
    }

    template <class V>
    DIFFPERF_INLINE void apply(const V* in, V* out, V& sum) const {
        // This form is exactly zero for equal predictions and equal gains.
        const V residual = Math::round(gain_gap * Math::difference(in[kX0], in[kD]) +
                                       gain_target * Math::difference(in[kDTarget], in[kD]));
        sum += weight * residual * residual;
        out[0] = derivative * residual;
    }
};

// The adaptive weight depends on the whole sample, so it is omitted from the derivative and saved as a second output.
template <class Math>
struct MeanFlowLoss : ProgramShape<typename Math::Real, 3, 1> {
    enum Input { kU, kDuDt, kV };
    enum Coefficient { kT, kR };
    enum Output { kDerivative, kWeight };

    typename Math::Wide elapsed;
    typename Math::Real derivative;

    DIFFPERF_INLINE void prepare(const RowsArgs& args, Index row) {
        elapsed = get_coefficient(args.coefficients[kT], row) - get_coefficient(args.coefficients[kR], row);
        derivative = 2 / double(args.d);
    }

    template <class V>
    DIFFPERF_INLINE void apply(const V* in, V* out, V& sum) const {
        const V e = Math::round(Math::difference(in[kU], in[kV]) + elapsed * in[kDuDt]);
        sum += e * e;
        out[0] = derivative * e;
    }

    DIFFPERF_INLINE static void finalize(const RowsArgs& args, Index row, double sum) {
        const double weight = exp(-args.options.power * log(sum + args.options.eps));
        set_element(args.loss, row, sum * weight);
        if (args.outputs[kWeight].data) set_element(args.outputs[kWeight], row, weight * double(args.d));
    }
};

// Calls `visit` with an instance of the type that implements `program`.
template <class Math = Float64Math, class Visitor>
void dispatch_program(RowProgram program, Visitor visit) {
    switch (program) {
        case RowProgram::edm_input:
        case RowProgram::edm_input_backward: return visit(EdmInput{});
        case RowProgram::edm_output: return visit(EdmOutput{});
        case RowProgram::edm_output_backward: return visit(EdmOutputBackward{});
        case RowProgram::edm_loss: return visit(EdmLoss<Math>{});
        case RowProgram::td_loss: return visit(TdLoss<Math>{});
        case RowProgram::td_residual: return visit(TdResidual<Math>{});
        case RowProgram::scale_rows: return visit(ScaleRows{});
        case RowProgram::meanflow_loss: return visit(MeanFlowLoss<Math>{});
    }
}

}  // namespace diffperf::DIFFPERF_TARGET
