"""From an op to its kernel: cached launch plans, registration with torch's dispatcher, and recovery from a failure."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.backends import registry
from diffperf.backends.plans import Plan, cache_plans
from diffperf.ops.operands import LaunchPlanner, TensorList
from diffperf.runtime import torch_internals as internals

type Numbers = tuple[float, ...]  # The options of a kernel, in the order of its struct.

_library = torch.library.Library("diffperf", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    float | None: "float?",
    Numbers: "float[]",
}
_ABSENT = torch.uint8  # The dispatcher returns no None, so an empty tensor of this dtype stands for one.


def select_backend(device: torch.device | str, backend: str = "auto") -> str:
    """Return the name of the backend that the loss ops use for tensors on `device`.

    Args:
        device: The device of the tensors.
        backend: The ops' `backend` argument.

    Returns:
        "cpu", "cuda", "triton" or "reference".

    Example:
        >>> diffperf.ops.select_backend("cpu", "reference")
        'reference'
    """
    device = torch.device(device)
    return registry.resolve_backend(backend, device.type, "rows", device.index)


def needs_dispatcher(tensors: TensorList) -> bool:
    """Return whether a subclass, a mode or a tracer must see the op. The dispatcher costs as much as a kernel."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in (Tensor, nn.Parameter):
            return True
    return torch.compiler.is_dynamo_compiling() or internals.count_dispatch_modes() > 0 or internals.is_jit_tracing()


def _reject_create_graph() -> None:
    if torch.is_grad_enabled():  # In the engine's final callbacks, this is `create_graph`.
        raise RuntimeError("create_graph=True cannot pass through a compiled diffperf op; call that part eagerly")


def _add_conversions(launch: Plan, planner: LaunchPlanner) -> Plan:
    conversions = list(planner.conversions.items())

    def convert_and_launch(*tensors: Any) -> TensorList:
        operands = list(tensors)
        for index, allocate in conversions:
            operands[index] = allocate().copy_(tensors[index])
        return launch(*operands)

    return convert_and_launch if conversions else launch


def _add_recovery(launch: Plan, launch_on_cpu: Plan, backend: str, family: str, device: torch.device) -> Plan:
    """Launch on `device`, and let the C++ kernel finish a call whose GPU kernel fails to compile or launch.

    A backward pass or a compiled graph may be committed to the kernels' saved state by then, and the C++ ones share it.
    """
    index = device.index if device.type == "cuda" else None

    def launch_with_recovery(*tensors: Any) -> TensorList:
        try:
            if index is None or index == internals.get_cuda_device():
                return launch(*tensors)
            with torch.cuda.device(index):
                return launch(*tensors)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or not registry.can_disable_backend(backend, family):
                raise
            try:
                if index is not None and torch.cuda.is_current_stream_capturing():
                    raise  # A CUDA graph cannot capture the host's work.
                results = launch_on_cpu(*(each if each is None else each.to("cpu", copy=True) for each in tensors))
            except Exception:
                error.add_note("DIFFPERF_BACKEND=reference runs a program without diffperf's kernels.")
                raise error from None
            registry.disable_backend(backend, family, error)
            return [None if result is None else result.to(device) for result in results]

    return launch_with_recovery


def _fill_absent(results: TensorList, like: Tensor) -> list[Tensor]:
    return [like.new_empty(0, dtype=_ABSENT) if result is None else result for result in results]


def kernel(family: str) -> Callable[[Callable[..., Plan]], Callable[..., TensorList]]:
    """Turn `plan_launch(planner, *tensors, *options)` into an op of `torch.ops.diffperf`, of the same name.

    The op is called as `op(*tensors, *options, backend)`, and returns a sequence of tensors and Nones. `plan_launch`
    states its requirements on every tensor to the `LaunchPlanner`. It returns a function of the tensors that allocates
    the outputs and launches the kernel. The first tensor is on the op's device.
    """

    def register(plan_launch: Callable[..., Plan]) -> Callable[..., TensorList]:
        name, (_, *parameters) = plan_launch.__name__, inspect.signature(plan_launch).parameters.values()
        types = [_SCHEMA_TYPES.get(each.annotation) or each.annotation.__name__ for each in parameters]
        tensor_count = sum(each.startswith("Tensor") for each in types)

        def plan_direct(*arguments: Any) -> Plan:
            *options, backend = arguments[tensor_count:]
            tensors = list(arguments[:tensor_count])
            for index, tensor in enumerate(tensors):  # The planner tells its operands apart by identity.
                if tensor is not None and any(tensor is other for other in tensors[:index]):
                    tensors[index] = tensor.detach()
            planner = LaunchPlanner(registry.load_backend(backend).backend, tensors)
            launch = _add_conversions(plan_launch(planner, *tensors, *options), planner)
            if backend == "cpu":
                return launch
            return _add_recovery(
                launch, lambda *copies: launch_direct(*copies, *options, "cpu"), backend, family, planner.device
            )

        launch_direct = cache_plans(tensor_count)(plan_direct)

        def run_dispatched(*arguments: Any) -> list[Tensor]:
            # torch.compile(backend="eager") replays a backward pass with gradients off, even for `create_graph`.
            if (node := internals.running_node()) is not None and node.name() == "ApplyTemplateBackward":
                internals.after_backward_pass(_reject_create_graph)
            results = launch_direct(*[tuple(each) if type(each) is list else each for each in arguments])
            return _fill_absent(results, arguments[0])

        def run_fake(*arguments: Any) -> list[Tensor]:
            tensors = arguments[:tensor_count]
            return _fill_absent(plan_launch(LaunchPlanner(None, tensors), *arguments[:-1])(*tensors), tensors[0])

        schema = ", ".join(f"{kind} {each.name}" for kind, each in zip(types, parameters, strict=True))
        tags = torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
        _library.define(f"{name}({schema}, str backend) -> Tensor[]", tags=tags)
        _library.impl(name, run_dispatched, "CPU")
        _library.impl(name, run_dispatched, "CUDA")
        torch.library.register_fake(f"diffperf::{name}", run_fake, lib=_library)
        op = getattr(torch.ops.diffperf, name).default

        def plan_call(*arguments: Any) -> Plan:
            if not needs_dispatcher(arguments[:tensor_count]):
                return plan_direct(*arguments)
            options = [[*each] if isinstance(each, tuple) else each for each in arguments[tensor_count:]]
            return lambda *tensors: [None if each.dtype == _ABSENT else each for each in op(*tensors, *options)]

        return cache_plans(tensor_count)(plan_call)

    return register
