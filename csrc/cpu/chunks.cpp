#include "cpu/chunks.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

template <class From, class To, class Convert>
void convert(const From* __restrict from, To* __restrict to, Index count, Convert convert_element) {
    for (Index i = 0; i < count; ++i) to[i] = To(convert_element(from[i]));
}

const auto identity = [](auto value) { return value; };

}  // namespace

template <class Real>
void convert_from(const Array& array, Index first, Index count, Real* to) {
    const auto* bits16 = static_cast<const uint16_t*>(array.data) + first;
    switch (array.dtype) {
        case DType::float32: convert(static_cast<const float*>(array.data) + first, to, count, identity); break;
        case DType::float16: convert(bits16, to, count, [](uint16_t bits) { return from_float16(bits); }); break;
        case DType::bfloat16: convert(bits16, to, count, [](uint16_t bits) { return from_bfloat16(bits); }); break;
        default: convert(static_cast<const double*>(array.data) + first, to, count, identity);
    }
    for (Index i = count; i < pad_to_lanes(count); ++i) to[i] = 0;
}

template <class Real>
void convert_to(const Array& array, Index first, Index count, const Real* from) {
    auto* bits16 = static_cast<uint16_t*>(array.data) + first;
    switch (array.dtype) {
        case DType::float32: return convert(from, static_cast<float*>(array.data) + first, count, identity);
        case DType::float16: return convert(from, bits16, count, [](Real value) { return to_float16(float(value)); });
        case DType::bfloat16: return convert(from, bits16, count, [](Real value) { return to_bfloat16(float(value)); });
        default: return convert(from, static_cast<double*>(array.data) + first, count, identity);
    }
}

template void convert_from(const Array&, Index, Index, float*);
template void convert_from(const Array&, Index, Index, double*);
template void convert_to(const Array&, Index, Index, const float*);
template void convert_to(const Array&, Index, Index, const double*);

}  // namespace diffperf::DIFFPERF_TARGET
