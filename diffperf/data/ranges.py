"""Inferring whether an array holds images, and its value range."""

import numpy as np

from diffperf.data.batches import split_range
from diffperf.data.dataset import BYTES, SIGNED, Range, select_fingerprint_indices

_VALUES_PER_CHECK = 2**24
_NEARLY_BLACK = 16
_MIN_AMPLITUDE = 1 / 16
_ROUNDING = 1e-3
_RINGING = 0.15  # How far a resampling filter overshoots, as a fraction of the range.
_MIN_SIDE = 16  # A narrower grey array that is not square is a table, such as a sequence of actions.
_FLAGS = "add --data-range LOW HIGH with the values of black and white, or --raw-values if they are not images"


def compute_min_max(samples: np.ndarray, location: str) -> tuple[float, float]:
    """Return the minimum and maximum, computed in chunks. A non-finite value is a ValueError."""
    found = []
    for part in split_range(len(samples), max(1, _VALUES_PER_CHECK // samples[0].size)):
        found += [float(samples[part].min()), float(samples[part].max())]
        if not np.isfinite(found[-2:]).all():
            first = part.start + np.argmin([np.isfinite(sample).all() for sample in samples[part]])
            raise ValueError(f"sample {first} of {location} holds NaN or infinity")
    return min(found), max(found)


def match_standard_range(low: float, high: float) -> Range | None:
    """Return (-1, 1) or (0, 1) if floats from `low` to `high` are clearly images in that range, or else None."""
    peak = max(-low, high)
    if (low == high and peak <= 1) or (_MIN_AMPLITUDE <= peak <= 1 + _ROUNDING and low < -_RINGING * max(high, 0)):
        return SIGNED
    if -_ROUNDING <= low < high / 2 and 0.25 < high <= 1 + _ROUNDING:
        return 0, 1
    return None


def check_data_range(stated: Range, low: float, high: float, location: str) -> None:
    black, white = stated
    if max(black - low, high - white) > 2 * _RINGING * (white - black):
        raise ValueError(
            f"{location} holds values from {low:.4g} to {high:.4g}, far outside --data-range {black:g} {white:g}; "
            "correct the flag, or clip the values first"
        )


def infer_image_range(images: np.ndarray, stated: Range, location: str) -> Range | None:
    """Return the range of (N, C, H, W) `images`, or None if they are not images. Ambiguity is a ValueError."""
    some = images[:: select_fingerprint_indices(len(images)).step]
    # Only floats can hide a NaN, so other arrays are read whole only if those rows are dark.
    low, high = compute_min_max(images if images.dtype.kind == "f" else some, location)
    if stated:
        check_data_range(stated, low, high, location)
        return stated
    if images.dtype == np.uint8 and 0 < high <= _NEARLY_BLACK:
        low, high = compute_min_max(images, location)
    found = f"{location} holds {images.dtype} from {low:.4g} to {high:.4g}"
    if images.dtype == bool or (images.dtype == np.uint8 and high == 1):
        return 0, 1
    if images.dtype == np.uint8:
        if 0 < high <= _NEARLY_BLACK:
            raise ValueError(f"{found}, which is nearly black in [0, 255]; {_FLAGS}")
        return BYTES
    if images.dtype.kind != "f":
        raise ValueError(f"{found}, whose range is unknown; {_FLAGS}")

    _, channels, height, width = images.shape
    usual = match_standard_range(low, high)
    if channels not in (1, 3, 4):
        return None
    if channels == 1 and height != width and min(height, width) < _MIN_SIDE:
        return SIGNED if usual == SIGNED else None
    if not usual and low >= 0 and 128 <= high <= 255 and all((image == image.round()).all() for image in some):
        return BYTES
    if usual or channels == 4 or max(-low, high) < _MIN_AMPLITUDE:  # Four channels in another range are latents.
        return usual
    raise ValueError(f"{found}, which is no usual range of images; {_FLAGS}")
