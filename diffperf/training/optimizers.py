"""Building the trainer's optimizer, checking the user's, and storing their state without pickles."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from diffperf.optim import Muon, hidden_weights
from diffperf.optim.adam import Adam, FusedOptimizer
from diffperf.training.live import LiveNetwork
from diffperf.training.settings import UpdateConfig

_STORED_NAMES = {
    "momentum_buffer": "first_moment",
    "exp_avg": "first_moment",
    "exp_avg_sq": "second_moment",
    "step": "step",
}


def build_optimizer(
    live: LiveNetwork, config: UpdateConfig, lr: Tensor, backend: str, hidden_names: Collection[str] | None
) -> FusedOptimizer:
    """Return the optimizer that the resolved `config` names, with one parameter group and its state allocated."""
    parameters: list[Tensor] = list(live.parameters.values())
    options: dict[str, Any] = {"betas": config.betas, "eps": config.adam_eps, "weight_decay": config.weight_decay}
    optimizer: FusedOptimizer
    if config.optimizer == "muon":
        hidden = set(hidden_weights(live.network) if hidden_names is None else hidden_names)
        group = {"params": parameters, "muon": [name in hidden for name in live.parameters]}
        optimizer = Muon([group], lr, momentum=config.momentum, backend=backend, **options)
    else:
        optimizer = Adam(parameters, lr, rule=str(config.optimizer), **options)
    optimizer.initialize_state()
    return optimizer


def get_named_state(optimizer: Optimizer, live: LiveNetwork) -> dict[str, Tensor]:
    """Return a built-in optimizer's state by parameter name. Its hyperparameters come from the settings."""
    return {
        f"{_STORED_NAMES[key]}.{name}": tensor
        for name, parameter in live.parameters.items()
        for key, tensor in optimizer.state[parameter].items()
    }


def get_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe_optimizers(optimizers: Sequence[Optimizer], live: LiveNetwork) -> dict[str, list[Any]]:
    """Return the classes and the parameter names, in order. A parameter that the network lacks is None."""
    names = {id(parameter): name for name, parameter in live.network.named_parameters()}
    return {
        "classes": [type(optimizer).__name__ for optimizer in optimizers],
        "parameters": [names.get(id(parameter)) for each in optimizers for parameter in get_parameters(each)],
    }


def check_optimizers(optimizers: Sequence[Optimizer], live: LiveNetwork) -> None:
    """Raise a ValueError unless each trainable parameter is in exactly one of the user's optimizers."""
    names = describe_optimizers(optimizers, live)["parameters"]
    if None in names:
        raise ValueError("the optimizer has a parameter that is not the network's")
    for name in live.parameters.keys() - set(names):
        raise ValueError(f"no optimizer has the parameter {name}; give it to one, or freeze it")
    if len(set(names)) < len(names):
        raise ValueError("the optimizers have a parameter twice")


def encode_optimizers(optimizers: Sequence[Optimizer], live: LiveNetwork, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Add the tensors of the user's optimizers to `tensors`, and return the rest of their state as JSON."""
    states = _encode([optimizer.state_dict() for optimizer in optimizers], "optimizer", tensors)
    return {"layout": describe_optimizers(optimizers, live), "states": states}


def load_optimizers(
    optimizers: Sequence[Optimizer],
    encoded: dict[str, Any],
    stored: Mapping[str, Tensor],
    read_into: Callable[[dict[str, Tensor]], None],
) -> None:
    """Restore a result of `encode_optimizers`. `stored` has the shapes and dtypes, and `read_into` fills tensors."""
    owners = {
        f"optimizer.{optimizer_index}.state.{index}": parameter
        for optimizer_index, optimizer in enumerate(optimizers)
        for index, parameter in enumerate(get_parameters(optimizer))
    }
    tensors = {}
    for name in (name for name in stored if name.startswith("optimizer.")):
        parameter, shape = owners.get(".".join(name.split(".")[:4])), stored[name].shape
        # Elementwise state takes its parameter's sharding, and its layout, which fused optimizers assume.
        like = parameter if parameter is not None and shape and parameter.shape == shape else torch.empty(shape)
        tensors[name] = torch.empty_like(like, dtype=stored[name].dtype)
    read_into(tensors)
    states = _decode(encoded["states"], tensors)
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """JSON alone would turn tuples into lists, and integer keys into strings."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _encode(item, f"{name}.{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"{name} is a {type(value).__name__}, which cannot be saved without a pickle")


def _decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _decode(item, tensors) for key, item in content}
    return (list if kind == "list" else tuple)(_decode(item, tensors) for item in content)
