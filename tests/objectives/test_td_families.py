"""The families' posterior means against simulated processes, and their TD loss against the paper's equation."""

import math

import pytest
import torch
from torch.testing import assert_close

from diffperf import ops
from diffperf.objectives import TD, posterior_coefficients
from diffperf.objectives.families import DDPM, VE, VP
from diffperf.reference.schedules import SigmaGrid
from tests.objectives.inputs import sample_inputs

PATHS = 40_000
BETAS = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
ALPHA_BAR = torch.cat([torch.ones(1), (1 - BETAS).cumprod(0)])


def make_scalar(value):
    return torch.tensor(float(value), dtype=torch.float64)


def randn():
    return torch.randn(PATHS).double()


def assert_conditional_mean(x0, x, earlier, coefficients):
    """For jointly Gaussian variables, least squares is the conditional mean."""
    fitted = torch.linalg.lstsq(torch.stack([x0, x], dim=1), earlier[:, None]).solution[:, 0]
    assert_close(fitted, torch.stack(coefficients), atol=0.012, rtol=0)


def simulate_ddpm_chain(x, start, end):
    for beta in BETAS[start:end]:
        x = (1 - beta).sqrt() * x + beta.sqrt() * randn()
    return x


def simulate_vp_sde(x, start, end):
    times = torch.linspace(start, end, 101)
    for t, dt in zip((times[1:] + times[:-1]) / 2, times.diff(), strict=True):
        beta = 0.1 + 19.9 * t
        x = x - beta * x * dt / 2 + (beta * dt).sqrt() * randn()
    return x


def test_ddpm_matches_its_simulated_chain():
    x0 = randn()
    earlier = simulate_ddpm_chain(x0, 0, 150)
    assert_conditional_mean(
        x0,
        simulate_ddpm_chain(earlier, 150, 230),
        earlier,
        DDPM().compute_posterior(make_scalar(230), make_scalar(150), 1),
    )


def test_vp_matches_its_simulated_sde():
    x0, family = randn(), VP(999)  # On this grid, time i is t = (i + 1) / 1000.
    earlier = simulate_vp_sde(x0, 0, 0.2)
    assert_conditional_mean(
        x0, simulate_vp_sde(earlier, 0.2, 0.3), earlier, family.compute_posterior(make_scalar(299), make_scalar(199), 1)
    )


@pytest.mark.parametrize("family", ["ve", "edm"])
def test_exploding_families_match_brownian_motion(family):
    if family == "ve":
        high, low = 0.01 * 5000 ** (9 / 17), 0.01 * 5000 ** (8 / 17)
        coefficients = VE(17).compute_posterior(make_scalar(9), make_scalar(8), 1)
    else:
        high, low = SigmaGrid().sigma(torch.tensor([11.0, 12.0], dtype=torch.float64))
        coefficients = posterior_coefficients(1.0, high, 1.0, low)
    x0 = randn()
    earlier = x0 + low * randn()
    assert_conditional_mean(x0, earlier + math.sqrt(high**2 - low**2) * randn(), earlier, coefficients)


@pytest.mark.parametrize("eta", [0, 0.5, 1])
def test_ddim_matches_noises_correlated_as_eta_says(eta):
    # Both marginals are DDPM's, and η fixes how much of the earlier noise the later sample leaves unexplained.
    now, before = ALPHA_BAR[300], ALPHA_BAR[150]
    unexplained = eta**2 * (1 - now / before) / (1 - now)
    x0, noise = randn(), randn()
    earlier = before.sqrt() * x0 + (1 - before).sqrt() * noise
    x = now.sqrt() * x0 + (1 - now).sqrt() * ((1 - unexplained).sqrt() * noise + unexplained.sqrt() * randn())
    assert_conditional_mean(x0, x, earlier, DDPM().compute_posterior(make_scalar(300), make_scalar(150), eta))


def test_one_step_of_ddpm_has_the_textbook_coefficients():
    times = torch.arange(1, 1001, dtype=torch.float64)
    gain = ALPHA_BAR[:-1].sqrt() * BETAS / (1 - ALPHA_BAR[1:])
    kappa = (1 - BETAS).sqrt() * (1 - ALPHA_BAR[:-1]) / (1 - ALPHA_BAR[1:])
    assert_close(DDPM().compute_posterior(times, times - 1, 1), (gain, kappa), rtol=1e-9, atol=0)


