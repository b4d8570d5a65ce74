"""The trained model of a run: loading it, and generating samples."""

import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from tyro.conf import UseAppendAction

from diffperf.conversion.checkpoints import load_ema_weights
from diffperf.data.dataset import DataSummary, assign_proportional_labels
from diffperf.data.latents import DEFAULT_VAE, VAE
from diffperf.model_utils import bind_guidance
from diffperf.model_utils.training_record import get_recorded_normalization, record_training
from diffperf.networks.unet import use_channels_last_weights
from diffperf.objectives.base import Objective
from diffperf.objectives.checks import fit_objective_to_network
from diffperf.objectives.registry import SAMPLERS
from diffperf.pipelines.adapter import Embeddings
from diffperf.pipelines.stored import StoredPipeline
from diffperf.runs.build import build_objective, count_classes
from diffperf.runs.config import Config
from diffperf.runs.converted import build_or_convert
from diffperf.runs.factories import Factory, import_factory, is_factory
from diffperf.runs.run_directory import RunDirectory
from diffperf.runs.text_to_image import generate_latents
from diffperf.runs.weights_metadata import WeightsMetadata
from diffperf.runtime.devices import select_device
from diffperf.runtime.files import expand_path
from diffperf.runtime.settings import Finite, NonNegative, Positive, check_setting, check_settings
from diffperf.samplers.flow_map import Grid

if TYPE_CHECKING:
    SamplerName = str
else:
    SamplerName = Literal[SAMPLERS]

BATCH_SIZE = 256
_MAX_BALANCED_RATIO = 1.1  # Classes whose sizes are within this ratio are cycled, so sample i has class i % classes.


