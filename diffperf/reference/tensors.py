"""Dtype and shape conventions, and reductions, that the ops share."""

import torch
from torch import Tensor


def get_compute_dtype(*data: Tensor) -> torch.dtype:
    """Return float64 if any tensor in `data` is float64, and otherwise float32."""
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in data) else torch.float32


def reshape_per_sample_float64(coefficient: Tensor, data: Tensor) -> Tensor:
    """Return the (B,) or scalar `coefficient` in float64, reshaped to broadcast against the (B, ...) `data`."""
    return coefficient.double().reshape(coefficient.numel(), *[1] * (data.ndim - 1))


def compute_sample_mean(values: Tensor) -> Tensor:
    return values.unsqueeze(-1).flatten(1).mean(1)


def subtract_centre(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Subtract the detached mean. The norm is invariant to it, and float32 is accurate only without it."""
    return values - values.detach().mean(dims, keepdim=True)


def standardise(values: Tensor, dims: tuple[int, ...], eps: float) -> Tensor:
    values = values - values.mean(dims, keepdim=True)
    return values * (values.square().mean(dims, keepdim=True) + eps).rsqrt()
