"""Group normalisation, fused with what surrounds it in a U-Net block."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from diffperf.backends.interface import GroupNormSettings
from diffperf.backends.plans import Plan, cache_plans
from diffperf.ops import checks, layout
from diffperf.ops.autograd import CallInfo, bind_function, compute_reference_gradients, needs_reference_backward
from diffperf.ops.dispatch import kernel
from diffperf.ops.operands import DENSE_ROWS, FLOAT64, LaunchPlanner, TensorList, intercepts_ops
from diffperf.ops.spec import Call, Example, Op, Rules, build_fused_rule
from diffperf.reference import group_norm as reference
from diffperf.reference.dropout import compute_drop_threshold, compute_keep_scale


def build_settings(
    shape: Sequence[int], order: layout.Order, groups: int, eps: float, silu: bool, dropout: float
) -> GroupNormSettings:
    sizes = shape[0], shape[1], math.prod(shape[2:]), groups
    return GroupNormSettings(
        *sizes, order is not None, silu, eps, compute_drop_threshold(dropout), compute_keep_scale(dropout)
    )


def require_parameters(planner: LaunchPlanner, shape: Sequence[int], parameters: TensorList, seed: Any) -> list[Any]:
    """Require (weight, bias, add, scale, shift) for an input of `shape`, and return the dtypes of the last three."""
    weight, bias, *modulations = parameters
    planner.require(weight, shape[1:2])
    planner.require(bias, shape[1:2])
    planner.require(seed, () if seed is None else (1,) * seed.ndim, None, (torch.int64,))
    return [planner.require(tensor, shape[:2], DENSE_ROWS) for tensor in modulations]


def _plan_forward(
    planner: LaunchPlanner, x: Tensor, parameters: TensorList, seed: Any, groups: int, *options: Any
) -> tuple[Any, ...]:
    """Return the settings, and the allocators of the output and of each group's mean and 1/σ."""
    order = layout.find_channels_last_order(x)
    new_y = planner.plan_output(x.shape, planner.require(x, x.shape, order), order)
    require_parameters(planner, x.shape, parameters, seed)
    new_stats = planner.plan_output((x.shape[0], groups, 2), torch.float64)
    return build_settings(x.shape, order, groups, *options), new_y, new_stats


@kernel("group_norm")
def group_norm_forward(
    planner: LaunchPlanner,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    seed: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dropout: float,
) -> Plan:
    kernels, parameters = planner.kernels, (weight, bias, add, scale, shift)
    settings, new_y, new_stats = _plan_forward(planner, x, parameters, seed, groups, eps, silu, dropout)

    def launch(x: Tensor, *parameters: Any) -> TensorList:
        y, stats = new_y(), new_stats()
        kernels.group_norm(settings, x, parameters, stats, y, ())
        return y, stats

    return launch


@kernel("group_norm")
def group_norm_tangent(
    planner: LaunchPlanner,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    seed: Tensor | None,
    x_dot: Tensor | None,
    weight_dot: Tensor | None,
    bias_dot: Tensor | None,
    add_dot: Tensor | None,
    scale_dot: Tensor | None,
    shift_dot: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dropout: float,
) -> Plan:
    """The outputs of `group_norm_forward`, and the tangent of the first."""
    kernels, parameters = planner.kernels, (weight, bias, add, scale, shift)
    settings, new_y, new_stats = _plan_forward(planner, x, parameters, seed, groups, eps, silu, dropout)
    planner.require(x_dot, x.shape, layout.find_channels_last_order(x))
    require_parameters(planner, x.shape, (weight_dot, bias_dot, add_dot, scale_dot, shift_dot), None)

    def launch(
        x: Tensor, weight: Any, bias: Any, add: Any, scale: Any, shift: Any, seed: Any, *dots: Any
    ) -> TensorList:
        y, stats, y_dot = new_y(), new_stats(), new_y()
        kernels.group_norm_tangent(settings, x, (weight, bias, add, scale, shift, seed), stats, y, dots, y_dot)
        return y, stats, y_dot

    return launch


@kernel("group_norm")
def group_norm_backward(
    planner: LaunchPlanner,
    grad_y: Tensor,
    stats: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    add: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    seed: Tensor | None,
    groups: int,
    eps: float,
    silu: bool,
    dropout: float,
) -> Plan:
    """The gradients by x, by (weight, bias) as float32 (2, B, C), and by those of add, scale and shift that exist."""
    planner.require_ndim(x, grad_y.ndim)
    kernels, shape, order = planner.kernels, grad_y.shape, layout.find_channels_last_order(x)
    planner.require(grad_y, shape, order)
    planner.require(stats, (shape[0], groups, 2), None, FLOAT64)
    new_grad_x = planner.plan_output(shape, planner.require(x, shape, order), order)
    new_grad_affine = planner.plan_output((2, *shape[:2]), torch.float32)
    dtypes = require_parameters(planner, shape, (weight, bias, add, scale, shift), seed)
    new_grad_add, new_grad_scale, new_grad_shift = (planner.plan_output(shape[:2], dtype) for dtype in dtypes)
    settings = build_settings(shape, order, groups, eps, silu, dropout)

    def launch(grad_y: Tensor, stats: Tensor, x: Tensor, *parameters: Any) -> TensorList:
        grads = new_grad_x(), new_grad_affine(), new_grad_add(), new_grad_scale(), new_grad_shift()
        kernels.group_norm(settings, x, parameters, stats, grad_y, grads)
        return grads

    return launch


