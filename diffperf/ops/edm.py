"""EDM preconditioning (Karras et al., 2022). With n = σ² + σ_d²: c_skip = σ_d²/n, c_out = σ σ_d/√n, c_in = 1/√n."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from diffperf.backends.interface import RowOptions
from diffperf.backends.plans import Plan, cache_plans
from diffperf.ops import checks, compensated
from diffperf.ops.autograd import CallInfo, bind_function, compute_reference_gradients, needs_reference_backward
from diffperf.ops.dispatch import Numbers, kernel
from diffperf.ops.operands import LaunchPlanner, TensorList
from diffperf.ops.rows import bind_row_loss, plan_row_loss, require_rows
from diffperf.ops.spec import Example, Op
from diffperf.reference import edm as reference


@kernel("rows")
def edm_precondition(
    planner: LaunchPlanner,
    first: Tensor,
    second: Tensor | None,
    sigma: Tensor,
    program: str,
    numbers: Numbers,
    first_dtype: torch.dtype | None,
    second_dtype: torch.dtype | None,
) -> Plan:
    """The linear map `program` of one or two tensors. Of its two outputs, only those with a dtype are written."""
    kernels, order = planner.kernels, require_rows(planner, [first, second], [sigma])
    new_first, new_second = (planner.plan_output(first.shape, dtype, order) for dtype in (first_dtype, second_dtype))

    def launch(first: Tensor, second: Tensor | None, sigma: Tensor) -> TensorList:
        outputs = new_first(), new_second()
        kernels.rows(program, (first,) if second is None else (first, second), (sigma,), numbers, outputs, None)
        return outputs

    return launch


@kernel("rows")
def edm_loss_forward(
    planner: LaunchPlanner, f: Tensor, x0: Tensor, x: Tensor, sigma: Tensor, numbers: Numbers, needs_grad: bool
) -> Plan:
    return plan_row_loss(planner, "edm_loss", (f, x0, x), (sigma,), numbers, needs_grad)


class PreconditionFunction(torch.autograd.Function):
    """`edm_input` or `edm_output`, whose transpose is the program of the same name with `_backward`.

    The options are the program, its numbers, the inputs' dtypes, the outputs' dtypes and the backend.
    """

    @staticmethod
    def forward(ctx: Any, info: CallInfo, first: Tensor, second: Tensor, sigma: Tensor) -> Any:
        program, numbers, _, output_dtypes, backend = info.options
        output, scaled = edm_precondition(first, second, sigma, program, numbers, *output_dtypes, backend)
        ctx.save_for_backward(sigma)
        ctx.info = info
        return output if scaled is None else (output, scaled)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_scaled: Any = None) -> tuple[Any, ...]:
        (sigma,), (program, numbers, (first_dtype, second_dtype), _, backend) = ctx.saved_tensors, ctx.info.options
        if needs_reference_backward(grad_output, grad_scaled):

            def precondition(first: Tensor, second: Tensor) -> Any:
                if program == "edm_input":
                    return reference.edm_input(first, second, sigma, numbers.sigma_data, torch.float32)
                return reference.edm_output(first, second, sigma, numbers.sigma_data)

            return compute_reference_gradients(ctx, precondition, [None, None], [grad_output, grad_scaled])
        _, first_needs_grad, second_needs_grad, _ = ctx.needs_input_grad
        dtypes = first_dtype if first_needs_grad else None, second_dtype if second_needs_grad else None
        grads = edm_precondition(grad_output, grad_scaled, sigma, program + "_backward", numbers, *dtypes, backend)
        return None, *grads, None


@cache_plans(tensor_count=3)
def _run_edm_input(x0: Tensor, noise: Tensor, sigma: Tensor, dtype: Any, sigma_data: float, backend: str) -> Plan:
    checks.check_batches("x0", x0, noise=noise)
    checks.check_coefficient("sigma", sigma, x0)
    numbers = RowOptions(checks.check_positive("sigma_data", sigma_data))
    x_dtype = torch.promote_types(x0.dtype, noise.dtype)
    dtype = checks.resolve_output_dtype(dtype, x_dtype)
    backend = EDM_INPUT.select_backend(backend, (x0, noise), (sigma,))
    if backend == "reference" or dtype == torch.float64:
        return lambda *tensors: reference.edm_input(*tensors, sigma_data, dtype)  # type: ignore[call-arg]
    if backend == "compiler":
        return lambda *tensors: compensated.edm_input(*tensors, sigma_data, dtype)  # type: ignore[call-arg]
    options = "edm_input", numbers, (x0.dtype, noise.dtype), (x_dtype, dtype), backend
    return bind_function(PreconditionFunction, options, (x0, noise), (sigma,), saves_exactly=True)


@cache_plans(tensor_count=3)
def _run_edm_output(f: Tensor, x: Tensor, sigma: Tensor, sigma_data: float, backend: str) -> Plan:
    checks.check_batches("f", f, x=x)
    checks.check_coefficient("sigma", sigma, f)
    numbers = RowOptions(checks.check_positive("sigma_data", sigma_data))
    backend = EDM_OUTPUT.select_backend(backend, (f, x), (sigma,))
    if backend in ("reference", "compiler"):
        return lambda *tensors: (reference if backend == "reference" else compensated).edm_output(*tensors, sigma_data)
    options = "edm_output", numbers, (f.dtype, x.dtype), (torch.promote_types(f.dtype, x.dtype), None), backend
    return bind_function(PreconditionFunction, options, (f, x), (sigma,), saves_exactly=True)


@cache_plans(tensor_count=4)
def _run_edm_loss(f: Tensor, x0: Tensor, x: Tensor, sigma: Tensor, sigma_data: float, backend: str) -> Plan:
    checks.check_batches("f", f, x0=x0, x=x)
    checks.check_coefficient("sigma", sigma, f)
    numbers = RowOptions(checks.check_positive("sigma_data", sigma_data))
    backend = EDM_LOSS.select_backend(backend, (f, x0, x), (sigma,))
    if backend in ("reference", "compiler"):
        module = reference if backend == "reference" else compensated
        return lambda f, x0, x, sigma: module.edm_loss(f, x0.detach(), x.detach(), sigma, sigma_data)
    return bind_row_loss(edm_loss_forward, (f, x0, x), (sigma,), numbers, backend)


def edm_input(
    x0: Tensor,
    noise: Tensor,
    sigma: Tensor | float,
    *,
    dtype: torch.dtype | None = None,
    sigma_data: float = 0.5,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Add noise to a batch, and scale the result for an EDM-preconditioned network.

    Args:
        x0: Clean samples, (B, ...).
        noise: Standard normal noise, with the shape of `x0`.
        sigma: The noise level: (B,), (B, 1, ...) or one number.
        dtype: The dtype of the network's input. Defaults to that of the noisy sample.
        sigma_data: The data's standard deviation.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        The noisy sample x = x0 + σ noise, and the network's input c_in x. Gradients flow to `x0` and `noise`.

    Example:
        >>> x0 = torch.randn(8, 3, 32, 32)
        >>> x, network_input = diffperf.ops.edm_input(x0, torch.randn_like(x0), torch.rand(8))
    """
    return _run_edm_input(x0, noise, checks.convert_number(sigma, x0), dtype, sigma_data, backend)


