// pybind11 casters from torch.Tensor. They read data_ptr, dtype and strides through the Python API, so the extension
// needs no torch header or library.
#pragma once

#include <pybind11/pybind11.h>

#include "arguments/conv.h"

namespace diffperf::bindings {

// An Array whose `stride` is set. A one-element tensor gets stride 0, so it broadcasts.
struct Strided : Array {};

// Python objects that are looked up once and never freed.
struct InternedNames {
    PyObject *data_ptr, *dtype, *numel, *shape, *stride, *dtypes[5];

    static const InternedNames& get() {
        static const InternedNames names = [] {
            const auto torch = pybind11::module_::import("torch");  // already imported, so this keeps the GIL
            const auto dtype = [&](const char* name) { return pybind11::object(torch.attr(name)).release().ptr(); };
            const auto text = PyUnicode_InternFromString;
            return InternedNames{
                text("data_ptr"),
                text("dtype"),
                text("numel"),
                text("shape"),
                text("stride"),
                {dtype("float32"), dtype("float16"), dtype("bfloat16"), dtype("float64"), dtype("int64")}};
        }();
        return names;
    }
};

inline pybind11::object steal_or_throw(PyObject* result) {
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
}

inline Array to_array(pybind11::handle tensor, bool strided) {
    if (tensor.is_none()) return {};
    const InternedNames& names = InternedNames::get();
    const auto call = [&](PyObject* method) { return steal_or_throw(PyObject_CallMethodNoArgs(tensor.ptr(), method)); };
    Array array{PyLong_AsVoidPtr(call(names.data_ptr).ptr()), DType::float32, 0};
    if (!array.data)
        throw pybind11::type_error("tensor.data_ptr() is null: diffperf's kernels need tensors that own their memory");
    const auto dtype = steal_or_throw(PyObject_GetAttr(tensor.ptr(), names.dtype));
    while (names.dtypes[int(array.dtype)] != dtype.ptr()) {
        if (array.dtype == DType::int64)
            throw pybind11::type_error("tensor.dtype must be float32, float16, bfloat16, float64 or int64");
        array.dtype = DType(int(array.dtype) + 1);
    }
    if (strided && call(names.numel).cast<Index>() > 1)
        array.stride = pybind11::tuple(call(names.stride))[0].cast<Index>();
    return array;
}

inline ImageView to_image_view(pybind11::handle tensor) {
    const Array array = to_array(tensor, false);
    if (!array.data) return {};
    if (array.dtype != DType::float32) throw pybind11::type_error("tensor.dtype must be float32 in a convolution");
    const InternedNames& names = InternedNames::get();
    const pybind11::tuple sizes = steal_or_throw(PyObject_GetAttr(tensor.ptr(), names.shape));
    const pybind11::tuple strides = steal_or_throw(PyObject_CallMethodNoArgs(tensor.ptr(), names.stride));
    const auto size = [&](int axis) { return sizes[axis].cast<Index>(); };
    const auto stride = [&](int axis) { return strides[axis].cast<Index>(); };
    return {static_cast<float*>(array.data),
            size(0),
            size(1),
            size(2),
            size(3),
            stride(0),
            stride(1),
            stride(2),
            stride(3)};
}

}  // namespace diffperf::bindings

namespace pybind11::detail {

template <class T>
struct type_caster<T, std::enable_if_t<std::is_base_of_v<diffperf::Array, T>>> {
    PYBIND11_TYPE_CASTER(T, const_name("Tensor | None"));

    bool load(handle tensor, bool) {
        value = T{diffperf::bindings::to_array(tensor, std::is_same_v<T, diffperf::bindings::Strided>)};
        return true;
    }
};

template <>
struct type_caster<diffperf::ImageView> {
    PYBIND11_TYPE_CASTER(diffperf::ImageView, const_name("Tensor | None"));

    bool load(handle tensor, bool) {
        value = diffperf::bindings::to_image_view(tensor);
        return true;
    }
};

}  // namespace pybind11::detail
