"""Images or other samples in a .npy or .npz file."""

import re
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from diffperf.data import limits, splits
from diffperf.data.dataset import ArrayDataset
from diffperf.data.labels import validate_labels
from diffperf.data.listing import list_zip, wrap_read_errors
from diffperf.data.ranges import compute_min_max, infer_image_range
from diffperf.data.reading import Axes, ReadOptions

_LABELS_NAME = re.compile(r"label|target|^arr_1$|^classes$|(^|_)y(_|$)|^y(tr|te|val)|(train|test|val)y$", re.IGNORECASE)


def has_npy_signature(path: Path) -> bool:
    """Whether the file at `path` starts as a .npy file does, whatever its name."""
    with path.open("rb") as file:
        return file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX


def open_npy(path: Path, reading: ReadOptions) -> ArrayDataset:
    """Memory-map a .npy file."""
    with wrap_read_errors(f"{path} as a .npy array of numbers"), path.open("rb") as file:
        array = npy.open_memmap(path, mode="r")
        file.seek(array.offset + array.nbytes)
        rest = file.read(len(npy.MAGIC_PREFIX))
    if rest == npy.MAGIC_PREFIX:
        raise ValueError(f"{path} holds several arrays, from several calls of np.save; join them and save them once")
    if rest:
        warnings.warn(
            f"{path} has trailing bytes after its array of shape {array.shape}; the rest is not used", stacklevel=2
        )
    return _build_dataset(_transpose_to_nchw(array, reading, str(path)), None, reading, str(path))


