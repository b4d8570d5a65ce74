"""The byte offsets and labels of the samples in WebDataset shards, scanned once and kept in the cache directory.

With them, a step's samples follow from its number, and each rank and worker reads only its own bytes.
"""

import gzip
import hashlib
import os
import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from diffperf.data import limits, pixels
from diffperf.data.listing import is_system_file, wrap_read_errors
from diffperf.data.progress import show_progress
from diffperf.data.workers import get_default_worker_count, map_in_workers
from diffperf.runtime.cache_directory import get_cache_directory
from diffperf.runtime.files import write_atomically

_VERSION = 1
_NAME_BYTES = 88
RECORD = np.dtype([("shard", "<i8"), ("image", "<i8", 2), ("caption", "<i8", 2), ("name", f"S{_NAME_BYTES}")])
"""`image` and `caption` are a member's offset and size; the size of a JSON caption is negated.
`name` is the end of the image's name, for error messages."""
NO_LABEL, INVALID_LABEL = -1, -2
RECORDS_FILE, LABELS_FILE = "records.bin", "labels.bin"
_CAPTION_SUFFIXES = ("txt", "caption", "text", "json")
_MAX_LABEL_BYTES = 32


def build_index(shards: list[Path]) -> Path:
    """Return a directory with one `RECORD` and one int64 label for each sample of `shards`, which are absolute paths.

    The shards are scanned again only if a size or modification time has changed. Concurrent callers wait for one scan.
    """
    key = hashlib.sha256(b"\0".join(map(os.fsencode, shards))).hexdigest()[:32]
    directory = get_cache_directory("shards") / key
    signature = repr([_VERSION, *((status.st_size, status.st_mtime_ns) for status in map(os.stat, shards))]).encode()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot create {directory} for the shard index: {error.strerror}; set XDG_CACHE_HOME") from error
    with FileLock(directory / ".lock"):
        signature_path = directory / "signature"
        paths = [signature_path, directory / RECORDS_FILE, directory / LABELS_FILE]
        paths += [get_tar_path(directory, shards, number) for number in range(len(shards))]
        if not all(map(Path.exists, paths)) or signature_path.read_bytes() != signature:
            signature_path.unlink(missing_ok=True)
            _write_index(directory, shards)
            signature_path.write_bytes(signature)
    return directory


def get_tar_path(directory: Path, shards: list[Path], number: int) -> Path:
    """Return the file that the offsets refer to. A gzip stream has no random access, so it is a decompressed copy."""
    return shards[number] if shards[number].suffix.lower() == ".tar" else directory / f"{number}.tar"


def _write_index(directory: Path, shards: list[Path]) -> None:
    def scan_shard(number: int) -> tuple[np.ndarray, np.ndarray]:
        tar_path = get_tar_path(directory, shards, number)
        if tar_path != shards[number]:
            with (
                wrap_read_errors(shards[number]),
                gzip.open(shards[number]) as source,
                write_atomically(tar_path) as temporary_path,
                temporary_path.open("wb") as copy,
            ):
                shutil.copyfileobj(source, copy)
        with wrap_read_errors(shards[number]), tar_path.open("rb") as stream:
            return _scan_tar(stream, number)

    from webdataset import tariterators  # noqa: F401  Imported once, before the workers fork.

    worker_count = min(len(shards), get_default_worker_count()) if len(shards) > 1 else 0
    with (
        write_atomically(directory / RECORDS_FILE) as records_path,
        write_atomically(directory / LABELS_FILE) as labels_path,
        map_in_workers(scan_shard, range(len(shards)), worker_count) as results,
        records_path.open("wb") as records_file,
        labels_path.open("wb") as labels_file,
        show_progress("indexing shards", len(shards)) as advance,
    ):
        for records, labels in results:
            records_file.write(records.tobytes())
            labels_file.write(labels.tobytes())
            advance(1)


def _scan_tar(stream: IO[bytes], number: int) -> tuple[np.ndarray, np.ndarray]:
    with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
        members = [member for member in archive if not member.isdir() and not _is_metadata(member.name)]
        stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a damaged header for the end.
        raise ValueError(f"it is damaged or incomplete at byte {archive.offset:,}")
    samples = _group_members(members)
    if not all(map(_list_images, samples)):  # The `tar` command does not keep the files of a sample adjacent.
        samples = _group_members(sorted(members, key=lambda member: member.name))
    records, labels = [], []
    for sample in samples:
        images = _list_images(sample)
        if not images and not sample.keys() & {"cls", *pixels.UNSUPPORTED_SUFFIXES}:
            continue
        if len(images) != 1:
            names = ", ".join(member.name for member in sample.values())
            raise ValueError(f"a sample needs exactly one image, such as a PNG, JPEG or WebP, but one holds {names}")
        caption = next((sample[suffix] for suffix in _CAPTION_SUFFIXES if suffix in sample), None)
        is_json = caption is not None and caption is sample.get("json")
        offset, size = _locate_member(caption) if caption else (0, 0)
        name = os.fsencode(images[0].name)[-_NAME_BYTES:]
        records.append((number, _locate_member(images[0]), (offset, -size if is_json else size), name))
        labels.append(_read_label(stream, sample["cls"]) if "cls" in sample else NO_LABEL)
    return np.array(records, RECORD), np.array(labels, "<i8")


def _is_metadata(name: str) -> bool:
    return any(is_system_file(part) for part in name.split("/") if part not in (".", ".."))


def _group_members(members: Iterable[tarfile.TarInfo]) -> list[dict[str, tarfile.TarInfo]]:
    """Group adjacent members into samples by WebDataset's rule, as {lower-case suffix: member}."""
    from webdataset.tariterators import group_by_keys

    def raise_error(error: Exception) -> None:
        raise ValueError(error.args[0]) from error

    entries: Any = ({"fname": member.name, "data": member, "__url__": ""} for member in members)
    samples = group_by_keys(entries, handler=raise_error)
    return [{suffix: member for suffix, member in sample.items() if not suffix.startswith("__")} for sample in samples]


def _list_images(sample: dict[str, tarfile.TarInfo]) -> list[tarfile.TarInfo]:
    return [member for suffix, member in sample.items() if suffix.rpartition(".")[2] in pixels.SUFFIXES]


def _locate_member(member: tarfile.TarInfo) -> tuple[int, int]:
    if not member.isreg() or member.issparse():
        raise ValueError(f"{member.name} is a link or a sparse file; write the shard with regular files")
    return member.offset_data, member.size


def _read_label(stream: IO[bytes], member: tarfile.TarInfo) -> int:
    stream.seek(member.offset_data)
    text = stream.read(min(member.size, _MAX_LABEL_BYTES)).decode("utf-8-sig", "replace").strip()
    return int(text) if text.isdecimal() and int(text) < limits.CLASSES else INVALID_LABEL
