// Vector loads and stores of any dtype.
//
// The dtype is a run-time value, so one kernel serves every combination. `fetch` is separate from `get`, so that a
// thread issues all its loads before it branches on their dtypes.
#pragma once

#include "cuda/launch.cuh"

namespace diffperf::DIFFPERF_TARGET {

DIFFPERF_INLINE bool is_16_bit(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }

DIFFPERF_INLINE float from_16_bits(DType dtype, uint16_t bits) {
    return dtype == DType::float16 ? from_float16(bits) : from_bfloat16(bits);
}

// `Width` elements: 8 of a 16-bit dtype, or 4 of any dtype but float64. It is always one 16-byte load, because
// predicated loads of two sizes into the same registers serialise. So for four 16-bit elements, an even thread and its
// successor load the same eight, and the odd thread's `index` must be the even thread's plus 4.
template <int Width>
struct Packet {
    uint4 bits;

    // Loads zeros if `enabled` is false.
    __device__ __forceinline__ void fetch(const Array& array, Index index, bool enabled) {
        const Index vector = index >> (Width == 8 || is_16_bit(array.dtype) ? 3 : 2);
        bits = enabled ? __ldg(static_cast<const uint4*>(array.data) + vector) : uint4{0, 0, 0, 0};
    }

    template <class Real>
    __device__ __forceinline__ Real get(DType dtype, int lane) const {
        const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
        const uint32_t pair = Width == 4 && threadIdx.x % 2 ? words[2 + lane / 2 % 2] : words[lane / 2];
        const float narrow = from_16_bits(dtype, uint16_t(pair >> (lane % 2 * 16)));
        return Width == 4 && dtype == DType::float32 ? bit_cast<float>(words[lane % 4]) : narrow;
    }
};

// One element of any dtype, with a register for each size.
template <>
struct Packet<1> {
    uint16_t narrow;
    float single;
    double wide;

    __device__ __forceinline__ void fetch(const Array& array, Index index, bool enabled) {
        const int shift = is_16_bit(array.dtype) ? 1 : array.dtype == DType::float32 ? 2 : 3;
        const void* address = static_cast<const char*>(array.data) + (index << shift);
        narrow = enabled && shift == 1 ? __ldg(static_cast<const uint16_t*>(address)) : 0;
        single = enabled && shift == 2 ? __ldg(static_cast<const float*>(address)) : 0;
        wide = enabled && shift == 3 ? __ldg(static_cast<const double*>(address)) : 0;
    }

    template <class Real>
    __device__ __forceinline__ Real get(DType dtype, int) const {
        if (std::is_same_v<Real, double> && dtype == DType::float64) return Real(wide);
        return dtype == DType::float32 ? single : from_16_bits(dtype, narrow);
    }
};

template <int Width, class Real>
__device__ __forceinline__ void store(const Array& array, Index index, const Real (&values)[Width]) {
    if constexpr (Width == 1 && std::is_same_v<Real, double>) {
        set_element(array, index, values[0]);
    } else if constexpr (Width == 1) {  // float64 data is never computed in float32
        if (array.dtype == DType::float32) {
            static_cast<float*>(array.data)[index] = values[0];
        } else {
            const bool is_half = array.dtype == DType::float16;
            static_cast<uint16_t*>(array.data)[index] = is_half ? to_float16(values[0]) : to_bfloat16(values[0]);
        }
    } else if (array.dtype == DType::float32) {
        float4* out = reinterpret_cast<float4*>(static_cast<float*>(array.data) + index);
        DIFFPERF_UNROLL
        for (int i = 0; i < Width; i += 4) out[i / 4] = float4{values[i], values[i + 1], values[i + 2], values[i + 3]};
    } else {
        uint32_t words[Width / 2];
        DIFFPERF_UNROLL
        for (int i = 0; i < Width; i += 2) {
            words[i / 2] = array.dtype == DType::float16
                               ? to_float16(values[i]) | uint32_t{to_float16(values[i + 1])} << 16
                               : to_bfloat16(values[i]) | uint32_t{to_bfloat16(values[i + 1])} << 16;
        }
        uint16_t* out = static_cast<uint16_t*>(array.data) + index;
        if constexpr (Width == 8) {
            *reinterpret_cast<uint4*>(out) = uint4{words[0], words[1], words[2], words[3]};
        } else {
            *reinterpret_cast<uint2*>(out) = uint2{words[0], words[1]};
        }
    }
}

// The widest packet that rows of `d` elements allow. Outputs are fresh allocations, so they are aligned.
template <int Count>
int select_packet_width(const Array (&inputs)[Count], Index d) {
    bool all_16_bit = true;
    for (const Array& input : inputs) {
        if (!input.data) continue;
        if (reinterpret_cast<std::uintptr_t>(input.data) % 16 || input.dtype == DType::float64) return 1;
        if (d % (is_16_bit(input.dtype) ? 8 : 4)) return 1;
        all_16_bit = all_16_bit && is_16_bit(input.dtype);
    }
    return all_16_bit ? 8 : 4;
}

}  // namespace diffperf::DIFFPERF_TARGET
