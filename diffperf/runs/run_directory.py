"""A run directory: its file names, stored settings and kept checkpoints."""

import fcntl
import json
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from diffperf.data.dataset import DataSummary
from diffperf.runs.config import Config, apply_flags, flatten_settings
from diffperf.runs.log import read_records
from diffperf.runs.presets import VERSION_1_DEFAULTS
from diffperf.runs.resolve import resolve_config
from diffperf.runtime.checkpoint import read_metadata
from diffperf.runtime.files import PARTIAL_PREFIX, read_limited, write_atomically, write_directory_atomically
from diffperf.training.distributed import DistributedContext

VERSION = 3
CONFIG_BYTE_LIMIT = 2**26  # config.json holds a count for each class of the data.
NOT_STORED = ("config", "out", "resume", "dry_run", "accept_changed_data", "latents_inherited", "stated")
_PINNED = ".pinned"


def describe_run(config: Config, data: DataSummary, **notes: Any) -> str:
    """Return the text of config.json, which each checkpoint also carries as its metadata "run"."""
    settings = {name: value for name, value in asdict(config).items() if name not in NOT_STORED}
    content = {"version": VERSION, "stated": config.stated, "settings": settings, "data": asdict(data), **notes}
    checksums = {flag: _compute_checksum(value) for flag, value in flatten_settings(settings)}
    return json.dumps(content | {"checksums": checksums}, indent=2)


def _compute_checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value).encode())


class StoredRun(NamedTuple):
    config: Config
    data: DataSummary
    has_checkpoint: bool | None  # None if the file does not record it.


