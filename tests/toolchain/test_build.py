"""Tests of the build's selection of nvcc and CUDA architectures."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def build_with_stubs(directory, **programs):
    """Run the build with `programs` as shell-script stubs of its tools. Each C++ object is an empty file."""
    (directory / "bin").mkdir()
    for name, script in (programs | {"compiler": 'for last; do :; done\ntouch "$last"'}).items():
        program = directory / "bin" / name.replace("_", "-")
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    environment = os.environ | {
        "CUDA_HOME": str(directory),
        "CXX": "compiler",
        "PATH": f"{directory}/bin:{os.environ['PATH']}",
    }
    environment |= {"DIFFPERF_CUDA": "1", "DIFFPERF_CUDA_ARCHS": ""}
    command = [sys.executable, "setup.py", "build_ext", "-b", str(directory / "lib"), "-t", str(directory / "temp")]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


def test_cuda_build_error_suggests_disabling_cuda(tmp_path):
    result = build_with_stubs(tmp_path, nvcc="exit 1")
    assert result.returncode != 0
    assert "set DIFFPERF_CUDA=0" in result.stderr


NVCC_13 = """case "$1" in
--list-gpu-arch) echo compute_75 compute_80 compute_90 compute_100;;
--version) echo release 13.0,;;
*) for last; do :; done; touch "$last";;
esac"""


def test_v100_with_cuda_13_builds_without_cuda_and_warns(tmp_path):
    result = build_with_stubs(tmp_path, nvcc=NVCC_13, nvidia_smi="echo 7.0")
    assert result.returncode == 0
    assert "built without CUDA kernels" in result.stderr
    assert [path.name.partition(".")[0] for path in (tmp_path / "lib").rglob("*.so")] == ["_cpu"]


def test_gpus_get_nearest_supported_architecture(tmp_path):
    assert build_with_stubs(tmp_path, nvcc=NVCC_13, nvidia_smi="echo 7.0 8.0 12.0").returncode == 0
    assert "13.0 for sm_80, sm_100" in (tmp_path / "temp" / "diffperf._cuda" / "build.ninja").read_text()
