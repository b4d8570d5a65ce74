"""The Inductive Moment Matching (IMM) loss (Zhou et al., 2025), built on the grouped MMD."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffperf.backends.interface import MmdOptions, MmdShape
from diffperf.backends.plans import Plan, cache_plans
from diffperf.ops import checks, layout
from diffperf.ops.autograd import CallInfo, bind_function, compute_reference_gradients, needs_reference_backward
from diffperf.ops.dispatch import Numbers, kernel
from diffperf.ops.mmd import build_mmd_options, plan_mmd_forward, require_mmd_state, save_derivatives, scale_derivatives
from diffperf.ops.operands import LaunchPlanner, TensorList
from diffperf.ops.spec import Example, Op
from diffperf.reference import imm as reference
from diffperf.reference.mmd import KERNELS
from diffperf.reference.schedules import PARAMETERIZATIONS, SCHEDULES


def _require_data(planner: LaunchPlanner, data: TensorList, group_count: int) -> tuple[MmdShape, layout.Order, Any]:
    """Return the kernel's shape, the samples' axis order, and the dtype in which the kernel gets `data[0]`."""
    (batch_size, *sample_shape), order = data[0].shape, layout.find_sample_order(data[0])
    m = batch_size // group_count
    dtypes = [planner.require(tensor, (group_count * m, *sample_shape), order) for tensor in data]
    return MmdShape(group_count, m, m, math.prod(sample_shape), True, False), order, dtypes[0]


@kernel("mmd")
def imm_loss_forward(
    planner: LaunchPlanner,
    f: Tensor,
    f_target: Tensor,
    x0: Tensor,
    noise: Tensor,
    t: Tensor,
    r: Tensor,
    s: Tensor,
    numbers: Numbers,
) -> Plan:
    shape, _, _ = _require_data(planner, (f, f_target, x0, noise), t.shape[0])
    for time in (t, r, s):
        planner.require_coefficient(time, shape.groups)
    return plan_mmd_forward(planner, shape, 4, numbers, torch.float32, with_terms=False)


@kernel("mmd")
def imm_loss_backward(
    planner: LaunchPlanner, grad_loss: Tensor, state: Tensor, f: Tensor, f_target: Tensor, x0: Tensor, noise: Tensor
) -> Plan:
    kernels, (shape, order, dtype) = (
        planner.kernels,
        _require_data(planner, (f, f_target, x0, noise), grad_loss.shape[0]),
    )
    require_mmd_state(planner, shape, state, grad_loss)
    new_grad_f = planner.plan_output(f.shape, dtype, order)

    def launch(grad_loss: Tensor, state: Tensor, *data: Tensor) -> TensorList:
        grad_f = new_grad_f()
        kernels.mmd_backward(shape, data, state, grad_loss, (grad_f, None))
        return (grad_f,)

    return launch


def _compute_reference(
    numbers: MmdOptions, f: Tensor, f_target: Tensor, x0: Tensor, noise: Tensor, *times: Any
) -> Tensor:
    names: dict[str, Any] = {
        "kernel": KERNELS[int(numbers.kernel)],
        "schedule": SCHEDULES[int(numbers.schedule)],
        "parameterization": PARAMETERIZATIONS[int(numbers.parameterization)],
    }
    values = {name: getattr(numbers, name) for name in ("sigma_data", "a", "b", "bandwidth", "c", "eps", "tangent")}
    return reference.imm_loss(f, f_target.detach(), x0.detach(), noise.detach(), *times, **names, **values)  # type: ignore[misc]


class ImmLossFunction(torch.autograd.Function):
    """The options are the kernel's numbers and the backend."""

    @staticmethod
    def forward(
        ctx: Any,
        info: CallInfo,
        f: Tensor,
        f_target: Tensor,
        x0: Tensor,
        noise: Tensor,
        t: Tensor,
        r: Tensor,
        s: Tensor,
    ) -> Tensor:
        loss, _, state = imm_loss_forward(f, f_target, x0, noise, t, r, s, *info.options)
        ctx.info, ctx.has_derivatives = info, False
        if torch.compiler.is_dynamo_compiling() and ctx.needs_input_grad[1]:
            data, backend = (f.float(), f_target, x0, noise), info.options[-1]
            return save_derivatives(ctx, loss, imm_loss_backward(torch.ones_like(loss), state, *data, backend))
        ctx.save_for_backward(f, f_target, x0, noise, t, r, s, state)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Any, ...]:
        if ctx.has_derivatives:
            return None, *scale_derivatives(ctx.saved_tensors, grad_loss), None, None, None, None, None, None
        (f, f_target, x0, noise, t, r, s, state), (numbers, backend) = ctx.saved_tensors, ctx.info.options
        if needs_reference_backward(grad_loss):
            return compute_reference_gradients(
                ctx, lambda f: _compute_reference(numbers, f, f_target, x0, noise, t, r, s), [f], [grad_loss]
            )
        (grad_f,) = imm_loss_backward(grad_loss, state, f, f_target, x0, noise, backend)
        return None, grad_f, None, None, None, None, None, None


