"""What the ops' `autograd.Function`s share: binding one to a call, and the backward pass through a reference."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffperf.backends.plans import Plan
from diffperf.ops.operands import TensorList, intercepts_ops, raise_operand_error
from diffperf.runtime import torch_internals as internals


class CallInfo(NamedTuple):
    """The first argument of each Function, which it keeps as `ctx.info`."""

    options: Any  # The op's own, with the backend's name last.
    shapes: Sequence[Any]  # Of the differentiable inputs, with None for an absent one. Empty under torch.compile.


class _NoGradContext:
    """The `ctx` of a forward pass that records no graph."""

    def __init__(self, argument_count: int) -> None:
        self.needs_input_grad = (False,) * argument_count

    def save_for_backward(self, *tensors: Any) -> None:
        pass


def bind_function(
    function: Any, options: Any, inputs: TensorList, constants: TensorList = (), *, saves_exactly: bool = False
) -> Plan:
    """Return a plan that calls `function` on tensors like `(*inputs, *constants)`. No gradient flows to `constants`.

    With `saves_exactly` it saves past the user's hooks, since one that compresses would turn small gaps into noise.
    """
    is_traced, input_count = torch.compiler.is_dynamo_compiling(), len(inputs)
    info = CallInfo(options, () if is_traced else [None if tensor is None else tensor.shape for tensor in inputs])
    if not (torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)):
        context = _NoGradContext(1 + input_count + len(constants))

        def apply(*tensors: Any) -> Any:
            return function.forward(context, info, *tensors)

    elif is_traced:

        def apply(*tensors: Any) -> Any:  # Dynamo needs distinct inputs.
            return function.apply(info, *[_make_distinct(each, tensors[:index]) for index, each in enumerate(tensors)])

    else:

        def apply(*tensors: Any) -> Any:
            if saves_exactly and internals.saved_tensor_hooks(True):
                with torch.autograd.graph.saved_tensors_hooks(_pack_with_version, unpack_with_version):
                    return function.apply(info, *tensors)
            return function.apply(info, *tensors)

    if not any(tensor is not None and tensor.requires_grad for tensor in constants):
        return apply

    def detach_and_apply(*tensors: Any) -> Any:
        return apply(
            *tensors[:input_count], *[each if each is None else each.detach() for each in tensors[input_count:]]
        )

    return detach_and_apply


def needs_reference_backward(*grads: Any) -> bool:
    """Return whether this backward pass is itself differentiated, batched or intercepted, which no kernel supports."""
    if torch.compiler.is_dynamo_compiling():
        return False
    for grad in grads:
        if grad is not None and (
            internals.is_batched_gradient(grad) or (type(grad) is not Tensor and intercepts_ops(grad))
        ):
            return True
    return torch.is_grad_enabled() or internals.is_transformed()


def compute_reference_gradients(
    ctx: Any, reference: Callable[..., Any], inputs: TensorList, grads: Sequence[Tensor]
) -> tuple[Any, ...]:
    """Differentiate `reference(*inputs)`, and return a gradient or None for each argument of the Function.

    `inputs` are the saved differentiable inputs. None stands for one that was not saved because the outputs are linear
    in it, or that is absent.
    """
    inputs, device = list(inputs), grads[0].device
    for index, shape in enumerate(ctx.info.shapes):
        if shape is not None and inputs[index] is None:
            inputs[index] = torch.zeros(shape, dtype=torch.float32, device=device, requires_grad=True)
        elif shape is not None and inputs[index].shape != shape:
            raise_operand_error(inputs[index], f"shape {tuple(shape)}")
    with torch.autocast(device.type, enabled=False):
        gradients = compute_gradients(reference, inputs, grads)
    return None, *gradients, *[None] * (len(ctx.needs_input_grad) - 1 - len(gradients))


def is_gradient_requested(ctx: Any, index: int) -> bool:
    """Return whether the engine will use the gradient of input `index`, which `autograd.grad` may not ask for."""
    if not ctx.needs_input_grad[1 + index] or torch.compiler.is_dynamo_compiling():
        return ctx.needs_input_grad[1 + index]
    try:  # An absent input has no entry.
        return internals.will_execute(ctx.next_functions[index - ctx.info.shapes[:index].count(None)][0])
    except RuntimeError:  # Torch's answer for a leaf that was asked for.
        return True


def compute_gradients(function: Callable[..., Any], inputs: TensorList, grads: Sequence[Tensor]) -> list[Any]:
    """Return the gradients of `function(*inputs)` inside a backward pass. An input that requires none gets None."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the derivatives partial where one input is another, or was computed from it.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        outputs = function(*aliases)
    pairs = zip([outputs] if isinstance(outputs, Tensor) else outputs, grads, strict=False)
    outputs, grads = zip(*((output, grad) for output, grad in pairs if output.requires_grad), strict=True)
    leaves = {index: alias for index, alias in enumerate(aliases) if alias is not None and alias.requires_grad}
    gradients = torch.autograd.grad(outputs, list(leaves.values()), grads, create_graph=create_graph)
    by_index = dict(zip(leaves, gradients, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]


def _make_distinct(tensor: Any, earlier: TensorList) -> Any:
    return tensor.view_as(tensor) if tensor is not None and any(tensor is other for other in earlier) else tensor


def _pack_with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), internals.get_version(tensor)


def unpack_with_version(packed: tuple[Tensor, int]) -> Tensor:
    """Check a saved tensor's version counter, which torch no longer does once there are hooks."""
    tensor, version = packed
    if internals.get_version(tensor) != version:
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} that the gradient needs was modified by an inplace operation"
        )
    return tensor
