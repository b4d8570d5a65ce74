"""Loading a checkpoint detects a network that has the same tensors and computes something else."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffperf
from diffperf import Trainer
from diffperf.objectives import IMM
from diffperf.runtime.checkpoint import read_metadata, read_training_metadata
from tests.training.own_networks import MLP, POINTS, Policy, make_policy_conditions


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def save_trained(network, path, x0=POINTS, **conditions):
    trainer = Trainer(network, IMM(), seed=0)
    for _ in range(2):
        trainer.step(x0, **conditions)
    trainer.save(path)
    return trainer


class Scaled(MLP):
    def __init__(self, activation=nn.Tanh, scale=1.0, frequency=1.0):
        super().__init__(nn.BatchNorm1d(16), activation())
        self.scale = scale
        self.register_buffer("frequency", torch.tensor(frequency), persistent=False)

    def forward(self, x, t, s):
        return super().forward(x, t, s * self.frequency) * self.scale


@pytest.mark.parametrize("change", [{"activation": nn.ReLU}, {"scale": 1.01}, {"frequency": 2.0}], ids=str)
def test_another_function_of_the_same_weights_is_rejected(change, path):
    save_trained(Scaled(), path)
    trainer = Trainer(Scaled(**change), IMM())
    before = copy.deepcopy(trainer.update.state_dict())
    for load in (trainer.load, lambda path: diffperf.load(path, Scaled(**change))):
        with pytest.raises(ValueError, match=r"computes something else.*relative error"):
            load(path)
    assert_close(trainer.update.state_dict(), before, rtol=0, atol=0)
    trainer.load(path, verify=False)
    assert trainer.steps == 2


def test_the_fingerprint_survives_a_save_without_a_step(path):
    save_trained(Scaled(), path)
    expected, trainer = read_training_metadata(path)["fingerprint"], Trainer(Scaled(), IMM())
    trainer.load(path)
    trainer.save(path)
    assert read_training_metadata(path)["fingerprint"] == expected is not None


def test_the_fingerprint_holds_no_user_data(path):
    class Annotated(Policy):
        def forward(self, x, t, s, *, captions, patient, weight, **conditions):
            return super().forward(x, t, s, **conditions)

    secrets = {"captions": ["top secret"] * 16, "patient": 987654321, "weight": diffperf.Shared(0.123456789)}
    save_trained(Annotated(), path, **make_policy_conditions(), **secrets)
    text = str(read_metadata(path))
    assert not any(secret in text for secret in ("top secret", "987654321", "0.123456789"))
    (first := read_training_metadata(path)["fingerprint"]).pop("values")
    save_trained(Annotated(), path, POINTS * 9, **make_policy_conditions(), **secrets | {"patient": 5})
    assert read_training_metadata(path)["fingerprint"]["inputs"] == first["inputs"]


def test_a_network_that_is_random_in_evaluation_mode_loads(path):
    class Noisy(MLP):
        def forward(self, x, t, s):
            return super().forward(x + 0.1 * torch.randn_like(x), t, s)

    save_trained(Noisy(), path)
    state = torch.manual_seed(1).get_state()
    network = Noisy()
    torch.set_rng_state(state)
    assert diffperf.load(path, network).step == 2 and torch.equal(torch.get_rng_state(), state)


def test_a_network_that_raises_on_synthetic_inputs_is_saved_with_a_warning(path):
    class Strict(MLP):
        def forward(self, x, t, s, mode):
            return super().forward(x, t, s) * {"fast": 1}[mode]

    with pytest.warns(UserWarning, match="will not check.*KeyError"):
        save_trained(Strict(), path, mode="fast")
    with warnings.catch_warnings(action="error"):
        assert diffperf.load(path, Strict()).step == 2


@pytest.mark.parametrize(
    ("prediction_type", "lora_alpha", "message"),
    [("epsilon", 16, "prediction_type"), ("v_prediction", 4, "lora_alpha")],
)
def test_another_conversion_is_rejected_by_name(prediction_type, lora_alpha, message, path):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    from tests.conversion.models import policy

    model, x0, conditions = policy()

    def convert(prediction_type, lora_alpha):
        scheduler, lora = (
            diffusers.DDPMScheduler(prediction_type=prediction_type),
            peft.LoraConfig(r=4, lora_alpha=lora_alpha),
        )
        return diffperf.convert(model, scheduler, IMM(), lora=lora, time_embedding="time")

    trainer = save_trained(convert("v_prediction", 16), path, x0, **conditions)
    loaded = diffperf.load(path, convert("v_prediction", 16))
    assert_close(loaded.sample(x0, **conditions), trainer.sample(x0, **conditions))
    other = convert(prediction_type, lora_alpha)
    for load in (Trainer(other, IMM()).load, lambda path: diffperf.load(path, other)):
        with pytest.raises(ValueError, match=message):
            load(path)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ddpm++", "dit"])
def test_a_fingerprint_from_a_gpu_holds_on_the_cpu(kind, make_network, batch, path):
    save_trained(make_network(kind, second_time="stride").cuda(), path, batch.cuda())
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert diffperf.load(path, make_network(kind, second_time="stride")).step == 2
    assert read_training_metadata(path)["fingerprint"]["tolerance"] < 1e-2
