"""Inputs on which Winograd's rounding would be observable: masks, counting and edge filters, and outliers."""

import pytest
import torch
from diffusers.models.upsampling import Upsample2D
from torch import nn
from torch.nn import functional as F

import diffperf
from diffperf.ops import conv as convolution
from tests.patching.models import Lambda, assert_same, collect_report, create_patched_copy

SOBEL = torch.tensor([[0.125, 0, -0.125], [0.25, 0, -0.25], [0.125, 0, -0.125]])
FILTERS = {
    "ones": lambda: torch.ones(16, 16, 3, 3),
    "edges": lambda: SOBEL.repeat(16, 16, 1, 1),
    "integers": lambda: torch.randint(-999, 999, (16, 16, 3, 3)).float(),
    "one counting output": lambda: torch.cat([torch.zeros(15, 16, 3, 3), torch.full((1, 16, 3, 3), 0.5)]),
}
RUNNERS = {
    "patch": lambda model, x: create_patched_copy(model)(x),
    "patch, channels-last": lambda model, x: create_patched_copy(model)(
        x.contiguous(memory_format=torch.channels_last)
    ),
    "jvp": lambda model, x: diffperf.jvp(model, (x,), (torch.randn_like(x),))[0],
    "jvp's tangent": lambda model, x: diffperf.jvp(model, (torch.randn_like(x),), (x,))[1],
    "patch in jvp": lambda model, x: diffperf.jvp(create_patched_copy(model), (torch.randn_like(x),), (x,))[1],
}


def create_layer(upsamples=False):
    return Upsample2D(16, use_conv=True, bias=False) if upsamples else nn.Conv2d(16, 16, 3, padding=1, bias=False)


def fill_region(image, value=0.0):
    image[..., 3:10, 5:11] = value
    return image


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("kind", ["buffer", "frozen", "trainable", "made in forward"])
@pytest.mark.parametrize("name", FILTERS)
def test_a_handwritten_filter_gives_exact_results(name, kind, runner):
    model = Lambda(lambda m, x: F.conv2d(x, m.taps * 1 if kind == "made in forward" else m.taps, padding=1))
    if kind == "buffer":
        model.register_buffer("taps", FILTERS[name]())
    else:
        model.taps = nn.Parameter(FILTERS[name](), requires_grad=kind == "trainable")
    labels = fill_region(torch.ones(2, 16, 16, 16), 3.0)
    assert torch.equal(RUNNERS[runner](model, labels), model(labels))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("upsamples", [False, True])
@pytest.mark.parametrize("value", [0.0, 1e9, -1e9, float("nan")])
def test_a_learned_filter_does_not_spread_zeros_or_outliers(value, upsamples, runner):
    model = create_layer(upsamples)
    x = fill_region(torch.randn(2, 16, 16, 16), value)
    actual, expected = RUNNERS[runner](model, x), model(x)
    assert torch.equal(actual == 0, expected == 0) and torch.equal(actual.isnan(), expected.isnan())
    is_unreached = model(fill_region(torch.zeros_like(x), 1.0)) == 0
    torch.testing.assert_close(actual[is_unreached], expected[is_unreached])


@pytest.mark.parametrize("upsamples", [False, True])
def test_a_gradient_shows_the_receptive_field(upsamples):
    stock = nn.Sequential(create_layer(), create_layer(upsamples))
    x = torch.randn(2, 16, 16, 16, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(model(x)[..., 6, 6].sum(), [x, *model.parameters()])
        for model in (create_patched_copy(stock), stock)
    )
    assert torch.equal(actual[0] == 0, expected[0] == 0)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("stored_as", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_frozen_base_keeps_our_kernel(stored_as, monkeypatch):
    stock, x = Lambda(lambda m, x: m.base(x) + m.adapter(x)), torch.randn(2, 16, 16, 16)
    stock.base, stock.adapter = create_layer().to(stored_as).float().requires_grad_(False), create_layer()
    patched, decisions, needs_direct_sum = create_patched_copy(stock), [], convolution.needs_direct_sum
    monkeypatch.setattr(
        convolution, "needs_direct_sum", lambda *args: decisions.append(needs_direct_sum(*args)) or decisions[-1]
    )
    (patched(x.requires_grad_()) * x).sum().backward()
    assert decisions == [False] * 4


def test_the_report_names_a_fixed_filter():
    model = create_patched_copy(Lambda(lambda m, x: F.conv2d(x, torch.ones(8, 8, 3, 3), padding=1)))
    assert "repeated or integer taps" in collect_report(model, torch.randn(2, 8, 4, 4))[1][0].reason


@pytest.mark.slow
@pytest.mark.traced
def test_a_compiled_model_checks_its_input_at_each_call():
    stock, x = nn.Sequential(create_layer()), torch.randn(2, 16, 16, 16)
    compiled = torch.compile(create_patched_copy(stock), backend="aot_eager", fullgraph=True)
    assert_same(compiled, stock, x)
    assert torch.equal(compiled(fill_region(x).requires_grad_()) == 0, stock(x) == 0)
