"""The grouped maximum mean discrepancy."""

import torch
from torch import Tensor

from diffperf.reference.tensors import get_compute_dtype

KERNELS = ("laplace", "rbf", "energy", "quadratic", "pseudo_huber", "imq")


def get_kernel_constant(kernel: str) -> int:
    return 1 if kernel in ("laplace", "rbf", "imq") else 0


def _expm1(z: Tensor) -> Tensor:
    """Return expm1(z). The gradient of torch.expm1 is its result plus one, which rounds to zero for z ≪ 0."""
    return torch.where(z < -1, z.exp() - 1, z.expm1())


def evaluate_shifted_kernel(q: Tensor, w: Tensor, kernel: str, c: float, eps: float) -> Tensor:
    """Return the kernel with scale `w` at squared distance `q`, minus the constant 1 of a bounded kernel."""
    if kernel == "rbf":
        return _expm1(-w * q)
    if kernel == "quadratic":
        return -w * q
    if kernel == "pseudo_huber":
        return -w * q / (c + (q + c * c).sqrt())  # w (c − √(q + c²)) without the cancellation
    if kernel == "imq":
        root = (1 + w * q).sqrt()
        return -w * q / (root * (1 + root))  # 1 / root − 1, likewise
    distance = torch.where((q < eps) | (q == 0), eps, q).sqrt()
    return _expm1(-w * distance) if kernel == "laplace" else -w * distance


def grouped_mmd(
    x: Tensor, y: Tensor, scale: Tensor, kernel: str, c: float, eps: float, unbiased: bool
) -> tuple[Tensor, Tensor]:
    """Return the (G,) MMDs between `x` (G, M, ...) and `y` (G, N, ...), and their (G, 3) terms xx, yy and xy."""
    dtype = get_compute_dtype(x, y)
    x, y = (points.double().unsqueeze(-1).flatten(2) for points in (x, y))
    w = scale.double().reshape(scale.numel(), 1, 1)

    def compute_kernel_mean(u: Tensor, v: Tensor, skip_diagonal: bool) -> Tensor:
        q = (u[:, :, None] - v[:, None, :]).square().sum(-1)
        k = evaluate_shifted_kernel(q, w, kernel, c, eps) + 0 * q.detach()  # NaN for infinite q
        if not skip_diagonal:
            return k.mean((1, 2))
        count = u.shape[1]
        return k.triu(1).sum((1, 2)) * 2 / (count * (count - 1))

    xx, yy, xy = (
        compute_kernel_mean(x, x, unbiased),
        compute_kernel_mean(y, y, unbiased),
        compute_kernel_mean(x, y, False),
    )
    terms = torch.stack([xx, yy, xy], dim=1).detach() + get_kernel_constant(kernel)
    return (xx + yy - 2 * xy).to(dtype), terms.to(dtype)
