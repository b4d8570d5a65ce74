"""Tracing a sampler into a program that takes any batch size and holds nothing of the machine that made it."""

import contextlib
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from diffperf.model_utils import Conditions
from diffperf.model_utils.conditions import Shared, mark_shared, unwrap_shared
from diffperf.runtime.torch_internals import pytree

type Run = Callable[[nn.Module, Tensor, Conditions], Tensor]

_TRACED_BATCH_SIZE = 2  # Torch would take a size of 1 for a constant.
_PROBED_BATCH_SIZES = (*range(_TRACED_BATCH_SIZE, 257), 2**12, 2**20)
_MAX_TRACE_COUNT = 8
_KEPT_METADATA = ("val", "tensor_meta", "unbacked_bindings")  # The rest names source files, lines and classes.


def _is_shared(value: Any) -> bool:
    return isinstance(value, Shared)


@dataclass
class ExampleInputs:
    """The noise and the conditions given to `export`, which fix every shape but the batch size."""

    noise: Tensor
    conditions: Conditions

    def map_inputs(self, map_batched: Callable[[Tensor], Any], map_other: Callable[[Any], Any]) -> dict[str, Any]:
        """Return the program's inputs by name, with one function applied to the tensors that have a batch axis."""

        def map_leaf(leaf: Any) -> Any:
            if _is_shared(leaf):
                return pytree.tree_map(map_other, unwrap_shared({"value": leaf})["value"])
            is_batched = isinstance(leaf, Tensor) and leaf.shape[:1] == self.noise.shape[:1]
            return map_batched(leaf) if is_batched else map_other(leaf)

        return pytree.tree_map(map_leaf, {"noise": self.noise, **mark_shared(self.conditions)}, is_leaf=_is_shared)

    def make_batch(self, batch_size: int) -> dict[str, Any]:
        """Return separate contiguous tensors, whose rows cycle through the example's from its last one."""

        def take_rows(tensor: Tensor) -> Tensor:
            return tensor.detach()[[(row - 1) % len(tensor) for row in range(batch_size)]].contiguous()

        return self.map_inputs(take_rows, lambda leaf: _copy_compactly(leaf) if isinstance(leaf, Tensor) else leaf)

    def make_virtual_batch(self, batch_size: int) -> dict[str, Any]:
        """Return inputs of any batch size that take the memory of one row."""
        return self.map_inputs(
            lambda tensor: _copy_compactly(tensor[:1]).expand(batch_size, *tensor.shape[1:]),
            lambda leaf: _copy_compactly(leaf) if isinstance(leaf, Tensor) else leaf,
        )


def _copy_compactly(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def build_sampler_module(network: nn.Module, run: Run, conditions: Conditions) -> nn.Module:
    """Return `run` as a module of the noise and of `conditions` without their `Shared` marks."""
    marked = {name: value for name, value in conditions.items() if any(map(_is_shared, _get_leaves(value)))}

    def restore_mark(example: Any, value: Any) -> Any:
        return Shared(value) if _is_shared(example) else value

    class Sampler(nn.Module):
        network: nn.Module

        def forward(self, noise: Tensor, **conditions: Any) -> Tensor:
            for name, example in marked.items():
                conditions[name] = pytree.tree_map(restore_mark, example, conditions[name], is_leaf=_is_shared)
            return run(self.network, noise, conditions)

    # Torch's exported module cannot check inputs that have no name in the signature.
    inputs = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "noise", *conditions)]
    Sampler.forward.__signature__ = Signature(inputs)  # type: ignore[attr-defined]
    module = Sampler()
    module.network, module.training = network, False
    return module


def _get_leaves(condition: Any) -> list[Any]:
    return pytree.tree_leaves(condition, _is_shared)


def call_with_inputs(module: Callable[..., Tensor], inputs: dict[str, Any]) -> Tensor:
    return module(inputs["noise"], **{name: value for name, value in inputs.items() if name != "noise"})


def trace_program(module: nn.Module, example: ExampleInputs) -> ExportedProgram:
    """Return the program of `module` for every batch size, or raise a ValueError."""
    program, strict = _trace_with_fallback(module, example)
    _check_other_batch_sizes(program, lambda size: _trace(module, example, example.make_virtual_batch(size), strict))
    for symbol in _get_batch_size(program).node.expr.free_symbols:
        bounds = program.range_constraints[symbol]
        program.range_constraints[symbol] = type(bounds)(bounds.lower, type(bounds).unknown_int().upper)

    # With example inputs, torch also pastes string conditions and keys into the source code of its input checks.
    program.example_inputs = None
    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes:
            node.meta = {key: value for key, value in node.meta.items() if key in _KEPT_METADATA}
    # The archive stores whole storages, and expects each tensor to fill one in order.
    for table in (program.state_dict, program.constants):
        for name, tensor in table.items():
            if isinstance(tensor, Tensor) and (
                tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.is_contiguous()
            ):
                compact = _copy_compactly(tensor)
                table[name] = nn.Parameter(compact, False) if isinstance(tensor, nn.Parameter) else compact
    return program


