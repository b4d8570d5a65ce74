"""A tensor that carries a tangent below autograd.

Autograd, autocast and DistributedDataParallel sit above it, so they record just what they would in an ordinary pass.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from diffperf.forward_ad import functions, rules
from diffperf.forward_ad.forward_mode import can_have_tangent
from diffperf.ops.operands import CarriesTangent
from diffperf.ops.spec import Call
from diffperf.runtime import torch_internals as internals
from diffperf.runtime.torch_internals import schema

aten = torch.ops.aten

_NO_MEMORY = (
    "diffperf.jvp cannot give out the data pointer of a tensor that has a tangent. Detach that tensor before you"
    " share its memory, or assign it to another's `.data`"
)


class Dual(CarriesTangent):
    """`tangent` has the layout and dtype of `value`, so one view serves both. None stands for zeros."""

    tangent: Tensor | None
    is_replayed = False  # a checkpoint's input, which autograd detaches as it restores it
    made_in: int | None = None  # the call of an autograd.Function that has yet to be checked

    __torch_function__ = internals.no_torch_function

    @staticmethod
    def __new__(cls, value: Tensor, tangent: Tensor | None) -> "Dual":
        self = internals.make_wrapper(
            cls, value.shape, value.stride(), value.storage_offset(), dtype=value.dtype, device=value.device
        )
        self.value, self.tangent = value, tangent
        if value.is_conj() or value.is_neg():
            internals.set_conjugate(self, value.is_conj())
            internals.set_negative(self, value.is_neg())
        if _is_real(value):
            internals.guard_memory(self, value, _NO_MEMORY)
            if Pass.current is not None:
                Pass.current.duals.append(weakref.ref(self))
                self.made_in = functions.get_running_call()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Dual({self.value}, tangent={self.tangent})"

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    @property
    def data(self) -> Tensor:
        return _strip_tangent(self).data

    @data.setter
    def data(self, _: Tensor) -> None:
        _raise_storage_error()

    def __deepcopy__(self, memo: Any) -> Tensor:
        """As in torch, only a leaf can be copied, and the copy has no tangent."""
        if not self.is_leaf:
            return super().__deepcopy__(memo)
        return _strip_tangent(self).clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not _is_real(self.value):
            return super().__reduce_ex__(protocol)
        return _strip_tangent(self).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def data_ptr(self) -> int:
        if _is_real(self.value):
            raise RuntimeError(_NO_MEMORY)
        return super().data_ptr()

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise RuntimeError(_NO_MEMORY)

    def tolist(self) -> Any:
        return _strip_tangent(self).tolist()

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        """A graph that is called inside a Function must be told from one whose own Function is running."""
        functions.check_result(self)
        return ["value"] if self.tangent is None else ["value", "tangent"], internals.is_in_function()

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], is_in_function: bool, *_: Any) -> "Dual":
        if Pass.current is not None and _is_real(inner["value"]):
            Pass.current.note_compiled_output()
        dual = Dual(inner["value"], inner.get("tangent"))
        dual.made_in = dual.made_in if is_in_function else None
        return dual

    def _stable_hash_for_caching(self) -> str:
        """For torch.compile's cache on disk, whose graphs contain our rules."""
        layout = self.shape, self.stride(), self.dtype, self.device, self.requires_grad, self.tangent is None
        return f"{rules.hash_rule_sources()} {layout} {internals.is_in_function()}"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})


@torch.compiler.disable  # Dynamo would trace our rules, wherever a compiled function runs an op eagerly.
def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (context := internals.TracingContext.try_get()) is not None:
        functions.check_traced(context.traced_code)
        if Pass.current is not None:  # the list is not complete yet
            Pass.current.traced_code[id(context.traced_code)] = context.traced_code
    return _select_handler(op)(op, args, kwargs)


def _is_unchecked(tangent: Tensor | None) -> bool:
    """Whether a Function is using `tangent`. If that drops it, nothing is left to check, so it is rejected at once."""
    return tangent is not None and Pass.current is not None and _is_real(tangent) and internals.is_in_function()


def _strip_tangent(tensor: Tensor) -> Tensor:
    if _is_unchecked(get_tangent(tensor)):
        functions.raise_function_error()
    return get_value(tensor)


def _raise_storage_error() -> NoReturn:
    raise RuntimeError("diffperf.jvp cannot follow `.data = ...` on a tensor that has a tangent; use `.data.copy_()`")


def _is_real(tensor: Tensor) -> bool:
    """Whether `tensor` has real data, unlike those that torch.compile traces with."""
    return type(tensor) is Tensor or type(tensor) is torch.nn.Parameter


