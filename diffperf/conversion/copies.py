"""Copies of a module that take no memory for its weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.conversion.weights import gather_tensor
from diffperf.runtime.torch_internals import parameter_table


def copy_module[Module: nn.Module](
    module: Module, map_parameter: Callable[[Tensor], Tensor], map_buffer: Callable[[Tensor], Tensor] = torch.clone
) -> Module:
    """Return a deep copy whose tensors are the results of the two functions, without any wrapping by FSDP2."""
    memo: dict[int, Any] = {id(buffer): map_buffer(buffer) for buffer in module.buffers()}
    memo |= {id(weight): nn.Parameter(map_parameter(weight), weight.requires_grad) for weight in module.parameters()}
    wrapped = {part: stock for part in module.modules() if (stock := _get_class_under_fsdp(part))}
    memo |= {id(part): object.__new__(stock) for part, stock in wrapped.items()}
    for part in wrapped:
        state = {name: value for name, value in part.__getstate__().items() if not name.startswith("__composable")}
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            state[name] = type(state[name])(item for item in state[name].items() if not _is_fsdp_hook(item[1]))
        memo[id(part)].__setstate__(copy.deepcopy(state, memo))
    return copy.deepcopy(module, memo)


def _get_class_under_fsdp(module: nn.Module) -> type | None:
    """`fully_shard` moves a module to a subclass of (FSDPModule, its own class), which refuses to be copied."""
    first, *others = type(module).__bases__
    return others[0] if others and first.__name__ == "FSDPModule" else None


def _is_fsdp_hook(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(
        ("torch.distributed.fsdp", "diffperf.training.sharding")
    )


def copy_sharing_weights[Module: nn.Module](module: Module) -> Module:
    """Return a copy whose parameters are new objects on the same storage."""
    return copy_module(module, lambda parameter: parameter.data)


def copy_frozen[Module: nn.Module](module: Module) -> Module:
    """Return a frozen copy in evaluation mode, with its own storage for the trainable parameters."""
    clone = copy_module(module, lambda weight: weight.data.clone() if weight.requires_grad else weight.data)
    return clone.requires_grad_(False).eval()


def gather_float32(tensor: Tensor) -> Tensor:
    """Return the whole tensor, in float32 if it is floating. Collective for a sharded tensor."""
    tensor = gather_tensor(tensor)
    return tensor.float() if tensor.is_floating_point() else tensor


class _LazyParameters(dict[str, Any]):
    """A module's parameter table, whose values are placeholders. Reading the module's attribute loads the tensor."""

    loaders: dict[str, Callable[[], Tensor]]

    def __getitem__(self, name: str) -> Any:
        return self.loaders[name]() if name in self.loaders else super().__getitem__(name)


def copy_lazily[Module: nn.Module](
    module: Module, device: torch.device, load_parameter: Callable[[str, Tensor], Tensor]
) -> Module:
    """Return a float32 copy on `device`, in evaluation mode, that holds each weight only while a layer uses it.

    `load_parameter` gets the name and the parameter of `module`, each time that the copy reads it.
    """

    def make_placeholder(parameter: Tensor) -> Tensor:
        dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
        return torch.zeros((), dtype=dtype, device=device).expand(parameter.shape)

    clone = copy_module(module, make_placeholder, lambda buffer: gather_float32(buffer).to(device, copy=True))
    for name, part in module.named_modules():
        table = _LazyParameters(parameter_table(layer := clone.get_submodule(name)))
        table.loaders = {
            key: partial(load_parameter, f"{name}.{key}".lstrip("."), parameter)
            for key, parameter in parameter_table(part).items()
            if parameter is not None
        }
        vars(layer).update(_parameters=table, training=False)
    return clone
