"""Samples of any shape, as a user's own code returns them."""

import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffperf.data.dataset import ArrayDataset, Dataset, UnreadableDataError, select_fingerprint_indices
from diffperf.data.items import ItemDataset, are_images, convert_to_array, find_label_key, is_image, split_item
from diffperf.data.labels import validate_labels
from diffperf.data.migration import migrate_reading
from diffperf.data.reading import VERSION, ReadOptions
from diffperf.data.streams import IterableItems

_ARRAYS = (Tensor, np.ndarray)


def wrap_user_dataset(source: object, name: str, *, version: int = VERSION, **flags: Any) -> Dataset:
    """Adapt what a `--data` factory returns.

    Args:
        source: An (N, ...) array or tensor, a tuple of that and (N,) labels, or a map-style or iterable dataset whose
            items are samples, (sample, label) pairs or dicts.
        name: The factory's name, for error messages.
        version: That of the rules for reading data.
        **flags: The fields of `ReadOptions`.

    Example:
        >>> user_dataset(torch.zeros(100, 2), "points:load").shape
        (2,)
    """
    reading = ReadOptions(**flags)
    if version == 1:
        _, reading = migrate_reading(None, reading)
    dataset = _wrap_source(source, name, reading)
    if reading.size and not (isinstance(dataset, ItemDataset) and dataset.dtype == np.uint8):
        warnings.warn(f"--resolution has no effect on --data {name}, which gives no Pillow images", stacklevel=2)
    return dataset


def _wrap_source(source: object, name: str, reading: ReadOptions) -> Dataset:
    if isinstance(source, _ARRAYS):
        return _wrap_array(source, None, name, reading)
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], _ARRAYS):
        return _wrap_array(source[0], source[1] if reading.needs_labels else None, name, reading)
    if isinstance(source, torch.utils.data.IterableDataset):
        return IterableItems(source, name, reading)
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or isinstance(source, str | bytes | Mapping):
        raise ValueError(
            f"{name} must return a tensor, an array, a tuple (samples, labels), an IterableDataset, or a dataset with "
            f"__len__ and __getitem__, not {type(source).__name__}"
        )
    return _IndexedItems(source, name, reading)


def _wrap_array(values: Any, labels: Any, name: str, reading: ReadOptions) -> Dataset:
    samples = convert_to_array(values, f"what {name} returns")
    if samples.ndim < 2 or samples.size == 0:
        raise ValueError(f"{name} must return (N, ...) samples, such as (N, 1) for numbers, not {samples.shape}")
    if labels is not None:
        labels = validate_labels(convert_to_array(labels, f"the labels of {name}"), name)
        if len(labels) != len(samples):
            raise ValueError(f"{name} returns {len(samples):,} samples but {len(labels):,} labels")
    stated = reading.data_range
    dataset = ArrayDataset(samples, labels, stated, clip=bool(stated), raw=not stated)
    dataset.images = are_images(samples, name, reading)
    return dataset


class _IndexedItems(ItemDataset):
    """A map-style dataset. Each item is read under a seed of its own, so its random transforms repeat on resuming."""

    def __init__(self, source: Any, name: str, reading: ReadOptions) -> None:
        super().__init__(name, reading)
        self._source, self.count = source, len(source)
        if not self.count:
            raise ValueError(f"{name} returns an empty dataset")
        first_item = self._read_item(0, 0)
        first_sample, first_label = split_item(first_item, f"sample 0 of {name}")
        # A Pillow image outside a dict counts as an (H, W, C) array, and stored runs have that shape.
        self._decodes_images = isinstance(first_item, Mapping) and is_image(first_sample)
        # Other code may hold CUDA tensors, open files or a generator, which a fork would break or duplicate.
        self.is_fork_safe = hasattr(source, "column_names")  # Hugging Face's `Dataset`.
        indices = np.array(select_fingerprint_indices(self.count))
        rows = self._describe_samples(dict(self._read_samples(indices, 0, indices)))
        # Samples that use a generator other than torch's cannot be fingerprinted.
        is_repeatable = np.array_equal(rows, self._stack_samples(self._read_samples(indices, 0, indices)))
        self._fingerprint = hashlib.sha256(rows.tobytes() if is_repeatable else b"").hexdigest()
        if reading.needs_labels and first_label is not None:
            self.labels = validate_labels(convert_to_array(self._list_labels(), f"the labels of {name}"), name)

    def _list_labels(self) -> list[Any]:
        key = find_label_key(getattr(self._source, "column_names", ()))
        if key and getattr(self._source, "format", {}).get("type") != "custom":  # The column decodes no image.
            return list(self._source[key][:])
        locations = (f"sample {index} of {self._name}" for index in range(self.count))
        return [split_item(self._read_item(index, index), location)[1] for index, location in enumerate(locations)]

    def read(self, indices: np.ndarray) -> np.ndarray:
        return self.read_training_samples(indices, 0, indices)

    def read_training_samples(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> np.ndarray:
        return self._rescale_rows(self._stack_samples(self._read_samples(indices, seed, positions)))

    def _read_samples(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> list[tuple[int, np.ndarray]]:
        offset = int(np.random.SeedSequence(seed).generate_state(1)[0])  # The CPU's generator keeps 32 bits of a seed.
        samples = []
        for index, position in zip(indices.tolist(), positions.tolist(), strict=True):
            location = f"sample {index} of {self._name}"
            sample, _ = split_item(self._read_item(index, offset + position), location)
            samples.append((index, self._convert_sample(sample, location).copy()))  # The source may reuse its buffer.
        return samples

    def _read_item(self, index: int, seed: int) -> Any:
        generator = torch.default_generator
        state = generator.get_state()
        try:
            generator.manual_seed(seed)
            return self._source[index]
        except Exception as error:  # The user's code may raise anything.
            raise UnreadableDataError(
                f"cannot read sample {index} of {self._name}: {type(error).__name__}: {error}"
            ) from error
        finally:
            generator.set_state(state)
