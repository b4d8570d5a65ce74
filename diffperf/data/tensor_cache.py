"""A disk cache of an encoder's outputs, in safetensors chunks that are named by a hash of their inputs.

A chunk appears only when it is complete, so an interruption loses at most the chunk in progress.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from diffperf.data.dataset import UnreadableDataError
from diffperf.data.progress import show_progress
from diffperf.runtime.cache_directory import get_cache_directory
from diffperf.runtime.files import write_atomically

_VERSION = 1
_MEAN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 64, 128


class TensorCache:
    """One row of named tensors for each of `row_keys`.

    Args:
        namespace: Identifies the encoder and its settings.
        row_keys: For each row, bytes that change whenever its input does.

    Example:
        >>> cache = TensorCache("squares", [b"2", b"3"])
        >>> cache.fill_missing(lambda rows: {"y": torch.tensor([(row + 2) ** 2 for row in rows])}, "squaring")
        >>> cache.read_rows(np.array([1]))
        {'y': tensor([9])}
    """

    def __init__(self, namespace: str, row_keys: Sequence[bytes]) -> None:
        self._directory = get_cache_directory("encoded")
        self._names: list[str] = []
        bounds, digests = [0], []
        for row, key in enumerate(row_keys, 1):
            digests.append(hashlib.sha256(key).digest())
            # The keys decide where a chunk ends, so adding or removing a row leaves the later chunks valid.
            if digests[-1][0] % _MEAN_CHUNK_ROWS == 0 or len(digests) == _MAX_CHUNK_ROWS or row == len(row_keys):
                self._names.append(hashlib.sha256(repr((_VERSION, namespace, digests)).encode()).hexdigest())
                bounds.append(row)
                digests = []
        self._bounds = np.array(bounds)

    def fill_missing(self, encode_rows: Callable[[range], dict[str, Tensor]], description: str) -> None:
        """Store `encode_rows(rows)` for each missing chunk. Concurrent processes divide the chunks among themselves."""
        missing = [chunk for chunk in range(len(self._names)) if not self._get_path(chunk).exists()]
        if not missing:
            return
        row_count = int(self._bounds[-1])
        completed = row_count - sum(len(self._get_rows(chunk)) for chunk in missing)
        with show_progress(description, row_count, completed) as advance:
            for timeout in (0, -1):  # The second pass waits for the chunks that other processes had locked.
                locked = []
                for chunk in missing:
                    try:
                        self._fill_chunk(chunk, encode_rows, timeout)
                        advance(len(self._get_rows(chunk)))
                    except Timeout:
                        locked.append(chunk)
                missing = locked

    def _fill_chunk(self, chunk: int, encode_rows: Callable[[range], dict[str, Tensor]], timeout: float) -> None:
        path = self._get_path(chunk)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".lock", timeout=timeout):
            if path.exists():
                return
            # A copy, because safetensors refuses tensors that share memory or are not contiguous.
            tensors = {
                name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
                for name, tensor in encode_rows(self._get_rows(chunk)).items()
            }
            try:
                with write_atomically(path) as temporary_path:
                    save_file(tensors, temporary_path)
            except (OSError, SafetensorError) as error:
                raise OSError(
                    f"cannot write to {self._directory}: {error}; free space or set XDG_CACHE_HOME"
                ) from error

    def read_rows(self, indices: np.ndarray) -> dict[str, Tensor]:
        """Return the (len(indices), ...) tensors of these rows, in their stored dtypes."""
        rows = {}
        chunks = self._bounds.searchsorted(indices, "right") - 1
        for chunk in np.unique(chunks).tolist():
            try:
                with safe_open(self._get_path(chunk), "pt") as file:
                    tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                    for index in set(indices[chunks == chunk].tolist()):
                        offset = index - int(self._bounds[chunk])
                        rows[index] = {name: tensor[offset : offset + 1] for name, tensor in tensors.items()}
            except (OSError, SafetensorError) as error:
                path = self._get_path(chunk)
                raise UnreadableDataError(
                    f"cannot read {path}: {error}; delete it, and it will be recomputed"
                ) from error
        return {name: torch.cat([rows[index][name] for index in indices.tolist()]) for name in rows[int(indices[0])]}

    def _get_path(self, chunk: int) -> Path:
        return self._directory / self._names[chunk][:2] / f"{self._names[chunk][2:]}.safetensors"

    def _get_rows(self, chunk: int) -> range:
        return range(self._bounds[chunk], self._bounds[chunk + 1])
