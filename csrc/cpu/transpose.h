// Transposes, and packing of any tensor axis into vector lanes.
#pragma once

#include <utility>

#include "cpu/vector.h"

namespace diffperf::DIFFPERF_TARGET {

// Selects lanes from the concatenation of a and b. With an initialiser list instead, GCC moves them one by one.
template <int... Lane, class V>
DIFFPERF_INLINE V shuffle(V a, V b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Lane...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Lane...});
#endif
}

template <int Half, class V, int... Lane>
DIFFPERF_INLINE void swap_blocks(V& a, V& b, std::integer_sequence<int, Lane...>) {
    constexpr int kSide = sizeof...(Lane);
    const V low = shuffle<(Lane & Half ? kSide + (Lane ^ Half) : Lane)...>(a, b);
    b = shuffle<(Lane & Half ? kSide + Lane : Lane ^ Half)...>(a, b), a = low;
}

// Transposes Side vectors of Side lanes in place.
template <int Half = 1, class V, int Side>
DIFFPERF_INLINE void transpose(V (&rows)[Side]) {
    if constexpr (Half < Side) {
        DIFFPERF_UNROLL
        for (int row = 0; row < Side; ++row) {
            if (!(row & Half)) swap_blocks<Half>(rows[row], rows[row | Half], std::make_integer_sequence<int, Side>());
        }
        transpose<2 * Half>(rows);
    }
}

// to[column][row] = from[row][column]
inline void transpose(const float* from, Index from_stride, Index rows, Index columns, float* to, Index to_stride) {
    constexpr int kSide = kLanes<float>;
    const auto transpose_block = [&](Index row, Index column, Index height,
                                     Index width) __attribute__((always_inline)) {
        const float* source = from + row * from_stride + column;
        float* target = to + column * to_stride + row;
        Floats lines[kSide];
        DIFFPERF_UNROLL
        for (int i = 0; i < kSide; ++i)
            lines[i] = i < height ? load_partial(source + i * from_stride, width) : Floats{};
        transpose(lines);
        DIFFPERF_UNROLL
        for (int i = 0; i < kSide; ++i) {
            if (i < width) store_partial(target + i * to_stride, lines[i], height);
        }
    };
    for (Index row = 0; row < rows; row += kSide) {
        for (Index column = 0; column < columns; column += kSide) {
            const Index height = rows - row, width = columns - column;
            height >= kSide&& width >= kSide ? transpose_block(row, column, kSide, kSide)
                                             : transpose_block(row, column, height, width);
        }
    }
}

// One axis of a tensor, and its stride in a packed copy.
struct Axis {
    Index size, stride, packed_stride;
};

// Copies three axes of a tensor to a buffer in which `lanes` is the last one, or back.
template <bool Packing>
void repack(float* tensor, float* packed, Axis outer, Axis inner, Axis lanes) {
    if (outer.size > 1 && (inner.size == 1 || outer.stride * outer.stride == 1)) std::swap(outer, inner);
    if (outer.stride == inner.size * inner.stride && outer.packed_stride == inner.size * inner.packed_stride)
        inner.size *= std::exchange(outer.size, 1);
    if (inner.stride == -1) {
        tensor -= inner.size - 1, packed += (inner.size - 1) * inner.packed_stride;
        inner = {inner.size, 1, -inner.packed_stride};
    }
    for (Index i = 0; i < outer.size; ++i) {
        float *const strided_row = tensor + i * outer.stride, *const copy = packed + i * outer.packed_stride;
        if (lanes.stride != 1 && inner.stride == 1) {
            Packing ? transpose(strided_row, lanes.stride, lanes.size, inner.size, copy, inner.packed_stride)
                    : transpose(copy, inner.packed_stride, inner.size, lanes.size, strided_row, lanes.stride);
            continue;
        }
        for (Index j = 0; j < inner.size; ++j) {
            float *const strided = strided_row + j * inner.stride, *const packed_row = copy + j * inner.packed_stride;
            for (Index k = 0; lanes.stride == 1 && k < lanes.size; k += kLanes<float>) {
                const Index left = lanes.size - k;
                Packing ? store(packed_row + k, load_partial(strided + k, left))
                        : store_partial(strided + k, load(packed_row + k), left);
            }
            for (Index k = 0; lanes.stride != 1 && k < lanes.size; ++k)
                Packing ? packed_row[k] = strided[k * lanes.stride] : strided[k * lanes.stride] = packed_row[k];
        }
    }
}

}  // namespace diffperf::DIFFPERF_TARGET
