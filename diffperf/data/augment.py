"""EDM's non-leaking augmentation (Karras et al. 2022, appendix F.2).

The network is conditioned on each image's transform through nine labels, which are zero when sampling:

    0, 1   flip left to right, flip top to bottom    0 or 1
    2      zoom by 2^(a/5)                           a
    3, 4   rotate anticlockwise by θ                 cos θ − 1, sin θ
    5, 6   stretch by 2^(a/5) along the axis at φ,   a cos φ, a sin φ
           and shrink as much across it
    7, 8   shift right and down                      in eighths of the width and of the height

The flips come first and the rest follow in this order. Angles are as seen with the first row on top.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

AUGMENT_LABEL_COUNT = 9

_OCTAVES = 0.2  # Of zoom or stretch, for a label of 1.
_SHIFT = 1 / 8  # Of the image's side, for a label of 1.
_RADIUS = 4  # Of the low-pass filter, in pixels.
_ROLL_OFF = 0.4


def sample_augment_labels(count: int, probability: float, device: torch.device | str) -> Tensor:
    """Sample (count, 9) labels. Each transform is enabled with `probability`, and the first flip is always enabled.

    An enabled flip is applied with probability 0.5, and half of the stretches lie along the image's axes.
    """
    coins = (torch.rand(3, count, device=device, dtype=torch.float32) < 0.5).float()
    horizontal_flip, vertical_flip, oblique = coins
    zoom, stretch, right, down = torch.randn(4, count, device=device, dtype=torch.float32)
    turn, axis = (torch.rand(2, count, device=device, dtype=torch.float32) - 0.5) * math.tau
    axis = axis * oblique
    optional = [
        [vertical_flip],
        [zoom],
        [turn.cos() - 1, turn.sin()],
        [stretch * axis.cos(), stretch * axis.sin()],
        [right, down],
    ]
    chosen = torch.rand(len(optional), count, device=device) < probability
    columns = [torch.where(on, column, 0) for on, group in zip(chosen, optional, strict=True) for column in group]
    return torch.stack([horizontal_flip, *columns], dim=1)


def augment(x0: Tensor, labels: Tensor) -> Tensor:
    """Transform (B, C, H, W) images as their labels say. An image that is at most flipped keeps its exact values."""
    if x0.ndim != 4 or labels.shape != (len(x0), AUGMENT_LABEL_COUNT):
        shapes = f"{tuple(x0.shape)} and {tuple(labels.shape)}"
        raise ValueError(f"augment needs (B, C, H, W) images and (B, {AUGMENT_LABEL_COUNT}) labels, not {shapes}")
    active = (labels != 0)[:, :, None, None]
    flipped = torch.where(active[:, :1], x0.flip(3), x0)
    flipped = torch.where(active[:, 1:2], flipped.flip(2), flipped)
    dtype = torch.promote_types(x0.dtype, torch.float32)
    with torch.autocast(x0.device.type, enabled=False):
        warped = _warp_images(flipped.to(dtype), labels[:, 2:].to(dtype))
    return torch.empty_like(x0).copy_(torch.where(active[:, 2:].any(1, keepdim=True), warped, flipped))


def _warp_images(images: Tensor, geometry: Tensor) -> Tensor:
    """Resample at twice the resolution, so that the transform neither blurs nor aliases."""
    height, width = images.shape[2:]
    up_y, down_y, y = _build_filters(height, images)
    up_x, down_x, x = _build_filters(width, images)
    x, y = _invert_transform(x, y[:, None], geometry, width, height)
    grid = torch.stack([x * (2 / max(width - 1, 1)), y * (2 / max(height - 1, 1))], dim=-1)
    fine = grid_sample(up_y @ images @ up_x.T, grid, mode="bilinear", padding_mode="reflection", align_corners=True)
    return down_y @ fine @ down_x.T


def _invert_transform(x: Tensor, y: Tensor, geometry: Tensor, width: int, height: int) -> tuple[Tensor, Tensor]:
    """Apply the inverse transform to the points (x, y), in pixels right of and below the centre."""
    zoom, cos_less_one, sin, along, across, right, down = geometry.T[:, :, None, None]
    x, y = x - right * (width * _SHIFT), y - down * (height * _SHIFT)

    # (a, φ) and (−a, φ + π) share their labels but are opposite stretches. The labels denote the one with |φ| ≤ π/2.
    amount = torch.hypot(along, across).copysign(along) * (_OCTAVES * math.log(2))
    doubled = 2 * torch.atan2(across, along)
    even, odd, shear = amount.cosh(), amount.sinh() * doubled.cos(), amount.sinh() * doubled.sin()
    x, y = (even - odd) * x + shear * y, shear * x + (even + odd) * y

    shrink = torch.exp2(-_OCTAVES * zoom)
    cos, sin = shrink * (cos_less_one + 1), shrink * sin
    return cos * x - sin * y, sin * x + cos * y


def _build_filters(size: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return one axis's 2× upsampling and downsampling matrices, and the centred positions that the second reads."""
    halves = torch.arange(-2 * _RADIUS, 2 * (size + _RADIUS) - 1, device=like.device, dtype=like.dtype) / 2
    wholes = halves[::2]
    pixels = wholes[_RADIUS:-_RADIUS]
    # The image is padded by reflection.
    mirrored = size - 1 - (wholes % max(2 * size - 2, 1) - (size - 1)).abs()
    up = _compute_low_pass(halves[2 * _RADIUS : -2 * _RADIUS], wholes) @ (mirrored[:, None] == pixels).to(like.dtype)
    return up, _compute_low_pass(pixels, halves), halves - (size - 1) / 2


def _compute_low_pass(targets: Tensor, sources: Tensor) -> Tensor:
    """Return root-raised-cosine weights. Unlike a windowed sinc, they keep the Nyquist frequency in a round trip."""
    t = targets[:, None] - sources
    flanks = sum(torch.sinc(_ROLL_OFF * t + side) * torch.cos(math.pi * (t + side)) for side in (-0.25, 0.25))
    weights = ((1 - _ROLL_OFF) * torch.sinc((1 - _ROLL_OFF) * t) + _ROLL_OFF * flanks) * (t.abs() <= _RADIUS)
    return weights / weights.sum(1, keepdim=True)
