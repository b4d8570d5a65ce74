"""Attention and its JVP, for (..., tokens, channels) tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from diffperf.reference.tensors import get_compute_dtype

BLOCK_SCORES = {"cpu": 2**20}  # maximum number of scores in memory, by device type
LARGE_BLOCK_SCORES = 2**25  # on other devices, where each op is a kernel launch


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Return softmax(scale · query keyᵀ) value. Unlike torch's kernels, it supports forward AD and double backward."""
    compute_dtype = get_compute_dtype(query)
    weights = (query.to(compute_dtype) * scale @ key.to(compute_dtype).mT).softmax(-1)
    return (weights @ value.to(compute_dtype)).to(query.dtype)


def _compute_weights(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores.softmax(-1)
    scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    # As in torch, a fully masked query gets zero weights.
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _compute_block_tangent(
    primals: Sequence[Tensor], tangents: Sequence[Tensor | None], mask: Tensor | None, scale: float
) -> Tensor:
    (query, key, value), (query_dot, key_dot, value_dot, mask_dot) = primals, tangents
    query = query * scale
    weights = _compute_weights(query @ key.mT, mask)
    terms = [] if mask_dot is None else [mask_dot]
    if query_dot is not None:
        terms.append(query_dot * scale @ key.mT)
    if key_dot is not None:
        terms.append(query @ key_dot.mT)
    if not terms:
        return weights @ (torch.zeros_like(value) if value_dot is None else value_dot)
    scores_dot = sum(terms[1:], terms[0])
    out_dot = weights * (scores_dot - (weights * scores_dot).sum(-1, keepdim=True)) @ value
    return out_dot if value_dot is None else out_dot + weights @ value_dot


def _slice_rows(tensor: Tensor | None, rows: slice) -> Tensor | None:
    """Slice the query axis, unless `tensor` is None or broadcasts along it."""
    return tensor if tensor is None or tensor.ndim < 2 or tensor.shape[-2] == 1 else tensor[..., rows, :]


def attention_tangent(
    out: Tensor,
    primals: Sequence[Tensor],
    tangents: Sequence[Tensor | None],
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> Tensor:
    """Return the tangent of `out` from the `tangents` of (query, key, value, mask), in blocks of queries."""
    compute_dtype = get_compute_dtype(out)
    query, key, value = (tensor.to(compute_dtype) for tensor in primals)
    query_dot, key_dot, value_dot, mask_dot = (
        None if tensor is None else tensor.to(compute_dtype) for tensor in tangents
    )
    out_dot, queries, keys = torch.zeros_like(out), query.shape[-2], key.shape[-2]
    max_scores = BLOCK_SCORES.get(out.device.type, LARGE_BLOCK_SCORES)
    step = max(max_scores // max(math.prod(out.shape[:-2]) * keys, 1), 16)
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        block, block_mask = query[..., rows, :], _slice_rows(mask, rows)
        if is_causal:
            causal_mask = block.new_ones((block.shape[-2], keys), dtype=torch.bool).tril(first)
            masked_value = False if block_mask is None or block_mask.dtype == torch.bool else -math.inf
            block_mask = causal_mask if block_mask is None else torch.where(causal_mask, block_mask, masked_value)
        block_tangents = _slice_rows(query_dot, rows), key_dot, value_dot, _slice_rows(mask_dot, rows)
        out_dot[..., rows, :] = _compute_block_tangent((block, key, value), block_tangents, block_mask, scale)
    return out_dot
