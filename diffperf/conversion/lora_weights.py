"""`save_lora_weights`: a LoRA, a scheduler and a model card that stock diffusers loads."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from diffperf.conversion.copies import copy_lazily, copy_module, gather_float32
from diffperf.conversion.saving import check_loaded_model, compute_reference, format_model_config
from diffperf.conversion.weights import is_sharded, write_on_main_process
from diffperf.pipelines.model_card import MODEL_CARD, format_model_card, get_lora_prefix
from diffperf.runtime.extras import import_extra
from diffperf.runtime.files import expand_path, write_directory_atomically

LORA_WEIGHTS, SCHEDULER_CONFIG = "pytorch_lora_weights.safetensors", "scheduler_config.json"


def save_lora_weights(network: Any, directory: Path) -> None:
    """Write the LoRA of the converted `network` to `directory`, whole or not at all. Collective if it is sharded."""
    _check_network(network)
    directory, is_collective = expand_path(directory), is_sharded(network)
    write_on_main_process(lambda: _check_replaceable(directory), is_collective)
    live, expected = compute_reference(network)
    files = {
        LORA_WEIGHTS: save(_collect_lora_weights(network), metadata={"format": "pt"}),
        SCHEDULER_CONFIG: network.scheduler.to_json_string().encode(),
        MODEL_CARD: format_model_card(network, is_lora=True).encode(),
    }
    # Every rank checks the files' contents, because each layer of a sharded base model is gathered as it runs.
    try:
        model = _load_into_stock_model(network, format_model_config(live.model), files[LORA_WEIGHTS])
        scheduler = type(network.scheduler).from_config(json.loads(files[SCHEDULER_CONFIG]))
        check_loaded_model(model, scheduler, None, live=live, network=network, expected=expected)
    except ValueError as error:
        raise ValueError(f"{directory} was not written: {error}") from error

    def write_files() -> None:
        with write_directory_atomically(directory) as partial:
            for name, content in files.items():
                (partial / name).write_bytes(content)

    write_on_main_process(write_files, is_collective)


def _check_network(network: Any) -> None:
    if network.num_inference_steps is None:
        raise ValueError(
            "save_lora_weights needs a network converted with num_inference_steps, because a stock pipeline gives no "
            "second time; use save_pretrained"
        )
    if not network.frozen_by_lora:
        raise ValueError("save_lora_weights needs a network converted with lora; use save_pretrained for all weights")
    if network.scheduler is None or not hasattr(network.model, "load_lora_adapter"):
        raise ValueError(
            "save_lora_weights needs a diffusers model that loads LoRAs, with its scheduler, got "
            f"{type(network.model).__name__}; use save_pretrained or trainer.export"
        )


def _check_replaceable(directory: Path) -> None:
    """Only an earlier result of `save_lora_weights` may be replaced."""
    names = {path.name for path in directory.iterdir()} if directory.exists() else set()
    is_earlier_result = names == {LORA_WEIGHTS, SCHEDULER_CONFIG, MODEL_CARD}
    if names and not (is_earlier_result and b"by diffperf" in (directory / MODEL_CARD).read_bytes()):
        raise FileExistsError(f"{directory} holds other files than a distilled LoRA's; choose another directory")


def _collect_lora_weights(network: Any) -> dict[str, Tensor]:
    """Return the adapters under diffusers' keys. `lora_B` absorbs the scaling, since a loader assumes alpha = rank."""
    from diffperf.conversion.lora import ADAPTER

    model, frozen_names, weights = network.model, set(network.frozen_by_lora), {}
    for name, parameter in model.named_parameters():
        layer_name, separator, suffix = name.partition(".lora_")
        if not separator and (parameter.requires_grad or f"model.{name}" not in frozen_names):
            raise ValueError(f"{name} is trained, and a stock LoRA has no key for it; use save_pretrained")
        if not separator:
            continue
        weight = gather_float32(parameter).cpu()
        if not weight.isfinite().all():
            raise ValueError(f"the weight {name} is not finite, so training has diverged")
        if suffix.startswith("B."):
            weight = weight * model.get_submodule(layer_name).scaling[ADAPTER]
        key = f"{get_lora_prefix(model)}.{layer_name}.lora_{suffix.replace(f'.{ADAPTER}', '')}"
        weights[key] = weight.clone(memory_format=torch.contiguous_format)
    return weights


def _load_into_stock_model(network: Any, config: dict[str, Any], lora_file: bytes) -> nn.Module:
    """Return a new stock model that has loaded `lora_file`, and that reads its other weights from `network`."""
    from diffperf.conversion.lora import ADAPTER

    model_class = getattr(import_extra("diffusers", "diffusers"), config["_class_name"])
    with torch.random.fork_rng(devices=[]):
        with import_extra("accelerate", "lora").init_empty_weights():
            model = model_class.from_config(config)
        model = copy_module(model, lambda weight: torch.zeros(()).expand(weight.shape))
        model.load_lora_adapter(load(lora_file), prefix=get_lora_prefix(model), adapter_name=ADAPTER)
    device, pretrained = next(network.parameters()).device, network.model.state_dict()
    for name, buffer in model.named_buffers():
        if name in pretrained:
            buffer.copy_(pretrained[name])

    def read_weight(name: str, weight: Tensor) -> Tensor:
        if ".lora_" not in name and name not in pretrained:
            raise ValueError(f"the model lacks {name}, which a stock {model_class.__name__} has")
        return weight.to(device) if ".lora_" in name else gather_float32(pretrained[name])

    return copy_lazily(model, device, read_weight)
