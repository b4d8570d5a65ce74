"""Latents in EDM2's format: a .npy of means and standard deviations for each image, and dataset.json."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from diffperf.data.dataset import Dataset, UnreadableDataError, select_fingerprint_indices
from diffperf.data.labels import MANIFEST, VERSION, VERSION_KEY, Manifest
from diffperf.data.latents import CHANNELS, CONVENTIONS, DEFAULT_VAE, sample_latents
from diffperf.data.listing import File
from diffperf.data.reading import ReadOptions


class LatentFiles(Dataset):
    latent = True
    used_flags = ("latents", "vae")

    def __init__(self, files: list[File], labels: np.ndarray | None, manifest: Manifest, reading: ReadOptions) -> None:
        self._files, self.count, self.labels, self.encoder = files, len(files), labels, manifest.encoder
        self.convention, root = reading.latents or manifest.convention or "imm", files[0].root
        if manifest.convention not in ("", self.convention):
            raise ValueError(f"--latents {self.convention} contradicts {root}, encoded as {manifest.convention}")
        self.vae = reading.vae or manifest.vae or CONVENTIONS[self.convention].vae
        self.shape = (CHANNELS, *_read_moments(files[0]).shape[1:])
        moments = self.read(np.array(select_fingerprint_indices(self.count)))
        self._fingerprint = hashlib.sha256(moments.data).hexdigest()
        if not manifest.convention and (reading.latents is None or reading.latents_inherited):
            _check_means(moments[:, :CHANNELS].mean(axis=(0, 2, 3)), self.convention, root)

    def read(self, indices: np.ndarray) -> np.ndarray:
        rows = np.empty((len(indices), 2 * CHANNELS, *self.shape[1:]), self.dtype)
        for row, index in zip(rows, indices, strict=True):
            file = self._files[index]
            moments = _read_moments(file)
            if moments.shape != row.shape:
                raise UnreadableDataError(f"{self._files[0]} has the shape {row.shape} but {file} has {moments.shape}")
            row[:] = moments
        return rows

    def read_training_samples(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> np.ndarray:
        return sample_latents(self.read(indices), seed, positions, self.convention)


def _read_moments(file: File) -> np.ndarray:
    with file.open() as (stream, size):
        content = io.BytesIO(stream.read(size))
        try:
            moments = np.lib.format.read_array(content, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"it is damaged, or not a .npy array of numbers: {error}") from error
        if content.read(1):
            raise ValueError("it has trailing bytes after its array; call np.save once for each file")
        if moments.dtype.kind != "f" or moments.ndim != 3 or len(moments) != 2 * CHANNELS or not moments.size:
            found = f"{moments.shape} of {moments.dtype}"
            raise ValueError(f"a latent is ({2 * CHANNELS}, H, W) floats, means then stds, not {found}")
        if not np.isfinite(moments).all():
            raise ValueError("it holds NaN or infinity")
        if moments[CHANNELS:].min() < 0:
            raise ValueError(f"its last {CHANNELS} channels must be standard deviations, but some are negative")
    return moments


def _check_means(means: np.ndarray, convention: str, path: Path) -> None:
    distances = {name: np.square(means - statistics.means).sum() for name, statistics in CONVENTIONS.items()}
    nearest = min(distances, key=distances.__getitem__)
    if 2 * distances[nearest] < distances[convention]:
        raise ValueError(
            f"the channel means of {path}, {', '.join(f'{mean:.2f}' for mean in means)}, suggest --latents {nearest}, "
            f"not {convention}; add --latents with the convention that made them"
        )


def write_latents(
    path: Path,
    moments: Iterable[np.ndarray],
    labels: np.ndarray | None,
    convention: str = "imm",
    vae: str = DEFAULT_VAE,
    encoder: str = "",
) -> None:
    """Write a zip with one member for each array of `moments`."""
    names = []
    with zipfile.ZipFile(path, "w") as archive:
        for index, row in enumerate(moments):
            names.append(f"{index // 1000:05d}/img-mean-std-{index:08d}.npy")
            with archive.open(names[-1], "w") as member:
                np.save(member, np.ascontiguousarray(row, np.float32))
        pairs = None if labels is None else list(zip(names, labels.tolist(), strict=True))
        origin = {VERSION_KEY: VERSION, "convention": convention, "vae": vae, "encoder": encoder}
        archive.writestr(MANIFEST, json.dumps({"labels": pairs, **origin}))
