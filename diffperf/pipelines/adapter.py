"""What all pipeline families share. The module of each family overrides what differs."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

type Embeddings = dict[str, Tensor]


class PipelineAdapter(ABC):
    """Turns images and prompts into the inputs that a diffusers pipeline gives its denoiser.

    Args:
        pipeline: The stock pipeline. Each method uses only the components that it needs.

    Example:
        >>> adapter = diffperf.pipelines.adapt_pipeline(pipeline)  # doctest: +SKIP
        >>> x0, conditions = adapter.encode_batch(images, prompts)  # doctest: +SKIP
        >>> trainer.step(x0, **conditions)  # doctest: +SKIP
    """

    pipeline_class: ClassVar[str]
    denoiser_class: ClassVar[str]
    denoiser_name: ClassVar[str] = "transformer"
    """The denoiser's attribute on the pipeline, which is also the prefix of its LoRA keys."""
    output_name: ClassVar[str] = "images"
    """The attribute of the pipeline's output that holds the samples."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline

    @classmethod
    def matches_denoiser(cls, class_names: Sequence[str], config: Any) -> bool:
        """Return whether a diffusers model with these base classes and this config belongs to the family."""
        return cls.denoiser_class in class_names

    @property
    def denoiser(self) -> Any:
        """The pipeline's U-Net or transformer."""
        return getattr(self.pipeline, self.denoiser_name)

    @property
    def size_multiple(self) -> int:
        """The number of pixels that must divide the height and the width of an image."""
        return self.pipeline.vae_scale_factor * self.denoiser.config.patch_size

    @property
    def default_resolution(self) -> tuple[int, int]:
        """The height and the width that the pipeline generates by default."""
        side = self.pipeline.default_sample_size * self.pipeline.vae_scale_factor
        return side, side

    def create_scheduler(self, num_inference_steps: int) -> Any:
        """Return a copy of the pipeline's scheduler for `diffperf.convert`, spaced for `num_inference_steps` steps.

        A pipeline's default spacing starts its last step almost at the data, which wastes one of a few steps.
        """
        scheduler = copy.deepcopy(self.pipeline.scheduler)
        settings = {name: getattr(scheduler.config, name) for name in scheduler.config}
        scheduler.register_to_config(**settings | self._get_spacing_settings(num_inference_steps))
        return scheduler

    @abstractmethod
    def encode_prompts(self, prompts: Sequence[str]) -> Embeddings:
        """Return the outputs of the text encoders, each of shape (len(prompts), ...)."""

    def encode_negative_prompt(self) -> Embeddings:
        """Return the embeddings, each (1, ...), of the unconditional branch of classifier-free guidance."""
        return self.encode_prompts([""])

    def get_latent_normalization(self) -> tuple[Tensor | float, Tensor | float]:
        """Return (shift, scale), such that the denoiser's latent is (the VAE's latent - shift) * scale."""
        config = self.pipeline.vae.config
        return config.shift_factor, config.scaling_factor

    def pack_latents(self, latents: Tensor) -> Tensor:
        """Return (batch, channels, height, width) latents in the layout of the denoiser's input."""
        return latents

    def unpack_latents(self, samples: Tensor, latent_shape: Sequence[int]) -> Tensor:
        """Invert `pack_latents`. `latent_shape` is that of one unpacked latent."""
        return samples

    def create_text_conditions(self, embeddings: Embeddings) -> dict[str, Any]:
        """Return the denoiser's keyword arguments that depend on the prompt."""
        return {name: value.float() for name, value in embeddings.items()}

    def create_conditions(self, embeddings: Embeddings, latents: Tensor) -> dict[str, Any]:
        """Return all of the denoiser's keyword arguments for unpacked `latents`, as at `guidance_scale=1.0`."""
        return self.create_text_conditions(embeddings)

    @torch.no_grad()
    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of the normalised latents of RGB `images` in [-1, 1]."""
        vae = self.pipeline.vae
        posterior = vae.encode(images.to(vae.device, vae.dtype)).latent_dist
        shift, scale = self._get_normalization_tensors()
        return (posterior.mean.float() - shift) * scale, posterior.std.float() * scale

    @torch.no_grad()
    def decode_latents(self, latents: Tensor) -> Tensor:
        """Return float32 RGB images in [-1, 1] for unpacked, normalised `latents`, decoding one at a time."""
        vae, (shift, scale) = self.pipeline.vae, self._get_normalization_tensors()
        unscaled = (latents.to(vae.device) / scale + shift).to(vae.dtype)
        return torch.cat([vae.decode(latent).sample for latent in unscaled.split(1)]).float().clamp(-1, 1)

    @torch.no_grad()
    def encode_batch(self, images: Tensor, prompts: Sequence[str]) -> tuple[Tensor, dict[str, Any]]:
        """Encode a batch of captioned images for `Trainer.step`.

        Args:
            images: RGB in [-1, 1], (batch, 3, height, width); for video, (batch, 3, frames, height, width).
            prompts: One caption for each image.

        Returns:
            A sample of the latents in the denoiser's layout, and the denoiser's keyword arguments.
        """
        if isinstance(prompts, str) or len(prompts) != len(images):
            found = "a str" if isinstance(prompts, str) else len(prompts)
            raise ValueError(f"prompts must be a list of {len(images)} captions, one for each image, got {found}")
        latents = torch.normal(*self.encode_images(images))
        return self.pack_latents(latents), self.create_conditions(self.encode_prompts(prompts), latents)

    @torch.no_grad()
    def _call_text_encoders(self, prompts: Sequence[str], **options: Any) -> Any:
        """Call the pipeline's `encode_prompt` as its `__call__` does, whose default sequence length can differ."""
        pipeline = self.pipeline
        if length := inspect.signature(pipeline.__call__).parameters.get("max_sequence_length"):
            options[length.name] = length.default
        encoder = pipeline.text_encoder or pipeline.text_encoder_2
        return pipeline.encode_prompt(list(prompts), device=encoder.device, **options)

    def _get_spacing_settings(self, step_count: int) -> dict[str, Any]:
        """Start the last flow-matching step at the shifted time 1 / `step_count`."""
        scheduler = self.pipeline.scheduler
        shift = scheduler.config.get("flow_shift") or scheduler.shift
        return {"shift_terminal": scheduler.config.get("shift_terminal") or shift / (step_count + shift - 1)}

    def _get_normalization_tensors(self) -> tuple[Tensor, ...]:
        return tuple(torch.as_tensor(part, device=self.pipeline.vae.device) for part in self.get_latent_normalization())
