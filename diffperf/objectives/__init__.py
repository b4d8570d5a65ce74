"""The training objectives, and the sampling of their times and noise for a training loop of your own."""

from diffperf.objectives.base import shared_dropout
from diffperf.objectives.edm import EDM
from diffperf.objectives.imm import GMMN, IMM, Consistency
from diffperf.objectives.imm_times import draw_imm_times
from diffperf.objectives.meanflow import MeanFlow
from diffperf.objectives.td import TD, draw_td_pair
from diffperf.reference.schedules import posterior_coefficients

__all__ = [
    "EDM",
    "GMMN",
    "IMM",
    "TD",
    "Consistency",
    "MeanFlow",
    "draw_imm_times",
    "draw_td_pair",
    "posterior_coefficients",
    "shared_dropout",
]
