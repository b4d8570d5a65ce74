"""The mapping from the tensors of a released `SongUNet` or `DiT` to those of our networks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffperf.networks import DiT, MinGapTimeEmbedding, UNet
from diffperf.networks.embeddings import Sinusoid, TimeEmbedding, compute_frequencies
from diffperf.networks.unet import Stage
from diffperf.networks.unet_blocks import AttentionBlock


class Rule(NamedTuple):
    """`ours` is `function` of the released tensors with these names and shapes. If None, it must equal its source."""

    ours: Tensor
    sources: Mapping[str, Sequence[int]]
    function: Callable[..., Tensor] | None = torch.clone


def list_unet_rules(network: UNet, is_fourier: bool, side: int) -> list[Rule]:
    """`side` is the image size that the released network was built for, which its names contain."""
    stages, conditioning = dict(_name_stages(network, side)), network.conditioning
    rules = _copy_layer(network.stem, f"enc.{side}x{side}_conv")
    for name, stage in stages.items():
        block = stage.residual
        for layer in ("norm0", "conv0", "norm1", "conv1"):
            rules += _copy_layer(block.get_submodule(layer), f"{name}.{layer}")
        rules += _copy_layer(block.shortcut, f"{name}.skip")
        if block.resample:
            rules += [_check_filter(block.filter, f"{name}.conv0"), _check_filter(block.filter, f"{name}.skip")]
        if stage.attention is not None:
            rules += _convert_attention(stage.attention, name)
    for level, bypass in enumerate(network.pyramid, 1):
        name = f"enc.{side >> level}x{side >> level}_aux_residual"
        rules += [*_copy_layer(bypass.get_submodule("conv"), name), _check_filter(bypass.filter, name)]
    rules += _copy_layer(network.head.norm, f"dec.{side}x{side}_aux_norm")
    rules += _copy_layer(network.head.conv, f"dec.{side}x{side}_aux_conv")

    for time, suffix in zip(_list_time_embeddings(conditioning.time), ("", "_s"), strict=False):
        rules.append(_convert_frequencies(time, f"map_noise{suffix}", "fourier" if is_fourier else "positional"))
        rules += _copy_layer(time.hidden, f"map_layer0{suffix}") + _copy_layer(time.output, f"map_layer1{suffix}")
    if (table := conditioning.label.table) is not None:
        classes, width = len(table) - 1, table.shape[1]
        rules.append(
            Rule(table, {"map_label.weight": (width, classes), "map_label.bias": (width,)}, _build_label_table)
        )
    affines = {f"{name}.affine": width for name, width in zip(stages, network.widths, strict=True)}
    return rules + _copy_layer(conditioning.augment, "map_augment") + _stack_layers(conditioning.projection, affines)


def list_dit_rules(network: DiT, is_fourier: bool) -> list[Rule]:
    width, patch, stem, conditioning = network.width, network.stem.patch, network.stem.linear, network.conditioning
    kernel_shape, positions = (width, network.head.shape[0], patch, patch), network.stem.positions[None]
    rules = [
        Rule(stem.weight, {"x_embedder.proj.weight": kernel_shape}, lambda w: w.permute(0, 2, 3, 1).flatten(1)),
        Rule(stem.bias, {"x_embedder.proj.bias": (width,)}),
        Rule(positions, {"pos_embed": positions.shape}, None),
        *_copy_layer(network.head.linear, "final_layer.linear"),
    ]
    layers = {"qkv": "attn.qkv", "output": "attn.proj", "expand": "mlp.fc1", "contract": "mlp.fc2"}
    for index, block in enumerate(network.blocks):
        for ours, released_name in layers.items():
            rules += _copy_layer(block.get_submodule(ours), f"blocks.{index}.{released_name}")

    for time, name in zip(_list_time_embeddings(conditioning.time), ("t_embedder", "s_embedder"), strict=False):
        weight, bias = _copy_layer(time.hidden, f"{name}.mlp.0")
        # The released DiT puts its cosines first. The released U-Nets, like our networks, put them second.
        rules += [weight._replace(function=lambda w: w.roll(w.shape[1] // 2, dims=1)), bias]
        rules += _copy_layer(time.output, f"{name}.mlp.2")
        rules.append(_convert_frequencies(time, name, "fourier" if is_fourier else "transformer"))
    if (table := conditioning.label.table) is not None:
        rules.append(Rule(table, {"y_embedder.embedding_table.weight": table.shape}))
    modulations = {f"blocks.{index}.adaLN_modulation.1": 6 * width for index in range(len(network.blocks))}
    return rules + _stack_layers(conditioning.projection, modulations | {"final_layer.adaLN_modulation.1": 2 * width})


def _copy_layer(layer: nn.Module | None, name: str) -> list[Rule]:
    """Return the rules that copy the weight and bias of `layer` unchanged, or none if `layer` is None."""
    parameters = () if layer is None else layer.named_parameters()
    return [Rule(ours, {f"{name}.{kind}": ours.shape}) for kind, ours in parameters]


def _stack_layers(layer: nn.Linear, rows: Mapping[str, int]) -> list[Rule]:
    """Return the rules that concatenate the linear layers in `rows`, which maps names to output counts."""
    return [
        Rule(ours, {f"{name}.{kind}": (rows[name], *ours.shape[1:]) for name in rows}, lambda *parts: torch.cat(parts))
        for kind, ours in layer.named_parameters()
    ]


def _name_stages(network: UNet, side: int) -> Iterator[tuple[str, Stage]]:
    """Yield each stage with its released name, in execution order."""
    for half, stages in (("enc", network.encoder), ("dec", network.decoder)):
        blocks = 0
        for position, stage in enumerate(stages):
            assert isinstance(stage, Stage)
            role: str | None = stage.residual.resample
            if role:
                side, blocks = side // 2 if role == "down" else side * 2, 0
            elif half == "dec" and not stage.takes_skip:
                role = f"in{position}"
            else:
                role, blocks = f"block{blocks}", blocks + 1
            yield f"{half}.{side}x{side}_{role}", stage


def _check_filter(smoothing: Any, name: str) -> Rule:
    kernel = torch.full((1, 1, 2, 2), 0.25) if smoothing is None else smoothing.kernel[:1]
    return Rule(kernel, {f"{name}.resample_filter": kernel.shape}, None)


def _convert_attention(block: AttentionBlock, name: str) -> list[Rule]:
    """The released layers are 1×1 convolutions, and interleave query, key and value channel by channel."""
    width = block.output.in_features

    def deinterleave(interleaved: Tensor) -> Tensor:
        return torch.cat([interleaved[part::3] for part in range(3)])

    return [
        *_copy_layer(block.norm, f"{name}.norm2"),
        Rule(block.qkv.weight, {f"{name}.qkv.weight": (3 * width, width, 1, 1)}, lambda w: deinterleave(w).flatten(1)),
        Rule(block.qkv.bias, {f"{name}.qkv.bias": (3 * width,)}, deinterleave),
        Rule(block.output.weight, {f"{name}.proj.weight": (width, width, 1, 1)}, lambda w: w.flatten(1)),
        Rule(block.output.bias, {f"{name}.proj.bias": (width,)}),
    ]


def _build_label_table(weight: Tensor, bias: Tensor) -> Tensor:
    """Tabulate a linear layer of √classes · one_hot, whose input is zero for "no class". Our gain is √classes."""
    return nn.functional.pad(weight.double().T, (0, 0, 0, 1)) + bias.double() / math.sqrt(weight.shape[1])


def _list_time_embeddings(time: Any) -> list[TimeEmbedding]:
    return [time.first, time.second] if isinstance(time, MinGapTimeEmbedding) else [time]


def _convert_frequencies(time: TimeEmbedding, name: str, sinusoid: Sinusoid) -> Rule:
    """Only random Fourier features are stored, and in cycles rather than radians."""
    ours = time.frequencies
    if sinusoid == "fourier":
        return Rule(ours, {f"{name}.freqs": ours.shape}, lambda cycles: 2 * math.pi * cycles.double())
    return Rule(ours, {}, lambda: compute_frequencies(sinusoid, len(ours), time.time_scale))
