"""From gradients to new weights and EMAs. With a built-in optimizer, every decision is made on the device."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from diffperf.optim.adam import FusedOptimizer
from diffperf.runtime.dtensors import get_local_tensors, get_shard_axis
from diffperf.runtime.torch_internals import foreach_div_, foreach_norm, update_loss_scale_
from diffperf.training.ema import ExponentialMovingAverage
from diffperf.training.live import LiveNetwork
from diffperf.training.optimizers import build_optimizer, check_optimizers, get_named_state
from diffperf.training.settings import TARGET_DECAY, UpdateConfig

INITIAL_LOSS_SCALE = 2.0**16
STEPS_BEFORE_SCALE_GROWS = 2000
_LONGEST_CPU_SUM = 2**16


class Update:
    """Unscales, checks and clips the gradients, steps the optimizers, and updates the EMAs.

    A step with a non-finite gradient changes nothing but the counters and the loss scale.

    Args:
        network: The network, sharded or not.
        config: The settings, which may be unresolved.
        scale_loss: Whether to scale the loss, for float16.
        keep_target: Whether to keep a second EMA, which is TD's target.
        optimizers: The user's optimizers, instead of the one that `config` names.
        backend: The backend of Muon's kernels.
    """

    def __init__(
        self,
        network: nn.Module,
        config: UpdateConfig,
        *,
        scale_loss: bool,
        keep_target: bool,
        optimizers: Sequence[Optimizer] | None = None,
        backend: str = "auto",
    ) -> None:
        config.check()
        self.network, self.scale_loss, self._stated, self._backend = network, scale_loss, config, backend
        self.live, self.has_built_in_optimizer = LiveNetwork(network), optimizers is None
        names = ("average", "target") if keep_target else ("average",)
        self.averages = {name: ExponentialMovingAverage(self.live) for name in names}
        first: Any = next(iter(self.live.parameters.values()))
        self._shard_group = first.device_mesh.get_group(get_shard_axis(first)) if self.live.is_sharded else None

        self.decay_steps = self._make_scalar(config.decay_steps or 0, torch.float64)
        self.applied = self._make_scalar(0, torch.float64)
        self.skipped = self._make_scalar(0, torch.int64)
        self.idle = self.skipped.clone()  # The latest steps in a row whose gradient was zero or not finite.
        self.loss_scale = self._make_scalar(INITIAL_LOSS_SCALE if scale_loss else 1, torch.float32)
        self._growth_tracker = self._make_scalar(0, torch.int32)
        self._grad_norm, self._lr = self._make_scalar(0, torch.float32), self._make_scalar(0, torch.float64)

        if optimizers is None:
            self.reset_optimizer(config.optimizer)
        else:  # They have their own hyperparameters, so Muon's defaults must not apply.
            check_optimizers(optimizers, self.live)
            self.config, self.optimizers = replace(config, optimizer="adam").for_network(network), list(optimizers)

    def _make_scalar(self, value: float, dtype: torch.dtype) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.live.device)

    def reset_optimizer(self, rule: Any, hidden_names: Collection[str] | None = None) -> None:
        """Build the optimizer named `rule`, with its defaults. `hidden_names` overrides which weights Muon takes."""
        self.config = config = replace(self._stated, optimizer=rule).for_network(self.network)
        self.optimizers = []  # Frees the old state first.
        lr = self._make_scalar(config.lr or 0, torch.float64)
        self.optimizers = [build_optimizer(self.live, config, lr, self._backend, hidden_names)]

    def set_lr(self, lr: float) -> None:
        if not self.has_built_in_optimizer:
            raise AttributeError("an optimizer of torch's has its own lr, in its `param_groups`")
        replace(self.config, lr=lr).check()
        self.optimizers[0].param_groups[0]["lr"].fill_(lr)  # In place, for a CUDA graph.
        self.config, self._stated = replace(self.config, lr=lr), replace(self._stated, lr=lr)

    @property
    def grad_norm(self) -> Tensor:
        """The gradient norm of the latest step, before clipping."""
        return self._grad_norm.clone()

    @property
    def lr(self) -> Tensor:
        """The learning rate of the latest step, in the first parameter group."""
        return self._lr.clone()

    def backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale if self.scale_loss else loss).backward()

    @torch.no_grad()
    def apply(self) -> Tensor:
        """Consume the gradients that `backward` left on the parameters, and return whether they were finite."""
        config, gradients = self.config, self._get_local_gradients()
        norm, grad_scale = compute_total_norm(gradients, self._shard_group), None
        if self.scale_loss:
            norm, grad_scale = norm / self.loss_scale, self.loss_scale
        if isinstance(config.clip_grad_norm, int | float):
            grad_scale = (norm / config.clip_grad_norm).clamp(min=1) * self.loss_scale
        finite = norm < math.inf
        overflow, step = ~finite, self.applied + 1
        found_inf = overflow.float()

        self._step_optimizers(gradients, config.compute_lr_factor(step, self.decay_steps), grad_scale, found_inf)
        self.live.clear_gradients()
        for name, average in self.averages.items():
            average.update(self._compute_decay(name, step), found_inf)

        self._grad_norm.copy_(norm)
        self.idle.add_(1).mul_(overflow | norm.logical_not())
        self.applied += finite
        self.skipped += overflow
        if self.scale_loss:
            scale, growth_tracker = self.loss_scale, self._growth_tracker
            update_loss_scale_(scale, growth_tracker, found_inf, 2.0, 0.5, STEPS_BEFORE_SCALE_GROWS)
        return finite

    def _get_local_gradients(self) -> list[Tensor]:
        gradients = []
        for parameter in self.live.parameters.values():
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    gradient = parameter.grad = gradient.to_dense()
                gradients.append(gradient)
        return get_local_tensors(gradients) or [self._make_scalar(0, torch.float32)]

    def _step_optimizers(
        self, gradients: list[Tensor], lr_factor: Any, grad_scale: Tensor | None, found_inf: Tensor
    ) -> None:
        """Follow `GradScaler`: ours read the scale and the flag on the device, and for others the host does."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        base_rates, is_skipped = [group["lr"] for group in groups], False
        if not all(isinstance(optimizer, FusedOptimizer) for optimizer in self.optimizers):
            is_skipped, lr_factor = bool(found_inf), None if lr_factor is None else lr_factor.item()
            if grad_scale is not None:
                foreach_div_(gradients, grad_scale)
                grad_scale = None
        try:
            for group in groups if lr_factor is not None else ():
                group["lr"] = group["lr"] * lr_factor
            lr = groups[0]["lr"]
            self._lr.copy_(lr) if isinstance(lr, Tensor) else self._lr.fill_(lr)
            for optimizer in () if is_skipped else self.optimizers:
                if isinstance(optimizer, FusedOptimizer):
                    optimizer.step_scaled(grad_scale, found_inf)
                else:
                    optimizer.step()
        finally:  # The groups keep their base rates, for a scheduler of torch's and for the checkpoint.
            for group, rate in zip(groups, base_rates, strict=True):
                group["lr"] = rate

    def _compute_decay(self, name: str, step: Tensor) -> Tensor | float:
        config = self.config
        if name == "target" and config.target_decay is not None:
            return config.target_decay
        max_decay = config.ema_decay if name == "average" else TARGET_DECAY
        if config.ema_ramp is None:
            return max_decay
        return (step * -config.ema_ramp).reciprocal_().exp2_().clamp_(max=max_decay)

    def _get_own_state(self) -> dict[str, Tensor]:
        state = get_named_state(self.optimizers[0], self.live) if self.has_built_in_optimizer else {}
        return state | {
            "update.applied": self.applied,
            "update.skipped": self.skipped,
            "update.loss_scale": self.loss_scale,
            "update.steps_at_this_scale": self._growth_tracker,
        }

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors of the network, the EMAs, the counters and a built-in optimizer, by stored name."""
        groups = {name: average.state_dict() for name, average in self.averages.items()}
        groups["network"] = self.network.state_dict()
        named = {f"{group}.{name}": tensor for group, state in groups.items() for name, tensor in state.items()}
        return self._get_own_state() | named

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Copy from a result of `state_dict`. The network must be in training mode."""
        self.network.load_state_dict({name: state[f"network.{name}"] for name in self.network.state_dict()})
        for group, average in self.averages.items():
            average.load_state_dict({name: state[f"{group}.{name}"] for name in average.tensors})
        for name, tensor in self._get_own_state().items():
            tensor.copy_(state[name])
        self.idle.zero_()

    def reset_loss_scale(self) -> None:
        self.loss_scale.fill_(INITIAL_LOSS_SCALE if self.scale_loss else 1)
        self._growth_tracker.zero_()


def compute_total_norm(tensors: list[Tensor], shard_group: Any = None) -> Tensor:
    """Return the 2-norm of all elements. With `shard_group` it includes the other ranks' shards, and is collective."""
    if tensors[0].is_cpu:
        # There, each tensor costs a call, and a float32 sum of millions of squares loses whole percents.
        vectors = [tensor for tensor in tensors if tensor.ndim == 1]
        tensors = [tensor for tensor in tensors if tensor.ndim != 1] + ([torch.cat(vectors)] if vectors else [])
        tensors = [_compute_row_norms(tensor) if tensor.numel() > _LONGEST_CPU_SUM else tensor for tensor in tensors]
    norm = torch.linalg.vector_norm(torch.stack(foreach_norm(tensors)))
    if shard_group is not None:
        dist.all_reduce(norm.square_(), group=shard_group)
        norm.sqrt_()
    return norm


def _compute_row_norms(tensor: Tensor) -> Tensor:
    """Return a short vector with the norm of `tensor`."""
    values = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).flatten()
    length = len(values) // 4096 * 4096
    return torch.cat([torch.linalg.vector_norm(values[:length].view(-1, 4096), dim=1), values[length:]])
