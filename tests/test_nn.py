import re
from pathlib import Path

import pytest
import torch
from geomloss import SamplesLoss
from torch.testing import assert_close

from diffperf import mmd_test
from diffperf.nn import MMDLoss
from diffperf.ops import grouped_mmd
from diffperf.reference.mmd import KERNELS


def make_point_sets(m, n, *shape):
    torch.manual_seed(0)
    return torch.randn(m, *shape, requires_grad=True), (torch.randn(n, *shape) + 0.3).requires_grad_()


def compute_with_gradients(loss, x, y):
    return loss.float(), *torch.autograd.grad(loss, (x, y))


@pytest.mark.parametrize(("m", "n"), [(5, 9), (300, 70)])
@pytest.mark.parametrize(("kernel", "scale", "name"), [("laplace", 1 / 2, "laplacian"), ("rbf", 1 / 8, "gaussian")])
def test_it_is_twice_geomloss_in_float64(kernel, scale, name, m, n):
    x, y = make_point_sets(m, n, 2, 3)
    expected = 2 * SamplesLoss(name, blur=2, backend="tensorized")(x.flatten(1).double(), y.flatten(1).double())
    assert_close(
        compute_with_gradients(MMDLoss(kernel, scale)(x, y), x, y),
        compute_with_gradients(expected, x, y),
        rtol=1e-4,
        atol=1e-8,
    )


