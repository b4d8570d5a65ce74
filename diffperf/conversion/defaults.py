"""The settings of an objective that a conversion decides. The commands, `Trainer` and `convert` share them."""

import math
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from diffperf.conversion.sources import Source
from diffperf.objectives.base import Objective
from diffperf.reference.schedules import compute_alpha_sigma, convert_eta_to_time
from diffperf.runtime.settings import SettingError

# `k`, `a` and `b` are the gap and the time weight of IMM that conversions were measured with.
_DEFAULTS = {"second_time": "stride", "time_scale": 1.0, "k": 10, "a": 1, "b": 4}
_EPSILON_START_LEVEL = 4.5  # A noise predictor's error in x0 is σ times its error in ε, so it starts at a low σ.


def check_few_step(objective: object) -> None:
    if not isinstance(objective, Objective) or not objective.converts:
        name = type(objective).__name__ if isinstance(objective, Objective) else repr(objective)
        raise TypeError(f"the objective must be a few-step one, as diffperf.objectives.IMM() or MeanFlow(), not {name}")


def check_fixed_step(objective: Objective) -> None:
    if not objective.takes_time_grid:
        raise SettingError(f"`num_inference_steps` needs the objective IMM, not {type(objective).__name__}")


def _fill_unset(objective: Any, defaults: dict[str, Any]) -> Any:
    unset = {field.name for field in fields(objective) if getattr(objective, field.name) is None}
    return replace(objective, **{name: value for name, value in defaults.items() if name in unset})


def apply_conversion_defaults(objective: Any) -> Any:
    """Fill in the unset settings that do not depend on the pretrained model."""
    if objective.second_time == "identity":
        raise SettingError("a converted network embeds t − s, so `second_time` must be stride", objective.group)
    return _fill_unset(objective, _DEFAULTS)


def resolve_objective(objective: Any, source: Source, sigma_data: float, *, has_stock_grid: bool) -> Any:
    """Fill in every setting that `convert` decides. A stock scheduler's fixed grid has its own start."""
    objective = _fill_unset(apply_conversion_defaults(objective), {"sigma_data": sigma_data})
    if has_stock_grid:
        return objective
    if source.prediction == "epsilon" and objective.t_max is None:
        start = objective.compute_time_of_level(_EPSILON_START_LEVEL)
        objective = replace(objective, t_max=start and round(start, 3))
    return limit_to_source(objective, source)


def inherit_settings(objective: Any, converted: Any) -> Any:
    """Fill the unset settings of `objective` from `converted`, the objective that `convert` resolved."""
    traits = attrgetter("settings_class", "default_sampler", "takes_conditions")  # Consistency and GMMN subclass IMM.
    is_same_method = traits(objective) == traits(converted)
    names = [field.name for field in fields(converted)] if is_same_method else ["sigma_data", "time_scale", "t_max"]
    return apply_conversion_defaults(_fill_unset(objective, {name: getattr(converted, name) for name in names}))


def limit_to_source(objective: Any, source: Source) -> Any:
    """Lower `t_max` to the highest noise level that the pretrained model knows."""
    last_time = objective.compute_time_of_level(source.highest) if source.highest < math.inf else None
    return objective if last_time is None else replace(objective, t_max=last_time)


def compute_max_level(objective: Any) -> float:
    """Return the noise level of a stated `t_max`, or inf."""
    if objective.t_max is None:
        return math.inf
    alpha, sigma = compute_alpha_sigma(torch.tensor(objective.t_max, dtype=torch.float64), objective.schedule)
    return float(objective.data_std * sigma / alpha)


def apply_stock_grid(objective: Any, source: Source, levels: Tensor) -> Any:
    """Fix IMM's times at the descending noise `levels`, starting from unit noise in the pretrained model's scaling."""
    times = torch.where(levels.isinf(), 1.0, convert_eta_to_time(levels / objective.data_std, objective.schedule))
    if not (times.diff() < 0).all():
        raise ValueError(f"the scheduler's {len(levels) - 1} steps must lower the noise level, got {levels.tolist()}")
    alpha, sigma = (float(value) for value in compute_alpha_sigma(times[0], objective.schedule))
    signal = alpha / objective.data_std
    initial_std = signal + sigma if source.prediction == "flow" else math.hypot(signal, sigma)
    return replace(objective, time_grid=tuple(times.tolist()), initial_std=initial_std)


def apply_uniform_grid(objective: Any, step_count: int) -> Any:
    """Fix IMM's times at `step_count` equal steps, for a pretrained model that has no scheduler."""
    times = torch.linspace(objective.last_time, objective.t_min, step_count + 1, dtype=torch.float64)
    initial_std = math.hypot(*compute_alpha_sigma(times[0], objective.schedule))
    return replace(objective, time_grid=tuple(times.tolist()), initial_std=initial_std)
