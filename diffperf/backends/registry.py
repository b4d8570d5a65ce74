"""Load the backends, and select one for each family of kernels.

The kernels of a family, such as "rows" or "conv", share their saved state. They are self-tested and disabled together.
"""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from diffperf.backends import self_test
from diffperf.backends.interface import REVISION
from diffperf.backends.native import CpuBackend, CudaBackend
from diffperf.backends.plans import reset_plans
from diffperf.runtime import torch_internals as internals

BACKENDS = ("auto", "reference", "cpu", "triton", "cuda")
OLDEST_FOR_TRITON = (8, 0)

_PREFERENCE = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
_FUSED_ON = ("cuda",)
_REBUILD = "run `pip install -e .` in the diffperf checkout"


class BackendUnavailableError(RuntimeError):
    """A backend that was requested by name cannot run."""


class LoadedBackend(NamedTuple):
    backend: Any
    device_types: tuple[str, ...]
    detail: str


def _import_module(module: str, advice: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendUnavailableError(f"{error}; {advice}") from error


def _import_extension(module: str, advice: str) -> Any:
    extension = _import_module(module, advice)
    if getattr(extension, "revision", 0) != REVISION:
        raise BackendUnavailableError(f"{extension.__file__} is from another version of diffperf; {_REBUILD}")
    return extension


def _load_cpu() -> LoadedBackend:
    advice = f"the C++ kernels are left out without a C++ compiler; get one, then install again or {_REBUILD}"
    extension = _import_extension("diffperf._cpu", advice)
    builds = dict(extension.runnable_builds())
    supported = list(builds)
    selected = os.environ.get("DIFFPERF_CPU_ISA", supported[0])
    if selected not in supported:
        raise BackendUnavailableError(f"DIFFPERF_CPU_ISA is {selected!r}, but this processor runs {supported}")
    return LoadedBackend(CpuBackend(builds[selected]), ("cpu",), f"C++ for {selected}")


@functools.cache
def _check_triton_driver(triton: Any) -> str | None:
    """Triton builds a module of its own when it starts, for which it needs a C compiler and Python's headers."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        cause = self_test.summarize_error(error)
        return f"Triton cannot start; it needs a C compiler and a cache that it can write ({cause})"
    return None


def _load_triton() -> LoadedBackend:
    triton = _import_module("triton", "it comes with torch's GPU builds")
    interpreted = triton.knobs.runtime.interpret
    if not interpreted and not torch.cuda.is_available():
        raise BackendUnavailableError("torch sees no GPU (TRITON_INTERPRET=1 runs Triton on the CPU, slowly)")
    if not interpreted and (problem := _check_triton_driver(triton)):
        raise BackendUnavailableError(problem)
    kernels = _import_module("diffperf.kernels", f"to fix that, {_REBUILD}")
    if interpreted:
        return LoadedBackend(kernels, ("cpu", "cuda"), f"Triton {triton.__version__}, interpreted")
    return LoadedBackend(kernels, ("cuda",), f"Triton {triton.__version__}")


def _load_cuda() -> LoadedBackend:
    advice = "it is built when diffperf is installed with an `nvcc` that supports this GPU (a V100 needs CUDA 12)"
    extension = _import_extension("diffperf._cuda", advice)
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise BackendUnavailableError("torch sees no NVIDIA GPU")
    if problem := extension.problem():
        raise BackendUnavailableError(f"{problem}; reinstall diffperf on this machine")
    return LoadedBackend(CudaBackend(extension.kernels()), ("cuda",), f"CUDA {extension.version}")


LOADERS: dict[str, Callable[[], LoadedBackend]] = {"cpu": _load_cpu, "triton": _load_triton, "cuda": _load_cuda}


@functools.cache
def load_backend(name: str) -> LoadedBackend:
    if reason := internals.get_missing_reason(internals.KERNELS):
        raise BackendUnavailableError(reason)
    return LOADERS[name]()


@functools.cache
def _check_triton_capability(index: int | None) -> str | None:
    capability = torch.cuda.get_device_capability(index)
    if torch.version.hip is None and capability < OLDEST_FOR_TRITON:
        return "Triton supports sm_{}{} and newer, and this GPU is sm_{}{}".format(*OLDEST_FOR_TRITON, *capability)
    return None


def _has_family(backend: Any, family: str) -> bool:
    return hasattr(backend, family) or hasattr(backend, f"{family}_forward")


def get_unavailable_reason(
    name: str, device_type: str, family: str | None = None, index: int | None = None
) -> str | None:
    """Return why the backend cannot run on that device or lacks the family, or None if it is available."""
    try:
        backend, device_types, _ = load_backend(name)
    except BackendUnavailableError as error:
        return str(error)
    if device_type not in device_types:
        return f"it takes tensors on {' or '.join(device_types)}, and these are on {device_type}"
    if family is not None and not _has_family(backend, family):
        return f"it has no {family} kernel; use backend='auto'"
    if name == "triton" and device_types == ("cuda",):
        return _check_triton_capability(index)
    return None


@functools.cache
def get_environment_backend() -> str:
    """Return the backend that DIFFPERF_BACKEND substitutes for `auto`."""
    name = os.environ.get("DIFFPERF_BACKEND") or "auto"
    if name not in BACKENDS:
        raise ValueError(f"DIFFPERF_BACKEND must be one of {BACKENDS}, not {name!r}")
    return name


def _apply_environment_backend(name: str, device_type: str, family: str, index: int | None) -> str:
    """Raise if the backend cannot run. Return "reference" if it has no kernel for this family or device."""
    if name == "reference":
        return name
    try:
        backend, device_types, _ = load_backend(name)
    except BackendUnavailableError as error:
        raise BackendUnavailableError(f"DIFFPERF_BACKEND={name} cannot run: {error}") from error
    if device_type not in device_types or not _has_family(backend, family):
        return "reference"
    if reason := get_unavailable_reason(name, device_type, family, index):
        raise BackendUnavailableError(f"DIFFPERF_BACKEND={name} cannot run: {reason}")
    return name


Family = tuple[str, str]  # The backend's name and the family's.

_passed_self_test: set[Family] = set()
_explicitly_requested: set[Family] = set()
_disabled: tuple[Family, ...] = ()
_warned: set[Any] = set()


def _warn_once(subject: Any, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(message, stacklevel=2)


def _get_self_test_failure(name: str, family: str, device_type: str, index: int | None) -> str | None:
    if name not in self_test.GPU_BACKENDS:
        return None
    if index is None:
        index = torch.cuda.current_device() if device_type == "cuda" else 0
    result = self_test.get_result(name, family, torch.device(device_type, index))
    if result.outcome == "passed":
        _passed_self_test.add((name, family))
        return None
    return f"{'they give wrong results' if result.outcome == 'wrong' else 'they do not run'} here ({result.detail})"


@functools.cache
def _select_automatically(device_type: str, family: str, index: int | None, disabled: tuple[Family, ...]) -> str:
    if get_environment_backend() != "auto":
        return _apply_environment_backend(get_environment_backend(), device_type, family, index)
    names = _PREFERENCE.get(device_type, ())
    selected, missing, failures = "reference", [], {}
    for name in names:
        if reason := get_unavailable_reason(name, device_type, family, index):
            missing.append(f"{name}: {reason}")
        elif reason := _get_self_test_failure(name, family, device_type, index):
            failures[name] = reason
        elif (name, family) not in disabled:
            selected = name
            break
    for name, reason in failures.items():
        other = "plain PyTorch" if selected == "reference" else selected
        _warn_once((name, family), f"diffperf uses {other} instead of its {name} kernels for {family}: {reason}")
    # The last choice has every kernel that exists for its device. If it runs, the user has nothing to fix.
    if selected == "reference" and (not names or get_unavailable_reason(names[-1], device_type, None, index)):
        reasons = " / ".join(missing) or "there are no kernels for this device"
        _warn_once(device_type, f"diffperf falls back to plain PyTorch on {device_type} ({reasons})")
    return selected


def can_disable_backend(name: str, family: str) -> bool:
    """Return whether only `auto` has selected these GPU kernels. A program that named them gets their errors."""
    return (name, family) in _passed_self_test and (name, family) not in _explicitly_requested


def disable_backend(name: str, family: str, error: Exception) -> None:
    """Stop `auto` from selecting a family that passed its self-test and then failed at another shape."""
    global _disabled
    if (name, family) not in _disabled:
        _disabled += ((name, family),)
        reset_plans(enabled=False)  # From now on the choice also depends on saved-tensor hooks: see _resolve_backend.
        _warn_once(
            (name, family), f"diffperf stops using its {name} kernels for {family}: {self_test.summarize_error(error)}"
        )


def reset_selection() -> None:
    """Discard every loaded backend, selection and plan."""
    global _disabled
    _disabled = ()
    reset_plans()
    for cached in (
        load_backend,
        get_environment_backend,
        _select_automatically,
        _check_triton_driver,
        _check_triton_capability,
        self_test.get_result,
    ):
        cached.cache_clear()
    for names in (_passed_self_test, _explicitly_requested, _warned):
        names.clear()


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Return whether torch.export, the ONNX exporter or torch.jit.trace is recording."""
    return torch.compiler.is_exporting() or internals.is_jit_tracing()


@torch.compiler.assume_constant_result
def prefers_compiler(requested: str, device_type: str) -> bool:
    """Return whether torch.compile gets a single-pass op as plain PyTorch, to fuse with its neighbours."""
    return (
        requested == "auto" and device_type in _FUSED_ON and get_environment_backend() == "auto" and not is_exporting()
    )


def resolve_backend(requested: str, device_type: str, family: str, index: int | None = None) -> str:
    """Return the backend that runs the family, on the current device of that type unless `index` is given."""
    return _resolve_backend(requested, device_type, family, index, _disabled)  # Dynamo guards on the last.


# torch.compile calls this for real instead of tracing it, so it may import, warn and wait for a self-test.
@torch.compiler.assume_constant_result
def _resolve_backend(
    requested: str, device_type: str, family: str, index: int | None, disabled: tuple[Family, ...]
) -> str:
    if requested == "auto":
        if disabled and internals.saved_tensor_hooks(True):
            disabled = ()  # Activation checkpointing must save the same tensors when it recomputes a block.
        # An exported program must run where diffperf is not installed.
        return "reference" if is_exporting() else _select_automatically(device_type, family, index, disabled)
    if requested not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {requested!r}")
    if requested != "reference" and (reason := get_unavailable_reason(requested, device_type, family, index)):
        raise BackendUnavailableError(f"backend {requested!r} cannot run: {reason}")
    _explicitly_requested.add((requested, family))
    return requested
