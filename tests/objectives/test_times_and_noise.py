import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from diffperf.objectives import draw_imm_times, draw_td_pair, shared_dropout
from diffperf.objectives.edm import EDM
from diffperf.objectives.imm import IMM
from tests.objectives.inputs import sample_inputs

ETAS = {"fm": lambda t: t / (1 - t), "cosine": lambda t: torch.tan(t * math.pi / 2)}
COORDINATES = {
    "eta": lambda t, eta: eta,
    "t": lambda t, eta: t,
    "lambda": lambda t, eta: -2 * eta.log(),
    "inverse_eta": lambda t, eta: 1 / eta,
}


@pytest.mark.parametrize(("schedule", "t_max"), [("fm", 0.994), ("cosine", 0.996)])
@pytest.mark.parametrize("mapping", COORDINATES)
def test_r_is_a_fixed_fraction_of_the_range_below_t(mapping, schedule, t_max):
    def coordinate(t):
        return COORDINATES[mapping](t, ETAS[schedule](t))

    t, r, s = draw_imm_times(4000, schedule=schedule, mapping=mapping, k=12, t_min=0.005)
    assert ((s >= 0.005) & (s <= r) & (r <= t) & (t <= t_max)).all()
    low, high = coordinate(torch.tensor([0.005, t_max], dtype=torch.float64))
    shares = (coordinate(t) - coordinate(r)) / (high - low) * 2**12
    assert (r > s).sum() > 3000
    assert_close(shares[r > s], torch.ones_like(t[r > s]), atol=0, rtol=1e-8)
    assert (shares[r == s] <= 1).all()


def test_times_are_uniform():
    t, _, s = draw_imm_times(20000, t_min=0.1, t_max=0.9)
    quantiles = torch.linspace(0, 1, 20000, dtype=torch.float64)
    for unit in ((t - 0.1) / 0.8, (s - 0.1) / (t - 0.1)):
        assert_close(unit.sort().values, quantiles, atol=0.015, rtol=0)


def test_min_gap_holds_unless_r_meets_s():
    t, r, s = draw_imm_times(20000, k=15, min_gap=1e-4)
    assert (r >= s).all()
    assert (t - r)[r > s].min().item() == pytest.approx(1e-4)


def test_a_step_past_zero_stops_at_s():
    _, r, s = draw_imm_times(1000, k=0)
    assert torch.equal(r, s)


def test_a_generator_determines_the_times_and_leaves_the_global_state(batch):
    state = torch.get_rng_state()
    for draw in (lambda g: draw_imm_times(5, generator=g), lambda g: draw_td_pair(batch, 1.0, generator=g)):
        assert_close(*(draw(torch.Generator().manual_seed(3)) for _ in range(2)), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "linear"}, "schedule"),
        ({"mapping": "snr"}, "mapping"),
        ({"mapping": "lambda"}, "t_min"),
        ({"mapping": "inverse_eta"}, "t_min"),
        ({"t_max": 1.0}, "t_max"),
        ({"t_min": 0.995}, "t_min"),
        ({"min_gap": -1}, "min_gap"),
    ],
)
def test_bad_time_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        draw_imm_times(4, **options)


@pytest.mark.parametrize("coupling", ["markov", "shared"])
def test_td_pair_has_the_right_noise(coupling):
    grid = torch.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), 18, dtype=torch.float64) ** 7
    x0, sigma = torch.randn(3, 100_000), grid[[0, 8, 14]].float()
    x, x_target, lower = draw_td_pair(x0, sigma[:, None], span=2, coupling=coupling)
    assert_close(lower, grid[[2, 10, 16]].float())
    noise, target_noise = (x - x0) / sigma[:, None], (x_target - x0) / lower[:, None]
    correlation = lower / sigma if coupling == "markov" else torch.ones(3)
    assert_close(torch.stack([noise.std(1), target_noise.std(1)]), torch.ones(2, 3), atol=0.02, rtol=0)
    assert_close((noise * target_noise).mean(1), correlation, atol=0.02, rtol=0)


def test_td_pair_keeps_the_layout_and_is_finite_off_the_grid(batch):
    x, x_target, lower = draw_td_pair(batch[:2], torch.tensor([1e-4, 1000.0]))
    assert_close(lower, torch.tensor([0.002, 80.0]))
    for sample in (x, x_target):
        assert sample.isfinite().all() and sample.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("options", [{"sigma": torch.ones(3)}, {"coupling": "other"}, {"span": 0}, {"steps": 1}])
def test_bad_pair_options_are_named(options, batch):
    with pytest.raises(ValueError, match=next(iter(options))):
        draw_td_pair(batch, **{"sigma": 1.0} | options)


def test_imm_feeds_both_passes_one_noise_and_one_time_a_group(batch):
    student, target, (x0, noise, t, r, s) = sample_inputs(IMM(k=4), batch)
    assert noise.std().item() == pytest.approx(0.5, abs=0.03)
    for (x, start, end), time in ((student, t), (target, r)):
        assert_close((start, end), (time.repeat_interleave(4), s.repeat_interleave(4)))
        mix = start.float()[:, None, None, None]
        assert_close(x, ((1 - mix) * x0 + mix * noise) / (0.5 * ((1 - mix) ** 2 + mix**2).sqrt()))


def test_edm_samples_log_normal_noise_levels():
    (_, time), _, (_, _, sigma) = sample_inputs(EDM(), torch.zeros(20000, 1))
    assert_close(torch.std_mean(4 * time), (torch.tensor(1.2), torch.tensor(-1.2)), atol=0.03, rtol=0)
    assert_close((4 * time).exp(), sigma)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=[pytest.mark.traced, pytest.mark.slow])])
def test_shared_dropout_gives_a_stock_network_one_mask(compiled):
    network, x = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5)), torch.randn(8, 16)
    if compiled:
        network.compile(fullgraph=True)
    with shared_dropout(x.device), torch.no_grad():
        target = network(x)
    assert torch.equal(network(x), target)
    assert not torch.equal(network(x), target)
