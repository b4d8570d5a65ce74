// softmax(scale · query keyᵀ) value, one block of queries at a time. The block's scores are stored transposed, with one
// key per row and one query per lane, so the softmax needs no horizontal reduction.
#include <initializer_list>

#include "cpu/pages.h"
#include "cpu/panels.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

constexpr Index kBlock = 64;  // queries

// exp(x) for x ≤ 0 or slightly above. It returns zero below −60, because subnormal products are slow.
DIFFPERF_INLINE Floats exp_nonpositive(Floats x) {
    const Floats shifted = x * 0x1.715476p0f + 0x1.8p23f;  // its low bits hold round(x / ln 2)
    const Floats r = x - (shifted - 0x1.8p23f) * 0x1.62e43p-1f;
    const Floats series =
        1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -60.0f ? Floats{} : series * bit_cast<Floats>((bit_cast<Words>(shifted) + 127) << 23);
}

// Softmax of one vector of queries over all keys. `derivatives` holds the tangents of the scores, or the gradients of
// the weights: the Jacobian is symmetric, so the JVP and the VJP are the same computation.
struct Softmax {
    float *scores, *derivatives;
    Index keys;
    Floats total{}, weighted_derivatives{};

    Floats find_max() const {
        const auto maximum = [](Floats a, Floats b) { return a > b ? a : b; };
        Floats even = load(scores), odd = load(scores + (keys - 1) * kPanel);
        for (Index key = 0; key + 1 < keys; key += 2) {
            even = maximum(even, load(scores + key * kPanel)), odd = maximum(odd, load(scores + (key + 1) * kPanel));
        }
        return maximum(even, odd);
    }

    // Overwrites the scores with unnormalised weights. Two-level summation limits the error on long sequences.
    template <bool WithDerivatives>
    DIFFPERF_INLINE void exponentiate(Floats shift) {
        constexpr Index kRun = 128;
        for (Index first = 0; first < keys; first += kRun) {
            Floats sum{}, weighted{};
            for (Index at = first * kPanel, end = min_index(first + kRun, keys) * kPanel; at < end; at += kPanel) {
                const Floats weight = exp_nonpositive(load(scores + at) - shift);
                store(scores + at, weight), sum += weight;
                if constexpr (WithDerivatives) weighted += weight * load(derivatives + at);
            }
            total += sum, weighted_derivatives += weighted;
        }
    }

    // weight *= factor, and then derivative = scale · weight · (derivative − the derivatives' weighted mean).
    DIFFPERF_INLINE void differentiate(Floats factor, float scale) const {
        const Floats mean = weighted_derivatives / total;
        for (Index at = 0; at < keys * kPanel; at += kPanel) {
            const Floats weight = load(scores + at) * factor;
            store(scores + at, weight), store(derivatives + at, weight * scale * (load(derivatives + at) - mean));
        }
    }
};

bool is_present(const HeadsView& tensor) { return tensor.array.data; }

// A block of tokens and its transpose.
struct Block {
    Matrix rows, columns;

    explicit Block(Index channels, bool allocate = true)
        : rows(kBlock, channels, allocate), columns(channels, kBlock, allocate) {}

    void read(const Tokens& tokens, Index count, float factor) {
        rows.rows = columns.columns = count;
        tokens.read(rows);
        transpose(rows, columns, factor);
    }
};

// Splits each head's queries into parts of whole blocks. A job is one part of one head.
struct JobPartition {
    Index heads, queries, span, parts;

    JobPartition(const HeadsView& query, Index target_job_count, Index min_span)
        : heads(query.batch * query.heads), queries(query.tokens) {
        span = max_index(ceil_div(queries, ceil_div(target_job_count, heads) * kBlock) * kBlock, min_span);
        parts = ceil_div(queries, span);
    }

    Index get_count() const { return heads * parts; }
    Index get_head(Index job) const { return job / parts; }

    // Calls `visit(first, count)` on each block.
    template <class Visitor>
    void for_each_block(Index job, Visitor visit) const {
        const Index begin = job % parts * span, end = min_index(begin + span, queries);
        for (Index first = begin; first < end; first += kBlock) visit(first, min_index(kBlock, end - first));
    }
};

