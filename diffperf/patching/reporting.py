"""The per-layer report of what `patch` fused and what it left to torch."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

LAYER_NORM_REASON = "fusing layer norms gains no time; to save memory, use activation checkpointing"
SIZE_REASON = "torch is faster at this size"
TENSOR_TYPE_REASON = "its tensors are sparse, nested or of a subclass"


@dataclass
class Row:
    """One computation of the module named `layer`. If it is not fused, `reason` says why."""

    layer: str
    computation: str
    is_fused: bool
    reason: str = ""


class Report:
    """The result of `report`. `rows` has a `Row` per computation and layer; `str()` groups and counts equal rows."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        self._rows: dict[tuple[str, str], Row] = {}
        self._module_stacks: dict[int, list[nn.Module]] = defaultdict(list)  # by thread id

    def _push_module(self, module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._module_stacks[threading.get_ident()].append(module)

    def _pop_module(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            del self._module_stacks[threading.get_ident()][-1:]

    def _add_row(self, computation: str, reason: str | None, module: nn.Module | None) -> None:
        if module is None and (stack := self._module_stacks[threading.get_ident()]):
            module = stack[-1]
        if (layer := self._names.get(id(module))) is not None:
            self._rows[layer, computation] = Row(layer, computation, reason is None, reason or "")

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def __str__(self) -> str:
        lines = []
        first_layers = {(row.is_fused, row.computation, row.reason): row.layer for row in reversed(self.rows)}
        counts = Counter((row.is_fused, row.computation, row.reason) for row in self.rows)
        for key, count in sorted(counts.items(), key=lambda item: (not item[0][0], -item[1])):
            is_fused, computation, reason = key
            layers = (first_layers[key] or "the model") + (", ..." if count > 1 else "")
            line = f"{'fused' if is_fused else 'left ':5} {count:4} × {computation} ({layers})"
            lines.append(f"{line}: {reason}" if reason else line)
        return "\n".join(lines) or "no convolution or norm ran"


active_reports: list[Report] = []


def describe_convolution(weight: Tensor) -> str:
    return f"{weight.shape[2]}×{weight.shape[3]} convolution"


def record_row(computation: str, reason: str | None, module: nn.Module | None = None) -> None:
    """Add a row for `module` (default: the running module) to the active report. `reason=None` means fused."""
    if active_reports:
        active_reports[-1]._add_row(computation, reason, module)


@contextmanager
def report(model: nn.Module) -> Iterator[Report]:
    """Record which layers of a patched model are fused during the calls inside the `with` block.

    Args:
        model: The model that was passed to `diffperf.patch`, or one of its submodules.

    Returns:
        A context manager that yields a `Report`, which is complete when the block ends.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3, stride=2))
        >>> changed = diffperf.patch(model)
        >>> with diffperf.patching.report(model) as found:
        ...     output = model(torch.randn(2, 8, 4, 4))
        >>> [(row.layer, row.computation, row.is_fused) for row in found.rows]
        [('0', 'convolution', False)]
    """
    result = Report(model)
    with ExitStack() as stack:
        active_reports.append(result)
        stack.callback(active_reports.remove, result)
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # ScriptModule does not support hooks.
                stack.enter_context(module.register_forward_pre_hook(result._push_module, prepend=True))
                stack.enter_context(module.register_forward_hook(result._pop_module, always_call=True))
        yield result
    reported_layers = {row.layer for row in result.rows}
    for name, module in model.named_modules():
        if name not in reported_layers and isinstance(module, nn.LayerNorm):
            result._add_row("layer norm", LAYER_NORM_REASON, module)
        elif name not in reported_layers and isinstance(module, nn.Conv2d | nn.GroupNorm):
            reason = "no patched module called it, or it ran under torch.compile or torch.func"
            result._add_row(type(module).__name__, reason, module)
