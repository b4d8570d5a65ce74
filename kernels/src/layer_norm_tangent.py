"""The forward pass of layer_norm.py and its JVP. A tangent of None counts as zero."""

import triton
import triton.language as tl

from diffperf.backends.interface import Tensors
from diffperf.backends.splitting import ceil_div
from diffperf.kernels.common import get_row_stride, load_float32, store_rounded
from diffperf.kernels.launches import LAUNCHES
from diffperf.kernels.layer_norm import _add_gated_branch, select_block_sizes


@triton.jit
def _load_or_zero(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.zeros(offsets.shape, tl.float32) if pointer is None else load_float32(pointer + offsets, mask)


@triton.jit
def _subtract_mean(values: tl.tensor, mask: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return (values − centre, centre, the centre's error). Dividing prevents an FMA in the subtraction."""
    centre = tl.div_rn(tl.sum(values, 1, keep_dims=True), tl.full([values.shape[0], 1], C, tl.float32))
    centred = tl.where(mask, values - centre, 0.0)
    return centred, centre, tl.sum(centred, 1, keep_dims=True) * (1 / C)


@triton.jit(do_not_specialize=["tokens", "chunks"])
def tangent_kernel(
    x: tl.tensor, branch: tl.tensor, gate: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    gate_stride: tl.tensor, scale_stride: tl.tensor, shift_stride: tl.tensor,
    x_dot: tl.tensor, branch_dot: tl.tensor, gate_dot: tl.tensor, scale_dot: tl.tensor, shift_dot: tl.tensor,
    gate_dot_stride: tl.tensor, scale_dot_stride: tl.tensor, shift_dot_stride: tl.tensor,
    h_out: tl.tensor, y: tl.tensor, stats: tl.tensor, h_dot_out: tl.tensor, y_dot: tl.tensor,
    tokens: tl.tensor, chunks: tl.tensor, eps: tl.tensor, C: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    sample = (tl.program_id(0) // chunks).to(tl.int64)
    token = tl.program_id(0) % chunks * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.arange(0, BLOCK_C)[None, :]
    row, channel_mask = sample * tokens + token, channel < C
    offsets, mask = row * C + channel, channel_mask & (token < tokens)
    h, h_dot = load_float32(x + offsets, mask), _load_or_zero(x_dot, offsets, mask)
    factor = 1 + load_float32(scale + sample * scale_stride + channel, channel_mask)
    offset = load_float32(shift + sample * shift_stride + channel, channel_mask)
    factor_dot = _load_or_zero(scale_dot, sample * scale_dot_stride + channel, channel_mask)
    offset_dot = _load_or_zero(shift_dot, sample * shift_dot_stride + channel, channel_mask)
    if h_out is not None:
        branch_values = load_float32(branch + offsets, mask)
        gate_values = load_float32(gate + sample * gate_stride + channel, channel_mask)
        h_dot += gate_values * _load_or_zero(branch_dot, offsets, mask)
        h_dot += _load_or_zero(gate_dot, sample * gate_dot_stride + channel, channel_mask) * branch_values
        h = _add_gated_branch(h, gate_values, branch_values).to(
            h_out.dtype.element_ty
        )  # the rounded value, as in the backward pass
        tl.store(h_out + offsets, h, mask)
        store_rounded(h_dot_out + offsets, h_dot, mask)
        h = h.to(tl.float32)

    centred, centre, centre_error = _subtract_mean(h, mask, C)
    centred_dot, _centre_dot, centre_error_dot = _subtract_mean(h_dot, mask, C)
    rstd = tl.rsqrt(tl.abs(tl.sum(centred * centred, 1, keep_dims=True) * (1 / C) - centre_error * centre_error) + eps)
    x_hat = (centred - centre_error) * rstd
    std_dot = tl.sum(centred_dot * x_hat, 1, keep_dims=True) * (1 / C)
    x_hat_dot = (centred_dot - centre_error_dot - x_hat * std_dot) * rstd
    store_rounded(y + offsets, x_hat * factor + offset, mask)
    store_rounded(y_dot + offsets, x_hat_dot * factor + (x_hat * factor_dot + offset_dot), mask)
    tl.store(stats + 3 * row, centre, token < tokens)
    tl.store(stats + 3 * row + 1, centre_error, token < tokens)
    tl.store(stats + 3 * row + 2, rstd, token < tokens)


def layer_norm_tangent(
    shape: tuple[int, int, int],
    inputs: Tensors,
    eps: float,
    outputs: Tensors,
    tangents: Tensors,
    output_tangents: Tensors,
) -> None:
    batch, tokens, channels = shape
    block_channels, block_tokens, warps = select_block_sizes(channels, LAUNCHES["layer_norm.tangent"])
    chunks = ceil_div(tokens, block_tokens)
    (x, branch, gate, scale, shift), (x_dot, branch_dot, gate_dot, scale_dot, shift_dot) = inputs, tangents
    tangent_kernel[(batch * chunks,)](
        x, branch, gate, scale, shift, *map(get_row_stride, (gate, scale, shift)),
        x_dot, branch_dot, gate_dot, scale_dot, shift_dot, *map(get_row_stride, (gate_dot, scale_dot, shift_dot)),
        *outputs, *output_tangents, tokens, chunks, eps, channels, block_channels, block_tokens,
        num_warps=warps, enable_fp_fusion=True,
    )  # fmt: skip
