"""After any stop a run can resume with its optimiser's state, and the message says how."""

import codecs
import io
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import diffperf
from diffperf import sample
from diffperf import train as train_command
from diffperf.data.dataset import ArrayDataset, UnreadableDataError
from diffperf.runs import loop
from diffperf.runs.run_directory import RunDirectory
from diffperf.runtime.checkpoint import read_checkpoint, save_checkpoint
from diffperf.training.trainer import Trainer
from tests.runs.helpers import score, state, train
from tests.training.commands import assert_rejected, logged, run_sample

CHECKPOINT, LOG = Path("run/checkpoint.safetensors"), Path("run/metrics.jsonl")


def resume(flags=""):
    train_command.main(f"--resume --out run {flags}".split())


def before_step(monkeypatch, number, action):
    original = Trainer.step

    def step(self, *arguments, **conditions):
        if self.steps + 1 == number:
            action()
        return original(self, *arguments, **conditions)

    monkeypatch.setattr(Trainer, "step", step)


def test_every_changed_byte_of_a_checkpoint_is_noticed():
    path, tensors = Path("file"), {"a": torch.arange(3.0), "b": torch.tensor(True), "c": torch.ones(0).bfloat16()}
    save_checkpoint(path, tensors, 17, {"note": "text"})
    read, step, metadata = read_checkpoint(path)
    assert_close(read, tensors, atol=0, rtol=0)
    assert (step, metadata["note"]) == (17, "text")
    whole = path.read_bytes()
    for offset in range(len(whole)):
        path.write_bytes(whole[:offset] + bytes([whole[offset] ^ 1]) + whole[offset + 1 :])
        with pytest.raises(ValueError, match=r"^file "):
            read_checkpoint(path)


def test_a_damaged_or_lost_checkpoint_is_rejected_and_a_kept_one_resumes():
    train("--steps 4 --checkpoint-every 2 --keep 1 --out run")
    final, whole = {name: value.clone() for name, value in state("run").items()}, CHECKPOINT.read_bytes()
    CHECKPOINT.write_bytes(whole[:-100] + bytes(100))
    assert_rejected(run_sample, "run --out a.npy", "checkpoint.safetensors is damaged")
    assert_rejected(train, "--init-from run", "checkpoint.safetensors is damaged")
    assert_rejected(
        resume, "", "is damaged.*copy run/checkpoints/step-00000002.safetensors to run/checkpoint.safetensors"
    )
    CHECKPOINT.unlink()
    assert_rejected(resume, "", "checkpoint.safetensors does not exist.*copy")
    assert diffperf.load("run", checkpoint=2).step == 2
    shutil.copy("run/checkpoints/step-00000002.safetensors", CHECKPOINT)
    resume()
    assert_close(state("run"), final, atol=0, rtol=0)


def test_a_lost_checkpoint_of_version_0_1_does_not_cost_the_log():
    shutil.copytree(Path(__file__).parents[1] / "training/released/imm", "run")
    CHECKPOINT.unlink()
    assert_rejected(resume, "--steps 3 --device cpu", "does not exist")


@pytest.mark.parametrize("repaired", [False, True])
def test_unreadable_data_saves_the_run(repaired, monkeypatch):
    train("--steps 6 --out whole")
    images = np.load("data.npy")
    original, reads = ArrayDataset.read, []

    def read(self, indices):
        reads.append(indices)
        if len(reads) == 4:
            raise UnreadableDataError("7.png is damaged")
        return original(self, indices)

    with monkeypatch.context() as patch:
        patch.setattr(ArrayDataset, "read", read)
        with pytest.raises(SystemExit, match=r"7.png is damaged.*Step 3 is saved; continue with --resume --out run$"):
            train("--steps 6 --workers 1 --out run")
    if repaired:
        images[7] = 0
        np.save("data.npy", images)
        assert_rejected(resume, "", "other images.*--accept-changed-data")
    resume("--accept-changed-data" * repaired)
    assert logged("run", "step") == [1, 2, 3, 4, 5, 6]
    assert ("data" in (logged("run", "changed")[3] or {})) == repaired
    if not repaired:
        assert_close(state("run"), state("whole"), atol=0, rtol=0)


def test_changed_data_needs_its_flag_once():
    train("--out run")
    np.save("data.npy", np.load("data.npy")[:-1])
    assert_rejected(resume, "--steps 2", "other images.*--accept-changed-data")
    resume("--steps 2 --accept-changed-data")
    resume("--steps 3")
    assert state("run")["update.applied"] == 3
    np.save("data.npy", np.zeros((15, 1, 8, 8), np.uint8))
    assert_rejected(resume, "--steps 4 --accept-changed-data", "shape")


def test_files_as_editors_leave_them_resume_and_lose_no_line():
    train("--steps 2 --out run")
    first, second = LOG.read_bytes().splitlines()
    foreign = [b"", b"a note \xff", b"[1]", b'{"step": 99}', b"[" * 100_000]
    LOG.write_bytes(b"\r\n".join([codecs.BOM_UTF8 + first, *foreign, b'{"step": 3, "loss": 1}', b"later", second]))
    config = Path("run/config.json")
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    resume("--steps 3")
    assert logged("run", "step") == [1, 2, 3] and logged("run", "loss")[2] != 1
    assert LOG.read_bytes().splitlines()[1:-1] == [*foreign, b"later", second]


