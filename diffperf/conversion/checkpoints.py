"""Checkpoints of converted networks: they omit LoRA's frozen base, and store what identifies the conversion."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.conversion.weights import gather_tensor
from diffperf.model_utils.fingerprint import check_fingerprint, restore_input_spec
from diffperf.model_utils.modes import load_unmerged
from diffperf.runtime.checkpoint import find_shape_mismatch, read_checkpoint, read_training_metadata

SIGNATURE_PREFIX = "source."
_VALUES_PER_TENSOR = 8
_SIGNATURE_TOLERANCE = 2**-7  # Relative. A bfloat16 copy counts as the same model.


def get_frozen_base(network: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that LoRA has frozen, by name."""
    names = getattr(network, "frozen_by_lora", ())
    return {name: weight for name in names if not (weight := network.get_parameter(name)).requires_grad}


def remove_frozen_base(state: dict[str, Tensor], base: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state`, whose keys are "GROUP.parameter_name", without the parameters in `base`."""
    return {name: tensor for name, tensor in state.items() if name.partition(".")[2] not in base}


def compute_signatures(base: dict[str, Tensor], teacher: nn.Module | None = None) -> dict[str, Tensor]:
    """Return sampled values of the frozen base and of the teacher, whose weights a checkpoint does not store."""
    teacher_weights = [] if teacher is None else list(teacher.get_submodule("model").parameters())
    groups: dict[str, Sequence[Tensor]] = {"base": list(base.values()), "teacher": teacher_weights}
    return {
        SIGNATURE_PREFIX + name: torch.cat(list(map(sample_values, tensors)))
        for name, tensors in groups.items()
        if tensors
    }


def sample_values(tensor: Tensor) -> Tensor:
    """Return a few evenly spaced float32 elements on the CPU. Collective for a sharded tensor."""
    tensor = gather_tensor(tensor)
    indices = torch.arange(min(_VALUES_PER_TENSOR, tensor.numel()), device=tensor.device) * max(
        tensor.numel() // _VALUES_PER_TENSOR, 1
    )
    return tensor.take(indices).float().cpu()


def check_signatures(path: Path, saved: dict[str, Tensor], actual: dict[str, Tensor]) -> None:
    """Raise a ValueError if the frozen base or the teacher is not the one that the checkpoint was trained with."""
    for name in actual.keys() & saved.keys():
        has_same_shape = saved[name].shape == actual[name].shape
        if not has_same_shape or not torch.allclose(saved[name], actual[name], _SIGNATURE_TOLERANCE, 1e-6):
            part = name.removeprefix(SIGNATURE_PREFIX)
            raise ValueError(f"{path} was trained with another {part}; convert the pretrained model of that run")


def describe_conversion(network: Any) -> dict[str, Any]:
    """Return, as JSON, the settings of a converted network that its weights depend on, or {} for another network."""
    if not hasattr(network, "fit_objective"):
        return {}
    lora_scales = {
        scale
        for layer in network.model.modules()
        if hasattr(layer, "lora_alpha") and isinstance(getattr(layer, "scaling", None), dict)
        for scale in layer.scaling.values()
    }
    settings = {
        "prediction_type of the scheduler or source": network.source.prediction,
        "noise schedule of the scheduler": network.source.summarize_levels(),
        "lora_alpha / r": sorted(lora_scales),
        "num_inference_steps": network.num_inference_steps,
        "time_embedding": network.stride_targets,
    }
    grid = list(getattr(network.objective, "time_grid", None) or ())
    return {"settings": settings, "time_grid": grid, "image_token_count": network.image_token_count}


def check_conversion(network: Any, notes: dict[str, Any], path: Path) -> None:
    """Raise a ValueError that names a setting in which `network` differs from the conversion that `notes` describe."""
    saved, actual = notes.get("conversion"), describe_conversion(network)
    if not saved or not actual:
        return
    comparisons = [(name, value, actual["settings"].get(name)) for name, value in saved["settings"].items()]
    if saved["time_grid"] and network.num_inference_steps:
        grid = network.apply_time_grid(network.objective, saved["image_token_count"]).time_grid
        comparisons.append(("time grid of the scheduler", saved["time_grid"], list(grid)))
    for name, saved_value, actual_value in comparisons:
        if not _is_same_setting(saved_value, actual_value):
            raise ValueError(
                f"{path} was trained with another {name}: the checkpoint has {_format_setting(saved_value)}, this "
                f"conversion has {_format_setting(actual_value)}; call diffperf.convert with the arguments of that run"
            )


def _is_same_setting(saved: Any, actual: Any) -> bool:
    if isinstance(saved, list) and isinstance(actual, list):
        return len(saved) == len(actual) and all(map(_is_same_setting, saved, actual))
    return math.isclose(saved, actual, rel_tol=1e-3) if type(saved) is type(actual) is float else saved == actual


def _format_setting(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_setting, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def restore_conversion(network: Any, notes: dict[str, Any]) -> None:
    """Give a converted network the `t_max` and the fixed shift that the checkpoint was trained with."""
    if not hasattr(network, "fit_objective"):
        return
    objective = network.objective
    if "t_max" in (settings := notes.get("settings") or {}) and network.num_inference_steps is None:
        objective = replace(objective, t_max=settings["t_max"])
    network.image_token_count = (notes.get("conversion") or {}).get("image_token_count")
    network.set_objective(objective)


def load_ema_weights(network: nn.Module, path: Path, verify: bool = True) -> int:
    """Fill any network with a checkpoint's EMA, and return the step.

    A network whose tensors or conversion differ is left unchanged. With `verify`, the filled network must also
    reproduce the saved one's output on synthetic inputs.
    """
    saved, step, _ = read_checkpoint(path, ("average.", SIGNATURE_PREFIX))
    notes = read_training_metadata(path)
    check_conversion(network, notes, path)
    state = {f"average.{name}": tensor for name, tensor in network.state_dict().items()}
    names = getattr(network, "frozen_by_lora", ())  # For sampling, the adapters may be frozen too.
    base: dict[str, Tensor] = {name: network.get_parameter(name) for name in names if f"average.{name}" not in saved}
    average = {name: tensor for name, tensor in saved.items() if not name.startswith(SIGNATURE_PREFIX)}
    if difference := find_shape_mismatch(average, remove_frozen_base(state, base)):
        raise ValueError(f"{path} belongs to another network or objective: {difference}")
    check_signatures(path, saved, compute_signatures(base))
    load_unmerged(network, {name.removeprefix("average."): tensor for name, tensor in (state | average).items()})
    if verify:
        check_fingerprint(network, notes, path)
    restore_conversion(network, notes)
    restore_input_spec(network, notes)
    return step
