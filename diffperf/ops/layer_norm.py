"""DiT's modulated layer normalisation, with or without the gated residual that precedes it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from diffperf.backends.plans import Plan, cache_plans
from diffperf.ops import checks
from diffperf.ops.autograd import CallInfo, bind_function, compute_reference_gradients, needs_reference_backward
from diffperf.ops.dispatch import kernel
from diffperf.ops.operands import DENSE_ROWS, FLOAT32, LaunchPlanner, TensorList, raise_operand_error
from diffperf.ops.spec import Example, Op, Rules, build_fused_rule
from diffperf.reference import layer_norm as reference

MAX_CHANNELS = 65536  # A GPU block holds one token.


def _require_inputs(planner: LaunchPlanner, shape: Sequence[int], x: Any, branch: Any, *rows: Any) -> tuple[Any, Any]:
    """Return the dtypes in which the kernel gets `x` and `branch`. `rows` are (B, C)."""
    for tensor in rows:
        planner.require(tensor, shape[::2], DENSE_ROWS)
    return planner.require(x, shape), planner.require(branch, shape)


def _plan_outputs(planner: LaunchPlanner, x: Tensor, branch: Tensor | None, dtype: torch.dtype) -> tuple[Any, ...]:
    """Return the allocators of the sum h, the output, and each token's mean (as two floats) and 1/σ."""
    new_h = planner.plan_output(x.shape, None if branch is None else x.dtype)
    return new_h, planner.plan_output(x.shape, dtype), planner.plan_output((*x.shape[:2], 3), torch.float32)


