"""`auto` selects a family of GPU kernels only after its self-test. Triton's interpreter simulates the GPU."""

import shutil
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import diffperf
from diffperf import ops
from diffperf.backends import registry, self_test
from diffperf.backends.self_test import SelfTestResult
from diffperf.doctor import kernel_tests
from tests.ops import cases, interpreter
from tests.ops.backends import Backend
from tests.ops.cases import assert_matches_float64

triton = pytest.importorskip("triton")
kernels = pytest.importorskip("diffperf.kernels")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

AUTO, TRITON, CPU = Backend("auto", "auto"), Backend("triton", "triton"), torch.device("cpu")


@pytest.fixture(autouse=True)
def simulated_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(registry._PREFERENCE, "cpu", ("triton",))
    interpreter.disable_redundant_work(monkeypatch)
    torch.manual_seed(0)
    registry.reset_selection()
    yield
    registry.reset_selection()


@pytest.fixture
def self_tests(monkeypatch):
    """Every self-test passes at once, unless `outcome` is changed. `families` lists them."""
    state = SimpleNamespace(families=[], outcome="passed")

    def run_self_test(backend, family, device):
        state.families.append(family)
        return SelfTestResult(state.outcome, "the cause")

    monkeypatch.setattr(self_test, "run_self_test", run_self_test)
    return state


def inject_launch_failure(monkeypatch, name, successful_calls=0):
    originals = [getattr(kernels, name)] * successful_calls

    def launch(*arguments):
        if originals:
            return originals.pop()(*arguments)
        raise triton.OutOfResources(131072, 101376, "shared memory")

    monkeypatch.setattr(kernels, name, launch)


def test_every_gpu_kernel_has_a_self_test():
    families = tuple(kernel_tests.collect_examples())
    assert [name for name in kernels.__all__ if not name.startswith(families)] == ["scale_derivatives"]  # of the sets


def test_a_result_is_cached_per_family_and_version(self_tests, monkeypatch):
    with warnings.catch_warnings(action="error", category=UserWarning):
        for _ in range(2):
            assert ops.select_backend("cpu") == "triton"
            cases.large_set_mmd(1).call(AUTO)
            registry.reset_selection()
    assert self_tests.families == ["rows", "sets"]
    for count, package in enumerate((torch, triton, diffperf), 3):
        monkeypatch.setattr(package, "__version__", "99")
        registry.reset_selection()
        assert ops.select_backend("cpu") == "triton" and len(self_tests.families) == count


def test_each_gpu_model_has_its_own_cache_entry(monkeypatch):
    def properties(device):
        return SimpleNamespace(name=["RTX 3090", "RTX 3090", "A40"][device.index], major=8, minor=6)

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    first, second, third = (
        self_test._get_cache_path("triton", "rows", torch.device("cuda", index)) for index in range(3)
    )
    assert first == second != third


@pytest.mark.parametrize(("outcome", "why", "count"), [("wrong", "give wrong results", 1), ("broken", "do not run", 2)])
def test_a_failure_warns_once_and_is_cached_only_if_deterministic(self_tests, outcome, why, count):
    self_tests.outcome = outcome
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            for make in (cases.edm_loss, cases.td_loss):
                assert_matches_float64(make(), AUTO)
        line = f"diffperf uses plain PyTorch instead of its triton kernels for rows: they {why} here (the cause)"
        assert [str(warning.message) for warning in caught] == [line]
        registry.reset_selection()
    assert len(self_tests.families) == count


def test_auto_falls_back_to_the_next_backend(self_tests, monkeypatch):
    monkeypatch.setitem(registry._PREFERENCE, "cpu", ("triton", "cpu"))
    self_tests.outcome = "wrong"
    with pytest.warns(UserWarning, match="uses cpu instead of its triton kernels"):
        assert ops.select_backend("cpu") == "cpu"


@pytest.mark.parametrize("damage", ["", '{"outcome": "pas', "[]", '{"outcome": "fine"}'])
def test_a_corrupt_cache_entry_is_ignored(self_tests, tmp_path, damage):
    ops.select_backend("cpu")
    next(tmp_path.rglob("*.json")).write_text(damage)
    registry.reset_selection()
    assert ops.select_backend("cpu") == "triton" and len(self_tests.families) == 2


