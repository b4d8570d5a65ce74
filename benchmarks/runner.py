"""Run a benchmark case: check every implementation's result, and then time them interleaved."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import meters

OURS = "diffperf"
MAX_BASELINE_SLOWDOWN = 2  # A baseline that is this many times slower than another one is not timed further.
Row = dict[str, Any]


class WrongResultError(AssertionError):
    pass


@dataclass(frozen=True)
class Comparison:
    """Calls that do the same work. One is OURS, and the others are plain PyTorch."""

    calls: dict[str, meters.Call]
    # Takes each implementation's first result, raises WrongResult, and returns each one's relative errors.
    check: Callable[[dict[str, Any]], dict[str, list[float]]]
    seed: int = 0  # of torch's generator, before each first call
    networks: dict[str, nn.Module] = field(default_factory=dict)  # of the implementations whose memory is reported
    # Of a kernel: the least that it must move and compute, and the type that it multiplies in.
    moved: float = 0
    flops: float = 0
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class BenchmarkCase:
    family: str
    name: str
    title: str  # in the tables
    build: Callable[[torch.device, bool], Comparison]  # The second argument asks for a toy size.
    headline: bool = False  # whether a plain run has it
    gpu_only: bool = False
    op: str | None = None

    @property
    def id(self) -> str:
        return f"{self.family}-{self.name}"


def compute_relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.detach().double(), expected.detach().double()
    if found.shape != expected.shape:
        raise WrongResultError(f"a result has the shape {tuple(found.shape)}, not {tuple(expected.shape)}")
    return ((found - expected).norm() / expected.norm()).item()


def check_error(implementation: str, error: float, limit: float) -> float:
    if not error <= limit:
        raise WrongResultError(
            f"{implementation} has a relative error of {error:.1e}, above the tolerance of {limit:.1e}"
        )
    return error


def build_agreement_check(limit: float) -> Callable[[dict[str, Tensor]], dict[str, list[float]]]:
    """Return a check that every result is finite and equals that of eager PyTorch."""
    return lambda results: {
        implementation: [check_error(implementation, compute_relative_error(result, results["eager"]), limit)]
        for implementation, result in results.items()
    }


def check_results(comparison: Comparison) -> Row:
    """Check each implementation's first call, which also compiles it."""
    results = {}
    for implementation, call in comparison.calls.items():
        torch.manual_seed(comparison.seed)
        results[implementation] = call()
    return {"errors": comparison.check(results)}


def measure_memory(comparison: Comparison, device: torch.device) -> Row:
    saved, peak = {}, {}
    for implementation, network in comparison.networks.items():

        def count(implementation: str = implementation, network: nn.Module = network) -> None:
            saved[implementation] = meters.measure_saved_bytes(comparison.calls[implementation], network)

        peak[implementation] = meters.measure_peak_bytes(count, device)
    return {"saved_bytes": saved, "peak_bytes": peak} if saved else {}


def time_interleaved(
    timers: dict[str, meters.Timer], pedantic: Callable[..., Any], rounds: int, slice_seconds: float
) -> Row:
    """Return median seconds. In each round, each runs for `slice_seconds` or once, so that drift affects all alike.

    `pedantic` is pytest-benchmark's. It makes the last call of each round, which is ours.
    """
    samples: dict[str, list[float]] = {implementation: [] for implementation in timers}

    def run_once(implementation: str) -> None:
        samples[implementation].append(timers[implementation]())

    def fill_time_slice(implementation: str) -> None:
        deadline = time.perf_counter() + slice_seconds
        while samples[implementation] and time.perf_counter() + 2 * samples[implementation][-1] < deadline:
            run_once(implementation)

    def start_round() -> None:
        bests = {
            implementation: min(samples[implementation], default=0)
            for implementation in timers
            if implementation != OURS
        }
        for implementation, best in bests.items():
            if len(samples[implementation]) < 2 or best < MAX_BASELINE_SLOWDOWN * min(bests.values()):
                fill_time_slice(implementation)
                run_once(implementation)
        fill_time_slice(OURS)

    pedantic(lambda: run_once(OURS), setup=start_round, rounds=rounds)
    return {implementation: statistics.median(times) for implementation, times in samples.items()}


def run_rounds(target: meters.Call, setup: meters.Call, rounds: int) -> None:
    """`pedantic`, for timings that pytest-benchmark does not record."""
    for _ in range(rounds):
        setup()
        target()


def measure_time(
    comparison: Comparison, device: torch.device, pedantic: Callable[..., Any], rounds: int, slice_seconds: float
) -> Row:
    """On a GPU, a kernel's "seconds" are the device's, and its "call_seconds" include the host's."""
    row, timers = (
        {},
        {implementation: meters.build_wall_timer(call, device) for implementation, call in comparison.calls.items()},
    )
    if device.type == "cuda" and comparison.moved:
        row["call_seconds"] = time_interleaved(timers, run_rounds, rounds, slice_seconds / 4)
        timers, slice_seconds = (
            {
                implementation: meters.build_device_timer(call, device)
                for implementation, call in comparison.calls.items()
            },
            slice_seconds / 4,
        )
    elif device.type == "cuda":
        time_interleaved(timers, run_rounds, 3, 0)  # A step captures its own graph in its third call.
    return row | {"seconds": time_interleaved(timers, pedantic, rounds, slice_seconds)}


def compute_roofline(comparison: Comparison, device: torch.device) -> Row:
    """Return the time that the case's memory traffic or its matrix products need, whichever is longer."""
    if not (comparison.moved or comparison.flops):
        return {}
    arithmetic = comparison.flops and comparison.flops / meters.measure_matmul_throughput(device, comparison.dtype)
    return {"floor_seconds": max(comparison.moved / meters.measure_copy_bandwidth(device), arithmetic)}


def select_best_baseline(figures: dict[str, float]) -> str:
    return min((implementation for implementation in figures if implementation != OURS), key=figures.__getitem__)


def compute_speedup(row: Row) -> float:
    return row["seconds"][select_best_baseline(row["seconds"])] / row["seconds"][OURS]
