"""A run's evaluations.jsonl, and which of its results can be compared."""

import json
import warnings
from pathlib import Path
from typing import Any

from filelock import FileLock

from diffperf.runtime.files import create_scratch_directory, name_path_in_errors, write_atomically

Result = dict[str, Any]

VERSION = 1
# For features whose preprocessing has changed: the fields of a current result, and the label of an older one.
_REVISIONS = {
    "dinov2": ({"positions": "original"}, "with transformers' positions"),
    "clip": ({"pixels": "cropped"}, "with uncropped pixels"),
}
_FILE_NAME = "evaluations.jsonl"
_COMPARABLE_IF_EQUAL = ("reference_key", "samples", "seed")
_FIELDS = {*_COMPARABLE_IF_EQUAL, "distance", "features", "reference_samples", "reference", "step", "checkpoint"}
_FIELDS |= {"sampling_steps", "network_calls", "sampling"}


def get_revision_fields(features: str) -> Result:
    """Return the fields that mark a result as having the current preprocessing of `features`."""
    return _REVISIONS.get(features.partition(":")[0], ({}, ""))[0]


def _migrate_result(stored: Any) -> Result:
    """Fill in the fields that an older result lacks."""
    if not isinstance(stored, dict) or stored.get("version") != VERSION or not stored.keys() >= _FIELDS:
        raise ValueError(f"it is not a result of version {VERSION}")
    revision, remark = _REVISIONS.get(str(stored["features"]).partition(":")[0], ({}, ""))
    features = stored["features"] if stored.items() >= revision.items() else f"{stored['features']} {remark}"
    return {"metric": "frechet", **stored, "features": features}


def check_writable(run: Path) -> None:
    with name_path_in_errors(run / _FILE_NAME), create_scratch_directory(run):
        pass


def _read_lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []


def append_result(run: Path, result: Result) -> None:
    """Append one line atomically."""
    path, line = run / _FILE_NAME, json.dumps({"version": VERSION, **result}).encode()
    with FileLock(run / f".{_FILE_NAME}.lock"), write_atomically(path) as partial:
        partial.write_bytes(b"\n".join([*_read_lines(path), line]) + b"\n")


def read_results(run: Path) -> list[Result]:
    """Return the results, oldest first."""
    path, results = run / _FILE_NAME, []
    for number, line in enumerate(_read_lines(path), start=1):
        try:
            if line.strip():
                results.append(_migrate_result(json.loads(line)))
        except ValueError:
            warnings.warn(f"line {number} of {path} is not a result of version {VERSION}; it is skipped", stacklevel=2)
    return results


def filter_results(results: list[Result], fields: Result) -> list[Result]:
    return [result for result in results if all(result.get(name) == value for name, value in fields.items())]


def select_comparable_results(runs: dict[Path, list[Result]]) -> dict[Path, list[Result]]:
    """Find the first run's newest setting that all runs share, and keep each run's last checkpoint under it."""
    for run, results in runs.items():
        if not results:
            raise ValueError(f"{run} has no such results in {_FILE_NAME}; evaluate it first")

    def get_setting(result: Result) -> tuple[Any, ...]:
        return tuple(result[name] for name in _COMPARABLE_IF_EQUAL)

    shared = set.intersection(*(set(map(get_setting, results)) for results in runs.values()))
    for setting in map(get_setting, reversed(next(iter(runs.values())))):
        if setting in shared:
            found = {run: [each for each in results if get_setting(each) == setting] for run, results in runs.items()}
            return {
                run: filter_results(run_results, {"checkpoint": run_results[-1]["checkpoint"]})
                for run, run_results in found.items()
            }
    raise ValueError("the runs have no results with the same features, reference, number of samples and seed")
