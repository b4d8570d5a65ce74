// The convolutions.
#pragma once

#include "bindings/norms.h"

namespace diffperf::bindings {

template <void (*ConvKernels::*Pass)(const ConvArgs&)>
void conv(const Kernels& kernels, ImageView x, ImageView weight, Array bias, ImageView y, float scale,
          ImageView residual, float residual_scale) {
    (kernels.*Pass)({x, weight, y, residual, as_floats(bias), scale, residual_scale});
}

using Images = std::array<ImageView, 2>;

inline InputNorm make_input_norm(const GroupNormSettings& settings, const Images& x, const StridedArrays& parameters,
                                 Array stats) {
    return {make_group_norm_args(settings, {}, parameters, stats, {}), {x[0], x[1]}};
}

// `shortcut` is (1 × 1 weight, output for the convolution of the unnormalised x with that weight).
inline void norm_conv_forward(const Kernels& kernels, const GroupNormSettings& settings, const Images& x,
                              const StridedArrays& parameters, Array stats, ImageView weight, Array bias, ImageView y,
                              float scale, ImageView residual, float residual_scale, const Images& shortcut) {
    const auto& [input, skip] = x;
    const auto& [shortcut_weight, shortcut_out] = shortcut;
    const InputNorm norm = make_input_norm(settings, x, parameters, stats);
    if (shortcut_weight.data) kernels.conv_forward({input, shortcut_weight, shortcut_out, {}, nullptr, 1, 0, skip});
    kernels.conv_forward({input, weight, y, residual, as_floats(bias), scale, residual_scale, skip, &norm});
}

// `shortcut` is (1 × 1 weight, gradient of its output). If that weight is None, the gradient is added to grad_x.
// `grad_weights` is (gradient of the 3 × 3 weight, gradient of the shortcut weight).
inline void norm_conv_backward(const Kernels& kernels, const GroupNormSettings& settings, const Images& x,
                               const StridedArrays& parameters, Array stats, ImageView weight, ImageView grad_y,
                               float scale, const Images& shortcut, const Images& grad_x, const Images& grad_weights,
                               Array grad_bias, Array grad_affine, Array grad_add) {
    const auto& [shortcut_weight, grad_shortcut_out] = shortcut;
    const auto& [grad_weight, grad_shortcut_weight] = grad_weights;
    InputNorm norm = make_input_norm(settings, x, parameters, stats);
    norm.args.grad_affine = grad_affine, norm.args.grad_add = grad_add;
    for (Index part = 0, first = 0; part < 2 && x[part].data; first += x[part++].channels) {
        const auto slice_inputs = [&](const ImageView& all) { return all.slice_channels(first, x[part].channels); };
        float* const bias = part == 0 ? as_floats(grad_bias) : nullptr;
        if (grad_weight.data)
            kernels.conv_weight_gradient(
                {x[part], slice_inputs(grad_weight), grad_y, {}, bias, scale, 0, {}, &norm, first});
        if (grad_shortcut_weight.data)
            kernels.conv_weight_gradient(
                {x[part], slice_inputs(grad_shortcut_weight), grad_shortcut_out, {}, nullptr, 1});
        if (shortcut_weight.data)
            kernels.conv_input_gradient(
                {grad_x[part], slice_inputs(shortcut_weight), grad_shortcut_out, {}, nullptr, 1});
        norm.grad_x[part] = grad_x[part];
        if (shortcut_weight.data) norm.grad_addend[part] = grad_x[part];
    }
    if (!shortcut_weight.data) norm.grad_addend[0] = grad_shortcut_out;
    kernels.conv_input_gradient({x[0], weight, grad_y, {}, nullptr, scale, 0, {}, &norm});
}

inline void bind_conv(py::class_<Kernels>& kernels) {
    kernels.def("conv_forward", &conv<&ConvKernels::conv_forward>, WithoutGil())
        .def("conv_input_gradient", &conv<&ConvKernels::conv_input_gradient>, WithoutGil())
        .def("conv_weight_gradient", &conv<&ConvKernels::conv_weight_gradient>, WithoutGil())
        .def("norm_conv_forward", &norm_conv_forward, WithoutGil())
        .def("norm_conv_backward", &norm_conv_backward, WithoutGil());
}

}  // namespace diffperf::bindings
