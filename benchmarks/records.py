"""The JSON files of results. A run replaces the rows that it measured, and each row says where it was measured."""

import functools
import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

from diffperf import ops

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"


def read_record(name: str, directory: Path = RESULTS) -> dict[str, Any]:
    path = directory / f"{name}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def update_record(name: str, directory: Path, rows: dict[str, Any]) -> None:
    lines = (f" {json.dumps(key)}: {json.dumps(row)}" for key, row in (read_record(name, directory) | rows).items())
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def get_commit() -> str:
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        return "unknown"
    return subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()


@functools.cache
def describe_environment(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        described = Path("/proc/cpuinfo").read_text(encoding="utf-8") if platform.system() == "Linux" else ""
        (name, *_) = *re.findall(r"model name\s*: (.*)", described), platform.machine()
        hardware = f"{name}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "machine": f"{hardware}, torch {torch.__version__}",
        "backend": f"{ops.select_backend(device)} {os.environ.get('DIFFPERF_CPU_ISA', '')}".strip(),
        "commit": get_commit(),
    }
