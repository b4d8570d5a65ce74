"""layer_norm(h) · (1 + scale) + shift, where h is x or x + gate · branch. A program holds whole tokens."""

import triton
import triton.language as tl
from torch import Tensor, float32

from diffperf.backends.interface import Tensors
from diffperf.backends.splitting import ceil_div, get_multiprocessor_count, split_length
from diffperf.kernels.common import get_row_stride, load_float32, next_power_of_2, store_rounded
from diffperf.kernels.launches import LAUNCHES, LayerNormConfig


@triton.jit
def _add_gated_branch(x: tl.tensor, gate: tl.tensor, branch: tl.tensor) -> tl.tensor:
    """Return x + gate · branch as an explicit FMA, so that the forward and backward passes round identically."""
    return tl.fma(tl.broadcast_to(gate, branch.shape), branch, x)


@triton.jit(do_not_specialize=["tokens", "chunks"])
def forward_kernel(
    x: tl.tensor, branch: tl.tensor, gate: tl.tensor, scale: tl.tensor, shift: tl.tensor,
    gate_stride: tl.tensor, scale_stride: tl.tensor, shift_stride: tl.tensor,
    h_out: tl.tensor, y: tl.tensor, stats: tl.tensor, tokens: tl.tensor, chunks: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    sample = (tl.program_id(0) // chunks).to(tl.int64)
    token = tl.program_id(0) % chunks * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    channel = tl.arange(0, BLOCK_C)[None, :]
    row, channel_mask = sample * tokens + token, channel < C
    offsets, mask = row * C + channel, channel_mask & (token < tokens)
    h = load_float32(x + offsets, mask)
    factor = 1 + load_float32(scale + sample * scale_stride + channel, channel_mask)
    offset = load_float32(shift + sample * shift_stride + channel, channel_mask)
    if branch is not None:
        h = _add_gated_branch(
            h, load_float32(gate + sample * gate_stride + channel, channel_mask), load_float32(branch + offsets, mask)
        )
        h = h.to(h_out.dtype.element_ty)  # the rounded value, as in the backward pass
        tl.store(h_out + offsets, h, mask)
        h = h.to(tl.float32)

    # The second mean corrects the rounding error of the first, which matters when it is far from zero. A product
    # instead of div_rn would be contracted into the subtraction, and the saved centre would differ from the one used.
    centre = tl.div_rn(tl.sum(h, 1, keep_dims=True), tl.full([BLOCK_T, 1], C, tl.float32))
    centred = tl.where(mask, h - centre, 0.0)
    centre_error = tl.sum(centred, 1, keep_dims=True) * (1 / C)
    rstd = tl.rsqrt(tl.abs(tl.sum(centred * centred, 1, keep_dims=True) * (1 / C) - centre_error * centre_error) + eps)
    store_rounded(y + offsets, (centred - centre_error) * rstd * factor + offset, mask)
    tl.store(stats + 3 * row, centre, token < tokens)
    tl.store(stats + 3 * row + 1, centre_error, token < tokens)
    tl.store(stats + 3 * row + 2, rstd, token < tokens)


@triton.jit(do_not_specialize=["tokens", "span", "chunks"])
def backward_kernel(
    h: tl.tensor, branch: tl.tensor, gate: tl.tensor, scale: tl.tensor, grad_y: tl.tensor, grad_h: tl.tensor,
    stats: tl.tensor, gate_stride: tl.tensor, scale_stride: tl.tensor,
    grad_x: tl.tensor, grad_branch: tl.tensor, sums: tl.tensor, tokens: tl.tensor, span: tl.tensor, chunks: tl.tensor,
    C: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_T: tl.constexpr, FROM_INPUT: tl.constexpr,
) -> None:  # fmt: skip
    job = tl.program_id(0)
    sample, begin = (job // chunks).to(tl.int64), job % chunks * span
    end, channel = tl.minimum(begin + span, tokens), tl.arange(0, BLOCK_C)[None, :]
    channel_mask = channel < C
    factor = 1 + load_float32(scale + sample * scale_stride + channel, channel_mask)
    if branch is not None:
        gates = load_float32(gate + sample * gate_stride + channel, channel_mask)
    grad_scale = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    grad_shift, grad_gate = grad_scale, grad_scale
    for first in range(begin, end, BLOCK_T):
        token = first + tl.arange(0, BLOCK_T)[:, None]
        row = sample * tokens + token
        offsets, mask = row * C + channel, channel_mask & (token < end)
        values, grad = load_float32(h + offsets, mask), load_float32(grad_y + offsets, mask)
        if branch is not None:
            grad_residual, branch_values = load_float32(grad_h + offsets, mask), load_float32(branch + offsets, mask)
            if FROM_INPUT:
                values = _add_gated_branch(values, gates, branch_values)
        centre, centre_error = (
            load_float32(stats + 3 * row, token < end),
            load_float32(stats + 3 * row + 1, token < end),
        )
        rstd = load_float32(stats + 3 * row + 2, token < end)
        x_hat = tl.where(mask, (values - centre - centre_error) * rstd, 0.0)
        grad_x_hat = grad * factor
        mean_term = tl.sum(grad_x_hat, 1, keep_dims=True) * (1 / C)
        std_term = tl.sum(grad_x_hat * x_hat, 1, keep_dims=True) * (1 / C)
        grad_sum = (grad_x_hat - mean_term - std_term * x_hat) * rstd
        grad_scale += grad * x_hat
        grad_shift += grad
        if branch is not None:
            grad_sum += grad_residual
            grad_gate += grad_sum * branch_values
            store_rounded(grad_branch + offsets, grad_sum * gates, mask)
        store_rounded(grad_x + offsets, grad_sum, mask)

    sums += job.to(tl.int64) * C + channel
    plane_stride = tl.num_programs(0).to(tl.int64) * C
    tl.store(sums, tl.sum(grad_scale, 0, keep_dims=True), channel_mask)
    tl.store(sums + plane_stride, tl.sum(grad_shift, 0, keep_dims=True), channel_mask)
    if branch is not None:
        tl.store(sums + 2 * plane_stride, tl.sum(grad_gate, 0, keep_dims=True), channel_mask)


def select_block_sizes(channels: int, config: LayerNormConfig) -> tuple[int, int, int]:
    """Return (block_channels, block_tokens, warps)."""
    block_channels = next_power_of_2(channels)
    rows, warps = config["tokens"], config["warps"]
    return (
        block_channels,
        max(rows * 1024 // block_channels, 1),
        min(max(warps * block_channels // 1024, warps), 16),
    )


def layer_norm_forward(shape: tuple[int, int, int], inputs: Tensors, eps: float, outputs: Tensors) -> None:
    batch, tokens, channels = shape
    block_channels, block_tokens, warps = select_block_sizes(channels, LAUNCHES["layer_norm.forward"])
    chunks = ceil_div(tokens, block_tokens)
    x, branch, gate, scale, shift = inputs
    forward_kernel[(batch * chunks,)](
        x, branch, gate, scale, shift, *map(get_row_stride, (gate, scale, shift)), *outputs, tokens, chunks, eps,
        channels, block_channels, block_tokens, num_warps=warps, enable_fp_fusion=True,
    )  # fmt: skip


def layer_norm_backward(inputs: Tensors, grad_x: Tensor, grad_branch: Tensor | None, from_input: bool) -> Tensor:
    batch, tokens, channels = grad_x.shape
    config = LAUNCHES["layer_norm.backward"]
    block_channels, block_tokens, warps = select_block_sizes(channels, config)
    span, chunks = split_length(
        tokens, batch, config["jobs"] * get_multiprocessor_count(grad_x.device), 8 * block_tokens
    )
    sums = grad_x.new_empty((2 if grad_branch is None else 3, batch, chunks, channels), dtype=float32)
    h, branch, gate, scale, grad_y, grad_h, stats = inputs
    backward_kernel[(batch * chunks,)](
        h, branch, gate, scale, grad_y, grad_h, stats, get_row_stride(gate), get_row_stride(scale),
        grad_x, grad_branch, sums, tokens, span, chunks,
        channels, block_channels, block_tokens, from_input, num_warps=warps, enable_fp_fusion=True,
    )  # fmt: skip
    return sums
