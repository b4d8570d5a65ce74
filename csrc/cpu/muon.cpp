// Muon's step. One thread runs a matrix's whole step, from gradient to weight, so the intermediates stay in its cache.
//
// Each Newton-Schulz iteration multiplies X by Z = a + b R + c R², where R = X Xᵀ. So only R ← Z R Z and Q ← Z Q are
// iterated, and X is multiplied by Q once. All are polynomials in the initial R, hence symmetric, and only their lower
// triangles are computed.
#include "arguments/muon.h"

#include "cpu/panels.h"

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace diffperf::DIFFPERF_TARGET {
namespace {

constexpr int kSide = kLanes<float>;
constexpr Index kSteps = 128;  // terms per partial sum, which fits L1 and limits the rounding error

// A dead unit's momentum decays into denormals, which are about 100 times slower on x86.
class FlushDenormals {
#ifdef __SSE2__
    static constexpr unsigned kFlushResultsAndInputs = 0x8040;
    const unsigned saved_csr_ = _mm_getcsr();

public:
    FlushDenormals() { _mm_setcsr(saved_csr_ | kFlushResultsAndInputs); }
    ~FlushDenormals() { _mm_setcsr(saved_csr_); }
#endif
};

DIFFPERF_INLINE Panels get_submatrix(const Panels& matrix, Index row, Index column, Index rows, Index columns) {
    return {matrix.at(row, column), rows, columns, matrix.panel_stride};
}

template <class Visitor>
DIFFPERF_INLINE void for_each_vector(const Panels& matrix, Visitor visit) {
    for (Index column = 0; column < matrix.columns; column += kSide) {
        float* address = matrix.at(0, column);
        for (Index row = 0; row < matrix.rows; ++row, address += kPanel) visit(address);
    }
}

void scale_matrix(const Panels& matrix, float factor) {
    for_each_vector(matrix, [=](float* address) { store(address, load(address) * factor); });
}

// A tile of the lower half of a symmetric matrix, whose side is padded to whole vectors.
struct Tile {
    Index row, column, rows, columns;

    bool is_diagonal() const { return row == column; }
    Panels get_view(const Panels& matrix) const { return get_submatrix(matrix, row, column, rows, columns); }

    // c (+)= aᵀ · b
    void multiply(const Panels& a, const Panels& b, const Panels& c, bool accumulates) const {
        for (Index step = 0; step < a.rows; step += kSteps, accumulates = true) {
            const auto run = [&](Index first, Index height, Index width) {
                const Product<1, kPanel> product{a.at(step, first),   b.at(step, column),
                                                 c.at(first, column), min_index(kSteps, a.rows - step),
                                                 kPanel * kPanel,     accumulates};
                product.run(int(height), width);
            };
            const Index narrow = is_diagonal() ? kSide : 0;  // rows that end after one vector
            if (narrow) run(row, narrow, kSide);
            if (rows > narrow) run(row + narrow, rows - narrow, columns);
        }
    }

    void mirror(const Panels& matrix) const {
        if (!is_diagonal()) return transpose(get_view(matrix), get_submatrix(matrix, column, row, columns, rows), 1);
        if (rows > kSide) Tile{row + kSide, column, kSide, kSide}.mirror(matrix);
    }

    // Rounded factors do not commute exactly, so the diagonal blocks are slightly asymmetric. The iteration would
    // amplify that to 100 times its other errors.
    void symmetrize(const Panels& matrix) const {
        float transposed[kSide * kPanel];
        for (Index first = row; is_diagonal() && first < row + rows; first += kSide) {
            const Panels block = get_submatrix(matrix, first, first, kSide, kSide);
            transpose(block, {transposed, kSide, kSide, 0}, 1);
            for (int i = 0; i < kSide; ++i) {
                store(block.data + i * kPanel, 0.5f * (load(block.data + i * kPanel) + load(transposed + i * kPanel)));
            }
        }
    }
};

class MatrixStep {
public:
    static Index get_scratch_size(const MuonMatrix& matrix) {
        const Index side = min_index(matrix.rows, matrix.columns);
        return Panels::get_buffer_size(matrix.rows, matrix.columns) + Panels::get_buffer_size(kSteps, side) +
               4 * Panels::get_buffer_size(side, side);
    }

    // With `is_parallel`, all threads work on this matrix. No sum is split, so the result is bitwise the same.
    MatrixStep(const MuonArgs& args, const MuonMatrix& matrix, float* scratch, bool is_parallel)
        : args_(args),
          matrix_(matrix),
          is_parallel_(is_parallel),
          is_wide_(matrix.rows <= matrix.columns),
          side_(min_index(matrix.rows, matrix.columns)),
          length_(max_index(matrix.rows, matrix.columns)),
          scratch_(scratch),
          x_(allocate(matrix.rows, matrix.columns)) {}

    void run() {
        [[maybe_unused]] const FlushDenormals flush;
        const double factor = rescale_to_safe_range(update_momentum());
        const Panels gram = allocate_square();
        const double norm = fmax(compute_gram(gram), kMuonMinNorm * factor);
        scale_matrix(gram, float(1 / square(norm)));
        const Panels q = iterate(gram);
        update(q, float(args_.lr * kMuonUpdateRms * sqrt(double(length_))), float(1 / norm));
    }

private:
    const MuonArgs& args_;
    const MuonMatrix& matrix_;
    const bool is_parallel_, is_wide_;
    const Index side_, length_;
    float* scratch_;
    const Panels x_;

    Panels allocate(Index rows, Index columns) {
        const Panels panels{scratch_, rows, columns, Panels::get_panel_stride(rows)};
        scratch_ += Panels::get_buffer_size(rows, columns);
        return panels;
    }

    Panels allocate_square() { return allocate(pad_to_lanes(side_), pad_to_lanes(side_)); }

    // Runs `work(queue)` on this thread, or on all of them.
    template <class Work>
    void run_workers(Index jobs, Work work) const {
        if (is_parallel_) {
            return parallel_for_queue(jobs, side_ * length_, [&](JobQueue& queue) {
                [[maybe_unused]] const FlushDenormals flush;
                work([&] { return queue.take(); });
            });
        }
        Index next = 0;
        work([&] { return next++; });
    }

    template <class Work>
    void for_each(Index jobs, Work work) const {
        run_workers(jobs, [&](auto next) {
            for (Index job; (job = next()) < jobs;) work(job);
        });
    }

    template <class Work>
    void for_each_tile(Work work) const {
        const Index side = pad_to_lanes(side_), count = ceil_div(side, kPanel);
        for_each(count * count, [&](Index job) {
            const Index row = job / count * kPanel, column = job % count * kPanel;
            if (column <= row) work(Tile{row, column, min_index(kPanel, side - row), min_index(kPanel, side - column)});
        });
    }

    // Also fills x with Nesterov's direction, and its padding with zeros. Returns x's largest magnitude.
    float update_momentum() const {
        const Index rows = matrix_.rows, columns = matrix_.columns, strips = pad_to_lanes(rows) / kSide;
        const Buffer<float> strip_maxima(strips);
        for_each(strips, [&](Index strip) {
            const float beta = float(args_.momentum), gain = float((1 - args_.momentum) / args_.divisor);
            const Panels x = x_;
            Floats max_abs{};
            for (Index row = strip * kSide; row < (strip + 1) * kSide; ++row) {
                if (row >= rows) {
                    for (Index column = 0; column < columns; column += kSide) store(x.at(row, column), Floats{});
                    continue;
                }
                float *gradients = matrix_.gradient + row * columns, *momenta = matrix_.momentum + row * columns;
                for (Index column = 0; column < columns; column += kSide) {
                    const Floats gradient = gain * load_partial(gradients + column, columns - column);
                    const Floats momentum = beta * load_partial(momenta + column, columns - column) + gradient;
                    const Floats direction = beta * momentum + gradient;
                    store_partial(momenta + column, momentum, columns - column);
                    store(x.at(row, column), direction);
                    const Floats magnitude = direction < 0 ? -direction : direction;
                    max_abs = magnitude > max_abs ? magnitude : max_abs;
                }
            }
            strip_maxima[strip] = 0;
            for (int lane = 0; lane < kSide; ++lane) strip_maxima[strip] = fmaxf(strip_maxima[strip], max_abs[lane]);
        });
        float max_abs = 0;
        for (Index strip = 0; strip < strips; ++strip) max_abs = fmaxf(max_abs, strip_maxima[strip]);
        return max_abs;
    }

    // Scales x by a power of two if its squares could leave float32's range, and returns that factor.
    float rescale_to_safe_range(float max_abs) const {
        if (0x1p-30f < max_abs && max_abs < 0x1p30f) return 1;
        const float factor = ldexpf(1, -ilogbf(fminf(fmaxf(max_abs, 0x1p-100f), 0x1p100f)));
        scale_matrix(x_, factor);
        return factor;
    }

    // Returns x's norm, which is the root of the trace.
    double compute_gram(const Panels& gram) {
        const Panels transposed = allocate(kSteps, side_);
        for (Index first = 0; first < length_; first += kSteps) {
            const Index steps = min_index(kSteps, length_ - first);
            if (is_wide_) {
                for_each(ceil_div(side_, kPanel), [&](Index panel) {
                    const Index row = panel * kPanel, rows = min_index(kPanel, side_ - row);
                    transpose(get_submatrix(x_, row, first, rows, steps),
                              get_submatrix(transposed, 0, row, steps, rows), 1);
                });
            }
            const Panels chunk =
                is_wide_ ? get_submatrix(transposed, 0, 0, steps, side_) : get_submatrix(x_, first, 0, steps, side_);
            for_each_tile([&](Tile tile) { tile.multiply(chunk, chunk, gram, first > 0); });
        }
        for_each_tile([&](Tile tile) { tile.mirror(gram); });
        double trace = 0;
        for (Index i = 0; i < side_; ++i) trace += *gram.at(i, i);
        return sqrt(trace);
    }

    void multiply_symmetric(const Panels& a, const Panels& b, const Panels& c) const {
        for_each_tile([&](Tile tile) {
            tile.multiply(a, b, c, false);
            tile.symmetrize(c);
            tile.mirror(c);
        });
    }

    void compute_factor(const Panels& gram, const Panels& factor) const {
        const Index offset = gram.data - factor.data;
        for_each_tile([&](Tile tile) {
            tile.multiply(gram, gram, factor, false);
            if (tile.is_diagonal()) tile.mirror(factor);
            const auto combine = [=](float* address) {
                store(address, kMuonC * load(address) + kMuonB * load(address + offset));
            };
            for_each_vector(tile.get_view(factor), combine);
            if (!tile.is_diagonal()) return tile.mirror(factor);
            for (Index i = tile.row; i < tile.row + tile.rows; ++i) *factor.at(i, i) += kMuonA;
        });
    }

    // Returns the product of all factors.
    Panels iterate(const Panels& gram) {
        Panels q = allocate_square(), temporary = allocate_square();
        const Panels later_factor = allocate_square();
        for (int iteration = 0; iteration < kMuonIterations; ++iteration) {
            const Panels factor = iteration == 0 ? q : later_factor;
            compute_factor(gram, factor);
            if (iteration > 0) {
                multiply_symmetric(factor, q, temporary);
                std::swap(q, temporary);
            }
            if (iteration < kMuonIterations - 1) {
                multiply_symmetric(factor, gram, temporary);
                multiply_symmetric(factor, temporary, gram);
            }
        }
        return q;
    }

    // Multiplies one strip of rows at a time, so that the weight is accessed sequentially.
    void update(const Panels& q, float step_size, float inverse_norm) const {
        const Index columns = matrix_.columns, strips = ceil_div(matrix_.rows, kPanel);
        scale_matrix(q, inverse_norm);
        run_workers(strips, [&](auto next) {
            const Matrix strip(min_index(kPanel, matrix_.rows), columns);
            for (Index job; (job = next()) < strips;) {
                const Index first = job * kPanel, rows = min_index(kPanel, matrix_.rows - first);
                if (is_wide_) {
                    multiply_transposed(get_submatrix(q, 0, first, side_, rows), x_, strip, false);
                } else {
                    multiply(get_submatrix(x_, first, 0, rows, side_), q, strip, false);
                }
                for (Index row = 0; row < rows; ++row)
                    update_row(first + row, get_submatrix(strip, row, 0, 1, columns), step_size);
            }
        });
    }

    void update_row(Index row, const Panels direction, float step_size) const {
        const float decay = float(args_.lr * args_.weight_decay);
        const Index columns = matrix_.columns;
        float* const weights = matrix_.weight + row * columns;
        for (Index column = 0; column < columns; column += kSide) {
            const Floats previous = load_partial(weights + column, columns - column);
            const Floats weight = previous - (decay * previous + step_size * load(direction.at(0, column)));
            store_partial(weights + column, weight, columns - column);
        }
    }
};

Index get_scratch_size(const MuonMatrix* matrices, Index count) {
    Index size = 0;
    for (Index i = 0; i < count; ++i) size = max_index(size, MatrixStep::get_scratch_size(matrices[i]));
    return size;
}

}  // namespace

void muon_step(const MuonArgs& args) {
    constexpr double kMinParallelCost = 1e8;
    const int threads = omp_get_max_threads();
    double cost = 0;
    Index elements = 0, parallel_count = 0;
    for (Index i = 0; i < args.count; ++i) {
        cost += args.matrices[i].estimate_cost();
        elements += args.matrices[i].rows * args.matrices[i].columns;
    }
    // Parallelise within a matrix whose cost exceeds the remaining cost per thread.
    for (; threads > 1 && parallel_count < args.count; ++parallel_count) {
        const MuonMatrix& matrix = args.matrices[parallel_count];
        if (matrix.estimate_cost() < fmax(kMinParallelCost, cost / threads)) break;
        MatrixStep(args, matrix, Buffer<float>(MatrixStep::get_scratch_size(matrix)), true).run();
        cost -= matrix.estimate_cost();
    }
    const MuonMatrix* const remaining = args.matrices + parallel_count;
    parallel_for_queue(args.count - parallel_count, elements, [&](JobQueue& queue) {
        Index job = queue.take();
        const Buffer<float> scratch(get_scratch_size(remaining + job, queue.count - job));
        for (; job < queue.count; job = queue.take()) MatrixStep(args, remaining[job], scratch, false).run();
    });
}

}  // namespace diffperf::DIFFPERF_TARGET
