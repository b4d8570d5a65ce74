"""The package as users install it: a wheel built from the sdist, away from the checkout and from torch."""

import os
import shlex
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from csrc import build

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packaging")]  # one worker builds the wheel once

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("packaging")
    (directory / "torch.py").write_text("raise ImportError('the build must not need torch')")
    # The installation under test is optimised already, and optimising is most of a build's time.
    unoptimised = shlex.join(["sh", "-c", 'exec "$@" -O0', "sh", *build.get_cxx_command()])
    environment = os.environ | {"DIFFPERF_CUDA": "0", "PYTHONPATH": str(directory), "CXX": unoptimised}
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", str(directory), str(ROOT)]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    (wheel,) = directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    return directory / "site"


def test_wheel_contains_exactly_the_package_modules(wheel_directory):
    def list_modules(directory):
        return {path.relative_to(directory) for path in directory.rglob("*.py")}

    kernels = {"kernels" / path for path in list_modules(ROOT / "kernels" / "src")}
    assert list_modules(wheel_directory / "diffperf") == list_modules(ROOT / "diffperf") | kernels
    assert {path.name for path in wheel_directory.iterdir() if path.suffix != ".dist-info"} == {"diffperf"}


def test_extension_does_not_link_torch(wheel_directory):
    (extension,) = (wheel_directory / "diffperf").glob("_cpu*")
    assert b"libtorch" not in extension.read_bytes()
    assert b"libc10" not in extension.read_bytes()


def test_install_without_compiler_trains_and_warns(tmp_path, wheel_directory):
    with tarfile.open(next(wheel_directory.parent.glob("*.tar.gz"))) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    environment |= {"PATH": str(tmp_path), "PYTHONPATH": str(tmp_path / "site")}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "check": True}
        return subprocess.run(command, cwd=tmp_path, env=environment, **options).stdout

    built = run("-m", "build", "--no-isolation", "--wheel", "--outdir", tmp_path, *(tmp_path / "source").iterdir())
    assert "without its C++ and CUDA kernels: there is no C++ compiler" in built
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as archive:
        archive.extractall(tmp_path / "site")
    # An editable installation would supply its own extension to a package that has none.
    script = """
import runpy, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in finder.__module__]
runpy.run_module("diffperf.train", run_name="__main__")
"""
    trained = run("-c", script, "--steps", 2, "--device", "cpu", "--out", "run")
    assert "the C++ kernels are left out" in trained
    assert (tmp_path / "run" / "samples.png").exists()


def test_training_uses_the_wheel_extension(wheel_directory, tmp_path):
    script = f"""
import runpy, diffperf._cpu
assert diffperf._cpu.__file__.startswith({str(wheel_directory)!r})
runpy.run_module("diffperf.train", run_name="__main__")
"""
    command = [sys.executable, "-c", script, "--fused", "--steps", "3", "--device", "cpu", "--out", "run"]
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(wheel_directory)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "backend: cpu" in (result.stdout + result.stderr).lower()
    assert (tmp_path / "run" / "samples.png").exists()
