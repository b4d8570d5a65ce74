"""The specification of an op, and the selection of a backend for one call of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffperf.backends import registry
from diffperf.ops.operands import CarriesTangent, TensorList, intercepts_ops
from diffperf.runtime.torch_internals import is_transformed, schema

Rules = dict[Any, Callable[..., Any]]


class Example(NamedTuple):
    """A small call that the self-test compares with float64, with its gradients by the first `input_count` arguments.

    Examples favour what only hardware can get wrong: terms that cancel, 16-bit data, and sums split among blocks.
    """

    arguments: list[Any]
    input_count: int = 1
    options: dict[str, Any] = {}  # noqa: RUF012
    call: Any = None  # Defaults to the op's.
    family: str | None = None  # Defaults to the op's.
    is_cpu_only: bool = False


class Call(NamedTuple):
    """The argument of a JVP rule, which returns the outputs and their tangents, or None to leave both to torch.

    `dots` and `keyword_dots` are the tangents of `args` and `kwargs`, with None for zero. `found` lists them all.
    """

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    dots: list[Any]
    keyword_dots: list[Any]
    found: list[Tensor]

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def map_by_name(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the given arguments and their tangents, each by its name in the op's schema."""
        names = [argument.name for argument in schema(self.op).arguments[: len(self.args)]] + list(self.kwargs)
        values = dict(zip(names, [*self.args, *self.kwargs.values()], strict=True))
        return values, dict(zip(names, self.dots + self.keyword_dots, strict=True))


def build_fused_rule(tangent_op: Any) -> Callable[[Call], tuple[Any, Any]]:
    """Return the JVP rule of a forward kernel whose outputs end with statistics, which have no tangent.

    `tangent_op` also takes the tangent NAME_dot of each input NAME, and also returns the outputs' tangents.
    """
    names = [argument.name for argument in schema(tangent_op).arguments]

    def apply_rule(call: Call) -> tuple[Any, Any]:
        values, tangents = call.map_by_name()
        results = tangent_op(
            *(values[name] if name in values else tangents[name.removesuffix("_dot")] for name in names)
        )
        output_count = len(results) // 2 + 1
        return results[:output_count], [*results[output_count:], None]

    return apply_rule


@dataclass(frozen=True, eq=False)
class Op:
    call: Callable[..., Any]  # What users or the networks call.
    family: str  # Of the kernels that run it.
    examples: Callable[[], Iterator[Example]]
    has_float64: bool = False  # Otherwise float64 data goes to the reference.
    is_fusible: bool = False  # Whether torch.compile gets it as plain PyTorch on a GPU: see compensated.py.
    # Each takes a Call of its key, a kernel of ours or an op of torch's. With none, `jvp` follows the reference.
    tangent_rules: Rules = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.call.__name__

    def list_backends(self, device_type: str) -> list[str]:
        """Return the compiled backends that can run the op on this machine."""
        return [
            name for name in registry.LOADERS if not registry.get_unavailable_reason(name, device_type, self.family)
        ]

    def select_backend(
        self, backend: str, data: TensorList, coefficients: TensorList = (), family: str | None = None
    ) -> str:
        """Return the backend of one call. The reference gets what no kernel supports, such as torch.func or DTensor."""
        first = data[0]
        device_type, index = ("cpu", None) if first.is_cpu else (first.device.type, first.device.index)
        if self.is_fusible and torch.compiler.is_compiling() and registry.prefers_compiler(backend, device_type):
            name = "compiler"
        else:
            name = registry.resolve_backend(backend, device_type, family or self.family, index)
        if name == "reference" or is_transformed() or first.numel() == 0:
            return "reference"
        for tensor in data:
            if tensor is not None and tensor.dtype == torch.float64 and not self.has_float64:
                return "reference"
        for tensor in (*data, *coefficients):
            if tensor is None or type(tensor) in (Tensor, nn.Parameter):
                continue
            if intercepts_ops(tensor) or (isinstance(tensor, CarriesTangent) and not self.tangent_rules):
                return "reference"
        return name
