"""Statistics of all pairs of large sets (points, D), from float64 matrix products."""

import torch
from torch import Tensor

from diffperf.reference.mmd import evaluate_shifted_kernel

BLOCK_SIZE = 2048  # points on a side of a block of pairs


def _subtract_centre(points: Tensor) -> Tensor:
    """Subtract the median of a subsample. One outlier would shift the mean, and round all other distances."""
    points = points.double()
    subsample = points[:: 1 + points.shape[0] // 64]
    return points - subsample.sort(0).values[subsample.shape[0] // 2]


def _compute_squared_distances(u: Tensor, v: Tensor) -> Tensor:
    """Return the squared distances between centred points. Values within rounding error of zero become zero."""
    norms = u.square().sum(1, keepdim=True) + v.square().sum(1)
    q = norms - 2 * u @ v.T
    return torch.where(q < 1e-14 * norms, 0, q)


def median_squared_distance(points: Tensor) -> Tensor:
    """Return the lower median of the squared distances over all pairs of `points`."""
    points = _subtract_centre(points)
    i, j = torch.triu_indices(len(points), len(points), 1, dtype=torch.int32, device=points.device)
    return _compute_squared_distances(points, points)[i, j].median()


def compute_mean_squared_distance(points: Tensor) -> Tensor:
    return 2 * points.double().var(0).sum()


def polynomial_mmd(x: Tensor, y: Tensor) -> Tensor:
    x, y = x.double(), y.double()

    def sum_kernel(products: Tensor) -> Tensor:
        t = products / x.shape[1]
        return (t * (3 + t * (3 + t))).sum()  # (t + 1)³ − 1

    def sum_pairs(u: Tensor, v: Tensor) -> Tensor:
        return torch.stack([sum_kernel(a @ b.T) for a in u.split(BLOCK_SIZE) for b in v.split(BLOCK_SIZE)]).sum()

    xx, yy = ((sum_pairs(u, u) - sum_kernel(u.square().sum(1))) / (len(u) * (len(u) - 1)) for u in (x, y))
    return xx + yy - 2 * sum_pairs(x, y) / (len(x) * len(y))


def draw_splits(seed: int, m: int, points: int, splits: int, device: torch.device) -> Tensor:
    """Return (points, splits) labels, with 1 at `m` random points of each column and 0 at the others."""
    generator = torch.Generator(device).manual_seed(seed)
    keys = torch.rand((splits, points), dtype=torch.float64, device=device, generator=generator)
    return (keys.argsort(1) < m).T.bfloat16()


def split_statistics(
    pooled: Tensor, scales: Tensor, kernel: str, c: float, eps: float, m: int, labels: Tensor
) -> Tensor:
    """Return, for each column of `labels`, the MMD between the points labelled 1 and those labelled 0."""
    blocks = _subtract_centre(pooled).split(BLOCK_SIZE)
    signs = (labels.double() * (1 / m + 1 / (len(pooled) - m)) - 1 / (len(pooled) - m)).split(BLOCK_SIZE)
    statistics = signs[0].new_zeros(labels.shape[1])
    for i, rows in enumerate(blocks):
        for j in range(i, len(blocks)):
            q = _compute_squared_distances(rows, blocks[j])
            k = sum(evaluate_shifted_kernel(q, w, kernel, c, eps) for w in scales)
            statistics += (1 if i == j else 2) * (signs[i] * (k @ signs[j])).sum(0)
    return statistics
