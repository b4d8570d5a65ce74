"""--config: reading flags from a TOML file, a JSON file or a run's config.json."""

import difflib
import json
import tomllib
from contextlib import suppress
from dataclasses import make_dataclass
from typing import Any

import tyro

from diffperf.runs.config import DEFAULTS, FLAG_TYPES, flatten_settings
from diffperf.runs.presets import Flags
from diffperf.runs.run_directory import CONFIG_BYTE_LIMIT, RunDirectory, parse_run
from diffperf.runs.stated import get_stated_flags
from diffperf.runtime.files import expand_path, read_limited
from diffperf.runtime.settings import check_setting, describe_type, flatten_annotation

_TOML_BYTE_LIMIT = 2**20


def read_config_file(name: str) -> Flags:
    """Return the flags in the file `name`, or in a run directory's config.json. Errors name the file and the key."""
    path = expand_path(name)
    path = RunDirectory(path).config if path.is_dir() else path
    is_json = path.suffix.lower() == ".json"
    content = read_limited(path, CONFIG_BYTE_LIMIT if is_json else _TOML_BYTE_LIMIT)
    try:
        if is_json:
            settings = json.loads(content, object_pairs_hook=_build_unique_dict)
        else:
            settings = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"--config {path} is not UTF-8 text: {error}") from error
    except (ValueError, RecursionError) as error:
        advice = "" if path.suffix.lower() in (".json", ".toml") else "; --config reads TOML, or JSON in a .json file"
        raise ValueError(f"--config {path} is not valid {'JSON' if is_json else 'TOML'}: {error}{advice}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"--config {path} must hold a JSON object of settings, got a {type(settings).__name__}")
    if is_json and "settings" in settings:
        return get_stated_flags(parse_run(content, path))
    try:
        flags = _build_unique_dict(list(flatten_settings(settings)))
        return {flag: _parse_value(flag, value) for flag, value in flags.items()}
    except ValueError as error:
        raise ValueError(f"--config {path}: {error}") from error


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the setting {key!r} is given twice")
        result[key] = value
    return result


def _parse_value(flag: str, value: Any) -> Any:
    """Convert and check `value` as the command line does for `flag`."""
    if flag not in DEFAULTS or flag in ("config", "converted"):
        advice = "".join(f"; did you mean {name!r}?" for name in difflib.get_close_matches(flag, DEFAULTS, n=1))
        raise ValueError(f"the setting {flag!r} is unknown{advice if flag not in DEFAULTS else ''}")
    annotation, items = FLAG_TYPES[flag], value if isinstance(value, tuple) else (value,)
    is_switch = bool in flatten_annotation(annotation)
    if isinstance(value, bool):
        if is_switch:
            return value
    elif not is_switch and all(isinstance(item, int | float | str | None) for item in items):
        # An integer may be written as 1e6.
        words = [str(int(item) if isinstance(item, float) and item.is_integer() else item) for item in items]
        arguments = [f"--value={words[0]}"] if len(words) == 1 else ["--value", *words]
        with suppress(SystemExit):
            schema = make_dataclass("Setting", [("value", annotation)])
            parsed: Any = tyro.cli(schema, args=arguments, console_outputs=False, add_help=False).value
            check_setting(flag, parsed, annotation)
            return parsed
    shown = json.dumps(value, default=str, ensure_ascii=False)[:80]
    raise ValueError(f"`{flag}` must be {describe_type(annotation)}, got {shown}")
