"""Running functions and iterators in the worker processes of a `DataLoader`."""

import gc
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import repeat, tee
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

_MAX_DEFAULT_WORKERS = 8
# Terminals and job schedulers signal the whole process group. The parent needs its workers until it has saved.
_BLOCKED_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_EXIT_GRACE_SECONDS = 0.5


def get_default_worker_count() -> int:
    """Return the number of CPUs that this process may use, up to 8."""
    cpu_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_MAX_DEFAULT_WORKERS, cpu_count or 1)


@contextmanager
def start_workers(dataset: Dataset, worker_count: int, sampler: Iterable[Any] | None = None) -> Iterator[Iterator[Any]]:
    """Yield the items of an unbatched `DataLoader` over `dataset`, and stop its `worker_count` processes on exit.

    The workers are forked whatever the default start method is, so they need no pickling and no second import of torch,
    and they share the decoded-image cache. There is no pinning thread, whose CUDA calls would abort a graph capture.
    """
    read_end, write_end = os.pipe()
    iterators = []
    generator = torch.Generator()  # It seeds the workers. The default is the global one, which must not advance.
    generator.seed()
    try:
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)  # The workers inherit the mask.
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
                loader = DataLoader(
                    dataset,
                    batch_size=None,
                    sampler=sampler,
                    num_workers=worker_count,
                    collate_fn=lambda item: item,
                    worker_init_fn=partial(_initialize_worker, read_end, write_end),
                    multiprocessing_context="fork",
                    generator=generator,
                )
                iterators.append(iter(loader))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        yield map(lambda _: next(iterators[0]), repeat(None))  # noqa: C417  A generator may not raise StopIteration.
    finally:
        os.write(write_end, bytes(worker_count))
        os.close(write_end)
        os.close(read_end)
        iterators.clear()  # Dropping the only reference is the public way to shut a loader down.


def _initialize_worker(read_end: int, write_end: int, worker_id: int) -> None:
    """Make the worker exit, even in the middle of a task, once the parent writes to the pipe or dies."""

    def wait_and_exit() -> None:
        if os.read(read_end, 1):
            time.sleep(_EXIT_GRACE_SECONDS)  # The parent's shutdown takes a lock that this worker may hold.
        os._exit(0)

    gc.freeze()  # A collection would write to every inherited object, and so copy its page.
    os.close(write_end)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # A progress bar's lock may have been held at the fork.
    threading.Thread(target=wait_and_exit, daemon=True).start()


class _Failure(NamedTuple):
    message: str


class _FunctionDataset(Dataset):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, task: Any) -> Any:
        try:
            return self._function(task)
        except Exception as error:
            return _Failure(f"{type(error).__name__}: {error}")


@contextmanager
def map_in_workers[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], worker_count: int
) -> Iterator[Iterator[Result]]:
    """Yield an iterator over `function(task)` for each of `tasks`, in order, which workers compute ahead.

    A task that fails in a worker is repeated in the calling process, so its exception has the original type, message
    and traceback.

    Args:
        function: Any callable. Its results must be picklable.
        tasks: Picklable arguments. The iterable may be infinite.
        worker_count: The number of processes. With 0, the caller computes each result on demand.

    Example:
        >>> with map_in_workers(abs, [-1, -2], 2) as results:
        ...     list(results)
        [1, 2]
    """
    if not worker_count:
        yield map(function, tasks)
        return

    def resolve_result(result: Any, task: Task) -> Result:
        if not isinstance(result, _Failure):
            return result
        repeated = function(task)
        warnings.warn(f"a data worker failed, so the main process did its task: {result.message}", stacklevel=1)
        return repeated

    submitted, received = tee(tasks)
    with start_workers(_FunctionDataset(function), worker_count, submitted) as results:
        yield map(resolve_result, results, received)
