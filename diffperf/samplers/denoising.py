"""Samplers for a preconditioned denoiser, `network(c_in·x, c_noise)`, of any diffusion family."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from diffperf import ops
from diffperf.reference.schedules import SigmaGrid, compute_network_inputs, posterior_coefficients
from diffperf.samplers.trained import use_training_record

Network = Callable[[Tensor, Tensor], Tensor]


def _resolve_levels(steps: int | Sequence[float], min_count: int) -> list[float]:
    count = len(steps) if isinstance(steps, Sequence) else steps
    if count < min_count:
        raise ValueError(f"steps must be at least {min_count} for this sampler, not {count}")
    if not isinstance(steps, Sequence):
        return SigmaGrid(max(count, 2)).sigma(torch.arange(count, dtype=torch.float64)).tolist()
    if not all(level > lower for level, lower in pairwise([math.inf, *steps, 0])):
        raise ValueError(f"steps must be a count, or positive noise levels in descending order, got {steps}")
    return list(steps)


def _denoise(network: Network, dtype: torch.dtype, sigma_data: float, backend: str, x: Tensor, level: float) -> Tensor:
    sigma = torch.full((1,), level, dtype=torch.float64, device=x.device)
    f = network(*compute_network_inputs(x.to(dtype), sigma, sigma_data))
    return ops.edm_output(f.to(x.dtype), x, level, sigma_data=sigma_data, backend=backend)


@use_training_record("denoiser")
def heun(
    network: Network,
    noise: Tensor,
    steps: int | Sequence[float] = 18,
    *,
    churn: float = 0.0,
    churn_range: tuple[float, float] = (0.0, math.inf),
    churn_noise: float = 1.0,
    randn_like: Callable[[Tensor], Tensor] = torch.randn_like,
    sigma_data: float = 0.5,
    backend: str = "auto",
) -> Tensor:
    """EDM's second-order sampler, which takes 2·steps − 1 NFE.

    A module that diffperf has trained supplies its own settings and normalisation statistics.

    Args:
        network: The preconditioned denoiser, called as `network(c_in·x, c_noise)`.
        noise: Standard normal noise of shape (B, ...).
        steps: The number of noise levels on EDM's grid, or the descending levels themselves.
        churn: If positive, the sampler is stochastic, and adds noise before each step.
        churn_range: The lowest and highest noise level at which `churn` applies.
        churn_noise: The standard deviation of that noise.
        randn_like: The source of that noise.
        sigma_data: The data's standard deviation.
        backend: The backend of the ops.

    Returns:
        Samples with the shape of `noise`.

    Example:
        >>> diffperf.samplers.heun(lambda x, c_noise: torch.zeros_like(x), torch.randn(4, 2), steps=3).shape
        torch.Size([4, 2])
    """
    levels, denoise = _resolve_levels(steps, min_count=2), partial(_denoise, network, noise.dtype, sigma_data, backend)
    if not churn >= 0:
        raise ValueError(f"churn must be >= 0, got {churn}")
    if not 0 <= churn_noise < math.inf:
        raise ValueError(f"churn_noise must be finite and >= 0, got {churn_noise}")
    if not churn_range[0] <= churn_range[1]:
        raise ValueError(f"churn_range must be (low, high) with low <= high, got {churn_range}")
    growth = min(1 + churn / len(levels), math.sqrt(2))

    def add_churn(x: Tensor, level: float) -> tuple[Tensor, float]:
        if churn == 0 or not churn_range[0] <= level <= churn_range[1]:
            return x, level
        return x + churn_noise * level * math.sqrt(growth**2 - 1) * randn_like(noise), growth * level

    x = noise.double() * levels[0]  # The lowest level's derivative would magnify float32's rounding 20,000 times.
    for level, lower in pairwise(levels):
        x, level = add_churn(x, level)
        derivative = (x - denoise(x, level)) / level
        euler = x + (lower - level) * derivative
        x = x + (lower - level) * (derivative + (euler - denoise(euler, lower)) / lower) / 2
    return denoise(*add_churn(x, levels[-1])).to(noise.dtype)  # Euler's step to zero noise is the denoised sample.


@use_training_record("denoiser")
def ancestral(
    network: Network,
    noise: Tensor,
    steps: int | Sequence[float] = 250,
    *,
    eta: float = 1.0,
    randn_like: Callable[[Tensor], Tensor] = torch.randn_like,
    sigma_data: float = 0.5,
    backend: str = "auto",
) -> Tensor:
    """DDPM's ancestral sampler and DDIM, which take 1 NFE in each step.

    A module that diffperf has trained supplies its own settings and normalisation statistics.

    Args:
        network: The preconditioned denoiser, called as `network(c_in·x, c_noise)`.
        noise: Standard normal noise of shape (B, ...).
        steps: As in `heun`. For a family that scales its data by α, the levels are σ/α.
        eta: DDIM's η. At 1 this is the ancestral sampler of DDPM, VE and VP, and at 0 it is deterministic.
        randn_like: The source of the noise that each step adds.
        sigma_data: The data's standard deviation.
        backend: The backend of the ops.

    Returns:
        Samples with the shape of `noise`.

    Example:
        >>> diffperf.samplers.ancestral(lambda x, c_noise: torch.zeros_like(x), torch.randn(4, 2), 5, eta=0.0).shape
        torch.Size([4, 2])
    """
    levels, denoise = _resolve_levels(steps, min_count=1), partial(_denoise, network, noise.dtype, sigma_data, backend)
    sigma = torch.tensor(levels, dtype=torch.float64)
    gains, kappas = posterior_coefficients(1.0, sigma[:-1], 1.0, sigma[1:], eta=eta)
    noise_stds = eta * sigma[1:] * (1 - (sigma[1:] / sigma[:-1]) ** 2).sqrt()
    x = noise * levels[0]
    for level, gain, kappa, noise_std in torch.stack([sigma[:-1], gains, kappas, noise_stds], dim=1).tolist():
        x = gain * denoise(x, level) + kappa * x
        if noise_std > 0:
            x = x + noise_std * randn_like(x)
    return denoise(x, levels[-1])