def test_an_unwritable_cache_is_no_error(self_tests, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))  # which stops even root
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert ops.select_backend("cpu") == "triton"


def test_concurrent_processes_run_one_self_test(monkeypatch):
    self_tests, found = [], []

    def run_slow_self_test(*arguments):
        self_tests.append(time.sleep(0.2))
        return SelfTestResult("passed")

    def request_result():
        found.append(self_test.get_result.__wrapped__("triton", "rows", CPU).outcome)

    monkeypatch.setattr(self_test, "run_self_test", run_slow_self_test)
    threads = [threading.Thread(target=request_result) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == ["passed"] * 4 and len(self_tests) == 1


@pytest.mark.parametrize(
    ("script", "detail"), [("echo oh >&2; kill -SEGV $$", "status -11: oh"), ("exec sleep 9", "timed out after")]
)
def test_a_crash_or_timeout_of_the_self_test_leaves_the_program_running(tmp_path, monkeypatch, script, detail):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(self_test, "TIMEOUT_SECONDS", 0.2 if "sleep" in script else 60)
    with pytest.warns(UserWarning, match=detail):
        assert_matches_float64(cases.edm_loss(), AUTO)


WITH_A_WRONG_KERNEL = """
import torch
from diffperf import ops
from diffperf.backends import registry

registry._PREFERENCE["cpu"] = ("triton",)
x, row = torch.randn(2, 3, 8), torch.zeros(2, 8)
state, truth = torch.get_rng_state(), torch.nn.functional.layer_norm(x, (8,), eps=1e-6)
compiled = torch.compile(ops.layer_norm_modulate, fullgraph=True, backend="eager")
with torch.inference_mode():
    print(compiled(x, row, row).allclose(truth, atol=1e-5), torch.get_rng_state().equal(state))
print(ops.layer_norm_modulate(x, row, row, backend="triton").allclose(truth, atol=1e-5))
"""


@pytest.mark.slow
def test_an_incorrect_kernel_is_detected_from_inside_a_trace(tmp_path):
    package = tmp_path / "diffperf"
    shutil.copytree(Path(diffperf.__file__).parent, package, ignore=shutil.ignore_patterns("kernels", "*.so"))
    shutil.copytree(kernels.__path__[0], package / "kernels")
    self_test.store_result("triton", "layer_norm", CPU, SelfTestResult("passed"))  # which was earned by other kernels
    source = package / "kernels" / "common.py"
    text = source.read_text(encoding="utf-8")
    source.write_text(text.replace("tl.store(pointer, value.", "tl.store(pointer, (value * 1.001)."), encoding="utf-8")
    result = subprocess.run([sys.executable, "-c", WITH_A_WRONG_KERNEL], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.split() == ["True", "True", "False"], result.stderr
    assert "instead of its triton kernels for layer_norm: they give wrong results here" in result.stderr


@pytest.mark.parametrize(
    ("make", "name", "family", "successful_calls"),
    [
        (cases.td_loss, "rows", "rows", 0),
        (cases.td_loss, "rows", "rows", 1),  # its backward pass writes in place
        (cases.imm_loss, "mmd_forward", "mmd", 0),
        (cases.imm_loss, "mmd_backward", "mmd", 0),
        (cases.large_set_mmd, "sets", "sets", 0),
        (cases.group_norm_silu, "group_norm", "group_norm", 0),
        (cases.group_norm_silu, "group_norm", "group_norm", 1),
        (cases.gated_layer_norm_modulate, "layer_norm_forward", "layer_norm", 0),
        (cases.gated_layer_norm_modulate, "layer_norm_backward", "layer_norm", 0),
    ],
)
def test_a_failed_launch_is_completed_on_the_cpu(self_tests, monkeypatch, make, name, family, successful_calls):
    inject_launch_failure(monkeypatch, name, successful_calls)
    with pytest.warns(UserWarning, match="stops using its triton kernels .*shared memory") as caught:
        assert_matches_float64(make(), AUTO)
    assert [warning.category for warning in caught].count(UserWarning) == 1  # Triton 3.6 has warnings of its own
    assert registry.resolve_backend("auto", "cpu", family) == "reference"


def test_a_launch_may_fail_inside_a_checkpoint(self_tests, monkeypatch):
    inject_launch_failure(monkeypatch, "group_norm")
    case = cases.group_norm()
    checkpointed = cases.replace(case, op=lambda **arguments: checkpoint(case.op, **arguments, use_reentrant=False))
    with pytest.warns(UserWarning, match="stops using"):
        assert_matches_float64(checkpointed, AUTO)


@pytest.mark.slow
def test_a_compiled_program_chooses_again_when_a_launch_fails(self_tests, monkeypatch):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph.code)
        return graph

    inject_launch_failure(monkeypatch, "layer_norm_forward")
    x, row = torch.randn(2, 3, 8), torch.zeros(2, 8)
    compiled = torch.compile(lambda x: ops.layer_norm_modulate(x, row, row), fullgraph=True, backend=record_graph)
    with pytest.warns(UserWarning, match="stops using"):
        for _ in range(3):
            torch.testing.assert_close(compiled(x), torch.nn.functional.layer_norm(x, (8,), eps=1e-6))
    assert ["ops.diffperf" in code for code in graphs] == [True, False]


def test_an_explicit_backend_has_no_self_test_and_raises(self_tests, monkeypatch):
    inject_launch_failure(monkeypatch, "rows")
    for count in range(2):
        with pytest.raises(triton.OutOfResources):
            cases.edm_loss().call(TRITON)
        assert len(self_tests.families) == count
        assert ops.select_backend("cpu") == "triton"


def test_out_of_memory_errors_propagate(self_tests, monkeypatch):
    def launch(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(kernels, "rows", launch)
    with pytest.raises(torch.OutOfMemoryError):
        cases.edm_loss().call(AUTO)
    assert ops.select_backend("cpu") == "triton"


@pytest.fixture
def gpu(monkeypatch):
    """What the registry asks of a GPU. Triton starts with a function of the test's."""

    def mock_gpu(capability, start=lambda: None):
        driver = SimpleNamespace(active=SimpleNamespace(get_current_target=start))
        monkeypatch.setattr(triton.runtime, "driver", driver)
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(self_test, "_list_cache_keys", lambda *_: [])
        losses_only = registry.LoadedBackend(SimpleNamespace(rows=None, mmd_forward=None), ("cuda",), "")
        monkeypatch.setitem(registry.LOADERS, "cuda", lambda: losses_only)

    return mock_gpu


def raise_missing_compiler():
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([(7, 5)], "sm_80 and newer, and this GPU is sm_75"),
        ([(8, 9), raise_missing_compiler], "Failed to find C compiler"),
    ],
)
def test_where_triton_cannot_run_auto_takes_cuda_or_plain_pytorch(self_tests, gpu, arguments, reason):
    gpu(*arguments)
    with pytest.warns(UserWarning, match=reason) as caught:
        chosen = [registry.resolve_backend("auto", "cuda", name) for name in ("rows", "group_norm", "sets")]
    assert chosen == ["cuda", "reference", "reference"] and len(caught) == 1 and self_tests.families == ["rows"]
    with pytest.raises(RuntimeError, match=reason):
        registry.resolve_backend("triton", "cuda", "rows")


