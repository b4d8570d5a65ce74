"""softmax(scale · query keyᵀ) value and its JVP. Each program loops over all keys for one block of queries.

With softmax weights p and score tangents ṡ, the JVP is Σ p (ṡ − mean) value + Σ p value_dot, where `mean` is Σ p ṡ.
Like the row maximum, `mean` is updated online. It is subtracted before the tensor cores round their operands, or a
common offset in a query's ṡ would destroy the precision of 16-bit tangents.

A wide head's accumulators do not fit in registers, so the value channels are split across programs, which each
recompute the scores. The backward pass uses torch's fused kernels.
"""

import math
from collections.abc import Sequence
from itertools import chain

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from diffperf.backends.interface import Tensors
from diffperf.backends.splitting import ceil_div
from diffperf.kernels.common import INTERPRETED, next_power_of_2, store_rounded
from diffperf.kernels.launches import LAUNCHES

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_BLOCK_SIZE = 16  # of tl.dot, on each side


@triton.jit
def _accumulate_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return total + a · b, with `a` cast to the dtype of `b`. Float32 stays accurate even if torch allows TF32."""
    a = a.to(b.dtype)
    if INTERPRETED:  # the interpreter would multiply bfloat16 as integers
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif b.dtype == tl.float32:
        total = tl.dot(a, b, total, input_precision="tf32x3" if is_cuda() else "ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _get_block_pointers(
    pointer: tl.tensor, strides: tl.tuple, head: tl.tuple,
    token: tl.tensor, tokens: tl.tensor, channel: tl.tensor, C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the pointers and mask of a (token, channel) block. `head` is (sample, head index, stride unit)."""
    token, channel = token[:, None], channel[None, :]
    sample, head_index, unit = head
    sample_stride, head_stride, token_stride = strides
    pointer += (sample * sample_stride + head_index * head_stride) * unit
    return pointer + (token.to(tl.int64) * token_stride * unit + channel), (token < tokens) & (channel < C)


