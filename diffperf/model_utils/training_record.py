"""A network's training metadata, stored as an attribute for the samplers.

It is a dict of plain values and tensors: the network stays an ordinary module, which copies and pickles without us.
"""

from typing import Any

from torch import nn

from diffperf.model_utils.normalization import Normalization

_ATTRIBUTE = "diffperf_training"


def get_training_record(network: object) -> dict[str, Any]:
    """Return the metadata, which is empty unless a trainer, an objective or `diffperf.load` has set it."""
    return getattr(network, _ATTRIBUTE, {})


def record_training(network: nn.Module, **entries: Any) -> None:
    """Set any of `prediction`, `precision`, `objective`, `inputs`, the samplers' `options`, and `units` as a tuple."""
    setattr(network, _ATTRIBUTE, get_training_record(network) | entries)


def get_recorded_normalization(network: object) -> Normalization:
    return Normalization(*get_training_record(network).get("units", ()))
