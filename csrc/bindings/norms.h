// The group norm and the modulated layer norms.
#pragma once

#include "bindings/common.h"

namespace diffperf::bindings {

using GroupNormSettings = std::tuple<Index, Index, Index, Index, bool, bool, double, std::uint32_t, float>;
using Shape3 = std::array<Index, 3>;

inline GroupNormArgs make_group_norm_args(const GroupNormSettings& settings, Array x, const StridedArrays& parameters,
                                          Array stats, Array y) {
    GroupNormArgs args{};
    std::tie(args.batch, args.channels, args.positions, args.groups, args.channels_last, args.silu, args.eps,
             args.drop_threshold, args.keep_scale) = settings;
    unpack(parameters, args.weight, args.bias, args.add, args.scale, args.shift, args.seed);
    args.x = x, args.stats = as_doubles(stats), args.y = y;
    return args;
}

// Runs the forward pass if `grads` is empty, and the backward pass otherwise.
inline void group_norm(const Kernels& kernels, const GroupNormSettings& settings, Array x,
                       const StridedArrays& parameters, Array stats, Array y, const Arrays& grads) {
    GroupNormArgs args = make_group_norm_args(settings, x, parameters, stats, y);
    if (grads.empty()) return kernels.group_norm_forward(args);
    unpack(grads, args.grad_x, args.grad_affine, args.grad_add, args.grad_scale, args.grad_shift);
    kernels.group_norm_backward(args);
}

inline void group_norm_tangent(const Kernels& kernels, const GroupNormSettings& settings, Array x,
                               const StridedArrays& parameters, Array stats, Array y, const StridedArrays& tangents,
                               Array y_dot) {
    GroupNormArgs args = make_group_norm_args(settings, x, parameters, stats, y);
    unpack(tangents, args.x_dot, args.weight_dot, args.bias_dot, args.add_dot, args.scale_dot, args.shift_dot);
    args.y_dot = y_dot;
    kernels.group_norm_forward(args);
}

inline LayerNormArgs make_layer_norm_args(const Shape3& shape, const StridedArrays& inputs, double eps,
                                          const Arrays& outputs) {
    LayerNormArgs args{};
    unpack(shape, args.batch, args.tokens, args.channels);
    unpack(inputs, args.x, args.branch, args.gate, args.scale, args.shift);
    Array stats;
    unpack(outputs, args.h, args.y, stats);
    args.stats = as_floats(stats), args.eps = eps;
    return args;
}

inline void layer_norm_forward(const Kernels& kernels, const Shape3& shape, const StridedArrays& inputs, double eps,
                               const Arrays& outputs) {
    kernels.layer_norm_forward(make_layer_norm_args(shape, inputs, eps, outputs));
}

inline void layer_norm_tangent(const Kernels& kernels, const Shape3& shape, const StridedArrays& inputs, double eps,
                               const Arrays& outputs, const StridedArrays& tangents, const Arrays& output_tangents) {
    LayerNormArgs args = make_layer_norm_args(shape, inputs, eps, outputs);
    unpack(tangents, args.x_dot, args.branch_dot, args.gate_dot, args.scale_dot, args.shift_dot);
    unpack(output_tangents, args.h_dot, args.y_dot);
    kernels.layer_norm_forward(args);
}

inline void layer_norm_backward(const Kernels& kernels, const Shape3& shape, const StridedArrays& inputs,
                                Index tokens_per_sum, Array grad_x, Array grad_branch, Array sums, bool from_input) {
    LayerNormArgs args{};
    unpack(shape, args.batch, args.tokens, args.channels);
    Array stats;
    unpack(inputs, args.x, args.branch, args.gate, args.scale, args.y, args.h, stats);
    args.stats = as_floats(stats), args.tokens_per_sum = tokens_per_sum, args.from_input = from_input;
    args.grad_x = grad_x, args.grad_branch = grad_branch, args.sums = as_floats(sums);
    kernels.layer_norm_backward(args);
}

inline void bind_norms(py::class_<Kernels>& kernels) {
    kernels.def("group_norm", &group_norm, WithoutGil())
        .def("group_norm_tangent", &group_norm_tangent, WithoutGil())
        .def("layer_norm_tangent", &layer_norm_tangent, WithoutGil())
        .def("layer_norm_forward", &layer_norm_forward, WithoutGil())
        .def("layer_norm_backward", &layer_norm_backward, WithoutGil());
}

}  // namespace diffperf::bindings
