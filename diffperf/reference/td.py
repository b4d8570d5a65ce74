"""The weighted temporal-difference residual of diffusion models."""

import torch
from torch import Tensor

from diffperf.reference.edm import compute_prediction_error
from diffperf.reference.schedules import SigmaGrid, compute_preconditioning, compute_td_weight
from diffperf.reference.tensors import compute_sample_mean, get_compute_dtype, reshape_per_sample_float64


def td_loss(
    f: Tensor,
    f_target: Tensor,
    x0: Tensor,
    x: Tensor,
    x_target: Tensor,
    sigma: Tensor,
    span: float,
    stride: float,
    lam: float,
    weighting: str,
    coupling: str,
    sigma_data: float,
    grid: SigmaGrid,
) -> Tensor:
    sigma = reshape_per_sample_float64(sigma, f)
    index = grid.index(sigma)
    has_target = (sigma >= grid.sigma_min) & (sigma <= grid.sigma_max)
    has_target &= index <= grid.steps - 1 - span - stride
    sigma_target = grid.sigma(index + span)

    def compute_gain(start: Tensor, end: Tensor) -> Tensor:
        """Return the derivative of the posterior mean at `end` w.r.t. the raw network output at `start`."""
        _, c_out, _ = compute_preconditioning(start, sigma_data)
        return (1 - (end / start) ** (2 if coupling == "markov" else 1)) * c_out

    u = compute_gain(sigma, grid.sigma(index + stride))
    v = compute_gain(sigma_target, grid.sigma(index + span + stride))
    weight = compute_td_weight(u, v, weighting)

    error = compute_prediction_error(f, x0, x, sigma, sigma_data)
    target_error = compute_prediction_error(f_target, x0, x_target, sigma_target, sigma_data)
    # Masked before the product, so that a NaN in an unused target reaches no gradient.
    residual = torch.where(has_target, weight.sqrt() * u, 1) * error
    residual = residual - torch.where(has_target, weight.sqrt() * v * target_error, 0)
    loss = compute_sample_mean(residual.square() + lam * error.square())
    return loss.to(get_compute_dtype(f, f_target, x0, x, x_target))


def td_residual(d: Tensor, d_target: Tensor, x0: Tensor, gain: Tensor, gain_target: Tensor, weight: Tensor) -> Tensor:
    dtype = get_compute_dtype(d, d_target, x0)
    gain, gain_target, weight = (reshape_per_sample_float64(column, d) for column in (gain, gain_target, weight))
    d, d_target, x0 = d.double(), d_target.double(), x0.double()
    return compute_sample_mean(weight * (gain * (x0 - d) - gain_target * (x0 - d_target)).square()).to(dtype)
