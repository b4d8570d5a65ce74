"""The backends that the op suite is parametrised over."""

import importlib.util
from dataclasses import dataclass

import torch

from diffperf.backends import registry
from diffperf.backends.native import CpuBackend, CudaBackend


@dataclass(frozen=True)
class Backend:
    label: str
    name: str  # the ops' `backend` argument
    device: str = "cpu"
    loaded: registry.LoadedBackend | None = None  # replaces what the registry would load under `name`
    simulated: bool = False  # an interpreter or an emulator
    unavailable_reason: str | None = None

    @property
    def truncates_bfloat16(self):
        return self.name == "triton" and self.simulated


def _list_cpu_backends(extension):
    return [
        Backend(f"cpu-{isa}", "cpu", loaded=registry.LoadedBackend(CpuBackend(kernels), ("cpu",), isa))
        for isa, kernels in extension.runnable_builds()
    ]


def _load_backend(name):
    try:
        on_cpu = "cpu" in registry.load_backend(name).device_types
    except registry.BackendUnavailableError as error:
        return Backend(name, name, unavailable_reason=str(error))
    return Backend(name, name, "cpu" if on_cpu else "cuda", simulated=on_cpu)


def _load_extension(directory, name):
    spec = importlib.util.spec_from_file_location(name, directory / f"{name}.so")
    return importlib.util.module_from_spec(spec)


def list_sanitized_backends(directory):
    cpu, cuda = _load_extension(directory, "_cpu"), _load_extension(directory, "_cuda")
    for module in (cpu, cuda):
        module.__spec__.loader.exec_module(module)
    emulated = registry.LoadedBackend(CudaBackend(cuda.kernels()), ("cpu",), "emulated")
    return [*_list_cpu_backends(cpu), Backend("cuda-emulated", "cuda", loaded=emulated, simulated=True)]


def list_installed_backends():
    from diffperf import _cpu

    reference = Backend("reference", "reference", "cuda" if torch.cuda.is_available() else "cpu")
    return [reference, *_list_cpu_backends(_cpu), _load_backend("triton"), _load_backend("cuda")]
