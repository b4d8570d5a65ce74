"""Convolutions outside the known blocks are replaced, and the rest of a forward pass is unaffected."""

import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from diffperf.ops import conv as convolution
from diffperf.patching import report
from diffperf.patching.reporting import LAYER_NORM_REASON
from tests.patching.models import (
    ContiguousOnly,
    Lambda,
    assert_same,
    collect_report,
    compute_error,
    compute_results,
    count_fused_calls,
    create_patched_copy,
    create_small_dit,
)


def average_pixels(x):
    return x.mean((2, 3), keepdim=True)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.conv(F.silu(m.norm(x))), "3×3 convolution"),
        (lambda m, x: F.conv2d(input=x, weight=m.conv.weight, padding="same"), "3×3 convolution"),
        (lambda m, x: F.conv2d(m.last(x), m.conv.weight), "1×1 convolution"),
    ],
)
def test_a_convolution_keeps_its_result_and_is_reported(function, expected):
    stock, x = Lambda(function), torch.randn(2, 8, 4, 6)
    patched = create_patched_copy(stock)
    assert_same(patched, stock, x)
    assert collect_report(patched, x)[0] == {expected: 1}


@pytest.mark.parametrize("freed", ["image", "weight"])
def test_a_freed_storage_is_an_error(freed):
    model, x = create_patched_copy(Lambda(lambda m, x: m.conv(x))).requires_grad_(False), torch.randn(2, 8, 4, 4)
    (x if freed == "image" else model.conv.weight).untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="own their memory"):
        model(x)


def write_through_view(m, h, other):
    h = m.conv(h)
    h.flatten(1)[:, ::3] *= 2
    return h


STEPS = [
    lambda m, h, other: m.conv(h),
    lambda m, h, other: m.last(h),
    lambda m, h, other: m.norm(h),
    lambda m, h, other: F.silu(h),
    lambda m, h, other: F.mish(h),
    lambda m, h, other: h * (1 + average_pixels(other)),
    lambda m, h, other: h + average_pixels(other),
    lambda m, h, other: other + h,
    lambda m, h, other: h.lerp(other, 0.3),
    lambda m, h, other: m.conv(h).add_(other).clip_(-2, 2),
    lambda m, h, other: torch.cat([h, other], 1)[:, 4:12],
    lambda m, h, other: h.contiguous().view(2, -1).roll(1, 1).view(h.shape),
    lambda m, h, other: h.contiguous(memory_format=torch.channels_last),
    lambda m, h, other: h.mT,
    lambda m, h, other: h.double().float(),
    lambda m, h, other: h + torch.randn_like(h),
    lambda m, h, other: F.avg_pool2d(m.conv(F.interpolate(h, scale_factor=2)), 2),
    lambda m, h, other: h / (1 + torch.linalg.vector_norm(h, dim=1, keepdim=True)),
    lambda m, h, other: checkpoint(lambda h: m.conv(F.silu(m.norm(h))), h, use_reentrant=False),
    write_through_view,
]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_keeps_its_results_and_strides(seed):
    def run_program(m, x):
        choices, values = random.Random(seed), [m.conv(x)]
        for step in choices.choices(STEPS, k=10):
            values.append(step(m, values[-1], choices.choice(values)))
        m.strides = [value.stride() for value in values]
        return values[-1] + choices.choice(values)

    stock, x = Lambda(run_program), torch.randn(2, 8, 4, 4)
    found = []
    for model in (patched := create_patched_copy(stock), stock):
        torch.manual_seed(0)
        found.append(compute_results(model, x))
    assert max(compute_error(*pair) for pair in zip(*found, strict=True)) < 1e-4
    assert patched.strides == stock.strides
    assert found[0][0].stride() == found[1][0].stride()


