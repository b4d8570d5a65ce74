"""The files of a directory, a zip or a tar, with names and an order that do not depend on the platform."""

import gzip
import io
import os
import stat
import tarfile
import unicodedata
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import IO, Any

from diffperf.data import limits
from diffperf.data.dataset import UnreadableDataError

_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found", "Icon\r"}
_HEADER_BYTES = 8192
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800  # Flags of a zip member.

OpenedFile = tuple[IO[bytes], int]
"""A stream and its size."""


@contextmanager
def wrap_read_errors(source: object) -> Iterator[None]:
    """Re-raise any exception as `UnreadableDataError` whose message names `source`."""
    try:
        yield
    except MemoryError as error:
        raise UnreadableDataError(f"cannot read {source}: it is damaged, or does not fit in memory") from error
    except Exception as error:  # Pillow, NumPy and the archives report damage with many types, even SyntaxError.
        explained = isinstance(error, ValueError) or getattr(error, "errno", None)
        reason = error if explained else f"it is damaged or incomplete: {error}"
        raise UnreadableDataError(f"cannot read {source}: {reason}") from error


@dataclass(slots=True, eq=False)
class File:
    root: Path
    name: str
    """Its canonical path below `root`."""
    member: Any
    opener: Callable[[Any], OpenedFile]
    """Opens `member`, the file's identifier in its directory or archive."""

    def __str__(self) -> str:
        return str(self.root / self.name)

    @property
    def directory(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def stem(self) -> str:
        base_name = self.name.rpartition("/")[2]
        return base_name.rpartition(".")[0] or base_name

    @property
    def suffix(self) -> str:
        """The lower-case extension without its dot, or the whole base name if it has none."""
        return self.name.rpartition("/")[2].rpartition(".")[2].lower()

    @contextmanager
    def open(self, limit: int | None = None) -> Iterator[OpenedFile]:
        """Yield the stream and its size, up to `limit` bytes. Exceptions inside the block name the file."""
        limit = limits.FILE_BYTES if limit is None else limit
        with wrap_read_errors(self):
            stream, size = self.opener(self.member)
            with stream:
                if size > limit:
                    raise ValueError(f"it has {size:,} bytes; the limit is {limit:,}")
                yield stream, size


def normalize_path(name: str) -> str:
    """Return a relative path in Unicode NFC, with single forward slashes."""
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


def is_system_file(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_NAMES


def _sort_files(root: Path, members: dict[str, Any], opener: Callable[[Any], OpenedFile]) -> list[File]:
    names = sorted((normalize_path(spelling), spelling) for spelling in members)
    return [File(root, name, members[spelling], opener) for name, spelling in names]


def list_files(directory: Path, names: Iterable[str]) -> list[File]:
    root = str(directory.absolute())

    def opener(name: str) -> OpenedFile:
        stream = open(f"{root}/{name}", "rb", buffering=_HEADER_BYTES)  # noqa: SIM115
        return stream, os.fstat(stream.fileno()).st_size

    return _sort_files(directory, {name: name for name in names}, opener)


def list_directory(path: Path) -> list[File]:
    visited: dict[Path, str] = {}
    counter = count(1)

    def walk(prefix: str, chain: tuple[Path, ...]) -> Iterator[str]:
        """`chain` holds the resolved paths of the directories from the root down to `prefix`."""
        if len(chain) - 1 > limits.DIRECTORY_DEPTH:
            raise ValueError(f"{path / prefix} is more than {limits.DIRECTORY_DEPTH} directories deep")
        if visited.setdefault(chain[-1], prefix) != prefix:
            raise ValueError(f"{path / prefix} and {path / visited[chain[-1]]} are the same directory; remove the link")
        with os.scandir(path / prefix) as entries:
            for entry in entries:
                if next(counter) > limits.FILES:
                    raise ValueError(f"{path} holds more than {limits.FILES:,} files")
                if is_system_file(entry.name):
                    continue
                if entry.is_symlink() and not os.path.exists(entry):
                    raise ValueError(f"{entry.path} is a broken symbolic link")
                if entry.is_file():
                    yield prefix + entry.name
                elif entry.is_dir():
                    resolved = Path(entry).resolve()
                    if not any(outer.is_relative_to(resolved) for outer in chain):  # Otherwise the link forms a cycle.
                        yield from walk(f"{prefix}{entry.name}/", (*chain, resolved))

    return list_files(path, walk("", (path.resolve(),)))


class _PositionalFile(io.FileIO):
    """A file with a position of its own. The descriptor's offset is shared by forked workers, so it is not used."""

    _position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origin = os.fstat(self.fileno()).st_size if whence == os.SEEK_END else self._position * (whence == os.SEEK_CUR)
        if origin + offset < 0:
            raise OSError(f"cannot seek to the negative offset {origin + offset}")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        byte_count = os.preadv(self.fileno(), [buffer], self._position)
        self._position += byte_count
        return byte_count

    readall = io.RawIOBase.readall
    read = io.RawIOBase.read  # type: ignore[assignment]


class _ZipSource(io.BufferedReader):
    """Rejects an oversized central directory, which zipfile fetches in one read and would parse for minutes."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > limits.ZIP_INDEX_BYTES:
            raise ValueError(f"its central directory takes more than {limits.ZIP_INDEX_BYTES:,} bytes")
        return super().read(size)


def list_zip(path: Path) -> list[File]:
    def opener(member: zipfile.ZipInfo) -> OpenedFile:
        if member.flag_bits & _ENCRYPTED:
            raise ValueError("it needs a password; unzip the archive first")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile bounds no other method.
            raise ValueError("it is neither stored nor deflated; unzip the archive first")
        return archive.open(member), member.file_size

    source = _ZipSource(_PositionalFile(path), _HEADER_BYTES)
    weakref.finalize(opener, source.close)
    with wrap_read_errors(path):
        archive = zipfile.ZipFile(source)
    if len(archive.infolist()) > limits.FILES:
        raise ValueError(f"{path} holds more than {limits.FILES:,} files")
    members = {
        _decode_member_name(member): member for member in archive.infolist()
    }  # Of two with one name, the later wins.
    members = {name: member for name, member in members.items() if not name.endswith(("/", "\\"))}
    files = [file for file in _sort_files(path, members, opener) if not any(map(is_system_file, file.name.split("/")))]
    for file in files:
        if file.name.count("/") > limits.DIRECTORY_DEPTH:
            raise ValueError(f"{file} is more than {limits.DIRECTORY_DEPTH} directories deep")
        if stat.S_ISLNK(file.member.external_attr >> 16):
            raise ValueError(f"{file} is a link; zip its target")
    return files


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    # macOS and Linux store a name's bytes without setting the flag, and zipfile shows those as code page 437.
    name = member.orig_filename
    return name if member.flag_bits & _UTF8_NAME else os.fsdecode(name.encode("cp437"))


def list_tar(path: Path) -> list[File]:
    """List a small tar from a copy in memory, since a gzip stream has no random access."""
    advice = "the limit for CIFAR-10, and it does not start with images as a WebDataset shard does"
    with wrap_read_errors(path), path.open("rb") if path.suffix.lower() == ".tar" else gzip.open(path) as stream:
        content = stream.read(limits.CIFAR_BYTES + 1)
        if len(content) > limits.CIFAR_BYTES:
            raise ValueError(f"it unpacks to more than {limits.CIFAR_BYTES:,} bytes, {advice}")
        archive: Any = tarfile.TarFile(fileobj=io.BytesIO(content))
        members = list(islice(archive, limits.CIFAR_MEMBERS + 1))
        if len(members) > limits.CIFAR_MEMBERS:
            raise ValueError(f"it holds more than {limits.CIFAR_MEMBERS:,} files, {advice}")
    regular = {member.name: member for member in members if member.isfile()}
    return _sort_files(path, regular, lambda member: (archive.extractfile(member), member.size))
