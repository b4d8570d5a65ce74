"""The converted network: a pretrained model, with input and output scalings that make its flow map a DDIM step."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.conversion import defaults
from diffperf.conversion.checkpoints import sample_values
from diffperf.conversion.lora_weights import save_lora_weights
from diffperf.conversion.models import count_image_tokens, find_time_embeddings, list_diffusers_classes, prepare_model
from diffperf.conversion.saving import save_pretrained
from diffperf.conversion.schedulers import compute_grid_levels, fix_dynamic_shift, has_dynamic_shift
from diffperf.conversion.sources import Source
from diffperf.conversion.stride import StrideEmbedding, run_with_stride
from diffperf.model_utils import Conditions
from diffperf.model_utils.training_record import record_training
from diffperf.objectives.base import Objective
from diffperf.objectives.flow_map_form import FlowMapForm
from diffperf.reference.schedules import reshape_per_sample
from diffperf.runtime.precision import HALF_TYPES
from diffperf.runtime.settings import SettingError
from diffperf.runtime.torch_internals import pytree

_FLUX = "FluxTransformer2DModel"
_EXACT_CONDITIONS = ("guidance", "img_ids", "txt_ids", "time_ids")  # They enter sinusoids, so 16 bits are too few.
# Default learning rates. That of training from scratch would destroy a large pretrained model.
_SMALL_MODEL_LR, _LARGE_MODEL_LR, _MAX_SMALL_PARAMETER_COUNT = 1e-3, 1e-4, 5_000_000


class Converted(nn.Module):
    """What `diffperf.convert` returns. It is called as `network(x, t, s, **conditions)`.

    Attributes:
        model: Its copy of the pretrained model.
        objective: The objective with the settings that the conversion resolved.
        stride: The embedding of t − s, or None with a fixed `num_inference_steps`.

    Example:
        >>> model = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1)
        >>> diffperf.convert(model, "edm", diffperf.objectives.IMM(), num_inference_steps=4).objective.default_steps
        4
    """

    fixed_units = casts_inputs = True
    time_dtype = torch.float64
    second_time = "stride"
    source_units: tuple[Tensor | None, ...] = ()
    frozen_by_lora: tuple[str, ...] = ()
    shares_pretrained_weights = False  # Until a trainer has sharded them, for `convert(..., sharding="fsdp")`.
    image_token_count: int | None = None  # The resolution at which a dynamic shift is fixed.

    def __init__(
        self,
        model: nn.Module,
        source: Source,
        objective: Any,
        stride: StrideEmbedding | None,
        *,
        scheduler: Any,
        time_embedding: str | None,
        num_inference_steps: int | None,
    ) -> None:
        super().__init__()
        self.model, self.source, self.stride, self.objective = model, source, stride, objective
        self.time_embedding, self.num_inference_steps, self._scheduler = time_embedding, num_inference_steps, scheduler
        self.time_scale, self.training, self._classes = (
            objective.time_scale,
            model.training,
            list_diffusers_classes(model),
        )
        prepare_model(model)
        self.stride_targets: list[str] = []  # The modules to whose output the embedding of t − s is added.
        if stride is not None:
            targets = find_time_embeddings(model, time_embedding)
            self.stride_targets = [name for name, module in model.named_modules() if module in targets]
            for module in targets:
                module.register_forward_hook(stride.add_to_output)
        # The largest weight, 16-bit ones first, gives the dtype. A tuple avoids registering its layer twice.
        weights = [(layer, *item) for layer in model.modules() for item in layer.named_parameters(recurse=False)]
        self._dtype_reference = max(weights, key=lambda each: (each[2].element_size() == 2, each[2].numel()))[:2]
        self.initial_values: dict[str, Tensor] = {}  # Of the weights that show whether it has been trained.
        self.set_objective(objective)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.shares_pretrained_weights else getattr(*self._dtype_reference).dtype

    @property
    def fine_tuning_lr(self) -> float:
        parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        return _LARGE_MODEL_LR if parameter_count > _MAX_SMALL_PARAMETER_COUNT else _SMALL_MODEL_LR

    @property
    def scheduler(self) -> Any:
        """A new stock scheduler to save with the model, or None. With `num_inference_steps`, it is the sampler."""
        if self._scheduler is None or self.num_inference_steps is None:
            return copy.deepcopy(self._scheduler)
        return fix_dynamic_shift(self._scheduler, self.image_token_count)

    @property
    def is_untrained(self) -> bool:
        pairs = ((self.get_parameter(name), values) for name, values in self.initial_values.items())
        is_unchanged = (torch.equal(sample_values(weight), values.to(weight.dtype).float()) for weight, values in pairs)
        return bool(self.initial_values) and all(is_unchanged)

    def apply_time_grid(self, objective: Any, image_token_count: int | None) -> Any:
        """Return `objective` with the times of `num_inference_steps`, if that is fixed."""
        if self.num_inference_steps is None:
            return objective
        if self._scheduler is None:
            return defaults.apply_uniform_grid(objective, self.num_inference_steps)
        scheduler = fix_dynamic_shift(self._scheduler, image_token_count)
        levels = compute_grid_levels(scheduler, self.num_inference_steps, uniform_sigmas=_FLUX in self._classes)
        return defaults.apply_stock_grid(objective, self.source, levels)

    def set_objective(self, objective: Any) -> None:
        """Make `objective`, with this network's time grid, the one whose settings `fit_objective` hands on."""
        self.objective = objective = self.apply_time_grid(objective, self.image_token_count)
        self._fitted_objectives: dict[tuple[Any, ...], Objective] = {}
        record_training(self, **objective.get_sampler_record())

    def fit_objective(
        self, objective: Objective, precisions: Sequence[str] = (), sample_shape: Sequence[int] | None = None
    ) -> Objective:
        """Return `objective` with its unset settings taken from the conversion, and the times that the model allows.

        Args:
            objective: A few-step objective that reads the output as the one given to `convert` does.
            precisions: Those of the passes, which decide the default minimum gap.
            sample_shape: The shape of one training sample. The first one fixes a resolution-dependent shift.
        """
        defaults.check_few_step(objective)
        is_shift_open = self.num_inference_steps and self.image_token_count is None
        if sample_shape is not None and is_shift_open and has_dynamic_shift(self._scheduler):
            self.image_token_count = count_image_tokens(self.model, sample_shape)
            self.set_objective(self.objective)
        precisions = (*precisions, *(name for name, dtype in HALF_TYPES.items() if dtype == self.dtype))
        if (key := (objective, precisions)) not in self._fitted_objectives:  # A user's own loop asks in every step.
            self._fitted_objectives[key] = self._resolve_objective(objective).with_defaults(precisions=precisions)
        return self._fitted_objectives[key]

    def _resolve_objective(self, objective: Any) -> Objective:
        converted, fitted = self.objective, defaults.inherit_settings(objective, self.objective)
        for name in ("prediction", "sigma_data", "schedule", "parameterization"):
            if (requested := getattr(fitted, name, None)) != (expected := getattr(converted, name, None)):
                raise ValueError(f"the network was converted for {name} {expected}, not {requested}")
        if self.num_inference_steps is None:
            return defaults.limit_to_source(fitted, self.source)
        defaults.check_fixed_step(fitted)
        if fitted.t_max != converted.t_max and fitted.t_max < converted.time_grid[0]:
            raise SettingError(f"`num_inference_steps` has fixed the times; give `t_max` {fitted.t_max} to convert")
        return replace(fitted, time_grid=converted.time_grid, initial_std=converted.initial_std)

    def forward(self, x: Tensor, t: Tensor, s: Tensor, /, **conditions: Any) -> Tensor:
        if self.shares_pretrained_weights:
            raise RuntimeError('a network converted with sharding="fsdp" runs only in a Trainer with sharding="fsdp"')
        form = self.objective.ddim_form(t.double())
        stride = None if self.stride is None else t.double() - s.double()
        output, data, noise = self._predict_x0_and_noise(x, form, stride, conditions)
        coefficients = form.data * data + form.noise * noise
        return x * reshape_per_sample(coefficients[0], x) + output * reshape_per_sample(coefficients[1], x)

    def _predict_x0_and_noise(
        self, x: Tensor, form: FlowMapForm, stride: Tensor | None, conditions: Conditions
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the model's raw output, and the (2, B) coefficients of x and that output in x0 (D), and in ε."""
        signal, spread, sigma_data = form.signal, form.spread, self.objective.sigma_data
        model_input, time, model_output = self.source(signal, spread)
        variance = (sigma_data * signal) ** 2 + spread**2
        gain = (((sigma_data * model_input.data) ** 2 + model_input.noise**2) / variance).sqrt()
        output = self._call_model(x * reshape_per_sample(gain, x), time, stride, dict(conditions)).to(x.dtype)

        # The model's input and its output are two mixtures of D and ε, which Cramer's rule solves for them.
        determinant = model_input.data * model_output.noise - model_input.noise * model_output.data
        data = torch.stack([gain * model_output.noise, -model_input.noise]) / determinant
        noise = torch.stack([-gain * model_output.data, model_input.data]) / determinant
        # Outside the model's noise levels, D and ε do not add up to x, so the residual is split between them.
        total = signal * data + spread * noise
        residual = torch.stack([1 - total[0], -total[1]]) / variance
        return output, data + sigma_data**2 * signal * residual, noise + spread * residual

    def _call_model(self, z: Tensor, time: Tensor, stride: Tensor | None, conditions: dict[str, Any]) -> Tensor:
        dtype, time_dtype = self.dtype, torch.promote_types(self.dtype, torch.float32)
        exact_inputs: tuple[Tensor, ...] = (time.to(time_dtype),)
        if _FLUX in self._classes and (guidance := conditions.get("guidance")) is not None:
            exact_inputs += (guidance.to(time_dtype) * 1000,)

        def run_model() -> Tensor:
            if not self._classes:
                return _extract_prediction(self.model(z.to(dtype), time.to(time_dtype), **conditions), z)
            timestep = time * 1e-3 if _FLUX in self._classes else time
            renamed = {"class_labels" if name == "labels" else name: value for name, value in conditions.items()}
            return _extract_prediction(self.model(z.to(dtype), timestep=timestep.to(time_dtype), **renamed), z)

        def cast_condition(path: tuple[Any, ...], value: Any) -> Any:
            is_exact = self._classes and getattr(path[-1], "key", None) in _EXACT_CONDITIONS
            return (
                value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() and not is_exact else value
            )

        if dtype not in HALF_TYPES.values():
            return run_with_stride(run_model, stride, exact_inputs)
        conditions = pytree.tree_map_with_path(cast_condition, conditions)
        with torch.autocast(z.device.type, dtype, cache_enabled=False):  # It casts the times and the adapters.
            return run_with_stride(run_model, stride, exact_inputs)

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Write the stock diffusers model in float32, with its LoRA merged, and its scheduler.

        The result is loaded again and compared with this network first, and `diffperf.load` opens it. For a sharded
        network, call this on every rank.

        Args:
            folder: A new or empty directory, or an earlier result of this method, which is replaced.

        Example:
            >>> trainer.average.save_pretrained("fast-unet")  # doctest: +SKIP
        """
        save_pretrained(self, Path(folder))

    def save_lora_weights(self, directory: str | PathLike[str]) -> None:
        """Write the LoRA, the scheduler and a model card, for a stock pipeline's `load_lora_weights`.

        The network needs `lora` and `num_inference_steps`. The LoRA is first loaded by diffusers and compared with this
        network. For a sharded network, call this on every rank.

        Args:
            directory: A new or empty directory, or an earlier result of this method, which is replaced.

        Example:
            >>> trainer.average.save_lora_weights("fast")  # doctest: +SKIP
            >>> pipeline.load_lora_weights("fast")  # doctest: +SKIP
        """
        save_lora_weights(self, Path(directory))


def _extract_prediction(output: Any, z: Tensor) -> Tensor:
    """Return the prediction in a model's output, without the channels of a learnt variance."""
    if not isinstance(output, Tensor):
        output = output[0] if isinstance(output, tuple) else getattr(output, "sample", output)
        if not isinstance(output, Tensor):
            raise TypeError(f"the model must return a tensor, not {type(output).__name__}")
        if output.ndim == z.ndim > 2 and output.shape[1] == 2 * z.shape[1]:
            output = output[:, : z.shape[1]]
    if output.shape != z.shape:
        raise ValueError(f"the model's output has shape {tuple(output.shape)}, but its input has {tuple(z.shape)}")
    return output