def test_functions_hooks_and_stored_tensors_get_contiguous_images():
    def forward(m, x):
        m.stored = m.conv(x)
        h = m.conv(ContiguousOnly.apply(m.conv(m.stored)))
        h.register_hook(lambda grad: grad.view(-1).cumsum(0).view(grad.shape))
        return m.last(h)

    stock = Lambda(forward)
    patched = create_patched_copy(stock)
    assert_same(patched, stock, torch.randn(2, 8, 4, 4))
    assert patched.stored.is_contiguous()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_may_contain_a_patched_module(use_reentrant):
    def forward(m, x):
        h = m.norm(m.conv(x))
        return m.last(checkpoint(lambda h: m.tail(F.dropout(F.silu(h), 0.5)), h, use_reentrant=use_reentrant))

    stock, x, grads = Lambda(forward), torch.randn(2, 8, 4, 4), []
    stock.tail = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
    for model in (create_patched_copy(stock), stock):
        torch.manual_seed(0)
        model(x).square().sum().backward()
        grads.append(torch.cat([item.grad.flatten() for item in model.parameters() if item.grad is not None]))
    assert compute_error(*grads) < 1e-5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_match_without_gradients(mode):
    stock = Lambda(lambda m, x: m.last(F.silu(m.norm(m.conv(x)))))
    patched, x = create_patched_copy(stock), torch.randn(2, 8, 4, 4)
    with mode():
        assert compute_error(y := patched(x), stock(x)) < 1e-5
    assert y.is_contiguous()


def test_layer_norms_are_unchanged_and_reported():
    stock, x = create_small_dit(), torch.randn(2, 4, 8, 8)
    patched, inputs = create_patched_copy(stock), {"t": torch.rand(2), "labels": torch.tensor([0, 2])}
    assert all(map(torch.equal, compute_results(patched, x, **inputs), compute_results(stock, x, **inputs)))
    fused, left = collect_report(patched, x, **inputs)
    reasons = [row.reason for row in left if row.computation == "layer norm"]
    assert not fused and reasons and all("activation checkpointing" in reason for reason in reasons)


def test_the_mode_is_skipped_after_a_call_that_replaced_nothing():
    def forward(m, x):
        has_mode.append(torch._C._is_torch_function_mode_enabled())
        return F.conv2d(x, torch.randn(32, 16, 3, 3), padding=1)

    model, has_mode = create_patched_copy(Lambda(forward), "auto"), []
    inputs = [torch.randn(batch, 16, 16, 16, requires_grad=True) for batch in (14, 14, 15, 15)]
    counts = [count_fused_calls(model(x), "Conv") for x in inputs]
    assert (has_mode, counts) == ([True, False, True, True], [0, 0, 1, 1])


def test_the_report_gives_reasons():
    model = create_patched_copy(Lambda(lambda m, x: m.conv(F.silu(m.norm(m.last(x))))))
    model.last.stride = 2
    with report(model) as found:
        model(torch.randn(2, 8, 4, 4))
    assert str(found).splitlines() == [
        "fused    1 × 3×3 convolution (conv)",
        "left     1 × convolution (last): it has a stride, a dilation, groups or a padding that changes the size",
        "left     1 × group norm (norm): it is not part of a fused block",
        f"left     1 × layer norm (layer_norm): {LAYER_NORM_REASON}",
    ]
    _, left = collect_report(model.double(), torch.randn(2, 8, 4, 4).double())
    assert [row.layer for row in left if "float32" in row.reason] == ["last", "conv"]


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize("breaks", [False, True])
def test_compiled_models_keep_our_convolution(breaks):
    def forward(m, x):
        for _ in range(2):
            x = F.silu(m.norm(m.conv(x)))
            if breaks:
                torch._dynamo.graph_break()
        return x.view(2, -1)

    stock, x = Lambda(forward), torch.randn(2, 8, 4, 4)
    torch.compiler.reset()
    compiled = torch.compile(create_patched_copy(stock), backend="eager", fullgraph=not breaks)
    assert_same(compiled, stock, x)
    with mock.patch.object(convolution, "needs_direct_sum", return_value=False) as kernel_guard:
        compiled(x.requires_grad_())
    assert kernel_guard.call_count == 2
