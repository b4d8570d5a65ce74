"""Runs the list of cases. With --benchmark-disable they are only compiled and checked."""

import fcntl
import gc

import pytest
import torch

from benchmarks import meters, records, runner
from benchmarks.cases import CASES, STOCK_ALLOCATOR
from diffperf.commands.memory import keep_freed_memory

# Rounds, and the seconds of one implementation's turn.
KERNEL, SWEEP, WHOLE, REHEARSAL = (9, 0.1), (6, 0.03), (3, 1.0), (1, 0.0)
PARAMETERS = [
    pytest.param(case, id=case.id, marks=[pytest.mark.headline] * case.headline)
    for case in sorted(CASES, key=lambda case: case.family not in STOCK_ALLOCATOR)
]


@pytest.fixture
def take_machine(pytestconfig, tmp_path):
    """A function that waits until no other run with the same --lock is at work, and keeps them waiting."""
    with (pytestconfig.option.lock or tmp_path / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lambda: fcntl.flock(lock, fcntl.LOCK_EX)
        gc.collect()
        gc.freeze()  # Or every later collection would walk through all of torch's modules again.
        torch.cuda.empty_cache()


@pytest.mark.parametrize("case", PARAMETERS)
def test_case(case, benchmark, device, take_machine, record, rows, pytestconfig):
    rehearse = pytestconfig.option.rehearse
    if case.family not in STOCK_ALLOCATOR:
        keep_freed_memory()
    comparison = case.build(device, rehearse)
    row = runner.check_results(comparison)
    if benchmark.disabled:
        benchmark(lambda: None)  # It warns unless it is used.
        return
    torch.cuda.empty_cache()
    take_machine()
    effort = REHEARSAL if rehearse else SWEEP if case.family == "sweep" else KERNEL if case.op else WHOLE
    row |= runner.measure_memory(comparison, device) | runner.compute_roofline(comparison, device)
    row |= runner.measure_time(comparison, device, benchmark.pedantic, *effort) | records.describe_environment(device)
    benchmark.group, rows[case.id] = case.family, row
    benchmark.extra_info |= row | {"ratio": runner.compute_speedup(row)}
    record("gpu" if device.type == "cuda" else "cpu-avx2" if pytestconfig.option.isa else "cpu", {case.id: row})
    if device.type == "cuda" and case.family in ("steps", "defaults"):
        for name in (runner.OURS, runner.select_best_baseline(row["seconds"])):
            print(f"\n{case.id}, {name}:\n{meters.profile_kernels(comparison.calls[name])}")
