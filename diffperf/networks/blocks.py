"""What the networks share: the unit of compilation, checkpointing and initialisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from diffperf.ops.layout import to_channels_last
from diffperf.runtime.torch_internals import count_dispatch_modes, has_global_module_hooks, is_customised

_STOCK_LAYERS = nn.Conv2d, nn.GroupNorm, nn.Linear, nn.ModuleList


class Block(nn.Module):
    """A part of a network that is compiled as one graph. Blocks of equal shape share the compiled code."""


def compile_blocks(network: nn.Module, **options: Any) -> None:
    """Compile every `Block` in place, which leaves the keys of the state dict as they are."""
    for module in network.modules():
        if isinstance(module, Block):
            module.compile(fullgraph=True, dynamic=False, **options)


def are_fusable(*layers: Any) -> bool:
    """Whether fused ops may read the parameters of `layers` instead of calling them. A None is skipped.

    That excludes a layer that is wrapped, subclassed, hooked or reconfigured. A wrapper whose `weight` and `bias`
    describe its whole computation can opt in with the attribute `has_effective_weight = True`.
    """
    # torch's FLOP counter is a dispatch mode with global hooks, and must see the ops that normally run.
    if has_global_module_hooks() and not count_dispatch_modes():
        return False
    for layer in layers:
        if layer is None:
            continue
        kind = type(layer)
        if is_customised(layer):
            return False
        if kind is nn.Conv2d:
            if (layer.stride, layer.dilation, layer.groups, layer.padding_mode) != ((1, 1), (1, 1), 1, "zeros"):
                return False
        elif kind is not nn.GroupNorm and kind is not nn.Linear and not getattr(layer, "has_effective_weight", False):
            return False
    return True


def has_foreign_layers(network: nn.Module) -> bool:
    """Whether a user has added layers or hooks, which unlike ours may use the generators or change buffers."""

    def is_foreign(module: nn.Module) -> bool:
        kind = type(module)
        if kind.__module__.startswith("torch.distributed.fsdp"):  # FSDP2 subclasses and hooks each of its units.
            kind = kind.__bases__[-1]
        elif kind in _STOCK_LAYERS and is_customised(module):
            return True
        return kind not in _STOCK_LAYERS and not kind.__module__.startswith("diffperf.")

    return any(map(is_foreign, network.modules()))


def run_block(block: nn.Module, *inputs: Any, recompute: bool) -> Any:
    """Call `block`; with `recompute`, keep only its inputs and run it again during backward."""
    if recompute and torch.is_grad_enabled():
        # Our dropout's seeds are inputs, so no generator state needs restoring (which a CUDA graph would forbid).
        preserves_rng_state = not torch.compiler.is_compiling() and has_foreign_layers(block)
        return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=preserves_rng_state)
    return block(*inputs)


def compute_padded_shape(shape: Sequence[int], multiple: int) -> tuple[int, int, int]:
    channels, height, width = shape
    return channels, height + -height % multiple, width + -width % multiple


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Pad the bottom and the right of `x` with zeros, until its sides are multiples of `multiple`."""
    below, right = (-side % multiple for side in x.shape[2:])
    return nn.functional.pad(x, (0, right, 0, below)) if below or right else x


def crop_like(output: Tensor, like: Tensor) -> Tensor:
    if output.shape == like.shape:
        return output
    return to_channels_last(output[:, :, : like.shape[2], : like.shape[3]])


def initialize_xavier[Layer: (nn.Conv2d, nn.Linear)](layer: Layer, gain: float = 1.0) -> Layer:
    nn.init.xavier_uniform_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
