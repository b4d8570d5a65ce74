"""A patched model inside `diffperf.jvp`."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import diffperf
from tests.patching.models import EDMPrecond, compute_error, count_fused_calls, create_patched_copy, perturb_parameters
from tests.patching.test_diffusers import create_small_unet


def compute_jvp(jvp, function, model, *primals):
    output, tangent = jvp(function, primals, tuple(item.flip(0).cos() for item in primals))
    grads = torch.autograd.grad(output.square().sum(), list(model.parameters()), materialize_grads=True)
    return output, tangent, torch.cat([grad.flatten() for grad in grads])


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_network_stays_fused_and_agrees_with_torch(checkpoints):
    def run_patched(x, t):
        return checkpoint(patched, x, t, use_reentrant=False) if checkpoints else patched(x, t)

    stock, primals = perturb_parameters(EDMPrecond()), (torch.randn(2, 3, 8, 8), torch.rand(2) + 0.5)
    patched = create_patched_copy(stock)
    found = compute_jvp(diffperf.jvp, run_patched, patched, *primals)
    with sdpa_kernel(SDPBackend.MATH):
        expected = compute_jvp(torch.func.jvp, stock, stock, *primals)
    assert max(map(compute_error, found, expected)) < 1e-5
    assert count_fused_calls(found[0]) == 5


def test_the_blocks_of_diffusers_have_their_tangents():
    stock, x = perturb_parameters(create_small_unet()), torch.randn(2, 3, 8, 8)
    patched = create_patched_copy(stock)
    actual = compute_jvp(diffperf.jvp, lambda x: patched(x, 5).sample, patched, x)
    with sdpa_kernel(SDPBackend.MATH):
        expected = compute_jvp(torch.func.jvp, lambda x: stock(x, 5).sample, stock, x)
    assert max(map(compute_error, actual, expected)) < 1e-5
    assert count_fused_calls(actual[0]) == sum(isinstance(layer, torch.nn.GroupNorm) for layer in stock.modules()) - 1


def test_jvp_uses_the_dropout_masks_of_an_ordinary_pass():
    model, x, t = (
        create_patched_copy(perturb_parameters(EDMPrecond(dropout=0.5))),
        torch.randn(2, 3, 8, 8),
        torch.rand(2) + 0.5,
    )
    with torch.random.fork_rng(devices=[]):
        expected = model(x, t)
    assert compute_error(diffperf.jvp(model, (x, t), (x, t))[0], expected) < 1e-5
