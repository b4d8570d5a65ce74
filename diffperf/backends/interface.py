"""The interface between the ops and a compiled backend. Ops validate and allocate; a backend fills the outputs.

A backend is an object with the methods of csrc/bindings/, for the kernel families that it implements. The Triton module
has the same functions. `native.py` has the exceptions, for which each backend plans its own work.

csrc/arguments/ mirrors the option tuples field for field.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Tensors = Sequence[Tensor | None]

MMD_STATE_HEADER_SIZE = 9
PAIR_TILE = 4  # particles on a side of a tile of pairs
REVISION = 4  # kRevision of csrc/kernels.h

# Each is a set of per-sample linear combinations, and for a loss their weighted square.
ROW_PROGRAMS = (
    "edm_input",
    "edm_input_backward",
    "edm_output",
    "edm_output_backward",
    "edm_loss",
    "td_loss",
    "td_residual",
    "scale_rows",
    "meanflow_loss",
)


class RowOptions(NamedTuple):
    sigma_data: float = 0.0
    lam: float = 0.0
    weighting: float = 0.0  # index into schedules.WEIGHTINGS
    coupling: float = 0.0  # index into schedules.COUPLINGS
    lowest_sigma: float = 0.0  # the range of σ that has a target
    highest_sigma: float = 0.0
    rho: float = 0.0
    span: float = 0.0  # span and stride are differences in σ^(1/ρ)
    stride: float = 0.0
    power: float = 0.0  # MeanFlow's weight is (L + eps)^−power
    eps: float = 0.0


class MmdOptions(NamedTuple):
    kernel: float  # index into reference.mmd.KERNELS
    c: float
    eps: float
    unbiased: float = 0.0
    schedule: float = 0.0  # index into schedules.SCHEDULES
    parameterization: float = 0.0  # index into schedules.PARAMETERIZATIONS
    sigma_data: float = 0.0
    a: float = 0.0
    b: float = 0.0
    bandwidth: float = 0.0
    tangent: float = 0.0  # 1 if IMM's second input is df/dt


class MmdShape(NamedTuple):
    groups: int
    m: int
    n: int
    d: int
    imm: bool  # the data is (f, f_target, x0, noise) with (t, r, s); otherwise (x, y) with (scale,)
    exact: bool  # use float64 differences, because the gap form does not apply

    @property
    def points(self) -> int:
        return max(self.m, self.n)

    @property
    def tiles(self) -> int:
        """The number of tiles of pairs i ≤ j."""
        side = (self.points + PAIR_TILE - 1) // PAIR_TILE
        return side * (side + 1) // 2

    @property
    def state_size(self) -> int:
        """Doubles saved for each group: a header, then four gradient coefficients for each pair."""
        return MMD_STATE_HEADER_SIZE + 4 * self.points**2


class GroupNormSettings(NamedTuple):
    batch: int
    channels: int
    positions: int
    groups: int
    channels_last: bool
    silu: bool
    eps: float
    drop_threshold: int
    keep_scale: float


class MuonMatrix(NamedTuple):
    """Row-major float32 matrices of one shape."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor


class MuonStep(NamedTuple):
    """The arguments of one step. The tensors are device scalars: `finite` a bool, the others float32 or float64.

    Gradients are divided by `divisor`, and the step is skipped if `finite` is false. `unused` lists the
    indices of the matrices that have no gradient.
    """

    lr: Tensor
    momentum: float
    weight_decay: float
    divisor: Tensor | None
    finite: Tensor | None
    unused: Sequence[int]
