"""Saving and restoring a network's buffers and attributes around a forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from diffperf.runtime.torch_internals import buffer_table


class BufferSnapshot:
    """A snapshot of the modules' buffers."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._snapshots = [
            (module, name, buffer, buffer.detach().clone())
            for module in modules
            for name, buffer in buffer_table(module).items()
            if buffer is not None
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for module, name, buffer, copy in self._snapshots:
            buffer_table(module)[name] = buffer
            if buffer.shape != copy.shape:  # An observer resizes its own.
                buffer.data = copy
            elif _is_writable(buffer):
                buffer.data.copy_(copy)  # By `data`, or a graph that has saved a constant would raise.

    @torch.no_grad()
    def restore_unless(self, keep: Tensor) -> None:
        """Restore them unless the boolean scalar `keep`, without synchronising. A module may have replaced one."""
        for module, name, _, copy in self._snapshots:
            now = buffer_table(module).get(name)
            if now is not None and now.shape == copy.shape and _is_writable(now):
                now.copy_(torch.where(keep.to(now.device), now, copy))


def _is_writable(buffer: Tensor) -> bool:
    """A sparse or expanded tensor is a constant, and so is one that was made in inference mode."""
    if buffer.layout != torch.strided or buffer.is_inference():
        return False
    return all(stride or size < 2 for size, stride in zip(buffer.shape, buffer.stride(), strict=True))


@contextmanager
def preserve_module_state(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Restore the modules' attributes and buffers after the block: modes, counters, statistics and caches."""
    attributes, buffers = (
        [(vars(module).copy(), buffer_table(module).copy()) for module in modules],
        BufferSnapshot(modules),
    )
    try:
        yield
    finally:
        for module, (own, own_buffers) in zip(modules, attributes, strict=True):
            for table, earlier in ((vars(module), own), (buffer_table(module), own_buffers)):
                for name in table.keys() - earlier.keys():
                    del table[name]
                table.update(earlier)
        buffers.restore()
