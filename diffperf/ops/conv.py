"""Convolution by Winograd's algorithm, fused with the bias, the residual sum and the branch's scale."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from diffperf.backends.plans import Plan, cache_plans
from diffperf.backends.registry import is_exporting
from diffperf.ops import checks
from diffperf.ops.autograd import (
    CallInfo,
    bind_function,
    compute_reference_gradients,
    is_gradient_requested,
    needs_reference_backward,
)
from diffperf.ops.dispatch import kernel
from diffperf.ops.layout import CHANNELS_LAST, suggests_channels_last
from diffperf.ops.operands import ANY_STRIDES, FLOAT32, LaunchPlanner, TensorList
from diffperf.ops.spec import Call, Example, Op, Rules
from diffperf.ops.winograd import needs_direct_sum
from diffperf.reference import conv as reference


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1 and tensor.shape[2] * tensor.shape[3] > 1


def is_torch_faster(x: Tensor, weight: Tensor, upsample: bool = False) -> bool:
    """Decide from a sweep on two cores. `requires_grad` is ignored, so that both passes of IMM round alike."""
    (batch, _, height, width), (outputs, inputs), factor = x.shape, weight.shape[:2], 2 if upsample else 1
    tiles, pairs = ((factor * height + 3) // 4) * ((factor * width + 3) // 4), inputs * outputs
    reasons = [
        (batch == 1) & ((inputs * height * width <= 20480) | (inputs < 8)),  # Too little work to amortise the set-up.
        (inputs < 16) & (outputs < 16) & (x.numel() > 2**16),  # Most of a vector would be padding.
    ]
    if weight.shape[2] == 1:  # A plain matrix product, for which packing or transposing would dominate.
        reasons.append((batch * tiles < 128) & (pairs >= 256 * 256) if _is_channels_last(x) else pairs >= 128 * 128)
    else:
        reasons.append(factor * factor * height * width < 8 * tiles)  # Most of a tile would be beyond the edge.
        reasons.append((batch * tiles < 16) & (pairs >= 128 * 128))  # Transforming the weights would dominate.
    if not torch.compiler.is_compiling():
        return any(reasons)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It is slow to import.

    # Deciding on a dynamic size would tie the graph to a range of sizes.
    return any(statically_known_true(reason) for reason in reasons)


def get_fallback_reason(
    backend: str, data: TensorList, upsample: bool = False, is_supported: bool = True, skip_channels: int = 0
) -> str | None:
    """Return why torch convolves (x, weight, bias, ...), or None if our kernel does. Ops, `jvp` and `patch` all ask.

    `is_supported` is the result of `has_supported_settings`. `skip_channels` follow those of x in a second input.
    """
    x, weight, bias = data[:3]
    is_float32 = {(each.is_cpu, each.dtype) for each in data if each is not None} == {(True, torch.float32)}
    if not is_float32 or torch.is_autocast_enabled("cpu"):
        return "the kernel is for float32 on a CPU"
    if x.ndim != 4 or weight.shape[2:] not in (((3, 3),) if upsample else ((3, 3), (1, 1))):
        return "the kernel is for 3×3 and 1×1 weights, on a batch"
    if not is_supported:
        return "it has a stride, a dilation, groups or a padding that changes the size"
    fits = x.shape[1] + skip_channels == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    if not fits or x.numel() == 0 or weight.numel() == 0:
        return "it is empty or its shapes do not fit"
    if backend == "auto" and not is_exporting() and is_torch_faster(x, weight, upsample):
        return "torch is faster at this size"
    has_kernel = backend in ("auto", "cpu") and CONV3X3.select_backend(backend, data) == "cpu"
    return None if has_kernel else "this backend has no such kernel"


def has_supported_settings(weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> bool:
    """Return whether these arguments of `torch.conv2d` are those of our kernel."""

    def equals(setting: Any, value: int) -> bool:
        return all(each == value for each in setting) if isinstance(setting, list | tuple) else setting == value

    keeps_size = padding == "same" or (weight.ndim == 4 and equals(padding, weight.shape[2] // 2))
    return keeps_size and equals(stride, 1) and equals(dilation, 1) and groups == 1


def require_image(planner: LaunchPlanner, tensor: Tensor | None, shape: Sequence[int]) -> None:
    planner.require(tensor, shape, ANY_STRIDES, FLOAT32)


def require_residual(planner: LaunchPlanner, residual: Tensor | None, output_shape: Sequence[int]) -> None:
    """Require the output's shape, or half its sides."""
    if residual is not None and not planner.is_tracing:
        batch, channels, height, width = output_shape
        if residual.shape[2:3] != (height,) and height % 2 == width % 2 == 0:
            height, width = height // 2, width // 2
        checks.check_tensor("residual", residual, (batch, channels, height, width), planner.device)
        require_image(planner, residual, residual.shape)


