import pytest
import torch

from diffperf import ops
from diffperf.reference.schedules import SigmaGrid, compute_preconditioning
from tests.ops import cases
from tests.ops.cases import assert_matches_float64, run_case, run_in_float64

NOISE_LEVELS = torch.tensor([1e-3, 0.002, 0.005, 0.02, 0.5, 3, 79, 80, 200])


def add_noise(case, sigma):
    """Replace x and x_target with x0 + sigma * noise, as in training."""
    x0, scale = case.data["x0"], sigma[:, None]
    noisy = {name: x0 + scale * torch.randn_like(x0) for name in ("x", "x_target") if name in case.data}
    return case.with_data(**noisy).with_options(sigma=sigma)


def assert_each_sample_accurate(case, backend):
    ((loss,), (grad,)), ((expected_loss,), (expected_grad,)) = run_case(case, backend), run_in_float64(case)
    for row in range(len(loss)):
        assert cases.compute_relative_error(loss[row], expected_loss[row]) < 1e-5
        assert cases.compute_relative_error(grad[row], expected_grad[row]) < 1e-4


def make_converged_edm_case():
    """At every noise level, the prediction is within 1e-5 of its target."""
    case = add_noise(cases.edm_loss(9, (256,)), NOISE_LEVELS)
    c_skip, c_out, _ = compute_preconditioning(NOISE_LEVELS.double()[:, None], 0.5)
    target = (case.data["x0"] - c_skip * case.data["x"]) / c_out
    return case.with_data(f=(target + 1e-5 * torch.randn_like(target)).float())


def make_converged_td_case():
    """The gains differ, and the two posterior means agree all the same."""
    case = cases.td_residual(sample=(256,))
    _, d_target, x0 = case.data.values()
    ratio = case.others["gain_target"] / case.others["gain"]
    return case.with_data(d=x0 - ratio[:, None] * (x0 - d_target) + 1e-5 * torch.randn_like(x0))


@pytest.mark.parametrize("make", [make_converged_edm_case, make_converged_td_case])
def test_accurate_under_cancellation(backend, make):
    assert_each_sample_accurate(make(), backend)


def test_edm_loss_at_every_noise_level(backend):
    assert_each_sample_accurate(add_noise(cases.edm_loss(9, (40,)), NOISE_LEVELS).with_options(sigma_data=0.8), backend)


@pytest.mark.parametrize("coupling", ["markov", "shared"])
@pytest.mark.parametrize("weighting", ["pair", "student", "none"])
def test_td_loss_at_every_noise_level(backend, weighting, coupling):
    case = add_noise(cases.td_loss(9, (40,)), NOISE_LEVELS)
    assert_each_sample_accurate(case.with_options(weighting=weighting, coupling=coupling), backend)


@pytest.mark.parametrize(
    "options",
    [
        {"span": 3, "stride": 0.2, "lam": 0.0},
        {"steps": 40, "sigma_min": 0.01, "sigma_max": 20.0, "rho": 3.0, "sigma_data": 1.0},
        {"span": 30},
        {"stride": 1e-3, "weighting": "student"},
    ],
    ids=str,
)
def test_td_loss_options(backend, options):
    assert_each_sample_accurate(add_noise(cases.td_loss(9, (40,)), NOISE_LEVELS).with_options(**options), backend)


def test_td_loss_when_student_and_target_nearly_agree(backend):
    case = cases.td_loss(sample=(256,))
    near = {f"{name}_target": case.data[name] + 1e-5 * torch.randn_like(case.data[name]) for name in ("f", "x")}
    assert_each_sample_accurate(case.with_data(**near).with_options(span=1e-5, lam=0.0), backend)


def test_td_residual_when_student_and_target_nearly_agree(backend):
    case = cases.td_residual(sample=(256,))
    case = case.with_data(d_target=case.data["d"] + 1e-5 * torch.randn_like(case.data["d"]))
    assert_each_sample_accurate(case.with_options(gain_target=case.others["gain"] + 1e-6), backend)


def test_td_loss_without_target_equals_edm_loss_and_ignores_nan(backend):
    last = SigmaGrid().sigma(torch.tensor(17 - 1.25, dtype=torch.float64)).item()
    sigma = torch.tensor([1e-3, last * 0.999, 80.01, last * 1.001])
    case = cases.td_loss(4).with_options(sigma=sigma)
    nan = torch.full_like(case.data["f"], torch.nan)
    (loss,), (grad,) = run_case(case.with_data(f_target=nan, x_target=nan), backend)
    edm = ops.edm_loss(*(case.data[name] for name in ("f", "x0", "x")), sigma, backend="reference")
    torch.testing.assert_close(loss[:3].cpu(), 1.5 * edm[:3])
    assert grad[:3].isfinite().all()
    assert loss[3].isnan()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_edm_input_casts_to_dtype(backend, dtype):
    (x, scaled), _ = assert_matches_float64(cases.edm_input().with_options(dtype=dtype), backend)
    assert (x.dtype, scaled.dtype) == (torch.float32, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_conversions_match_torch(backend, dtype):
    if backend.truncates_bfloat16 and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter truncates")
    every_value = torch.arange(-(2**15), 2**15, device=backend.device).short().view(dtype)[None]
    widened = every_value.float()
    read, _ = ops.edm_input(every_value, torch.zeros_like(widened), 0.0, backend=backend.name)
    torch.testing.assert_close(read, widened, rtol=0, atol=0, equal_nan=True)

    ties = (widened[:, 1:] / 2 + widened[:, :-1] / 2).nan_to_num(0.0)
    values = torch.cat([widened, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), ties * 3], dim=1)
    _, written = ops.edm_input(values, torch.zeros_like(values), 0.0, sigma_data=1.0, dtype=dtype, backend=backend.name)
    torch.testing.assert_close(written, values.to(dtype), rtol=0, atol=0, equal_nan=True)