def test_a_newer_gpu_gets_cuda_and_triton(self_tests, gpu):
    gpu((12, 0))
    assert [registry.resolve_backend("auto", "cuda", name) for name in ("rows", "group_norm")] == ["cuda", "triton"]


@pytest.mark.parametrize(
    ("name", "rows", "conv"),
    [("reference", "reference", "reference"), ("cpu", "cpu", "cpu"), ("triton", "triton", "reference")],
)
def test_the_environment_variable_replaces_auto(self_tests, monkeypatch, name, rows, conv):
    monkeypatch.setenv("DIFFPERF_BACKEND", name)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert [registry.resolve_backend("auto", "cpu", kernel) for kernel in ("rows", "conv")] == [rows, conv]
    assert ops.select_backend("cpu", "cpu") == "cpu" and not self_tests.families


@pytest.mark.parametrize(
    ("name", "error"), [("cuda", RuntimeError), ("fast", ValueError), ("triton", triton.OutOfResources)]
)
def test_an_unusable_environment_backend_raises(monkeypatch, name, error):
    monkeypatch.setenv("DIFFPERF_BACKEND", name)
    inject_launch_failure(monkeypatch, "rows")
    with pytest.raises(error, match="shared memory" if name == "triton" else "DIFFPERF_BACKEND"):
        cases.edm_loss().call(AUTO)
