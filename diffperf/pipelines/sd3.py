"""Stable Diffusion 3 and 3.5."""

from collections.abc import Sequence

from diffperf.pipelines.adapter import Embeddings, PipelineAdapter


class SD3Adapter(PipelineAdapter):
    """A flow-matching transformer, conditioned on two CLIP encoders and an optional T5 encoder."""

    pipeline_class = "StableDiffusion3Pipeline"
    denoiser_class = "SD3Transformer2DModel"

    def encode_prompts(self, prompts: Sequence[str]) -> Embeddings:
        options = {"prompt_2": None, "prompt_3": None, "do_classifier_free_guidance": False}
        hidden_states, _, pooled, _ = self._call_text_encoders(prompts, **options)
        return {"encoder_hidden_states": hidden_states, "pooled_projections": pooled}
