"""The settings of a run, which are the flags of `diffperf.train`."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, fields, is_dataclass, make_dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import OmitArgPrefixes, Suppress

from diffperf.data import reading
from diffperf.data.latents import Convention
from diffperf.objectives.registry import OBJECTIVES, SETTINGS_GROUPS
from diffperf.runs.presets import Flags, build_presets
from diffperf.runtime.settings import FractionBelowOne, NonNegative, Positive, at_least
from diffperf.training.settings import StepConfig, UpdateConfig

if TYPE_CHECKING:
    ObjectiveName = str
    Preset = str
else:
    ObjectiveName = Literal[tuple(OBJECTIVES)]
    Preset = Literal[tuple(build_presets())]


@dataclass(frozen=True)
class NetworkConfig:
    """The network."""

    network: str = "ddpm++"
    """ddpm++, ncsn++, dit-s, dit-b, dit-l, dit-xl, or module:factory for your own."""
    channels: int | None = None
    """U-Net: base width. The default follows the images' size."""
    multipliers: tuple[int, ...] | None = None
    """U-Net: each level's multiple of the base width. The default follows the images' size."""
    blocks: int = 1
    """U-Net: residual blocks for each level."""
    attention: tuple[int, ...] = (16,)
    """U-Net: heights of the levels with attention."""
    dropout: FractionBelowOne[float] = 0.0
    """U-Net: dropout probability."""
    patch: int = 2
    """DiT: side of a patch."""


@dataclass(frozen=True)
class EvaluationConfig:
    """Periodic evaluation, whose scores go into metrics.jsonl."""

    every: Positive[int | None] = None
    """Steps between evaluations."""
    features: str = "inception"
    """The feature network, as in diffperf.evaluate: inception, dinov2, dinov2:NAME or pixels."""
    samples: Annotated[int, at_least(2)] = 5000
    """Number of samples to generate."""
    reference_samples: Annotated[int, at_least(2)] = 50000
    """Maximum number of reference images from the data."""
    steps: Positive[int | None] = None
    """Sampling steps. Defaults to those of diffperf.sample."""


