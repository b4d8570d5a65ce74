import copy
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffperf
from diffperf import Trainer
from diffperf.objectives import EDM, IMM, TD
from diffperf.optim import Muon
from diffperf.runtime.checkpoint import read_metadata
from tests.training.own_networks import MLP, POINTS, make_stateful_network


def muon(network):
    matrices, others = ([p for p in network.parameters() if (p.ndim == 2) == flat] for flat in (True, False))
    return {"optimizer": [torch.optim.Muon(matrices), torch.optim.AdamW(others)], "warmup_steps": 5}


SETTINGS = {
    "plain": lambda network: {},
    "everything": lambda network: {
        "optimizer": "radam",
        "precision": "fp16",
        "accumulate": 2,
        "clip_grad_norm": 0.1,
        "lr_schedule": "cosine",
        "decay_steps": 6,
    },
    "muon": muon,
    "momentum": lambda network: {"optimizer": torch.optim.SGD(network.parameters(), torch.tensor(0.01), 0.9)},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("objective", "times"), [(IMM(k=4), 2), (TD(), 1)])
def test_a_new_trainer_continues_bit_for_bit(objective, times, settings, path):
    def build(seed):
        torch.manual_seed(seed)
        network = make_stateful_network(times)
        return Trainer(network, objective, **SETTINGS[settings](network))

    first, second = build(1), build(2)
    for _ in range(4):
        first.step(POINTS)
    first.save(str(path))
    second.load(str(path))
    for _ in range(4):
        assert first.step(POINTS) == second.step(POINTS)
    assert second.steps == 8 and second.update.applied >= 4
    assert_close(second.update.state_dict(), first.update.state_dict(), rtol=0, atol=0)


def test_a_fused_optimizer_of_torchs_continues_on_channels_last_weights(make_network, batch, path):
    def build():
        network = make_network(multipliers=(1,))
        return Trainer(network, EDM(), optimizer=torch.optim.Adam(network.parameters(), fused=True))

    first, second = build(), build()
    first.step(batch)
    first.save(path)
    second.load(path)
    for trainer in (first, second):
        trainer.step(batch)
    assert_close(second.update.state_dict(), first.update.state_dict(), rtol=0, atol=0)


def make_sgd_trainer(network, objective, kind=torch.optim.SGD):
    return Trainer(network, objective, optimizer=kind(network.parameters()))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_sgd_trainer(MLP(), IMM(schedule="cosine")), "schedule fm, but this trainer has cosine"),
        (lambda: make_sgd_trainer(MLP(), IMM(sigma_data=1.0)), "sigma_data 0.5"),
        (lambda: make_sgd_trainer(MLP(), EDM()), "prediction jump"),
        (
            lambda: make_sgd_trainer(MLP(size=4), IMM()),
            r"layers.0.weight: the checkpoint has \(16, 5\), the model expects \(16, 6\)",
        ),
        (lambda: make_sgd_trainer(MLP(), IMM(), torch.optim.Adam), "other classes"),
        (lambda: Trainer(MLP(), IMM()), "with an optimizer of torch's"),
    ],
)
def test_a_state_that_does_not_fit_is_rejected_and_changes_nothing(build, message, path):
    make_sgd_trainer(MLP(), IMM()).save(path)
    trainer = build()
    before = copy.deepcopy(trainer.update.state_dict())
    with pytest.raises(ValueError, match=message):
        trainer.load(path)
    assert_close(trainer.update.state_dict(), before, rtol=0, atol=0)


def test_the_second_time_is_the_networks_and_travels_with_its_weights(make_network, path):
    Trainer(make_network(second_time="stride"), IMM()).save(path, {"note": "mine"})
    metadata = read_metadata(path)
    assert json.loads(metadata["trainer"])["meaning"]["second_time"] == "stride" and metadata["note"] == "mine"
    with pytest.raises(ValueError, match="second_time stride"):
        Trainer(make_network(second_time="identity"), IMM()).load(path)


