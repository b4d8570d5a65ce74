"""The plan cache: a call is validated and planned once for each signature, and a repeated call is a lookup.

A signature holds all that a planner may read: the options with their types, the grad mode, and each tensor's class,
shape, strides, dtype, device, `requires_grad` and dispatch keys. The keys include torch's thread-local state, such as
autocast, dispatch modes and tracing. Errors are never cached, so invalid arguments raise in every call.
"""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from diffperf.runtime import torch_internals as internals

type Plan = Callable[..., Any]  # Takes the tensors of a call, and must hold no reference to those it was planned for.

MAX_PLANS = 8192  # All are discarded beyond this count, so that changing shapes cannot exhaust the memory.
CACHEABLE_TYPES: set[type] = {Tensor, nn.Parameter, type(None)}

# By planner and key: which tensors are present, and a guard with its plan for each of their signatures.
_plans: dict[tuple[Any, ...], tuple[list[bool], list[tuple[Callable[..., bool], Plan]]]] = {}
_plan_count, _is_enabled = 0, True


def reset_plans(*, enabled: bool = True) -> None:
    """Discard all plans, because something that planners read has changed. Unless `enabled`, store no new ones."""
    global _plan_count, _is_enabled
    _plans.clear()
    _plan_count, _is_enabled = 0, enabled


def _store_plan(key: tuple[Any, ...], tensors: tuple[Any, ...], plan: Plan) -> None:
    global _plan_count
    is_intercepted = internals.count_dispatch_modes() or internals.is_jit_tracing() or internals.is_transformed()
    if not _is_enabled or is_intercepted or torch.compiler.is_compiling():
        return
    is_present = [tensor is not None for tensor in tensors]
    present = list(compress(tensors, is_present))
    if not CACHEABLE_TYPES.issuperset(map(type, tensors)) or any(each.layout is not torch.strided for each in present):
        return
    guard = internals.build_tensor_guard(present)
    if guard(*present):  # Torch's guard rejects a tensor that is passed twice.
        if _plan_count >= MAX_PLANS:
            reset_plans()
        _plans.setdefault(key, (is_present, []))[1].append((guard, plan))
        _plan_count += 1


def cache_plans(tensor_count: int) -> Callable[[Callable[..., Plan]], Callable[..., Any]]:
    """Turn a planner into the function that it plans.

    The planner takes `tensor_count` tensors, of which all but the first may be None, and then options. It validates
    them and returns a `Plan`. While torch.compile traces, nothing is cached and the planner is traced too.
    """

    def decorate(planner: Callable[..., Plan]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            tensors = arguments[:tensor_count]
            if torch.compiler.is_dynamo_compiling():
                return planner(*arguments)(*tensors)
            state = planner, torch.is_grad_enabled(), getattr(forward_ad, "_current_level", None)
            try:
                key = (*state, tensors[0].shape, *arguments[tensor_count:], *map(type, arguments))
                is_present, candidates = _plans.get(key, ((), ()))
            except (AttributeError, TypeError, RuntimeError):  # No tensor, no static shape, or an unhashable option.
                key, candidates = None, ()
            for guard, plan in candidates:
                if guard(*compress(tensors, is_present)):
                    return plan(*tensors)
            plan = planner(*arguments)
            if key is not None:
                _store_plan(key, tensors, plan)
            return plan(*tensors)

        return functools.update_wrapper(call, planner)

    return decorate
