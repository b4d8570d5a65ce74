"""Starting from weights, stopping on divergence, the log's extras, and run directories of earlier releases."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from diffperf import encode, train
from diffperf.compat.weights import convert
from diffperf.data.latents import VAE
from diffperf.runs.model import TrainedModel
from diffperf.training.trainer import Trainer
from tests.compat.test_weights import build, released
from tests.training.commands import assert_rejected, logged, run_sample, run_train

pytestmark = pytest.mark.usefixtures("empty_working_directory")

RELEASED = Path(__file__).parents[1] / "training/released"


def weights(run, group):
    state = load_file(f"{run}/checkpoint.safetensors")
    return {name.removeprefix(group): value for name, value in state.items() if name.startswith(group)}


@pytest.mark.parametrize("objective", ["imm", "td"])
def test_a_run_directory_of_version_0_1_samples_and_continues_as_it_did(objective):
    shutil.copytree(RELEASED / objective, "run")
    run_sample("run --num 2 --device cpu --out samples.npy")
    np.testing.assert_allclose(np.load("samples.npy"), np.load(RELEASED / f"{objective}-samples.npy"), atol=1e-4)
    train.main(["--resume", "--out", "run", "--steps", "5", "--device", "cpu"])
    lines = (RELEASED / f"{objective}-continued.jsonl").read_text().splitlines()
    assert logged("run", "loss") == pytest.approx([json.loads(line)["loss"] for line in lines], rel=1e-3)


@pytest.mark.slow
def test_init_from_starts_every_copy_from_the_ema_weights():
    run_train("--objective edm --steps 2 --ema-ramp 1 --out edm")
    start = weights("edm", "average.")
    save_file(start, "plain.safetensors")
    for index, source in enumerate(["edm", "edm/checkpoint.safetensors", "plain.safetensors"]):
        run_train(f"--objective td --init-from {source} --lr 1e-12 --seed 1 --steps 1 --out td{index}")
        for group in ("network.", "average.", "target."):
            assert_close(weights(f"td{index}", group), start, atol=1e-9, rtol=0)
    assert_rejected(run_train, "--objective edm --channels 12 --init-from edm", r"another network: .* has \(128,\)")
    torch.save(start, "weights.pt")
    assert_rejected(run_train, "--objective edm --init-from weights.pt", "pickles are never loaded")
    shutil.rmtree("edm")
    run_train("--resume --out td0 --steps 2")
    assert logged("td0", "step") == [1, 2]


def test_init_from_takes_the_weights_of_a_released_network():
    save_file(released("edm-ncsn"), "released.safetensors")
    np.save("images.npy", np.zeros((8, 2, 8, 8), np.uint8))
    flags = "--objective edm --data images.npy --init-from released.safetensors --attention --multipliers 2 1 1"
    assert_rejected(run_train, flags, "released")
    run_train(f"{flags} --network ncsn++ --lr 1e-12 --steps 1 --out run")
    assert_close(weights("run", "network."), convert(released("edm-ncsn"), build("edm-ncsn")), atol=1e-9, rtol=0)


def test_lasting_non_finite_losses_stop_the_run_and_preserve_its_checkpoint(monkeypatch):
    original = Trainer.backward
    monkeypatch.setattr(Trainer, "backward", lambda self, x0, *rest: original(self, x0 / (not self.steps), *rest))
    with pytest.raises(
        SystemExit, match=r"^error: .*not finite in each of steps 2 to 6.*Step 1 is saved; continue with --resume"
    ):
        run_train("--objective edm --steps 100 --patience 5 --checkpoint-every 1 --out run")
    assert load_file("run/checkpoint.safetensors")["update.skipped"] == 0


def test_occasional_non_finite_losses_do_not(monkeypatch):
    original, calls = Trainer.backward, []

    def corrupt_two_in_three(self, x0, *rest):
        calls.append(1)
        return original(self, x0 * torch.nan if len(calls) % 3 else x0, *rest)

    monkeypatch.setattr(Trainer, "backward", corrupt_two_in_three)
    run_train("--steps 9 --patience 3 --out run")
    assert logged("run", "skipped_steps")[-1] == 6


@pytest.mark.slow
def test_evaluation_and_tensorboard_report_on_a_run_without_changing_it():
    flags = "--labels --label-dropout 0.1 --objective edm --log-every 3"
    extras = "--tensorboard --eval.every 2 --eval.features pixels --eval.samples 20 --eval.steps 2"
    run_train(f"{flags} --steps 5 --out plain")
    run_train(f"{flags} --steps 3 --out run {extras}")
    run_train(f"{flags} --steps 5 --out run --resume --eval.samples 30")
    assert_close(weights("run", ""), weights("plain", ""), atol=0, rtol=0)

    results = {number: r for number, r in zip(logged("run", "step"), logged("run", "evaluation"), strict=True) if r}
    assert {number: (r["features"], r["samples"], r["seed"]) for number, r in results.items()} == {
        2: ("pixels", 20, 0),
        4: ("pixels", 30, 0),
    }
    assert all(len(bins) == 10 for bins in logged("run", "loss_by_time"))
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(logged("run", "loss"))
    distances = {event.step: event.value for event in events.Scalars("evaluation/distance")}
    assert distances == pytest.approx({number: result["distance"] for number, result in results.items()})


def test_a_signal_aborts_an_evaluation(monkeypatch):
    original, drawn = TrainedModel.generate_images, []

    def images(self, **options):
        for batch in original(self, **options):
            signal.raise_signal(signal.SIGTERM)
            drawn.append(batch)
            yield batch

    monkeypatch.setattr(TrainedModel, "generate_images", images)
    with pytest.raises(SystemExit, match="143"):
        run_train("--steps 9 --eval.every 2 --eval.features pixels --eval.samples 80 --out run")
    assert len(drawn) == 1 and logged("run", "evaluation") == [None] * 3
    assert load_file("run/checkpoint.safetensors")["update.applied"] == 3


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert_rejected(run_train, "--tensorboard", r"diffperf\[tensorboard\]")


@pytest.mark.slow
def test_a_run_on_latents_samples_images_through_its_vae():
    from diffusers import AutoencoderKL

    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=2,
    ).save_pretrained("vae")
    np.save("images.npy", np.random.default_rng(0).integers(256, size=(6, 3, 16, 16), dtype=np.uint8))
    encode.main(["images.npy", "--out", "latents.zip", "--vae", "vae", "--device", "cpu"])
    assert_rejected(run_train, "--data latents.zip --flips", "apply to images")
    assert_rejected(run_train, "--data latents.zip --labels", "no class labels")
    run_train("--data latents.zip --vae vae --sigma-data 2 --steps 1 --out run")
    run_sample("run --num 3 --out images-out.npy")
    run_sample("run --num 3 --no-decode --out latents.npy")
    latents = torch.from_numpy(np.load("latents.npy"))
    assert latents.shape == (3, 4, 8, 8) and latents.abs().max() > 1
    assert_close(torch.from_numpy(np.load("images-out.npy")), VAE("vae", torch.device("cpu")).decode(latents))
