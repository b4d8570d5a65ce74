"""Stock diffusers pipelines: their encoders, their denoisers' inputs and the files that they load.

docs/text-to-image.md is the manual.
"""

from diffperf.pipelines.adapter import PipelineAdapter
from diffperf.pipelines.registry import adapt_pipeline

__all__ = ["PipelineAdapter", "adapt_pipeline"]
