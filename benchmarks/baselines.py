"""The ops as a competent PyTorch user would write them: float32 data, default options, stock layers."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

SIGMA_DATA = 0.5
STEPS, SIGMA_MIN, SIGMA_MAX, RHO = 18, 0.002, 80.0, 7.0
SPAN, STRIDE, LAM = 1.0, 0.25, 0.5


def _reshape_per_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.float().reshape(-1, *[1] * (like.ndim - 1))


def laplace_mmd(x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    x, y, w = x.flatten(2).float(), y.flatten(2).float(), scale.float()[:, None, None]

    def mean_kernel(u: Tensor, v: Tensor) -> Tensor:
        distance = (u[:, :, None] - v[:, None]).square().sum(-1).clamp(min=1e-8).sqrt()
        return torch.exp(-w * distance).mean((1, 2))

    return mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y)


def laplace_mmd_by_cdist(x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    """For larger groups, where differences take too much memory and matrix products are faster."""
    x, y, w = x.float(), y.float(), scale.float()[:, None, None]
    xx, yy, xy = (torch.exp(-w * torch.cdist(u, v)).mean((1, 2)) for u, v in ((x, x), (y, y), (x, y)))
    return xx + yy - 2 * xy


def mmd_by_products(x: Tensor, y: Tensor, kernel: Callable[[Tensor], Tensor]) -> Tensor:
    """Of two sets, with a kernel of the squared distance."""

    def mean(u: Tensor, v: Tensor) -> Tensor:
        return kernel(u.square().sum(-1)[..., None] + v.square().sum(-1)[..., None, :] - 2 * u @ v.mT).mean((-2, -1))

    return mean(x, x) + mean(y, y) - 2 * mean(x, y)


def imm_loss(
    f: Tensor, f_target: Tensor, x0: Tensor, noise: Tensor, t: Tensor, r: Tensor, s: Tensor, a: int = 1, b: int = 4
) -> Tensor:
    size = f[0].numel()
    f, f_target, x0, noise = (data.float().reshape(len(t), -1, size) for data in (f, f_target, x0, noise))

    def jump(output: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        norm = (1 - start) ** 2 + start**2
        c_skip = ((1 - s) * (1 - start) + s * start) / norm
        c_out = -SIGMA_DATA * (start - s) * norm.rsqrt()
        noisy = torch.lerp(x0, noise, _reshape_per_sample(start, f))
        return _reshape_per_sample(c_skip, f) * noisy + _reshape_per_sample(c_out, f) * output, c_out

    student, c_out = jump(f, t)
    target, _ = jump(f_target, r)
    weight = torch.sigmoid(b - 2 * torch.log((1 - t) / t)) * (1 - t) ** (a - 1) / (t * ((1 - t) ** 2 + t**2))
    return weight.float() * laplace_mmd(student, target, 1 / (c_out.abs() * size))


def meanflow_loss(u: Tensor, u_dot: Tensor, v: Tensor, t: Tensor, r: Tensor) -> Tensor:
    squared = (u.float() - v + _reshape_per_sample(t - r, u) * u_dot.float()).square().flatten(1).sum(1)
    return squared / (squared.detach() + 1e-3) ** 0.75


def _compute_coefficients(sigma: Tensor) -> tuple[Tensor, Tensor]:
    norm = sigma**2 + SIGMA_DATA**2
    return SIGMA_DATA**2 / norm, sigma * SIGMA_DATA * norm.rsqrt()


def _compute_prediction_error(f: Tensor, x0: Tensor, x: Tensor, sigma: Tensor) -> Tensor:
    c_skip, c_out = _compute_coefficients(_reshape_per_sample(sigma, f))
    return (x0 - c_skip * x) / c_out - f.float()


def edm_input(x0: Tensor, noise: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    sigma = _reshape_per_sample(sigma, x0)
    x = torch.addcmul(x0, sigma, noise)
    return x, x * (sigma**2 + SIGMA_DATA**2).rsqrt()


def edm_output(f: Tensor, x: Tensor, sigma: Tensor) -> Tensor:
    c_skip, c_out = _compute_coefficients(_reshape_per_sample(sigma, f))
    return torch.addcmul(c_skip * x, c_out, f.float())


def edm_loss(f: Tensor, x0: Tensor, x: Tensor, sigma: Tensor) -> Tensor:
    return _compute_prediction_error(f, x0, x, sigma).square().flatten(1).mean(1)


def td_loss(f: Tensor, f_target: Tensor, x0: Tensor, x: Tensor, x_target: Tensor, sigma: Tensor) -> Tensor:
    sigma = sigma.float().flatten()
    top = math.pow(SIGMA_MAX, 1 / RHO)
    slope = (math.pow(SIGMA_MIN, 1 / RHO) - top) / (STEPS - 1)
    index = (sigma ** (1 / RHO) - top) / slope

    def later(offset: float) -> Tensor:
        return (top + (index + offset).clamp(0, STEPS - 1) * slope) ** RHO

    sigma_target = later(SPAN)
    u = (1 - (later(STRIDE) / sigma) ** 2) * _compute_coefficients(sigma)[1]
    v = (1 - (later(SPAN + STRIDE) / sigma_target) ** 2) * _compute_coefficients(sigma_target)[1]
    has_target = (index >= 0) & (index <= STEPS - 1 - SPAN - STRIDE)

    error = _compute_prediction_error(f, x0, x, sigma)
    residual = _reshape_per_sample(u, f) * error - _reshape_per_sample(v, f) * _compute_prediction_error(
        f_target, x0, x_target, sigma_target
    )
    edm = error.square().flatten(1).mean(1)
    td = residual.square().flatten(1).mean(1) / (u**2 + v**2).clamp(min=1e-20)
    return torch.where(has_target, td, edm) + LAM * edm


def td_residual(d: Tensor, d_target: Tensor, x0: Tensor, gain: Tensor, gain_target: Tensor, weight: Tensor) -> Tensor:
    residual = _reshape_per_sample(gain, d) * (x0 - d) - _reshape_per_sample(gain_target, d) * (x0 - d_target)
    return weight * residual.square().flatten(1).mean(1)


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """For tangents. Torch's fused kernels have no forward mode, and its math kernel would widen 16 bits to float32."""
    return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, *, groups: int) -> Tensor:
    return F.group_norm(x, groups, weight.to(x.dtype), bias.to(x.dtype))


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor, add: Tensor, *, groups: int) -> Tensor:
    return F.silu(group_norm(x + add[:, :, None, None], weight, bias, groups=groups))


def layer_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift[:, None], F.layer_norm(x, x.shape[2:], eps=1e-6), 1 + scale[:, None])


def gated_layer_norm_modulate(
    x: Tensor, branch: Tensor, gate: Tensor, scale: Tensor, shift: Tensor
) -> tuple[Tensor, Tensor]:
    h = torch.addcmul(x, gate[:, None], branch)
    return h, layer_norm_modulate(h, scale, shift)
