"""Drop-in losses for the released EDM, TD and IMM repositories, and their weights. See docs/migration.md."""

from diffperf.compat.edm import EDMLoss
from diffperf.compat.imm import IMMLoss
from diffperf.compat.td import TDLossEDMIndexed
from diffperf.compat.weights import load_released

__all__ = ["EDMLoss", "IMMLoss", "TDLossEDMIndexed", "load_released"]
