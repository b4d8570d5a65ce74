"""Diffusion networks built on the fused ops."""

from diffperf.networks.dit import DiT
from diffperf.networks.embeddings import MinGapTimeEmbedding
from diffperf.networks.unet import UNet

__all__ = ["DiT", "MinGapTimeEmbedding", "UNet"]
