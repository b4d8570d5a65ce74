"""The backends of the C++ and CUDA extensions, which are built without torch and access tensors by pointer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from diffperf.backends.interface import PAIR_TILE, ROW_PROGRAMS, MmdShape, MuonMatrix, MuonStep, Tensors
from diffperf.backends.splitting import ceil_div, split_for_gpu, split_length
from diffperf.runtime.torch_internals import raw_stream


class ExtensionBackend:
    """Exposes an extension's methods, and wraps those that need scratch memory or a CUDA stream."""

    split_sum: Callable[[int, int, torch.device], tuple[int, int]]

    def __init__(self, kernels: Any) -> None:
        self.kernels = kernels
        vars(self).update({name: getattr(kernels, name) for name in dir(kernels) if not hasattr(self, name)})

    def rows(
        self, program: str, data: Any, coefficients: Tensors, options: Any, outputs: Tensors, loss: Tensor | None
    ) -> None:
        """Run `program`. A loss's `outputs` are its derivative w.r.t. the prediction, and MeanFlow's (B,) weights."""
        prediction, *_ = data
        batch = prediction.shape[0]
        d = prediction.numel() // batch
        span, splits = (d, 1) if loss is None else self.split_sum(d, batch, prediction.device)
        sums = prediction.new_empty(batch * splits, dtype=torch.float64) if splits > 1 else None
        program_index, stream = (
            ROW_PROGRAMS.index(program),
            raw_stream(prediction.get_device()) if prediction.is_cuda else 0,
        )
        self.kernels.rows(program_index, batch, d, span, data, coefficients, options, outputs, loss, sums, stream)

    def mmd_forward(
        self, shape: MmdShape, data: Tensors, coefficients: Tensors, options: Any, state: Tensor, loss: Any, terms: Any
    ) -> None:
        tiles, sums = shape.tiles, None
        span, splits = self.split_sum(shape.d, shape.groups * tiles, state.device)
        if splits > 1 or tiles > 1:
            sums = state.new_empty(shape.groups * splits * tiles * 4 * PAIR_TILE**2)
        stream = raw_stream(state.get_device()) if state.is_cuda else 0
        self.kernels.mmd_forward(shape, data, state, coefficients, options, span, sums, loss, terms, stream)

    def mmd_backward(self, shape: MmdShape, data: Tensors, state: Tensor, grad_loss: Tensor, grads: Tensors) -> None:
        stream = raw_stream(state.get_device()) if state.is_cuda else 0
        self.kernels.mmd_backward(shape, data, state, grad_loss, grads, stream)


class CudaBackend(ExtensionBackend):
    split_sum = staticmethod(split_for_gpu)


class CpuBackend(ExtensionBackend):
    """The C++ kernels of one instruction set."""

    _TARGET_JOB_COUNT = 64  # fixed, so that results do not depend on the thread count
    _MIN_SPAN = 16384
    _TOKENS_PER_SUM = 64

    def split_sum(self, length: int, job_count: int, device: torch.device) -> tuple[int, int]:
        return split_length(length, job_count, self._TARGET_JOB_COUNT, self._MIN_SPAN)

    def layer_norm_backward(self, inputs: Tensors, grad_x: Tensor, grad_branch: Any, from_input: bool) -> Tensor:
        """Return float32 partial gradients of scale, shift and, if present, gate: (2 or 3, B, chunks, C)."""
        (batch, tokens, channels), step = grad_x.shape, self._TOKENS_PER_SUM
        shape = 2 if grad_branch is None else 3, batch, ceil_div(tokens, step), channels
        sums = grad_x.new_empty(shape, dtype=torch.float32)
        self.kernels.layer_norm_backward(grad_x.shape, inputs, step, grad_x, grad_branch, sums, from_input)
        return sums

    def muon(self, matrices: Sequence[MuonMatrix]) -> Callable[[MuonStep], None]:
        """Return a function that runs one step on `matrices`, which the caller must keep alive."""
        plan = self.kernels.muon_plan([(*matrix.weight.shape, *matrix) for matrix in matrices])

        def run_step(step: MuonStep) -> None:
            if step.finite is None or step.finite.item():
                lr, divisor = step.lr.item(), 1.0 if step.divisor is None else step.divisor.item()
                self.kernels.muon_step(plan, lr, step.momentum, step.weight_decay, divisor, step.unused)

        return run_step