def _trace(module: nn.Module, example: ExampleInputs, inputs: dict[str, Any], strict: bool) -> ExportedProgram:
    shapes = example.map_inputs(lambda _: {0: Dim.DYNAMIC}, lambda _: None)
    conditions = {name: value for name, value in inputs.items() if name != "noise"}
    with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):  # A failed trace prints its graph.
        return torch.export.export(module, (inputs["noise"],), conditions, dynamic_shapes=shapes, strict=strict)


def _trace_with_fallback(module: nn.Module, example: ExampleInputs) -> tuple[ExportedProgram, bool]:
    """Python's `len(x)` fixes the batch size. Only the strict tracer, which accepts less code, sees through it."""
    errors: list[Exception] = []
    inputs = example.make_batch(_TRACED_BATCH_SIZE)
    for strict in (False, True):
        try:
            return _trace(module, example, inputs, strict), strict
        except Exception as error:  # Tracing runs the user's code, and torch has no one type for its own failures.
            errors.append(error)
    raise ValueError(
        "torch.export cannot trace the network for any batch size; it must not branch on a tensor's values and should "
        "read sizes as x.shape[0], and a condition without a batch axis needs diffperf.Shared: "
        f"{summarize_error(errors[0])}"
    ) from errors[0]


def summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:600]


def _get_batch_size(program: ExportedProgram) -> Any:
    (noise,) = (node for node in program.graph.find_nodes(op="placeholder") if node.name == "noise")
    return noise.meta["val"].shape[0]


def _check_other_batch_sizes(program: ExportedProgram, trace: Callable[[int], ExportedProgram]) -> None:
    """Trace each branch that the network takes on the batch size, and require the same operations of all.

    Such branches often only choose a memory layout, as those of diffusers' upsampling do.
    """
    pending_sizes, other, identifiers = list(_PROBED_BATCH_SIZES), program, dict[Any, int]()
    for _ in range(_MAX_TRACE_COUNT):
        if not (pending_sizes := _find_uncovered_sizes(other, pending_sizes)):
            return
        size = pending_sizes.pop(0)
        message = f"the network computes something else at batch size {size} than at {_TRACED_BATCH_SIZE}"
        try:
            other = trace(size)
        except Exception as error:
            raise ValueError(f"cannot export: {message}: {summarize_error(error)}") from error
        if _identify_operations(other.graph_module, identifiers) != _identify_operations(
            program.graph_module, identifiers
        ):
            raise ValueError(f"cannot export: {message}, and one program serves every batch size")
    raise ValueError(f"cannot export: the network takes more than {_MAX_TRACE_COUNT} branches on the batch size")


def _find_uncovered_sizes(program: ExportedProgram, sizes: list[int]) -> list[int]:
    """Return the batch sizes that violate an assumption of the trace. Every symbol in a guard is the batch size."""
    batch_size = _get_batch_size(program).node
    guards = {guard.expr for guard in batch_size.shape_env.guards}
    upper = min((program.range_constraints[each].upper for each in batch_size.expr.free_symbols), default=math.inf)

    def is_covered(size: int) -> bool:
        return size <= upper and all(guard.xreplace(dict.fromkeys(guard.free_symbols, size)) for guard in guards)

    return [size for size in sizes if not is_covered(size)]


def _identify_operations(module: Any, identifiers: dict[Any, int]) -> frozenset[int]:
    """Number each tensor operation by its target and inputs, so that equal ones of two graphs get equal numbers."""
    numbers: dict[fx.Node, int] = {}
    operations = set()
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if node.target is torch.ops.aten.contiguous.default:
            numbers[node] = numbers[node.args[0]]
            continue
        key: Any
        if isinstance(value, torch.SymInt):  # Symbols have other names in each trace, so take it at one batch size.
            key = "size", value.node.expr.xreplace(dict.fromkeys(value.node.expr.free_symbols, 10007))
        elif node.op == "placeholder":
            key = "input", len(numbers)
        elif node.op == "get_attr":  # The body of an autocast or no_grad block.
            key = _identify_operations(getattr(module, node.target), identifiers)
        else:
            key = str(node.target), repr(fx.node.map_arg((node.args, node.kwargs), lambda arg: f"%{numbers[arg]}"))
        numbers[node] = identifiers.setdefault(key, len(identifiers))
        if node.op == "output" or isinstance(value, Tensor):
            operations.add(numbers[node])
    return frozenset(operations)
