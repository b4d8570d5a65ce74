"""Comparing a model that was loaded from disk with the live one: by their outputs, and by their structure."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.runtime.precision import set_matmul_precision
from diffperf.runtime.torch_internals import module_hook_tables

_PLAIN_TYPES = (bool, int, float, str, type(None))
_IGNORED_ATTRIBUTES = ("training", "gradient_checkpointing", "fused_projections")


@contextmanager
def use_reproducible_float32(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Run without gradients, autocast or TF32, on seeded generators whose states are restored afterwards."""
    is_cuda = device.type == "cuda"
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[device] if is_cuda else []),
        torch.autocast(device.type, enabled=False),
        set_matmul_precision("fp32"),
    ):
        torch.default_generator.manual_seed(seed)
        if is_cuda:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual − expected‖ / ‖expected‖, or inf for another shape or values that are not finite."""
    if actual.shape != expected.shape:
        return math.inf
    error = float((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))
    return error if math.isfinite(error) else math.inf


def list_unsaved_state(live: nn.Module, loaded: nn.Module) -> list[str]:
    """Describe what the layers of `live` have beside their weights, and the same layers of `loaded` do not."""
    differences = []
    for name, layer in loaded.named_modules():
        live_layer, prefix = live.get_submodule(name), f"{name}." if name else ""
        differences += [f"{prefix}{each}" for each in _list_layer_differences(live_layer, layer)]
    return differences


def _list_layer_differences(live: Any, loaded: nn.Module) -> Iterator[str]:
    hook_count, loaded = _count_forward_hooks(live), getattr(loaded, "base_layer", loaded)
    while hasattr(live, "base_layer"):  # A peft adapter.
        live = live.base_layer
        hook_count += _count_forward_hooks(live)
    if hook_count > _count_forward_hooks(loaded):
        yield "forward has a hook"
    if "forward" in vars(live) or _unwrap(type(live).forward) is not _unwrap(type(loaded).forward):
        yield f"forward is not that of {type(loaded).__name__}"
    for name in vars(live).keys() | vars(loaded).keys():
        value, loaded_value = vars(live).get(name), vars(loaded).get(name)
        if name.startswith("_") or name in _IGNORED_ATTRIBUTES:
            continue
        if name == "processor" and type(value).__name__.removeprefix("Fused") != type(loaded_value).__name__:
            yield f"processor is {type(value).__name__}"
        elif isinstance(value, _PLAIN_TYPES) and isinstance(loaded_value, _PLAIN_TYPES) and value != loaded_value:
            yield f"{name} = {value!r}"
    for name, buffer in loaded.named_buffers(recurse=False):
        if not torch.equal(getattr(live, name), buffer):
            yield f"{name} has other values"


def _count_forward_hooks(module: nn.Module) -> int:
    return sum(map(len, module_hook_tables(module)[:2]))


def _unwrap(function: Any) -> Any:
    """`diffperf.patch` wraps a forward, and keeps its results."""
    return _unwrap(function.__wrapped__) if hasattr(function, "__wrapped__") else function