def compute_residual_gradient(grad_y: Tensor, is_upsampled: bool, residual_scale: float) -> Tensor:
    grad = F.avg_pool2d(grad_y, 2, divisor_override=1) if is_upsampled else grad_y
    return grad if residual_scale == 1 else residual_scale * grad


@kernel("conv")
def conv_forward(
    planner: LaunchPlanner,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    upsample: bool,
    scale: float,
    residual_scale: float,
    like_torch: bool,
) -> Plan:
    (batch, _, height, width), factor = x.shape, 2 if upsample else 1
    kernels, shape = planner.kernels, (batch, weight.shape[0], factor * height, factor * width)
    require_image(planner, x, x.shape)
    require_image(planner, weight, weight.shape)
    planner.require(bias, weight.shape[:1], None, FLOAT32)
    require_residual(planner, residual, shape)
    order = CHANNELS_LAST if _is_channels_last(x) or _is_channels_last(weight) else None
    new_y, checks_values = planner.plan_output(shape, torch.float32, order), like_torch and not planner.is_tracing

    def launch(x: Tensor, weight: Tensor, bias: Any, residual: Any) -> TensorList:
        y = new_y()
        if checks_values and needs_direct_sum(x, weight):
            y.copy_(reference.block_conv(x, weight, bias, residual, upsample, scale, residual_scale))
        else:
            kernels.conv_forward(x, weight, bias, y, scale, residual, residual_scale)
        return (y,)

    return launch


