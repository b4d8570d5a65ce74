"""Autograd for dual tensors: creating and unpacking them, and saving their values without the tangents."""

from typing import Any

import torch
from torch import Tensor

from diffperf.forward_ad.dual import Dual, Pass, get_tangent
from diffperf.ops.autograd import unpack_with_version
from diffperf.runtime import torch_internals as internals


class _MakeDual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, tangent: Tensor) -> Tensor:
        value = value.clone()  # both may be changed in place
        dual = Dual(value, torch.empty_like(value).copy_(tangent))
        dual.made_in = None
        return dual

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _UnpackDual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dual: Tensor) -> Tensor:
        with internals.forward_mode_enabled(True):
            value = dual.detach()
        return value.clone() if type(value) is Dual else value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@torch.compiler.allow_in_graph
def make_dual(value: Tensor, tangent: Tensor) -> Tensor:
    return _MakeDual.apply(value, tangent.detach())


@torch.compiler.allow_in_graph
def unpack_dual(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return an ordinary tensor that carries the gradient, and the tangent or None."""
    tangent = get_tangent(tensor)
    if type(tensor) is not Dual and tangent is None:
        return tensor, None
    return _UnpackDual.apply(tensor), None if tangent is None else tangent.detach().clone()


def make_saving_hooks(current: Pass) -> torch.autograd.graph.saved_tensors_hooks:
    """Return hooks that save values without their tangents, and then defer to the user's hooks."""
    outer = internals.saved_tensor_hooks(False)

    @torch.compiler.disable
    def pack(tensor: Tensor) -> tuple[Any, int, bool]:
        with internals.forward_mode_enabled(True):
            value = tensor.detach()
        return value if outer is None else outer[0](value), internals.get_version(tensor), type(tensor) is Dual

    @torch.compiler.disable
    def unpack(packed: tuple[Any, int, bool]) -> Tensor:
        value, version, was_dual = packed
        if Pass.current is current:
            raise RuntimeError(
                "diffperf.jvp saves no tangents, so its function cannot run a backward pass; use torch.func.jvp"
            )
        value = unpack_with_version((value, version)) if outer is None else outer[1](value)
        return _make_replayed_dual(value) if was_dual and current.replays_duals else value

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _make_replayed_dual(value: Tensor) -> Dual:
    """Return `value` with a zero tangent, in case it is the input of a compiled checkpoint."""
    extent = value.untyped_storage().nbytes() // value.element_size()
    dual = Dual(value, value.new_zeros(extent).as_strided(value.shape, value.stride(), value.storage_offset()))
    dual.is_replayed = True
    return dual
