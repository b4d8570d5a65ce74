"""The MMD's forward pass in two launches: sums over D for tiles of pairs, then their assembly for each group."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from diffperf.backends.interface import PAIR_TILE, MmdOptions, MmdShape
from diffperf.backends.splitting import ceil_div, split_for_gpu
from diffperf.kernels.common import get_row_stride, load_coefficient, next_power_of_2
from diffperf.kernels.launches import LAUNCHES
from diffperf.kernels.mmd_assemble import assemble_loss
from diffperf.kernels.mmd_math import HEADER_SIZE, TILE, compute_flow_map, compute_time_weight, load_particles
from diffperf.reference.mmd import KERNELS, get_kernel_constant
from diffperf.reference.schedules import PARAMETERIZATIONS, SCHEDULES


@triton.jit
def _sum_tile(
    data: tl.tuple, flow_map: tl.tuple, shape: tl.tuple, sums: tl.tensor,
    first_i: tl.tensor, first_j: tl.tensor, begin: tl.tensor, end: tl.tensor,
    IMM: tl.constexpr, REAL: tl.constexpr, ONE_TILE: tl.constexpr, THREADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile of the three sum matrices. Each thread first reduces its own WIDTH adjacent columns."""
    i, j = first_i + tl.arange(0, TILE), first_j + tl.arange(0, TILE)
    xx = tl.zeros([TILE, TILE, THREADS], REAL)
    yy, xy = xx, xx
    y_magnitudes = tl.zeros([TILE, THREADS], REAL)
    e_magnitudes = y_magnitudes
    for first in range(begin, end, THREADS * WIDTH):
        column = first + tl.arange(0, THREADS * WIDTH)[None, :]
        y_i, other_i, y_magnitude, e_magnitude = load_particles(
            data, flow_map, shape, i[:, None], column, column < end, IMM, REAL
        )
        if ONE_TILE:
            y_j, other_j = y_i, other_i
        else:
            y_j, other_j, _y_j, _e_j = load_particles(
                data, flow_map, shape, j[:, None], column, column < end, IMM, REAL
            )
        y_i, other_i = y_i.reshape(TILE, 1, THREADS, WIDTH), other_i.reshape(TILE, 1, THREADS, WIDTH)
        y_j, other_j = y_j.reshape(1, TILE, THREADS, WIDTH), other_j.reshape(1, TILE, THREADS, WIDTH)
        c = y_i - y_j
        yy += tl.sum(c * c, 3)
        if tl.float64 == REAL:
            xx += tl.sum((other_i - other_j) * (other_i - other_j), 3)
            xy += tl.sum((other_i - y_j) * (other_i - y_j), 3)
        else:
            xx += tl.sum(other_i * other_j, 3)
            xy += tl.sum(c * other_i, 3)
            if IMM:
                y_magnitudes += tl.sum(y_magnitude.reshape(TILE, THREADS, WIDTH), 2)
                e_magnitudes += tl.sum(e_magnitude.reshape(TILE, THREADS, WIDTH), 2)

    _group, m, n, _d = shape
    i, j, points = i[:, None], j[None, :], tl.maximum(m, n).to(tl.int64)
    total_yy, total_xy = tl.sum(yy, 2), tl.sum(xy, 2)
    if IMM and tl.float32 == REAL:
        total_yy = tl.where(i == j, tl.sum(y_magnitudes, 1)[:, None], total_yy)
        total_xy = tl.where(i == j, tl.sum(e_magnitudes, 1)[:, None], total_xy)
    out, exists = sums + i * points + j, (i < points) & (j < points)
    tl.store(out, tl.sum(xx, 2).to(tl.float64), exists)
    tl.store(out + points * points, total_yy.to(tl.float64), exists)
    tl.store(out + 2 * points * points, total_xy.to(tl.float64), exists)


