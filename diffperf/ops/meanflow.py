"""MeanFlow's loss (Geng et al., 2025)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from diffperf.backends.interface import RowOptions
from diffperf.backends.plans import Plan, cache_plans
from diffperf.ops import checks
from diffperf.ops.dispatch import Numbers, kernel
from diffperf.ops.operands import LaunchPlanner
from diffperf.ops.rows import bind_row_loss, plan_row_loss
from diffperf.ops.spec import Example, Op
from diffperf.reference import meanflow as reference


@kernel("rows")
def meanflow_loss_forward(
    planner: LaunchPlanner,
    u: Tensor,
    u_dot: Tensor,
    v: Tensor,
    t: Tensor,
    r: Tensor,
    numbers: Numbers,
    needs_grad: bool,
) -> Plan:
    return plan_row_loss(planner, "meanflow_loss", (u, u_dot, v), (t, r), numbers, needs_grad)


@cache_plans(tensor_count=5)
def _run_meanflow_loss(
    u: Tensor, u_dot: Tensor, v: Tensor, t: Tensor, r: Tensor, power: float, eps: float, backend: str
) -> Plan:
    checks.check_batches("u", u, u_dot=u_dot, v=v)
    checks.check_coefficient("t", t, u)
    checks.check_coefficient("r", r, u)
    power, eps = checks.check_non_negative("power", power), checks.check_positive("eps", eps)
    backend = MEANFLOW_LOSS.select_backend(backend, (u, u_dot, v), (t, r))
    if backend == "reference":
        return lambda u, u_dot, v, t, r: reference.meanflow_loss(u, u_dot.detach(), v.detach(), t, r, power, eps)
    return bind_row_loss(meanflow_loss_forward, (u, u_dot, v), (t, r), RowOptions(power=power, eps=eps), backend)


def meanflow_loss(
    u: Tensor,
    u_dot: Tensor,
    v: Tensor,
    t: Tensor | float,
    r: Tensor | float,
    *,
    power: float = 0.75,
    eps: float = 1e-3,
    backend: str = "auto",
) -> Tensor:
    """Compute MeanFlow's adaptively weighted loss.

    Args:
        u: The network's mean velocity between r and t, (B, ...).
        u_dot: Its derivative by t along the path, from `diffperf.jvp`, with the shape of `u`.
        v: The path's velocity, with the shape of `u`.
        t: The start time: (B,) or one number.
        r: The end time: (B,) or one number.
        power: The exponent of the adaptive weight.
        eps: The offset in the adaptive weight.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        L / (L + eps)^power as (B,), where L sums (u − v + (t − r) u_dot)² over a sample. The gradient flows to `u`
        only, and not through the divisor.

    Example:
        >>> u, u_dot, v = torch.randn(3, 8, 3, 32, 32)
        >>> loss = diffperf.ops.meanflow_loss(u, u_dot, v, 0.7, 0.2).mean()
    """
    return _run_meanflow_loss(
        u, u_dot, v, checks.convert_number(t, u), checks.convert_number(r, u), power, eps, backend
    )


def _generate_examples() -> Iterator[Example]:
    yield Example([*torch.randn(3, 1, 2500), 0.7, 0.2])


MEANFLOW_LOSS = Op(meanflow_loss, "rows", _generate_examples)
