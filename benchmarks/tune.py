"""Tune the Triton launch configurations on this GPU: `python -m benchmarks.tune [ENTRY ...] [--write TABLE]`.

It scales one setting at a time by powers of two, while that speeds up the entry's workloads in a CUDA graph and their
results stay within tolerance.
"""

import argparse
import json
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks import meters, runner, workloads
from diffperf.kernels.launches import LAUNCHES

Launch = dict[str, int]

MIN_GAIN = 0.02  # smaller relative gains are noise
MAX_WARPS = 16
LAST, HALF = torch.channels_last, torch.float16

_IMAGES = [((128, 256, 32, 32), LAST), ((128, 256, 16, 16), LAST), ((256, 128, 32, 32), torch.contiguous_format)]
_GROUP_NORMS = [partial(workloads.group_norm_silu, shape, HALF, layout) for shape, layout in _IMAGES]
_LAYER_NORMS = [partial(workloads.gated_layer_norm_modulate, (128, 256, width), HALF) for width in (768, 1152)]
# By prefix of the entry name. The first match applies.
WORKLOADS = {
    "group_norm.tangent": [lambda make=make: workloads.add_tangent(make()) for make in _GROUP_NORMS[:2]],
    "layer_norm.tangent": [lambda make=make: workloads.add_tangent(make()) for make in _LAYER_NORMS],
    "attention": [partial(workloads.attention_tangent, s, HALF) for s in [(128, 1, 256, 256), (128, 12, 256, 64)]],
    "group_norm": _GROUP_NORMS,
    "layer_norm": _LAYER_NORMS,
    "mmd": [partial(workloads.imm_loss, (512, 3072)), partial(workloads.imm_loss, (4096, 4096))],
    "sets": [partial(workloads.mmd_of_sets, (4096, 64), near) for near in (False, True)],
    "rows.map": [partial(workloads.edm_input, (512, 3072))],
    "rows.loss": [partial(workloads.td_loss, (512, 3072)), partial(workloads.edm_loss, (4096, 4096))],
}


def get_workloads(entry: str) -> list[Callable[[], workloads.Workload]]:
    return next(factories for start, factories in WORKLOADS.items() if entry.startswith(start))


def search_settings(launch: Launch, cost: Callable[[Launch], float], deadline: float) -> Launch:
    """Return the lowest-cost settings found by coordinate descent from `launch`. Steps of 4 cross plateaus."""
    costs: dict[tuple[int, ...], float] = {}

    def get_cached_cost(settings: Launch) -> float:
        key = tuple(settings.values())
        if key not in costs:
            costs[key] = cost(settings)
        return costs[key]

    get_cached_cost(launch)
    while True:
        previous = launch
        for name in launch:
            for value in (launch[name] * 2, launch[name] // 2, launch[name] * 4, launch[name] // 4):
                allowed = value > 0 and (name != "warps" or value <= MAX_WARPS) and time.monotonic() < deadline
                if allowed and get_cached_cost(launch | {name: value}) < get_cached_cost(launch) * (1 - MIN_GAIN):
                    launch = launch | {name: value}
        if launch == previous:
            return launch


def rewrite_entry(table: str, entry: str, launch: Launch) -> str:
    text, count = re.subn(rf'(?m)^(    "{re.escape(entry)}": )\{{.*\}},', rf"\g<1>{json.dumps(launch)},", table)
    if count != 1:
        raise ValueError(f"the table must have one line for {entry}")
    return text


def _make_triton_call(workload: workloads.Workload) -> meters.Call:
    op = partial(workload.op, backend="triton")
    grad_outputs = list(map(torch.rand_like, tree_leaves(op(*workload.inputs))))
    return lambda: [
        result.detach() for result in tree_leaves(workloads.run_both_passes(op, workload.inputs, grad_outputs))
    ]


def tune_entry(entry: str, calls: list[meters.Call], device: torch.device, deadline: float) -> Launch:
    start, expected = dict(LAUNCHES[entry]), [call() for call in calls]

    def measure_seconds(call: meters.Call, expected_results: list[Tensor]) -> float:
        for result, expected_result in zip(call(), expected_results, strict=True):
            runner.check_error(
                entry,
                runner.compute_relative_error(result, expected_result),
                2e-3 if expected_result.itemsize == 2 else 2e-4,
            )
        return meters.measure_median_seconds(call, device, 100 if device.type == "cuda" else 1)

    def cost(launch: Launch) -> float:
        LAUNCHES[entry].update(launch)
        try:
            times = list(map(measure_seconds, calls, expected))
        except Exception as error:  # such as too much shared memory
            if launch == start:
                raise
            print(f"{entry} {launch} failed: {type(error).__name__}: {str(error)[:100]}", flush=True)
            return float("inf")
        print(f"{entry} {launch}: {', '.join(f'{1e6 * each:.1f}' for each in times)} µs", flush=True)
        return statistics.geometric_mean(times)

    best = search_settings(start, cost, deadline)
    LAUNCHES[entry].update(best)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", help="prefixes of the entry names to tune (default: all)")
    parser.add_argument("--write", type=Path, help="the table to rewrite: kernels/src/launches.py")
    parser.add_argument("--seconds", type=float, default=360, help="total time budget for all entries")
    parser.add_argument("--rehearse", action="store_true", help="time one toy workload on Triton's interpreter")
    args = parser.parse_args()
    if args.rehearse and args.write:
        parser.error("--write cannot be combined with --rehearse")
    names = [name for name in LAUNCHES if name.startswith(tuple(args.entries) or "")]
    if not names:
        parser.error(f"no entry starts with any of {args.entries}; the entries are {', '.join(LAUNCHES)}")
    names.sort(key=lambda name: "norm" not in name)  # The norms take most of a step.
    device, end = torch.device("cpu" if args.rehearse else "cuda"), time.monotonic() + args.seconds
    for index, entry in enumerate(names):
        with device:
            selected = [workloads.edm_input()] if args.rehearse else [make() for make in get_workloads(entry)]
        time_budget = (end - time.monotonic()) / min(len(names) - index, 6)
        best = tune_entry(entry, list(map(_make_triton_call, selected)), device, time.monotonic() + time_budget)
        print(f"{entry} is best with {best}", flush=True)
        if args.write:
            args.write.write_text(rewrite_entry(args.write.read_text(encoding="utf-8"), entry, best), encoding="utf-8")


if __name__ == "__main__":
    main()
