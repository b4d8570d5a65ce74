"""The trainer's teacher: a frozen copy of an untrained conversion."""

from typing import Any

from torch import nn

from diffperf.conversion.copies import copy_frozen, copy_sharing_weights
from diffperf.conversion.network import Converted
from diffperf.objectives.base import Objective
from diffperf.objectives.teacher import check_teacher
from diffperf.runtime.settings import SettingError


def build_teacher(
    student: nn.Module, source: Any, objective: Objective, guidance: float, copy_weights: bool = True
) -> nn.Module:
    """Return a frozen network in evaluation mode, which shares the weights that do not train.

    Args:
        student: The converted network that trains.
        source: True for `student` as it is now, or another conversion of the same pretrained model.
        objective: The fitted objective.
        guidance: The teacher's weight of classifier-free guidance.
        copy_weights: False shares the trainable weights too. The caller must then shard or copy them.
    """
    network = student if source is True else source
    if not isinstance(network, Converted) or not isinstance(student, Converted):
        raise SettingError("`teacher` needs a network that diffperf.convert has made from a pretrained model")
    if not network.is_untrained:
        raise SettingError(
            "`teacher` needs the pretrained weights, and this network has been trained; convert the pretrained model "
            "again, and continue with trainer.load"
        )
    teacher = copy_frozen(network) if copy_weights else copy_sharing_weights(network).requires_grad_(False).eval()
    check_teacher(objective, student, teacher, guidance)
    if network.frozen_by_lora:
        from diffperf.conversion.lora import disable_new_adapters

        disable_new_adapters(teacher.model)
    return teacher
