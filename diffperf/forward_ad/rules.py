"""JVP rules for the torch ops that dominate a network's run time. The rules that use our kernels are in `ops`."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from diffperf.forward_ad.forward_mode import apply_torch_rule
from diffperf.ops import OPS
from diffperf.ops.spec import Call
from diffperf.runtime import torch_internals as internals

aten = torch.ops.aten

Result = tuple[Any, Any]  # the outputs and their tangents
Rule = Callable[[Call], Result | None]

# By an overload, or by the packet of all.
_RULES: dict[Any, Rule] = {op: rule for record in OPS for op, rule in record.tangent_rules.items()}

FACTORIES = {  # They read the shape of a tensor, and not its values.
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


def _register_rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def apply(call: Call) -> Result:
    rule = _RULES.get(call.op) or _RULES.get(call.op.overloadpacket)
    if rule is None and call.op.namespace == "diffperf":  # a backward kernel, which Dynamo traces for its shapes
        rule = _jvp_constant
    return (rule and rule(call)) or apply_torch_rule(call)


def apply_in_place(call: Call) -> Result:
    """Update the tangents of what the op writes. Only the tangents of other outputs are returned."""
    op, (_, *rest), (dot, *other_dots) = call.op, call.args, call.dots
    if op is aten.copy_.default:
        if dot is not None:
            dot.zero_() if other_dots[0] is None else dot.copy_(other_dots[0], *rest[1:])
    elif op in (aten.add_.Tensor, aten.sub_.Tensor):
        if other_dots[0] is not None:
            op(dot, other_dots[0], **call.kwargs)
    elif op in (aten.mul_.Tensor, aten.div_.Tensor) and other_dots[0] is None:
        op(dot, *rest)
    elif (functional := _find_out_of_place_op(op)) is not None and dot is not None:
        value, tangent = apply(call._replace(op=functional))
        dot.zero_() if tangent is None else dot.copy_(tangent)
        return call.args[0].copy_(value), None
    else:
        return apply_torch_rule(call)
    return call.run(), None


@cache
def _find_out_of_place_op(op: Any) -> Any:
    """Return the out-of-place form of `op`, such as `silu` for `silu_`, if it has a rule."""
    name, _, overload = op.__name__.partition(".")
    functional = getattr(getattr(aten, name[:-1], None), overload, None) if name.endswith("_") else None
    return functional if functional in _RULES and op.namespace == "aten" else None


@cache
def hash_rule_sources() -> str:
    """Return a hash of the sources that define the rules, for torch.compile's cache key."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("forward_ad/*.py"), *package.glob("ops/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@_register_rule(
    *FACTORIES, aten.view.dtype, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.isnan, internals.item_op
)
def _jvp_constant(call: Call) -> Result:
    return call.run(), None


@_register_rule(*internals.COPYING_OPS, aten.clone, aten.neg, aten.sum, aten.mean, aten.flip, aten.repeat)
@_register_rule(aten.avg_pool2d, aten.upsample_nearest2d, aten.upsample_bilinear2d, aten.mul.Scalar, aten.div.Scalar)
def _jvp_linear(call: Call) -> Result:
    return call.run(), call.op(call.dots[0], *call.args[1:], **call.kwargs)


@_register_rule(aten.cat.default, aten.stack.default)
def _jvp_concatenate(call: Call) -> Result:
    pairs = zip(call.args[0], call.dots[0], strict=True)
    dots = [torch.zeros_like(value) if dot is None else dot for value, dot in pairs]
    return call.run(), call.op(dots, *call.args[1:])


@_register_rule(aten.add.Tensor, aten.sub.Tensor)
def _jvp_add(call: Call) -> Result:
    left, right = call.dots
    if right is None:
        return call.run(), left
    if left is not None:
        return call.run(), call.op(left, right, **call.kwargs)
    factor = call.kwargs.get("alpha", 1) * (1 if call.op is aten.add.Tensor else -1)
    value = call.run()
    return value, right if factor == 1 else right.to(value.dtype) * factor


@_register_rule(aten.mul.Tensor)
def _jvp_multiply(call: Call) -> Result:
    (left, right), (left_dot, right_dot) = call.args, call.dots
    if left_dot is None or right_dot is None:
        return call.run(), right_dot * left if left_dot is None else left_dot * right
    return call.run(), (left_dot * right).addcmul_(left, right_dot)


@_register_rule(aten.div.Tensor)
def _jvp_divide(call: Call) -> Result | None:
    return _jvp_linear(call) if call.dots[1] is None else None


@_register_rule(aten.silu.default)
def _jvp_silu(call: Call) -> Result:
    return call.run(), aten.silu_backward(call.dots[0], call.args[0])


@_register_rule(aten.gelu.default)
def _jvp_gelu(call: Call) -> Result:
    return call.run(), aten.gelu_backward(call.dots[0], call.args[0], **call.kwargs)


@_register_rule(*internals.SOFTMAX_OPS)
def _jvp_softmax(call: Call) -> Result:
    value = call.run()  # The Jacobian is symmetric.
    return value, internals.softmax_backward(call.dots[0].to(value.dtype), value, call.args[1], value.dtype)


@_register_rule(aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
def _jvp_matmul(call: Call) -> Result | None:
    (*_, left, right), (*added, left_dot, right_dot) = call.args, call.dots
    if left.is_complex():  # a tangent may be lazily conjugated, which most ops ignore below autograd
        return None
    product = torch.mm if left.ndim == 2 else torch.bmm
    value, alpha, beta = call.run(), call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
    terms = [product(*pair) for pair in ((left_dot, right), (left, right_dot)) if all(t is not None for t in pair)]
    terms = terms if alpha == 1 else [alpha * term for term in terms]
    if added and added[0] is not None and beta != 0:
        terms.append(beta * added[0])
    return value, sum(terms[1:], terms[0]) if terms else None


@_register_rule(aten.native_layer_norm.default)
def _jvp_layer_norm(call: Call) -> Result | None:
    x, shape, weight, *_ = call.args
    if call.dots[2] is not None or call.dots[3] is not None or (weight is not None and weight.dtype != x.dtype):
        return None
    y, mean, rstd = call.run()  # Before the weight, the Jacobian is symmetric.
    y_dot, _, _ = aten.native_layer_norm_backward(call.dots[0], x, shape, mean, rstd, None, None, [True, False, False])
    return (y, mean, rstd), (y_dot if weight is None else y_dot.mul_(weight), None, None)


@_register_rule(aten.mkldnn_rnn_layer.default)
def _jvp_lstm_layer(call: Call) -> Result:
    """One direction of one layer of `nn.LSTM` on a CPU. Only torch's unfused LSTM has a forward derivative."""
    is_reversed, has_biases = call.args[7], call.args[12]

    def arrange(x: Any, *tensors: Any) -> list[Any]:
        weights, states = tensors[: 4 if has_biases else 2], tensors[4:6]
        x = x.flip(0) if is_reversed and x is not None else x
        return [x, [None if state is None else state[None] for state in states], list(weights)]

    args, dots = [*arrange(*call.args), has_biases, 1, 0.0, False, False, False], [*arrange(*call.dots), *[None] * 6]
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        _, (y_dot, *state_dots) = apply_torch_rule(call._replace(op=aten.lstm.input, args=args, dots=dots))
    return call.run(), (y_dot.flip(0) if is_reversed else y_dot, *(dot[0] for dot in state_dots), None)
