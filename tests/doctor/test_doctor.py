import sys

import pytest

from diffperf.backends import registry
from diffperf.backends.native import CpuBackend
from diffperf.doctor import __main__ as doctor
from tests.ops import interpreter


@pytest.fixture(autouse=True)
def isolate_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def run_doctor(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["doctor"])
    with pytest.raises(SystemExit) as stop:
        doctor.main()
    return stop.value.code, capsys.readouterr().out


@pytest.mark.slow
def test_every_backend_is_checked_or_explained(monkeypatch, capsys, tmp_path):
    if registry.get_unavailable_reason("triton", "cpu") is None:
        interpreter.disable_redundant_work(monkeypatch)
    code, text = run_doctor(monkeypatch, capsys)
    assert code == 0
    assert "cpu: C++ for " in text
    assert "auto on cpu: cpu for rows, mmd, sets, group_norm, layer_norm, attention, conv" in text
    assert text.count("ok     conv ") == 3 and "norm_conv" in text
    assert "ok     attention  attention:" in text
    has_triton = "triton: unavailable" not in text
    assert text.count("_with_tangent") == 4 * (1 + has_triton)
    assert len(list(tmp_path.rglob("triton-*.json"))) == 7 * has_triton
    assert "cuda: CUDA" in text or "cuda: unavailable: " in text


def test_a_wrong_kernel_is_reported(monkeypatch, capsys):
    forward = CpuBackend.mmd_forward

    def compute_inexact_mmd(self, shape, data, coefficients, options, state, loss, terms):
        forward(self, shape, data, coefficients, options, state, loss, terms)
        loss *= 1.0001

    backend = registry.load_backend("cpu").backend

    def compute_inexact_tangent(*arguments):
        backend.kernels.group_norm_tangent(*arguments)
        arguments[-1].mul_(1.00005)

    monkeypatch.setattr(backend, "group_norm_tangent", compute_inexact_tangent)
    monkeypatch.setattr(CpuBackend, "mmd_forward", compute_inexact_mmd)
    monkeypatch.setattr(registry, "LOADERS", {"cpu": registry.LOADERS["cpu"]})
    code, text = run_doctor(monkeypatch, capsys)
    assert code == 1
    assert "FAILED mmd        imm_loss" in text
    assert "FAILED group_norm group_norm_with_tangent" in text
    assert "ok     rows       td_loss" in text
