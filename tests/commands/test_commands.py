import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from diffperf import ops, train
from diffperf.runs.run_directory import RunDirectory
from diffperf.runtime import checkpoint
from tests.training.commands import RUN_FILES, assert_rejected, contents, logged, run_sample, run_train

pytestmark = pytest.mark.usefixtures("empty_working_directory")


@pytest.fixture
def trained():
    run_train("--steps 2 --multipliers 1 --out run")


@pytest.mark.slow
def test_the_commands_run_as_plain_python(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(train.__file__).parents[1]))

    def python(arguments):
        return subprocess.run([sys.executable, "-m", *arguments.split()], capture_output=True, text=True, check=True)

    output = python("diffperf.train --fused --steps 2 --device cpu").stdout
    assert f"backend: {ops.select_backend(torch.device('cpu'))} on cpu" in output and "images/s" in output
    assert {path.name for path in Path("runs/imm").iterdir()} == RUN_FILES
    assert len({path.stat().st_mode for path in Path("runs/imm").iterdir()}) == 1
    python("diffperf.sample runs/imm --num 3 --out samples.npy")
    assert np.load("samples.npy").shape == (3, 1, 8, 8)


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ((28, 28), "--objective edm --network ncsn++"),
        ((3, 24, 40), "--objective td --activation-checkpointing"),
        ((1, 8, 8), "--objective consistency --flips --augment 0.5 --imm.schedule cosine"),
        ((1, 7, 9), "--objective td --td.family ve --td.span 2 --accumulate 2 --multipliers 1 1 1"),
        pytest.param((4, 8, 10), "--objective imm --network dit-s --patch 4 --no-fused", marks=pytest.mark.slow),
    ],
)
def test_own_images_train_and_sample(shape, flags):
    np.save("images.npy", np.random.default_rng(0).integers(256, size=(5, *shape), dtype=np.uint8))
    run_train(f"--data images.npy --steps 1 --out run {flags}")
    Path("images.npy").unlink()
    run_sample("run --num 10 --batch-size 4 --steps 6 --out samples.npy")
    samples = np.load("samples.npy")
    assert samples.shape == (10, *(1, *shape)[-3:]) and samples.dtype == np.float32
    assert np.abs(samples).max() <= 1 and samples.std() > 0.1


@pytest.mark.parametrize("flags", ["--dropout 0.2 --precision fp16", "--objective td --optimizer radam"])
def test_a_resumed_run_ends_where_the_uninterrupted_one_does(flags):
    run_train(f"--steps 7 --multipliers 1 --out whole {flags}")
    run_train(f"--steps 3 --multipliers 1 --out broken {flags}")
    with Path("broken/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 9.0}\n{"step": 5, "lo')
    train.main(["--resume", "--out", "broken", "--steps", "7"])
    assert_close(*(load_file(f"{run}/checkpoint.safetensors") for run in ("whole", "broken")), atol=0, rtol=0)
    assert logged("broken", "step") == [1, 2, 3, 4, 5, 6, 7]
    assert logged("broken", "loss") == logged("whole", "loss")


def test_the_seed_changes_the_run(trained):
    run_train("--steps 2 --multipliers 1 --out other --seed 1")
    assert logged("other", "loss") != logged("run", "loss")


def test_a_second_default_run_gets_its_own_directory():
    run_train("--steps 1")
    first = contents("runs/imm")
    run_train("--steps 2")
    assert contents("runs/imm") == first and logged("runs/imm-2", "step") == [1, 2]


def test_a_run_is_protected(trained):
    np.save("other.npy", np.zeros((1797, 1, 8, 8), np.float32))
    assert_rejected(run_train, "--out run", "not empty")
    assert_rejected(run_train, "--out other.npy", "exists")
    assert_rejected(run_train, "--out run --resume --seed 1", "--seed 1: the run has 0")
    assert_rejected(run_train, "--out run --resume --imm.k 3", "--imm.k")
    assert_rejected(run_train, "--out run --resume --data other.npy", "other images")
    assert_rejected(run_train, "--out run --resume --steps 1", "already at step 2")
    with RunDirectory(Path("run")).hold_lock():
        assert_rejected(run_train, "--out run --resume --steps 3", "another process")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch-size 6", "multiple of the particles"),
        ("--steps 0", "--steps must be positive"),
        ("--lr nan", "--lr"),
        ("--seed -1", "--seed"),
        ("--ema-decay 1", "--ema-decay"),
        ("--data missing.npy", "missing.npy"),
        ("--data .", "not a .npy"),
        ("--device gpu", "--device"),
        ("--device cuda:99", "not available"),
        ("--cuda-graphs", "needs a GPU"),
        ("--multipliers 1 1 1 1 1", "sides of at least 16"),
        ("--network dit-s --dropout 0.1", "--dropout"),
        ("--accumulate 3", "multiple of the particles of a group .4. times --accumulate .3."),
        ("--network dit-s --augment 0.1", "--augment"),
        ("--label-dropout 0.1", "needs --labels"),
        ("--objective gmmn --labels", "gmmn"),
        ("--objective consistency --imm.particles 2", "--imm.particles 1"),
        ("--imm.schedule cosine --imm.parameterization euler_fm", "needs --imm.schedule fm"),
        ("--imm.mapping lambda --imm.t-min 0", "above 0"),
        ("--objective td --td.family ddpm --td.span 1.5", "must be integers"),
        ("--objective td --td.family ve --td.span 17", "17 steps"),
        ("--objective td --td.eta 0.5", "ddim only"),
        ("--preset edm-cifar10", "needs --data"),
        ("--init-from nowhere", "does not exist"),
        ("--objective edm --eval.every 1 --eval.features pixels --eval.steps 1", "at least 2"),
        ("--resume", "needs --out"),
        ("--resume --out nowhere", "no config.json"),
    ],
)
def test_bad_flags_are_explained_and_leave_nothing_behind(flags, message):
    assert_rejected(run_train, flags, message)
    assert not any(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "min_gap", "second_time"),
    [
        ("", 0, "stride"),
        ("--precision fp16", 1e-4, "stride"),
        ("--precision fp16 --imm.min-gap 0 --imm.second-time identity", 0, "identity"),
        ("--precision bf16", 1 / 16, "stride"),
    ],
)
def test_16_bit_imm_follows_the_papers_advice(flags, min_gap, second_time):
    run_train(f"--steps 1 --out run {flags}")
    imm = json.loads(Path("run/config.json").read_text())["settings"]["imm"]
    assert (imm["min_gap"], imm["second_time"]) == (min_gap, second_time)


