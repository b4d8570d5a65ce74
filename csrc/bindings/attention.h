// Attention.
#pragma once

#include "bindings/common.h"

namespace pybind11::detail {

template <>
struct type_caster<diffperf::HeadsView> {
    PYBIND11_TYPE_CASTER(diffperf::HeadsView, const_name("Tensor | None"));

    bool load(handle tensor, bool) {
        using namespace diffperf::bindings;
        value = {to_array(tensor, false)};
        if (!value.array.data) return true;
        using Shape4 = std::array<diffperf::Index, 4>;
        const auto sizes = steal_or_throw(PyObject_GetAttr(tensor.ptr(), InternedNames::get().shape)).cast<Shape4>();
        const auto strides =
            steal_or_throw(PyObject_CallMethodNoArgs(tensor.ptr(), InternedNames::get().stride)).cast<Shape4>();
        value = {value.array, sizes[0], sizes[1], sizes[2], sizes[3], strides[0], strides[1], strides[2]};
        return true;
    }
};

}  // namespace pybind11::detail

namespace diffperf::bindings {

using QkvViews = std::array<HeadsView, 3>;  // the query, the key and the value, or their tangents or gradients

inline void attention_forward(const Kernels& kernels, const QkvViews& inputs, float scale, Array lse, HeadsView out,
                              const QkvViews& tangents, HeadsView out_dot) {
    const auto& [query, key, value] = inputs;
    AttentionArgs args{query, key, value, scale, as_floats(lse), out};
    unpack(tangents, args.query_dot, args.key_dot, args.value_dot);
    args.out_dot = out_dot;
    kernels.attention_forward(args);
}

inline void attention_backward(const Kernels& kernels, const QkvViews& inputs, float scale, Array lse,
                               HeadsView grad_out, const QkvViews& grads) {
    const auto& [query, key, value] = inputs;
    AttentionArgs args{query, key, value, scale, as_floats(lse), grad_out};
    unpack(grads, args.grad_query, args.grad_key, args.grad_value);
    kernels.attention_backward(args);
}

inline void bind_attention(py::class_<Kernels>& kernels) {
    kernels.def("attention_forward", &attention_forward, WithoutGil())
        .def("attention_backward", &attention_backward, WithoutGil());
}

}  // namespace diffperf::bindings