@dataclass(frozen=True)
class Sampling:
    """The sampler and its conditions."""

    sampler: SamplerName | None = None
    """One of the samplers of the run's objective. Defaults to its usual one."""
    grid: Grid | None = None
    """pushforward, restart, mean_velocity: the spacing of the times. Defaults to two_step for 2 steps, else uniform."""
    label: int | None = None
    """The class of every sample. By default, the classes have their frequencies in the data."""
    equal_classes: bool = False
    """Cycle through the classes, whatever their frequencies in the data."""
    prompt: UseAppendAction[tuple[str, ...]] = ()
    """For a text-to-image run. Give the flag several times, and the samples take the prompts in turn."""
    guidance: Finite[float] = 1.0
    """The weight of classifier-free guidance: 1 for none, 0 for unconditional samples."""
    eta: float | None = None
    """ddim: η, from 0 (deterministic) to 1. Defaults to the run's --td.eta."""
    churn: float | None = None
    """heun: S_churn, which makes the sampler stochastic."""
    churn_range: tuple[float, float] | None = None
    """heun: the lowest and highest noise level that is churned."""
    churn_noise: float | None = None
    """heun: S_noise, the standard deviation of the added noise."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt", (self.prompt,) if isinstance(self.prompt, str) else tuple(self.prompt))

    def get_sampler_options(self) -> dict[str, Any]:
        """Return the sampler and its options, without those that concern the conditions."""
        condition_options = "label", "equal_classes", "guidance", "prompt"
        return {name: value for name, value in asdict(self).items() if name not in condition_options}


_DEFAULT_SAMPLING = Sampling()


@dataclass(repr=False)
class TrainedModel:
    """A run's model, as `diffperf.load` returns it.

    Attributes:
        network: The network with the EMA weights, in evaluation mode.
        step: The training step of the checkpoint.
    """

    network: nn.Module
    config: Config
    data: DataSummary
    step: int = 0

    def sample(
        self,
        num: int,
        *,
        steps: int | None = None,
        seed: int = 0,
        batch_size: int = BATCH_SIZE,
        decode: bool = True,
        **options: Any,
    ) -> Tensor:
        """Generate what `python -m diffperf.sample` writes to a .npy file.

        Args:
            num: The number of samples.
            steps: The number of sampling steps. Defaults to the objective's.
            seed: Determines a sample's noise, together with its index.
            batch_size: The number of samples in one forward pass.
            decode: Whether latents are decoded to images.
            **options: The command's other flags, such as `sampler`, `label`, `prompt` and `guidance`.

        Returns:
            Float32 samples of shape (num, *sample_shape) on the CPU. Images are in [-1, 1].

        Example:
            >>> from diffperf import train
            >>> train.main(["--steps", "100", "--out", "run"])  # doctest: +SKIP
            >>> diffperf.load("run").sample(4, steps=2).shape  # doctest: +SKIP
            torch.Size([4, 1, 8, 8])
        """
        generate = self.generate_images if decode else self.generate_samples
        batches = generate(num=num, batch_size=batch_size, seed=seed, steps=steps, sampling=Sampling(**options))
        return torch.from_numpy(np.concatenate(list(batches)))

    @cached_property
    def objective(self) -> Objective:
        return fit_objective_to_network(build_objective(self.config), self.network)

    @property
    def default_steps(self) -> int:
        return self.objective.default_steps

    @property
    def classes(self) -> int:
        return count_classes(self.config, self.data)

    @property
    def vae_name(self) -> str:
        return self.config.vae or self.data.vae or DEFAULT_VAE

    def count_network_calls(self, steps: int | None, sampling: Sampling = _DEFAULT_SAMPLING) -> int:
        """Validate the options, and return the number of function evaluations (NFE) for a sample."""
        check_settings(sampling)
        self._check_conditions(sampling)
        passes = 1 if sampling.guidance in (0, 1) else 2
        return passes * self.objective.count_network_calls(steps, **sampling.get_sampler_options())

    def get_labels(self, indices: range, sampling: Sampling = _DEFAULT_SAMPLING) -> np.ndarray | None:
        """Return the class of each sample in `indices`, or None for unconditional samples."""
        if not self.classes or sampling.guidance == 0:
            return None
        if sampling.label is not None:
            return np.full(len(indices), sampling.label)
        return assign_proportional_labels(self.get_class_counts(sampling), np.asarray(indices))

    def get_class_counts(self, sampling: Sampling = _DEFAULT_SAMPLING) -> tuple[int, ...]:
        """Return the relative frequencies with which the classes are sampled."""
        counts = self.data.class_counts  # diffperf 0.1 stored none.
        is_uniform = sampling.equal_classes or not counts or max(counts) <= _MAX_BALANCED_RATIO * min(counts)
        return (1,) * self.classes if is_uniform else counts

    def generate_samples(
        self,
        *,
        num: int,
        batch_size: int,
        seed: int = 0,
        steps: int | None = None,
        sampling: Sampling = _DEFAULT_SAMPLING,
    ) -> Iterator[np.ndarray]:
        """Check the options now, and generate float32 batches lazily: images in [-1, 1], latents or other data.

        All of a sample's noise, a stochastic sampler's included, depends only on `seed` and the sample's index.
        """
        check_setting("num", num, Positive[int])
        check_setting("batch_size", batch_size, Positive[int])
        check_setting("seed", seed, NonNegative[int])
        self.count_network_calls(steps, sampling)
        index_ranges = (range(start, min(start + batch_size, num)) for start in range(0, num, batch_size))
        return (self._generate_batch(indices, seed, steps, sampling) for indices in index_ranges)

    def generate_images(self, **options: Any) -> Iterator[np.ndarray]:
        """Like `generate_samples`, with latents decoded."""
        batches = self.generate_samples(**options)
        if not self.data.latent:
            return batches
        vae = self._vae
        return (vae.decode(torch.from_numpy(batch)).cpu().numpy() for batch in batches)

    @cached_property
    def _vae(self) -> VAE:
        with torch.random.fork_rng(devices=[]):
            return VAE(self.vae_name, self._device, self.data.convention, self.data.encoder)

    @property
    def _device(self) -> torch.device:
        return next(self.network.parameters()).device

    def _create_noise_source(self, indices: range, seed: int) -> Callable[..., Tensor]:
        generators = [np.random.default_rng([seed, index]) for index in indices]
        layout = torch.channels_last if self.data.images else torch.contiguous_format

        def sample_noise(_like: Tensor | None = None) -> Tensor:
            arrays = np.stack([generator.standard_normal(self.data.shape, np.float32) for generator in generators])
            return torch.from_numpy(arrays).to(self._device, memory_format=layout)

        return sample_noise

    def _generate_batch(self, indices: range, seed: int, steps: int | None, sampling: Sampling) -> np.ndarray:
        noise = self._create_noise_source(indices, seed)
        unconditional = (
            {"labels": torch.full((len(indices),), self.classes, device=self._device)} if self.classes else {}
        )
        labels = self.get_labels(indices, sampling)
        conditions = (
            unconditional if labels is None else {"labels": torch.from_numpy(labels).to(unconditional["labels"])}
        )
        options = {**sampling.get_sampler_options(), "randn_like": noise, "backend": self.config.backend}
        network = bind_guidance(self.network, conditions, unconditional, sampling.guidance)
        samples = self.objective.sample(network, noise(), steps, **options)
        return self.to_data(samples).float().contiguous().cpu().numpy()

    def to_data(self, samples: Tensor) -> Tensor:
        """Undo the normalisation of a sampler's output, and clip images to [-1, 1]."""
        samples = get_recorded_normalization(self.network).to_data(samples)
        return samples.clamp(-1, 1) if self.data.images and not self.data.latent else samples

    def _check_conditions(self, sampling: Sampling) -> None:
        if sampling.prompt:
            raise ValueError("--prompt needs a run that distilled a text-to-image pipeline")
        if not self.classes and (sampling.label is not None or sampling.guidance != 1 or sampling.equal_classes):
            raise ValueError("--label, --equal-classes and --guidance need a run that was trained with --labels")
        if sampling.label is not None and sampling.label not in range(self.classes):
            raise ValueError(f"--label must be between 0 and {self.classes - 1}, not {sampling.label}")
        if sampling.guidance != 1 and not self.config.label_dropout:
            raise ValueError("--guidance needs a run that was trained with --label-dropout")
        if sampling.label is not None and sampling.guidance == 0:
            warnings.warn("--label has no effect with --guidance 0", stacklevel=2)
        if sampling.equal_classes and (sampling.label is not None or sampling.guidance == 0):
            warnings.warn("--equal-classes has no effect with --label or --guidance 0", stacklevel=2)


