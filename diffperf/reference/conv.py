"""The U-Nets' convolution with fused upsampling, scale and residual. It follows autocast, as F.conv2d does."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _upsample_and_convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Nearest upsampling and a 3×3 convolution equal one transposed 4×4 convolution, at 4/9 of the FLOPs.
    padded = F.pad(weight.flip(2, 3).permute(1, 2, 3, 0), (0, 0, 1, 1, 1, 1))
    rows = padded[:, 1:] + padded[:, :-1]
    merged = (rows[:, :, 1:] + rows[:, :, :-1]).contiguous().permute(0, 3, 1, 2)
    return F.conv_transpose2d(x, merged, bias, stride=2, padding=1)


def _add_upsampled(y: Tensor, residual: Tensor, alpha: float) -> Tensor:
    batch, channels, height, width = residual.shape
    # Columns are repeated and rows broadcast. A backward pass that sums over both at once is slow.
    rows = torch.stack([residual.permute(0, 2, 3, 1)] * 2, dim=3).reshape(batch, height, 1, 2 * width * channels)
    total = torch.add(y.permute(0, 2, 3, 1).reshape(batch, height, 2, 2 * width * channels), rows, alpha=alpha)
    return total.reshape(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def block_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    upsample: bool,
    scale: float,
    residual_scale: float,
) -> Tensor:
    if scale != 1:  # The weight has fewer elements to scale than the output.
        weight, bias = weight * scale, None if bias is None else bias * scale
    y = _upsample_and_convolve(x, weight, bias) if upsample else F.conv2d(x, weight, bias, padding=weight.shape[2] // 2)
    if residual is None:
        return y
    if residual.shape[2] == y.shape[2]:
        return torch.add(y, residual, alpha=residual_scale)
    return _add_upsampled(y, residual, residual_scale)
