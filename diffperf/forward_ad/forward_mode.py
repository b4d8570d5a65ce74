"""The fallback to torch's forward-mode formula, for an op without a rule of ours."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from diffperf.ops.spec import Call
from diffperf.runtime import torch_internals as internals
from diffperf.runtime.torch_internals import pytree, schema


def can_have_tangent(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _make_forward_dual(value: Any, tangent: Any) -> Any:
    if type(tangent) is list:
        return [_make_forward_dual(*pair) for pair in zip(value, tangent, strict=True)]
    return value if tangent is None else forward_ad.make_dual(value.detach(), tangent.detach())


def _get_primal(output: Any) -> Any:
    return output.detach() if isinstance(output, Tensor) else output


def _get_forward_tangent(output: Any) -> Tensor | None:
    tangent: Any = forward_ad.unpack_dual(output).tangent if can_have_tangent(output) else None
    is_zero = tangent is None or internals.is_lazy_zero(tangent)
    return None if is_zero else tangent.resolve_conj().resolve_neg().detach()


@cache
def _load_formulas() -> None:
    """Torch scripts some at its first dual, and warns its user that scripting is deprecated."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`torch.jit.script`")
        internals.load_forward_formulas()


def apply_torch_rule(call: Call) -> tuple[Any, Any]:
    """Return the op's outputs and their tangents, from torch's forward mode on this op alone, without a graph."""
    _load_formulas()
    with internals.above_autograd(), torch.no_grad(), internals.forward_mode_enabled(True), forward_ad.dual_level():
        args = _make_forward_dual(call.args, call.dots)
        named = _make_forward_dual(list(call.kwargs.values()), call.keyword_dots)
        outputs = call.op(*args, **dict(zip(call.kwargs, named, strict=True)))
        if schema(call.op).is_mutable:
            _write_back(call, args)
        each = (lambda function, output: function(output)) if isinstance(outputs, Tensor) else pytree.tree_map
        values, tangents = each(_get_primal, outputs), each(_get_forward_tangent, outputs)
    if call.op.namespace != "aten":  # torch would drop the tangent silently
        pairs = zip(pytree.tree_leaves(values), pytree.tree_leaves(tangents), strict=True)
        if schema(call.op).is_mutable or any(can_have_tangent(value) and dot is None for value, dot in pairs):
            raise NotImplementedError(f"diffperf.jvp has no rule for {call.op}; write it in torch's ops")
    return values, _clone_aliases(tangents, call)


def _write_back(call: Call, duals: list[Any]) -> None:
    """Copy the tangents of a mutating op back, since torch may have updated copies of them."""
    for argument, dual, dot in zip(schema(call.op).arguments, duals, call.dots, strict=False):
        if argument.alias_info is not None and argument.alias_info.is_write:
            for each, target in zip(dual, dot, strict=True) if type(dot) is list else [(dual, dot)]:
                if target is not None:
                    tangent = _get_forward_tangent(each)
                    target.zero_() if tangent is None else target.copy_(tangent)


def _clone_aliases(tangents: Any, call: Call) -> Any:
    """Clone each tangent that aliases an input's tangent, which a later in-place op would change too."""
    if isinstance(tangents, Tensor):
        return tangents.clone() if any(internals.is_alias(tangents, other) for other in call.found) else tangents
    return [_clone_aliases(each, call) for each in tangents] if isinstance(tangents, list | tuple) else None