@dataclass(repr=False, kw_only=True)
class TextToImageModel(TrainedModel):
    """The model of a run that distilled `pipeline`. It samples at the size of the data's largest bucket."""

    pipeline: StoredPipeline
    _embeddings: dict[str, Embeddings] = field(default_factory=dict)

    def get_labels(self, indices: range, sampling: Sampling = _DEFAULT_SAMPLING) -> np.ndarray:
        """Return the index of each sample's prompt."""
        return np.asarray(indices) % len(sampling.prompt)

    def generate_images(self, **options: Any) -> Iterator[np.ndarray]:
        batches = self.generate_samples(**options)
        return (self.pipeline.decode_latents(torch.from_numpy(batch)).numpy() for batch in batches)

    def _generate_batch(self, indices: range, seed: int, steps: int | None, sampling: Sampling) -> np.ndarray:
        for prompt in set(sampling.prompt) - self._embeddings.keys():
            self._embeddings[prompt] = self.pipeline.encode_prompts([prompt])
        rows = [self._embeddings[sampling.prompt[index]] for index in self.get_labels(indices, sampling)]
        embeddings = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        noise = self._create_noise_source(indices, seed)().contiguous()
        return generate_latents(self.network, self.pipeline.adapter, noise, embeddings).numpy()

    def _check_conditions(self, sampling: Sampling) -> None:
        if not sampling.prompt:
            raise ValueError("a text-to-image run needs --prompt")
        if replace(sampling, prompt=(), sampler=None) != _DEFAULT_SAMPLING or sampling.sampler not in (
            None,
            "pushforward",
        ):
            raise ValueError("a text-to-image run takes only --prompt: its sampler and guidance were fixed in training")


def load(
    run: str | os.PathLike[str],
    *,
    network: str | Factory | None = None,
    checkpoint: int | None = None,
    device: str | torch.device | None = None,
    fused: bool = True,
    vae: str | None = None,
    verify: bool = True,
) -> TrainedModel:
    """Load the EMA network of a run directory. `diffperf.load` documents the arguments."""
    run_directory = RunDirectory(expand_path(run))
    config, data = run_directory.read_config()
    if vae is not None and config.is_text_to_image:
        raise ValueError("--vae does not apply to a text-to-image run, which has its pipeline's VAE")
    if vae is not None and not (vae and data.latent):
        warnings.warn(f"--vae has no effect: {'it is empty' if data.latent else f'{run} has no latents'}", stacklevel=2)
    config = replace(config, fused=fused, activation_checkpointing=False, sharding="none")
    config = replace(config, vae=os.path.expanduser(vae) if vae else config.vae)
    factory = None
    if is_factory(config.model.network):
        factory = import_factory("--network", network) if isinstance(network, str) else network
    elif network not in (None, config.model.network):
        warnings.warn(f"--network has no effect: {run} has the built-in {config.model.network}", stacklevel=2)
    path = run_directory.find_checkpoint(checkpoint)
    module = build_or_convert(config, data, factory, run_directory)[0]
    use_channels_last_weights(module)
    metadata = WeightsMetadata.from_path(path, f"{path} does not fit {run_directory.config}: it")
    metadata.check(config, data)
    step = load_ema_weights(module.to(select_device(None if device is None else str(device))), path, verify)
    record_fields = fit_objective_to_network(build_objective(config), module).get_sampler_record() | {
        "precision": config.precision
    }
    record_training(module, **record_fields, units=metadata.units)
    module.eval().requires_grad_(False)
    if config.is_text_to_image:
        pipeline = StoredPipeline(str(run_directory.source), next(module.parameters()).device)
        return TextToImageModel(module, config, data, step, pipeline=pipeline)
    return TrainedModel(module, config, data, step)
