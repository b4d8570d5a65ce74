"""Telling DTensors from plain tensors, without importing `torch.distributed.tensor`, which is slow to import."""

from typing import Any

import torch
from torch import Tensor, nn

_PLAIN_TYPES = {Tensor, nn.Parameter}


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def get_local_tensors(tensors: list[Any]) -> list[Tensor]:
    """Return this rank's shard of each DTensor, on the same memory, and each plain tensor as it is."""
    if _PLAIN_TYPES.issuperset(map(type, tensors)):
        return tensors
    with torch.no_grad():
        return [tensor.to_local() if is_dtensor(tensor) else tensor for tensor in tensors]


def get_shard_axis(tensor: Any) -> int:
    """Return the axis of the device mesh along which a DTensor is sharded by rows, as FSDP2 shards it."""
    axes = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if len(axes) != 1 or not tensor.placements[axes[0]].is_shard(0):
        raise ValueError(
            f"a DTensor must have one placement Shard(0), and otherwise Replicate(); got {tensor.placements}"
        )
    return axes[0]


def get_row_counts(row_count: int, shard_count: int) -> list[int]:
    """Return the number of rows in each shard. As with `torch.chunk`, the last ones may be shorter, or empty."""
    longest = -(-row_count // shard_count)
    return [max(0, min(longest, row_count - index * longest)) for index in range(shard_count)]


def copy_into(target: Any, whole: Tensor) -> None:
    """Copy a whole tensor into a plain one, or this rank's rows of it into a DTensor, with no communication."""
    if is_dtensor(target):
        mesh, axis = target.device_mesh, get_shard_axis(target)
        whole = whole.split(get_row_counts(len(whole), mesh.size(axis)))[mesh.get_local_rank(axis)]
    get_local_tensors([target])[0].copy_(whole)
