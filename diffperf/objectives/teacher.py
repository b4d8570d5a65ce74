"""Distillation: a frozen conversion of the pretrained model takes the step from t to r in place of the sample."""

from typing import Any

import torch
from torch import Tensor, nn

from diffperf.model_utils import Conditions, bind_guidance, find_module_attribute
from diffperf.model_utils.conditions import drop_conditions
from diffperf.reference.schedules import reshape_per_sample
from diffperf.runtime.settings import SettingError


def check_teacher(objective: Any, network: nn.Module, teacher: Any, guidance: float) -> None:
    """Raise a `SettingError` unless `teacher` can distil into `network` with `objective`."""
    fit_objective = find_module_attribute(teacher, "fit_objective") if isinstance(teacher, nn.Module) else None
    if fit_objective is None:
        raise SettingError("`teacher` needs a network that diffperf.convert has made from a pretrained model")
    if find_module_attribute(network, "fit_objective") == fit_objective:
        raise SettingError("`teacher` is the network that trains; give a second result of diffperf.convert")
    if not (objective.has_target or objective.has_tangent):
        raise SettingError(f"{type(objective).__name__} takes no step from t to r, so it has no use for `teacher`")
    fit_objective(objective)
    if guidance != 1 and objective.guides_target:
        raise SettingError("`guidance` for the teacher and the objective's own would guide twice; give one")


@torch.no_grad()
def apply_teacher(
    objective: Any,
    teacher: nn.Module,
    x0: Tensor,
    draws: tuple[Tensor, ...],
    conditions: Conditions,
    unconditional: Conditions | None,
    guidance: float = 1.0,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Replace the sample and the noise by the teacher's estimates, which mix to the same x_t.

    Args:
        objective: The fitted few-step objective.
        teacher: An untrained conversion, in any wrapper. It is put in evaluation mode.
        x0: The batch, of shape (B, ...).
        draws: The result of `objective.sample_times_and_noise`, which starts with t and ends with the noise.
        conditions: The teacher's keyword arguments.
        unconditional: The conditions that mean "none", for classifier-free guidance.
        guidance: The weight of classifier-free guidance, or 1 for none.

    Returns:
        The new `x0` and `draws`, with unchanged shapes.
    """
    if guidance != 1 and not unconditional:
        raise SettingError('`guidance` needs `unconditional`, the conditions that mean "none"')
    if teacher.training:
        teacher.eval()
    t, *_, noise = draws
    t = t.repeat_interleave(len(x0) // len(t))
    form = objective.ddim_form(t)
    x = x0 * reshape_per_sample(form.signal, x0) + noise * reshape_per_sample(form.spread / objective.noise_std, x0)
    null_conditions = conditions if guidance == 1 else drop_conditions(conditions, unconditional or {})
    output = bind_guidance(teacher, conditions, null_conditions, guidance)(x, t, t).to(x.dtype)

    # x and the output are two mixtures of the estimates of x0 and ε, which Cramer's rule solves for them.
    determinant = form.signal * form.noise - form.spread * form.data
    denoised = x * reshape_per_sample(form.noise / determinant, x) - output * reshape_per_sample(
        form.spread / determinant, x
    )
    determinant = determinant / objective.noise_std
    noise = output * reshape_per_sample(form.signal / determinant, x) - x * reshape_per_sample(
        form.data / determinant, x
    )
    return denoised, (*draws[:-1], noise)
