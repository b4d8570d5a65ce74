"""The all-pairs kernel for large sets. Each program holds one tile of points and streams one split of a set.

Distances and W z, where W holds the kernel's derivatives, are matrix products. In float32 each is three float16
products, and the kernel also accumulates an estimate of its rounding errors, in units of 2⁻²³. With `EXACT` it runs in
float64.
"""

import triton
import triton.language as tl

from diffperf.kernels.large_sets_math import compute_tile_terms
from diffperf.kernels.large_sets_pack import floor_power_of_2, map_packed_rows, split_float16

# Outputs per point: Σ k, Σ W, and in float32 also Σ |W| ‖z‖², the error variances of Σ k and of the gradient, and the
# duplicate count.
SUM_COUNT = tl.constexpr(6)
DIFFERENCE_STEP = tl.constexpr(8)  # up to this dimension, all distances are computed from differences

# Thresholds on the ratio of a pair's squared norms to its squared distance, above which:
NEAR_RATIO, FLOAT64_NEAR_RATIO = tl.constexpr(64), tl.constexpr(1024)  # q is recomputed from differences
DUPLICATE_RATIO = tl.constexpr(2.0**36)  # the float32 rounding errors are correlated
VERY_NEAR_RATIO = tl.constexpr(2.0**40)  # the two terms of its gradient cancel too much even for float64


@triton.jit
def _load_parts(
    high: tl.tensor, low: tl.tensor, offsets: tl.tensor, EXACT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    first = tl.load(high + offsets)
    second = first
    if not EXACT:
        second = tl.load(low + offsets)
    return first, second


@triton.jit
def _compute_dot(
    a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor, EXACT: tl.constexpr
) -> tl.tensor:
    """Multiply two split operands. Tensor cores truncate, so the small terms come first, and sums stay short."""
    if EXACT:
        product = tl.dot(a_high, b_high, out_dtype=tl.float64)
    else:
        product = tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))
    return product


@triton.jit
def _sum_squared_differences(
    own: tl.tensor, other: tl.tensor, count: tl.tensor, d: tl.tensor, like: tl.tensor
) -> tl.tensor:
    """Return the squared distances between points of `pooled`, from coordinate differences."""
    q = tl.zeros_like(like)
    for first in range(0, d, DIFFERENCE_STEP):
        part = tl.zeros_like(like)
        for _ in range(first, tl.minimum(first + DIFFERENCE_STEP, d)):
            difference = tl.load(own).to(like.dtype)[:, None] - tl.load(other).to(like.dtype)[None, :]
            part += difference * difference
            own, other = own + count, other + count
        q += part
    return q