def sum_affine_gradients(grad_affine: Tensor, weight_needs_grad: bool, bias_needs_grad: bool) -> tuple[Any, Any]:
    """Sum the kernel's (2, B, C) gradients over the batch."""
    if not (weight_needs_grad or bias_needs_grad):
        return None, None
    grad_weight, grad_bias = grad_affine.sum(1).unbind()
    return grad_weight if weight_needs_grad else None, grad_bias if bias_needs_grad else None


class GroupNormFunction(torch.autograd.Function):
    """The backward pass recomputes the activation and the dropout mask. The options are those of the kernels."""

    @staticmethod
    def forward(
        ctx: Any, info: CallInfo, x: Tensor, weight: Any, bias: Any, add: Any, scale: Any, shift: Any, seed: Any
    ) -> Tensor:
        y, stats = group_norm_forward(x, weight, bias, add, scale, shift, seed, *info.options)
        ctx.save_for_backward(x, weight, bias, add, scale, shift, seed, stats)
        ctx.info = info
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Any, ...]:
        *inputs, seed, stats = ctx.saved_tensors
        if needs_reference_backward(grad_y):
            groups, *options, _ = ctx.info.options
            return compute_reference_gradients(
                ctx,
                lambda x, *parameters: reference.group_norm(x, groups, *parameters, seed, *options),  # type: ignore[call-arg]
                inputs,
                [grad_y],
            )
        grad_x, grad_affine, *grad_modulations = group_norm_backward(grad_y, stats, *inputs, seed, *ctx.info.options)
        return None, grad_x, *sum_affine_gradients(grad_affine, *ctx.needs_input_grad[2:4]), *grad_modulations, None


def check_dropout(dropout: float, seed: Tensor | None, device: torch.device) -> None:
    if not 0 <= checks.check_finite("dropout", dropout) <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")
    if seed is None:
        return
    if not isinstance(seed, Tensor) or seed.dtype != torch.int64:
        raise TypeError(f"seed must be an int64 tensor, not {getattr(seed, 'dtype', type(seed).__name__)}")
    if seed.numel() != 1:
        raise ValueError(f"seed must have one element, not {seed.numel()}")
    checks.check_device("seed", seed, device)


def bind_seed(plan: Plan, seed: Tensor | None, dropout: float, device: torch.device) -> Plan:
    """Make `plan`, whose last tensor is the seed, get a seed exactly if there is dropout."""
    if (seed is not None) == (dropout > 0):
        return plan
    return lambda *tensors: plan(*tensors[:-1], torch.randint(2**62, (1,), device=device) if dropout > 0 else None)


@cache_plans(tensor_count=7)
def _run_group_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    add: Any,
    scale: Any,
    shift: Any,
    seed: Any,
    groups: int,
    eps: float,
    silu: bool,
    dropout: float,
    backend: str,
) -> Plan:
    checks.check_float_tensor("x", x, min_ndim=2)
    groups, eps = checks.check_integer("groups", groups, minimum=1), checks.check_non_negative("eps", eps)
    if x.shape[1] % groups:
        raise ValueError(f"groups is {groups}, which does not divide the {x.shape[1]} channels of x")
    for name, value in (("weight", weight), ("bias", bias), ("add", add), ("scale", scale), ("shift", shift)):
        if value is not None:
            checks.check_tensor(name, value, x.shape[1:2] if name in ("weight", "bias") else x.shape[:2], x.device)
    check_dropout(dropout, seed, x.device)
    inputs, dropout = (x, weight, bias, add, scale, shift), float(dropout)
    backend = GROUP_NORM.select_backend(backend, inputs, (seed,))
    if backend != "reference":
        plan = bind_function(GroupNormFunction, (groups, eps, silu, dropout, backend), inputs, (seed,))
        return bind_seed(plan, seed, dropout, x.device)
    if dropout > 0 and intercepts_ops(x) and hasattr(x, "to_local"):
        raise TypeError("dropout cannot be drawn for a DTensor; pass x.to_local(), with one seed for each rank")

    def run_reference(x: Tensor, *parameters: Any) -> Tensor:
        return layout.match_layout(reference.group_norm(x, groups, *parameters, eps, silu, dropout), x)  # type: ignore[call-arg, arg-type]

    return bind_seed(run_reference, seed, dropout, x.device)


