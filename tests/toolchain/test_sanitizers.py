"""The op suite under AddressSanitizer and UBSan: every C++ instruction set, and the CUDA source on CPU threads."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from csrc import build

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sanitizers")]  # one worker builds them once

ROOT = Path(__file__).parents[2]
# -Og compiles in half the time of -O1.
SANITIZE = ["-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.fixture(scope="module")
def sanitized_builds():
    directory = ROOT / "build" / "sanitized"
    build.build_cpu(directory / "_cpu.so", directory / "cpu", SANITIZE, module_flags=["-O0"])
    emulated = [
        *build.get_cxx_command(),
        *build.CXX_FLAGS,
        *SANITIZE,
        f"-I{Path(__file__).parent / 'emulation'}",
        "-fno-strict-aliasing",
        "-xc++",
    ]
    units = [build.CompilationUnit(source, "cuda", emulated) for source in build.list_cuda_sources()]
    units.append(build.make_module_unit("cuda", ["-O0", '-DDIFFPERF_CUDA_VERSION="emulated"']))
    build.compile_and_link(units, [*build.get_cxx_command(), *SANITIZE], directory / "_cuda.so", directory / "cuda")
    return directory


def find_compiler_library(name):
    return subprocess.check_output([*build.get_cxx_command(), f"-print-file-name={name}"], text=True).strip()


@pytest.mark.parametrize("backend_name", ["cpu", "cuda"])
def test_op_suite_passes_under_sanitizers(sanitized_builds, backend_name):
    environment = os.environ | {
        # Python does not link libstdc++, and ASan must find __cxa_throw when it starts.
        "LD_PRELOAD": f"{find_compiler_library('libasan.so')} {find_compiler_library('libstdc++.so')}",
        # The other options skip stack traces, fills and releases for torch's and Python's many allocations.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:max_malloc_fill_size=0"
        ":allocator_release_to_os_interval_ms=-1",
        "THP_MEM_ALLOC_ENABLE": "1",  # ASan maps each large tensor afresh, and page faults dominate the reference
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "2",
        "OMP_WAIT_POLICY": "passive",
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "tests/ops",
        "-qx",
        "--capture=sys",
        "-m",
        "not traced and not huge",
    ]
    command += [f"--sanitized={sanitized_builds}", f"--backends={backend_name}"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-6000:]