@kernel("conv")
def conv_backward(
    planner: LaunchPlanner,
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    upsample: bool,
    scale: float,
    like_torch: bool,
    by_x: bool,
    by_weight: bool,
    by_bias: bool,
) -> Plan:
    """The requested gradients by x, the weight and the bias. The bias's comes only with the weight's."""
    planner.require_ndim(x, 4)
    planner.require_ndim(weight, 4)
    (batch, outputs, height, width), factor = grad_y.shape, 2 if upsample else 1
    kernels, inputs, side = planner.kernels, x.shape[1], 1 if weight.shape[3] == 1 and not upsample else 3
    require_image(planner, x, (batch, inputs, height // factor, width // factor))
    require_image(planner, weight, (outputs, inputs, side, side))
    require_image(planner, grad_y, grad_y.shape)
    new_grad_x = planner.plan_output(
        x.shape, torch.float32 if by_x else None, CHANNELS_LAST if _is_channels_last(x) else None
    )
    new_grad_weight = planner.plan_output_like(weight, torch.float32 if by_weight else None)
    new_grad_bias = planner.plan_output((outputs,), torch.float32 if by_bias else None)
    checks_values = like_torch and not planner.is_tracing

    def launch(grad_y: Tensor, x: Tensor, weight: Tensor) -> TensorList:
        grads = grad_x, grad_weight, grad_bias = new_grad_x(), new_grad_weight(), new_grad_bias()
        if checks_values and needs_direct_sum(grad_y, weight):
            direct_grads = _compute_direct_gradients(scale * grad_y, x, weight, upsample, [by_x, by_weight, by_bias])
            return [grad if grad is None else grad.copy_(each) for grad, each in zip(grads, direct_grads, strict=True)]
        if by_weight:
            kernels.conv_weight_gradient(x, grad_weight, grad_bias, grad_y, scale, None, 0.0)
        if by_x:  # Last, so that the next op finds it in the cache.
            kernels.conv_input_gradient(grad_x, weight, None, grad_y, scale, None, 0.0)
        return grads

    return launch


def _compute_direct_gradients(grad_y: Tensor, x: Tensor, weight: Tensor, upsample: bool, mask: list[bool]) -> list[Any]:
    image, ones = F.interpolate(x, scale_factor=2) if upsample else x, [1, 1]
    grad_image, *others = torch.ops.aten.convolution_backward(
        grad_y, image, weight, [len(weight)], ones, ones, ones, False, [0, 0], 1, mask
    )
    return [F.avg_pool2d(grad_image, 2, divisor_override=1) if upsample and mask[0] else grad_image, *others]


def _count_flops(y: Any, weight: Any, upsample: bool, like_torch: bool) -> int:
    """A stock model convolves the large image. Our reference needs 2×2 taps for each of its pixels."""
    return 2 * math.prod(y) * weight[1] * (4 if upsample and not like_torch else weight[2] * weight[3])


@register_flop_formula(torch.ops.diffperf.conv_forward)
def _count_forward_flops(x: Any, weight: Any, bias: Any, residual: Any, *options: Any, out_shape: Any) -> int:
    upsample, _, _, like_torch, _ = options
    return _count_flops(out_shape[0], weight, upsample, like_torch)


@register_flop_formula(torch.ops.diffperf.conv_backward)
def _count_backward_flops(grad_y: Any, x: Any, weight: Any, *options: Any, **_: Any) -> int:
    upsample, _scale, like_torch, by_x, by_weight, *_rest = options
    return (by_x + by_weight) * _count_flops(grad_y, weight, upsample, like_torch)


class ConvFunction(torch.autograd.Function):
    """Saves x and the weight, as torch does. The options are those of `conv_forward`."""

    @staticmethod
    def forward(ctx: Any, info: CallInfo, x: Tensor, weight: Tensor, bias: Any, residual: Any) -> Tensor:
        (y,) = conv_forward(x, weight, bias, residual, *info.options)
        ctx.save_for_backward(x, weight)
        ctx.info, ctx.upsamples_residual = info, residual is not None and residual.shape[2] != y.shape[2]
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Any, ...]:
        (x, weight), (upsample, scale, residual_scale, like_torch, backend) = ctx.saved_tensors, ctx.info.options
        if needs_reference_backward(grad_y):

            def convolve(x: Tensor, weight: Tensor, bias: Any, residual: Any) -> Tensor:
                return reference.block_conv(x, weight, bias, residual, upsample, scale, residual_scale)

            return compute_reference_gradients(ctx, convolve, [x, weight, None, None], [grad_y])
        by_x, by_weight = is_gradient_requested(ctx, 0), is_gradient_requested(ctx, 1)
        _, _, _, by_bias, by_residual = ctx.needs_input_grad
        grad_x, grad_weight, grad_bias = conv_backward(
            grad_y, x, weight, upsample, scale, like_torch, by_x, by_weight, by_weight and by_bias, backend
        )
        if by_bias and not by_weight:
            grad_bias = scale * grad_y.sum((0, 2, 3))
        grad_residual = (
            compute_residual_gradient(grad_y, ctx.upsamples_residual, residual_scale) if by_residual else None
        )
        return None, grad_x, grad_weight, grad_bias, grad_residual


def _plan_block_conv(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    residual: Any,
    upsample: bool,
    scale: float,
    residual_scale: float,
    backend: str,
) -> Plan:
    # With dynamic shapes Dynamo makes symbols of floats, which two Functions cannot share. The check fixes them.
    scale, residual_scale = checks.check_finite("scale", scale), checks.check_finite("residual_scale", residual_scale)
    if get_fallback_reason(backend, (x, weight, bias, residual), upsample):
        return lambda x, weight, bias, residual: reference.block_conv(
            x, weight, bias, residual, upsample, scale, residual_scale
        )
    return bind_function(ConvFunction, (upsample, scale, residual_scale, False, "cpu"), (x, weight, bias, residual))


_run_block_conv = cache_plans(tensor_count=4)(_plan_block_conv)


def block_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    upsample: bool = False,
    scale: float = 1.0,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    backend: str,
) -> Tensor:
    """Compute scale · (conv(x) + bias) + residual_scale · residual for the networks, with a 3×3 or 1×1 weight.

    `upsample` first repeats x's pixels 2×2, as are those of a residual with half the sides. Unlike a public op it
    follows autocast, and it accepts the name of a backend that has norms but no convolution.
    """
    return _run_block_conv(x, weight, bias, residual, upsample, scale, residual_scale, backend)


@cache_plans(tensor_count=4)
def _run_conv3x3(x: Tensor, weight: Tensor, bias: Any, residual: Any, scale: float, backend: str) -> Plan:
    checks.check_float_tensor("x", x)
    checks.check_float_tensor("weight", weight, min_ndim=1)
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise ValueError(f"x must have shape (B, C, H, W) with at least one channel and pixel, not {tuple(x.shape)}")
    outputs = max(weight.shape[0], 1)
    checks.check_tensor("weight", weight, (outputs, x.shape[1], 3, 3), x.device)
    if bias is not None:
        checks.check_float_tensor("bias", bias)
        checks.check_device("bias", bias, x.device)
        if bias.shape != (outputs,):
            raise ValueError(f"bias must have shape ({outputs},) to fit weight, not {tuple(bias.shape)}")
    if residual is not None:
        checks.check_tensor("residual", residual, (x.shape[0], outputs, *x.shape[2:]), x.device)
    data = x, weight, bias, residual
    dtypes = [tensor.dtype for tensor in data if tensor is not None]
    is_named_kernel = backend != "auto" and CONV3X3.select_backend(backend, data) != "reference"
    dtype = torch.float32 if is_named_kernel else reduce(torch.promote_types, dtypes)  # A named one takes 16 bits too.
    if set(dtypes) == {dtype} and not torch.is_autocast_enabled(x.device.type):
        return _plan_block_conv(*data, False, scale, scale, backend)

    def cast_and_convolve(x: Tensor, *others: Any) -> Tensor:
        tensors = [tensor if tensor is None else tensor.to(dtype) for tensor in (x, *others)]
        with torch.autocast(x.device.type, enabled=False):
            return _run_block_conv(*tensors, False, scale, scale, backend).to(x.dtype)

    return cast_and_convolve


