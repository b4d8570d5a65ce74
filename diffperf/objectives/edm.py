"""The denoising objective of EDM (Karras et al., 2022)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from diffperf import ops
from diffperf.objectives.base import Inputs, Network, Objective, RandomInputs
from diffperf.reference.schedules import compute_c_noise
from diffperf.samplers import ancestral, heun

LOG_SIGMA_MEAN, LOG_SIGMA_STD = -1.2, 1.2


def sample_sigma(x0: Tensor) -> Tensor:
    return torch.empty(len(x0), device=x0.device, dtype=x0.dtype).normal_(LOG_SIGMA_MEAN, LOG_SIGMA_STD).exp()


@dataclass(frozen=True, kw_only=True)
class EDM(Objective):
    """EDM's denoising loss at log-normal noise levels (arxiv.org/abs/2206.00364).

    The network is called as `network(c_in·x, c_noise)`. The samplers are heun (the default), ancestral and ddim.

    Example:
        >>> network = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1)
        >>> diffperf.objectives.EDM()(network, 0.5 * torch.randn(4, 1, 4, 4)).backward()
    """

    prediction = "denoiser"
    samplers: ClassVar = {"heun": ("churn", "churn_range", "churn_noise"), "ancestral": (), "ddim": ("eta",)}
    default_sampler: ClassVar[Any] = "heun"
    default_steps: ClassVar[Any] = 18

    def sample_times_and_noise(self, like: Tensor) -> RandomInputs:
        return sample_sigma(like), torch.randn_like(like)

    def make_inputs(self, x0: Tensor, random_inputs: RandomInputs, backend: str) -> Inputs:
        sigma, noise = random_inputs
        x, x_in = ops.edm_input(x0, noise, sigma, sigma_data=self.data_std, backend=backend)
        return Inputs((x_in, compute_c_noise(sigma)), None, (x0, x, sigma))

    def loss(self, f: Tensor, f_target: Tensor | None, inputs: tuple[Tensor, ...], backend: str) -> Tensor:
        x0, x, sigma = inputs
        return ops.edm_loss(f, x0, x, sigma, sigma_data=self.data_std, backend=backend)

    def rescale_losses(self, losses: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            return losses
        valid_count = mask.reshape(len(mask), -1).sum(1).clamp(min=1)
        # `size / tensor` multiplies by a rounded reciprocal, which is not exactly 1 for a mask that is all True.
        return losses / (valid_count.double() / mask[0].numel()).to(losses.dtype)

    def compute_time_quantile(self, random_inputs: RandomInputs) -> Tensor:
        return torch.special.ndtr((random_inputs[0].log() - LOG_SIGMA_MEAN) / LOG_SIGMA_STD)

    def get_sampling_levels(self, steps: int) -> int | Sequence[float]:
        """Return the sampler's noise levels, or their count on EDM's grid."""
        return steps

    def run_sampler(self, name: str, network: Network, noise: Tensor, steps: int, **options: Any) -> Tensor:
        if name == "ddim":
            options.setdefault("eta", 0.0)
        sampler: Any = heun if name == "heun" else ancestral
        return sampler(network, noise, self.get_sampling_levels(steps), **options, **self.get_sampler_options())
