"""Checkpoints: named tensors in a safetensors file, with the format's version, the step and a checksum as metadata.

A sharded checkpoint is a directory. Its header is such a file, whose metadata also lists the files of the shards.
"""

import json
import re
import shutil
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from diffperf.runtime.dtensors import copy_into, is_dtensor
from diffperf.runtime.files import write_atomically

VERSION = "3"
# Version 2 added the normalisation and Muon's state, and version 3 shards, fingerprints and per-parameter steps.
_READABLE_VERSIONS = ("1", "2", VERSION)
HEADER_NAME, SHARDS_PREFIX = "header.safetensors", "shards-"
_SHARDS_NAME = re.compile(SHARDS_PREFIX + r"\d+-[0-9a-f]{8}")
_DEFAULT_NOTES: dict[str, Any] = dict.fromkeys(
    ("seed", "objective", "optimizer", "loss_scaled", "conversion", "fingerprint")
)
_DEFAULT_NOTES |= {"meaning": {}, "precision": "fp32", "rule": "adam"}  # Version 1 knew only the Adams.


def save_checkpoint(path: Path, state: dict[str, Tensor], step: int, metadata: dict[str, str] | None = None) -> None:
    """Write one file. If `path` is a checkpoint directory, the file becomes its header and the shards are removed."""
    write_file(_find_file(path), state, step, metadata or {})
    if is_checkpoint_directory(path):
        remove_shards(path)