// Per-thread workspace of the forward pass.
class Forward {
public:
    explicit Forward(const AttentionArgs& args)
        : args_(args),
          has_score_tangent_(is_present(args.query_dot) || is_present(args.key_dot)),
          key_(args.key.tokens, args.key.channels),
          value_(args.key.tokens, args.value.channels),
          key_dot_(args.key.tokens, args.key.channels, is_present(args.key_dot)),
          value_dot_(args.key.tokens, args.value.channels, is_present(args.value_dot)),
          weights_(args.key.tokens, kBlock),
          weights_dot_(args.key.tokens, kBlock, has_score_tangent_),
          out_(kBlock, args.value.channels),
          query_(args.key.channels),
          query_dot_(args.key.channels, is_present(args.query_dot)) {}

    void read_head(Index head) {
        if (std::exchange(head_, head) == head) return;
        Tokens(args_.key, head).read(key_);
        Tokens(args_.value, head).read(value_);
        if (is_present(args_.key_dot)) Tokens(args_.key_dot, head).read(key_dot_);
        if (is_present(args_.value_dot)) Tokens(args_.value_dot, head).read(value_dot_);
    }

    void run_block(Index first, Index count) {
        weights_.columns = weights_dot_.columns = out_.rows = count;
        query_.read({args_.query, head_, first}, count, args_.scale);
        multiply(key_, query_.columns, weights_, false);
        if (is_present(args_.query_dot)) {
            query_dot_.read({args_.query_dot, head_, first}, count, args_.scale);
            multiply(key_, query_dot_.columns, weights_dot_, false);
        }
        if (is_present(args_.key_dot)) multiply(key_dot_, query_.columns, weights_dot_, is_present(args_.query_dot));

        float inverse_sums[kBlock], *lse = args_.lse + head_ * args_.query.tokens + first;
        for (Index query = 0; query < count; query += kLanes<float>) {
            Softmax softmax{weights_.at(0, query), has_score_tangent_ ? weights_dot_.at(0, query) : nullptr, key_.rows};
            const Floats max_score = softmax.find_max();
            has_score_tangent_ ? softmax.exponentiate<true>(max_score) : softmax.exponentiate<false>(max_score);
            if (has_score_tangent_) softmax.differentiate(broadcast(1.0f), 1);
            store(inverse_sums + query, 1 / softmax.total);
            for (int lane = 0; lane < min_index(kLanes<float>, count - query); ++lane) {
                lse[query + lane] = max_score[lane] + logf(softmax.total[lane]);
            }
        }

        multiply_transposed(weights_, value_, out_, false);
        Tokens(args_.out, head_, first).write(out_, inverse_sums);
        if (!is_present(args_.out_dot)) return;
        if (is_present(args_.value_dot))
            multiply_transposed(weights_, value_dot_, out_, false);
        else
            memset(out_.data, 0, Panels::get_buffer_size(kBlock, out_.columns) * sizeof(float));
        if (has_score_tangent_) multiply_transposed(weights_dot_, value_, out_, true);
        Tokens(args_.out_dot, head_, first).write(out_, inverse_sums);
    }

private:
    const AttentionArgs& args_;
    const bool has_score_tangent_;
    Index head_ = -1;
    Matrix key_, value_, key_dot_, value_dot_, weights_, weights_dot_, out_;
    Block query_, query_dot_;
};

// The gradients of one head's keys and values, adjacent in memory.
struct KeyGradients {
    Panels key, value;

    static Index get_size(const AttentionArgs& args) {
        return Panels::get_buffer_size(args.key.tokens, args.key.channels) +
               Panels::get_buffer_size(args.key.tokens, args.value.channels);
    }

    KeyGradients(const AttentionArgs& args, float* memory)
        : key{memory, args.key.tokens, args.key.channels, Panels::get_panel_stride(args.key.tokens)},
          value{memory + Panels::get_buffer_size(key.rows, key.columns), key.rows, args.value.channels,
                key.panel_stride} {}

    void add(const KeyGradients& other) const {
        for (const auto& [to, from] : {std::pair(key, other.key), std::pair(value, other.value)}) {
            for (Index column = 0; column < to.columns; column += kLanes<float>) {
                for (Index row = 0; row < to.rows; ++row) {
                    store(to.at(row, column), load(to.at(row, column)) + load(from.at(row, column)));
                }
            }
        }
    }

    void write(const AttentionArgs& args, Index head) const {
        Tokens(args.grad_key, head).write(key);
        Tokens(args.grad_value, head).write(value);
    }
};

// Per-thread workspace of the backward pass.
class Backward {
public:
    explicit Backward(const AttentionArgs& args)
        : args_(args),
          key_(args.key.tokens, args.key.channels),
          value_(args.key.tokens, args.value.channels),
          weights_(args.key.tokens, kBlock),
          derivatives_(args.key.tokens, kBlock),
          grad_query_(kBlock, args.key.channels),
          query_(args.key.channels),
          grad_out_(args.value.channels) {}

