"""Each sampler runs on data whose exact network is known, so its result is known too."""

import pytest
import torch
from torch.testing import assert_close

from diffperf import objectives
from diffperf.reference.schedules import compute_alpha_sigma, compute_flow_map_coefficients
from diffperf.samplers import ancestral, heun, pushforward, restart

MEAN, STD = 0.3, 0.2


def build_exact_edm_network(scaled, time):
    sigma = (4 * time).exp()[:, None]
    norm = sigma**2 + 0.25
    x = scaled * norm.sqrt()
    denoised = MEAN + (x - MEAN) * STD**2 / (STD**2 + sigma**2)
    return (denoised - 0.25 / norm * x) * norm.sqrt() / (0.5 * sigma)


def test_heun_converges_to_the_exact_flow_at_second_order():
    noise = torch.randn(16, 4, dtype=torch.float64)
    exact = MEAN + (80 * noise - MEAN) * STD / (STD**2 + 80**2) ** 0.5
    coarse, fine = ((heun(build_exact_edm_network, noise, steps) - exact).abs().max() for steps in (36, 72))
    assert fine < 3e-3
    assert coarse / fine == pytest.approx(4, abs=0.6)


def test_heun_calls_the_network_35_times():
    calls = []
    heun(lambda x, time: calls.append(time) or x, torch.randn(2, 3))
    assert len(calls) == 35


def test_churn_keeps_the_distribution_and_decorrelates_from_the_noise():
    noise = torch.randn(20_000, 1, dtype=torch.float64)
    samples = heun(build_exact_edm_network, noise, 128, churn=20)
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((MEAN, STD), abs=0.005)
    assert torch.corrcoef(torch.cat([samples, noise], dim=1).T)[0, 1].abs() < 0.05
    assert heun(build_exact_edm_network, noise, 128, churn=20, churn_noise=1.2).std() > 1.1 * STD


def test_churn_raises_only_the_levels_in_its_range_and_by_at_most_root_two():
    levels = []

    def network(x, time):
        levels.append((4 * time).exp().item())
        return x

    heun(network, torch.randn(1, 3), [8, 4, 2], churn=100, churn_range=(3, 5))
    assert levels == pytest.approx([8, 4, 4 * 2**0.5, 2, 2])


def test_ddim_converges_to_the_exact_flow_at_first_order():
    noise = torch.randn(16, 4, dtype=torch.float64)
    exact = MEAN + (80 * noise - MEAN) * STD / (STD**2 + 80**2) ** 0.5
    coarse, fine = (
        (ancestral(build_exact_edm_network, noise, steps, eta=0) - exact).abs().max() for steps in (200, 400)
    )
    assert fine < 0.01
    assert coarse / fine == pytest.approx(2, abs=0.2)


def flow(x, t, s, schedule):
    (alpha_t, sigma_t), (alpha_s, sigma_s) = compute_alpha_sigma(t, schedule), compute_alpha_sigma(s, schedule)
    shrink = torch.hypot(alpha_s * STD, sigma_s / 2) / torch.hypot(alpha_t * STD, sigma_t / 2)
    return alpha_s * MEAN + (x - alpha_t * MEAN) * shrink


def build_exact_imm_network(schedule, parameterization):
    def network(scaled, t, s):
        t, s = t[:, None], s[:, None]
        x = scaled * 0.5 * torch.hypot(*compute_alpha_sigma(t, schedule))
        c_skip, c_out = compute_flow_map_coefficients(s, t, schedule, parameterization, 0.5)
        return (flow(x, t, s, schedule) - c_skip * x) / c_out

    return network


GRIDS = [(1, None), (2, None), (2, "uniform"), (5, None), (5, "edm")]


@pytest.mark.parametrize(("steps", "grid"), GRIDS)
@pytest.mark.parametrize(("schedule", "parameterization"), [("fm", "euler_fm"), ("cosine", "simple_edm")])
def test_restart_samples_the_data_distribution(steps, grid, schedule, parameterization):
    network, noise = build_exact_imm_network(schedule, parameterization), torch.randn(20_000, 1, dtype=torch.float64)
    samples = restart(network, noise, steps, grid=grid, schedule=schedule, parameterization=parameterization)
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((MEAN, STD), abs=0.005)
    assert (torch.corrcoef(torch.cat([samples, noise], dim=1).T)[0, 1] < 0.9) == (steps > 1)


@pytest.mark.parametrize("sampler", [pushforward, restart])
@pytest.mark.parametrize(
    ("grid", "middle_eta"),
    [("uniform", 0.502 / 0.498), ("two_step", 1.4), ("edm", (((994 / 6) ** (1 / 7) + (1 / 99) ** (1 / 7)) / 2) ** 7)],
)
def test_each_grid_has_the_expected_start_and_end_times(sampler, grid, middle_eta):
    times, middle = [], middle_eta / (1 + middle_eta)
    sampler(lambda x, t, s: times.extend([t.item(), s.item()]) or x, torch.randn(1, 3), grid=grid, t_min=0.01)
    assert times == pytest.approx([0.994, middle if sampler is pushforward else 0.01, middle, 0.01])


@pytest.mark.parametrize(("steps", "grid"), GRIDS)
@pytest.mark.parametrize(
    ("schedule", "parameterization", "t_max"), [("fm", "simple_edm", 0.994), ("cosine", "identity", 0.996)]
)
def test_pushforward_follows_the_exact_flow(steps, grid, schedule, parameterization, t_max):
    network, noise = build_exact_imm_network(schedule, parameterization), torch.randn(16, 4, dtype=torch.float64)
    samples = pushforward(
        network, noise, steps, grid=grid, schedule=schedule, parameterization=parameterization, t_min=0.01
    )
    assert_close(samples, flow(noise / 2, *torch.tensor([t_max, 0.01], dtype=torch.float64), schedule))


def test_the_two_step_grid_has_its_middle_time_at_eta_1_4():
    ends = []
    pushforward(lambda x, t, s: ends.append(s.item()) or x, torch.randn(1, 3))
    assert ends == pytest.approx([1.4 / 2.4, 0])


@pytest.mark.parametrize(
    ("sampler", "options"),
    [
        (heun, {"steps": 1}),
        (heun, {"steps": [1, 2]}),
        (heun, {"churn": -1}),
        (ancestral, {"steps": 0}),
        (ancestral, {"eta": 2}),
        (restart, {"grid": "two_step", "steps": 3}),
        (pushforward, {"grid": "cosine"}),
        (pushforward, {"steps": 0}),
        (pushforward, {"schedule": "linear"}),
        (pushforward, {"parameterization": "edm"}),
        (pushforward, {"t_min": 1.0}),
    ],
)
def test_bad_options_are_named(sampler, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sampler(lambda x, *times: x, torch.randn(1, 3), **options)


@pytest.mark.parametrize("kind", ["IMM", "Consistency", "MeanFlow"])
def test_t_max_bounds_the_training_times_and_sets_the_initial_std(kind):
    objective, seen = getattr(objectives, kind)(t_max=0.8, sigma_data=0.5), []
    assert 0.79 < objective.sample_times_and_noise(torch.empty(4000, 1))[0].max() <= 0.8
    objective.sample(lambda x, t, s: seen.append((float(x), float(t))) or x, torch.ones(1, 1), 2)
    assert seen[0] == pytest.approx(((0.8**2 + 0.1**2) ** 0.5 if kind == "MeanFlow" else 1, 0.8))
    with pytest.raises(ValueError, match="t_max"):
        getattr(objectives, kind)(t_max=1.5)
