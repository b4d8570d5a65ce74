"""Sampling of IMM's times: the start t, the end s, and the target's start r just below t."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from diffperf.reference.schedules import T_MAX, Schedule, convert_eta_to_time, convert_time_to_eta

Mapping = Literal["eta", "t", "lambda", "inverse_eta"]

# The log-SNR and 1/η are infinite at time 0, so a grid that ends there measures their range from this time.
LOWEST_MAPPED_TIME = 1e-3


def compute_target_time(
    t: Tensor, t_min: float, t_max: float, k: float, schedule: Schedule, mapping: Mapping
) -> Tensor:
    """Move t towards zero by 2^-k of the whole range, measured in the mapping's coordinate."""
    if mapping == "t":
        return t - (t_max - t_min) / 2**k
    eta = convert_time_to_eta(t, schedule)
    low, high = convert_time_to_eta(torch.tensor([t_min, t_max], dtype=torch.float64, device="cpu"), schedule)
    if mapping == "eta":
        eta = (eta - (high - low) / 2**k).clamp(min=0)
    elif mapping == "lambda":
        eta = eta * (low / high) ** (1 / 2**k)
    else:
        eta = 1 / (1 / eta + (1 / low - 1 / high) / 2**k)
    return convert_eta_to_time(eta, schedule)


def draw_imm_times(
    groups: int,
    *,
    schedule: Schedule = "fm",
    mapping: Mapping = "eta",
    k: float = 12,
    min_gap: float = 0.0,
    t_min: float = 0.0,
    t_max: float | None = None,
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample IMM's times, with t ~ U(t_min, t_max), s ~ U(t_min, t) and s ≤ r ≤ t.

    Args:
        groups: The number of groups, G.
        schedule: The noise schedule, "fm" or "cosine".
        mapping: The coordinate in which r is a fixed amount below t: η = σ/α, t, the log-SNR λ or 1/η.
        k: That amount is 2^-k of the coordinate's range.
        min_gap: The minimum of t − r, unless r reaches s.
        t_min: The lowest time.
        t_max: The highest time. Defaults to 0.994 for "fm" and 0.996 for "cosine".
        generator: The random generator. Defaults to torch's.
        device: The device of the result. Defaults to the generator's.

    Returns:
        Float64 tensors (t, r, s), each of shape (G,).

    Example:
        >>> t, r, s = diffperf.objectives.draw_imm_times(8, min_gap=1e-4)
        >>> bool(((s <= r) & (r <= t)).all())
        True
    """
    if schedule not in T_MAX:
        raise ValueError(f"schedule must be one of {tuple(T_MAX)}, not {schedule!r}")
    if mapping not in get_args(Mapping):
        raise ValueError(f"mapping must be one of {get_args(Mapping)}, not {mapping!r}")
    for name, value in (("groups", groups), ("k", k), ("min_gap", min_gap)):
        if not value >= 0:
            raise ValueError(f"{name} must be at least 0, not {value}")
    t_max = T_MAX[schedule] if t_max is None else t_max
    if not 0 <= t_min < t_max <= 1:
        raise ValueError(f"0 ≤ t_min < t_max ≤ 1 must hold, but t_min is {t_min} and t_max is {t_max}")
    if t_max == 1 and mapping != "t":
        raise ValueError(f"mapping {mapping!r} needs t_max below 1, where η is finite")
    if t_min == 0 and mapping in ("lambda", "inverse_eta"):
        raise ValueError(f"mapping {mapping!r} needs t_min above 0, such as 0.005")

    if device is None and generator is not None:
        device = generator.device
    t_quantile, s_quantile = torch.rand(2, groups, dtype=torch.float64, generator=generator, device=device)
    t = t_min + t_quantile * (t_max - t_min)
    s = t_min + s_quantile * (t - t_min)
    r = compute_target_time(t, t_min, t_max, k, schedule, mapping)
    return t, torch.maximum(s, torch.minimum(r, t - min_gap)), s


def sample_grid_times(
    groups: int,
    time_grid: Sequence[float],
    *,
    schedule: Schedule,
    mapping: Mapping,
    k: float,
    min_gap: float,
    device: torch.device,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return float64 (t, r, s), each (groups,), with t uniform and s the largest point of `time_grid` below t.

    `time_grid` is descending. Its points stay Python numbers, because a CUDA graph cannot capture a copy from the host.
    """
    highest, lowest = time_grid[0], time_grid[-1]
    t = highest - torch.rand(groups, dtype=torch.float64, device=device) * (highest - lowest)
    s = torch.full_like(t, lowest)
    for point in time_grid[-2:0:-1]:
        s = torch.where(t > point, point, s)
    # A flow's grid starts at 1, where η is infinite and t − r would vanish. Times above T_MAX take its gap.
    t_max = min(highest, T_MAX[schedule])
    capped = t.clamp(max=t_max)
    gap = capped - compute_target_time(capped, max(lowest, LOWEST_MAPPED_TIME), t_max, k, schedule, mapping)
    return t, torch.maximum(s, t - gap.clamp(min=min_gap)), s
