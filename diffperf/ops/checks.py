"""Argument validation. Each error names its argument, and no check reads a tensor's values."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from diffperf.ops.operands import FLOATS, intercepts_ops


def check_float_tensor(name: str, value: Tensor, min_ndim: int = 0) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value.dtype}")
    if value.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {value.layout}")
    if min_ndim and value.ndim < min_ndim:
        raise ValueError(f"{name} needs at least {min_ndim} axes, but has shape {tuple(value.shape)}")


def check_device(name: str, value: Tensor, device: torch.device) -> None:
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the data is on {device}")


def check_tensor(name: str, value: Tensor, shape: Sequence[int], device: torch.device) -> None:
    check_float_tensor(name, value)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(value.shape)}")
    check_device(name, value, device)


def check_batches(first_name: str, first: Tensor, **others: Tensor) -> None:
    """Check that all tensors have one shape (B, ...) and one device."""
    check_float_tensor(first_name, first, min_ndim=1)
    for name, value in others.items():
        check_tensor(name, value, first.shape, first.device)


def check_no_grad(name: str, value: Tensor) -> None:
    if value.requires_grad:
        raise ValueError(f"{name} requires grad, but no gradient flows to it; pass {name}.detach()")


def convert_number(value: Any, data: Any) -> Any:
    """Return a number as a float64 tensor on the device of `data`, and anything else as it is."""
    if isinstance(value, Tensor) or not isinstance(data, Tensor) or not isinstance(value, (float, int, Real)):
        return value
    if intercepts_ops(data):  # A DTensor mixes only with its own kind.
        return data.new_ones((), dtype=torch.float64) * value
    if torch.compiler.is_compiling():
        # A product keeps the number symbolic, where torch.full would recompile for each value.
        return torch.ones((), dtype=torch.float64, device=data.device) * value
    return torch.full((), float(value), dtype=torch.float64, device=data.device)


def check_coefficient(name: str, value: Tensor, data: Tensor) -> None:
    """Check that a result of `convert_number` has one number, or one for each row of `data`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}")
    check_tensor(name, value, value.shape, data.device)
    check_no_grad(name, value)
    row_count, size = data.shape[0], value.numel()
    if size != 1 and (size != row_count or value.shape[0] != row_count):
        raise ValueError(f"{name} must be one number or have shape ({row_count},), not {tuple(value.shape)}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> float:
    """Return the index of `value`, as the kernels' option lists hold it."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    return float(choices.index(value))


def check_flag(name: str, value: bool) -> float:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return float(value)


def check_finite(name: str, value: float) -> float:
    if type(value) is not float and not isinstance(value, (int, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def check_positive(name: str, value: float) -> float:
    if check_finite(name, value) <= 0:
        raise ValueError(f"{name} must be positive, not {value}")
    return float(value)


def check_non_negative(name: str, value: float) -> float:
    if check_finite(name, value) < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return float(value)


def check_integer(name: str, value: int, minimum: int) -> int:
    if not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def resolve_output_dtype(dtype: torch.dtype | None, default: torch.dtype) -> torch.dtype:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype}")
    return default if dtype is None else dtype
