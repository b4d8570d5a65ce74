"""A run records what was stated apart from what was resolved, and a default follows its inputs."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import diffperf
from diffperf import train as train_command
from diffperf.backends import self_test
from diffperf.runs import loop, stopping
from diffperf.runs.run_directory import RunDirectory
from diffperf.runs.stated import get_stated_flags
from diffperf.training.auto_settings import resolve_precision
from diffperf.training.distributed import DistributedContext
from diffperf.training.trainer import Trainer
from tests.runs.helpers import train
from tests.runs.test_resume import before_step, resume
from tests.training.commands import assert_rejected, logged
from tests.training.test_auto_settings import CAPABILITIES, GPU, make_overflow

VERSION_2 = Path(__file__).with_name("released") / "v2"
TINY = "--data data.npy --channels 8 --multipliers 1 --batch-size 8 --log-every 1"


def run_command(flags):
    train_command.main(flags.split())


def read_config(run="run"):
    return json.loads(Path(run, "config.json").read_text())


@pytest.fixture
def dry_run(capsys):
    def run(flags):
        capsys.readouterr()
        run_command(f"--dry-run {flags}")
        printed = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines() if ": " in line)
        return {flag: value for flag, value in printed.items() if flag != "config"}

    return run


@pytest.mark.parametrize(
    "change",
    [
        "--data actions.npy --raw-values",
        "--resolution 32",
        "--precision bf16",
        "--optimizer adam",
        "--objective consistency",
        "--imm.target tangent",
        "--channels 128",
        "--steps 500",
        "--minutes 2",
    ],
)
def test_run_config_equals_retyping_its_flags(change, dry_run):
    np.save("actions.npy", np.random.default_rng(0).normal(400, 30, (200, 1, 8, 8)).astype("f4"))
    flags = "--data data.npy --batch-size 8 --steps 1 --lr-schedule cosine --device cpu"
    run_command(f"{flags} --out run")
    expected = dry_run(f"{flags} {change}")
    assert dry_run(f"--config run/config.json {change}") == expected
    Path("old.json").write_text(json.dumps(read_config() | {"version": 2}))
    assert dry_run(f"--config old.json {change}") == expected


def test_stated_value_is_kept_even_if_it_equals_the_default(dry_run):
    train("--imm.min-gap 0 --target-precision fp32 --sigma-data 0.5 --out run")
    for flags in ("--config run", "--resume --out run"):
        settings = dry_run(f"{flags} --precision bf16")
        assert (settings["imm.min-gap"], settings["target-precision"]) == ("0.0", "fp32")
    assert dry_run("--config run --raw-values")["sigma-data"] == "0.5"


def test_gap_and_target_follow_the_precision_on_resuming():
    train("--out run")
    for step, (precision, gap) in enumerate([("bf16", 1 / 16), ("fp16", 1e-4), ("fp32", 0)], start=2):
        resume(f"--steps {step} --precision {precision}")
        settings = read_config()["settings"]
        assert (settings["target_precision"], settings["imm"]["min_gap"]) == (precision, gap)
    assert read_config()["stated"]["precision"] == "fp32" and "imm.min-gap" not in read_config()["stated"]


def test_gap_follows_the_precision_over_a_preset(dry_run):
    assert dry_run("--preset imm-imagenet256 --network dit-s --precision bf16")["imm.min-gap"] == "0.0625"


def test_edits_to_a_copy_of_the_config_count_as_stated(dry_run):
    train("--out run")
    config = read_config()
    config["settings"]["update"]["lr"], config["stated"]["batch-size"] = 0.125, 4
    Path("edited.json").write_text(json.dumps(config))
    settings = dry_run("--config edited.json")
    assert (settings["lr"], settings["batch-size"]) == ("0.125", "4")


@pytest.mark.parametrize("name", ["imm", "converted"])
def test_version_2_run_samples_and_continues_as_it_did(name):
    shutil.copytree(VERSION_2 / name, "run")
    expected = json.loads((VERSION_2 / "expected.json").read_text())[name]
    samples = diffperf.load("run", device="cpu").sample(2)
    assert_close(samples.flatten(), torch.tensor(expected["samples"]), atol=1e-4, rtol=0)
    before = read_config()["settings"]
    resume("--steps 5 --device cpu")
    assert logged("run", "loss") == pytest.approx(expected["losses"], rel=1e-3)
    after = read_config()
    assert after["version"] == 3 and after["settings"]["imm"] == before["imm"]
    assert (after["stated"]["precision"], after["stated"]["cuda-graphs"]) == ("fp32", False)


def test_run_stored_with_the_former_released_preset_opens(dry_run):
    shutil.copytree(VERSION_2 / "imm", "run")
    config, expected = read_config(), dry_run("--config run")
    config["settings"]["preset"] = "released"
    Path("run/config.json").write_text(json.dumps(config))
    assert dry_run("--config run") == expected
    resume("--steps 3 --device cpu")
    assert diffperf.load("run").step == 3


def test_stated_flags_of_version_2_are_inferred():
    stated = get_stated_flags(RunDirectory(VERSION_2 / "imm").read_stored_run())
    expected = {"channels": 4, "multipliers": (1,), "imm.k": 9, "lr-schedule": "linear", "steps": 2, "batch-size": 8}
    assert stated == expected | {"log-every": 1, "precision": "fp32", "cuda-graphs": False}


@pytest.fixture
def ten_second_steps(monkeypatch):
    """Only training steps advance the clock of --minutes."""
    step, clock = Trainer.step, type("Clock", (), {"now": 0, "monotonic": classmethod(lambda clock: clock.now)})

    def timed_step(self, *arguments, **conditions):
        clock.now += 10
        return step(self, *arguments, **conditions)

    monkeypatch.setattr(stopping, "time", clock)
    monkeypatch.setattr(Trainer, "step", timed_step)


@pytest.mark.parametrize("failing_step", [1, 3, 6])
def test_interrupted_run_resumes_for_its_remaining_minutes(failing_step, ten_second_steps, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="9"):
        before_step(patch, failing_step, lambda: sys.exit(9))
        run_command(f"{TINY} --minutes 1 --checkpoint-every 2 --out run")
    resume()
    assert logged("run", "step") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("steps", "expected"), [(4, 4), (100, 6)])
def test_steps_in_a_file_and_minutes_both_hold(steps, expected, ten_second_steps):
    Path("a.toml").write_text(f"steps = {steps}")
    run_command(f"{TINY} --config a.toml --minutes 1 --out run")
    assert logged("run", "step")[-1] == expected
    resume("--minutes 0.5")
    assert logged("run", "step")[-1] == expected + 3
    resume("--steps 16")
    assert logged("run", "step")[-1] == 16


def test_version_2_run_without_its_time_limit_is_rejected():
    shutil.copytree(VERSION_2 / "imm", "run")
    config = read_config()
    config["settings"]["steps"] = 10**9
    Path("run/config.json").write_text(json.dumps(config))
    assert_rejected(resume, "", "give --minutes or --steps")


@pytest.mark.parametrize("gpu_name", CAPABILITIES)
def test_dry_run_shows_the_choices_for_each_gpu(gpu_name, dry_run, monkeypatch):
    monkeypatch.setattr(DistributedContext, "device", lambda *_: GPU)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: CAPABILITIES[gpu_name])
    monkeypatch.setattr(self_test, "get_result", lambda *_: self_test.SelfTestResult("passed"))
    shutil.copytree(VERSION_2 / "imm", "old")
    for flags, expected in {
        TINY: "fp16 fp16 0.0001 True",
        f"{TINY} --precision fp32 --no-cuda-graphs": "fp32 fp32 0.0 False",
        f"{TINY} --preset imm-cifar10": "tf32 tf32 0.0 True",
        "--resume --out old": "fp32 fp32 0.0 False",
    }.items():
        settings = dry_run(flags)
        assert [
            settings[x] for x in ("precision", "target-precision", "imm.min-gap", "cuda-graphs")
        ] == expected.split()


def test_auto_precision_leaves_fp16_in_a_resumed_run(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: CAPABILITIES["H100"])
    monkeypatch.setattr(
        "diffperf.training.trainer.resolve_precision", lambda name, network, _: resolve_precision(name, network, GPU)
    )
    train("--out run")
    assert capsys.readouterr().out.splitlines()[0].endswith("precision fp16, CUDA graphs off")
    take_steps = loop._TrainingLoop.run_steps
    monkeypatch.setattr(
        loop._TrainingLoop,
        "run_steps",
        lambda self, data: make_overflow(self.trainer.network) or take_steps(self, data),
    )
    resume("--steps 3")
    settings = read_config()["settings"]
    assert (settings["precision"], settings["target_precision"]) == ("tf32", "tf32")
    assert "precision" not in read_config()["stated"] and not any(logged("run", "changed"))
