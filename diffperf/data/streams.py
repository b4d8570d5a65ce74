"""Batches from any `IterableDataset`, such as a Hugging Face data set in streaming mode."""

import hashlib
import random
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from diffperf.data.dataset import HostBatch, StreamDataset, UnreadableDataError
from diffperf.data.items import ItemDataset, convert_to_array, find_label_key, is_image, split_item
from diffperf.data.labels import validate_labels
from diffperf.data.reading import ReadOptions
from diffperf.data.workers import start_workers

_MAX_HEAD_SAMPLES, _MAX_HEAD_VALUES = 1024, 2**26
_COMPARED_SAMPLES = 16


class _GeneratorDataset(IterableDataset):
    """Runs a generator in each worker. An exception is sent as a message, which torch would wrap in a traceback."""

    def __init__(self, generate: Callable[[], Iterator[Any]], name: str) -> None:
        self._generate, self._name = generate, name

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._generate()
        except UnreadableDataError as error:
            yield UnreadableDataError(str(error))
        except Exception as error:  # The user's code may raise anything.
            yield UnreadableDataError(f"cannot read {self._name}: {type(error).__name__}: {error}")


class IterableItems(ItemDataset, StreamDataset):
    """The source is iterated only in forked workers, so its state and this process's generators never change."""

    def __init__(self, source: Any, name: str, reading: ReadOptions) -> None:
        super().__init__(name, reading)
        self._source = source
        (self._decodes_images, samples, labels), *_ = self._run_in_workers(self._generate_head, 1)
        self._head = self._rescale_rows(self._describe_samples(dict(enumerate(samples))))
        self.count = len(samples)
        # The leading samples may differ between ranks and runs, so they cannot identify the data.
        self._fingerprint = hashlib.sha256(repr(self.shape).encode()).hexdigest()
        self._class_count = 0
        if labels is not None:
            self._class_count = _get_declared_class_count(source) or int(labels.max()) + 1

    @property
    def classes(self) -> int:
        return self._class_count

    def is_cheap(self, batch_size: int, unused_count: int = 0) -> bool:
        return True

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self._head[indices]

    def iterate_batches(
        self, seed: int, first_step: int, batch_size: int, rank_rows: slice, worker_count: int
    ) -> Generator[HostBatch, None, None]:
        row_count = rank_rows.stop - rank_rows.start
        if row_count < batch_size and self._is_split_across_ranks(seed):
            batch_size, rank_rows = row_count, slice(0, row_count)
        # Step n belongs to worker n % worker_count.
        first_round, discarded_count = divmod(first_step, worker_count)
        generate = partial(self._generate_batches, seed, first_round * batch_size, batch_size, rank_rows)
        with closing(self._run_in_workers(generate, worker_count)) as host_batches:
            leading = list(islice(host_batches, worker_count))
            if len({np.asarray(batch.samples).tobytes() for batch in leading}) < worker_count:
                raise ValueError(
                    f"the {worker_count} workers got the same samples from {self._name}; "
                    "split it by torch.utils.data.get_worker_info(), or give --workers 1"
                )
            yield from chain(leading[discarded_count:], host_batches)

    def _run_in_workers(self, generate: Callable[[], Iterator[Any]], worker_count: int) -> Generator[Any, None, None]:
        with start_workers(_GeneratorDataset(generate, self._name), worker_count) as results:
            for result in results:
                if isinstance(result, UnreadableDataError):
                    raise result
                yield result

    def _is_split_across_ranks(self, seed: int) -> bool:
        """Whether the source already gives each rank other samples, so that splitting it again would lose some.

        Collective: call on every rank.
        """

        def generate_digest() -> Iterator[bytes]:
            items = islice(self._iterate_items(seed, 0), _COMPARED_SAMPLES)
            yield hashlib.sha256(b"".join(self._convert_item(*pair)[0].tobytes() for pair in items)).digest()

        if not (dist.is_available() and dist.is_initialized()):
            return False
        digests = torch.zeros(dist.get_world_size(), dtype=torch.int64, device="cpu")
        try:
            digest, *_ = self._run_in_workers(generate_digest, 1)
            digests[dist.get_rank()] = int.from_bytes(digest[:7])
        finally:  # The other ranks must not wait for one that has failed.
            dist.all_reduce(digests)
        return len(digests.unique()) == len(digests)

    # The methods below run in a worker.

    def _iterate_items(self, seed: int, start: int) -> Iterator[tuple[int, Any]]:
        """Yield (index in the epoch, item) without end, from position `start` of this worker's series of epochs."""
        epoch = 0
        while True:
            index = -1
            for index, item in enumerate(self._start_epoch(seed, epoch)):
                if index >= start:
                    yield index, item
            if index < 0:
                raise UnreadableDataError(
                    f"{self._name} gives a worker no sample in epoch {epoch}; it must be iterable more than once, and "
                    "have at least as many shards as --workers"
                )
            # Once an epoch's length is known, resuming skips whole epochs without reading them.
            skipped_epochs, start = divmod(max(0, start - index - 1), index + 1)
            epoch += 1 + skipped_epochs

    def _start_epoch(self, seed: int, epoch: int) -> Iterator[Any]:
        worker = get_worker_info()
        epoch_seed = int(np.random.SeedSequence([seed, epoch, worker.id if worker else 0]).generate_state(1)[0])
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(epoch_seed)
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)
        return iter(self._source)

    def _convert_item(self, index: int, item: Any) -> tuple[np.ndarray, Any]:
        location = f"sample {index} of {self._name}"
        sample, label = split_item(item, location)
        if isinstance(label, bytes) and label.strip().isdigit():  # An undecoded .cls member of WebDataset.
            label = int(label)
        return self._convert_sample(sample, location).copy(), label  # The source may reuse its buffer.

    def _convert_labels(self, labels: list[Any]) -> np.ndarray:
        return validate_labels(convert_to_array(labels, f"the labels of {self._name}"), self._name)

    def _generate_head(self) -> Iterator[tuple[bool, list[np.ndarray], np.ndarray | None]]:
        samples, labels = [], []
        for index, item in enumerate(islice(self._start_epoch(0, 0), _MAX_HEAD_SAMPLES)):
            if not index:
                self._decodes_images = is_image(split_item(item, f"sample 0 of {self._name}")[0])
            sample, label = self._convert_item(index, item)
            samples.append(sample)
            labels.append(label)
            if len(samples) * sample.size >= _MAX_HEAD_VALUES:
                break
        if not samples:
            raise UnreadableDataError(f"{self._name} returns an empty dataset")
        has_labels = self._reading.needs_labels and labels[0] is not None
        yield self._decodes_images, samples, self._convert_labels(labels) if has_labels else None

    def _generate_batches(self, seed: int, start: int, batch_size: int, rank_rows: slice) -> Iterator[HostBatch]:
        samples, labels = [], []
        for position, (index, item) in enumerate(self._iterate_items(seed, start)):
            row = position % batch_size
            if rank_rows.start <= row < rank_rows.stop:
                sample, label = self._convert_item(index, item)
                samples.append((index, sample))
                labels.append(label)
            if row == rank_rows.stop - 1:
                rows = self._rescale_rows(self._stack_samples(samples))
                yield HostBatch(rows, self._check_labels(labels) if self.classes else None, {})
                samples, labels = [], []

    def _check_labels(self, values: list[Any]) -> np.ndarray:
        labels = self._convert_labels(values)
        if labels.max() >= self.classes:
            raise UnreadableDataError(
                f"{self._name} gives the label {labels.max()}, but the run has {self.classes} classes; "
                "set the dataset's attribute num_classes, and start a new run"
            )
        return labels


def _get_declared_class_count(source: Any) -> int:
    """Return the `num_classes` of `source` or of its Hugging Face `ClassLabel` feature, or 0."""
    features = getattr(source, "features", None)
    label_feature = features.get(find_label_key(features)) if isinstance(features, dict) else None
    return getattr(source, "num_classes", 0) or getattr(label_feature, "num_classes", 0)
