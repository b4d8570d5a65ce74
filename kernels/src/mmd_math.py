"""Functions shared by the MMD's Triton kernels: kernel evaluation, flow maps and particle loads."""

import math

import triton
import triton.language as tl

from diffperf.backends import interface
from diffperf.kernels.common import compute_exp_and_expm1, load_float32

HEADER_SIZE = tl.constexpr(interface.MMD_STATE_HEADER_SIZE)
TILE = tl.constexpr(interface.PAIR_TILE)
HALF_PI = tl.constexpr(math.pi / 2)


@triton.jit
def evaluate_kernel(
    q: tl.tensor, w: tl.tensor, c: tl.tensor, eps: tl.tensor, KERNEL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the kernel minus its constant, and its derivative w.r.t. the squared distance `q`."""
    if KERNEL == "quadratic":
        value, derivative = -w * q, tl.where(q == q, -w, q)
    elif KERNEL == "rbf":
        k, value = compute_exp_and_expm1(-w * q)
        derivative = -w * k
    elif KERNEL == "pseudo_huber":
        root = tl.sqrt(q + c * c)
        value, derivative = -w * q / (root + c), -0.5 * w / root
    elif KERNEL == "imq":
        root = tl.sqrt(w * q + 1)
        k = 1 / root
        value, derivative = -w * q * k / (root + 1), -0.5 * w * k * k * k
    else:
        is_clamped = (q < eps) | (q == 0)
        distance = tl.sqrt(tl.where(is_clamped, eps, q))
        value, derivative = -w * distance, tl.where(is_clamped, 0.0, -0.5 * w / distance)
        if KERNEL == "laplace":
            k, value = compute_exp_and_expm1(value)
            derivative *= k
    return value + 0.0 * q, derivative  # NaN for an infinite q, instead of a distant pair's finite value


@triton.jit
def count_pairs(m: tl.tensor, n: tl.tensor, UNBIASED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the pair counts of the xx, yy and xy means."""
    m, n = m.to(tl.float64), n.to(tl.float64)
    return m * (m - UNBIASED), n * (n - UNBIASED), m * n


@triton.jit
def _compute_alpha_sigma(t: tl.tensor, SCHEDULE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if SCHEDULE == "fm":
        alpha, sigma = 1 - t, t
    else:
        alpha, sigma = tl.cos(t * HALF_PI), tl.sin(t * HALF_PI)
    return alpha, sigma


@triton.jit
def _compute_flow_map_step(
    start: tl.tensor,
    s: tl.tensor,
    sigma_data: tl.tensor,
    SCHEDULE: tl.constexpr,
    PARAMETERIZATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the coefficients of x0, the noise and the network output in the flow map from `start` to `s`."""
    alpha, sigma = _compute_alpha_sigma(start, SCHEDULE)
    alpha_s, sigma_s = _compute_alpha_sigma(s, SCHEDULE)
    if PARAMETERIZATION == "identity":
        skip = sigma_s / sigma
        out = alpha_s - alpha * skip
    elif PARAMETERIZATION == "simple_edm":
        inverse_root = 1 / tl.sqrt(alpha * alpha + sigma * sigma)
        skip = (alpha_s * alpha + sigma_s * sigma) * inverse_root * inverse_root
        out = (sigma_s * alpha - alpha_s * sigma) * inverse_root * sigma_data
    else:
        skip, out = tl.full([], 1, tl.float64), (s - start) * sigma_data
    skip = tl.where(start == s, 1.0, skip)
    return skip * alpha, skip * sigma, tl.where(start == s, 0.0, out)


@triton.jit
def compute_flow_map(
    t: tl.tensor, r: tl.tensor, s: tl.tensor, sigma_data: tl.tensor,
    SCHEDULE: tl.constexpr, PARAMETERIZATION: tl.constexpr, TANGENT: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the fields of `FlowMapCoefficients` in csrc/common/mmd_source.h as a tuple, and the student's c_out."""
    data_t, noise_t, out_t = _compute_flow_map_step(t, s, sigma_data, SCHEDULE, PARAMETERIZATION)
    data, noise, out = _compute_flow_map_step(r, s, sigma_data, SCHEDULE, PARAMETERIZATION)
    data_gap, noise_gap = tl.where(t == r, 0.0, data_t - data), tl.where(t == r, 0.0, noise_t - noise)
    change, overlap = out * (r - t) if TANGENT else out, tl.full([], 0 if TANGENT else 1, tl.float64)
    flow_map = data, noise, out, data_gap, noise_gap, tl.where(t == r, 0.0, out_t - out), change, overlap
    return flow_map, out_t


@triton.jit
def compute_time_weight(t: tl.tensor, a: tl.tensor, exp_minus_b: tl.tensor, SCHEDULE: tl.constexpr) -> tl.tensor:
    alpha, sigma = _compute_alpha_sigma(t, SCHEDULE)
    power = tl.where(a == 1, 1.0, tl.exp(tl.log(alpha) * (a - 1)))
    weight = sigma * power / ((sigma * sigma + alpha * alpha * exp_minus_b) * (alpha * alpha + sigma * sigma))
    return weight if SCHEDULE == "fm" else weight * HALF_PI


@triton.jit
def _load_as(pointer: tl.tensor, mask: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    if pointer.dtype.element_ty == tl.float64:
        values = tl.load(pointer, mask, other=0.0)
    else:
        values = load_float32(pointer, mask)
    return values.to(REAL)


@triton.jit
def load_particles(
    data: tl.tuple, flow_map: tl.tuple, shape: tl.tuple,
    row: tl.tensor, column: tl.tensor, mask: tl.tensor, IMM: tl.constexpr, REAL: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return (y, other, y_magnitude, e_magnitude). `other` is the gap x − y in float32, and x in float64.

    The magnitudes are the squared terms summed into y and the gap. `data` is (f, f_target or df/dt, x0, noise) if IMM,
    and otherwise (x, y). `shape` is (group, m, n, d). Rows past the end of a set are zero.
    """
    group, m, n, d = shape
    offsets, in_x = (group * m + row) * d + column, mask & (row < m)
    if IMM:
        first_pointer, second_pointer, x0_pointer, noise_pointer = data
    else:
        first_pointer, second_pointer = data
    first = _load_as(first_pointer + offsets, in_x, REAL)
    second = _load_as(second_pointer + (group * n + row) * d + column, mask & (row < n), REAL)
    if not IMM:
        y, other = second, first if tl.float64 == REAL else first - second
        y_magnitude, e_magnitude = tl.zeros_like(y), tl.zeros_like(y)
    else:
        c_data, c_noise, c_out, data_gap, noise_gap, out_gap, change, overlap = flow_map
        x0, noise = _load_as(x0_pointer + offsets, in_x, REAL), _load_as(noise_pointer + offsets, in_x, REAL)
        output, output_gap = c_out.to(REAL) * first, out_gap.to(REAL) * first
        lag = change.to(REAL) * (second - overlap.to(REAL) * first)
        y = output + lag + c_data.to(REAL) * x0 + c_noise.to(REAL) * noise
        other = output_gap - lag + data_gap.to(REAL) * x0 + noise_gap.to(REAL) * noise
        if tl.float64 == REAL:
            other += y
        y_magnitude, e_magnitude = y * y + output * output, lag * lag + output_gap * output_gap
    return y, other, y_magnitude, e_magnitude
