"""Resolving the defaults that depend on other settings, the data or the network, and validating the result."""

import math
import os
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from diffperf.data.dataset import DataSummary
from diffperf.data.sources import DIGITS
from diffperf.model_utils.normalization import DATA_STD
from diffperf.networks.blocks import compute_padded_shape
from diffperf.objectives.base import Objective
from diffperf.objectives.checks import fit_objective_to_network
from diffperf.runs.build import NETWORK_FLAGS, build_objective
from diffperf.runs.config import Config, NetworkConfig, find_unset_flags
from diffperf.runs.factories import is_factory
from diffperf.runtime.settings import check_settings
from diffperf.training.auto_settings import resolve_precision
from diffperf.training.trainer import Trainer

_MAX_HELD_OUT = 256
# The base width and the multipliers for images up to each side. The lowest level's receptive field covers the image.
_UNET_SIZES = {
    11: (16, (1, 2)),
    28: (16, (1, 2, 4)),
    47: (32, (1, 2, 4)),
    95: (64, (1, 2, 3, 4)),
    191: (64, (1, 1, 2, 3, 4)),
    math.inf: (64, (1, 1, 2, 2, 4, 4)),
}


def resolve_config(config: Config) -> Config:
    for settings, group in ((config, None), (config.model, None), (config.eval, "eval")):
        check_settings(settings, group)
    objective, update = build_objective(config), config.update
    if update.lr_schedule != "constant" and update.decay_steps is None:
        update = replace(update, decay_steps=config.steps)
    update.check()
    data = DIGITS if config.data is None and config.preset is None else config.data
    is_path = data is not None and data != DIGITS and (not is_factory(data) or os.path.exists(data))
    is_diffusers = config.converted in ("diffusers", "pipeline")
    is_on_the_hub = is_diffusers and not os.path.exists(os.path.expanduser(config.init_from or ""))
    config = replace(
        config,
        data=_make_absolute(data, "--data") if is_path else data,
        init_from=config.init_from if is_on_the_hub else _make_absolute(config.init_from, "--init-from"),
        vae=_make_absolute(config.vae, "--vae") if config.vae and os.path.isdir(config.vae) else config.vae,
        update=update,
    )
    config = _apply_objective(config, objective)
    _check_combination(config)
    return config


def resolve_for_network(config: Config, network: nn.Module, device: torch.device) -> Config:
    """Return the precisions, objective and optimizer that a `Trainer` would resolve, without building one."""
    precision = resolve_precision(config.precision, network, device)
    precisions = precision, config.target_precision or precision
    objective = fit_objective_to_network(build_objective(config), network, precisions).with_defaults(
        precisions=precisions
    )
    update = config.update.for_network(network)
    config = replace(config, precision=precision, target_precision=precisions[1], update=update)
    return _apply_objective(config, objective)


def read_trainer_settings(config: Config, trainer: Trainer) -> Config:
    """Return `config` with the defaults as `trainer` has resolved them. The precision can change after an overflow."""
    precision, target_precision = trainer.precisions
    config = replace(config, precision=precision, target_precision=target_precision, cuda_graphs=trainer.cuda_graphs)
    update = replace(trainer.update.config, decay_steps=config.update.decay_steps)  # --minutes moves it.
    return _apply_objective(replace(config, update=update), trainer.objective)


def _apply_objective(config: Config, objective: Objective) -> Config:
    return replace(config, **{objective.group: objective.settings()} if objective.group else {})


def _make_absolute(path: str | None, flag: str) -> str | None:
    if path == "":  # An unset shell variable must not mean the current directory.
        raise ValueError(f"{flag} is empty")
    return None if path is None else str(Path(os.path.expanduser(path)).absolute())


