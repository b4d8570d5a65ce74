"""`diffperf.load`: a run directory, a `Trainer`'s checkpoint, or the directory of a converted diffusers model."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from diffperf import runs
from diffperf.conversion.checkpoints import load_ema_weights
from diffperf.conversion.loading import is_saved_conversion, load_saved_conversion
from diffperf.exporting.sampler import Sampler
from diffperf.model_utils.training_record import record_training
from diffperf.objectives import checks
from diffperf.objectives.base import Objective
from diffperf.objectives.registry import describe_objective, rebuild_objective
from diffperf.runtime.checkpoint import (
    is_checkpoint,
    is_checkpoint_directory,
    read_metadata,
    read_normalization,
    read_training_metadata,
)
from diffperf.runtime.devices import select_device
from diffperf.runtime.files import expand_path


def load(
    run: str | os.PathLike[str],
    network: Any = None,
    *,
    objective: Objective | None = None,
    checkpoint: int | None = None,
    device: str | torch.device | None = None,
    fused: bool = True,
    vae: str | None = None,
    verify: bool = True,
) -> Any:
    """Load a trained network with its EMA weights, in evaluation mode, for sampling.

    Args:
        run: A run directory, a checkpoint of `Trainer.save`, or a directory of `save_pretrained`.
        network: A module to fill, or its factory. A checkpoint needs it, and so does a run of your own network, which
            also takes "module:factory".
        objective: For a checkpoint, if its objective is a class of your own or diffperf 0.1 wrote it.
        checkpoint: For a run, the step of a kept checkpoint. Defaults to the newest.
        device: Defaults to a GPU if there is one. A checkpoint's `network` stays on its device by default.
        fused: For a run, whether to use the compiled kernels.
        vae: For a run on latents, the name or directory of another VAE.
        verify: Whether the network must reproduce the saved network's output on synthetic inputs.

    Returns:
        For a run, a `TrainedModel`, whose `sample` takes a number of samples. Otherwise an object with the trainer's
        `sample` and `export`, which take noise of shape (B, ...). Both have the attributes `network` and `step`.

    Example:
        >>> from diffperf import train
        >>> train.main(["--steps", "100", "--out", "run"])  # doctest: +SKIP
        >>> diffperf.load("run").sample(4, steps=2).shape  # doctest: +SKIP
        torch.Size([4, 1, 8, 8])
    """
    path = expand_path(run)
    is_trainer_checkpoint = path.is_file() or is_checkpoint_directory(path)
    if not is_trainer_checkpoint and not is_saved_conversion(path):
        if objective is not None and path.exists():
            raise ValueError(f"`objective` does not apply to a run directory, as {run} is")
        return runs.load(
            run, network=network, checkpoint=checkpoint, device=device, fused=fused, vae=vae, verify=verify
        )
    if checkpoint is not None or vae is not None:
        raise ValueError(f"`checkpoint` and `vae` apply to a run directory, which {run} is not")
    if not is_trainer_checkpoint:
        if network is not None or objective is not None:
            raise ValueError(f"{run} holds its own network and objective")
        converted = load_saved_conversion(path).to(select_device(None if device is None else str(device))).eval()
        return Sampler(converted, converted.objective)
    if callable(network) and not isinstance(network, nn.Module):
        network = network()
    if not isinstance(network, nn.Module):
        raise ValueError(f"{run} is one file: give the module to fill as `network`, or else give its run's directory")
    if device is not None:
        network.to(select_device(str(device)))
    return _load_trainer_file(path, network, objective, verify)


def _load_trainer_file(path: Path, network: nn.Module, objective: Objective | None, verify: bool) -> Sampler:
    if not is_checkpoint(read_metadata(path)):
        raise ValueError(f"{path} is not a diffperf checkpoint")
    notes = read_training_metadata(path)
    if objective is None and not notes["objective"]:
        raise ValueError(f"{path} does not say which objective trained it; give that as `objective`")
    stated_objective = objective or rebuild_objective(notes["objective"])
    objective = checks.fit_objective_to_network(stated_objective, network)
    settings = objective.resolve_prediction_settings(network)
    for name, saved in notes["meaning"].items():
        # `load_ema_weights` checks a conversion's grid, which can depend on the resolution that it restores.
        if saved != settings.get(name) and not (name == "time_grid" and notes.get("conversion")):
            raise ValueError(f"{path} was trained with {name} {saved}, not {settings.get(name)}")
    step = load_ema_weights(network, path, verify)
    objective = checks.fit_objective_to_network(
        stated_objective, network
    )  # A conversion now has the checkpoint's time range.
    record_fields = {
        "precision": notes["precision"],
        "objective": describe_objective(objective),
        "units": read_normalization(path),
    }
    record_training(network, **objective.get_sampler_record(), **record_fields)
    return Sampler(network.eval(), objective, step, checks.get_null_label(network))
