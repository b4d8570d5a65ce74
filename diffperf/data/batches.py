"""Batches on the device, read ahead by `DataLoader` workers unless the samples are in memory."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from itertools import count, islice, pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from diffperf.data.dataset import Dataset, HostBatch, StreamDataset
from diffperf.data.order import select_indices
from diffperf.data.workers import get_default_worker_count, map_in_workers

_MAX_PIPE_BYTES = 2**20  # A smaller array crosses a pipe faster than a shared-memory handle does.


class Batch(NamedTuple):
    x0: Tensor
    """Float32, and channels-last if it holds images."""
    labels: Tensor | None
    conditions: Mapping[str, Tensor] = MappingProxyType({})
    """The prompt embeddings of captioned data."""


def convert_to_float_images(rows: np.ndarray) -> np.ndarray:
    """Convert the result of `Dataset.read` to float32 in [-1, 1]."""
    return rows.astype(np.float32) / 127.5 - 1 if rows.dtype == np.uint8 else rows


def split_range(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def read_in_order(
    dataset: Dataset, batch_size: int, indices: np.ndarray | None = None
) -> Generator[np.ndarray, None, None]:
    """Yield `dataset.read` of consecutive batches of `indices`, by default of all samples."""
    indices = np.arange(len(dataset)) if indices is None else indices
    tasks = [indices[part] for part in split_range(len(indices), batch_size)]
    with map_in_workers(dataset.read, tasks, min(len(tasks), _count_workers(dataset, batch_size, None))) as rows:
        yield from rows


@contextmanager
def open_batches(
    dataset: Dataset,
    *,
    batch_size: int,
    seed: int,
    first: int,
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
    workers: int | None = None,
    total: int | None = None,
) -> Iterator[Iterator[Batch]]:
    """Yield an iterator over this rank's part of each global batch, in an endless series of shuffled epochs.

    `next` raises `DamagedData` for the batch that holds an unreadable sample. On a `StreamDataset` with several ranks,
    the first `next` is collective.

    Args:
        dataset: The samples.
        batch_size: The global batch size. A rank's `x0` is (batch_size / ranks, *dataset.shape).
        seed: With the step, it determines the samples and their random transforms.
        first: The step of the first batch.
        device: Where the batches go.
        rank: This process's index.
        ranks: The number of processes.
        workers: The number of worker processes, where the dataset needs any. With 0, this process reads.
        total: The number of batches, or None for no end.

    Example:
        >>> from diffperf.data.sources import open_dataset
        >>> dataset = open_dataset("digits")
        >>> with batches(dataset, batch_size=8, seed=0, first=0, device=torch.device("cpu")) as stream:
        ...     next(stream).x0.shape
        torch.Size([8, 1, 8, 8])
    """
    if batch_size % ranks:
        raise ValueError(f"batch_size {batch_size} is not divisible by {ranks} processes")
    rank_rows = slice(rank * batch_size // ranks, (rank + 1) * batch_size // ranks)
    if isinstance(dataset, StreamDataset):
        host_batches = dataset.iterate_batches(seed, first, batch_size, rank_rows, workers or 1)
    else:
        host_batches = _iterate_batches(dataset, seed, first, total, batch_size, rank_rows, workers)
    with closing(host_batches):
        yield map(partial(_move_to_device, device=device, is_image=dataset.images), islice(host_batches, total))


def _count_workers(dataset: Dataset, batch_size: int, requested: int | None) -> int:
    if dataset.is_cheap(batch_size):
        return 0
    return get_default_worker_count() * dataset.is_fork_safe if requested is None else requested


def _iterate_batches(
    dataset: Dataset, seed: int, first: int, total: int | None, batch_size: int, rank_rows: slice, workers: int | None
) -> Generator[HostBatch, None, None]:
    row_count = rank_rows.stop - rank_rows.start
    worker_count = _count_workers(dataset, row_count, workers)
    # A series too short to occupy the workers has each batch split among them.
    part_count = min(row_count, max(1, worker_count // total)) if total else 1

    def list_tasks(first_step: int, step_count: int | None, part_count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        bounds = [rank_rows.start + row_count * part // part_count for part in range(part_count + 1)]
        for step in islice(count(first_step), step_count):
            indices = select_indices(dataset, seed, step, batch_size)
            for start, stop in pairwise(bounds):
                yield indices[start:stop], np.arange(step * batch_size + start, step * batch_size + stop)

    read_task, step = partial(_read_task, dataset, seed), first
    if worker_count:
        with map_in_workers(read_task, list_tasks(first, total, part_count), worker_count) as parts:
            while not dataset.is_cheap(row_count):  # It becomes cheap once the workers have filled its cache.
                yield _concatenate_batches(list(islice(parts, part_count)))
                step += 1
    yield from map(read_task, list_tasks(step, None, 1))


def _read_task(dataset: Dataset, seed: int, task: tuple[np.ndarray, np.ndarray]) -> HostBatch:
    indices, positions = task
    samples: np.ndarray | Tensor = dataset.read_training_samples(indices, seed, positions)
    conditions = dataset.read_conditions(indices)
    if get_worker_info():
        # The result queue would do this itself, but in a thread that loses the batch if shared memory is full.
        conditions = {name: tensor.share_memory_() for name, tensor in conditions.items()}
        if samples.nbytes > _MAX_PIPE_BYTES:
            samples = torch.as_tensor(samples).share_memory_()
    return HostBatch(samples, dataset.read_labels(indices), conditions)


def _concatenate_batches(parts: list[HostBatch]) -> HostBatch:
    if len(parts) == 1:
        return parts[0]
    samples, labels, conditions = zip(*parts, strict=True)
    return HostBatch(
        torch.cat([torch.as_tensor(part) for part in samples]),
        None if labels[0] is None else np.concatenate(labels),
        {name: torch.cat([part[name] for part in conditions]) for name in conditions[0]},
    )


def _move_to_device(batch: HostBatch, device: torch.device, is_image: bool) -> Batch:
    def copy_to_device(values: np.ndarray | Tensor) -> Tensor:
        tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

    stored = copy_to_device(batch.samples)
    x0 = stored.to(torch.float32, memory_format=torch.channels_last if is_image else torch.contiguous_format)
    return Batch(
        x0.div_(127.5).sub_(1) if stored.dtype == torch.uint8 else x0,
        None if batch.labels is None else copy_to_device(batch.labels),
        {name: copy_to_device(tensor) for name, tensor in batch.conditions.items()},
    )
