"""Noise schedules, grids and preconditioning: the coefficients that ops, objectives and samplers share."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

Schedule = Literal["fm", "cosine"]
Parameterization = Literal["identity", "simple_edm", "euler_fm"]
Weighting = Literal["pair", "student", "none"]
Coupling = Literal["markov", "shared"]

# The kernels identify an option by its index in these tuples.
SCHEDULES: tuple[str, ...] = get_args(Schedule)
PARAMETERIZATIONS: tuple[str, ...] = get_args(Parameterization)
WEIGHTINGS: tuple[str, ...] = get_args(Weighting)
COUPLINGS: tuple[str, ...] = get_args(Coupling)

T_MAX = {"fm": 0.994, "cosine": 0.996}


def compute_alpha_sigma(t: Tensor, schedule: str) -> tuple[Tensor, Tensor]:
    """Return (α, σ) of x_t = α x0 + σ noise."""
    if schedule == "fm":
        return 1 - t, t
    return torch.cos(math.pi / 2 * t), torch.sin(math.pi / 2 * t)


def compute_flow_map_coefficients(
    s: Tensor, t: Tensor, schedule: str, parameterization: str, sigma_data: float
) -> tuple[Tensor, Tensor]:
    """Return (c_skip, c_out) of the flow map c_skip x_t + c_out f from time `t` to time `s`."""
    alpha_s, sigma_s = compute_alpha_sigma(s, schedule)
    alpha_t, sigma_t = compute_alpha_sigma(t, schedule)
    if parameterization == "identity":
        c_skip = sigma_s / sigma_t
        c_out = alpha_s - alpha_t * c_skip
    elif parameterization == "simple_edm":
        norm = alpha_t**2 + sigma_t**2
        c_skip = (alpha_s * alpha_t + sigma_s * sigma_t) / norm
        c_out = -sigma_data * (alpha_s * sigma_t - sigma_s * alpha_t) / norm.sqrt()
    else:
        c_out = -sigma_data * (t - s)
        c_skip = torch.ones_like(c_out)
    return torch.where(s == t, 1, c_skip), torch.where(s == t, 0, c_out)


def convert_time_to_eta(t: Tensor, schedule: Schedule) -> Tensor:
    alpha, sigma = compute_alpha_sigma(t, schedule)
    return sigma / alpha


def convert_eta_to_time(eta: Tensor, schedule: Schedule) -> Tensor:
    return eta / (1 + eta) if schedule == "fm" else eta.atan() * (2 / math.pi)


@dataclass(frozen=True)
class SigmaGrid:
    """The noise levels of the sampler, from index 0 at `sigma_max` to index `steps` − 1 at `sigma_min`."""

    steps: int = 18
    sigma_min: float = 0.002
    sigma_max: float = 80.0
    rho: float = 7.0

    @property
    def top(self) -> float:
        """σ^(1/ρ) at index 0."""
        return self.sigma_max ** (1 / self.rho)

    @property
    def spacing(self) -> float:
        """The change in σ^(1/ρ) from one index to the next."""
        return (self.sigma_min ** (1 / self.rho) - self.top) / (self.steps - 1)

    def sigma(self, index: Tensor) -> Tensor:
        return (self.top + index.clamp(0, self.steps - 1) * self.spacing) ** self.rho

    def index(self, sigma: Tensor) -> Tensor:
        return (sigma ** (1 / self.rho) - self.top) / self.spacing


def compute_preconditioning(sigma: Tensor, sigma_data: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return EDM's (c_skip, c_out, c_in) at noise level `sigma`."""
    norm = sigma**2 + sigma_data**2
    return sigma_data**2 / norm, sigma * sigma_data / norm.sqrt(), 1 / norm.sqrt()


def compute_c_noise(sigma: Tensor) -> Tensor:
    """Return c_noise, the network's time input at noise level `sigma`."""
    return sigma.log() / 4


def compute_network_inputs(x: Tensor, sigma: Tensor, sigma_data: float) -> tuple[Tensor, Tensor]:
    """Return the network inputs (c_in x, c_noise) for the noisy samples `x`."""
    _, _, c_in = compute_preconditioning(sigma, sigma_data)
    return x * reshape_per_sample(c_in, x), compute_c_noise(sigma).to(x.dtype).expand(len(x))


def posterior_coefficients(
    alpha: Tensor | float, sigma: Tensor, alpha_earlier: Tensor | float, sigma_earlier: Tensor, *, eta: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the coefficients of the posterior mean A x0 + κ x_t, for any process x_t = alpha x0 + sigma z.

    Args:
        alpha: The signal scale at the current time, a number or a tensor. For DDPM it is √ᾱ.
        sigma: The noise scale at the current time, for example (B,). For DDPM it is √(1 − ᾱ).
        alpha_earlier: The signal scale at the earlier, less noisy time.
        sigma_earlier: The noise scale at the earlier time. All four arguments broadcast together.
        eta: DDIM's η in [0, 1]. At 1 the process is Markov (DDPM, VP, VE, EDM). At 0 both times share their noise.

    Returns:
        (A, κ), with the broadcast shape. A is the `gain` of `ops.td_residual`.

    Example:
        >>> from diffperf.objectives import posterior_coefficients
        >>> posterior_coefficients(1.0, torch.tensor([2.0]), 1.0, torch.tensor([1.0]))
        (tensor([0.7500]), tensor([0.2500]))
    """
    if not 0 <= eta <= 1:
        raise ValueError(f"eta must be between 0 and 1, got {eta}")
    ratio = sigma_earlier / alpha_earlier * alpha / sigma
    noise_coefficient = ratio * (1 - eta**2 + (eta * ratio) ** 2).sqrt()
    return alpha_earlier * (1 - noise_coefficient), alpha_earlier / alpha * noise_coefficient


def compute_td_weight(u: Tensor, v: Tensor, weighting: str) -> Tensor:
    """Return the TD weight. `u` and `v` are the derivatives of the two posterior means w.r.t. the network outputs."""
    if weighting == "pair":
        return 1 / (u**2 + v**2)
    return 1 / (u**2).clamp(min=1e-8) if weighting == "student" else torch.ones_like(u)


def reshape_per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Cast the (B,) `values` to the dtype of `like`, and reshape them to broadcast against it."""
    return values.to(like.dtype).reshape(-1, *[1] * (like.ndim - 1))
