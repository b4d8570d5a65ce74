"""`diffperf.jvp`: validation of its arguments, the pass, and the unpacking of its results."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from diffperf.forward_ad.dual import Pass
from diffperf.forward_ad.forward_mode import can_have_tangent
from diffperf.forward_ad.functions import check_traced
from diffperf.forward_ad.recording import make_dual, make_saving_hooks, unpack_dual
from diffperf.runtime import torch_internals as internals
from diffperf.runtime.torch_internals import pytree


def jvp(
    function: Callable[..., Any], primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """A Jacobian-vector product with a detached tangent, in one pass that saves only what the output's gradient needs.

    The arguments and results are those of `torch.func.jvp`.

    Args:
        function: Returns tensors, alone or in tuples, lists and dicts.
        primals: A tuple of the floating-point arguments of `function`.
        tangents: The direction, with the structure and shapes of `primals`.
        strict: Whether an output that does not depend on the primals is an error.
        has_aux: Whether `function` returns `(output, aux)`.

    Returns:
        `function(*primals)`, its derivative along `tangents` and, with `has_aux`, the auxiliary result.

    Example:
        >>> diffperf.jvp(torch.square, (torch.tensor(3.0),), (torch.tensor(1.0),))
        (tensor(9.), tensor(6.))
    """
    if torch.compiler.is_dynamo_compiling():
        # A graph break in a loop makes Dynamo give up this frame, so no dual ever leaves a graph without a Pass.
        for _ in range(1):
            results = _unpack_results(function(*_make_duals(primals, tangents)), strict, has_aux)
        return results
    with _open_pass():
        return _unpack_results_eagerly(function(*_make_duals_eagerly(primals, tangents)), strict, has_aux)


_disable_compile = torch.compiler.disable


@_disable_compile
def _open_pass() -> ExitStack:
    internals.require_feature(internals.JVP)
    if Pass.current is not None or internals.is_transformed():
        raise RuntimeError("diffperf.jvp cannot run inside itself, forward mode or torch.func; use torch.func.jvp")
    stack, current = _EagerStack(), Pass()
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
    stack.enter_context(make_saving_hooks(current))
    stack.enter_context(internals.forward_mode_enabled(True))
    # In evaluation mode, torch's attention layers otherwise run as single ops that have no forward derivative.
    stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    Pass.current = current
    stack.callback(lambda: check_traced(chain(*current.traced_code.values())))
    stack.callback(current.close)
    stack.callback(setattr, Pass, "current", None)
    return stack


class _EagerStack(ExitStack):
    __exit__ = _disable_compile(ExitStack.__exit__)


def _make_duals(primals: Any, tangents: Any) -> Any:
    if not isinstance(primals, tuple):
        raise TypeError(f"primals must be a tuple of the function's arguments, not {type(primals).__name__}")
    (values, structure), (dots, other) = pytree.tree_flatten(primals), pytree.tree_flatten(tangents)
    if structure != other:
        raise ValueError(f"primals and tangents must have one structure, but have {structure} and {other}")
    if not values:
        raise ValueError("primals must hold at least one tensor")
    for index, (value, dot) in enumerate(zip(values, dots, strict=True)):
        for name, tensor in (("primal", value), ("tangent", dot)):
            if not can_have_tangent(tensor):
                kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise TypeError(f"{name} {index} must be a floating-point tensor, not {kind}; close over the others")
        if dot.shape != value.shape:
            raise ValueError(f"tangent {index} has shape {tuple(dot.shape)}, but its primal {tuple(value.shape)}")
    return pytree.tree_unflatten([make_dual(value, dot) for value, dot in zip(values, dots, strict=True)], structure)


def _unpack_results(result: Any, strict: bool, has_aux: bool) -> tuple[Any, ...]:
    aux = []
    if has_aux:
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("with has_aux, the function must return a tuple (output, aux)")
        result, aux = result[0], [pytree.tree_map_only(Tensor, lambda tensor: unpack_dual(tensor)[0], result[1])]
    outputs, structure = pytree.tree_flatten(result)
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise TypeError("the function's output must be tensors, alone or in tuples, lists and dicts; see has_aux")
    parts = [unpack_dual(output) for output in outputs]
    if strict and any(dot is None for _, dot in parts):
        raise RuntimeError("an output of the function is independent of the primals, which strict=True forbids")
    dots = [torch.zeros_like(value) if dot is None else dot for value, dot in parts]
    return pytree.tree_unflatten([value for value, _ in parts], structure), pytree.tree_unflatten(dots, structure), *aux


_make_duals_eagerly, _unpack_results_eagerly = _disable_compile(_make_duals), _disable_compile(_unpack_results)
