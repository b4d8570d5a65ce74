"""Run the self-test of a family of GPU kernels, or of CUDA graphs, and cache its result for this GPU model.

A self-test runs in a subprocess. It is therefore outside any capture, trace or mode of its caller and uses none of its
generators, and neither an illegal address nor a compiler's crash ends the program.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from filelock import FileLock

import diffperf
from diffperf.runtime.cache_directory import get_cache_directory

GPU_BACKENDS = ("cuda", "triton")  # The C++ kernels need no self-test, since CI runs them on real processors.
CUDA_GRAPH = ("graph", "step")  # The backend and family under which the self-test of CUDA graphs is stored.

TIMEOUT_SECONDS = 300
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_PROCID")  # The child must join no process group.
RESULT_PREFIX = "self-test result: "


class SelfTestResult(NamedTuple):
    """`broken` may be caused by a full or busy GPU or by a missing tool, so it is never cached."""

    outcome: Literal["passed", "wrong", "broken"]
    detail: str = ""


def summarize_error(error: BaseException) -> str:
    """Return the error's type and cause in one line. Triton's errors quote the source before the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    quotes_source = hasattr(error, "src")
    return f"{type(error).__name__}: {lines[-1 if quotes_source else 0][:200]}" if lines else type(error).__name__


def _list_cache_keys(backend: str, device: torch.device) -> list[str]:
    """Return all that a result depends on. That includes the sources, which change without a new version."""
    facts = [diffperf.__version__, torch.__version__]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts += [gpu.name, f"{gpu.major}.{gpu.minor}"]
    package = Path(diffperf.__file__).parent
    if backend == CUDA_GRAPH[0]:
        files = sorted(package.glob("training/*.py"))
    elif backend == "triton":
        import triton

        facts += [triton.__version__, str(triton.knobs.runtime.interpret)]
        files = sorted(Path(sys.modules["diffperf.kernels"].__path__[0]).glob("*.py"))
    else:
        files = [Path(str(sys.modules["diffperf._cuda"].__file__))]
    files += sorted([*package.glob("doctor/*.py"), *package.glob("ops/*.py")])  # They hold the examples.
    return facts + [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def _get_cache_path(backend: str, family: str, device: torch.device) -> Path:
    key = hashlib.sha256("\n".join(_list_cache_keys(backend, device)).encode()).hexdigest()[:24]
    return get_cache_directory("self-tests") / f"{backend}-{family}-{key}.json"


def _read_result(path: Path) -> SelfTestResult | None:
    """Return None for a missing, truncated or corrupt file."""
    with suppress(OSError, ValueError, TypeError):
        test_result = SelfTestResult(**json.loads(path.read_bytes()))
        return test_result if test_result.outcome in ("passed", "wrong") else None
    return None


def store_result(backend: str, family: str, device: torch.device, test_result: SelfTestResult) -> None:
    if test_result.outcome != "broken":
        with suppress(OSError):
            path = _get_cache_path(backend, family, device)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(test_result._asdict()), encoding="utf-8")


def run_self_test(backend: str, family: str, device: torch.device) -> SelfTestResult:
    # The child imports this installation. A kernel's self-test uses no `auto`, which could start another.
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = (
        os.environ
        | {"PYTHONPATH": search_path}
        | ({"DIFFPERF_BACKEND": "reference"} if backend in GPU_BACKENDS else {})
    )
    environment = {name: value for name, value in environment.items() if name not in _LAUNCHER_VARIABLES}
    command = [sys.executable, "-P", "-m", "diffperf.doctor.kernel_tests", backend, family, str(device)]
    try:
        result = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return SelfTestResult("broken", f"the self-test timed out after {TIMEOUT_SECONDS} seconds")
    except OSError as error:
        return SelfTestResult("broken", f"the self-test could not start: {error}")
    for line in result.stdout.splitlines():
        if line.startswith(RESULT_PREFIX):
            return SelfTestResult(*json.loads(line.removeprefix(RESULT_PREFIX)))
    last_line = result.stderr.strip().rpartition("\n")[2][:200]
    return SelfTestResult(
        "broken", f"the self-test exited with status {result.returncode}: {last_line}".removesuffix(": ")
    )


@functools.cache
def get_result(backend: str, family: str, device: torch.device) -> SelfTestResult:
    """Return the cached result, or run the self-test. One process runs it, and concurrent ones wait for a lock."""
    path = _get_cache_path(backend, family, device)
    if test_result := _read_result(path):
        return test_result
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # Without a writable cache, each process runs it.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=TIMEOUT_SECONDS))
        if test_result := _read_result(path):
            return test_result
        test_result = run_self_test(backend, family, device)
        store_result(backend, family, device, test_result)
        return test_result
