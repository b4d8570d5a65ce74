"""A layer that is wrapped, hooked or reconfigured is called as a module."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from diffperf import jvp
from diffperf.networks.blocks import compile_blocks, has_foreign_layers

KINDS = ["ddpm++", "ncsn++", "dit"]
LAYER_TYPES = nn.Conv2d, nn.GroupNorm, nn.Linear
TIMES = torch.linspace(0.1, 0.9, 8)


def find_layers(network, types=LAYER_TYPES):
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, types)}


def compute_output_and_gradients(network, batch):
    output = network(batch, TIMES.to(batch.dtype), seed=torch.tensor(3))
    return output, torch.autograd.grad(output.square().mean(), list(network.parameters()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("types", [LAYER_TYPES, nn.Conv2d, nn.GroupNorm])
def test_hooks_fire_once_and_leave_the_float64_result(kind, types, make_network, batch):
    network = make_network(kind, **{} if kind == "dit" else {"dropout": 0.25})
    expected = compute_output_and_gradients(copy.deepcopy(network).double(), batch.double())
    layers, called_names = find_layers(network, types), []
    for name, layer in layers.items():
        layer.register_forward_hook(lambda *_, name=name: called_names.append(name))
    assert_close(compute_output_and_gradients(network, batch), expected, check_dtype=False, atol=2e-5, rtol=1e-4)
    assert sorted(called_names) == sorted(layers)


class Doubled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return 2 * self.layer(x)


def double_by_wrapper(network, name, layer):
    network.set_submodule(name, Doubled(layer))


def double_by_hook(network, name, layer):
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)


def double_by_instance_forward(network, name, layer):
    layer.forward = lambda x: 2 * type(layer).forward(layer, x)


def double_by_subclass(network, name, layer):
    base = type(layer)
    layer.__class__ = type("Subclass", (base,), {"forward": lambda self, x: 2 * base.forward(self, x)})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("double", [double_by_wrapper, double_by_hook, double_by_instance_forward, double_by_subclass])
def test_a_customised_layer_takes_effect(kind, double, make_network, batch):
    network, expected = make_network(kind).double(), make_network(kind).double()
    for name, layer in list(find_layers(network).items())[::3]:
        double(network, name, layer)
        for parameter in expected.get_submodule(name).parameters():
            parameter.detach().mul_(2)
    assert has_foreign_layers(network) and not has_foreign_layers(expected)
    assert_close(network(batch.double(), TIMES), expected(batch.double(), TIMES))


@pytest.mark.parametrize(
    "modify",
    [
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_reparametrised_weights_get_gradients_in_every_step(modify, make_network, batch):
    network = make_network("ncsn++")
    for layer in find_layers(network, (nn.Conv2d, nn.Linear)).values():
        modify(layer)
    for _ in range(2):
        network.zero_grad()
        network(batch, TIMES).square().mean().backward()
        assert all(parameter.grad.any() for parameter in network.parameters() if parameter.ndim > 1)


@pytest.mark.parametrize("kind", KINDS)
def test_every_peft_adapter_gets_a_gradient(kind, make_network, batch):
    peft, network = pytest.importorskip("peft"), make_network(kind)
    names = list(find_layers(network, (nn.Conv2d, nn.Linear)))
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=names), network)
    output, _ = jvp(lambda t: network(batch, t), (TIMES,), (torch.ones(8),))
    output.square().mean().backward()
    has_gradient = [bool(weight.grad.any()) for name, weight in network.named_parameters() if "lora_B" in name]
    assert has_gradient == [True] * len(names)


def test_circular_padding_makes_the_unet_shift_equivariant(make_network, batch):
    network = make_network().double()
    for name, layer in find_layers(network, nn.Conv2d).items():
        layer.padding_mode = "zeros" if name.endswith("shortcut") else "circular"
    assert_close(network(batch.double().roll(2, 3), TIMES), network(batch.double(), TIMES).roll(2, 3))


def test_a_layer_may_lose_its_bias(make_network, batch):
    network, expected = make_network("ncsn++").double(), make_network("ncsn++").double()
    for name, layer in find_layers(network, (nn.Conv2d, nn.Linear)).items():
        layer.bias = None
        expected.get_submodule(name).bias.detach().zero_()
    assert_close(network(batch.double(), TIMES), expected(batch.double(), TIMES))


def test_backward_hooks_and_global_hooks_fire(make_network, batch):
    network, called_layers = make_network("ncsn++"), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called_layers.add(module)):
        network(batch, TIMES)
    assert called_layers == {module for module in network.modules() if not isinstance(module, nn.ModuleList)}
    gradients = []
    network.head.conv.register_full_backward_hook(lambda module, inputs, outputs: gradients.extend(outputs))
    network(batch, TIMES).sum().backward()
    assert_close(gradients, [torch.ones_like(batch)])


@pytest.mark.slow
def test_a_hook_added_after_compilation_takes_effect(make_network, batch):
    network = make_network(multipliers=(1,))
    compile_blocks(network, backend="eager")
    before = network(batch, TIMES)
    double_by_hook(network, "head.conv", network.head.conv)
    assert_close(network(batch, TIMES), 2 * before)
