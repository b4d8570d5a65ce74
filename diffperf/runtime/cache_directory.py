"""The location of the files that diffperf can recompute."""

import os
from pathlib import Path


def get_cache_directory(name: str) -> Path:
    """Return `$XDG_CACHE_HOME/diffperf/NAME`, by default under `~/.cache`. The directory may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "diffperf", name)
