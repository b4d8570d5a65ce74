"""Stock layers whose fused paths have no forward derivative, in the modes of training and of validation."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from diffperf import jvp

PADDING = torch.arange(6) >= torch.tensor([6, 4, 3, 5])[:, None]


def build_encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


def call_lstm(layer, x):
    output, (hidden, cell) = layer(x)
    return torch.cat([output.flatten(), hidden.flatten(), cell.flatten()])


LAYERS = {
    "encoder layer": (build_encoder_layer, lambda layer, x: layer(x)),
    "padded encoder": (
        lambda: nn.TransformerEncoder(build_encoder_layer(), 2),
        lambda layer, x: layer(x, src_key_padding_mask=PADDING),
    ),
    "attention": (lambda: nn.MultiheadAttention(8, 2, batch_first=True), lambda layer, x: layer(x, x, x)[0]),
    "lstm": (lambda: nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True), call_lstm),
    "lstm without biases": (lambda: nn.LSTM(8, 5, bias=False), call_lstm),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LAYERS)
def test_the_tangent_matches_float64_differences_in_evaluation_mode(name, mode):
    build_layer, call_layer = LAYERS[name]
    layer, (x, direction) = build_layer().eval(), torch.randn(2, 4, 6, 8)
    exact = copy.deepcopy(layer).double()
    ahead, behind = (call_layer(exact, x.double() + step * direction.double()) for step in (1e-6, -1e-6))
    with mode():
        _, tangent = jvp(lambda x: call_layer(layer, x), (x.clone(),), (direction.clone(),))
    assert_close(tangent, ((ahead - behind) / 2e-6).float(), atol=1e-4, rtol=1e-4)
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.mkldnn.enabled


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_subclasses_still_detach_in_place(mode):
    tensor = TwoTensor(torch.ones(2), torch.ones(2)).requires_grad_() * 2
    with mode():
        assert tensor.detach_() is tensor
    assert tensor.requires_grad == (mode is torch.inference_mode)


@pytest.mark.slow
@pytest.mark.parametrize("detach_", [torch.detach_, lambda tensor: tensor.detach_()])
def test_an_in_place_detach_stops_the_tangent_in_compiled_code(detach_):
    def add_detached(x):
        doubled = 2 * x
        detach_(doubled)
        return doubled + x

    compiled = torch.compile(add_detached, backend="aot_eager")
    assert jvp(compiled, (torch.ones(1),), (torch.ones(1),))[1] == 1
