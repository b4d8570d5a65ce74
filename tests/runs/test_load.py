"""diffperf.load, kept checkpoints, users' factories and export."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import diffperf
from diffperf import train as train_command
from tests.runs.helpers import save_classes, score, state, train
from tests.training.commands import assert_rejected, run_sample

OWN = "--network mine:Network --data mine:actions"


def train_own(flags):
    train_command.main(f"--device cpu --batch-size 8 {flags}".split())


def test_a_loaded_run_samples_what_the_command_writes():
    save_classes("classes", [2, 1, 3])
    train("--data classes --labels --label-dropout 0.2 --steps 2 --out run")
    generator = torch.get_rng_state()
    run = diffperf.load("run", device="cpu")
    assert torch.equal(torch.get_rng_state(), generator) and not run.network.training and run.step == 2
    assert_close(run.network.state_dict(), state("run", "average."), atol=0, rtol=0)
    for options in ({}, {"steps": 3, "seed": 4, "label": 1, "guidance": 1.5, "sampler": "restart"}):
        flags = " ".join(f"--{name} {value}" for name, value in options.items())
        run_sample(f"run --num 5 --device cpu --out a.npy --overwrite {flags}")
        assert torch.equal(run.sample(5, **options), torch.from_numpy(np.load("a.npy")))


def test_keep_keeps_earlier_checkpoints_to_pick_from():
    train("--steps 3 --out short")
    train("--steps 5 --checkpoint-every 1 --keep 2 --out run")
    names = {f"step-0000000{step}.{suffix}" for step in (3, 4) for suffix in ("safetensors", "png")}
    assert {path.name for path in Path("run/checkpoints").iterdir()} == names | {"step-00000005.png"}
    assert Path("run/checkpoints/step-00000003.png").read_bytes() == Path("short/samples.png").read_bytes()
    run_sample("run --checkpoint 3 --num 2 --out a.npy")
    assert torch.equal(diffperf.load("short").sample(2), torch.from_numpy(np.load("a.npy")))
    for flags in ("--checkpoint 4", "--checkpoint 5", ""):
        score(f"run {flags}")
    assert [json.loads(line)["step"] for line in Path("run/evaluations.jsonl").read_text().splitlines()] == [4, 5]
    assert_rejected(run_sample, "run --checkpoint 1 --out b.npy", "it has 3, 4, 5")
    train("--resume --steps 6 --keep 0 --out run")
    assert diffperf.load("run", checkpoint=3).step == 3


@pytest.mark.usefixtures("own_code")
def test_own_networks_and_data_train_resume_sample_and_evaluate():
    flags = f"{OWN} --labels --label-dropout 0.2"
    train_own(f"{flags} --steps 4 --out whole")
    train_own(f"{flags} --steps 2 --out run")
    train_own(f"{OWN} --resume --steps 4 --out run")
    assert_close(state("run"), state("whole"), atol=0, rtol=0)
    assert not Path("run/samples.png").exists()

    run_sample("run --network mine:Network --num 50 --guidance 2 --device cpu --out a.npy")
    written = torch.from_numpy(np.load("a.npy"))
    assert written.shape == (50, 5, 2) and written.abs().max() > 1
    network = sys.modules["mine"].Network
    for named in ("mine:Network", network, network((5, 2), 3)):
        assert torch.equal(diffperf.load("run", network=named, device="cpu").sample(50, guidance=2), written)
    assert_rejected(run_sample, "run --network mine:Network --out a.png", "not images")
    score(f"run {OWN}")
    assert json.loads(Path("run/evaluations.jsonl").read_text())["distance"] > 0


@pytest.mark.usefixtures("own_code")
def test_a_factory_gives_a_loaded_network_the_unsaved_buffers_of_the_trained_one(monkeypatch):
    offsets, original = [], torch.nn.Module.register_buffer
    monkeypatch.setattr(torch.nn.Module, "register_buffer", lambda *a, **k: offsets.append(a[2]) or original(*a, **k))
    train_own(f"{OWN} --steps 1 --out run")
    assert torch.equal(diffperf.load("run", network="mine:Network", device="cpu").network.offset, offsets[0])


@pytest.mark.usefixtures("own_code")
def test_a_run_directory_never_makes_code_run():
    train_own(f"{OWN} --steps 1 --out run")
    train_own("--network mine:Network --data data.npy --steps 1 --out images")
    del sys.modules["mine"]
    again = "name that factory again"
    assert_rejected(train_own, "--resume --out run --steps 2", f"--data mine:actions.*{again}")
    assert_rejected(train_own, "--resume --out run --dry-run", again)
    assert_rejected(train_own, "--resume --out images --steps 2", f"--network mine:Network.*{again}")
    assert_rejected(train_own, "--init-from images --data data.npy", "another network")
    assert_rejected(run_sample, "run --out a.npy", again)
    assert_rejected(score, "run", again)
    assert_rejected(score, "images", again)
    with pytest.raises(ValueError, match=again):
        diffperf.load("run")
    assert "mine" not in sys.modules


@pytest.mark.usefixtures("own_code")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--network absent:make", "No module named 'absent'"),
        ("--network mine:absent", "no attribute 'absent'"),
        ("--network mine:actions", "must return a torch.nn.Module"),
        ("--network mine:needs_more", "'width'.*parameters can be"),
        ("--network unet", "must be ddpm"),
        ("--data mine:actions", r"takes \(C, H, W\), not \(5, 2\)"),
        (f"{OWN} --flips", "apply to images"),
    ],
)
def test_a_bad_factory_is_explained(flags, message):
    assert_rejected(train_own, f"--data data.npy {flags}", message)


@pytest.mark.slow
def test_the_examples_of_the_manual_run():
    train("--data digits --out runs/imm")
    page, names = Path(__file__).parents[2].joinpath("docs/training.md").read_text(encoding="utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert names["samples"].shape == (64, 1, 8, 8) and Path("network.onnx").exists()


WITHOUT_DIFFPERF = """
import sys
sys.modules["diffperf"] = None
import numpy as np, onnxruntime, torch
for name in sys.argv[1:]:
    given = dict(np.load(f"{name}.npz"))
    expected = given.pop("output")
    x, t, s, labels = map(torch.from_numpy, given.values())
    exported = torch.export.load(f"{name}.pt2").module()(x, t, s, labels=labels)
    np.testing.assert_allclose(exported.detach(), expected, atol=1e-4)
    np.testing.assert_allclose(onnxruntime.InferenceSession(f"{name}.onnx").run(None, given)[0], expected, atol=1e-4)
