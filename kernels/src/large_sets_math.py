"""The MMD's kernel on one tile of squared distances, and in float32 its rounding errors, in units of 2⁻²³.

`kernel` is (scales, c, eps). An `UNMASKED` tile has no padding and no small distance, so it needs no masks.
"""

import math

import triton
import triton.language as tl

from diffperf.kernels.mmd_math import evaluate_kernel

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _compute_exp_and_expm1(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    series = x * (1 / 720) + 1 / 120
    series = (((series * x + 1 / 24) * x + 1 / 6) * x + 0.5) * x + 1
    value = tl.exp2(x * LOG2_E)
    return value, tl.where(tl.abs(x) < 0.2, series * x, value - 1)


@triton.jit
def _evaluate_float32(
    q: tl.tensor, w: tl.tensor, c: tl.tensor, eps: tl.tensor, KERNEL: tl.constexpr, UNMASKED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `evaluate_kernel` in float32, and a bound on the derivative's sensitivity to a relative error in `q`."""
    gain = 1.5
    if KERNEL == "quadratic":
        value, derivative = -w * q, tl.zeros_like(q) - w
    elif KERNEL == "rbf":
        k, value = _compute_exp_and_expm1(-w * q)
        derivative, gain = -w * k, tl.abs(w * q) + 1.5
    elif KERNEL == "pseudo_huber":
        inverse = tl.rsqrt(q + c * c)
        value, derivative = -w * q / ((q + c * c) * inverse + c), -0.5 * w * inverse
    elif KERNEL == "imq":
        k = tl.rsqrt(w * q + 1)
        value, derivative = -w * q * k * k / (k + 1), -0.5 * w * k * k * k
    else:
        clamped = q if UNMASKED else tl.maximum(q, tl.maximum(eps, 1e-36))
        inverse = tl.rsqrt(clamped)
        value, derivative = -w * (clamped * inverse), -0.5 * w * inverse
        if not UNMASKED:
            derivative = tl.where(q < clamped, 0.0, derivative)
        if KERNEL == "laplace":
            gain = tl.abs(value) + 1.5
            k, value = _compute_exp_and_expm1(value)
            derivative *= k
    return value, derivative, tl.abs(derivative) * gain


@triton.jit
def compute_tile_terms(
    q: tl.tensor, q_error: tl.tensor, norms: tl.tensor, mask: tl.tensor, is_other: tl.tensor, kernel: tl.tuple,
    KERNEL: tl.constexpr, UNBIASED: tl.constexpr, SCALES: tl.constexpr, EXACT: tl.constexpr, UNMASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the derivatives and, for each row, Σ k and the error variances of Σ k and of the gradient.

    The error of q is about one unit of `q_error`. `norms` are the sums of both points' squared norms.
    """
    scales, c, eps = kernel
    values, derivatives, sensitivities = tl.zeros_like(q), tl.zeros_like(q), tl.zeros_like(q)
    for index in range(0, SCALES):
        w = tl.load(scales + index).to(q.dtype)
        if EXACT:
            value, derivative = evaluate_kernel(q, w, c, eps, KERNEL)
            sensitivity = sensitivities
        else:
            value, derivative, sensitivity = _evaluate_float32(q, w, c, eps, KERNEL, UNMASKED)
        if SCALES == 1:
            values, derivatives, sensitivities = value, derivative, sensitivity
        else:
            values, derivatives, sensitivities = values + value, derivatives + derivative, sensitivities + sensitivity
    if not UNMASKED:
        values = tl.where(mask & is_other if UNBIASED else mask, values, 0.0)
        derivatives, sensitivities = (
            tl.where(mask & (q != 0), derivatives, 0.0),
            tl.where(mask & (q != 0), sensitivities, 0.0),
        )
    errors = tl.abs(derivatives) * q_error + 3 * tl.abs(values)
    if not UNMASKED and (KERNEL == "laplace" or KERNEL == "energy"):
        # The derivative is discontinuous at eps, and float32 cannot resolve which side these pairs are on.
        errors = tl.where(mask & is_other & (tl.abs(q - eps) < eps * 2.0**-12 + 1e-30), float("inf"), errors)
    return (
        derivatives,
        tl.sum(values, 1),
        tl.sum(errors * errors, 1),
        tl.sum(sensitivities * (sensitivities * norms), 1),
    )
