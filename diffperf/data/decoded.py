"""Datasets that decode or resize each image when it is first read."""

import hashlib
import math
import mmap
from abc import abstractmethod

import numpy as np
from PIL import Image

from diffperf.data.dataset import MAX_INLINE_BYTES, MAX_RESIDENT_BYTES, Dataset
from diffperf.data.pixels import crop_and_resize


def _allocate_shared(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return zeros that forked workers share. An anonymous mapping is not limited by the size of /dev/shm."""
    return np.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


class DecodedDataset(Dataset):
    """A set that fits in `MAX_RESIDENT_BYTES` is decoded only once, into a cache that the workers share."""

    def _allocate_cache(self) -> None:
        """Start an empty cache for the present `count`, `shape` and `dtype`."""
        self._sample_bytes = math.prod(self.shape) * self.dtype.itemsize
        fits = self.count * self._sample_bytes <= MAX_RESIDENT_BYTES and not self.is_sharded
        self._cache = _allocate_shared((self.count, *self.shape), self.dtype) if fits else None
        self._is_cached = _allocate_shared((self.count if fits else 1,), np.dtype(bool))

    @abstractmethod
    def _decode_image(self, index: int) -> np.ndarray:
        """Return an array that broadcasts to `shape`."""

    def _cache_image(self, index: int, image: np.ndarray) -> None:
        if self._cache is not None:  # No lock: at worst two workers write the same values.
            self._cache[index] = image
            self._is_cached[index] = True

    def is_cheap(self, batch_size: int, unused_count: int = 0) -> bool:
        is_small = batch_size * self._sample_bytes <= MAX_INLINE_BYTES
        return is_small and int(np.count_nonzero(self._is_cached)) >= self.count - unused_count

    def read(self, indices: np.ndarray) -> np.ndarray:
        if self._cache is None:
            rows = np.empty((len(indices), *self.shape), self.dtype)
            for row, index in zip(rows, indices.tolist(), strict=True):
                row[:] = self._decode_image(index)
            return rows
        for index in dict.fromkeys(indices[~self._is_cached[indices]].tolist()):
            self._cache_image(index, self._decode_image(index))
        return self._cache[indices]


class ResizedDataset(DecodedDataset):
    """The images of an array at another resolution."""

    def __init__(self, source: Dataset, resolution: tuple[int, int]) -> None:
        self.count, self.shape, self.dtype = len(source), (source.shape[0], *resolution), source.dtype
        self._allocate_cache()
        self.labels, self.images, self.value_range = source.labels, source.images, source.value_range
        self._source, self._resolution = source, resolution
        self._fingerprint = hashlib.sha256(f"{source.fingerprint()} {source.shape} {self.shape}".encode()).hexdigest()

    def _decode_image(self, index: int) -> np.ndarray:
        (image,) = self._source.read(np.array([index]))
        resized = np.stack(
            [np.asarray(crop_and_resize(Image.fromarray(channel), self._resolution)) for channel in image]
        )
        # The filter overshoots at edges.
        return resized if self.dtype == np.uint8 else resized.clip(min(-1, image.min()), max(1, image.max()))
