// Particle sources: two explicit sets, or IMM's student and target flow maps, whose outputs are never materialised.
#pragma once

#include "arguments/losses.h"
#include "common/scalar.h"

namespace diffperf::DIFFPERF_TARGET {

// The target's output is y = data·x0 + noise·ε + out·f + lag, and the student's output minus y is the gap e =
// data_gap·x0 + noise_gap·ε + out_gap·f − lag. Here lag = out·(f_target − f), computed from the second input as
// change·(second − overlap·f): overlap is 1 if that input is f_target, and 0 if it is df/dt.
template <class Real>
struct FlowMapCoefficients {
    Real data, noise, out, data_gap, noise_gap, out_gap, change, overlap;
};

// The saved state of a group starts with this. Four gradient coefficients for each (i, j) follow.
struct StateHeader {
    double exact;  // 1 if the coefficients are for direct float64 differences, 0 for the gap form
    FlowMapCoefficients<double> flow_map;
};
constexpr Index kStateHeaderSize = sizeof(StateHeader) / sizeof(double);

struct Group {
    FlowMapCoefficients<double> flow_map;
    double scale, weight;
    double student_out;  // derivative of x w.r.t. the first input
};

struct AlphaSigma {
    double alpha, sigma;
};

constexpr double kPi = 3.14159265358979323846;

DIFFPERF_INLINE AlphaSigma compute_alpha_sigma(double t, Schedule schedule) {
    if (schedule == Schedule::fm) return {1 - t, t};
    return {cos(kPi / 2 * t), sin(kPi / 2 * t)};
}

struct FlowMapStep {
    double skip, out;
};

DIFFPERF_INLINE FlowMapStep compute_flow_map_step(double elapsed, AlphaSigma from, AlphaSigma to,
                                                  const MmdOptions& options) {
    if (elapsed == 0) return {1, 0};
    if (options.parameterization == Parameterization::euler_fm) return {1, -options.sigma_data * elapsed};
    if (options.parameterization == Parameterization::identity) {
        const double skip = to.sigma / from.sigma;
        return {skip, to.alpha - from.alpha * skip};
    }
    const double inverse_root = 1 / sqrt(square(from.alpha) + square(from.sigma));
    return {(to.alpha * from.alpha + to.sigma * from.sigma) * square(inverse_root),
            -options.sigma_data * (to.alpha * from.sigma - to.sigma * from.alpha) * inverse_root};
}

DIFFPERF_INLINE double compute_time_weight(AlphaSigma at, const MmdOptions& options) {
    const double half_rate = options.schedule == Schedule::fm ? 1 : kPi / 2;
    const double alpha_power = options.a == 1 ? 1 : options.a == 2 ? at.alpha : pow(at.alpha, options.a - 1);
    const double alpha2 = square(at.alpha), sigma2 = square(at.sigma);
    return half_rate * at.sigma * alpha_power / ((sigma2 + alpha2 * exp(-options.b)) * (alpha2 + sigma2));
}

template <bool Imm>
DIFFPERF_INLINE Group make_group(const MmdArgs& args, Index group) {
    if constexpr (Imm) {
        const MmdOptions& options = args.options;
        enum { kT, kR, kS };
        double time[3];
        AlphaSigma at[3];
        DIFFPERF_UNROLL
        for (int i = 0; i < 3; ++i) {
            time[i] = static_cast<const double*>(args.coefficients[i].data)[group * args.coefficients[i].stride];
        }
        DIFFPERF_UNROLL
        for (int i = 0; i < 3; ++i) at[i] = compute_alpha_sigma(time[i], options.schedule);
        const AlphaSigma t = at[kT], r = at[kR], s = at[kS];
        const FlowMapStep student = compute_flow_map_step(time[kT] - time[kS], t, s, options),
                          target = compute_flow_map_step(time[kR] - time[kS], r, s, options);
        const double data = target.skip * r.alpha, noise = target.skip * r.sigma;
        const FlowMapCoefficients<double> flow_map{data,
                                                   noise,
                                                   target.out,
                                                   time[kT] == time[kR] ? 0 : student.skip * t.alpha - data,
                                                   time[kT] == time[kR] ? 0 : student.skip * t.sigma - noise,
                                                   time[kT] == time[kR] ? 0 : student.out - target.out,
                                                   options.tangent ? target.out * (time[kR] - time[kT]) : target.out,
                                                   options.tangent ? 0.0 : 1.0};
        if (student.out == 0) return {flow_map, 0, 0, 0};
        return {flow_map, 1 / (fabs(student.out) * double(args.d) * options.bandwidth), compute_time_weight(t, options),
                student.out};
    } else {
        return {{}, get_coefficient(args.coefficients[0], group), 1, 1};
    }
}

// One element of particle i. In float32 `other` is the gap x_i − y_i; in float64 it is x_i.
template <class V>
struct Particle {
    V y, other;
};

// Indices of MmdArgs::data, for IMM and for two explicit sets.
enum ImmInput { kImmF, kImmSecond, kImmX0, kImmNoise };
enum SetInput { kSetX, kSetY };

template <bool Imm, class RealType>
struct ParticleSource {
    using Real = RealType;
    static constexpr int kInputs = Imm ? 4 : 2;
    static constexpr bool kExact = std::is_same_v<Real, double>;
    static constexpr bool kTracksRounding = Imm && !kExact;  // y and e accumulate several rounding errors

