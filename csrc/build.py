"""Builds the extension modules with ninja. Needs pybind11 and a C++17 compiler with OpenMP, but no torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pybind11

SOURCES = Path(__file__).resolve().parent

# No -ffast-math: it would reorder the gap form. These two only drop errno and floating-point traps.
CXX_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"]

# In ascending order, because the linker keeps the first copy of each standard library inline function.
_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": _AVX2, "avx512": _AVX512}


class CompilationUnit(NamedTuple):
    """A source file, the namespace (DIFFPERF_TARGET) that it compiles into, and the compiler command."""

    source: Path
    target: str
    command: Sequence[str]


def get_cxx_command() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def get_cxx_unavailable_reason() -> str | None:
    """Return why no extension can be built, or None. A compiler that is set in CXX is not checked."""
    if "CXX" in os.environ:
        return None
    if not shutil.which("c++"):
        return "there is no C++ compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are missing (Debian has them in python3-dev)"
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "probe.cpp").write_text("#include <omp.h>\nint main() { return omp_get_thread_num(); }\n")
        probe = subprocess.run(["c++", "-std=c++17", "-fopenmp", "probe.cpp"], cwd=directory, capture_output=True)
    return "the C++ compiler lacks C++17 or OpenMP" if probe.returncode else None


def make_module_unit(directory: str, flags: Sequence[str]) -> CompilationUnit:
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    return CompilationUnit(
        SOURCES / directory / "module.cpp", directory, [*get_cxx_command(), *CXX_FLAGS, "-O2", *includes, *flags]
    )


def compile_and_link(
    units: Sequence[CompilationUnit], linker: Sequence[str], output: Path, build_directory: Path
) -> None:
    """Compile the outdated `units` in parallel in `build_directory`, and link them into the library `output`."""

    def escape_path(file: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(file))

    def join_command(arguments: Sequence[str]) -> str:
        return shlex.join(arguments).replace("$", "$$")

    lines = ["rule compile", "  command = $compiler -MD -MF $out.d -c $in -o $out", "  depfile = $out.d"]
    lines += ["  description = $out", "rule link", "  command = $linker -shared $in -o $out"]
    objects = [f"{unit.target}_{unit.source.stem}.o" for unit in units]
    for unit, name in zip(units, objects, strict=True):
        compiler = join_command([*unit.command, f"-I{SOURCES}", f"-DDIFFPERF_TARGET={unit.target}"])
        lines += [f"build {name}: compile {escape_path(unit.source)}", f"  compiler = {compiler}"]
    lines += [f"build module.so: link {' '.join(objects)}", f"  linker = {join_command(linker)}"]

    build_directory.mkdir(parents=True, exist_ok=True)
    (build_directory / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    subprocess.run([sys.executable, "-m", "ninja", "-C", str(build_directory)], check=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)  # overwriting a library would crash a process that has it loaded
    shutil.copy(build_directory / "module.so", output)


def build_cpu(output: Path, build_directory: Path, flags: Sequence[str] = (), module_flags: Sequence[str] = ()) -> None:
    kernels = sorted(set((SOURCES / "cpu").glob("*.cpp")) - {SOURCES / "cpu" / "module.cpp"})
    units = [make_module_unit("cpu", [*flags, *module_flags])]
    for name, features in INSTRUCTION_SETS.items():
        units += [
            CompilationUnit(source, name, [*get_cxx_command(), *CXX_FLAGS, "-fopenmp", *features, *flags])
            for source in kernels
        ]
    # Use torch's OpenMP runtime, since a machine without a compiler may have no other.
    compile_and_link(
        units, [*get_cxx_command(), "-fopenmp", "-Wl,-rpath,$ORIGIN/../torch/lib", *flags], output, build_directory
    )


def find_nvcc() -> str | None:
    """Return the path of nvcc, or None if it is missing or DIFFPERF_CUDA is 0."""
    if os.environ.get("DIFFPERF_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    return (shutil.which("nvcc", path=f"{home}/bin") if home else None) or shutil.which("nvcc")


def _parse_architectures(text: str) -> list[int]:
    return sorted({int(number) for number in re.findall(r"\d+", text.replace(".", ""))})


def _query_architectures(*command: str) -> list[int]:
    """Return the architectures that `command` prints, or [] if it is missing or fails."""
    if not shutil.which(command[0]):
        return []
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return _parse_architectures(result.stdout) if result.returncode == 0 else []


def select_cuda_architectures(nvcc: str) -> list[str]:
    """Return the architectures in DIFFPERF_CUDA_ARCHS ("80 90"), else those of the installed GPUs, else 80.

    A GPU that is newer than nvcc gets the newest architecture that nvcc supports, and runs its PTX. A GPU that is too
    old for nvcc is omitted.
    """
    architectures = _parse_architectures(os.environ.get("DIFFPERF_CUDA_ARCHS", ""))
    if not architectures:
        architectures = _query_architectures("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader") or [80]
        if supported := _query_architectures(nvcc, "--list-gpu-arch"):
            architectures = sorted(
                {max(k for k in supported if k <= gpu) for gpu in architectures if gpu >= supported[0]}
            )
    return [str(architecture) for architecture in architectures]


def find_usable_nvcc() -> str | None:
    """Return `find_nvcc()`, or None if it supports none of the installed GPUs, as with CUDA 13 and a V100."""
    nvcc = find_nvcc()
    if nvcc and not select_cuda_architectures(nvcc):
        print(f"diffperf is built without CUDA kernels: {nvcc} no longer supports this machine's GPU", file=sys.stderr)
        return None
    return nvcc


def make_nvcc_command(nvcc: str, architectures: Sequence[str]) -> list[str]:
    """Return the command that emits SASS for each of `architectures`, and PTX of the newest for later GPUs."""
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in architectures]
    targets.append(f"-gencode=arch=compute_{architectures[-1]},code=compute_{architectures[-1]}")
    return [nvcc, "-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", *targets]


def list_cuda_sources() -> list[Path]:
    return sorted((SOURCES / "cuda").glob("*.cu"))


def build_cuda(nvcc: str, output: Path, build_directory: Path) -> None:
    architectures = select_cuda_architectures(nvcc)
    version_output = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
    version = f"{version_output.partition('release ')[2].partition(',')[0]} for sm_{', sm_'.join(architectures)}"
    units = [CompilationUnit(source, "cuda", make_nvcc_command(nvcc, architectures)) for source in list_cuda_sources()]
    units.append(make_module_unit("cuda", [f'-DDIFFPERF_CUDA_VERSION="{version}"']))
    compile_and_link(units, [nvcc, "--cudart=static", f"-arch=sm_{architectures[0]}"], output, build_directory)


if __name__ == "__main__":  # python -m csrc.build PACKAGE_DIRECTORY builds without setuptools
    package, suffix = Path(sys.argv[1]), sysconfig.get_config_var("EXT_SUFFIX")
    build_cpu(package / f"_cpu{suffix}", Path("build", "cpu"))
    if found_nvcc := find_usable_nvcc():
        build_cuda(found_nvcc, package / f"_cuda{suffix}", Path("build", "cuda"))
