"""Memory layouts. The kernels need dense samples whose elements are in one order, whichever that is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffperf.backends.registry import is_exporting
from diffperf.runtime import torch_internals as internals

Order = tuple[int, ...] | None  # axes from outermost to innermost; None is the contiguous order
CHANNELS_LAST = (0, 2, 3, 1)


def find_sample_order(tensor: Tensor, outer: int = 1) -> Order:
    """Return the order in which `tensor` already stores its samples, if it is dense with `outer` axes outermost."""
    if tensor.is_contiguous():
        return None
    inner: list[int] = []
    for axis in range(outer, tensor.ndim):  # an insertion sort, as symbolic strides cannot be sort keys
        inner.insert(sum(bool(tensor.stride(other) >= tensor.stride(axis)) for other in inner), axis)
    order = (*range(outer), *inner)
    return order if tensor.permute(order).is_contiguous() else None


def find_channels_last_order(tensor: Tensor) -> Order:
    """Return the order (B, ..., C) if `tensor` is stored that way or is a slice of one that is."""
    if tensor.is_contiguous() or tensor.stride(1) != 1:
        return None
    return (0, *range(2, tensor.ndim), 1)


def compute_strides(shape: Sequence[int], order: Order) -> list[int]:
    """Return the strides of a dense tensor, whose sizes may be symbolic."""
    strides, stride = [1] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * shape[axis]
    return strides


def match_layout(result: Tensor, like: Tensor) -> Tensor:
    """Make `result` channels-last if `like` is and otherwise contiguous, by ops that every transform supports."""
    if is_exporting():  # a test of strides would fix the sizes that are exported
        return result
    if find_channels_last_order(like) is None:
        return result.contiguous()
    return result.movedim(1, -1).contiguous().movedim(-1, 1)


def to_channels_last(image: Tensor) -> Tensor:
    """`image.contiguous(memory_format=torch.channels_last)`, which vmap refuses."""
    return image if internals.is_functorch_active() else image.contiguous(memory_format=torch.channels_last)


def suggests_channels_last(tensor: Tensor) -> bool:
    """Return whether torch's convolution gives a channels-last output for this input or weight."""
    strides, extent = tensor.stride(), 0
    for axis in (1, *range(tensor.ndim - 1, 1, -1)):
        if strides[axis] < extent:
            return False
        extent = strides[axis] * tensor.shape[axis]
    return strides[0] >= extent > strides[1] > 0
