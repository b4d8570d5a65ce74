"""IMM for a fixed number of steps."""

import pytest
import torch
from torch.testing import assert_close

from diffperf import samplers
from diffperf.objectives import GMMN, IMM, Consistency
from diffperf.objectives.registry import describe_objective, rebuild_objective

TIME_GRID = (1.0, 0.9, 0.75, 0.5, 0.0)


@pytest.mark.parametrize("mapping", ["eta", "t", "lambda", "inverse_eta"])
@pytest.mark.parametrize("min_gap", [None, 1 / 16])
def test_s_is_the_largest_grid_point_below_t(mapping, min_gap):
    t, r, s = IMM(time_grid=TIME_GRID, mapping=mapping, min_gap=min_gap).sample_times(2000, torch.device("cpu"))
    assert s.tolist() == [max(point for point in TIME_GRID if point < time) for time in t.tolist()]
    assert set(s.tolist()) == set(TIME_GRID[1:])
    assert ((s <= r) & (r < t)).all()
    assert ((r == s) | (t - r >= (min_gap or 0) - 1e-12)).all()


def test_the_gap_does_not_vanish_near_time_one():
    t, r, _ = IMM(time_grid=TIME_GRID).sample_times(20_000, torch.device("cpu"))
    assert (t - r)[t > 0.99].min() > 1e-6


def test_sampling_takes_euler_steps_on_the_grid():
    objective = IMM(time_grid=TIME_GRID, initial_std=2.0, parameterization="euler_fm")
    noise, visited_times = torch.randn(3, 2, dtype=torch.float64), []

    def network(x, t, s):
        visited_times.append((t[0].item(), s[0].item()))
        return torch.ones_like(x)

    assert_close(objective.sample(network, noise), 2.0 * 0.5 * noise - 0.5)
    assert visited_times == [(1.0, 0.9), (0.9, 0.75), (0.75, 0.5), (0.5, 0.0)]
    assert_close(samplers.pushforward(network, noise, **objective.get_sampler_options()), noise - 0.5)


@pytest.mark.parametrize("options", [{"steps": 2}, {"grid": "uniform"}, {"sampler": "restart"}])
def test_other_sampling_times_are_rejected(options):
    with pytest.raises(ValueError, match="`num_inference_steps` 4"):
        IMM(time_grid=TIME_GRID).count_network_calls(**options)


@pytest.mark.parametrize("time_grid", [(), (0.5,), (0.0, 0.5), (1.5, 0.0), (0.5, 0.5, 0.0), (0.9, float("nan"), 0.0)])
def test_an_invalid_grid_is_rejected(time_grid):
    with pytest.raises(ValueError, match="strictly descending"):
        IMM(time_grid=time_grid)


@pytest.mark.parametrize("kind", [Consistency, GMMN])
def test_only_imm_takes_a_grid(kind):
    with pytest.raises(ValueError, match="needs IMM"):
        kind(time_grid=TIME_GRID)


def test_the_grid_survives_json():
    objective = IMM(time_grid=TIME_GRID, initial_std=1.5)
    assert rebuild_objective(describe_objective(objective)) == objective