def test_divergence_is_an_error_and_the_log_stays_json():
    with pytest.raises(SystemExit, match=r"^error: training has diverged.*Nothing was saved yet"):
        run_train("--objective edm --lr 1e30 --steps 3 --out run")
    assert logged("run", "loss")[-1] is None and logged("run", "skipped_steps") == [0, 1, 2]


def test_a_failed_write_leaves_the_last_checkpoint(trained, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half a checkpoint")
        raise OSError("No space left on device")

    before = Path("run/checkpoint.safetensors").read_bytes()
    monkeypatch.setattr(checkpoint, "save_file", fill_the_disk)
    with pytest.raises(SystemExit, match="No space"):
        run_train("--resume --out run --steps 3")
    assert Path("run/checkpoint.safetensors").read_bytes() == before
    assert {path.name for path in Path("run").iterdir()} == RUN_FILES


class LeavesATrace:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_foreign_files_are_rejected_and_no_pickle_runs(trained):
    path = Path("run/checkpoint.safetensors")
    save_file({}, path, metadata={"format": "diffperf", "version": "99"})
    assert_rejected(run_sample, "run --out a.npy", "version 99")
    torch.save(LeavesATrace(), path)
    assert_rejected(run_sample, "run --out a.npy", "damaged")
    assert_rejected(run_train, "--resume --out run --steps 3", "damaged")
    for text, message in [('{"version": 99}', "version 99"), ("[1", "config.json"), ("[]", "config.json")]:
        Path("run/config.json").write_text(text)
        assert_rejected(run_sample, "run --out a.npy", message)


def test_a_config_from_before_a_setting_existed_still_loads(trained):
    saved = json.loads(Path("run/config.json").read_text())
    del saved["settings"]["td"], saved["settings"]["update"]["warmup_steps"]
    Path("run/config.json").write_text(json.dumps(saved))
    run_train("--resume --out run --steps 3")
    assert logged("run", "step") == [1, 2, 3]


def test_samples_come_from_the_ema_and_depend_only_on_seed_and_index(trained):
    run_sample("run --num 10 --out a.npy")
    state = load_file("run/checkpoint.safetensors")
    state["network.head.conv.bias"] += 1
    checkpoint.save_checkpoint(Path("run/checkpoint.safetensors"), state, 2)
    run_sample("run --num 7 --batch-size 3 --out b.npy")
    run_sample("run --num 10 --seed 1 --out c.npy")
    np.testing.assert_allclose(np.load("b.npy"), np.load("a.npy")[:7], atol=1e-5)
    assert not np.allclose(np.load("c.npy"), np.load("a.npy"), atol=0.1)


def test_images_show_the_samples(trained):
    for out in ("a.npy", "new/grid.PNG", "directory"):
        run_sample(f"run --num 5 --out {out}")
    pixels = np.rint((np.load("a.npy")[:, 0] + 1) * 127.5)
    np.testing.assert_array_equal([Image.open(path) for path in sorted(Path("directory").iterdir())], pixels)
    np.testing.assert_array_equal(np.asarray(Image.open("new/grid.PNG"))[::8, ::8][9:17, 9:17], pixels[4])


def test_sampling_overwrites_only_on_request(trained):
    assert_rejected(run_sample, "run --out run/samples.png", "exists")
    assert_rejected(run_sample, "run --out run --overwrite", "not empty")
    assert_rejected(run_sample, "run --out a.jpg", ".jpg")
    assert_rejected(run_sample, "run --out a.npy --num 0", "--num")
    before = Path("run/samples.png").read_bytes()
    run_sample("run --out run/samples.png --num 1 --overwrite")
    assert Path("run/samples.png").read_bytes() != before


@pytest.mark.gpu
def test_a_run_with_cuda_graphs_follows_the_eager_one_and_resumes():
    flags = "--device cuda --objective td --dropout 0.1"
    run_train(f"{flags} --steps 10 --out eager --no-cuda-graphs")
    run_train(f"{flags} --steps 5 --out graphed")
    run_train(f"{flags} --steps 10 --out graphed --resume")
    assert logged("graphed", "loss") == pytest.approx(logged("eager", "loss"), rel=1e-2)
