"""`save_pretrained`: a directory with the stock diffusers model, which is loaded and compared before it is kept."""

import json
from collections import deque
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, distributed, nn

from diffperf.conversion.comparison import compute_relative_error, list_unsaved_state, use_reproducible_float32
from diffperf.conversion.copies import copy_lazily, gather_float32
from diffperf.conversion.models import list_diffusers_classes
from diffperf.conversion.pretrained import read_json, read_pretrained
from diffperf.conversion.sources import read_source
from diffperf.conversion.stock_weights import WEIGHTS_STEM, attach_stored_weights, iterate_stock_weights, write_weights
from diffperf.conversion.weights import is_sharded, reshard, write_on_main_process
from diffperf.model_utils import bind_conditions
from diffperf.model_utils.fingerprint import make_synthetic_inputs
from diffperf.model_utils.training_record import get_recorded_normalization, get_training_record
from diffperf.objectives.registry import OBJECTIVES, describe_objective
from diffperf.pipelines.model_card import MODEL_CARD, format_model_card
from diffperf.runtime.files import expand_path, write_directory_atomically
from diffperf.runtime.precision import HALF_TYPES
from diffperf.runtime.torch_internals import pytree

VERSION = 2  # Version 1 had no `num_inference_steps`.
MANIFEST, EXTRA = "diffperf.json", "diffperf.safetensors"
_TOLERANCE = 3e-4  # Both passes are float32, and differ by the rounding of merged adapters alone.


def save_pretrained(network: Any, directory: Path) -> None:
    """Write the converted `network` to `directory`, whole or not at all. Collective for a sharded network."""
    if not list_diffusers_classes(network.model) or network.scheduler is None:
        raise ValueError("save_pretrained needs a diffusers model with its scheduler; use trainer.save or export")
    directory, is_collective = expand_path(directory), is_sharded(network)
    write_on_main_process(lambda: _check_replaceable(directory), is_collective)
    live, expected = compute_reference(network)
    extra = {name: part for name, part in get_recorded_normalization(network)._asdict().items() if part is not None}
    if network.stride is not None:
        extra |= {name: gather_float32(weight) for name, weight in network.stride.state_dict(prefix="stride.").items()}
    weights = iterate_stock_weights(network.model)

    def write_directory() -> None:
        try:
            with write_directory_atomically(directory) as partial:
                write_weights(weights, sum(map(Tensor.numel, network.model.parameters())), partial)
                save_file({name: value.cpu().clone() for name, value in extra.items()}, partial / EXTRA)
                for name, content in _format_text_files(live).items():
                    (partial / name).write_text(content, encoding="utf-8")
                _check_directory(partial, live, network, expected)
        except ValueError as error:
            raise ValueError(f"{directory} was not written: {error}") from error
        finally:
            deque(weights, maxlen=0)  # The other ranks gather every weight.

    if is_collective and distributed.get_rank() != 0:
        deque(weights, maxlen=0)
    write_on_main_process(write_directory, is_collective)


def _check_replaceable(directory: Path) -> None:
    present = {path.name for path in directory.iterdir()} if directory.exists() else set()
    own = {MANIFEST, EXTRA, "config.json", "scheduler_config.json"}
    if MANIFEST in present and read_json(directory / MANIFEST).get("num_inference_steps"):
        own.add(MODEL_CARD)
    foreign = [name for name in present - own if not name.startswith(WEIGHTS_STEM)]
    if foreign or (present and MANIFEST not in present):
        raise FileExistsError(f"{directory} holds other files than a converted model's; choose another directory")


def format_model_config(model: Any) -> dict[str, Any]:
    """Return the config from which diffusers rebuilds `model`, a copy that this call updates."""
    # Its forward reads the config's attributes, which an assignment changes alone.
    model.register_to_config(**{name: getattr(model.config, name) for name in model.config.keys() & vars(model.config)})
    config = json.loads(model.to_json_string()) | {"_class_name": list_diffusers_classes(model)[0]}
    config.pop("_name_or_path", None)
    return config


def _format_text_files(network: Any) -> dict[str, str]:
    manifest = {
        "version": VERSION,
        "objective": _describe_trained_objective(network),
        "time_embedding": network.time_embedding,
        "num_inference_steps": network.num_inference_steps,
    }
    files = {
        MANIFEST: json.dumps(manifest, indent=2),
        "config.json": json.dumps(format_model_config(network.model), indent=2),
        "scheduler_config.json": network.scheduler.to_json_string(),
    }
    return files | ({MODEL_CARD: format_model_card(network, is_lora=False)} if network.num_inference_steps else {})


