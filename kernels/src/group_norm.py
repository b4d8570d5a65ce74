"""dropout(silu(group_norm(x + add) · (1 + scale) + shift)), in either memory layout.

Each program owns a region: WIDTH channels of one sample, which are whole groups. It reads the region to compute the
statistics, and then writes the output in reverse order, since the last tiles read are the likeliest to be cached. Both
loops prefetch one tile. If there are too few regions to occupy the GPU, they are split by position, and the two steps
("sum" and "apply") become two launches of the same kernel.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, float32

from diffperf.backends.interface import GroupNormSettings, Tensors
from diffperf.kernels.common import get_row_stride, load_float32, store_rounded
from diffperf.kernels.dropout import hash_rows, is_kept
from diffperf.kernels.group_norm_plan import make_plan
from diffperf.kernels.launches import LAUNCHES


@triton.jit
def _get_region(
    positions: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return this program's (sample, channel, channel_mask, split, begin, end). The last two are positions."""
    index, job = tl.program_id(0) % (C // WIDTH), tl.program_id(0) // (C // WIDTH)
    lane, split = tl.arange(0, BLOCK_C), job % splits
    end = tl.minimum(split * span + span, positions)
    return (job // splits).to(tl.int64), index * WIDTH + lane, lane < WIDTH, split, split * span, end


@triton.jit
def _get_tile_offsets(
    region: tl.tuple, first: tl.tensor, end: tl.tensor, positions: tl.tensor,
    C: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_P: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the positions, offsets and mask of the BLOCK_P positions of `region` from `first`."""
    sample, channel, channel_mask, _split, _begin, _end = region
    channel, channel_mask = channel[None, :], channel_mask[None, :]
    position = first + tl.arange(0, BLOCK_P)[:, None]
    if CHANNELS_LAST:
        offsets = (sample * positions + position) * C + channel
    else:
        offsets = (sample * C + channel) * positions + position
    return position, offsets, (position < end) & channel_mask


@triton.jit
def _load_tile(
    x: tl.tensor, region: tl.tuple, first: tl.tensor, end: tl.tensor, positions: tl.tensor,
    C: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_P: tl.constexpr, LAST_USE: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """Load a tile in its stored dtype. A conversion would stall until the load completes."""
    _position, offsets, mask = _get_tile_offsets(region, first, end, positions, C, CHANNELS_LAST, BLOCK_P)
    return tl.load(x + offsets, mask, other=0.0, eviction_policy="evict_first" if LAST_USE else "")


@triton.jit
def _load_previous(
    x: tl.tensor, region: tl.tuple, first: tl.tensor, positions: tl.tensor,
    C: tl.constexpr, CHANNELS_LAST: tl.constexpr, BLOCK_P: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load the tile before the one at `first`, if `region` has one, and mark it for eviction."""
    _sample, _channel, _mask, _split, begin, _end = region
    end = tl.where(first > begin, first, first - BLOCK_P)
    return _load_tile(x, region, first - BLOCK_P, end, positions, C, CHANNELS_LAST, BLOCK_P, True)


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    """Compute sigmoid(z) in a third of the instructions of tl.sigmoid, which also handles subnormals."""
    root = tl.rsqrt(1 + tl.exp2(z * -1.4426950408889634))
    return root * root


@triton.jit
def _load_channel_values(pointer: tl.tensor, stride: tl.tensor, region: tl.tuple, DEFAULT: tl.constexpr) -> tl.tensor:
    sample, channel, channel_mask, _split, _begin, _end = region
    if pointer is None:
        values = tl.full(channel.shape, DEFAULT, tl.float32)
    else:
        values = load_float32(pointer + sample * stride + channel, channel_mask)
    return values


@triton.jit
def _average_groups(values: tl.tensor, PER_GROUP: tl.constexpr, BLOCK_G: tl.constexpr) -> tl.tensor:
    """Return, for each channel, the mean of `values` over its group."""
    BLOCK_C: tl.constexpr = values.shape[0]
    if BLOCK_G == 1:  # Triton 3.6 fails to compile the last form with a single group
        totals = tl.zeros_like(values) + tl.sum(tl.where(tl.arange(0, BLOCK_C) < PER_GROUP, values, 0.0))
    elif BLOCK_G * PER_GROUP == BLOCK_C:
        sums = tl.sum(values.reshape(BLOCK_G, PER_GROUP), 1)
        totals = tl.broadcast_to(sums[:, None], (BLOCK_G, PER_GROUP)).reshape(BLOCK_C)
    else:
        member = tl.arange(0, BLOCK_G)[:, None] == tl.arange(0, BLOCK_C)[None, :] // PER_GROUP
        sums = tl.sum(tl.where(member, values[None, :], 0.0), 1)
        totals = tl.sum(tl.where(member, sums[:, None], 0.0), 0)
    return totals * (1 / PER_GROUP)


@triton.jit
def _reduce_splits(
    sums: tl.tensor, partials: tl.tensor, region: tl.tuple, splits: tl.tensor,
    SUM_INDEX: tl.constexpr, C: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store per-channel `sums` in the "sum" launch of a split region, and add them up in the "apply" launch."""
    sample, channel, channel_mask, own_split, _begin, _end = region
    if STEP != "both":
        partials += (sample * 3 + SUM_INDEX) * splits * C + channel
    if STEP == "sum":
        tl.store(partials + own_split * C, sums, channel_mask)
    if STEP == "apply":
        for split in range(splits):
            sums += tl.load(partials + split * C, channel_mask, other=0.0)
    return sums


@triton.jit
def _compute_affine(mean: tl.tensor, rstd: tl.tensor, parameters: tl.tuple) -> tuple[tl.tensor, ...]:
    """Return (centre, gain, offset, error) of z = (x − centre) · gain + offset, with the centre's rounding error."""
    weight, bias, add, scale, shift = parameters
    exact_centre = mean - add.to(tl.float64)
    centre = exact_centre.to(tl.float32)
    error = (exact_centre - centre.to(tl.float64)).to(tl.float32)
    gain = rstd * weight * (1 + scale)
    return centre[None, :], gain, (bias * (1 + scale) + shift - error * gain)[None, :], error


@triton.jit
def _load_parameters(
    pointers: tl.tuple, strides: tl.tuple, region: tl.tuple, DEFAULT_WEIGHT: tl.constexpr = 1.0
) -> tuple[tl.tensor, ...]:
    """Load (weight, bias, add, scale, shift), or their tangents. A weight of None is DEFAULT_WEIGHT."""
    weight, bias, add, scale, shift = pointers
    add_stride, scale_stride, shift_stride = strides
    return (
        _load_channel_values(weight, 0, region, DEFAULT_WEIGHT),
        _load_channel_values(bias, 0, region, 0.0),
        _load_channel_values(add, add_stride, region, 0.0),
        _load_channel_values(scale, scale_stride, region, 0.0),
        _load_channel_values(shift, shift_stride, region, 0.0),
    )


@triton.jit
def _apply_dropout(
    values: tl.tensor,
    position: tl.tensor,
    seed: tl.tensor,
    row: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
) -> tl.tensor:
    """Apply the dropout mask. The compiler hoists the row hash out of the caller's loop."""
    factor, offset = hash_rows(seed, row[None, :])
    return values * tl.where(is_kept(seed, factor, offset, position, threshold), keep_scale, 0.0)


@triton.jit(do_not_specialize=["splits", "threshold"], do_not_specialize_on_alignment=["seed"])
def forward_kernel(
    x: tl.tensor, y: tl.tensor, pointers: tl.tuple, strides: tl.tuple, seed: tl.tensor,
    stats: tl.tensor, partials: tl.tensor, positions: tl.tensor, span: tl.tensor, splits: tl.tensor,
    threshold: tl.tensor, keep_scale: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, PER_GROUP: tl.constexpr, CHANNELS_LAST: tl.constexpr, SILU: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_P: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    region = _get_region(positions, span, splits, C, WIDTH, BLOCK_C)
    sample, channel, channel_mask, split, begin, end = region
    last = begin + (end - 1 - begin) // BLOCK_P * BLOCK_P
    tile = _load_tile(x, region, last if STEP == "apply" else begin, end, positions, C, CHANNELS_LAST, BLOCK_P)
    parameters = _load_parameters(pointers, strides, region)
    seed_value = tl.load(seed) if seed is not None else 0

    # Moments about the mean of the first tile, so that a mean far from zero costs no accuracy.
    first_tile = tile if STEP == "both" else _load_tile(x, region, 0, positions, positions, C, CHANNELS_LAST, BLOCK_P)
    pivot = tl.sum(first_tile.to(tl.float32), 0) * (1 / tl.minimum(positions, BLOCK_P))
    pivot = (pivot.to(tl.int32, bitcast=True) & -2).to(tl.float32, bitcast=True)  # prevents FMA contraction
    first_moment = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    second_moment = first_moment
    if STEP != "apply":
        for first in range(begin, end, BLOCK_P):
            _position, _offsets, mask = _get_tile_offsets(region, first, end, positions, C, CHANNELS_LAST, BLOCK_P)
            centred = tl.where(mask, tile.to(tl.float32) - pivot[None, :], 0.0)
            tile = _load_tile(x, region, tl.minimum(first + BLOCK_P, last), end, positions, C, CHANNELS_LAST, BLOCK_P)
            first_moment += centred
            second_moment += centred * centred
    pivot_offset = _reduce_splits(tl.sum(first_moment, 0), partials, region, splits, 0, C, STEP) / positions
    variance = (
        _reduce_splits(tl.sum(second_moment, 0), partials, region, splits, 1, C, STEP) / positions
        - pivot_offset * pivot_offset
    )
    if STEP != "sum":
        _weight, _bias, add, _scale, _shift = parameters
        channel_mean = pivot.to(tl.float64) + pivot_offset.to(tl.float64) + add.to(tl.float64)
        mean = _average_groups(channel_mean, PER_GROUP, BLOCK_G)
        mean_offset = (channel_mean - mean).to(tl.float32)
        rstd = tl.rsqrt(tl.abs(_average_groups(variance + mean_offset * mean_offset, PER_GROUP, BLOCK_G)) + eps)
        stats += 2 * (sample * (C // PER_GROUP) + channel // PER_GROUP)
        is_writer = channel_mask & (channel % PER_GROUP + split == 0)
        tl.store(stats, mean, is_writer)
        tl.store(stats + 1, rstd.to(tl.float64), is_writer)

        centre, gain, offset, _error = _compute_affine(mean, rstd, parameters)
        for distance in range(0, end - begin, BLOCK_P):
            position, offsets, mask = _get_tile_offsets(
                region, last - distance, end, positions, C, CHANNELS_LAST, BLOCK_P
            )
            z = (tile.to(tl.float32) - centre) * gain[None, :] + offset
            tile = _load_previous(x, region, last - distance, positions, C, CHANNELS_LAST, BLOCK_P)
            if SILU:
                z *= _sigmoid(z)
            if seed is not None:
                z = _apply_dropout(z, position, seed_value, sample * C + channel, threshold, keep_scale)
            store_rounded(y + offsets, z, mask)


@triton.jit
def _backward_silu(grad: tl.tensor, z: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    if SILU:
        s = _sigmoid(z)
        grad *= s + s * (z - z * s)
    return grad


@triton.jit(do_not_specialize=["splits", "threshold", "batch"], do_not_specialize_on_alignment=["seed"])
def backward_kernel(
    x: tl.tensor, grad_y: tl.tensor, pointers: tl.tuple, strides: tl.tuple, seed: tl.tensor,
    stats: tl.tensor, partials: tl.tensor, positions: tl.tensor, span: tl.tensor, splits: tl.tensor,
    threshold: tl.tensor, keep_scale: tl.tensor, batch: tl.tensor, grad_x: tl.tensor, grad_affine: tl.tensor,
    grad_add: tl.tensor, grad_scale: tl.tensor, grad_shift: tl.tensor,
    C: tl.constexpr, PER_GROUP: tl.constexpr, CHANNELS_LAST: tl.constexpr, SILU: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_P: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    region = _get_region(positions, span, splits, C, WIDTH, BLOCK_C)
    sample, channel, channel_mask, split, begin, end = region
    last = begin + (end - 1 - begin) // BLOCK_P * BLOCK_P
    start = last if STEP == "apply" else begin
    tile = _load_tile(x, region, start, end, positions, C, CHANNELS_LAST, BLOCK_P)
    grad = _load_tile(grad_y, region, start, end, positions, C, CHANNELS_LAST, BLOCK_P)
    parameters = _load_parameters(pointers, strides, region)
    seed_value = tl.load(seed) if seed is not None else 0
    row = sample * C + channel
    stats += 2 * (sample * (C // PER_GROUP) + channel // PER_GROUP)
    rstd = tl.load(stats + 1, channel_mask, other=0.0).to(tl.float32)
    centre, gain, offset, error = _compute_affine(tl.load(stats, channel_mask, other=0.0), rstd, parameters)

    sum_grad = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    sum_product, sum_centred = sum_grad, sum_grad
    if STEP != "apply":
        for first in range(begin, end, BLOCK_P):
            position, _offsets, mask = _get_tile_offsets(region, first, end, positions, C, CHANNELS_LAST, BLOCK_P)
            centred, grad_out = tl.where(mask, tile.to(tl.float32) - centre, 0.0), grad.to(tl.float32)
            tile = _load_tile(x, region, tl.minimum(first + BLOCK_P, last), end, positions, C, CHANNELS_LAST, BLOCK_P)
            grad = _load_tile(
                grad_y, region, tl.minimum(first + BLOCK_P, last), end, positions, C, CHANNELS_LAST, BLOCK_P
            )
            grad_z = _backward_silu(grad_out, centred * gain[None, :] + offset, SILU)
            if seed is not None:
                grad_z = _apply_dropout(grad_z, position, seed_value, row, threshold, keep_scale)
            sum_grad += grad_z
            sum_product += grad_z * centred
            sum_centred += centred
    grad_offset = _reduce_splits(tl.sum(sum_grad, 0), partials, region, splits, 0, C, STEP)
    grad_gain = _reduce_splits(tl.sum(sum_product, 0), partials, region, splits, 1, C, STEP)
    if grad_add is not None:
        total_centred = _reduce_splits(tl.sum(sum_centred, 0), partials, region, splits, 2, C, STEP)
    if STEP != "sum":
        weight, bias, _add, scale, _shift = parameters
        grad_gain = (grad_gain - error * grad_offset) * rstd
        std_term = _average_groups(gain * grad_gain, PER_GROUP, BLOCK_G) * rstd / positions
        mean_term = _average_groups(gain * grad_offset, PER_GROUP, BLOCK_G) / positions - error * std_term
        is_writer = tl.where(channel_mask, split, 1) == 0
        tl.store(grad_affine + row, (1 + scale) * grad_gain, is_writer)
        tl.store(grad_affine + batch.to(tl.int64) * C + row, (1 + scale) * grad_offset, is_writer)
        if grad_add is not None:
            store_rounded(
                grad_add + row, gain * grad_offset - mean_term * positions - std_term * total_centred, is_writer
            )
        if grad_scale is not None:
            store_rounded(grad_scale + row, weight * grad_gain + bias * grad_offset, is_writer)
        if grad_shift is not None:
            store_rounded(grad_shift + row, grad_offset, is_writer)

        for distance in range(0, end - begin, BLOCK_P):
            position, offsets, mask = _get_tile_offsets(
                region, last - distance, end, positions, C, CHANNELS_LAST, BLOCK_P
            )
            centred, grad_out = tile.to(tl.float32) - centre, grad.to(tl.float32)
            tile = _load_previous(x, region, last - distance, positions, C, CHANNELS_LAST, BLOCK_P)
            grad = _load_previous(grad_y, region, last - distance, positions, C, CHANNELS_LAST, BLOCK_P)
            grad_z = _backward_silu(grad_out, centred * gain[None, :] + offset, SILU)
            if seed is not None:
                grad_z = _apply_dropout(grad_z, position, seed_value, row, threshold, keep_scale)
            store_rounded(
                grad_x + offsets,
                gain[None, :] * grad_z - mean_term[None, :] - std_term[None, :] * centred,
                mask,
            )


def _get_parameter_strides(
    weight: Tensor | None, bias: Tensor | None, add: Tensor | None, scale: Tensor | None, shift: Tensor | None
) -> tuple[int, int, int]:
    """Return the row strides of the per-sample parameters. All samples share `weight` and `bias`."""
    return get_row_stride(add), get_row_stride(scale), get_row_stride(shift)


def _launch(
    kernel: Any, s: GroupNormSettings, x: Tensor, y: Tensor, parameters: Tensors, stats: Tensor, *rest: Any
) -> None:
    *pointers, seed = parameters
    config = LAUNCHES["group_norm.backward" if kernel is backward_kernel else "group_norm.forward"]
    p = make_plan(s.batch, s.channels, s.positions, s.groups, s.channels_last, x.element_size(), x.device, **config)
    partials = stats.new_empty((s.batch, 3, p.splits, s.channels), dtype=float32) if p.splits > 1 else None
    for step in ("sum", "apply") if p.splits > 1 else ("both",):
        kernel[(s.batch * p.splits * (s.channels // p.width),)](
            x, y, tuple(pointers), _get_parameter_strides(*pointers), seed, stats, partials,
            s.positions, p.span, p.splits, s.drop_threshold, s.keep_scale, *rest,
            s.channels, s.channels // s.groups, s.channels_last, s.silu,
            p.width, p.block_channels, p.block_groups, p.block_positions, step,
            num_warps=p.warps, enable_fp_fusion=True,
        )  # fmt: skip


def group_norm(
    settings: GroupNormSettings, x: Tensor, parameters: Tensors, stats: Tensor, y: Tensor, grads: Tensors
) -> None:
    """Run the forward pass if `grads` is empty, and otherwise the backward pass, with grad_output in `y`."""
    if grads:
        _launch(backward_kernel, settings, x, y, parameters, stats, settings.batch, *grads)
    else:
        _launch(forward_kernel, settings, x, y, parameters, stats, settings.eps)
