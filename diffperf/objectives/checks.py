"""Validation of the network, the objective and the batch, shared by training and sampling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from diffperf.model_utils import Conditions, find_module_attribute
from diffperf.model_utils.conditions import expand_conditions
from diffperf.networks import DiT, UNet
from diffperf.networks.embeddings import LabelEmbedding
from diffperf.runtime.settings import SettingError
from diffperf.runtime.torch_internals import pytree

if TYPE_CHECKING:
    from diffperf.objectives.base import Objective

UNCONDITIONAL = '`unconditional`, the conditions that mean "none", such as {"labels": 10}'


def takes_seed(network: nn.Module) -> bool:
    """Whether `network` is a `UNet` or a `DiT`, which take a `seed` for their dropout."""
    return type(network).forward in (UNet.forward, DiT.forward)


def fit_objective_to_network(
    objective: Objective,
    network: nn.Module,
    precisions: tuple[str, ...] = (),
    sample_shape: Sequence[int] | None = None,
) -> Objective:
    """Return `objective` with the defaults and the time range of `network`, if that is a converted model."""
    fit = find_module_attribute(network, "fit_objective")
    return objective if fit is None else fit(objective, precisions, sample_shape)


def check_guidance(weight: float, unconditional: Conditions) -> None:
    if not math.isfinite(weight):
        raise SettingError(f"`guidance` must be finite, not {weight}")
    if weight != 1 and not unconditional:
        raise SettingError(f"`guidance` needs {UNCONDITIONAL}")


def get_null_label(network: nn.Module) -> Conditions:
    """Return the unconditional label of a class-conditional `UNet` or `DiT`, or {} for any other network."""
    network = network.get_submodule("model") if hasattr(network, "fit_objective") else network  # A conversion.
    tables = [module.table for module in network.modules() if isinstance(module, LabelEmbedding)]
    return {"labels": len(tables[0]) - 1} if takes_seed(network) and tables and tables[0] is not None else {}


def check_samples(
    name: str, x: Tensor, conditions: Conditions, objective: Objective, device: torch.device
) -> Conditions:
    """Validate the batch `x`, called `name` in errors, and return `conditions` with single rows expanded."""
    if not isinstance(x, Tensor) or x.dtype != torch.float32:
        kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a float32 tensor, not {kind}")
    if x.ndim == 0 or x.numel() == 0:
        raise ValueError(f"{name} must be a batch of samples, but has shape {tuple(x.shape)}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, and the network on {device}")
    objective.check_conditions(conditions)
    return expand_conditions(conditions, len(x), device)


def expand_loss_mask(loss_mask: Tensor | None, x0: Tensor) -> Tensor | None:
    """Validate `loss_mask`, and return a view of it with the shape of `x0`."""
    if loss_mask is None:
        return None
    if not isinstance(loss_mask, Tensor) or loss_mask.dtype != torch.bool:
        kind = loss_mask.dtype if isinstance(loss_mask, Tensor) else type(loss_mask).__name__
        raise TypeError(f"loss_mask must be a boolean tensor that is False on padding, got {kind}")
    if loss_mask.device != x0.device:
        raise ValueError(f"loss_mask is on {loss_mask.device}, but x0 is on {x0.device}")
    try:
        return loss_mask.expand_as(x0)
    except RuntimeError:
        raise ValueError(
            f"loss_mask of shape {tuple(loss_mask.shape)} does not broadcast to x0 of shape {tuple(x0.shape)}; "
            "give it an axis of size 1 for each axis of x0 that it lacks, as in loss_mask[:, :, None]"
        ) from None


def check_batch(x0: Tensor, conditions: Conditions, objective: Objective, device: torch.device) -> Conditions:
    """Like `check_samples` for a training batch, in which no tensor may require a gradient."""
    conditions = check_samples("x0", x0, conditions, objective, device)
    for name, value in (("x0", x0), *conditions.items()):
        leaves = [value] if isinstance(value, Tensor) else pytree.tree_leaves(value)
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
            raise ValueError(f"{name} requires a gradient; detach it, or make its encoder part of the network")
    return conditions
