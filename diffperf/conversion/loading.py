"""Loading a directory that `save_pretrained` has written."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from diffperf.conversion.converting import convert
from diffperf.conversion.network import Converted
from diffperf.conversion.pretrained import read_json, read_pretrained
from diffperf.conversion.saving import EXTRA, MANIFEST, VERSION
from diffperf.objectives.registry import rebuild_objective


def is_saved_conversion(directory: Path) -> bool:
    return (directory / MANIFEST).is_file()


def _read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest, migrated to the present version."""
    manifest = read_json(directory / MANIFEST)
    if manifest.get("version") not in range(1, VERSION + 1):
        raise ValueError(f"{directory} has version {manifest.get('version')}; this diffperf reads up to {VERSION}")
    return {"num_inference_steps": None} | manifest


def load_saved_conversion(directory: Path) -> Converted:
    manifest = _read_manifest(directory)
    model, scheduler = read_pretrained(str(directory))
    objective: Any = rebuild_objective(manifest["objective"])
    options = {name: manifest[name] for name in ("time_embedding", "num_inference_steps")}
    try:
        extra = load_file(directory / EXTRA)
        options |= {name: extra.pop(name, None) for name in ("mean", "scale")}
        unset = dict.fromkeys(name for name in ("t_max", "min_gap") if hasattr(objective, name))
        network = convert(model, scheduler, replace(objective, **unset), **options)  # min_gap follows the precision.
        if network.stride is not None:
            network.stride.load_state_dict({name.removeprefix("stride."): value for name, value in extra.items()})
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{directory / EXTRA} is damaged, or belongs to another model: {error}") from error
    network.set_objective(replace(network.objective, t_max=objective.t_max))  # None is a value here, not a default.
    if network.stride is None:
        network.initial_values = {}  # Its weights are flow maps already, so it cannot be a teacher.
    return network
