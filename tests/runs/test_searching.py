"""What a search over settings needs: --config, the held-out loss, --minutes and diffperf.compare."""

import codecs
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from torch.testing import assert_close

from diffperf import compare
from diffperf import train as train_command
from diffperf.data.dataset import ArrayDataset
from diffperf.runs import stopping
from diffperf.runs.config import config_to_flags
from diffperf.runs.log import read_records
from diffperf.runs.plots import save_loss_plot
from diffperf.runs.run_directory import RunDirectory
from tests.runs.helpers import score, state, train
from tests.training.commands import assert_rejected, logged


def read_flags(run):
    return config_to_flags(RunDirectory(Path(run)).read_config()[0])


def test_flags_override_a_toml_file():
    text = "lr = 0.25e-3\r\nflips = true\r\nseed = 5\r\n"
    text += "betas = [0.5, 0.9]\r\n[imm]\r\nt_min = 0.01\r\n[model]\r\nblocks = 2\r\n"
    Path("a.toml").write_bytes(codecs.BOM_UTF8 + text.encode())
    train("--config a.toml --seed 7 --out run")
    expected = {"lr": 0.25e-3, "flips": True, "seed": 7, "betas": (0.5, 0.9), "imm.t-min": 0.01, "blocks": 2}
    assert read_flags("run").items() >= expected.items()


def test_a_runs_own_config_repeats_it_without_warnings(capsys):
    train("--objective td --steps 2 --td.lam 0.3 --lr-schedule cosine --out first")
    train_command.main(["--config", "first/config.json", "--out", "second"])
    assert_close(state("second"), state("first"), rtol=0, atol=0)
    train_command.main(["--config", "first", "--steps", "3", "--out", "third"])
    assert read_flags("third")["decay-steps"] == 3 and "warning" not in capsys.readouterr().err


def test_a_config_file_makes_no_code_run(own_code):
    Path("a.toml").write_text('network = "mine:anything"')
    assert_rejected(train, "--config a.toml", "never makes code run; add --network mine:anything")


def test_held_out_samples_never_train_and_their_noise_is_fixed(monkeypatch):
    original, read = ArrayDataset.read_training_samples, []
    monkeypatch.setattr(
        ArrayDataset,
        "read_training_samples",
        lambda self, rows, *rest: read.append(set(rows)) or original(self, rows, *rest),
    )
    train("--held-out 5 --steps 10 --lr 1e-12 --workers 1 --out run")
    held, trained = read[0], set().union(*read[1:])
    assert len(held) == 5 and held | trained == set(range(16)) and not held & trained
    first, second = filter(None, logged("run", "held_out_loss"))
    assert first == pytest.approx(second, rel=1e-5) and len(set(logged("run", "loss"))) == 10


def test_the_plot_has_a_panel_for_the_held_out_loss_and_the_scores():
    from PIL import Image

    train("--held-out 4 --steps 2 --eval.every 1 --eval.features pixels --eval.samples 4 --out run")
    records = read_records(Path("run/metrics.jsonl"))
    save_loss_plot(records, Path("all.png"))
    save_loss_plot([{"step": 1, "loss": 1.0}], Path("plain.png"))
    lower = np.asarray(Image.open("all.png").convert("RGB"))[Image.open("plain.png").height :]
    assert all((half == (31, 119, 180)).all(-1).any() for half in np.split(lower, 2, axis=1))


@pytest.mark.parametrize(("flags", "last"), [("", 11), ("--steps 6", 6)])
def test_minutes_end_a_run_on_time_with_its_schedule_complete(flags, last, monkeypatch):
    class Clock:
        monotonic = itertools.count(0, 5.5).__next__

    monkeypatch.setattr(stopping, "time", Clock)
    common = "--device cpu --data data.npy --channels 8 --multipliers 1 --batch-size 8 --log-every 1 --warmup-steps 0"
    train_command.main(f"{common} --minutes 1.02 --lr 0.01 --lr-schedule linear --out run {flags}".split())
    settings = json.loads(Path("run/config.json").read_text())["settings"]
    assert logged("run", "step")[-1] == settings["steps"] == settings["update"]["decay_steps"] == last
    assert logged("run", "lr")[-1] == pytest.approx(0.01 / last)


def test_runs_are_compared_by_their_scores_and_their_differences(capsys):
    for name, flags in {"_a$": "--lr 1e-9", "b": "--lr 1e-2 --imm.k 5"}.items():
        train(f"--steps 4 --eval.every 2 --eval.features pixels --eval.samples 8 --out {name} {flags}")
    score("b --num 8 --steps 1")
    capsys.readouterr()
    compare.main(["_a$", "b", "--out", "chart.png"])
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines()[:3])
    scores = {run: logged(run, "evaluation")[-1]["distance"] for run in ("_a$", "b")}
    assert header[-2:] == ["lr", "imm.k"] and "seed" not in header
    assert [(row[0], row[3]) for row in rows] == [(run, f"{scores[run]:.4g}") for run in sorted(scores, key=scores.get)]
    assert {row[0]: row[4] == "-" for row in rows} == {"_a$": True, "b": False} and Path("chart.png").stat().st_size


@pytest.mark.parametrize(("side", "levels"), [(8, 2), (32, 3), (64, 4)])
def test_the_default_network_follows_the_images(side, levels, capsys):
    train_command.main(f"--data data.npy --resolution {side} --dry-run".split())
    printed = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines() if ": " in line)
    assert len(printed["multipliers"].split()) == levels and int(printed["channels"]) >= side
