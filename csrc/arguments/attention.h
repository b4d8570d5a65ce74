// Attention without a mask.
#pragma once

#include "arguments/array.h"

namespace diffperf {

// A (batch, heads, tokens, channels) tensor with channel stride 1. `array.data` is null for None.
struct HeadsView {
    Array array;
    Index batch, heads, tokens, channels;
    Index sample_stride, head_stride, token_stride;
};

struct AttentionArgs {
    HeadsView query, key, value;
    float scale;
    float* lse;     // (batch, heads, queries): the log-sum-exp of each query's scaled scores
    HeadsView out;  // forward: the output; backward: grad_output
    // Forward only, read if out_dot is set. A null tangent counts as zero.
    HeadsView query_dot, key_dot, value_dot, out_dot;
    // Backward only.
    HeadsView grad_query, grad_key, grad_value;
};

struct AttentionKernels {
    void (*attention_forward)(const AttentionArgs&);
    void (*attention_backward)(const AttentionArgs&);
};

namespace DIFFPERF_TARGET {
void attention_forward(const AttentionArgs&);
void attention_backward(const AttentionArgs&);
inline constexpr AttentionKernels kAttentionKernels{attention_forward, attention_backward};
}  // namespace DIFFPERF_TARGET

}  // namespace diffperf
