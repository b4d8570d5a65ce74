"""The MMD of large sets on tensor cores.

Float32 data first gets a float32 pass. A group whose estimated error could exceed the documented tolerance is flagged
in `needs_float64`, and the same four kernels recompute it in float64. They return immediately for all other groups, so
the host never synchronises.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from diffperf.backends.interface import MmdOptions, Tensors
from diffperf.backends.splitting import ceil_div, get_multiprocessor_count
from diffperf.kernels.common import next_power_of_2
from diffperf.kernels.large_sets_pack import ROWS, WIDTH, map_packed_rows, pack_kernel
from diffperf.kernels.large_sets_pairs import DIFFERENCE_STEP, SUM_COUNT, pairs_kernel
from diffperf.kernels.launches import LAUNCHES
from diffperf.kernels.mmd_math import count_pairs
from diffperf.reference.mmd import KERNELS

# Per block of points: Σ k with x and with y; the error variances of the loss and of the gradient's random and
# correlated parts; the gradient's squared norm; and the maximum duplicate count.
TOTAL_COUNT = tl.constexpr(7)
BLOCKS = tl.constexpr(256)  # blocks per step of finish_kernel

# In units of 2⁻²³. The loss error is a single sample, so four standard deviations must fit in 1e-5. The gradient error
# is an average over many.
MAX_LOSS_STD = tl.constexpr(2.5e-6 * 2**23)
MAX_GRADIENT_STD = tl.constexpr(5e-5 * 2**23)
UNDERFLOW = tl.constexpr(1e-36)  # variance that one pair may lose to float32 underflow

MAX_RESIDENT_DIMENSION = 128  # up to here, a tile's gradient stays in registers


@triton.jit
def _sum_splits(sums: tl.tensor, splits: tl.tensor, size: tl.tensor, EXACT: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Add up the sums of `pairs_kernel` over the splits of one set. `lengths` is a bound on (Σ |W| ‖z‖)²."""
    zero = tl.zeros([ROWS], tl.float64)
    values, derivatives, lengths, value_error, grad_error, duplicates = zero, zero, zero, zero, zero, zero
    for _ in range(0, splits):
        derivative = tl.load(sums + size)
        values, derivatives = values + tl.load(sums), derivatives + derivative
        if not EXACT:
            lengths += tl.abs(derivative) * tl.load(sums + 2 * size)
            value_error += tl.load(sums + 3 * size)
            grad_error += tl.load(sums + 4 * size)
            duplicates += tl.load(sums + 5 * size)
        sums += size * SUM_COUNT
    return values, derivatives, lengths, value_error, grad_error, duplicates


