"""The plan cache: a repeated call skips the planning, and no plan outlives what it was planned for."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from diffperf import ops
from diffperf.backends import plans, registry
from tests.ops.backends import Backend
from tests.ops.cases import compute_gradients, every_op, run_case

AUTO = Backend("auto", "auto")


def run_both_passes(case):
    arguments = case.arguments()
    compute_gradients(case, arguments, case.call(AUTO, arguments))
    return arguments


@every_op
def test_a_repeated_call_is_not_planned_again(make, monkeypatch):
    case = make()
    run_both_passes(case)
    monkeypatch.setattr(plans, "_store_plan", lambda *_: pytest.fail("a call was planned again"))
    run_both_passes(case)


@every_op
def test_a_plan_holds_no_tensor(make):
    case = make()
    references = [weakref.ref(each) for each in run_both_passes(case).values() if torch.is_tensor(each)]
    del case
    gc.collect(0)
    assert plans._plans and not [reference for reference in references if reference() is not None]


CHANGES = {
    "strides": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
    "dtype": torch.Tensor.bfloat16,
    "negation flag": lambda tensor: torch._neg_view(-tensor),
}


@every_op
@pytest.mark.parametrize("change", CHANGES)
def test_other_metadata_gets_its_own_plan(make, change):
    case = make()
    run_both_passes(case)
    changed = case.map_data(CHANGES[change])
    actual = run_case(changed, AUTO)
    plans.reset_plans()
    torch.testing.assert_close(actual, run_case(changed, AUTO), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.ones(4)}, ValueError, "weight must have shape"),
        ({"weight": torch.ones(8, device="meta")}, ValueError, "weight is on meta"),
        ({"weight": torch.ones(8, dtype=torch.int64)}, TypeError, "weight must be float16"),
        ({"weight": torch.ones(8).to_sparse()}, TypeError, "weight must be a dense tensor"),
        ({"weight": 1.0}, TypeError, "weight must be a tensor"),
        ({"groups": 2.0}, TypeError, "groups must be an integer"),
        ({"groups": [2]}, TypeError, "groups must be an integer"),
        ({"eps": -1.0}, ValueError, "eps must not be negative"),
        ({"x": None}, TypeError, "x must be a tensor"),
    ],
)
def test_invalid_arguments_raise_in_every_call(change, error, message):
    arguments = {"x": torch.randn(2, 8, 3), "groups": 2, "weight": torch.ones(8), "bias": None, "eps": 1e-5}
    for _ in range(3):
        ops.group_norm(**arguments)
        with pytest.raises(error, match=message):
            ops.group_norm(**arguments | change)


def test_a_tensor_that_changes_in_place_gets_a_new_plan():
    x, weight = torch.randn(2, 8, 8), torch.randn(8)
    assert ops.group_norm(x, 2, weight, None).grad_fn is None
    x.transpose_(1, 2)
    y = ops.group_norm(x, 2, weight.requires_grad_(), None)
    torch.testing.assert_close(y, F.group_norm(x, 2, weight))
    with torch.no_grad():
        assert y.grad_fn is not None and ops.group_norm(x, 2, weight, None).grad_fn is None


def test_autocast_and_dispatch_modes_see_a_call_that_has_a_plan():
    x, weight = torch.randn(2, 16, 8, 8), torch.randn(16, 16, 3, 3)
    assert ops.block_conv(x, weight, backend="auto").dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.block_conv(x, weight, backend="auto").dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        ops.block_conv(x, weight, backend="auto")
    assert counter.get_total_flops() == 2 * x.numel() * 16 * 9


def test_another_backend_takes_effect_after_a_reset(monkeypatch, request):
    x = torch.randn(2, 8, 3, requires_grad=True)
    assert "GroupNormFunction" in ops.group_norm(x, 2, None, None).grad_fn.name()
    monkeypatch.setenv("DIFFPERF_BACKEND", "reference")
    request.addfinalizer(registry.reset_selection)
    registry.reset_selection()
    assert "GroupNormFunction" not in ops.group_norm(x, 2, None, None).grad_fn.name()


def test_changing_shapes_do_not_grow_the_cache(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 8)
    for size in range(1, 40):
        ops.edm_output(torch.randn(2, size), torch.randn(2, size), 1.0)
    assert 0 < len(plans._plans) <= 8
