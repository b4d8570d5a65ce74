"""Which `autograd.Function`s a tangent may pass through.

Torch has no hook for a call of one, so the ops of its `forward` are followed like any others. That is right for ours
and torch's. A user's may define another derivative, as a straight-through estimator does, and is rejected.
"""

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, NoReturn

from torch.autograd import Function

from diffperf.runtime import torch_internals as internals


def raise_function_error(function: type | None = None) -> NoReturn:
    name = "an autograd.Function" if function is None else f"the autograd.Function {function.__name__}"
    raise NotImplementedError(
        f"diffperf.jvp cannot follow a tangent through {name}. Write it in torch's ops, or use torch.func.jvp;"
        " if it is a checkpoint, pass use_reentrant=False"
    )


def _is_transparent(function: type) -> bool:
    return function.__module__.startswith(("torch.", "diffperf.")) or function.__name__ == "CheckpointFunction"


def get_running_call() -> int | None:
    """Return the sequence number of the running Function call, or None. Each call makes a node, even with no graph."""
    return internals.count_nodes() if internals.is_in_function() else None


def check_result(dual: Any) -> None:
    """Raise if a tangent is used outside the Function that made it, unless that Function is transparent."""
    if dual.made_in is not None and dual.tangent is not None and dual.made_in != get_running_call():
        function = internals.get_function_class(dual.grad_fn)
        if function is None or not _is_transparent(function):
            raise_function_error(function)
        dual.made_in = None


def _iterate_subclasses(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _iterate_subclasses(child)


def check_traced(code: Iterable[CodeType]) -> None:
    """Raise if `code`, which Dynamo has traced, includes a user's Function. Dynamo inlines those silently."""
    traced = set(map(id, code))
    for function in _iterate_subclasses(Function) if traced else ():
        if not _is_transparent(function) and id(getattr(inspect.unwrap(function.forward), "__code__", None)) in traced:
            raise_function_error(function)
