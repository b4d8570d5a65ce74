"""--init-from: starting a run from existing weights."""

import warnings
from collections.abc import Collection
from dataclasses import replace

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from diffperf.compat.weights import convert, is_released
from diffperf.data.dataset import DataSummary
from diffperf.model_utils.modes import load_unmerged
from diffperf.model_utils.training_record import record_training
from diffperf.networks import DiT, UNet
from diffperf.runs.build import build_objective
from diffperf.runs.config import Config, apply_flags, config_to_flags, find_unset_flags
from diffperf.runs.factories import is_factory
from diffperf.runs.weights_metadata import WeightsMetadata, get_prediction_flags
from diffperf.runtime.checkpoint import find_shape_mismatch, is_checkpoint, read_checkpoint, read_metadata

_ARCHITECTURE = ("network", "channels", "multipliers", "blocks", "attention", "patch")
_LABEL_WEIGHTS, _AUGMENT_WEIGHTS = "conditioning.label.table", "conditioning.augment.weight"


def inherit_settings(config: Config, metadata: WeightsMetadata, given: Collection[str]) -> Config:
    """Inherit the architecture and prediction settings, except for flags that are `given` or set by a preset."""
    inherited = {flag: metadata.prediction_settings.get(name) for name, flag in get_prediction_flags(config).items()}
    if metadata.units:  # The normalisation statistics come with the weights.
        del inherited["sigma-data"]
    if metadata.config:
        source = config_to_flags(metadata.config)
        inherited["latents"] = source["latents"]
        if not is_factory(metadata.config.model.network):
            inherited |= {flag: source[flag] for flag in _ARCHITECTURE}
    unset = inherited.keys() & find_unset_flags(config, given)
    unknown = [flag for flag in ("imm.second-time", "imm.time-scale") if flag in unset and inherited[flag] is None]
    if unknown and not metadata.prediction_settings and not is_factory(config.model.network):
        raise ValueError(
            f"{metadata.name} does not say how its network embeds the times; give "
            f"--{' and --'.join(unknown)}. IMM's released weights have the time scale 1000"
        )
    build_objective(config).check_time_scale(("imm.time-scale" in unset and inherited["imm.time-scale"]) or 1)
    return apply_flags(config, {flag: inherited[flag] for flag in unset if inherited[flag] is not None})


def inherit_vae(config: Config, data: DataSummary) -> Config:
    """Inherit the VAE of --init-from, unless the flags or the latents themselves name a VAE."""
    source = WeightsMetadata.from_init_flag(config).config if data.latent and not config.is_text_to_image else None
    return replace(config, vae=source.vae) if source and not (config.vae or data.encoder) else config


def load_initial_weights(network: nn.Module, metadata: WeightsMetadata, config: Config, data: DataSummary) -> None:
    """Load a run's EMA weights, or a state dict of this network or of its released counterpart."""
    path, recorded = metadata.path, metadata.prediction_settings
    state = read_checkpoint(path, "average.")[0] if is_checkpoint(read_metadata(path)) else load_file(path)
    if isinstance(network, UNet | DiT):
        state = convert(state, network) if is_released(state) else _adapt_condition_weights(state, network.state_dict())
    if difference := find_shape_mismatch(state, network.state_dict()):
        advice = "Give the same network flags, and an objective with as many time inputs"
        raise ValueError(f"{metadata.name} has another network: {difference}. {advice}")
    metadata.check(config, data)
    values = config_to_flags(config) | {"sigma-data": config.sigma_data or "as measured"}
    if unknown := [flag for name, flag in get_prediction_flags(config).items() if recorded.get(name) is None]:
        assumed = " ".join(f"--{flag} {values[flag]}" for flag in unknown)
        warnings.warn(f"{path} does not say how its weights were trained; they are used with {assumed}", stacklevel=2)
    if metadata.units and config.sigma_data is not None:
        raise ValueError(
            f"{metadata.name} was trained with normalisation statistics, so it cannot take --sigma-data or images"
        )
    load_unmerged(network, state)
    record_training(network, units=metadata.units)


def _adapt_condition_weights(state: dict[str, Tensor], initial_state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Reinitialise the label embedding for another class count, and set a new augmentation input's weight to zero."""
    fitted = {name: value for name, value in state.items() if name not in (_LABEL_WEIGHTS, _AUGMENT_WEIGHTS)}
    if _AUGMENT_WEIGHTS in initial_state:
        fitted[_AUGMENT_WEIGHTS] = state.get(_AUGMENT_WEIGHTS, torch.zeros_like(initial_state[_AUGMENT_WEIGHTS]))
    if _LABEL_WEIGHTS in initial_state:
        has_same_classes = _LABEL_WEIGHTS in state and len(state[_LABEL_WEIGHTS]) == len(initial_state[_LABEL_WEIGHTS])
        fitted[_LABEL_WEIGHTS] = (state if has_same_classes else initial_state)[_LABEL_WEIGHTS]
        if not has_same_classes:
            warnings.warn(
                "--init-from has other classes, or none, so the label embedding is reinitialised", stacklevel=2
            )
    return fitted
