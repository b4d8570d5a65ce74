"""The blocks of the DDPM++ and NCSN++ U-Nets, arranged to pass over the activations as seldom as possible.

A block reads its layers' parameters only if `are_fusable` allows it, and otherwise calls the layers as modules.
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffperf import ops
from diffperf.networks.blocks import Block, are_fusable, initialize_xavier
from diffperf.ops import attention, block_conv
from diffperf.ops.layout import to_channels_last
from diffperf.reference.dropout import compute_keep_scale, make_keep_mask

Resample = Literal["up", "down"]

# Sums of two branches are scaled to keep their variance.
BRANCH_SCALE = math.sqrt(0.5)
NEAR_ZERO = 1e-5


def build_group_norm(channels: int) -> nn.GroupNorm:
    """Build a group norm with up to 32 groups of at least 4 channels."""
    groups = max(count for count in range(1, min(32, channels // 4) + 1) if channels % count == 0)
    return nn.GroupNorm(groups, channels, eps=1e-6)


def apply_norm_conv(
    x: Tensor, norm: nn.GroupNorm, weight: Tensor, bias: Tensor | None, **options: Any
) -> tuple[Tensor, ...]:
    return ops.norm_conv(x, norm.num_groups, norm.weight, norm.bias, weight, bias, eps=norm.eps, **options)


def scale_branch(parameter: Tensor | None) -> Tensor:
    assert parameter is not None
    return parameter * BRANCH_SCALE


def add_bias(values: Tensor | None, bias: Tensor | None) -> Tensor | None:
    return values if bias is None else bias if values is None else values + bias


def reshape_to_tokens(image: Tensor) -> Tensor:
    """Return (B, 1, pixels, C) tokens for one head, as a view if `image` is channels-last."""
    return image.permute(0, 2, 3, 1).flatten(1, 2)[:, None]


def apply_conv(conv: Any, x: Tensor, backend: str) -> Tensor:
    """Return `conv(x)`, by our kernel if the layer is fusable."""
    return block_conv(x, conv.weight, conv.bias, backend=backend) if are_fusable(conv) else conv(x)


def apply_norm_silu(norm: Any, x: Tensor, backend: str, dropout: float = 0.0, seed: Tensor | None = None) -> Tensor:
    """Return `dropout(silu(norm(x)))`, by our kernel if the layer is fusable. Either way `seed` gives the same mask."""
    if are_fusable(norm):
        options: dict[str, Any] = {"eps": norm.eps, "dropout": dropout, "seed": seed, "backend": backend}
        return ops.group_norm_silu(x, norm.num_groups, norm.weight, norm.bias, **options)
    h = F.silu(norm(x))
    if seed is None:
        return h
    is_kept = make_keep_mask(seed, h.shape[0] * h.shape[1], h.shape[2] * h.shape[3], dropout).view(h.shape)
    return h * is_kept * compute_keep_scale(dropout)


class SmoothFilter(nn.Module):
    """NCSN++'s resampling by two with the filter [1, 3, 3, 1]."""

    kernel: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        taps = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 8
        self.register_buffer("kernel", torch.outer(taps, taps).repeat(channels, 1, 1, 1), persistent=False)

    def forward(self, x: Tensor, resample: Resample, padding: int = 1) -> Tensor:
        kernel = self.kernel.to(x.dtype)  # FSDP2's policy casts no buffer.
        if resample == "down":
            return F.conv2d(x, kernel, stride=2, padding=padding, groups=x.shape[1])
        return F.conv_transpose2d(x, 4 * kernel, stride=2, padding=padding, groups=x.shape[1])


class ResidualBlock(Block):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        resample: Resample | None,
        smooth: bool,
        dropout: float,
        backend: str,
    ) -> None:
        super().__init__()
        self.resample, self.dropout, self.backend = resample, dropout, backend
        # Without a filter, DDPM++ averages on the way down and repeats pixels on the way up.
        self.filter = SmoothFilter(inputs) if smooth and resample else None
        self.norm0 = build_group_norm(inputs)
        self.conv0 = initialize_xavier(nn.Conv2d(inputs, outputs, 3, padding=1))
        self.norm1 = build_group_norm(outputs)
        self.conv1 = initialize_xavier(nn.Conv2d(outputs, outputs, 3, padding=1), NEAR_ZERO)
        self.shortcut = initialize_xavier(nn.Conv2d(inputs, outputs, 1)) if resample or inputs != outputs else None

    def forward(self, x: Tensor, skip: Tensor | None, condition: Tensor, seed: Tensor | None) -> Tensor:
        norm0, conv0, norm1, conv1, shortcut = self.norm0, self.conv0, self.norm1, self.conv1, self.shortcut
        if not are_fusable(norm0, conv0, norm1, conv1, shortcut):
            return self._forward_by_layer(x, skip, condition, seed)
        weight, bias, first_bias = None, conv1.bias, conv0.bias
        if shortcut is not None:
            weight, bias = scale_branch(shortcut.weight), add_bias(bias, shortcut.bias)
        if self.resample:
            h, x = self._resample_and_convolve(x, weight)
        else:
            options = {"skip": skip, "shortcut": weight, "passes_x": True, "backend": self.backend}
            h, x = apply_norm_conv(x, norm0, conv0.weight, None, **options)
        return apply_norm_conv(
            h,
            norm1,
            conv1.weight,
            bias,
            add=add_bias(condition, first_bias),  # The norm adds the first convolution's bias at no cost.
            dropout=0.0 if seed is None else self.dropout,
            seed=seed,
            scale=BRANCH_SCALE,
            residual=x,
            residual_scale=BRANCH_SCALE if shortcut is None else 1.0,
            backend=self.backend,
        )[0]

    def _forward_by_layer(self, x: Tensor, skip: Tensor | None, condition: Tensor, seed: Tensor | None) -> Tensor:
        """The same function, in which each layer gets the input that it has in the published network."""
        x, backend = x if skip is None else torch.cat([x, skip], dim=1), self.backend
        h = apply_conv(self.conv0, self._resample(apply_norm_silu(self.norm0, x, backend)), backend)
        dropout = 0.0 if seed is None else self.dropout
        h = apply_norm_silu(self.norm1, h + condition[:, :, None, None], backend, dropout, seed)
        h = apply_conv(self.conv1, h, backend)
        if self.shortcut is None:
            return (h + x) * BRANCH_SCALE
        return (h + apply_conv(self.shortcut, self._resample(x), backend)) * BRANCH_SCALE

    def _resample(self, x: Tensor) -> Tensor:
        if self.resample is None:
            return x
        if self.filter is not None:
            return self.filter(x, self.resample)
        return F.avg_pool2d(x, 2) if self.resample == "down" else F.interpolate(x, scale_factor=2)

    def _resample_and_convolve(self, x: Tensor, shortcut: Any) -> tuple[Tensor, Tensor]:
        """Return the results of the first convolution and of the shortcut, in a block that changes the resolution."""
        norm, smooth, is_up = self.norm0, self.filter, self.resample == "up"
        h = ops.group_norm_silu(x, norm.num_groups, norm.weight, norm.bias, eps=norm.eps, backend=self.backend)
        if not is_up:
            x, h = self._resample(x), self._resample(h)
        # A 1×1 convolution commutes with upsampling, so it runs first, on a quarter of the pixels.
        x = block_conv(x, shortcut, backend=self.backend)
        if is_up and smooth is not None:
            x, h = smooth(x, "up"), smooth(h, "up")
        return block_conv(h, self.conv0.weight, upsample=is_up and smooth is None, backend=self.backend), x


