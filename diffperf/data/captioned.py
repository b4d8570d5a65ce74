"""Captioned images in aspect-ratio buckets."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diffperf.data import pixels
from diffperf.data.buckets import Bucket, assign_buckets
from diffperf.data.captions import read_captions
from diffperf.data.image_files import TAIL_BYTES, check_bit_depth, map_files
from diffperf.data.listing import File
from diffperf.data.reading import ReadOptions, Split
from diffperf.data.sources import list_images


@dataclass(frozen=True)
class CaptionedImages:
    """Images whose headers and captions have been checked, and whose pixels have not been decoded."""

    files: Sequence[File]
    captions: list[str]
    buckets: list[Bucket]
    digests: list[bytes]
    """A hash of each file's size and last bytes."""
    modification_times: list[int]
    """In nanoseconds, of each file or its archive."""

    def __len__(self) -> int:
        return len(self.files)

    def read_image(self, index: int, size: tuple[int, int]) -> np.ndarray:
        """Return image `index` as (3, *size) uint8, centre-cropped and resized."""
        with self.files[index].open() as (stream, byte_count):
            return np.broadcast_to(pixels.decode(stream.read(byte_count), size), (3, *size))


def open_captioned_images(
    source: str,
    resolution: tuple[int, ...],
    size_multiple: int,
    *,
    min_bucket_size: int = 1,
    data_split: Split | None = None,
    skip_other_files: bool = False,
) -> CaptionedImages:
    """Read the captions and image headers of `source`, and assign the images to buckets.

    Args:
        source: A directory, a zip, or a directory or pattern of WebDataset shards.
        resolution: (side,) or (height, width). It is one of the buckets, and the others have about its area.
        size_multiple: Every side of a bucket is a multiple of it.
        min_bucket_size: The images of a smaller bucket move to the nearest remaining one. Give the batch size.
        data_split: The split to read; by default the training split.
        skip_other_files: Whether to ignore images in unsupported formats.

    Example:
        >>> images = open_captioned_images("photos", (512,), 64)  # doctest: +SKIP
        >>> images.captions[0], images.buckets[0].size  # doctest: +SKIP
        ('a cat', (448, 576))
    """
    reading = ReadOptions(resolution=resolution, data_split=data_split, skip_other_files=skip_other_files)
    if reading.size is None:
        raise ValueError("captioned images need a --resolution")
    files, listing = list_images(source, reading)
    captions = read_captions(files, listing)

    def inspect_image(index: int) -> tuple[pixels.Header, bytes, int]:
        file = files[index]
        with file.open() as (stream, size):
            stream.seek(max(0, size - TAIL_BYTES))
            tail = stream.read(size)
            status = os.stat(file.root / file.member if isinstance(file.member, str) else file.root)
            digest = hashlib.sha256(size.to_bytes(8) + tail).digest()
            return pixels.read_header(stream, tail), digest, status.st_mtime_ns

    headers, digests, modification_times = zip(*map_files(inspect_image, range(len(files))), strict=True)
    check_bit_depth(files, {index: header for index, header in enumerate(headers) if header.is_16_bit}, reading)
    buckets = assign_buckets(
        np.array([header.size for header in headers]), reading.size, size_multiple, min_bucket_size
    )
    return CaptionedImages(files, captions, buckets, list(digests), list(modification_times))
