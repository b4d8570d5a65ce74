"""Hashable snapshots of modules and tensors, and replicas that are built from a snapshot alone.

A check runs on a replica and is cached by the snapshot. It cannot depend on state that the snapshot lacks, so a
change to the module either changes the cache key or is irrelevant to the check.
"""

from collections.abc import Callable
from types import FunctionType, NoneType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from diffperf.patching.convolutions import is_plain_tensor
from diffperf.runtime import torch_internals as internals

_SCALAR_TYPES = frozenset({NoneType, bool, int, float, str, torch.dtype, np.float32, np.float64, np.int64})
_CLASS_MEMBER_TYPES = _SCALAR_TYPES | {FunctionType, property, staticmethod, classmethod}
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}


class TensorSnapshot(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_channels_last: bool


class ObjectSnapshot(NamedTuple):
    """A module, or an attention processor, which has only the first three fields."""

    cls: type
    class_members: tuple[Any, ...]
    attributes: tuple[tuple[str, Any], ...]
    parameters: tuple[tuple[str, Any], ...] = ()
    buffers: tuple[tuple[str, Any], ...] = ()
    children: tuple[tuple[str, Any], ...] = ()


class _Untracked:
    """Replaces a value that a snapshot cannot hold, such as a list or a closure. Code that uses it raises."""

    def __bool__(self, *_: Any) -> NoReturn:
        raise TypeError("it uses a list, a function, a tensor subclass or another value that cannot be checked")

    __eq__ = __call__ = __len__ = __iter__ = __getitem__ = __getattr__ = __bool__  # type: ignore[assignment]


def get_stock_class(module: Any) -> type:
    """Return the class that `module` had before `patch`."""
    return vars(type(module)).get("_diffperf_stock_class", type(module))


def snapshot_value(value: Any) -> Any:
    """Return a scalar or a tuple of integers unchanged, and `_Untracked` for any other value."""
    if type(value) in _SCALAR_TYPES or (type(value) is tuple and all(type(item) is int for item in value)):
        return value
    return _Untracked


def snapshot_tensor(tensor: Any) -> Any:
    """Return the metadata of a plain tensor, and `snapshot_value` of anything else."""
    if not is_plain_tensor(tensor):
        return snapshot_value(tensor)
    is_channels_last = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
    return TensorSnapshot(tensor.shape, tensor.dtype, tensor.device, is_channels_last)


def _snapshot_object(instance: Any, cls: type, *tables: Any) -> ObjectSnapshot:
    bases = [base for base in cls.__mro__[:-1] if base is not nn.Module]
    members = [member for base in bases for member in vars(base).values() if type(member) in _CLASS_MEMBER_TYPES]
    attributes = [
        (name, _snapshot_object(value, type(value)) if name == "processor" else snapshot_value(value))
        for name, value in getattr(instance, "__dict__", {}).items()
        if name not in _MODULE_TABLES
    ]
    return ObjectSnapshot(cls, tuple(members), tuple(attributes), *tables)


def snapshot_module(module: nn.Module, cls: type) -> ObjectSnapshot:
    """Return the code, attributes and tensor metadata of `module`, as an instance of `cls`, and of its submodules."""
    children, parameters = internals.member_tables(module)
    return _snapshot_object(
        module,
        cls,
        tuple([(name, snapshot_tensor(tensor)) for name, tensor in parameters.items()]),
        tuple([(name, snapshot_tensor(tensor)) for name, tensor in internals.buffer_table(module).items()]),
        tuple(
            (name, None if child is None else snapshot_module(child, get_stock_class(child)))
            for name, child in children.items()
        ),
    )


def build_replica(snapshot: Any, create_tensor: Callable[[TensorSnapshot], Tensor]) -> Any:
    """Return an object that matches `snapshot`, with no hooks and with tensors from `create_tensor`."""
    if isinstance(snapshot, TensorSnapshot):
        memory_format = torch.channels_last if snapshot.is_channels_last else torch.contiguous_format
        return create_tensor(snapshot).contiguous(memory_format=memory_format)
    if not isinstance(snapshot, ObjectSnapshot):
        return _Untracked() if snapshot is _Untracked else snapshot
    replica: Any = object.__new__(snapshot.cls)
    tables = [(vars(replica), snapshot.attributes)]
    if isinstance(replica, nn.Module):
        nn.Module.__init__(replica)
        children, parameters = internals.member_tables(replica)
        buffers = internals.buffer_table(replica)
        tables += [(parameters, snapshot.parameters), (buffers, snapshot.buffers), (children, snapshot.children)]
    for table, entries in tables:
        table.update({name: build_replica(value, create_tensor) for name, value in entries})
    return replica
