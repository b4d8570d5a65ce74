"""A cheap score for small images: the Fréchet distance of a small classifier's features.

The classifier is trained once on the data's labels, and is cached. No generator is trained on its features.
"""

import os
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from diffperf.data.batches import convert_to_float_images
from diffperf.evaluation.frechet import compute_frechet_distance, compute_statistics
from diffperf.runtime.files import write_atomically

MAX_IMAGE_COUNT, STEP_COUNT, BATCH_SIZE = 20_000, 800, 64


def _create_network(channels, classes):
    def create_layer(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()

    pool = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, 64), nn.ReLU()
    body = nn.Sequential(*create_layer(channels, 16, 1), *create_layer(16, 32, 2), *create_layer(32, 64, 2), *pool)
    return nn.Sequential(body, nn.Linear(64, classes))


class Classifier:
    """`dataset` comes from `diffperf.data.sources.open_dataset`, and has labels."""

    def __init__(self, dataset):
        rows = np.sort(np.random.default_rng(0).permutation(len(dataset))[:MAX_IMAGE_COUNT])
        images, labels = (
            torch.from_numpy(convert_to_float_images(dataset.read(rows))),
            torch.from_numpy(dataset.labels[rows]),
        )
        name = f"{dataset.fingerprint()[:16]}-{'x'.join(map(str, dataset.shape))}.safetensors"
        path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "diffperf", "classifiers", name)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.network = _create_network(dataset.shape[0], dataset.classes)
            if not path.exists():
                self._train_network(images, labels)
                path.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(path) as partial:
                    save_file(self.network.state_dict(), partial)
        self.network.load_state_dict(load_file(path))
        self.network.eval()
        self.reference = self._fit_features(images)

    def _train_network(self, images, labels):
        optimizer = torch.optim.Adam(self.network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEP_COUNT)
        for rows in torch.randint(len(images), (STEP_COUNT, BATCH_SIZE)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.network(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()

    @torch.no_grad()
    def _fit_features(self, images):
        return compute_statistics(self.network[0](batch) for batch in images.split(500))

    def compute_distance(self, samples):
        """Return the Fréchet distance from the data of (N, C, H, W) images in [-1, 1]. Lower is better."""
        return compute_frechet_distance(self._fit_features(samples.clamp(-1, 1)), self.reference)
