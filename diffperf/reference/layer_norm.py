"""DiT's modulated layer norm and gated residual."""

import torch
from torch import Tensor

from diffperf.reference.tensors import get_compute_dtype, standardise, subtract_centre


def gated_residual(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    dtype = get_compute_dtype(x, branch, gate)
    return (x.to(dtype) + gate.to(dtype)[:, None] * branch.to(dtype)).to(x.dtype)


def layer_norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    compute_dtype = torch.promote_types(get_compute_dtype(x, scale, shift), dtype)
    normalised = standardise(subtract_centre(x.to(compute_dtype), (2,)), (2,), eps)
    return (normalised * (1 + scale.to(compute_dtype)[:, None]) + shift.to(compute_dtype)[:, None]).to(dtype)
