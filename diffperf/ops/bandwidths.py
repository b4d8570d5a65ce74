"""The scales of an MMD between two sets: given numbers, or the median heuristic."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffperf.backends.plans import Plan
from diffperf.ops import checks
from diffperf.ops.dispatch import kernel, needs_dispatcher
from diffperf.ops.large_sets import flatten_sets
from diffperf.ops.mmd import GROUPED_MMD, build_mmd_options
from diffperf.ops.operands import LaunchPlanner
from diffperf.reference import set_statistics
from diffperf.reference.tensors import get_compute_dtype
from diffperf.runtime.torch_internals import is_transformed

Scale = float | Sequence[float] | Tensor | str

MAX_POINTS_FOR_MEDIAN = 4096
_EPS = 1e-8
_LARGEST_SCALE_FOR_EPS = 100  # At this w, √eps is a hundredth of the bandwidth.


class Comparison(NamedTuple):
    """Two sets and their kernel's numbers, in the same units."""

    x: Tensor
    y: Tensor
    scales: list[Tensor | float]
    c: float
    eps: float


def parse_positive_numbers(name: str, value: Scale) -> list[float]:
    parts = value if isinstance(value, (list, tuple)) else [value]
    for part in parts:
        if isinstance(part, Tensor):
            checks.check_no_grad(name, part)
    if all(isinstance(part, (float, int)) for part in parts):  # which torch.compile can trace
        numbers = [float(part) for part in parts]  # type: ignore[arg-type]
    elif any(part is None or isinstance(part, str) for part in parts):
        numbers = []
    else:
        numbers = torch.as_tensor(value, dtype=torch.float64, device="cpu").flatten().tolist()
    if not numbers or not all(0 < number < math.inf for number in numbers):
        alternative = '"median" or ' if name == "scale" else ""
        raise ValueError(f"{name} must be {alternative}one or more positive numbers, not {value!r}")
    return numbers


def is_median(scale: Scale) -> bool:
    return isinstance(scale, str) and scale == "median"


def _select_subset(points: Tensor) -> Tensor:
    """One point from each of equal stretches, at scattered places, since even steps could meet a single class."""
    count, steps = MAX_POINTS_FOR_MEDIAN, torch.arange(MAX_POINTS_FOR_MEDIAN + 1, device=points.device)
    edges = steps * points.shape[0] // count
    fractions = steps[:count] * 40503 % 65536  # of the golden ratio's multiples
    return points[edges[:count] + fractions * edges.diff() // 65536]


@kernel("median_squared_distance")
def median_squared_distance(planner: LaunchPlanner, points: Tensor) -> Plan:
    kernels, shape = planner.kernels, (1, points.shape[0], 0, points.shape[1])
    planner.require(points, points.shape, None, (get_compute_dtype(points),))
    new_median = planner.plan_output((), torch.float64)
    return lambda points: (new_median().fill_(kernels.median_squared_distance(shape, points) or 0.0),)


def _is_readable(number: Tensor) -> bool:
    """Whether Python may look at its value: nothing is tracing, transforming or capturing the call."""
    if needs_dispatcher([number]) or is_transformed() or number.is_meta:
        return False
    return not (number.is_cuda and torch.cuda.is_current_stream_capturing())


def _compute_power_of_two_scale(length: Tensor, dtype: torch.dtype) -> Tensor:
    """A factor that brings `length` near 1 and rounds nothing."""
    widest = 1022 if dtype == torch.float64 else 126
    return (-length.double().log2().floor()).clamp(-widest, widest).exp2()


def compute_median_distance(x: Tensor, y: Tensor, backend: str) -> Tensor:
    """m of the pooled points, in float64."""
    points = torch.cat(flatten_sets(x, y))
    if points.shape[0] < 2 or points.numel() == 0:
        return points.new_ones((), dtype=torch.float64)
    factor = _compute_power_of_two_scale(points.abs().amax(), points.dtype)  # so that no square leaves float64's range
    points = points * factor.to(points.dtype)
    some = _select_subset(points) if points.shape[0] > MAX_POINTS_FOR_MEDIAN else points
    backend = GROUPED_MMD.select_backend(
        backend if backend == "reference" else "auto", [some], (), "median_squared_distance"
    )
    squared = (
        set_statistics.median_squared_distance(some)
        if backend == "reference"
        else median_squared_distance(some, backend)[0]
    )
    if not (squared.is_cpu and _is_readable(squared) and squared > 0):
        # Where most pairs coincide, the mean stands in for the median. Where all do, any length gives the same.
        squared = torch.where(squared == 0, set_statistics.compute_mean_squared_distance(points), squared)
    return torch.where(squared == 0, 1, squared.sqrt() / factor)


def _normalize_by_median(
    x: Tensor, y: Tensor, factors: Sequence[float], kernel: str, c: float, eps: float, backend: str
) -> Comparison:
    """What equals the comparison of x / m and y / m.

    Dividing in float32 would round away the gaps of near copies. So a power of two takes the units away, and what is
    left of m goes into the kernel's numbers.
    """
    m, dtype = compute_median_distance(x, y, backend), get_compute_dtype(x, y)
    exact = _compute_power_of_two_scale(m, dtype)
    rest = m * exact
    if kernel in ("rbf", "quadratic", "imq"):  # which have neither c nor eps
        scales: list[Tensor | float] = [factor / rest.square() for factor in factors]
    elif _is_readable(rest) and 0 < (length := float(rest)) < math.inf:
        scales, c, eps = [factor / length for factor in factors], c * length, eps * length**2
    else:
        return Comparison(x.double() / m, y.double() / m, list(factors), c, eps)
    return Comparison(x.to(dtype) * exact.to(dtype), y.to(dtype) * exact.to(dtype), scales, c, eps)


def prepare_comparison(
    x: Tensor, y: Tensor, scale: Scale, factors: Sequence[float], kernel: str, c: float, eps: float | None, backend: str
) -> Comparison:
    """Each factor times each scale. A tensor's values are not checked, as that would wait for a GPU."""
    build_mmd_options(kernel, c, _EPS if eps is None else eps, False)
    if is_median(scale):
        return _normalize_by_median(x, y, factors, kernel, c, _EPS if eps is None else eps, backend)
    bases: Sequence[Tensor | float]
    if isinstance(scale, Tensor):
        checks.check_float_tensor("scale", scale)
        checks.check_no_grad("scale", scale)
        checks.check_device("scale", scale, x.device)
        if scale.numel() == 0:
            raise ValueError("scale must hold at least one number")
        bases, default_eps = scale.double().flatten().unbind(), _EPS
    else:
        bases = numbers = parse_positive_numbers("scale", scale)
        default_eps = _EPS if max(numbers) <= _LARGEST_SCALE_FOR_EPS else _EPS / max(numbers) / max(numbers)
    scales = [base * factor for base in bases for factor in factors]
    return Comparison(x, y, scales, c, default_eps if eps is None else eps)