@pytest.mark.parametrize("weighting", ["pair", "student", "none"])
@pytest.mark.parametrize("coupling", ["markov", "shared"])
@pytest.mark.parametrize(
    "flags",
    [
        {"family": "ve", "span": 2, "stride": 0.5},
        {"family": "vp", "span": 3, "grid_steps": 30},
        {"family": "ddpm", "span": 120},
        {"family": "ddim", "span": 100, "stride": 20, "eta": 0.3},
    ],
    ids=lambda flags: flags["family"],
)
def test_the_loss_is_the_gap_between_the_true_drift_and_the_models(flags, coupling, weighting):
    objective, x0 = (
        TD(**flags, coupling=coupling, weighting=weighting, lam=0.3).with_defaults(),
        torch.randn(100, 64) / 2,
    )
    family, random_inputs = objective.process, objective.sample_times_and_noise(x0)
    inputs = objective.make_inputs(x0, random_inputs, "auto").loss
    f, f_target = torch.randn(100, 64, requires_grad=True), torch.randn(100, 64)
    time = family.compute_time(random_inputs[0])[:, None]
    bootstraps = time[:, 0] - objective.span - objective.stride >= 0
    assert 0 < bootstraps.sum() < 100

    def mean_error(output, scaled, time):
        """The true posterior mean less the model's, in the family's own coordinates; and its slope in the output."""
        sigma, x = family.compute_sigma(time), family.compute_alpha(time) * scaled
        c_out = 0.5 * sigma / (sigma**2 + 0.25).sqrt()
        denoised = 0.25 / (sigma**2 + 0.25) * scaled + c_out * output
        eta = flags.get("eta", float(coupling == "markov"))
        gain, kappa = family.compute_posterior(time, (time - objective.stride).clamp(min=0), eta)
        return (gain * x0 + kappa * x) - (gain * denoised + kappa * x), gain * c_out, (x0 - denoised) / c_out

    error, u, raw_error = mean_error(f, inputs[1], time)
    error_target, v, _ = mean_error(f_target, inputs[2], torch.where(bootstraps[:, None], time - objective.span, time))
    weight = {"pair": 1 / (u**2 + v**2), "student": 1 / (u**2).clamp(min=1e-8), "none": 1}[weighting]
    base = raw_error.square().mean(1)
    expected = torch.where(bootstraps, (weight * (error - error_target) ** 2).mean(1), base) + 0.3 * base
    loss = objective.loss(f, f_target, inputs, "auto")
    assert_close(loss.double(), expected, rtol=1e-5, atol=0)
    ours, theirs = (torch.autograd.grad(value.sum(), f)[0] for value in (loss, expected))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("family", ["edm", "ve", "vp", "ddpm"])
@pytest.mark.parametrize("coupling", ["markov", "shared"])
def test_the_pair_has_the_right_levels_and_coupling(family, coupling):
    objective = TD(family=family, coupling=coupling, span=100 if family == "ddpm" else 2, grid_steps=24)
    x0 = torch.zeros(8, 20_000)
    (scaled, time), (_, time_target), (_, x, x_target, *_) = sample_inputs(objective, x0)
    sigma, sigma_target = (4 * time).exp(), (4 * time_target).exp()
    assert_close(scaled, x / (sigma[:, None] ** 2 + 0.25).sqrt())
    assert_close((x.std(1), x_target.std(1)), (sigma, sigma_target), rtol=0.03, atol=0)
    correlation = torch.cosine_similarity(x, x_target)
    assert_close(correlation, sigma_target / sigma if coupling == "markov" else torch.ones(8), atol=0.03, rtol=0)
    assert (sigma_target < 0.9 * sigma).any()


def test_the_edm_family_passes_its_flags_to_the_op():
    options = {"span": 2, "stride": 0.5, "lam": 0.2, "weighting": "student", "coupling": "shared"}
    objective, (x0, f, f_target) = TD(**options, grid_steps=12), torch.randn(3, 16, 8)
    _, (_, time_target), inputs = sample_inputs(objective, x0)
    assert_close(objective.loss(f, f_target, inputs, "auto"), ops.td_loss(f, f_target, *inputs, **options, steps=12))
    grid = SigmaGrid(12)
    assert_close((4 * time_target).exp(), grid.sigma(grid.index(inputs[3]) + 2))


def test_discrete_times_cover_the_chain():
    assert DDPM().compute_time(torch.tensor([0, 0.5, 1 - 1e-12], dtype=torch.float64)).tolist() == [1, 501, 1000]
    assert DDPM().compute_sampling_times(1000).tolist() == list(range(1000, 0, -1))