def open_npz(path: Path, reading: ReadOptions) -> ArrayDataset:
    arrays, labels = read_npz(path), None
    name = reading.array_names[0] if reading.array_names else find_samples_name(arrays, reading, path)
    samples = _transpose_to_nchw(arrays.pop(name), reading, f"{name} in {path}")
    with nullcontext() if reading.needs_labels else suppress(ValueError):
        labels = _find_label_array(arrays, name, len(samples), reading, path)
    return _build_dataset(samples, labels, reading, f"{name} in {path}")


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of a .npz by name, without those of pickled objects."""
    files, arrays = list_zip(path), {}
    if sum(file.member.file_size for file in files) > limits.NPZ_BYTES:
        raise ValueError(f"{path} unpacks to more than {limits.NPZ_BYTES:,} bytes; save the images as one .npy file")
    for file in files:
        with file.open(limits.NPZ_BYTES) as (stream, _):
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            *_, dtype = read_header(stream)
            stream.seek(0)
            if dtype.hasobject:
                warnings.warn(f"{file} holds pickled objects, which are never loaded", stacklevel=2)
            else:
                arrays[file.name.removesuffix(".npy")] = npy.read_array(stream, allow_pickle=False)
    return arrays


def find_samples_name(arrays: dict[str, np.ndarray], reading: ReadOptions, path: Path) -> str:
    """Return the name of the array that holds the samples of the selected split."""
    names = [name for name, array in arrays.items() if array.ndim >= 3]
    names = names or [name for name, array in arrays.items() if array.ndim == 2 and not _LABELS_NAME.search(name)]
    chosen = splits.select_split_names(names, reading.data_split, path)
    lists = [name for name in arrays if splits.may_list_splits(name) and not _LABELS_NAME.search(name)]
    if lists and len(names) == 1 and not splits.parse_split(names[0]) and reading.data_split != "all":
        raise ValueError(
            f"{lists[0]} in {path} seems to mark some of {names[0]} as held out; save the training samples alone, "
            "or add --data-split all to take them all"
        )
    if len(chosen) != 1:
        found = ", ".join(f"{name} {array.shape}" for name, array in arrays.items()) or "no array of numbers"
        raise ValueError(f"{path} must hold one array of images, or one with 'train' in its name, but holds {found}")
    return chosen[0]


def _find_label_array(
    arrays: dict[str, np.ndarray], samples: str, count: int, reading: ReadOptions, path: Path
) -> np.ndarray | None:
    if reading.array_names:
        names = list(reading.array_names[1:])
    else:  # The labels of the samples' split, or else those that name no split.
        found = {name: splits.parse_split(name) for name in filter(_LABELS_NAME.search, arrays)}
        names = [name for name, split in found.items() if split == (splits.parse_split(samples) or "train")]
        names = names or [name for name, split in found.items() if split is None]
    fitting = [name for name in names if arrays[name].shape[:1] == (count,)]
    if names and len(fitting) != 1:
        raise ValueError(f"of {', '.join(names)} in {path}, exactly one must hold {count:,} labels; or add --no-labels")
    return validate_labels(arrays[fitting[0]], f"{fitting[0]} in {path}") if fitting else None


def _transpose_to_nchw(array: np.ndarray, reading: ReadOptions, location: str) -> np.ndarray:
    """Transpose a 3-D or 4-D array to (N, C, H, W). An array of another rank holds no images, and is unchanged."""
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{location} must hold real numbers, not {array.dtype}")
    wrong_shape = f"{location} must hold images as (N, C, H, W), (N, H, W, C) or (N, H, W), not {array.shape}"
    if array.ndim < 2 or array.size == 0:
        raise ValueError(wrong_shape)
    if array.ndim not in (3, 4) and not reading.data_axes:
        if reading.raw_values or (array.dtype.kind == "f" and not reading.data_range and not reading.size):
            return array
        raise ValueError(f"{wrong_shape}; add --raw-values if they are not images")
    axes = reading.data_axes or _infer_axes(array.shape, location)
    if len(axes) != array.ndim:
        raise ValueError(f"--data-axes {axes} names {len(axes)} axes, but {location} has the shape {array.shape}")
    missing = "".join(axis for axis in "nc" if axis not in axes)
    return array[(None,) * len(missing)].transpose([(missing + axes).index(axis) for axis in "nchw"])


def ends_in_channels(shape: tuple[int, ...]) -> bool:
    """Whether the last three dimensions of `shape` look like (H, W, C)."""
    return shape[-1] in (1, 3, 4) and min(shape[-3:-1]) > 4


def _infer_axes(shape: tuple[int, ...], location: str) -> Axes:
    first, middle, last = shape[-3:]
    found = f"{location} has the shape {shape}"
    if len(shape) == 4 and ends_in_channels(shape):
        return "nhwc"
    if ends_in_channels(shape):
        raise ValueError(f"{found}, like one (H, W, C) image; add --data-axes hwc, or nhw for narrow grey images")
    if len(shape) == 4:
        could_be_last = first > 4 and (first == middle or (middle != last and first > min(middle, last)))
        if could_be_last or (last in (1, 3) and middle != last) or shape[1:] == (3, 3, 3):
            raise ValueError(f"{found}, whose channels are unclear; add --data-axes nchw or nhwc")
    elif first == 3:
        raise ValueError(f"{found}; add --data-axes nhw for 3 grey images, or chw for one in colour")
    elif 4 < first == middle < last / 4:
        raise ValueError(f"{found}, like (H, W, N); put the samples first, or add --data-axes nhw for wide grey images")
    return "nchw" if len(shape) == 4 else "nhw"


def _build_dataset(samples: np.ndarray, labels: np.ndarray | None, reading: ReadOptions, location: str) -> ArrayDataset:
    is_raw = reading.raw_values or samples.ndim != 4
    if reading.checks_range and not is_raw:
        value_range = infer_image_range(samples, reading.data_range, location) or ()
        dataset = ArrayDataset(samples, labels, value_range, clip=bool(value_range), raw=not value_range)
    else:
        if samples.dtype.kind == "f":
            compute_min_max(samples, location)  # Raises on NaN.
        dataset = ArrayDataset(samples, labels, reading.data_range, raw=is_raw)
    dataset.used_flags = ("data_range", "data_axes")
    return dataset
