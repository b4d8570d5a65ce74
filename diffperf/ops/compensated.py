"""The EDM ops and `td_residual` in plain float32 PyTorch, for torch.compile to fuse with their neighbours on a GPU.

The reference's float64 is too slow there. A target is kept as the sum of two floats instead. Its large part is made of
exact products, so nothing depends on whether the compiler fuses a product with a sum.
"""

import torch
from torch import Tensor

from diffperf.reference.schedules import compute_preconditioning
from diffperf.reference.tensors import compute_sample_mean, reshape_per_sample_float64

Pair = tuple[Tensor, Tensor | float]  # a value, as a large part and a small one


def _round_to_leading_bits(x: Tensor) -> Tensor:
    """Rounded to 12 bits, so that the product of two is exact."""
    return ((x.view(torch.int32) + 0x800) & -0x1000).view(torch.float32)


def _add_exactly(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    total = a + b
    of_b = total - a
    return total, (a - (total - of_b)) + (b - of_b)


def _multiply_pair(factor: Tensor, x: Pair) -> tuple[Tensor, Tensor]:
    """Of a float64 factor for each sample, to about 35 bits."""
    high, leading = _round_to_leading_bits(factor.float()), _round_to_leading_bits(x[0])
    return high * leading, high * ((x[0] - leading) + x[1]) + (factor - high).float() * (x[0] + x[1])


def _combine_pairs(a: Tensor, x: Pair, b: Tensor, y: Pair) -> tuple[Tensor, Tensor]:
    """a x + b y."""
    first, second = _multiply_pair(a, x), _multiply_pair(b, y)
    high, low = _add_exactly(first[0], second[0])
    return high, low + (first[1] + second[1])


def _compute_coefficients(sigma: Tensor, like: Tensor, sigma_data: float) -> tuple[Tensor, ...]:
    """σ, c_skip, c_out and c_in. The compiler may work them out again for each element, so they are float32."""
    sigma = sigma.float().reshape(sigma.numel(), *[1] * (like.ndim - 1))
    larger = sigma.abs().clamp(min=sigma_data)  # keeps the squares in range
    noise, data = sigma / larger, sigma_data / larger
    inverse_norm = (noise * noise + data * data).rsqrt()
    return sigma, (data * inverse_norm).square(), noise * inverse_norm * sigma_data, inverse_norm / larger


def edm_input(x0: Tensor, noise: Tensor, sigma: Tensor, sigma_data: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    sigma, _, _, c_in = _compute_coefficients(sigma, x0, sigma_data)
    x = x0.float() + sigma * noise.float()
    return x.to(torch.promote_types(x0.dtype, noise.dtype)), (x * c_in).to(dtype)


def edm_output(f: Tensor, x: Tensor, sigma: Tensor, sigma_data: float) -> Tensor:
    _, c_skip, c_out, _ = _compute_coefficients(sigma, f, sigma_data)
    return (f.float() * c_out + x.float() * c_skip).to(torch.promote_types(f.dtype, x.dtype))


def edm_loss(f: Tensor, x0: Tensor, x: Tensor, sigma: Tensor, sigma_data: float) -> Tensor:
    c_skip, c_out, _ = compute_preconditioning(reshape_per_sample_float64(sigma, f), sigma_data)
    # At low noise x0 and x cancel, so their difference is taken first. No term is then far larger than the target.
    whole, x = c_skip.round(), x.float()
    near = _add_exactly(x0.float(), -whole.float() * x)
    high, low = _combine_pairs(1 / c_out, near, (whole - c_skip) / c_out, (x, 0.0))
    return compute_sample_mean(((high - f.float()) + low).square())


def td_residual(d: Tensor, d_target: Tensor, x0: Tensor, gain: Tensor, gain_target: Tensor, weight: Tensor) -> Tensor:
    gain, gain_target, d = reshape_per_sample_float64(gain, d), reshape_per_sample_float64(gain_target, d), d.float()
    fixed = d.detach()
    # In this form equal predictions with equal gains give exactly zero.
    error, gap = _add_exactly(x0.float(), -fixed), _add_exactly(d_target.float(), -fixed)
    high, low = _combine_pairs(gain - gain_target, error, gain_target, gap)
    residual = (high + low) - gain.float() * (d - fixed)  # the last term is zero, and carries the gradient
    return compute_sample_mean(residual.square()) * weight.float().flatten()
