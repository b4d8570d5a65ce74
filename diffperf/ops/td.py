"""The weighted temporal-difference (TD) residual."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from diffperf.backends.interface import RowOptions
from diffperf.backends.plans import Plan, cache_plans
from diffperf.ops import checks, compensated
from diffperf.ops.dispatch import Numbers, kernel
from diffperf.ops.operands import LaunchPlanner
from diffperf.ops.rows import NO_OPTIONS, bind_row_loss, plan_row_loss
from diffperf.ops.spec import Example, Op
from diffperf.reference import td as reference
from diffperf.reference.schedules import COUPLINGS, WEIGHTINGS, SigmaGrid


@kernel("rows")
def td_loss_forward(
    planner: LaunchPlanner,
    f: Tensor,
    x0: Tensor,
    x: Tensor,
    f_target: Tensor,
    x_target: Tensor,
    sigma: Tensor,
    numbers: Numbers,
    needs_grad: bool,
) -> Plan:
    return plan_row_loss(planner, "td_loss", (f, x0, x, f_target, x_target), (sigma,), numbers, needs_grad)


@kernel("rows")
def td_residual_forward(
    planner: LaunchPlanner,
    d: Tensor,
    d_target: Tensor,
    x0: Tensor,
    gain: Tensor,
    gain_target: Tensor,
    weight: Tensor,
    numbers: Numbers,
    needs_grad: bool,
) -> Plan:
    return plan_row_loss(planner, "td_residual", (d, d_target, x0), (gain, gain_target, weight), numbers, needs_grad)


@cache_plans(tensor_count=6)
def _run_td_loss(
    f: Tensor,
    x0: Tensor,
    x: Tensor,
    f_target: Tensor,
    x_target: Tensor,
    sigma: Tensor,
    span: float,
    stride: float,
    lam: float,
    weighting: str,
    coupling: str,
    sigma_data: float,
    steps: int,
    sigma_min: float,
    sigma_max: float,
    rho: float,
    backend: str,
) -> Plan:
    checks.check_batches("f", f, f_target=f_target, x0=x0, x=x, x_target=x_target)
    checks.check_coefficient("sigma", sigma, f)
    span, stride = checks.check_non_negative("span", span), checks.check_positive("stride", stride)
    grid = SigmaGrid(
        checks.check_integer("steps", steps, minimum=2),
        checks.check_positive("sigma_min", sigma_min),
        checks.check_positive("sigma_max", sigma_max),
        checks.check_positive("rho", rho),
    )
    if sigma_min >= sigma_max:
        raise ValueError(f"sigma_min must be below sigma_max, but they are {sigma_min} and {sigma_max}")
    last_index = grid.steps - 1 - span - stride
    numbers = RowOptions(
        sigma_data=checks.check_positive("sigma_data", sigma_data),
        lam=checks.check_non_negative("lam", lam),
        weighting=checks.check_choice("weighting", weighting, WEIGHTINGS),
        coupling=checks.check_choice("coupling", coupling, COUPLINGS),
        lowest_sigma=(grid.top + last_index * grid.spacing) ** grid.rho if last_index >= 0 else math.inf,
        highest_sigma=grid.sigma_max,
        rho=grid.rho,
        span=span * grid.spacing,
        stride=stride * grid.spacing,
    )
    backend = TD_LOSS.select_backend(backend, (f, f_target, x0, x, x_target), (sigma,))
    if backend != "reference":
        return bind_row_loss(td_loss_forward, (f, x0, x, f_target, x_target), (sigma,), numbers, backend)

    def run_reference(f: Tensor, x0: Tensor, x: Tensor, f_target: Tensor, x_target: Tensor, sigma: Tensor) -> Tensor:
        targets = f_target.detach(), x0.detach(), x.detach(), x_target.detach()
        return reference.td_loss(f, *targets, sigma, span, stride, lam, weighting, coupling, sigma_data, grid)

    return run_reference


@cache_plans(tensor_count=6)
def _run_td_residual(
    d: Tensor, d_target: Tensor, x0: Tensor, gain: Tensor, gain_target: Tensor, weight: Tensor, backend: str
) -> Plan:
    checks.check_batches("d", d, d_target=d_target, x0=x0)
    checks.check_coefficient("gain", gain, d)
    checks.check_coefficient("gain_target", gain_target, d)
    checks.check_coefficient("weight", weight, d)
    backend = TD_RESIDUAL.select_backend(backend, (d, d_target, x0), (gain, gain_target, weight))
    if backend in ("reference", "compiler"):
        module = reference if backend == "reference" else compensated
        return lambda d, d_target, x0, *coefficients: module.td_residual(
            d, d_target.detach(), x0.detach(), *coefficients
        )
    return bind_row_loss(td_residual_forward, (d, d_target, x0), (gain, gain_target, weight), NO_OPTIONS, backend)


def td_loss(
    f: Tensor,
    f_target: Tensor,
    x0: Tensor,
    x: Tensor,
    x_target: Tensor,
    sigma: Tensor | float,
    *,
    span: float = 1.0,
    stride: float = 0.25,
    lam: float = 0.5,
    weighting: str = "pair",
    coupling: str = "markov",
    sigma_data: float = 0.5,
    steps: int = 18,
    sigma_min: float = 0.002,
    sigma_max: float = 80.0,
    rho: float = 7.0,
    backend: str = "auto",
) -> Tensor:
    """Compute the TD loss plus `lam` times the EDM loss, from the raw outputs of both networks.

    Where σ is off the sampler's grid or too near its end, the loss is (1 + lam) times the EDM loss, and `f_target` and
    `x_target` have no effect.

    Args:
        f: The network's raw output at (x, σ), (B, ...).
        f_target: The target network's raw output at `x_target`, with the shape of `f`, as have the next three.
        x0: The clean sample.
        x: The noisy sample at σ.
        x_target: The noisy sample `span` steps further along the grid, from `objectives.draw_td_pair`.
        sigma: The noise level: (B,), (B, 1, ...) or one number.
        span: The grid steps between `x` and `x_target`.
        stride: The grid steps over which each posterior mean is taken.
        lam: The weight of the EDM loss.
        weighting: "pair" (the paper), "student" (the released code) or "none".
        coupling: How the pair was sampled: "markov" or "shared".
        sigma_data: The data's standard deviation.
        steps: The length of EDM's sampling grid.
        sigma_min: The grid's last noise level.
        sigma_max: The grid's first noise level.
        rho: The grid's exponent.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        Each sample's loss, as (B,). The gradient flows to `f` only.

    Example:
        >>> (f, f_target, x0), sigma = torch.randn(3, 8, 3, 32, 32), torch.rand(8) + 0.1
        >>> x, x_target, _ = diffperf.objectives.draw_td_pair(x0, sigma)
        >>> loss = diffperf.ops.td_loss(f, f_target, x0, x, x_target, sigma).mean()
    """
    options = span, stride, lam, weighting, coupling, sigma_data, steps, sigma_min, sigma_max, rho
    return _run_td_loss(f, x0, x, f_target, x_target, checks.convert_number(sigma, f), *options, backend)


def td_residual(
    d: Tensor,
    d_target: Tensor,
    x0: Tensor,
    gain: Tensor | float,
    gain_target: Tensor | float,
    weight: Tensor | float,
    *,
    backend: str = "auto",
) -> Tensor:
    """Compute the weighted TD residual from denoised samples, for any diffusion family.

    Args:
        d: The network's denoised sample, (B, ...).
        d_target: The target network's denoised sample, with the shape of `d`.
        x0: The clean sample, with the shape of `d`.
        gain: A in the posterior mean A x0 + κ x_t: (B,) or one number, as are the next two.
        gain_target: The same at the target's time.
        weight: Each sample's weight.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        weight · mean of (gain (x0 − d) − gain_target (x0 − d_target))², as (B,). The gradient flows to `d` only.

    Example:
        >>> d, d_target, x0 = torch.randn(3, 8, 3, 32, 32)
        >>> loss = diffperf.ops.td_residual(d, d_target, x0, 0.3, 0.25, 1.0).mean()
    """
    gain, gain_target = checks.convert_number(gain, d), checks.convert_number(gain_target, d)
    return _run_td_residual(d, d_target, x0, gain, gain_target, checks.convert_number(weight, d), backend)


def _generate_loss_examples() -> Iterator[Example]:
    (f, x0, noise), sigma = torch.randn(3, 4, 768), torch.tensor([[0.003], [0.1], [2.0], [60.0]])
    yield Example([f.half(), f + 1e-5 * noise, x0, x0 + sigma * noise, x0 + noise / 2, sigma])


def _generate_residual_examples() -> Iterator[Example]:
    d, x0, gap = torch.randn(3, 4, 768)
    yield Example([d, d + 1e-5 * gap, x0, 0.5, 0.500001, torch.tensor([0.003, 0.1, 2.0, 60.0])])


TD_LOSS = Op(td_loss, "rows", _generate_loss_examples)
TD_RESIDUAL = Op(td_residual, "rows", _generate_residual_examples, is_fusible=True)
