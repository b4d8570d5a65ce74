"""Scoring images against a dataset."""

import hashlib
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from diffperf.data.dataset import Dataset
from diffperf.evaluation.cache import VERSION, load_statistics, save_statistics
from diffperf.evaluation.features import check_shape, load_features, resolve_feature_name
from diffperf.evaluation.metrics import METRICS
from diffperf.evaluation.reference import Reference
from diffperf.evaluation.results import get_revision_fields


def track_progress(batches: Iterable[np.ndarray], description: str, total: int) -> Iterable[np.ndarray]:
    console = Console(stderr=True)
    return track(batches, description, total, console=console, transient=True, disable=not console.is_terminal)


class Scorer:
    """A feature network and the statistics of `reference_count` images of `dataset`, by default all.

    `sample_count` is the number that will be scored, so that too many are rejected before any work.
    Neither building nor using one changes torch's RNG state, so a trainer may do both between two steps.
    """

    def __init__(
        self,
        features: str,
        dataset: Dataset,
        device: torch.device | str,
        *,
        metric: str = "frechet",
        reference_count: int | None = None,
        sample_count: int = 0,
        batch_size: int = 64,
        vae: str | None = None,
    ) -> None:
        self._device, self._batch_size = torch.device(device), batch_size
        self._images, self._metric_name, self._metric = dataset.images, metric, METRICS[metric]
        self.reference = "decoded latents" if dataset.latent else "images" if dataset.images else "rows"
        name = resolve_feature_name(features)
        if metric == "cmmd" and not name.startswith("clip:"):
            raise ValueError(f"CMMD is defined on the features clip or clip:NAME, not {name}; kid takes any")
        if not dataset.images and name != "pixels":
            raise ValueError(f"{name} takes grey or RGB images in [-1, 1], which this data is not; use pixels")
        with self._preserve_rng_state():
            reference = Reference(dataset, reference_count, batch_size, vae, self._device)
            self._shape = reference.shape
            check_shape(name, self._shape, max(reference.count, sample_count))
            self._features = load_features(name, self._device)
            identity = self._features.identity if dataset.images else "values"
            identity += "" if metric == "frechet" else f" {metric}"  # Stored Fréchet results name no metric.
            # Distances can be compared only if their keys are equal.
            self.key = hashlib.sha256(f"{VERSION} {identity} {reference.compute_digest()}".encode()).hexdigest()
            statistics = load_statistics(self.key, self._metric.summary)
            if statistics is None:
                images = track_progress(
                    reference.iterate_images(), "reference", math.ceil(reference.count / batch_size)
                )
                statistics = self._metric.summarize(self._extract(images))
                save_statistics(self.key, statistics)
            self._statistics = statistics

    def score(self, images: Iterable[np.ndarray]) -> dict[str, Any]:
        """Score batches of (n, C, H, W) images in [-1, 1], or of samples like the dataset's."""
        with self._preserve_rng_state():
            statistics = self._metric.summarize(self._extract(images))
        if min(statistics.rows, self._statistics.rows) < (min_count := self._metric.biased_below):
            warnings.warn(
                f"{statistics.rows} samples against {self._statistics.rows} images: with fewer than {min_count} the "
                "distance is biased upwards, so compare it only with distances from the same counts; KID has no bias",
                stacklevel=2,
            )
        return {
            "distance": self._metric.distance(statistics, self._statistics, self._device),
            "metric": self._metric_name,
            "features": self._features.name,
            "samples": statistics.rows,
            "reference_samples": self._statistics.rows,
            **get_revision_fields(self._features.name),
        }

    def _extract(self, batches: Iterable[np.ndarray]) -> Iterator[Tensor]:
        for images in batches:
            if images.shape[1:] != self._shape:
                raise ValueError(f"the samples have shape {images.shape[1:]}, but the data has {self._shape}")
            if not np.isfinite(images).all():
                raise ValueError("the samples are not finite; the training has diverged")
            if not self._images:
                yield torch.tensor(images, device=self._device).flatten(1)
                continue
            pixels = torch.from_numpy(np.rint((images.clip(-1, 1) + 1) * 127.5).astype(np.uint8))
            yield from map(self._features.extract, pixels.split(self._batch_size))

    def _preserve_rng_state(self) -> AbstractContextManager[None]:
        return torch.random.fork_rng([self._device] if self._device.type == "cuda" else [])
