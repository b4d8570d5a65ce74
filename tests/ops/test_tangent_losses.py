"""The two losses that take a network's tangent: `imm_loss(tangent=True)` and `meanflow_loss`."""

import pytest
import torch

from diffperf import ops
from tests.ops import cases, test_guarantees, test_torch_features
from tests.ops.cases import assert_matches_float64, compute_relative_error, run_case


def make_imm_jvp_case(batch=3, sample=(3, 4, 5), m=4, gap=1e-4):
    case = cases.imm_loss(batch, sample, m).with_options(tangent=True)
    return case.with_data(f_target=3 * torch.randn_like(case.data["f"])).with_options(r=case.others["t"] - gap)


@cases.parametrize_ops(make_imm_jvp_case)
def test_matches_float64(backend, make):
    assert_matches_float64(make(), backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("m", "gap"), [(1, 2e-7), (4, 2e-7), (6, 1e-5), (4, 0.05)])
def test_target_output_is_not_rounded(backend, dtype, m, gap):
    """The expected value is the two-pass loss, with the target's output computed in float64."""
    case = make_imm_jvp_case(2, (600,), m, gap).with_options(eps=1e-20)
    f, f_dot = (case.data[name].to(dtype) for name in ("f", "f_target"))
    elapsed = (case.others["t"] - case.others["r"]).repeat_interleave(m)[:, None]
    two_passes = case.with_data(f=f, f_target=f - elapsed * f_dot).with_options(tangent=False)
    (expected,), (expected_grad,) = cases.run_in_float64(two_passes)
    (loss,), (grad,) = run_case(case.with_data(f=f, f_target=f_dot), backend)
    assert compute_relative_error(loss, expected) < 1e-5
    cases.assert_close(grad, expected_grad, 1e-4, backend)
    if gap < 1e-6:
        (rounded,), _ = cases.run_in_float64(two_passes.with_data(f_target=two_passes.data["f_target"].to(dtype)))
        assert compute_relative_error(rounded, expected) > 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"parameterization": "euler_fm", "kernel": "pseudo_huber", "c": 0.01},
        {"parameterization": "identity", "schedule": "cosine", "kernel": "imq"},
    ],
    ids=lambda options: options["parameterization"],
)
def test_a_tangent_with_other_options(backend, options):
    assert_matches_float64(make_imm_jvp_case().with_options(**options), backend)


def test_a_tangent_that_cancels_the_gap_is_still_accurate(backend):
    """Near the optimum, the two flow maps agree to first order in t − r."""
    case = make_imm_jvp_case(2, (256,)).with_options(parameterization="euler_fm", eps=1e-20)
    f, _, x0, noise = case.data.values()
    stride = (case.others["r"] - case.others["s"]).repeat_interleave(4)[:, None]
    f_dot = ((2 * (noise - x0) - f) / stride).float()
    assert_matches_float64(case.with_data(f_target=f_dot + 1e-3 * torch.randn_like(f)), backend)


def test_tangent_at_boundary_times(backend):
    t, r, s = torch.tensor([[0.5, 0.5, 0.5], [0.5, 0.5, 0.1], [0.994, 0, 0]], dtype=torch.float64).T
    (loss,), (grad,) = assert_matches_float64(make_imm_jvp_case().with_options(t=t, r=r, s=s), backend)
    assert loss[:2].tolist() == [0, 0] and not grad[:4].any()


@pytest.mark.parametrize(("power", "eps"), [(0.75, 1e-3), (0, 1e-3), (1, 3.0)])
def test_meanflow_matches_worked_example(backend, power, eps):
    u, u_dot, v = torch.tensor([[[1.0, 2.0]], [[4.0, -2.0]], [[0.0, 5.0]]], device=backend.device)
    loss = ops.meanflow_loss(u.requires_grad_(), u_dot, v, 0.75, 0.25, power=power, eps=eps, backend=backend.name)
    weight = (25 + eps) ** -power  # The error is (3, −4).
    assert loss.tolist() == pytest.approx([25 * weight], rel=1e-6)
    assert torch.autograd.grad(loss, u)[0][0].tolist() == pytest.approx([6 * weight, -8 * weight], rel=1e-6)


def test_meanflow_is_accurate_where_its_terms_cancel(backend):
    case = cases.meanflow_loss(2, (512,))
    target = case.data["v"] - (case.others["t"] - case.others["r"])[:, None] * case.data["u_dot"]
    assert_matches_float64(case.with_data(u=target + 1e-5 * torch.randn_like(target)), backend)


@pytest.mark.parametrize("dtype", test_guarantees.HALF_DTYPES, ids=str)
def test_meanflow_in_16_bits(backend, dtype):
    case = cases.meanflow_loss(sample=(264,))
    assert_matches_float64(case.with_data(u=case.data["u"].to(dtype), u_dot=case.data["u_dot"].to(dtype)), backend)


@cases.parametrize_ops(make_imm_jvp_case)
@pytest.mark.parametrize("feature", ["run_func_grad", "run_func_vmap", "run_gradient_penalty", "run_batched_gradients"])
def test_torch_features_with_tangent(make, feature):
    test_torch_features.test_feature_matches_float64(make, getattr(test_torch_features, feature))


@pytest.mark.traced
@cases.parametrize_ops(make_imm_jvp_case)
def test_compiles_as_one_graph(make):
    case = make()
    compiled = cases.replace(case, op=torch.compile(case.op, fullgraph=True, backend="aot_eager"))
    backend = test_torch_features.AUTO
    assert_matches_float64(compiled, backend)

    def make_ones(outputs):
        """A compiled graph saves the float32 derivative, and any other factor would round it a second time."""
        return [torch.ones_like(output) for output in outputs]

    test_guarantees.assert_bitwise_equal(run_case(compiled, backend, make_ones), run_case(case, backend, make_ones))


@pytest.mark.parametrize(
    ("make", "bad", "message"),
    [
        (make_imm_jvp_case, {"tangent": torch.ones(12, 3, 4, 5)}, "tangent must be True or False"),
        (cases.meanflow_loss, {"u_dot": torch.ones(3)}, "u_dot must have shape"),
        (cases.meanflow_loss, {"r": torch.ones(2)}, "r must be one number"),
        (cases.meanflow_loss, {"t": torch.ones(3, requires_grad=True)}, "t requires grad"),
        (cases.meanflow_loss, {"power": -1}, "power must not be negative"),
        (cases.meanflow_loss, {"eps": 0}, "eps must be positive"),
    ],
)
def test_invalid_argument_error_names_argument(make, bad, message):
    case = make()
    with pytest.raises((ValueError, TypeError), match=message):
        case.op(**case.arguments() | bad)
