"""The transformer of Peebles and Xie, "Scalable Diffusion Models with Transformers"."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffperf import ops
from diffperf.networks.blocks import (
    Block,
    compute_padded_shape,
    crop_like,
    initialize_xavier,
    pad_to_multiple,
    run_block,
)
from diffperf.networks.embeddings import LabelEmbedding, SecondTime, Times, build_time_embedding


class Size(NamedTuple):
    width: int
    depth: int
    heads: int


SIZES = {"S": Size(384, 12, 6), "B": Size(768, 12, 12), "L": Size(1024, 24, 16), "XL": Size(1152, 28, 16)}

# A branch's output and its gate. Each block leaves its last one for the next norm to add, in the same pass.
Pending = tuple[Tensor, Tensor]


def _add_and_normalize(
    x: Tensor, pending: Pending | None, shift: Tensor, scale: Tensor, backend: str, save_input: bool = False
) -> tuple[Tensor, Tensor]:
    # Under autocast the residual stream stays float32, and the branches get the modulation's 16 bits.
    if pending is None:
        return x, ops.layer_norm_modulate(x, scale, shift, dtype=scale.dtype, backend=backend)
    return ops.gated_layer_norm_modulate(
        x, *pending, scale, shift, dtype=scale.dtype, save_input=save_input, backend=backend
    )


class Conditioning(Block):
    """Embed times and labels, and compute the modulations of all blocks in one matrix product."""

    def __init__(
        self, width: int, modulations: int, second_time: SecondTime | None, classes: int, time_scale: float | None
    ) -> None:
        super().__init__()
        self.time = build_time_embedding(width, 256, "transformer", second_time, time_scale)
        for layer in self.time.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.02)
        self.label = LabelEmbedding(classes, width, std=0.02)
        self.projection = initialize_xavier(nn.Linear(width, modulations * width), gain=0.0)

    def forward(self, times: Times, labels: Tensor | None) -> Tensor:
        time, label = self.time(times.t, times.s), self.label(labels)
        return self.projection(F.silu(time if label is None else time + label))


class PatchBlock(Block):
    """Split an image into patches, and embed them with fixed sinusoids of their column and row."""

    positions: Tensor

    def __init__(self, shape: Sequence[int], patch: int, width: int) -> None:
        super().__init__()
        self.patch = patch
        self.linear = initialize_xavier(nn.Linear(patch * patch * shape[0], width))
        frequencies = 1e-4 ** (torch.arange(width // 4, dtype=torch.float64) / (width // 4))
        coordinates = torch.cartesian_prod(torch.arange(shape[1] // patch), torch.arange(shape[2] // patch))
        angles = coordinates.flip(1)[:, :, None] * frequencies
        positions = torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1).float()
        self.register_buffer("positions", positions, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        tiles = x.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch)).permute(0, 2, 4, 3, 5, 1)
        return self.linear(tiles.flatten(3).flatten(1, 2)) + self.positions


class TransformerBlock(Block):
    def __init__(self, width: int, heads: int, backend: str) -> None:
        super().__init__()
        self.heads, self.backend = heads, backend
        self.qkv = initialize_xavier(nn.Linear(width, 3 * width))
        self.output = initialize_xavier(nn.Linear(width, width))
        self.expand = initialize_xavier(nn.Linear(width, 4 * width))
        self.contract = initialize_xavier(nn.Linear(4 * width, width))

    def forward(self, x: Tensor, pending: Pending | None, modulation: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the residual stream and the MLP's output, which has yet to be gated and added."""
        attention_shift, attention_scale, attention_gate, mlp_shift, mlp_scale = modulation
        x, h = _add_and_normalize(x, pending, attention_shift, attention_scale, self.backend)
        # Unbinding before the transpose lets backward stack the three gradients straight into qkv's layout.
        query, key, value = self.qkv(h).unflatten(2, (3, self.heads, -1)).unbind(2)
        h = ops.attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), backend=self.backend)
        h = self.output(h.transpose(1, 2).flatten(2))
        # The first norm has saved x already.
        x, h = _add_and_normalize(x, (h, attention_gate), mlp_shift, mlp_scale, self.backend, save_input=True)
        return x, self.contract(F.gelu(self.expand(h), approximate="tanh"))


