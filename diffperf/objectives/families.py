"""Diffusion families.

Each family noises data as x_t = α (x0 + σ z). So x_t / α is EDM's process at the noise level σ, and one
preconditioned denoiser serves them all. They differ in α, in the levels that they visit, and in their samplers.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from diffperf.reference.schedules import posterior_coefficients

FamilyName = Literal["edm", "ve", "vp", "ddpm", "ddim"]
DISCRETE_FAMILIES = ("ddpm", "ddim")


class Family(ABC):
    """A diffusion process. Times are float64 and count grid steps, from 0 at the data to `last_step`."""

    preserves_variance = True
    last_step: int

    @abstractmethod
    def compute_sigma(self, time: Tensor) -> Tensor:
        """Return the noise level of x_t / α."""

    def compute_alpha(self, time: Tensor) -> Tensor:
        return (1 + self.compute_sigma(time) ** 2).rsqrt() if self.preserves_variance else torch.ones_like(time)

    def compute_time(self, quantile: Tensor) -> Tensor:
        """Return the training time at `quantile` of its distribution."""
        return quantile * self.last_step

    def compute_sampling_times(self, steps: int) -> Tensor:
        return torch.linspace(self.last_step, 0, steps, dtype=torch.float64)

    def compute_posterior(self, time: Tensor, earlier: Tensor, eta: float) -> tuple[Tensor, Tensor]:
        alpha, alpha_earlier = self.compute_alpha(time), self.compute_alpha(earlier)
        sigma, sigma_earlier = alpha * self.compute_sigma(time), alpha_earlier * self.compute_sigma(earlier)
        return posterior_coefficients(alpha, sigma, alpha_earlier, sigma_earlier, eta=eta)


@dataclass(frozen=True)
class VE(Family):
    """The variance-exploding SDE of Song et al. (2021), with their levels for CIFAR-10."""

    preserves_variance = False
    last_step: int
    sigma_min: float = 0.01
    sigma_max: float = 50.0

    def compute_sigma(self, time: Tensor) -> Tensor:
        return self.sigma_min * (time * (math.log(self.sigma_max / self.sigma_min) / self.last_step)).exp()


@dataclass(frozen=True)
class VP(Family):
    """The variance-preserving SDE of Song et al. (2021), with β linear in t, on [t_min, 1]."""

    last_step: int
    beta_min: float = 0.1
    beta_max: float = 20.0
    t_min: float = 1e-3

    def compute_sigma(self, time: Tensor) -> Tensor:
        t = self.t_min + time * ((1 - self.t_min) / self.last_step)
        return (self.beta_min * t + (self.beta_max - self.beta_min) * t**2 / 2).expm1().sqrt()


@dataclass(frozen=True)
class DDPM(Family):
    """The discrete chain of Ho et al. (2020), which DDIM shares. Times are integers, and time 0 is the data."""

    last_step: int = 1000
    beta_min: float = 1e-4
    beta_max: float = 0.02

    def compute_sigma(self, time: Tensor) -> Tensor:
        betas = torch.linspace(self.beta_min, self.beta_max, self.last_step, dtype=torch.float64, device=time.device)
        log_alpha_bar = torch.cat([betas.new_zeros(1), (-betas).log1p().cumsum(0)])
        return (-log_alpha_bar[time.long()]).expm1().sqrt()

    def compute_time(self, quantile: Tensor) -> Tensor:
        return (quantile * self.last_step).floor() + 1

    def compute_sampling_times(self, steps: int) -> Tensor:
        if steps > self.last_step:
            raise ValueError(f"steps must be at most the {self.last_step} of the chain, not {steps}")
        return torch.linspace(self.last_step, 1, steps, dtype=torch.float64).round()
