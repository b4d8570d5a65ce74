"""KID and CMMD: maximum mean discrepancies between all the features of two sets."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from diffperf.nn import MMDLoss
from diffperf.ops.two_sample import polynomial_mmd

_CMMD_BANDWIDTH, _CMMD_FACTOR = 10, 1000


class Points(NamedTuple):
    rows: int
    features: Tensor


def collect_features(batches: Iterable[Tensor]) -> Points:
    """Join batches of (n, D) rows, on the CPU."""
    features = torch.cat([batch.float().cpu() for batch in batches])
    if not features.isfinite().all():
        raise ValueError("the features are not finite")
    return Points(len(features), features)


def compute_kid(a: Points, b: Points, device: torch.device) -> float:
    return float(polynomial_mmd(a.features.to(device), b.features.to(device)))


def compute_cmmd(a: Points, b: Points, device: torch.device) -> float:
    x, y = (torch.nn.functional.normalize(points.features.to(device), dim=1) for points in (a, b))
    return _CMMD_FACTOR * float(MMDLoss("rbf", 1 / (2 * _CMMD_BANDWIDTH**2))(x, y))
