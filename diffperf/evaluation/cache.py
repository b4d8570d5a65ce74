"""Reference statistics on disk, one safetensors file for each key."""

import hashlib
import warnings
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from diffperf.evaluation.frechet import Statistics
from diffperf.evaluation.metrics import Summary
from diffperf.runtime.cache_directory import get_cache_directory
from diffperf.runtime.files import write_atomically

VERSION = "1"


def load_statistics(key: str, summary_class: type[Summary] = Statistics) -> Summary | None:
    """Return None unless the entry exists, is intact and has this `VERSION`."""
    try:
        with safe_open(_get_cache_path(key), framework="pt") as file:
            metadata = file.metadata() or {}
            statistics = summary_class(int(metadata["rows"]), *map(file.get_tensor, summary_class._fields[1:]))
    except (OSError, SafetensorError, KeyError, ValueError):
        return None
    return statistics if metadata == _build_metadata(statistics) else None


def save_statistics(key: str, statistics: Summary) -> None:
    path = _get_cache_path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as partial:
            save_file(
                dict(zip(statistics._fields[1:], statistics[1:], strict=True)), partial, _build_metadata(statistics)
            )
    except (OSError, SafetensorError) as error:
        warnings.warn(f"could not cache the reference statistics in {path.parent}: {error}", stacklevel=2)


def _get_cache_path(key: str) -> Path:
    return get_cache_directory("statistics") / f"{key}.safetensors"


def _build_metadata(statistics: Summary) -> dict[str, str]:
    digest = hashlib.sha256()
    for tensor in statistics[1:]:
        digest.update(tensor.numpy().data)
    rows = str(statistics.rows)
    return {"format": "diffperf-statistics", "version": VERSION, "rows": rows, "sha256": digest.hexdigest()}
