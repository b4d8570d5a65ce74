"""Conversion of a pretrained diffusion or flow model into a few-step network. See docs/convert.md."""

from diffperf.conversion.converting import convert
from diffperf.conversion.network import Converted

__all__ = ["Converted", "convert"]
