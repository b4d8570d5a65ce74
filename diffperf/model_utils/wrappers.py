"""What a training framework has wrapped around a network: its mixed precision, and its casts of the inputs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from diffperf.runtime import torch_internals as internals
from diffperf.runtime.precision import HALF_TYPES, Precision

_WRAPPER_TYPES = nn.parallel.DistributedDataParallel, nn.DataParallel, AveragedModel


def list_wrappers(network: nn.Module) -> list[nn.Module]:
    """Return `network` and each module that it wraps for DDP, compilation, EMA or Fabric, the plain module last."""
    chain = [network]
    while (
        isinstance(module := chain[-1], _WRAPPER_TYPES)
        or internals.get_fabric_precision(module)
        or internals.is_compiled_wrapper(module)
    ):
        chain.append(next(module.children()))
    return chain


def find_precision(network: nn.Module, x: Tensor) -> Precision:
    """Return the lowest precision that a pass of `network` on `x` is configured to compute in.

    That may be set by the active autocast, Accelerate, Fabric, FSDP2's policy, or the dtype of `x` or of most weights.
    """
    device_type, element_counts = x.device.type, dict.fromkeys(HALF_TYPES.values(), 0)
    dtypes = {x.dtype, torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None}
    total_count = 0
    for module in network.modules():
        dtypes.add(_get_fabric_dtype(module))
        if policy := internals.get_fsdp_policy(module):
            dtypes.add(policy.param_dtype)
        if "forward" in vars(module):  # Accelerate decorates the method with autocast.
            dtypes.update(_find_autocast_dtypes(module.forward, device_type))
        for weight in internals.parameter_table(module).values():
            if weight is not None and not nn.parameter.is_lazy(weight):
                total_count += weight.numel()
                if weight.dtype in element_counts:
                    element_counts[weight.dtype] += weight.numel()
    return _select_lowest_precision(
        dtypes | {dtype for dtype, count in element_counts.items() if 2 * count > total_count}
    )


def find_graph_precision(loss: Tensor) -> Precision:
    """Return the lowest precision in the autograd graph of `loss`, which shows casts made inside `forward` too."""
    pending: list[Any] = [loss.grad_fn]
    visited, dtypes = set(), set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            dtypes.update(internals.get_output_dtypes(node))
            pending.extend(parent for parent, _ in node.next_functions)
    return _select_lowest_precision(dtypes)


def find_input_dtype(network: nn.Module) -> torch.dtype | None:
    """Return the 16-bit dtype to which a wrapper casts the inputs of `network`, or None."""
    return next((dtype for _, _, dtype in _find_input_casts(network)), None)


def keep_exact_times(network: nn.Module) -> Callable[..., Any]:
    """Return a function that calls `network(x, *times)` and undoes its wrappers' casts of the times.

    A network with the attribute `casts_inputs` gets the exact x too.
    """
    casts = list(_find_input_casts(network))
    if not casts:
        return network
    keeps_x = getattr(list_wrappers(network)[-1], "casts_inputs", False)

    def restore_inputs(exact: tuple[Tensor, ...], module: nn.Module, cast: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return exact if keeps_x else (cast[0], *exact[1:])

    def call_with_hooks(*inputs: Tensor, **conditions: Any) -> Any:
        with ExitStack() as hooks:
            for module, index, _ in casts:
                hooks.enter_context(internals.insert_forward_pre_hook(module, partial(restore_inputs, inputs), index))
            return network(*inputs, **conditions)

    return call_with_hooks


def _find_input_casts(network: nn.Module) -> Iterator[tuple[nn.Module, int, torch.dtype]]:
    """Yield each module that receives 16-bit inputs, the index of its first pre-hook after the cast, and the dtype."""
    outer_dtype = None
    for module in list_wrappers(network):
        policy = internals.get_fsdp_policy(module)  # FSDP2 casts in the module's first pre-hook.
        if policy and policy.cast_forward_inputs and policy.param_dtype in HALF_TYPES.values():
            yield module, 1, policy.param_dtype
        elif outer_dtype is not None:
            yield module, 0, outer_dtype
        outer_dtype = _get_fabric_dtype(module)


def _get_fabric_dtype(module: nn.Module) -> torch.dtype | None:
    name = internals.get_fabric_precision(module)
    return name and {"bf16": torch.bfloat16, "16": torch.float16}.get(name.partition("-")[0])  # type: ignore[return-value]


def _find_autocast_dtypes(function: Any, device_type: str) -> Iterator[torch.dtype]:
    """Yield the dtype of each enabled `torch.autocast` among the decorators of `function`."""
    while function is not None:
        for cell in getattr(function, "__closure__", None) or ():
            context = cell.cell_contents
            if isinstance(context, torch.autocast) and context.device == device_type and internals.is_enabled(context):
                yield context.fast_dtype
        function = getattr(function, "__wrapped__", None)


def _select_lowest_precision(dtypes: set[Any]) -> Precision:
    return "bf16" if torch.bfloat16 in dtypes else "fp16" if torch.float16 in dtypes else "fp32"
