"""A trained network with its objective, which is what `diffperf.load` returns for a checkpoint or a saved model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.exporting.plan import SamplerPlan, check_export_steps, record_plan
from diffperf.exporting.program import write_program
from diffperf.model_utils import Conditions, bind_guidance
from diffperf.model_utils.conditions import drop_conditions, expand_conditions
from diffperf.model_utils.training_record import get_recorded_normalization
from diffperf.objectives import checks
from diffperf.objectives.base import Objective


@dataclass(repr=False)
class Sampler:
    """Samples from a trained network, and exports its sampler.

    Attributes:
        network: The network, with its EMA weights.
        objective: The objective that trained it, which provides the samplers.
        step: The number of training steps.

    Example:
        >>> sampler = diffperf.load("fast-unet")  # doctest: +SKIP
        >>> sampler.sample(torch.randn(8, 3, 32, 32), steps=2)  # doctest: +SKIP
    """

    network: nn.Module
    objective: Objective
    step: int = 0
    unconditional: Conditions = field(default_factory=dict)
    backend: str = "auto"

    @torch.no_grad()
    def sample(
        self,
        noise: Tensor,
        /,
        steps: int | None = None,
        *,
        sampler: str | None = None,
        sampler_options: dict[str, Any] | None = None,
        guidance: float | Tensor | None = None,
        unconditional: Conditions | None = None,
        **conditions: Any,
    ) -> Tensor:
        """Generate samples in the data's original scale.

        Args:
            noise: Standard normal float32 noise of shape (B, ...).
            steps: The number of sampling steps. Defaults to the objective's.
            sampler: The name of one of the objective's samplers.
            sampler_options: That sampler's options, such as `grid`.
            guidance: The weight of classifier-free guidance. A tensor is passed to the network as a condition.
            unconditional: The conditions that mean "none", for classifier-free guidance.
            **conditions: The network's keyword arguments.

        Returns:
            A tensor with the shape of `noise`.

        Example:
            >>> sampler.sample(noise, steps=2, labels=labels)  # doctest: +SKIP
        """
        bound_conditions, guidance_scale, unconditional = self._split_guidance(guidance, unconditional, **conditions)
        network = _bind_conditions(
            self.network, self._check_inputs(noise, bound_conditions), unconditional, guidance_scale
        )
        options = sampler_options or {}
        samples = self.objective.sample(network, noise, steps, sampler=sampler, backend=self.backend, **options)
        return get_recorded_normalization(self.network).to_data(samples)

    def export(self, path: str | PathLike[str], noise: Tensor, /, steps: int | None = None, **arguments: Any) -> None:
        """Write `sample` as a program of the noise and the conditions, which runs without diffperf.

        Args:
            path: A file name that ends in .pt2 or .onnx. An existing file is replaced once the new one is checked.
            noise: An example of shape (B, ...). The program takes any batch size.
            steps: The number of sampling steps, at most 1,000.
            **arguments: The other arguments of `sample`, with example conditions.

        Example:
            >>> sampler.export("sampler.pt2", noise, steps=2, labels=labels)  # doctest: +SKIP
        """
        plan = self.build_plan(steps, arguments.pop("sampler", None), arguments.pop("sampler_options", None) or {})
        self.write_plan(Path(path), plan, noise, *self._split_guidance(**arguments))

    def build_plan(self, steps: int | None, sampler: str | None, options: dict[str, Any]) -> SamplerPlan:
        check_export_steps(steps)
        return record_plan(partial(self.objective.sample, steps=steps, sampler=sampler, backend="reference", **options))

    def write_plan(
        self,
        path: Path,
        plan: SamplerPlan,
        noise: Tensor,
        conditions: Conditions,
        guidance_scale: float,
        unconditional: Conditions,
        postprocess: Callable[[Tensor], Tensor] | None = None,
        overwrite: bool = True,
    ) -> None:
        """Export `plan`. `postprocess` replaces the inverse of the data's normalisation."""
        self._check_inputs(noise, conditions)
        postprocess = postprocess or get_recorded_normalization(self.network).to_data

        def run_plan(module: nn.Module, noise: Tensor, conditions: Conditions) -> Tensor:
            bound_conditions = expand_conditions(conditions, noise.shape[0], noise.device)
            return postprocess(
                plan.run(_bind_conditions(module, bound_conditions, unconditional, guidance_scale), noise)
            )

        write_program(path, self.network, run_plan, noise, conditions, overwrite=overwrite)

    def _check_inputs(self, noise: Tensor, conditions: Conditions) -> Conditions:
        return checks.check_samples("noise", noise, conditions, self.objective, next(self.network.parameters()).device)

    def _split_guidance(
        self, /, guidance: float | Tensor | None = None, unconditional: Conditions | None = None, **conditions: Any
    ) -> tuple[Conditions, float, Conditions]:
        """Return the conditions, the scale of classifier-free guidance, and the conditions that mean "none"."""
        unconditional = unconditional or self.unconditional
        if isinstance(guidance, Tensor):  # A condition of that name, as Flux has.
            return conditions | {"guidance": guidance}, 1.0, unconditional
        checks.check_guidance(guidance_scale := 1.0 if guidance is None else guidance, unconditional)
        return conditions, guidance_scale, unconditional


def _bind_conditions(
    network: nn.Module, bound_conditions: Conditions, unconditional: Conditions, guidance_scale: float
) -> Callable[..., Tensor]:
    return bind_guidance(
        network,
        bound_conditions,
        bound_conditions if guidance_scale == 1 else drop_conditions(bound_conditions, unconditional),
        guidance_scale,
    )
