"""Exported samplers, and a Trainer's checkpoint in diffperf.load."""

import subprocess
import sys

import diffusers
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffperf
from diffperf.exporting.sampler import Sampler
from diffperf.objectives import EDM, IMM, TD, Consistency, MeanFlow
from tests.conversion.models import STABLE, build_model, perturb_weights

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x, t, s=None, *, seen):
        return self.layers(torch.cat([x, t[:, None], seen["goal"]], 1))


def make_inputs(count):
    return torch.randn(count, 2), {"seen": {"goal": torch.randn(count, 2)}}


def train_network(objective, network=None):
    """Train on data that needs normalisation."""
    torch.manual_seed(0)
    trainer = diffperf.Trainer(network or Network(), objective, lr=0.02, ema_ramp=2.0)
    for _ in range(3):
        x, conditions = make_inputs(32)
        trainer.step(5 * x + 20, **conditions)
    return trainer


@pytest.mark.parametrize(
    ("objective", "sampler", "options"),
    [
        (IMM(), None, {"grid": "edm"}),
        (Consistency(), None, {}),
        (MeanFlow(t_max=0.9), None, {}),
        (EDM(), "heun", {"churn": 2.0}),
        (TD(family="ddpm"), None, {}),
        (TD(), "ddim", {}),
    ],
)
def test_plan_matches_its_sampler(objective, sampler, options):
    def network(x, *times):
        return (x * sum(times)[:, None]).sin()

    noise = torch.randn(3, 2, dtype=torch.float64)
    torch.manual_seed(0)
    expected = objective.sample(network, noise, 4, sampler=sampler, **options)
    torch.manual_seed(0)
    assert_close(Sampler(None, objective).build_plan(4, sampler, options).run(network, noise), expected)


def test_export_includes_guidance_and_normalization(tmp_path):
    trainer, (noise, conditions) = train_network(IMM()), make_inputs(1)
    guidance = {"guidance": 2.0, "unconditional": {"seen": {"goal": torch.zeros(1, 2)}}}
    trainer.export(tmp_path / "sampler.pt2", noise, steps=2, **guidance, **conditions)
    exported = torch.export.load(tmp_path / "sampler.pt2").module()
    for noise, conditions in map(make_inputs, (1, 7)):
        expected = trainer.sample(noise, 2, **guidance, **conditions)
        assert_close(exported(noise, **conditions), expected, **CLOSE)
    assert expected.mean() > 10
    assert trainer.network.training and trainer.step(5 * noise + 20, **conditions).isfinite()
    with pytest.raises(ValueError, match=r"\.pt2 or \.onnx"):
        trainer.export(tmp_path / "sampler.pt", noise, **conditions)


@pytest.mark.filterwarnings("error:No complete tensor")
def test_non_contiguous_weights_export(tmp_path):
    network = Network()
    network.layers[0].weight.data = network.layers[0].weight.data.T.contiguous().T
    trainer, (noise, conditions) = train_network(IMM(), network), make_inputs(3)
    assert not trainer.average.layers[0].weight.is_contiguous()
    trainer.export(path := tmp_path / "sampler.pt2", noise, 1, **conditions)
    assert_close(torch.export.load(path).module()(noise, **conditions), trainer.sample(noise, 1, **conditions), **CLOSE)


@pytest.mark.parametrize("name", ["noise", "two words", "class"])
def test_invalid_condition_name_raises(name, tmp_path):
    with pytest.raises(ValueError, match=name):
        Sampler(Network(), IMM()).export(tmp_path / "sampler.pt2", torch.randn(2, 2), **{name: torch.ones(2)})
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_len_exports_and_data_dependent_branch_raises(tmp_path):
    class Counting(Network):
        def forward(self, x, t, s, seen):
            return super().forward(x.reshape(len(x), 2), t, seen=seen)

    class Branching(Network):
        def forward(self, x, t, s, seen):
            return super().forward(x if x.sum() > 0 else -x, t, seen=seen)

    trainer, (noise, conditions) = train_network(IMM(), Counting()), make_inputs(3)
    trainer.export(path := tmp_path / "sampler.pt2", noise, **conditions)
    with pytest.raises(ValueError, match="must not branch"):
        train_network(IMM(), Branching()).export(path, noise, **conditions)
    noise, conditions = make_inputs(5)
    assert_close(torch.export.load(path).module()(noise, **conditions), trainer.sample(noise, **conditions), **CLOSE)


WITHOUT_DIFFPERF = """
import sys
sys.modules.update(dict.fromkeys(["diffperf", "diffusers", "peft"]))
import onnxruntime, torch
from safetensors.torch import load_file
for name in sys.argv[1:]:
    given = load_file(name + ".safetensors")
    expected = given.pop("samples")
    if name.endswith(".pt2"):
        actual = torch.export.load(name).module()(given.pop("noise"), **given)
    else:
        arrays = {key: value.numpy() for key, value in given.items()}
        actual = torch.from_numpy(onnxruntime.InferenceSession(name).run(None, arrays)[0])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
"""


@pytest.mark.slow
def test_converted_models_export_and_run_without_diffperf(tmp_path, monkeypatch):
    from safetensors.torch import save_file

    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    files = {"text.pt2": ("text", IMM(), None), "policy.onnx": ("policy", MeanFlow(), 2)}
    for file, (name, objective, lora) in files.items():
        model, noise, conditions = build_model(name)
        scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction", **STABLE)
        trainer = diffperf.Trainer(
            perturb_weights(
                diffperf.convert(
                    model, scheduler, objective, lora=lora, time_embedding="time" if name == "policy" else None
                )
            ),
            objective,
        )
        trainer.export(file, noise, steps=1, **conditions)
        _, noise, conditions = build_model(name, batch=3)
        save_file(
            {"noise": noise, **conditions, "samples": trainer.sample(noise, 1, **conditions).contiguous()},
            f"{file}.safetensors",
        )
    done = subprocess.run([sys.executable, "-c", WITHOUT_DIFFPERF, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("objective", [Consistency(t_min=0.02), TD(family="ddim")])
def test_load_restores_the_objective_and_normalization(objective, tmp_path):
    trainer, (noise, conditions) = train_network(objective), make_inputs(5)
    trainer.save(path := tmp_path / "state.safetensors")
    loaded = diffperf.load(path, network=Network())
    torch.manual_seed(0)
    expected = trainer.sample(noise, 3, **conditions)
    torch.manual_seed(0)
    assert torch.equal(loaded.sample(noise, 3, **conditions), expected) and loaded.step == 3
    for settings, cause in (
        ({}, "give the module"),
        ({"network": nn.Linear(1, 1)}, "another network"),
        ({"network": Network, "objective": MeanFlow()}, "trained with prediction"),
    ):
        with pytest.raises(ValueError, match=cause):
            diffperf.load(path, **settings)
