"""Turning the items of a user's dataset into samples and labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diffperf.data import pixels
from diffperf.data.dataset import SIGNED, Dataset, UnreadableDataError, rescale_to_signed
from diffperf.data.listing import wrap_read_errors
from diffperf.data.ranges import check_data_range, compute_min_max, match_standard_range
from diffperf.data.reading import ReadOptions

_SAMPLE_KEYS = ("pixel_values", "x", "image", "img", *sorted(pixels.SUFFIXES))
_LABEL_KEYS = ("label", "labels", "cls", "class", "fine_label", "y")


def convert_to_array(values: Any, location: str) -> np.ndarray:
    """Return `values` as a NumPy array of real numbers, or raise a ValueError that names `location`."""
    try:
        if isinstance(values, Tensor):
            values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{location} must be one tensor or array: {error}") from error
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{location} must be an array of real numbers, not {type(values).__name__} of {array.dtype}")
    return array


def are_images(samples: np.ndarray, name: str, reading: ReadOptions) -> bool:
    """Whether `samples` are images. Images are clipped and not normalised, so they must clearly span [-1, 1]."""
    low, high = compute_min_max(samples, name)
    has_image_shape = samples.ndim == 4 and samples.shape[1] in (1, 3)
    if reading.data_range:
        if not has_image_shape:
            raise ValueError(f"--data-range is for images of (1 or 3, H, W), but {name} gives {samples.shape[1:]}")
        check_data_range(reading.data_range, low, high, name)
        return True
    fits = has_image_shape and low >= -1 and high <= 1 and not reading.raw_values
    return fits and (not reading.checks_range or match_standard_range(low, high) == SIGNED)


def find_label_key(keys: Any) -> str | None:
    """Return the name of the label among the column names `keys`, if there is one."""
    return next((key for key in _LABEL_KEYS if key in keys), None)


def split_item(item: Any, location: str) -> tuple[Any, Any]:
    """Return the sample and the label, or None, of a sample, a (sample, label) pair or a dict."""
    if isinstance(item, Mapping):
        label_key = find_label_key(item)
        other_keys = [key for key in item if key != label_key and not str(key).startswith("__")]
        keys = [key for key in _SAMPLE_KEYS if key in item][:1] or other_keys
        if len(keys) != 1:
            raise ValueError(f"{location} has the keys {', '.join(map(str, item))}; name the sample 'image' or 'x'")
        return item[keys[0]], None if label_key is None else item[label_key]
    # A row of plain numbers is a sample. So is a list of rows, unless it ends in a label.
    are_rows = isinstance(item, list) and all(isinstance(part, list) for part in item)
    if not isinstance(item, tuple | list) or not item or are_rows or (np.isscalar(item[0]) and not is_image(item[0])):
        return item, None
    if len(item) > 2:
        raise ValueError(f"{location} has {len(item)} parts; for more than (sample, label), use diffperf.Trainer")
    return item[0], item[1] if len(item) == 2 else None


def is_image(sample: Any) -> bool:
    """Whether `sample` is a Pillow image, an image file's bytes, or an undecoded image of Hugging Face's `datasets`."""
    return isinstance(sample, Image.Image | bytes) or (isinstance(sample, Mapping) and "bytes" in sample)


class ItemDataset(Dataset):
    """What map-style and iterable datasets share: converting each sample, and checking it against the first ones."""

    def __init__(self, name: str, reading: ReadOptions) -> None:
        self._name, self._reading, self._decodes_images = name, reading, False

    def _convert_sample(self, sample: Any, location: str) -> np.ndarray:
        """Return uint8 (1 or 3, H, W) for an image, and otherwise the values as they are."""
        if not self._decodes_images:
            return convert_to_array(sample, location)
        with wrap_read_errors(location):
            if not is_image(sample):
                raise ValueError(f"it is a {type(sample).__name__}, and the first sample is an image")
            if isinstance(sample, Mapping):
                if not (content := sample["bytes"]):
                    with open(sample["path"], "rb") as file:
                        content = file.read()
                sample = content
            decode = pixels.decode if isinstance(sample, bytes) else pixels.convert_image
            return decode(sample, self._reading.size, self._reading.data_range)

    def _describe_samples(self, samples: dict[int, np.ndarray]) -> np.ndarray:
        """Set `shape`, `dtype`, `images` and `value_range` from converted samples by index; return them stacked."""
        self.shape = next(iter(samples.values())).shape
        if not self.shape or 0 in self.shape:
            raise ValueError(f"the samples of {self._name} need a shape, such as (1,) for numbers, not {self.shape}")
        if self._decodes_images:
            self.shape, self.dtype = (max(map(len, samples.values())), *self.shape[1:]), np.dtype(np.uint8)
        rows = self._stack_samples(list(samples.items()))
        if not self._decodes_images:
            self.images = are_images(rows, self._name, self._reading)
            self.value_range = self._reading.data_range
        return rows

    def _stack_samples(self, samples: list[tuple[int, np.ndarray]]) -> np.ndarray:
        """Check (index, converted sample) pairs, and return them as one array of stored values."""
        rows = np.empty((len(samples), *self.shape), self.dtype)
        for row, (index, sample) in zip(rows, samples, strict=True):
            if sample.shape != self.shape and not (self._decodes_images and sample.shape == (1, *self.shape[1:])):
                needs_resizing = self._decodes_images and sample.shape[1:] != self.shape[1:]
                raise UnreadableDataError(
                    f"sample {index} of {self._name} has the shape {sample.shape}, not {self.shape}"
                    + "; add --resolution to crop and resize the images" * needs_resizing
                )
            row[:] = sample
            if not self._decodes_images and not np.isfinite(row).all():
                raise UnreadableDataError(f"sample {index} of {self._name} holds NaN or infinity")
        return rows

    def _rescale_rows(self, rows: np.ndarray) -> np.ndarray:
        return rescale_to_signed(rows, self.value_range).clip(-1, 1).astype(self.dtype) if self.value_range else rows