def edm_output(
    f: Tensor, x: Tensor, sigma: Tensor | float, *, sigma_data: float = 0.5, backend: str = "auto"
) -> Tensor:
    """Turn the raw output of an EDM-preconditioned network into the denoised sample.

    Args:
        f: The raw network output, (B, ...).
        x: The noisy sample, with the shape of `f`.
        sigma: The noise level: (B,), (B, 1, ...) or one number.
        sigma_data: The data's standard deviation.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        c_skip x + c_out f, with the shape of `f`. Gradients flow to `f` and `x`.

    Example:
        >>> f, x = torch.randn(2, 8, 3, 32, 32)
        >>> denoised = diffperf.ops.edm_output(f, x, 2.0)
    """
    return _run_edm_output(f, x, checks.convert_number(sigma, f), sigma_data, backend)


def edm_loss(
    f: Tensor, x0: Tensor, x: Tensor, sigma: Tensor | float, *, sigma_data: float = 0.5, backend: str = "auto"
) -> Tensor:
    """Compute EDM's weighted denoising loss from the raw network output.

    Args:
        f: The raw network output, (B, ...).
        x0: The clean sample, with the shape of `f`.
        x: The noisy sample, with the shape of `f`.
        sigma: The noise level: (B,), (B, 1, ...) or one number.
        sigma_data: The data's standard deviation.
        backend: "auto", "reference", "cpu", "triton" or "cuda".

    Returns:
        Each sample's mean of ((x0 − c_skip x) / c_out − f)², as (B,). The gradient flows to `f` only.

    Example:
        >>> f, x0, x = torch.randn(3, 8, 3, 32, 32)
        >>> loss = diffperf.ops.edm_loss(f, x0, x, torch.rand(8)).mean()
    """
    return _run_edm_loss(f, x0, x, checks.convert_number(sigma, f), sigma_data, backend)


def _generate_input_examples() -> Iterator[Example]:
    yield Example([*torch.randn(2, 4, 768), torch.tensor([0.003, 0.1, 2.0, 60.0])], 2)


def _generate_output_examples() -> Iterator[Example]:
    yield Example([torch.randn(4, 768).half(), torch.randn(4, 768), torch.tensor([0.003, 0.1, 2.0, 60.0])], 2)


def _generate_loss_examples() -> Iterator[Example]:
    (error, x0, noise), sigma = torch.randn(3, 4, 768), torch.tensor([[0.003], [0.1], [2.0], [60.0]])
    x = x0 + sigma * noise
    nearly_exact = reference.compute_prediction_error(1e-5 * error, x0, x, sigma.double(), 0.5)
    yield Example([nearly_exact.float(), x0, x, sigma])


EDM_INPUT = Op(edm_input, "rows", _generate_input_examples, is_fusible=True)
EDM_OUTPUT = Op(edm_output, "rows", _generate_output_examples, is_fusible=True)
EDM_LOSS = Op(edm_loss, "rows", _generate_loss_examples, is_fusible=True)
