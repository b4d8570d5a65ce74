// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <climits>
#include <stdexcept>
#include <string>

#include "arguments/losses.h"
#include "common/scalar.h"

namespace diffperf::DIFFPERF_TARGET {

constexpr int kWarpSize = 32;
constexpr int kMaxThreads = 256;

// The grid is one-dimensional, because only gridDim.x may exceed 65,535.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Index blocks, int threads, Stream stream, const Arguments&... arguments) {
    if (blocks > INT_MAX) throw std::length_error("the CUDA grid size must be < 2^31, got " + std::to_string(blocks));
    cudaLaunchConfig_t config{};
    config.gridDim.x = unsigned(blocks), config.gridDim.y = config.gridDim.z = 1;
    config.blockDim.x = unsigned(threads), config.blockDim.y = config.blockDim.z = 1;
    config.stream = static_cast<cudaStream_t>(stream);
    const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
    if (error != cudaSuccess) throw std::runtime_error(std::string("CUDA launch failed: ") + cudaGetErrorString(error));
}

// Rounds `work` up to whole warps, capped at `max_threads`.
inline int get_thread_count(Index work, int max_threads) {
    return int(min_index(ceil_div(work, kWarpSize) * kWarpSize, max_threads));
}

}  // namespace diffperf::DIFFPERF_TARGET
