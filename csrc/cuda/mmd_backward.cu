// The MMD's backward pass: each thread computes one gradient packet for each of a tile's four particles.
#include "cuda/mmd_rows.cuh"

namespace diffperf::DIFFPERF_TARGET {
namespace {

constexpr int kThreads = 128;

template <class Source, int Width>
struct TileParticles {
    Particle<typename Source::Real> at[Width][kTile];

    __device__ __forceinline__ TileParticles(const MmdArgs& args, const Source& source,
                                             const TilePackets<Source, kTile, Width>& packets) {
        DIFFPERF_UNROLL
        for (int lane = 0; lane < Width; ++lane) {
            typename Source::Real in[kTile][Source::kInputs];
            packets.get(args, lane, in);
            DIFFPERF_UNROLL
            for (int r = 0; r < kTile; ++r) at[lane][r] = source.make_particle(in[r]);
        }
    }
};

// Stores a tile's coefficients, multiplied by grad_loss, in shared memory.
template <class Real>
__device__ __forceinline__ void load_shared_coefficients(const MmdArgs& args, Index group, Pair tile, Real* shared) {
    for (int slot = threadIdx.x; slot < kTileSums; slot += blockDim.x) {
        const Index i = tile.i * kTile + slot / 4 / kTile, j = tile.j * kTile + slot / 4 % kTile;
        const bool exists = i < get_point_count(args) && j < get_point_count(args);
        shared[slot] =
            exists ? Real(get_pair_coefficients(args, group, i, j)[slot % 4] * get_coefficient(args.grad_loss, group))
                   : 0;
    }
    __syncthreads();
}

// `packets` holds the tile's own rows at `column`. Every thread of the block must call this.
template <bool Imm, bool OneTile, class Source, int Width>
__device__ __forceinline__ void write_gradients(const MmdArgs& args, Index group, Index tile, Index column,
                                                TilePackets<Source, kTile, Width>& packets) {
    using Real = typename Source::Real;
    __shared__ Real coefficients[kTileSums];
    const Source source(get_state_header(args, group).flow_map);
    load_shared_coefficients(args, group, {tile, tile}, coefficients);
    const TileParticles<Source, Width> own(args, source, packets);

    Real grad_x[kTile][Width] = {}, grad_y[kTile][Width] = {};
    const auto add = [&](const TileParticles<Source, Width>& other) {
        DIFFPERF_UNROLL
        for (int pair = 0; pair < kTile * kTile; ++pair) {
            const int i = pair / kTile, j = pair % kTile;
            DIFFPERF_UNROLL
            for (int lane = 0; lane < Width; ++lane) {
                add_gradient<Source::kExact, false>(grad_x[i][lane], grad_y[i][lane], own.at[lane][i],
                                                    other.at[lane][j], coefficients + 4 * pair);
            }
        }
    };
    add(own);
    if constexpr (!OneTile) {
        for (Index other = 0; other * kTile < get_point_count(args); ++other) {
            if (other == tile) continue;
            packets.fetch(args, group, {other, other}, column, column < args.d);
            __syncthreads();
            load_shared_coefficients(args, group, {tile, other}, coefficients);
            add(TileParticles<Source, Width>(args, source, packets));
        }
    }

    if (column >= args.d) return;
    DIFFPERF_UNROLL
    for (int r = 0; r < kTile; ++r) {
        const Index row = tile * kTile + r;
        if (args.grads[kSetX].data && row < args.m)
            store(args.grads[kSetX], (group * args.m + row) * args.d + column, grad_x[r]);
        if (Imm) continue;
        if (args.grads[kSetY].data && row < args.n)
            store(args.grads[kSetY], (group * args.n + row) * args.d + column, grad_y[r]);
    }
}

template <bool Imm, bool OneTile, int Width>
__global__ void __launch_bounds__(kThreads, OneTile ? 3 : 1)
    backward_kernel(const MmdArgs args, const unsigned splits, const unsigned tiles) {
    // Reverse job order reuses the rows that the forward pass left in the cache.
    const unsigned job = gridDim.x - 1 - blockIdx.x;
    const Index tile = OneTile ? 0 : job % tiles, group = job / tiles / splits;
    const Index begin = Index{job / tiles % splits} * blockDim.x * Width, column = begin + threadIdx.x * Width;

    // Speculatively load for the gap form, the common case, before the `exact` flag is read.
    TilePackets<ParticleSource<Imm, float>, kTile, Width> packets;
    packets.fetch(args, group, {tile, tile}, column, column < args.d && !args.exact);
    if (get_state_header(args, group).exact == 0)
        return write_gradients<Imm, OneTile>(args, group, tile, column, packets);

    for (Index first = begin; first < min_index(begin + blockDim.x * Width, args.d); first += blockDim.x) {
        TilePackets<ParticleSource<Imm, double>, kTile, 1> exact;
        exact.fetch(args, group, {tile, tile}, first + threadIdx.x, first + threadIdx.x < args.d);
        write_gradients<Imm, OneTile>(args, group, tile, first + threadIdx.x, exact);
        __syncthreads();
    }
}

template <bool Imm>
void run(const MmdArgs& args, Stream stream) {
    dispatch_variant<Imm>(args, [&](auto variant) {
        using V = decltype(variant);
        const int threads = get_thread_count(ceil_div(args.d, V::kWidth), kThreads);
        const Index splits = ceil_div(args.d, threads * V::kWidth), tiles = ceil_div(get_point_count(args), kTile);
        launch(backward_kernel<Imm, V::kOneTile, V::kWidth>, args.groups * splits * tiles, threads, stream, args,
               unsigned(splits), unsigned(tiles));
    });
}

}  // namespace

void mmd_backward(const MmdArgs& args, Stream stream) { (args.imm ? run<true> : run<false>)(args, stream); }

}  // namespace diffperf::DIFFPERF_TARGET
