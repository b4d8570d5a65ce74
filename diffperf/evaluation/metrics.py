"""The distances between two sets of features."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from diffperf.evaluation.frechet import Statistics, compute_frechet_distance, compute_statistics
from diffperf.evaluation.mmd import Points, collect_features, compute_cmmd, compute_kid

MetricName = Literal["frechet", "kid", "cmmd"]
Summary = Statistics | Points


class Metric(NamedTuple):
    title: str
    default_features: str
    summary: type[Summary]
    summarize: Callable[[Iterable[Tensor]], Summary]
    distance: Callable[[Any, Any, torch.device], float]
    biased_below: int
    """The number of images under which the upward bias deserves a warning."""


METRICS: dict[str, Metric] = {
    "frechet": Metric(
        "Fréchet distance",
        "inception",
        Statistics,
        compute_statistics,
        lambda a, b, _: compute_frechet_distance(a, b),
        10_000,
    ),
    "kid": Metric("KID", "inception", Points, collect_features, compute_kid, 0),
    # Its bias is at most 1000 · (1 − k) / n a side, and 1 − k is under 0.02 for unit vectors.
    "cmmd": Metric("CMMD", "clip", Points, collect_features, compute_cmmd, 1_000),
}
