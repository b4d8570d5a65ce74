"""Adam, AdamW and RAdam on torch's fused kernel, for plain tensors and DTensors, with no host synchronisation.

`torch.optim.Adam` runs the same kernel, but spends several times as long in Python for each parameter, and
`torch.optim.RAdam` has no fused kernel and cannot skip a step on the device.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from diffperf.runtime.dtensors import get_local_tensors
from diffperf.runtime.torch_internals import fused_adam_, fused_adamw_, fused_sgd_

type Group = dict[str, Any]


class Bucket(Protocol):
    """Parameters of one group that one kernel call updates. It is valid while their tensors keep their addresses."""

    def step(self, group: Group, grad_scale: Tensor | None, found_inf: Tensor | None) -> None: ...


class _Plan(NamedTuple):
    tensors: list[Tensor]  # Aliases of the parameters and the state, which keep `addresses` from being reused.
    addresses: list[int]
    stateless: list[Tensor]  # The parameters that have never had a gradient.
    buckets: list[Bucket]


class FusedOptimizer(Optimizer):
    """An optimizer that reads the tensors `grad_scale` and `found_inf` on the device, as `GradScaler` sets them.

    It divides the gradients by `grad_scale`, and changes nothing if `found_inf` is 1. A group's `lr` may be a tensor.
    The parameters are sorted into buckets once, and again only when a tensor moves or a parameter gets its state.
    """

    _step_supports_amp_scaling = True
    _plans: dict[int, _Plan]

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._plans = {}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this too."""
        super().__setstate__(state)
        self._plans = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for index, group in enumerate(self.param_groups):
            plan = self._plans.get(index)
            if plan is None or not self._is_valid(plan, group):
                plan = self._plans[index] = self._build_plan(group)
            for bucket in plan.buckets:
                bucket.step(group, grad_scale, found_inf)
        return loss

    def step_scaled(self, grad_scale: Tensor | None, found_inf: Tensor) -> None:
        """Call `step`, with its hooks, as `GradScaler.step` does."""
        self.grad_scale, self.found_inf = grad_scale, found_inf
        try:
            self.step()
        finally:
            del self.grad_scale, self.found_inf

    def initialize_state(self) -> None:
        """Allocate the state of every parameter now, instead of in its first step."""
        for index, group in enumerate(self.param_groups):
            self._plans[index] = self._build_plan(group, includes_all=True)

    def _get_tensors(self, group: Group) -> list[Tensor]:
        states = filter(None, map(self.state.get, group["params"]))
        return get_local_tensors([*group["params"], *chain.from_iterable(map(dict.values, states))])

    def _is_valid(self, plan: _Plan, group: Group) -> bool:
        has_moved = list(map(Tensor.data_ptr, self._get_tensors(group))) != plan.addresses
        return not has_moved and all(parameter.grad is None for parameter in plan.stateless)

    def _build_plan(self, group: Group, includes_all: bool = False) -> _Plan:
        members, stateless = defaultdict(list), []
        for index, parameter in enumerate(group["params"]):
            if includes_all or parameter.grad is not None or self.state.get(parameter):
                sharding = getattr(parameter, "device_mesh", None), getattr(parameter, "placements", None)
                members[self._get_rule(group, index), parameter.device, parameter.dtype, sharding].append(parameter)
            else:
                stateless.append(parameter)
        buckets = [self._build_bucket(key[0], parameters) for key, parameters in members.items()]
        tensors = [tensor.detach() for tensor in self._get_tensors(group)]
        return _Plan(tensors, list(map(Tensor.data_ptr, tensors)), stateless, buckets)

    def _get_rule(self, group: Group, index: int) -> str:
        return group["rule"]

    def _build_bucket(self, rule: str, parameters: list[Tensor]) -> Bucket:
        states, device = [self.state[parameter] for parameter in parameters], parameters[0].device
        # The step counts are views of one vector, so that one op increments them all.
        steps = torch.zeros(len(parameters), dtype=torch.float32, device=device)
        for state, step in zip(states, steps.unbind(), strict=True):
            state["step"] = step.copy_(state["step"]) if "step" in state else step
        moments = [self._prepare_state(parameters, name) for name in ("exp_avg", "exp_avg_sq")]
        return _AdamBucket(rule, parameters, moments, steps)

    def _prepare_state(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        """Return each parameter's state tensor `name`, allocated if it is new, and in the parameter's layout."""
        for parameter in parameters:
            state = self.state[parameter]
            state[name] = match_layout(parameter, state[name]) if name in state else torch.zeros_like(parameter)
        return [self.state[parameter][name] for parameter in parameters]


class Adam(FusedOptimizer):
    """`torch.optim.Adam`, `AdamW` or `RAdam`, as `rule` says: "adam", "adamw" or "radam"."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor,
        *,
        rule: str,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> None:
        super().__init__(params, {"lr": lr, "rule": rule, "betas": betas, "eps": eps, "weight_decay": weight_decay})


class _AdamBucket:
    def __init__(self, rule: str, parameters: list[Tensor], moments: list[list[Tensor]], steps: Tensor) -> None:
        self._rule, self._parameters, self._strides = rule, parameters, list(map(Tensor.stride, parameters))
        self._steps, self._columns = steps, [*map(get_local_tensors, (parameters, *moments)), list(steps)]

    def step(self, group: Group, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        parameters, columns, strides = self._parameters, self._columns, self._strides
        gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
        if not gradients:
            return
        if len(gradients) < len(parameters):  # As in torch.optim, a parameter without a gradient is left unchanged.
            used = [index for index, parameter in enumerate(parameters) if parameter.grad is not None]
            parameters, strides = [parameters[i] for i in used], [strides[i] for i in used]
            columns = [[column[i] for i in used] for column in columns]
        if list(map(Tensor.stride, gradients)) != strides:
            gradients = list(map(match_layout, parameters, gradients))
        weights, first_moments, second_moments, steps = columns
        tensors, device = [weights, get_local_tensors(gradients), first_moments, second_moments], steps[0].device

        ratio = group.get("adam_lr_ratio", 1)
        lr = group["lr"] if ratio == 1 else group["lr"] * ratio
        lr = lr.to(device) if isinstance(lr, Tensor) else lr
        grad_scale, found_inf = (None if value is None else value.to(device) for value in (grad_scale, found_inf))
        increment = 1 if found_inf is None else found_inf.logical_not().view(())
        for counts in [self._steps] if columns is self._columns else steps:
            counts.add_(increment)
        if self._rule == "radam":
            _run_radam(tensors, steps, group, lr, grad_scale, found_inf)
        else:
            kernel = fused_adamw_ if self._rule == "adamw" else fused_adam_
            _run_adam(kernel, tensors, steps, group, lr, grad_scale, found_inf)


def match_layout(parameter: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor` with the strides, dtype and device of `parameter`, which the fused kernels assume."""
    if tensor.shape != parameter.shape:
        raise ValueError(f"a parameter of shape {tuple(parameter.shape)} has a state of shape {tuple(tensor.shape)}")
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    if (tensor.device, tensor.dtype) == (parameter.device, parameter.dtype):
        if tensor.stride() == parameter.stride():
            return tensor
        if tensor.is_contiguous() and parameter.is_contiguous():  # They differ only along axes of size 1.
            return tensor.as_strided(parameter.shape, parameter.stride())
    return torch.empty_like(parameter).copy_(tensor)


def _run_adam(
    kernel: Callable[..., None],
    tensors: list[list[Tensor]],
    steps: list[Tensor],
    group: Group,
    lr: float | Tensor,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    kernel(
        *tensors,
        [],
        steps,
        lr=lr.float() if isinstance(lr, Tensor) else lr,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group.get("maximize", False),
        grad_scale=grad_scale,
        found_inf=found_inf,
    )


def _run_radam(
    tensors: list[list[Tensor]],
    steps: list[Tensor],
    group: Group,
    lr: float | Tensor,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    """RAdam is Adam at a rectified learning rate, and SGD with momentum until the second moment is tractable.

    The kernels take one learning rate, so all parameters are rectified by the largest step count.
    """
    (beta1, beta2), step = group["betas"], torch.stack(steps).max().double()
    lr, correction = lr / (1 - beta1**step), 1 - beta2**step
    rho_infinity = 2 / (1 - beta2) - 1
    rho = rho_infinity - 2 * step * (1 - correction) / correction
    variance = (rho - 4) * (rho - 2) * rho_infinity / ((rho_infinity - 4) * (rho_infinity - 2) * rho)
    is_tractable = rho > 5
    rectified_lr = torch.where(is_tractable, lr * (variance * correction).sqrt(), 0.0)
    # An infinite step count turns off Adam's bias corrections, which are in `rectified_lr`.
    infinite_steps = [torch.full_like(steps[0], torch.inf)] * len(steps)
    _run_adam(fused_adam_, tensors, infinite_steps, group, rectified_lr, grad_scale, found_inf)
    skip = is_tractable.float() if found_inf is None else found_inf.maximum(is_tractable)
    run_sgd(tensors[0], tensors[2], lr.float(), skip)


def run_sgd(
    weights: list[Tensor],
    gradients: list[Tensor],
    lr: Tensor,
    found_inf: Tensor | None,
    *,
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> None:
    """Take a step of SGD without momentum, with `lr` and `found_inf` as float32 tensors on the device."""
    fused_sgd_(
        weights,
        gradients,
        [],
        weight_decay=weight_decay,
        momentum=0.0,
        lr=lr,
        dampening=0.0,
        nesterov=False,
        maximize=maximize,
        is_first_step=False,
        found_inf=found_inf,
    )
