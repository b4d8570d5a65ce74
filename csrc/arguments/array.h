// Basic argument types. Python validates all pointers and sizes before the call.
#pragma once

#include <cstdint>

namespace diffperf {

using Index = std::int64_t;

enum class DType : int { float32, float16, bfloat16, float64, int64 };

// An optional tensor: `data` is null for None. `stride` is that of axis 0, and is set only for coefficients.
struct Array {
    void* data;
    DType dtype;
    Index stride;
};

using Stream = void*;  // a cudaStream_t; unused on the CPU

}  // namespace diffperf
