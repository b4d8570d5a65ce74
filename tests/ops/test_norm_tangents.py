"""The norms' fused JVP kernels, against torch's forward AD in float64."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from diffperf.ops.group_norm import group_norm_forward, group_norm_tangent
from diffperf.ops.layer_norm import layer_norm_forward, layer_norm_tangent
from tests.ops import cases
from tests.ops.cases import assert_close
from tests.ops.test_norms import both_layouts, set_layout
from tests.ops.test_tracing import CPU, OpCallRecorder

pytestmark = pytest.mark.norm

GROUP_NORM = ("x", "weight", "bias", "add", "scale", "shift")
LAYER_NORM = ("x", "branch", "gate", "scale", "shift")
TANGENT_OPS = [cases.group_norm_silu, cases.gated_layer_norm_modulate]


@pytest.fixture
def compiled_backend(backend):
    if backend.name == "reference":
        pytest.skip("it has torch's own forward mode")
    return backend


def sample_tangents(case, names=None):
    arguments = case.data | case.others
    return {name: torch.randn_like(arguments[name]) for name in names or case.wrt}


def run_kernel(case, dots, backend, wrap=lambda op: op):
    """Return the outputs, their tangents, and the statistics of the JVP kernel and of the forward kernel."""
    a, dots = case.arguments(backend.device), {name: dot.to(backend.device) for name, dot in dots.items()}
    with torch.no_grad():
        if "groups" in a:
            inputs = [*map(a.get, GROUP_NORM), a.get("seed")]
            options = a["groups"], 1e-5, "dropout" in a, a.get("dropout", 0.0), backend.name
            y, stats, y_dot = wrap(group_norm_tangent)(*inputs, *map(dots.get, GROUP_NORM), *options)
            return [y], [y_dot], (stats, group_norm_forward(*inputs, *options)[1])
        inputs, options = [*map(a.get, LAYER_NORM)], (1e-6, a.get("dtype", a["x"].dtype), backend.name)
        h, y, stats, h_dot, y_dot = wrap(layer_norm_tangent)(*inputs, *map(dots.get, LAYER_NORM), *options)
        outputs, tangents = ([y], [y_dot]) if h is None else ([h, y], [h_dot, y_dot])
        return outputs, tangents, (stats, layer_norm_forward(*inputs, *options)[2])


def assert_matches_forward_mode(case, dots, backend):
    arguments = case.arguments(dtype=torch.float64)
    arguments.pop("dtype", None)

    def function(*tangent_inputs):
        outputs = case.op(**arguments | dict(zip(dots, tangent_inputs, strict=True)), backend="reference")
        return outputs if isinstance(outputs, tuple) else (outputs,)

    primals = tuple(arguments[name].detach() for name in dots)
    expected_outputs, expected_tangents = torch.func.jvp(
        function, primals, tuple(dot.double() for dot in dots.values())
    )
    outputs, tangents, (stats, forward_stats) = run_kernel(case, dots, backend)
    for output, tangent, expected_output, expected_tangent in zip(
        outputs, tangents, expected_outputs, expected_tangents, strict=True
    ):
        assert_close(output, expected_output, 1e-5, backend, "value")
        assert_close(tangent, expected_tangent, 1e-5, backend, "tangent")
        assert (tangent.dtype, tangent.stride()) == (output.dtype, output.stride())
    if stats.dtype == torch.float32:  # a layer norm may split its mean between two floats in any way
        stats, forward_stats = (torch.stack([s[..., 0] + s[..., 1], s[..., 2]]) for s in (stats, forward_stats))
    torch.testing.assert_close(stats, forward_stats, rtol=1e-5, atol=1e-6)
    return outputs, tangents


@cases.parametrize_ops(*cases.NORMS)
def test_matches_float64(compiled_backend, make):
    case = make()
    assert_matches_forward_mode(case, sample_tangents(case), compiled_backend)


@cases.parametrize_ops(*TANGENT_OPS)
def test_each_tangent_alone(compiled_backend, make):
    case = make(batch=2)
    for name in case.wrt:
        assert_matches_forward_mode(case, sample_tangents(case, [name]), compiled_backend)


@both_layouts
@pytest.mark.parametrize(
    ("batch", "sample", "groups"), [(2, (96, 4, 4), 8), (1, (6, 49, 50), 1), (2, (35, 3), 7), (2, (12,), 2)], ids=str
)
def test_group_norm_shapes(compiled_backend, batch, sample, groups, channels_last):
    case = set_layout(cases.group_norm_silu(batch, sample, groups), channels_last)
    (y,), _ = assert_matches_forward_mode(case, sample_tangents(case), compiled_backend)
    assert y.stride() == case.data["x"].stride()


@pytest.mark.large
@pytest.mark.heavy
@both_layouts
def test_group_norm_at_a_real_size(compiled_backend, channels_last):
    case = set_layout(cases.group_norm_silu(4, (128, 32, 32), 32), channels_last)
    assert_matches_forward_mode(case, sample_tangents(case), compiled_backend)


@pytest.mark.parametrize("sample", [(1, 7), (70, 48), (3, 1152)], ids=str)
def test_layer_norm_shapes(compiled_backend, sample):
    case = cases.gated_layer_norm_modulate(2, sample)
    assert_matches_forward_mode(case, sample_tangents(case), compiled_backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_tangents_are_rounded_once(compiled_backend, dtype):
    gated = cases.gated_layer_norm_modulate()
    for case in (
        set_layout(cases.group_norm_silu(), True).map_data(lambda x: x.to(dtype)),
        cases.layer_norm_modulate().map_data(lambda x: x.to(dtype)),
        gated.with_data(branch=gated.data["branch"].to(dtype)).with_options(dtype=dtype),
    ):
        _, tangents = assert_matches_forward_mode(case, sample_tangents(case), compiled_backend)
        assert tangents[-1].dtype == dtype


@cases.parametrize_ops(*TANGENT_OPS)
def test_tangents_with_other_strides_and_dtypes(compiled_backend, make):
    case = make()
    dots = {name: torch.cat([dot, dot], -1).half().chunk(2, -1)[1] for name, dot in sample_tangents(case).items()}
    assert_matches_forward_mode(case, dots | {"x": dots["x"].double().mT.contiguous().mT}, compiled_backend)


@pytest.mark.parametrize("far", ["x", "its tangent"])
@cases.parametrize_ops(cases.group_norm_silu, cases.layer_norm_modulate)
def test_accurate_with_large_mean(compiled_backend, make, far):
    case = make(2, (12, 200))
    dots = sample_tangents(case)
    if far == "x":
        assert_matches_forward_mode(case.map_data(lambda x: x + 1e4), dots, compiled_backend)
    else:
        assert_matches_forward_mode(case, dots | {"x": dots["x"] + 1e4}, compiled_backend)


@cases.parametrize_ops(*TANGENT_OPS)
def test_deterministic_and_nan_tangent_is_isolated(compiled_backend, make):
    case = make()
    dots = sample_tangents(case)
    clean_outputs, clean_tangents, _ = run_kernel(case, dots, compiled_backend)
    dots["x"].view(-1)[1] = torch.nan
    outputs, tangents, _ = run_kernel(case, dots, compiled_backend)
    assert torch.equal(outputs[-1], clean_outputs[-1])
    assert tangents[-1][0].isnan().any()
    assert torch.equal(tangents[-1][1:], clean_tangents[-1][1:])


@cases.parametrize_ops(*TANGENT_OPS)
def test_rejects_tangent_with_wrong_shape(compiled_backend, make):
    case = make()
    with pytest.raises(RuntimeError, match="needs shape"):
        run_kernel(case, {"scale": torch.ones(1, 2)}, compiled_backend)


@pytest.mark.traced
@cases.parametrize_ops(*TANGENT_OPS)
def test_compiles_and_passes_opcheck(make):
    case = set_layout(make(), make is cases.group_norm_silu)
    dots = sample_tangents(case, ["x", "scale"])
    compiled = run_kernel(case, dots, CPU, lambda op: torch.compile(op, fullgraph=True, backend="aot_eager"))
    with OpCallRecorder() as recorder:
        torch.testing.assert_close(compiled, run_kernel(case, dots, CPU), rtol=0, atol=0)
    op, arguments = recorder.calls[0]
    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