@triton.jit
def _load_block(
    pointer: tl.tensor, strides: tl.tuple, head: tl.tuple,
    token: tl.tensor, tokens: tl.tensor, channel: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = _get_block_pointers(pointer, strides, head, token, tokens, channel, C)
    return tl.load(pointers, mask, other=0.0)


@triton.jit(do_not_specialize=["heads", "queries", "keys", "chunks"])
def tangent_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, out: tl.tensor,
    query_dot: tl.tensor, key_dot: tl.tensor, value_dot: tl.tensor, out_dot: tl.tensor,
    query_strides: tl.tuple, key_strides: tl.tuple, value_strides: tl.tuple, out_strides: tl.tuple,
    query_dot_strides: tl.tuple, key_dot_strides: tl.tuple, value_dot_strides: tl.tuple, out_dot_strides: tl.tuple,
    lse: tl.tensor, scale: tl.tensor, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor, chunks: tl.tensor,
    C: tl.constexpr, V: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, STRIDE_UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """The strides are (sample, head, token), in multiples of STRIDE_UNIT. Keys have C channels, and values V."""
    index = (tl.program_id(0) // chunks).to(tl.int64)
    head, row = (
        (index // heads, index % heads, STRIDE_UNIT),
        tl.program_id(0) % chunks * BLOCK_Q + tl.arange(0, BLOCK_Q),
    )
    value_channel = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)

    row_max = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    total, mean = tl.zeros([BLOCK_Q], tl.float32), tl.zeros([BLOCK_Q], tl.float32)
    sums, sums_dot = tl.zeros([BLOCK_Q, BLOCK_V], tl.float32), tl.zeros([BLOCK_Q, BLOCK_V], tl.float32)
    for first in range(0, keys, BLOCK_K):
        column = first + tl.arange(0, BLOCK_K)
        scores, scores_dot = tl.zeros([BLOCK_Q, BLOCK_K], tl.float32), tl.zeros([BLOCK_Q, BLOCK_K], tl.float32)
        for start in range(0, C, BLOCK_C):  # with one iteration, the compiler hoists the query loads
            channel = start + tl.arange(0, BLOCK_C)
            q = _load_block(query, query_strides, head, row, queries, channel, C)
            k = tl.trans(_load_block(key, key_strides, head, column, keys, channel, C))
            scores = _accumulate_dot(q, k, scores)
            if query_dot is not None:
                scores_dot = _accumulate_dot(
                    _load_block(query_dot, query_dot_strides, head, row, queries, channel, C), k, scores_dot
                )
            if key_dot is not None:
                scores_dot = _accumulate_dot(
                    q, tl.trans(_load_block(key_dot, key_dot_strides, head, column, keys, channel, C)), scores_dot
                )
        scores = tl.where(column[None, :] < keys, scores * scale, float("-inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2((scores - new_max[:, None]) * LOG2_E), tl.exp2((row_max - new_max) * LOG2_E)
        row_max, total = new_max, total * rescale + tl.sum(weights, 1)
        scores_dot = scores_dot * scale - mean[:, None]
        step = tl.sum(weights * scores_dot, 1) / total
        mean += step

        sums *= rescale[:, None]
        sums_dot = sums_dot * rescale[:, None] - sums * step[:, None]
        v = _load_block(value, value_strides, head, column, keys, value_channel, V)
        sums = _accumulate_dot(weights, v, sums)
        sums_dot = _accumulate_dot(weights * (scores_dot - step[:, None]), v, sums_dot)
        if value_dot is not None:
            sums_dot = _accumulate_dot(
                weights, _load_block(value_dot, value_dot_strides, head, column, keys, value_channel, V), sums_dot
            )

    inverse_sum = (1 / total)[:, None]
    tl.store(lse + index * queries + row, row_max + tl.log(total), row < tl.where(tl.program_id(1) == 0, queries, 0))
    pointers, mask = _get_block_pointers(out, out_strides, head, row, queries, value_channel, V)
    store_rounded(pointers, sums * inverse_sum, mask)
    if out_dot is not None:
        pointers, mask = _get_block_pointers(out_dot, out_dot_strides, head, row, queries, value_channel, V)
        store_rounded(pointers, sums_dot * inverse_sum, mask)


def _clamp_block_size(requested: int, size: int) -> int:
    return max(min(requested, next_power_of_2(size)), MIN_BLOCK_SIZE)


def attention_forward(
    inputs: Sequence[Tensor], scale: float, lse: Tensor, out: Tensor, tangents: Tensors, out_dot: Tensor | None
) -> None:
    query, _, value = inputs
    (batch, heads, queries, channels), (keys, value_channels) = query.shape, value.shape[2:]
    config, element_size = LAUNCHES["attention.tangent"], query.element_size()
    block_values = _clamp_block_size(config["value_bytes"] // element_size, value_channels)
    block_channels = _clamp_block_size(config["key_bytes"] // element_size, channels)
    if channels > block_channels:  # the queries then use shared memory too, so halve the block
        block_channels = _clamp_block_size(block_channels // 2, channels)
    block_queries, block_keys = (
        _clamp_block_size(config["queries"], queries),
        _clamp_block_size(config["keys"] * 2 // element_size, keys),
    )
    tensors, chunks = (*inputs, out, *tangents, out_dot), ceil_div(queries, block_queries)
    strides = [(0, 0, 0) if tensor is None else tensor.stride()[:3] for tensor in tensors]
    # Triton infers only divisibility by 16, so it would not vectorise loads of heads with 40 or 72 channels.
    unit = math.gcd(8, *chain(*strides))
    tangent_kernel[(batch * heads * chunks, ceil_div(value_channels, block_values))](
        *tensors, *(tuple(stride // unit for stride in triple) for triple in strides),
        lse, scale, heads, queries, keys, chunks, channels, value_channels,
        block_channels, block_values, block_queries, block_keys, unit,
        num_warps=config["warps"], num_stages=config["stages"], enable_fp_fusion=True,
    )  # fmt: skip
