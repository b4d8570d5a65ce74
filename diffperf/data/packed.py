"""Datasets in a few binary files: CIFAR-10's binary version, and MNIST's IDX format."""

import gzip
import math
import re
import struct
import warnings
from pathlib import Path

import numpy as np

from diffperf.data import limits, splits
from diffperf.data.dataset import ArrayDataset
from diffperf.data.listing import File, wrap_read_errors
from diffperf.data.reading import ReadOptions

# Without ".bin" it belongs to the Python or the MATLAB version.
CIFAR_NAME = re.compile(r"(.*/)?(data_batch_[1-5]|test_batch)(\.bin|\.mat)?", re.IGNORECASE)
_TRAINING_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
_BATCHES = {"train": _TRAINING_BATCHES, "val": [], "test": ["test_batch"], "all": [*_TRAINING_BATCHES, "test_batch"]}
_RECORD, _CLASSES = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))]), 10
# Unpacking tools turn the dash before "idx" into a dot.
_IDX_NAME = re.compile(r"(.*)images[-.]idx3-ubyte(\.gz)?", re.IGNORECASE)
IDX_MAGIC = b"\0\0\x08"


def is_packed(file: File) -> bool:
    """Whether `file` is named as a batch of CIFAR-10 or as IDX images."""
    return bool(CIFAR_NAME.fullmatch(file.name) or _IDX_NAME.fullmatch(file.name))


def select_cifar_batches(path: Path, files: list[File], reading: ReadOptions) -> list[File]:
    """Find the batches of the selected split."""
    found = [file for file in files if CIFAR_NAME.fullmatch(file.name)]
    if not found:
        raise ValueError(f"{path} holds neither CIFAR-10's batches nor the images of a WebDataset shard")
    # torchvision unpacks the Python version into the directory where the binary one may be kept too.
    found = [file for file in found if file.suffix == "bin"] or found
    batches, split = {file.stem.lower(): file for file in found}, reading.data_split or "train"
    if len(batches) < len(found):
        raise ValueError(f"{path} holds a batch of CIFAR-10 twice")
    if not (chosen := [batches[name] for name in _BATCHES[split] if name in batches]):
        raise splits.build_missing_split_error(path, split, f"{min(batches)}.bin")
    if chosen[0].suffix == "bin" and (missing := [f"{name}.bin" for name in _BATCHES[split] if name not in batches]):
        warnings.warn(f"{path} lacks {', '.join(missing)}, so it is only a part of CIFAR-10", stacklevel=2)
    return chosen


def open_cifar(batches: list[File]) -> ArrayDataset:
    parts: list[np.ndarray] = []
    for file in batches:
        if file.suffix != "bin":
            raise ValueError(
                f"{file} is of the Python (pickle) or MATLAB version of CIFAR-10, which is never loaded; "
                "get cifar-10-binary.tar.gz from https://www.cs.toronto.edu/~kriz/cifar.html"
            )
        with file.open(limits.CIFAR_BYTES - sum(part.nbytes for part in parts)) as (stream, size):
            if not size or size % _RECORD.itemsize:
                raise ValueError(f"it is damaged or not CIFAR-10: {size:,} bytes are not records of 3,073")
            parts.append(np.frombuffer(stream.read(size), _RECORD))
            if (label := parts[-1]["label"].max()) >= _CLASSES:
                raise ValueError(f"it is damaged or not CIFAR-10: it holds the label {label}")
    records = np.concatenate(parts)
    return ArrayDataset(records["image"], records["label"])


def select_idx_file(directory: Path, files: list[File], reading: ReadOptions) -> Path | None:
    """Find the IDX images in `directory`: the outermost ones of the selected split."""
    found = {match[1]: file.name for file in files[::-1] if (match := _IDX_NAME.fullmatch(file.name))}
    names = splits.select_split_names(list(found.values()), reading.data_split, directory)
    depth = min((name.count("/") for name in names), default=0)
    outermost = sorted(directory / name for name in names if name.count("/") == depth)
    if len(outermost) > 1:
        raise ValueError(f"{outermost[0]} and {outermost[1]} are different sets of images; give one of these files")
    return outermost[0] if outermost else None


def open_idx(path: Path) -> ArrayDataset:
    """Open a file of images, with the label file in the same directory."""
    images, labels = _read_idx(path, dimensions=3, content="images"), None
    if match := _IDX_NAME.fullmatch(path.name.lower()):
        beside = {other.name.lower(): other for other in path.parent.iterdir() if other.is_file()}
        names = [f"{match[1]}labels{dash}idx1-ubyte{gz}" for gz in ("", ".gz") for dash in "-."]
        if labels_path := next((beside[name] for name in names if name in beside), None):
            labels = _read_idx(labels_path, dimensions=1, content="labels")
            if len(labels) != len(images):
                raise ValueError(f"{labels_path} holds {len(labels)} labels, but {path} holds {len(images)} images")
    return ArrayDataset(images[:, None], labels)


def _read_idx(path: Path, dimensions: int, content: str) -> np.ndarray:
    with wrap_read_errors(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        if file.read(4) != IDX_MAGIC + bytes([dimensions]):
            raise ValueError(f"it is not an IDX file of {content}: unsigned bytes in {dimensions} dimensions")
        shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
        size = math.prod(shape)
        if not 0 < size <= limits.IDX_BYTES:
            raise ValueError(f"it declares the shape {shape}; it may hold 1 to {limits.IDX_BYTES:,} bytes")
        values = file.read(size + 1)  # Reaching the end makes gzip verify its checksum.
        if len(values) != size:
            raise ValueError(f"it is damaged: it is {'longer' if len(values) > size else 'shorter'} than {shape}")
    return np.frombuffer(values, np.uint8).reshape(shape)