def _check_combination(config: Config) -> None:
    objective, network = build_objective(config), config.model.network
    if not is_factory(network):
        if network not in NETWORK_FLAGS:
            raise ValueError(f"--network must be {', '.join(NETWORK_FLAGS)} or module:factory, not {network!r}")
        for flag, value in (("dropout", config.model.dropout), ("augment", config.augment)):
            if value and flag not in NETWORK_FLAGS[network]:
                raise ValueError(f"--{flag} does not apply to --network {network}")
    conversion_flags = {"teacher", "guidance", "lora", "time-embedding", "num-inference-steps"} - find_unset_flags(
        config, ()
    )
    for flag in () if config.converted else sorted(conversion_flags, reverse=True):
        raise ValueError(f"--{flag} needs a few-step objective, and --init-from an EDM or TD run or a diffusers model")
    if config.label_dropout and not config.labels:
        raise ValueError("--label-dropout needs --labels")
    if objective.guides_target and not config.label_dropout:
        raise ValueError("guidance inside the target needs --labels and --label-dropout, such as 0.1")
    if config.labels and not objective.takes_conditions:
        raise ValueError(f"--objective {config.objective} takes no conditions, so it cannot use --labels")
    if config.is_text_to_image:
        _check_text_to_image(config)
    elif config.guidance != 1 and not (config.teacher and config.labels):
        raise ValueError("--guidance is learnt from the teacher, so it needs --teacher and --labels")


def _check_text_to_image(config: Config) -> None:
    if config.data in (None, DIGITS) or (is_factory(config.data) and not os.path.exists(config.data or "")):
        raise ValueError("a text-to-image pipeline needs --data, a directory, zip or shards of captioned images")
    if not build_objective(config).takes_time_grid or config.num_inference_steps is None:
        raise ValueError("a text-to-image pipeline needs --objective imm and --num-inference-steps")
    if config.guidance != 1 and not config.teacher:
        raise ValueError("--guidance is learnt from the teacher, so it needs --teacher")
    unsupported = {"labels", "network", "flips", "augment", "latents", "vae", "raw-values", "data-range", "eval.every"}
    for flag in sorted(unsupported - find_unset_flags(config, ())):
        raise ValueError(f"--{flag} does not apply to a text-to-image pipeline")


def check_batch_split(config: Config, processes: int) -> None:
    """Raise ValueError unless every forward pass gets the same number of complete IMM groups."""
    factors = {
        "the particles of a group": build_objective(config).group_size,
        "--accumulate": config.accumulate,
        "the number of processes": processes,
    }
    if config.batch_size % math.prod(factors.values()):
        product = " times ".join(f"{name} ({factor})" for name, factor in factors.items() if factor > 1)
        raise ValueError(f"--batch-size {config.batch_size} must be a multiple of {product}")


def fit_to_data(config: Config, data: DataSummary) -> Config:
    """Resolve the defaults that depend on the data, and raise ValueError for settings that do not apply to it."""
    if config.labels and not data.classes:
        raise ValueError(f"{config.data} has no class labels; give --no-labels, or data with classes")
    if data.latent and (config.flips or config.augment):
        raise ValueError("--flips and --augment apply to images: a mirrored latent is not the mirrored image's")
    if not data.images and (config.flips or config.augment):
        raise ValueError(f"--flips and --augment apply to images, which {config.data} does not hold")
    model, sides = config.model, data.shape[1:] if len(data.shape) == 3 else (1, 1)
    channels, multipliers = next(unet for side, unet in _UNET_SIZES.items() if math.prod(sides) <= side**2)
    # Each level halves the shorter side too.
    multipliers = multipliers[: min(sides).bit_length()] if model.multipliers is None else model.multipliers
    model = replace(model, channels=channels if model.channels is None else model.channels, multipliers=multipliers)
    has_attention = "attention" in NETWORK_FLAGS.get(model.network, ()) and len(data.shape) == 3
    if has_attention and model.attention != NetworkConfig.attention and (levels := len(multipliers)):
        heights = [compute_padded_shape(data.shape, 2 ** (levels - 1))[1] >> level for level in range(levels)]
        for height in sorted(set(model.attention).difference(heights)):
            warnings.warn(f"--attention has no effect at {height}: the levels' heights are {heights}", stacklevel=2)
    sigma_data = config.sigma_data or (DATA_STD if data.images else None)
    max_held_out = config.batch_size if config.is_text_to_image else _MAX_HELD_OUT
    held_out = min(max_held_out, data.count // 50) if config.held_out is None else config.held_out
    return replace(config, model=model, sigma_data=sigma_data, held_out=held_out)