class OutputBlock(Block):
    def __init__(self, shape: Sequence[int], patch: int, width: int, backend: str) -> None:
        super().__init__()
        self.shape, self.patch, self.backend = tuple(shape), patch, backend
        self.linear = initialize_xavier(nn.Linear(width, patch * patch * shape[0]), gain=0.0)

    def forward(self, x: Tensor, pending: Pending, shift: Tensor, scale: Tensor) -> Tensor:
        channels, height, width = self.shape
        _, h = _add_and_normalize(x, pending, shift, scale, self.backend)
        tiles = self.linear(h).reshape(-1, height // self.patch, width // self.patch, self.patch, self.patch * channels)
        return tiles.transpose(2, 3).reshape(-1, height, width, channels).permute(0, 3, 1, 2)


class DiT(nn.Module):
    """A diffusion transformer for images. The defaults are DiT-B/2.

    Call it as `network(x, t, s, labels=...)`, with x of shape (B, C, H, W) and (B,) times and labels.
    The output has the shape of x, and is channels-last.

    Args:
        shape: The (C, H, W) of an image. Sides that `patch` does not divide are padded inside the network.
        width: The size of a token. It must be a multiple of 4 and of `heads`.
        depth: The number of transformer blocks.
        heads: The number of attention heads.
        patch: The side of a patch, in pixels.
        second_time: Adds a second time input s, embedded as s ("identity") or as t − s ("stride").
        time_scale: Multiplies the times before their sinusoids. Defaults to 1000 with a second time, else to 1.
        classes: The number of classes. The label `classes` means "no class".
        recompute: Whether to use activation checkpointing.
        backend: The backend of the ops.

    Example:
        >>> network = diffperf.networks.DiT((3, 8, 8), width=16, depth=1, heads=2, classes=10)
        >>> network(torch.randn(2, 3, 8, 8), torch.ones(2), labels=torch.tensor([3, 7])).shape
        torch.Size([2, 3, 8, 8])
    """

    casts_inputs = True  # It takes x and the times in any dtype, whatever that of its weights.

    def __init__(
        self,
        shape: Sequence[int],
        *,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        patch: int = 2,
        second_time: SecondTime | None = None,
        time_scale: float | None = None,
        classes: int = 0,
        recompute: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if not 1 <= patch <= min(shape[1:]):
            raise ValueError(f"patch must fit in the image sides {shape[1]}×{shape[2]}, but is {patch}")
        shape = compute_padded_shape(shape, patch)
        for name, value in (("width", width), ("depth", depth), ("heads", heads)):
            if value < 1:
                raise ValueError(f"{name} must be >= 1, got {value}")
        if width % math.lcm(4, heads):
            raise ValueError(f"width must be a multiple of 4 and of heads ({heads}), got {width}")
        self.width, self.patch, self.recompute = width, patch, recompute
        self.conditioning = Conditioning(width, 6 * depth + 2, second_time, classes, time_scale)
        self.stem = PatchBlock(shape, patch, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads, backend) for _ in range(depth))
        self.head = OutputBlock(shape, patch, width, backend)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        s: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        seed: Tensor | None = None,
    ) -> Tensor:
        """Return the raw output, channels-last. DiT has no dropout, so `seed` has no effect."""
        modulations = self.conditioning(Times(t, s), labels).split(self.width, dim=1)
        original, x, pending = x, self.stem(pad_to_multiple(x.to(modulations[0].dtype), self.patch)), None
        for index, block in enumerate(self.blocks):
            *modulation, mlp_gate = modulations[6 * index : 6 * index + 6]
            x, branch = run_block(block, x, pending, modulation, recompute=self.recompute)
            pending = (branch, mlp_gate)
        return crop_like(self.head(x, pending, *modulations[-2:]), original)
