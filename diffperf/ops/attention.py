"""Attention that stores no scores, with or without a tangent. It stands in for `F.scaled_dot_product_attention`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import flop_registry, register_flop_formula

from diffperf.backends.plans import Plan, cache_plans
from diffperf.backends.registry import is_exporting
from diffperf.ops.autograd import CallInfo, bind_function, compute_reference_gradients, needs_reference_backward
from diffperf.ops.dispatch import kernel
from diffperf.ops.operands import DATA, DENSE_ROWS, FLOAT32, Allocator, LaunchPlanner, TensorList, raise_operand_error
from diffperf.ops.spec import Call, Example, Op, Rules, build_fused_rule
from diffperf.reference import attention as reference
from diffperf.runtime import torch_internals as internals

MAX_GPU_HEAD_CHANNELS = 256  # Beyond it, Triton's kernel computes each score too many times over
_HAS_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability().startswith("AVX")


def is_torch_faster(query: Tensor, value: Tensor) -> bool:
    """Decide for a call with no tangent. Short sequences do not amortise their packing,
    nor ragged heads their padding. It ignores grad mode, so that a target's pass rounds as the student's does.
    """
    queries, channels, keys = query.shape[2], max(query.shape[3], value.shape[3]), value.shape[2]
    is_long = min(queries, keys) >= max(2 * channels, 64)
    return not (_HAS_WIDE_VECTORS and is_long and channels % 16 == 0 and query.numel() * keys >= 2**26)


def _select_backend(backend: str, inputs: TensorList, has_tangent: bool) -> str:
    """Return the backend of one call. Shapes that do not fit go to torch, which broadcasts or rejects them."""
    query, key, value = inputs
    has_kernel = query.is_cpu and query.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (has_tangent or (has_kernel and backend in ("auto", "cpu"))):
        return "reference"
    if not all(each.layout is torch.strided and not each.is_nested and each.ndim == 4 for each in inputs):
        return "reference"
    # A test of sizes would fix those that are exported.
    if backend == "auto" and not has_tangent and (is_exporting() or is_torch_faster(query, value)):
        return "reference"
    fits = (
        query.dtype == key.dtype == value.dtype
        and query.dtype in DATA
        and query.device == key.device == value.device
        and key.shape == (*query.shape[:2], value.shape[2], query.shape[3])
        and query.shape[:2] == value.shape[:2]
        and value.numel() > 0
        and (query.is_cpu or max(query.shape[3], value.shape[3]) <= MAX_GPU_HEAD_CHANNELS)
    )
    return ATTENTION.select_backend(backend, inputs) if fits else "reference"


def resolve_scale(query: Tensor, scale: float | None) -> float:
    return max(query.shape[-1], 1) ** -0.5 if scale is None else scale


def _plan_like(planner: LaunchPlanner, like: Tensor, channel_count: int) -> Allocator:
    """Heads are inside tokens if they are in `like`, so that merging them needs no copy."""
    order = (0, 2, 1, 3) if like.stride(1) < like.stride(2) else None
    return planner.plan_output((*like.shape[:3], channel_count), like.dtype, order)


def _require_inputs(planner: LaunchPlanner, query: Tensor, value: Tensor, tensors: TensorList) -> None:
    """`tensors` are (query, key, value) or their tangents, and then perhaps the output's gradient."""
    (batch, heads, queries, channels), (_, _, keys, value_channels) = query.shape, value.shape
    sizes = (queries, channels), (keys, channels), (keys, value_channels), (queries, value_channels)
    for tensor, size in zip(tensors, sizes, strict=False):
        planner.require(tensor, (batch, heads, *size), DENSE_ROWS, (query.dtype,))


