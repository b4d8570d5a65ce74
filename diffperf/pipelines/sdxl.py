"""Stable Diffusion XL."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffperf.pipelines.adapter import Embeddings
from diffperf.pipelines.stable_diffusion import StableDiffusionAdapter


class SDXLAdapter(StableDiffusionAdapter):
    """A U-Net that also embeds the pooled prompt and the image size."""

    pipeline_class = "StableDiffusionXLPipeline"

    @classmethod
    def matches_denoiser(cls, class_names: Sequence[str], config: Any) -> bool:
        return super().matches_denoiser(class_names, config) and config.addition_embed_type == "text_time"

    def encode_prompts(self, prompts: Sequence[str]) -> Embeddings:
        hidden_states, _, pooled, _ = self._call_text_encoders(prompts, do_classifier_free_guidance=False)
        return {"encoder_hidden_states": hidden_states, "text_embeds": pooled}

    def encode_negative_prompt(self) -> Embeddings:
        """Return zeros if the pipeline has `force_zeros_for_empty_prompt`, and else the empty prompt's embeddings."""
        _, hidden_states, _, pooled = self._call_text_encoders([""], do_classifier_free_guidance=True)
        return {"encoder_hidden_states": hidden_states, "text_embeds": pooled}

    def get_latent_normalization(self) -> tuple[Tensor | float, Tensor | float]:
        config = self.pipeline.vae.config
        if config.latents_mean is None or config.latents_std is None:
            return super().get_latent_normalization()
        mean, std = torch.tensor([config.latents_mean, config.latents_std])[..., None, None]
        return mean, config.scaling_factor / std

    def create_text_conditions(self, embeddings: Embeddings) -> dict[str, Any]:
        conditions = super().create_text_conditions(embeddings)
        conditions["added_cond_kwargs"] = {"text_embeds": conditions.pop("text_embeds")}
        return conditions

    def create_conditions(self, embeddings: Embeddings, latents: Tensor) -> dict[str, Any]:
        conditions = super().create_conditions(embeddings, latents)
        size = [side * self.pipeline.vae_scale_factor for side in latents.shape[2:]]
        # The pipeline's defaults for the original size, the crop's corner and the target size.
        conditions["added_cond_kwargs"]["time_ids"] = latents.new_tensor([*size, 0, 0, *size]).repeat(len(latents), 1)
        return conditions