"""


@pytest.mark.slow
def test_a_loaded_network_exports_and_runs_without_diffperf(monkeypatch):
    from diffperf.networks import dit

    pytest.importorskip("onnxruntime")
    monkeypatch.setitem(dit.SIZES, "S", dit.SIZES["S"]._replace(width=16, depth=1, heads=2))
    save_classes("classes", [1, 1])
    for name, flags in (("unet", "--multipliers 1 1 --dropout 0.1"), ("dit", "--network dit-s")):
        train(f"--data classes --labels --out {name} {flags}")
        network = diffperf.load(name, device="cpu").network
        for parameter in network.parameters():  # Fresh networks return almost nothing.
            parameter.add_(torch.randn_like(parameter), alpha=0.1)

        def inputs(count):
            x, t = torch.randn(count, 1, 4, 4), torch.rand(count)
            return {"x": x, "t": t, "s": t / 2, "labels": torch.arange(count) % 3}

        *arguments, labels = inputs(2).values()
        batch = dict.fromkeys(inputs(2), (torch.export.Dim.DYNAMIC,))
        batch["x"] += (None,) * 3
        program = torch.export.export(network, tuple(arguments), {"labels": labels}, dynamic_shapes=batch)
        torch.export.save(program, f"{name}.pt2")
        torch.onnx.export(program, f=f"{name}.onnx", verbose=False)
        output = network(**(given := inputs(5)))
        assert output.std() > 0.05
        np.savez(name, **given, output=output)
    done = subprocess.run([sys.executable, "-c", WITHOUT_DIFFPERF, "unet", "dit"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