def _migrate_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Migrate the content of config.json to `VERSION`, with its settings flattened to flags."""
    if stored["version"] not in range(1, VERSION + 1):
        raise ValueError(f"it has version {stored['version']}; this diffperf reads up to {VERSION}")
    flags = dict(flatten_settings(stored["settings"]))
    if stored["version"] == 1:  # A missing setting had its default of that time.
        flags = VERSION_1_DEFAULTS | {"data-reading": 1, "cuda-graphs": False, "clip-grad-norm": None} | flags
    if stored["version"] < 3:  # Nothing says which settings were stated; `get_stated_flags` infers that.
        stored = stored | {"stated": None}
        if flags.get("preset") == "released":  # A former preset, whose values are all among the stored settings.
            flags["preset"] = None
    if stored["stated"] is not None:
        # A setting that was edited in the file counts as stated.
        edited = {flag: x for flag, x in flags.items() if _compute_checksum(x) != stored["checksums"].get(flag)}
        stated = dict(flatten_settings(stored["stated"])) | edited
        flags["stated"] = {flag: value for flag, value in stated.items() if flag not in ("converted", "data-reading")}
    return {"has_checkpoint": None} | stored | {"settings": flags}


def parse_run(text: str | bytes, source: Path) -> StoredRun:
    try:
        stored = _migrate_config(json.loads(text))
        config = resolve_config(apply_flags(Config(), stored["settings"]))
        apply_flags(config, config.stated or {})  # Raises for an unknown flag.
        config = apply_flags(config, {"target-precision": config.precisions[1]})
        summary_fields: dict[str, Any] = {
            name: tuple(x) if isinstance(x, list) else x for name, x in stored["data"].items()
        }
        data = DataSummary(**summary_fields)
    except KeyError as error:
        raise ValueError(f"cannot read {source}: the key {error} is missing") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"cannot read {source}: {error}") from error
    stored_latents = {"latents": data.convention, "vae": config.vae or data.vae or None}
    config = apply_flags(
        config, stored_latents if data.latent and not config.is_text_to_image else dict.fromkeys(stored_latents)
    )
    return StoredRun(config, data, stored["has_checkpoint"])


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._checkpoints = path / "checkpoint.safetensors", path / "checkpoint"  # One file, or a directory of shards.
        self.config, self.metrics = path / "config.json", path / "metrics.jsonl"
        self.samples_image, self.loss_plot = path / "samples.png", path / "loss.png"
        self.source = path / "source"  # The model that a run has converted.

    @property
    def checkpoint(self) -> Path:
        """The newest checkpoint. Both formats exist only after a crash right after a change of --sharding."""
        existing = [path for path in self._checkpoints if path.exists()]
        return max(existing, key=_read_step) if len(existing) > 1 else (*existing, self._checkpoints[0])[0]

    def get_checkpoint_path(self, *, is_sharded: bool) -> Path:
        return self._checkpoints[is_sharded]

    def remove_checkpoint(self, *, is_sharded: bool) -> None:
        _remove_path(self._checkpoints[is_sharded])

    @property
    def is_unused(self) -> bool:
        """Whether the directory holds nothing, or only what a run killed before its first step can leave."""
        return self.path.is_dir() and all(
            path.name.startswith(PARTIAL_PREFIX) or (path == self.metrics and path.stat().st_size == 0)
            for path in self.path.iterdir()
        )

    @classmethod
    def create(cls, out: str | None, name: str, world: DistributedContext) -> "RunDirectory":
        """Create the directory `out`, or else the first free one of runs/NAME, runs/NAME-2 and so on. Collective."""

        def get_default_path(number: int) -> Path:
            return Path("runs", name if number == 1 else f"{name}-{number}")

        number = 0
        if world.is_main_process and out is not None:
            Path(out).mkdir(parents=True, exist_ok=True)
            if not cls(Path(out)).is_unused:
                raise FileExistsError(f"{out} is not empty; choose another --out, or add --resume to continue")
        elif world.is_main_process:
            Path("runs").mkdir(exist_ok=True)
            for number in count(1):
                with suppress(FileExistsError):
                    get_default_path(number).mkdir()
                    break
        number = world.all_reduce_max(number)
        return cls(get_default_path(number) if out is None else Path(out))

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Hold an exclusive lock on the run, which the OS releases if the process dies."""
        with self.metrics.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another process is training in {self.path}") from None
            yield

    def write_config(self, config: Config, data: DataSummary) -> None:
        with write_atomically(self.config) as partial:
            partial.write_text(describe_run(config, data, has_checkpoint=self.checkpoint.exists()))

    def read_stored_run(self) -> StoredRun:
        if not self.config.is_file():
            raise FileNotFoundError(f"{self.path} is not a run directory: it has no config.json")
        return parse_run(read_limited(self.config, CONFIG_BYTE_LIMIT), self.config)

    def read_config(self) -> tuple[Config, DataSummary]:
        return self.read_stored_run()[:2]

    def had_checkpoint(self) -> bool:
        """Return whether a checkpoint was ever written, by config.json or, for version 1, by the log's last step."""
        config, _, has_checkpoint = self.read_stored_run()
        first_checkpoint_step = min(config.checkpoint_every, config.steps)
        is_due = any(record["step"] >= first_checkpoint_step for record in read_records(self.metrics))
        return is_due if has_checkpoint is None else has_checkpoint

    def read_checkpoint_step(self) -> int:
        """Return the step of the newest checkpoint, or 0 if it is missing or its header is damaged."""
        return _read_step(self.checkpoint)

    def get_kept_path(self, step: int, suffix: str | None = None) -> Path:
        """Return the path in checkpoints/ of the checkpoint of `step`, or else of its file with `suffix`."""
        stem = self.path / "checkpoints" / f"step-{step:08d}"
        return stem if suffix is None and stem.is_dir() else stem.with_suffix(suffix or ".safetensors")

    def list_kept_steps(self, *suffixes: str) -> list[int]:
        """Return the steps that have a checkpoint in checkpoints/, or else a file with one of `suffixes`."""
        paths = (
            path for path in self.get_kept_path(0).parent.glob("*") if path.suffix in (suffixes or (".safetensors", ""))
        )
        return sorted({int(name[1]) for path in paths if (name := re.fullmatch(r"step-(\d{8,})", path.stem))})

    def find_checkpoint(self, step: int | None) -> Path:
        """Return the path of the checkpoint of `step`, or of the newest one if `step` is None."""
        if step is None:
            return self.checkpoint
        steps = self.list_kept_steps()
        if newest_step := self.read_checkpoint_step():
            if step == newest_step:
                return self.checkpoint
            steps.append(newest_step)
        if step not in steps:
            listed = ", ".join(map(str, sorted(set(steps)))) or "none"
            raise ValueError(f"{self.path} has no checkpoint of step {step}; it has {listed}. --keep N keeps N more")
        return self.get_kept_path(step)

    def pin_checkpoint(self, step: int) -> None:
        """Copy the current checkpoint, which is of `step`, and exempt the copy from the rotation of --keep."""
        self._copy_checkpoint(step)
        self.get_kept_path(step, _PINNED).touch()

    def keep_checkpoint(self, step: int, count: int) -> None:
        """Copy the current checkpoint, which is of `step`, and delete all but the newest `count` unpinned copies."""
        pinned = set(self.list_kept_steps(_PINNED))
        if step in pinned:
            return
        self._copy_checkpoint(step)
        oldest = [kept_step for kept_step in self.list_kept_steps() if kept_step <= step and kept_step not in pinned][
            -count:
        ][0]
        for kept_step in self.list_kept_steps(".safetensors", "", ".png"):
            if kept_step < oldest and kept_step not in pinned:
                _remove_path(self.get_kept_path(kept_step))
                _remove_path(self.get_kept_path(kept_step, ".png"))

    def keep_samples_image(self, step: int) -> None:
        _copy_file(self.samples_image, self.get_kept_path(step, ".png"))

    def _copy_checkpoint(self, step: int) -> None:
        file, directory = self.get_kept_path(step, ".safetensors"), self.get_kept_path(step).with_suffix("")
        if self.checkpoint.is_dir():
            with write_directory_atomically(directory) as partial:
                shutil.copytree(self.checkpoint, partial, dirs_exist_ok=True)
            _remove_path(file)
        else:
            _copy_file(self.checkpoint, file)
            _remove_path(directory)


def _read_step(checkpoint: Path) -> int:
    with suppress(ValueError, OSError):
        return int(read_metadata(checkpoint).get("step", ""))
    return 0


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    with write_atomically(target) as partial:
        shutil.copyfile(source, partial)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
