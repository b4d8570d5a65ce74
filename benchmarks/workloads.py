"""Each op with its inputs, its baseline and the least work that it needs. A function's default size is its toy size."""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks import baselines
from benchmarks.plain_steps import compile_static
from benchmarks.runner import OURS, Comparison, check_error, compute_relative_error
from diffperf import jvp, nn, ops

Op = Callable[..., Any]
FLOAT, LAST = torch.float32, torch.channels_last
# Of the results and of the gradients. Ours are what every op promises.
OUR_LIMITS, BASELINE_LIMITS = (1e-5, 1e-4), (1e-2, 1e-2)


@dataclass(frozen=True)
class Workload:
    """Forward and backward of `op(*inputs)`, with gradients by the inputs that require them."""

    op: Op
    plain: Op
    inputs: list[Tensor]
    saved: int = 0  # bytes that must cross the memory bus for the backward pass, besides arguments and results
    flops: float = 0
    extra_baselines: dict[str, Op] = field(default_factory=dict)
    compiles: bool = True  # False where the compiler would call the same kernel as eager torch
    exact: Op | None = None  # on float64 inputs; by default the reference backend
    easy: list[Tensor] | None = None  # Where float32 cannot give the result, the baselines are checked on these inputs.


def run_both_passes(op: Op, inputs: list[Tensor], incoming: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    outputs, leaves = op(*inputs), [tensor for tensor in inputs if tensor.requires_grad]
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return outputs, torch.autograd.grad(outputs, leaves, incoming) if leaves else ()


def _convert_to_float64(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]


def build_comparison(workload: Workload) -> Comparison:
    torch.compiler.reset()
    inputs = workload.inputs
    implementations = {OURS: workload.op, "eager": workload.plain} | workload.extra_baselines
    if workload.compiles:
        implementations["compiled"] = compile_static(workload.plain)
    # Sixteenths, which every dtype holds exactly.
    incoming = [torch.rand_like(output).mul(16).ceil() / 16 for output in tree_leaves(workload.op(*inputs))]
    calls = {}
    for (
        implementation,
        op,
    ) in implementations.items():  # Each gets them in the layout of its own outputs, so none is timed transposing.
        pairs = zip(tree_leaves(op(*inputs)), incoming, strict=True)
        calls[implementation] = partial(
            run_both_passes, op, inputs, [torch.empty_like(output).copy_(grad) for output, grad in pairs]
        )

    def errors(results: dict[str, Any], inputs: list[Tensor]) -> dict[str, list[float]]:
        exact = workload.exact or partial(workload.op, backend="reference")
        expected_results = run_both_passes(exact, _convert_to_float64(inputs), _convert_to_float64(incoming))
        return {
            implementation: [
                _compute_max_error(found, expected)
                for found, expected in zip(result, expected_results, strict=True)
                if expected
            ]
            for implementation, result in results.items()
        }

    def check(results: dict[str, Any]) -> dict[str, list[float]]:
        judged = found = errors(results, inputs)
        if easy := workload.easy:
            extra_baselines = {
                implementation: run_both_passes(op, easy, incoming)
                for implementation, op in implementations.items()
                if implementation != OURS
            }
            judged = found | errors(extra_baselines, easy)
        rounding = max(2 * torch.finfo(tensor.dtype).eps * (tensor.itemsize == 2) for tensor in inputs + incoming)
        for implementation in judged:
            for error, limit in zip(
                judged[implementation], OUR_LIMITS if implementation == OURS else BASELINE_LIMITS, strict=False
            ):
                check_error(implementation, error, limit + rounding * (1 if implementation == OURS else 4))
        return found

    grads, outputs = sum(x.nbytes for x in inputs if x.requires_grad), sum(output.nbytes for output in incoming)
    moved = sum(x.nbytes for x in inputs) + outputs + (outputs + workload.saved + grads if grads else 0)
    dtype = inputs[0].dtype if inputs[0].is_cuda else FLOAT
    return Comparison(calls, check, moved=moved, flops=workload.flops, dtype=dtype)


def _compute_max_error(found: list[Tensor], expected: list[Tensor]) -> float:
    errors = [compute_relative_error(*pair) for pair in zip(found, expected, strict=True)]
    return torch.tensor(errors, device="cpu").max().item()  # Unlike Python's, this maximum keeps a NaN.


def _build_mmd_workload(x: Tensor, y: Tensor, scale: float, near: bool, **more: Any) -> Workload:
    """With `near`, x is a near copy of y, as in IMM."""
    scales, extra_baselines = torch.full((len(y),), scale), {}
    if importlib.util.find_spec("geomloss") and y.is_cpu and y.dtype == FLOAT:
        from geomloss import SamplesLoss

        half = SamplesLoss("laplacian", blur=1 / scale, backend="tensorized")
        extra_baselines["geomloss"] = lambda x, y, scales: 2 * half(x, y)
    plain = baselines.laplace_mmd if x.shape[1] <= 4 else baselines.laplace_mmd_by_cdist
    unrelated = [x.requires_grad_(), y, scales]
    inputs = [(y.detach() + 1e-3 * x.detach()).requires_grad_(), y, scales] if near else unrelated
    return Workload(
        ops.grouped_mmd, plain, inputs, extra_baselines=extra_baselines, easy=unrelated if near else None, **more
    )


def grouped_mmd(size=(32, 24), dtype=FLOAT, m=4) -> Workload:
    x, y = torch.randn(2, size[0] // m, m, size[1], dtype=dtype).unbind()
    return _build_mmd_workload(x.clone(), y.clone(), 1 / size[1], near=dtype == FLOAT, saved=2 * x.nbytes)


def _count_pair_flops(count: int, size: int) -> int:
    """Distances take each pair once in float64, which counts twice, and the gradient takes it from both sides."""
    return 4 * (2 * count) ** 2 * size


def mmd_of_sets(size=(72, 4), near=False) -> Workload:
    x, y, scale = torch.randn(1, *size), (torch.randn(1, *size) + 0.1).requires_grad_(), size[1] ** -0.5

    def exact(x: Tensor, y: Tensor, scales: Tensor) -> Tensor:  # The reference would hold every pair's difference.
        return baselines.mmd_by_products(x, y, lambda q: torch.exp(-scales * q.clamp(min=1e-8).sqrt()))

    return _build_mmd_workload(x, y, scale, near, flops=_count_pair_flops(*size), exact=exact)


def five_gaussians(size=(72, 4)) -> Workload:
    scales = [factor / (2 * size[1]) for factor in (0.25, 0.5, 1, 2, 4)]

    def plain(x: Tensor, y: Tensor) -> Tensor:
        return baselines.mmd_by_products(x, y, lambda q: sum(torch.exp(-scale * q) for scale in scales))

    inputs = [torch.randn(size, requires_grad=True), (torch.randn(size) + 0.1).requires_grad_()]
    return Workload(nn.MMDLoss("rbf", scales), plain, inputs, flops=_count_pair_flops(*size), exact=plain)


def imm_loss(size=(8, 24), dtype=FLOAT) -> Workload:
    f, x0, noise = (0.5 * torch.randn(size) for _ in range(3))
    t, gap = 0.1 + 0.8 * torch.rand(size[0] // 4, dtype=torch.float64), 1e-3 if dtype != torch.bfloat16 else 1e-2
    data = [(f + gap * torch.randn_like(f)).to(dtype).requires_grad_(), f.to(dtype), x0, noise]
    times = [t, t - gap, 0.9 * t * torch.rand_like(t)]
    return Workload(ops.imm_loss, baselines.imm_loss, data + times, saved=sum(x.nbytes for x in data))


def _build_row_workload(
    name: str, size, dtype, outputs: int, data: int, coefficients: list[Tensor], leaves: int = 1
) -> Workload:
    """The networks' outputs have `dtype`, and the data is float32, as under autocast."""
    rows = [torch.randn(size, dtype=dtype if index < outputs else FLOAT) for index in range(outputs + data)]
    for tensor in rows[:leaves]:
        tensor.requires_grad_()
    saved = 2 * 4 * math.prod(size) * (leaves == 1)  # A loss writes one float32 slope, and reads it again.
    return Workload(getattr(ops, name), getattr(baselines, name), rows + coefficients, saved)


def _sample_sigma(size) -> list[Tensor]:
    return [(1.2 * torch.randn(size[0]) - 1.2).exp()]


def td_loss(size=(8, 24), dtype=FLOAT) -> Workload:
    return _build_row_workload("td_loss", size, dtype, 2, 3, _sample_sigma(size))


def td_residual(size=(8, 24), dtype=FLOAT) -> Workload:
    return _build_row_workload("td_residual", size, dtype, 2, 1, [torch.rand(size[0]) for _ in range(3)])


def meanflow_loss(size=(8, 24), dtype=FLOAT) -> Workload:
    t = torch.rand(size[0])
    return _build_row_workload("meanflow_loss", size, dtype, 2, 1, [t, t * torch.rand_like(t)])


def edm_loss(size=(8, 24), dtype=FLOAT) -> Workload:
    return _build_row_workload("edm_loss", size, dtype, 1, 2, _sample_sigma(size))


def edm_input(size=(8, 24), dtype=FLOAT) -> Workload:
    workload = _build_row_workload("edm_input", size, dtype, 0, 2, _sample_sigma(size), leaves=2)

    def plain(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, x_in = baselines.edm_input(*inputs)
        return x, x_in.to(dtype)

    exact = partial(ops.edm_input, backend="reference")
    return replace(workload, op=partial(ops.edm_input, dtype=dtype), plain=plain, exact=exact)


def edm_output(size=(8, 24), dtype=FLOAT) -> Workload:
    return _build_row_workload("edm_output", size, dtype, 1, 1, _sample_sigma(size), leaves=2)


def _make_leaves(*tensors: Tensor) -> list[Tensor]:
    return [tensor.requires_grad_() for tensor in tensors]


def _sample_image(shape, dtype, layout) -> Tensor:
    return torch.randn(shape, dtype=dtype).contiguous(memory_format=layout)


def group_norm(size=(2, 16, 4, 4), dtype=FLOAT, layout=LAST) -> Workload:
    x, groups = _sample_image(size, dtype, layout), min(32, size[1] // 4)

    def fused(x: Tensor, weight: Tensor, bias: Tensor, backend: str = "auto") -> Tensor:
        return ops.group_norm(x, groups, weight, bias, backend=backend)

    inputs = _make_leaves(x, torch.randn(size[1]), torch.randn(size[1]))
    return Workload(fused, partial(baselines.group_norm, groups=groups), inputs, saved=x.nbytes)


def group_norm_silu(size=(2, 16, 4, 4), dtype=FLOAT, layout=LAST) -> Workload:
    norm, groups = group_norm(size, dtype, layout), min(32, size[1] // 4)

    def fused(x: Tensor, weight: Tensor, bias: Tensor, add: Tensor, backend: str = "auto") -> Tensor:
        return ops.group_norm_silu(x, groups, weight, bias, add=add, backend=backend)

    inputs = norm.inputs + _make_leaves(torch.randn(size[:2], dtype=dtype))
    return replace(norm, op=fused, plain=partial(baselines.group_norm_silu, groups=groups), inputs=inputs)


def layer_norm_modulate(size=(2, 4, 32), dtype=FLOAT) -> Workload:
    inputs = _make_leaves(*(torch.randn(shape, dtype=dtype) for shape in (size, size[::2], size[::2])))
    return Workload(ops.layer_norm_modulate, baselines.layer_norm_modulate, inputs, saved=inputs[0].nbytes)


def gated_layer_norm_modulate(size=(2, 4, 32), dtype=FLOAT) -> Workload:
    inputs = _make_leaves(*(torch.randn(shape, dtype=dtype) for shape in (size, size, *[size[::2]] * 3)))
    return Workload(ops.gated_layer_norm_modulate, baselines.gated_layer_norm_modulate, inputs, 2 * inputs[0].nbytes)


def _build_conv_workload(op: Op, plain: Op, size, dtype, layout, taps: int, products: float) -> Workload:
    """`size` is the batch, the inputs, the outputs and the side. Each pair of channels takes `products`, thrice."""
    batch, inputs, outputs, side = size
    x, weight = (
        _sample_image((batch, inputs, side, side), dtype, layout),
        _sample_image((outputs, inputs, taps, taps), dtype, layout),
    )
    tensors = _make_leaves(x, weight, torch.randn(outputs, dtype=dtype))
    return Workload(op, plain, tensors, x.nbytes, flops=3 * 2 * batch * inputs * outputs * products, compiles=False)


def conv3x3(size=(2, 16, 16, 8), dtype=FLOAT, layout=LAST) -> Workload:
    products = 36 * math.ceil(size[3] / 4) ** 2  # Winograd's, for each tile of 4×4 pixels
    return _build_conv_workload(ops.conv3x3, partial(F.conv2d, padding=1), size, dtype, layout, 3, products)


def block_conv(size=(2, 16, 16, 8), dtype=FLOAT, layout=LAST, upsample=False) -> Workload:
    """The U-Net's 1×1 convolution, or its 3×3 convolution of repeated pixels."""
    fused = partial(ops.block_conv, upsample=upsample, backend="auto")
    if not upsample:
        return _build_conv_workload(fused, F.conv2d, size, dtype, layout, 1, size[3] ** 2)

    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(F.interpolate(x, scale_factor=2), weight, bias, padding=1)

    return _build_conv_workload(fused, plain, size, dtype, layout, 3, 25 * math.ceil(size[3] / 2) ** 2)


def norm_conv(size=(2, 16, 16, 8), dtype=FLOAT, layout=LAST) -> Workload:
    conv, groups = conv3x3(size, dtype, layout), min(32, size[1] // 4)

    def fused(x: Tensor, weight: Tensor, bias: Tensor, *affine: Tensor, backend: str = "auto") -> Tensor:
        return ops.norm_conv(x, groups, *affine, weight, bias, backend=backend)[0]

    def plain(x: Tensor, weight: Tensor, bias: Tensor, *affine: Tensor) -> Tensor:
        return conv.plain(F.silu(baselines.group_norm(x, *affine, groups=groups)), weight, bias)

    inputs = conv.inputs + _make_leaves(torch.randn(size[1]), torch.randn(size[1]))
    return replace(conv, op=fused, plain=plain, inputs=inputs, compiles=True)


def attention(size=(2, 2, 16, 16), dtype=FLOAT) -> Workload:
    """`size` is the batch, the heads, the tokens and the channels. The inputs are slices of one projection."""
    batch, heads, tokens, channels = size
    slices = torch.randn(batch, tokens, 3, heads, channels, dtype=dtype).transpose(1, 3).unbind(2)
    inputs, flops = _make_leaves(*(part.detach() for part in slices)), 7 * 2 * math.prod(size) * tokens
    plain = F.scaled_dot_product_attention
    return Workload(ops.attention, plain, inputs, 4 * inputs[0].nbytes, flops, compiles=False, exact=plain)


def add_tangent(workload: Workload, count: int = 1) -> Workload:
    """The value and its tangent by the first `count` inputs, with no backward pass."""
    inputs = [tensor.detach().clone() for tensor in workload.inputs]  # Dense, so that tangents get the same strides.
    moving, fixed = inputs[:count], inputs[count:]

    def fused(*tensors: Tensor, backend: str = "auto") -> Any:
        return jvp(lambda *moving: workload.op(*moving, *fixed, backend=backend), tensors[:count], tensors[count:])

    def plain(*tensors: Tensor) -> Any:
        return torch.func.jvp(lambda *moving: workload.plain(*moving, *fixed), tensors[:count], tensors[count:])

    return Workload(fused, plain, moving + list(map(torch.randn_like, moving)), exact=plain)


def attention_tangent(size=(2, 2, 16, 16), dtype=FLOAT) -> Workload:
    workload = add_tangent(replace(attention(size, dtype), plain=baselines.attention), count=3)
    return replace(workload, flops=6 * 2 * math.prod(size) * size[2])
