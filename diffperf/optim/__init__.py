"""The Muon optimizer, on fused kernels."""

from diffperf.optim.hidden import hidden_weights
from diffperf.optim.muon import Muon

__all__ = ["Muon", "hidden_weights"]
