"""The order of the samples. It depends only on the seed and the step, so a checkpoint needs no loader state.

Stored runs resume by these functions, so their results must never change.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from diffperf.data.dataset import Dataset, interleave_groups

_BLOCK_SIZE = 1024
_BLOCKS_PER_WINDOW = 256


def select_indices(dataset: Dataset, seed: int, step: int, batch_size: int) -> np.ndarray:
    """Return the (batch_size,) indices into `dataset` of the global batch of `step`."""
    if len(dataset.bucket_counts) > 1:
        return _select_from_bucket(dataset.bucket_counts, seed, step, batch_size)
    locate = _locate_in_windows if dataset.is_sharded else _locate_in_epochs
    return _read_range(partial(locate, len(dataset), seed), step * batch_size, batch_size)


def _read_range(locate: Callable[[int], np.ndarray], start: int, count: int) -> np.ndarray:
    """Return `count` indices from position `start`. `locate(position)` gives one or more indices from `position` on."""
    parts = []
    while count:
        parts.append(locate(start)[:count])
        start, count = start + len(parts[-1]), count - len(parts[-1])
    return np.concatenate(parts)


@lru_cache(maxsize=2)
def _permute_epoch(length: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(length)


def _locate_in_epochs(length: int, seed: int, position: int) -> np.ndarray:
    epoch, offset = divmod(position, length)
    return _permute_epoch(length, seed, epoch)[offset:]


@lru_cache(maxsize=2)
def _plan_windows(length: int, seed: int, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Deal the blocks of consecutive samples into windows. Return each one's block starts and first position."""
    starts = np.random.default_rng([seed, epoch]).permutation(np.arange(0, length, _BLOCK_SIZE))
    windows = np.array_split(starts, math.ceil(len(starts) / _BLOCKS_PER_WINDOW))
    return windows, np.cumsum([0, *(np.minimum(_BLOCK_SIZE, length - window).sum() for window in windows)])


@lru_cache(maxsize=2)
def _permute_window(length: int, seed: int, epoch: int, window: int) -> np.ndarray:
    indices = (_plan_windows(length, seed, epoch)[0][window][:, None] + np.arange(_BLOCK_SIZE)).ravel()
    return np.random.default_rng([seed, epoch, window + 1]).permutation(indices[indices < length])


def _locate_in_windows(length: int, seed: int, position: int) -> np.ndarray:
    """Shuffle in two levels, which holds one window in memory and not a permutation of the whole data set."""
    epoch, offset = divmod(position, length)
    first_positions = _plan_windows(length, seed, epoch)[1]
    window = int(np.searchsorted(first_positions, offset, side="right")) - 1
    return _permute_window(length, seed, epoch, window)[offset - first_positions[window] :]


@lru_cache(maxsize=1)
def _plan_buckets(bucket_counts: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For each step of a cycle of sum(bucket_counts) steps, return its bucket and that one's earlier batch count."""
    buckets = interleave_groups(bucket_counts)
    earlier_batches = np.empty_like(buckets)
    for bucket, count in enumerate(bucket_counts):
        earlier_batches[buckets == bucket] = np.arange(count)
    return buckets, earlier_batches


@lru_cache(maxsize=16)
def _permute_bucket(length: int, seed: int, epoch: int, bucket: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, bucket]).permutation(length)


def _select_from_bucket(bucket_counts: tuple[int, ...], seed: int, step: int, batch_size: int) -> np.ndarray:
    """Buckets take turns in proportion to their sizes, and each has its own shuffled epochs.

    An epoch drops its incomplete last batch, so a batch repeats a sample only if its bucket is smaller than it.
    """
    buckets, earlier_batches = _plan_buckets(bucket_counts)
    cycle, offset = divmod(step, len(buckets))
    bucket = int(buckets[offset])
    count = bucket_counts[bucket]
    epoch, batch = divmod(cycle * count + int(earlier_batches[offset]), max(1, count // batch_size))
    indices = _permute_bucket(count, seed, epoch, bucket)[batch * batch_size : (batch + 1) * batch_size]
    return sum(bucket_counts[:bucket]) + np.resize(indices, batch_size)
