"""A U-Net's group norm, SiLU and 3×3 convolution in one kernel, which neither writes nor saves the activations."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from diffperf.backends.interface import GroupNormSettings
from diffperf.backends.plans import Plan, cache_plans
from diffperf.ops import checks
from diffperf.ops.autograd import (
    CallInfo,
    bind_function,
    compute_reference_gradients,
    is_gradient_requested,
    needs_reference_backward,
)
from diffperf.ops.conv import (
    block_conv,
    compute_conv_tangent,
    compute_residual_gradient,
    get_fallback_reason,
    require_image,
    require_residual,
)
from diffperf.ops.dispatch import kernel
from diffperf.ops.group_norm import (
    bind_seed,
    build_settings,
    check_dropout,
    group_norm_silu,
    group_norm_tangent,
    require_parameters,
    sum_affine_gradients,
)
from diffperf.ops.layout import CHANNELS_LAST
from diffperf.ops.operands import FLOAT32, FLOAT64, LaunchPlanner, TensorList, raise_operand_error
from diffperf.ops.spec import Call, Example, Op

VECTOR_CHANNELS = 16  # The kernel takes whole multiples of this many channels.


class NormConvOptions(NamedTuple):
    groups: int
    eps: float
    dropout: float
    scale: float
    residual_scale: float
    passes_x: bool


def _require_inputs(
    planner: LaunchPlanner,
    images: tuple[Tensor, Any],
    parameters: TensorList,
    seed: Any,
    weights: tuple[Tensor, Any],
    groups: int,
    eps: float,
    dropout: float,
) -> tuple[GroupNormSettings, Any]:
    """Require what both passes take. Return the norm's settings, and the dtype in which the kernel gets `add`."""
    (x, skip), (weight, shortcut) = images, weights
    planner.require_ndim(x, 4)
    planner.require_ndim(weight, 4)
    (batch, channels, height, width), (outputs, inputs) = x.shape, weight.shape[:2]
    if (
        channels % VECTOR_CHANNELS
        or inputs % VECTOR_CHANNELS
        or inputs % groups
        or (skip is None) != (inputs == channels)
    ):
        raise_operand_error(x, f"the {inputs} channels of its weight")
    planner.require(x, x.shape, CHANNELS_LAST, FLOAT32)
    planner.require(skip, (batch, inputs - channels, height, width), CHANNELS_LAST, FLOAT32)
    (add_dtype,) = require_parameters(planner, (batch, inputs), parameters, seed)
    require_image(planner, weight, (outputs, inputs, 3, 3))
    require_image(planner, shortcut, (outputs, inputs, 1, 1))
    return build_settings((batch, inputs, height, width), CHANNELS_LAST, groups, eps, True, dropout), add_dtype


@kernel("conv")
def norm_conv_forward(
    planner: LaunchPlanner,
    x: Tensor,
    skip: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    add: Tensor | None,
    weight: Tensor,
    shortcut: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    seed: Tensor | None,
    groups: int,
    eps: float,
    dropout: float,
    scale: float,
    residual_scale: float,
) -> Plan:
    """The result, that of the shortcut if there is one, and each group's mean and 1/σ."""
    kernels, shape = planner.kernels, (x.shape[0], weight.shape[0], *x.shape[2:])
    parameters = norm_weight, norm_bias, add
    settings, _ = _require_inputs(planner, (x, skip), parameters, seed, (weight, shortcut), groups, eps, dropout)
    planner.require(bias, weight.shape[:1], None, FLOAT32)
    require_residual(planner, residual, shape)
    new_y = planner.plan_output(shape, torch.float32, CHANNELS_LAST)
    new_stats = planner.plan_output((x.shape[0], groups, 2), torch.float64)

    def launch(*tensors: Any) -> TensorList:
        x, skip, norm_weight, norm_bias, add, weight, shortcut, bias, residual, seed = tensors
        y, passed, stats = new_y(), None if shortcut is None else new_y(), new_stats()
        norm = settings, (x, skip), (norm_weight, norm_bias, add, None, None, seed), stats
        kernels.norm_conv_forward(*norm, weight, bias, y, scale, residual, residual_scale, (shortcut, passed))
        return y, passed, stats

    return launch


