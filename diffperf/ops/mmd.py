"""The grouped maximum mean discrepancy (MMD)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from diffperf.backends import registry
from diffperf.backends.interface import MmdOptions, MmdShape
from diffperf.backends.plans import Plan, cache_plans
from diffperf.ops import checks, layout
from diffperf.ops.autograd import CallInfo, bind_function, compute_reference_gradients, needs_reference_backward
from diffperf.ops.dispatch import Numbers, kernel
from diffperf.ops.large_sets import compute_large_set_mmd, compute_reference_mmd
from diffperf.ops.operands import FLOAT64, FLOATS, LaunchPlanner, TensorList, raise_operand_error
from diffperf.ops.spec import Example, Op
from diffperf.reference import mmd as reference
from diffperf.reference.tensors import get_compute_dtype

LARGEST_SMALL_SET = 64  # Up to this many points, a group saves gradient coefficients for each pair.


def plan_mmd_forward(
    planner: LaunchPlanner, shape: MmdShape, data_count: int, numbers: Numbers, dtype: torch.dtype, with_terms: bool
) -> Plan:
    """Plan the loss, its terms if asked for, and the backward pass's state. Coefficients follow the data."""
    kernels, new_loss = planner.kernels, planner.plan_output((shape.groups,), dtype)
    new_terms = planner.plan_output((shape.groups, 3), dtype if with_terms else None)
    new_state = planner.plan_output((shape.groups, shape.state_size), torch.float64)

    def launch(*tensors: Tensor) -> TensorList:
        loss, terms, state = new_loss(), new_terms(), new_state()
        kernels.mmd_forward(shape, tensors[:data_count], tensors[data_count:], numbers, state, loss, terms)
        return loss, terms, state

    return launch


def require_mmd_state(planner: LaunchPlanner, shape: MmdShape, state: Tensor, grad_loss: Tensor) -> None:
    if state.dtype != torch.float64:  # Its coefficients cancel, so rounded ones would give noise.
        raise_operand_error(state, "its state in float64")
    planner.require(state, (shape.groups, shape.state_size), None, FLOAT64)
    planner.require_coefficient(grad_loss, shape.groups)


def _require_sets(planner: LaunchPlanner, x: Tensor, y: Tensor, group_count: int) -> tuple[MmdShape, layout.Order]:
    for points in (x, y):
        if points.ndim < 2:
            raise_operand_error(points, "at least 2 axes")
    m, n, order = x.shape[1], y.shape[1], layout.find_sample_order(x, 2)
    planner.require(x, (group_count, m, *x.shape[2:]), order, FLOATS)
    planner.require(y, (group_count, n, *x.shape[2:]), order, FLOATS)
    is_exact = m != n or torch.float64 in (x.dtype, y.dtype)
    return MmdShape(group_count, m, n, math.prod(x.shape[2:]), False, is_exact), order


@kernel("mmd")
def grouped_mmd_forward(
    planner: LaunchPlanner, x: Tensor, y: Tensor, scale: Tensor, numbers: Numbers, with_terms: bool
) -> Plan:
    shape, _ = _require_sets(planner, x, y, x.shape[0])
    planner.require_coefficient(scale, shape.groups)
    dtype = torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32
    return plan_mmd_forward(planner, shape, 2, numbers, dtype, with_terms)


@kernel("mmd")
def grouped_mmd_backward(
    planner: LaunchPlanner, grad_loss: Tensor, state: Tensor, x: Tensor, y: Tensor, by_x: bool, by_y: bool
) -> Plan:
    kernels, (shape, order) = planner.kernels, _require_sets(planner, x, y, grad_loss.shape[0])
    require_mmd_state(planner, shape, state, grad_loss)
    new_grad_x = planner.plan_output(x.shape, x.dtype if by_x else None, order)
    new_grad_y = planner.plan_output(y.shape, y.dtype if by_y else None, order)

    def launch(grad_loss: Tensor, state: Tensor, x: Tensor, y: Tensor) -> TensorList:
        grads = new_grad_x(), new_grad_y()
        kernels.mmd_backward(shape, (x, y), state, grad_loss, grads)
        return grads

    return launch


@torch.library.custom_op("diffperf::depend_on", mutates_args=())
def _depend_on(value: Tensor, dependencies: list[Tensor]) -> Tensor:
    """Return a copy of `value`. The compiler must then compute `dependencies` in the forward graph."""
    return value.clone()


_depend_on.register_fake(lambda value, dependencies: torch.empty_like(value))


