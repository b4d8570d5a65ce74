"""The supported pipeline families, and finding that of a pipeline or a denoiser."""

from typing import Any

from diffperf.pipelines.adapter import PipelineAdapter
from diffperf.pipelines.flux import FluxAdapter
from diffperf.pipelines.sd3 import SD3Adapter
from diffperf.pipelines.sdxl import SDXLAdapter
from diffperf.pipelines.stable_diffusion import StableDiffusionAdapter
from diffperf.pipelines.wan import WanAdapter

# SDXL precedes Stable Diffusion, whose denoiser class it shares.
ADAPTERS: dict[str, type[PipelineAdapter]] = {
    adapter.pipeline_class: adapter
    for adapter in (SDXLAdapter, StableDiffusionAdapter, SD3Adapter, FluxAdapter, WanAdapter)
}


def adapt_pipeline(pipeline: Any) -> PipelineAdapter:
    """Return the adapter that encodes training data as `pipeline` does.

    Args:
        pipeline: A Stable Diffusion, SDXL, SD3, Flux or Wan pipeline of diffusers.

    Returns:
        The `PipelineAdapter` of its family.

    Example:
        >>> x0, conditions = diffperf.pipelines.adapt_pipeline(pipeline).encode_batch(images, prompts)  # doctest: +SKIP
    """
    for name in _get_class_names(pipeline):
        if name in ADAPTERS:
            return ADAPTERS[name](pipeline)
    raise TypeError(f"pipeline must be one of {', '.join(ADAPTERS)}, got {type(pipeline).__name__}")


def find_adapter_class(denoiser: Any) -> type[PipelineAdapter] | None:
    """Return the adapter class of the family that the diffusers model `denoiser` belongs to, if any."""
    class_names, config = _get_class_names(denoiser), getattr(denoiser, "config", None)
    return next((adapter for adapter in ADAPTERS.values() if adapter.matches_denoiser(class_names, config)), None)


def _get_class_names(instance: Any) -> list[str]:
    return [base.__name__ for base in type(instance).__mro__]
