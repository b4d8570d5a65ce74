"""EDM's denoising loss, with the interface of `EDMLoss` in NVlabs/edm, on which the other two repositories build."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

# A preconditioned network, bare or inside DistributedDataParallel.
Network = Callable[..., Tensor]
# Returns the augmented samples, and the labels of their augmentation.
AugmentPipe = Callable[[Tensor], tuple[Tensor, Tensor | None]]


@dataclass(eq=False)
class EDMLoss:
    """EDM's weighted squared error, as a replacement for `EDMLoss` in NVlabs/edm.

    Call it as `loss(net, images, labels, augment_pipe)`. It returns the loss of each element of `images`.

    Args:
        P_mean: The mean of ln σ.
        P_std: The standard deviation of ln σ.
        sigma_data: The data's standard deviation.

    Example:
        >>> diffperf.compat.EDMLoss()(lambda x, sigma, labels, augment_labels: x, torch.randn(2, 3, 4, 4)).shape
        torch.Size([2, 3, 4, 4])
    """

    P_mean: float = -1.2
    P_std: float = 1.2
    sigma_data: float = 0.5

    def __call__(
        self, net: Network, images: Tensor, labels: Tensor | None = None, augment_pipe: AugmentPipe | None = None
    ) -> Tensor:
        """Return the loss of every element. Our loss kernels reduce each sample, so this takes torch's fused one."""
        sigma = sample_log_normal(images, self.P_mean, self.P_std)
        x0, augment = (images, None) if augment_pipe is None else augment_pipe(images)
        denoised = net(torch.addcmul(x0, torch.randn_like(x0), sigma), sigma, labels, augment_labels=augment)
        dtype = torch.promote_types(torch.promote_types(denoised.dtype, x0.dtype), sigma.dtype)
        squares = F.mse_loss(denoised.to(dtype), x0.to(dtype), reduction="none")
        return squares.mul_(compute_denoising_weight(sigma, self.sigma_data))


def sample_log_normal(like: Tensor, mean: float, std: float) -> Tensor:
    """Sample one noise level for each sample, in a shape that broadcasts to `like`."""
    return torch.randn(len(like), *[1] * (like.ndim - 1), device=like.device).mul_(std).add_(mean).exp_()


def compute_denoising_weight(sigma: Tensor, sigma_data: float) -> Tensor:
    """Return 1 / c_out², which turns the squared error of a denoised sample into that of the raw output."""
    return sigma.pow(-2).add_(sigma_data**-2)
