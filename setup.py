"""The extension build. All other metadata is in pyproject.toml."""

import runpy
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

builder = runpy.run_path(str(Path(__file__).parent / "csrc" / "build.py"))
no_cxx = builder["get_cxx_unavailable_reason"]()
nvcc = None if no_cxx else builder["find_usable_nvcc"]()

CPU_FAILED = "diffperf's C++ kernels did not build. They need a C++17 compiler with OpenMP; CXX selects one."
CUDA_FAILED = (
    f"diffperf's CUDA kernels did not build with {nvcc}; the compiler's messages are above. To install without"
    " them, set DIFFPERF_CUDA=0 and run the same command again. GPUs then use the Triton kernels."
)


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output, work = Path(self.get_ext_fullpath(extension.name)), Path(self.build_temp) / extension.name
        is_cuda = extension.name == "diffperf._cuda"
        try:
            if is_cuda:
                builder["build_cuda"](nvcc, output, work)
            else:
                builder["build_cpu"](output, work)
        except subprocess.CalledProcessError as error:
            raise CompileError(CUDA_FAILED if is_cuda else CPU_FAILED) from error


if no_cxx:
    print(f"diffperf is built without its C++ and CUDA kernels: {no_cxx}", file=sys.stderr)
modules = [] if no_cxx else ["diffperf._cpu", "diffperf._cuda"] if nvcc else ["diffperf._cpu"]
setup(ext_modules=[Extension(name, sources=[]) for name in modules], cmdclass={"build_ext": NinjaBuild})