@kernel("conv")
def norm_conv_backward(
    planner: LaunchPlanner,
    grad_y: Tensor,
    grad_passed: Tensor | None,
    stats: Tensor,
    x: Tensor,
    skip: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    add: Tensor | None,
    weight: Tensor,
    shortcut: Tensor | None,
    seed: Tensor | None,
    groups: int,
    eps: float,
    dropout: float,
    scale: float,
    by_weights: bool,
) -> Plan:
    """The gradients by x, the skip, the norm's weight and bias as (2, B, C), `add`, both weights and the bias."""
    kernels, parameters = planner.kernels, (norm_weight, norm_bias, add)
    settings, add_dtype = _require_inputs(
        planner, (x, skip), parameters, seed, (weight, shortcut), groups, eps, dropout
    )
    (batch, _, *sides), (outputs, inputs) = x.shape, weight.shape[:2]
    planner.require(stats, (batch, groups, 2), None, FLOAT64)
    require_image(planner, grad_y, (batch, outputs, *sides))
    planner.require(grad_passed, x.shape if shortcut is None else grad_y.shape, CHANNELS_LAST, FLOAT32)
    weight_dtype = torch.float32 if by_weights else None
    new_grad_x = planner.plan_output(x.shape, torch.float32, CHANNELS_LAST)
    new_grad_skip = type(None) if skip is None else planner.plan_output(skip.shape, torch.float32, CHANNELS_LAST)
    new_grad_affine = planner.plan_output((2, batch, inputs), torch.float32)
    new_grad_add, new_grad_bias = (
        planner.plan_output((batch, inputs), add_dtype),
        planner.plan_output((outputs,), weight_dtype),
    )
    new_grad_weight, new_grad_shortcut = (planner.plan_output_like(each, weight_dtype) for each in (weight, shortcut))

    def launch(*tensors: Any) -> TensorList:
        grad_y, grad_passed, stats, x, skip, norm_weight, norm_bias, add, weight, shortcut, seed = tensors
        grad_images, grad_weights = (new_grad_x(), new_grad_skip()), (new_grad_weight(), new_grad_shortcut())
        grad_bias, grad_affine, grad_add = new_grad_bias(), new_grad_affine(), new_grad_add()
        norm = settings, (x, skip), (norm_weight, norm_bias, add, None, None, seed), stats
        grads = grad_images, grad_weights, grad_bias, grad_affine, grad_add
        kernels.norm_conv_backward(*norm, weight, grad_y, scale, (shortcut, grad_passed), *grads)
        return *grad_images, grad_affine, grad_add, *grad_weights, grad_bias

    return launch


def _count_flops(x: Any, weight: Any, shortcut: Any) -> int:
    return 2 * (math.prod(weight) + (0 if shortcut is None else math.prod(shortcut))) * math.prod(x) // x[1]


@register_flop_formula(torch.ops.diffperf.norm_conv_forward)
def _count_forward_flops(*arguments: Any, **_: Any) -> int:
    x, _skip, _norm_weight, _norm_bias, _add, weight, shortcut, *_rest = arguments
    return _count_flops(x, weight, shortcut)


@register_flop_formula(torch.ops.diffperf.norm_conv_backward)
def _count_backward_flops(grad_y: Any, grad_passed: Any, stats: Any, *arguments: Any, **_: Any) -> int:
    x, _skip, _norm_weight, _norm_bias, _add, weight, shortcut, *_rest, by_weights, _backend = arguments
    return (1 + by_weights) * _count_flops(x, weight, shortcut)


def _run_unfused(options: NormConvOptions, backend: str, *tensors: Any) -> tuple[Tensor, ...]:
    """Compute the same with the separate ops, for other devices, precisions and layouts."""
    x, skip, norm_weight, norm_bias, add, weight, shortcut, bias, residual, seed = tensors
    groups, eps, dropout, scale, residual_scale, passes_x = options
    x = x if skip is None else torch.cat([x, skip], dim=1)
    h = group_norm_silu(
        x, groups, norm_weight, norm_bias, eps=eps, add=add, dropout=dropout, seed=seed, backend=backend
    )
    y = block_conv(h, weight, bias, scale=scale, residual=residual, residual_scale=residual_scale, backend=backend)
    if not passes_x:
        return (y,)
    return y, x if shortcut is None else block_conv(x, shortcut, backend=backend)


class NormConvFunction(torch.autograd.Function):
    """The options are a `NormConvOptions`."""

    @staticmethod
    def forward(ctx: Any, info: CallInfo, *tensors: Any) -> tuple[Tensor, ...]:
        x, skip, norm_weight, norm_bias, add, weight, shortcut, _, residual, seed = tensors
        *kernel_options, passes_x = info.options
        y, passed, stats = norm_conv_forward(*tensors, *kernel_options, "cpu")
        ctx.save_for_backward(x, skip, norm_weight, norm_bias, add, weight, shortcut, seed, stats)
        ctx.info, ctx.upsamples_residual = info, residual is not None and residual.shape[2] != y.shape[2]
        return (y, x.view_as(x) if passed is None else passed) if passes_x else (y,)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_passed: Any = None) -> tuple[Any, ...]:
        (*inputs, seed, stats), options = ctx.saved_tensors, ctx.info.options
        if needs_reference_backward(grad_y, grad_passed):
            return compute_reference_gradients(
                ctx,
                lambda *inputs: _run_unfused(options, "reference", *inputs, seed),
                [*inputs, None, None],
                [grad_y, grad_passed],
            )
        _, _, _, by_norm_weight, by_norm_bias, _, by_weight, by_shortcut, by_bias, by_residual, _ = ctx.needs_input_grad
        by_weights = is_gradient_requested(ctx, 5) or is_gradient_requested(ctx, 6) or is_gradient_requested(ctx, 7)
        grad_x, grad_skip, grad_affine, grad_add, grad_weight, grad_shortcut, grad_bias = norm_conv_backward(
            grad_y, grad_passed, stats, *inputs, seed, *options[:4], by_weights, "cpu"
        )
        return (
            None,
            grad_x,
            grad_skip,
            *sum_affine_gradients(grad_affine, by_norm_weight, by_norm_bias),
            grad_add,
            grad_weight if by_weight else None,
            grad_shortcut if by_shortcut else None,
            grad_bias if by_bias else None,
            compute_residual_gradient(grad_y, ctx.upsamples_residual, options.residual_scale) if by_residual else None,
            None,
        )


