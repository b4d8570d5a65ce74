"""The training settings that a weights file records, and whether a run's settings match them."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from diffperf.data.dataset import DataSummary
from diffperf.runs.build import build_objective
from diffperf.runs.config import Config, get_flag_name
from diffperf.runs.run_directory import RunDirectory, parse_run
from diffperf.runtime.checkpoint import is_checkpoint_directory, read_normalization, read_training_metadata


class WeightsMetadata(NamedTuple):
    """A `Trainer`'s checkpoint has no `config` and `data`, and a bare state dict has no metadata at all."""

    path: Path
    name: str  # For error messages.
    units: tuple[Tensor, ...]
    prediction_settings: dict[str, Any]
    config: Config | None = None
    data: DataSummary | None = None

    @classmethod
    def from_path(cls, path: Path, name: str = "") -> "WeightsMetadata":
        notes, units = read_training_metadata(path), read_normalization(path)
        if notes["run"] is None:
            return cls(path, name, units, notes["meaning"])
        config, data = parse_run(notes["run"], path)[:2]
        return cls(path, name, units, build_objective(config).prediction_settings(), config, data)

    @classmethod
    def from_init_flag(cls, config: Config) -> "WeightsMetadata":
        path = Path(config.init_from or "").expanduser()
        is_run = path.is_dir() and not is_checkpoint_directory(path)
        return cls.from_path(RunDirectory(path).checkpoint if is_run else path, f"--init-from {config.init_from}")

    def check(self, config: Config, data: DataSummary) -> None:
        """Raise ValueError for settings or data under which the weights would have another meaning."""
        flags = get_prediction_flags(config)
        for name, value in build_objective(config).prediction_settings().items():
            if (trained := self.prediction_settings.get(name)) not in (None, value):
                setting = f"--{flags[name]}" if name in flags else f"the {name}"
                raise ValueError(f"{self.name} was trained with {setting} {trained}, not {value}")
        if self.data and (difference := describe_latent_mismatch(self.data, data)):
            raise ValueError(f"{self.name} was trained on {difference}")


def get_prediction_flags(config: Config) -> dict[str, str]:
    """Return the flag of each setting that the network's output depends on."""
    objective = build_objective(config)
    return {"sigma_data": "sigma-data"} | {
        name: get_flag_name(name, objective.group) for name in objective.predicts_with
    }


def describe_latent_mismatch(trained: DataSummary, other: DataSummary) -> str | None:
    if trained.latent != other.latent:
        return "latents, not images" if trained.latent else "images, not latents"
    if trained.latent and trained.convention != other.convention:
        return f"--latents {trained.convention}, not {other.convention}"
    if trained.encoder and other.encoder and trained.encoder != other.encoder:
        return f"latents from the encoder of {trained.vae}, not of {other.vae}"
    return None
