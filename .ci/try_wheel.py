"""What `make wheel` asks of an installed wheel, on a machine that seems to have no compiler."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

assert not any(map(shutil.which, ("cc", "c++", "gcc", "g++", "clang", "nvcc"))), "a compiler is on the path"

# Before torch, which is the order in which a second OpenMP could slip in.
extension = importlib.import_module("diffperf._cpu")
torch = importlib.import_module("torch")
assert Path(extension.__file__).is_relative_to(sys.prefix), extension.__file__
runtimes = {
    line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libgomp" in line
}
assert runtimes == {str(Path(torch.__file__).resolve().parent / "lib" / "libgomp.so.1")}, runtimes

if os.environ.get("DIFFPERF_CUDA") != "0":
    assert importlib.util.find_spec("diffperf._cuda"), "no nvcc was found; DIFFPERF_CUDA=0 makes a wheel without CUDA"
    print("CUDA", importlib.import_module("diffperf._cuda").version, flush=True)

subprocess.run([sys.executable, "-m", "diffperf.doctor"], check=True)
train = [sys.executable, "-m", "diffperf.train", "--steps", "3", "--device", "cpu", "--out", "run"]
subprocess.run(train, env=os.environ | {"DIFFPERF_BACKEND": "cpu"}, check=True)
