"""The Triton backend (internal). It exports the functions that diffperf.backends.interface describes."""

from diffperf.kernels.attention import attention_forward
from diffperf.kernels.group_norm import group_norm
from diffperf.kernels.group_norm_tangent import group_norm_tangent
from diffperf.kernels.large_sets import scale_derivatives, sets
from diffperf.kernels.layer_norm import layer_norm_backward, layer_norm_forward
from diffperf.kernels.layer_norm_tangent import layer_norm_tangent
from diffperf.kernels.mmd_backward import mmd_backward
from diffperf.kernels.mmd_forward import mmd_forward
from diffperf.kernels.muon import MuonPlan as muon
from diffperf.kernels.rows import rows

__all__ = [
    "attention_forward",
    "group_norm",
    "group_norm_tangent",
    "layer_norm_backward",
    "layer_norm_forward",
    "layer_norm_tangent",
    "mmd_backward",
    "mmd_forward",
    "muon",
    "rows",
    "scale_derivatives",
    "sets",
]
