"""The ranks of a job: one under plain Python, or as many as a launcher starts."""

import atexit
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from diffperf.runtime.devices import select_device
from diffperf.runtime.torch_internals import broadcast_coalesced

# The other ranks wait while rank 0 evaluates, which can take far longer than torch's default allows.
_TIMEOUT = timedelta(hours=6)
_BUCKET_BYTES = 2**28
_EXIT_PAUSE_SECONDS = 0.5
# In order of precedence, since torchrun may itself run under srun. SLURM_NTASKS is also set outside srun.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


@cache
def register_gloo_exit_delay() -> None:
    """Sleep briefly at exit, so that gloo's threads can finish before the interpreter shuts down.

    They take the GIL to free a finished collective's tensors, and if Python is shutting down by then, the process
    aborts. Torch has no call that joins them: they outlive `destroy_process_group` while anything holds the group.
    """
    atexit.register(time.sleep, _EXIT_PAUSE_SECONDS)


def _init_process_group(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    world, backend = DistributedContext.from_environment(), "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if world.size == 1:  # FSDP2 needs a process group even then.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend, timeout=_TIMEOUT, rank=world.rank, world_size=world.size)


def _read_integer(name: str) -> int:
    if not os.environ[name].isdecimal():
        raise ValueError(f"the environment variable {name} must be a non-negative integer, got {os.environ[name]!r}")
    return int(os.environ[name])


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    size: int = 1

    @classmethod
    def from_environment(cls) -> "DistributedContext":
        """Read the rank and the world size that torchrun, env://, srun or mpirun has set."""
        found = [names for names in _RANK_VARIABLES if all(name in os.environ for name in names)]
        if not found:  # A cluster's shell may export WORLD_SIZE alone to any program.
            return cls()
        (rank_name, size_name), (rank, size) = found[0], map(_read_integer, found[0])
        if size <= 1:
            return cls()
        if rank >= size:
            raise ValueError(f"{rank_name} must be below {size_name} ({size}), got {rank}")
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise ValueError(
                f"{size_name} is {size}, but the processes cannot form one job without {' and '.join(missing)}. "
                "Export them, or start the job with torchrun; for independent processes, export RANK=0 WORLD_SIZE=1"
            )
        return cls(rank, size)

    @classmethod
    def join(cls, device: torch.device, *, needs_group: bool = False) -> "DistributedContext":
        """Return the ranks of the default process group, which is started under a launcher or if `needs_group`."""
        if not (dist.is_available() and dist.is_initialized()):
            if cls.from_environment().size == 1 and not needs_group:
                return cls()
            _init_process_group(device)
        register_gloo_exit_delay()
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which prints and writes the run directory."""
        return self.rank == 0

    def device(self, name: str | None) -> torch.device:
        device = select_device(name)
        if self.size == 1 or device.type == "cpu":
            return device
        if device.index is not None:
            raise ValueError(f"each rank of a job takes its own GPU; give --device cuda, not {name}")
        variable = next((variable for variable in _LOCAL_RANK_VARIABLES if variable in os.environ), None)
        local_rank = self.rank if variable is None else _read_integer(variable)
        # Other launchers than torchrun may show each process only its own GPU.
        return select_device(
            f"cuda:{local_rank if variable == 'LOCAL_RANK' else local_rank % torch.cuda.device_count()}"
        )

    @contextmanager
    def join_process_group(self, device: torch.device) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        _init_process_group(device)
        try:
            yield
        except BaseException:
            # NCCL's shutdown waits for the other ranks, which may wait for this one. The launcher ends them instead.
            if device.type != "cuda":
                dist.destroy_process_group()
            raise
        dist.destroy_process_group()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's values. Collective: call on every rank."""
        if self.size > 1 and tensors:
            assert dist.group.WORLD is not None
            broadcast_coalesced(dist.group.WORLD, [tensor.detach() for tensor in tensors], _BUCKET_BYTES, 0)

    def broadcast_seed(self, seed: int, device: torch.device) -> int:
        """Return rank 0's `seed`. Collective: call on every rank."""
        if self.size == 1:
            return seed
        halves = torch.tensor(divmod(seed, 2**32), device=device)  # A seed may not fit in int64.
        self.broadcast([halves])
        high, low = halves.tolist()
        return high << 32 | low

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """All-reduce a copy of `values` with SUM on the CPU. Collective: call on every rank."""
        return self._all_reduce(values.to("cpu", copy=True), "SUM")

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Concatenate all ranks' `rows` on the CPU. Collective: call on every rank."""
        if self.size == 1:
            return rows.cpu()
        parts = [torch.empty_like(rows, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts).cpu()

    def gather_objects[Value](self, value: Value) -> list[Value]:
        """Return each rank's `value`. Collective: call on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_reduce_max(self, value: int) -> int:
        """All-reduce `value` with MAX on the CPU process group. Collective: call on every rank."""
        return int(self._all_reduce(torch.tensor(value), "MAX"))

    def _all_reduce(self, values: Tensor, operation: str) -> Tensor:
        if self.size > 1:
            try:
                dist.all_reduce(values, getattr(dist.ReduceOp, operation))
            except RuntimeError as error:
                raise ConnectionError("another process of this run has stopped") from error
        return values
