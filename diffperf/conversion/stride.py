"""The second time: an embedding of t − s that a hook adds to the model's own time embedding."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.networks.embeddings import TimeEmbedding
from diffperf.runtime.torch_internals import after_backward_pass

_FREQUENCY_COUNT, _MAX_HIDDEN_WIDTH = 64, 256


class _HookInputs(threading.local):
    """The hooks' inputs for this thread's current pass, which the model's `forward` has no arguments for."""

    stride: Tensor | None = None
    exact_inputs: tuple[Tensor, ...] = ()
    is_added: bool = False


_hook_inputs = _HookInputs()


class StrideEmbedding(nn.Module):
    """Embeds t − s. Its output layer starts at zero, so an untrained conversion equals the pretrained model."""

    def __init__(self, width: int, time_scale: float) -> None:
        super().__init__()
        hidden = min(max(width, _FREQUENCY_COUNT), _MAX_HIDDEN_WIDTH)
        self.time = TimeEmbedding(
            hidden, features=_FREQUENCY_COUNT, sinusoid="positional", time_scale=time_scale, usual_scale=1
        )
        self.time.output = nn.Linear(hidden, width)
        for parameter in self.time.output.parameters():
            nn.init.zeros_(parameter)

    def add_to_output(self, module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        """A forward hook. Outside `run_with_stride` it does nothing."""
        if _hook_inputs.stride is None:
            return None
        stride = self.time(_hook_inputs.stride)
        if not isinstance(output, Tensor) or output.ndim < 2 or output.shape[-1] != stride.shape[1]:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise ValueError(f"time_embedding must name a module that returns (batch, {stride.shape[1]}), not {found}")
        _hook_inputs.is_added = True
        return output + stride.to(output.dtype)[(slice(None), *[None] * (output.ndim - 2))]


def restore_exact_inputs(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook for an embedding whose model has rounded its first inputs to its own dtype on the way."""
    return (*_hook_inputs.exact_inputs, *inputs[len(_hook_inputs.exact_inputs) :])


def run_with_stride(run_model: Callable[[], Tensor], stride: Tensor | None, exact_inputs: tuple[Tensor, ...]) -> Tensor:
    """Call `run_model` with the hooks' inputs set, and set them again for recomputation in its backward pass."""

    def clear_inputs() -> None:
        _hook_inputs.stride, _hook_inputs.exact_inputs = None, ()

    def restore_for_backward(_: Tensor) -> None:
        _hook_inputs.stride, _hook_inputs.exact_inputs = stride, exact_inputs
        after_backward_pass(clear_inputs)

    _hook_inputs.stride, _hook_inputs.exact_inputs, _hook_inputs.is_added = stride, exact_inputs, False
    try:
        output = run_model()
    finally:
        clear_inputs()
    if stride is not None and not _hook_inputs.is_added:
        raise ValueError("the model never called the module that time_embedding names")
    if output.requires_grad and not torch.compiler.is_compiling():
        output.register_hook(restore_for_backward)
    return output
