"""Temporal-difference training of a preconditioned denoiser."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import torch
from torch import Tensor

from diffperf import ops
from diffperf.objectives.base import Inputs, Network, RandomInputs
from diffperf.objectives.edm import EDM, sample_sigma
from diffperf.objectives.families import DDPM, DISCRETE_FAMILIES, VE, VP, Family, FamilyName
from diffperf.reference import schedules
from diffperf.reference.schedules import Coupling, SigmaGrid, Weighting, compute_network_inputs, reshape_per_sample
from diffperf.runtime.settings import Fraction, NonNegative, Positive, SettingError, at_least, check_setting

_DEFAULT_SAMPLING = {
    "edm": ("heun", 18),
    "ve": ("ancestral", 250),
    "vp": ("ancestral", 250),
    "ddpm": ("ancestral", 250),
    "ddim": ("ddim", 50),
}


def draw_td_pair(
    x0: Tensor,
    sigma: Tensor | float,
    *,
    span: float = 1.0,
    coupling: Coupling = "markov",
    generator: torch.Generator | None = None,
    steps: int = 18,
    sigma_min: float = 0.002,
    sigma_max: float = 80.0,
    rho: float = 7.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Add noise to `x0` at the level `sigma`, and at the level σ′ that is `span` grid steps lower.

    Args:
        x0: The batch, of shape (B, ...).
        sigma: The student's noise level: a number, or a tensor of shape (B,) or (B, 1, ...).
        span: The number of grid steps between the two levels.
        coupling: "markov" adds independent noise to `x_target` to reach `x`, and "shared" scales one noise sample.
        generator: The random generator. Defaults to torch's.
        steps: The number of levels of EDM's grid.
        sigma_min: The lowest level of the grid.
        sigma_max: The highest level of the grid.
        rho: The exponent of the grid.

    Returns:
        (x, x_target, σ′). The samples have the shape, dtype and layout of `x0`, and σ′ has shape (B,).

    Example:
        >>> x, x_target, sigma_target = diffperf.objectives.draw_td_pair(torch.randn(4, 3), 2.0)
        >>> bool((sigma_target < 2).all())
        True
    """
    check_setting("coupling", coupling, Coupling)
    check_setting("span", span, Positive[float])
    if steps < 2:
        raise ValueError(f"steps of the grid must be >= 2, got {steps}")
    if not 0 < sigma_min < sigma_max:
        raise ValueError(f"the grid needs 0 < sigma_min < sigma_max, got {sigma_min} and {sigma_max}")
    if not rho > 0:
        raise ValueError(f"rho of the grid must be > 0, got {rho}")
    if not x0.is_floating_point() or x0.ndim == 0:
        raise TypeError(f"x0 must be a floating-point batch, not {x0.dtype} of shape {tuple(x0.shape)}")
    if not isinstance(sigma, Tensor):
        sigma = torch.full((), sigma, dtype=torch.float64, device=x0.device)
    if sigma.numel() != 1 and not (sigma.shape[:1] == x0.shape[:1] and sigma.numel() == len(x0)):
        raise ValueError(f"sigma must hold one number or one for each of {len(x0)} samples, not {sigma.shape}")

    sigma = sigma.to(x0.device, torch.float64).reshape(-1).expand(len(x0))
    grid = SigmaGrid(steps, sigma_min, sigma_max, rho)
    sigma_target = grid.sigma(grid.index(sigma) + span)

    x, x_target = _couple_samples(x0, sigma, sigma_target, _sample_pair_noise(x0, coupling, generator))
    return x, x_target, sigma_target.to(torch.promote_types(x0.dtype, torch.float32))


def _sample_pair_noise(like: Tensor, coupling: Coupling, generator: torch.Generator | None = None) -> RandomInputs:
    return tuple(torch.empty_like(like).normal_(generator=generator) for _ in range(2 if coupling == "markov" else 1))


