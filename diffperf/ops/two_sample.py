"""Whether two sets of points come from one distribution: a permutation test, and KID."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffperf.backends import registry
from diffperf.ops import checks
from diffperf.ops.bandwidths import Scale, parse_positive_numbers, prepare_comparison
from diffperf.ops.large_sets import check_two_sets, flatten_sets
from diffperf.ops.mmd import GROUPED_MMD, build_mmd_options
from diffperf.reference import set_statistics
from diffperf.reference.mmd import evaluate_shifted_kernel

_PERMUTATIONS_AT_ONCE = 4096  # which bounds the memory


class MMDTestResult(NamedTuple):
    statistic: float
    p_value: float


def compute_split_statistics(
    backend: str, pooled: Tensor, m: int, scales: Tensor, kernel: tuple[str, float, float], seed: int, splits: int
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Labels for the given split and random ones, that one's MMD in float64, every one's, and how much those round.

    The given split is among the others so that it rounds as they do. `kernel` is its name, c and eps.
    """
    count, kernels = len(pooled), None if backend == "reference" else registry.load_backend(backend).backend
    if kernels is None:
        labels = set_statistics.draw_splits(seed, m, count, splits, pooled.device)
    else:
        kernels.draw_splits(seed, m, count, splits, labels := pooled.new_empty((count, splits), dtype=torch.bfloat16))
    labels[:m, 0], labels[m:, 0] = 1, 0
    if kernels is None:
        found = set_statistics.split_statistics(pooled, scales, *kernel, m, labels)
        return labels, found[0], found, 0
    shape, options, found = (
        (1, count, 0, pooled.shape[1]),
        build_mmd_options(*kernel, False),
        scales.new_empty(2 + splits),
    )
    kernels.split_statistics(shape, pooled, scales, len(scales), options, m, splits, labels, found)
    return labels, found[0], found[2:], found[1]


def mmd_test(
    x: Tensor,
    y: Tensor,
    permutations: int = 1000,
    *,
    kernel: str = "laplace",
    scale: Scale = "median",
    factors: Sequence[float] = (1.0,),
    c: float = 1.0,
    eps: float | None = None,
    seed: int = 0,
    backend: str = "auto",
) -> MMDTestResult:
    """Run a permutation test of the hypothesis that two sets of points have the same distribution.

    `kernel`, `scale`, `factors`, `c`, `eps` and `backend` are the options of `nn.MMDLoss`.

    Args:
        x: The first set, of shape (M, ...).
        y: The second set, of shape (N, ...).
        permutations: The number of random splits of the pooled points.
        seed: The seed of those splits.

    Returns:
        The MMD, and the p-value (1 + the number of splits with an MMD at least as large) / (1 + `permutations`).

    Example:
        >>> statistic, p_value = diffperf.mmd_test(torch.randn(50, 2), torch.randn(50, 2) + 5, permutations=99)
        >>> p_value
        0.01
    """
    check_two_sets(x, y)
    permutations, seed = checks.check_integer("permutations", permutations, 1), checks.check_integer("seed", seed, 0)
    scale = parse_positive_numbers("scale", scale) if isinstance(scale, Tensor) else scale
    tie = 1e-9 if x.dtype == y.dtype == torch.float64 else 1e-6  # Other units round float32 points otherwise.
    x, y, found, c, eps = prepare_comparison(
        x, y, scale, parse_positive_numbers("factors", factors), kernel, c, eps, backend
    )
    pooled = torch.cat(flatten_sets(x, y)).contiguous()
    backend = GROUPED_MMD.select_backend(
        "auto" if backend in ("triton", "cuda") else backend, [pooled], (), "split_statistics"
    )
    scales = pooled.new_tensor([float(w) for w in found], dtype=torch.float64)

    generator, as_large = torch.Generator().manual_seed(seed), 0
    floor = evaluate_shifted_kernel(scales.new_zeros(()), scales, kernel, c, eps).sum().abs()
    for done in range(0, permutations, _PERMUTATIONS_AT_ONCE):
        splits = 1 + min(_PERMUTATIONS_AT_ONCE, permutations - done)
        drawn = int(torch.randint(2**62, (), generator=generator, device="cpu"))
        _, statistic, statistics, rounding = compute_split_statistics(
            backend, pooled, len(x), scales, (kernel, c, eps), drawn, splits
        )
        if not statistics.isfinite().all():
            raise ValueError("the MMD is not finite; x or y holds NaN, infinity or numbers too large to square")
        # Splits that tie, as those of discrete data do, must not be told apart by rounding.
        rounding += tie * statistics.abs().max() + 1e-9 * floor
        as_large += int((statistics[1:] >= statistics[0] - rounding).sum())
    return MMDTestResult(float(statistic), (1 + as_large) / (1 + permutations))


def polynomial_mmd(x: Tensor, y: Tensor, *, backend: str = "auto") -> Tensor:
    """KID: the unbiased MMD of x (M, ...) and y (N, ...) with k = (u·v / D + 1)³, in float64 and with no gradient."""
    check_two_sets(x, y, min_point_count=2)
    x, y = flatten_sets(x, y)
    backend = GROUPED_MMD.select_backend(backend, (x, y), (), "polynomial_mmd")
    if backend == "reference":
        return set_statistics.polynomial_mmd(x, y)
    found = registry.load_backend(backend).backend.polynomial_mmd(
        (1, len(x), len(y), x.shape[1]), *(each.contiguous().resolve_neg() for each in (x, y))
    )
    return x.new_tensor(found, dtype=torch.float64)
