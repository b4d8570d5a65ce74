"""Double-float arithmetic on (high, low) pairs of float32, with about 48 bits, as in csrc/cuda/compensated.cuh.

Consumer GPUs run float64 at 1/64 of the float32 rate. Launch a kernel that uses these functions with
`enable_fp_fusion=False`: they recover rounding errors, so the compiler must not contract products and sums into FMAs.
"""

import triton
import triton.language as tl

from diffperf.kernels.common import INTERPRETED


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # the interpreter's tl.fma rounds the product
        a, b, c = a.to(tl.float64), b.to(tl.float64), c.to(tl.float64)
    return tl.fma(a, b, c).to(tl.float32)


@triton.jit
def split_float64(wide: tl.tensor) -> tl.tuple:
    high = wide.to(tl.float32)
    return high, (wide - high.to(tl.float64)).to(tl.float32)


@triton.jit
def round_to_float32(x: tl.tuple) -> tl.tensor:
    high, low = x
    return high + low


@triton.jit
def two_sum(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    total = a + b
    rounded_b = total - a
    return total, (a - (total - rounded_b)) + (b - rounded_b)


@triton.jit
def add_float(x: tl.tuple, y: tl.tensor) -> tl.tuple:
    x_high, x_low = x
    high, low = two_sum(x_high, y)
    return high, low + x_low


@triton.jit
def add(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    y_high, y_low = y
    high, low = add_float(x, y_high)
    return high, low + y_low


@triton.jit
def multiply_float(k: tl.tuple, x: tl.tensor) -> tl.tuple:
    k_high, k_low = k
    high = k_high * x
    return high, _fma(k_low, x, _fma(k_high, x, -high))


@triton.jit
def multiply(k: tl.tuple, x: tl.tuple) -> tl.tuple:
    k_high, _k_low = k
    x_high, x_low = x
    high, low = multiply_float(k, x_high)
    return high, _fma(k_high, x_low, low)
