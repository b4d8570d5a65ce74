"""The operands of a kernel, which sees only an address and trusts it.

The public ops have validated their arguments, but autograd hands a backward pass whatever a saved-tensor hook returns,
and torch negates and zeroes some tensors by a flag alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from diffperf.backends.plans import CACHEABLE_TYPES
from diffperf.ops import layout
from diffperf.runtime.torch_internals import FakeTensor, FunctionalTensor, is_lazy_zero

TensorList = Sequence[Any]  # Tensors, and None for those that a call lacks.
type Allocator = Callable[[], Any]

DATA = (torch.float32, torch.bfloat16, torch.float16)  # The dtypes that every kernel reads.
FLOATS = (*DATA, torch.float64)
FLOAT32, FLOAT64 = (torch.float32,), (torch.float64,)

DENSE_ROWS, ANY_STRIDES = "dense rows", "any strides"  # What some kernels accept in place of an axis order.


class CarriesTangent(Tensor):
    """The base class of the dual tensors inside `diffperf.jvp`."""

    value: Tensor

    def __init_subclass__(cls) -> None:
        CACHEABLE_TYPES.add(cls)


class OperandError(RuntimeError):
    """A tensor that cannot be passed to a kernel."""


def intercepts_ops(tensor: Tensor) -> bool:
    """Return whether `tensor` is of a subclass, such as DTensor, that defines its own `__torch_dispatch__`."""
    if type(tensor) in (Tensor, nn.Parameter, FakeTensor, FunctionalTensor) or isinstance(tensor, CarriesTangent):
        return False
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def raise_operand_error(tensor: Tensor, expected: str) -> NoReturn:
    raise OperandError(
        f"a diffperf kernel needs {expected}, but got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
        " A saved-tensor hook must unpack to the dtype, shape and device that it packed; or use backend='reference'"
    )


def _has_layout(tensor: Tensor, order: Any) -> bool:
    if order is None:
        return tensor.is_contiguous()
    if type(order) is tuple:
        return tensor.permute(order).is_contiguous()
    return order is ANY_STRIDES or tensor.stride(-1) == 1


class _NoKernels:
    """The backend while torch.compile traces: every kernel returns at once."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None


class LaunchPlanner:
    """Collects what one kernel launch needs of its operands, and plans its outputs.

    `kernels` is the backend. While torch.compile traces, `is_tracing` is set, the kernels do nothing and no operand
    is checked. One planner for both keeps the traced shapes and strides equal to the real ones.
    """

    def __init__(self, kernels: Any, tensors: TensorList) -> None:
        self.is_tracing, self.kernels = kernels is None, _NoKernels() if kernels is None else kernels
        self.device = tensors[0].device
        self._indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.conversions: dict[int, Allocator] = {}  # For each operand that must be copied, the copy's buffer.

    def require(
        self, tensor: Tensor | None, shape: Sequence[int], order: Any = None, dtypes: tuple[torch.dtype, ...] = DATA
    ) -> Any:
        """Require `shape`, and have `tensor` copied unless it is dense in `order`, in `dtypes`, and has no lazy flag.

        Return the dtype in which the kernel gets it, or None for None.
        """
        if tensor is None or self.is_tracing:
            return None if tensor is None else tensor.dtype
        if tensor.shape != shape or tensor.device != self.device:
            raise_operand_error(tensor, f"shape {tuple(shape)} on {self.device}")
        dtype = tensor.dtype if tensor.dtype in dtypes else dtypes[0]
        if dtype != tensor.dtype and not (tensor.is_floating_point() and dtype.is_floating_point):
            raise_operand_error(tensor, str(dtype))  # An integer would lose its meaning.
        if dtype != tensor.dtype or not _has_layout(tensor, order) or tensor.is_neg() or is_lazy_zero(tensor):
            order = order if type(order) is tuple else None
            self.conversions[self._indices[id(tensor)]] = self.plan_output(shape, dtype, order)
        return dtype

    def require_ndim(self, tensor: Tensor, ndim: int) -> None:
        if tensor.ndim != ndim:
            raise_operand_error(tensor, f"{ndim} axes")

    def require_coefficient(self, tensor: Tensor, row_count: int) -> None:
        """Require one float, or one for each of `row_count` rows at any stride."""
        if self.is_tracing:
            return
        if tensor.numel() != 1 and (tensor.numel() != row_count or tensor.shape[0] != row_count):
            raise_operand_error(tensor, f"1 or {row_count} numbers on {self.device}")
        self.require(tensor, tensor.shape, ANY_STRIDES, FLOATS)

    def plan_output(self, shape: Sequence[int], dtype: torch.dtype | None, order: layout.Order = None) -> Allocator:
        """Return a function that allocates an output, or that returns None if `dtype` is None."""
        return self._plan_allocation(shape, layout.compute_strides(shape, order), dtype)

    def plan_output_like(self, tensor: Tensor | None, dtype: torch.dtype | None) -> Allocator:
        """Plan an output with the shape and layout of `tensor`, as a parameter's gradient must have."""
        if tensor is None or dtype is None:
            return type(None)
        return self._plan_allocation(tensor.shape, torch.empty_like(tensor).stride(), dtype)

    def _plan_allocation(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype | None) -> Allocator:
        if dtype is None:
            return type(None)
        return partial(torch.empty_strided, tuple(shape), tuple(strides), dtype=dtype, device=self.device)
