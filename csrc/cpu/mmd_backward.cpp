// The MMD's backward pass: each particle's gradient is a linear combination of its group's particles.
#include "arguments/losses.h"
#include "cpu/mmd_rows.h"
#include "cpu/pages.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

constexpr Index kSpan = 8 * kMmdChunk;

template <class Source>
class Worker {
public:
    using Real = typename Source::Real;
    using V = Vector<Real>;

    explicit Worker(const MmdArgs& args)
        : args_(args),
          tiles_(ceil_div(get_point_count(args), kTile)),
          rows_(args),
          coefficients_(tiles_ * kTileSums),
          buffers_(2 * kTile * kMmdChunk) {}

    void write_gradients(Index group, Index begin, Index end) {
        const Source source(get_state_header(args_, group).flow_map);
        for_each_chunk(begin, end, kMmdChunk, [&](Index first, Index count) {
            rows_.seek(group, first, count);
            for (Index tile = 0; tile < tiles_; ++tile) {
                load_coefficients(group, tile);
                OutputChunk<Real> chunks[2 * kTile];  // grad_x, then grad_y
                for (int slot = 0; slot < 2 * kTile; ++slot) {
                    const Index row = tile * kTile + slot % kTile, rows = get_input_row_count(args_, slot / kTile);
                    const Array grad = row < rows ? args_.grads[slot / kTile] : Array{};
                    chunks[slot] = {grad, (group * rows + row) * args_.d + first, count, buffers_ + slot * kMmdChunk};
                }
                if (Source::kInputs == 2 && args_.grads[kSetY].data) {
                    combine<Source::kInputs == 2>(source, tile, count, chunks);
                } else {
                    combine<false>(source, tile, count, chunks);
                }
                for (const auto& chunk : chunks) chunk.commit();
            }
        });
    }

private:
    // Loads the coefficients of one row of tiles, multiplied by grad_loss.
    void load_coefficients(Index group, Index tile) {
        const double grad = get_coefficient(args_.grad_loss, group);
        for (Index slot = 0; slot < tiles_ * kTile * kTile; ++slot) {
            const Index i = tile * kTile + slot % kTile, j = slot / kTile;
            const bool exists = i < get_point_count(args_) && j < get_point_count(args_);
            for (int k = 0; k < 4; ++k) {
                coefficients_[4 * slot + k] = exists ? Real(get_pair_coefficients(args_, group, i, j)[k] * grad) : 0;
            }
        }
        for (Index slot = 0; !Source::kExact && slot < tiles_ * kTile * kTile; ++slot) {
            const Index i = slot % kTile;
            coefficients_[4 * ((tile * kTile + i) * kTile + i) + 1] += coefficients_[4 * slot];
        }
    }

    // `add_gradient` in the gap form for all pairs within a tile, where c_ji = −c_ij and c_ii = 0.
    DIFFPERF_INLINE static void add_diagonal_tile(V* grad_x, V* grad_y, const Particle<V>* own,
                                                  const Real* coefficients) {
        DIFFPERF_UNROLL
        for (int j = 0; j < kTile; ++j) {
            DIFFPERF_UNROLL
            for (int i = 0; i < kTile; ++i) {
                const Real *ij = coefficients + 4 * (kTile * j + i), *ji = coefficients + 4 * (kTile * i + j);
                grad_x[i] += ij[1] * own[j].other, grad_y[i] += ij[3] * own[j].other;
                if (i >= j) continue;
                const V c = own[i].y - own[j].y;
                grad_x[i] += ij[0] * c, grad_y[i] += ij[2] * c;
                grad_x[j] -= ji[0] * c, grad_y[j] -= ji[2] * c;
            }
        }
    }

    template <bool WithY>
    __attribute__((noinline)) void combine(const Source source, Index tile, Index count,
                                           const OutputChunk<Real>* chunks) const {
        // Local copies, which the stores below cannot alias.
        Real own_coefficients[kTileSums];
        memcpy(own_coefficients, coefficients_ + tile * kTileSums, sizeof own_coefficients);
        const Index others = tiles_ > 1 ? get_point_count(args_) : 0;
        const auto own_rows = rows_.template get_tile_rows<kTile>({tile, tile});
        Real* out[2 * kTile];
        for (int slot = 0; slot < 2 * kTile; ++slot) out[slot] = chunks[slot].data;

        for (Index column = 0; column < count; column += kLanes<Real>) {
            Particle<V> own[kTile];
            V grad_x[kTile] = {}, grad_y[kTile] = {};
            const auto add = [&](const Real* k, const Particle<V>& other) __attribute__((always_inline)) {
                DIFFPERF_UNROLL
                for (int i = 0; i < kTile; ++i) {
                    add_gradient<Source::kExact, true>(grad_x[i], grad_y[i], own[i], other, k + 4 * i);
                }
            };
            DIFFPERF_UNROLL
            for (int i = 0; i < kTile; ++i) {
                own_rows[i].prefetch(column), prefetch_ahead(out[i] + column);
                own[i] = own_rows[i].make_particle(source, column);
            }
            if constexpr (Source::kExact) {
                DIFFPERF_UNROLL
                for (int j = 0; j < kTile; ++j) add(own_coefficients + 4 * kTile * j, own[j]);
            } else {
                add_diagonal_tile(grad_x, grad_y, own, own_coefficients);
            }
            for (Index j = 0; j < others; ++j) {
                if (j / kTile != tile) add(coefficients_ + 4 * kTile * j, rows_[j].make_particle(source, column));
            }
            DIFFPERF_UNROLL
            for (int i = 0; i < kTile; ++i) {
                store(out[i] + column, grad_x[i]);
                if constexpr (WithY) store(out[kTile + i] + column, grad_y[i]);
            }
        }
    }

    const MmdArgs& args_;
    const Index tiles_;
    GroupRows<Source> rows_;
    Buffer<Real> coefficients_, buffers_;
};

template <bool Imm>
void run(const MmdArgs& args) {
    const Index splits = ceil_div(args.d, kSpan),
                elements = args.groups * get_point_count(args) * get_point_count(args) * args.d;
    for (int k = 0; k < 2; ++k) advise_huge_pages(args.grads[k], args.groups * get_input_row_count(args, k) * args.d);
    parallel_for_ranges(args.groups * splits, elements, [&](Index first_job, Index end_job) {
        Worker<ParticleSource<Imm, float>> gap(args);
        Worker<ParticleSource<Imm, double>> exact(args);
        // Reverse job order reuses the rows that the forward pass left in the cache.
        for (Index job = end_job - 1; job >= first_job; --job) {
            const Index group = job / splits, begin = job % splits * kSpan, end = min_index(begin + kSpan, args.d);
            if (get_state_header(args, group).exact != 0) {
                exact.write_gradients(group, begin, end);
            } else {
                gap.write_gradients(group, begin, end);
            }
        }
    });
}

}  // namespace

void mmd_backward(const MmdArgs& args, Stream) { (args.imm ? run<true> : run<false>)(args); }

}  // namespace diffperf::DIFFPERF_TARGET
