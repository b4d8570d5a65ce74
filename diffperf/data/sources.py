"""Detecting the format of --data, and opening it."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffperf.data import packed, pixels, splits
from diffperf.data.arrays import has_npy_signature, open_npy, open_npz
from diffperf.data.dataset import ArrayDataset, Dataset
from diffperf.data.decoded import ResizedDataset
from diffperf.data.image_files import ImageFiles
from diffperf.data.labels import MANIFEST, find_labels
from diffperf.data.latent_files import LatentFiles
from diffperf.data.latents import DEFAULT_VAE
from diffperf.data.listing import File, list_directory, list_files, list_tar, list_zip
from diffperf.data.migration import migrate_reading
from diffperf.data.reading import VERSION, ReadOptions
from diffperf.data.shards import TAR_SUFFIXES, ShardFiles, expand_pattern, is_shard, select_shards

DIGITS = "digits"
# Sidecar files, by suffix or whole name. Any other skipped file might be an image.
_SIDECARS = {"txt", "md", "rst", "json", "jsonl", "csv", "tsv", "xml", "yaml", "yml", "html", "caption", "py", "ipynb"}
_SIDECARS |= {"db", "ini", "xmp", "aae", "readme", "license"}


def open_dataset(
    source: str, resolution: tuple[int, ...] | None = None, *, version: int = VERSION, **flags: Any
) -> Dataset:
    """Open `source`, cropping and resizing its images to (side,) or (H, W). `flags` are the fields of `ReadOptions`."""
    reading = ReadOptions(resolution=resolution or (), **flags)
    if version == 1 and source != DIGITS:
        source, reading = migrate_reading(source, reading)
    dataset = _open_digits(reading) if source == DIGITS else _open_path(source, reading)
    if reading.raw_values and dataset.images:
        raise ValueError(f"--raw-values is for arrays, but {source} holds {'latents' if dataset.latent else 'images'}")
    for flag in ("data_range", "data_axes", "latents", "vae"):
        # Run directories of version 1 name the default VAE whatever their data is.
        if flag not in dataset.used_flags and getattr(reading, flag) not in (None, (), "", DEFAULT_VAE):
            warnings.warn(f"--{flag.replace('_', '-')} has no effect: {source} is of another format", stacklevel=2)
    if reading.size is None or reading.size == dataset.shape[1:]:
        return dataset
    if dataset.latent:
        raise ValueError(f"{source} holds latents, which cannot be resized; give --resolution when you encode them")
    if len(dataset.shape) != 3:
        raise ValueError(f"--resolution is for images, but the samples of {source} have the shape {dataset.shape}")
    return ResizedDataset(dataset, reading.size)


def list_images(source: str, reading: ReadOptions) -> tuple[Sequence[File], list[File]]:
    """Return the image files of the selected split of a directory, a zip or shards, and all files beside them."""
    path, listing = _list_source(source, reading)
    if isinstance(listing, ShardFiles):
        return listing, []
    if not path.is_dir():
        if path.suffix.lower() != ".zip":
            raise ValueError(f"--data {path} must be a directory, a zip or WebDataset shards of captioned images")
        listing = list_zip(path)
    images = [file for file in listing if file.suffix in pixels.SUFFIXES]
    _check_unused(path, images, listing, reading)
    return splits.select_split_files(images, listing, reading.data_split), listing


def _check_single_split(source: str, reading: ReadOptions) -> None:
    """Raise a ValueError if `reading` selects a split that the single dataset `source` does not hold."""
    if reading.data_split not in (None, "all", splits.parse_split(os.path.basename(source)) or "train"):
        raise splits.build_missing_split_error(source, str(reading.data_split))


def _open_digits(reading: ReadOptions) -> Dataset:
    _check_single_split(DIGITS, reading)
    from sklearn.datasets import load_digits  # This import takes seconds.

    digits = load_digits()
    return ArrayDataset((digits.images[:, None] / 8 - 1).astype(np.float32), digits.target)


def _list_source(source: str, reading: ReadOptions) -> tuple[Path, list[File] | ShardFiles]:
    """Return the path, and the images of the shards that it names, or else the files below it if it is a directory."""
    path = Path(os.path.expanduser(source))
    if not source or not os.path.exists(path):  # An unset shell variable must not mean the current directory.
        if shards := expand_pattern(str(path)):
            return path, ShardFiles(shards, reading)
        raise FileNotFoundError(f"--data {source} does not exist; give '{DIGITS}', a directory or a file")
    if path.is_dir():
        listing = list_directory(path)
        shards = select_shards(listing, reading)
        return path, ShardFiles(shards, reading) if shards else listing
    if not path.is_file():
        raise ValueError(f"--data {path} is neither a directory nor a regular file")
    if path.name.lower().endswith(TAR_SUFFIXES) and is_shard(path):
        return path, ShardFiles(list_files(path.parent, [path.name]), reading)
    return path, []


def _open_path(source: str, reading: ReadOptions) -> Dataset:
    path, listing = _list_source(source, reading)
    if isinstance(listing, ShardFiles):
        return ImageFiles(listing, listing.map_labels(required=reading.needs_labels), reading, is_sharded=True)
    if path.is_dir():
        return _open_files(path, listing, reading)
    with path.open("rb") as file:
        start = file.read(6)
    name = ".npy" if has_npy_signature(path) else path.name.lower()
    if name.endswith(".npz"):
        return open_npz(path, reading)
    if name.endswith(".zip"):
        return _open_files(path, list_zip(path), reading)
    if name.endswith(TAR_SUFFIXES):
        return packed.open_cifar(packed.select_cifar_batches(path, list_tar(path), reading))
    _check_single_split(source, reading)
    if name.endswith(".npy"):
        return open_npy(path, reading)
    if name.endswith(".bin") or packed.CIFAR_NAME.fullmatch(name):
        return packed.open_cifar(list_files(path.parent, [path.name]))
    if name.endswith((".gz", "ubyte")) or start.startswith(packed.IDX_MAGIC):
        return packed.open_idx(path)
    raise ValueError(
        f"--data {path} is not a .npy or .npz, a directory, a zip, a shard, an IDX file or CIFAR-10's binary archive"
    )


def _open_files(path: Path, listing: list[File], reading: ReadOptions) -> Dataset:
    """Open a directory or a zip."""
    images = [file for file in listing if file.suffix in pixels.SUFFIXES]
    # Beside images, a packed dataset counts only at the top level, and the images are then its previews.
    candidates = [file for file in listing if not images or not file.directory]
    if any(packed.CIFAR_NAME.fullmatch(file.name) for file in candidates):
        _warn_unused_files(images)
        return packed.open_cifar(packed.select_cifar_batches(path, listing, reading))
    if path.is_dir() and (idx := packed.select_idx_file(path, candidates, reading)):
        _warn_unused_files(images)
        return packed.open_idx(idx)

    arrays = [file for file in listing if file.suffix == "npy"]
    latent = len(arrays) > len(images) and any(os.path.basename(file.name) == MANIFEST for file in listing)
    files = arrays if latent else images
    _check_unused(path, files, listing, reading)
    files = splits.select_split_files(files, listing, reading.data_split)
    labels, manifest = find_labels(files, listing, reading.needs_labels)
    return LatentFiles(files, labels, manifest, reading) if latent else ImageFiles(files, labels, reading)


def _check_unused(path: Path, files: list[File], listing: list[File], reading: ReadOptions) -> None:
    """Raise a ValueError if images would be skipped. A file with the stem of a used one counts as its sidecar."""
    used = set(files)
    unused = [file for file in listing if file not in used and file.suffix not in _SIDECARS]
    if not files:
        hint = f" in a format that is read, such as PNG, JPEG or WebP; it holds {unused[0].name}" if unused else ""
        if any(file.suffix in ("npy", "npz") for file in unused):
            hint = f"; give one .npy or .npz file of images, or put {MANIFEST} beside latents"
        raise ValueError(f"--data {path} is not a .npy array, and holds no images{hint}")
    if unused and not reading.skip_other_files:
        stems = {(file.directory, file.stem) for file in files}
        alone = [file for file in unused if (file.directory, file.stem) not in stems]
        unsupported = [file for file in alone if file.suffix in pixels.UNSUPPORTED_SUFFIXES]
        if skipped := alone if len(alone) > len(files) else unsupported:
            raise ValueError(
                f"{len(skipped):,} of the files, such as {skipped[0]}, are in an unsupported format; "
                "convert them to PNG or JPEG, or add --skip-other-files"
            )
    _warn_unused_files(unused)


def _warn_unused_files(files: list[File]) -> None:
    if files:
        warnings.warn(f"{len(files):,} of the files are not used, such as {files[0]}", stacklevel=2)
