"""Latents and prompt embeddings of captioned images, computed once and read from the disk cache."""

import hashlib
import math
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from diffperf.data.batches import convert_to_float_images
from diffperf.data.buckets import Bucket
from diffperf.data.captioned import CaptionedImages, open_captioned_images
from diffperf.data.dataset import Dataset
from diffperf.data.latents import sample_posterior
from diffperf.data.reading import Split
from diffperf.data.tensor_cache import TensorCache
from diffperf.data.workers import get_default_worker_count

_PIXELS_PER_CALL = 2**20
_PROMPTS_PER_CALL = 16


class PipelineEncoder(Protocol):
    """A pipeline's VAE and text encoders. The methods are called only for what the cache lacks."""

    @property
    def identity(self) -> str:
        """A string that changes whenever the encoders' outputs would."""

    @property
    def size_multiple(self) -> int:
        """Image heights and widths must be multiples of it."""

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map (n, 3, H, W) in [-1, 1] to the posterior's (n, C, h, w) mean and std, in the denoiser's scale."""

    def encode_prompts(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        """Return (n, ...) embeddings by name. Their other dimensions must not depend on the prompts."""

    def encode_negative_prompt(self) -> dict[str, Tensor]:
        """Return the (1, ...) embeddings of the unconditional branch of classifier-free guidance."""


def open_captioned_dataset(
    source: str,
    encoder: PipelineEncoder,
    resolution: tuple[int, ...],
    *,
    min_bucket_size: int = 1,
    data_split: Split | None = None,
    skip_other_files: bool = False,
) -> "CaptionedDataset":
    """Check the captions of `source`, encode what the cache lacks, and return the dataset. Every rank may call it.

    Args:
        source: A directory, a zip, or a directory or pattern of WebDataset shards.
        encoder: The dataset keeps no reference to it.
        resolution: (side,) or (height, width) in pixels. It is one of the buckets, and the others have about its area.
        min_bucket_size: The images of a smaller bucket move to the nearest remaining one. Give the batch size.
        data_split: The split to read; by default the training split.
        skip_other_files: Whether to ignore images in unsupported formats.

    Example:
        >>> dataset = open_captioned_dataset("photos", encoder, (512,), min_bucket_size=4)  # doctest: +SKIP
        >>> dataset.read_embeddings([0, 1])["encoder_hidden_states"].shape  # doctest: +SKIP
        torch.Size([2, 77, 768])
    """
    images = open_captioned_images(
        source,
        resolution,
        encoder.size_multiple,
        min_bucket_size=min_bucket_size,
        data_split=data_split,
        skip_other_files=skip_other_files,
    )
    return CaptionedDataset(images, encoder)


class CaptionedDataset(Dataset):
    """Samples are ordered by bucket. `read` and `draw` take the indices of one bucket at a time."""

    latent = True
    captions: list[str]
    bucket_shapes: list[tuple[int, ...]]
    """The (C, h, w) of each bucket's latents."""
    negative_embeddings: dict[str, Tensor]

    @torch.no_grad()
    def __init__(self, images: CaptionedImages, encoder: PipelineEncoder) -> None:
        order = np.concatenate([bucket.indices for bucket in images.buckets]).tolist()
        self.count, self.captions = len(images), [images.captions[index] for index in order]
        self.bucket_counts = tuple(len(bucket.indices) for bucket in images.buckets)
        self._bucket_starts = np.cumsum([0, *self.bucket_counts[:-1]])
        self._latents = [_cache_latents(images, bucket, encoder) for bucket in images.buckets]
        self.bucket_shapes = [tuple(cache.read_rows(np.array([0]))["mean"].shape[1:]) for cache in self._latents]
        self.shape = self.bucket_shapes[0]

        prompt_rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(images.captions))}
        self._prompt_rows = np.array([prompt_rows[caption] for caption in self.captions])
        self._embeddings = _cache_embeddings(list(prompt_rows), encoder)
        negative = TensorCache(f"negative prompt {encoder.identity}", [b""])
        negative.fill_missing(lambda rows: encoder.encode_negative_prompt(), "encoding the negative prompt")
        self.negative_embeddings = negative.read_rows(np.array([0]))

        digest = hashlib.sha256(repr((encoder.identity, self.bucket_counts, self.bucket_shapes)).encode())
        for index in order:
            digest.update(images.digests[index] + ascii(images.captions[index]).encode())
        self._fingerprint = digest.hexdigest()

    def read(self, indices: np.ndarray) -> np.ndarray:
        buckets = np.unique(self._bucket_starts.searchsorted(indices, "right") - 1)
        if len(buckets) != 1:
            raise ValueError(f"indices must lie in one aspect-ratio bucket, got buckets {buckets.tolist()}")
        moments = self._latents[buckets[0]].read_rows(indices - self._bucket_starts[buckets[0]])
        return torch.cat([moments["mean"], moments["std"]], dim=1).float().numpy()

    def read_training_samples(self, indices: np.ndarray, seed: int, positions: np.ndarray) -> np.ndarray:
        return sample_posterior(self.read(indices), seed, positions)

    def read_conditions(self, indices: np.ndarray) -> dict[str, Tensor]:
        return self.read_embeddings(indices)

    def read_embeddings(self, indices: Sequence[int] | np.ndarray) -> dict[str, Tensor]:
        """Return the (len(indices), ...) prompt embeddings of these samples, from any buckets."""
        return self._embeddings.read_rows(self._prompt_rows[np.asarray(indices)])