class Pass(internals.TorchDispatchMode):
    """The state of one call of `jvp`.

    An ordinary tensor cannot become a `Dual` when one is written into it, as by `out[0] = x`. It gets a shadow
    buffer for its tangents instead, and the pass becomes a dispatch mode to intercept its reads. As in torch, its views
    share that buffer, and tensors detached from it do not.
    """

    current: "Pass | None" = None

    def __init__(self) -> None:
        super().__init__()
        self.shadows = WeakIdKeyDictionary()  # for a base: its storage, and as many tangents as that holds
        self.thread = threading.get_ident()
        self.is_mode_active = False
        self.duals: list[weakref.ref[Dual]] = []
        self.traced_code: dict[int, list[Any]] = {}  # of each graph that is compiled meanwhile
        self.replays_duals = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(op, args, kwargs or {})

    def note_compiled_output(self) -> None:
        """Checkpointing must replay the graph that ran, and without tangents torch would compile another."""
        hooks = internals.saved_tensor_hooks(True)
        self.replays_duals |= hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint"

    def add_shadow(self, tensor: Tensor) -> None:
        if threading.get_ident() != self.thread:  # a mode sees one thread
            raise RuntimeError("diffperf.jvp cannot follow another thread's write into a tensor that had no tangent")
        base, storage = internals.get_base(tensor), tensor.untyped_storage()
        extent = storage.nbytes() // tensor.element_size()
        # An even length lets real numbers be viewed as complex ones.
        self.shadows[base] = storage, torch.zeros(extent + extent % 2, dtype=tensor.dtype, device=tensor.device)
        if not self.is_mode_active:
            self.is_mode_active = True
            self.__enter__()

    def close(self) -> None:
        self.shadows.clear()
        if self.is_mode_active:  # We were pushed while the user's own modes were off the stack, so they lie on top.
            above = [internals.pop_dispatch_mode(None) for _ in range(internals.count_dispatch_modes() - 1)]
            self.__exit__(None, None, None)
            for mode in reversed(above):
                internals.push_dispatch_mode(mode)
        # Duals that outlive the pass, in a cache or as the inputs of a checkpoint, become constants.
        for reference in self.duals:
            if (dual := reference()) is not None and dual.tangent is not None:
                dual.made_in = None
                dual.tangent = dual.tangent.zero_() if self.replays_duals else None


def _drop_tangent(tensor: Tensor) -> None:
    if type(tensor) is Dual:
        tensor.tangent = None
    elif Pass.current is not None:
        Pass.current.shadows.pop(tensor, None)


# Without the private names, `jvp` refuses to run.
_DETACH_LIBRARY = None if internals.get_missing_reason(internals.JVP) else internals.intercept_detach(_drop_tangent)


def get_tangent(tensor: Tensor) -> Tensor | None:
    if type(tensor) is Dual and tensor.tangent is not None:
        functions.check_result(tensor)
        return tensor.tangent
    current = Pass.current
    if current is None or not current.is_mode_active or tensor.layout is not torch.strided:
        return None
    storage, shadow = current.shadows.get(internals.get_base(tensor), (None, None))
    if shadow is None or not can_have_tangent(tensor):
        return None
    if storage is not tensor.untyped_storage():
        _raise_storage_error()
    tangent = shadow.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    tangent = tangent.conj() if tensor.is_conj() else tangent
    return internals.negated_view(tangent) if tensor.is_neg() else tangent


def get_value(tensor: Any) -> Any:
    return tensor.value if type(tensor) is Dual else tensor


def _split_tangents(arguments: Any, found: list[Tensor]) -> tuple[list[Any], list[Any]]:
    values = list(arguments)
    tangents: list[Any] = [None] * len(values)
    for index, argument in enumerate(values):
        if isinstance(argument, Tensor):
            values[index] = get_value(argument)
            if (tangent := get_tangent(argument)) is not None:
                tangents[index] = tangent
                found.append(tangent)
        elif type(argument) is list and argument and type(argument[0]) is not int:
            values[index], tangents[index] = _split_tangents(argument, found)
    return values, tangents


def _build_call(op: Any, args: Any, kwargs: dict[str, Any]) -> Call:
    found: list[Tensor] = []
    values, tangents = _split_tangents(args, found)
    named, named_tangents = _split_tangents(kwargs.values(), found) if kwargs else ((), ())
    if found and _ignores_tangents(found[0]):
        found.clear()
    return Call(op, values, dict(zip(kwargs, named, strict=True)), tangents, list(named_tangents), found)


def _ignores_tangents(tangent: Tensor) -> bool:
    """Gradients have none, and as in torch, inference mode stops them. A recomputed forward pass keeps them."""
    if internals.backward_pass_id() == -1:
        return torch.is_inference_mode_enabled()
    if Pass.current is not None and _is_real(tangent):
        return False
    return not torch.is_grad_enabled() and internals.is_forward_mode_enabled()


