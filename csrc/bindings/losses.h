// The row programs and the MMD of small groups, for both extension modules.
#pragma once

#include "bindings/common.h"

namespace diffperf::bindings {

using MmdShape = std::tuple<Index, Index, Index, Index, bool, bool>;
using MmdOptionList = std::array<double, 11>;

inline MmdOptions make_mmd_options(const MmdOptionList& options) {
    const auto [kernel, c, eps, unbiased, schedule, parameterization, sigma_data, a, b, bandwidth, tangent] = options;
    return {to_enum<Kernel>(kernel),
            c,
            eps,
            unbiased != 0,
            to_enum<Schedule>(schedule),
            to_enum<Parameterization>(parameterization),
            sigma_data,
            a,
            b,
            bandwidth,
            tangent != 0};
}

inline void rows(const Kernels& kernels, int program, Index batch, Index d, Index span, const Arrays& data,
                 const StridedArrays& coefficients, const std::array<double, 11>& options, const Arrays& outputs,
                 Array loss, Array partial_sums, std::uintptr_t stream) {
    RowsArgs args{static_cast<RowProgram>(program), batch, d, span};
    copy_arrays(args.data, data);
    copy_arrays(args.coefficients, coefficients);
    copy_arrays(args.outputs, outputs);
    args.loss = loss, args.partial_sums = as_doubles(partial_sums);
    const auto [sigma_data, lam, weighting, coupling, lowest_sigma, highest_sigma, rho, root_span, root_stride, power,
                eps] = options;
    args.options = {sigma_data,
                    lam,
                    to_enum<Weighting>(weighting),
                    to_enum<Coupling>(coupling),
                    lowest_sigma,
                    highest_sigma,
                    rho,
                    root_span,
                    root_stride,
                    power,
                    eps};
    kernels.rows(args, reinterpret_cast<Stream>(stream));
}

inline MmdArgs make_mmd_args(const MmdShape& shape, const Arrays& data, const Array& state) {
    MmdArgs args{};
    std::tie(args.groups, args.m, args.n, args.d, args.imm, args.exact) = shape;
    copy_arrays(args.data, data);
    args.state = as_doubles(state);
    return args;
}

inline void mmd_forward(const Kernels& kernels, const MmdShape& shape, const Arrays& data, Array state,
                        const StridedArrays& coefficients, const MmdOptionList& options, Index span, Array sums,
                        Array loss, Array terms, std::uintptr_t stream) {
    MmdArgs args = make_mmd_args(shape, data, state);
    copy_arrays(args.coefficients, coefficients);
    args.options = make_mmd_options(options);
    args.span = span, args.sums = as_doubles(sums), args.loss = loss, args.terms = terms;
    kernels.mmd_forward(args, reinterpret_cast<Stream>(stream));
}

inline void mmd_backward(const Kernels& kernels, const MmdShape& shape, const Arrays& data, Array state,
                         Strided grad_loss, const Arrays& grads, std::uintptr_t stream) {
    MmdArgs args = make_mmd_args(shape, data, state);
    args.grad_loss = grad_loss;
    copy_arrays(args.grads, grads);
    kernels.mmd_backward(args, reinterpret_cast<Stream>(stream));
}

template <class Guard>
void bind_losses(py::class_<Kernels>& kernels, Guard guard) {
    kernels.def("rows", &rows, guard).def("mmd_forward", &mmd_forward, guard).def("mmd_backward", &mmd_backward, guard);
}

}  // namespace diffperf::bindings