@pytest.mark.parametrize(("before", "after", "scale"), [("fp16", "fp32", 1), ("fp32", "fp16", 2**16)])
def test_precision_and_learning_rate_may_change(before, after, scale, path):
    Trainer(MLP(), IMM(), precision=before).save(path)
    trainer = Trainer(MLP(), IMM(), precision=after, lr=0.25)
    trainer.load(path)
    assert trainer.update.loss_scale == scale
    trainer.step(POINTS)
    assert trainer.update.lr == 0.25


def test_state_that_needs_a_pickle_is_named(path):
    class Stateful(nn.Identity):
        def get_extra_state(self):
            return object()

    with pytest.raises(TypeError, match=r"layers\.1\._extra_state.* pickle"):
        Trainer(MLP(Stateful()), IMM()).save(path)


@pytest.mark.parametrize(("name", "objective", "times"), [("imm", IMM(), 2), ("td", TD(), 1)])
def test_a_file_of_version_1_continues_with_the_recipe_and_its_normalization(name, objective, times, path):
    released = Path(__file__).parent / "released"
    expected, source = (
        json.loads((released / "trainers-continued.json").read_text())[name],
        released / f"trainer-{name}.safetensors",
    )
    for loss in expected["losses"]:  # Also through files of the present version.
        trainer = Trainer(MLP(nn.Linear(16, 16), times=times), objective)
        trainer.load(source)
        assert trainer.step(3 * POINTS + 2).item() == pytest.approx(loss, rel=1e-5)
        trainer.save(source := path)
    assert trainer.sample(POINTS[:2], 2).flatten().tolist() == pytest.approx(expected["sample"], rel=1e-4)
    with pytest.raises(ValueError, match="optimizer adam, but this trainer has muon"):
        Trainer(MLP(nn.Linear(16, 16), times=times), objective, optimizer="muon").load(path)


def test_a_subclass_of_an_objective_continues_with_its_own_defaults(path):
    class Own(IMM):
        pass

    first, second = Trainer(MLP(), Own()), Trainer(MLP(), Own())
    first.save(path)
    second.load(path)
    assert first.step(POINTS) == second.step(POINTS)


def test_a_conversion_of_a_normalized_model_continues(path):
    class Timed(MLP):
        def __init__(self):
            super().__init__(times=1)
            self.time = nn.Linear(1, 1)

        def forward(self, x, t):
            return super().forward(x, self.time(t[:, None])[:, 0])

    source, data = Trainer(Timed(), EDM()), 400 + 30 * POINTS
    source.step(data)
    networks = [diffperf.convert(source.average, "edm", IMM(), time_embedding="time") for _ in range(2)]
    first, second = (Trainer(network, network.objective) for network in networks)
    first.step(data)
    first.save(path)
    second.load(path)
    assert second.units.mean.min() > 300 and first.step(data) == second.step(data)


@pytest.mark.parametrize("name", ["muon", "radam", "own"])
def test_a_file_of_version_2_continues_as_that_version_did(name, path):
    released = Path(__file__).parent / "released"
    expected = json.loads((released / "trainers-v2-continued.json").read_text())[name]
    source = released / f"trainer-v2-{name}.safetensors"
    for loss in expected["losses"]:  # Also through files of the present version.
        network = MLP(nn.Linear(16, 16), times=1 if name == "radam" else 2)
        trainer = Trainer(
            network, TD() if name == "radam" else IMM(), optimizer=Muon(network) if name == "own" else None
        )
        trainer.load(source)
        assert trainer.step(3 * POINTS + 2).item() == pytest.approx(loss, rel=1e-5)
        trainer.save(source := path)
    assert trainer.sample(POINTS[:2], 2).flatten().tolist() == pytest.approx(expected["sample"], rel=1e-5)


def test_muon_keeps_the_hidden_weights_of_the_checkpoint(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("diffperf.training.optimizers.hidden_weights", lambda network: ["layers.0.weight"])
        first = Trainer(MLP(nn.Linear(16, 16)), IMM())
    first.step(POINTS)
    first.save(path)
    second = Trainer(MLP(nn.Linear(16, 16)), IMM())
    second.load(path)
    for trainer in (first, second):
        trainer.step(POINTS)
    assert_close(second.update.state_dict(), first.update.state_dict(), rtol=0, atol=0)
