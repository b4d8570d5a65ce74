"""Drop-in ops with fused forward and backward kernels. docs/ops.md is their reference.

`OPS` has the record of each. `jvp`, `patch`, the doctor, the tests and the benchmarks all read it.
"""

from diffperf.ops.attention import ATTENTION
from diffperf.ops.attention import attention as attention
from diffperf.ops.conv import CONV3X3, conv3x3
from diffperf.ops.conv import block_conv as block_conv
from diffperf.ops.dispatch import select_backend
from diffperf.ops.edm import EDM_INPUT, EDM_LOSS, EDM_OUTPUT, edm_input, edm_loss, edm_output
from diffperf.ops.group_norm import GROUP_NORM, GROUP_NORM_SILU, group_norm, group_norm_silu
from diffperf.ops.imm import IMM_LOSS, imm_loss
from diffperf.ops.layer_norm import GATED_LAYER_NORM, LAYER_NORM, gated_layer_norm_modulate, layer_norm_modulate
from diffperf.ops.meanflow import MEANFLOW_LOSS, meanflow_loss
from diffperf.ops.mmd import GROUPED_MMD, grouped_mmd
from diffperf.ops.norm_conv import NORM_CONV
from diffperf.ops.norm_conv import norm_conv as norm_conv
from diffperf.ops.td import TD_LOSS, TD_RESIDUAL, td_loss, td_residual

__all__ = [
    "conv3x3",
    "edm_input",
    "edm_loss",
    "edm_output",
    "gated_layer_norm_modulate",
    "group_norm",
    "group_norm_silu",
    "grouped_mmd",
    "imm_loss",
    "layer_norm_modulate",
    "meanflow_loss",
    "select_backend",
    "td_loss",
    "td_residual",
]

OPS = (
    *(EDM_INPUT, EDM_OUTPUT, EDM_LOSS, TD_LOSS, TD_RESIDUAL, MEANFLOW_LOSS, IMM_LOSS, GROUPED_MMD),
    *(GROUP_NORM, GROUP_NORM_SILU, LAYER_NORM, GATED_LAYER_NORM, ATTENTION, CONV3X3, NORM_CONV),
)
