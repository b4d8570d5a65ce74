"""`diffperf.convert`."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from diffperf.conversion import defaults
from diffperf.conversion.checkpoints import sample_values
from diffperf.conversion.copies import copy_sharing_weights
from diffperf.conversion.models import (
    check_model,
    find_time_embeddings,
    measure_embedding_width,
    remove_fused_projections,
)
from diffperf.conversion.network import Converted
from diffperf.conversion.schedulers import build_fixed_step_scheduler, rebuild_scheduler
from diffperf.conversion.sources import read_source
from diffperf.conversion.stride import StrideEmbedding
from diffperf.model_utils.normalization import Normalization
from diffperf.model_utils.training_record import get_recorded_normalization, get_training_record, record_training
from diffperf.objectives.base import Objective
from diffperf.objectives.edm import EDM
from diffperf.runtime.extras import import_extra
from diffperf.runtime.settings import SettingError


def convert(
    model: nn.Module,
    source: Any,
    objective: Objective,
    *,
    lora: Any = None,
    num_inference_steps: int | None = None,
    sample_shape: Sequence[int] | None = None,
    time_embedding: str | None = None,
    mean: Tensor | float | None = None,
    scale: Tensor | float | None = None,
    sharding: Literal["none", "fsdp"] | None = None,
) -> Converted:
    """Make a pretrained model a few-step network, whose flow maps are its DDIM steps before any training.

    Args:
        model: The pretrained model. It is not modified, and shares the memory of the weights that do not train.
        source: Its diffusers scheduler, "edm" for `model(c_in x, ¼ ln σ)`, or "flow" for `model(z, τ)` that returns
            noise − data.
        objective: `IMM`, `Consistency` or `MeanFlow`. A trainer's objective takes its unset settings from this one.
        lora: A rank or a `peft.LoraConfig`. By default the model's own weights train.
        num_inference_steps: Train for this step count alone, on the scheduler's grid. The architecture then stays as
            it is, so a stock pipeline can run the result.
        sample_shape: The shape of one sample, at which `num_inference_steps` fixes a resolution-dependent shift.
            Defaults to that of the first training batch.
        time_embedding: The name of the module that embeds the time, in a class of your own.
        mean: With `scale`, the normalisation statistics of a model that was trained on (data − mean) / scale.
        scale: See `mean`.
        sharding: "fsdp" leaves the float32 copy of the weights to a sharded `Trainer`, which makes it shard by shard.

    Returns:
        A module that is called as `network(x, t, s, **conditions)`, with x of shape (B, ...) and times of shape (B,).

    Example:
        >>> model = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1)  # Stands for a pretrained EDM denoiser.
        >>> network = diffperf.convert(model, "edm", diffperf.objectives.IMM())
        >>> network(torch.randn(2, 1, 4, 4), torch.full((2,), 0.8), torch.full((2,), 0.2)).shape
        torch.Size([2, 1, 4, 4])
    """
    defaults.check_few_step(objective)
    if sharding not in (None, "none", "fsdp"):
        raise SettingError(f'`sharding` must be "fsdp" or "none", got {sharding!r}')
    record = get_training_record(model)
    sigma_data = record.get("options", {}).get("sigma_data") or objective.data_std
    scheduler = None if isinstance(source, str) else rebuild_scheduler(source)
    parameterization = read_source(source if scheduler is None else scheduler, sigma_data)
    check_model(model, parameterization)
    if "prediction" in record and (record["prediction"], source) != (EDM.prediction, "edm"):
        prediction = record["prediction"]
        raise ValueError(f'model was trained as a {prediction}; only a denoiser can be converted, with source="edm"')
    has_stock_grid = num_inference_steps is not None and scheduler is not None
    fitted = defaults.resolve_objective(objective, parameterization, sigma_data, has_stock_grid=has_stock_grid)
    if num_inference_steps is not None:
        defaults.check_fixed_step(fitted)
        if type(num_inference_steps) is not int or num_inference_steps < 1:
            raise SettingError(f"`num_inference_steps` must be a positive integer, got {num_inference_steps!r}")
        if scheduler is not None:
            max_level = defaults.compute_max_level(fitted)
            scheduler = build_fixed_step_scheduler(scheduler, num_inference_steps, max_level)
            parameterization = read_source(scheduler, sigma_data)
            if parameterization.prediction == "flow" and max_level < math.inf:
                warnings.warn("t_max has no effect: a stock flow-matching scheduler starts from noise", stacklevel=2)

    normalization, first_weight = _build_normalization(model, mean, scale), next(model.parameters())
    model_copy, stride = copy_sharing_weights(model), None
    # New weights are initialised from a fixed seed, and the caller's RNG state is preserved.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        if num_inference_steps is None:
            width = measure_embedding_width(find_time_embeddings(model_copy, time_embedding)[0], first_weight)
            torch.default_generator.manual_seed(0)
            stride = StrideEmbedding(width, fitted.time_scale)
            stride.to(first_weight.device, torch.float64 if first_weight.dtype == torch.float64 else None)
        else:
            torch.default_generator.manual_seed(0)
            remove_fused_projections(model_copy)
        if lora is not None:
            import_extra("peft", "lora")
            from diffperf.conversion.lora import add_adapters

            add_adapters(model_copy, lora)
    if lora is None:
        _unfreeze_pretrained(model_copy)
    defers_copy = sharding == "fsdp" and all(parameter.requires_grad for parameter in model_copy.parameters())
    _copy_trainable_weights(model_copy, defers_copy)

    options: dict[str, Any] = {"time_embedding": time_embedding, "num_inference_steps": num_inference_steps}
    network = Converted(
        model_copy, parameterization.to(first_weight.device), fitted, stride, scheduler=scheduler, **options
    )
    network.source_units, network.shares_pretrained_weights = tuple(normalization), defers_copy
    if lora is not None:
        weights = network.named_parameters(remove_duplicate=False)
        network.frozen_by_lora = tuple(name for name, weight in weights if not weight.requires_grad)
    tracked_weights = (
        network.named_parameters() if stride is None else stride.time.output.named_parameters("stride.time.output")
    )
    network.initial_values = {name: sample_values(weight) for name, weight in tracked_weights if weight.requires_grad}
    record_training(network, units=network.source_units)
    network.fit_objective(fitted, sample_shape=sample_shape)
    return network


def _build_normalization(model: nn.Module, mean: Tensor | float | None, scale: Tensor | float | None) -> Normalization:
    if mean is None and scale is None:
        return get_recorded_normalization(model)
    tensors = (torch.as_tensor(x).cpu() for x in (0 if mean is None else mean, 1 if scale is None else scale))
    means, scales = (tensor.detach().float().clone() for tensor in torch.broadcast_tensors(*tensors))
    if not means.isfinite().all():
        raise ValueError(f"mean must be finite, got {mean}")
    if not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"scale must be finite and positive, got {scale}")
    return Normalization(means, scales)


def _unfreeze_pretrained(model: nn.Module) -> None:
    """Set `requires_grad` if the whole model was frozen for inference, or its base was frozen by a peft adapter."""
    has_adapters = any(hasattr(module, "adapter_layer_names") for module in model.modules())
    if has_adapters or not any(parameter.requires_grad for parameter in model.parameters()):
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())


def _copy_trainable_weights(model: nn.Module, defers_copy: bool) -> None:
    """Copy the trainable parameters in at least float32, and upcast 16-bit buffers of a float32 model."""
    for parameter in model.parameters():
        if parameter.requires_grad and not defers_copy:
            parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
    if defers_copy or all(parameter.dtype == torch.float32 for parameter in model.parameters()):
        for buffer in model.buffers():
            if buffer.is_floating_point() and buffer.element_size() == 2:
                buffer.data = buffer.data.float()