def attach_tangent(value: Any, tangent: Any, taken: Sequence[Tensor]) -> Any:
    """Return `value` as a `Dual`. Its tangent is copied if it is one of the inputs' tangents, `taken`."""
    if tangent is None:
        return value
    if not isinstance(value, Tensor):
        return type(value)(attach_tangent(*pair, taken) for pair in zip(value, tangent, strict=True))
    if not can_have_tangent(value):
        return value
    if value.is_conj() or value.is_neg():
        value = value.clone()
    layout = value.shape, value.stride(), value.storage_offset(), value.dtype
    is_taken = any(tangent is other for other in taken)
    if is_taken or (tangent.shape, tangent.stride(), tangent.storage_offset(), tangent.dtype) != layout:
        tangent = torch.empty_like(value).copy_(tangent)
        if (tangent.stride(), 0) != layout[1:3]:  # the value is a part of a larger buffer
            value = torch.empty_like(tangent).copy_(value)
    return Dual(value, tangent)


def _dispatch_functional(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = _build_call(op, args, kwargs)
    if not call.found:
        return call.run()
    value, tangent = rules.apply(call)
    if tangent is None and op.overloadpacket not in rules.FACTORIES and _is_unchecked(call.found[0]):
        functions.raise_function_error()
    return attach_tangent(value, tangent, call.found)


def _dispatch_detach(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    tensor, value = args[0], op(_strip_tangent(args[0]))
    # Dynamo copies the placeholder of a graph's input past the dispatcher, to make it look like the result of an op.
    is_placeholder = type(value) is internals.FakeTensor and tensor.is_leaf and not internals.is_below_autograd()
    return Dual(value, tensor.tangent) if type(tensor) is Dual and (tensor.is_replayed or is_placeholder) else value


def _dispatch_view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base, *rest = args
    if type(base) is not Dual:  # a shadow is found by the base
        return op(_strip_tangent(base), *rest, **kwargs)
    if torch.is_inference_mode_enabled() and not base.is_inference():  # its views are no inference tensors either
        with torch.inference_mode(False), torch.no_grad():
            return _dispatch_view(op, args, kwargs)
    functions.check_result(base)
    values = op(base.value, *rest, **kwargs)
    tangents = None if base.tangent is None else op(base.tangent, *rest, **kwargs)

    def view(value: Tensor, tangent: Tensor | None) -> Dual:
        dual = Dual(value, tangent)
        if not _is_real(value):  # the compiler finds aliases by their storage
            internals.share_storage(dual, base)
        return dual

    if isinstance(values, Tensor):
        return view(values, tangents)
    return [view(value, None if tangents is None else tangents[index]) for index, value in enumerate(values)]


def _change_layout(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    base, *rest = args
    if type(base) is not Dual:
        return op(*args, **kwargs)
    for inner in (base.value, base.tangent):
        if inner is not None:
            op(inner, *rest, **kwargs)
    return internals.correct_aliasing(op, args, kwargs, base)


def _dispatch_mutation(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = _build_call(op, args, kwargs)
    given = dict(zip((argument.name for argument in schema(op).arguments), args, strict=False)) | kwargs
    written: list[Any] = [given.get(name) for name in _list_mutated_arguments(op)]
    targets = [each for target in written for each in (target if type(target) is list else [target])]
    if call.found:
        for target in targets:
            if can_have_tangent(target) and _is_unchecked(call.found[0]):
                if type(target) is not Dual:
                    functions.raise_function_error()
                target.made_in = functions.get_running_call()
            if can_have_tangent(target) and get_tangent(target) is None:
                if Pass.current is None or not _is_real(call.found[0]):
                    raise internals.UnsupportedOperator(op)  # which has torch.compile run this op eagerly
                was_mode_active = Pass.current.is_mode_active
                Pass.current.add_shadow(target)
                # A mode is off while it handles an op, and one that has just begun must handle this one.
                return _dispatch_mutation(op, args, kwargs) if was_mode_active else op(*args, **kwargs)
    values, tangents = rules.apply_in_place(call) if call.found else (call.run(), None)
    if not any(result.alias_info for result in schema(op).returns):
        return attach_tangent(values, tangents, call.found)
    return written[0] if len(schema(op).returns) == 1 else tuple(written)


@cache
def _list_mutated_arguments(op: Any) -> list[str]:
    """Return the names of the arguments that `op` mutates, except a batch norm's running statistics."""
    arguments = [each for each in schema(op).arguments if each.alias_info is not None and each.alias_info.is_write]
    return [each.name for each in arguments if not each.name.startswith("running_")]


_CHANGE_LAYOUT = aten.as_strided_, aten.squeeze_, aten.t_, aten.transpose_, aten.unsqueeze_


@cache
def _select_handler(op: Any) -> Callable[[Any, Any, dict[str, Any]], Any]:
    if op is aten.detach.default:
        return _dispatch_detach
    if op.overloadpacket in _CHANGE_LAYOUT:
        return _change_layout
    if schema(op).is_mutable:
        return _dispatch_mutation
    return _dispatch_view if op.is_view and op is not aten.view.dtype else _dispatch_functional
