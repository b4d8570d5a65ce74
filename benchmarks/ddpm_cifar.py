"""Distil google/ddpm-cifar10-32 with the defaults of diffperf.train, and compare 4 NFE with DDIM's 8.

Every stage stores its progress in one working directory, and continues from there after an interruption.
"""

import json
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import torch

import diffperf
from benchmarks.dinov2 import DinoScorer
from diffperf.data.batches import convert_to_float_images
from diffperf.data.sources import open_dataset
from diffperf.runs.log import read_records
from diffperf.runs.text_to_image import save_prompt_grid
from diffperf.runtime.files import write_atomically

MODEL = "google/ddpm-cifar10-32"
CHUNK_SIZE = 50
# These flags bound the memory and the logging overhead, and leave the update rule as it is by default.
FLAGS = "--accumulate 16 --held-out 0 --checkpoint-every 20 --log-every 1 --workers 1 --device cpu"


def has_logged_a_step(run):
    """A run that is terminated before its first step writes no checkpoint."""
    return (path := run / "metrics.jsonl").exists() and path.stat().st_size > 0


def train_model(directory, data_directory, cpu_seconds):
    """Run diffperf.train until it has used `cpu_seconds` in total, and return the seconds that it used."""
    run, ledger = directory / "run", directory / "cpu_seconds.json"
    seconds = earlier_seconds = json.loads(ledger.read_bytes()) if ledger.exists() else 0
    if seconds >= cpu_seconds and (run / "checkpoint.safetensors").exists():
        return seconds
    start = ["--resume"] if run.exists() else ["--init-from", MODEL, "--data", str(data_directory), *FLAGS.split()]
    with psutil.Popen([sys.executable, "-m", "diffperf.train", "--out", str(run), *start]) as process:
        is_terminating = False
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                seconds = earlier_seconds + sum(process.cpu_times()[:2])
                ledger.write_text(json.dumps(seconds))
                if seconds >= cpu_seconds and has_logged_a_step(run) and not is_terminating:
                    process.terminate()  # The command finishes its step and writes a checkpoint.
                    is_terminating = True
                process.wait(timeout=2)
    if not (run / "checkpoint.safetensors").exists():
        raise subprocess.CalledProcessError(process.returncode, "diffperf.train")
    return seconds


def generate_samples(directory, sample_chunk, sample_count):
    """Return `sample_count` images in [-1, 1]. `sample_chunk(index)` generates each chunk that is not cached."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{index:04d}.npy" for index in range(-(-sample_count // CHUNK_SIZE))]
    for index, path in enumerate(paths):
        if not path.exists():
            with write_atomically(path) as partial, partial.open("wb") as file:
                np.save(file, sample_chunk(index).numpy())
    return torch.from_numpy(np.concatenate([np.load(path) for path in paths]))[:sample_count]


def sample_pretrained(directory, step_count, sample_count):
    """Sample the pretrained model with its own DDIM scheduler."""
    from diffusers import DDIMScheduler, UNet2DModel

    unet, scheduler = UNet2DModel.from_pretrained(MODEL, use_safetensors=True), DDIMScheduler.from_pretrained(MODEL)
    diffperf.patch(unet)
    scheduler.set_timesteps(step_count)

    @torch.no_grad()
    def sample_chunk(index):
        x = torch.randn(CHUNK_SIZE, 3, 32, 32, generator=torch.Generator().manual_seed(index))
        for timestep in scheduler.timesteps:
            x = scheduler.step(unet(x, timestep).sample, timestep, x).prev_sample
        return x.clamp(-1, 1)

    return generate_samples(directory / f"pretrained-{step_count}", sample_chunk, sample_count)


def sample_distilled(directory, step_count, sample_count):
    """Sample the run's latest checkpoint."""
    model = diffperf.load(directory / "run", device="cpu")
    cache = directory / f"distilled-{model.step}-{step_count}"
    return generate_samples(cache, lambda index: model.sample(CHUNK_SIZE, steps=step_count, seed=index), sample_count)


def run_benchmark(directory, data_directory, cpu_seconds, sample_count):
    """Return the scores against as many test images, and write `directory`/samples.png."""
    directory.mkdir(parents=True, exist_ok=True)
    seconds = train_model(directory, data_directory / "train", cpu_seconds)
    rows = {
        "pretrained, 8 steps": sample_pretrained(directory, 8, sample_count),
        "distilled, 4 steps": sample_distilled(directory, 4, sample_count),
    }
    test_set = open_dataset(str(data_directory / "test"))
    indices = np.sort(np.random.default_rng(0).permutation(len(test_set))[:sample_count])
    scorer = DinoScorer(torch.from_numpy(convert_to_float_images(test_set.read(indices))))
    save_prompt_grid({name: images[:8] for name, images in rows.items()}, [""] * 8, directory / "samples.png")
    steps = read_records(directory / "run" / "metrics.jsonl")[-1]["step"]
    distances = {name: scorer.compute_distance(images) for name, images in rows.items()}
    return {"seconds": round(seconds), "steps": steps, "samples": sample_count, "distances": distances}
