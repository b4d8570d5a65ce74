"""MeanFlow (Geng, Deng, Bai, Kolter and He, 2025)."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import torch
from torch import Tensor

from diffperf import ops
from diffperf.model_utils.normalization import DATA_STD
from diffperf.networks.embeddings import SecondTime
from diffperf.objectives.base import Inputs, Network, Objective, RandomInputs, zero_padding
from diffperf.objectives.flow_map_form import FlowMapForm
from diffperf.reference.schedules import reshape_per_sample
from diffperf.runtime.settings import FractionBelowOne, NonNegative, Positive, between
from diffperf.samplers import mean_velocity


@dataclass(frozen=True, kw_only=True)
class MeanFlowSettings:
    """Settings of --objective meanflow."""

    t_mean: Annotated[float, between(-40, 40)] = -0.6
    """The mean of the logit of t, where the flow map starts."""
    t_std: Positive[float] = 1.6
    """The standard deviation of the logit of t."""
    r_mean: Annotated[float, between(-40, 40)] = -4.0
    """The mean of the logit of r, where the flow map ends. An r above t becomes t."""
    r_std: Positive[float] = 1.6
    """The standard deviation of the logit of r."""
    t_max: Annotated[Positive[float | None], between(0, 1)] = None
    """The time at which sampling starts, and the largest t. Defaults to 1, or the pretrained model's last level."""
    equal_share: FractionBelowOne[float] = 0.25
    """The fraction of samples with r = t, which is flow matching."""
    power: NonNegative[float] = 0.75
    """A sample's squared error L is divided by (L + eps)^power, which gets no gradient."""
    eps: Positive[float] = 1e-3
    """The eps of that divisor."""
    guidance: Positive[float] = 1.0
    """The weight of classifier-free guidance in the target, so that a guided step takes 1 NFE. 1 disables it."""
    second_time: SecondTime | None = None
    """The network's second time, r or t − r. Defaults to stride, which is t − r."""
    time_scale: Positive[float | None] = None
    """Multiplies the times before the network embeds them. Defaults to 1."""


@dataclass(frozen=True, kw_only=True)
class MeanFlow(MeanFlowSettings, Objective):
    """MeanFlow (arxiv.org/abs/2505.13447): regression of the mean velocity between two times, with a JVP as the target.

    The network is called as `network(z, t, r)`, with r ≤ t. The sampler is mean_velocity.

    Example:
        >>> network = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1, second_time="stride", time_scale=1)
        >>> diffperf.objectives.MeanFlow()(network, 0.5 * torch.randn(4, 1, 4, 4)).backward()
    """

    settings_class = MeanFlowSettings
    group = "meanflow"
    prediction = "mean velocity"
    predicts_with = ("second_time", "time_scale")
    samplers: ClassVar = {"mean_velocity": ("grid",)}
    default_sampler, default_steps = "mean_velocity", 2
    has_tangent = converts = True
    time_count = 2

    def with_defaults(self, *, precisions: Collection[str] = (), batch_size: int | None = None) -> Self:
        return replace(self, **self.get_network_options())

    def get_network_options(self) -> dict[str, Any]:
        return {"second_time": self.second_time or "stride", "time_scale": self.time_scale or 1.0}

    def get_sampler_options(self) -> dict[str, Any]:
        return super().get_sampler_options() | {"t_max": self.t_max}

    @property
    def guides_target(self) -> bool:
        return self.guidance != 1

    def run_networks(self, student: Network, target: Network, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        if self.guides_target:
            (z, t, _), (velocity, *_) = inputs.student, inputs.loss
            unconditional = zero_padding(target(z, t, t), inputs.mask)
            # In place, since the loss and the tangent's direction share this tensor.
            velocity.lerp_(unconditional.to(velocity.dtype), 1 - self.guidance)
        return super().run_networks(student, target, inputs)

    def sample_times_and_noise(self, like: Tensor) -> RandomInputs:
        t_normal, r_normal = torch.randn(2, len(like), dtype=torch.float64, device=like.device)
        t, r = torch.sigmoid(self.t_mean + self.t_std * t_normal), torch.sigmoid(self.r_mean + self.r_std * r_normal)
        t = t if self.t_max is None else t.clamp(max=self.t_max)
        is_equal = torch.rand_like(t) < self.equal_share
        return t, torch.where(is_equal, t, torch.minimum(r, t)), torch.randn_like(like)

    def make_inputs(self, x0: Tensor, random_inputs: RandomInputs, backend: str) -> Inputs:
        t, r, noise = random_inputs
        x0 = x0 * (DATA_STD / self.data_std)  # The paper mixes unit noise with images.
        velocity = noise - x0
        return Inputs((torch.lerp(x0, noise, reshape_per_sample(t, x0)), t, r), (velocity,), (velocity, t, r))

    def loss(self, f: Tensor, f_target: Tensor | None, inputs: tuple[Tensor, ...], backend: str) -> Tensor:
        assert f_target is not None
        velocity, t, r = inputs
        return ops.meanflow_loss(f, f_target, velocity, t, r, power=self.power, eps=self.eps, backend=backend)

    @property
    def noise_std(self) -> float:
        return 1.0

    def ddim_form(self, t: Tensor) -> FlowMapForm:
        gain, one = DATA_STD / self.data_std, torch.ones_like(t)
        return FlowMapForm(gain * (1 - t), t, -gain * one, one)

    def compute_time_of_level(self, sigma: float) -> float | None:
        t = sigma / (sigma + self.data_std / DATA_STD)
        return t if t < (self.t_max or 1) else None

    def compute_time_quantile(self, random_inputs: RandomInputs) -> Tensor:
        return torch.special.ndtr((random_inputs[0].logit() - self.t_mean) / self.t_std)

    def run_sampler(self, name: str, network: Network, noise: Tensor, steps: int, **options: Any) -> Tensor:
        del options["randn_like"], options["backend"]  # The sampler is deterministic and calls no op.
        return mean_velocity(network, noise, steps, **options, **self.get_sampler_options())