    void read_head(Index head) {
        if (std::exchange(head_, head) == head) return;
        Tokens(args_.key, head).read(key_);
        Tokens(args_.value, head).read(value_);
    }

    void run_block(Index first, Index count, const KeyGradients& grads, bool accumulates) {
        weights_.columns = derivatives_.columns = grad_query_.rows = count;
        query_.read({args_.query, head_, first}, count, args_.scale);
        grad_out_.read({args_.out, head_, first}, count, 1);
        multiply(key_, query_.columns, weights_, false);
        multiply(value_, grad_out_.columns, derivatives_, false);

        // The weights are renormalised, so the rounding error of the log-sum-exp cancels.
        float lse[kBlock] = {};
        memcpy(lse, args_.lse + head_ * args_.query.tokens + first, count * sizeof(float));
        for (Index query = 0; query < count; query += kLanes<float>) {
            Softmax softmax{weights_.at(0, query), derivatives_.at(0, query), key_.rows};
            softmax.exponentiate<true>(load(lse + query));
            softmax.differentiate(1 / softmax.total, args_.scale);
        }

        multiply(weights_, grad_out_.rows, grads.value, accumulates);
        multiply(derivatives_, query_.rows, grads.key, accumulates);
        multiply_transposed(derivatives_, key_, grad_query_, false);
        Tokens(args_.grad_query, head_, first).write(grad_query_);
    }

private:
    const AttentionArgs& args_;
    Index head_ = -1;
    Matrix key_, value_, weights_, derivatives_, grad_query_;
    Block query_, grad_out_;
};

Index count_elements(const HeadsView& tensor) { return tensor.batch * tensor.heads * tensor.tokens * tensor.channels; }

// The equivalent element count of an elementwise kernel, at about 32 multiply-adds per element.
Index estimate_work(const AttentionArgs& args) {
    return (count_elements(args.query) + count_elements(args.out)) * ceil_div(args.key.tokens, 32);
}

}  // namespace

void attention_forward(const AttentionArgs& args) {
    for (const HeadsView& output : {args.out, args.out_dot}) advise_huge_pages(output.array, count_elements(output));
    const JobPartition jobs(args.query, 4 * omp_get_max_threads(),
                            kBlock);  // blocks are independent, so any split gives the same bits
    parallel_for_queue(jobs.get_count(), estimate_work(args), [&](JobQueue& queue) {
        Forward forward(args);
        for (Index job; (job = queue.take()) < queue.count;) {
            forward.read_head(jobs.get_head(job));
            jobs.for_each_block(job, [&](Index first, Index count) { forward.run_block(first, count); });
        }
    });
}

void attention_backward(const AttentionArgs& args) {
    for (const HeadsView& grad : {args.grad_query, args.grad_key, args.grad_value})
        advise_huge_pages(grad.array, count_elements(grad));
    // Each part has its own partial sums, so for determinism the split must not depend on the thread count.
    constexpr Index kTargetJobCount = 16;
    const JobPartition jobs(args.query, kTargetJobCount, 4 * kBlock);
    const bool is_split = jobs.parts > 1;
    const Index size = KeyGradients::get_size(args);
    const Buffer<float> partial_sums(is_split ? jobs.get_count() * size : 0);
    parallel_for_queue(jobs.get_count(), estimate_work(args), [&](JobQueue& queue) {
        Backward backward(args);
        const Buffer<float> local_sums(is_split ? 0 : size);
        for (Index job; (job = queue.take()) < queue.count;) {
            const KeyGradients grads(args, is_split ? partial_sums + job * size : local_sums);
            backward.read_head(jobs.get_head(job));
            jobs.for_each_block(
                job, [&](Index first, Index count) { backward.run_block(first, count, grads, first % jobs.span > 0); });
            if (!is_split) grads.write(args, jobs.get_head(job));
        }
    });
    if (!is_split) return;
    parallel_for_ranges(jobs.heads, jobs.get_count() * size, [&](Index begin, Index end) {
        for (Index head = begin; head < end; ++head) {
            const auto part = [&](Index index) {
                return KeyGradients(args, partial_sums + (head * jobs.parts + index) * size);
            };
            for (Index index = 1; index < jobs.parts; ++index) part(0).add(part(index));
            part(0).write(args, head);
        }
    });
}

}  // namespace diffperf::DIFFPERF_TARGET
