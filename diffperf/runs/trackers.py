"""Experiment trackers, which mirror metrics.jsonl: TensorBoard and Weights & Biases."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from diffperf.runs.config import Config, get_relevant_flags
from diffperf.runs.log import Record
from diffperf.runtime.extras import import_extra
from diffperf.runtime.files import write_atomically

type Tracker = Callable[[int, dict[str, float | Path]], None]  # Takes a step, and scalars or image files by name.
type OpenTracker = Callable[[Path, int], AbstractContextManager[Tracker]]  # Takes the run directory and its step.

_SCALARS = ("loss", "held_out_loss", "images_per_second", "grad_norm", "lr", "skipped_steps", "loss_scale")


def import_trackers(config: Config) -> list[OpenTracker]:
    """Import the trackers that `config` asks for, so that a missing extra is reported before anything is written."""
    trackers: list[OpenTracker] = []
    if config.tensorboard:
        trackers.append(partial(_open_tensorboard, import_extra("torch.utils.tensorboard", "tensorboard")))
    if config.wandb:
        trackers.append(partial(_open_wandb, import_extra("wandb", "wandb"), config))
    return trackers


def extract_scalars(record: Record) -> dict[str, Any]:
    """Return the finite numbers of a line of metrics.jsonl, by name."""
    scalars = {name: record.get(name) for name in _SCALARS}
    scalars |= {f"loss_by_time/{index}": mean for index, mean in enumerate(record["loss_by_time"])}
    scalars["evaluation/distance"] = record.get("evaluation", {}).get("distance")
    return {name: value for name, value in scalars.items() if value is not None}


@contextmanager
def _open_tensorboard(tensorboard: Any, directory: Path, first_step: int) -> Iterator[Tracker]:
    def log_values(step: int, values: dict[str, float | Path]) -> None:
        for name, value in values.items():
            if not isinstance(value, Path):
                writer.add_scalar(name, value, step)
        writer.flush()

    with closing(tensorboard.SummaryWriter(directory / "tensorboard", purge_step=first_step + 1)) as writer:
        yield log_values


@contextmanager
def _open_wandb(wandb: Any, config: Config, directory: Path, first_step: int) -> Iterator[Tracker]:
    def log_values(step: int, values: dict[str, float | Path]) -> None:
        # W&B drops a `step=` that goes back, as a resumed run's does. A step metric of our own may repeat.
        run.log({name: wandb.Image(x) if isinstance(x, Path) else x for name, x in values.items()} | {"step": step})

    id_file = directory / "wandb-id.txt"  # A resumed run continues the same W&B run.
    if not id_file.exists():
        with write_atomically(id_file) as partial_file:
            partial_file.write_text(os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
    try:
        run = wandb.init(
            id=id_file.read_text().strip(),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "diffperf"),
            name=os.environ.get("WANDB_NAME", directory.resolve().name),
            dir=directory,
            config=get_relevant_flags(config),
            settings=wandb.Settings(console="off"),  # It would upload every frame of the progress bar.
        )
    except wandb.Error as error:
        advice = f"Run `wandb login` or set WANDB_MODE=offline, and continue with --resume --out {directory}"
        raise ValueError(f"--wandb: {str(error).rstrip('.')}. {advice}") from error
    exit_code = 1
    try:
        run.define_metric("*", step_metric="step")
        yield log_values
        exit_code = 0
    finally:
        run.finish(exit_code)