@kernel("layer_norm")
def layer_norm_forward(
    planner: LaunchPlanner,
    x: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> Plan:
    kernels, shape, (new_h, new_y, new_stats) = planner.kernels, x.shape, _plan_outputs(planner, x, branch, dtype)
    _require_inputs(planner, shape, x, branch, gate, scale, shift)

    def launch(*inputs: Any) -> TensorList:
        outputs = new_h(), new_y(), new_stats()
        kernels.layer_norm_forward(shape, inputs, eps, outputs)
        return outputs

    return launch


@kernel("layer_norm")
def layer_norm_tangent(
    planner: LaunchPlanner,
    x: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    x_dot: Tensor | None,
    branch_dot: Tensor | None,
    gate_dot: Tensor | None,
    scale_dot: Tensor | None,
    shift_dot: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> Plan:
    """The outputs of `layer_norm_forward`, and the tangents of the first two."""
    kernels, shape, (new_h, new_y, new_stats) = planner.kernels, x.shape, _plan_outputs(planner, x, branch, dtype)
    _require_inputs(planner, shape, x, branch, gate, scale, shift)
    _require_inputs(planner, shape, x_dot, branch_dot, gate_dot, scale_dot, shift_dot)

    def launch(x: Tensor, branch: Any, gate: Any, scale: Tensor, shift: Tensor, *dots: Any) -> TensorList:
        outputs, tangents = (new_h(), new_y(), new_stats()), (new_h(), new_y())
        kernels.layer_norm_tangent(shape, (x, branch, gate, scale, shift), eps, outputs, dots, tangents)
        return *outputs, *tangents

    return launch


@kernel("layer_norm")
def layer_norm_backward(
    planner: LaunchPlanner,
    grad_y: Tensor,
    grad_h: Tensor | None,
    stats: Tensor,
    h: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    from_input: bool,
) -> Plan:
    """The gradients by x, by the branch, and by (scale, shift, gate) in one float32 tensor.

    With `from_input`, `h` is x, from which the kernel forms the sum again.
    """
    kernels, shape = planner.kernels, grad_y.shape
    if from_input and (branch is None or gate is None or h.dtype != torch.float32):
        raise_operand_error(h, "float32, with a branch and a gate")
    _require_inputs(planner, shape, grad_y, grad_h)
    planner.require(stats, (*shape[:2], 3), None, FLOAT32)
    dtypes = _require_inputs(planner, shape, h, branch, gate, scale)
    new_grad_x, new_grad_branch = (planner.plan_output(shape, dtype) for dtype in dtypes)
    new_sums = planner.plan_output((2 if branch is None else 3, *shape[::2]), torch.float32)

    def launch(grad_y: Tensor, grad_h: Any, stats: Tensor, *inputs: Any) -> TensorList:
        grad_x, grad_branch = new_grad_x(), new_grad_branch()
        partial_sums = kernels.layer_norm_backward((*inputs, grad_y, grad_h, stats), grad_x, grad_branch, from_input)
        return grad_x, grad_branch, new_sums() if partial_sums is None else partial_sums.sum(2)

    return launch


def _compute_reference(
    x: Tensor, branch: Any, gate: Any, scale: Tensor, shift: Tensor, eps: float, dtype: torch.dtype
) -> Any:
    if branch is None:
        return reference.layer_norm_modulate(x, scale, shift, eps, dtype)
    h = reference.gated_residual(x, branch, gate)
    return h, reference.layer_norm_modulate(h, scale, shift, eps, dtype)


class LayerNormFunction(torch.autograd.Function):
    """Returns y, or with a branch (h, y). It then saves h in place of x, unless `from_input`.

    The options are eps, the output's dtype, `from_input`, the shift's dtype and the backend.
    """

    @staticmethod
    def forward(ctx: Any, info: CallInfo, x: Tensor, branch: Any, gate: Any, scale: Tensor, shift: Tensor) -> Any:
        eps, dtype, from_input, _, backend = info.options
        h, y, stats = layer_norm_forward(x, branch, gate, scale, shift, eps, dtype, backend)
        ctx.save_for_backward(x if h is None or from_input else h, branch, gate, scale, stats)
        ctx.info = info
        return y if h is None else (h, y)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        (h, branch, gate, scale, stats), (eps, dtype, from_input, shift_dtype, backend) = (
            ctx.saved_tensors,
            ctx.info.options,
        )
        if needs_reference_backward(*grads):
            with torch.enable_grad():
                x = h if branch is None or from_input else reference.gated_residual(h.float(), branch, -gate)
            return compute_reference_gradients(
                ctx,
                lambda *inputs: _compute_reference(*inputs, eps, dtype),  # type: ignore[call-arg]
                [x, branch, gate, scale, None],
                grads,
            )
        grad_h, grad_y = (None, *grads) if branch is None else grads
        grad_x, grad_branch, sums = layer_norm_backward(
            grad_y, grad_h, stats, h, branch, gate, scale, from_input, backend
        )
        if scale.dtype == shift_dtype and (gate is None or gate.dtype == shift_dtype):
            sums = sums.to(shift_dtype)  # One launch, where autograd would cast each.
        grad_scale, grad_shift, *grad_gate = sums.unbind()
        return None, grad_x, grad_branch, grad_gate[0] if grad_gate else None, grad_scale, grad_shift


@cache_plans(tensor_count=5)
def _run_layer_norm(
    x: Tensor,
    branch: Any,
    gate: Any,
    scale: Tensor,
    shift: Tensor,
    is_gated: bool,
    eps: float,
    dtype: Any,
    save_input: bool,
    backend: str,
) -> Plan:
    checks.check_float_tensor("x", x)
    if x.ndim != 3:
        raise ValueError(f"x must have shape (B, tokens, C), not {tuple(x.shape)}")
    if x.shape[2] > MAX_CHANNELS:
        raise ValueError(f"x has {x.shape[2]} channels, but at most {MAX_CHANNELS} are supported")
    if is_gated:
        checks.check_tensor("branch", branch, x.shape, x.device)
        checks.check_tensor("gate", gate, x.shape[::2], x.device)
    checks.check_tensor("scale", scale, x.shape[::2], x.device)
    checks.check_tensor("shift", shift, x.shape[::2], x.device)
    eps, dtype = checks.check_non_negative("eps", eps), checks.resolve_output_dtype(dtype, x.dtype)
    inputs = x, branch, gate, scale, shift
    backend = LAYER_NORM.select_backend(backend, inputs)
    if backend == "reference" or dtype == torch.float64:
        return lambda x, branch, gate, scale, shift: _compute_reference(x, branch, gate, scale, shift, eps, dtype)
    options = eps, dtype, save_input and x.dtype == torch.float32, shift.dtype, backend
    return bind_function(LayerNormFunction, options, inputs)


def layer_norm_modulate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    eps: float = 1e-6,
    dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute DiT's layer_norm(x) · (1 + scale) + shift in one kernel.

    Args:
        x: The tokens, (B, tokens, C).
        scale: The modulation's scale, (B, C).
        shift: The modulation's shift, (B, C).
        eps: Added to the variance.
        dtype: The result's dtype. Defaults to that of `x`.
        backend: "auto", "reference", "cpu" or "triton".

    Returns:
        A tensor with the shape of `x`.

    Example:
        >>> x, (scale, shift) = torch.randn(8, 256, 384), torch.randn(2, 8, 384)
        >>> y = diffperf.ops.layer_norm_modulate(x, scale, shift)
    """
    return _run_layer_norm(x, None, None, scale, shift, False, eps, dtype, False, backend)


def gated_layer_norm_modulate(
    x: Tensor,
    branch: Tensor,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    eps: float = 1e-6,
    dtype: torch.dtype | None = None,
    save_input: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Compute the gated residual h = x + gate · branch, and `layer_norm_modulate` of h, in one kernel.

    Args:
        x: The residual stream, (B, tokens, C).
        branch: A branch's output, with the shape of `x`.
        gate: The branch's gate, (B, C), as are the next two.
        scale: The modulation's scale.
        shift: The modulation's shift.
        eps: Added to the variance.
        dtype: The dtype of the normalised result. Defaults to that of `x`.
        save_input: Save a float32 `x` for the backward pass in place of h, which is free if another op has saved `x`.
        backend: "auto", "reference", "cpu" or "triton".

    Returns:
        h in the dtype of `x`, and the normalised result, both with the shape of `x`.

    Example:
        >>> (x, branch), (gate, scale, shift) = torch.randn(2, 8, 256, 384), torch.randn(3, 8, 384)
        >>> x, y = diffperf.ops.gated_layer_norm_modulate(x, branch, gate, scale, shift)
    """
    return _run_layer_norm(x, branch, gate, scale, shift, True, eps, dtype, bool(save_input), backend)


def _generate_examples() -> Iterator[Example]:
    yield Example([torch.randn(2, 9, 48) + 100, *torch.randn(2, 2, 48)], 3)


def _generate_gated_examples() -> Iterator[Example]:
    def layer_norm_with_tangent(x: Tensor, x_dot: Tensor, *rest: Any, backend: str) -> Any:
        if backend == "reference":
            return torch.autograd.functional.jvp(
                lambda x: gated_layer_norm_modulate(x, *rest, backend=backend)[1], x, x_dot
            )
        return layer_norm_tangent(x, *rest, x_dot, *[None] * 4, 1e-6, x.dtype, backend)[1::3]

    (x, x_dot, branch), rows = torch.randn(3, 2, 9, 48), torch.randn(3, 2, 48)
    yield Example([x, branch.half(), *rows], 5)
    yield Example([x, x_dot, branch, *rows], 0, call=layer_norm_with_tangent)


_TANGENT_RULES: Rules = {
    torch.ops.diffperf.layer_norm_forward: build_fused_rule(torch.ops.diffperf.layer_norm_tangent.default)
}
LAYER_NORM = Op(layer_norm_modulate, "layer_norm", _generate_examples, tangent_rules=_TANGENT_RULES)
GATED_LAYER_NORM = Op(gated_layer_norm_modulate, "layer_norm", _generate_gated_examples, tangent_rules=_TANGENT_RULES)
