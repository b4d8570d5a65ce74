"""Normalisation statistics: the affine map between the data's scale and the one that a network is trained in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

DATA_STD = 0.5
"""The standard deviation of the data that the papers' preconditioning assumes."""

_MAX_ABS_MEAN, _STD_RANGE = 0.5, (0.25, 1.0)
_MIN_IMAGE_RMS = 0.1
_MIN_VALID_COUNT = 4


class Normalization(NamedTuple):
    """A network sees (x − mean) / scale. Without a mean, it sees the data as it is."""

    mean: Tensor | None = None
    scale: Tensor | None = None

    def to_model(self, x: Tensor) -> Tensor:
        return x if self.mean is None else (x - _prepare_statistic(self.mean, x)) / _prepare_statistic(self.scale, x)

    def to_data(self, x: Tensor) -> Tensor:
        return x if self.mean is None else x * _prepare_statistic(self.scale, x) + _prepare_statistic(self.mean, x)


def _prepare_statistic(values: Any, x: Tensor) -> Tensor:
    """Move a mean or a scale to x, whose shape it must not change by broadcasting."""
    sizes = zip(values.shape[::-1], x.shape[::-1], strict=False)
    if x.ndim <= values.ndim or any(size not in (1, other) for size, other in sizes):
        raise ValueError(
            f"the normalisation statistics have the shape {tuple(values.shape)}, which does not fit samples of "
            f"{tuple(x.shape[1:])}; for samples of varying shape, scale them yourself and state `sigma_data`"
        )
    return values.to(x.device)


def group_by_feature(samples: Tensor) -> Tensor:
    """Return (features, values). A feature is an element of a sample with up to two axes, and otherwise a channel."""
    return samples.transpose(0, 1).flatten(1) if samples.ndim > 3 else samples.reshape(len(samples), -1).T


def _compute_statistics(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Stack the count, minimum, maximum, mean and standard deviation over `axes` of the elements that are not NaN."""
    is_padding, mean = values.isnan(), values.nanmean(axes, keepdim=True)
    count = (~is_padding).sum(axes, keepdim=True, dtype=values.dtype)
    low = values.masked_fill(is_padding, torch.inf).amin(axes, keepdim=True)
    high = values.masked_fill(is_padding, -torch.inf).amax(axes, keepdim=True)
    return torch.stack([count, low, high, mean, (values - mean).square().nanmean(axes, keepdim=True).sqrt()])


def _compute_feature_statistics(values: Tensor) -> Tensor:
    """Return (5, *feature shape). A feature that is nearly always padding is pooled along the padded axes."""
    axes = (0, *range(2, values.ndim)) if values.ndim > 3 else (0,)
    statistics = _compute_statistics(values, axes)
    counts, min_count = statistics[0], min(_MIN_VALID_COUNT, len(values))
    padded_axes = {axis for axis in range(values.ndim) if (counts != counts.narrow(axis, 0, 1)).any()}
    for pooled_axes in (tuple({*axes, *padded_axes}), tuple(range(values.ndim))):
        if (is_scarce := statistics[0] < min_count).any():
            statistics = torch.where(is_scarce, _compute_statistics(values, pooled_axes), statistics)
    return statistics[:, 0]


def compute_normalization(samples: Tensor) -> Normalization:
    """Return the map that brings `samples` to mean 0 and standard deviation 0.5, or none if they are near that already.

    NaN marks padding, which no statistic counts. The other elements must be finite, and there must be one.
    """
    count, low, high, mean, std = _compute_feature_statistics(samples.double())
    varies = high > low
    in_range = (low >= -1.001) & (high <= 1.001)
    if samples.ndim > 3 and in_range.all() and (mean**2 + std**2).min() >= _MIN_IMAGE_RMS**2:
        return Normalization()

    error = 3 / count.clamp(max=len(samples)).sqrt()  # Three standard errors of a mean, in standard deviations.
    min_std, max_std = _STD_RANGE
    is_normalized = (mean.abs() <= _MAX_ABS_MEAN + error * std) & (std * (1 + error) >= min_std)
    is_normalized &= std <= max_std * (1 + error)
    # In flattened images, some pixels are nearly always the background.
    if (is_normalized & varies | in_range & (~varies | (low == -1) | (high == 1))).all():
        return Normalization()

    # A constant has no standard deviation. A small one keeps the sampler's errors small beside its value.
    median_std = std[varies].median() if varies.any() else mean.abs().max()
    constant_std = torch.where(mean == 0, median_std, torch.minimum(median_std, mean.abs()))
    return Normalization(mean.float(), (torch.where(varies, std, constant_std) / DATA_STD).float())
