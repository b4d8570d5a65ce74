"""Samplers, as plain functions of a network and standard normal noise."""

from diffperf.samplers.denoising import ancestral, heun
from diffperf.samplers.flow_map import mean_velocity, pushforward, restart

__all__ = ["ancestral", "heun", "mean_velocity", "pushforward", "restart"]
