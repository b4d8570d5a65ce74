"""The MMD of large sets. The forward pass also computes the gradients, which the backward pass only scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffperf.backends.interface import MmdOptions
from diffperf.backends.plans import Plan
from diffperf.ops import checks
from diffperf.ops.autograd import CallInfo, bind_function, compute_reference_gradients, needs_reference_backward
from diffperf.ops.dispatch import Numbers, kernel
from diffperf.ops.operands import FLOAT64, LaunchPlanner, TensorList
from diffperf.reference import mmd as reference
from diffperf.reference.tensors import get_compute_dtype


def check_two_sets(x: Tensor, y: Tensor, min_point_count: int = 1) -> None:
    """Check that x is (M, ...) and y is (N, ...)."""
    checks.check_float_tensor("x", x)
    checks.check_float_tensor("y", y)
    if x.ndim == 0 or y.ndim == 0 or x.shape[1:] != y.shape[1:]:
        raise ValueError(f"x and y must be sets of points of one shape, not {tuple(x.shape)} and {tuple(y.shape)}")
    checks.check_device("y", y, x.device)
    for name, points in (("x", x), ("y", y)):
        if points.shape[0] < min_point_count:
            raise ValueError(f"{name} has {points.shape[0]} points, but needs at least {min_point_count}")


def flatten_sets(x: Tensor, y: Tensor) -> list[Tensor]:
    """Return both sets as (points, D), in float32 or both in float64, with no gradient."""
    dtype = get_compute_dtype(x, y)
    return [points.detach().to(dtype).unsqueeze(-1).flatten(1) for points in (x, y)]


def compute_reference_mmd(x: Tensor, y: Tensor, scale: Tensor, numbers: MmdOptions) -> Tensor:
    kernel_name = reference.KERNELS[int(numbers.kernel)]
    return reference.grouped_mmd(x, y, scale, kernel_name, numbers.c, numbers.eps, bool(numbers.unbiased))[0]


@kernel("sets")
def large_set_mmd_forward(
    planner: LaunchPlanner, x: Tensor, y: Tensor, scales: Tensor, numbers: Numbers, by_x: bool, by_y: bool
) -> Plan:
    """For sets (G, points, D) and scales (G or 1, K): the (G, 4) means, and the requested derivatives by x and by y.

    The means are the loss, then xx, yy and xy less the kernel's constant. All results are float64.
    """
    (group_count, m, d), n, (row_count, scale_count) = x.shape, y.shape[1], scales.shape
    kernels, dtypes = planner.kernels, (get_compute_dtype(x),)
    planner.require(x, x.shape, None, dtypes)
    planner.require(y, (group_count, n, d), None, dtypes)
    planner.require(scales, (1 if row_count == 1 else group_count, scale_count), None, FLOAT64)
    shape, scale_stride = (group_count, m, n, d), 0 if row_count == 1 else scale_count
    new_means = planner.plan_output((group_count, 4), torch.float64)
    new_by_x = planner.plan_output(x.shape, torch.float64 if by_x else None)
    new_by_y = planner.plan_output(y.shape, torch.float64 if by_y else None)

    def launch(x: Tensor, y: Tensor, scales: Tensor) -> TensorList:
        outputs = new_means(), new_by_x(), new_by_y()
        kernels.sets(shape, x, y, scales, scale_count, scale_stride, numbers, *outputs)
        return outputs

    return launch


@kernel("sets")
def large_set_mmd_backward(planner: LaunchPlanner, grad_loss: Tensor, derivatives: Tensor, dtype: torch.dtype) -> Plan:
    kernels, group_count = planner.kernels, grad_loss.shape[0]
    planner.require(derivatives, (group_count, *derivatives.shape[1:]), None, FLOAT64)
    planner.require_coefficient(grad_loss, group_count)
    new_gradient, group_size = planner.plan_output(derivatives.shape, dtype), derivatives.numel() // group_count

    def launch(grad_loss: Tensor, derivatives: Tensor) -> TensorList:
        gradient = new_gradient()
        kernels.scale_derivatives(group_count, group_size, derivatives, grad_loss, gradient)
        return (gradient,)

    return launch


class LargeSetMmdFunction(torch.autograd.Function):
    """The options are the kernel's numbers, the sets' dtype and the backend."""

    @staticmethod
    def forward(ctx: Any, info: CallInfo, x: Tensor, y: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        (numbers, dtype, backend), (_, x_needs_grad, y_needs_grad, _) = info.options, ctx.needs_input_grad
        means, by_x, by_y = large_set_mmd_forward(x, y, scales, numbers, x_needs_grad, y_needs_grad, backend)
        ctx.save_for_backward(x, y, scales, by_x, by_y)
        ctx.info = info
        return means[:, 0].to(dtype, copy=True), means

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, grad_means: Tensor) -> tuple[Any, ...]:
        (x, y, scales, by_x, by_y), (numbers, dtype, backend) = ctx.saved_tensors, ctx.info.options
        if needs_reference_backward(grad_loss):

            def sum_over_scales(x: Tensor, y: Tensor) -> Tensor:
                return torch.stack([compute_reference_mmd(x, y, scale, numbers) for scale in scales.unbind(1)]).sum(0)

            return compute_reference_gradients(ctx, sum_over_scales, [x, y], [grad_loss])
        grad_x = None if by_x is None else large_set_mmd_backward(grad_loss, by_x, dtype, backend)[0]
        grad_y = None if by_y is None else large_set_mmd_backward(grad_loss, by_y, dtype, backend)[0]
        return None, grad_x, grad_y, None


def compute_large_set_mmd(
    x: Tensor, y: Tensor, scales: Sequence[Tensor], numbers: MmdOptions, backend: str
) -> tuple[Tensor, Tensor]:
    """Return the loss with the sum of the kernel over `scales`, and the means of `large_set_mmd_forward`."""
    dtype = get_compute_dtype(x, y)
    sets = [points.to(dtype) if points.ndim == 3 else points.to(dtype).unsqueeze(-1).flatten(2) for points in (x, y)]
    table = torch.stack([scale.double().flatten() for scale in scales], 1)
    return bind_function(LargeSetMmdFunction, (numbers, dtype, backend), sets, [table], saves_exactly=True)(
        *sets, table
    )
