// layer_norm(h) · (1 + scale) + shift, where h is x or x + gate · branch. A token stays in the cache throughout.
#include <initializer_list>
#include <optional>

#include "arguments/norms.h"
#include "cpu/chunks.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"

namespace diffperf::DIFFPERF_TARGET {
namespace {

// Rows of `channels` floats, each with a buffer of its own.
class RowBuffers {
public:
    RowBuffers(Index channels, int count) : channels_(channels), buffers_(count * pad_to_lanes(channels)) {}

    const float* read(int slot, const Array& array, Index first) const {
        return array.data ? read_chunk(array, first, channels_, get_buffer(slot)) : nullptr;
    }
    OutputChunk<float> write(int slot, const Array& array, Index first) const {
        return {array, first, channels_, get_buffer(slot)};
    }

private:
    float* get_buffer(int slot) const { return buffers_ + slot * pad_to_lanes(channels_); }

    Index channels_;
    Buffer<float> buffers_;
};

// Not inlined, so that the forward and backward passes round identically.
__attribute__((noinline)) void add_gated_branch(Index channels, const float* x, const float* gate, const float* branch,
                                                float* h) {
    for (Index c = 0; c < channels; c += kLanes<float>) store(h + c, load(x + c) + load(gate + c) * load(branch + c));
}

// Means over a token of the two vectors that `term(channel, out)` gives.
template <class Term>
DIFFPERF_INLINE void compute_token_means(Index channels, float& first, float& second, Term term) {
    constexpr Index kWidth = kLanes<float>;
    Floats sums[2] = {}, values[2];
    Index c = 0;
    for (; c + kWidth <= channels; c += kWidth) {
        term(c, values);
        sums[0] += values[0], sums[1] += values[1];
    }
    if (c < channels) term(c, values);
    for (int lane = 0; lane < channels - c; ++lane) sums[0][lane] += values[0][lane], sums[1][lane] += values[1][lane];
    first = float(sum_lanes(sums[0]) / double(channels)), second = float(sum_lanes(sums[1]) / double(channels));
}

// The tangents of one token, written while its values are in the cache.
class TokenTangents {
public:
    explicit TokenTangents(const LayerNormArgs& args)
        : args_(args), rows_(args.channels, 7), zeros_(pad_to_lanes(args.channels)) {
        memset(zeros_, 0, pad_to_lanes(args.channels) * sizeof(float));
    }

    void read_modulations(Index sample) {
        gate_dot_ = read(0, args_.gate_dot, sample * args_.gate_dot.stride);
        scale_dot_ = read(1, args_.scale_dot, sample * args_.scale_dot.stride);
        shift_dot_ = read(2, args_.shift_dot, sample * args_.shift_dot.stride);
    }

    void write(Index token, const float* h, const float* branch, const float* gate, const float* scale) const {
        const Index channels = args_.channels, first = token * channels;
        const float *gate_dot = gate_dot_, *scale_dot = scale_dot_, *shift_dot = shift_dot_;
        const float* h_dot = read(3, args_.x_dot, first);
        if (gate) {
            const float* branch_dot = read(4, args_.branch_dot, first);
            const OutputChunk<float> sum = rows_.write(5, args_.h_dot, first);
            for (Index c = 0; c < channels; c += kLanes<float>) {
                store(sum.data + c,
                      load(h_dot + c) + load(gate + c) * load(branch_dot + c) + load(gate_dot + c) * load(branch + c));
            }
            sum.commit();
            h_dot = sum.data;
        }

        const float* stats = args_.stats + 3 * token;
        const float centre = stats[0], centre_error = stats[1], rstd = stats[2];
        const auto normalise = [=](Index c) { return (load(h + c) - centre - centre_error) * rstd; };
        float centre_dot, centre_error_dot, std_dot;  // two means again, as ḣ too may be far from zero
        compute_token_means(channels, centre_dot, centre_error_dot,
                            [&](Index c, Floats* out) { out[0] = load(h_dot + c), out[1] = Floats{}; });
        compute_token_means(channels, centre_error_dot, std_dot, [&](Index c, Floats* out) {
            out[0] = load(h_dot + c) - centre_dot, out[1] = out[0] * normalise(c);
        });
        const OutputChunk<float> y_dot = rows_.write(6, args_.y_dot, first);
        for (Index c = 0; c < channels; c += kLanes<float>) {
            const Floats x_hat = normalise(c);
            const Floats x_hat_dot = (load(h_dot + c) - centre_dot - centre_error_dot - x_hat * std_dot) * rstd;
            store(y_dot.data + c,
                  x_hat_dot * (1 + load(scale + c)) + (x_hat * load(scale_dot + c) + load(shift_dot + c)));
        }
        y_dot.commit();
    }

private:
    const float* read(int slot, const Array& tangent, Index first) const {
        return tangent.data ? rows_.read(slot, tangent, first) : zeros_;
    }

