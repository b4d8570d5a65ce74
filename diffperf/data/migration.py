"""The migration of version 1's rules for reading data to explicit settings.

Version 1 took every directory as a class and floats as [-1, 1], and guessed where the present rules refuse to.
"""

import os
import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from diffperf.data import arrays, packed, pixels, splits
from diffperf.data.dataset import BYTES, SIGNED
from diffperf.data.listing import File, list_directory, list_zip, wrap_read_errors
from diffperf.data.reading import ReadOptions

_LABELS_NAME = re.compile(r"label|target|^arr_1$|^classes$|(^|_)y(_|$)", re.IGNORECASE)


def migrate_reading(source: str | None, reading: ReadOptions) -> tuple[str, ReadOptions]:
    """Return the source and settings under which the present rules read what version 1 read from `source`.

    `source` is None for a factory. A `data_split` that the user has stated since is kept.
    """
    reading = replace(reading, checks_range=False, skip_other_files=True)
    if source is None:
        return "", replace(reading, data_range=())
    path = Path(os.path.expanduser(source))
    if source and path.is_dir():
        return _migrate_files(path, list_directory(path), reading)
    if path.is_file() and (path.suffix.lower() == ".npy" or arrays.has_npy_signature(path)):
        with wrap_read_errors(path):
            return source, _migrate_array(np.lib.format.open_memmap(path, mode="r"), reading)
    if path.is_file() and path.suffix.lower() == ".npz":
        return source, _migrate_npz(path, reading)
    if path.is_file() and path.suffix.lower() == ".zip":
        return _migrate_files(path, list_zip(path), reading)
    return source, reading


def _prefer_training(names: list[str]) -> list[str]:
    return [name for name in names if "train" in name.lower()] or names


def _migrate_files(path: Path, listing: list[File], reading: ReadOptions) -> tuple[str, ReadOptions]:
    has_images = any(file.suffix in pixels.SUFFIXES for file in listing)
    packed_files = [file for file in listing if packed.is_packed(file) and not (has_images and file.directory)]
    if reading.data_split or any(packed.CIFAR_NAME.fullmatch(file.name) for file in packed_files):
        return str(path), reading
    all_splits = replace(reading, data_split="all")
    if packed_files and path.is_dir():
        training = [file for file in packed_files if "train" in file.name.rpartition("/")[2]]
        return str(packed.select_idx_file(path, training or packed_files, all_splits)), reading
    if held_out := [
        file.name for file in listing if splits.parse_split(file.name.partition("/")[0]) in ("val", "test")
    ]:
        warnings.warn(f"this run began on all of {path}, so it still reads {held_out[0]}", stacklevel=2)
    return str(path), all_splits


def _migrate_npz(path: Path, reading: ReadOptions) -> ReadOptions:
    content = arrays.read_npz(path)
    names = _prefer_training([name for name, array in content.items() if array.ndim >= 3])
    if reading.data_split or len(names) != 1:
        return _migrate_array(content[arrays.find_samples_name(content, reading, path)], reading)
    samples = content.pop(names[0])
    label_names = _prefer_training(list(filter(_LABELS_NAME.search, content)))
    names += [name for name in label_names if content[name].shape[:1] == samples.shape[:1]]
    return _migrate_array(samples, replace(reading, array_names=tuple(names)))


def _migrate_array(samples: np.ndarray, reading: ReadOptions) -> ReadOptions:
    if samples.ndim not in (3, 4):
        return reading
    if not reading.data_axes:
        channels_last = samples.ndim == 4 and arrays.ends_in_channels(samples.shape)
        reading = replace(reading, data_axes="nhwc" if channels_last else "nchw" if samples.ndim == 4 else "nhw")
    return replace(reading, data_range=reading.data_range or (BYTES if samples.dtype == np.uint8 else SIGNED))
