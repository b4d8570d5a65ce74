"""A sampler as a table of linear coefficients.

Every sampler is linear in its noise, the network's outputs and its fresh noise. Running it once on unit vectors gives
the weights in float64, so an exported graph holds the network's calls and weighted sums, and nothing else.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from diffperf.objectives.base import Network
from diffperf.runtime.settings import SettingError

MAX_EXPORT_STEPS = 1000


def check_export_steps(steps: int | None) -> None:
    if steps is not None and steps > MAX_EXPORT_STEPS:
        raise SettingError(f"`steps` must be at most {MAX_EXPORT_STEPS} in an export, which unrolls them, got {steps}")


class SamplerPlan(NamedTuple):
    """A step is the weights of the network's input and its times, or None to draw fresh noise.

    Weights multiply the values so far: the noise, and the result of each earlier step. `weights` give the samples.
    """

    steps: list[tuple[list[float], list[float]] | None]
    weights: list[float]

    def run(self, network: Network, noise: Tensor) -> Tensor:
        values = [noise]

        def combine_values(weights: list[float]) -> Tensor:
            terms = [weight * value for weight, value in zip(weights, values, strict=False) if weight]
            return sum(terms[1:], terms[0]) if terms else torch.zeros_like(noise)

        for step in self.steps:
            if step is None:
                values.append(torch.randn_like(noise))
            else:
                times = [noise.new_full(noise.shape[:1], time, dtype=torch.float64) for time in step[1]]
                values.append(network(combine_values(step[0]), *times).to(noise.dtype))
        return combine_values(self.weights)


def record_plan(sample: Callable[..., Tensor], size: int = 1) -> SamplerPlan:
    """Run `sample(network, noise, randn_like=...)` on vectors of `size`, and again if it has more values than that."""
    steps: list[tuple[list[float], list[float]] | None] = []

    def make_unit_vector() -> Tensor:
        return (torch.arange(size, device="cpu") == len(steps)).double()[None]

    def record_call(x: Tensor, *times: Tensor) -> Tensor:
        steps.append((x[0].tolist(), list(map(float, times))))
        return make_unit_vector()

    def randn_like(_: Tensor) -> Tensor:
        steps.append(None)
        return make_unit_vector()

    samples = sample(record_call, make_unit_vector(), randn_like=randn_like)
    return SamplerPlan(steps, samples[0].tolist()) if len(steps) < size else record_plan(sample, len(steps) + 1)