def conv3x3(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    scale: float = 1.0,
    backend: str = "auto",
) -> Tensor:
    """Compute scale · (conv2d(x, weight, bias, padding=1) + residual).

    Args:
        x: The images, (B, C, H, W).
        weight: The filters, (K, C, 3, 3).
        bias: (K,) or None.
        residual: (B, K, H, W) or None.
        scale: A factor on the whole result.
        backend: "auto", "reference" or "cpu". Where torch's own convolution is faster, "auto" calls that.

    Returns:
        (B, K, H, W) in the dtype of `x`, channels-last if `x` or `weight` is.

    Example:
        >>> y = diffperf.ops.conv3x3(torch.randn(8, 32, 16, 16), torch.randn(64, 32, 3, 3))
    """
    return _run_conv3x3(x, weight, bias, residual, scale, backend)


@cache_plans(tensor_count=3)
def _run_like_torch(x: Tensor, weight: Tensor, bias: Any, upsample: bool) -> Plan:
    plan = bind_function(ConvFunction, (upsample, 1.0, 1.0, True, "cpu"), (x, weight, bias, None))
    return lambda x, weight, bias: plan(x, weight, bias, None)


def convolve_like_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, stock_input: Tensor, upsample: bool = False
) -> Tensor:
    """Convolve for users' models: in torch's layout for `stock_input`, and by a direct sum where they could tell."""
    is_last = suggests_channels_last(stock_input) or suggests_channels_last(weight)
    y = _run_like_torch(x, weight, bias, upsample)
    return y.contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)


def compute_conv_tangent(x: Tensor, weight: Tensor, dots: TensorList, *options: Any) -> Tensor:
    """Return the output's tangent from those of x, the weight, the bias and the residual. See `conv_forward`."""
    (x_dot, weight_dot, bias_dot, residual_dot), (upsample, scale, _, like_torch, backend) = dots, options
    (tangent,) = conv_forward(torch.zeros_like(x) if x_dot is None else x_dot, weight, bias_dot, residual_dot, *options)
    if weight_dot is not None:
        (tangent,) = conv_forward(x, weight_dot, None, tangent, upsample, scale, 1.0, like_torch, backend)
    return tangent


def _apply_kernel_rule(call: Call) -> Any:
    x, weight, _, _, *options = call.args
    return call.run(), [compute_conv_tangent(x, weight, call.dots[:4], *options)]


def _apply_native_rule(call: Call) -> Any:
    """The JVP rule of `aten.convolution`."""
    (x, weight, bias, *settings), (x_dot, weight_dot, bias_dot, *_) = call.args, call.dots
    stride, padding, dilation, transposed, _, groups = settings
    is_supported = (
        not transposed and weight.shape[-1] == 3 and has_supported_settings(weight, stride, padding, dilation, groups)
    )
    uses_torch = get_fallback_reason("auto", (x, weight, bias), is_supported=is_supported)

    def convolve(image: Tensor, filters: Tensor, offset: Tensor | None) -> Tensor:
        with torch.no_grad():
            return (
                call.op(image, filters, offset, *settings)
                if uses_torch
                else convolve_like_torch(image, filters, offset, x)
            )

    value = convolve(x, weight, bias)
    tangent = convolve(torch.zeros_like(x) if x_dot is None else x_dot, weight, bias_dot)
    return value, tangent if weight_dot is None else tangent + convolve(x, weight_dot, None)


def _generate_examples() -> Iterator[Example]:
    image, weight, bias = torch.randn(8, 16, 14, 14), torch.randn(24, 16, 3, 3), torch.randn(24)
    for layout in (torch.contiguous_format, torch.channels_last):
        yield Example([image.contiguous(memory_format=layout), weight, bias], 3)


_TANGENT_RULES: Rules = {
    torch.ops.diffperf.conv_forward: _apply_kernel_rule,
    torch.ops.aten.convolution: _apply_native_rule,
}
CONV3X3 = Op(conv3x3, "conv", _generate_examples, tangent_rules=_TANGENT_RULES)
