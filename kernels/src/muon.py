"""Muon's step. Each launch covers all matrices, of any shapes: a program looks up its tile in a job table.

Each Newton-Schulz iteration multiplies X by Z = a + b R + c R², where R = X Xᵀ. So only R ← Z R Z and Q ← Z Q are
iterated, and X is multiplied by Q once. These matrices are symmetric, and only their lower tiles are computed. The
scratch memory holds X with its shorter side first, and is zero-padded to whole tiles, so the products need no masks.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from diffperf.backends.interface import MuonMatrix, MuonStep
from diffperf.backends.splitting import ceil_div
from diffperf.reference import muon as reference

TILE, STEPS, NORM_BLOCK = tl.constexpr(64), tl.constexpr(32), tl.constexpr(256)
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
A, B, C = map(tl.constexpr, (reference.A, reference.B, reference.C))
UPDATE_RMS, MIN_NORM = tl.constexpr(reference.UPDATE_RMS), tl.constexpr(reference.MIN_NORM)
MIN_NORMAL = tl.constexpr(torch.finfo(torch.float32).tiny)

# Columns of the matrix table. The two offsets are in tiles of scratch memory, and the later columns are pointers.
ROWS, COLUMNS, X_OFFSET, SQUARE_OFFSET, WEIGHT, GRADIENT, MOMENTUM, FIELD_COUNT = map(tl.constexpr, range(8))


@triton.jit
def _accumulate_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return total + a · b, with float32 accuracy even if torch allows TF32."""
    if INTERPRETED:
        total = tl.dot(a, b, total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total, input_precision="tf32x3" if is_cuda() else "ieee")
    return total


