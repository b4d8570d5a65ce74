"""The MMD where its three means cancel, where the gap form does not hold, and at every group size."""

import pytest
import torch

from diffperf import ops
from diffperf.backends.interface import MmdOptions
from diffperf.reference.mmd import KERNELS
from tests.ops import cases
from tests.ops.cases import assert_matches_float64, run_case


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("gap", [1, 1e-2, 1e-5])
def test_accurate_down_to_a_tiny_gap(backend, kernel, gap):
    case = cases.grouped_mmd(2, (3072,), gap=gap).with_options(kernel=kernel)
    if (kernel, gap) != ("quadratic", 1e-5):
        assert_matches_float64(case, backend)
    elif backend.name != "reference":
        # Here float64's own error in the three means is 1e-5, so compare with the closed form.
        (loss,), (grad, _) = run_case(case, backend, lambda outputs: [torch.ones_like(outputs[0])])
        mean_gap, scale = (case.data["x"].double() - case.data["y"]).mean(1), case.others["scale"]
        assert cases.compute_relative_error(loss, 2 * scale * mean_gap.square().sum(1)) < 1e-5
        assert cases.compute_relative_error(grad[:, 0], scale[:, None] * mean_gap) < 1e-4


def test_naive_float32_formula_is_inaccurate_at_a_tiny_gap():
    from benchmarks.baselines import laplace_mmd

    case = cases.grouped_mmd(2, (3072,), gap=1e-5)
    (expected,), _ = cases.run_in_float64(case)
    assert cases.compute_relative_error(laplace_mmd(**case.arguments()), expected) > 1e-2


@pytest.mark.parametrize(
    ("m", "n"),
    [(1, None), (2, None), (3, None), (5, None), (8, None), (19, None), (1, 3), (7, 2), (65, None), (3, 100)],
)
def test_group_sizes(backend, m, n):
    case = cases.grouped_mmd(2, (20,), m, n).with_options(return_terms=True)
    (_, terms), _ = assert_matches_float64(case, backend)
    assert not terms.requires_grad


@cases.parametrize_ops(cases.grouped_mmd, cases.imm_loss)
def test_64_particles(backend, make):
    assert_matches_float64(make(1, (12,), m=64), backend)


@pytest.mark.large
@cases.parametrize_ops(cases.grouped_mmd, cases.imm_loss)
def test_every_group_size(backend, make):
    for m in range(1, 67):
        assert_matches_float64(make(2, (132,), m=m), backend)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("m", "n"), [(4, None), (3, 6), (66, 40)])
def test_unbiased(backend, kernel, m, n):
    case = cases.grouped_mmd(1, (16,), m, n).with_options(kernel=kernel, c=0.3, unbiased=True, return_terms=True)
    assert_matches_float64(case, backend)


def make_ill_conditioned_sets(kind, m, gap):
    y, jitter = torch.randn(2, m, 256), gap * torch.randn(2, m, 256)
    return {
        "permuted copy": (y.roll(1, 1) + jitter, y),
        "collapsed generator": (y[:, :1] * 0.5 + jitter, y),
        "collapsed data": (y, y[:, :1] + jitter),
        "far from zero": (y + 100 + 100 * jitter, y + 100),
        "opposite gaps": (
            y + jitter[:, :1] * 1e3 * torch.tensor([1, -1]).repeat(m // 2)[:, None] + jitter,
            y,
        ),
    }[kind]


# Below 1e-4, float64 itself cannot resolve the quadratic kernel.
@pytest.mark.parametrize(("kernel", "gap"), [("laplace", 1e-5), ("quadratic", 1e-4)])
@pytest.mark.parametrize(
    "kind", ["permuted copy", "collapsed generator", "collapsed data", "far from zero", "opposite gaps"]
)
@pytest.mark.parametrize("m", [4, 6])
def test_accurate_where_gap_form_is_ill_conditioned(backend, kind, kernel, gap, m):
    x, y = make_ill_conditioned_sets(kind, m, gap)
    assert_matches_float64(cases.grouped_mmd(2, (256,), m).with_data(x=x, y=y).with_options(kernel=kernel), backend)


def test_only_ill_conditioned_groups_fall_back_to_float64(backend):
    if backend.name == "reference":
        pytest.skip("the reference is always float64")
    y = torch.randn(3, 4, 2300, device=backend.device)
    x = torch.stack([y[0] + 1e-5 * torch.randn_like(y[0]), y[1].roll(1, 0), torch.randn_like(y[2])])
    scale, options = y.new_tensor(1 / 2300), list(MmdOptions(0.0, 1.0, 1e-8))
    *_, state = torch.ops.diffperf.grouped_mmd_forward(x, y, scale, options, False, backend.name)
    assert state[:, 0].tolist() == [0, 1, 0]


def test_split_group_falls_back_to_float64(backend):
    case = cases.grouped_mmd(1, (2300 if backend.simulated else 40_000,), gap=1e-5)
    assert_matches_float64(case.with_data(x=case.data["x"].roll(1, 1)), backend)


def test_distant_points_have_nonzero_gradient(backend):
    _, (grad, _) = assert_matches_float64(cases.grouped_mmd(1, (1024,), n=4).with_options(scale=1.0), backend)
    assert 0 < grad.abs().max() < 1e-15


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("m", "dtype"), [(4, torch.float32), (7, torch.float32), (3, torch.float64), (70, torch.float32)]
)
def test_equal_sets_give_exactly_zero(backend, kernel, m, dtype):
    x = torch.randn(2, m, 20, dtype=dtype, device=backend.device, requires_grad=True)
    loss = ops.grouped_mmd(x, x, 0.3, kernel=kernel, backend=backend.name)
    assert loss.tolist() == [0, 0]
    assert torch.autograd.grad(loss.sum(), x)[0].abs().max() < 1e-12


