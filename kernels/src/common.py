"""Helpers for all Triton kernels.

A Python float reaches a GPU as float32 unless its parameter is annotated `tl.float64`, and so does a literal
that is compared with a tensor or assigned to a name. Every launch states `enable_fp_fusion`, whose default differs
between versions of Triton.
"""

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def get_row_stride(tensor: Tensor | None) -> int:
    """Return the stride of axis 0, or 0 for None and for one element, which broadcasts over the rows."""
    return tensor.stride(0) if tensor is not None and tensor.numel() > 1 else 0


@triton.jit
def load_float32(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def load_coefficient(pointer: tl.tensor, row: tl.tensor, stride: tl.tensor) -> tl.tensor:
    value = tl.load(pointer + row * stride)
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value.to(tl.float64)


@triton.jit
def store_rounded(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    tl.store(pointer, value.to(pointer.dtype.element_ty), mask)


@triton.jit
def compute_exp_and_expm1(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return (exp(x), expm1(x)) in float64. Triton's own expm1 is in libdevice, which the interpreter lacks."""
    series = x * (1 / 14) + 1
    for n in tl.static_range(13, 1, -1):
        series = series * x * (1 / n) + 1
    value = tl.exp(x)
    return value, tl.where(tl.abs(x) < 0.25, series * x, value - 1)
