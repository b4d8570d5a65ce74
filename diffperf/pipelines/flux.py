"""Flux.1."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from diffperf.pipelines.adapter import Embeddings, PipelineAdapter

_PATCH_SIZE = 2


class FluxAdapter(PipelineAdapter):
    """A flow-matching transformer on a sequence of 2×2 latent patches, with explicit position ids."""

    pipeline_class = "FluxPipeline"
    denoiser_class = "FluxTransformer2DModel"

    @property
    def size_multiple(self) -> int:
        return self.pipeline.vae_scale_factor * _PATCH_SIZE

    def encode_prompts(self, prompts: Sequence[str]) -> Embeddings:
        hidden_states, pooled, _ = self._call_text_encoders(prompts)
        return {"encoder_hidden_states": hidden_states, "pooled_projections": pooled}

    def pack_latents(self, latents: Tensor) -> Tensor:
        return self.pipeline._pack_latents(latents.contiguous(), *latents.shape)

    def unpack_latents(self, samples: Tensor, latent_shape: Sequence[int]) -> Tensor:
        return self.pipeline._unpack_latents(samples.contiguous(), *latent_shape[1:], vae_scale_factor=1)

    def create_conditions(self, embeddings: Embeddings, latents: Tensor) -> dict[str, Any]:
        conditions = self.create_text_conditions(embeddings)
        rows, columns = (side // _PATCH_SIZE for side in latents.shape[2:])
        conditions["img_ids"] = self.pipeline._prepare_latent_image_ids(1, rows, columns, latents.device, latents.dtype)
        conditions["txt_ids"] = latents.new_zeros(conditions["encoder_hidden_states"].shape[1], 3)
        if self.denoiser.config.guidance_embeds:
            conditions["guidance"] = latents.new_ones(len(latents))
        return conditions

    def _get_spacing_settings(self, step_count: int) -> dict[str, Any]:
        """The pipeline itself gives its scheduler evenly spaced times."""
        return {}