@pytest.mark.parametrize("eps", [1e-8, 0.0])
def test_identical_particles_have_finite_gradients(backend, eps):
    case = cases.grouped_mmd().with_options(eps=eps)
    case.data["x"][:, 1] = case.data["x"][:, 0]
    case.data["y"][:, 2] = case.data["x"][:, 2]
    assert_matches_float64(case, backend)


def test_points_may_be_scalars(backend):
    assert_matches_float64(cases.grouped_mmd(sample=()), backend)


@pytest.mark.parametrize(
    ("schedule", "parameterization"),
    [
        ("fm", "identity"),
        ("fm", "simple_edm"),
        ("fm", "euler_fm"),
        ("cosine", "identity"),
        ("cosine", "simple_edm"),
    ],
)
def test_imm_is_accurate_at_a_tiny_gap(backend, schedule, parameterization):
    case = cases.imm_loss(2, (3072,), gap=1e-5).with_options(schedule=schedule, parameterization=parameterization)
    assert_matches_float64(case, backend)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "pseudo_huber", "c": 0.03, "a": 2},
        {"kernel": "rbf", "bandwidth": 0.3, "b": 5.5},
        {"kernel": "quadratic", "sigma_data": 0.7, "a": 1.5},
        {"kernel": "energy", "eps": 1e-3, "a": 0},
    ],
    ids=lambda options: options["kernel"],
)
@pytest.mark.parametrize("m", [1, 6])
def test_imm_options(backend, options, m):
    assert_matches_float64(cases.imm_loss(m=m).with_options(**options), backend)


@pytest.mark.parametrize("parameterization", ["identity", "simple_edm", "euler_fm"])
def test_imm_at_boundary_times(backend, parameterization):
    t, r, s = torch.tensor([[0.5, 0.5, 0.5], [0, 0, 0], [0.994, 0, 0], [1, 0.9, 0.1]], dtype=torch.float64).T
    case = cases.imm_loss(4).with_options(t=t, r=r, s=s, parameterization=parameterization)
    (loss,), (grad,) = assert_matches_float64(case, backend)
    assert loss[:2].tolist() == [0, 0]
    assert not grad[:8].any()


def test_imm_with_equal_branches_is_exactly_zero(backend):
    case = cases.imm_loss()
    (loss,), _ = run_case(case.with_data(f_target=case.data["f"]).with_options(r=case.others["t"]), backend)
    assert not loss.any()


def test_imm_with_nearly_equal_flow_maps(backend):
    """A well-trained network: the gap is far smaller than the terms that it is summed from."""
    case = cases.imm_loss(2, (256,))
    t, r, s = (torch.full((2,), time, dtype=torch.float64) for time in (0.8, 0.4, 0.1))
    velocity = (case.data["noise"] - case.data["x0"]) / 0.5
    case = case.with_data(f=velocity + 1e-5 * torch.randn_like(velocity), f_target=velocity)
    assert_matches_float64(case.with_options(t=t, r=r, s=s, parameterization="euler_fm", eps=1e-12), backend)


def test_imm_with_collapsed_particles(backend):
    case = cases.imm_loss(1, (256,), gap=1e-5)
    assert_matches_float64(case.map_data(lambda data: data[:1] + 1e-5 * torch.randn_like(data)), backend)


def test_imq_is_the_inverse_multiquadric(backend):
    x, y = torch.tensor([[[0.0], [2.0]], [[4.0], [4.0]]], device=backend.device)[:, None]
    _, terms = ops.grouped_mmd(x, y, 0.5, kernel="imq", return_terms=True, backend=backend.name)
    assert terms[0].tolist() == pytest.approx([(1 + 3**-0.5) / 2, 1, (9**-0.5 + 3**-0.5) / 2], rel=1e-6)
