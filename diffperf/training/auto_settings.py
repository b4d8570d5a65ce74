"""Resolve the settings whose defaults depend on the device and the network: the precision and CUDA graphs."""

import warnings
from collections import Counter

import torch
from torch import nn

from diffperf.backends import self_test
from diffperf.objectives.checks import takes_seed
from diffperf.runtime.precision import HALF_TYPES, Precision, PrecisionSetting
from diffperf.runtime.torch_internals import has_global_module_hooks, module_hook_tables

FP16_CAPABILITY, TF32_CAPABILITY = (7, 0), (8, 0)  # The first NVIDIA GPUs with tensor cores for each type.
# The layers of these packages keep no Python state between passes, so replaying their kernels equals calling them.
REPLAYABLE_PACKAGES = {"torch", "diffperf", "diffusers", "peft"}


def resolve_precision(precision: PrecisionSetting, network: nn.Module, device: torch.device) -> Precision:
    """Return `precision`, or for "auto" the fastest one for `network` on `device`, where it need not be yet."""
    if precision != "auto":
        return precision
    if device.type != "cuda":
        return "fp32"
    if half_precision := find_half_precision(network):
        return half_precision
    if takes_seed(network) and torch.cuda.get_device_capability(device) >= FP16_CAPABILITY:
        return "fp16"
    return select_float32_precision(device)


def find_half_precision(network: nn.Module) -> Precision | None:
    """Return the 16-bit type of most of the network's 16-bit weights, or None if it has none."""
    element_counts: Counter[Precision] = Counter()
    for parameter in network.parameters():
        element_counts.update(
            {name: parameter.numel() for name, dtype in HALF_TYPES.items() if parameter.dtype == dtype}
        )
    return max(element_counts, key=element_counts.__getitem__, default=None)


def select_float32_precision(device: torch.device) -> Precision:
    """Return the fastest precision with float32's range on a GPU."""
    return "tf32" if torch.cuda.get_device_capability(device) >= TF32_CAPABILITY else "fp32"


def is_replayable(network: nn.Module) -> bool:
    """Return whether a pass runs no Python code of the user's, which a replay would skip without an error."""
    modules = list(network.modules())
    hooks = [hook for module in modules for table in module_hook_tables(module) for hook in table.values()]
    overrides = [vars(module)["forward"] for module in modules if "forward" in vars(module)]
    packages = {(getattr(each, "__module__", None) or "").partition(".")[0] for each in (*modules, *hooks, *overrides)}
    return packages <= REPLAYABLE_PACKAGES and not has_global_module_hooks()


def resolve_cuda_graphs(cuda_graphs: bool | None, network: nn.Module, device: torch.device, is_supported: bool) -> bool:
    """Return `cuda_graphs`, or for None whether a CUDA graph applies and has passed its self-test on `device`.

    `is_supported` is whether there is a single process with a built-in optimizer.
    """
    if cuda_graphs is not None:
        return cuda_graphs
    if device.type != "cuda" or not is_supported or not is_replayable(network):
        return False
    index = torch.cuda.current_device() if device.index is None else device.index
    result = self_test.get_result(*self_test.CUDA_GRAPH, torch.device("cuda", index))
    if result.outcome != "passed":
        warnings.warn(f"training without CUDA graphs, whose self-test failed: {result.detail}", stacklevel=2)
    return result.outcome == "passed"
