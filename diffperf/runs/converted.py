"""Runs that distil the pretrained model of --init-from. Each stores a copy of it, and never needs the original."""

import re
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from diffperf.conversion import convert
from diffperf.conversion.checkpoints import load_ema_weights
from diffperf.conversion.loading import is_saved_conversion
from diffperf.conversion.models import list_diffusers_classes
from diffperf.conversion.pretrained import read_pretrained
from diffperf.conversion.schedulers import rebuild_scheduler
from diffperf.data.dataset import DataSummary
from diffperf.model_utils.training_record import record_training
from diffperf.objectives.edm import EDM
from diffperf.patching import patch
from diffperf.pipelines.stored import StoredPipeline, is_text_conditioned
from diffperf.runs.build import build_network, build_objective, count_classes
from diffperf.runs.config import Config, apply_flags, config_to_flags, find_unset_flags
from diffperf.runs.factories import Factory, is_factory
from diffperf.runs.init_from import inherit_settings, load_initial_weights
from diffperf.runs.run_directory import RunDirectory, describe_run
from diffperf.runs.weights_metadata import WeightsMetadata
from diffperf.runtime.checkpoint import read_metadata, save_checkpoint
from diffperf.runtime.files import write_directory_atomically

SaveSource = Callable[[Path], None]  # Writes the pretrained model into an empty directory.

_WEIGHTS = "weights.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PIPELINE_FILES = ("model_index.json", "scheduler_config.json", "scheduler", "diffusion_pytorch_model.safetensors")
_PIPELINE_DEFAULTS = {"num-inference-steps": 4, "batch-size": 32, "micro-batch-size": 4}
# What a run takes from an earlier conversion that it continues.
_CONVERSION_FLAGS = (
    *("converted", "lora", "num-inference-steps", "teacher", "guidance"),
    *("optimizer", "lr", "warmup-steps", "clip-grad-norm"),
)


def inherit_from_source(config: Config, given: Collection[str]) -> Config:
    """Decide whether --init-from is converted, and take from it the settings that are not `given` or a preset's."""
    assert config.init_from is not None
    if _is_diffusers(config.init_from):
        defaults: dict[str, Any] = {"converted": "diffusers"}
        if is_text_conditioned(config.init_from):
            defaults = _PIPELINE_DEFAULTS | {"converted": "pipeline"}
    else:
        metadata = WeightsMetadata.from_init_flag(config)
        config, flags = (
            inherit_settings(config, metadata, given),
            config_to_flags(metadata.config) if metadata.config else {},
        )
        if flags.get("converted"):
            names = *_CONVERSION_FLAGS, *(_PIPELINE_DEFAULTS if flags["converted"] == "pipeline" else ())
            defaults = {flag: flags[flag] for flag in names}
        elif metadata.prediction_settings.get("prediction") == EDM.prediction and build_objective(config).converts:
            defaults = {"converted": "denoiser"}
        else:
            return config
        defaults |= {flag: flags[flag] for flag in ("labels", "time-embedding") if flag in flags}
        if metadata.config and not is_factory(flags["data"]) and not is_factory(config.data):
            defaults["resolution"] = flags["resolution"]
            if config.data is None:
                defaults |= {flag: flags[flag] for flag in ("data", "data-range", "data-axes")}
                config = replace(config, data_reading=metadata.config.data_reading)
    return apply_flags(config, {flag: defaults[flag] for flag in defaults.keys() & find_unset_flags(config, given)})


def _is_diffusers(name: str) -> bool:
    path = Path(name).expanduser()
    if is_saved_conversion(path):
        raise ValueError(f"--init-from {name} is a few-step model already; train it further with diffperf.load")
    if path.exists():
        return any((path / file).exists() for file in _PIPELINE_FILES)
    return bool(_HUB_NAME.fullmatch(name)) and not path.parent.exists() and path.suffix != ".safetensors"


