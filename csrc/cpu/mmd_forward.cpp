// The MMD's forward pass: sums over D for each pair of particles, then their assembly.
#include "arguments/losses.h"
#include "common/mmd_assemble.h"
#include "cpu/mmd_rows.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

template <class Source, bool Diagonal>
__attribute__((noinline)) void add_tile(const Source source, const GroupRows<Source>& rows, Pair tile, Index count,
                                        double* out) {
    using Real = typename Source::Real;
    using Sums = TileSums<Source, Vector<Real>, Diagonal>;
    const auto tile_rows = rows.template get_tile_rows<Sums::kRows>(tile);
    Sums sums;
    for (Index column = 0; column < count; column += kLanes<Real>) {
        Vector<Real> in[Sums::kRows][Source::kInputs];
        DIFFPERF_UNROLL
        for (int r = 0; r < Sums::kRows; ++r) {
            if constexpr (Diagonal) tile_rows[r].prefetch(column);
            tile_rows[r].get(column, in[r]);
        }
        sums.add(source, in);
    }
    DIFFPERF_UNROLL
    for (int i = 0; i < Sums::kCount; ++i) out[i] += sum_lanes(sums.sums[i]);
}

// Per-thread buffers and the two stages of the forward pass.
template <bool Imm>
class Worker {
public:
    explicit Worker(const MmdArgs& args) : args_(args), gap_rows_(args), exact_rows_(args) {}

    void sum(Index index, const Group& group, bool exact, Index begin, Index end, double* sums) {
        memset(sums, 0, count_tiles(args_) * kTileSums * sizeof(double));
        if (exact) return add_columns(exact_rows_, index, group, begin, end, sums);
        add_columns(gap_rows_, index, group, begin, end, sums);
    }

    // Computes a group's results from its sums, after recomputing them in float64 if the gap form is inaccurate.
    void finalize(Index index, const Group& group, double* sums) {
        const PairFactors factors(args_, group);
        for (bool exact = args_.exact;; exact = true) {
            Totals totals{};
            for (Index j = 0; j < get_point_count(args_); ++j) {
                for (Index i = 0; i <= j; ++i) assemble_pair(args_, index, group, factors, sums, exact, i, j, totals);
            }
            if (exact || totals.is_accurate()) return write_results(args_, index, group, totals, exact);
            sum(index, group, true, 0, args_.d, sums);
        }
    }

private:
    template <class Source>
    void add_columns(GroupRows<Source>& rows, Index index, const Group& group, Index begin, Index end, double* sums) {
        const Source source(group.flow_map);
        for_each_chunk(begin, end, kMmdChunk, [&](Index first, Index count) {
            rows.seek(index, first, count);
            for (Index j = 0; j * kTile < get_point_count(args_); ++j) {
                add_tile<Source, true>(source, rows, {j, j}, count, sums + get_triangle_index(j, j) * kTileSums);
                for (Index i = 0; i < j; ++i) {
                    add_tile<Source, false>(source, rows, {i, j}, count, sums + get_triangle_index(i, j) * kTileSums);
                }
            }
        });
    }

    const MmdArgs& args_;
    GroupRows<ParticleSource<Imm, float>> gap_rows_;
    GroupRows<ParticleSource<Imm, double>> exact_rows_;
};

template <bool Imm>
void run(const MmdArgs& args) {
    const Index splits = ceil_div(args.d, args.span), count = count_tiles(args) * kTileSums;
    // Assembling a pair costs about as much as 256 of its columns.
    const Index elements = args.groups * get_triangle_size(get_point_count(args)) * (args.d + 256);
    parallel_for_ranges(args.groups * splits, elements, [&](Index first_job, Index end_job) {
        Worker<Imm> worker(args);
        Buffer<double> local_sums(count);
        for (Index job = first_job; job < end_job; ++job) {
            const Index index = job / splits, begin = job % splits * args.span;
            const Group group = make_group<Imm>(args, index);
            double* sums = splits > 1 ? args.sums + job * count : local_sums;
            worker.sum(index, group, args.exact, begin, min_index(begin + args.span, args.d), sums);
            if (splits == 1) worker.finalize(index, group, sums);
        }
    });
    if (splits == 1) return;
    parallel_for_ranges(args.groups, elements, [&](Index first_group, Index end_group) {
        Worker<Imm> worker(args);
        for (Index index = first_group; index < end_group; ++index) {
            double* sums = args.sums + index * splits * count;
            for (Index split = 1; split < splits; ++split) {
                for (Index i = 0; i < count; ++i) sums[i] += sums[split * count + i];
            }
            worker.finalize(index, make_group<Imm>(args, index), sums);
        }
    });
}

}  // namespace

void mmd_forward(const MmdArgs& args, Stream) { (args.imm ? run<true> : run<false>)(args); }

}  // namespace diffperf::DIFFPERF_TARGET