def _cache_latents(images: CaptionedImages, bucket: Bucket, encoder: PipelineEncoder) -> TensorCache:
    def encode_batch(batch: Sequence[np.ndarray]) -> dict[str, Tensor]:
        mean, std = encoder.encode_images(torch.from_numpy(convert_to_float_images(np.stack(batch))))
        return {"mean": mean, "std": std}

    def encode_rows(rows: range) -> dict[str, Tensor]:
        indices = bucket.indices[rows.start : rows.stop].tolist()
        with ThreadPoolExecutor(get_default_worker_count()) as pool:  # Pillow decodes without the GIL.
            decoded = pool.map(partial(images.read_image, size=bucket.size), indices)
            outputs = list(map(encode_batch, batched(decoded, max(1, _PIXELS_PER_CALL // math.prod(bucket.size)))))
        return _concatenate_finite(outputs, lambda row: f"the latent of {images.files[indices[row]]}")

    keys = [images.digests[index] + str(images.modification_times[index]).encode() for index in bucket.indices]
    cache = TensorCache(f"latents {bucket.size} {encoder.identity}", keys)
    cache.fill_missing(encode_rows, f"encoding images at {bucket.size[0]}×{bucket.size[1]}")
    return cache


def _cache_embeddings(prompts: list[str], encoder: PipelineEncoder) -> TensorCache:
    def encode_rows(rows: range) -> dict[str, Tensor]:
        chunk = prompts[rows.start : rows.stop]
        outputs = [encoder.encode_prompts(list(batch)) for batch in batched(chunk, _PROMPTS_PER_CALL)]
        return _concatenate_finite(outputs, lambda row: f"the embedding of {reprlib.repr(chunk[row])}")

    cache = TensorCache(f"prompts {encoder.identity}", [ascii(prompt).encode() for prompt in prompts])
    cache.fill_missing(encode_rows, "encoding prompts")
    return cache


def _concatenate_finite(outputs: list[dict[str, Tensor]], describe_row: Callable[[int], str]) -> dict[str, Tensor]:
    tensors = {name: torch.cat([output[name].cpu() for output in outputs]) for name in outputs[0]}
    for tensor in tensors.values():
        is_finite = tensor.isfinite().reshape(len(tensor), -1).all(dim=1)
        if not is_finite.all():
            raise ValueError(f"{describe_row(is_finite.tolist().index(False))} holds NaN or infinity")
    return tensors
