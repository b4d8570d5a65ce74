"""The Fréchet distance between Gaussians fitted to two sets of features."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor


class Statistics(NamedTuple):
    rows: int
    mean: Tensor
    spread: Tensor
    """The (D, D) covariance Σ, or with fewer rows than features the smaller (rows, D) factor F of Σ = Fᵀ F."""

    @property
    def is_factor(self) -> bool:
        return self.rows < len(self.mean)

    @property
    def trace(self) -> Tensor:
        return self.spread.square().sum() if self.is_factor else self.spread.trace()


def compute_statistics(batches: Iterable[Tensor]) -> Statistics:
    """Fit batches of (n, D) rows in float64, holding about D rows at most. The result is on the CPU."""
    batch_iterator, buffered, count = iter(batches), [], 0
    for batch in batch_iterator:
        buffered.append(batch.to(torch.float64, copy=True))
        count += len(batch)
        if count >= max(2, batch.shape[1]):
            count, mean, spread = _accumulate_moments(chain(buffered, batch_iterator))
            break
    else:
        if count < 2:
            raise ValueError(f"a Fréchet distance needs at least 2 images on each side, not {count}")
        spread = torch.cat(buffered)
        mean = spread.mean(0)
        spread.sub_(mean).div_(math.sqrt(count - 1))
    if not spread.isfinite().all():
        raise ValueError("the features are not finite")
    return Statistics(count, mean.cpu(), spread.cpu())


def _accumulate_moments(batches: Iterator[Tensor]) -> tuple[int, Tensor, Tensor]:
    count = 0
    for batch in batches:
        rows = batch.double()
        if count == 0:
            # Sums about a point near the mean do not cancel, however far that is from zero.
            shift = rows.mean(0)
            total, products = torch.zeros_like(shift), shift.new_zeros(len(shift), len(shift))
        rows = rows - shift
        count += len(rows)
        total += rows.sum(0)
        products.addmm_(rows.T, rows)
    return count, shift + total / count, products.addr_(total, total, alpha=-1 / count).div_(count - 1)


def compute_frechet_distance(a: Statistics, b: Statistics) -> float:
    """‖μ_a − μ_b‖² + tr(Σ_a + Σ_b − 2 (Σ_a Σ_b)^½).

    With Σ = Fᵀ F, the last trace is the sum of the singular values of F_a F_bᵀ. That is real and finite even with fewer
    rows than features, where the square root of a matrix is neither.
    """
    a, b = sorted((a, b), key=lambda side: not side.is_factor)
    if b.is_factor:
        cross = a.spread @ b.spread.T
    elif a.is_factor:  # Only the part of Σ_b in the span of a's rows counts.
        span, coordinates = torch.linalg.qr(a.spread.T)
        cross = _factor_covariance(span.T @ b.spread @ span) @ coordinates
    else:
        cross = _factor_covariance(a.spread) @ _factor_covariance(b.spread).T
    distance = (a.mean - b.mean).square().sum() + a.trace + b.trace - 2 * torch.linalg.svdvals(cross).sum()
    return max(float(distance), 0.0)


def _factor_covariance(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    # The square roots of thousands of rounding errors would add up.
    is_significant = values > values[-1] * len(values) * torch.finfo(values.dtype).eps
    return (vectors[:, is_significant] * values[is_significant].sqrt()).T