@cache_plans(tensor_count=10)
def _run_norm_conv(*arguments: Any) -> Plan:
    *inputs, seed, groups, eps, dropout, scale, residual_scale, passes_x, backend = arguments
    x, skip, norm_weight, norm_bias, add, weight, shortcut, bias, residual = inputs
    check_dropout(dropout, seed, x.device)
    scales = checks.check_finite("scale", scale), checks.check_finite("residual_scale", residual_scale)
    options = NormConvOptions(groups, checks.check_non_negative("eps", eps), float(dropout), *scales, passes_x)
    skip_channels = 0 if skip is None else skip.shape[1]
    data = x, weight, None, skip, norm_weight, norm_bias, add, shortcut, bias, residual
    has_kernel = (
        not (passes_x and skip is not None and shortcut is None)  # The joined input would itself be a result.
        and get_fallback_reason(backend, data, skip_channels=skip_channels) is None
        and x.stride(1) == 1
        and x.shape[1] % VECTOR_CHANNELS == skip_channels % VECTOR_CHANNELS == 0
    )
    if not has_kernel:
        return lambda *tensors: _run_unfused(options, backend, *tensors)
    return bind_seed(bind_function(NormConvFunction, options, inputs, (seed,)), seed, options.dropout, x.device)


def norm_conv(
    x: Tensor,
    groups: int,
    norm_weight: Tensor,
    norm_bias: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    skip: Tensor | None = None,
    eps: float = 1e-5,
    add: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    scale: float = 1.0,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    shortcut: Tensor | None = None,
    passes_x: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, ...]:
    """Compute `block_conv` of `group_norm_silu` for the networks, on the channels of x and then those of `skip`.

    With `passes_x` that input is a second result, after the 1×1 weight `shortcut` if one is given. The kernel then
    adds the gradients of both paths itself.
    """
    tensors = x, skip, norm_weight, norm_bias, add, weight, shortcut if passes_x else None, bias, residual, seed
    return _run_norm_conv(*tensors, groups, eps, dropout, scale, residual_scale, passes_x, backend)


def _apply_kernel_rule(call: Call) -> Any:
    """Compute the tangent with the separate kernels. The value is the fused one's, so a JVP saves what a pass does."""
    x, skip, norm_weight, norm_bias, add, weight, shortcut, _, _, seed, groups, eps, dropout, *scales, backend = (
        call.args
    )
    x_dot, skip_dot, norm_weight_dot, norm_bias_dot, add_dot, weight_dot, shortcut_dot, *added_dots = call.dots[:9]
    if skip is not None:
        parts = [torch.zeros_like(each) if dot is None else dot for each, dot in ((x, x_dot), (skip, skip_dot))]
        x, x_dot = torch.cat([x, skip], dim=1), torch.cat(parts, dim=1)
    inputs, dots = (
        (x, norm_weight, norm_bias, add, None, None),
        (x_dot, norm_weight_dot, norm_bias_dot, add_dot, None, None),
    )
    h, _, h_dot = group_norm_tangent(*inputs, seed, *dots, groups, eps, True, dropout, backend)
    y_dot = compute_conv_tangent(h, weight, [h_dot, weight_dot, *added_dots], False, *scales, False, backend)
    if shortcut is None:
        return call.run(), [y_dot, None, None]
    passed_dot = compute_conv_tangent(x, shortcut, [x_dot, shortcut_dot, None, None], False, 1.0, 1.0, False, backend)
    return call.run(), [y_dot, passed_dot, None]


def _generate_examples() -> Iterator[Example]:
    def norm_conv_with_skip(
        x: Tensor, skip: Tensor, weight: Tensor, shortcut: Tensor, norm_weight: Tensor, norm_bias: Tensor, backend: str
    ) -> Any:
        options: dict[str, Any] = {"skip": skip, "shortcut": shortcut, "passes_x": True, "backend": backend}
        return norm_conv(x, 8, norm_weight, norm_bias, weight, **options)

    images = (torch.randn(4, 16, 10, 10).contiguous(memory_format=torch.channels_last) for _ in range(2))
    weights = torch.randn(24, 32, 3, 3), torch.randn(24, 32, 1, 1)
    yield Example([*images, *weights, *torch.randn(2, 32)], 6, call=norm_conv_with_skip)


NORM_CONV = Op(
    norm_conv, "conv", _generate_examples, tangent_rules={torch.ops.diffperf.norm_conv_forward: _apply_kernel_rule}
)