    FlowMapCoefficients<Real> c;

    DIFFPERF_INLINE explicit ParticleSource(const FlowMapCoefficients<double>& j)
        : c{Real(j.data),      Real(j.noise),   Real(j.out),    Real(j.data_gap),
            Real(j.noise_gap), Real(j.out_gap), Real(j.change), Real(j.overlap)} {}

    template <class V>
    DIFFPERF_INLINE V compute_lag(const V* in) const {
        return c.change * (in[kImmSecond] - c.overlap * in[kImmF]);
    }

    template <class V>
    DIFFPERF_INLINE Particle<V> make_particle(const V* in) const {
        if constexpr (Imm) {
            const V lag = compute_lag(in);
            const V y = lag + c.out * in[kImmF] + c.data * in[kImmX0] + c.noise * in[kImmNoise];
            const V e = c.out_gap * in[kImmF] - lag + c.data_gap * in[kImmX0] + c.noise_gap * in[kImmNoise];
            return {y, kExact ? y + e : e};
        } else {
            return {in[kSetY], kExact ? in[kSetX] : in[kSetX] - in[kSetY]};
        }
    }

    // Accumulates the squared magnitudes of the terms of y and e, which bound their rounding errors.
    template <class V>
    DIFFPERF_INLINE void add_magnitudes(const V* in, V y, V& y_magnitude, V& e_magnitude) const {
        const V output = in[kImmF] * in[kImmF], lag = compute_lag(in);
        // One product a statement, so that each becomes a single fused multiply-add.
        y_magnitude += y * y;
        y_magnitude += (c.out * c.out) * output;
        e_magnitude += lag * lag;
        e_magnitude += (c.out_gap * c.out_gap) * output;
    }
};

// The row count of input `k` in one group.
DIFFPERF_INLINE Index get_input_row_count(const MmdArgs& args, int k) { return k == kSetY ? args.n : args.m; }
DIFFPERF_INLINE Index get_point_count(const MmdArgs& args) { return max_index(args.m, args.n); }

DIFFPERF_INLINE StateHeader& get_state_header(const MmdArgs& args, Index group) {
    return *reinterpret_cast<StateHeader*>(
        args.state + group * (kStateHeaderSize + 4 * get_point_count(args) * get_point_count(args)));
}

DIFFPERF_INLINE double* get_pair_coefficients(const MmdArgs& args, Index group, Index i, Index j) {
    const Index count = get_point_count(args);
    return args.state + (group + 1) * kStateHeaderSize + 4 * ((group * count + i) * count + j);
}

}  // namespace diffperf::DIFFPERF_TARGET
