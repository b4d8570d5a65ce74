"""LoRA: what trains, what is shared, and merging."""

import copy

import peft
import pytest
import torch
from torch.testing import assert_close

import diffperf
from diffperf.conversion.stock_weights import iterate_stock_weights
from diffperf.networks import UNet
from diffperf.objectives import IMM
from tests.conversion.models import build_model, build_scheduler, make_times, perturb_weights


def build_our_unet():
    return perturb_weights(UNet((1, 4, 4), channels=4, multipliers=(1, 2), blocks=1)), torch.randn(4, 1, 4, 4), {}


@pytest.mark.parametrize("name", ["ours", "text", "dit", "flux"])
def test_adapters_start_at_zero_get_gradients_and_merge(name):
    (model, x, conditions), source = (
        (build_our_unet(), "edm") if name == "ours" else (build_model(name), build_scheduler(name))
    )
    before = copy.deepcopy(model.state_dict())
    network = diffperf.convert(model, source, IMM(), lora=2)
    expected = diffperf.convert(model, source, IMM())(x, *make_times(), **conditions)
    assert_close(network(x, *make_times(), **conditions), expected, rtol=1e-4, atol=1e-4)

    frozen = {p.data_ptr() for p in network.parameters() if not p.requires_grad}
    assert frozen == {p.data_ptr() for p in model.parameters()}
    output = perturb_weights(network)(x, *make_times(), **conditions)
    output.square().sum().backward()
    names_without_gradient = [name for name, p in network.named_parameters() if p.requires_grad and p.grad is None]
    assert names_without_gradient == []
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.requires_grad for p in model.parameters())

    merged = perturb_weights(diffperf.convert(model, source, IMM()))
    merged.stride.load_state_dict(network.stride.state_dict())
    merged.model.load_state_dict(dict(iterate_stock_weights(network.model)))
    assert_close(merged(x, *make_times(), **conditions), output, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["unet", "sd3"])
def test_frozen_base_stays_bfloat16_and_trainable_weights_are_float32(name):
    model, x, conditions = build_model(name)
    exact = diffperf.convert(model, build_scheduler(name), IMM())(x, *make_times(), **conditions)
    network = diffperf.convert(model.bfloat16(), build_scheduler(name), IMM(), lora=2)
    assert {(p.requires_grad, p.dtype) for p in network.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    assert (network(x, *make_times(), **conditions) - exact).norm() < 0.05 * exact.norm()
    assert {p.dtype for p in diffperf.convert(model, build_scheduler(name), IMM()).parameters()} == {torch.float32}


def test_lora_config_selects_the_target_modules():
    model, source = build_model("dit")[0], build_scheduler("dit")
    network = diffperf.convert(model, source, IMM(), lora=peft.LoraConfig(r=2, target_modules=["to_q"]))
    trained = [name for name, p in network.model.named_parameters() if p.requires_grad]
    assert len(trained) == 4 and all(".to_q.lora_" in name for name in trained)
    for lora, cause in ((0, "positive rank"), (peft.LoraConfig(init_lora_weights="pissa"), "init_lora_weights")):
        with pytest.raises(ValueError, match=cause):
            diffperf.convert(model, source, IMM(), lora=lora)