def _describe_trained_objective(network: Any) -> dict[str, Any] | None:
    """A subclass that only trains in another way is stored as the built-in objective whose sampler it has."""
    if description := (record := get_training_record(network)).get("objective"):
        return description
    times = {name: value for name, value in record["options"].items() if name in ("t_min", "t_max")}
    objective = replace(network.objective, **times)  # A user's own loop records these alone.
    base = next((kind for kind in type(objective).__mro__ if kind in OBJECTIVES.values()), None)
    methods = ("run_sampler", "ddim_form")
    if base is None or any(getattr(type(objective), name) is not getattr(base, name) for name in methods):
        raise ValueError(f"diffperf.load cannot sample as {type(objective).__name__} does; use trainer.save or export")
    return describe_objective(base(**{field.name: getattr(objective, field.name) for field in fields(base)}))


def _compute_output(float32_copy: nn.Module, network: nn.Module) -> Tensor | None:
    """Return the output for synthetic inputs of the shapes that `network` trained on, or None if those are unknown."""
    if (input_spec := get_training_record(network).get("inputs")) is None:
        return None
    device = next(network.parameters()).device
    inputs, conditions = make_synthetic_inputs(input_spec, device)
    inputs, conditions = pytree.tree_map_only(
        Tensor, lambda x: x.float() if x.dtype in HALF_TYPES.values() else x, (inputs, dict(conditions))
    )
    with use_reproducible_float32(device):
        return bind_conditions(float32_copy, conditions)(*inputs)


def compute_reference(network: nn.Module) -> tuple[Any, Tensor | None]:
    """Return a lazy float32 copy of `network` and, if it can be computed, its output for synthetic inputs."""
    reshard(network)
    live = copy_lazily(network, next(network.parameters()).device, lambda _, weight: gather_float32(weight))
    with suppress(RuntimeError, IndexError, ValueError):  # A model may reject synthetic values.
        return live, _compute_output(live, network)
    return live, None


def _check_directory(directory: Path, live: Any, network: Any, expected: Tensor | None) -> None:
    device = next(live.parameters()).device
    with torch.random.fork_rng(devices=[]):
        model, scheduler = read_pretrained(str(directory))
    model, stride = attach_stored_weights(model, directory, device), None
    if live.stride is not None:
        stored = load_file(directory / EXTRA)
        stride = copy_lazily(network.stride, device, lambda name, _: stored[f"stride.{name}"].to(device))
    check_loaded_model(model, scheduler, stride, live=live, network=network, expected=expected)


def check_loaded_model(
    model: nn.Module, scheduler: Any, stride: nn.Module | None, *, live: Any, network: Any, expected: Tensor | None
) -> None:
    """Raise a ValueError unless the loaded parts compute what `network` does, by the results of `compute_reference`."""
    _round_buffers_alike(model, live.model)
    source = read_source(scheduler, live.objective.sigma_data).to(next(live.parameters()).device)
    options = {name: getattr(live, name) for name in ("time_embedding", "num_inference_steps")}
    loaded = type(live)(model, source, live.objective, stride, scheduler=scheduler, **options)

    problem = "its outputs cannot be compared, as before the first training step"
    if expected is not None and (actual := _compute_output(loaded, network)) is not None:
        if (error := compute_relative_error(actual, expected)) <= _TOLERANCE:
            return
        problem = f"the output of the saved model differs from the network's by {error:.2%}"
    unsaved = sorted(list_unsaved_state(live.model, loaded.model))
    if unsaved or expected is not None:
        examples = f" ({'; '.join(unsaved[:6])})" if unsaved else ""
        raise ValueError(
            f"{problem}. The model has state outside its config and weights, such as FreeU or a hook{examples}; "
            "remove it before training, or use trainer.save or trainer.export, which keep the model as it is"
        )


def _round_buffers_alike(model: nn.Module, live_model: nn.Module) -> None:
    """Casting a model to 16 bits rounds constants, such as rotary tables, that loading computes again."""
    live_buffers = dict(live_model.named_buffers(remove_duplicate=False))
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point() and name in live_buffers:
            for dtype in HALF_TYPES.values():
                if torch.equal(rounded := buffer.to(dtype).to(buffer.dtype), live_buffers[name]):
                    buffer.copy_(rounded)
