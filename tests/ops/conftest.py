import functools
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from diffperf.backends import registry
from tests.ops import backends, interpreter

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@functools.cache
def _select_backends(config):
    directory, requested = config.getoption("--sanitized"), config.getoption("--backends")
    found = backends.list_sanitized_backends(directory) if directory else backends.list_installed_backends()
    return [b for b in found if not requested or {b.name, b.label} & set(requested.split(","))]


@pytest.hookimpl(trylast=True)  # the backends of one case run in a row, and share its float64 result
def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _select_backends(metafunc.config), ids=lambda b: b.label, indirect=True)


def _get_backend(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _is_slow(item):
    """Each op keeps one quick test on the interpreter, one under torch.compile and one under torch.export."""
    backend, name = _get_backend(item), item.originalname
    if item.get_closest_marker("traced"):
        compiles = name == "test_traces_with_no_graph_break" and backend.name == "cpu"
        exports = name == "test_exported_program_contains_only_torch_ops" and not item.callspec.params["strict"]
        return not (compiles or exports)
    if backend is not None and backend.simulated:
        return name != "test_matches_float64"
    return item.get_closest_marker("heavy") is not None


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    def is_redundant(item):
        backend = _get_backend(item)
        if backend is None:
            return config.getoption("--sanitized")  # it would run the ordinary build once more
        missing_families = {"cuda": ("norm", "conv"), "triton": ("conv",)}.get(backend.name, ())
        lacks_family = backend.name == "cuda" and item.path.stem in ("test_attention", "test_muon")
        return lacks_family or any(map(item.get_closest_marker, missing_families))

    op_items = {item for item in items if item.path.parent == Path(__file__).parent}
    for item in filter(_is_slow, op_items):
        item.add_marker(pytest.mark.slow)
    items[:] = [item for item in items if not (item in op_items and is_redundant(item))]


@pytest.fixture
def backend(request, monkeypatch):
    chosen = request.param
    if chosen.unavailable_reason:
        (pytest.fail if request.config.getoption("--backends") else pytest.skip)(chosen.unavailable_reason)
    if request.node.get_closest_marker("large") and (chosen.simulated or chosen.name == "reference"):
        pytest.skip("too large for this backend")
    sanitized = request.config.getoption("--sanitized")
    if sanitized and request.node.get_closest_marker("heavy") and chosen is not _select_backends(request.config)[0]:
        pytest.skip("under the sanitizers, one instruction set is enough for its offsets")
    if chosen.name == "triton" and chosen.simulated:
        interpreter.disable_redundant_work(monkeypatch)
    if chosen.loaded:
        load = registry.load_backend
        monkeypatch.setattr(registry, "load_backend", lambda name: chosen.loaded if name == chosen.name else load(name))
    return chosen


@pytest.fixture(autouse=True)
def poisoned_allocations(request, monkeypatch):
    """Fill new buffers with NaN, so that an element that a kernel does not write fails the test."""

    def wrap_allocator(allocate):
        def allocate_poisoned(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if type(tensor) is torch.Tensor and tensor.is_floating_point() else tensor

        return allocate_poisoned

    torch.manual_seed(0)
    if request.node.get_closest_marker("traced"):  # torch.compile would trace the patched functions
        torch.compiler.reset()
        return
    for owner, name in [(torch, "empty_like"), (torch, "empty_strided"), (torch.Tensor, "new_empty")]:
        monkeypatch.setattr(owner, name, wrap_allocator(getattr(owner, name)))


@pytest.fixture(autouse=True)
def force_conv_kernel(monkeypatch):
    """Disable the fallback of `auto` to torch's convolution, which would otherwise take most of the small cases."""
    monkeypatch.setattr("diffperf.ops.conv.is_torch_faster", lambda *arguments: False)
