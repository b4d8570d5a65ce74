"""Detecting that training has stalled, or has diverged so that its weights must not replace a checkpoint."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from diffperf.model_utils import Conditions
from diffperf.runtime.torch_internals import pytree

DIVERGENCE_HINT = "Try a lower `lr`, a `clip_grad_norm` or a higher `precision`"
_STEPS_BETWEEN_READS = 10
# Every objective is preconditioned so that the network's input and output have an RMS of about 1.
_MAX_RMS_GROWTH = 50
_MIN_RELATIVE_STD = 1e-4


class DivergenceCheck(NamedTuple):
    """The inputs of an early pass, with its output's RMS and relative standard deviation over the batch."""

    inputs: tuple[Tensor, ...]
    conditions: Conditions
    rms: Tensor
    relative_std: Tensor

    @classmethod
    @torch.no_grad()
    def from_pass(
        cls, inputs: tuple[Tensor, ...], conditions: Conditions, output: Tensor, x0: Tensor
    ) -> "DivergenceCheck":
        rms = torch.stack([_compute_rms(output), _compute_rms(inputs[0]), _compute_rms(x0)]).max().clamp(min=1)
        inputs, conditions = pytree.tree_map_only(Tensor, torch.clone, (inputs, conditions))
        return cls(inputs, conditions, rms, _compute_relative_std(output))

    def find_divergence(self, network: Callable[[tuple[Tensor, ...], Conditions], Tensor]) -> str | None:
        """Repeat the pass, and return a description of how the output has diverged, or None."""
        output = network(self.inputs, self.conditions)
        if not math.isfinite(rms := _compute_rms(output).item()):
            return "the network's output is no longer finite"
        if rms > _MAX_RMS_GROWTH * self.rms:
            return f"the RMS of the network's output has grown to {rms:.3g}, and should be about 1"
        if _compute_relative_std(output) < _MIN_RELATIVE_STD < self.relative_std / 100:
            return "the network's output no longer depends on its input"
        return None


def _compute_rms(x: Tensor) -> Tensor:
    return x.detach().double().square().mean().sqrt()


def _compute_relative_std(output: Tensor) -> Tensor:
    """Return the standard deviation over the batch, divided by the RMS."""
    output = output.detach().double()
    return _compute_rms(output - output.mean(0)) / _compute_rms(output)


class AsyncMetricReader:
    """Reads metrics from the device. On a GPU they arrive ten steps late, at the same step on every rank."""

    def __init__(self) -> None:
        self._pending: deque[tuple[int, Tensor, torch.cuda.Event]] = deque()

    def read(self, step: int, idle: Tensor, scores: Tensor) -> tuple[int, int, list[float]] | None:
        """Return an earlier or the same step, with its `idle` count and `scores`, or None if none has arrived."""
        if idle.is_cpu:
            return step, int(idle), scores.tolist()
        if step % _STEPS_BETWEEN_READS:
            return None
        copy = torch.cat([idle.float()[None], scores]).to("cpu", non_blocking=True)
        self._pending.append((step, copy, torch.cuda.current_stream(idle.device).record_event()))
        if len(self._pending) < 2:
            return None
        step, copy, copy_done = self._pending.popleft()
        copy_done.synchronize()
        return step, int(copy[0]), copy[1:].tolist()


def make_stalled_error(step: int, idle: int) -> FloatingPointError:
    steps = f"each of steps {step - idle + 1:,} to {step:,}" if idle > 1 else f"step {step:,}"
    return FloatingPointError(f"the gradient was zero or not finite in {steps}. {DIVERGENCE_HINT}")
