// Just enough of CUDA to run the kernels' own source on a CPU, for tests.
//
// The threads of a block are cooperative: each runs on its own stack until it waits at a barrier or a shuffle.
// A missing barrier therefore gives a wrong result every time, and one that some threads never reach aborts.
// Blocks run one after another, so a static variable can stand in for shared memory.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __shared__ static

// Aligned as on a GPU, so that UBSan catches a misaligned vector access.
struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
struct dim3 {
    unsigned x, y, z;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr unsigned kMaxThreads = 1024, kWarpSize = 32;
constexpr size_t kStackBytes = 256 * 1024;

enum class State { at_shuffle, at_barrier, done };

using Context = void* [5];

struct Thread {
    Context context;
    State state;
    char* stack;
    uint64_t shuffle_values[2];  // double-buffered: a lane may reach the next shuffle before another has read
    unsigned shuffles;
};

inline Thread threads[kMaxThreads];
inline Context scheduler;
inline std::function<void()> kernel;

// The builtins switch stacks without the system call of swapcontext, and AddressSanitizer leaves them alone.
__attribute__((noinline, no_sanitize_address)) inline void resume(Context& context) { __builtin_longjmp(context, 1); }

__attribute__((noinline, no_sanitize_address)) inline void switch_context(Context& from, Context& to) {
    if (!__builtin_setjmp(from)) resume(to);
}

inline void wait(State state) {
    threads[threadIdx.x].state = state;
    switch_context(threads[threadIdx.x].context, scheduler);
}

inline void thread_main() {
    for (;;) {
        wait(State::done);
        kernel();
    }
}

__attribute__((noinline, no_sanitize_address)) inline void start_thread(Thread& thread) {
    static ucontext_t entry;
    getcontext(&entry);
    entry.uc_stack = {thread.stack = static_cast<char*>(malloc(kStackBytes)), 0, kStackBytes};
    makecontext(&entry, thread_main, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&entry);
}

// Runs threads [begin, end) until each yields, and aborts unless all yield in the same state.
template <class Step>
State run_in_lockstep(unsigned begin, unsigned end, unsigned stride, Step step) {
    const State first = step(begin);
    for (unsigned thread = begin + stride; thread < end; thread += stride) {
        if (step(thread) == first) continue;
        fprintf(stderr, "threads %u and %u of block %u diverged at a barrier or shuffle\n", begin, thread, blockIdx.x);
        abort();
    }
    return first;
}

inline State run_warp(unsigned first) {
    const auto run_thread = [](unsigned thread) {
        threadIdx.x = thread;
        switch_context(scheduler, threads[thread].context);
        return threads[thread].state;
    };
    State state;
    do state = run_in_lockstep(first, first + kWarpSize, 1, run_thread);
    while (state == State::at_shuffle);
    return state;
}

inline void run_grid() {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
        if (!threads[threadIdx.x].stack) start_thread(threads[threadIdx.x]);
    }
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        while (run_in_lockstep(0, blockDim.x, kWarpSize, run_warp) != State::done) {
        }
    }
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait(emulation::State::at_barrier); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
    const unsigned slot = emulation::threads[threadIdx.x].shuffles++ % 2;
    memcpy(&emulation::threads[threadIdx.x].shuffle_values[slot], &value, sizeof value);
    emulation::wait(emulation::State::at_shuffle);
    memcpy(&value, &emulation::threads[threadIdx.x ^ distance].shuffle_values[slot], sizeof value);
    return value;
}

template <class T>
T __ldg(const T* address) {
    return *address;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = struct EmulatedStream*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
    dim3 gridDim, blockDim;
    cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
    return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel, const Arguments&... arguments) {
    gridDim = config->gridDim, blockDim = config->blockDim;
    const bool whole_warps = blockDim.x > 0 && blockDim.x % emulation::kWarpSize == 0;
    if (gridDim.x == 0 || !whole_warps || blockDim.x > emulation::kMaxThreads) return cudaErrorInvalidConfiguration;
    emulation::kernel = [&] { kernel(arguments...); };
    emulation::run_grid();
    return cudaSuccess;
}
