"""Sizes past the limits of 16-bit grids and 32-bit offsets, and memory."""

import pytest
import torch

from benchmarks.meters import measure_peak_bytes
from diffperf import _cpu, ops
from tests.ops import cases
from tests.ops.cases import assert_close, assert_matches_float64, parametrize_ops

pytestmark = [pytest.mark.large, pytest.mark.heavy]


@parametrize_ops(
    cases.grouped_mmd,
    cases.imm_loss,
    cases.td_loss,
    cases.edm_input,
    cases.group_norm_silu,
    cases.layer_norm_modulate,
)
def test_70000_groups(backend, make):
    assert_matches_float64(make(70_000, (4, 4)), backend)


@parametrize_ops(cases.grouped_mmd, cases.imm_loss, cases.td_loss, cases.edm_output)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_training_sizes(backend, make, dtype):
    assert_matches_float64(make(300, (3, 32, 32)).map_data(lambda data: data.to(dtype)), backend)


def test_thousands_of_points(backend):
    assert_matches_float64(cases.grouped_mmd(1, (8,), 1500, 1100), backend)


@pytest.mark.parametrize(
    ("make", "shape", "max_overhead"),
    [
        (cases.grouped_mmd, (64, (3072,)), 0.02),
        (cases.imm_loss, (64, (3072,)), 0.03),
        (cases.td_loss, (64, (3072,)), 0.02),
        (
            cases.grouped_mmd,
            (1, (8,), 4096),
            16,
        ),  # float64 copies; one M × M matrix would be 256 times the gradients
    ],
)
def test_peak_memory_is_close_to_gradient_size(backend, make, shape, max_overhead):
    case = make(*shape)
    arguments = case.arguments(backend.device)
    gradient_bytes = sum(arguments[name].nbytes for name in case.wrt)

    def call():
        cases.compute_gradients(case, arguments, case.call(backend, arguments))

    assert (
        gradient_bytes <= measure_peak_bytes(call, torch.device(backend.device)) <= (1 + max_overhead) * gradient_bytes
    )


def _run_imm(x, backend):
    t = torch.full((len(x) // 4,), 0.6, dtype=torch.float64, device=x.device)
    fixed = x.detach()
    return ops.imm_loss(x, fixed, fixed, fixed, t, t - 0.1, t / 3, backend=backend)


def _run_group_norm(x, backend):
    return ops.group_norm_silu(x.unflatten(1, (-1, 64)).mT, 8, None, None, backend=backend).mT.flatten(1)


def _run_layer_norm(x, backend):
    ramp = (torch.arange(1024, device=x.device) % 8 / 8).to(x).expand(len(x), -1)
    return ops.layer_norm_modulate(x.unflatten(1, (-1, 1024)), ramp, ramp, backend=backend).flatten(1)


@pytest.mark.huge
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize(
    "op",
    [
        pytest.param(_run_imm, id="mmd"),
        pytest.param(lambda x, backend: ops.edm_output(x, x.detach(), 0.7, backend=backend), id="rows"),
        pytest.param(_run_group_norm, id="group_norm", marks=pytest.mark.norm),
        pytest.param(_run_layer_norm, id="layer_norm", marks=pytest.mark.norm),
    ],
)
def test_more_than_2_to_the_31_elements(backend, op):
    if backend.name == "cpu" and backend.loaded.detail != _cpu.runnable_builds()[0][0]:
        pytest.skip("every instruction set has the same offsets")
    pattern = torch.randn(4, 2**16, device=backend.device).bfloat16()
    x = pattern.repeat(2**13 + 1, 1)
    x[-4:] = last = torch.randn_like(pattern)

    def run_last_group(x, backend_name):
        output = op(x.requires_grad_(), backend_name)
        grad_outputs = x.detach() if output.ndim == 2 else torch.ones_like(output)
        last_output = output[-4 if output.ndim == 2 else -1 :].clone()
        output.untyped_storage().resize_(0)  # no backward pass reads it, and it is a third of the memory
        return last_output, torch.autograd.grad(output, x, grad_outputs)[0][-4:]

    for actual, expected in zip(
        run_last_group(x, backend.name), run_last_group(last.cpu().double(), "reference"), strict=True
    ):
        assert_close(actual, expected, 1e-4, backend)
