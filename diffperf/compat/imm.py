"""The Inductive Moment Matching loss, with the interface of `IMMLoss` in lumalabs/imm."""

import math
from typing import Any

import torch
from torch import Tensor

from diffperf import ops
from diffperf.compat.edm import AugmentPipe, Network
from diffperf.objectives import shared_dropout

DEFAULT_DEVICE = torch.device("cuda")


class IMMLoss:
    """IMM's Laplace-kernel MMD, as a replacement for `IMMLoss` in lumalabs/imm.

    Call it as `loss(net, images, labels, augment_pipe, device)`. It returns each group's loss, and statistics.
    The schedule, the distribution of the times and the weights come from the network's wrapper, which needs `nt_low`,
    `nt_high`, `eps`, `sample_eta_t`, `nt_to_t`, `add_noise`, `ddim` and `get_kernel_weight`, as IMM's has.

    Args:
        sigma: The kernel's bandwidth.
        sample_t_mode: The distribution of the times, passed to the wrapper.
        P_mean: The mean of the log-normal distribution, passed to the wrapper.
        P_std: Its standard deviation.
        matrix_size: The number of samples in a group. It must divide the batch size.
        sample_repeat: Must be 1.
        label_dropout: The probability of dropping a label in the student's pass.
        k: The target starts 2^-k of the range of η below the student.
        a: The power of α in the time weight.
        b: The log-SNR above which the time weight decays.
        min_tr_gap: The minimum of t − r.
        kwargs: Ignored. The released training loop passes some.

    Example:
        >>> criterion = diffperf.compat.IMMLoss(matrix_size=4)
        >>> losses, logs = criterion(net, images, labels)  # doctest: +SKIP
    """

    def __init__(
        self,
        sigma: float = 1,
        sample_t_mode: str = "lognormal",
        P_mean: float = -1.1,
        P_std: float = 2.0,
        matrix_size: int = 4,
        sample_repeat: int = 1,
        label_dropout: float = 0.1,
        k: float = 12,
        a: float = 2,
        b: float = 4,
        min_tr_gap: float | None = None,
        **kwargs: Any,
    ) -> None:
        if matrix_size < 1:
            raise ValueError(f"matrix_size must be at least 1, not {matrix_size}")
        if sample_repeat != 1:
            raise ValueError(f"sample_repeat must be 1, not {sample_repeat}: repeated images would have no times")
        self.sigma, self.matrix_size, self.a, self.b = sigma, matrix_size, a, b
        self.sample_t_mode, self.P_mean, self.P_std = sample_t_mode, P_mean, P_std
        self.k, self.min_tr_gap = k, min_tr_gap
        self.sample_repeat, self.label_dropout = sample_repeat, label_dropout

    def __call__(
        self,
        net: Network,
        images: Tensor,
        labels: Tensor | None = None,
        augment_pipe: AugmentPipe | None = None,
        device: torch.device | str = DEFAULT_DEVICE,
        **kwargs: Any,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each group's float64 loss, and its statistics. With no GPU and no `device`, the data is not moved."""
        groups, remainder = divmod(len(images), self.matrix_size)
        if remainder:
            raise ValueError(f"the batch of {len(images)} is not a multiple of matrix_size, {self.matrix_size}")
        if device is not DEFAULT_DEVICE or torch.cuda.is_available():
            images = images.to(device)
        wrapper: Any = getattr(net, "module", net)

        t, r, s = self._sample_times(wrapper, groups, images.device)
        x0, augment = (images, None) if augment_pipe is None else augment_pipe(images)
        each_t, each_r, each_s = (time.repeat_interleave(self.matrix_size, dim=0) for time in (t, r, s))
        labels = None if labels is None else labels.to(x0.device)
        student_labels = None if labels is None else _drop_rows(labels, self.label_dropout)
        x_t, noise = wrapper.add_noise(x0, each_t)
        x_r = wrapper.ddim(x_t, x0, each_t, each_r, noise=noise)
        with shared_dropout(x0.device):
            student = net(x_t, each_t, each_s, student_labels, augment_labels=augment)
        with torch.no_grad():
            target = net(x_r, each_r, each_s, labels, augment_labels=augment, force_fp32=True)

        student, target = (output.double().unflatten(0, (groups, self.matrix_size)) for output in (student, target))
        scale, weight = wrapper.get_kernel_weight(t.flatten(), s.flatten(), a=self.a, b=self.b)
        scale = (1 if scale is None else scale) / (math.prod(student.shape[2:]) * self.sigma)
        discrepancy, terms = ops.grouped_mmd(student, target, scale, return_terms=True)
        loss = discrepancy if weight is None else discrepancy * weight

        logs = {"r_t_ratio": r / t, "s_t_ratio": s / t, "t_r_diff": t - r, "loss": loss}
        logs.update(zip(("inter_sample_sim", "inter_gt_sim", "cross_sim"), terms.unbind(1), strict=True))
        return loss, logs | {"ts": t.flatten()}

    def _sample_times(self, wrapper: Any, groups: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Sample each group's (t, r, s). The wrapper samples in η = σ/α, which it calls `nt`."""
        lowest, highest = wrapper.nt_low, wrapper.nt_high
        distribution = {"sample_mode": self.sample_t_mode, "P_mean": self.P_mean, "P_std": self.P_std}
        lower_bounds = {"low": lowest, "log_low": math.log(lowest) if lowest else -math.inf}

        def sample_below(eta: Tensor | float, log_eta: Tensor | float) -> tuple[Tensor, Tensor]:
            return wrapper.sample_eta_t(groups, device, high=eta, log_high=log_eta, **lower_bounds, **distribution)

        start = sample_below(highest, math.log(highest))
        eta_t, eta_s = start[0], sample_below(*start)[0]
        eta_r = (eta_t - (highest - lowest) / 2**self.k).clamp(lowest, highest)
        t, r, s = map(wrapper.nt_to_t, (eta_t, eta_r, eta_s.clamp(max=eta_t).clamp(min=lowest)))
        if self.min_tr_gap is not None:
            # The released class bounds this time by the lowest η, not by the lowest time. Seeded runs must agree.
            r = r.clamp(max=(t - self.min_tr_gap).clamp(min=lowest))
        return t, r.clamp(min=s.clamp(min=wrapper.eps)), s


def _drop_rows(labels: Tensor, probability: float) -> Tensor:
    """A row of zeros means "no class". The mask comes from the CPU's generator on every device."""
    dropped = torch.rand(len(labels), *[1] * (labels.ndim - 1)) < probability
    return labels.masked_fill(dropped.to(labels.device), 0)