def write_file(path: Path, state: dict[str, Tensor], step: int, metadata: dict[str, str]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    metadata = metadata | {"format": "diffperf", "version": VERSION, "step": str(step)}
    metadata["crc32"] = _compute_checksum(metadata, ((name, tensors[name]) for name in sorted(tensors)))
    with write_atomically(path) as partial:
        save_file(tensors, partial, metadata=metadata)


def remove_shards(path: Path, keep: str | None = None) -> None:
    """Remove the shards of earlier and of interrupted saves from a checkpoint directory."""
    for directory in path.iterdir():
        if _SHARDS_NAME.fullmatch(directory.name) and directory.name != keep:
            shutil.rmtree(directory, ignore_errors=True)


def is_checkpoint(metadata: dict[str, str]) -> bool:
    return metadata.get("format") == "diffperf"


def is_checkpoint_directory(path: Path) -> bool:
    return (Path(path) / HEADER_NAME).is_file()


def read_metadata(path: Path) -> dict[str, str]:
    """Read the header of any safetensors file or of a checkpoint directory, and check nothing else."""
    with _open_header(path) as file:
        return file.metadata() or {}


class CheckpointReader:
    """A checkpoint file or directory whose checksums are right. It needs no process group.

    Args:
        path: The file or directory.
        rank, world_size: Ranks that open one checkpoint together each verify a part of its shards.

    Attributes:
        tensors: All tensors by name. Those of the header are memory-mapped, and sharded ones are on the meta device.
    """

    def __init__(self, path: Path, rank: int = 0, world_size: int = 1) -> None:
        with _open_header(path) as file:
            self.metadata = metadata = file.metadata() or {}
            if not is_checkpoint(metadata):
                raise ValueError(f"{path} is not a diffperf checkpoint")
            if metadata.get("version") not in _READABLE_VERSIONS:
                raise ValueError(f"{path} has version {metadata.get('version')}; this diffperf reads up to {VERSION}")
            self.tensors: dict[str, Tensor] = {name: file.get_tensor(name) for name in sorted(file.keys())}
        stated = metadata.pop("crc32", None)
        is_unchecked = stated is None and metadata["version"] == "1"  # The first files had no checksum.
        if not is_unchecked and stated != _compute_checksum(metadata, self.tensors.items()):
            raise ValueError(f"{path} is damaged: its content does not match its checksum")
        self.step = int(metadata["step"])
        if Path(path).is_dir() and "shards" in metadata:
            self._open_shards(Path(path), json.loads(metadata.pop("shards")), rank, world_size)

    def _open_shards(self, path: Path, listing: dict[str, Any], rank: int, world_size: int) -> None:
        from torch.distributed.checkpoint import HuggingFaceStorageReader

        directory, checksums = path / listing["directory"], listing["files"]
        found = {file.name for file in directory.glob("*.safetensors")}
        for name in sorted(found ^ checksums.keys()):
            raise ValueError(
                f"{path} is damaged: {directory / name} is {'not listed in the header' if name in found else 'missing'}"
            )
        for name in sorted(found)[rank::world_size]:
            if compute_file_checksum(directory / name) != checksums[name]:
                raise ValueError(f"{path} is damaged: {directory / name} does not match its checksum")
        self._storage = HuggingFaceStorageReader(str(directory))
        entries: dict[str, Any] = self._storage.read_metadata().state_dict_metadata
        for name, entry in entries.items():
            self.tensors[name] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def equals(self, name: str, tensor: Tensor) -> bool:
        """Return whether `tensor` has the stored values, or False if that takes more than a look at the header."""
        stored = self.tensors[name]
        return not stored.is_meta and tensor.is_cpu and not is_dtensor(tensor) and stored.equal(tensor)

    @torch.no_grad()
    def read_into(self, targets: dict[str, Tensor]) -> None:
        """Fill each tensor with the stored one of its name. A DTensor reads only this rank's shard."""
        sharded = {name: target for name, target in targets.items() if self.tensors[name].is_meta}
        for name in targets.keys() - sharded.keys():
            copy_into(targets[name], self.tensors[name])
        if sharded:
            from torch.distributed.checkpoint import load

            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                load(sharded, storage_reader=self._storage, no_dist=True)


def read_checkpoint(path: Path, prefix: str | tuple[str, ...] = "") -> tuple[dict[str, Tensor], int, dict[str, str]]:
    """Verify the whole checkpoint. Return the whole tensors under `prefix`, the step and the metadata.

    One prefix is taken off the names, and several stay on them.
    """
    reader, cut = CheckpointReader(path), len(prefix) if isinstance(prefix, str) else 0
    tensors = {name: tensor for name, tensor in reader.tensors.items() if name.startswith(prefix)}
    sharded = {name: torch.empty_like(tensor, device="cpu") for name, tensor in tensors.items() if tensor.is_meta}
    reader.read_into(sharded)
    return {name[cut:]: tensor for name, tensor in (tensors | sharded).items()}, reader.step, reader.metadata


def read_training_metadata(path: Path) -> dict[str, Any]:
    """Return any safetensors file's training metadata, migrated to the current version, with defaults for the rest.

    These are the notes of `Trainer.save`, with `run` for the text of config.json, and the objective's `settings`.
    """
    with _open_header(path) as file:
        metadata = file.metadata() if is_checkpoint(file.metadata() or {}) else {}
        notes = _DEFAULT_NOTES | {"run": metadata.get("run")} | json.loads(metadata.get("trainer", "{}"))
        if metadata.get("version") != "1":
            return notes | {"settings": notes["objective"] and notes["objective"]["settings"]}
        if not metadata.keys() & {"run", "trainer"}:  # The first files left their settings to the run directory.
            config = path.with_name("config.json")
            notes["run"] = config.read_bytes() if config.is_file() else None
            notes["loss_scaled"] = file.get_tensor("update.loss_scale").item() != 1
        return notes | {"settings": {}}  # All were at the defaults of that time, unless they are stated again.


def read_normalization(path: Path) -> tuple[Tensor, ...]:
    """Return the normalisation's mean and scale, or () if the file has none. Only the header is checked."""
    with _open_header(path) as file:
        names = set(file.keys()) if is_checkpoint(file.metadata() or {}) else set()
        return tuple(file.get_tensor(name).clone() for name in ("units.mean", "units.scale") if name in names)


def find_shape_mismatch(saved: dict[str, Tensor], expected: dict[str, Tensor]) -> str | None:
    """Describe a tensor that only one side has, or that has two shapes."""
    for name in sorted(saved.keys() | expected.keys()):
        saved_shape, expected_shape = (
            tuple(side[name].shape) if name in side else "none" for side in (saved, expected)
        )
        if saved_shape != expected_shape:
            return f"mismatch for {name}: the checkpoint has {saved_shape}, the model expects {expected_shape}"
    return None


def _find_file(path: Path) -> Path:
    return Path(path) / HEADER_NAME if is_checkpoint_directory(path) else Path(path)


@contextmanager
def _open_header(path: Path) -> Iterator[Any]:
    if not _find_file(path).is_file():
        raise FileNotFoundError(f"the checkpoint {path} does not exist")
    try:
        with safe_open(_find_file(path), framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or is no safetensors file (pickles are never loaded): {error}") from error


def compute_file_checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _compute_checksum(metadata: dict[str, str], tensors: Iterable[tuple[str, Tensor]]) -> str:
    """A CRC detects accidental corruption, which suffices, and is as fast as a disk."""
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in tensors:
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"
