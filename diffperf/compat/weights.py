"""Loading the state dicts of the released `SongUNet` (EDM, TD, IMM) and `DiT` (IMM) into our networks."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from diffperf.compat.released_networks import list_dit_rules, list_unet_rules
from diffperf.networks import DiT, UNet
from diffperf.networks.dit import SIZES

# The first layer tells the architecture, and what wrappers have put before the names: "model.", "module.model.", ...
_FIRST_LAYER = re.compile(r"(?P<prefix>(?:.*\.)?)(?:enc\.(?P<side>\d+)x\d+_conv|x_embedder\.proj)\.weight")

# What to change, by the name of the tensor at fault. One wrong setting affects many, so likelier causes come first.
_MISSING_KEY_ADVICE = {
    r"out_conv\.": "DhariwalUNet (ADM) is not supported",
    r"_aux_(skip|up)\.": "the encoder and decoder types 'skip' are not supported",
    r"map_layer0_s\.|s_embedder\.mlp": "change `second_time`, which IMM's networks have and EDM's lack",
    r"map_label\.weight|y_embedder\.": "change `classes`",
    r"map_augment\.": "change `augment_labels`",
    r"_down\.conv0\.weight": "change the number of `multipliers`",
    r"_aux_residual\.weight": "change `variant`",
    r"_block\d+\.conv0\.weight": "change `blocks`",
    r"\.[qk]_norm\.": "qk_norm is not supported",
    r"attn\.qkv\.weight": "change `depth`",
    r"\.qkv\.weight": "change `attention`",
    r"\.skip\.weight": "change `multipliers`",
}
_MISMATCH_ADVICE = {
    r"\d_conv\.weight": "change `channels`, or the image's channels in `shape`",
    r"x_embedder\.": "change `width`, `patch`, or the image's channels in `shape`",
    r"pos_embed": "change the image's sides in `shape`; trained position embeddings are not supported",
    r"resample_filter": "change `variant`; DDPM++ filters with [1, 1], and NCSN++ with [1, 3, 3, 1]",
    r"map_layer": "only the embedding sizes of DDPM++ and NCSN++ are supported; check `variant`",
    r"map_label\.|y_embedder\.": "change `classes`",
    r"map_augment\.": "change `augment_labels`",
    r"_block\d+\.": "change `multipliers`",
    r"_aux_conv\.": "the output must have as many channels as the input",
    r"\.fc1\.": "only an mlp_ratio of 4 is supported",
    r"final_layer\.linear\.": "an output with variances (learn_sigma) is not supported",
}


def load_released(network: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Load the weights of a released `SongUNet` (EDM, TD, IMM) or `DiT` (IMM) into our network of the same settings.

    Args:
        network: A `UNet` or a `DiT`, which then has the raw outputs of the released network.
        state_dict: The released state dict, with or without its preconditioner's prefix.

    Raises:
        ValueError: If the settings differ. It names a tensor and the setting to change, and `network` is unchanged.

    Example:
        >>> network = diffperf.networks.UNet((3, 32, 32), classes=10, augment_labels=9)  # doctest: +SKIP
        >>> diffperf.compat.load_released(network, load_file("released.safetensors"))  # doctest: +SKIP
    """
    network.load_state_dict(convert(state_dict, network))


def is_released(state: Mapping[str, Tensor]) -> bool:
    """Whether `state` has the names of a released network, bare or inside its preconditioner."""
    return any(map(_FIRST_LAYER.fullmatch, state))


def convert(state: Mapping[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Return a complete state dict for `network` from a released one. Neither argument is changed."""
    if not isinstance(network, UNet | DiT):
        raise TypeError(f"network must be a diffperf.networks.UNet or DiT, not {type(network).__name__}")
    first = next(filter(None, map(_FIRST_LAYER.fullmatch, state)), None)
    if first is None:
        raise ValueError("these are not the weights of a released SongUNet or DiT: neither one's first layer is there")
    needed = UNet if first["side"] else DiT
    if not isinstance(network, needed):
        raise ValueError(f"the released tensor {first[0]!r} belongs to a {needed.__name__}: change the network to one")

    prefix, side, converted = first["prefix"], int(first["side"] or 0), {}
    is_fourier = any(name.endswith(".freqs") for name in state)
    rules = (
        list_unet_rules(network, is_fourier, side) if isinstance(network, UNet) else list_dit_rules(network, is_fourier)
    )
    _check_shapes(state, {prefix + name: tuple(shape) for rule in rules for name, shape in rule.sources.items()})
    for ours, sources, function in rules:
        tensors = [state[prefix + name].detach() for name in sources]
        if function is not None:
            converted[id(ours)] = function(*tensors).to(ours.dtype).contiguous()
        elif not _is_equal_to_rounding(tensors[0], ours):
            name, advice = _select_advice([prefix + name for name in sources], _MISMATCH_ADVICE)
            raise ValueError(f"the released tensor {name!r} differs from the constant in the network: {advice}")
    if isinstance(network, DiT):  # No tensor reveals the number of heads, but each released width has only one.
        for name, size in SIZES.items():
            if size.width == network.width and size.heads != (heads := network.blocks[0].heads):
                raise ValueError(f"the weights of DiT-{name} hold {size.heads} heads, not {heads}: change `heads`")
    return {name: converted[id(ours)] for name, ours in network.state_dict(keep_vars=True).items()}


def _check_shapes(state: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    if one_sided := sorted(shapes.keys() ^ state.keys()):
        name, advice = _select_advice(one_sided, _MISSING_KEY_ADVICE)
        if name in state:
            raise ValueError(f"the network has no parameter for the released tensor {name!r}: {advice}")
        raise ValueError(f"the network needs a tensor {name!r}, which the released weights lack: {advice}")
    if mismatched := [name for name, shape in shapes.items() if state[name].shape != shape]:
        name, advice = _select_advice(mismatched, _MISMATCH_ADVICE)
        found = tuple(state[name].shape)
        raise ValueError(f"the released tensor {name!r} is {found}, but the network needs {shapes[name]}: {advice}")


def _select_advice(names: Sequence[str], advice: Mapping[str, str]) -> tuple[str, str]:
    matches = ((name, remedy) for pattern, remedy in advice.items() for name in names if re.search(pattern, name))
    return next(matches, (names[0], "export the whole state dict of one network, and nothing else"))


def _is_equal_to_rounding(found: Tensor, expected: Tensor) -> bool:
    """Whether the tensors agree to the rounding error of the coarser dtype. The constants lie in [−1, 1]."""
    rounding = max(torch.finfo(tensor.dtype).eps for tensor in (found, expected) if tensor.is_floating_point())
    return torch.allclose(found.cpu().float(), expected.cpu().float(), rtol=0, atol=max(rounding, 1e-6))
