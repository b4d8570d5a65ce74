"""The U-Nets' group norm, with its modulation, SiLU and dropout."""

import math

import torch.nn.functional as F
from torch import Tensor

from diffperf.reference.dropout import compute_keep_scale, make_keep_mask
from diffperf.reference.tensors import get_compute_dtype, standardise, subtract_centre


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    seed: Tensor | None,
    eps: float,
    silu: bool,
    dropout: float,
) -> Tensor:
    dtype = get_compute_dtype(*(t for t in (x, weight, bias, add, scale, shift) if t is not None))
    batch, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    grouped = (groups, channels // groups, 1)

    y = subtract_centre(x.to(dtype).reshape(batch, *grouped[:2], positions), (2, 3))
    if add is not None:
        y = y + subtract_centre(add.to(dtype).reshape(batch, *grouped), (2, 3))
    y = standardise(y, (2, 3), eps)
    if weight is not None:
        y = y * weight.to(dtype).reshape(grouped)
    if bias is not None:
        y = y + bias.to(dtype).reshape(grouped)
    if scale is not None:
        y = y * (1 + scale.to(dtype).reshape(batch, *grouped))
    if shift is not None:
        y = y + shift.to(dtype).reshape(batch, *grouped)
    if silu:
        y = F.silu(y)
    if seed is not None:
        y = (
            y
            * make_keep_mask(seed, batch * channels, positions, dropout).reshape(y.shape)
            * compute_keep_scale(dropout)
        )
    return y.reshape(x.shape).to(x.dtype)
