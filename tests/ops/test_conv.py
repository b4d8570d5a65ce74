"""The convolutions, against torch's own in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from diffperf import ops
from diffperf.ops import block_conv
from tests.ops import cases
from tests.ops.cases import (
    Case,
    assert_matches_float64,
    assert_thread_count_invariant,
    compute_relative_error,
    run_case,
)

pytestmark = pytest.mark.conv

TOLERANCE = 5e-6
LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])


def upsample_nearest(image):
    return image.repeat_interleave(2, 2).repeat_interleave(2, 3)


def convolve_with_torch(x, weight, bias, residual=None, upsample=False, scale=1.0, residual_scale=1.0, backend=None):
    y = scale * F.conv2d(upsample_nearest(x) if upsample else x, weight, bias, padding="same")
    if residual is None:
        return y
    return y + residual_scale * (residual if residual.shape == y.shape else upsample_nearest(residual))


def make_conv_case(batch, inputs, outputs, height, width, layout=torch.channels_last, side=3, op=ops.conv3x3):
    # A SiLU output, which has a nonzero mean, as in the networks.
    x = F.silu(torch.randn(batch, inputs, height, width)).contiguous(memory_format=layout)
    weight = torch.randn(outputs, inputs, side, side).contiguous(memory_format=layout) / (side * inputs**0.5)
    return Case(op, {"x": x, "weight": weight}, ("x", "weight", "bias"), {"bias": torch.randn(outputs)})


def assert_matches_torch(case, backend):
    results, expected_results = (
        run_case(case, backend),
        cases.run_in_float64(cases.replace(case, op=convolve_with_torch)),
    )
    for name, result, expected in zip(
        ("y", *case.wrt), *((*each[0], *each[1]) for each in (results, expected_results)), strict=True
    ):
        assert result.shape == expected.shape
        assert compute_relative_error(result, expected) <= TOLERANCE, name
    return results


@LAYOUTS
@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 9), (2, 3), (4, 4), (7, 7), (14, 14), (28, 28), (9, 33)])
def test_spatial_sizes(backend, layout, height, width):
    assert_matches_torch(make_conv_case(3, 16, 8, height, width, layout), backend)


@LAYOUTS
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 16), (3, 64), (64, 3), (17, 33), (48, 40), (272, 8), (8, 272)])
def test_channel_counts(backend, layout, inputs, outputs):
    assert_matches_torch(make_conv_case(2, inputs, outputs, 6, 9, layout), backend)


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 40), st.integers(1, 19), st.integers(1, 19))
def test_random_shapes(backend, batch, inputs, outputs, height, width):
    assert_matches_torch(make_conv_case(batch, inputs, outputs, height, width), backend)


@pytest.mark.large
@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(8, 64, 64, 32, 32), (2, 640, 320, 8, 8), (1, 8, 8, 768, 768)], ids=str)
def test_long_sums_stay_accurate(backend, shape):
    assert_matches_torch(make_conv_case(*shape), backend)


@LAYOUTS
@pytest.mark.parametrize("residual_sides", [None, (10, 6), (5, 3)], ids=["alone", "residual", "repeated residual"])
@pytest.mark.parametrize("kind", ["3×3", "1×1", "upsampling"])
def test_fused_upsampling_scale_and_residual(backend, layout, kind, residual_sides):
    sides = (5, 3) if kind == "upsampling" else (10, 6)
    case = make_conv_case(3, 24, 16, *sides, layout, side=1 if kind == "1×1" else 3, op=block_conv)
    case = case.with_options(upsample=kind == "upsampling", scale=0.7, residual_scale=-1.5)
    if residual_sides:
        residual = torch.randn(3, 16, *residual_sides).contiguous(memory_format=layout)
        case = cases.replace(case.with_data(residual=residual), wrt=(*case.wrt, "residual"))
    assert_matches_torch(case, backend)


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 16), (48, 80), (272, 32)])
def test_1x1_convolution_without_packing(backend, inputs, outputs):
    case = make_conv_case(5, inputs, outputs, 9, 13, side=1, op=block_conv)
    case = case.map_data(lambda x: x.contiguous(memory_format=torch.channels_last))
    assert_matches_float64(case, backend)


@pytest.mark.parametrize("kind", ["3×3", "1×1", "upsampling"])
def test_contiguous_rows_that_span_several_strips_of_tiles(backend, kind):
    sides = (3, 35) if kind == "upsampling" else (6, 70)
    case = make_conv_case(2, 6, 9, *sides, torch.contiguous_format, side=1 if kind == "1×1" else 3, op=block_conv)
    assert_matches_torch(case.with_options(upsample=kind == "upsampling", residual=torch.randn(2, 9, 3, 35)), backend)


def test_outlier_affects_at_most_8x8_outputs(backend):
    x, weight = torch.randn(1, 4, 16, 16), torch.randn(4, 4, 3, 3)
    clean = ops.conv3x3(x, weight, backend=backend.name)
    for value in (1e30, float("nan")):
        x[..., 7, 8] = value
        is_changed = (ops.conv3x3(x, weight, backend=backend.name) != clean)[0].any(0)
        assert is_changed[6:9, 7:10].all() and is_changed.sum() == is_changed[4:12, 4:12].sum()


@pytest.mark.parametrize("wrt", [("x",), ("weight",), ("bias",), ("x", "bias"), ("residual",)], ids="+".join)
def test_frozen_arguments(backend, wrt):
    assert_matches_float64(cases.replace(cases.conv3x3(), wrt=wrt), backend, tolerances=(TOLERANCE, TOLERANCE))


def test_without_a_bias(backend):
    case = make_conv_case(2, 8, 8, 5, 5).with_options(bias=None)
    assert_matches_torch(cases.replace(case, wrt=("x", "weight")), backend)


def test_a_slice_of_channels_and_a_broadcast_batch(backend):
    case = make_conv_case(4, 16, 8, 6, 6)
    wide = torch.randn(4, 40, 6, 6).contiguous(memory_format=torch.channels_last)
    for x in (wide[:, 24:], wide[:1, :16].expand(4, -1, -1, -1), wide[:, :16].mT):
        assert_matches_torch(case.with_data(x=x), backend)


@LAYOUTS
@pytest.mark.parametrize("weight_layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_output_layout_matches_torch(backend, layout, weight_layout):
    x = torch.randn(2, 4, 5, 6, device=backend.device).contiguous(memory_format=layout)
    weight = torch.randn(8, 4, 3, 3, device=backend.device).contiguous(memory_format=weight_layout)
    assert ops.conv3x3(x, weight, backend=backend.name).stride() == F.conv2d(x, weight, padding=1).stride()


@pytest.mark.parametrize("shape", [(9, 40, 72, 16, 16), (2, 72, 40, 6, 6), (3, 8, 8, 60, 60)], ids=str)
@pytest.mark.parametrize("kind", ["3×3", "1×1", "upsampling"])
def test_result_is_thread_count_invariant(backend, kind, shape):
    if backend.name != "cpu":
        pytest.skip("torch's own convolution")
    case = make_conv_case(*shape, side=1 if kind == "1×1" else 3, op=block_conv).with_options(
        upsample=kind == "upsampling"
    )
    assert_thread_count_invariant(case, backend)


def test_saves_no_more_bytes_than_torch(backend):
    def measure_saved_bytes(op):
        arguments, saved = make_conv_case(2, 16, 16, 8, 8).arguments(backend.device), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x.detach(), lambda x: x):
            op(**arguments)
        return sum(saved)

    kernel_bytes = measure_saved_bytes(lambda **arguments: ops.conv3x3(**arguments, backend=backend.name))
    assert 0 < kernel_bytes <= measure_saved_bytes(lambda x, weight, bias: F.conv2d(x, weight, bias, padding=1))


def test_compiles_with_x_as_residual():
    def block(x, weight):
        return ops.conv3x3(x, weight, residual=x, backend="cpu")

    inputs = [torch.randn(2, 4, 5, 5, requires_grad=True), torch.randn(4, 4, 3, 3, requires_grad=True)]
    results = [function(*inputs) for function in (torch.compile(block, fullgraph=True, backend="aot_eager"), block)]
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y.square().sum(), inputs)) for y in results])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(5, 6, 7)}, ValueError, "^x must have shape"),
        ({"x": torch.ones(3, 5, 0, 7)}, ValueError, "^x must have shape"),
        ({"x": torch.ones(3, 5, 6, 7, dtype=torch.int32)}, TypeError, "^x must be"),
        ({"weight": torch.ones(4, 6, 3, 3)}, ValueError, "^weight must have shape"),
        ({"weight": torch.ones(4, 5, 1, 1)}, ValueError, "^weight must have shape"),
        ({"weight": torch.ones(4, 5, 3, 3, device="meta")}, ValueError, "^weight is on meta"),
        ({"bias": torch.ones(5)}, ValueError, "^bias must have shape"),
        ({"residual": torch.ones(3, 4, 3, 9)}, ValueError, "^residual must have shape"),
        ({"scale": torch.nan}, ValueError, "^scale must be finite"),
        ({"backend": "cuda"}, RuntimeError, "cannot run"),
    ],
)
def test_invalid_argument_error_names_argument(changes, error, message):
    with pytest.raises(error, match=message):
        ops.conv3x3(**cases.conv3x3().arguments() | changes)


@pytest.mark.parametrize(
    ("shape", "outputs", "uses_kernel"),
    [((8, 32, 8, 8), 32, True), ((8, 32, 2, 2), 32, False), ((2, 128, 4, 4), 128, False), ((8, 4, 64, 64), 4, False)],
)
def test_auto_calls_torch_where_that_is_faster(shape, outputs, uses_kernel, monkeypatch):
    monkeypatch.undo()
    x, weight = torch.randn(shape, requires_grad=True), torch.randn(outputs, shape[1], 3, 3)
    y = ops.conv3x3(x, weight)
    assert (y.grad_fn.name() == "ConvFunctionBackward") == uses_kernel
    assert torch.equal(y, torch.conv2d(x, weight, padding=1)) != uses_kernel
