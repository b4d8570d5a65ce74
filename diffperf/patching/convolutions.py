"""Replacement of single `conv2d` calls, in any module, by a torch function mode."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from diffperf.ops.conv import convolve_like_torch, get_fallback_reason, has_supported_settings
from diffperf.ops.operands import CarriesTangent
from diffperf.ops.winograd import has_repeated_or_integer_taps
from diffperf.patching import reporting
from diffperf.runtime import torch_internals as internals

MIN_MULTIPLY_ADDS = 2**24  # Below this count, the mode's overhead exceeds the kernel's gain.
MAX_IDLE_SIGNATURES = 64  # per module

_UNFUSED_FUNCTIONS: dict[Any, tuple[str, str]] = {
    F.group_norm: ("group norm", "it is not part of a fused block"),
    F.layer_norm: ("layer norm", reporting.LAYER_NORM_REASON),
    torch.conv_transpose2d: ("transposed convolution", "there is no such kernel"),
    **dict.fromkeys((torch.conv1d, torch.conv3d), ("convolution", "the kernel is for two dimensions")),
}


class _ThreadState(threading.local):
    mode: "ConvolutionMode | None" = None  # of the innermost patched call


_thread_state = _ThreadState()
_idle_signatures: weakref.WeakKeyDictionary[nn.Module, set[Any]] = weakref.WeakKeyDictionary()


def is_plain_tensor(value: Any) -> bool:
    """Return whether `value` is a strided tensor whose type does not override torch functions."""
    is_known_type = type(value) in (Tensor, nn.Parameter) or isinstance(value, CarriesTangent)
    return is_known_type and not value.is_nested and value.layout is torch.strided


def is_tracing() -> bool:
    """Return whether `make_fx`, `torch.jit.trace` or a `torch.func` transform is active."""
    return internals.is_making_fx() or internals.is_functorch_active() or torch.jit.is_tracing()


def _get_fallback_reason(
    backend: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> str | None:
    """Return why torch runs this `conv2d` call, or None if the kernel runs it."""
    if not (is_plain_tensor(input) and is_plain_tensor(weight) and (bias is None or is_plain_tensor(bias))):
        return reporting.TENSOR_TYPE_REASON
    is_supported = has_supported_settings(weight, stride, padding, dilation, groups)
    if reason := get_fallback_reason(backend, (input, weight, bias), is_supported=is_supported):
        return reason
    # Under torch.compile, a size comparison would add a guard on dynamic shapes.
    is_eager = not torch.compiler.is_compiling()
    is_small = is_eager and input.numel() * weight.numel() // weight.shape[1] < MIN_MULTIPLY_ADDS
    if input.shape[2] * input.shape[3] == 1 or (backend == "auto" and is_small):
        return reporting.SIZE_REASON
    # The op makes the same test, but cannot report its result.
    if is_eager and weight.shape[2] == 3 and not weight.requires_grad and has_repeated_or_integer_taps(weight):
        return "its weight has repeated or integer taps, whose exact sums Winograd would round"
    return None


def _get_operands(input: Tensor, weight: Tensor, bias: Any = None, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Any]:
    return input, weight, bias


def _get_checkpoint_scope() -> tuple[Any, int]:
    """Return a value that changes inside a non-reentrant checkpoint and inside a backward pass."""
    return internals.saved_tensor_hooks(True), internals.backward_pass_id()


class ConvolutionMode(TorchFunctionMode):
    """Runs eligible `conv2d` calls on the kernel during one eager call of a patched module.

    It ignores calls inside a checkpoint that began after it. Their recomputation runs without this mode, and must
    save the same tensors. A patched module inside that checkpoint enters a mode of its own in both passes.
    """

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend, self.scope, self.is_idle = backend, _get_checkpoint_scope(), True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if function is not torch.conv2d:
            if reporting.active_reports and function in _UNFUSED_FUNCTIONS:
                reporting.record_row(*_UNFUSED_FUNCTIONS[function])
        elif _thread_state.mode is self and _get_checkpoint_scope() == self.scope and not is_tracing():
            if (reason := _get_fallback_reason(self.backend, *args, **kwargs)) is None:
                x, weight, bias = _get_operands(*args, **kwargs)
                self.is_idle = False
                reporting.record_row(reporting.describe_convolution(weight), None)
                return convolve_like_torch(x, weight, bias, x)
            reporting.record_row("convolution", reason)
        return function(*args, **kwargs)


class CompiledConvolutionMode(TorchFunctionMode):
    """The same replacement under torch.compile, which fuses the norms and the layout conversions itself."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not torch.conv2d or _get_fallback_reason(self.backend, *args, **kwargs):
            return function(*args, **kwargs)
        x, weight, bias = _get_operands(*args, **kwargs)
        return convolve_like_torch(x.contiguous(memory_format=torch.channels_last), weight, bias, x)


def _get_call_signature(module: nn.Module, backend: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    leaves = internals.pytree.tree_leaves((args, kwargs))
    tensors = [(str(leaf.shape), leaf.dtype, leaf.device) for leaf in leaves if is_plain_tensor(leaf)]
    return backend, module.training, torch.is_grad_enabled(), internals.is_any_autocast_enabled(), *tensors


def call_with_convolution_mode(
    module: nn.Module, forward: Callable[..., Any], backend: str, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Return `forward(module, *args, **kwargs)` under a `ConvolutionMode`, reusing the caller's if it applies."""
    outer_mode = _thread_state.mode
    if (outer_mode is not None and outer_mode.scope == _get_checkpoint_scope()) or is_tracing():
        return forward(module, *args, **kwargs)
    mode = ConvolutionMode(backend)
    # The mode slows every torch call, so it is skipped for a signature for which it has replaced nothing.
    can_skip = mode.scope == (None, -1) and not reporting.active_reports
    signature = _get_call_signature(module, backend, args, kwargs) if can_skip else None
    _thread_state.mode = mode
    try:
        if signature in _idle_signatures.get(module, ()):
            return forward(module, *args, **kwargs)
        with mode:
            output = forward(module, *args, **kwargs)
    finally:
        _thread_state.mode = outer_mode
    if can_skip and mode.is_idle and len(idle := _idle_signatures.setdefault(module, set())) < MAX_IDLE_SIGNATURES:
        idle.add(signature)
    return output


@contextmanager
def enter_fused_block(has_convolution_kernel: bool) -> Iterator[None]:
    """Let the layers that a fused block calls enter their own mode, since the caller's is off torch's mode stack."""
    outer_mode, _thread_state.mode = _thread_state.mode, None
    if outer_mode is not None and has_convolution_kernel:
        outer_mode.is_idle = False  # The block needs that mode if it gets a hook or an adapter later.
    try:
        yield
    finally:
        _thread_state.mode = outer_mode
