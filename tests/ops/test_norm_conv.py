"""The group norm and SiLU inside the convolution, against the separate ops in float64."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from diffperf import jvp, ops
from tests.ops import cases
from tests.ops.cases import Case, assert_matches_float64, compute_relative_error, run_case

pytestmark = pytest.mark.conv


def sample_image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def make_block_case(batch=2, channels=16, skip=0, outputs=16, sides=(8, 8), groups=4, *, shortcut=False, residual=None):
    inputs, data = channels + skip, {"x": sample_image(batch, channels, *sides)}
    if skip:
        data["skip"] = sample_image(batch, skip, *sides)
    if residual:
        data["residual"] = sample_image(batch, outputs, *residual)
    parameters = {"norm_weight": 1 + 0.3 * torch.randn(inputs), "norm_bias": torch.randn(inputs)}
    parameters |= {
        "add": torch.randn(batch, inputs),
        "weight": sample_image(outputs, inputs, 3, 3),
        "bias": torch.randn(outputs),
    }
    if shortcut:
        parameters["shortcut"] = sample_image(outputs, inputs, 1, 1)
    options = {"groups": groups, "dropout": 0.2, "seed": torch.tensor([7]), "scale": 0.7, "residual_scale": 0.4}
    return Case(ops.norm_conv, data, (*data, *parameters), parameters | options | {"passes_x": not residual})


def is_fused(outputs):
    return outputs[0].grad_fn.name() == "NormConvFunctionBackward"


def assert_fused_and_accurate(case, backend, **options):
    outputs, _ = assert_matches_float64(case, backend, **options)
    assert is_fused(outputs) == (backend.name == "cpu")


@pytest.mark.parametrize("sides", [(1, 1), (5, 1), (1, 9), (4, 4), (7, 10), (9, 41)], ids=str)
def test_spatial_sizes(backend, sides):
    assert_fused_and_accurate(make_block_case(sides=sides), backend)


@pytest.mark.parametrize("outputs", [3, 16, 40])
def test_group_spanning_x_and_skip(backend, outputs):
    assert_fused_and_accurate(make_block_case(3, 32, 16, outputs, (6, 7), groups=8, shortcut=True), backend)


@pytest.mark.parametrize("residual", [(6, 10), (3, 5)], ids=["whole", "repeated"])
def test_residual(backend, residual):
    assert_fused_and_accurate(make_block_case(sides=(6, 10), residual=residual), backend)


@pytest.mark.large
@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(8, 128, 64, 64, (32, 32), 32), (1, 272, 272, 32, (12, 12), 17)], ids=str)
def test_training_sizes(backend, shape):
    assert_fused_and_accurate(make_block_case(*shape, shortcut=True), backend)


def test_accurate_with_large_mean(backend):
    assert_fused_and_accurate(make_block_case().map_data(lambda x: x + 1000), backend)


@pytest.mark.parametrize(
    "wrt", [("x",), ("skip",), ("bias",), ("shortcut", "weight"), ("norm_weight", "add")], ids="+".join
)
def test_frozen_arguments(backend, wrt):
    assert_matches_float64(cases.replace(make_block_case(skip=16, shortcut=True), wrt=wrt), backend)


def test_strided_input_and_grad_output(backend):
    case = make_block_case(skip=16, shortcut=True)
    case = case.with_data(x=sample_image(2, 32, 8, 16)[:, 8:24, :, ::2], skip=case.data["skip"].contiguous())
    case = case.with_options(weight=case.others["weight"].contiguous())
    assert_fused_and_accurate(
        case, backend, grad_outputs=lambda outputs: [out.new_ones(()).expand_as(out) for out in outputs]
    )


@pytest.mark.parametrize(
    "case",
    [
        lambda: make_block_case(channels=24),
        lambda: make_block_case(skip=16),
        lambda: make_block_case().map_data(torch.Tensor.contiguous),
    ],
)
def test_unsupported_inputs_run_unfused(backend, case):
    assert not is_fused(assert_matches_float64(case(), backend)[0])


@pytest.mark.parametrize("batch", [1, 3, 8])
def test_result_is_invariant_to_thread_count_and_grad_mode(backend, batch):
    if backend.name != "cpu":
        pytest.skip("torch's own convolution")
    case = make_block_case(batch, 48, 16, 48, (20, 20), shortcut=True)
    cases.assert_thread_count_invariant(case, backend)
    outputs = case.call(backend)
    with torch.no_grad():
        torch.testing.assert_close(case.call(backend), outputs, atol=0, rtol=0)


def test_nan_is_isolated_to_its_sample(backend):
    case = make_block_case(3)
    (clean, _), (clean_grad, *_) = run_case(case, backend)
    case.data["x"][0, 1, 2, 3] = torch.nan
    (y, _), (grad, *_) = run_case(case, backend)
    assert y[0].isnan().all() and torch.equal(y[1:], clean[1:]) and torch.equal(grad[1:], clean_grad[1:])


def test_saves_no_activations():
    arguments, saved = make_block_case(skip=16, shortcut=True).arguments(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.detach(), lambda x: x):
        ops.norm_conv(**arguments)
    images = {each.data_ptr() for each in saved if each.shape[2:] == (8, 8)}
    assert images == {arguments["x"].data_ptr(), arguments["skip"].data_ptr()}


def test_saved_tensor_hook_may_upcast():
    case, grads = make_block_case(skip=16, shortcut=True), []
    for dtype in (torch.float32, torch.float64):
        arguments = case.arguments()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, dtype=dtype: x.to(dtype) if x.dtype == torch.float32 else x, lambda x: x
        ):
            outputs = ops.norm_conv(**arguments)
        grads.append(cases.compute_gradients(case, arguments, outputs))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("name", ["skip", "norm_weight", "add", "bias", "shortcut", "residual"])
def test_rejects_wrong_shape(name):
    arguments = make_block_case(skip=16, shortcut=True, residual=(8, 8)).arguments() | {"passes_x": True}
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        ops.norm_conv(**arguments | {name: arguments[name][:-1]})


def test_double_backward_jvp_and_flops_match_unfused_ops():
    case, found = make_block_case(skip=16, shortcut=True), {}
    direction = torch.randn_like(case.data["x"])
    for backend in ("cpu", "reference"):
        arguments = case.arguments() | {"backend": backend}
        x = arguments.pop("x")

        def call(x, arguments=arguments):
            return sum(ops.norm_conv(x, **arguments))

        (grad,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(grad, arguments["weight"], direction)
        with FlopCounterMode(display=False) as counter:
            call(x).sum().backward()
        found[backend] = second, jvp(call, (x,), (direction,))[1], torch.tensor(counter.get_total_flops())
    assert all(
        compute_relative_error(actual, expected.double()) < 1e-5
        for actual, expected in zip(*found.values(), strict=True)
    )


@pytest.mark.parametrize(
    "tangent_inputs", [("x", "skip"), ("skip",), ("add",), ("weight", "shortcut", "bias", "residual")]
)
def test_jvp_of_each_argument(tangent_inputs):
    case = make_block_case(skip=16, shortcut=True, residual=(4, 4)).with_options(passes_x=True)
    found, dots = [], [torch.randn_like(case.arguments()[name]) for name in tangent_inputs]
    for transform, dtype, backend in ((jvp, torch.float32, "cpu"), (torch.func.jvp, torch.float64, "reference")):
        arguments = case.arguments(dtype=dtype) | {"backend": backend}

        def call(*values, arguments=arguments):
            return sum(ops.norm_conv(**arguments | dict(zip(tangent_inputs, values, strict=True))))

        found.append(
            transform(call, tuple(map(arguments.get, tangent_inputs)), tuple(dot.to(dtype) for dot in dots))[1]
        )
    assert compute_relative_error(*found) < 1e-5


@pytest.mark.traced
@pytest.mark.parametrize("shortcut", [False, True])
def test_compiles_as_one_graph(shortcut):
    case = make_block_case(skip=16 * shortcut, shortcut=shortcut)
    results = []
    for op in (ops.norm_conv, torch.compile(ops.norm_conv, fullgraph=True, backend="aot_eager")):
        arguments = case.arguments()
        outputs = op(**arguments)
        results.append([*outputs, *cases.compute_gradients(case, arguments, outputs)])
    torch.testing.assert_close(*results, atol=0, rtol=0)