def group_norm_silu(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float = 1e-5,
    add: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute dropout(silu(group_norm(x + add) · (1 + scale) + shift)) in one kernel.

    Args:
        x: The input, (B, C, ...), contiguous or channels-last.
        groups: The number of groups, which must divide C.
        weight: The norm's weight, (C,) or None.
        bias: The norm's bias, (C,) or None.
        eps: Added to the variance.
        add: Added before the norm, (B, C), as are the next two.
        scale: The modulation's scale.
        shift: The modulation's shift.
        dropout: The dropout rate.
        seed: One int64, drawn from torch's generator if None. Two calls with one seed share their dropout mask, on any
            backend and in either layout.
        backend: "auto", "reference", "cpu" or "triton".

    Returns:
        A tensor with the shape, dtype and layout of `x`.

    Example:
        >>> x, embedding = torch.randn(8, 64, 16, 16), torch.randn(8, 64)
        >>> y = diffperf.ops.group_norm_silu(x, 16, torch.ones(64), torch.zeros(64), add=embedding, dropout=0.1)
    """
    return _run_group_norm(x, weight, bias, add, scale, shift, seed, groups, eps, True, dropout, backend)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, *, eps: float = 1e-5, backend: str = "auto"
) -> Tensor:
    """Compute group normalisation alone. Unlike torch's, it never leaves channels-last.

    Args:
        x: The input, (B, C, ...), contiguous or channels-last.
        groups: The number of groups, which must divide C.
        weight: The norm's weight, (C,) or None.
        bias: The norm's bias, (C,) or None.
        eps: Added to the variance.
        backend: "auto", "reference", "cpu" or "triton".

    Returns:
        A tensor with the shape, dtype and layout of `x`.

    Example:
        >>> y = diffperf.ops.group_norm(torch.randn(8, 64, 16, 16), 16, None, None)
    """
    return _run_group_norm(x, weight, bias, None, None, None, None, groups, eps, False, 0.0, backend)


def _apply_native_rule(call: Call) -> Any:
    """The JVP rule of `aten.native_group_norm`."""
    (x, weight, bias, _, _, _, groups, eps), absent = call.args, [None] * 3
    if (backend := GROUP_NORM.select_backend("auto", (x, weight, bias))) == "reference":
        return None
    inputs, dots = (x, weight, bias, *absent, None), (*call.dots[:3], *absent)
    y, stats, y_dot = group_norm_tangent(*inputs, *dots, groups, eps, False, 0.0, backend)
    # Torch's backward pass expects the statistics in the dtype of the parameters on a CPU, and in that of x on a GPU.
    like = next(tensor for tensor in (weight, bias, x) if tensor is not None) if x.is_cpu else x
    mean, rstd = (stats[..., index].to(like.dtype) for index in range(2))
    return (y, mean, rstd), (y_dot, None, None)


def _generate_examples() -> Iterator[Example]:
    def group_norm_with_tangent(x: Tensor, x_dot: Tensor, weight: Tensor, bias: Tensor, backend: str) -> Any:
        if backend == "reference":
            return torch.autograd.functional.jvp(lambda x: F.silu(F.group_norm(x, 4, weight, bias)), x, x_dot)
        return group_norm_tangent(x, weight, bias, *[None] * 4, x_dot, *[None] * 5, 4, 1e-5, True, 0.0, backend)[::2]

    yield Example([*torch.randn(2, 2, 16, 4, 4), *torch.randn(2, 16)], 0, call=group_norm_with_tangent)


def _generate_silu_examples() -> Iterator[Example]:
    def group_norm_silu(*tensors: Tensor, backend: str) -> Tensor:
        return _run_group_norm(*tensors, 4, 1e-5, True, 0.1, backend)

    parameters = [*torch.randn(2, 16), *torch.randn(3, 2, 16), torch.tensor([7])]
    large = torch.randn(2, 16, 32, 32).to(torch.float16, memory_format=torch.channels_last)
    for x in (torch.randn(2, 16, 4, 4) + 100, large):
        yield Example([x, *parameters], 6, call=group_norm_silu)


_TANGENT_RULES: Rules = {
    torch.ops.diffperf.group_norm_forward: build_fused_rule(torch.ops.diffperf.group_norm_tangent.default),
    torch.ops.aten.native_group_norm: _apply_native_rule,
}
GROUP_NORM = Op(group_norm, "group_norm", _generate_examples, tangent_rules=_TANGENT_RULES)
GROUP_NORM_SILU = Op(group_norm_silu, "group_norm", _generate_silu_examples, tangent_rules=_TANGENT_RULES)
