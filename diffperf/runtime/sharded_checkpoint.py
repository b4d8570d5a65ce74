"""Writing a checkpoint directory from all ranks, with `torch.distributed.checkpoint`.

The shards go into a new subdirectory. Replacing the header, which names that subdirectory, commits them, so a rank
that dies at any point leaves the previous checkpoint complete.
"""

import json
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from diffperf.runtime.checkpoint import HEADER_NAME, SHARDS_PREFIX, compute_file_checksum, remove_shards, write_file
from diffperf.runtime.dtensors import is_dtensor
from diffperf.runtime.files import PARTIAL_PREFIX, name_path_in_errors

_FILE_BYTES = 2**28  # Of all ranks' shards together. The writer holds one file in host memory at a time.


def run_on_all_ranks[Result](function: Callable[[], Result]) -> list[Result]:
    """Return each rank's result of `function`. If it raises on any rank, raise on all. Collective."""
    result, error = None, None
    try:
        result = function()
    except Exception as caught:  # The other ranks would wait in the next collective for ever.
        error = caught
    outcomes: list = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (result, error and f"{type(error).__name__}: {error}"))
    for rank, (_, message) in enumerate(outcomes):
        if message:
            raise error or RuntimeError(f"rank {rank} failed with {message}")
    return [result for result, _ in outcomes]


def save_sharded_checkpoint(path: Path, state: dict[str, Tensor], step: int, metadata: dict[str, str]) -> None:
    """Write each rank's shards of the DTensors, and rank 0's plain tensors, to the directory `path`. Collective."""
    is_main = dist.get_rank() == 0
    shards = {name: tensor.detach() for name, tensor in state.items() if is_dtensor(tensor)}
    plain = {name: tensor for name, tensor in state.items() if name not in shards}
    directory = run_on_all_ranks(lambda: _create_shard_directory(path, step) if is_main else path)[0]
    _write_shards(directory, shards)
    own_files = f"shard-{dist.get_rank() + 1:05}-*"
    checksums = run_on_all_ranks(lambda: {file.name: compute_file_checksum(file) for file in directory.glob(own_files)})
    files = {name: checksum for each in checksums for name, checksum in each.items()}

    def commit() -> None:
        if not files or not all((directory / name).is_file() for name in files):
            raise OSError(f"cannot write {path}: rank 0 does not see every shard, so all ranks need one file system")
        listing = json.dumps({"directory": directory.name, "files": files}, sort_keys=True)
        write_file(directory.parent / HEADER_NAME, plain, step, metadata | {"shards": listing})
        if not path.is_dir():
            path.unlink(missing_ok=True)
            directory.parent.rename(path)
        remove_shards(path, keep=directory.name)

    run_on_all_ranks(lambda: commit() if is_main else None)


def _create_shard_directory(path: Path, step: int) -> Path:
    """If `path` is no directory yet, the checkpoint is assembled under a temporary name."""
    root = path if path.is_dir() else path.with_name(PARTIAL_PREFIX + path.name)
    directory = root / f"{SHARDS_PREFIX}{step}-{secrets.token_hex(4)}"
    with name_path_in_errors(path):
        if root != path:
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
        directory.mkdir()
    return directory.absolute()


def _write_shards(directory: Path, shards: dict[str, Tensor]) -> None:
    import torch.distributed.checkpoint as dcp

    file_indices, byte_count = {}, 0
    for name, tensor in shards.items():
        file_indices[name] = byte_count // _FILE_BYTES + 1
        byte_count += tensor.numel() * tensor.element_size()
    # The default writer would store pickles.
    writer = dcp.HuggingFaceStorageWriter(str(directory), file_indices, save_distributed=True)
    try:
        dcp.save(shards, storage_writer=writer)
    except dcp.CheckpointException as error:
        shutil.rmtree(directory, ignore_errors=True)
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"cannot write {directory.parent}: rank {rank} failed with {cause!r}") from error
