"""The forward pass of group_norm.py and its JVP. A tangent of None counts as zero.

The first pass over a region also sums ẋ and x · ẋ. The second pass computes, for each channel,

    ż = (ẋ − centre_dot) · gain + (x − centre) · gain_dot + offset_dot
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from diffperf.backends.interface import GroupNormSettings, Tensors
from diffperf.kernels.common import store_rounded
from diffperf.kernels.group_norm import (
    _apply_dropout,
    _average_groups,
    _compute_affine,
    _get_parameter_strides,
    _get_region,
    _get_tile_offsets,
    _load_parameters,
    _load_previous,
    _load_tile,
    _reduce_splits,
    _sigmoid,
)
from diffperf.kernels.group_norm_plan import make_plan
from diffperf.kernels.launches import LAUNCHES


@triton.jit
def _compute_pivot(first_tile: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Estimate each channel's mean from `first_tile`. Clearing the last bit prevents FMA contraction."""
    pivot = tl.sum(first_tile.to(tl.float32), 0) * (1 / tl.minimum(positions, first_tile.shape[0]))
    return (pivot.to(tl.int32, bitcast=True) & -2).to(tl.float32, bitcast=True)


@triton.jit
def _compute_group_mean(
    pivot: tl.tensor, pivot_offset: tl.tensor, add: tl.tensor, PER_GROUP: tl.constexpr, BLOCK_G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the group's mean in float64, and each channel's mean minus it."""
    channel_mean = pivot.to(tl.float64) + pivot_offset.to(tl.float64) + add.to(tl.float64)
    mean = _average_groups(channel_mean, PER_GROUP, BLOCK_G)
    return mean, (channel_mean - mean).to(tl.float32)


@triton.jit(do_not_specialize=["splits", "threshold"], do_not_specialize_on_alignment=["seed"])
def tangent_kernel(
    x: tl.tensor, x_dot: tl.tensor, y: tl.tensor, y_dot: tl.tensor, pointers: tl.tuple, strides: tl.tuple,
    dots: tl.tuple, dot_strides: tl.tuple, seed: tl.tensor, stats: tl.tensor,
    partials: tl.tensor, dot_partials: tl.tensor, positions: tl.tensor, span: tl.tensor, splits: tl.tensor,
    threshold: tl.tensor, keep_scale: tl.tensor, eps: tl.tensor,
    C: tl.constexpr, PER_GROUP: tl.constexpr, CHANNELS_LAST: tl.constexpr, SILU: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_P: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    region = _get_region(positions, span, splits, C, WIDTH, BLOCK_C)
    sample, channel, channel_mask, split, begin, end = region
    last = begin + (end - 1 - begin) // BLOCK_P * BLOCK_P
    start = last if STEP == "apply" else begin
    tile = _load_tile(x, region, start, end, positions, C, CHANNELS_LAST, BLOCK_P)
    tile_dot = _load_tile(x_dot, region, start, end, positions, C, CHANNELS_LAST, BLOCK_P)
    parameters = _load_parameters(pointers, strides, region)
    weight_dot, bias_dot, add_dot, scale_dot, shift_dot = _load_parameters(dots, dot_strides, region, 0.0)
    seed_value = tl.load(seed) if seed is not None else 0

    first_tile = tile if STEP == "both" else _load_tile(x, region, 0, positions, positions, C, CHANNELS_LAST, BLOCK_P)
    first_tile_dot = (
        tile_dot if STEP == "both" else _load_tile(x_dot, region, 0, positions, positions, C, CHANNELS_LAST, BLOCK_P)
    )
    pivot, pivot_dot = _compute_pivot(first_tile, positions), _compute_pivot(first_tile_dot, positions)
    first_moment = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    second_moment, first_dot, products = first_moment, first_moment, first_moment
    if STEP != "apply":
        for first in range(begin, end, BLOCK_P):
            _position, _offsets, mask = _get_tile_offsets(region, first, end, positions, C, CHANNELS_LAST, BLOCK_P)
            centred = tl.where(mask, tile.to(tl.float32) - pivot[None, :], 0.0)
            centred_dot = tl.where(mask, tile_dot.to(tl.float32) - pivot_dot[None, :], 0.0)
            next_first = tl.minimum(first + BLOCK_P, last)
            tile = _load_tile(x, region, next_first, end, positions, C, CHANNELS_LAST, BLOCK_P)
            tile_dot = _load_tile(x_dot, region, next_first, end, positions, C, CHANNELS_LAST, BLOCK_P)
            first_moment += centred
            second_moment += centred * centred
            first_dot += centred_dot
            products += centred * centred_dot
    pivot_offset = _reduce_splits(tl.sum(first_moment, 0), partials, region, splits, 0, C, STEP) / positions
    variance = (
        _reduce_splits(tl.sum(second_moment, 0), partials, region, splits, 1, C, STEP) / positions
        - pivot_offset * pivot_offset
    )
    pivot_offset_dot = _reduce_splits(tl.sum(first_dot, 0), dot_partials, region, splits, 0, C, STEP) / positions
    covariance = (
        _reduce_splits(tl.sum(products, 0), dot_partials, region, splits, 1, C, STEP) / positions
        - pivot_offset * pivot_offset_dot
    )
    if STEP != "sum":
        weight, bias, add, scale, _shift = parameters
        mean, mean_offset = _compute_group_mean(pivot, pivot_offset, add, PER_GROUP, BLOCK_G)
        mean_dot, mean_offset_dot = _compute_group_mean(pivot_dot, pivot_offset_dot, add_dot, PER_GROUP, BLOCK_G)
        rstd = tl.rsqrt(tl.abs(_average_groups(variance + mean_offset * mean_offset, PER_GROUP, BLOCK_G)) + eps)
        stats += 2 * (sample * (C // PER_GROUP) + channel // PER_GROUP)
        is_writer = channel_mask & (channel % PER_GROUP + split == 0)
        tl.store(stats, mean, is_writer)
        tl.store(stats + 1, rstd.to(tl.float64), is_writer)

        centre, gain, offset, error = _compute_affine(mean, rstd, parameters)
        centre_dot, _gain, _offset, error_dot = _compute_affine(
            mean_dot, rstd, (weight, bias, add_dot, scale, shift_dot)
        )
        std_dot = _average_groups(covariance + mean_offset * mean_offset_dot, PER_GROUP, BLOCK_G) * rstd
        gain_dot = (weight_dot * (1 + scale) + weight * scale_dot - gain * std_dot) * rstd
        offset_dot = bias_dot * (1 + scale) + bias * scale_dot + shift_dot - error * gain_dot - error_dot * gain
        for distance in range(0, end - begin, BLOCK_P):
            position, offsets, mask = _get_tile_offsets(
                region, last - distance, end, positions, C, CHANNELS_LAST, BLOCK_P
            )
            centred, centred_dot = tile.to(tl.float32) - centre, tile_dot.to(tl.float32) - centre_dot
            tile = _load_previous(x, region, last - distance, positions, C, CHANNELS_LAST, BLOCK_P)
            tile_dot = _load_previous(x_dot, region, last - distance, positions, C, CHANNELS_LAST, BLOCK_P)
            z = centred * gain[None, :] + offset
            z_dot = centred_dot * gain[None, :] + (centred * gain_dot[None, :] + offset_dot[None, :])
            if SILU:
                s = _sigmoid(z)
                z_dot *= s + s * (z - z * s)
                z *= s
            if seed is not None:  # the compiler merges the two hashes
                z = _apply_dropout(z, position, seed_value, sample * C + channel, threshold, keep_scale)
                z_dot = _apply_dropout(z_dot, position, seed_value, sample * C + channel, threshold, keep_scale)
            store_rounded(y + offsets, z, mask)
            store_rounded(y_dot + offsets, z_dot, mask)


def group_norm_tangent(
    settings: GroupNormSettings,
    x: Tensor,
    parameters: Tensors,
    stats: Tensor,
    y: Tensor,
    tangents: Tensors,
    y_dot: Tensor,
) -> None:
    s, (*pointers, seed), (x_dot, *dots) = settings, parameters, tangents
    if x_dot is None:  # only in the first block, if only the time has a tangent
        x_dot = y_dot.new_zeros(y_dot.numel())
    config = LAUNCHES["group_norm.tangent"]
    p = make_plan(s.batch, s.channels, s.positions, s.groups, s.channels_last, x.element_size(), x.device, **config)
    partials = stats.new_empty((2, s.batch, 3, p.splits, s.channels), dtype=float32) if p.splits > 1 else (None, None)
    for step in ("sum", "apply") if p.splits > 1 else ("both",):
        tangent_kernel[(s.batch * p.splits * (s.channels // p.width),)](
            x, x_dot, y, y_dot, tuple(pointers), _get_parameter_strides(*pointers),
            tuple(dots), _get_parameter_strides(*dots), seed, stats, *partials,
            s.positions, p.span, p.splits, s.drop_threshold, s.keep_scale, s.eps,
            s.channels, s.channels // s.groups, s.channels_last, s.silu,
            p.width, p.block_channels, p.block_groups, p.block_positions, step,
            num_warps=p.warps, enable_fp_fusion=True,
        )  # fmt: skip
