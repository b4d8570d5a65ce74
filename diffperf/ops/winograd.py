"""Tests for inputs on which Winograd's algorithm differs observably from torch's direct convolution.

Its rounding error is proportional to the largest pixel of a tile, and a direct sum's to its own terms. It therefore
loses exact zeros and exact counts, and spreads the error of a very large or NaN pixel over the tile.
"""

import numpy as np
import torch
from torch import Tensor

MAX_PIXEL_RATIO = 2**8  # within a sample; up to this ratio, the smallest pixel keeps four significant digits


def _is_freed(tensor: Tensor) -> bool:
    """Return whether offloading has freed the storage. A convolution then raises, but a reduction would crash."""
    return tensor.untyped_storage().nbytes() == 0


def has_repeated_or_integer_taps(weight: Tensor) -> bool:
    """Return whether an output channel of `weight` has repeated or integer taps, and so may sum or cancel exactly.

    Mask counters, edge detectors and causal filters have such taps. Learned filters do not, even when frozen.
    """
    if _is_freed(weight := weight.detach()):
        return False
    taps = np.sort(weight[:, :2].abs().flatten(1).numpy())  # torch sorts short rows far more slowly
    is_special = (taps[:, 1:] == taps[:, :-1]) | (taps[:, 1:] == np.rint(taps[:, 1:]))
    return bool(3 * is_special.sum(1).max() >= taps.shape[1])


def has_wide_range(image: Tensor) -> bool:
    """Return whether a sample of `image` has NaN, or two pixels whose ratio exceeds `MAX_PIXEL_RATIO`."""
    if _is_freed(image):
        return False
    if image.stride(1) == 1:
        magnitudes = torch.linalg.vector_norm(image, dim=1)
    else:  # where torch's norm is slow
        magnitudes = torch.maximum(image.amax(1), -image.amin(1))
    return not (magnitudes.amax((1, 2)) <= MAX_PIXEL_RATIO * magnitudes.amin((1, 2))).all()


def needs_direct_sum(image: Tensor, weight: Tensor) -> bool:
    """Return whether torch must convolve `image` with `weight`. A 1×1 convolution has no tiles, so it is exact."""
    return weight.shape[2] == 3 and (has_repeated_or_integer_taps(weight) or has_wide_range(image))
