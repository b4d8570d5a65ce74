"""Build, test, sanitize, train and time on a GPU, and write one JSON record.

It uses the Python that runs it, installs nothing and needs no network. The checks run all at once while the first
benchmarks compile, and then each benchmark has the machine to itself. Naming stages runs only those, and keeps the rest
of the record. On a GPU with less than 70 GiB the networks are smaller, and all stages take turns.
"""

import argparse
import fcntl
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import records, report
from benchmarks.optional_packages import OPTIONAL, list_missing_packages
from benchmarks.records import ROOT

WORK_DIRECTORY = ROOT / "build" / "gpu-check"
SMALL_CASES = "test_matches_float64 or odd_address or one_long_sample or test_group_sizes or (permuted and laplace)"
CHECKS_TIME_FRACTION = 0.65  # of the time, after which the checks are stopped if a benchmark is waiting
INTERRUPT_TIMEOUT = 4  # seconds between SIGINT and SIGKILL
REHEARSAL = {"DIFFPERF_CUDA": "0", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
MISSING_PACKAGES_MESSAGE = """{} missing. For an offline machine, run
`pip install --target build/packages tyro pytest-benchmark`
elsewhere, bring that directory, and set PYTHONPATH=build/packages."""


class Stage(NamedTuple):
    """The stages of one wave start together. Those that are timed wait for the others, and then take turns."""

    wave: int
    command: list[str]
    is_timed: bool = False
    by_default: bool = True


def build_python_command(line, *more):
    return [sys.executable, "-m", *line.split(), *more]


def list_gpu_test_files():
    """Those outside the op suite with a test for a GPU. The others may import what an offline machine lacks."""
    paths = (path for path in sorted((ROOT / "tests").rglob("test_*.py")) if path.parent.name != "ops")
    return [str(path.relative_to(ROOT)) for path in paths if re.search(r"mark\.gpu\b", path.read_text("utf-8"))]


def plan_stages(rehearse=False, small=False, has_triton=True, recipe_flags=()):
    backends = "triton" if rehearse else "cuda,triton" if has_triton else "cuda"
    # cuDNN convolves float32 in TF32 by default, and then no reference would be one.
    suite = [
        "env",
        "NVIDIA_TF32_OVERRIDE=0",
        *build_python_command("pytest -q -rfE --tb=short --durations=10 -p benchmarks.optional_packages"),
    ]
    suite += ["--backends", backends]

    def tests(*words, rehearsed, workers=0):
        return [*suite, *words, *(["-k", rehearsed] if rehearse else ["-n", str(min(workers, 2 if small else 8))])]

    def sanitized(tool):
        under = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1", f"--tool={tool}"]
        return Stage(1, under * (not rehearse) + tests("tests/ops", "-k", SMALL_CASES, rehearsed="test_edm_loss"))

    def cases(keywords, *options):
        return build_python_command(
            "pytest -q -s benchmarks", "-k", f"({keywords}) and not sweep", *options, *["--rehearse"] * rehearse
        )

    def timed(wave, keywords, by_default=True):
        return Stage(wave, cases(keywords, "--lock=lock"), is_timed=True, by_default=by_default)

    tuned = ["--rehearse", "rows.map"] if rehearse else ["--write", str(ROOT / "kernels/src/launches.py")]
    stages = {
        "build": Stage(0, build_python_command("csrc.build diffperf")),
        "doctor": Stage(1, build_python_command("diffperf.doctor")),
        "op-suite": Stage(1, tests("tests/ops", "-m", "not huge", rehearsed="td_residual", workers=6)),
        "gpu-tests": Stage(
            1, tests(*list_gpu_test_files(), *["-m", "gpu"] * (not rehearse), rehearsed="test_devices", workers=4)
        ),
        "train": Stage(1, cases("quality and passes", "--long")),
        "train-tangent": Stage(1, cases("quality and tangent", "--long")),
        "train-meanflow": Stage(1, cases("quality and meanflow", "--long")),
        "memcheck": sanitized("memcheck"),
        "racecheck": sanitized("racecheck"),
        "precision": Stage(1, cases("precisions", "--long")),
        "kernel-results": Stage(1, cases("norms or losses or sets", "--benchmark-disable")),  # It fills the caches too.
        "norms": timed(1, "norms"),
        "mmd": timed(1, "sets or grouped_mmd or imm_loss"),
        "unet-imm": timed(1, "imm-7m" if small else "imm-56m"),
        "dit-imm": timed(1, "imm-dit-b2", not small),
        "dit-meanflow": timed(1, "meanflow-dit-s2" if small else "meanflow-dit-b2"),
        "defaults": timed(1, "defaults-unet-2.9m" if small else "defaults"),
        "huge-tensors": Stage(2, [*suite, "tests/ops/test_sizes.py", "-m", "huge"], by_default=not small),
        "rows": timed(3, "losses and not (grouped_mmd or imm_loss)"),
        "attention": timed(3, "attention"),
        "muon": timed(3, "muon"),
        "other-steps": timed(4, "edm-56m or td-56m or fp32-target", by_default=False),
        "tune": Stage(5, build_python_command("benchmarks.tune", *tuned), by_default=False),
        "recipes": Stage(6, cases("equal_minutes", "--long", *recipe_flags), by_default=bool(recipe_flags)),
    }
    stages = {name: stage for name, stage in stages.items() if has_triton or name not in ("norms", "attention", "tune")}
    return {name: stage._replace(wave=i) for i, (name, stage) in enumerate(stages.items())} if small else stages


def copy_checkout():
    """A copy laid out as the package is when installed. The objects and compile caches of the last run stay."""
    locations = {name: name for name in ("diffperf", "csrc", "tests", "benchmarks", "docs", "examples")}
    for source, target in (locations | {"kernels/src": "diffperf/kernels"}).items():
        shutil.rmtree(WORK_DIRECTORY / target, ignore_errors=True)
        shutil.copytree(ROOT / source, WORK_DIRECTORY / target, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", WORK_DIRECTORY)


def start_stage(name, command, rehearse):
    """The stage writes to NAME.log, and its rows, if it has any, into rows/NAME."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "3", "PYTHONUNBUFFERED": "1"}
    environment |= {"PYTHONPATH": os.pathsep.join([str(WORK_DIRECTORY), *paths])} | (REHEARSAL if rehearse else {})
    shutil.rmtree(WORK_DIRECTORY / "rows" / name, ignore_errors=True)
    command = ["env", *command, *[f"--record=rows/{name}"] * ("benchmarks" in command)]
    with (WORK_DIRECTORY / f"{name}.log").open("wb") as log:
        return subprocess.Popen(command, cwd=WORK_DIRECTORY, env=environment, stdout=log, stderr=log, process_group=0)


def wait_for_stage(process, deadline):
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then reports the failures that it has collected.
        with suppress(subprocess.TimeoutExpired):
            process.wait(INTERRUPT_TIMEOUT)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return "ran out of time"


def run_stages(stages, seconds, rehearse):
    """Yields each stage's name and outcome. One that fails or hangs does not stop the others."""
    end, running = time.monotonic() + seconds, {}
    try:
        for wave in sorted({stage.wave for stage in stages.values()}):
            names = [name for name, stage in stages.items() if stage.wave == wave]
            timed = [name for name in names if stages[name].is_timed]
            deadline = time.monotonic() + 86_400 if names == ["recipes"] else end  # Its --minutes limit it.
            with (WORK_DIRECTORY / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)  # Nothing is timed until the checks have ended.
                running = {name: start_stage(name, stages[name].command, rehearse) for name in names}
                for name in (name for name in names if name not in timed):
                    yield (
                        name,
                        wait_for_stage(running[name], deadline - (1 - CHECKS_TIME_FRACTION) * seconds * bool(timed)),
                    )
            yield from ((name, wait_for_stage(running[name], deadline)) for name in timed)
    finally:
        for process in running.values():
            wait_for_stage(process, 0)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(plan_stages())}; or all")
    parser.add_argument("--out", type=Path, default=WORK_DIRECTORY / "result.json")
    parser.add_argument("--commit", default=records.get_commit(), help="for the record, where git cannot tell")
    parser.add_argument("--seconds", type=float, help="the timeout of all but recipes: 590, or 3,600 with --small")
    parser.add_argument("--small", action="store_true", help="plan as for a 16 GB GPU, whatever this one has")
    parser.add_argument("--data", type=Path, help="CIFAR-10, on which the stage recipes trains with and without flags")
    parser.add_argument("--minutes", type=float, default=5, help="for each run of that stage")
    parser.add_argument("--features", default="inception", help="of that stage; offline, inception:/PATH or pixels")
    parser.add_argument("--rehearse", action="store_true", help="run the stages on the CPU, at toy sizes")
    args, has_triton = parser.parse_args(), True
    if not args.rehearse:
        if not torch.cuda.is_available():
            parser.error("torch sees no GPU; --rehearse runs the stages on the CPU")
        gpu = torch.cuda.get_device_properties()
        args.small, has_triton = args.small or gpu.total_memory < 70 * 2**30, gpu.major >= 8
    if missing := [name for name in ("tyro", "pytest_benchmark") if importlib.util.find_spec(name) is None]:
        parser.error(MISSING_PACKAGES_MESSAGE.format(" and ".join(missing)))
    if (args.data or "recipes" in args.stages) and not (args.data and args.data.exists()):
        parser.error("the stage recipes needs --data that exists")
    flags = args.data and [f"--data={args.data.resolve()}", f"--minutes={args.minutes}", f"--features={args.features}"]
    stages = plan_stages(args.rehearse, args.small, has_triton, flags or ())
    if unknown := set(args.stages) - {*stages, "all"}:
        parser.error(f"there is no stage {', '.join(sorted(unknown))} for this GPU; choose from {', '.join(stages)}")
    if args.stages:
        return args, {name: stage for name, stage in stages.items() if {name, "all"} & {"build", *args.stages}}
    return args, {name: stage for name, stage in stages.items() if stage.by_default}


def main():
    args, stages = parse_arguments()
    hardware = "a rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    origin, out = (
        {"machine": f"{hardware}, torch {torch.__version__}", "commit": args.commit},
        args.out.with_suffix(".json"),
    )
    if not args.stages:
        out.unlink(missing_ok=True)
    elif (earlier := records.read_record(out.stem, out.parent).get("stage build", origin)["machine"]) != origin[
        "machine"
    ]:
        sys.exit(f"error: {out} was recorded on {earlier}; give another --out")
    for name in list_missing_packages():
        print(f"{name} is missing, so this run leaves out {OPTIONAL[name]}")
    copy_checkout()
    outcomes = set()
    for name, outcome in run_stages(stages, args.seconds or (3600 if args.small else 590), args.rehearse):
        *lines, last = (WORK_DIRECTORY / f"{name}.log").read_text("utf-8", errors="replace").strip().split("\n")
        rows = records.read_record("rehearsal" if args.rehearse else "gpu", WORK_DIRECTORY / "rows" / name)
        rows[f"stage {name}"] = {"outcome": outcome, "last_line": last[:200], "lacking": list_missing_packages()}
        records.update_record(out.stem, out.parent, {key: row | origin for key, row in rows.items()})
        outcomes.add(outcome)
        print(f"{name:14} {outcome}: {last[:200]}", *lines[-11:] * (outcome != "passed"), sep="\n    | ", flush=True)
    print(
        report.format_goals(records.read_record(out.stem, out.parent))
        + "\nA rehearsal's figures mean nothing." * args.rehearse
    )
    print(f"wrote {out}; the logs are in {WORK_DIRECTORY}")
    sys.exit(outcomes != {"passed"})


if __name__ == "__main__":
    main()
