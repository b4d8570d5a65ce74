"""Aspect-ratio buckets: a few image sizes of about one area, so that images lose little to cropping."""

import math
from typing import NamedTuple

import numpy as np

# Width over height. They are few, because each size is compiled on its own.
_ASPECT_RATIOS = (1 / 2, 9 / 16, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9, 2)


class Bucket(NamedTuple):
    size: tuple[int, int]
    """(height, width) in pixels."""
    indices: np.ndarray
    """The images that are cropped and resized to it."""


def assign_buckets(
    image_sizes: np.ndarray, resolution: tuple[int, int], size_multiple: int, min_bucket_size: int = 1
) -> list[Bucket]:
    """Put each image in the bucket with the nearest aspect ratio.

    Args:
        image_sizes: (N, 2) heights and widths.
        resolution: (height, width) of one bucket. The others have about its area.
        size_multiple: Every side is a multiple of it.
        min_bucket_size: The images of a smaller bucket move to the nearest remaining one.

    Returns:
        The buckets that have images, the fullest first.

    Example:
        >>> [bucket.size for bucket in assign_buckets(np.array([[90, 90], [50, 100]]), (512, 512), 64)]
        [(512, 512), (384, 704)]
    """
    if any(side % size_multiple for side in resolution):
        height, width = resolution
        raise ValueError(f"the pipeline needs --resolution in multiples of {size_multiple}, got {height}×{width}")
    side = math.sqrt(math.prod(resolution)) / size_multiple
    cell_counts = [(round(side / math.sqrt(ratio)), round(side * math.sqrt(ratio))) for ratio in _ASPECT_RATIOS]
    sizes = list(dict.fromkeys([resolution, *((h * size_multiple, w * size_multiple) for h, w in cell_counts)]))
    log_ratios = np.log(image_sizes[:, 1] / image_sizes[:, 0])
    while True:
        distances = np.abs(log_ratios[:, None] - [math.log(width / height) for height, width in sizes])
        nearest = distances.argmin(axis=1)
        counts = np.bincount(nearest, minlength=len(sizes))
        if len(sizes) == 1 or counts.min() >= max(1, min_bucket_size):
            break
        del sizes[len(sizes) - 1 - int(counts[::-1].argmin())]  # On a tie, `resolution` is the last to go.
    return [Bucket(sizes[number], np.flatnonzero(nearest == number)) for number in np.argsort(-counts, kind="stable")]