@dataclass(frozen=True)
class _RunConfig:
    objective: ObjectiveName = "imm"
    """The training method."""
    preset: Preset | None = None
    """A paper's recipe. Other flags override it."""
    config: str | None = None
    """Settings from a TOML or JSON file, or those stated for another run (its config.json). Flags override them."""
    dry_run: bool = False
    """Print the resolved settings and the number of parameters, and stop."""
    data: str | None = None
    """'digits' (the default), a directory or zip of images or latents, CIFAR-10, IDX, an array, module:factory, or a
    directory or pattern of WebDataset shards, such as 'shards/*.tar'."""
    resolution: tuple[int, ...] | None = None
    """Crop and resize the images to SIDE, or to HEIGHT WIDTH."""
    data_range: tuple[float, ...] = ()
    """LOW HIGH: the stored values of black and white, for an array or 16-bit grey images."""
    data_axes: reading.Axes | None = None
    """The order of an array's axes. Defaults to what its shape suggests."""
    data_split: reading.Split | None = None
    """The split to take, where the data has several. Defaults to train; all ignores the splits."""
    raw_values: bool = False
    """The array does not hold images, so its values are not rescaled to [-1, 1]."""
    skip_other_files: bool = False
    """Skip the images of a directory that have an unsupported format."""
    data_reading: Suppress[int] = reading.VERSION
    """The version of the rules by which this run reads its data."""
    latents_inherited: Suppress[bool] = False
    """Whether --latents is a preset's or another run's, and was not typed."""
    stated: Suppress[Flags | None] = None
    """The flags that were typed or given by --config. None for a run that did not record them."""
    labels: bool = False
    """Condition on the data's class labels."""
    label_dropout: FractionBelowOne[float] = 0.0
    """Probability of dropping the student's label, which classifier-free guidance needs."""
    latents: Convention | None = None
    """How latents were made and are normalised. Defaults to what the data records, or else imm."""
    vae: str | None = None
    """For latents: the diffusers VAE that decodes samples, by name or directory. Defaults to the one that encoded."""
    out: str | None = None
    """The run directory. Defaults to a new one under runs/."""
    resume: bool = False
    """Continue the run in --out, with its settings."""
    accept_changed_data: bool = False
    """With --resume: continue although images or labels were changed, added or removed."""
    init_from: str | None = None
    """Start from a run or a .safetensors file. A denoiser, or a diffusers directory or Hub name, is distilled."""
    lora: Positive[int | None] = None
    """In distillation: freeze the pretrained model, and train LoRA adapters of this rank."""
    num_inference_steps: Positive[int | None] = None
    """In distillation: train for exactly this many steps, so that a stock diffusers pipeline runs the result."""
    time_embedding: str | None = None
    """In distillation of your own network: the name of the module that embeds its time."""
    converted: Suppress[Literal["denoiser", "diffusers", "pipeline"] | None] = None
    steps: Positive[int] = 850
    """Total number of steps, also with --resume."""
    minutes: Positive[float | None] = None
    """End after this long, with the learning-rate schedule complete, or at a stated --steps if that is sooner."""
    batch_size: Positive[int] = 128
    """The global batch size, over all processes."""
    sigma_data: Positive[float | None] = None
    """The data's standard deviation. Defaults to 0.5 for images and latents; other data is normalised to 0.5."""
    held_out: NonNegative[int | None] = None
    """Samples that are kept out of training, for the held-out loss. Defaults to a fiftieth of the data, up to 256."""
    device: str | None = None
    """cpu, cuda or cuda:N. Defaults to a GPU if there is one."""
    workers: NonNegative[int | None] = None
    """DataLoader workers for each rank; 0 reads in the training process. The default is up to 8, 1 for an
    IterableDataset, and 0 for a factory's map-style dataset."""
    fused: bool = True
    """Use the compiled kernels, or the same mathematics in plain PyTorch."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    log_every: Positive[int] = 20
    """Steps between lines of metrics.jsonl."""
    checkpoint_every: Positive[int] = 500
    """Steps between checkpoints."""
    keep: NonNegative[int] = 0
    """Keep this many earlier checkpoints, with their samples.png."""
    tensorboard: bool = False
    """Also log to TensorBoard, in the run directory."""
    wandb: bool = False
    """Also log to Weights & Biases, which its WANDB_* environment variables configure."""
    model: OmitArgPrefixes[NetworkConfig] = field(default_factory=NetworkConfig)
    update: OmitArgPrefixes[UpdateConfig] = field(default_factory=UpdateConfig)
    eval: EvaluationConfig = field(default_factory=EvaluationConfig)

    @property
    def is_text_to_image(self) -> bool:
        return self.converted == "pipeline"

    @property
    def backend(self) -> str:
        return "auto" if self.fused else "reference"


@dataclass(frozen=True)
class _CommonConfig(StepConfig, _RunConfig):
    """Train a diffusion model."""

    @property
    def is_sharded(self) -> bool:
        return self.sharding != "none"


if TYPE_CHECKING:
    Config = _CommonConfig
else:  # Each group of the objectives' settings is a field, so that --imm.k is `config.imm.k`.
    _GROUPS = [(group, kind, field(default_factory=kind)) for group, kind in SETTINGS_GROUPS.items()]
    Config = make_dataclass("Config", _GROUPS, bases=(_CommonConfig,), frozen=True)
    Config.__module__, Config.__doc__ = __name__, _CommonConfig.__doc__


def get_flag_name(setting: str, group: str | None = None) -> str:
    """Return the flag, without leading dashes, of a field of `Config` or of one of its groups."""
    return (setting if group in (None, "model", "update") else f"{group}.{setting}").replace("_", "-")


def format_flag_value(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def flatten_settings(settings: dict[str, Any], group: str | None = None) -> Iterator[tuple[str, Any]]:
    """Yield (flag, value) for settings that are nested as in `Config`, config.json or a TOML file."""
    for name, value in settings.items():
        if isinstance(value, dict) and group is None:
            yield from flatten_settings(value, name)
        else:
            yield get_flag_name(name, group), tuple(value) if isinstance(value, list) else value


def config_to_flags(config: Config) -> Flags:
    return {
        flag: value
        for flag, value in flatten_settings(asdict(replace(config, stated=None)))
        if flag not in _INTERNAL_FLAGS
    }


_INTERNAL_FLAGS = "data-reading", "latents-inherited", "stated"
DEFAULTS = config_to_flags(Config())


def _get_field_types(settings: Any) -> dict[str, Any]:
    values = {each: getattr(settings, each.name) for each in fields(settings)}
    return {each.name: _get_field_types(value) if is_dataclass(value) else each.type for each, value in values.items()}


FLAG_TYPES = dict(flatten_settings(_get_field_types(Config())))


def get_relevant_flags(config: Config) -> Flags:
    """Return the flags of `config`, without those of other objectives."""
    others = tuple(f"{group}." for group in SETTINGS_GROUPS if group != OBJECTIVES[config.objective].group)
    return {flag: value for flag, value in config_to_flags(config).items() if not flag.startswith(others)}


def apply_flags(config: Config, flags: Flags) -> Config:
    def apply_to_group(settings: Any, group: str | None = None) -> Any:
        values = {name: flags.get(get_flag_name(name, group), value) for name, value in vars(settings).items()}
        return replace(
            settings, **values | {name: apply_to_group(x, name) for name, x in values.items() if is_dataclass(x)}
        )

    for flag in flags.keys() - {*DEFAULTS, *_INTERNAL_FLAGS}:
        raise ValueError(f"the setting {flag!r} is unknown to this version of diffperf")
    return apply_to_group(config)


def find_unset_flags(config: Config, given: Collection[str]) -> set[str]:
    """Return the flags that are not in `given` and have their default value."""
    return {flag for flag, value in config_to_flags(config).items() if flag not in given and value == DEFAULTS[flag]}
