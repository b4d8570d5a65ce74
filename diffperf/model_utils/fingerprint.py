"""A network's output on synthetic inputs, which a checkpoint stores to detect a network that computes something else.

Only the names, dtypes and shapes of a real batch are kept, so no user data enters a file.
"""

import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.model_utils.conditions import Conditions, Shared, map_rows
from diffperf.model_utils.forward import call_network, time_dtype
from diffperf.model_utils.modes import temporary_mode
from diffperf.model_utils.training_record import get_training_record, record_training
from diffperf.runtime.precision import HALF_TYPES, autocast, set_matmul_precision

_TIMES = ((0.7, 0.4), (0.3, 0.1))  # t and s of the two rows.
_STORED_VALUE_COUNT = 256
_PRIME = 65521
# For float32 and for 16-bit weights: the least tolerance, which allows for other devices and kernels, and the relative
# change of the input that shows how far this network amplifies rounding errors.
_TOLERANCES, _PERTURBATIONS = (1e-3, 0.1), (2.0**-20, 2.0**-9)
_SENSITIVITY_FACTOR = 10


def describe_inputs(inputs: tuple[Tensor, ...], conditions: Conditions) -> dict[str, Any] | None:
    """Return, as JSON, the structure of a two-row batch like this one, or None if a condition has an unknown type.

    Args:
        inputs: x of shape (B, ...) and the times, as the network gets them.
        conditions: The network's keyword arguments.
    """

    def select_rows(value: Any) -> Any:
        return [value[0]] * 2 if isinstance(value, list) else value[[0, 0]]

    try:
        described = _describe_value(dict(map_rows(select_rows, conditions, len(inputs[0]))))
    except TypeError:
        return None
    return {"shape": list(inputs[0].shape[1:]), "time_count": len(inputs) - 1, "conditions": described}


def _describe_value(value: Any, is_in_list: bool = False) -> Any:
    """Numbers and strings may be user data, so they are replaced. In a list, an integer may be an index."""
    if isinstance(value, Tensor):
        return {"tensor": [str(value.dtype).removeprefix("torch."), list(value.shape)]}
    if isinstance(value, Shared):
        return {"shared": _describe_value(value.value)}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _describe_value(item) for key, item in value.items()}}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_describe_value(item, is_in_list=True) for item in value]}
    if value is None or (isinstance(value, bool) and not is_in_list):
        return value
    replacements = {bool: True, int: 0 if is_in_list else 1, float: 0.5, str: ""}
    if type(value) not in replacements:
        raise TypeError(f"cannot make a synthetic {type(value).__name__}")
    return replacements[type(value)]


def make_synthetic_inputs(spec: dict[str, Any], device: torch.device) -> tuple[tuple[Tensor, ...], Conditions]:
    """Return the inputs and the conditions for a result of `describe_inputs`, alike on every device and version."""
    x = _make_tensor(torch.float32, [2, *spec["shape"]], device) * 4 - 2
    times = [torch.tensor(_TIMES[index % 2], dtype=torch.float64, device=device) for index in range(spec["time_count"])]
    return (x, *times), _make_value(spec["conditions"], device)


def _make_value(described: Any, device: torch.device) -> Any:
    if not isinstance(described, dict):
        return described
    ((kind, content),) = described.items()
    if kind == "tensor":
        return _make_tensor(getattr(torch, content[0]), content[1], device)
    if kind == "shared":
        return Shared(_make_value(content, device))
    if kind == "dict":
        return {key: _make_value(item, device) for key, item in content.items()}
    return (list if kind == "list" else tuple)(_make_value(item, device) for item in content)


def _make_tensor(dtype: torch.dtype, shape: list[int], device: torch.device) -> Tensor:
    """Floats are in (0, 1]. Integers are 0, which indexes any table. Booleans alternate, so a mask hides no row."""
    indices = torch.arange(math.prod(shape), device=device).view(shape) % _PRIME
    if dtype == torch.bool:
        return indices % 2 == 0
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.zeros_like(indices, dtype=dtype)
    return (((indices + 7919) ** 2 * 40503 % _PRIME + 1).float() / _PRIME).to(dtype)


def _find_half_precision(network: nn.Module) -> Any:
    dtypes = {tensor.dtype for tensor in network.parameters()}
    return next((name for name, dtype in HALF_TYPES.items() if dtype in dtypes), None)


def _compute_values(network: nn.Module, spec: dict[str, Any], input_scales: list[float]) -> list[Tensor]:
    """Run one pass for each scale of x, at the highest precision that the weights allow, and change no state."""
    device = next(network.parameters()).device
    (x, *times), conditions = make_synthetic_inputs(spec, device)
    with (
        torch.no_grad(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        temporary_mode(network, training=False),
        set_matmul_precision("fp32"),
        autocast(_find_half_precision(network) or "fp32", device),
    ):
        outputs = [
            call_network(network, (x * scale, *times), conditions, time_dtype(network)) for scale in input_scales
        ]
    # An odd stride does not keep to one column of an image whose width is a power of two.
    return [output.flatten()[:: x.numel() // _STORED_VALUE_COUNT | 1].double().cpu() for output in outputs]


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-6)).item()


def compute_fingerprint(network: nn.Module) -> dict[str, Any] | None:
    """Return the fingerprint as JSON, or None if there can be none. Collective for a sharded network.

    It raises whatever the network raises on synthetic inputs.
    """
    if (spec := get_training_record(network).get("inputs")) is None:
        return None
    is_half = _find_half_precision(network) is not None
    # The second pass also has other random numbers, so a stochastic network gets a tolerance that it can meet.
    values, perturbed_values = _compute_values(network, spec, [1, 1 + _PERTURBATIONS[is_half]])
    sensitivity = _compute_relative_error(perturbed_values, values)
    if not math.isfinite(sensitivity):
        raise FloatingPointError("the output is not finite")
    tolerance = max(_TOLERANCES[is_half], _SENSITIVITY_FACTOR * sensitivity)
    return {"inputs": spec, "values": values.tolist(), "tolerance": tolerance}


def check_fingerprint(network: nn.Module, notes: dict[str, Any], path: Path) -> None:
    """Raise a ValueError if `network`, which holds the checkpoint's EMA, computes something else than the saved one.

    Collective for a sharded network. A network that raises on the synthetic inputs cannot be checked, and only warns.
    """
    if not (fingerprint := notes.get("fingerprint")):
        return
    try:
        (actual,) = _compute_values(network, fingerprint["inputs"], [1])
    except Exception as error:  # It may need another device, for example.
        warnings.warn(f"cannot check that the network is the one of {path}: it raised {error!r}", stacklevel=2)
        return
    relative_error = _compute_relative_error(actual, torch.tensor(fingerprint["values"], dtype=torch.float64))
    tolerance = max(fingerprint["tolerance"], _TOLERANCES[_find_half_precision(network) is not None])
    if not relative_error <= tolerance:
        raise ValueError(
            f"{path} was saved from a network that computes something else: with the same weights, this network's "
            f"output on synthetic inputs has a relative error of {relative_error:.2g}, and the tolerance is "
            f"{tolerance:.2g}. Its code or a setting outside its state dict differs, such as an activation, a scale or "
            "a non-persistent buffer. If that is intended, load with verify=False"
        )


def restore_input_spec(network: nn.Module, notes: dict[str, Any]) -> None:
    """Record the checkpoint's input structure on `network`, so that it can be checked again before another step."""
    if fingerprint := notes.get("fingerprint"):
        record_training(network, inputs=fingerprint["inputs"])
