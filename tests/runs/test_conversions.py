"""--init-from a denoiser or a diffusers directory, and python -m diffperf.export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import diffperf
from diffperf import export
from diffperf.conversion.pretrained import read_pretrained
from diffperf.objectives import IMM
from diffperf.samplers import ancestral
from tests.runs.helpers import save_classes, score, state, train
from tests.training.commands import assert_rejected, run_sample, run_train

STILL = "--lr 1e-30"
LABELLED = """
from torch import nn
class Labelled(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.label, self.last = nn.Linear(1, 16), nn.Embedding(3, 16), nn.Linear(16, 16)
    def forward(self, x, t, labels):
        return self.last((x.flatten(1) + self.time(t[:, None]) + self.label(labels)).tanh()).view_as(x) / 4
"""


def settings(run):
    return json.loads(Path(run, "config.json").read_text())["settings"]


def save_pipeline(directory="stock", model="unet", **options):
    import diffusers

    from tests.conversion.models import STABLE, build_model

    diffusers.DDPMPipeline(build_model(model)[0], diffusers.DDPMScheduler(**STABLE)).save_pretrained(
        directory, **options
    )


def create_noise(count, shape):
    draws = [np.random.default_rng([0, index]).standard_normal(shape, np.float32) for index in range(count)]
    return torch.from_numpy(np.stack(draws))


def test_a_converted_run_starts_as_its_sources_ddim_in_its_units():
    train("--objective td --out td --sigma-data 0.8 --lr 0.02 --steps 3 --augment 0.1")
    run_train(f"--objective imm --init-from td --out imm --steps 1 --imm.t-min 0 {STILL}")
    assert not settings("imm")["teacher"] and settings("imm")["data"] == settings("td")["data"]
    run_train("--config imm --out again")
    assert settings("again") == settings("imm") and diffperf.load("imm").network.fine_tuning_lr == 1e-3
    t = np.linspace(0.994, 0, 4)[:-1]
    expected = ancestral(
        diffperf.load("td").network, create_noise(4, (1, 4, 4)) / 0.994, list(0.8 * t / (1 - t)), eta=0
    )
    assert_close(diffperf.load("imm").sample(4, steps=3), expected.clamp(-1, 1), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("td", "--objective meanflow --teacher --guidance 2"),
        ("td", "--lora 2"),
        ("stock", "--data data.npy --lora 2 --teacher"),
    ],
)
def test_a_converted_run_resumes_samples_and_is_scored_without_its_source(source, flags):
    save_classes("classes", [4, 4])
    save_pipeline() if source == "stock" else train(
        "--objective td --out td --data classes --labels --label-dropout 0.2"
    )
    for out, steps in (("whole", 2), ("broken", 1)):
        run_train(f"--init-from {source} {flags} --out {out} --steps {steps}")
    shutil.rmtree(source)
    run_train("--resume --out broken --steps 2")
    assert_close(state("broken"), state("whole"), rtol=0, atol=0)
    assert settings("broken")["teacher"] == ("--teacher" in flags)
    assert all(
        "lora_" in name or "stride." in name or "frequencies" in name for name in state("broken", "average.")
    ) == ("--lora" in flags)
    run_sample("broken --out samples.npy --num 4")
    assert np.isfinite(np.load("samples.npy")).all()
    score("broken --num 4")

    run_train(f"--init-from broken --objective {settings('broken')['objective']} --out further --steps 1 {STILL}")
    assert_close(diffperf.load("further").sample(4), diffperf.load("broken").sample(4))


@pytest.mark.parametrize("fused", [False, True])
def test_lora_run_saves_as_a_pretrained_model(fused):
    save_pipeline()
    train("--init-from stock --lora 2 --lr 0.05 --warmup-steps 0 --steps 2 --out run")
    run = diffperf.load("run", device="cpu", fused=fused)
    run.network.save_pretrained("saved")
    samples = diffperf.load("saved", device="cpu").sample(create_noise(3, (1, 4, 4)))
    assert_close(samples.clamp(-1, 1), run.sample(3), rtol=1e-4, atol=1e-4)


def test_export_rejects_excessive_steps_and_a_concurrently_written_file(monkeypatch):
    train("--out run")
    assert_rejected(export.main, ["run", "--steps", "100000", "--out", "a.pt2"], "--steps")
    trace = torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: Path("a.pt2").write_text("other") and trace(*a, **k))
    with pytest.raises(SystemExit, match=r"a\.pt2 exists"):
        export.main(["run", "--steps", "1", "--out", "a.pt2"])
    assert Path("a.pt2").read_text() == "other"


def test_a_users_denoiser_converts_with_its_units():
    Path("policies.py").write_text(
        "from tests.conversion.models import Policy\n"
        "class Blind(Policy):\n"
        "    def forward(self, x, t): return super().forward(x, t, x[:, 0] * 0)\n"
        "def rows(): return 100 + 20 * __import__('torch').randn(64, 3, 2)\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        own = "--network policies:Blind --data policies:rows --steps 1"
        run_train(f"--objective edm {own} --out edm")
        assert_rejected(run_train, f"--init-from edm {own} --out imm", "--time-embedding")
        run_train(f"--init-from edm {own} --out imm --time-embedding time")
        assert 70 < diffperf.load("imm", network="policies:Blind").sample(16).mean() < 130


def test_what_cannot_be_converted_is_rejected():
    save_classes("classes", [4, 4])
    train("--objective td --out td")
    save_pipeline(), save_pipeline("pickled", safe_serialization=False), save_pipeline("text", "text")
    for flags, cause in (
        ("--teacher", "--teacher needs .* --init-from"),
        ("--init-from td --objective td --lora 2", "--lora needs a few-step objective"),
        ("--init-from td --guidance 2", "needs --teacher and --labels"),
        ("--init-from td --data classes --labels", "has 0 classes"),
        ("--init-from td --imm.second-time identity", "--imm.second-time must be stride"),
        ("--init-from stock --data data.npy --objective td", "--objective imm or meanflow"),
        ("--init-from stock", "--resolution"),
        ("--init-from stock --data classes --labels", "takes no classes"),
        ("--init-from pickled --data data.npy", "pickles are never loaded"),
        ("--init-from text --data data.npy", "in Python"),
    ):
        assert_rejected(run_train, f"{flags} --out new --steps 1", cause)


@pytest.mark.parametrize(
    ("objective", "file"), [("td", "sampler.pt2"), pytest.param("imm", "sampler.onnx", marks=pytest.mark.slow)]
)
def test_the_command_exports_what_sample_generates(objective, file, own_code):
    if file.endswith(".onnx"):
        onnxruntime = pytest.importorskip("onnxruntime")
    Path("mine.py").write_text(LABELLED)
    save_classes("classes", [4, 4])
    own = "--network mine:Labelled --data classes --labels --label-dropout 0.2 --lr 0.05 --steps 3"
    run_train(f"--objective td --out td {own}")
    if objective == "imm":
        run_train(f"--init-from td --time-embedding time --out imm {own}")
    flags = f"{objective} --network mine:Labelled --out {file} --steps 2 --guidance 1.5"
    export.main(flags.split())
    assert_rejected(lambda flags: export.main(flags.split()), flags, "--overwrite")
    for count in (1, 5):
        noise, labels = create_noise(count, (1, 4, 4)), torch.arange(count) % 2
        if file.endswith(".pt2"):
            found = torch.export.load(file).module()(noise, labels=labels)
        else:
            (found,) = onnxruntime.InferenceSession(file).run(None, {"noise": noise.numpy(), "labels": labels.numpy()})
        expected = diffperf.load(objective, network="mine:Labelled").sample(count, steps=2, guidance=1.5)
        assert_close(torch.as_tensor(found), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("stated", "t_max"), [({}, 0.9), ({"t_max": 0.95}, 0.95)])
def test_command_and_python_resolve_the_same_defaults(stated, t_max):
    save_pipeline()
    train(f"--init-from stock --out run {'--imm.t-max 0.95' * bool(stated)}")
    run = diffperf.load("run", device="cpu")
    trainer = diffperf.Trainer(diffperf.convert(*read_pretrained("stock"), IMM(**stated)), IMM())
    assert run.objective == trainer.objective and run.objective.t_max == t_max
    assert run.config.update == trainer.update.config
