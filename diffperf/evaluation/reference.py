"""The images that samples are compared with."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch

from diffperf.data.batches import convert_to_float_images, read_in_order, split_range
from diffperf.data.dataset import Dataset
from diffperf.data.latents import DEFAULT_VAE, VAE, sample_latents

_SEED = 0  # Not the samples' seed, so that every evaluation shares one reference.


class Reference:
    """A fixed random subset of a dataset. Latents are sampled as in training, and decoded."""

    def __init__(
        self, dataset: Dataset, count: int | None, batch_size: int, vae: str | None, device: torch.device
    ) -> None:
        count = len(dataset) if count is None else count
        if not 2 <= count <= len(dataset):
            raise ValueError(f"the reference needs from 2 images to the {len(dataset)} that the data has, not {count}")
        self._dataset, self._batch_size, self.count = dataset, batch_size, count
        self._indices = np.sort(np.random.default_rng(_SEED).permutation(len(dataset))[:count])
        name = vae or dataset.vae or DEFAULT_VAE
        self._vae = VAE(name, device, dataset.convention, dataset.encoder) if dataset.latent else None
        self._first = self._to_images(dataset.read(self._indices[:1]), slice(1))
        self.shape: tuple[int, ...] = self._first.shape[1:]

    def compute_digest(self) -> str:
        """Hash every row, where a fingerprint covers only some. The first image stands for the VAE that decoded it."""
        digest = hashlib.sha256(repr((self.shape, self._dataset.shape)).encode() + self._first.tobytes())
        for rows in read_in_order(self._dataset, self._batch_size, self._indices):
            digest.update(rows.tobytes())
        return digest.hexdigest()

    def iterate_images(self) -> Iterator[np.ndarray]:
        rows = read_in_order(self._dataset, self._batch_size, self._indices)
        return map(self._to_images, rows, split_range(self.count, self._batch_size))

    def _to_images(self, rows: np.ndarray, part: slice) -> np.ndarray:
        if self._vae is None:
            return convert_to_float_images(rows)
        latents = sample_latents(rows, _SEED, self._indices[part], self._dataset.convention)
        return self._vae.decode(torch.from_numpy(latents)).cpu().numpy()
