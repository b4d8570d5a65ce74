"""The choice, at each call of a known block, between its fused and its original forward pass."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

from diffperf.backends import registry
from diffperf.ops.conv import get_fallback_reason
from diffperf.patching import reporting
from diffperf.patching.block_check import CheckResult, check_block
from diffperf.patching.blocks import BlockType, FusedLayers
from diffperf.patching.convolutions import enter_fused_block, is_plain_tensor, is_tracing
from diffperf.patching.snapshots import snapshot_module, snapshot_tensor
from diffperf.runtime import torch_internals as internals

# Under `backend="auto"`, torch is faster for a block whose input has fewer elements than these.
MIN_CPU_ELEMENTS = 2**14
MIN_CPU_16_BIT_ELEMENTS = 2**19
MIN_GPU_ELEMENTS = 2**22

_SUPPORTED_DTYPES = torch.float32, torch.bfloat16, torch.float16
_had_hooks: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def _has_hooks(block: nn.Module) -> bool:
    """Return whether a layer of `block` has a hook, which the fused forward pass would not call.

    A checkpoint's recomputation gets the answer of the latest forward pass, whose saved tensors and dropout mask it
    must reproduce even if a hook was added or removed since.
    """
    if internals.backward_pass_id() == -1 or block not in _had_hooks:
        layers = [layer for layer in block.modules() if layer is not block]
        hooks = [hook for layer in layers for table in internals.module_hook_tables(layer) for hook in table.values()]
        has_own_hooks = any(getattr(hook, "__module__", None) != reporting.__name__ for hook in hooks)
        _had_hooks[block] = has_own_hooks or bool(internals.has_global_module_hooks())
    return _had_hooks[block]


def _has_dropout(block_type: BlockType, block: nn.Module) -> bool:
    try:
        return block_type.get_dropout(block) > 0
    except (AttributeError, IndexError, TypeError):  # The block was modified, and will fail its check.
        return False


def _get_fallback_reason(
    block_type: BlockType, block: nn.Module, backend: str, x: Tensor, is_cpu_float32: bool
) -> str | None:
    """Return why `block` is not fused for the input `x`, without running its check."""
    if x.dtype not in _SUPPORTED_DTYPES:
        return "the kernels are for float32 and 16 bits"
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    if x.ndim != 4 or x.numel() == 0 or x.shape[2:] == (1, 1) or not is_dense:
        return "its input is not a contiguous or channels-last batch of images"
    if not (block_type.has_norm or is_cpu_float32):
        return "the kernel is for float32 on a CPU"
    if backend == "auto":
        # IMM's two passes differ in dtype and grad mode but share a dropout mask, so with dropout only sizes count.
        cpu_minimum = MIN_CPU_ELEMENTS if is_cpu_float32 or _has_dropout(block_type, block) else MIN_CPU_16_BIT_ELEMENTS
        if x.numel() < (cpu_minimum if x.is_cpu else MIN_GPU_ELEMENTS):
            return reporting.SIZE_REASON
        if registry.resolve_backend(backend, x.device.type, "group_norm", x.device.index) == "reference":
            return "there are no kernels for this device"
    return "a hook on one of its layers must run" if _has_hooks(block) else None


def _select_memory_format(block: nn.Module, backend: str, x: Tensor) -> torch.memory_format:
    """Return channels-last, which `norm_conv` needs, unless torch would then transpose the weights in every pass."""
    weight = next((parameter for parameter in block.parameters() if parameter.ndim == 4), None)
    if weight is not None and weight.is_contiguous() and get_fallback_reason(backend, (x, weight, None)):
        return torch.contiguous_format
    return torch.channels_last


def _convert_layout(image: Tensor, memory_format: torch.memory_format) -> Tensor:
    """Return `image` in `memory_format`. Its gradient is converted back to the memory format of `image`."""
    converted = image.contiguous(memory_format=memory_format)
    if converted is not image and (node := converted.grad_fn) is not None:
        original_format = torch.contiguous_format if image.is_contiguous() else torch.channels_last

        def convert_gradient(grad_inputs: Any, _: Any) -> Any:
            return None if grad_inputs[0] is None else (grad_inputs[0].contiguous(memory_format=original_format),)

        node.register_hook(convert_gradient)  # A hook on `converted` would change what the user's hooks on it receive.
    return converted


@wrap_torch_function(lambda *_: (None,))  # This takes the function modes off the stack, as they slow every tensor call.
def run_fused_block(
    block_type: BlockType, block: nn.Module, stock_class: type, backend: str, args: Any, kwargs: dict[str, Any]
) -> Tensor | None:
    """Return the output of the fused forward pass of `block`, or None if the original one must run."""
    if torch.compiler.is_compiling() or is_tracing():
        return None
    x: Any = args[0] if args else None
    if not is_plain_tensor(x):
        reporting.record_row(block_type.computation, "its first positional argument is not a plain tensor", block)
        return None
    device_type = x.device.type
    has_autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    is_cpu_float32 = x.is_cpu and x.dtype == torch.float32 and not has_autocast
    result = CheckResult(_get_fallback_reason(block_type, block, backend, x, is_cpu_float32))
    if result.reason is None:
        arguments = tuple((key, snapshot_tensor(value)) for key, value in (*enumerate(args), *kwargs.items()))
        autocast_dtype = torch.get_autocast_dtype(device_type) if has_autocast else None
        result = check_block(block_type, snapshot_module(block, stock_class), arguments, autocast_dtype)
    reporting.record_row(block_type.computation, result.reason, block)
    if result.reason is not None:
        return None
    if is_cpu_float32 and block_type.has_norm:
        x = _convert_layout(x, _select_memory_format(block, backend, x))
    with enter_fused_block(is_cpu_float32):
        output = block_type.run(FusedLayers(backend), block, x, *args[1:], **kwargs)
    return _convert_layout(output.to(result.dtype), result.memory_format)