@triton.jit
def _load_job(jobs: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's matrix index, and the row and column of its tile."""
    jobs += tl.program_id(0) * 3
    return tl.load(jobs), tl.load(jobs + 1), tl.load(jobs + 2)


@triton.jit
def _load_tile_counts(entry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the shorter and the longer side of the matrix, in tiles."""
    rows, columns = tl.load(entry + ROWS).to(tl.int32), tl.load(entry + COLUMNS).to(tl.int32)
    return (tl.minimum(rows, columns) + (TILE - 1)) // TILE, (tl.maximum(rows, columns) + (TILE - 1)) // TILE


@triton.jit
def _get_block_pointers(
    start: tl.tensor, width: tl.tensor, row: tl.tensor, column: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Return the pointers of a HEIGHT × WIDTH block of a scratch matrix that is `width` tiles wide."""
    start += row.to(tl.int64) * width * TILE + column
    return start + (tl.arange(0, HEIGHT)[:, None] * (width * TILE) + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _get_scratch_start(scratch: tl.tensor, field: tl.tensor) -> tl.tensor:
    return scratch + tl.load(field) * (TILE * TILE)


@triton.jit
def _load_pointer(field: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Every row of every matrix starts on a multiple of UNIT elements."""
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(tl.float32)), 4 * UNIT)


@triton.jit
def _get_weight_tile(
    entry: tl.tensor, row: tl.tensor, column: tl.tensor, UNIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the offsets and mask of a tile of the weight, and whether X is the weight's transpose."""
    rows, columns = tl.load(entry + ROWS).to(tl.int32), tl.load(entry + COLUMNS).to(tl.int32) // UNIT * UNIT
    row_index, column_index = row * TILE + tl.arange(0, TILE)[:, None], column * TILE + tl.arange(0, TILE)[None, :]
    return (
        row_index.to(tl.int64) * columns + column_index,
        (row_index < rows) & (column_index < columns),
        rows > columns,
    )


@triton.jit
def _store_symmetric(start: tl.tensor, side: tl.tensor, row: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    if row == column:  # The iteration would amplify asymmetric rounding to 100 times its other errors.
        tl.store(_get_block_pointers(start, side, row * TILE, row * TILE, TILE, TILE), (tile + tl.trans(tile)) * 0.5)
    else:
        tl.store(_get_block_pointers(start, side, row * TILE, column * TILE, TILE, TILE), tile)
        tl.store(_get_block_pointers(start, side, column * TILE, row * TILE, TILE, TILE), tl.trans(tile))


@triton.jit
def momentum_kernel(
    table: tl.tensor, jobs: tl.tensor, active: tl.tensor, x: tl.tensor, tile_norms: tl.tensor,
    divisor: tl.tensor, beta: tl.float64, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """Update the momentum and write X. `tile_norms` gets each tile's maximum magnitude, and its norm relative to it."""
    index, row, column = _load_job(jobs)
    if tl.load(active + index) != 0:
        entry, decay64 = table + index * FIELD_COUNT, tl.full([], beta, tl.float64)
        gain = 1 - decay64
        if divisor is not None:
            gain /= tl.load(divisor).to(tl.float64)
        offsets, mask, is_tall = _get_weight_tile(entry, row, column, UNIT)
        gradient = tl.load(_load_pointer(entry + GRADIENT, UNIT) + offsets, mask, other=0.0) * gain.to(tl.float32)
        momenta = _load_pointer(entry + MOMENTUM, UNIT) + offsets
        momentum = tl.load(momenta, mask, other=0.0) * decay64.to(tl.float32) + gradient
        momentum = tl.where(tl.abs(momentum) < MIN_NORMAL, 0.0, momentum)
        tl.store(momenta, momentum, mask)
        direction = momentum * decay64.to(tl.float32) + gradient

        start = _get_scratch_start(x, entry + X_OFFSET)
        _side, length = _load_tile_counts(entry)
        if is_tall:
            tl.store(_get_block_pointers(start, length, column * TILE, row * TILE, TILE, TILE), tl.trans(direction))
        else:
            tl.store(_get_block_pointers(start, length, row * TILE, column * TILE, TILE, TILE), direction)
        max_abs = tl.maximum(tl.max(tl.abs(direction)), MIN_NORM)
        root = 1 / tl.sqrt(max_abs)  # applied twice, as the inverse of a huge number is denormal
        direction = direction * root * root
        tl.store(tile_norms + 2 * tl.program_id(0), max_abs)
        tl.store(tile_norms + 2 * tl.program_id(0) + 1, tl.sqrt(tl.sum(direction * direction)))


@triton.jit
def finish_norm_kernel(table: tl.tensor, active: tl.tensor, tile_norms: tl.tensor, roots: tl.tensor) -> None:
    """Write 1 / sqrt(‖X‖) to `roots`. Unlike ‖X‖ itself, it is always within the float32 range."""
    index = tl.program_id(0)
    if tl.load(active + index) != 0:
        entry = table + index * FIELD_COUNT
        side, length = _load_tile_counts(entry)
        tile_norms += 2 * tl.load(entry + X_OFFSET)
        maxima, squares = tl.zeros([NORM_BLOCK], tl.float32), tl.zeros([NORM_BLOCK], tl.float32)
        for first in range(0, side * length, NORM_BLOCK):
            tile = first + tl.arange(0, NORM_BLOCK)
            maxima = tl.maximum(maxima, tl.load(tile_norms + 2 * tile, tile < side * length, other=0.0))
        root = 1 / tl.sqrt(tl.max(maxima))
        for first in range(0, side * length, NORM_BLOCK):
            tile = first + tl.arange(0, NORM_BLOCK)
            norms = tl.load(tile_norms + 2 * tile, tile < side * length, other=0.0) * root * root
            norms *= tl.load(tile_norms + 2 * tile + 1, tile < side * length, other=0.0)
            squares += norms * norms
        norm = tl.maximum(tl.sqrt(tl.sum(squares)), root * MIN_NORM * root)
        tl.store(roots + index, root / tl.sqrt(norm))


@triton.jit
def gram_kernel(
    table: tl.tensor, jobs: tl.tensor, active: tl.tensor, x: tl.tensor, roots: tl.tensor, gram: tl.tensor
) -> None:
    index, row, column = _load_job(jobs)
    if tl.load(active + index) != 0:
        entry, root = table + index * FIELD_COUNT, tl.load(roots + index)
        start = _get_scratch_start(x, entry + X_OFFSET)
        side, length = _load_tile_counts(entry)
        total = tl.zeros([TILE, TILE], tl.float32)
        for first in range(0, length * TILE, 4 * TILE):  # Partial sums limit the error that the iteration amplifies.
            chunk = tl.zeros([TILE, TILE], tl.float32)
            for step in range(first, tl.minimum(first + 4 * TILE, length * TILE), STEPS):
                left = tl.load(_get_block_pointers(start, length, row * TILE, step, TILE, STEPS)) * root * root
                right = tl.load(_get_block_pointers(start, length, column * TILE, step, TILE, STEPS)) * root * root
                chunk = _accumulate_dot(left, tl.trans(right), chunk)
            total += chunk
        _store_symmetric(_get_scratch_start(gram, entry + SQUARE_OFFSET), side, row, column, total)


@triton.jit
def square_kernel(
    table: tl.tensor, jobs: tl.tensor, active: tl.tensor, a: tl.tensor, b: tl.tensor, out: tl.tensor,
    IS_FACTOR: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply two symmetric matrices that commute. With IS_FACTOR both are R, and the result is Z."""
    index, row, column = _load_job(jobs)
    if tl.load(active + index) != 0:
        entry = table + index * FIELD_COUNT
        a, b = _get_scratch_start(a, entry + SQUARE_OFFSET), _get_scratch_start(b, entry + SQUARE_OFFSET)
        side, _length = _load_tile_counts(entry)
        total = tl.zeros([TILE, TILE], tl.float32)
        for step in range(0, side * TILE, STEPS):
            left = tl.load(_get_block_pointers(a, side, row * TILE, step, TILE, STEPS))
            total = _accumulate_dot(
                left, tl.trans(tl.load(_get_block_pointers(b, side, column * TILE, step, TILE, STEPS))), total
            )
        if IS_FACTOR:
            total = total * C + tl.load(_get_block_pointers(a, side, row * TILE, column * TILE, TILE, TILE)) * B
            row_index, column_index = (
                row * TILE + tl.arange(0, TILE)[:, None],
                column * TILE + tl.arange(0, TILE)[None, :],
            )
            total += tl.where(row_index == column_index, A, 0.0)
        _store_symmetric(_get_scratch_start(out, entry + SQUARE_OFFSET), side, row, column, total)


@triton.jit
def update_kernel(
    table: tl.tensor, jobs: tl.tensor, active: tl.tensor, x: tl.tensor, roots: tl.tensor, q: tl.tensor,
    lr: tl.tensor, weight_decay: tl.float64, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply Q by X, and update the weight."""
    index, row, column = _load_job(jobs)
    if tl.load(active + index) == 0:
        return
    entry = table + index * FIELD_COUNT
    is_tall = tl.load(entry + ROWS) > tl.load(entry + COLUMNS)
    side, length = _load_tile_counts(entry)
    total = tl.zeros([TILE, TILE], tl.float32)
    x, q, root = (
        _get_scratch_start(x, entry + X_OFFSET),
        _get_scratch_start(q, entry + SQUARE_OFFSET),
        tl.load(roots + index),
    )
    x_row, x_column = tl.where(is_tall, column, row) * TILE, tl.where(is_tall, row, column) * TILE
    for step in range(0, side * TILE, STEPS):
        right = (
            tl.load(_get_block_pointers(x, length, tl.full([], step, tl.int32), x_column, STEPS, TILE)) * root * root
        )
        total = _accumulate_dot(tl.load(_get_block_pointers(q, side, x_row, step, TILE, STEPS)), right, total)
    if is_tall:
        total = tl.trans(total)

    offsets, mask, is_tall = _get_weight_tile(entry, row, column, UNIT)
    weights = _load_pointer(entry + WEIGHT, UNIT) + offsets
    weight = tl.load(weights, mask)
    learning_rate, decay = tl.load(lr).to(tl.float32), tl.full([], weight_decay, tl.float64).to(tl.float32)
    longer = tl.maximum(tl.load(entry + ROWS), tl.load(entry + COLUMNS)).to(tl.float32)
    weight -= weight * (learning_rate * decay) + total * (learning_rate * UPDATE_RMS * tl.sqrt(longer))
    tl.store(weights, weight, mask)


class MuonPlan:
    """The matrix and job tables, which are copied to the device once. Calling the plan runs one step."""

    def __init__(self, matrices: Sequence[MuonMatrix]) -> None:
        table: list[list[int]] = [[]] * len(matrices)
        tiles: list[tuple[int, int, int]] = []
        lower_tiles, self._square_tiles, self._unit = [], 0, 4
        # The longest sums start first.
        for index in sorted(range(len(matrices)), key=lambda i: -max(matrices[i].weight.shape)):
            matrix = matrices[index]
            addresses = [tensor.data_ptr() for tensor in matrix]
            self._unit = math.gcd(self._unit, matrix.weight.shape[1], *(address // 4 for address in addresses))
            table[index] = [*matrix.weight.shape, len(tiles), self._square_tiles, *addresses]
            tile_rows, tile_columns = (ceil_div(size, TILE.value) for size in matrix.weight.shape)
            tiles += [(index, row, column) for row in range(tile_rows) for column in range(tile_columns)]
            lower_tiles += [
                (index, row, column) for row in range(min(tile_rows, tile_columns)) for column in range(row + 1)
            ]
            self._square_tiles += min(tile_rows, tile_columns) ** 2
        device = matrices[0].weight.device
        self._table = torch.tensor(table, dtype=torch.int64, device=device)
        self._tiles, self._lower = (torch.tensor(j, dtype=torch.int32, device=device) for j in (tiles, lower_tiles))

    def __call__(self, step: MuonStep) -> None:
        with torch.cuda.device_of(self._table):
            self._launch(step)

    def _make_active_mask(self, step: MuonStep) -> Tensor:
        """Return a flag per matrix, filled on the device, since a CUDA graph cannot copy from the host."""
        active = self._table.new_empty(len(self._table), dtype=torch.int32)
        active = active.fill_(1) if step.finite is None else active.copy_(step.finite)
        for index in step.unused:
            active[index].zero_()
        return active

    def _launch(self, step: MuonStep) -> None:
        def allocate(count: int) -> Tensor:
            return self._table.new_empty(count, dtype=torch.float32)

        def launch(kernel: triton.JITFunction, jobs: Tensor, *arguments: object) -> None:
            kernel[(len(jobs),)](self._table, jobs, active, *arguments, enable_fp_fusion=True, **LAUNCH_OPTIONS)

        active, tiles, lower, area = self._make_active_mask(step), self._tiles, self._lower, TILE.value**2
        x, tile_norms, roots = allocate(len(tiles) * area), allocate(2 * len(tiles)), allocate(len(active))
        gram, q, temporary, later_factor = (allocate(self._square_tiles * area) for _ in range(4))
        launch(momentum_kernel, tiles, x, tile_norms, step.divisor, step.momentum, self._unit)
        finish_norm_kernel[(len(active),)](self._table, active, tile_norms, roots, enable_fp_fusion=True)
        launch(gram_kernel, lower, x, roots, gram)
        for iteration in range(reference.ITERATIONS):
            factor = later_factor if iteration else q
            launch(square_kernel, lower, gram, gram, factor, True)
            if iteration:
                launch(square_kernel, lower, factor, q, temporary, False)
                q, temporary = temporary, q
            if iteration < reference.ITERATIONS - 1:
                launch(square_kernel, lower, factor, gram, temporary, False)
                launch(square_kernel, lower, factor, temporary, gram, False)
        launch(update_kernel, tiles, x, roots, q, step.lr, step.weight_decay, self._unit)
