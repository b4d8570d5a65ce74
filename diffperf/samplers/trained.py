"""Configuration of a sampler from the record of how its network was trained."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, cast

import torch
from torch import Tensor, nn

from diffperf.model_utils import bind_conditions
from diffperf.model_utils.conditions import expand_conditions
from diffperf.model_utils.training_record import get_recorded_normalization, get_training_record
from diffperf.model_utils.wrappers import list_wrappers


def check_trained_options(module: nn.Module, prediction: str, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` completed by those that `module` was trained with, or raise if the two disagree."""
    record, options = get_training_record(module), dict(options)
    if record.get("prediction", prediction) != prediction:
        raise ValueError(f"the sampler needs a {prediction}, but the network learnt a {record['prediction']}")
    for name, trained in record.get("options", {}).items():
        if options.setdefault(name, trained) != trained and name not in ("t_min", "t_max"):
            raise ValueError(f"the network was trained with {name} {trained}, not {options[name]}")
    return options


def use_training_record[Sampler: Callable[..., Tensor]](prediction: str) -> Callable[[Sampler], Sampler]:
    """Decorate a sampler to use the settings and statistics of a trained module, or of a `partial` of one."""

    def decorate(sampler: Sampler) -> Sampler:
        @wraps(sampler)
        @torch.no_grad()
        def sample(network: Any, noise: Tensor, *arguments: Any, **options: Any) -> Tensor:
            is_bound = isinstance(network, partial) and not network.args
            module, conditions = (network.func, network.keywords) if is_bound else (network, {})
            if not isinstance(module, nn.Module):
                return sampler(network, noise, *arguments, **options)
            plain = list_wrappers(module)[-1]
            options = check_trained_options(plain, prediction, options)
            network = bind_conditions(module, expand_conditions(conditions, len(noise), noise.device))
            return get_recorded_normalization(plain).to_data(sampler(network, noise, *arguments, **options))

        return cast(Sampler, sample)

    return decorate
