from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.torch import load_file

from diffperf import evaluate
from tests.training.commands import run_train


def train(flags):
    """Train the smallest network, on data.npy unless `flags` name other data."""
    run_train(f"--multipliers 1 --steps 1 {'' if '--data ' in flags else '--data data.npy'} {flags}")


def score(flags):
    evaluate.main(f"--device cpu --features pixels {flags}".split())


def state(run, prefix=""):
    saved = load_file(f"{run}/checkpoint.safetensors")
    return {name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)}


def save_classes(directory, counts):
    generator = np.random.default_rng(0)
    for label, count in enumerate(counts):
        Path(directory, str(label)).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(generator.integers(256, size=(4, 4), dtype=np.uint8)).save(
                f"{directory}/{label}/{index}.png"
            )
