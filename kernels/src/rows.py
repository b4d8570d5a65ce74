"""The row programs of csrc/common/row_programs.h: one program for a span of a sample."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor, float64

from diffperf.backends.interface import RowOptions, Tensors
from diffperf.backends.splitting import ceil_div, split_for_gpu
from diffperf.kernels.common import (
    compute_exp_and_expm1,
    get_row_stride,
    load_coefficient,
    load_float32,
    next_power_of_2,
    store_rounded,
)
from diffperf.kernels.compensated import (
    add,
    add_float,
    multiply,
    multiply_float,
    round_to_float32,
    split_float64,
    two_sum,
)
from diffperf.kernels.launches import LAUNCHES
from diffperf.reference.schedules import COUPLINGS, WEIGHTINGS


@triton.jit
def _compute_preconditioning(sigma: tl.tensor, sigma_data: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    c_in = 1 / tl.sqrt(sigma * sigma + sigma_data * sigma_data)
    return c_in * c_in * sigma_data * sigma_data, c_in * sigma * sigma_data, c_in


@triton.jit(do_not_specialize=["stride", "weight_stride", "splits"])
def map_kernel(
    first: tl.tensor, second: tl.tensor, first_out: tl.tensor, second_out: tl.tensor,
    coefficient: tl.tensor, stride: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
    d: tl.tensor, splits: tl.tensor, sigma_data: tl.float64, PROGRAM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    job = tl.program_id(0)
    if PROGRAM == "scale_rows":  # reverse order reuses the derivative that the forward pass left in the cache
        job = tl.num_programs(0) - 1 - job
    row = (job // splits).to(tl.int64)
    column = (job % splits).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = row * d + column, column < d
    a = load_float32(first + offsets, mask)
    if second is not None:
        b = load_float32(second + offsets, mask)

    k = load_coefficient(coefficient, row, stride)
    if weight is not None:
        k *= load_coefficient(weight, row, weight_stride)
    # Every thread computes the coefficients for only a few elements, so they are float32. Dividing by the larger value
    # keeps the squares in range.
    k, data_std = k.to(tl.float32), (tl.zeros([], tl.float64) + sigma_data).to(tl.float32)
    larger = tl.maximum(tl.abs(k), data_std)
    noise, data = tl.div_rn(k, larger), tl.div_rn(data_std, larger)
    norm = tl.sqrt_rn(noise * noise + data * data)
    c_skip, c_out, c_in = data * data / (norm * norm), noise / norm * data_std, tl.div_rn(1.0, norm * larger)
    if PROGRAM == "edm_input":
        p = a + k * b
        q = c_in * p
    elif PROGRAM == "edm_input_backward":
        p = a + c_in * b
        q = k * p
    elif PROGRAM == "edm_output":
        p = c_out * a + c_skip * b
    elif PROGRAM == "edm_output_backward":
        p, q = c_out * a, c_skip * a
    else:
        p = k * a
    if first_out is not None:
        store_rounded(first_out + offsets, p, mask)
    if second_out is not None:
        store_rounded(second_out + offsets, q, mask)


@triton.jit
def _compute_td_coefficients(
    sigma: tl.tensor, c_out: tl.tensor, sigma_data: tl.tensor, rho: tl.tensor, span: tl.tensor, stride: tl.tensor,
    WEIGHTING: tl.constexpr, COUPLING: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return u and v, each multiplied by sqrt(weight), and the target's c_skip and 1 / c_out."""
    root = tl.exp(tl.log(sigma) / rho)
    target_skip, target_out, _ = _compute_preconditioning(tl.exp(tl.log(root + span) * rho), sigma_data)
    power: tl.constexpr = 2 if COUPLING == "markov" else 1
    _exp, expm1 = compute_exp_and_expm1(tl.log(1 + stride / root) * rho * power)
    u = -expm1 * c_out
    _target_exp, target_expm1 = compute_exp_and_expm1(tl.log(1 + stride / (root + span)) * rho * power)
    v = -target_expm1 * target_out
    if WEIGHTING != "none":
        norm = tl.sqrt(u * u + v * v) if WEIGHTING == "pair" else tl.where(u * 10000 < 1, 1e-4, u)
        u, v = u / norm, v / norm
    return u, v, target_skip, 1 / target_out