@triton.jit
def _load_flow_map(
    coefficients: tl.tuple, strides: tl.tuple, group: tl.tensor, sigma_data: tl.tensor,
    IMM: tl.constexpr, SCHEDULE: tl.constexpr, PARAMETERIZATION: tl.constexpr, TANGENT: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the result of `compute_flow_map` for `group`, or zeros for explicit sets."""
    if IMM:
        t_pointer, r_pointer, s_pointer = coefficients
        t_stride, r_stride, s_stride = strides
        t, r = tl.load(t_pointer + group * t_stride), tl.load(r_pointer + group * r_stride)
        s = tl.load(s_pointer + group * s_stride)
        flow_map, student_out = compute_flow_map(t, r, s, sigma_data, SCHEDULE, PARAMETERIZATION, TANGENT)
    else:
        zero = tl.zeros([], tl.float64)
        flow_map, student_out = (zero, zero, zero, zero, zero, zero, zero, zero), zero
    return flow_map, student_out


@triton.jit(do_not_specialize=["m", "n", "splits", "tiles"])
def sums_kernel(
    data: tl.tuple, coefficients: tl.tuple, strides: tl.tuple, sums: tl.tensor,
    m: tl.tensor, n: tl.tensor, d: tl.tensor, columns: tl.tensor, splits: tl.tensor, tiles: tl.tensor,
    sigma_data: tl.float64, IMM: tl.constexpr, SCHEDULE: tl.constexpr, PARAMETERIZATION: tl.constexpr,
    TANGENT: tl.constexpr, EXACT: tl.constexpr, ONE_TILE: tl.constexpr, THREADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    tile, job = tl.program_id(0) % (tiles * tiles), (tl.program_id(0) // (tiles * tiles)).to(tl.int64)
    group, begin, points = job // splits, job % splits * columns, tl.maximum(m, n)
    flow_map, _student_out = _load_flow_map(
        coefficients, strides, group, sigma_data, IMM, SCHEDULE, PARAMETERIZATION, TANGENT
    )
    _sum_tile(
        data, flow_map, (group, m, n, d), sums + job * 3 * points * points, tile // tiles * TILE, tile % tiles * TILE,
        begin, tl.minimum(begin + columns, d), IMM, tl.float64 if EXACT else tl.float32, ONE_TILE, THREADS, WIDTH,
    )  # fmt: skip


@triton.jit
def _add_splits(sums: tl.tensor, count: tl.tensor, splits: tl.tensor) -> None:
    """Sum over the splits, and store the totals in split 0."""
    for first in range(0, count, 64):
        entry, total = first + tl.arange(0, 64), tl.zeros([16, 64], tl.float64)
        for first_split in range(0, splits, 16):
            split = first_split + tl.arange(0, 16)[:, None]
            total += tl.load(
                sums + split * count + entry[None, :], (split < splits) & (entry < count)[None, :], other=0.0
            )
        tl.store(sums + entry, tl.sum(total, 0), entry < count)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["m", "n", "d", "splits"])
def finish_kernel(
    data: tl.tuple, coefficients: tl.tuple, strides: tl.tuple, sums: tl.tensor,
    state: tl.tensor, loss: tl.tensor, terms: tl.tensor, m: tl.tensor, n: tl.tensor, d: tl.tensor, splits: tl.tensor,
    c: tl.float64, eps: tl.float64, sigma_data: tl.float64, a: tl.float64, exp_minus_b: tl.float64,
    bandwidth: tl.float64, IMM: tl.constexpr, SCHEDULE: tl.constexpr, PARAMETERIZATION: tl.constexpr,
    TANGENT: tl.constexpr, KERNEL: tl.constexpr, CONSTANT: tl.constexpr, UNBIASED: tl.constexpr, EXACT: tl.constexpr,
    SIDE: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    group, points = tl.program_id(0).to(tl.int64), tl.maximum(m, n).to(tl.int64)
    sums += group * splits * 3 * points * points
    state += group * (4 * points * points + HEADER_SIZE)
    if splits > 1:
        _add_splits(sums, 3 * points * points, splits)

    flow_map, student_out = _load_flow_map(
        coefficients, strides, group, sigma_data, IMM, SCHEDULE, PARAMETERIZATION, TANGENT
    )
    if IMM:
        t_pointer, _r_pointer, _s_pointer = coefficients
        t_stride, _r_stride, _s_stride = strides
        t = load_coefficient(t_pointer, group, t_stride)
        is_active = student_out != 0
        scale = tl.where(is_active, 1 / (tl.abs(student_out) * d * bandwidth), 0.0)
        weight = tl.where(is_active, compute_time_weight(t, a, exp_minus_b, SCHEDULE), 0.0)
        outer = weight * student_out
    else:
        (scale_pointer,) = coefficients
        (scale_stride,) = strides
        scale, weight = load_coefficient(scale_pointer, group, scale_stride), tl.full([], 1, tl.float64)
        outer = weight
    for k in tl.static_range(1, HEADER_SIZE):
        tl.store(state + k, flow_map[k - 1])

    mmd, xx, yy, xy, accurate = assemble_loss(
        sums, state + HEADER_SIZE, m, n, scale, outer, c, eps, KERNEL, UNBIASED, EXACT, SIDE
    )
    if EXACT:
        tl.store(state, 1.0)
    else:
        tl.store(state, tl.where(accurate, 0.0, 1.0))
        if not accurate:
            shape = (group, m, n, d)
            tl.debug_barrier()
            for i in range(0, points, TILE):
                for j in range(0, points, TILE):
                    _sum_tile(data, flow_map, shape, sums, i, j, 0, d, IMM, tl.float64, SIDE <= TILE, THREADS, 1)
            tl.debug_barrier()
            mmd, xx, yy, xy, _ = assemble_loss(
                sums, state + HEADER_SIZE, m, n, scale, outer, c, eps, KERNEL, UNBIASED, True, SIDE
            )

    tl.store(loss + group, (weight * mmd).to(loss.dtype.element_ty))
    if terms is not None:
        tl.store(terms + 3 * group, (xx + CONSTANT).to(terms.dtype.element_ty))
        tl.store(terms + 3 * group + 1, (yy + CONSTANT).to(terms.dtype.element_ty))
        tl.store(terms + 3 * group + 2, (xy + CONSTANT).to(terms.dtype.element_ty))


def mmd_forward(
    shape: MmdShape,
    data: Sequence[Tensor],
    coefficients: Sequence[Tensor],
    options: Sequence[float],
    state: Tensor,
    loss: Tensor,
    terms: Tensor | None,
) -> None:
    o, tiles = MmdOptions(*options), ceil_div(shape.points, PAIR_TILE)
    jobs = shape.groups * tiles * tiles
    columns, splits = split_for_gpu(shape.d, jobs, state.device)
    sums = state.new_empty(shape.groups * splits * 3 * shape.points**2)
    inputs = (tuple(data), tuple(coefficients), tuple(map(get_row_stride, coefficients)), sums)
    flow_map_options = (
        shape.imm,
        SCHEDULES[int(o.schedule)],
        PARAMETERIZATIONS[int(o.parameterization)],
        bool(o.tangent),
    )
    kernel = KERNELS[int(o.kernel)]

    config = LAUNCHES["mmd.sums"]
    warps, width = config["warps"], 1 if shape.exact else config["per_thread"]
    sums_kernel[(jobs * splits,)](
        *inputs, shape.m, shape.n, shape.d, columns, splits, tiles, o.sigma_data, *flow_map_options,
        shape.exact, tiles == 1, 32 * warps, width, num_warps=warps, enable_fp_fusion=True,
    )  # fmt: skip
    side, warps = min(max(next_power_of_2(shape.points), PAIR_TILE), 16), LAUNCHES["mmd.finish"]["warps"]
    finish_kernel[(shape.groups,)](
        *inputs, state, loss, terms, shape.m, shape.n, shape.d, splits,
        o.c, o.eps, o.sigma_data, o.a, math.exp(-o.b), o.bandwidth, *flow_map_options,
        kernel, get_kernel_constant(kernel), int(o.unbiased), shape.exact, side, 32 * warps,
        num_warps=warps, enable_fp_fusion=True,
    )  # fmt: skip
