"""Atomic writes: a crash, a full disk or a concurrent writer leaves only complete files and directories."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

PARTIAL_PREFIX = ".partial-"
"""The name prefix of every incomplete file or directory."""
_SCRATCH, _LOCK, _BACKUP = PARTIAL_PREFIX + "diffperf-", ".lock", ".backup"
_WRITE_TEST_BYTES = 2**20


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`, which no shell has done for a path from Python, a config file or `--flag=~/name`."""
    return Path(os.path.expanduser(path))


def read_limited(path: Path, byte_limit: int) -> bytes:
    """Return the content of a file or pipe, or raise ValueError as soon as it exceeds `byte_limit`."""
    with path.open("rb") as file:
        content = file.read(byte_limit + 1)
    if len(content) > byte_limit:
        raise ValueError(f"{path} is larger than the limit of {byte_limit / 2**20:g} MiB")
    return content


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` when the block succeeds.

    Without `overwrite`, an existing `path` raises FileExistsError, even if it was created during the block.
    """
    path = expand_path(path)
    # A directory, because safetensors writes through a temporary file of its own, which a crash would leave behind.
    with (
        name_path_in_errors(path),
        create_scratch_directory(path.parent) as scratch,
        _detect_write_errors(path, scratch),
    ):
        partial = scratch / path.name
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        _sync_file(partial, mode)
        if not overwrite:
            try:
                path.touch(exist_ok=False)  # Exclusive creation: exactly one concurrent writer succeeds.
            except FileExistsError:
                raise FileExistsError(f"{path} exists: something else has written it meanwhile") from None
        partial.replace(path)


@contextmanager
def write_directory_atomically(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty temporary directory, which is synced to disk and renamed to `path` when the block succeeds.

    Without `overwrite`, a `path` that is not empty raises OSError. Replacing a directory takes two renames; if the
    process dies between them, `remove_stale_scratch` restores the old directory.
    """
    path = expand_path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        name_path_in_errors(path),
        create_scratch_directory(path.parent) as scratch,
        _detect_write_errors(path, scratch),
    ):
        (partial := scratch / "new").mkdir()
        mode = partial.stat().st_mode & 0o666
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            _sync_file(file, mode)
        if overwrite and path.is_dir():
            (scratch / _BACKUP).mkdir()
            path.rename(scratch / _BACKUP / path.name)
        partial.rename(path)


def _sync_file(path: Path, mode: int) -> None:
    path.chmod(mode)  # safetensors creates private files, whatever the umask.
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def _detect_write_errors(path: Path, scratch: Path) -> Iterator[None]:
    """Raise OSError for a failed write that a library reports with an exception type of its own."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    except RuntimeError:
        # torch's zip writer drops errno and fails an internal assertion. Writing again raises the real error, if any.
        for name in filter(Path.is_file, scratch.rglob("*")):
            with name.open("ab") as file:
                file.write(bytes(_WRITE_TEST_BYTES))
        raise


@contextmanager
def name_path_in_errors(path: Path) -> Iterator[None]:
    """Name `path` in an OSError that names a temporary file or, as for a full disk, no file."""
    try:
        yield
    except OSError as error:
        if not error.strerror or (error.filename is not None and PARTIAL_PREFIX not in str(error.filename)):
            raise
        named = type(error)(f"cannot write {path}: {error.strerror}")
        named.errno = error.errno
        raise named from error


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory in `parent`, which is locked for this writer and removed afterwards."""
    remove_stale_scratch(parent)
    scratch = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=parent))
    try:
        with FileLock(scratch / _LOCK):  # Locked before it has a name that other writers look for.
            scratch = scratch.rename(parent / scratch.name.replace(PARTIAL_PREFIX, _SCRATCH))
            yield scratch
    finally:
        _remove_scratch(scratch)


def remove_stale_scratch(parent: Path) -> None:
    """Clean up after the writers in `parent` whose processes have died, and so have released their locks."""
    for scratch in parent.glob(_SCRATCH + "*"):
        with suppress(OSError), FileLock(scratch / _LOCK, timeout=0):
            _remove_scratch(scratch)


def _remove_scratch(scratch: Path) -> None:
    for backup in (scratch / _BACKUP).glob("*"):
        if not (scratch.parent / backup.name).exists():
            backup.rename(scratch.parent / backup.name)
    shutil.rmtree(scratch, ignore_errors=True)
