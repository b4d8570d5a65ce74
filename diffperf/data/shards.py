"""WebDataset shards: tar files in which the members that share a base name are one sample."""

import glob
import io
import os
import re
import tarfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from braceexpand import braceexpand

from diffperf.data import limits, packed, pixels, splits
from diffperf.data.listing import File, OpenedFile, list_files
from diffperf.data.reading import ReadOptions
from diffperf.data.shard_index import LABELS_FILE, NO_LABEL, RECORD, RECORDS_FILE, build_index, get_tar_path

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_PEEKED_MEMBERS = 64


def expand_pattern(pattern: str) -> list[File]:
    """Return the shards that `pattern` names with braces and wildcards, or none if it is not such a pattern."""
    if not re.search(r"[{*?\[]", pattern):
        return []
    paths: set[str] = set()
    for expanded in braceexpand(os.path.abspath(pattern), escape=False):
        matches = [expanded] if os.path.exists(expanded) else glob.glob(expanded, recursive=True)
        if not matches:
            raise FileNotFoundError(f"--data {pattern}: {expanded} does not exist")
        paths.update(path for path in matches if path.lower().endswith(TAR_SUFFIXES))
    if not paths:
        raise ValueError(f"--data {pattern} matches no .tar file, and a pattern must name WebDataset shards")
    root = os.path.commonpath(map(os.path.dirname, paths))
    return list_files(Path(root), [os.path.relpath(path, root) for path in paths])


def select_shards(listing: list[File], reading: ReadOptions) -> list[File]:
    """Return the tar files of a directory's `listing` if they are its data, and not archives beside other data."""
    shards = [file for file in listing if file.name.lower().endswith(TAR_SUFFIXES)]
    if not shards or any(packed.is_packed(file) for file in listing):
        return []
    sample_count = sum(file.suffix in pixels.SUFFIXES or file.suffix == "npy" for file in listing)
    return shards if not sample_count or (len(shards) > sample_count and not reading.skip_other_files) else []


def is_shard(path: Path) -> bool:
    """Whether the tar file at `path` starts with images, and not with CIFAR-10's batches."""
    with suppress(OSError, EOFError, tarfile.TarError), tarfile.open(path, "r|*") as archive:
        for member in islice(archive, _PEEKED_MEMBERS):
            if packed.CIFAR_NAME.fullmatch(member.name):
                break
            if member.name.rpartition(".")[2].lower() in pixels.SUFFIXES:
                return True
    return False


class ShardFiles(Sequence[File]):
    """The image members of the shards of the selected split. Their records stay on disk."""

    def __init__(self, shards: list[File], reading: ReadOptions) -> None:
        shards = splits.select_split_files(shards, [], reading.data_split)
        self.paths = [(shard.root / shard.member).absolute() for shard in shards]
        self._directory = build_index(self.paths)
        self._tar_paths = [str(get_tar_path(self._directory, self.paths, number)) for number in range(len(shards))]
        self._records = os.open(self._directory / RECORDS_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, self._records)
        self._count = os.fstat(self._records).st_size // RECORD.itemsize
        if not self._count:
            raise ValueError(f"shards such as {shards[0]} hold no images in a format that is read, such as PNG or JPEG")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        shard, (offset, size), _, name = self._read_record(index)
        return File(self.paths[shard], os.fsdecode(name), (shard, int(offset), int(size)), self._open_member)

    def get_caption_file(self, index: int) -> File | None:
        """Return the text or JSON member of a sample. Its name ends in .txt or .json."""
        shard, _, (offset, size), name = self._read_record(index)
        caption_name = os.fsdecode(name).rpartition(".")[0] + (".json" if size < 0 else ".txt")
        member = (shard, int(offset), abs(int(size)))
        return File(self.paths[shard], caption_name, member, self._open_member) if offset else None

    def map_labels(self, *, required: bool) -> np.ndarray | None:
        """Return the classes in the .cls members, memory-mapped. Incomplete ones are an error if `required`."""
        labels = np.memmap(self._directory / LABELS_FILE, "<i8", "r").view(np.ndarray)
        if labels.min() >= 0:
            return labels
        if required and not labels.min() == labels.max() == NO_LABEL:
            raise ValueError(
                f"{self[int(np.argmax(labels < 0))]} needs a .cls member with an integer from 0 to "
                f"{limits.CLASSES - 1:,}; to go without labels, add --no-labels"
            )
        return None

    def _read_record(self, index: int) -> Any:
        if not 0 <= index < self._count:
            raise IndexError(f"sample index {index} is out of range for {self._count} samples")
        return np.frombuffer(os.pread(self._records, RECORD.itemsize, index * RECORD.itemsize), RECORD).item()

    def _open_member(self, member: tuple[int, int, int]) -> OpenedFile:
        shard, offset, size = member
        if size > limits.FILE_BYTES:  # `File.open` refuses it by its size.
            return io.BytesIO(), size
        with open(self._tar_paths[shard], "rb", buffering=0) as stream:
            return io.BytesIO(os.pread(stream.fileno(), size, offset)), size
