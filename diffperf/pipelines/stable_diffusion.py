"""Stable Diffusion 1 and 2."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from diffperf.pipelines.adapter import Embeddings, PipelineAdapter

_PIPELINE_SIZE_MULTIPLE = 8  # The pipeline's check_inputs rejects other sizes, whatever the VAE's stride.


class StableDiffusionAdapter(PipelineAdapter):
    """A U-Net that attends to the hidden states of one CLIP encoder."""

    pipeline_class = "StableDiffusionPipeline"
    denoiser_class = "UNet2DConditionModel"
    denoiser_name = "unet"

    @property
    def size_multiple(self) -> int:
        latent_multiple = 2**self.denoiser.num_upsamplers
        return math.lcm(_PIPELINE_SIZE_MULTIPLE, self.pipeline.vae_scale_factor * latent_multiple)

    @property
    def default_resolution(self) -> tuple[int, int]:
        size = self.denoiser.config.sample_size
        height, width = (size, size) if isinstance(size, int) else size
        return height * self.pipeline.vae_scale_factor, width * self.pipeline.vae_scale_factor

    def encode_prompts(self, prompts: Sequence[str]) -> Embeddings:
        hidden_states, _ = self._call_text_encoders(prompts, num_images_per_prompt=1, do_classifier_free_guidance=False)
        return {"encoder_hidden_states": hidden_states}

    def get_latent_normalization(self) -> tuple[Tensor | float, Tensor | float]:
        return 0.0, self.pipeline.vae.config.scaling_factor

    def create_conditions(self, embeddings: Embeddings, latents: Tensor) -> dict[str, Any]:
        conditions = self.create_text_conditions(embeddings)
        if width := self.denoiser.config.time_cond_proj_dim:  # A guidance-distilled U-Net embeds guidance_scale - 1.
            embedding = self.pipeline.get_guidance_scale_embedding(latents.new_zeros(len(latents)).cpu(), width)
            conditions["timestep_cond"] = embedding.to(latents.device)
        return conditions

    def _get_spacing_settings(self, step_count: int) -> dict[str, Any]:
        """Start at the last timestep. "leading" spacing would give 4 steps the timesteps 751, 501, 251 and 1."""
        return {"timestep_spacing": "trailing"}
