"""Muon (Jordan et al., 2024): its definition, and a step in plain PyTorch for devices that have no kernel."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from diffperf.backends.interface import MuonMatrix, MuonStep
from diffperf.runtime.precision import set_matmul_precision
from diffperf.runtime.torch_internals import foreach_copy_

# csrc/arguments/muon.h has the same numbers.
A, B, C = 3.4445, -4.775, 2.0315
ITERATIONS = 5
UPDATE_RMS = 0.2  # about the RMS of Adam's update, so that both take the same learning rates
MIN_NORM = 1e-30  # lower bound of the divisor, so that tiny updates decay before float32 underflows

_MIN_NORMAL = torch.finfo(torch.float32).tiny


def orthogonalize(x: Tensor) -> Tensor:
    """Run the published Newton-Schulz iteration on the matrix `x`."""
    if x.shape[0] > x.shape[1]:
        return orthogonalize(x.T).T
    x = x / x.norm().clamp(min=MIN_NORM)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = A * x + (B * gram + C * gram @ gram) @ x
    return x


def compute_reference_step(
    weight: Tensor, gradient: Tensor, momentum: Tensor, lr: float, beta: float = 0.95, weight_decay: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return the weight and momentum after one Muon step, in float64."""
    weight, gradient = weight.double(), gradient.double()
    momentum = beta * momentum.double() + (1 - beta) * gradient
    update = orthogonalize(((1 - beta) * gradient + beta * momentum).flatten(1))
    step_size = lr * UPDATE_RMS * math.sqrt(max(update.shape))
    return (1 - lr * weight_decay) * weight - step_size * update.reshape(weight.shape), momentum


def orthogonalize_by_gram(x: Tensor) -> Tensor:
    """Orthogonalise (B, rows, columns) matrices with rows ≤ columns, iterating only on the Gram matrix x xᵀ."""
    max_abs = x.abs().amax((1, 2), keepdim=True).clamp(min=MIN_NORM)
    x = x / max_abs
    norm = torch.linalg.vector_norm(torch.linalg.vector_norm(x, dim=2, keepdim=True), dim=1, keepdim=True)
    x = F.hardshrink(x / norm.maximum(MIN_NORM / max_abs), 2.0**-40)  # denormal products are slow
    gram, product = x @ x.mT, None
    for iteration in range(ITERATIONS):
        factor = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        factor.diagonal(dim1=1, dim2=2).add_(A)
        product = factor if product is None else factor @ product
        if iteration < ITERATIONS - 1:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ x


def _step_batch(batch: Sequence[MuonMatrix], step: MuonStep) -> None:
    weights, momenta = [matrix.weight for matrix in batch], [matrix.momentum for matrix in batch]
    weight, momentum, gradient = map(torch.stack, (weights, momenta, [matrix.gradient for matrix in batch]))
    gradient *= 1 - step.momentum if step.divisor is None else (1 - step.momentum) / step.divisor
    new_momentum = F.hardshrink(gradient.add(momentum, alpha=step.momentum), _MIN_NORMAL)
    x = gradient.add_(new_momentum, alpha=step.momentum)
    rows, columns = x.shape[1:]
    update = orthogonalize_by_gram(x) if rows <= columns else orthogonalize_by_gram(x.mT).mT
    decayed = weight * (1 - step.lr * step.weight_decay) if step.weight_decay else weight
    new_weight = decayed - update.mul_(step.lr * (UPDATE_RMS * math.sqrt(max(rows, columns))))
    if step.finite is not None:
        new_weight, new_momentum = new_weight.where(step.finite, weight), new_momentum.where(step.finite, momentum)
    foreach_copy_([*weights, *momenta], [*new_weight, *new_momentum])


def muon(matrices: Sequence[MuonMatrix]) -> Callable[[MuonStep], None]:
    def run_step(step: MuonStep) -> None:
        batches = defaultdict(list)
        for index, matrix in enumerate(matrices):
            if index not in step.unused:
                batches[matrix.weight.shape].append(matrix)
        with set_matmul_precision("fp32"), torch.autocast(step.lr.device.type, enabled=False):
            for batch in batches.values():
                _step_batch(batch, step)

    return run_step
