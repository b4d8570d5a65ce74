// Deterministic block-wide sums. Collective: every thread of the block must call them.
#pragma once

#include "cuda/launch.cuh"

namespace diffperf::DIFFPERF_TARGET {

constexpr unsigned kFullWarpMask = 0xFFFFFFFF;

// All-reduces each of `values` in place.
template <int Count>
__device__ __forceinline__ void block_reduce_sum(double (&values)[Count]) {
    __shared__ double warp_sums[kMaxThreads / kWarpSize][Count];
    DIFFPERF_UNROLL
    for (int i = 0; i < Count; ++i) {
        DIFFPERF_UNROLL
        for (int distance = kWarpSize / 2; distance; distance /= 2) {
            values[i] += __shfl_xor_sync(kFullWarpMask, values[i], distance);
        }
        if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize][i] = values[i];
    }
    __syncthreads();
    DIFFPERF_UNROLL
    for (int i = 0; i < Count; ++i) {
        values[i] = 0;
        for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) values[i] += warp_sums[warp][i];
    }
    __syncthreads();
}

// Writes the block-wide sum of each of `values` to `out`, which is visible to the whole block on return. Pairs of lanes
// first exchange halves of their values, which takes about one shuffle per value instead of five.
template <int Count, class Real>
__device__ __forceinline__ void block_reduce_sum_to(Real (&values)[Count], double* out) {
    static_assert(Count % 8 == 0);
    __shared__ Real warp_sums[kMaxThreads / kWarpSize][Count];
    const int lane = threadIdx.x % kWarpSize;
    int first = 0;  // original index of this lane's values[0]
    DIFFPERF_UNROLL
    for (int round = 1; round <= 3; ++round) {
        const int half = Count >> round, distance = kWarpSize >> round;
        const bool upper = lane & distance;
        DIFFPERF_UNROLL
        for (int i = 0; i < Count / 2; ++i) {
            if (i >= half) continue;
            const Real low = values[i], high = values[i + half];
            values[i] = (upper ? high : low) + __shfl_xor_sync(kFullWarpMask, upper ? low : high, distance);
        }
        first += upper ? half : 0;
    }
    DIFFPERF_UNROLL
    for (int i = 0; i < Count / 8; ++i) {
        values[i] += __shfl_xor_sync(kFullWarpMask, values[i], 2);
        values[i] += __shfl_xor_sync(kFullWarpMask, values[i], 1);
        if (lane % 4 == 0) warp_sums[threadIdx.x / kWarpSize][first + i] = values[i];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < Count; i += blockDim.x) {
        double total = 0;
        for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) total += warp_sums[warp][i];
        out[i] = total;
    }
    __syncthreads();
}

}  // namespace diffperf::DIFFPERF_TARGET