def _plan_forward(planner: LaunchPlanner, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Plan:
    """Plan the output and its scores' log-sum-exp. Given three tangents too, the plan also returns the output's."""
    _require_inputs(planner, query, value, (query, key, value))
    new_out, new_lse = _plan_like(planner, query, value.shape[3]), planner.plan_output(query.shape[:3], torch.float32)
    kernels, scale = planner.kernels, resolve_scale(query, scale)

    def launch(query: Tensor, key: Tensor, value: Tensor, *dots: Any) -> TensorList:
        out, lse, out_dot = new_out(), new_lse(), new_out() if dots else None
        kernels.attention_forward((query, key, value), scale, lse, out, dots or (None,) * 3, out_dot)
        return (out, lse, out_dot) if dots else (out, lse)

    return launch


@kernel("attention")
def attention_forward(planner: LaunchPlanner, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Plan:
    return _plan_forward(planner, query, key, value, scale)


@kernel("attention")
def attention_tangent(
    planner: LaunchPlanner,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_dot: Tensor | None,
    key_dot: Tensor | None,
    value_dot: Tensor | None,
    scale: float | None,
) -> Plan:
    _require_inputs(planner, query, value, (query_dot, key_dot, value_dot))
    return _plan_forward(planner, query, key, value, scale)


@kernel("attention")
def attention_backward(
    planner: LaunchPlanner,
    grad_out: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
) -> Plan:
    """Only the C++ backend has it. On a GPU the backward pass is torch's."""
    for tensor in (query, key, value):
        if tensor.ndim != 4 or tensor.dtype != grad_out.dtype:
            raise_operand_error(tensor, f"{grad_out.dtype} with 4 axes")
    _require_inputs(planner, query, value, (query, key, value, grad_out))
    planner.require(lse, query.shape[:3], None, FLOAT32)
    new_grad_query, new_grad_key, new_grad_value = (
        _plan_like(planner, each, each.shape[3]) for each in (query, key, value)
    )
    kernels, scale = planner.kernels, resolve_scale(query, scale)

    def launch(grad_out: Tensor, lse: Tensor, *inputs: Tensor) -> TensorList:
        grads = new_grad_query(), new_grad_key(), new_grad_value()
        kernels.attention_backward(inputs, scale, lse, grad_out, grads)
        return grads

    return launch


# Ours stands in for torch's kernel for CPUs, which counts as nothing where torch has no formula for it.
@register_flop_formula([torch.ops.diffperf.attention_forward, torch.ops.diffperf.attention_tangent], get_raw=True)
def _count_forward_flops(query: Tensor, key: Tensor, value: Tensor, *_: Any, out_val: Any) -> int:
    formula = flop_registry.get(internals.cpu_attention)
    return formula(query, key, value, out_val=out_val) if formula else 0


@register_flop_formula(torch.ops.diffperf.attention_backward, get_raw=True)
def _count_backward_flops(grad_out: Tensor, lse: Tensor, *inputs: Any, out_val: Any) -> int:
    formula = flop_registry.get(internals.cpu_attention_backward)
    return formula(grad_out, *inputs[:3], out_val=out_val) if formula else 0


class AttentionFunction(torch.autograd.Function):
    """The options are the scale and the backend."""

    @staticmethod
    def forward(ctx: Any, info: CallInfo, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out, lse = attention_forward(query, key, value, *info.options)
        ctx.save_for_backward(query, key, value, lse)
        ctx.info = info
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Any, ...]:
        (query, key, value, lse), (scale, backend) = ctx.saved_tensors, ctx.info.options
        if needs_reference_backward(grad_out):
            attend = partial(reference.attention, scale=resolve_scale(query, scale))
            return compute_reference_gradients(ctx, attend, [query, key, value], [grad_out])
        return None, *attention_backward(grad_out, lse, query, key, value, scale, backend)


@cache_plans(tensor_count=3)
def _run_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, backend: str) -> Plan:
    if internals.is_transformed():  # Torch's fused kernels have no forward mode.
        return partial(reference.attention, scale=resolve_scale(query, scale))
    if (backend := _select_backend(backend, (query, key, value), has_tangent=False)) == "reference":
        return partial(F.scaled_dot_product_attention, scale=scale)
    return bind_function(AttentionFunction, (None if scale is None else float(scale), backend), (query, key, value))


def attention(
    query: Tensor, key: Tensor, value: Tensor, *, scale: float | None = None, backend: str = "auto"
) -> Tensor:
    """Compute softmax(scale · query keyᵀ) value for the networks, on (B, heads, tokens, channels).

    Torch's own kernels run all but float32 on a CPU, and under `auto` small sizes too. Unlike a public op it follows
    autocast, and it accepts the name of any backend.
    """
    return _run_attention(query, key, value, scale, backend)


def _apply_native_rule(call: Call) -> Any:
    given, given_dots = call.map_by_name()
    if given.get("dropout_p", 0) > 0:
        raise NotImplementedError(
            "diffperf.jvp cannot see the dropout mask of torch's fused attention; run that layer under"
            " torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
        )
    mask, mask_dot = (each.get("attn_mask", each.get("attn_bias")) for each in (given, given_dots))
    is_causal, scale, query = given.get("is_causal", False), given.get("scale"), call.args[0]
    inputs, dots = ([_repeat_heads(each, query.shape[1]) for each in part[:3]] for part in (call.args, call.dots))
    backend = "reference" if mask is not None or is_causal else _select_backend("auto", inputs, has_tangent=True)
    if backend == "reference":
        outputs, scale = call.run(), resolve_scale(query, scale)
        out_dot = reference.attention_tangent(outputs[0], inputs, [*dots, mask_dot], mask, is_causal, scale)
    else:
        out, lse, out_dot = attention_tangent(*inputs, *dots, scale, backend)
        outputs = _build_native_outputs(call, out, lse) or call.run()
    return outputs, [out_dot, *[None] * (len(outputs) - 1)]


def _repeat_heads(tensor: Any, heads: int) -> Any:
    """Repeat the keys or values that a group of heads shares."""
    if tensor is None or tensor.shape[1] == heads:
        return tensor
    return tensor.repeat_interleave(heads // tensor.shape[1], 1)


def _build_native_outputs(call: Call, out: Tensor, lse: Tensor) -> tuple[Any, ...] | None:
    """Return our results in the form that the op's backward pass takes. Without dropout it reads no random state."""
    op, (query, key) = call.op.overloadpacket, call.args[:2]
    if op is internals.cpu_attention:
        return _match_query_layout(out, query), lse
    # What cuDNN and AMD's kernels take for granted of those results is not stated.
    if op is internals.cudnn_attention or torch.version.hip or call.map_by_name()[0].get("return_debug_mask"):
        return None
    if op is internals.flash_attention:
        state = (query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
        sizes = query.shape[2], key.shape[2]
        return _match_query_layout(out, query), lse, None, None, *sizes, *state, query.new_empty(0)
    padding = -query.shape[2] % 32  # The efficient kernel reads whole blocks of queries, and heads inside tokens.
    lse = F.pad(lse, (0, padding), value=math.inf) if padding else lse
    state = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    return out.transpose(1, 2).contiguous().transpose(1, 2), lse, *state


def _match_query_layout(out: Tensor, query: Tensor) -> Tensor:
    """Torch's output has this layout, on which the model's next reshape may rely to avoid a copy."""
    if out.shape == query.shape and (like := torch.empty_like(query)).stride() != out.stride():
        return like.copy_(out)
    return out


def _generate_examples() -> Iterator[Example]:
    def attention_with_tangent(x: Tensor, x_dot: Tensor, backend: str) -> Any:
        if backend == "reference":
            return torch.autograd.functional.jvp(lambda x: reference.attention(x, x, x, 0.1), x, x_dot)
        return attention_tangent(*[x] * 3, *[x_dot] * 3, 0.1, backend)[::2]

    for dtype in (torch.float32, torch.float16):
        yield Example([*torch.randn(2, 1, 2, 70, 24).to(dtype)], 0, call=attention_with_tangent)
    yield Example([*torch.randn(3, 2, 2, 70, 24)], 3, is_cpu_only=True)


_NATIVE_OPS = (
    internals.cpu_attention,
    internals.flash_attention,
    internals.efficient_attention,
    internals.cudnn_attention,
)
_TANGENT_RULES: Rules = {
    torch.ops.diffperf.attention_forward: build_fused_rule(torch.ops.diffperf.attention_tangent.default),
    **dict.fromkeys(_NATIVE_OPS, _apply_native_rule),
}
ATTENTION = Op(attention, "attention", _generate_examples, tangent_rules=_TANGENT_RULES)
