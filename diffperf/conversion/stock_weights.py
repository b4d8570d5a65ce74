"""The float32 weights of a converted model in its stock class's layout, written and read a tensor at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from diffperf.conversion.copies import copy_lazily, copy_module, gather_float32
from diffperf.conversion.models import FUSED_PROJECTIONS

WEIGHTS_STEM = "diffusion_pytorch_model"
# One shard is in memory at a time.
_SHARD_COUNT, _MIN_SHARD_BYTES, _MAX_SHARD_BYTES = 8, 2**25, 2**31


def iterate_stock_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the state dict with adapters merged and fused projections split. Collective for a sharded model."""
    persistent_names = set(model.state_dict())

    def visit(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
        if hasattr(module, "base_layer") or hasattr(module, "modules_to_save"):
            from diffperf.conversion.lora import merge_layer

            layer = merge_layer(copy_module(module, lambda weight: gather_float32(weight).clone(), gather_float32))
            yield from layer.state_dict(prefix=prefix).items()
            return
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if isinstance(tensor, nn.Parameter) or prefix + name in persistent_names:
                yield prefix + name, gather_float32(tensor)
        children = (item for name, child in _list_children(module) for item in visit(child, f"{prefix}{name}."))
        is_fused = getattr(module, "fused_projections", False)
        yield from _split_projections(module, dict(children), prefix).items() if is_fused else children

    return visit(model, "")


def _list_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, with every name of a layer that is used twice."""
    return [(name, child) for name, child in vars(module)["_modules"].items() if child is not None]


def _split_projections(attention: Any, state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    # diffusers' older attention class keeps its fused layers after unfusing, and only its processor changes.
    is_used = hasattr(attention, "unfuse_projections") or "Fused" in type(attention.processor).__name__
    for fused_name, part_names in FUSED_PROJECTIONS.items():
        for kind in ("weight", "bias"):
            fused = state.pop(f"{prefix}{fused_name}.{kind}", None)
            if fused is not None and is_used:
                names = [f"{prefix}{name}.{kind}" for name in part_names]
                state.update(zip(names, fused.split([len(state[name]) for name in names]), strict=True))
    return state


def write_weights(weights: Iterator[tuple[str, Tensor]], element_count: int, directory: Path) -> None:
    """Write `weights`, which have about `element_count` elements in all, as diffusers' safetensors shards."""
    shard_limit = min(max(4 * element_count // _SHARD_COUNT, _MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
    shard: dict[str, Tensor] = {}
    shard_names: list[list[str]] = []
    total_bytes = shard_bytes = 0

    def write_shard() -> None:
        save_file(shard, directory / str(len(shard_names)), metadata={"format": "pt"})
        shard_names.append(list(shard))
        shard.clear()

    for name, tensor in weights:
        if tensor.isnan().any():
            raise ValueError(f"the weight {name} contains NaN")
        if shard and shard_bytes + tensor.nbytes > shard_limit:
            write_shard()
            shard_bytes = 0
        shard[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        shard_bytes, total_bytes = shard_bytes + tensor.nbytes, total_bytes + tensor.nbytes
    write_shard()

    shard_count, weight_map = len(shard_names), dict[str, str]()
    for index, names in enumerate(shard_names):
        suffix = f"-{index + 1:05d}-of-{shard_count:05d}" if shard_count > 1 else ""
        file = (directory / str(index)).rename(directory / f"{WEIGHTS_STEM}{suffix}.safetensors")
        weight_map |= dict.fromkeys(names, file.name)
    if shard_count > 1:
        content = json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
        (directory / f"{WEIGHTS_STEM}.safetensors.index.json").write_text(content, encoding="utf-8")


def attach_stored_weights(model: nn.Module, directory: Path, device: torch.device) -> nn.Module:
    """Return a copy of `model` that reads each weight from `directory` when it uses it, and then releases it."""
    files: dict[str, Path] = {}
    for path in directory.glob(f"{WEIGHTS_STEM}*.safetensors"):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    for name in sorted(files.keys() - model.state_dict().keys()):
        raise ValueError(f"the model has the weight {name}, for which {type(model).__name__} has no layer")

    def read_weight(name: str, _: Tensor) -> Tensor:
        with safe_open(files[name], "pt") as file:  # An open file would keep the pages that were read resident.
            return file.get_tensor(name).to(device)

    return copy_lazily(model, device, read_weight)
