"""The interface of all datasets, and the summary that a run stores."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

MAX_RESIDENT_BYTES = 2**30
"""The size up to which decoded images are cached, and a memory-mapped file is assumed to stay in the page cache."""
MAX_INLINE_BYTES = 2**21
"""The size up to which copying a batch costs the training process less than receiving it from a worker."""
_ROWS_IN_FINGERPRINT = 256

Range = tuple[float, ...]
"""The stored values of black and of white, or empty."""
SIGNED: Range = (-1, 1)
BYTES: Range = (0, 255)


class UnreadableDataError(ValueError):
    """A file or a sample cannot be read. The message names it."""


class Dataset(ABC):
    """Samples of one shape."""

    count: int
    shape: tuple[int, ...]
    """The shape of one sample as the network sees it: (C, H, W) for images and latents."""
    dtype: np.dtype = np.dtype(np.float32)
    """The dtype that `read` returns."""
    labels: np.ndarray | None = None
    images: bool = True
    """Whether the samples are images in [-1, 1] or their latents, as opposed to raw values."""
    value_range: Range = ()
    latent: bool = False
    convention: str = "imm"
    vae: str = ""
    encoder: str = ""
    """The signature of the encoder that made the latents, where it was recorded."""
    used_flags: tuple[str, ...] = ()
    """The format-specific flags that have an effect on this dataset."""
    is_fork_safe: bool = True
    """Whether forked workers may read it although the user has not asked for any."""
    is_sharded: bool = False
    """Whether it is shuffled in windows, so that memory does not grow with its length."""
    bucket_counts: tuple[int, ...] = ()
    """The sizes of consecutive index ranges that a batch must not mix. `shape` is that of the first range."""
    _fingerprint: str

    def __len__(self) -> int:
        return self.count

    @property
    def classes(self) -> int:
        return 0 if self.labels is None else int(self.labels.max()) + 1

    @abstractmethod
    def read(self, indices: np.ndarray) -> np.ndarray:
        """Return (n, C, H, W) images, uint8 or float32 in [-1, 1]; or C means and C stds for each latent."""

    def read_training_samples(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> np.ndarray:
        """Return training samples. Their randomness depends only on `seed` and their `positions` in the stream."""
        return self.read(indices)

    def read_labels(self, indices: np.ndarray) -> np.ndarray | None:
        """Return the (n,) int64 classes of these samples, or None if the data has no labels."""
        return None if self.labels is None else self.labels[indices]

    def read_conditions(self, indices: np.ndarray) -> dict[str, Tensor]:
        """Return the (n, ...) conditions of these samples other than labels, by name."""
        return {}

    def is_cheap(self, batch_size: int, unused_count: int = 0) -> bool:
        """Whether `batch_size` samples are a small copy from memory, given that `unused_count` are never read."""
        return False

    def fingerprint(self) -> str:
        """Return a hash of a bounded part of the content. Stored runs hold it, so it must never change."""
        return self._fingerprint


class HostBatch(NamedTuple):
    """A batch in CPU memory, as `draw`, `read_labels` and `read_conditions` return it."""

    samples: np.ndarray | Tensor
    labels: np.ndarray | None
    conditions: dict[str, Tensor]


class StreamDataset(Dataset):
    """Samples that can only be iterated. `count` and `read` cover the leading ones, which are kept for statistics."""

    @abstractmethod
    def iterate_batches(
        self, seed: int, first_step: int, batch_size: int, rank_rows: slice, worker_count: int
    ) -> Generator[HostBatch, None, None]:
        """Yield the `rank_rows` of each global batch of `batch_size` samples, from `first_step` on."""


class ArrayDataset(Dataset):
    """Samples in memory or memory-mapped: (N, C, H, W) images, or with `raw` any values, which are not rescaled."""

    def __init__(
        self,
        samples: np.ndarray,
        labels: np.ndarray | None = None,
        value_range: Range = (),
        *,
        clip: bool = False,
        raw: bool = False,
    ) -> None:
        self._samples, self._clip = samples, clip
        self.count, self.shape, self.value_range, self.images = len(samples), samples.shape[1:], value_range, not raw
        self.labels = None if labels is None else labels.astype(np.int64)
        if samples.dtype == np.uint8 and value_range in ((), BYTES) and not raw:
            self.dtype = samples.dtype
        digest = hashlib.sha256()
        for index in select_fingerprint_indices(self.count):
            digest.update(samples[index].tobytes())
        self._fingerprint = digest.hexdigest()

    def is_cheap(self, batch_size: int, unused_count: int = 0) -> bool:
        if isinstance(self._samples, np.memmap) and self._samples.nbytes > MAX_RESIDENT_BYTES:
            return False
        is_rescaled = self.dtype != np.uint8 and self.value_range not in ((), SIGNED)
        bytes_per_value = 32 if is_rescaled else self._samples.itemsize  # Rescaling is four passes in float64.
        return batch_size * math.prod(self.shape) * bytes_per_value <= MAX_INLINE_BYTES

    def read(self, indices: np.ndarray) -> np.ndarray:
        rows = self._samples[indices]
        if self.dtype != np.uint8:
            rows = rows if self.value_range in ((), SIGNED) else rescale_to_signed(rows, self.value_range)
            rows = rows.clip(-1, 1) if self._clip else rows
        return np.ascontiguousarray(rows, self.dtype)


def rescale_to_signed(rows: np.ndarray, value_range: Range) -> np.ndarray:
    black, white = value_range
    return (rows.astype(np.float64) - black) / (white - black) * 2 - 1


def select_fingerprint_indices(count: int) -> range:
    """Return the indices that enter a fingerprint: at most 511, evenly spaced."""
    return range(0, count, max(1, count // _ROWS_IN_FINGERPRINT))


@dataclass(frozen=True)
class DataSummary:
    """What a run stores about its data: enough to build the network, and to detect changed data on resuming."""

    count: int
    """0 for a stream, whose length is unknown."""
    shape: tuple[int, ...]
    fingerprint: str
    classes: int = 0
    latent: bool = False
    labels_fingerprint: str = ""
    class_counts: tuple[int, ...] = ()
    """Empty without labels, and in run directories of version 1."""
    images: bool = True
    convention: str = "imm"
    vae: str = ""
    encoder: str = ""
    value_range: tuple[float, ...] = ()


def summarize_dataset(dataset: Dataset) -> DataSummary:
    labels = dataset.labels
    shared = ("shape", "classes", "latent", "images", "convention", "vae", "encoder", "value_range")
    return DataSummary(
        count=0 if isinstance(dataset, StreamDataset) else len(dataset),
        fingerprint=dataset.fingerprint(),
        labels_fingerprint=""
        if labels is None
        else hashlib.sha256(np.ascontiguousarray(labels, "<i8").data).hexdigest(),
        class_counts=() if labels is None else tuple(np.bincount(labels).tolist()),
        **{name: getattr(dataset, name) for name in shared},
    )


def assign_proportional_labels(class_counts: Sequence[int], indices: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return labels for `indices`, such that the first n have the data's class frequencies for every n."""
    order = interleave_groups(tuple(class_counts))
    return order[np.asarray(indices, np.int64) % len(order)]


@lru_cache(maxsize=1)
def interleave_groups(counts: tuple[int, ...]) -> np.ndarray:
    """Return a sequence that holds each index i `counts[i]` times, evenly spread (the Sainte-Laguë method)."""
    quantiles = np.concatenate([(np.arange(count) + 0.5) / count for count in counts if count])
    return np.repeat(np.arange(len(counts)), counts)[np.argsort(quantiles, kind="stable")]