def _check_times(f: Tensor, **times: Tensor) -> None:
    checks.check_float_tensor("t", times["t"], min_ndim=1)
    group_count, batch_size = times["t"].shape[0], f.shape[0]
    if (batch_size < group_count or batch_size % group_count) if group_count else batch_size:
        raise ValueError(f"t has {group_count} groups, which do not divide the {batch_size} samples of f")
    for name, time in times.items():
        checks.check_tensor(name, time, (group_count,), f.device)
        checks.check_no_grad(name, time)
        if time.dtype != torch.float64:
            raise TypeError(f"{name} must be float64, as {time.dtype} cannot resolve the gap between t and r")


@cache_plans(tensor_count=7)
def _run_imm_loss(
    f: Tensor,
    f_target: Tensor,
    x0: Tensor,
    noise: Tensor,
    t: Tensor,
    r: Tensor,
    s: Tensor,
    kernel: str,
    c: float,
    eps: float,
    schedule: str,
    parameterization: str,
    sigma_data: float,
    a: float,
    b: float,
    bandwidth: float,
    tangent: bool,
    backend: str,
) -> Plan:
    checks.check_batches("f", f, f_target=f_target, x0=x0, noise=noise)
    _check_times(f, t=t, r=r, s=s)
    numbers = MmdOptions(
        *build_mmd_options(kernel, c, eps, False)[:4],
        schedule=checks.check_choice("schedule", schedule, SCHEDULES),
        parameterization=checks.check_choice("parameterization", parameterization, PARAMETERIZATIONS),
        sigma_data=checks.check_positive("sigma_data", sigma_data),
        a=checks.check_finite("a", a),
        b=checks.check_finite("b", b),
        bandwidth=checks.check_positive("bandwidth", bandwidth),
        tangent=checks.check_flag("tangent", tangent),
    )
    if parameterization == "euler_fm" and schedule != "fm":
        raise ValueError(f"parameterization 'euler_fm' needs schedule 'fm', not {schedule!r}")
    backend = IMM_LOSS.select_backend(backend, (f, f_target, x0, noise), (t, r, s))
    if backend == "reference":
        return lambda *tensors: _compute_reference(numbers, *tensors)
    return bind_function(ImmLossFunction, (numbers, backend), (f,), (f_target, x0, noise, t, r, s), saves_exactly=True)


def imm_loss(
    f: Tensor,
    f_target: Tensor,
    x0: Tensor,
    noise: Tensor,
    t: Tensor,
    r: Tensor,
    s: Tensor,
    *,
    schedule: str = "fm",
    parameterization: str = "simple_edm",
    sigma_data: float = 0.5,
    a: float = 1,
    b: float = 4,
    kernel: str = "laplace",
    bandwidth: float = 1.0,
    c: float = 1.0,
    eps: float = 1e-8,
    tangent: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Compute IMM's weighted MMD between the flow maps to s from t and from r, for G groups of B / G consecutive rows.

    Args:
        f: The raw network output at (x_t, t, s), (B, ...).
        f_target: The raw network output at (x_r, r, s), with the shape of `f`, as have the next two.
        x0: The clean samples.
        noise: The noise in x_t and x_r, with standard deviation `sigma_data`.
        t: The start times, (G,) and float64, as are the next two. s ≤ r ≤ t.
        r: The target's start times.
        s: The end times.
        schedule: "fm" or "cosine".
        parameterization: "simple_edm", "identity" or "euler_fm".
        sigma_data: The data's standard deviation.
        a: The exponent of α_t in the weight.
        b: The shift of the log-SNR in the weight.
        kernel: The MMD's kernel, as in `grouped_mmd`.
        bandwidth: A factor on the kernel's bandwidth |c_out| D.
        c: The constant of "pseudo_huber".
        eps: The smallest squared distance under a square root.
        tangent: `f_target` is df/dt along x_t, and the target's output is f − (t − r) df/dt. That is never rounded to
            the data's dtype, so the gap may be far smaller than the dtype resolves.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        Each group's loss, as (G,). The gradient flows to `f` only.

    Example:
        >>> f, f_target, x0, noise = torch.randn(4, 64, 3, 32, 32)
        >>> t, r, s = diffperf.objectives.draw_imm_times(16)
        >>> loss = diffperf.ops.imm_loss(f, f_target, x0, noise, t, r, s).mean()
    """
    options = kernel, c, eps, schedule, parameterization, sigma_data, a, b, bandwidth, tangent
    return _run_imm_loss(f, f_target, x0, noise, t, r, s, *options, backend)


def _generate_examples() -> Iterator[Example]:
    (f, x0, noise, gap), t = torch.randn(4, 8, 1100), torch.tensor([0.3, 0.9], dtype=torch.float64)
    yield Example([f, f + 1e-5 * gap, x0, noise, t, t - 1e-5, t / 3])
    halves = [f[:, :64].half(), gap[:, :64].half(), x0[:, :64], noise[:, :64]]
    yield Example([*halves, t, t - 1e-4, t / 3], 1, {"tangent": True})


IMM_LOSS = Op(imm_loss, "mmd", _generate_examples)