def _couple_samples(x0: Tensor, sigma: Tensor, sigma_target: Tensor, noise: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return (x, x_target). With one noise tensor both share it, and a second one is the Markov increment."""
    x_target = torch.addcmul(x0, noise[0], reshape_per_sample(sigma_target, x0))
    if len(noise) == 1:
        return torch.addcmul(x0, noise[0], reshape_per_sample(sigma, x0)), x_target
    remainder = (sigma**2 - sigma_target**2).clamp(min=0).sqrt()
    return torch.addcmul(x_target, noise[1], reshape_per_sample(remainder, x0)), x_target


@dataclass(frozen=True, kw_only=True)
class TDSettings:
    """Settings of --objective td."""

    span: Positive[float] = 1.0
    """Grid steps between the student's noise level and the target's, k."""
    stride: Positive[float | None] = None
    """Grid steps of the transition whose means are matched. Defaults to 1 for ddpm and ddim, else 0.25."""
    lam: NonNegative[float] = 0.5
    """Weight of the denoising loss."""
    family: FamilyName = "edm"
    """The diffusion process."""
    weighting: Weighting = "pair"
    """The paper's weight, the released code's, or none."""
    coupling: Coupling = "markov"
    """Whether the student's sample is the target's with fresh noise, or shares its noise."""
    grid_steps: Annotated[int, at_least(2)] = 18
    """edm, ve and vp: levels of the grid that the span and the stride count in."""
    eta: Fraction[float] = 0.0
    """ddim: η, from 0 (deterministic) to 1 (DDPM)."""


@dataclass(frozen=True, kw_only=True)
class TD(TDSettings, EDM):
    """Temporal-difference training: EDM's denoiser is matched to its own EMA at a lower noise level.

    The network is called as for `EDM`. The family "edm" has log-normal noise levels and one fused loss, and the others
    have uniform times. All families share one preconditioned denoiser, so weights carry over between them.

    Example:
        >>> network = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1)
        >>> diffperf.objectives.TD()(network, 0.5 * torch.randn(4, 1, 4, 4)).backward()
    """

    settings_class = TDSettings
    group = "td"
    has_target = target_average = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.family in DISCRETE_FAMILIES and (self.span % 1 or self._stride % 1):
            raise SettingError(f"`span` and `stride` must be integers for {self.family}", self.group)
        if self.process and self.span + self._stride > (last := self.process.last_step):
            raise SettingError(f"`span` and `stride` must add up to at most the grid's {last} steps", self.group)
        if self.eta and self.family != "ddim":
            raise SettingError("`eta` applies to `family` ddim only", self.group)

    def with_defaults(self, *, precisions: Collection[str] = (), batch_size: int | None = None) -> Self:
        return replace(self, stride=self._stride)

    def list_unused_settings(self) -> list[str]:
        return ["grid_steps"] if self.family in DISCRETE_FAMILIES and self.grid_steps != TDSettings.grid_steps else []

    @property
    def _stride(self) -> float:
        return self.stride or (1.0 if self.family in DISCRETE_FAMILIES else 0.25)

    @property
    def process(self) -> Family | None:
        """The family's process, or None for EDM's."""
        last = self.grid_steps - 1
        return {"ve": VE(last), "vp": VP(last), "ddpm": DDPM(), "ddim": DDPM()}.get(self.family)

    def sample_times_and_noise(self, like: Tensor) -> RandomInputs:
        if self.family == "edm":
            return sample_sigma(like), *_sample_pair_noise(like, self.coupling)
        return torch.rand(len(like), dtype=torch.float64, device=like.device), *_sample_pair_noise(like, self.coupling)

    def make_inputs(self, x0: Tensor, random_inputs: RandomInputs, backend: str) -> Inputs:
        if process := self.process:
            return self._make_process_inputs(process, x0, random_inputs)
        # Samples outside the grid stay in the target pass, so shapes never change.
        sigma, *noise = random_inputs
        grid = SigmaGrid(self.grid_steps)
        sigma_target = grid.sigma(grid.index(sigma.double()) + self.span)
        x, x_target = _couple_samples(x0, sigma.double(), sigma_target, noise)
        student = compute_network_inputs(x, sigma, self.data_std)
        target = compute_network_inputs(x_target, sigma_target.to(sigma.dtype), self.data_std)
        return Inputs(student, target, (x0, x, x_target, sigma))

    def _make_process_inputs(self, process: Family, x0: Tensor, random_inputs: RandomInputs) -> Inputs:
        quantile, *noise = random_inputs
        time = process.compute_time(quantile)
        has_target = time >= self.span + self._stride
        time_target = torch.where(has_target, time - self.span, time)
        sigma, sigma_target = process.compute_sigma(time), process.compute_sigma(time_target)
        x, x_target = _couple_samples(x0, sigma, sigma_target, noise)

        c_out, c_out_target = (
            schedules.compute_preconditioning(level, self.data_std)[1] for level in (sigma, sigma_target)
        )
        eta = self.eta if self.family == "ddim" else float(self.coupling == "markov")
        gain = process.compute_posterior(time, (time - self._stride).clamp(min=0), eta)[0]
        gain_target = process.compute_posterior(time_target, (time_target - self._stride).clamp(min=0), eta)[0]
        weight = schedules.compute_td_weight(gain * c_out, gain_target * c_out_target, self.weighting)
        # For a sample without a target, these coefficients make the TD term the base loss.
        gain, gain_target = torch.where(has_target, gain, 1 / c_out), torch.where(has_target, gain_target, 0)
        weight = torch.where(has_target, weight, 1)
        student = compute_network_inputs(x, sigma, self.data_std)
        target = compute_network_inputs(x_target, sigma_target, self.data_std)
        return Inputs(student, target, (x0, x, x_target, sigma, sigma_target, gain, gain_target, weight))

    def loss(self, f: Tensor, f_target: Tensor | None, inputs: tuple[Tensor, ...], backend: str) -> Tensor:
        assert f_target is not None
        if self.family == "edm":
            x0, x, x_target, sigma = inputs
            return ops.td_loss(
                *(f, f_target, x0, x, x_target, sigma),
                span=self.span,
                stride=self._stride,
                lam=self.lam,
                weighting=self.weighting,
                coupling=self.coupling,
                sigma_data=self.data_std,
                steps=self.grid_steps,
                backend=backend,
            )
        x0, x, x_target, sigma, sigma_target, gain, gain_target, weight = inputs
        d = ops.edm_output(f, x, sigma, sigma_data=self.data_std, backend=backend)
        d_target = ops.edm_output(f_target, x_target, sigma_target, sigma_data=self.data_std, backend=backend)
        base = ops.edm_loss(f, x0, x, sigma, sigma_data=self.data_std, backend=backend)
        return ops.td_residual(d, d_target, x0, gain, gain_target, weight, backend=backend) + self.lam * base

    def compute_time_quantile(self, random_inputs: RandomInputs) -> Tensor:
        return super().compute_time_quantile(random_inputs) if self.family == "edm" else random_inputs[0]

    @property
    def default_sampler(self) -> str:
        return _DEFAULT_SAMPLING[self.family][0]

    @property
    def default_steps(self) -> int:
        return _DEFAULT_SAMPLING[self.family][1]

    def get_sampling_levels(self, steps: int) -> int | Sequence[float]:
        process = self.process
        return steps if process is None else process.compute_sigma(process.compute_sampling_times(steps)).tolist()

    def run_sampler(self, name: str, network: Network, noise: Tensor, steps: int, **options: Any) -> Tensor:
        if name == "ddim":
            options.setdefault("eta", self.eta)
        return super().run_sampler(name, network, noise, steps, **options)
