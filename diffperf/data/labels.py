"""Class labels: from EDM's dataset.json, from the directories that files are in, or from an array."""

import json
import posixpath
import reprlib
import warnings
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np

from diffperf.data import limits
from diffperf.data.latents import CONVENTIONS, DEFAULT_VAE
from diffperf.data.listing import File, normalize_path, wrap_read_errors

MANIFEST = "dataset.json"
VERSION_KEY, VERSION = "diffperf_version", 2
"""The version of the zips that diffperf.encode writes. EDM and EDM2 read only the key "labels"."""
_CLASS = f"integer from 0 to {limits.CLASSES - 1:,}; to go without labels, add --no-labels"


class Manifest(NamedTuple):
    """The content of a dataset.json. The fields that it lacks are empty."""

    labels: Any = None
    convention: str = ""
    vae: str = ""
    encoder: str = ""


def _migrate_manifest(content: Any) -> Manifest:
    match content:
        case {"labels": labels} if VERSION_KEY not in content:
            return Manifest(labels)
        case {"labels": labels, "diffperf_version": 1}:
            return Manifest(labels, "imm", DEFAULT_VAE)
        case {"labels": labels, "diffperf_version": 2}:
            manifest = Manifest(*map(content.get, Manifest._fields))
            if all(isinstance(text, str) for text in manifest[1:]) and manifest.convention in CONVENTIONS:
                return manifest
            raise ValueError("it must give its vae, its encoder and a convention, imm or edm2")
        case {"labels": _, "diffperf_version": version}:
            raise ValueError(f"it has version {reprlib.repr(version)}; this diffperf reads 1 to {VERSION}")
    raise ValueError('it must be {"labels": [[file, label], ...]} or {"labels": null}')


def parse_json(content: str | bytes) -> Any:
    """`json.loads`, with a ValueError for deep nesting, which each version of Python reports differently."""
    try:
        return json.loads(content)
    except RecursionError as error:
        raise ValueError("its JSON is nested too deeply") from error


def validate_labels(labels: np.ndarray, location: str) -> np.ndarray:
    """Validate an (N,) or (N, 1) array of labels, and return it as (N,) int64."""
    if labels.ndim and labels.size == len(labels) and labels.dtype.kind in "fiub":
        values = labels.reshape(-1).astype(np.float64)
        if ((values >= 0) & (values < limits.CLASSES) & (values == values.round())).all():
            return values.astype(np.int64)
    raise ValueError(f"the labels of {location} are {labels.shape} of {labels.dtype}, but each must be one {_CLASS}")


def find_labels(files: list[File], listing: list[File], needed: bool) -> tuple[np.ndarray | None, Manifest]:
    """Label `files` by the innermost dataset.json in `listing` that covers them all, or else by their directories."""
    # The names are sorted, so a directory that holds the first and the last holds them all.
    top = posixpath.join(posixpath.commonpath([files[0].directory, files[-1].directory]), "")
    manifests = {
        file.name.removesuffix(MANIFEST): file for file in listing if posixpath.basename(file.name) == MANIFEST
    }
    manifest_prefix, manifest = max(filter(top.startswith, manifests), key=len, default=None), Manifest()
    if manifest_prefix is not None:
        with manifests[manifest_prefix].open(limits.JSON_BYTES) as (stream, size):
            manifest = _migrate_manifest(parse_json(stream.read(size)))
    elif inner := [file for location, file in manifests.items() if location.startswith(top)]:
        raise ValueError(f"{inner[0]} covers only a part of {inner[0].root}; give its parent directory")
    with nullcontext() if needed else suppress(ValueError):
        if manifest_prefix is None:
            return _label_by_directory(files, top), manifest
        if manifest.labels is not None:
            return _label_by_manifest(files, listing, manifests[manifest_prefix], manifest.labels), manifest
    return None, manifest


def _label_by_directory(files: list[File], top: str) -> np.ndarray | None:
    """Number the directories directly inside `top` in the order of their names."""
    directories = [f"{file.directory}/".removeprefix(top).partition("/")[0] for file in files]
    if not any(directories):
        return None
    if "" in directories:
        raise ValueError(
            f"{files[directories.index('')]} lies beside class directories; move it into one, or add --no-labels"
        )
    numbers = {directory: number for number, directory in enumerate(sorted(set(directories)))}
    if len(numbers) > limits.CLASSES:
        raise ValueError(f"{files[0].root} has {len(numbers):,} class directories; the limit is {limits.CLASSES:,}")
    return np.array([numbers[directory] for directory in directories], np.int64)


def _label_by_manifest(files: list[File], listing: list[File], manifest: File, pairs: Any) -> np.ndarray:
    manifest_prefix = manifest.name.removesuffix(MANIFEST)
    table: dict[str, int] = {}
    with wrap_read_errors(manifest):
        if not isinstance(pairs, list | dict):
            raise ValueError(f'"labels" must be a list of [file, label] or null, not {reprlib.repr(pairs)}')
        for pair in pairs.items() if isinstance(pairs, dict) else pairs:
            match pair:
                case [str(name), int(label)] if not isinstance(label, bool) and 0 <= label < limits.CLASSES:
                    if table.setdefault(manifest_prefix + normalize_path(name), label) != label:
                        raise ValueError(f"it gives {name} two labels")
                case _:
                    raise ValueError(f"{reprlib.repr(pair)} is not a file and an {_CLASS}")
    if unlabelled := [file.name for file in files if file.name not in table]:
        raise ValueError(f"{manifest} has no label for {unlabelled[0]}")
    if absent := table.keys() - {file.name for file in listing}:
        warnings.warn(f"{manifest} lists {len(absent):,} files that are missing, such as {min(absent)}", stacklevel=2)
    return np.array([table[file.name] for file in files], np.int64)
