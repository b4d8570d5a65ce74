"""The MMD's backward pass: each particle's gradient is a linear combination of its group's particles."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from diffperf.backends.interface import PAIR_TILE, MmdShape, Tensors
from diffperf.backends.splitting import ceil_div
from diffperf.kernels.common import get_row_stride, load_coefficient, store_rounded
from diffperf.kernels.launches import LAUNCHES
from diffperf.kernels.mmd_math import HEADER_SIZE, TILE, load_particles


@triton.jit
def _write_gradients(
    data: tl.tuple, shape: tl.tuple, state: tl.tensor, grad: tl.tensor,
    grad_x: tl.tensor, grad_y: tl.tensor, first_row: tl.tensor, first_column: tl.tensor,
    IMM: tl.constexpr, REAL: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    group, m, n, d = shape
    points = tl.maximum(m, n).to(tl.int64)
    flow_map = (
        tl.load(state + 1), tl.load(state + 2), tl.load(state + 3), tl.load(state + 4),
        tl.load(state + 5), tl.load(state + 6), tl.load(state + 7), tl.load(state + 8),
    )  # fmt: skip
    i, column = first_row + tl.arange(0, TILE)[:, None], first_column + tl.arange(0, BLOCK)[None, :]
    y_i, other_i, _y_i, _e_i = load_particles(data, flow_map, shape, i, column, column < d, IMM, REAL)
    grad_x_sum, grad_y_sum = tl.zeros([TILE, BLOCK], REAL), tl.zeros([TILE, BLOCK], REAL)
    for j in range(points):
        row = j + tl.zeros([1, 1], tl.int64)  # the interpreter cannot combine a scalar comparison with a mask
        y_j, other_j, _y_j, _e_j = load_particles(data, flow_map, shape, row, column, column < d, IMM, REAL)
        pair, exists = state + HEADER_SIZE + 4 * (i * points + j), i < points
        k0 = (tl.load(pair, exists, other=0.0) * grad).to(REAL)
        k1 = (tl.load(pair + 1, exists, other=0.0) * grad).to(REAL)
        k2 = (tl.load(pair + 2, exists, other=0.0) * grad).to(REAL)
        k3 = (tl.load(pair + 3, exists, other=0.0) * grad).to(REAL)
        if tl.float64 == REAL:
            grad_x_sum += k0 * (other_i - y_j) + k1 * (other_i - other_j)
            grad_y_sum += k2 * (y_i - y_j) + k3 * (y_i - other_j)
        else:
            # y_j is recomputed here, and a GPU may round it differently from the same particle's y_i.
            c = tl.where(i == j, 0.0, y_i - y_j)
            grad_x_sum += k0 * (c + other_i) + k1 * other_j
            grad_y_sum += k2 * c + k3 * other_j
    if grad_x is not None:
        store_rounded(grad_x + (group * m + i) * d + column, grad_x_sum, (i < m) & (column < d))
    if grad_y is not None:
        store_rounded(grad_y + (group * n + i) * d + column, grad_y_sum, (i < n) & (column < d))


@triton.jit(do_not_specialize=["grad_stride", "m", "n", "splits", "tiles"])
def backward_kernel(
    data: tl.tuple, state: tl.tensor, grad_loss: tl.tensor, grad_stride: tl.tensor,
    grad_x: tl.tensor, grad_y: tl.tensor, m: tl.tensor, n: tl.tensor, d: tl.tensor, splits: tl.tensor,
    tiles: tl.tensor, IMM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Reverse job order reuses the rows that the forward pass left in the cache.
    job = tl.num_programs(0) - 1 - tl.program_id(0)
    group, points = (job // tiles // splits).to(tl.int64), tl.maximum(m, n).to(tl.int64)
    row, column = job % tiles * TILE, (job // tiles % splits).to(tl.int64) * BLOCK
    state += group * (4 * points * points + HEADER_SIZE)
    shape, grad = (group, m, n, d), load_coefficient(grad_loss, group, grad_stride)
    if tl.load(state) == 0:
        _write_gradients(data, shape, state, grad, grad_x, grad_y, row, column, IMM, tl.float32, BLOCK)
    else:
        # Use quarter blocks, so that the rare float64 path does not determine the register count.
        for first in range(column, tl.minimum(column + BLOCK, d), BLOCK // 4):
            _write_gradients(data, shape, state, grad, grad_x, grad_y, row, first, IMM, tl.float64, BLOCK // 4)


def mmd_backward(shape: MmdShape, data: Sequence[Tensor], state: Tensor, grad_loss: Tensor, grads: Tensors) -> None:
    config = LAUNCHES["mmd.backward"]
    splits, tiles = ceil_div(shape.d, config["block"]), ceil_div(shape.points, PAIR_TILE)
    backward_kernel[(shape.groups * splits * tiles,)](
        tuple(data), state, grad_loss, get_row_stride(grad_loss), *grads, shape.m, shape.n, shape.d, splits, tiles,
        shape.imm, config["block"], num_warps=config["warps"], enable_fp_fusion=True,
    )  # fmt: skip
