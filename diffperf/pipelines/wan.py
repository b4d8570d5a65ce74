"""Wan, for text-to-video."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffperf.pipelines.adapter import Embeddings, PipelineAdapter


class WanAdapter(PipelineAdapter):
    """A flow-matching transformer on (channels, frames, height, width) latents."""

    pipeline_class = "WanPipeline"
    denoiser_class = "WanTransformer3DModel"
    output_name = "frames"

    def __init__(self, pipeline: Any) -> None:
        if (ratio := pipeline.config.boundary_ratio) is not None:
            raise ValueError(f"a WanPipeline with two transformers (boundary_ratio={ratio}) is not supported")
        super().__init__(pipeline)

    def encode_prompts(self, prompts: Sequence[str]) -> Embeddings:
        hidden_states, _ = self._call_text_encoders(prompts, do_classifier_free_guidance=False)
        return {"encoder_hidden_states": hidden_states}

    def get_latent_normalization(self) -> tuple[Tensor | float, Tensor | float]:
        config = self.pipeline.vae.config
        mean, std = torch.tensor([config.latents_mean, config.latents_std])[..., None, None, None]
        return mean, 1 / std