@pytest.mark.parametrize("nohup", [False, True])
def test_a_hangup_saves_unless_it_is_ignored(nohup, monkeypatch, capsys, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    before_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGHUP))
    if nohup:
        train("--steps 3 --out run")
    else:
        with pytest.raises(SystemExit, match="129"):
            train("--steps 3 --out run")
        assert "Step 2 is saved; continue with --resume --out run" in capsys.readouterr().err
    assert state("run")["update.applied"] == 2 + nohup


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_scheduler_signal_saves_checkpoint(number, monkeypatch):
    before_step(monkeypatch, 2, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        train("--steps 3 --out run")
    assert diffperf.load("run").step == 2


def test_checkpoint_from_before_changed_settings_is_never_rotated_out():
    train("--steps 2 --out run")
    expected = CHECKPOINT.read_bytes()
    resume("--steps 6 --lr 0.05 --checkpoint-every 1 --keep 1")
    resume("--steps 7")
    assert Path("run/checkpoints/step-00000002.safetensors").read_bytes() == expected
    assert RunDirectory(Path("run")).list_kept_steps() == [2, 6]
    assert diffperf.load("run", checkpoint=2).step == 2


def test_training_continues_when_its_output_is_closed(monkeypatch):
    reader, writer = os.pipe()
    before_step(monkeypatch, 2, lambda: os.close(reader))
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        train("--steps 3 --checkpoint-every 1 --out run")
    assert state("run")["update.applied"] == 3


def test_an_ascii_terminal_gets_help_and_reports(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    for main in (train_command.main, sample.main, lambda _: score("--help")):
        with pytest.raises(SystemExit, match="0"):
            main(["--help"])
    train("--dry-run")
    train("--out rün")
    assert all(
        text in terminal.buffer.getvalue() for text in (b"--imm.k", b"--churn", b"16 of 1?4?4", b"done: see r?n")
    )


def test_a_failed_allocation_is_one_line(monkeypatch):
    before_step(monkeypatch, 3, lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match=r"\Aerror: out of memory.*--accumulate.*Step 2 is saved; continue with .*\Z"):
        train("--steps 3 --checkpoint-every 2 --out run")


def test_resuming_may_change_the_learning_rate_and_the_precision():
    train("--steps 2 --optimizer adam --precision fp16 --out run")
    resume("--steps 4 --lr 0.0005 --precision fp32")
    assert logged("run", "lr") == pytest.approx([0.002, 0.002, 0.0005, 0.0005])
    change = {"lr": [0.002, 0.0005], "precision": ["fp16", "fp32"], "target-precision": ["fp16", "fp32"]}
    change["imm.min-gap"] = [1e-4, 0]
    assert logged("run", "changed") == [None, None, change, None]
    assert logged("run", "loss_scale")[2:] == [1, 1]
    assert json.loads(Path("run/config.json").read_text())["settings"]["imm"]["second_time"] == "stride"


def test_a_change_is_logged_although_its_first_attempt_died(monkeypatch):
    train("--out run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(loop._TrainingLoop, "run_steps", lambda *_: sys.exit(9))
        resume("--steps 2 --lr 0.001")
    resume()
    assert logged("run", "changed") == [None, {"lr": [0.005, 0.001]}]


def test_the_flags_for_decay_clipping_and_betas_reach_the_update(capsys):
    train("--out run --betas 0.5 0.9 --clip-grad-norm 1e-3")
    moments = state("run", "first_moment."), state("run", "second_moment.")
    first, second = (torch.cat([value.flatten() for value in moment.values()]) for moment in moments)
    assert logged("run", "grad_norm")[0] > 2e-3
    assert (first.norm() / 0.5, second.sum() / 0.1) == pytest.approx((1e-3, 1e-6), rel=1e-2)
    shutil.rmtree("run")
    train("--steps 4 --lr-schedule linear --lr 0.002 --out run")
    rates = logged("run", "lr")
    assert np.diff(rates) == pytest.approx([-0.0005] * 3, rel=1e-4)
    assert_rejected(resume, "--steps 6 --decay-steps 4", "the learning rate would be 0 after step 4")
    resume("--steps 8")
    resume("--steps 9 --lr-schedule constant")
    assert logged("run", "lr")[4:] == pytest.approx([0.001, 0.00075, 0.0005, 0.00025, 0.002])


@pytest.mark.parametrize("flags", ["--steps 3", "--steps 12", "--steps 9 --checkpoint-every 1 --keep 1"])
def test_a_run_that_diverges_fails_and_continues_from_its_last_good_state(flags):
    train("--steps 2 --out run")
    good = CHECKPOINT.read_bytes()
    with pytest.raises(SystemExit, match=r"^error: training has diverged.*Step 2 is saved"):
        resume(f"--lr 1e10 {flags}")
    assert CHECKPOINT.read_bytes() == good
    resume("--lr 1e-3 --steps 4")
    assert state("run")["update.applied"] == 4


def test_a_directory_without_settings_resumes_only_if_the_command_states_the_run():
    Path("run").mkdir()
    assert_rejected(resume, "--steps 1 --device cpu", "no config.json")
    train("--resume --out run")
    assert logged("run", "step") == [1]


def test_a_run_on_data_in_its_own_units_samples_in_them_and_passes_them_on(own_code):
    Path("mine.py").write_text(Path("mine.py").read_text() + OWN_UNITS)
    flags = "--network mine:Flat --data mine:millimetres"
    train(f"{flags} --out run")
    train(f"{flags} --init-from run --out second")
    for run in ("run", "second"):
        samples = diffperf.load(run, network="mine:Flat").sample(64)
        assert abs(samples.mean() - 400) < 30 and 5 < samples.std() < 100
    assert_rejected(train, f"{flags} --init-from run --sigma-data 0.5", "normalisation statistics")


OWN_UNITS = """

class Flat(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x, t, s):
        return super().forward(x)


def millimetres():
    return 400 + 30 * torch.randn(64, 2)
"""