    const LayerNormArgs& args_;
    const RowBuffers rows_;
    const Buffer<float> zeros_;
    const float *gate_dot_ = nullptr, *scale_dot_ = nullptr, *shift_dot_ = nullptr;
};

}  // namespace

void layer_norm_forward(const LayerNormArgs& args) {
    const Index channels = args.channels, tokens = args.batch * args.tokens;
    for (const Array& output : {args.h, args.y, args.h_dot, args.y_dot}) advise_huge_pages(output, tokens * channels);
    parallel_for_ranges(tokens, tokens * channels, [&, channels](Index begin, Index end) {
        const RowBuffers rows(channels, 7);
        std::optional<TokenTangents> tangents;
        if (args.y_dot.data) tangents.emplace(args);
        const float *gate = nullptr, *scale = nullptr, *shift = nullptr;
        for (Index token = begin; token < end; ++token) {
            if (token == begin || token % args.tokens == 0) {
                const Index sample = token / args.tokens;
                gate = rows.read(0, args.gate, sample * args.gate.stride);
                scale = rows.read(1, args.scale, sample * args.scale.stride);
                shift = rows.read(2, args.shift, sample * args.shift.stride);
                if (tangents) tangents->read_modulations(sample);
            }
            const Index first = token * channels;
            const float *h = rows.read(3, args.x, first), *branch = rows.read(4, args.branch, first);
            if (gate) {
                const OutputChunk<float> sum = rows.write(5, args.h, first);
                add_gated_branch(channels, h, gate, branch, sum.data);
                sum.commit();
                h = rows.read(5, args.h, first);  // reload the rounded value that the backward pass reads
            }

            // The second mean corrects the rounding error of the first, which matters when it is far from zero.
            float centre, centre_error, second_moment;
            compute_token_means(channels, centre, centre_error,
                                [&](Index c, Floats* out) { out[0] = load(h + c), out[1] = Floats{}; });
            compute_token_means(channels, centre_error, second_moment,
                                [&](Index c, Floats* out) { out[0] = load(h + c) - centre, out[1] = out[0] * out[0]; });
            const float rstd = float(1 / sqrt(fabs(second_moment - square(centre_error)) + args.eps));
            float* stats = args.stats + 3 * token;
            stats[0] = centre, stats[1] = centre_error, stats[2] = rstd;

            const OutputChunk<float> y = rows.write(6, args.y, first);
            for (Index c = 0; c < channels; c += kLanes<float>) {
                const Floats normalised = (load(h + c) - centre - centre_error) * rstd;
                store(y.data + c, normalised * (1 + load(scale + c)) + load(shift + c));
            }
            y.commit();
            if (tangents) tangents->write(token, h, branch, gate, scale);
        }
    });
}

void layer_norm_backward(const LayerNormArgs& args) {
    const Index channels = args.channels, chunks = ceil_div(args.tokens, args.tokens_per_sum),
                jobs = args.batch * chunks;
    for (const Array& output : {args.grad_x, args.grad_branch})
        advise_huge_pages(output, args.batch * args.tokens * channels);
    parallel_for_ranges(jobs, args.batch * args.tokens * channels, [&, channels](Index first_job, Index end_job) {
        const RowBuffers rows(channels, 8);
        const Index pitch = pad_to_lanes(channels);
        const Buffer<float> sums(3 * pitch), recomputed_h(pitch);
        float *grad_scale = sums, *grad_shift = grad_scale + pitch, *grad_gate = grad_shift + pitch;
        for (Index job = first_job; job < end_job; ++job) {
            const Index sample = job / chunks, begin = job % chunks * args.tokens_per_sum;
            const float* gate = rows.read(0, args.gate, sample * args.gate.stride);
            const float* scale = rows.read(1, args.scale, sample * args.scale.stride);
            memset(sums, 0, 3 * pitch * sizeof(float));
            for (Index t = begin; t < min_index(begin + args.tokens_per_sum, args.tokens); ++t) {
                const Index token = sample * args.tokens + t, first = token * channels;
                const float *h = rows.read(2, args.x, first), *grad_y = rows.read(3, args.y, first);
                const float *branch = rows.read(4, args.branch, first), *grad_h = rows.read(5, args.h, first);
                if (args.from_input) add_gated_branch(channels, h, gate, branch, recomputed_h), h = recomputed_h;
                const float* stats = args.stats + 3 * token;
                const float centre = stats[0], centre_error = stats[1], rstd = stats[2];
                const auto normalise = [=](Index c) { return (load(h + c) - centre - centre_error) * rstd; };
                const auto compute_grad_x_hat = [=](Index c) { return load(grad_y + c) * (1 + load(scale + c)); };

                float grad_mean, grad_std;
                compute_token_means(channels, grad_mean, grad_std, [&](Index c, Floats* out) {
                    out[0] = compute_grad_x_hat(c), out[1] = out[0] * normalise(c);
                });
                const OutputChunk<float> grad_x = rows.write(6, args.grad_x, first);
                const OutputChunk<float> grad_branch = rows.write(7, args.grad_branch, first);
                for (Index c = 0; c < channels; c += kLanes<float>) {
                    const Floats x_hat = normalise(c), grad = load(grad_y + c);
                    Floats grad_sum = (compute_grad_x_hat(c) - grad_mean - grad_std * x_hat) * rstd;
                    store(grad_scale + c, load(grad_scale + c) + grad * x_hat);
                    store(grad_shift + c, load(grad_shift + c) + grad);
                    if (gate) {
                        grad_sum += load(grad_h + c);
                        store(grad_gate + c, load(grad_gate + c) + grad_sum * load(branch + c));
                        store(grad_branch.data + c, grad_sum * load(gate + c));
                    }
                    store(grad_x.data + c, grad_sum);
                }
                grad_x.commit();
                grad_branch.commit();
            }
            for (int i = 0; i < (gate ? 3 : 2); ++i) {
                memcpy(args.sums + (i * jobs + job) * channels, sums + i * pitch, channels * sizeof(float));
            }
        }
    });
}

}  // namespace diffperf::DIFFPERF_TARGET
