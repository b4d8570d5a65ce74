"""Inductive Moment Matching (Zhou, Ermon and Song, 2025)."""

import math

import torch
from torch import Tensor

from diffperf.reference.mmd import grouped_mmd
from diffperf.reference.schedules import compute_alpha_sigma, compute_flow_map_coefficients
from diffperf.reference.tensors import get_compute_dtype


def compute_time_weight(t: Tensor, schedule: str, a: float, b: float) -> Tensor:
    """Return ½ sigmoid(b − λ) (−dλ/dt) α^a / (α² + σ²), expanded so that it is finite at t = 0 and t = 1."""
    alpha, sigma = compute_alpha_sigma(t, schedule)
    log_snr_factor = 2 if schedule == "fm" else math.pi
    return log_snr_factor / 2 * sigma * alpha ** (a - 1) / (sigma**2 + alpha**2 * math.exp(-b)) / (alpha**2 + sigma**2)


def imm_loss(
    f: Tensor,
    f_target: Tensor,
    x0: Tensor,
    noise: Tensor,
    t: Tensor,
    r: Tensor,
    s: Tensor,
    *,
    schedule: str,
    parameterization: str,
    sigma_data: float,
    a: float,
    b: float,
    kernel: str,
    bandwidth: float,
    c: float,
    eps: float,
    tangent: bool = False,
) -> Tensor:
    dtype = get_compute_dtype(f, f_target, x0, noise)
    groups, size = t.shape[0], math.prod(f.shape[1:])
    shape = (groups, f.shape[0] // groups if groups else 1, size)
    f, f_target, x0, noise = (data.double().reshape(shape) for data in (f, f_target, x0, noise))
    t, r, s = (time[:, None, None] for time in (t, r, s))
    if tangent:
        f_target = f.detach() - (t - r) * f_target

    def apply_flow_map(output: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        alpha, sigma = compute_alpha_sigma(start, schedule)
        c_skip, c_out = compute_flow_map_coefficients(s, start, schedule, parameterization, sigma_data)
        return c_skip * (alpha * x0 + sigma * noise) + c_out * output, c_out

    student, c_out = apply_flow_map(f, t)
    target, _ = apply_flow_map(f_target, r)
    scale = torch.where(s == t, 0, 1 / (c_out.abs() * size * bandwidth))
    mmd, _ = grouped_mmd(student, target, scale, kernel, c, eps, unbiased=False)
    return (compute_time_weight(t, schedule, a, b).flatten() * mmd).to(dtype)
