"""The flags that diffperf.sample and diffperf.export share."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import OmitArgPrefixes, Positional

from diffperf.runs.model import Sampling


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    run: Positional[Path]
    """The run directory."""
    steps: int | None = None
    """Sampling steps. Defaults to the usual number for the run's objective."""
    checkpoint: int | None = None
    """The step of a checkpoint in the run's checkpoints/ directory. Defaults to the newest."""
    network: str | None = None
    """module:factory, for a run of your own network."""
    overwrite: bool = False
    """Replace --out if it is a file that exists."""
    sampling: OmitArgPrefixes[Sampling] = field(default_factory=Sampling)
