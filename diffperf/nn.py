"""The ops as `nn.Module`s."""

from collections.abc import Sequence

from torch import Tensor, nn

from diffperf.ops.bandwidths import Scale, is_median, parse_positive_numbers, prepare_comparison
from diffperf.ops.large_sets import check_two_sets
from diffperf.ops.mmd import sum_mmd_over_scales
from diffperf.reference.tensors import get_compute_dtype

__all__ = ["MMDLoss"]


class MMDLoss(nn.Module):
    """The squared MMD between the point sets x, of shape (M, ...), and y, of shape (N, ...), as a scalar.

    Neither pass stores an M×N matrix. No gradient flows to a scale or through the median.

    Args:
        kernel: One of the kernels of `ops.grouped_mmd`.
        scale: With "median", the points are divided by the median distance between the pooled points of each call.
            A number or a list of numbers is the kernel's w. A Gaussian of width σ is `MMDLoss("rbf", 1 / (2 σ²))`.
        factors: The kernel is summed over every scale times every factor.
        c: The constant of the pseudo-Huber kernel.
        eps: The minimum squared distance. Defaults to 1e-8, or to 1e-8 / w² for a number w above 100.
        unbiased: Whether to omit the diagonals of the two within-set means.
        backend: The backend of the op.

    Example:
        >>> x, y = torch.randn(50, 8, requires_grad=True), torch.randn(40, 8)
        >>> diffperf.nn.MMDLoss("rbf", factors=(0.5, 1, 2))(x, y).backward()
    """

    def __init__(
        self,
        kernel: str = "laplace",
        scale: Scale = "median",
        *,
        factors: Sequence[float] = (1.0,),
        c: float = 1.0,
        eps: float | None = None,
        unbiased: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.kernel, self.c, self.eps, self.unbiased, self.backend = kernel, c, eps, unbiased, backend
        self.scales: list[float] | str = "median" if is_median(scale) else parse_positive_numbers("scale", scale)
        self.factors = parse_positive_numbers("factors", factors)

    def forward(self, x: Tensor, y: Tensor, scale: Scale | None = None) -> Tensor:
        """`scale` replaces the module's own for this call. The factors still apply."""
        check_two_sets(x, y)
        scale, dtype = self.scales if scale is None else scale, get_compute_dtype(x, y)
        x, y, scales, c, eps = prepare_comparison(
            x, y, scale, self.factors, self.kernel, self.c, self.eps, self.backend
        )
        loss = sum_mmd_over_scales(x[None], y[None], scales, self.kernel, c, eps, self.unbiased, self.backend)
        return loss.squeeze(0).to(dtype)

    def extra_repr(self) -> str:
        factors = "" if self.factors == [1.0] else f", factors={self.factors}"
        return f"{self.kernel!r}, scale={self.scales!r}{factors}, unbiased={self.unbiased}"
