"""EDM preconditioning (Karras, Aittala, Aila and Laine, 2022)."""

import torch
from torch import Tensor

from diffperf.reference.schedules import compute_preconditioning
from diffperf.reference.tensors import compute_sample_mean, get_compute_dtype, reshape_per_sample_float64


def compute_prediction_error(f: Tensor, x0: Tensor, x: Tensor, sigma: Tensor, sigma_data: float) -> Tensor:
    """Return the residual `(x0 - c_skip * x) / c_out - f` in float64, with the shape of `f`."""
    c_skip, c_out, _ = compute_preconditioning(sigma, sigma_data)
    return (x0.double() - c_skip * x.double()) / c_out - f.double()


def edm_input(x0: Tensor, noise: Tensor, sigma: Tensor, sigma_data: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    sigma = reshape_per_sample_float64(sigma, x0)
    x = x0.double() + sigma * noise.double()
    _, _, c_in = compute_preconditioning(sigma, sigma_data)
    return x.to(torch.promote_types(x0.dtype, noise.dtype)), (x * c_in).to(dtype)


def edm_output(f: Tensor, x: Tensor, sigma: Tensor, sigma_data: float) -> Tensor:
    c_skip, c_out, _ = compute_preconditioning(reshape_per_sample_float64(sigma, f), sigma_data)
    return (f.double() * c_out + x.double() * c_skip).to(torch.promote_types(f.dtype, x.dtype))


def edm_loss(f: Tensor, x0: Tensor, x: Tensor, sigma: Tensor, sigma_data: float) -> Tensor:
    error = compute_prediction_error(f, x0, x, reshape_per_sample_float64(sigma, f), sigma_data)
    return compute_sample_mean(error.square()).to(get_compute_dtype(f, x0, x))
