"""Compile-only checks of the GPU kernels, which need no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from csrc import build
from tests.toolchain import ptx

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def list_triton_kernels():
    """Every jitted function whose name ends in `_kernel`, except the device function that evaluates the MMD's."""
    return {
        f"diffperf.kernels.{source.stem}.{name}"
        for source in (ROOT / "kernels" / "src").glob("*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", source.read_text(encoding="utf-8"), re.MULTILINE)
    } - {"diffperf.kernels.mmd_math.evaluate_kernel"}


# The shared memory that a block may have. Consumer GPUs that run sm_80's code have less than an A100.
SHARED_KIB = {80: 99, 86: 99, 89: 99, 90: 227, 120: 99, "gfx942": 64}


def check_triton(reports, arch):
    assert {report["kernel"] for report in reports} == list_triton_kernels()
    assert not [report for report in reports if report["shared_bytes"] > 1024 * SHARED_KIB[arch]]
    assert all(report["binary_bytes"] > 0 and report["fuses"] is not None for report in reports)
    # Unless annotated, a Python float becomes float32. Only the layers, which compute in float32, may have any.
    in_float64 = [report for report in reports if not re.search("_norm|attention", report["kernel"])]
    assert not [report for report in in_float64 if report["float32_scalars"]]
    assert not [report for report in reports if report["rounded_constants"]]
    if arch == "gfx942":
        return
    streaming = {name for name in list_triton_kernels() if "finish" not in name and "sets" not in name}
    assert {report["kernel"] for report in reports if report["loads_16_bytes"]} >= streaming
    for report in reports:
        # The MMD's backward pass loops over pairs, not over D, and converts each pair's coefficients.
        if report["kernel"] in streaming and "mmd_backward" not in report["kernel"] and not report["exact"]:
            assert not any(report["float64_in_loops"]), report
        if "rows.map" in report["kernel"]:  # it has no loop
            assert report["float64"] <= 4, report
        if "rows.loss" in report["kernel"]:
            assert report["fusable"] == 0, report
    assert any(report["float64_in_loops"] == [0] for report in reports if "rows.loss" in report["kernel"])


@pytest.mark.parametrize("targets", ["sm_80", "sm_90", "gfx942", "sm_89 sm_120", "sm_86"])
def test_every_triton_kernel_compiles(targets, request):
    """Consumer GPUs compile one configuration per kernel, unless `--all-gpus` is given."""
    pytest.importorskip("triton")
    targets, all_gpus = targets.split(), request.config.getoption("--all-gpus")
    if targets == ["sm_86"] and not all_gpus:
        pytest.skip("needs --all-gpus, as Triton writes the same PTX for it as for sm_89")
    extent = ["--widest"] if all_gpus else ["--once"] * (len(targets) > 1)
    command = [sys.executable, "-m", "tests.toolchain.compile_triton", *targets, *extent]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    output = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    reports = [json.loads(line) for line in output.splitlines()]
    for target in targets:
        arch = int(target[3:]) if target.startswith("sm_") else target
        check_triton([report for report in reports if report["arch"] == arch], arch)


LOOP = """
$L__BB0_1:
    ld.global.nc.v4.u32 {%r1, %r2, %r3, %r4}, [%rd1];
    @%p1 bra $L__BB0_3;
$L__BB0_2:
    @%p2 bra $L__BB0_1;
    add.f64 %fd1, %fd1, %fd2;
    ret;
$L__BB0_3:
    cvt.f64.f32 %fd2, %f1;
    cvt.rn.f32.f64 %f1, %fd2;
    mov.f64 %fd3, %fd2;
    bra.uni $L__BB0_2;
"""


def test_float64_count_includes_out_of_line_loop_blocks():
    assert ptx.count_float64_instructions(LOOP) == 3
    assert ptx.count_float64_in_loops(LOOP) == [2]


def is_multi_tile_kernel(kernel):
    """Whether the second template argument of this mangled name, OneTile, is false."""
    return re.search(r"(sums|finish|backward)_kernelILb[01]ELb0E", kernel) is not None


@pytest.mark.parametrize("architecture", ["75", "80", "86", "89", "90", "100", "120"])
def test_cuda_has_no_spills_at_4_particles_and_no_float64_in_its_loops(architecture, tmp_path, request):
    if architecture not in ("80", "90", "100") and not request.config.getoption("--all-gpus"):
        pytest.skip("needs --all-gpus")
    nvcc = build.find_nvcc()
    if nvcc is None:
        pytest.skip("needs nvcc")
    spilled = {}
    for source in build.list_cuda_sources():
        command = [
            nvcc,
            "-std=c++17",
            "-O3",
            f"-arch=sm_{architecture}",
            "-cubin",
            "-Xptxas=-v",
            f"-I{build.SOURCES}",
        ]
        command += ["-DDIFFPERF_TARGET=cuda", str(source), "-o", str(tmp_path / "kernels.cubin")]
        command += ["--keep", f"--keep-dir={tmp_path}"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        found = re.findall(r"Function properties for (\w+_kernel\w+)\s+.* (\d+) bytes spill stores", log)
        assert found, log
        spilled |= {kernel: int(size) for kernel, size in found if not is_multi_tile_kernel(kernel)}
    assert any("sums_kernelILb1ELb1E" in kernel for kernel in spilled)
    assert not {kernel: size for kernel, size in spilled.items() if size}
    bodies = ptx.split_kernels("".join(path.read_text() for path in tmp_path.glob("*.ptx")))
    # Only the direct float64 path of the MMD loads one element at a time. The row programs have no such path.
    rows = [
        ptx.count_float64_in_loops(body, r"ld\.global\.nc") for name, body in bodies.items() if "rows_kernel" in name
    ]
    sums = [
        count for name, body in bodies.items() if "sums_kernel" in name for count in ptx.count_float64_in_loops(body)
    ]
    assert rows and all(counts and not any(counts) for counts in rows)
    assert sums and not any(sums)
