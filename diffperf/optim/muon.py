"""Muon as a `torch.optim.Optimizer`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from diffperf.backends.registry import BACKENDS
from diffperf.optim.adam import Bucket, FusedOptimizer, Group
from diffperf.optim.hidden import ParameterUse, find_hidden_ids, find_hidden_ids_in_module
from diffperf.optim.matrices import MuonMatrices
from diffperf.optim.sharded_muon import step_sharded_weights
from diffperf.runtime.dtensors import is_dtensor
from diffperf.runtime.torch_internals import foreach_copy_

DEFAULT_MOMENTUM = 0.9


class Muon(FusedOptimizer):
    """Muon for the hidden weights, and AdamW for the other parameters.

    Args:
        params: The network, which `hidden_weights` splits. Parameters, named parameters and groups are split by the
            same rules, as far as names and shapes tell, and a group's `"muon": True` or `False` overrides them.
            Parameters may be DTensors of FSDP2, in which case `step` is collective.
        lr: Muon's learning rate, as a float or a tensor.
        momentum: The decay of Muon's momentum, which `OneCycleLR` and `CyclicLR` cycle.
        weight_decay: Decoupled weight decay, for all parameters.
        adam_lr_ratio: AdamW's learning rate, as a multiple of `lr`.
        betas: AdamW's decays.
        eps: AdamW's eps.
        maximize: Maximise the loss instead of minimising it.
        backend: The backend of Muon's kernels.

    Example:
        >>> network = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 2))
        >>> optimizer = diffperf.optim.Muon(network, lr=0.01)
        >>> network(torch.randn(8, 2)).square().mean().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor = 2e-3,
        *,
        momentum: float = DEFAULT_MOMENTUM,
        weight_decay: float = 0.0,
        adam_lr_ratio: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        backend: str = "auto",
    ) -> None:
        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
        self.backend = backend
        if isinstance(params, nn.Module):
            hidden, parameters = (
                find_hidden_ids_in_module(params),
                list(params.parameters()),
            )  # Frozen ones may be unfrozen later.
            params = [{"params": parameters, "muon": [id(parameter) in hidden for parameter in parameters]}]
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "adam_lr_ratio": adam_lr_ratio}
        # `betas` is in the groups but not in `defaults`, where a scheduler would cycle it instead of `momentum`.
        self._default_betas, self._is_built = betas, False
        super().__init__(params, defaults | {"eps": eps, "maximize": maximize})
        self._is_built = True
        self._resolve_groups(self.param_groups)  # Together, as the first and the last layer are those of all groups.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._is_built:
            group = self.param_groups.pop()
            self._resolve_groups([group])
            self.param_groups.append(group)

    def _resolve_groups(self, groups: list[dict[str, Any]]) -> None:
        """Check the groups, and turn each one's "muon" into a flag for each parameter."""
        names = [group.get("param_names") or [None] * len(group["params"]) for group in groups]
        pairs = zip(names, groups, strict=True)
        hidden = find_hidden_ids(
            ParameterUse(*pair) for each, group in pairs for pair in zip(each, group["params"], strict=True)
        )
        for group in groups:
            group.setdefault("betas", self._default_betas)
            _check_hyperparameters(group)
            flags, parameters = group.get("muon"), group["params"]
            if flags is None:
                flags = [id(parameter) in hidden for parameter in parameters]
            group["muon"] = [flags] * len(parameters) if isinstance(flags, bool) else list(flags)
            for parameter, is_hidden in zip(parameters, group["muon"], strict=True):
                if is_hidden and parameter.ndim < 2:
                    raise ValueError(f'a group with "muon": True has a parameter of shape {tuple(parameter.shape)}')

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "backend": self.backend,
            "_default_betas": self._default_betas,
            "_is_built": True,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not all("muon" in group for group in state["param_groups"]):
            raise ValueError('the state is not from diffperf\'s Muon: a parameter group has no "muon" entry')
        super().__setstate__(state)

    def _get_rule(self, group: Group, index: int) -> str:
        return "muon" if group["muon"][index] else "adamw"

    def _build_bucket(self, rule: str, parameters: list[Tensor]) -> Bucket:
        if rule != "muon":
            return super()._build_bucket(rule, parameters)
        return _MuonBucket(parameters, self._prepare_state(parameters, "momentum_buffer"), self.backend)


class _MuonBucket:
    def __init__(self, weights: list[Tensor], momenta: list[Tensor], backend: str) -> None:
        self._weights, self._momenta, self._matrices = weights, momenta, None
        if not is_dtensor(weights[0]):
            # The kernels need fixed addresses, which autograd's gradients do not have.
            self._gradients = [torch.empty_like(weight) for weight in weights]
            self._matrices = MuonMatrices(weights, self._gradients, momenta, backend=backend)

    def step(self, group: Group, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        gradients: list[Any] = [weight.grad for weight in self._weights]
        used = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if not used:
            return
        device, lr = self._weights[0].device, group["lr"]
        lr = lr.to(device) if isinstance(lr, Tensor) else torch.full((), lr, dtype=torch.float32, device=device)
        divisor = None if grad_scale is None else grad_scale.to(device)
        if group.get("maximize"):
            divisor = torch.full_like(lr, -1) if divisor is None else -divisor
        finite = None if found_inf is None else found_inf.to(device).logical_not()
        options: dict[str, Any] = {"weight_decay": group["weight_decay"], "divisor": divisor, "finite": finite}
        if self._matrices is None:
            weights, momenta = ([tensors[index] for index in used] for tensors in (self._weights, self._momenta))
            step_sharded_weights(weights, momenta, lr=lr, momentum=group["momentum"], **options)
            return
        dense = [gradients[index].to_dense() if gradients[index].is_sparse else gradients[index] for index in used]
        foreach_copy_([self._gradients[index] for index in used], dense)
        self._matrices.momentum = group["momentum"]
        self._matrices.step(lr, unused=[index for index, each in enumerate(gradients) if each is None], **options)


def _check_hyperparameters(group: Group) -> None:
    for name in ("lr", "weight_decay", "adam_lr_ratio", "eps"):
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and >= 0, got {group[name]}")
    if not 0 <= group["momentum"] < 1:
        raise ValueError(f"momentum must be in [0, 1), got {group['momentum']}")
    if len(group["betas"]) != 2:
        raise ValueError(f"betas must be two numbers, got {group['betas']}")
    if not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be in [0, 1), got {group['betas']}")
