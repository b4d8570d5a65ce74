"""`diffperf.jvp` against torch's own forward mode in float64."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import diffperf

OP_TOLERANCE, NETWORK_TOLERANCE = 1e-5, 1e-4


def error(actual: Tensor, expected: Tensor) -> float:
    assert actual.shape == expected.shape
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())


def flat(tensors: Sequence[Tensor | None]) -> Tensor:
    return torch.cat([tensor.flatten().double() for tensor in tensors if tensor is not None])


def torch_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        return torch.func.jvp(function, primals, tangents)


def randomize_parameters(network: nn.Module) -> nn.Module:
    """Networks start with zeros that would hide whole branches."""
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(
                torch.randn_like(parameter) * (0.5 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.1)
            )
    return network


def results(
    jvp: Any, function: Any, primals: Sequence[Tensor], tangents: Sequence[Tensor], leaves: Any
) -> list[Tensor]:
    """The output, its tangent and the gradient of a loss."""
    torch.manual_seed(1)
    output, tangent = jvp(function, tuple(primals), tuple(tangents))
    weights = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    for leaf in leaves:
        leaf.grad = None
    (output * weights).sum().backward()
    return [output, tangent, flat([leaf.grad for leaf in leaves])]


def check_function(function: Any, *primals: Tensor, exact: Any = None, tolerance: float = OP_TOLERANCE) -> None:
    tangents = [torch.randn_like(primal) for primal in primals]
    narrow, wide = (
        [p.detach().to(dtype or p.dtype).requires_grad_() for p in primals] for dtype in (None, torch.float64)
    )
    actual = results(diffperf.jvp, function, narrow, tangents, narrow)
    expected = results(torch_jvp, exact or function, wide, [tangent.double() for tangent in tangents], wide)
    assert type(actual[0]) is type(actual[1]) is Tensor and not actual[1].requires_grad
    assert actual[0].dtype == actual[1].dtype
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(each < tolerance for each in errors), errors


def check_network(
    network: nn.Module, *primals: Tensor, wrap: Any = lambda network: network, tolerance: float = NETWORK_TOLERANCE
) -> None:
    """`wrap` makes the function under test of the network."""
    tangents, exact = [torch.randn_like(primal) for primal in primals], copy.deepcopy(network).double()
    exact.recompute = False
    wide = [[tensor.double() for tensor in tensors] for tensors in (primals, tangents)]
    expected = results(torch_jvp, exact, *wide, list(exact.parameters()))
    actual = results(diffperf.jvp, wrap(network), primals, tangents, list(network.parameters()))
    assert all(type(parameter.grad) in (Tensor, type(None)) for parameter in network.parameters())
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(each < tolerance for each in errors), errors
