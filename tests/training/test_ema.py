"""The EMA and TD's target are what the user's network computes with those weights, whatever else it holds."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn
from torch.testing import assert_close

from diffperf import Trainer, samplers
from diffperf.objectives import EDM, IMM, TD, MeanFlow
from tests.training.own_networks import MLP, POINTS, LoRA, flatten_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")
TIME = torch.linspace(-1, 1, 16)


class Merging(nn.Linear):
    def __init__(self, in_place=True):
        super().__init__(16, 16)
        self.requires_grad_(False)
        self.change, self.merged, self.in_place = nn.Parameter(torch.zeros(16, 16)), False, in_place

    def train(self, mode=True):
        if self.merged == mode:
            change, self.merged = (-1 if mode else 1) * self.change.data, not mode
            self.weight.data = self.weight.data.add_(change) if self.in_place else self.weight.data + change
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.change.T)


class CachedOnEval(nn.Linear):
    def train(self, mode=True):
        self.cache = None if mode else 2 * self.weight.detach()
        return super().train(mode)

    def forward(self, x):
        return x @ (2 * self.weight if self.training else self.cache)


class CachedOnFirstUse(nn.Linear):
    def forward(self, x):
        if not self.training and not hasattr(self, "cache"):
            self.cache = 2 * self.weight.detach()
        return x @ (2 * self.weight if self.training else self.cache)


class Closure(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(16, 16), nn.Dropout())
        self.parts = {"run": [lambda x: self.layer(x)]}

    def forward(self, x):
        return self.parts["run"][0](x)


LAYERS = {
    "merging": Merging,
    "merging out of place": partial(Merging, in_place=False),
    "cached on eval": partial(CachedOnEval, 16, 16),
    "cached on first use": partial(CachedOnFirstUse, 16, 16),
    "closure": Closure,
    "batch norm": partial(nn.BatchNorm1d, 16),
    "older weight norm": lambda: nn.utils.weight_norm(nn.Linear(16, 16)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)),
    "lora": lambda: LoRA(nn.Linear(16, 16), dropout=0.5),
}


def build(layer):
    torch.manual_seed(0)
    return MLP(LAYERS[layer](), times=1)


def train_with_layer(layer, between=lambda trainer: None):
    trainer = Trainer(build(layer), TD(sigma_data=1.0), lr=0.03, ema_ramp=None, ema_decay=0.7, target_decay=0.5, seed=0)
    for _ in range(4):
        trainer.step(POINTS)
        between(trainer)
    return trainer


def load_ema_manually(layer, trainer, group):
    network = build(layer)
    network.load_state_dict(trainer.network.state_dict() | trainer.update.averages[group].tensors)
    return network.eval()


@pytest.mark.parametrize("layer", LAYERS)
def test_the_ema_is_the_network_with_the_ema_weights(layer):
    trainer = train_with_layer(layer, lambda trainer: (trainer.sample(POINTS, 2), trainer.average(POINTS, TIME)))
    expected, average = load_ema_manually(layer, trainer, "average"), trainer.average
    assert type(average) is MLP and not average.training
    assert_close(average(POINTS, TIME), expected(POINTS, TIME))
    assert_close(trainer.sample(POINTS, 2), samplers.heun(expected, POINTS, 2, sigma_data=1.0))
    assert_close(samplers.heun(average, POINTS, 2), trainer.sample(POINTS, 2))
    (fresh := build(layer)).load_state_dict(average.state_dict())
    assert_close(fresh.eval()(POINTS, TIME), expected(POINTS, TIME))


@pytest.mark.parametrize("layer", LAYERS)
def test_tds_target_is_the_network_with_the_targets_weights(layer):
    trainer, calls = train_with_layer(layer), []
    expected = load_ema_manually(layer, trainer, "target")
    trainer.network.register_forward_hook(lambda module, inputs, output: calls.append((inputs, output)))
    trainer.step(POINTS)
    inputs, output = calls[0]
    assert_close(output, expected(*inputs))


@pytest.mark.parametrize("layer", LAYERS)
def test_using_the_ema_changes_no_bit_of_training(layer):
    def use(trainer):
        with torch.inference_mode():
            trainer.sample(POINTS, 2)
        trainer.average.eval()(POINTS, TIME)
        trainer.held_out_loss(POINTS)

    assert_close(
        train_with_layer(layer, use).update.state_dict(), train_with_layer(layer).update.state_dict(), rtol=0, atol=0
    )


def test_a_network_that_the_user_has_merged_samples_saves_and_trains_on(tmp_path):
    plain, merged = train_with_layer("merging"), train_with_layer("merging", lambda trainer: trainer.network.eval())
    rounding = {"rtol": 1e-4, "atol": 1e-4}  # Of the user's own merging.
    assert_close(merged.sample(POINTS, 2), plain.sample(POINTS, 2), **rounding)
    merged.save(tmp_path / "state")
    assert merged.network.layers[1].merged
    second = Trainer(build("merging"), TD(sigma_data=1.0))
    second.network.eval()
    second.load(tmp_path / "state")
    assert_close(second.sample(POINTS, 2), plain.sample(POINTS, 2), **rounding)


def test_frozen_weights_are_held_once_and_followed():
    trainer = train_with_layer("lora")
    base = trainer.network.layers[1].base
    assert trainer.average.layers[1].base.weight.data_ptr() == base.weight.data_ptr()
    base.weight.zero_()
    base.bias = nn.Parameter(torch.ones(16), requires_grad=False)
    trainer.step(POINTS)
    assert_close(trainer.average(POINTS, TIME), load_ema_manually("lora", trainer, "average")(POINTS, TIME))


def test_an_ema_that_is_kept_follows_the_training():
    trainer = train_with_layer("batch norm")
    kept = trainer.average
    trainer.step(POINTS)
    assert_close(kept(POINTS, TIME), load_ema_manually("batch norm", trainer, "average")(POINTS, TIME))


@pytest.mark.parametrize("layer", ["merging", "lora"])
def test_a_copy_of_the_ema_is_an_ordinary_module(layer):
    trainer = train_with_layer(layer)
    expected = trainer.average(POINTS, TIME)
    assert_close(torch.export.export(trainer.average, (POINTS, TIME)).module()(POINTS, TIME), expected)
    assert b"diffperf." not in pickle.dumps(trainer.average)
    snapshot, widened = copy.deepcopy(trainer.average), trainer.average.double()
    trainer.step(POINTS)
    assert_close(snapshot(POINTS, TIME), expected)
    assert_close(widened(POINTS.double(), TIME.double()).float(), expected)


def test_stock_savers_write_every_tensor_and_no_more(tmp_path):
    trainer = train_with_layer("lora")
    for network in (trainer.network, trainer.average):
        save_model(network, str(tmp_path / "file"))
        assert_close(load_file(tmp_path / "file"), dict(network.state_dict()))
        torch.save(network.layers[0].bias, file := io.BytesIO())
        assert file.tell() < 4096


def test_a_frozen_16_bit_base_samples_as_it_trains():
    network = MLP(LoRA(nn.Linear(16, 16).bfloat16()))
    trainer = Trainer(network, MeanFlow(), precision="bf16")
    trainer.step(POINTS)
    samples = trainer.sample(POINTS)
    assert samples.isfinite().all() and torch.equal(samplers.mean_velocity(trainer.average, POINTS), samples)


def test_both_passes_see_one_state_and_a_step_changes_it_once():
    class Counting(nn.BatchNorm1d):
        calls = 0

        def forward(self, x):
            seen.append((self.calls, self.running_mean.clone()))
            self.calls += 1
            return super().forward(x)

    seen, network = [], MLP(Counting(16))
    trainer = Trainer(network, IMM())
    for _ in range(2):
        trainer.step(POINTS)
    assert network.layers[1].num_batches_tracked == network.layers[1].calls == 2
    assert_close(seen[2], seen[3], rtol=0, atol=0)


def test_a_network_trains_in_training_mode_but_for_the_parts_that_the_user_has_set():
    network = MLP(nn.Dropout(), nn.BatchNorm1d(16).requires_grad_(False), nn.Dropout(), times=1).eval()
    trainer = Trainer(network, EDM())
    network.layers[3].eval()
    for _ in range(2):
        trainer.step(POINTS)
        assert [layer.training for layer in network.layers[1:4]] == [True, False, False]
        network.eval()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda network: network.layers.append(nn.Linear(3, 3)), "layers.3.weight was added"),
        (
            lambda network: setattr(network.layers[0], "bias", nn.Parameter(torch.ones(16))),
            "layers.0.bias was replaced",
        ),
    ],
)
def test_a_parameter_that_would_not_train_is_named(change, name):
    trainer = Trainer(MLP(), IMM())
    change(trainer.network)
    with pytest.raises(RuntimeError, match=name):
        trainer.step(POINTS)


def test_a_layer_without_parameters_may_be_added():
    early, late = MLP(), MLP()
    late.load_state_dict(early.state_dict())
    early.layers.append(nn.Tanh())
    trainers = [Trainer(network, IMM()) for network in (early, late)]
    late.layers.append(nn.Tanh())
    for trainer in trainers:
        trainer.step(POINTS)
    assert torch.equal(*(flatten_weights(trainer.average) for trainer in trainers))
