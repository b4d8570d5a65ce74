"""What EDM preconditioning and the EDM, TD and MeanFlow losses share: programs that are linear within a sample."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from diffperf.backends.interface import RowOptions
from diffperf.backends.plans import Plan
from diffperf.ops import layout
from diffperf.ops.autograd import CallInfo, bind_function, compute_reference_gradients, needs_reference_backward
from diffperf.ops.dispatch import Numbers, kernel, needs_dispatcher
from diffperf.ops.operands import LaunchPlanner, TensorList, raise_operand_error
from diffperf.runtime.torch_internals import keeps_graph

NO_OPTIONS = RowOptions()


def require_rows(planner: LaunchPlanner, data: TensorList, coefficients: TensorList) -> layout.Order:
    """Require that all `data` is stored like its first tensor, and return that axis order."""
    shape, order = data[0].shape, layout.find_sample_order(data[0])
    for tensor in data:
        planner.require(tensor, shape, order)
    for tensor in coefficients:
        if tensor is not None:
            planner.require_coefficient(tensor, shape[0])
    return order


def plan_row_loss(
    planner: LaunchPlanner, program: str, data: TensorList, coefficients: TensorList, options: Numbers, needs_grad: bool
) -> Plan:
    """Plan each sample's loss and, with `needs_grad`, its float32 derivative by `data[0]` and any weights for that."""
    kernels, shape, data_count = planner.kernels, data[0].shape, len(data)
    order = require_rows(planner, data, coefficients)
    new_loss = planner.plan_output(shape[:1], torch.float32)
    new_derivative = planner.plan_output(shape, torch.float32 if needs_grad else None, order)
    new_weights = planner.plan_output(shape[:1], torch.float32 if needs_grad and program == "meanflow_loss" else None)

    def launch(*tensors: Tensor) -> TensorList:
        loss, derivative, weights = new_loss(), new_derivative(), new_weights()
        kernels.rows(program, tensors[:data_count], tensors[data_count:], options, (derivative, weights), loss)
        return loss, derivative, weights

    return launch


@kernel("rows")
def row_loss_backward(
    planner: LaunchPlanner,
    derivative: Tensor,
    grad_loss: Tensor,
    weights: Tensor | None,
    dtype: torch.dtype,
    in_place: bool,
) -> Plan:
    """The derivative times each row's gradient and weight. `in_place` must not reach the dispatcher."""
    kernels, order = planner.kernels, require_rows(planner, [derivative], [grad_loss, weights])
    new_gradient = planner.plan_output(derivative.shape, dtype, order)

    def launch(derivative: Tensor, grad_loss: Tensor, weights: Tensor | None) -> TensorList:
        gradient = derivative if in_place else new_gradient()
        coefficients = (grad_loss,) if weights is None else (grad_loss, weights)
        kernels.rows("scale_rows", (derivative,), coefficients, NO_OPTIONS, (gradient, None), None)
        return (gradient,)

    return launch


class RowLossFunction(torch.autograd.Function):
    """Saves the derivative, which moves fewer bytes than reading every input again, and lets the targets be freed.

    The options are the forward kernel, its numbers, the count of targets, the prediction's dtype and the backend.
    """

    @staticmethod
    def forward(ctx: Any, info: CallInfo, prediction: Tensor, *constants: Tensor) -> Tensor:
        forward_kernel, numbers, target_count, _, backend = info.options
        loss, derivative, weights = forward_kernel(prediction, *constants, numbers, ctx.needs_input_grad[1], backend)
        ctx.save_for_backward(prediction, derivative, weights, *constants[target_count:])
        ctx.info = info
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Any, ...]:
        prediction, derivative, weights, *coefficients = ctx.saved_tensors
        forward_kernel, numbers, target_count, dtype, backend = ctx.info.options
        for tensor, shape in zip((derivative, weights), (*ctx.info.shapes, grad_loss.shape), strict=False):
            if ctx.info.shapes and tensor is not None and tensor.shape != shape:
                raise_operand_error(tensor, f"shape {tuple(shape)}")

        if needs_reference_backward(grad_loss):

            def expand_loss(prediction: Tensor) -> Tensor:
                """The loss less its value. It is quadratic, with one curvature for each sample."""
                step = (prediction - prediction.detach()).reshape(len(prediction), -1)
                one = derivative.new_ones((len(step), 1), dtype=torch.float32)
                _, curvature, _ = forward_kernel(one, *[0 * one] * target_count, *coefficients, numbers, True, backend)
                change = (step * (derivative.reshape(step.shape) + curvature / (2 * step.shape[1]) * step)).sum(1)
                return change if weights is None else change * weights

            return compute_reference_gradients(ctx, expand_loss, [prediction], [grad_loss])

        # After the last backward pass autograd frees the derivative, so its memory can become the gradient.
        in_place = (
            derivative.dtype == dtype and not needs_dispatcher((derivative, grad_loss, weights)) and not keeps_graph()
        )
        (gradient,) = row_loss_backward(derivative, grad_loss, weights, dtype, in_place, backend)
        return None, gradient, *[None] * (target_count + len(coefficients))


def bind_row_loss(
    forward_kernel: Callable[..., TensorList],
    data: TensorList,
    coefficients: TensorList,
    numbers: Numbers,
    backend: str,
) -> Plan:
    """Return the plan of a loss whose gradient flows to the first of `data`."""
    prediction, *targets = data
    options = forward_kernel, numbers, len(targets), prediction.dtype, backend
    return bind_function(RowLossFunction, options, [prediction], [*targets, *coefficients])