def build_or_convert(
    config: Config, data: DataSummary, factory: Factory | None, run: RunDirectory | None
) -> tuple[nn.Module, SaveSource | None]:
    """Return a run's network before any training, and a function that saves its pretrained model, if any."""
    if not config.converted:
        return build_network(config, data, factory), None
    objective: Any = build_objective(config)
    if not objective.converts:
        raise ValueError(f"--init-from {config.init_from} becomes a few-step model; give --objective imm or meanflow")
    source_config, is_denoiser = config, config.converted == "denoiser"
    if stored_source := find_kept_source(config, run):
        source_config = replace(config, init_from=str(stored_source / _WEIGHTS if is_denoiser else stored_source))
    sample_shape = data.shape
    save_source: SaveSource
    if config.is_text_to_image:
        pipeline = StoredPipeline(str(source_config.init_from))
        model, save_source = pipeline.load_denoiser(keeps_dtype=config.lora is not None), pipeline.copy_to
        model.register_to_config(_name_or_path=config.init_from)  # The model card names a model from the Hub.
        source = pipeline.adapter.create_scheduler(config.num_inference_steps or 0)
        sample_shape = pipeline.adapter.pack_latents(torch.empty(1, *data.shape, device="meta")).shape[1:]
    else:
        model, source, save_source = (_load_denoiser if is_denoiser else _load_diffusers_model)(
            source_config, data, factory
        )
    options = {name: getattr(config, name) for name in ("lora", "num_inference_steps", "time_embedding")}
    if config.is_sharded and not continues_conversion(config, run):  # That would overwrite the shared weights.
        options["sharding"] = "fsdp"
    try:
        network = convert(model, source, objective, sample_shape=sample_shape, **options)
    except ValueError as error:
        if 'time_embedding="name"' in str(error):
            error.add_note("The flag for it is --time-embedding")
        raise
    if not is_denoiser and config.fused:
        with warnings.catch_warnings():  # The user has not asked for it, and some models have no 2-D convolution.
            warnings.filterwarnings("ignore", ".*changed nothing")
            patch(network.model)
    if not is_denoiser and config.activation_checkpointing:
        network.model.enable_gradient_checkpointing()  # type: ignore[operator]
    return network, save_source


def continues_conversion(config: Config, run: RunDirectory | None) -> bool:
    """Return whether the first weights come from an earlier conversion that --init-from names."""
    return not (run and run.checkpoint.exists()) and _find_earlier_source(config) is not None


def store_source(run: RunDirectory, save_source: SaveSource | None) -> None:
    if save_source and not run.source.exists():
        with write_directory_atomically(run.source) as directory:
            save_source(directory)


def find_kept_source(config: Config, run: RunDirectory | None) -> Path | None:
    """Return the copy of the pretrained model in `run`, or else in the run that --init-from names, if there is one."""
    if run and run.checkpoint.exists() and not run.source.is_dir():
        raise FileNotFoundError(f"{run.source} is missing, which holds the model that the run has converted")
    return run.source if run and run.source.is_dir() else _find_earlier_source(config)


def _find_earlier_source(config: Config) -> Path | None:
    """Return the source directory of the run that --init-from names, if that run is itself a conversion."""
    if _is_diffusers(config.init_from or ""):
        return None
    metadata = WeightsMetadata.from_init_flag(config)
    if not (metadata.config and metadata.config.converted):
        return None
    for directory in metadata.path.parents[:2]:  # A kept checkpoint is one level down.
        if (source := RunDirectory(directory).source).is_dir():
            return source
    raise FileNotFoundError(f"--init-from {config.init_from} needs its run's source/ directory beside it")


def inherit_weights(network: nn.Module, config: Config, data: DataSummary) -> None:
    """A conversion already has the pretrained weights, and loads others only to continue another conversion."""
    if not config.converted:
        load_initial_weights(network, WeightsMetadata.from_init_flag(config), config, data)
    elif _find_earlier_source(config):
        (metadata := WeightsMetadata.from_init_flag(config)).check(config, data)
        load_ema_weights(network, metadata.path, verify=False)


