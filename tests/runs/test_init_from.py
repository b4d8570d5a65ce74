"""The settings that weights and latents depend on travel with them, are inherited, and cannot be contradicted."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import diffperf
from diffperf import encode
from diffperf import train as train_command
from diffperf.data.latents import VAE
from diffperf.model_utils import find_module_attribute
from diffperf.runs.config import config_to_flags
from diffperf.runs.model import TrainedModel
from diffperf.runs.run_directory import RunDirectory
from tests.runs.helpers import save_classes, score, state, train
from tests.training.commands import assert_rejected, run_sample


def read_flags(run):
    return config_to_flags(RunDirectory(Path(run)).read_config()[0])


def test_init_from_inherits_the_prediction_settings_and_the_architecture_even_from_a_lone_file():
    train("--precision fp16 --imm.schedule cosine --imm.parameterization identity --sigma-data 0.3 --out first")
    shutil.copy("first/checkpoint.safetensors", "lone.safetensors")
    expected = {"imm.second-time": "stride", "imm.schedule": "cosine", "imm.parameterization": "identity"}
    expected |= {"sigma-data": 0.3, "channels": 8, "multipliers": (1,), "precision": "fp32"}
    for index, source in enumerate(["first", "lone.safetensors"]):
        train_command.main(f"--init-from {source} --data data.npy --batch-size 8 --steps 1 --out run{index}".split())
        assert read_flags(f"run{index}").items() >= expected.items()
    for flag in (
        "--imm.second-time identity",
        "--imm.schedule fm",
        "--sigma-data=0.5",
        "--imm.parameterization simple_edm",
    ):
        assert_rejected(
            train, f"--init-from lone.safetensors {flag}", f"was trained with {flag.replace('=', ' ').split()[0]}"
        )


def test_a_run_of_version_0_1_passes_its_time_embedding_on():
    shutil.copytree(Path(__file__).parents[1] / "training/released/imm", "old")
    train("--init-from old --channels 4 --precision fp16 --out run")
    assert read_flags("run")["imm.second-time"] == "identity"
    assert_rejected(train, "--init-from old --channels 4 --imm.target tangent", "embeds 1000·t.*--imm.time-scale 1000")
    train("--init-from old --channels 4 --imm.target tangent --imm.time-scale 1000 --out tangent")
    assert read_flags("tangent")["imm.time-scale"] == 1000


@pytest.mark.parametrize(
    ("group", "flags"),
    [("imm", "--objective consistency --imm.target tangent"), ("meanflow", "--objective meanflow --no-fused")],
)
def test_a_run_records_its_time_scale(group, flags):
    save_classes("classes", [4, 4])
    train(f"{flags} --{group}.time-scale 3 --data classes --labels --label-dropout 0.2 --out first")
    train("--resume --out first --data classes --steps 2")
    run = diffperf.load("first", device="cpu")
    assert find_module_attribute(run.network, "time_scale") == 3 and run.sample(2, guidance=2).isfinite().all()
    train(f"--objective {group} --init-from first --out second")
    assert read_flags("second")[f"{group}.time-scale"] == 3
    assert_rejected(train, f"{flags} --init-from first --{group}.time-scale 1", f"with --{group}.time-scale 3.0, not 1")
    other = "imm" if group == "meanflow" else "meanflow"
    assert_rejected(train, f"--objective {other} --init-from first", "trained with the prediction")


def test_weights_that_have_no_metadata_need_their_time_embedding_stated(capsys):
    train("--out first")
    save_file(state("first", "average."), "bare.safetensors")
    train("--init-from first --out second")
    assert "warning" not in capsys.readouterr().err
    assert_rejected(train, "--init-from bare.safetensors", "give --imm.second-time and --imm.time-scale")
    train("--init-from bare.safetensors --imm.second-time stride --imm.time-scale 10 --out third")
    assert "--imm.schedule fm" in capsys.readouterr().err


def test_settings_that_were_edited_against_the_checkpoint_are_rejected():
    train("--out run")
    config = Path("run/config.json")
    config.write_text(config.read_text().replace('"second_time": "stride"', '"second_time": "identity"'))
    assert_rejected(run_sample, "run --out a.npy", "trained with --imm.second-time stride, not identity")
    assert_rejected(train, "--resume --out run --steps 2", "second.time")


@pytest.mark.parametrize(
    ("flags", "table"), [("--data three --labels", "kept"), ("--data two --labels --augment 0.1", "new"), ("", None)]
)
def test_other_classes_cost_only_the_labels_weights(flags, table):
    save_classes("three", [1, 1, 1])
    save_classes("two", [1, 1])
    train("--data three --labels --out first")
    train(f"--init-from first --seed 1 --lr 1e-12 --out second {flags}")
    first, second = state("first", "average."), state("second", "average.")
    if table != "kept":
        del first["conditioning.label.table"]
    if table == "new":
        assert len(second.pop("conditioning.label.table")) == 3
        assert second.pop("conditioning.augment.weight").abs().max() < 1e-9
    assert_close(second, first, atol=1e-9, rtol=0)


def test_samples_have_the_datas_class_frequencies(monkeypatch):
    save_classes("skewed", [9, 1])
    save_classes("even", [2, 2])
    train("--data skewed --labels --out run")
    for name, flags, counts in (("a", "", [18, 2]), ("b", "--equal-classes", [10, 10])):
        run_sample(f"run --num 20 --batch-size 3 --out {name}.npz {flags}")
        assert np.bincount(np.load(f"{name}.npz")["arr_1"]).tolist() == counts

    drawn, original = [], TrainedModel.get_labels
    monkeypatch.setattr(TrainedModel, "get_labels", lambda *arguments: drawn.append(original(*arguments)) or drawn[-1])
    saved = json.loads(Path("run/config.json").read_text())
    del saved["data"]["class_counts"]  # As in version 0.1.
    Path("run/config.json").write_text(json.dumps(saved))
    score("run --num 20")
    score("run --num 20 --data even")
    assert [np.bincount(labels).tolist() for labels in drawn] == [[18, 2], [10, 10]]


def test_nearly_balanced_classes_are_cycled():
    save_classes("classes", [20, 21, 22])
    train("--data classes --labels --out run")
    run_sample("run --num 70 --out a.npz")
    assert np.load("a.npz")["arr_1"].tolist() == [index % 3 for index in range(70)]


@pytest.mark.slow
def test_latents_keep_their_vae_and_convention(capsys):
    from diffusers import AutoencoderKL

    for name, convention in (("own", "edm2"), ("other", "edm2"), ("own", "imm")):
        if not Path(name).exists():
            AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, latent_channels=4).save_pretrained(name)
        encode.main(f"data.npy --vae {name} --latents {convention} --out {name}-{convention}.zip --device cpu".split())
    train("--data own-edm2.zip --out run")
    run = diffperf.load("run", device="cpu")
    assert_close(run.sample(2), VAE("own", torch.device("cpu"), "edm2").decode(run.sample(2, decode=False)))
    assert_rejected(run_sample, "run --vae other --out a.npy", "other")
    assert_rejected(train, "--init-from run --data other-edm2.zip", "latents from the encoder of")
    assert_rejected(train, "--init-from run --data own-imm.zip", "--latents edm2")
    assert_rejected(train, "--resume --out run --data own-imm.zip --accept-changed-data", "--latents edm2")
    np.save("four.npy", np.zeros((8, 4, 4, 4), np.uint8))
    assert_rejected(train, "--init-from run --data four.npy", "on latents, not images")
    Path("own").rename("moved")
    np.save("rgb.npy", np.load("data.npy").repeat(3, axis=1))
    score("run --vae moved --num 4")
    capsys.readouterr()
    score("run --vae moved --num 4 --data rgb.npy")
    assert "no effect" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "idle"),
    [
        ("--td.span 1", "td.span"),
        ("--objective edm --imm.k=3", "imm.k"),
        ("--objective edm --target-precision fp16", "target-precision"),
        ("--imm.target tangent --target-precision fp16", "target-precision"),
        ("--target_decay 0.9", "target-decay"),
        ("--imm.c 2", "imm.c"),
        ("--patch 4", "patch"),
        ("--network dit-s --blocks 2", "blocks"),
        ("--attention 3", "attention"),
        ("--eval.samples 10", "eval.samples"),
        ("--vae some/name", "vae"),
        ("--accept-changed-data", "accept-changed-data"),
        ("--objective td --td.span 2 --target-decay 0.9 --eval.every 5 --eval.samples 10 --attention 4", None),
    ],
)
def test_a_flag_without_effect_gets_a_warning(flags, idle, capsys):
    train_command.main(f"--dry-run --data data.npy {flags}".split())
    warnings = capsys.readouterr().err.splitlines()
    assert [line.split(" has no effect")[0] for line in warnings] == [f"warning: --{idle}"] * bool(idle)


def test_ineffective_flags_of_the_other_commands_get_a_warning(capsys):
    train("--out run")
    run_sample("run --num 1 --out x.h5 --no-decode --vae some/name")
    assert_rejected(score, "run --data=", "--data is empty")
    printed = capsys.readouterr().err
    assert all(f"warning: {text}" in printed for text in (".h5", "--no-decode", "--vae"))
