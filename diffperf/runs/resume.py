"""--resume: which settings may change, and how to recover from a lost checkpoint."""

import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from diffperf.data.dataset import DataSummary
from diffperf.runs.config import Config, config_to_flags, get_relevant_flags
from diffperf.runs.factories import is_factory
from diffperf.runs.run_directory import RunDirectory
from diffperf.runs.weights_metadata import WeightsMetadata, describe_latent_mismatch

# How long, where and how fast a run goes. The data may move, because it is compared by its content.
_CHANGEABLE_FLAGS = {
    *("out", "resume", "dry-run", "accept-changed-data", "data", "data-axes", "latents", "vae", "steps"),
    *("config", "minutes"),
    *("accumulate", "workers", "patience", "tensorboard", "log-every", "checkpoint-every", "keep"),
    *("data-split", "skip-other-files"),
    *("device", "fused", "compile", "cuda-graphs", "activation-checkpointing"),
    *("sharding", "micro-batch-size", "wandb"),
}
# These change the training, but the weights and the optimizer's state stay valid.
_LOGGED_CHANGEABLE_FLAGS = (
    *("lr", "lr-schedule", "decay-steps", "final-lr-ratio", "warmup-steps", "clip-grad-norm"),
    *("precision", "target-precision", "imm.min-gap"),
)


def defines_new_run(flags: Collection[str]) -> bool:
    """Return whether `flags` define what to train, and not only the run's length, location and speed."""
    resume_flags = {*_CHANGEABLE_FLAGS, *_LOGGED_CHANGEABLE_FLAGS} - {"data", "config"}
    return any(flag not in resume_flags and not flag.startswith("eval.") for flag in flags)


def format_resume_flags(run: RunDirectory, config: Config) -> str:
    factories = (("--network", config.model.network), ("--data", config.data))
    factory_arguments = [word for flag, name in factories if name and is_factory(name) for word in (flag, name)]
    return shlex.join(["--resume", "--out", str(run.path), *factory_arguments])


@contextmanager
def suggest_kept_checkpoint(run: RunDirectory) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        if steps := run.list_kept_steps():
            kept = run.get_kept_path(steps[-1])
            target = run.get_checkpoint_path(is_sharded=kept.is_dir())
            removal = f"remove {run.checkpoint} and " if run.checkpoint.is_dir() or run.checkpoint != target else ""
            error.add_note(
                f"To continue from step {steps[-1]:,}, {removal * run.checkpoint.exists()}copy {kept} to {target}"
            )
        else:
            error.add_note("Restore it from a backup, or start again with another --out")
        raise


def check_resumable(run: RunDirectory, config: Config, data: DataSummary) -> None:
    """Raise ValueError for settings or data with which the run cannot continue."""
    if run.is_unused:
        return
    saved_config, saved_data = run.read_config()
    _check_settings(saved_config, config)
    if not run.checkpoint.exists() and not run.had_checkpoint():
        return
    with suggest_kept_checkpoint(run):
        WeightsMetadata.from_path(run.checkpoint)
    _check_data(config, data, saved_data)
    if not data.count and config.data != saved_config.data and not config.accept_changed_data:
        raise ValueError(  # A stream has no fingerprint of its content, so only its name identifies it.
            f"cannot resume with --data {config.data}: the run has the stream {saved_config.data}; "
            "add --accept-changed-data"
        )


def find_changes(run: RunDirectory, config: Config, data: DataSummary) -> dict[str, Any]:
    """Return [before, now] for each change since the checkpoint that affects training. `config` is resolved."""
    metadata, (saved_config, saved_data) = WeightsMetadata.from_path(run.checkpoint), run.read_config()
    before, after = config_to_flags(metadata.config or saved_config), config_to_flags(config)
    changed = {flag: [before[flag], after[flag]] for flag in _LOGGED_CHANGEABLE_FLAGS if before[flag] != after[flag]}
    if _get_data_identity(config, earlier := metadata.data or saved_data) != _get_data_identity(config, data):
        changed["data"] = [f"{side.count} samples, fingerprint {side.fingerprint[:8]}" for side in (earlier, data)]
    return changed


def _check_settings(saved_config: Config, config: Config) -> None:
    saved, changeable = config_to_flags(saved_config), {*_CHANGEABLE_FLAGS, *_LOGGED_CHANGEABLE_FLAGS}
    if is_factory(saved_config.model.network) and is_factory(config.model.network):
        changeable.add("network")  # The module may have been renamed.
    for flag, value in get_relevant_flags(config).items():
        if flag not in changeable and not flag.startswith("eval.") and value != saved[flag]:
            advice = "A new run can --init-from it"
            raise ValueError(f"cannot resume with --{flag} {value}: the run has {saved[flag]}. {advice}")


def _get_data_identity(config: Config, data: DataSummary) -> tuple[int, str, str]:
    return data.count, data.fingerprint, data.labels_fingerprint if config.labels else ""


def _check_data(config: Config, data: DataSummary, saved: DataSummary) -> None:
    if difference := describe_latent_mismatch(saved, data):
        raise ValueError(f"cannot resume: the run was trained on {difference}")
    if data.shape != saved.shape:
        raise ValueError(f"cannot resume: {config.data} holds other images, of shape {data.shape}, not {saved.shape}")
    if data.images != saved.images or saved.value_range not in ((), data.value_range):
        raise ValueError(f"cannot resume: the values of {config.data} now lie in another range than the run's did")
    if config.labels and data.classes != saved.classes:
        raise ValueError(f"cannot resume: {config.data} has {data.classes} classes, not {saved.classes}")
    if config.accept_changed_data or _get_data_identity(config, data) == _get_data_identity(config, saved):
        return
    same_images = (data.count, data.fingerprint) == (saved.count, saved.fingerprint)
    raise ValueError(
        f"cannot resume: {config.data} holds other {'labels' if same_images else 'images'} than the run was trained "
        "on; restore them, or add --accept-changed-data"
    )
