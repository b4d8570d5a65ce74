"""Computes a group's loss and gradient coefficients from its pair sums, as in csrc/common/mmd_assemble.h.

The sums are three square matrices over pairs (i, j), where c = y_i − y_j:

    gap form:  e_i·e_j        ‖c‖²   c·e_i           with the magnitudes of y and e on the last two diagonals
    exact:     ‖x_i − x_j‖²   ‖c‖²   ‖x_i − y_j‖²
"""

import triton
import triton.language as tl

from diffperf.kernels.mmd_math import count_pairs, evaluate_kernel

MAX_LOSS_AMPLIFICATION = tl.constexpr(16.0)
MIN_DISTANCE_FRACTION = tl.constexpr(1 / 64)
MIN_CANCELLATION_RATIO = tl.constexpr(1 / 4096)


@triton.jit
def _load_sums(sums: tl.tensor, MATRIX: tl.constexpr, i: tl.tensor, j: tl.tensor, points: tl.tensor) -> tl.tensor:
    return tl.load(sums + (MATRIX * points + i) * points + j, (i < points) & (j < points), other=0.0)


@triton.jit
def assemble_loss(
    sums: tl.tensor, coefficients: tl.tensor, m: tl.tensor, n: tl.tensor,
    scale: tl.tensor, outer: tl.tensor, c: tl.tensor, eps: tl.tensor,
    KERNEL: tl.constexpr, UNBIASED: tl.constexpr, EXACT: tl.constexpr, SIDE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Store the gradient coefficients. Return the MMD, its three means, and whether the sums were accurate."""
    points = tl.maximum(m, n).to(tl.int64)
    count_xx, count_yy, count_xy = count_pairs(m, n, UNBIASED)
    sum_xx = tl.zeros([SIDE * SIDE], tl.float64)
    sum_yy, sum_xy, mmd, variance = sum_xx, sum_xx, sum_xx, sum_xx
    for first_i in range(0, points, SIDE):
        for first_j in range(0, points, SIDE):
            i, j = first_i + tl.arange(0, SIDE * SIDE) // SIDE, first_j + tl.arange(0, SIDE * SIDE) % SIDE
            exists, off_diagonal = (i < points) & (j < points), i != j
            q_xx, q_yy = _load_sums(sums, 0, i, j, points), _load_sums(sums, 1, i, j, points)
            q_xy, q_yx = _load_sums(sums, 2, i, j, points), _load_sums(sums, 2, j, i, points)
            if not EXACT:
                gap_i, gap_j = _load_sums(sums, 0, i, i, points), _load_sums(sums, 0, j, j, points)
                y_magnitude, e_magnitude = _load_sums(sums, 1, i, i, points) + _load_sums(sums, 1, j, j, points), q_xy
                q_yy = tl.where(off_diagonal, q_yy, 0.0)
                q_xx = tl.where(off_diagonal, q_yy + (2 * (q_xy + q_yx - q_xx) + gap_i + gap_j), 0.0)
                q_xy = tl.where(off_diagonal, q_yy + (2 * q_xy + gap_i), gap_i)
                q_yx = tl.where(off_diagonal, q_yy + (2 * q_yx + gap_j), gap_i)

            k_xx, xx = evaluate_kernel(q_xx, scale, c, eps, KERNEL)
            k_yy, yy = evaluate_kernel(q_yy, scale, c, eps, KERNEL)
            k_xy, xy = evaluate_kernel(q_xy, scale, c, eps, KERNEL)
            _, yx = evaluate_kernel(q_yx, scale, c, eps, KERNEL)
            in_xx, in_yy = (i < m) & (j < m), (i < n) & (j < n)
            k_xx = tl.where(in_xx & off_diagonal if UNBIASED else in_xx, k_xx, 0.0)
            k_yy = tl.where(in_yy & off_diagonal if UNBIASED else in_yy, k_yy, 0.0)
            k_xy = tl.where((i < m) & (j < n), k_xy, 0.0)
            sum_xx, sum_yy, sum_xy = sum_xx + k_xx, sum_yy + k_yy, sum_xy + k_xy
            mmd += (k_xx * (count_xy / count_xx) - k_xy) + (k_yy * (count_xy / count_yy) - k_xy)
            xx, yy = (
                tl.where(in_xx & off_diagonal, xx * (4 / count_xx), 0.0),
                tl.where(in_yy & off_diagonal, yy * (4 / count_yy), 0.0),
            )
            xy = tl.where((i < m) & (j < n), xy * (-4 / count_xy), 0.0)
            yx = tl.where((j < m) & (i < n), yx * (-4 / count_xy), 0.0)

            out = coefficients + 4 * (i * points + j)
            tl.store(out, outer * (xy if EXACT else xy + xx), exists)
            tl.store(out + 1, outer * (xx if EXACT else -xx), exists)
            tl.store(out + 2, outer * (yy if EXACT else yx + yy), exists)
            tl.store(out + 3, outer * (yx if EXACT else -yx), exists)

            if not EXACT:
                c_error, gap_factor, diagonal_error = 0.5 * (xx + xy + yx + yy) * q_yy, xx + xy, 0.5 * xy * gap_i
                pair_variance = 0.5 * (c_error * c_error + xx * xx * gap_i * gap_j)  # counted again as (j, i)
                pair_usable = (
                    (q_yy >= y_magnitude * MIN_CANCELLATION_RATIO)
                    & (q_xx >= (q_yy + gap_i + gap_j) * MIN_DISTANCE_FRACTION)
                    & (q_xy >= (q_yy + gap_i) * MIN_DISTANCE_FRACTION)
                )
                usable = tl.where(off_diagonal, pair_usable, gap_i >= e_magnitude * MIN_CANCELLATION_RATIO)
                term = tl.where(
                    off_diagonal,
                    pair_variance + gap_factor * gap_factor * gap_i * (q_yy + gap_i),
                    diagonal_error * diagonal_error,
                )
                variance += tl.where(exists, tl.where(usable, term, float("inf")), 0.0)

    mean_xx, mean_yy, mean_xy = (
        tl.sum(sum_xx) / count_xx,
        tl.sum(sum_yy) / count_yy,
        tl.sum(sum_xy) / count_xy,
    )
    loss = tl.sum(mmd) / count_xy
    max_std, total = loss * MAX_LOSS_AMPLIFICATION, tl.sum(variance)
    return loss, mean_xx, mean_yy, mean_xy, (total <= max_std * max_std) & (total < float("inf"))