def _load_denoiser(config: Config, data: DataSummary, factory: Factory | None) -> tuple[nn.Module, Any, SaveSource]:
    metadata = WeightsMetadata.from_init_flag(config)
    name = metadata.name
    if metadata.config and metadata.data:
        if (classes := count_classes(metadata.config, metadata.data)) != count_classes(config, data):
            raise ValueError(f"{name} has {classes} classes, and this run {count_classes(config, data)}; see --labels")
        if config.augment and not metadata.config.augment:
            raise ValueError(f"{name} was trained without --augment, so it has no input for that")
        if config.guidance != 1 and not metadata.config.label_dropout:
            raise ValueError(f"--guidance needs a source that was trained with --label-dropout, and {name} was not")
    denoiser_config = replace(config, objective="edm")
    model = build_network(denoiser_config, data, factory)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not say how its weights were trained")
        load_initial_weights(model, metadata, denoiser_config, data)
    record_training(model, **build_objective(denoiser_config).get_sampler_record())
    header = {"run": describe_run(metadata.config, metadata.data)} if metadata.config and metadata.data else {}
    header = header or {"trainer": read_metadata(metadata.path)["trainer"]}

    def save_source(directory: Path) -> None:
        state = {f"average.{name}": value for name, value in model.state_dict().items()}
        state |= {f"units.{name}": value for name, value in zip(("mean", "scale"), metadata.units, strict=False)}
        save_checkpoint(directory / _WEIGHTS, state, 0, header)

    return model, "edm", save_source


def _load_diffusers_model(
    config: Config, data: DataSummary, factory: Factory | None
) -> tuple[nn.Module, Any, SaveSource]:
    assert config.init_from is not None
    if is_factory(config.model.network) or config.augment:
        raise ValueError(f"{'--augment' if config.augment else '--network'} does not apply to a diffusers model")
    name, python_advice = f"--init-from {config.init_from}", "convert it in Python, with diffperf.convert"
    if data.latent:
        raise ValueError(f"{name} cannot take diffperf's latents, which have a scale of their own; {python_advice}")
    model, scheduler = read_pretrained(config.init_from, refused=("vae", "vqvae", "text_encoder"))
    if not {"UNet2DModel", "DiTTransformer2DModel"}.intersection(list_diffusers_classes(model)):
        raise ValueError(f"{name} has a {type(model).__name__}, whose conditions no flag gives; {python_advice}")
    _check_model_fits_data(model, config, data, name)

    def save_source(directory: Path) -> None:
        model.save_pretrained(directory, safe_serialization=True)
        (directory / "scheduler_config.json").write_text(
            rebuild_scheduler(scheduler).to_json_string(), encoding="utf-8"
        )

    return model, scheduler, save_source


def _check_model_fits_data(model: Any, config: Config, data: DataSummary, name: str) -> None:
    size = model.config.sample_size or data.shape[1:]
    shape = (model.config.in_channels, *((size, size) if isinstance(size, int) else size))
    if shape != data.shape:
        advice = "; see --resolution" if shape[0] == data.shape[0] else ""
        raise ValueError(f"{name} makes samples of shape {shape}, and the data has {data.shape}{advice}")
    if model.config.get("class_embed_type"):
        raise ValueError(f"{name} has class_embed_type={model.config.class_embed_type!r}, which takes no labels")
    tables = [module for path, module in model.named_modules() if "class_embed" in path]
    label_count = next((table.num_embeddings for table in tables if isinstance(table, nn.Embedding)), 0)
    if bool(label_count) != config.labels:
        raise ValueError(f"{name} {'takes classes; give' if label_count else 'takes no classes; omit'} --labels")
    if count_classes(config, data) > label_count:
        raise ValueError(f"{name} knows {label_count} labels, and the data has {data.classes} classes")
    if (config.label_dropout or config.guidance != 1) and label_count != data.classes + 1:
        raise ValueError(
            f'--guidance and --label-dropout need a last label for "no class", but {name} has {label_count} labels for '
            f"{data.classes} classes"
        )
