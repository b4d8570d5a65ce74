import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import diffperf
from diffperf.objectives import shared_dropout
from tests.patching.models import (
    EDMPrecond,
    GuidedBlock,
    UNetBlock,
    assert_same,
    collect_report,
    compute_error,
    compute_results,
    count_fused_calls,
    create_patched_copy,
    perturb_parameters,
)

BLOCKS = {
    "EDM": UNetBlock,
    "EDM, adaptive": partial(UNetBlock, adaptive_scale=True, outputs=32),
    "EDM, down": partial(UNetBlock, heads=1, resample="down"),
    "EDM, up": partial(UNetBlock, heads=2, adaptive_scale=True, resample="up"),
    "guided": GuidedBlock,
    "guided, 1×1 skip": partial(GuidedBlock, outputs=32, use_checkpoint=True),
    "guided, 3×3 skip": partial(GuidedBlock, outputs=8, skip_size=3, scale_shift=True),
    "guided, down": partial(GuidedBlock, resample=nn.AvgPool2d(2), scale_shift=True),
    "guided, up": partial(GuidedBlock, outputs=32, resample=nn.Upsample(scale_factor=2)),
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_every_block_matches_float64_and_keeps_its_strides(name, backend):
    stock = perturb_parameters(BLOCKS[name](dropout=0.5)).eval()
    patched, exact = create_patched_copy(stock, backend), copy.deepcopy(stock).double()
    for layout, row_count in itertools.product((torch.contiguous_format, torch.channels_last), (3, 1)):
        x, emb = torch.randn(3, 16, 6, 10).contiguous(memory_format=layout), torch.randn(row_count, 6)
        assert (
            max(map(compute_error, compute_results(patched, x, emb), compute_results(exact, x.double(), emb.double())))
            < 1e-5
        )
        assert patched(x, emb).stride() == stock(x, emb).stride()
        assert collect_report(patched, x, emb)[0]["residual block"] == 1
    assert collect_report(patched.train(), x, emb)[0]["residual block"] == 1


def test_the_preconditioner_takes_the_calls_of_losses_and_samplers():
    stock = perturb_parameters(EDMPrecond())
    patched, x, sigma = copy.deepcopy(stock), torch.randn(3, 3, 8, 8), torch.tensor([0.002, 1.0, 80.0])
    assert diffperf.patch(patched, backend="cpu")[:3] == ["", "model", "model.down"]
    assert count_fused_calls(patched(x, sigma)) == 5
    assert_same(patched, stock, x, sigma.view(3, 1, 1, 1), torch.rand(3, 2), offset=0.3)
    assert_same(patched, stock, x.double(), torch.tensor(2.0, dtype=torch.float64), force_fp32=True)
    strides = [model.to(memory_format=torch.channels_last)(x, sigma).stride() for model in (patched, stock)]
    assert strides[0] == strides[1]


def test_a_gradient_still_reaches_sigma():
    stock = EDMPrecond()
    x, sigma = torch.randn(2, 3, 4, 4), torch.tensor([0.5, 2.0], requires_grad=True)
    actual, expected = (
        torch.autograd.grad(model(x, sigma).sum(), sigma)[0] for model in (create_patched_copy(stock), stock)
    )
    assert compute_error(actual, expected) < 1e-5


@pytest.mark.parametrize(("backend", "side", "expected_count"), [("cpu", 8, 2), ("auto", 8, 0), ("auto", 16, 2)])
def test_restoring_the_generator_shares_dropout_masks(backend, side, expected_count):
    """As in IMM: the target runs in float32 without gradients, and the student under autocast."""
    block = create_patched_copy(UNetBlock(dropout=0.5), backend)
    x, emb = torch.randn(4, 16, side, side), torch.randn(4, 6)
    with shared_dropout("cpu"), torch.no_grad():
        target = block(x, emb)
    with torch.autocast("cpu"):
        student = block(x, emb)
    assert count_fused_calls(student) == expected_count
    assert compute_error(student, target) < 0.02 and compute_error(block(x, emb), target) > 0.2


@pytest.mark.parametrize(
    ("batch_size", "dtype", "expected_count"),
    [(3, torch.float32, 0), (4, torch.float32, 2), (127, torch.bfloat16, 0), (128, torch.bfloat16, 2)],
)
def test_auto_fuses_only_large_inputs(batch_size, dtype, expected_count):
    block = create_patched_copy(UNetBlock(), "auto").to(dtype)
    output = block(torch.randn(batch_size, 16, 16, 16, dtype=dtype), torch.randn(1, 6, dtype=dtype))
    assert count_fused_calls(output) == expected_count


def test_float64_and_function_transforms_get_the_stock_forward():
    stock = perturb_parameters(UNetBlock())
    x, emb = torch.randn(2, 16, 4, 4), torch.randn(2, 6)
    tangents = [torch.func.jvp(model, (x, emb), (x, emb))[1] for model in (create_patched_copy(stock), stock)]
    assert torch.equal(*tangents)
    stock, x, emb = stock.double(), x.double(), emb.double()
    assert all(
        map(torch.equal, compute_results(create_patched_copy(stock, "auto"), x, emb), compute_results(stock, x, emb))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_on_a_gpu(dtype):
    stock = perturb_parameters(EDMPrecond()).cuda()
    args = torch.randn(4, 3, 16, 16, device="cuda"), torch.rand(4, device="cuda") + 0.5
    exact = compute_results(stock, *args)
    with torch.autocast("cuda", dtype):
        actual, expected = compute_results(create_patched_copy(stock, "triton"), *args), compute_results(stock, *args)
    assert count_fused_calls(actual[0]) == 5
    for a, b, reference in zip(actual, expected, exact, strict=True):
        assert a.dtype == b.dtype
        assert compute_error(a, reference) < 2 * compute_error(b, reference)


@pytest.mark.parametrize(("backend", "batch", "fused"), [("auto", 1, 0), ("auto", 4, 3), ("cpu", 1, 3)])
def test_a_gradient_penalty_works_at_any_size(backend, batch, fused):
    def compute_penalty_gradients(model):
        (grad_x,) = torch.autograd.grad(model(x, emb).square().sum(), x, create_graph=True)
        return torch.cat(
            [grad.flatten() for grad in torch.autograd.grad(grad_x.square().sum(), [x, *model.parameters()])]
        )

    stock, x, emb = (
        perturb_parameters(UNetBlock(heads=1)),
        torch.randn(batch, 16, 16, 16, requires_grad=True),
        torch.randn(batch, 6),
    )
    patched = create_patched_copy(stock, backend)
    assert count_fused_calls(patched(x, emb)) == fused
    assert compute_error(compute_penalty_gradients(patched), compute_penalty_gradients(stock)) < 1e-5


def test_a_frozen_preconditioner_keeps_the_tangents_of_x_and_sigma():
    stock = perturb_parameters(EDMPrecond()).requires_grad_(False)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, torch.randn_like(x)) for x in (torch.randn(2, 3, 4, 4), torch.rand(2) + 0.5)]
        actual, expected = (
            forward_ad.unpack_dual(model(*duals)).tangent for model in (create_patched_copy(stock), stock)
        )
    assert compute_error(actual, expected) < 1e-5
