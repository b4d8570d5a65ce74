"""Classifying parameters into Muon's hidden weights and AdamW's."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from diffperf.networks import DiT, UNet

_BUILT_IN_DATA_LAYERS = ("stem.", "head.", "pyramid.0.", "conditioning.augment.")
_DATA_LAYER = re.compile(
    r"(^|\.)(conv_in|conv_out|stem|head|lm_head|patch_embed(ding)?|pos_embed\.proj|x_embedder|final_layer\.linear)\."
    # diffusers also has these names inside numbered blocks, where the layers are hidden.
    r"|^([^.\d][^.]*\.)*(proj_in|proj_out|proj_out_2)\."
)
_MAX_DATA_CHANNELS = 4
_ADAPTER = re.compile(r"(?<![^.])lora_?(A|B|up|down|\.)")
_WEIGHT = re.compile(r"weight[^.]*$|\.weight\.original\d*$")
_TABLE_OR_NORM = re.compile(r"emb|norm|table|^wte$|^wpe$", re.IGNORECASE)
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class ParameterUse(NamedTuple):
    """One use of a parameter, with its name and module if they are known."""

    name: str | None
    parameter: Tensor
    owner: nn.Module | None = None


def hidden_weights(network: nn.Module) -> list[str]:
    """List the trainable parameters that Muon updates: the weights of the hidden layers.

    AdamW keeps embeddings, biases, norms, depthwise convolutions and the input and output layers. Outside the built-in
    networks, those are taken to be the first and the last layer defined, layers with at most four inputs or outputs,
    and layers with a usual name, such as `conv_in`, `head`, or a `proj_out` outside the numbered blocks. A LoRA adapter
    is classified like its layer.

    Args:
        network: Any module without lazy parameters.

    Returns:
        The parameters' names, in the order of `named_parameters`.

    Example:
        >>> diffperf.optim.hidden_weights(torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))))
        ['1.weight']
    """
    hidden = find_hidden_ids_in_module(network)
    return [name for name, weight in network.named_parameters() if weight.requires_grad and id(weight) in hidden]


def find_hidden_ids_in_module(network: nn.Module) -> set[int]:
    entries, built_in_prefixes = [], []
    for path, module in network.named_modules(remove_duplicate=False):
        if isinstance(module, UNet | DiT):
            built_in_prefixes.append(f"{path}." if path else "")
        for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"the parameter {name} has no shape yet; call the network once first")
            entries.append(ParameterUse(name, parameter, module))
    return find_hidden_ids(entries, built_in_prefixes)


def find_hidden_ids(entries: Iterable[ParameterUse], built_in_prefixes: Iterable[str] = ()) -> set[int]:
    """Return the `id` of each hidden weight. Under `built_in_prefixes`, no heuristic is needed."""
    entries, built_in_prefixes = list(entries), tuple(built_in_prefixes)
    weights = [entry for entry in entries if _is_weight(entry)]
    layers = [entry for entry in weights if not _match_adapter(entry)]
    data_layers = {id(entry) for entry in weights if _has_data_name(entry, built_in_prefixes)}
    for index, entry in enumerate(layers):
        is_user_layer = not (entry.name or "").startswith(built_in_prefixes)
        if is_user_layer and (index in (0, len(layers) - 1) or _is_narrow(entry)):
            data_layers.add(id(entry))

    hidden = {id(entry) for entry in weights if _mixes_channels(entry)} - data_layers
    adam_layer_paths = {_get_layer_path(entry) for entry in layers if id(entry) not in hidden}
    hidden -= {id(entry) for entry in weights if _match_adapter(entry) and _get_layer_path(entry) in adam_layer_paths}
    # A tied weight must be hidden in each of its uses.
    return {id(entry.parameter) for entry in entries} - {id(e.parameter) for e in entries if id(e) not in hidden}


def _match_adapter(entry: ParameterUse) -> re.Match[str] | None:
    return _ADAPTER.search(entry.name or "")


def _get_layer_path(entry: ParameterUse) -> str:
    """Return a path that is equal for a layer's weight and its adapters."""
    name, adapter = entry.name or "", _match_adapter(entry)
    return name[: adapter.start()] if adapter else name.removesuffix("weight").removesuffix("base_layer.")


def _is_weight(entry: ParameterUse) -> bool:
    """Whether it multiplies a layer's input."""
    name, parameter, owner = entry
    if parameter.ndim < 2:
        return False
    if name is None:
        return True
    if owner is None:
        kind = name.rpartition(".")[0].rpartition(".")[2]
    else:
        kind = "" if isinstance(owner, _LAYERS) else type(owner).__name__
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or _TABLE_OR_NORM.search(kind):
        return False
    return bool(_WEIGHT.search(name) or _match_adapter(entry)) and not name.endswith("bias")


def _mixes_channels(entry: ParameterUse) -> bool:
    """A depthwise filter has one input, and a gain of shape (1, C, 1, 1) one row."""
    return min(entry.parameter.shape[:2]) > 1


def _is_narrow(entry: ParameterUse) -> bool:
    """Whether it has as few channels on one side as an image or a point."""
    rows, columns = entry.parameter.shape[:2]
    return min(rows, columns * getattr(entry.owner, "groups", 1)) <= _MAX_DATA_CHANNELS


def _has_data_name(entry: ParameterUse, built_in_prefixes: tuple[str, ...]) -> bool:
    name = entry.name or ""
    for prefix in filter(name.startswith, built_in_prefixes):
        return name.removeprefix(prefix).startswith(_BUILT_IN_DATA_LAYERS)
    return bool(_DATA_LAYER.search(name))
