"""Error messages name the invalid argument, or the reason why a backend is unavailable."""

import subprocess
import sys
import warnings

import pytest
import torch

from diffperf import ops
from diffperf.backends import registry
from tests.ops import cases
from tests.ops.backends import Backend
from tests.ops.cases import every_op

AUTO = Backend("auto", "auto")


def assert_rejected(case, name, value):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        case.op(**case.arguments() | {name: value})


@every_op
def test_invalid_tensor_error_names_argument(make):
    case = make()
    tensors = {name: value for name, value in case.arguments().items() if isinstance(value, torch.Tensor)}
    for position, (name, value) in enumerate(tensors.items()):
        assert_rejected(case, name, value.detach().int())
        assert_rejected(case, name, value.tolist())
        if position > 0:  # the first tensor sets the shape and the device
            assert_rejected(case, name, value.to("meta"))
            assert_rejected(case, name, torch.cat([value, value, value[:1]]))


@cases.parametrize_ops(*cases.LOSSES, *cases.MAPS)
def test_rejects_coefficient_that_requires_grad(make):
    case = make()
    for name, value in case.others.items():
        assert_rejected(case, name, value.clone().requires_grad_())


BAD_OPTIONS = {
    cases.grouped_mmd: [
        ("kernel", "gauss"),
        ("c", 0),
        ("eps", -1),
        ("x", torch.ones(3, 0, 3, 4, 5)),
        ("x", torch.ones(3)),
    ],
    cases.imm_loss: [
        ("schedule", "linear"),
        ("parameterization", "edm"),
        ("bandwidth", 0),
        ("sigma_data", float("nan")),
        ("a", "1"),
        ("b", torch.tensor(4.0)),
        ("t", torch.rand(3)),
    ],
    cases.edm_input: [("dtype", torch.int8), ("sigma", torch.ones(1, 3)), ("sigma", "1")],
    cases.td_loss: [
        ("weighting", "equal"),
        ("coupling", "none"),
        ("span", -1),
        ("stride", 0),
        ("lam", -0.1),
        ("steps", 1),
        ("steps", 18.5),
        ("sigma_min", 100),
        ("rho", 0),
    ],
    cases.group_norm_silu: [("groups", 4), ("groups", 0), ("dropout", 1.5), ("eps", -1)],
    cases.layer_norm_modulate: [
        ("x", torch.ones(3, 12)),
        ("x", torch.ones(3, 1, 70_000)),
        ("backend", "gpu"),
    ],
}


@pytest.mark.parametrize(
    ("make", "name", "value"), [(make, *bad) for make, bads in BAD_OPTIONS.items() for bad in bads]
)
def test_invalid_option_error_names_argument(make, name, value):
    assert_rejected(make(), name, value)


def test_rejects_incompatible_options():
    assert_rejected(cases.imm_loss().with_options(schedule="cosine"), "parameterization", "euler_fm")
    assert_rejected(cases.grouped_mmd(m=1), "unbiased", True)
    with pytest.raises(ValueError, match="t has 3 groups, which do not divide the 11 samples"):
        cases.imm_loss().map_data(lambda data: data[:11]).call(AUTO)


def test_unavailable_backend_error_gives_reason():
    with pytest.raises(RuntimeError, match=r"backend 'cuda' cannot run: .*(nvcc|no NVIDIA GPU|these are on cpu)"):
        cases.edm_loss().call(Backend("cuda", "cuda"))


@pytest.fixture
def without_the_extension(monkeypatch):
    registry.reset_selection()
    monkeypatch.setitem(sys.modules, "diffperf._cpu", None)
    yield
    registry.reset_selection()


def test_auto_warns_once_when_it_falls_back(without_the_extension):
    with pytest.warns(UserWarning, match="plain PyTorch on cpu.*pip install -e") as caught:
        for make in (cases.edm_loss, cases.imm_loss, cases.group_norm_silu):
            cases.assert_matches_float64(make(), AUTO)
    assert len(caught) == 1
    assert ops.select_backend("cpu") == "reference"


def test_rejects_extension_with_other_revision(monkeypatch):
    monkeypatch.delattr("diffperf._cpu.revision")
    with pytest.raises(RuntimeError, match=r"another version.*pip install -e"):
        registry.LOADERS["cpu"]()


def test_float64_does_not_warn():
    with warnings.catch_warnings(action="error"):
        assert cases.td_loss().map_data(torch.Tensor.double).call(AUTO)[0].dtype == torch.float64


def test_environment_selects_instruction_set(monkeypatch):
    from diffperf import _cpu

    slowest = _cpu.runnable_builds()[-1][0]
    monkeypatch.setenv("DIFFPERF_CPU_ISA", slowest)
    assert registry.LOADERS["cpu"]().detail == f"C++ for {slowest}"
    monkeypatch.setenv("DIFFPERF_CPU_ISA", "sve9")
    with pytest.raises(RuntimeError, match="DIFFPERF_CPU_ISA is 'sve9'"):
        registry.LOADERS["cpu"]()


@every_op
def test_result_is_thread_count_invariant(make):
    case = make(1, (64, 1100))
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(cases.run_case(case, AUTO))
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.traced
def test_importing_the_ops_loads_no_trainer_and_sets_no_flag():
    script = """
import sys, torch
flags = lambda: (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.get_num_threads())
before = flags()
import diffperf.ops
assert flags() == before
trainer = {"diffperf.training", "diffperf.networks", "tyro", "rich", "sklearn", "matplotlib", "safetensors"}
print(*trainer & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