def save_derivatives(ctx: Any, loss: Tensor, derivatives: TensorList) -> Tensor:
    """Save the float32 derivatives of `loss`, and return it.

    A compiled graph cannot save past hooks. Derivatives tolerate a hook that rounds, where the inputs' gaps do not.
    """
    ctx.save_for_backward(*derivatives)
    ctx.has_derivatives = True
    return _depend_on(loss, [each for each in derivatives if each is not None])


def scale_derivatives(derivatives: TensorList, grad_loss: Tensor) -> list[Any]:
    """Multiply each of the G equal runs of rows in each derivative by its element of the (G,) `grad_loss`."""

    def scale(derivative: Tensor) -> Tensor:
        factors = grad_loss.repeat_interleave(derivative.shape[0] // grad_loss.shape[0]).to(derivative.dtype)
        return derivative * factors.view(-1, *[1] * (derivative.ndim - 1))

    return [None if each is None else scale(each) for each in derivatives]


class GroupedMmdFunction(torch.autograd.Function):
    """For small sets. The options are the kernel's numbers, whether to return the terms, and the backend."""

    @staticmethod
    def forward(ctx: Any, info: CallInfo, x: Tensor, y: Tensor, scale: Tensor) -> Any:
        loss, terms, state = grouped_mmd_forward(x, y, scale, *info.options)
        ctx.info, ctx.has_derivatives = info, False
        (_, by_x, by_y, _), backend = ctx.needs_input_grad, info.options[-1]
        if torch.compiler.is_dynamo_compiling() and (by_x or by_y):
            sets = (points.to(get_compute_dtype(points)) for points in (x, y))
            loss = save_derivatives(
                ctx, loss, grouped_mmd_backward(torch.ones_like(loss), state, *sets, by_x, by_y, backend)
            )
        else:
            ctx.save_for_backward(x, y, scale, state)
        return loss if terms is None else (loss, terms)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, grad_terms: Any = None) -> tuple[Any, ...]:
        if ctx.has_derivatives:
            return None, *scale_derivatives(ctx.saved_tensors, grad_loss), None
        (x, y, scale, state), (numbers, _, backend) = ctx.saved_tensors, ctx.info.options
        if needs_reference_backward(grad_loss):
            return compute_reference_gradients(
                ctx, lambda x, y: compute_reference_mmd(x, y, scale, numbers), [x, y], [grad_loss]
            )
        _, x_needs_grad, y_needs_grad, _ = ctx.needs_input_grad
        return None, *grouped_mmd_backward(grad_loss, state, x, y, x_needs_grad, y_needs_grad, backend), None


def build_mmd_options(kernel: str, c: float, eps: float, unbiased: bool) -> MmdOptions:
    code = checks.check_choice("kernel", kernel, reference.KERNELS)
    return MmdOptions(code, checks.check_positive("c", c), checks.check_non_negative("eps", eps), float(unbiased))


def _check_sets(x: Tensor, y: Tensor, unbiased: bool) -> None:
    minimum = 2 if unbiased else 1
    for name, points in (("x", x), ("y", y)):
        checks.check_float_tensor(name, points, min_ndim=2)
        if points.shape[1] < minimum:
            estimator = "unbiased=True" if unbiased else "the MMD"
            raise ValueError(f"{name} has {points.shape[1]} points in a group, but {estimator} needs {minimum}")
    checks.check_tensor("y", y, (x.shape[0], y.shape[1], *x.shape[2:]), x.device)


def _select_backend(backend: str, x: Tensor, y: Tensor, scales: Sequence[Tensor]) -> tuple[str, bool]:
    """Return the backend, and whether the sets are large."""
    is_large = max(x.shape[1], y.shape[1]) > LARGEST_SMALL_SET
    backend = GROUPED_MMD.select_backend(backend, (x, y), scales, "sets" if is_large and backend == "auto" else "mmd")
    if is_large and backend == "cuda":  # It leaves large sets to Triton's matrix kernel.
        backend = registry.resolve_backend("auto", x.device.type, "sets")
    return backend, is_large


