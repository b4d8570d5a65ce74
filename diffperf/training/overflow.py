"""Detect that a forward pass has overflowed float16, without synchronising with the device."""

import torch
import torch.distributed as dist
from torch import Tensor

from diffperf.runtime.torch_internals import pytree

STEPS_BETWEEN_READS = 5


class OverflowMonitor:
    """Flags a non-finite loss from finite inputs. The host sees the flag up to 10 steps later, on all ranks at once.

    An overflow in the backward pass leaves the loss finite, and is handled by the loss scale.
    """

    def __init__(self, device: torch.device, process_count: int) -> None:
        self.flag = torch.zeros((), device=device)
        self._process_count, self._step_count = process_count, 0
        self._pending: tuple[Tensor, torch.Event] | None = None

    def record(self, loss: Tensor, inputs: object) -> None:
        """Update the flag on the device. A CUDA graph can capture this."""
        overflowed = ~loss.isfinite()
        for leaf in pytree.tree_leaves(inputs):
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                overflowed &= leaf.isfinite().all()
        self.flag += overflowed

    def poll(self) -> bool:
        """Return whether an overflow has been seen. Collective: call once after every step, on every rank."""
        is_first, self._step_count = self._step_count == 0, self._step_count + 1
        if not is_first and self._step_count % STEPS_BETWEEN_READS:
            return False
        if self._process_count > 1:
            dist.all_reduce(self.flag, dist.ReduceOp.MAX)
        if is_first or self.flag.is_cpu:  # The first step synchronises anyway, to load kernels and measure the data.
            return bool(self.flag)
        copy, stream = self.flag.to("cpu", non_blocking=True), torch.cuda.current_stream(self.flag.device)
        earlier, self._pending = self._pending, (copy, stream.record_event())
        if earlier is None:
            return False
        earlier[1].synchronize()
        return bool(earlier[0])
