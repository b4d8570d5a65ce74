// The row programs: one job for a span of one sample.
#include "arguments/losses.h"
#include "common/row_programs.h"
#include "cpu/chunks.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

constexpr Index kChunk = 1024;
constexpr Index kMapSpan = 16384;

alignas(64) constexpr float kZeros[kChunk] = {};

// Applies the program to elements [begin, end) of one row, and returns the sum of a loss's squares.
template <class Program>
double run_span(const RowsArgs& args, Index row, Index begin, Index end) {
    using Real = typename Program::Real;
    constexpr int kInputs = Program::kInputs, kOutputs = Program::kOutputs;
    Program program;
    program.prepare(args, row);
    const int active_inputs = Program::count_active_inputs(args, row);

    alignas(64) float buffers[kInputs + kOutputs][kChunk];
    Vector<Real> total = {};
    for_each_chunk(begin, end, kChunk, [&](Index first, Index count) {
        const float* inputs[kInputs];
        for (int k = 0; k < kInputs; ++k) {
            inputs[k] = k < active_inputs ? read_chunk(args.data[k], first, count, buffers[k]) : kZeros;
        }
        OutputChunk<float> chunks[kOutputs];
        float* outputs[kOutputs];
        for (int o = 0; o < kOutputs; ++o) {
            chunks[o] = {args.outputs[o], first, count, buffers[kInputs + o]};
            outputs[o] = chunks[o].data;
        }
        const Program local = program;  // a copy that the stores below cannot alias
        Vector<Real> sums[2] = {};      // two accumulators, to break the dependency chain
        for (Index column = 0; column < count; column += kLanes<float>) {
            for (const float* input : inputs) prefetch_ahead(input + column);
            for (const float* output : outputs) prefetch_ahead(output + column);
            DIFFPERF_UNROLL
            for (int part = 0; part < kLanes<float> / kLanes<Real>; ++part) {
                const Index at = column + part * kLanes<Real>;
                Vector<Real> in[kInputs], out[kOutputs];
                DIFFPERF_UNROLL
                for (int k = 0; k < kInputs; ++k) in[k] = load_as<Real>(inputs[k] + at);
                local.apply(in, out, sums[part]);
                DIFFPERF_UNROLL
                for (int o = 0; o < kOutputs; ++o) store(outputs[o] + at, out[o]);
            }
        }
        total += sums[0] + sums[1];
        for (const auto& chunk : chunks) chunk.commit();
    });
    return sum_lanes(total);
}

template <class Program>
void run(const RowsArgs& args) {
    const Index span = Program::kIsLoss ? args.span : kMapSpan, splits = ceil_div(args.d, span);
    for (int o = 0; o < Program::kOutputs; ++o) advise_huge_pages(args.outputs[o], args.batch * args.d);
    parallel_for_ranges(args.batch * splits, args.batch * args.d, [&](Index first_job, Index end_job) {
        // Forward order, also in a loss's backward pass: reverse order would reuse the cache, but would restart the
        // hardware prefetcher at every row, which costs more.
        for (Index job = first_job; job < end_job; ++job) {
            const Index row = job / splits, begin = job % splits * span, end = min_index(begin + span, args.d);
            const double sum = run_span<Program>(args, row, row * args.d + begin, row * args.d + end);
            if (args.partial_sums) {
                args.partial_sums[job] = sum;
            } else if (Program::kIsLoss) {
                Program::finalize(args, row, sum);
            }
        }
    });
    for (Index row = 0; args.partial_sums && row < args.batch; ++row) {
        double sum = 0;
        for (Index split = 0; split < splits; ++split) sum += args.partial_sums[row * splits + split];
        Program::finalize(args, row, sum);
    }
}

}  // namespace

void rows(const RowsArgs& args, Stream) {
    dispatch_program(args.program, [&](auto program) { run<decltype(program)>(args); });
}

}  // namespace diffperf::DIFFPERF_TARGET
