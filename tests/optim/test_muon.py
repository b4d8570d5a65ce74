"""`diffperf.optim`: which weights Muon takes, and the optimiser in users' own loops."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import diffperf
from diffperf.networks import DiT, UNet
from diffperf.objectives import EDM
from diffperf.optim import Muon, hidden_weights
from diffperf.reference.muon import compute_reference_step


def list_adam_matrices(network):
    hidden = hidden_weights(network)
    return {name for name, p in network.named_parameters() if p.ndim > 1 and p.requires_grad and name not in hidden}


def test_our_networks_are_split_exactly_however_narrow_or_wrapped():
    unet = UNet((5, 8, 8), channels=4, multipliers=(1, 1, 1), blocks=1, variant="ncsn++", classes=3, augment_labels=9)
    layers = ("stem", "head.conv", "pyramid.0.conv", "conditioning.augment")
    expected = {"conditioning.label.table", *(f"{layer}.weight" for layer in layers)}
    assert list_adam_matrices(unet) == expected
    assert list_adam_matrices(nn.ModuleDict({"inner": unet})) == {f"inner.{name}" for name in expected}
    dit = DiT((4, 8, 8), width=16, depth=1, heads=2, classes=3, second_time="stride")
    assert list_adam_matrices(dit) == {"conditioning.label.table", "stem.linear.weight", "head.linear.weight"}


class ChannelNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, 8, 1, 1))


def test_the_rule_for_other_networks():
    hidden = {
        "linear": nn.Linear(8, 8),
        "transposed": nn.ConvTranspose2d(8, 8, 2),
        "grouped": nn.Conv2d(8, 8, 3, groups=2),
        "attention": nn.MultiheadAttention(8, 2, add_bias_kv=True),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    }
    others = {
        "classes": nn.Embedding(9, 8),
        "tied": nn.Linear(8, 9),
        "depthwise": nn.Conv2d(8, 8, 3, groups=8),
        "layer": nn.LayerNorm((8, 8)),
        "gain": ChannelNorm(),
        "pixels": nn.Conv2d(3, 8, 3),
        "conv_out": nn.Conv2d(8, 8, 3),
        "frozen": nn.Linear(8, 8).requires_grad_(False),
    }
    others["tied"].weight = others["classes"].weight
    network = nn.ModuleDict({"first": nn.Linear(8, 8), **hidden, **others, "last": nn.Linear(8, 8)})
    network.positions = nn.Parameter(torch.zeros(16, 8))
    assert hidden_weights(network) == [
        *("linear.weight", "transposed.weight", "grouped.weight", "attention.in_proj_weight"),
        *("attention.out_proj.weight", "normed.parametrizations.weight.original1"),
    ]


def test_a_lazy_network_is_rejected():
    with pytest.raises(ValueError, match="no shape yet"):
        hidden_weights(nn.Sequential(nn.LazyLinear(8)))


class Adapted(nn.Module):
    """Named as peft names them."""

    def __init__(self):
        super().__init__()
        self.base_layer = nn.Linear(8, 8).requires_grad_(False)
        self.lora_A = nn.ModuleDict({"default": nn.Linear(8, 2, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(2, 8, bias=False)})


def test_an_adapter_goes_where_its_layer_would():
    network = nn.Sequential(Adapted(), Adapted(), nn.Linear(8, 8).requires_grad_(False))
    assert hidden_weights(network) == ["1.lora_A.default.weight", "1.lora_B.default.weight"]


@pytest.mark.slow
def test_a_diffusers_unet():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet = pytest.importorskip("diffusers").UNet2DModel(8, 8, 8, num_class_embeds=10, **blocks)
    assert list_adam_matrices(unet) == {"conv_in.weight", "conv_out.weight", "class_embedding.weight"}


def make_network(layout=torch.contiguous_format):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.SiLU(), nn.Conv2d(8, 16, 1), nn.Conv2d(16, 3, 3)]
    return nn.Sequential(*layers).to(memory_format=layout)


def compute_loss(network, step=0):
    return network(torch.randn(8, 3, 10, 10, generator=torch.Generator().manual_seed(step))).square().mean()


def train(network, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        compute_loss(network, step).backward()
        optimizer.step()
    return network.state_dict()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_it_is_muon_and_adamw_under_a_scheduler(layout):
    network, clone = make_network(layout), make_network().double()
    optimizer = Muon(network, 0.02, weight_decay=0.1, adam_lr_ratio=0.5, momentum=0.9)
    momenta = {name: torch.zeros_like(clone.get_parameter(name)) for name in ("1.weight", "3.weight")}
    adam = torch.optim.AdamW([p for name, p in clone.named_parameters() if name not in momenta], 0.01, weight_decay=0.1)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, adam)]
    for step in range(3):
        for ours, reference in zip(network.parameters(), clone.parameters(), strict=True):
            ours.grad = torch.randn(ours.shape)  # contiguous, whatever the parameter is
            reference.grad = ours.grad.double()
        optimizer.step()
        adam.step()
        for name, momentum in momenta.items():
            weight = clone.get_parameter(name)
            weight.data, momenta[name] = compute_reference_step(
                weight.data, weight.grad, momentum, 0.02 * 0.5**step, 0.9, 0.1
            )
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(network.state_dict(), clone.state_dict(), check_dtype=False, rtol=0, atol=1e-6)


def test_parameters_names_and_groups():
    network = make_network()
    flags = Muon(network).param_groups[0]["muon"]
    assert flags == [False, False, True, False, True, False, False, False]
    for params in (network.parameters(), network.named_parameters()):
        assert Muon(params).param_groups[0]["muon"] == flags
    optimizer = Muon([{"params": network[:2].parameters()}, {"params": network[2:].parameters(), "lr": 0.1}])
    assert [group["muon"] for group in optimizer.param_groups] == [flags[:4], flags[4:]]
    optimizer.add_param_group({"params": nn.Linear(8, 8).weight, "muon": True})
    assert optimizer.param_groups[-1]["muon"] == [True]
    with pytest.raises(ValueError, match=r"shape \(8,\)"):
        optimizer.add_param_group({"params": nn.Linear(8, 8).bias, "muon": True})
    assert len(optimizer.param_groups) == 3
    named = nn.ModuleDict({"a": nn.Linear(8, 8), "label_emb": nn.Embedding(9, 8), "b": nn.Linear(8, 8)})
    assert not any(Muon(named.named_parameters()).param_groups[0]["muon"])


@pytest.mark.parametrize("settings", [{"lr": -1}, {"momentum": 1}, {"betas": (0.9, 1)}, {"backend": "gpu"}], ids=str)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Muon(make_network(), **settings)


def test_a_saved_or_copied_optimizer_goes_on_exactly():
    network = make_network(torch.channels_last)
    optimizer, file = Muon(network), io.BytesIO()
    train(network, optimizer, range(2))
    state = copy.deepcopy(optimizer.state_dict())
    for values in state["state"].values():  # as safetensors would store them
        values.update({key: value.contiguous() for key, value in values.items()})
    torch.save([network.state_dict(), state], file)
    copied = copy.deepcopy((network, optimizer))
    expected = copy.deepcopy(train(network, optimizer, range(2, 4)))
    torch.testing.assert_close(train(*copied, range(2, 4)), expected, rtol=0, atol=0)
    for owner, saved in zip((network, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        owner.load_state_dict(saved)
    torch.testing.assert_close(train(network, optimizer, range(2, 4)), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="not from diffperf's Muon"):
        optimizer.load_state_dict(torch.optim.Adam(network.parameters()).state_dict())


def test_it_follows_weights_that_are_moved_frozen_or_unfrozen():
    network = make_network()
    network[3].requires_grad_(False)
    optimizer = Muon(network, weight_decay=0.1)

    def moved():
        before = copy.deepcopy(network.state_dict())
        after = train(network, optimizer, [0])
        return [layer for layer in "0134" if not torch.equal(before[f"{layer}.weight"], after[f"{layer}.weight"])]

    assert moved() == ["0", "1", "4"]
    network.requires_grad_(True).to(memory_format=torch.channels_last)
    assert moved() == ["0", "1", "3", "4"]
    assert "momentum_buffer" in optimizer.state[network[3].weight]
    network[:2].requires_grad_(False)
    assert moved() == ["3", "4"]


def test_a_closure_and_a_grad_scaler():
    plain, scaled = make_network(), make_network()

    def closure():
        loss = compute_loss(plain)
        loss.backward()
        return loss

    assert Muon(plain, torch.tensor(0.01)).step(closure) == compute_loss(scaled)
    optimizer, scaler = Muon(scaled, 0.01), torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1):  # the first step is skipped
        optimizer.zero_grad()
        scaler.scale(compute_loss(scaled) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict())


def test_a_trainer_resumes_with_it(tmp_path):
    def make_trainer():
        torch.manual_seed(0)
        network = UNet((1, 4, 4), channels=8, multipliers=(1,), blocks=1)
        return diffperf.Trainer(network, EDM(), optimizer=Muon(network))

    first, second, x0 = make_trainer(), make_trainer(), torch.randn(4, 1, 4, 4)
    first.step(x0)
    first.save(tmp_path / "trainer.safetensors")
    second.load(tmp_path / "trainer.safetensors")
    for trainer in (first, second):
        trainer.step(x0)
    torch.testing.assert_close(second.network.state_dict(), first.network.state_dict(), rtol=0, atol=0)


def test_the_examples_of_its_page_run():
    page, names = (Path(__file__).parents[2] / "docs" / "muon.md").read_text(encoding="utf-8"), {}
    torch.manual_seed(0)
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["loss"] < 0.1


def make_hidden_weight(**options):
    weight = nn.Parameter(torch.zeros(16, 16))
    return weight, Muon([{"params": [weight], "muon": True}], **options)


def test_one_cycle_lr_cycles_the_momentum_and_not_adams_betas():
    (weight, optimizer), expected = make_hidden_weight(), (torch.zeros(16, 16), torch.zeros(16, 16))
    scheduler, group = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, 10), optimizer.param_groups[0]
    momenta = []
    for _ in range(5):
        weight.grad = torch.randn(16, 16)
        momenta.append(group["momentum"])
        expected = compute_reference_step(expected[0], weight.grad, expected[1], group["lr"], group["momentum"])
        optimizer.step()
        scheduler.step()
    assert (momenta[0], momenta[2]) == pytest.approx((0.95, 0.85)) and group["betas"] == (0.9, 0.999)
    torch.testing.assert_close(weight.detach().double(), expected[0], rtol=0, atol=2e-5)


@pytest.mark.parametrize("in_group", [False, True])
def test_maximize_equals_minimizing_the_negated_loss(in_group):
    maximized, minimized = make_network(), make_network()
    if in_group:
        maximizer = Muon([{"params": maximized.parameters(), "maximize": True}], weight_decay=0.1)
    else:
        maximizer = Muon(maximized, maximize=True, weight_decay=0.1)
    compute_loss(maximized).backward()
    compute_loss(minimized).neg().backward()
    maximizer.step()
    Muon(minimized, weight_decay=0.1).step()
    torch.testing.assert_close(maximized.state_dict(), minimized.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_proj_out_is_hidden_only_inside_numbered_blocks(prefix):
    names = "first", "blocks.0.proj_out", "proj_out", "last"
    parameters = [(f"{prefix}{name}.weight", nn.Parameter(torch.zeros(8, 8))) for name in names]
    assert Muon(parameters).param_groups[0]["muon"] == [False, True, False, False]


def test_parameters_of_several_dtypes_are_updated_like_torchs_adamw():
    ours = [nn.Parameter(torch.randn(5, dtype=dtype)) for dtype in (torch.float32, torch.float64, torch.float32)]
    expected = copy.deepcopy(ours)
    for parameters, optimizer in (
        (ours, Muon(ours, 0.1)),
        (expected, torch.optim.AdamW(expected, 0.1, weight_decay=0)),
    ):
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = parameter.detach().sin()
            optimizer.step()
    torch.testing.assert_close(ours, expected)
