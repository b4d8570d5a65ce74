"""The few-step samplers, for a network that learns a flow map between two times: IMM's and MeanFlow's."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from diffperf.model_utils.normalization import DATA_STD
from diffperf.reference import schedules
from diffperf.reference.schedules import T_MAX, Parameterization, Schedule, compute_alpha_sigma, convert_eta_to_time
from diffperf.runtime.settings import Positive, SettingError, check_setting
from diffperf.samplers.trained import use_training_record

Network = Callable[[Tensor, Tensor, Tensor], Tensor]
Grid = Literal["uniform", "edm", "two_step"]

TWO_STEP_MIDDLE_ETA = 1.4
TWO_STEP_MIDDLE_TIME = 0.7  # In MeanFlow's training nearly every r is near 0, so the first step is kept short.


@use_training_record("jump")
def pushforward(
    network: Network,
    noise: Tensor,
    steps: int | None = None,
    *,
    grid: Grid | None = None,
    schedule: Schedule = "fm",
    parameterization: str = "simple_edm",
    sigma_data: float = 0.5,
    t_min: float = 0.0,
    t_max: float | None = None,
    time_grid: Sequence[float] | None = None,
    initial_std: float | None = None,
) -> Tensor:
    """IMM's deterministic sampler, which applies the flow map from each time to the next in 1 NFE.

    A module that diffperf has trained supplies its own settings and normalisation statistics.

    Args:
        network: Called as `network(scaled x, t, s)`.
        noise: Standard normal noise of shape (B, ...).
        steps: The number of steps. Defaults to 2, or to that of `time_grid`.
        grid: The spacing of the times: "uniform" in t, "edm" as EDM's ρ = 7 grid in η = σ/α, or "two_step" with the
            middle time at η = 1.4. Defaults to "two_step" for two steps, as in the paper, and otherwise to "uniform".
        schedule: The noise schedule, "fm" or "cosine".
        parameterization: The parameterisation of the flow map, as in `objectives.IMM`.
        sigma_data: The data's standard deviation.
        t_min: The time at which sampling ends.
        t_max: The time at which sampling starts. Defaults to 0.994 for "fm" and 0.996 for "cosine".
        time_grid: The descending times of a network that was trained for a fixed number of steps.
        initial_std: With `time_grid`, the first x has the standard deviation `initial_std` · `sigma_data`.
            Defaults to that of x_t at the first time.

    Returns:
        Samples with the shape of `noise`.

    Example:
        >>> diffperf.samplers.pushforward(lambda x, t, s: torch.zeros_like(x), torch.randn(4, 2), steps=2).shape
        torch.Size([4, 2])
    """
    flow_map = _build_flow_map(network, schedule, parameterization, sigma_data)
    if time_grid is None:
        times, relative_std = _compute_imm_times(2 if steps is None else steps, grid, schedule, t_min, t_max)
    else:
        times = torch.tensor(check_time_grid(time_grid), dtype=torch.float64)
        if steps not in (None, len(times) - 1) or grid is not None:
            _raise_fixed_steps_error(time_grid, f"`grid` {grid}" if grid else f"`steps` {steps}")
        relative_std = initial_std or math.hypot(*compute_alpha_sigma(times[0], schedule))
    x = noise * (sigma_data * relative_std)
    for t, s in pairwise(times.to(noise.device)):
        x = flow_map(x, t, s)
    return x


@use_training_record("jump")
def restart(
    network: Network,
    noise: Tensor,
    steps: int = 2,
    *,
    grid: Grid | None = None,
    randn_like: Callable[[Tensor], Tensor] = torch.randn_like,
    schedule: Schedule = "fm",
    parameterization: str = "simple_edm",
    sigma_data: float = 0.5,
    t_min: float = 0.0,
    t_max: float | None = None,
    time_grid: Sequence[float] | None = None,
    initial_std: float | None = None,
) -> Tensor:
    """IMM's stochastic sampler: each step maps to `t_min`, and new noise takes the result to the next time.

    A module that diffperf has trained supplies its own settings and normalisation statistics.

    Args:
        network: Called as `network(scaled x, t, s)`.
        noise: Standard normal noise of shape (B, ...).
        steps: The number of steps, each of 1 NFE.
        grid: The spacing of the times, as in `pushforward`.
        randn_like: The source of the new noise.
        schedule: The noise schedule, "fm" or "cosine".
        parameterization: The parameterisation of the flow map, as in `objectives.IMM`.
        sigma_data: The data's standard deviation.
        t_min: The time at which sampling ends.
        t_max: The time at which sampling starts. Defaults to 0.994 for "fm" and 0.996 for "cosine".
        time_grid: Must be None. A network that was trained for a fixed number of steps needs `pushforward`.
        initial_std: Unused without `time_grid`.

    Returns:
        Samples with the shape of `noise`.

    Example:
        >>> diffperf.samplers.restart(lambda x, t, s: torch.zeros_like(x), torch.randn(4, 2), steps=2).shape
        torch.Size([4, 2])
    """
    if time_grid is not None:
        _raise_fixed_steps_error(time_grid, "`sampler` restart")
    flow_map = _build_flow_map(network, schedule, parameterization, sigma_data)
    times, relative_std = _compute_imm_times(steps, grid, schedule, t_min, t_max)
    first, *middle, end = times.to(noise.device)
    x = flow_map(noise * (sigma_data * relative_std), first, end)
    for t in middle:
        alpha, sigma = compute_alpha_sigma(t, schedule)
        x = flow_map(alpha * x + sigma * sigma_data * randn_like(x), t, end)
    return x


@use_training_record("mean velocity")
def mean_velocity(
    network: Network,
    noise: Tensor,
    steps: int = 2,
    *,
    grid: Grid | None = None,
    t_max: float | None = None,
    sigma_data: float = 0.5,
) -> Tensor:
    """MeanFlow's sampler, whose steps are z ← z − (t − r) network(z, t, r), from t = 1 to 0.

    A module that diffperf has trained supplies its own settings and normalisation statistics.

    Args:
        network: Returns the mean velocity between r and t.
        noise: Standard normal noise of shape (B, ...).
        steps: The number of steps, each of 1 NFE.
        grid: The spacing of the times: "uniform" in t, or "two_step" with the middle time at 0.7, which is the default
            for two steps.
        t_max: The time at which sampling starts, from noise with the standard deviation of z at that time.
        sigma_data: The data's standard deviation.

    Returns:
        Samples with the shape of `noise`.

    Example:
        >>> diffperf.samplers.mean_velocity(lambda x, t, s: torch.zeros_like(x), torch.randn(4, 2), steps=2).shape
        torch.Size([4, 2])
    """
    grid, first = _resolve_grid(steps, grid, "uniform"), 1.0 if t_max is None else t_max
    if not 0 < first <= 1:
        raise ValueError(f"t_max must be in (0, 1], not {t_max}")
    times = torch.linspace(first, 0, steps + 1, dtype=torch.float64)
    if grid == "two_step" and first > TWO_STEP_MIDDLE_TIME:
        times[1] = TWO_STEP_MIDDLE_TIME
    z = noise * math.hypot(first, DATA_STD * (1 - first))
    for t, r in pairwise(times.to(noise.device)):
        z = z - (t - r) * network(z, t.expand(len(z)), r.expand(len(z))).to(z.dtype)
    return z * (sigma_data / DATA_STD)


def check_time_grid(time_grid: Sequence[float]) -> tuple[float, ...]:
    """Return `time_grid` as a tuple of floats, or raise if it is not strictly descending within [0, 1]."""
    times = tuple(map(float, time_grid))
    if len(times) < 2 or times[0] > 1 or times[-1] < 0 or not all(t > s for t, s in pairwise(times)):
        raise SettingError(f"`time_grid` must be two or more strictly descending times in [0, 1], got {times}")
    return times


def _raise_fixed_steps_error(time_grid: Sequence[float], request: str) -> None:
    raise SettingError(
        f"the network was trained for `num_inference_steps` {len(time_grid) - 1} on a fixed time grid, "
        f"so it cannot sample with {request}"
    )


def _resolve_grid(steps: int, grid: Grid | None, *general_grids: Grid) -> Grid:
    check_setting("steps", steps, Positive[int])
    if grid and grid not in general_grids and (grid, steps) != ("two_step", 2):
        choices = ", ".join(general_grids)
        raise ValueError(f"grid must be {choices} or, with two steps, two_step; not {grid!r} with {steps} steps")
    return grid or ("two_step" if steps == 2 else "uniform")


def _compute_imm_times(
    steps: int, grid: Grid | None, schedule: Schedule, t_min: float, t_max: float | None
) -> tuple[Tensor, float]:
    """Return the steps + 1 descending times, and the standard deviation of the first x divided by `sigma_data`."""
    grid, first = _resolve_grid(steps, grid, "uniform", "edm"), T_MAX[schedule] if t_max is None else t_max
    if not 0 <= t_min < first < 1:
        raise ValueError(f"the times must have 0 ≤ t_min < t_max < 1, not {t_min} and {first}")
    times = torch.linspace(first, t_min, steps + 1, dtype=torch.float64)
    if grid == "two_step":
        times[1] = convert_eta_to_time(times.new_full((), TWO_STEP_MIDDLE_ETA), schedule).clamp(t_min, first)
    elif grid == "edm":
        highest, lowest = schedules.convert_time_to_eta(times[[0, -1]], schedule).tolist()
        etas = schedules.SigmaGrid(steps + 1, lowest, highest).sigma(torch.arange(1, steps, dtype=torch.float64))
        times[1:-1] = convert_eta_to_time(etas, schedule)
    # The paper starts at T from `sigma_data`. At a stated time, x_t has a clearly smaller standard deviation.
    return times, 1.0 if t_max is None else math.hypot(*compute_alpha_sigma(times[0], schedule))


def _build_flow_map(network: Network, schedule: Schedule, parameterization: str, sigma_data: float) -> Network:
    """Return the flow map `(x, t, s)` that `network` parameterises."""
    check_setting("schedule", schedule, Schedule)
    check_setting("parameterization", parameterization, Parameterization)
    if (parameterization, schedule) == ("euler_fm", "cosine"):
        raise ValueError("the parameterization euler_fm needs the schedule fm")

    def apply_flow_map(x: Tensor, t: Tensor, s: Tensor) -> Tensor:
        input_std = sigma_data * torch.hypot(*compute_alpha_sigma(t, schedule))
        f = network(x / input_std, t.expand(len(x)), s.expand(len(x)))
        c_skip, c_out = schedules.compute_flow_map_coefficients(s, t, schedule, parameterization, sigma_data)
        return c_skip * x + c_out * f.to(x.dtype)

    return apply_flow_map