class AttentionBlock(Block):
    """Single-head self-attention. A channels-last image already is a sequence of tokens."""

    def __init__(self, channels: int, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.norm = build_group_norm(channels)
        self.qkv = initialize_xavier(nn.Linear(channels, 3 * channels), math.sqrt(0.2))
        self.output = initialize_xavier(nn.Linear(channels, channels), NEAR_ZERO)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        norm, qkv, output = self.norm, self.qkv, self.output
        if are_fusable(norm):
            h = ops.group_norm(x, norm.num_groups, norm.weight, norm.bias, eps=norm.eps, backend=self.backend)
        else:
            h = norm(x)
        tokens = reshape_to_tokens(h)
        if not are_fusable(qkv, output) or qkv.bias is None or output.bias is None:
            h = attention(*qkv(tokens[:, 0])[:, None].chunk(3, dim=-1), backend=self.backend)
            return (output(h[:, 0]).reshape(batch, height, width, channels).permute(0, 3, 1, 2) + x) * BRANCH_SCALE
        weight, bias = self._merge_projections(qkv, output)
        if x.is_cpu:  # where our pointwise convolution is faster than torch's matrix product
            projected = reshape_to_tokens(block_conv(h, weight[:, :, None, None], bias, backend=self.backend))
        else:
            projected = F.linear(tokens, weight, bias)
        query, value = projected.chunk(2, dim=-1)
        h = attention(query, tokens, value, backend=self.backend).reshape(batch, height, width, channels)
        return torch.add(h.permute(0, 3, 1, 2), x, alpha=BRANCH_SCALE)

    @staticmethod
    def _merge_projections(qkv: nn.Linear, output_layer: nn.Linear) -> tuple[Tensor, Tensor]:
        """Move the key's matrix onto the query and the output's onto the value, which halves the products.

        With one head this is exact: softmax ignores the key's bias, and its weights sum to one.
        """
        query, key, value = qkv.weight.chunk(3)
        query_bias, _, value_bias = qkv.bias.chunk(3)
        output = scale_branch(output_layer.weight)
        with torch.autocast(output.device.type, enabled=False):
            weight = torch.cat([key.T @ query, output @ value])
            return weight, torch.cat([query_bias @ key, output @ value_bias + scale_branch(output_layer.bias)])


class PyramidBlock(Block):
    """NCSN++'s input pyramid, which is added to the encoder's activations after each downsampling."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = initialize_xavier(nn.Conv2d(inputs, outputs, 3, padding=2))
        self.filter = SmoothFilter(outputs)

    def forward(self, x: Tensor, pyramid_input: Tensor) -> Tensor:
        conv = self.conv
        if not are_fusable(conv) or conv.bias is None:
            return (self.filter(conv(pyramid_input), "down", padding=0) + x) * BRANCH_SCALE
        h = to_channels_last(F.conv2d(pyramid_input, scale_branch(conv.weight), scale_branch(conv.bias), padding=2))
        return torch.add(self.filter(h, "down", padding=0), x, alpha=BRANCH_SCALE)


class OutputBlock(Block):
    def __init__(self, inputs: int, outputs: int, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.norm = build_group_norm(inputs)
        self.conv = initialize_xavier(nn.Conv2d(inputs, outputs, 3, padding=1), NEAR_ZERO)

    def forward(self, x: Tensor) -> Tensor:
        norm, conv = self.norm, self.conv
        if not are_fusable(norm, conv):
            return apply_conv(conv, apply_norm_silu(norm, x, self.backend), self.backend)
        return apply_norm_conv(x, norm, conv.weight, conv.bias, backend=self.backend)[0]