@triton.jit
def _compute_masked_terms(
    q: tl.tensor, norms: tl.tensor, row: tl.tensor, column: tl.tensor, end: tl.tensor, points: tl.tuple,
    kernel: tl.tuple, KERNEL: tl.constexpr, UNBIASED: tl.constexpr, SCALES: tl.constexpr, EXACT: tl.constexpr,
    USE_DIFFERENCES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return `compute_tile_terms` with near pairs recomputed from differences, then q and the duplicate counts."""
    pooled, m, n, d, y_start = points
    own, is_point = map_packed_rows(row, m, n, y_start)
    mask, is_other = (column < end)[None, :], row[:, None] != column[None, :]
    q_error = q
    if not USE_DIFFERENCES:
        q, q_error = tl.where(is_other, q, 0.0), norms
        near = mask & is_other & is_point[:, None] & (q * (FLOAT64_NEAR_RATIO if EXACT else NEAR_RATIO) <= norms)
        if tl.max(near.to(tl.int32)) > 0:
            own_pointers = pooled + own
            other, _is_other_point = map_packed_rows(column, m, n, y_start)
            q = tl.where(near, _sum_squared_differences(own_pointers, pooled + other, m + n, d, q), q)
            q_error = tl.where(near, 4 * q, q_error)
    duplicates = tl.sum((mask & is_other & (q * DUPLICATE_RATIO <= norms)).to(tl.int32), 1)
    derivatives, values, value_variance, grad_variance = compute_tile_terms(
        q, q_error, norms, mask, is_other, kernel, KERNEL, UNBIASED, SCALES, EXACT, False
    )
    return derivatives, values, value_variance, grad_variance, q, duplicates


@triton.jit
def _add_wz_from_differences(
    own: tl.tensor, other: tl.tensor, count: tl.tensor, d: tl.tensor, derivatives: tl.tensor, wz_sums: tl.tensor
) -> None:
    for k in range(0, d):
        difference = tl.load(other).to(tl.float64)[None, :] - tl.load(own).to(tl.float64)[:, None]
        wz = tl.load(wz_sums + k) + tl.sum(derivatives * difference, 1)
        tl.debug_barrier()  # several threads hold each row
        tl.store(wz_sums + k, wz)
        own, other = own + count, other + count
    tl.debug_barrier()


@triton.jit(do_not_specialize=["scale_stride", "m", "n", "d", "tiles", "splits"])
def pairs_kernel(
    pooled: tl.tensor, high: tl.tensor, low: tl.tensor, units: tl.tensor, norms: tl.tensor, needs_float64: tl.tensor,
    scales: tl.tensor, scale_stride: tl.tensor, sums: tl.tensor, wz_sums: tl.tensor,
    m: tl.tensor, n: tl.tensor, d: tl.tensor, y_start: tl.tensor, size: tl.tensor, depth: tl.tensor,
    first_row: tl.tensor, tiles: tl.tensor, splits: tl.tensor, c: tl.float64, eps: tl.float64,
    KERNEL: tl.constexpr, UNBIASED: tl.constexpr, SCALES: tl.constexpr, GRADIENT: tl.constexpr, EXACT: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr, ONE_STEP: tl.constexpr, USE_DIFFERENCES: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` is (G, 2 splits, SUM_COUNT, size) and `wz_sums` (G, 2 splits, size, depth), with x's splits first."""
    part, job = tl.program_id(0) % (2 * splits), tl.program_id(0) // (2 * splits)
    group = (job // tiles).to(tl.int64)
    if EXACT:  # noqa: SIM102 (the compiler drops only a branch whose whole condition is constant)
        if tl.load(needs_float64 + group) == 0:
            return
    REAL: tl.constexpr = norms.dtype.element_ty
    RATIO: tl.constexpr = DUPLICATE_RATIO if USE_DIFFERENCES else NEAR_RATIO
    lane, k = tl.arange(0, TILE), tl.arange(0, STEP)[None, :]
    row = first_row + job % tiles * TILE + lane
    start, count = part // splits * y_start, tl.where(part < splits, m, n)
    span = tl.cdiv(tl.cdiv(count, TILE), splits) * TILE
    begin = start + part % splits * span
    end = tl.minimum(begin + span, start + count)

    pooled += group * d * (m + n)
    scales += group * scale_stride
    norms += group * size
    high += group * size * depth
    point, _is_point = map_packed_rows(row, m, n, y_start)
    own_norms, own_offsets = tl.load(norms + row), row.to(tl.int64)[:, None] * depth + k
    if not EXACT:
        low += group * size * depth
        units += group * size
        own_units = tl.load(units + row)
        c, eps = (tl.full([], 0, tl.float64) + c).to(tl.float32), (tl.full([], 0, tl.float64) + eps).to(tl.float32)
    if ONE_STEP:
        own_high, own_low = _load_parts(high, low, own_offsets, EXACT)
    if GRADIENT:
        wz_sums += (group * 2 * splits + part) * size * depth
        wz = tl.zeros([TILE, STEP], REAL)
        if not ONE_STEP:
            for first in range(0, depth, STEP):
                tl.store(wz_sums + own_offsets + first, wz)
            tl.debug_barrier()
    value_sum, derivative_sum = tl.zeros([TILE], tl.float64), tl.zeros([TILE], tl.float64)
    weighted_norms, value_error, grad_error = tl.zeros([TILE], REAL), 0 * own_norms, tl.zeros([TILE], REAL)
    duplicates = tl.zeros([TILE], tl.int32)
    points, kernel = (pooled, m, n, d, y_start), (scales, c, eps)

    for first_column in range(begin, end, TILE):
        column = tl.multiple_of(first_column, TILE) + lane
        other_point, _is_other_point = map_packed_rows(column, m, n, y_start)
        other_offsets = column.to(tl.int64)[:, None] * depth + k
        other_norms = tl.load(norms + column)[None, :]
        both_norms = own_norms[:, None] + other_norms
        if not EXACT:
            other_units = tl.load(units + column)[None, :]
        if ONE_STEP:
            other_high, other_low = _load_parts(high, low, other_offsets, EXACT)

        if USE_DIFFERENCES:
            q = _sum_squared_differences(pooled + point, pooled + other_point, m + n, d, both_norms)
        else:
            if ONE_STEP:
                products = _compute_dot(own_high, own_low, tl.trans(other_high), tl.trans(other_low), EXACT)
            else:
                products = tl.zeros([TILE, TILE], REAL)
                for first in range(0, depth, STEP):
                    a_high, a_low = _load_parts(high, low, own_offsets + first, EXACT)
                    b_high, b_low = _load_parts(high, low, other_offsets + first, EXACT)
                    # The compiler would fold a sum into the tensor core accumulator, but not a difference.
                    products -= _compute_dot(a_high, a_low, tl.trans(b_high), tl.trans(b_low), EXACT)
                products = -products
            q = both_norms - (2 * products if EXACT else products * other_units * (2 * own_units)[:, None])

        if EXACT:
            derivatives, values, value_variance, grad_variance, q, found = _compute_masked_terms(
                q, both_norms, row, column, end, points, kernel, KERNEL, UNBIASED, SCALES, EXACT, USE_DIFFERENCES
            )
        else:
            is_unmasked = tl.min(q * RATIO - both_norms) > (2 * eps + 1e-30) * RATIO
            if is_unmasked & (first_column + TILE <= end):
                derivatives, values, value_variance, grad_variance = compute_tile_terms(
                    q,
                    q if USE_DIFFERENCES else both_norms,
                    both_norms,
                    None,
                    None,
                    kernel,
                    KERNEL,
                    UNBIASED,
                    SCALES,
                    EXACT,
                    True,
                )
            else:
                derivatives, values, value_variance, grad_variance, _q, found = _compute_masked_terms(
                    q, both_norms, row, column, end, points, kernel, KERNEL, UNBIASED, SCALES, EXACT, USE_DIFFERENCES
                )
                duplicates += found
            value_error += value_variance
        value_sum += values.to(tl.float64)

        if GRADIENT:
            if EXACT:
                very_near = q * VERY_NEAR_RATIO < both_norms
                if tl.max((very_near & (derivatives != 0)).to(tl.int32)) > 0:
                    direct, first_wz_sums = tl.where(very_near, derivatives, 0.0), wz_sums + row.to(tl.int64) * depth
                    _add_wz_from_differences(pooled + point, pooled + other_point, m + n, d, direct, first_wz_sums)
                derivatives = tl.where(very_near, 0.0, derivatives)
                weights_high, weights_low = derivatives, derivatives
            else:
                weighted_norms += tl.sum(tl.abs(derivatives) * other_norms, 1)
                grad_error += grad_variance
                weights = derivatives * other_units
                weight_units = floor_power_of_2(tl.maximum(tl.max(tl.abs(weights), 1), 2.0**-100)) * 2.0**-14
                inverses = (0x7F000000 - weight_units.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
                weights_high, weights_low = split_float16(weights * inverses[:, None])
            derivative_sum += tl.sum(derivatives, 1).to(tl.float64)
            if ONE_STEP:
                wz += _compute_dot(weights_high, weights_low, other_high, other_low, EXACT) * weight_units[:, None]
            else:
                for first in range(0, depth, STEP):
                    z_high, z_low = _load_parts(high, low, other_offsets + first, EXACT)
                    change = _compute_dot(weights_high, weights_low, z_high, z_low, EXACT)
                    if not EXACT:
                        change *= weight_units[:, None]
                    tl.store(wz_sums + own_offsets + first, tl.load(wz_sums + own_offsets + first) + change)
                tl.debug_barrier()

    if GRADIENT and ONE_STEP:
        tl.store(wz_sums + own_offsets, wz)
    sums += (group * 2 * splits + part) * SUM_COUNT * size + row
    tl.store(sums, value_sum)
    tl.store(sums + size, derivative_sum)
    if not EXACT:
        tl.store(sums + 2 * size, weighted_norms.to(tl.float64))
        tl.store(sums + 3 * size, value_error.to(tl.float64))
        tl.store(sums + 4 * size, grad_error.to(tl.float64))
        tl.store(sums + 5 * size, duplicates.to(tl.float64))
