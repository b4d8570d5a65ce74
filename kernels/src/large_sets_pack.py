"""Packs large sets for the tensor cores: centred, padded to whole tiles, and split into two float16 parts.

`pooled` is (G, d, m + n) and holds the raw points. The packed tensors have `size` rows per group, and those of y start
at `y_start`. A float32 point is (high + low) · unit, to 22 bits. In float64, `high` is the point itself.
"""

import triton
import triton.language as tl

ROWS = tl.constexpr(16)  # points that one program packs
WIDTH = tl.constexpr(64)  # coordinates in one step
SAMPLE_SIZE = tl.constexpr(32)  # points whose mean is the centre, which need only be near the true mean


@triton.jit
def map_packed_rows(row: tl.tensor, m: tl.tensor, n: tl.tensor, y_start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each packed row's index in `pooled`, and a mask of non-padding rows. Padding repeats the last point."""
    is_y = row >= y_start
    point, end = tl.where(is_y, row - y_start + m, row), tl.where(is_y, m + n, m)
    return tl.minimum(point, end - 1), point < end


@triton.jit
def floor_power_of_2(value: tl.tensor) -> tl.tensor:
    return (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def split_float16(value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = value.to(tl.float16)
    return high, (value - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _load_centred(
    pooled: tl.tensor, point: tl.tensor, k: tl.tensor, count: tl.tensor, d: tl.tensor, REAL: tl.constexpr
) -> tl.tensor:
    columns, sample = (
        pooled + k.to(tl.int64) * count,
        tl.arange(0, SAMPLE_SIZE).to(tl.int64)[:, None] * count // SAMPLE_SIZE,
    )
    centre = tl.sum(tl.load(columns + sample, k < d, other=0.0).to(REAL) / SAMPLE_SIZE, 0)
    return tl.load(columns + point[:, None], k < d, other=0.0).to(REAL) - centre[None, :]


@triton.jit(do_not_specialize=["m", "n", "d"])
def pack_kernel(
    pooled: tl.tensor, high: tl.tensor, low: tl.tensor, units: tl.tensor, norms: tl.tensor, needs_float64: tl.tensor,
    m: tl.tensor, n: tl.tensor, d: tl.tensor, y_start: tl.tensor, size: tl.tensor, depth: tl.tensor,
    EXACT: tl.constexpr,
) -> None:  # fmt: skip
    group = (tl.program_id(0) // (size // ROWS)).to(tl.int64)
    if EXACT:  # noqa: SIM102 (the compiler drops only a branch whose whole condition is constant)
        if tl.load(needs_float64 + group) == 0:
            return
    REAL: tl.constexpr = norms.dtype.element_ty
    row = tl.program_id(0) % (size // ROWS) * ROWS + tl.arange(0, ROWS)
    point, _is_point = map_packed_rows(row, m, n, y_start)
    offsets = group * size + row
    pooled += group * d * (m + n)
    squares = tl.zeros([ROWS, WIDTH], tl.float64)
    for first in range(0, depth, WIDTH):
        k = first + tl.arange(0, WIDTH)[None, :]
        z = _load_centred(pooled, point, k, m + n, d, REAL)
        squares += z.to(tl.float64) * z.to(tl.float64)
        if EXACT:
            tl.store(high + offsets[:, None] * depth + k, z, k < depth)
    norm = tl.sum(squares, 1)
    if not EXACT:
        # Outside this range the error estimate cannot be trusted, and NaN sends the group to float64.
        usable = (norm == 0) | ((norm * 2.0**60 > 1) & (norm < 2.0**60))
        norm = tl.where(usable, norm, float("nan")).to(tl.float32)
        unit = floor_power_of_2(tl.sqrt(tl.where(usable & (norm > 0), norm, 2.0**-60))) * 2.0**-14
        tl.store(units + offsets, unit)
        for first in range(0, depth, WIDTH):
            k = first + tl.arange(0, WIDTH)[None, :]
            z = tl.where(usable[:, None], _load_centred(pooled, point, k, m + n, d, REAL), 0.0)
            high_part, low_part = split_float16(tl.div_rn(z, tl.broadcast_to(unit[:, None], z.shape)))
            tl.store(high + offsets[:, None] * depth + k, high_part, k < depth)
            tl.store(low + offsets[:, None] * depth + k, low_part, k < depth)
    tl.store(norms + offsets, norm)
