"""The temporal-difference loss, with the interface of the TD authors' `TDLossEDMIndexed`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffperf import ops
from diffperf.compat.edm import AugmentPipe, Network, compute_denoising_weight, sample_log_normal
from diffperf.reference import td as reference
from diffperf.reference.schedules import COUPLINGS, SigmaGrid


@dataclass(eq=False)
class TDLossEDMIndexed:
    """The TD residual plus EDM's loss, as a replacement for the TD authors' `TDLossEDMIndexed`.

    Call it as `loss(net, target_net, images, labels, augment_pipe)`. It returns the batch's mean loss.

    Args:
        P_mean: The mean of ln σ.
        P_std: The standard deviation of ln σ.
        sigma_data: The data's standard deviation.
        lambda_edm: The weight of EDM's loss, which is `lam` in `ops.td_loss`.
        sigma_min: The lowest noise level of the grid.
        sigma_max: The highest noise level of the grid.
        rho: The exponent of the grid.
        steps: The number of levels of the grid.
        k_idx: The `span` of `ops.td_loss`.
        one_idx: The `stride` of `ops.td_loss`. Defaults to a third of `k_idx`.
        td_coupling: "markov" or "shared".
        weight_td: Whether the weighting is "student" instead of "none".

    Example:
        >>> denoiser = lambda x, sigma, labels, augment_labels: x / 2
        >>> diffperf.compat.TDLossEDMIndexed()(denoiser, denoiser, torch.randn(2, 3, 4, 4)).shape
        torch.Size([])
    """

    P_mean: float = -1.2
    P_std: float = 1.2
    sigma_data: float = 0.5
    lambda_edm: float = 1.0
    sigma_min: float = 0.002
    sigma_max: float = 80.0
    rho: float = 7.0
    steps: int = 18
    k_idx: float = 1.0
    one_idx: float | None = None
    td_coupling: str = "markov"
    weight_td: bool = False

    def __post_init__(self) -> None:
        if self.one_idx is None:
            self.one_idx = self.k_idx / 3
        if self.td_coupling not in COUPLINGS:
            raise ValueError(f"td_coupling must be one of {COUPLINGS}, not {self.td_coupling!r}")
        if self.steps < 2:
            raise ValueError(f"steps of the grid must be >= 2, got {self.steps}")
        if not 0 <= self.sigma_min < self.sigma_max:
            raise ValueError(f"the grid needs 0 <= sigma_min < sigma_max, got {self.sigma_min} and {self.sigma_max}")
        if not self.rho > 0:
            raise ValueError(f"rho of the grid must be > 0, got {self.rho}")

    def __call__(
        self,
        net: Network,
        target_net: Network,
        images: Tensor,
        labels: Tensor | None = None,
        augment_pipe: AugmentPipe | None = None,
    ) -> Tensor:
        """Return the mean loss of the batch. `target_net` sees only the samples that have a TD term."""
        x0, augment = (images, None) if augment_pipe is None else augment_pipe(images)
        sigma = sample_log_normal(x0, self.P_mean, self.P_std)
        sigma_target, has_target, coefficients = self._compute_grid_terms(sigma.flatten().double())
        sigma_target = sigma_target.to(sigma.dtype).view_as(sigma)
        x, x_target = self._sample_pair(x0, sigma, sigma_target)
        rows = has_target.nonzero()[:, 0]  # This synchronises, so it precedes the network's kernel launches.

        # The op gives no gradient to x0, which an encoder that is trained jointly needs.
        residual: Any = reference.td_residual if x0.requires_grad else ops.td_residual
        denoised = net(x, sigma.squeeze(), labels, augment_labels=augment)
        edm_weight = compute_denoising_weight(sigma.flatten(), self.sigma_data) * (self.lambda_edm + ~has_target)
        losses = residual(denoised, x0, x0, torch.ones_like(edm_weight), torch.zeros_like(edm_weight), edm_weight)
        if len(rows) == 0:
            return losses.mean()

        with torch.no_grad():
            labels, augment = (None if each is None else each.index_select(0, rows) for each in (labels, augment))
            x_target, sigma_target = x_target.index_select(0, rows), sigma_target.index_select(0, rows)
            selected = target_net(x_target, sigma_target.squeeze(), labels, augment_labels=augment)
            target = selected.new_zeros(x0.shape).index_copy_(0, rows, selected)
        return (losses + residual(denoised, target, x0, *coefficients)).mean()

    def _compute_grid_terms(self, sigma: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Return σ′, the mask of samples with a TD term, and the gains and weight of `ops.td_residual` (else zero)."""
        assert self.one_idx is not None
        grid = SigmaGrid(self.steps, self.sigma_min, self.sigma_max, self.rho)
        # Unlike `draw_td_pair`, the released class steps from the nearest level that is on the grid.
        on_grid = sigma.clamp(grid.sigma_min, grid.sigma_max)
        index = grid.index(on_grid)
        has_target = (on_grid == sigma) & (index <= grid.steps - 1 - self.k_idx - self.one_idx)

        # A grid that ends at σ = 0 may round to just below it, where a fractional rho gives NaN.
        starts = torch.stack([sigma, grid.sigma(index + self.k_idx).nan_to_num_()])
        ends = grid.sigma(torch.stack([index, index + self.k_idx]) + self.one_idx)
        power = 2 if self.td_coupling == "markov" else 1
        gain, gain_target = torch.where(has_target, 1 - (ends / starts) ** power, 0)
        weight = has_target.double()
        if self.weight_td:
            weight /= (gain.square() / compute_denoising_weight(sigma, self.sigma_data)).clamp_(min=1e-8)
        return starts[1], has_target, (gain, gain_target, weight)

    def _sample_pair(self, x0: Tensor, sigma: Tensor, sigma_target: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.randn_like(x0)
        x_target = torch.addcmul(x0, noise, sigma_target)
        if self.td_coupling == "shared":
            return torch.addcmul(x0, noise, sigma), x_target
        remainder = ((sigma - sigma_target) * (sigma + sigma_target)).clamp_(min=0).sqrt_()
        return torch.addcmul(x_target, torch.randn_like(x0), remainder), x_target