@triton.jit
def _compute_prediction_error(
    f: tl.tensor, x0: tl.tensor, x: tl.tensor, minus_skip: tl.tuple, inverse_out: tl.tuple
) -> tl.tuple:
    return add_float(multiply(inverse_out, add_float(multiply_float(minus_skip, x), x0)), -f)


@triton.jit
def _store_loss(
    mean: tl.tensor, loss: tl.tensor, weights: tl.tensor, row: tl.tensor, d: tl.tensor,
    power: tl.tensor, eps: tl.tensor, PROGRAM: tl.constexpr,
) -> None:  # fmt: skip
    if PROGRAM == "meanflow_loss":
        weight = tl.exp(-tl.log(mean * d + eps) * power) * d
        mean *= weight
        if weights is not None:
            tl.store(weights + row, weight.to(weights.dtype.element_ty))
    tl.store(loss + row, mean.to(tl.float32))


@triton.jit(do_not_specialize=["level_stride", "target_level_stride", "weight_stride", "splits"])
def loss_kernel(
    prediction_ptr: tl.tensor, second_ptr: tl.tensor, third_ptr: tl.tensor,
    f_target_ptr: tl.tensor, x_target_ptr: tl.tensor, level_ptr: tl.tensor, target_level_ptr: tl.tensor,
    weight_ptr: tl.tensor, level_stride: tl.tensor, target_level_stride: tl.tensor, weight_stride: tl.tensor,
    derivative: tl.tensor, weights: tl.tensor, loss: tl.tensor, partial_means: tl.tensor,
    d: tl.tensor, columns: tl.tensor, splits: tl.tensor,
    sigma_data: tl.float64, lam: tl.float64, lowest_sigma: tl.float64, highest_sigma: tl.float64,
    rho: tl.float64, span: tl.float64, stride: tl.float64, power: tl.float64, eps: tl.float64,
    PROGRAM: tl.constexpr, WEIGHTING: tl.constexpr, COUPLING: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one of four losses, and its derivative w.r.t. the prediction. The operands depend on PROGRAM:

    PROGRAM        prediction  second    third  level  target_level  other operands
    edm_loss       f           x0        x      sigma
    td_loss        f           x0        x      sigma                f_target, x_target
    td_residual    d           d_target  x0     gain   gain_target   weight
    meanflow_loss  u           du/dt     v      t      r
    """
    job = tl.program_id(0)
    row, begin = (job // splits).to(tl.int64), (job % splits).to(tl.int64) * columns
    end = tl.minimum(begin + columns, d)
    inverse_d = 1 / (tl.zeros([], tl.float64) + d)
    loss_factor, derivative_factor = inverse_d, -2 * inverse_d
    if PROGRAM == "td_residual":
        gain, wide_target = (
            load_coefficient(level_ptr, row, level_stride),
            load_coefficient(target_level_ptr, row, target_level_stride),
        )
        gain_gap, gain_target = split_float64(gain - wide_target), split_float64(wide_target)
        weight = load_coefficient(weight_ptr, row, weight_stride)
        loss_factor, derivative_factor = loss_factor * weight, derivative_factor * weight * gain
    elif PROGRAM == "meanflow_loss":
        minus_elapsed = split_float64(
            load_coefficient(target_level_ptr, row, target_level_stride)
            - load_coefficient(level_ptr, row, level_stride)
        )
    else:
        sigma = load_coefficient(level_ptr, row, level_stride)
        c_skip, c_out, _ = _compute_preconditioning(sigma, sigma_data)
        minus_skip, inverse_out = split_float64(-c_skip), split_float64(1 / c_out)
    if PROGRAM == "td_loss":
        has_target = (sigma >= lowest_sigma) & (sigma <= highest_sigma)
        td_u, td_v, td_skip, td_inverse_out = _compute_td_coefficients(
            sigma, c_out, sigma_data, rho, span, stride, WEIGHTING, COUPLING
        )
        u, minus_v = split_float64(tl.where(has_target, td_u, 1.0)), split_float64(tl.where(has_target, -td_v, 0.0))
        target_minus_skip = split_float64(tl.where(has_target, -td_skip, 0.0))
        target_inverse_out = split_float64(tl.where(has_target, td_inverse_out, 0.0))
        target_end, edm_weight = tl.where(has_target, end, 0), (tl.zeros([], tl.float64) + lam).to(tl.float32)

    derivative_factor, total = (
        derivative_factor.to(tl.float32),
        (tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)),
    )
    for first in range(begin, end, BLOCK):
        column = first + tl.arange(0, BLOCK)
        offsets, mask = row * d + column, column < end
        prediction = load_float32(prediction_ptr + offsets, mask)
        second, third = load_float32(second_ptr + offsets, mask), load_float32(third_ptr + offsets, mask)
        if PROGRAM == "td_residual":
            direction = round_to_float32(
                add(
                    multiply(gain_gap, two_sum(third, -prediction)), multiply(gain_target, two_sum(second, -prediction))
                )
            )
            squares = direction * direction
        elif PROGRAM == "meanflow_loss":
            direction = round_to_float32(add(two_sum(third, -prediction), multiply_float(minus_elapsed, second)))
            squares = direction * direction
        else:
            error = _compute_prediction_error(prediction, second, third, minus_skip, inverse_out)
            direction = round_to_float32(error)
            squares = direction * direction
            if PROGRAM == "td_loss":
                f_target = load_float32(f_target_ptr + offsets, column < target_end)
                x_target = load_float32(x_target_ptr + offsets, column < target_end)
                target_error = _compute_prediction_error(
                    f_target, second, x_target, target_minus_skip, target_inverse_out
                )
                residual = round_to_float32(add(multiply(u, error), multiply(minus_v, target_error)))
                u_high, _u_low = u
                squares = residual * residual + squares * edm_weight
                direction = u_high * residual + direction * edm_weight
        total = add_float(total, squares)
        if derivative is not None:
            tl.store(derivative + offsets, direction * derivative_factor, mask)
    mean = tl.sum(round_to_float32(total)).to(tl.float64) * loss_factor
    if partial_means is None:
        _store_loss(mean, loss, weights, row, d, power, eps, PROGRAM)
    else:
        tl.store(partial_means + job, mean)


@triton.jit(do_not_specialize=["d", "splits"])
def finish_loss_kernel(
    partial_means: tl.tensor, loss: tl.tensor, weights: tl.tensor, d: tl.tensor, splits: tl.tensor,
    power: tl.float64, eps: tl.float64, PROGRAM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, part = tl.program_id(0), tl.arange(0, BLOCK)
    mean = tl.sum(tl.load(partial_means + row * splits + part, part < splits, other=0.0))
    _store_loss(mean, loss, weights, row, d, power, eps, PROGRAM)


def _pad_with_none(tensors: Tensors, count: int) -> list[Tensor | None]:
    return [*tensors, *[None] * (count - len(tensors))]


def rows(
    program: str,
    data: Sequence[Tensor],
    coefficients: Sequence[Tensor],
    options: Sequence[float],
    outputs: Tensors,
    loss: Tensor | None,
) -> None:
    prediction, *_ = data
    batch, o = prediction.shape[0], RowOptions(*options)
    d = prediction.numel() // batch
    config = LAUNCHES["rows.map" if loss is None else "rows.loss"]
    block = min(max(next_power_of_2(d), 128), config["block"])
    if loss is None:
        splits, (coefficient, weight) = ceil_div(d, block), _pad_with_none(coefficients, 2)
        map_kernel[(batch * splits,)](
            *_pad_with_none(data, 2), *outputs,
            coefficient, get_row_stride(coefficient), weight, get_row_stride(weight),
            d, splits, o.sigma_data, program, block, num_warps=config["warps"], enable_fp_fusion=True,
        )  # fmt: skip
        return

    columns, splits = split_for_gpu(d, batch, loss.device)
    partial_means = None if splits == 1 else loss.new_empty(batch * splits, dtype=float64)
    padded = _pad_with_none(coefficients, 3)
    derivative, weights = outputs
    loss_kernel[(batch * splits,)](
        *_pad_with_none(data, 5), *padded, *map(get_row_stride, padded),
        derivative, weights, loss, partial_means, d, columns, splits,
        o.sigma_data, o.lam, o.lowest_sigma, o.highest_sigma, o.rho, o.span, o.stride, o.power, o.eps,
        program, WEIGHTINGS[int(o.weighting)], COUPLINGS[int(o.coupling)], block,
        num_warps=config["warps"], enable_fp_fusion=False,
    )  # fmt: skip
    if splits > 1:
        finish_loss_kernel[(batch,)](
            partial_means,
            loss,
            weights,
            d,
            splits,
            o.power,
            o.eps,
            program,
            next_power_of_2(splits),
            enable_fp_fusion=True,
        )
