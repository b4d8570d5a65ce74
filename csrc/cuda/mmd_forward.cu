// The MMD's forward pass: one launch if a block covers a whole group, otherwise sums_kernel and then finish_kernel.
#include "common/mmd_assemble.h"
#include "cuda/mmd_rows.cuh"
#include "cuda/reduce.cuh"

namespace diffperf::DIFFPERF_TARGET {
namespace {

// Writes a tile's sums over columns [begin, end). `get_flow_map` may synchronise the block: every thread calls it,
// after issuing its first loads.
template <class Source, bool Diagonal, int Width, class GetFlowMap>
__device__ __forceinline__ void sum_tile(const MmdArgs& args, Index group, Pair tile, Index begin, Index end,
                                         GetFlowMap get_flow_map, double* out) {
    using Sums = TileSums<Source, typename Source::Real, Diagonal>;
    TilePackets<Source, Sums::kRows, Width> packets;
    Index column = begin + threadIdx.x * Width;
    packets.fetch(args, group, tile, column, column < end);
    const Source source(get_flow_map());
    Sums sums;
    while (column < end) {
        DIFFPERF_UNROLL
        for (int lane = 0; lane < Width; ++lane) {
            typename Source::Real in[Sums::kRows][Source::kInputs];
            packets.get(args, lane, in);
            sums.add(source, in);
        }
        column += blockDim.x * Width;
        packets.fetch(args, group, tile, column, column < end);
    }
    block_reduce_sum_to(sums.sums, out);
}

template <class Source, bool OneTile, int Width, class GetFlowMap>
__device__ __forceinline__ void sum_any_tile(const MmdArgs& args, Index group, Index tile_index, Index begin, Index end,
                                             GetFlowMap get_flow_map, double* out) {
    const Pair tile = OneTile ? Pair{0, 0} : get_triangle_pair(tile_index);
    if (tile.i == tile.j) return sum_tile<Source, true, Width>(args, group, tile, begin, end, get_flow_map, out);
    // Eight rows of narrow packets: wider ones would not leave registers for the 64 sums.
    if constexpr (!OneTile)
        sum_tile<Source, false, Source::kInputs == 2 ? Width : 1>(args, group, tile, begin, end, get_flow_map, out);
}

template <bool Imm>
__device__ __forceinline__ FlowMapCoefficients<double> make_shared_group(const MmdArgs& args, Index index,
                                                                         Group& shared) {
    if (threadIdx.x == 0) shared = make_group<Imm>(args, index);
    if (!Imm) return {};  // explicit sets have no flow map
    __syncthreads();
    return shared.flow_map;
}

// The rare float64 fallback. If inlined, its addresses would occupy registers throughout the kernel.
template <bool Imm, bool OneTile>
__device__ __noinline__ void sum_in_float64(const MmdArgs& args, Index index, const Group& group, double* sums) {
    for (Index tile = 0; tile < (OneTile ? 1 : count_tiles(args)); ++tile) {
        const auto get_flow_map = [&] { return group.flow_map; };
        sum_any_tile<ParticleSource<Imm, double>, OneTile, 1>(args, index, tile, 0, args.d, get_flow_map,
                                                              sums + tile * kTileSums);
    }
}

// Computes a group's results from its sums, after recomputing them in float64 if the gap form is inaccurate.
template <bool Imm, bool OneTile>
__device__ __forceinline__ void finalize_group(const MmdArgs& args, Index index, const Group& group, double* sums) {
    for (bool exact = args.exact;; exact = true) {
        Totals totals{};
        for (Index pair_index = threadIdx.x; pair_index < get_triangle_size(get_point_count(args));
             pair_index += blockDim.x) {
            const Pair pair = get_triangle_pair(pair_index);
            assemble_pair(args, index, group, PairFactors(args, group), sums, exact, pair.i, pair.j, totals);
        }
        double values[5] = {totals.terms.xx, totals.terms.yy, totals.terms.xy, totals.loss, totals.variance};
        block_reduce_sum(values);
        totals = {{values[0], values[1], values[2]}, values[3], values[4]};
        if (exact || totals.is_accurate()) {
            if (threadIdx.x == 0) write_results(args, index, group, totals, exact);
            return;
        }
        sum_in_float64<Imm, OneTile>(args, index, group, sums);
    }
}

// Two explicit sets have half of IMM's bytes in flight per thread, so they need twice the occupancy.
#if __CUDA_ARCH__ >= 1000
constexpr int kExplicitSetBlocks = 1;  // two would spill registers
#else
constexpr int kExplicitSetBlocks = 2;
#endif
template <bool Imm, bool OneTile, int Width>
constexpr int kResidentBlocks = OneTile && !Imm && Width == 4 ? kExplicitSetBlocks : 1;

// Each block sums one tile over one span, and finalises the group if that covers all of it.
template <bool Imm, bool OneTile, int Width>
__global__ void __launch_bounds__(kMaxThreads, kResidentBlocks<Imm, OneTile, Width>)
    sums_kernel(const __grid_constant__ MmdArgs args, const unsigned splits, const unsigned tiles) {
    __shared__ Group group;
    __shared__ double local_sums[kTileSums];
    const Index tile = blockIdx.x % tiles, begin = blockIdx.x / tiles % splits * args.span;
    const Index index = blockIdx.x / tiles / splits, end = min_index(begin + args.span, args.d);
    double* out = args.sums ? args.sums + Index{blockIdx.x} * kTileSums : local_sums;
    const auto get_flow_map = [&] { return make_shared_group<Imm>(args, index, group); };
    if constexpr (!Imm && Width == 1) {
        if (args.exact)
            sum_any_tile<ParticleSource<Imm, double>, OneTile, 1>(args, index, tile, begin, end, get_flow_map, out);
    }
    if (!args.exact)
        sum_any_tile<ParticleSource<Imm, float>, OneTile, Width>(args, index, tile, begin, end, get_flow_map, out);
    if constexpr (OneTile) {
        if (!args.sums) finalize_group<Imm, true>(args, index, group, local_sums);
    }
}

template <bool Imm, bool OneTile>
__global__ void __launch_bounds__(kMaxThreads, 1)
    finish_kernel(const __grid_constant__ MmdArgs args, const unsigned splits) {
    __shared__ Group group;
    if (threadIdx.x == 0) group = make_group<Imm>(args, blockIdx.x);
    const Index count = count_tiles(args) * kTileSums;
    double* sums = args.sums + Index{blockIdx.x} * splits * count;
    for (Index i = threadIdx.x; i < count && splits > 1; i += blockDim.x) {
        const Pair tile = get_triangle_pair(i / kTileSums);
        if (tile.i == tile.j && i % kTileSums >= 4 * get_triangle_size(kTile)) continue;  // never written
        double total = 0;
        for (unsigned split = 0; split < splits; ++split) total += sums[split * count + i];
        sums[i] = total;
    }
    __syncthreads();
    finalize_group<Imm, OneTile>(args, blockIdx.x, group, sums);
}

template <bool Imm>
void run(const MmdArgs& args, Stream stream) {
    const Index splits = ceil_div(args.d, args.span), tiles = count_tiles(args), blocks = args.groups * splits * tiles;
    dispatch_variant<Imm>(args, [&](auto variant) {
        using V = decltype(variant);
        // Small blocks overlap each other's float64 latency, but only with several blocks per multiprocessor.
        const int threads =
            get_thread_count(ceil_div(args.span, V::kWidth), blocks < 256 ? kMaxThreads : kMaxThreads / 2);
        launch(sums_kernel<Imm, V::kOneTile, V::kWidth>, blocks, threads, stream, args, unsigned(splits),
               unsigned(tiles));
    });
    if (args.sums) {
        const int threads = get_thread_count(max_index(get_triangle_size(get_point_count(args)), args.d), kMaxThreads);
        launch(tiles == 1 ? finish_kernel<Imm, true> : finish_kernel<Imm, false>, args.groups, threads, stream, args,
               unsigned(splits));
    }
}

}  // namespace

void mmd_forward(const MmdArgs& args, Stream stream) { (args.imm ? run<true> : run<false>)(args, stream); }

}  // namespace diffperf::DIFFPERF_TARGET
