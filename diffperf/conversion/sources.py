"""A pretrained model's parameterization: its input, timestep and prediction at each noise level."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffperf.conversion.schedulers import compute_noise_levels, get_family
from diffperf.reference.schedules import compute_c_noise

# EDM samples between 0.002 and 80 at sigma_data 0.5, but trains on unbounded levels. In multiples of sigma_data:
_EDM_LEVELS = 1e-4, 166.0  # IMM's first time is at 165.7.
_CHAIN_PREDICTIONS = ("epsilon", "sample", "v_prediction")
_PURE_NOISE_LEVEL = 1e6  # Stands for the infinite last level of a chain with zero terminal SNR.


class Mixture(NamedTuple):
    """For each sample, the float64 coefficients of the clean sample D and of unit noise ε."""

    data: Tensor | float
    noise: Tensor | float


class Source(nn.Module):
    """The parameterization of a model that was trained on the noise levels from `levels[0]` to `levels[-1]`.

    `prediction` is "flow", "edm", "edm_v", "score", or that of a variance-preserving chain with one level a timestep.
    """

    log_levels: Tensor

    def __init__(self, prediction: str, levels: Sequence[float], sigma_data: float = 1.0, timesteps: int = 1) -> None:
        super().__init__()
        self.prediction, self.sigma_data, self.timesteps = prediction, sigma_data, timesteps
        self.lowest, self.highest = levels[0], levels[-1]
        self._last_level = self.highest
        if prediction in _CHAIN_PREDICTIONS:  # In fixed point, so that `network.half()` does not round them.
            if self.highest == math.inf:
                self.highest, self._last_level = levels[-2], max(_PURE_NOISE_LEVEL, 2 * levels[-2])
            table = torch.tensor([*levels[:-1], self._last_level], dtype=torch.float64)
            fixed_point = (table.log() * 2**48).round().long()
            self.register_buffer("log_levels", fixed_point, persistent=False)

    def summarize_levels(self) -> list[float]:
        """Return a few numbers that identify the noise schedule: for a chain, its length and σ at five timesteps."""
        if self.prediction == "flow":
            return [self.timesteps]
        if self.prediction not in _CHAIN_PREDICTIONS:
            return [float(self.sigma_data), float(self.lowest), float(self.highest)]
        levels = (self.log_levels.double() / 2**48).exp().tolist()
        return [len(levels), *(levels[(len(levels) - 1) * quarter // 4] for quarter in range(5))]

    def forward(self, signal: Tensor, spread: Tensor) -> tuple[Mixture, Tensor, Mixture]:
        """Return the model's input, timestep and output at the level `spread` / `signal`, clamped to its range."""
        if self.prediction == "flow":
            tau = spread / (signal + spread)
            return Mixture(signal / (signal + spread), tau), tau * self.timesteps, Mixture(-1, 1)
        sigma = (spread / signal.clamp(min=1e-30)).clamp(self.lowest, self._last_level)
        if self.prediction == "score":
            return Mixture(torch.ones_like(sigma), sigma), sigma, Mixture(0, -1 / sigma)
        alpha = (sigma**2 + self.sigma_data**2).rsqrt()
        beta = sigma * alpha
        if self.prediction in ("edm", "edm_v"):
            gain = self.sigma_data if self.prediction == "edm" else -self.sigma_data
            return Mixture(alpha, beta), compute_c_noise(sigma), Mixture(beta / gain, -gain * alpha)
        table = self.log_levels.double() / 2**48  # Between two timesteps, log σ is linear.
        below = (sigma.detach().log()[:, None] >= table[1:-1]).sum(1)
        time = below + (sigma.log() - table[below]) / (table[below + 1] - table[below])
        outputs = {"epsilon": Mixture(0, 1), "sample": Mixture(1, 0), "v_prediction": Mixture(-beta, alpha)}
        return Mixture(alpha, beta), time.clamp(0, table.shape[0] - 1), outputs[self.prediction]


def read_source(source: Any, sigma_data: float) -> Source:
    """Read "flow", "edm" or a result of `rebuild_scheduler`. `sigma_data` is for "edm"."""
    if source == "flow":
        return Source("flow", (0, math.inf))
    if source == "edm":
        return Source("edm", [sigma_data * level for level in _EDM_LEVELS], sigma_data)
    if isinstance(source, str):
        raise ValueError(f'the source must be "edm", "flow" or a diffusers scheduler, not {source!r}')
    name, family = type(source).__name__, get_family(source)
    config, prediction = source.config, source.config.get("prediction_type", "epsilon")

    def raise_unsupported(setting: str, reason: str) -> None:
        raise ValueError(f"cannot convert a model whose {name} has {setting}={config.get(setting)!r}: {reason}")

    if family == "score":
        return Source("score", (config.sigma_min, config.sigma_max))
    if family == "edm":
        if prediction not in ("epsilon", "v_prediction"):
            raise_unsupported("prediction_type", "it must be epsilon or v_prediction")
        levels = config.sigma_min, config.sigma_max
        return Source("edm" if prediction == "epsilon" else "edm_v", levels, config.sigma_data)
    if family == "flow":
        if config.get("invert_sigmas"):
            raise_unsupported("invert_sigmas", 'its time runs the other way; wrap the model to fit the source "flow"')
        if config.get("use_flow_sigmas") and prediction != "flow_prediction":
            raise_unsupported("prediction_type", "with use_flow_sigmas it must be flow_prediction")
        return Source("flow", (0, math.inf), timesteps=config.num_train_timesteps)  # A shift only spaces the steps.
    if prediction not in _CHAIN_PREDICTIONS:
        raise_unsupported("prediction_type", f"it must be one of {', '.join(_CHAIN_PREDICTIONS)}")
    if config.get("timestep_type") == "continuous" and prediction == "v_prediction":
        raise_unsupported("timestep_type", "its model does not take the chain's timesteps")
    sigmas = compute_noise_levels(source)
    if len(sigmas) < 2 or not (sigmas[:-1].isfinite().all() and sigmas[0] > 0 and (sigmas.diff() > 0).all()):
        setting = "beta_schedule" if config.get("trained_betas") is None else "trained_betas"
        raise ValueError(f"the {setting} of this {name} must give at least two finite, positive, rising noise levels")
    return Source(prediction, sigmas.tolist())
