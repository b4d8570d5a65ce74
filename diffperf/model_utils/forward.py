"""One pass of any network: the dtype of its times, its precision, classifier-free guidance and the output's shape."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.model_utils.conditions import Conditions, unwrap_shared
from diffperf.model_utils.training_record import get_training_record
from diffperf.model_utils.wrappers import keep_exact_times, list_wrappers
from diffperf.runtime.precision import HALF_TYPES, autocast


def find_module_attribute(network: nn.Module, attribute: str) -> Any:
    """Return the value of `attribute` in the first module of `network` that has it, or None."""
    return next((getattr(module, attribute) for module in network.modules() if hasattr(module, attribute)), None)


def time_dtype(network: nn.Module) -> torch.dtype:
    """Return the dtype of the times: float32, unless a module declares another in its attribute `time_dtype`."""
    return find_module_attribute(network, "time_dtype") or torch.float32


def takes_exact_times(network: nn.Module) -> bool:
    """Whether `network` accepts times in more bits than its 16-bit weights have."""
    return any(hasattr(module, "time_dtype") or hasattr(module, "casts_inputs") for module in network.modules())


def protect_times(network: nn.Module) -> Callable[..., Any]:
    """Return `network`, or a function that calls it with unrounded times if a wrapper would cast them needlessly."""
    protected = keep_exact_times(network)
    return protected if protected is network or takes_exact_times(network) else network


def call_network(
    network: Callable[..., Any], inputs: tuple[Tensor, ...], conditions: Conditions, times: torch.dtype
) -> Tensor:
    """Return `network(x, *times, **conditions)`, which must be a tensor of the shape of x."""
    x = inputs[0]
    output = network(x, *[time.to(times) for time in inputs[1:]], **unwrap_shared(conditions))
    if not isinstance(output, Tensor):
        raise TypeError(f"the network's output must be a tensor, not {type(output).__name__}; wrap it to return one")
    if output.shape != x.shape:
        raise ValueError(f"the network's output has shape {tuple(output.shape)}, but its input has {tuple(x.shape)}")
    return output


def bind_conditions(network: nn.Module, conditions: Conditions) -> Callable[..., Tensor]:
    """Return the network as a function of x and the times alone, which is what samplers take.

    It runs in float32, unless it holds 16-bit weights, which need the autocast that it was trained under.
    """
    declared_dtype, precision = (
        find_module_attribute(network, "time_dtype"),
        get_training_record(list_wrappers(network)[-1]).get("precision", "fp32"),
    )
    tensors = chain(network.parameters(), network.buffers())
    needs_autocast = precision in HALF_TYPES and any(tensor.dtype in HALF_TYPES.values() for tensor in tensors)

    protected = protect_times(network)

    def run_network(*inputs: Tensor) -> Tensor:
        times = declared_dtype or (torch.float64 if inputs[0].dtype == torch.float64 else torch.float32)
        if not needs_autocast:
            return call_network(protected, inputs, conditions, times)
        with autocast(precision, inputs[0].device):
            return call_network(protected, inputs, conditions, times).float()

    return run_network


def bind_guidance(
    network: nn.Module, conditions: Conditions, unconditional: Conditions, weight: float
) -> Callable[..., Tensor]:
    """Bind the conditions with classifier-free guidance: unconditional + weight · (conditional − unconditional)."""
    if weight in (0, 1):
        return bind_conditions(network, conditions if weight else unconditional)
    run_unconditional, run_conditional = bind_conditions(network, unconditional), bind_conditions(network, conditions)
    return lambda *inputs: torch.lerp(run_unconditional(*inputs), run_conditional(*inputs), weight)
