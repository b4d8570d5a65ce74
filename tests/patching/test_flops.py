"""Torch's FLOP counter gives the stock count, whichever kernels run."""

from functools import partial

import pytest
import torch
from diffusers.models.upsampling import Upsample2D
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from diffperf import ops
from diffperf.networks import DiT, UNet
from tests.patching.models import EDMPrecond, Lambda, create_patched_copy, create_resnet_block, create_small_dit

BOX = torch.full((8, 1, 2, 2), 0.25)


def count_flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def count_flops_per_pass(model, x, *args, **kwargs):
    """Return the FLOPs of the forward pass, the backward pass, both, and the input's gradient alone."""

    def compute_loss():
        return model(x, *args, **kwargs).sum()

    x.requires_grad_()
    input_gradient = partial(torch.autograd.grad, compute_loss(), x)
    return (
        count_flops(compute_loss),
        count_flops(compute_loss().backward),
        count_flops(lambda: compute_loss().backward()),
        count_flops(input_gradient),
    )


def create_frozen_base():
    model = Lambda(lambda m, x: m.conv(x) + m.last(x))
    model.conv.requires_grad_(False)
    return model


MODELS = {
    "U-Net": (EDMPrecond, 3, [torch.ones(2)], {}),
    "DiT": (create_small_dit, 4, [torch.ones(2)], {"labels": torch.tensor([0, 2])}),
    "upsampling": (lambda: Upsample2D(8, use_conv=True), 8, [], {}),
    "residual block": (lambda: create_resnet_block(out_channels=32), 16, [torch.ones(2, 6)], {}),
    "box filter": (lambda: Lambda(lambda m, x: F.conv2d(m.conv(x), BOX, stride=2, groups=8)), 8, [], {}),
    "frozen base": (create_frozen_base, 8, [], {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_patched_model_has_the_stock_flop_count(name):
    create_model, channels, args, kwargs = MODELS[name]
    stock, x = create_model(), torch.randn(2, channels, 8, 8)
    assert count_flops_per_pass(create_patched_copy(stock), x, *args, **kwargs) == count_flops_per_pass(
        stock, x, *args, **kwargs
    )


@pytest.mark.parametrize(
    "create_model",
    [
        partial(UNet, channels=8, multipliers=(1, 2), blocks=1, attention=(4,)),
        partial(UNet, channels=8, multipliers=(1, 2), blocks=1, attention=(4,), variant="ncsn++"),
        partial(DiT, width=16, depth=1, heads=2),
    ],
    ids=["ddpm++", "ncsn++", "dit"],
)
def test_our_networks_have_the_reference_flop_count(create_model):
    x, t = torch.randn(2, 3, 8, 8), torch.rand(2)
    actual, plain = (
        count_flops_per_pass(create_model((3, 8, 8), second_time=None, backend=item), x, t)
        for item in ("cpu", "reference")
    )
    assert actual == plain


def test_conv3x3_has_the_flop_count_of_conv2d():
    x, weight = torch.randn(2, 8, 5, 6), torch.randn(4, 8, 3, 3, requires_grad=True)
    assert count_flops_per_pass(partial(ops.conv3x3, backend="cpu"), x, weight) == count_flops_per_pass(
        partial(F.conv2d, padding=1), x, weight
    )
