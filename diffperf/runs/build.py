"""Building a run's objective, dataset, network and trainer from its settings."""

import inspect
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from diffperf.conversion.defaults import apply_conversion_defaults
from diffperf.data.augment import AUGMENT_LABEL_COUNT
from diffperf.data.batches import Batch
from diffperf.data.dataset import Dataset, DataSummary
from diffperf.data.reading import validate_data_range
from diffperf.data.sources import open_dataset
from diffperf.data.splits import build_missing_split_error
from diffperf.data.user import wrap_user_dataset
from diffperf.networks import DiT, UNet
from diffperf.networks.dit import SIZES
from diffperf.objectives.base import Objective
from diffperf.objectives.registry import OBJECTIVES
from diffperf.runs.config import Config
from diffperf.runs.factories import Factory, is_factory, require_factory
from diffperf.runtime.settings import extract_settings
from diffperf.training.randomness import derive_step_seed
from diffperf.training.settings import StepConfig
from diffperf.training.trainer import Trainer

_UNET_FLAGS = ("channels", "multipliers", "blocks", "attention", "dropout", "augment", "activation-checkpointing")
_DIT_FLAGS = ("patch", "activation-checkpointing")
# The built-in networks, and the flags that apply to each.
NETWORK_FLAGS = {"ddpm++": _UNET_FLAGS, "ncsn++": _UNET_FLAGS} | {f"dit-{size.lower()}": _DIT_FLAGS for size in SIZES}


def build_objective(config: Config) -> Objective:
    """Return the run's objective. An unset `min_gap` stays None, since it follows the precision on the device."""
    objective_class = OBJECTIVES[config.objective]
    settings = asdict(getattr(config, objective_class.group)) if objective_class.group else {}
    objective = objective_class(**settings, sigma_data=config.sigma_data)
    if config.converted and objective.converts:
        objective = apply_conversion_defaults(objective)
    objective = objective.with_defaults(batch_size=config.batch_size)
    return replace(objective, **{name: settings[name] for name in settings.keys() & {"min_gap"}})


def open_data(config: Config, factory: Factory | None = None) -> Dataset:
    if config.data is None:
        raise ValueError(f"--preset {config.preset} needs --data; to try it without your own, give --data digits")
    raw = config.raw_values
    flags: dict[str, Any] = {"needs_labels": config.labels, "version": config.data_reading, "raw_values": raw}
    if is_factory(config.data):
        torch.manual_seed(
            derive_step_seed(config.seed, 0)
        )  # So generated data is the same in all processes and on resuming.
        if config.data_split in ("val", "test"):
            raise build_missing_split_error(config.data, config.data_split)
        data_range = validate_data_range(config.data_range, raw=raw)
        flags |= {"data_range": data_range, "resolution": config.resolution}
        return wrap_user_dataset(require_factory(factory, "--data", config.data)(), config.data, **flags)
    names = "data_range", "data_axes", "data_split", "skip_other_files", "latents", "latents_inherited", "vae"
    return open_dataset(config.data, config.resolution, **flags, **{name: getattr(config, name) for name in names})


def count_classes(config: Config, data: DataSummary) -> int:
    return data.classes if config.labels else 0


def build_network(config: Config, data: DataSummary, factory: Factory | None = None) -> nn.Module:
    """Build the network with the run's initial weights, preserving the caller's RNG state."""
    model, name, augment_labels = config.model, config.model.network, AUGMENT_LABEL_COUNT if config.augment else 0
    options = {"classes": count_classes(config, data), **build_objective(config).get_network_options()}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_step_seed(config.seed, 0))
        if is_factory(name):
            available_options = options | {"shape": data.shape, "augment_labels": augment_labels}
            return _build_user_network(require_factory(factory, "--network", name), name, available_options)
        options |= {"recompute": config.activation_checkpointing, "backend": config.backend}
        if len(data.shape) != 3:
            raise ValueError(f"--network {name} takes (C, H, W), not {data.shape}; give --network module:factory")
        if name.startswith("dit-"):
            return DiT(data.shape, patch=model.patch, **SIZES[name.removeprefix("dit-").upper()]._asdict(), **options)
        options |= {size: getattr(model, size) for size in ("channels", "multipliers", "blocks", "attention")}
        return UNet(data.shape, variant=name, dropout=model.dropout, augment_labels=augment_labels, **options)  # type: ignore[arg-type]


def _build_user_network(factory: Factory, name: str, available_options: dict[str, Any]) -> nn.Module:
    """Call `factory` with those of `available_options` that its signature names."""
    if isinstance(factory, nn.Module):
        return factory
    signature = inspect.signature(factory)
    options = {option: value for option, value in available_options.items() if option in signature.parameters}
    try:
        signature.bind(**options)
    except TypeError as error:
        raise ValueError(
            f"--network {name}: {error}; the factory's parameters can be {', '.join(available_options)}"
        ) from error
    network = factory(**options)
    if not isinstance(network, nn.Module):
        raise ValueError(f"--network {name} must return a torch.nn.Module, not {type(network).__name__}")
    return network


def build_trainer(
    config: Config,
    data: DataSummary,
    network: nn.Module,
    teacher: bool | nn.Module = False,
    unconditional: dict[str, Any] | None = None,
    device: torch.device | None = None,
) -> Trainer:
    settings = extract_settings(config, StepConfig) | asdict(config.update.for_network(network))
    settings.update(teacher=teacher, unconditional=unconditional, backend=config.backend, device=device)
    if config.labels:
        settings |= {"unconditional": {"labels": data.classes}, "condition_dropout": config.label_dropout}
    return Trainer(network, build_objective(config), **settings)


def get_step_conditions(config: Config, batch: Batch) -> dict[str, Any]:
    """Return the keywords with which the trainer takes `batch`."""
    return {"labels": batch.labels} if config.labels else dict(batch.conditions)


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
