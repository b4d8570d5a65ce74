"""MeanFlow (Geng, Deng, Bai, Kolter and He, 2025)."""

from torch import Tensor

from diffperf.reference.tensors import get_compute_dtype, reshape_per_sample_float64


def meanflow_loss(u: Tensor, u_dot: Tensor, v: Tensor, t: Tensor, r: Tensor, power: float, eps: float) -> Tensor:
    error = (
        u.double() - v.double() + (reshape_per_sample_float64(t, u) - reshape_per_sample_float64(r, u)) * u_dot.double()
    )
    squared = error.square().unsqueeze(-1).flatten(1).sum(1)
    return (squared / (squared.detach() + eps) ** power).to(get_compute_dtype(u, u_dot, v))
