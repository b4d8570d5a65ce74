"""Compare each op's examples with float64. The doctor prints the results, and `auto` relies on them.

`python -m diffperf.doctor.kernel_tests BACKEND FAMILY DEVICE` prints one result.
"""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from diffperf.backends import self_test
from diffperf.doctor.graph_test import check_cuda_graph
from diffperf.ops import OPS
from diffperf.ops.spec import Example
from diffperf.optim.matrices import MuonMatrices
from diffperf.reference.muon import compute_reference_step

VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 1e-4
HALF_ROUNDING = 2**-10  # of a float16 result, and of the factors of a product on the tensor cores


def run_muon_step(wide: Tensor, tall: Tensor, backend: str) -> list[Tensor]:
    """Step from zero weights, which then hold the update alone. Return them and the momenta."""
    gradients = [wide, tall]
    weights, momenta = ([torch.zeros_like(each) for each in gradients] for _ in range(2))
    if backend == "reference":
        steps = [compute_reference_step(w, g / 4, m, 0.5) for w, g, m in zip(weights, gradients, momenta, strict=True)]
        return [*(step[0] for step in steps), *(step[1] for step in steps)]
    lr, divisor = wide.new_tensor([0.5, 4.0])
    matrices = MuonMatrices(weights, gradients, momenta, backend=backend)
    matrices.step(lr, divisor=divisor, finite=lr > 0)
    return [*weights, *momenta]


def collect_examples() -> dict[str, list[Example]]:
    """Return the ops' examples by their family of kernels."""
    found = defaultdict(list)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for op in OPS:
            for example in op.examples():
                found[example.family or op.family].append(example._replace(call=example.call or op.call))
        found["muon"].append(Example([1e-20 * torch.randn(68, 188), 1e20 * torch.randn(70, 12)], 0, call=run_muon_step))
    return dict(found)


def _evaluate_example(example: Example, backend: str, move: Callable[[Tensor], Tensor]) -> list[tuple[Tensor, ...]]:
    """Return the outputs and the gradients."""
    arguments = [move(each).detach() if isinstance(each, Tensor) else each for each in example.arguments]
    leaves = [leaf.requires_grad_() for leaf in arguments[: example.input_count]]
    outputs = example.call(*arguments, **example.options, backend=backend)
    outputs = (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
    if not leaves:
        return [outputs, ()]
    # Float16 holds these exactly. A loss's are scaled up, as in training, to keep its gradient from underflowing.
    patterns = [(torch.arange(out.numel()).cos() * 16).round().view(out.shape) / 16 for out in outputs]
    incoming = [
        pattern.to(out) * (1024 if out.ndim == 1 else 1) for pattern, out in zip(patterns, outputs, strict=True)
    ]
    return [outputs, torch.autograd.grad(outputs, leaves, incoming)]


def _check_example(example: Example, backend: str, device: torch.device) -> self_test.SelfTestResult:
    name = example.call.__name__
    expected = _evaluate_example(example, "reference", lambda x: x.double() if x.is_floating_point() else x)
    try:
        found = _evaluate_example(example, backend, lambda x: x.to(device))
        results = [[result.detach().cpu() for result in part] for part in found]
    except Exception as error:  # A self-test exists to catch a broken driver or compiler.
        return self_test.SelfTestResult("broken", f"{name}: {self_test.summarize_error(error)}")
    fractions = []  # Each error as a fraction of its tolerance, and the error itself.
    for part, expected_part, tolerance in zip(results, expected, (VALUE_TOLERANCE, GRADIENT_TOLERANCE), strict=True):
        for result, exact in zip(part, expected_part, strict=True):
            distance = ((result - exact).norm() / exact.norm()).nan_to_num(math.inf, math.inf).item()
            fractions.append((distance / (tolerance + HALF_ROUNDING * (result.dtype == torch.float16)), distance))
    fraction, distance = max(fractions)
    return self_test.SelfTestResult("passed" if fraction <= 1 else "wrong", f"{name}: error {distance:.0e}")


def check_family(backend: str, family: str, device: torch.device) -> list[self_test.SelfTestResult]:
    """Return a result for each of the family's examples."""
    if (backend, family) == self_test.CUDA_GRAPH:
        return [check_cuda_graph(device)]
    return [
        _check_example(each, backend, device)
        for each in collect_examples()[family]
        if backend == "cpu" or not each.is_cpu_only
    ]


def select_worst(results: list[self_test.SelfTestResult]) -> self_test.SelfTestResult:
    return min(results, key=lambda result: ("wrong", "broken", "passed").index(result.outcome))


if __name__ == "__main__":
    backend_name, family_name, device_name = sys.argv[1:]
    if (chosen := torch.device(device_name)).type == "cuda":
        torch.cuda.set_device(chosen)
    print(
        "\n" + self_test.RESULT_PREFIX + json.dumps(select_worst(check_family(backend_name, family_name, chosen))),
        flush=True,
    )
