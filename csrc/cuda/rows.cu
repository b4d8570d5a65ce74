// The row programs: one block for a span of one sample.
#include "common/row_programs.h"
#include "cuda/compensated.cuh"
#include "cuda/memory.cuh"
#include "cuda/reduce.cuh"

namespace diffperf::DIFFPERF_TARGET {
namespace {

// Packets of each input that a thread keeps in flight.
template <class Program>
constexpr int kDepth = Program::kInputs == 1   ? 4
                       : Program::kInputs == 2 ? 2
                                               : 1;

template <class Program, int Width>
__global__ void __launch_bounds__(kMaxThreads, 3) rows_kernel(const RowsArgs args, const unsigned splits) {
    constexpr int kInputs = Program::kInputs, kOutputs = Program::kOutputs, depth = kDepth<Program>;
    // A loss's backward pass runs in reverse job order, to reuse the derivative that the forward pass left in the
    // cache.
    const unsigned job = std::is_same_v<Program, ScaleRows> ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const Index row = job / splits, begin = job % splits * args.span;
    const Index end = row * args.d + min_index(begin + args.span, args.d), step = blockDim.x * Width;
    int active_inputs = Program::count_active_inputs(args, row);
    // An identity shuffle stops the compiler from rematerialising TD's float64 comparisons inside the loop.
    if constexpr (std::is_same_v<Program, TdLoss<CompensatedMath>>) {
        active_inputs = __shfl_xor_sync(kFullWarpMask, active_inputs, 0);
    }

    Packet<Width> packets[depth][kInputs];
    const auto fetch = [&](Index first) {
        DIFFPERF_UNROLL
        for (int p = 0; p < depth; ++p) {
            DIFFPERF_UNROLL
            for (int k = 0; k < kInputs; ++k) {
                packets[p][k].fetch(args.data[k], first + p * step, first + p * step < end && k < active_inputs);
            }
        }
    };

    // Issue the first loads before computing the coefficients, to overlap the two.
    Index first = row * args.d + begin + threadIdx.x * Width;
    fetch(first);
    __shared__ Program shared_program;
    if (threadIdx.x == 0) shared_program.prepare(args, row);
    __syncthreads();
    const Program program = shared_program;

    Compensated sum{0, 0};
    while (first < end) {
        float squares = 0;
        DIFFPERF_UNROLL
        for (int p = 0; p < depth; ++p) {
            if (first + p * step >= end) continue;
            float results[kOutputs][Width];
            DIFFPERF_UNROLL
            for (int lane = 0; lane < Width; ++lane) {
                float in[kInputs], out[kOutputs];
                DIFFPERF_UNROLL
                for (int k = 0; k < kInputs; ++k) in[k] = packets[p][k].template get<float>(args.data[k].dtype, lane);
                program.apply(in, out, squares);
                DIFFPERF_UNROLL
                for (int o = 0; o < kOutputs; ++o) results[o][lane] = out[o];
            }
            DIFFPERF_UNROLL
            for (int o = 0; o < kOutputs; ++o) {
                if (args.outputs[o].data) store(args.outputs[o], first + p * step, results[o]);
            }
        }
        sum = sum + squares;
        first += depth * step;
        fetch(first);
    }

    if constexpr (Program::kIsLoss) {
        double total[1] = {sum.to_double()};
        block_reduce_sum(total);
        if (threadIdx.x == 0 && args.partial_sums) args.partial_sums[job] = total[0];
        if (threadIdx.x == 0 && !args.partial_sums) Program::finalize(args, row, total[0]);
    }
}

template <class Program>
__global__ void finish_loss_kernel(const RowsArgs args, const unsigned splits) {
    double total[1] = {0};
    for (unsigned split = threadIdx.x; split < splits; split += blockDim.x) {
        total[0] += args.partial_sums[Index{blockIdx.x} * splits + split];
    }
    block_reduce_sum(total);
    if (threadIdx.x == 0) Program::finalize(args, blockIdx.x, total[0]);
}

template <class Program, int Width>
void run(RowsArgs args, Stream stream) {
    const int threads = get_thread_count(ceil_div(args.span, Width * kDepth<Program>), kMaxThreads);
    if (!Program::kIsLoss) args.span = threads * Width * kDepth<Program>;
    const Index splits = ceil_div(args.d, args.span);
    launch(rows_kernel<Program, Width>, args.batch * splits, threads, stream, args, unsigned(splits));
    if constexpr (Program::kIsLoss) {
        if (!args.partial_sums) return;
        launch(finish_loss_kernel<Program>, args.batch, get_thread_count(splits, kMaxThreads), stream, args,
               unsigned(splits));
    }
}

}  // namespace

void rows(const RowsArgs& args, Stream stream) {
    dispatch_program<CompensatedMath>(args.program, [&](auto program) {
        using Program = decltype(program);
        switch (select_packet_width(args.data, args.d)) {
            case 8: return run<Program, 8>(args, stream);
            case 4: return run<Program, 4>(args, stream);
            default: return run<Program, 1>(args, stream);
        }
    });
}

std::string get_device_error() {
    cudaFuncAttributes attributes;
    const cudaError_t error = cudaFuncGetAttributes(&attributes, finish_loss_kernel<EdmLoss<CompensatedMath>>);
    return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

}  // namespace diffperf::DIFFPERF_TARGET