@cache_plans(tensor_count=3)
def _run_grouped_mmd(
    x: Tensor,
    y: Tensor,
    scale: Tensor,
    kernel: str,
    c: float,
    eps: float,
    unbiased: bool,
    with_terms: bool,
    backend: str,
) -> Plan:
    """The plan returns the loss, or with `with_terms` the loss and the terms."""
    _check_sets(x, y, unbiased)
    checks.check_coefficient("scale", scale, x)
    numbers = build_mmd_options(kernel, c, eps, unbiased)
    backend, is_large = _select_backend(backend, x, y, (scale,))

    def run_reference(x: Tensor, y: Tensor, scale: Tensor) -> Any:
        loss, terms = reference.grouped_mmd(x, y, scale, kernel, c, eps, unbiased)
        return (loss, terms) if with_terms else loss

    def run_large_sets(x: Tensor, y: Tensor, scale: Tensor) -> Any:
        loss, means = compute_large_set_mmd(x, y, [scale], numbers, backend)
        return (loss, (means[:, 1:] + reference.get_kernel_constant(kernel)).to(loss.dtype)) if with_terms else loss

    if backend == "reference" or is_large:
        return run_reference if backend == "reference" else run_large_sets
    return bind_function(GroupedMmdFunction, (numbers, with_terms, backend), (x, y), (scale,), saves_exactly=True)


@overload
def grouped_mmd(
    x: Tensor,
    y: Tensor,
    scale: Tensor | float = ...,
    *,
    kernel: str = ...,
    c: float = ...,
    eps: float = ...,
    unbiased: bool = ...,
    return_terms: Literal[False] = ...,
    backend: str = ...,
) -> Tensor: ...


@overload
def grouped_mmd(
    x: Tensor,
    y: Tensor,
    scale: Tensor | float = ...,
    *,
    kernel: str = ...,
    c: float = ...,
    eps: float = ...,
    unbiased: bool = ...,
    return_terms: Literal[True],
    backend: str = ...,
) -> tuple[Tensor, Tensor]: ...


def grouped_mmd(
    x: Tensor,
    y: Tensor,
    scale: Tensor | float = 1.0,
    *,
    kernel: str = "laplace",
    c: float = 1.0,
    eps: float = 1e-8,
    unbiased: bool = False,
    return_terms: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute the squared MMD, mean k(x, x) + mean k(y, y) − 2 mean k(x, y), for each of G pairs of sets.

    Args:
        x: The first sets, (G, M, ...).
        y: The second sets, (G, N, ...).
        scale: The kernel's inverse bandwidth w: (G,) or one number.
        kernel: "laplace", "rbf", "energy", "quadratic", "pseudo_huber" or "imq".
        c: The constant of "pseudo_huber".
        eps: The smallest squared distance under a square root.
        unbiased: Leave the diagonals out of the first two means.
        return_terms: Also return the three means.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        The MMD as (G,), with gradients to `x` and `y`. With `return_terms`, also the means (xx, yy, xy) as (G, 3),
        with no gradient.

    Example:
        >>> x, y = torch.randn(2, 16, 4, 3072)
        >>> loss = diffperf.ops.grouped_mmd(x, y, 1 / 3072).mean()
    """
    scale = checks.convert_number(scale, x)
    result = _run_grouped_mmd(x, y, scale, kernel, c, eps, bool(unbiased), bool(return_terms), backend)
    return (result[0], result[1].detach()) if return_terms else result


def sum_mmd_over_scales(
    x: Tensor, y: Tensor, scales: TensorList, kernel: str, c: float, eps: float, unbiased: bool, backend: str
) -> Tensor:
    """Sum `grouped_mmd` over `scales`, each one number. Large sets need only one visit to each pair for that."""
    if max(x.shape[1], y.shape[1]) > LARGEST_SMALL_SET:
        _check_sets(x, y, unbiased)
        tensors = [checks.convert_number(scale, x) for scale in scales]
        for tensor in tensors:
            checks.check_coefficient("scale", tensor, x)
        if (selected := _select_backend(backend, x, y, tensors)[0]) != "reference":
            return compute_large_set_mmd(x, y, tensors, build_mmd_options(kernel, c, eps, bool(unbiased)), selected)[0]
    first, *others = (
        grouped_mmd(x, y, scale, kernel=kernel, c=c, eps=eps, unbiased=unbiased, backend=backend) for scale in scales
    )
    return sum(others, first)


def _generate_examples() -> Iterator[Example]:
    (x, gap), options = torch.randn(2, 6, 64), {"eps": 1e-20}
    y = x + 1e-5 * gap  # The second group is a permuted copy, which the kernels recompute in float64.
    yield Example([torch.stack([x, x]), torch.stack([y, y.roll(1, 0)]), 1 / 64], 2, options)
    x, y = torch.randn(2, 1, 70, 5)
    for other in (y + 1, x + 1e-5 * y):  # Near copies are recomputed too.
        yield Example([x, other], 2, options, family="sets")


GROUPED_MMD = Op(grouped_mmd, "mmd", _generate_examples, has_float64=True)
