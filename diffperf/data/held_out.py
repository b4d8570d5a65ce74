"""Splitting off held-out samples for a validation loss."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from diffperf.data.dataset import Dataset, StreamDataset


class Subset(Dataset):
    """`count` samples of `whole`. `map_indices` turns their indices into those of `whole`."""

    unused_count = 0
    """The samples of `whole` that may never enter its cache, which must not keep the workers running."""

    def __init__(self, whole: Dataset, count: int, map_indices: Callable[[np.ndarray], np.ndarray]) -> None:
        self._whole, self._map_indices, self.count = whole, map_indices, count
        for name in ("shape", "dtype", "images", "latent", "is_fork_safe", "is_sharded", "_fingerprint"):
            setattr(self, name, getattr(whole, name))

    def is_cheap(self, batch_size: int, unused_count: int = 0) -> bool:
        return self._whole.is_cheap(batch_size, self.unused_count)

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self._whole.read(self._map_indices(indices))

    def read_training_samples(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> np.ndarray:
        return self._whole.read_training_samples(self._map_indices(indices), seed, positions)

    def read_labels(self, indices: np.ndarray) -> np.ndarray | None:
        return self._whole.read_labels(self._map_indices(indices))

    def read_conditions(self, indices: np.ndarray) -> dict[str, Tensor]:
        return self._whole.read_conditions(self._map_indices(indices))


def split_held_out(dataset: Dataset, count: int) -> tuple[Dataset, Dataset | None]:
    """Return the samples to train on, and `count` others, which are the same whatever a run's seed is.

    The held-out samples of bucketed data come from its first bucket, so that they form one batch.
    """
    if not count:
        return dataset, None
    if isinstance(dataset, StreamDataset):
        raise ValueError(f"--held-out {count} needs data with an index, and an IterableDataset has none")
    candidate_count, *other_bucket_counts = dataset.bucket_counts or (len(dataset),)
    if count >= candidate_count:
        scope = " of the largest aspect-ratio bucket" * bool(other_bucket_counts)
        raise ValueError(f"--held-out {count} leaves none of the {candidate_count:,} samples{scope} to train on")
    held = np.sort(np.random.default_rng(0).choice(candidate_count, count, replace=False))
    training_counts = held - np.arange(count)  # The number of training samples before each held-out one.
    training = Subset(
        dataset, len(dataset) - count, lambda indices: indices + training_counts.searchsorted(indices, "right")
    )
    training.bucket_counts, training.unused_count = (candidate_count - count, *other_bucket_counts), count
    return training, Subset(dataset, count, held.__getitem__)
