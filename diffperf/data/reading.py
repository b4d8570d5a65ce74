"""The flags that say how data is to be read."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from diffperf.data import limits
from diffperf.data.dataset import Range
from diffperf.data.latents import Convention

Axes = Literal["nchw", "nhwc", "nhw", "hwc", "chw"]
Split = Literal["train", "val", "test", "all"]

VERSION = 2
"""The version of the rules for reading data. `migrate_reading` keeps a run on those that it began under."""


@dataclass(kw_only=True)
class ReadingFlags:
    resolution: tuple[int, ...] = ()
    """SIDE or HEIGHT WIDTH: crop the centre of each image and resize it."""
    data_range: Range = ()
    """LOW HIGH: the stored values of black and white, for an array or 16-bit grey images."""
    data_axes: Axes | None = None
    """The order of an array's axes, if its shape is ambiguous."""
    data_split: Split | None = None
    """The split to read, if the data has several. The default is the training split."""
    skip_other_files: bool = False
    """Skip the images of a directory that are in an unsupported format."""

    def get_set_flags(self) -> dict[str, Any]:
        """Return the flags above that are set, by name."""
        return {flag.name: value for flag in fields(ReadingFlags) if (value := getattr(self, flag.name))}


@dataclass(kw_only=True)
class ReadOptions(ReadingFlags):
    needs_labels: bool = True
    """If false, invalid labels are dropped and raise no error."""
    raw_values: bool = False
    latents: Convention | None = None
    latents_inherited: bool = False
    """Whether `latents` is from a preset or another run, so that it may not describe this data."""
    vae: str | None = None
    checks_range: bool = True
    """Whether values are checked against `data_range`, or the usual ranges, and clipped to it."""
    array_names: tuple[str, ...] = ()
    """The samples' name in a .npz, and then the labels' if there are any. By default both are searched for."""

    def __post_init__(self) -> None:
        sides = self.resolution or ()
        if len(sides) > 2 or not all(1 <= side <= limits.SIDE for side in sides):
            given = " ".join(map(str, sides))
            raise ValueError(f"--resolution must be SIDE or HEIGHT WIDTH, from 1 to {limits.SIDE:,}, not {given}")
        self.size = (sides[0], sides[-1]) if sides else None
        self.data_range = validate_data_range(self.data_range, raw=self.raw_values)


def validate_data_range(ends: Range | None, *, raw: bool) -> Range:
    if ends and raw:
        raise ValueError("--data-range is for images, and --raw-values is for other data; give only one")
    if ends and (len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf):
        raise ValueError(f"--data-range must be LOW HIGH, with LOW below HIGH, not {' '.join(map(str, ends))}")
    return tuple(ends or ())
