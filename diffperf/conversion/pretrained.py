"""Reading a diffusers model and its scheduler from a directory or from the Hub."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from diffperf.runtime.extras import import_extra


def read_pretrained(name: str, refused: tuple[str, ...] = ()) -> tuple[Any, Any]:
    """Return the model and the scheduler of a pipeline that has none of the components in `refused`."""
    diffusers = import_extra("diffusers", "diffusers")
    directory = Path(name)
    if not directory.is_dir():
        try:
            directory = Path(
                import_extra("huggingface_hub", "diffusers").snapshot_download(name, allow_patterns="*.json")
            )
        except Exception as error:  # The hub and its HTTP client each have their own exception types.
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(f"{name} is neither a local path nor a model on the Hugging Face Hub: {reason}") from error
    parts = read_json(directory / "model_index.json") if (directory / "model_index.json").is_file() else {}
    for part in sorted(parts.keys() & refused):
        raise ValueError(
            f"{name} has a {part}, for whose inputs there is no flag; convert it in Python, with diffperf.convert"
        )

    def find_component(file: str, *subfolders: str) -> tuple[str, dict[str, Any], Any]:
        subfolder = next((each for each in (*subfolders, "") if (directory / each / file).is_file()), None)
        if subfolder is None:
            raise ValueError(f"{name} is not a diffusers pipeline: it has no {subfolders[0]}/{file}")
        config = read_json(directory / subfolder / file)
        component_class = getattr(diffusers, str(config.get("_class_name")), None)
        if not isinstance(component_class, type) or not issubclass(
            component_class, diffusers.ModelMixin | diffusers.SchedulerMixin
        ):
            raise ValueError(f"{name} has a {config.get('_class_name')}, which is not a diffusers class")
        return subfolder, config, component_class

    subfolder, _, model_class = find_component("config.json", "unet", "transformer")
    _, config, scheduler_class = find_component("scheduler_config.json", "scheduler")
    try:
        model, loading_info = model_class.from_pretrained(
            name, subfolder=subfolder or None, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:400]
        raise ValueError(f"cannot load {name} from safetensors (pickles are never loaded): {reason}") from error
    if loading_info["missing_keys"]:  # diffusers would leave these weights random.
        raise ValueError(f"{name} is an incomplete {model_class.__name__}: missing {min(loading_info['missing_keys'])}")
    return model, scheduler_class.from_config(config)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