@triton.jit(do_not_specialize=["m", "n", "d", "splits"])
def gather_kernel(
    high: tl.tensor, low: tl.tensor, units: tl.tensor, needs_float64: tl.tensor, sums: tl.tensor, wz_sums: tl.tensor,
    totals: tl.tensor, grad_x: tl.tensor, grad_y: tl.tensor,
    m: tl.tensor, n: tl.tensor, d: tl.tensor, y_start: tl.tensor, size: tl.tensor, depth: tl.tensor, splits: tl.tensor,
    UNBIASED: tl.constexpr, NEEDS_GRAD_X: tl.constexpr, NEEDS_GRAD_Y: tl.constexpr,
    EXACT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce over the splits for a block of points, and write their gradients."""
    blocks = size // ROWS
    group, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    if EXACT:  # noqa: SIM102 (the compiler drops only a branch whose whole condition is constant)
        if tl.load(needs_float64 + group) == 0:
            return
    row, is_y = block * ROWS + tl.arange(0, ROWS), block * ROWS >= y_start
    point, is_point = map_packed_rows(row, m, n, y_start)
    count_xx, count_yy, count_xy = count_pairs(m, n, UNBIASED)
    # The weights in the loss of a pair with a point of x, and with a point of y.
    x_weight, y_weight = 1 / tl.where(is_y, -count_xy, count_xx), 1 / tl.where(is_y, count_yy, -count_xy)
    x_values, x_derivatives, x_lengths, x_value_error, x_grad_error, x_duplicates = _sum_splits(
        sums + group * 2 * splits * SUM_COUNT * size + row, splits, size, EXACT
    )
    y_values, y_derivatives, y_lengths, y_value_error, y_grad_error, y_duplicates = _sum_splits(
        sums + (group * 2 + 1) * splits * SUM_COUNT * size + row, splits, size, EXACT
    )

    squares = tl.zeros([ROWS, WIDTH], tl.float64)
    if NEEDS_GRAD_X or NEEDS_GRAD_Y:
        needs_grad = is_point & tl.where(row >= y_start, NEEDS_GRAD_Y, NEEDS_GRAD_X).to(tl.int1)
        for first in range(0, d, WIDTH):
            k = first + tl.arange(0, WIDTH)[None, :]
            offsets, mask = row.to(tl.int64)[:, None] * depth + k, needs_grad[:, None] & (k < d)
            z = tl.load(high + group * size * depth + offsets, mask, other=0.0).to(tl.float64)
            if not EXACT:
                z += tl.load(low + group * size * depth + offsets, mask, other=0.0).to(tl.float64)
                z *= tl.load(units + group * size + row).to(tl.float64)[:, None]
            from_x, from_y = x_derivatives[:, None] * z, y_derivatives[:, None] * z
            for split in range(0, splits):
                part = group * 2 * splits + split
                from_x -= tl.load(wz_sums + part * size * depth + offsets, mask, other=0.0).to(tl.float64)
                from_y -= tl.load(wz_sums + (part + splits) * size * depth + offsets, mask, other=0.0).to(tl.float64)
            gradient = 4 * (x_weight * from_x + y_weight * from_y)
            squares += gradient * gradient
            if NEEDS_GRAD_X:
                tl.store(grad_x + (group * m + point)[:, None] * d + k, gradient, mask & (point < m)[:, None])
            if NEEDS_GRAD_Y:
                tl.store(grad_y + (group * n + point - m)[:, None] * d + k, gradient, mask & (point >= m)[:, None])

    totals += group * TOTAL_COUNT * blocks + block
    tl.store(totals, tl.sum(tl.where(is_point, x_values, 0.0)))
    tl.store(totals + blocks, tl.sum(tl.where(is_point, y_values, 0.0)))
    if not EXACT:
        # Errors are independent, except between duplicate points and between the two orders of a pair.
        duplicates, x_weight, y_weight = x_duplicates + y_duplicates + 1, x_weight * x_weight, y_weight * y_weight
        underflow = (x_weight * m + y_weight * n) * UNDERFLOW
        loss_variance = 2 * duplicates * duplicates * (x_weight * x_value_error + y_weight * y_value_error + underflow)
        # A distance from products is at least 1/64 of the norms, so its relative error is at most 8 units.
        random = 16 * 64 * (x_weight * x_grad_error + y_weight * y_grad_error + underflow)
        growth = (
            1 + tl.sqrt(tl.cdiv(tl.maximum(m, n), splits * TILE).to(tl.float64)) / 4
        )  # float32 accumulation over tiles
        coherent = 16 * growth * growth * (x_weight * x_lengths + y_weight * y_lengths)
        tl.store(totals + 2 * blocks, tl.sum(tl.where(is_point, loss_variance, 0.0)))
        tl.store(totals + 3 * blocks, tl.sum(tl.where(is_point, random, 0.0)))
        tl.store(totals + 4 * blocks, tl.sum(tl.where(is_point, coherent, 0.0)))
        tl.store(totals + 5 * blocks, tl.sum(squares))
        tl.store(totals + 6 * blocks, tl.max(tl.where(is_point, duplicates, 0.0)))


@triton.jit
def _reduce_blocks(totals: tl.tensor, count: tl.tensor, USE_MAX: tl.constexpr = False) -> tl.tensor:
    found = tl.zeros([BLOCKS], tl.float64)
    for first in range(0, count, BLOCKS):
        block = first + tl.arange(0, BLOCKS)
        values = tl.load(totals + block, block < count, other=0.0)
        found = tl.maximum(found, values) if USE_MAX else found + values
    return tl.max(found) if USE_MAX else tl.sum(found)


@triton.jit
def _is_accurate(totals: tl.tensor, blocks: tl.tensor, count: tl.tensor, duplicates: tl.tensor) -> tl.tensor:
    """Return whether the estimated error of one set's gradient is within MAX_GRADIENT_STD."""
    variance = duplicates * _reduce_blocks(totals + 3 * blocks, count) + _reduce_blocks(totals + 4 * blocks, count)
    max_variance = _reduce_blocks(totals + 5 * blocks, count) * MAX_GRADIENT_STD * MAX_GRADIENT_STD
    return variance / max_variance + 0 * max_variance < 1


@triton.jit(do_not_specialize=["m", "n"])
def finish_kernel(
    totals: tl.tensor, needs_float64: tl.tensor, means: tl.tensor,
    m: tl.tensor, n: tl.tensor, y_start: tl.tensor, size: tl.tensor,
    UNBIASED: tl.constexpr, NEEDS_GRAD_X: tl.constexpr, NEEDS_GRAD_Y: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """Write a group's means and, in the float32 pass, its `needs_float64` flag."""
    group, blocks, x_blocks = tl.program_id(0).to(tl.int64), size // ROWS, y_start // ROWS
    if EXACT:  # noqa: SIM102 (the compiler drops only a branch whose whole condition is constant)
        if tl.load(needs_float64 + group) == 0:
            return
    x_totals, y_blocks = totals + group * TOTAL_COUNT * blocks, blocks - x_blocks
    y_totals = x_totals + x_blocks
    count_xx, count_yy, count_xy = count_pairs(m, n, UNBIASED)
    xx, xy = _reduce_blocks(x_totals, x_blocks) / count_xx, _reduce_blocks(x_totals + blocks, x_blocks) / count_xy
    yx, yy = _reduce_blocks(y_totals, y_blocks) / count_xy, _reduce_blocks(y_totals + blocks, y_blocks) / count_yy
    loss = (xx - xy) + (yy - yx)
    means += 4 * group
    tl.store(means, loss)
    tl.store(means + 1, xx)
    tl.store(means + 2, yy)
    tl.store(means + 3, (xy + yx) / 2)
    if not EXACT:
        # Written so that NaN and infinity fail.
        accurate = tl.sqrt(_reduce_blocks(x_totals + 2 * blocks, blocks)) + 0 * loss < tl.abs(loss) * MAX_LOSS_STD
        duplicates = _reduce_blocks(x_totals + 6 * blocks, blocks, True)
        if NEEDS_GRAD_X:
            accurate &= _is_accurate(x_totals, blocks, x_blocks, duplicates)
        if NEEDS_GRAD_Y:
            accurate &= _is_accurate(y_totals, blocks, y_blocks, duplicates)
        tl.store(needs_float64 + group, tl.where(accurate, 0, 1))


def launch_pass(
    pooled: Tensor,
    m: int,
    scales: Tensor,
    o: MmdOptions,
    means: Tensor,
    derivatives: Tensors,
    needs_float64: Tensor,
    exact: bool,
) -> None:
    """Run the float32 pass, which writes `needs_float64`, or with `exact` recompute the flagged groups in float64."""
    (groups, d, count), config = pooled.shape, LAUNCHES["sets.float64" if exact else "sets.float32"]
    grad_x, grad_y = derivatives
    n, needs_grad_x, needs_grad_y = count - m, grad_x is not None, grad_y is not None
    one_step = not exact and d <= MAX_RESIDENT_DIMENSION
    tile, real = (32, torch.float64) if exact else (64, torch.float32)
    step = max(16, next_power_of_2(d) if one_step else min(tile, next_power_of_2(d)))
    y_start, depth = ceil_div(m, tile) * tile, ceil_div(d, step) * step
    size = y_start + ceil_div(n, tile) * tile
    splits = min(config["splits"], ceil_div(max(m, n), tile))
    if not one_step:  # each split costs memory for two gradients
        splits = min(splits, ceil_div(get_multiprocessor_count(pooled.device), groups * size // tile))

    high = pooled.new_empty((groups, size, depth), dtype=real if exact else torch.float16)
    low, units = (None, None) if exact else (torch.empty_like(high), pooled.new_empty((groups, size)))
    norms = pooled.new_empty((groups, size), dtype=real)
    sums = means.new_empty((groups, 2 * splits, SUM_COUNT.value, size))
    wz_sums = pooled.new_empty((groups, 2 * splits, size, depth), dtype=real) if needs_grad_x or needs_grad_y else None
    totals = means.new_empty((groups, TOTAL_COUNT.value, size // ROWS.value))
    shape, blocks, unbiased = (m, n, d, y_start, size, depth), (groups * size // ROWS.value,), int(o.unbiased)

    pack_kernel[blocks](pooled, high, low, units, norms, needs_float64, *shape, exact, enable_fp_fusion=True)
    row_ranges = (
        [(0, size, needs_grad_x)]
        if needs_grad_x == needs_grad_y
        else [(0, y_start, needs_grad_x), (y_start, size, needs_grad_y)]
    )
    for begin, end, gradient in row_ranges:
        tiles = (end - begin) // tile
        pairs_kernel[(groups * tiles * 2 * splits,)](
            pooled, high, low, units, norms, needs_float64, scales, scales.shape[1] * (len(scales) > 1), sums, wz_sums,
            *shape, begin, tiles, splits, o.c, o.eps, KERNELS[int(o.kernel)], unbiased, scales.shape[1], gradient,
            exact, tile, step, one_step, d <= DIFFERENCE_STEP.value,
            num_warps=config["warps"], num_stages=config["stages"], enable_fp_fusion=True,
        )  # fmt: skip
    gather_kernel[blocks](
        high, low, units, needs_float64, sums, wz_sums, totals, grad_x, grad_y, *shape, splits,
        unbiased, needs_grad_x, needs_grad_y, exact, tile, enable_fp_fusion=True,
    )  # fmt: skip
    finish_kernel[(groups,)](
        totals,
        needs_float64,
        means,
        m,
        n,
        y_start,
        size,
        unbiased,
        needs_grad_x,
        needs_grad_y,
        exact,
        enable_fp_fusion=True,
    )


def sets(
    shape: tuple[int, ...], x: Tensor, y: Tensor, scales: Tensor, count: int, stride: int, options: Sequence[float],
    means: Tensor, *derivatives: Tensor | None,
) -> None:  # fmt: skip
    pooled, needs_float64 = torch.cat([x.mT, y.mT], 2).contiguous(), x.new_ones(len(x), dtype=torch.int32)
    for exact in (True,) if x.dtype == torch.float64 else (False, True):
        launch_pass(pooled, x.shape[1], scales, MmdOptions(*options), means, derivatives, needs_float64, exact)


def scale_derivatives(groups: int, size: int, derivatives: Tensor, grad_loss: Tensor, gradient: Tensor) -> None:
    torch.mul(derivatives, grad_loss.reshape(-1, 1, 1), out=gradient)