@pytest.mark.slow
def test_several_scales_sum_their_kernels_and_unbiased_leaves_out_the_diagonals():
    x, y = make_point_sets(100, 80)

    def gram(a, b):
        return sum((-scale * (a.double()[:, None] - b) ** 2).exp() for scale in (0.1, 1, 10))

    expected = (gram(x, x).sum() - 300) / (100 * 99) + (gram(y, y).sum() - 240) / (80 * 79) - 2 * gram(x, y).mean()
    loss = torch.compile(MMDLoss("rbf", [0.1, 1, 10], unbiased=True), fullgraph=True, backend="aot_eager")(x, y)
    assert_close(compute_with_gradients(loss, x, y), compute_with_gradients(expected, x, y), rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(("m", "n"), [(5, 9), (100, 70)])
@pytest.mark.parametrize(("kernel", "power"), [("rbf", 2), ("laplace", 1), ("imq", 2)])
def test_the_median_is_a_constant_that_the_factors_multiply(kernel, power, m, n):
    x, y = make_point_sets(m, n, 40)
    median = torch.pdist(torch.cat([x, y]).detach().double()).median().item()
    scale, eps = median**-power, 1e-8 * median**2
    expected = sum(MMDLoss(kernel, scale * f, eps=eps, backend="reference")(x.double(), y) for f in (0.25, 1, 4))
    losses = [
        MMDLoss(kernel, factors=(0.25, 1, 4))(x, y),
        MMDLoss(kernel, 7.0, factors=(0.25, 1, 4))(x, y, scale="median"),
        MMDLoss(kernel, factors=(0.25, 1, 4), eps=eps)(x, y, scale=scale),
        MMDLoss(kernel, eps=eps)(x, y, scale=scale * torch.tensor([0.25, 1, 4])),
    ]
    truth = compute_with_gradients(expected, x, y)
    for loss in losses:
        assert_close(compute_with_gradients(loss, x, y), truth, rtol=1e-4, atol=1e-8)


def test_the_default_sees_a_shift_in_many_features():
    x, y = torch.randn(2, 100, 256, generator=torch.Generator().manual_seed(0))
    assert MMDLoss()(x, y + 5) > 50 * MMDLoss()(x, y)


def divide_by_median(x, y, kernel, factors=(1.0,), **options):
    """The definition, in float64."""
    distances = torch.pdist(torch.cat([x, y]).detach().double())
    m = distances.median() or distances.square().mean().sqrt()
    x, y = x.double()[None] / m, y.double()[None] / m
    return sum(grouped_mmd(x, y, w, kernel=kernel, backend="reference", **options)[0] for w in factors)


def assert_near(found, expected, tolerance):
    for value, truth in zip(found, expected, strict=True):
        assert (value.double() - truth).norm() <= tolerance * truth.norm()


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("m", "n", "repeated"), [(5, 9, 0), (70, 40, 0), (70, 40, 90)])
@pytest.mark.parametrize(
    ("dtype", "units"), [(torch.float32, (3e-30, 1e-6, 7e3, 1e30)), (torch.float64, (3e-200, 1e-6, 1e200))], ids=str
)
def test_the_loss_and_the_test_are_scale_invariant(kernel, m, n, repeated, dtype, units):
    pooled = torch.cat(make_point_sets(m, n, 6)).detach().to(dtype)
    pooled[:repeated] = pooled[0]
    x, y = (points.requires_grad_() for points in pooled.split([m, n]))
    options = {"kernel": kernel, "factors": (0.5, 3), "c": 0.3}
    loss = divide_by_median(x, y, **options)
    expected, p = (loss, *torch.autograd.grad(loss, (x, y))), mmd_test(x, y, 49, **options).p_value
    for unit in units:
        found = MMDLoss(**options)(unit * x, unit * y)
        assert found.dtype == dtype
        assert_near((found, *torch.autograd.grad(found, (x, y))), expected, 1e-5 if dtype == torch.float32 else 1e-11)
        assert mmd_test(unit * x, unit * y, 49, **options) == pytest.approx((loss.item(), p), rel=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("count", [8, 70])
def test_the_median_rounds_no_gap_of_near_copies_away(kernel, count):
    x, gaps = make_point_sets(count, count, 30)
    x = (x + 100).detach().requires_grad_()
    y = (x + 1e-2 * gaps).detach().requires_grad_()
    found, expected = MMDLoss(kernel)(x, y), divide_by_median(x, y, kernel)
    assert_near(compute_with_gradients(found, x, y), compute_with_gradients(expected, x, y), 1e-5)


@pytest.mark.parametrize("kernel", ["laplace", "pseudo_huber", "rbf"])
def test_a_transform_that_hides_the_median_gives_the_same(kernel):
    x, y = (1e-6 * points.detach() for points in make_point_sets(7, 9, 3))
    gradient, loss = torch.func.grad_and_value(MMDLoss(kernel))(x, y)
    assert loss.dtype == torch.float32
    expected = divide_by_median(x.requires_grad_(), y, kernel)
    assert_near((loss, gradient), (expected, *torch.autograd.grad(expected, x)), 1e-5)


def test_one_other_point_among_thousands_of_repeated_ones_sets_the_unit():
    x, y = torch.zeros(2, 2100, 1)
    y[1] = 1
    assert MMDLoss("energy")(1e-6 * x, 1e-6 * y).item() == pytest.approx(MMDLoss("energy")(x, y).item(), rel=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_splits_of_evenly_spaced_values_tie_in_any_units(kernel, backend):
    x, y = torch.tensor([1.0, 2, 3, 5]), torch.tensor([3.0, 4, 6, 7, 5])
    units = (1, 1e-6, 0.3, 7e-9, 1.1e5)
    assert len({mmd_test(unit * x, unit * y, 300, kernel=kernel, backend=backend).p_value for unit in units}) == 1


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_stated_scale_acts_on_the_points_as_they_are(kernel):
    x, y = (5 * points.detach() for points in make_point_sets(7, 9, 3))
    expected = grouped_mmd(x[None], y[None], 0.4, kernel=kernel)[0].item()
    assert MMDLoss(kernel, 0.4)(x, y).item() == expected
    assert mmd_test(x, y, 9, kernel=kernel, scale=0.4).statistic == pytest.approx(expected, rel=1e-6)


def test_the_default_eps_follows_a_large_scale():
    x, y = (points.detach() for points in make_point_sets(7, 9, 3))
    expected = MMDLoss(scale=1.0)(x, y).item()
    assert MMDLoss(scale=1e6)(1e-6 * x, 1e-6 * y).item() == pytest.approx(expected, rel=1e-5)
    assert mmd_test(1e-6 * x, 1e-6 * y, 9, scale=1e6).statistic == pytest.approx(expected, rel=1e-5)
    assert MMDLoss(scale=1e6, eps=1e-8)(1e-6 * x, 1e-6 * y).item() == pytest.approx(0, abs=1e-12)


def test_several_scales_have_a_second_derivative():
    x, y = (points.double() for points in make_point_sets(66, 5, 2))
    penalties = []
    for backend in ("cpu", "reference"):
        (grad,) = torch.autograd.grad(
            MMDLoss("rbf", "median", factors=(1, 3), backend=backend)(x, y), x, create_graph=True
        )
        penalties.append(torch.autograd.grad(grad.square().sum(), (x, y)))
    assert_close(*penalties, rtol=1e-9, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("m", [6, 100])
@pytest.mark.parametrize("scale", [None, 0.3, torch.tensor([0.3, 2.0])], ids=["median", "number", "tensor"])
@pytest.mark.parametrize("kernel", ["rbf", "laplace"])
def test_every_kind_of_scale_traces(m, scale, kernel):
    torch.compiler.reset()
    (x, y), loss = make_point_sets(m, 8, 3), MMDLoss(kernel, factors=(0.5, 2))
    traced = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(compute_with_gradients(traced(x, y, scale), x, y), compute_with_gradients(loss(x, y, scale), x, y))


def test_a_scale_that_requires_a_gradient_is_rejected():
    learned = torch.nn.Parameter(torch.tensor(0.5))
    for scale in (learned, [1.0, learned]):
        with pytest.raises(ValueError, match="scale requires grad"):
            MMDLoss(scale=scale)
        with pytest.raises(ValueError, match="scale requires grad"):
            MMDLoss()(*make_point_sets(3, 4), scale=scale)
    with pytest.raises(ValueError, match="factors requires grad"):
        MMDLoss(factors=learned)


@pytest.mark.parametrize(
    ("options", "y_shape", "message"),
    [
        ({"scale": []}, (3, 2), "scale"),
        ({"scale": -1}, (3, 2), "scale"),
        ({"scale": "mean"}, (3, 2), 'scale must be "median" or'),
        ({"factors": (1, 0)}, (3, 2), "factors"),
        ({"kernel": "gauss"}, (3, 2), "kernel"),
        ({}, (3, 5), r"\(4, 2\) and \(3, 5\)"),
        ({}, (0, 2), "y has 0 points"),
    ],
)
def test_bad_arguments_are_named(options, y_shape, message):
    with pytest.raises(ValueError, match=message):
        MMDLoss(**options)(torch.zeros(4, 2), torch.zeros(y_shape))


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[1] / "docs" / "mmd.md").read_text(encoding="utf-8")
    (example,), names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    torch.manual_seed(0)
    exec(example, names)
    assert names["source"].grad.mean() < 0  # so a step moves it toward the target
