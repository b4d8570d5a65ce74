"""The DDPM++ and NCSN++ U-Nets of Song et al., "Score-Based Generative Modeling through SDEs"."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from diffperf.networks.blocks import (
    Block,
    compute_padded_shape,
    crop_like,
    initialize_xavier,
    pad_to_multiple,
    run_block,
)
from diffperf.networks.embeddings import LabelEmbedding, SecondTime, Times, build_time_embedding
from diffperf.networks.unet_blocks import AttentionBlock, OutputBlock, PyramidBlock, Resample, ResidualBlock, apply_conv
from diffperf.ops.layout import to_channels_last

Variant = Literal["ddpm++", "ncsn++"]


class Conditioning(Block):
    """Embed times and labels, and project them for all residual blocks in one matrix product."""

    def __init__(
        self,
        channels: int,
        widths: Sequence[int],
        variant: Variant,
        second_time: SecondTime | None,
        classes: int,
        augment_labels: int,
        time_scale: float | None,
    ) -> None:
        super().__init__()
        features = channels if variant == "ddpm++" else 2 * channels
        self.time = build_time_embedding(
            4 * channels, features, "positional" if variant == "ddpm++" else "fourier", second_time, time_scale
        )
        self.label = LabelEmbedding(classes, features, std=math.sqrt(2 / (classes + features)), gain=math.sqrt(classes))
        self.augment = initialize_xavier(nn.Linear(augment_labels, features, bias=False)) if augment_labels else None
        self.projection = initialize_xavier(nn.Linear(4 * channels, sum(widths)))
        for rows in self.projection.weight.detach().split(list(widths)):
            nn.init.xavier_uniform_(rows)

    def forward(self, times: Times, labels: Tensor | None, augment: Tensor | None) -> Tensor:
        offset = self.label(labels)
        if augment is not None:
            if self.augment is None:
                raise ValueError("augment was given to a network without augment_labels")
            offset = self.augment(augment) if offset is None else offset + self.augment(augment)
        return self.projection(nn.functional.silu(self.time(times.t, times.s, offset)))


class Stage(nn.Module):
    """A residual block, optionally followed by self-attention."""

    def __init__(self, residual: ResidualBlock, attention: AttentionBlock | None, takes_skip: bool) -> None:
        super().__init__()
        self.residual, self.attention, self.takes_skip = residual, attention, takes_skip

    def forward(self, x: Tensor, skip: Tensor | None, condition: Tensor, seed: Tensor | None) -> Tensor:
        x = self.residual(x, skip, condition, seed)
        return x if self.attention is None else self.attention(x)


class UNet(nn.Module):
    """The DDPM++ or NCSN++ U-Net. The defaults are the CIFAR-10 network of EDM, TD and IMM.

    Call it as `network(x, t, s, labels=..., augment=..., seed=...)`, with (B, C, H, W) x, and (B,) times and labels.
    The output has the shape of x, and is channels-last. Two calls with one int64 `seed` share their dropout masks.

    The weights start contiguous, as FSDP2 requires. `Trainer` makes them channels-last unless it shards them.

    Args:
        shape: The (C, H, W) of an image. Sides that the levels cannot halve are padded inside the network.
        variant: "ddpm++" or "ncsn++".
        channels: The base number of channels.
        multipliers: Level i has `channels * multipliers[i]` channels.
        blocks: The number of residual blocks in each level.
        attention: The heights of the levels that have self-attention.
        dropout: The dropout probability in the residual blocks.
        second_time: Adds a second time input s, embedded as s ("identity") or as t − s ("stride").
        time_scale: Multiplies the times before their sinusoids. Defaults to 1000 with a second time, else to 1.
        classes: The number of classes. The label `classes` means "no class".
        augment_labels: The width of `augment`, the labels of EDM's non-leaking augmentation.
        recompute: Whether to use activation checkpointing.
        backend: The backend of the ops.

    Example:
        >>> network = diffperf.networks.UNet((3, 8, 8), channels=8, multipliers=(1, 2), blocks=1, second_time="stride")
        >>> network(torch.randn(2, 3, 8, 8), torch.ones(2), torch.zeros(2)).shape
        torch.Size([2, 3, 8, 8])
    """

    casts_inputs = True  # It takes x and the times in any dtype, whatever that of its weights.
    seed_masks: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        *,
        variant: Variant = "ddpm++",
        channels: int = 128,
        multipliers: Sequence[int] = (2, 2, 2),
        blocks: int = 4,
        attention: Sequence[int] = (16,),
        dropout: float = 0.0,
        second_time: SecondTime | None = None,
        time_scale: float | None = None,
        classes: int = 0,
        augment_labels: int = 0,
        recompute: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        _check_settings(shape, variant, channels, multipliers, blocks, dropout)
        self.dropout, self.recompute, self.reduction = dropout, recompute, 2 ** (len(multipliers) - 1)
        shape = compute_padded_shape(shape, self.reduction)
        smooth = variant == "ncsn++"
        self.stem, self.backend = initialize_xavier(nn.Conv2d(shape[0], channels, 3, padding=1)), backend
        self.encoder, self.pyramid, self.decoder = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        widths = [channels]  # The channels after the stem and after each stage.

        def build_stage(
            outputs: int, has_attention: bool = False, resample: Resample | None = None, skip: int = 0
        ) -> Stage:
            residual = ResidualBlock(
                widths[-1] + skip, outputs, resample=resample, smooth=smooth, dropout=dropout, backend=backend
            )
            widths.append(outputs)
            return Stage(residual, AttentionBlock(outputs, backend) if has_attention else None, skip > 0)

        levels = [(channels * factor, shape[1] >> i in attention) for i, factor in enumerate(multipliers)]
        pyramid_width = shape[0]
        for level, (width, has_attention) in enumerate(levels):
            if level > 0:
                self.encoder.append(build_stage(widths[-1], resample="down"))
                if smooth:
                    self.pyramid.append(PyramidBlock(pyramid_width, widths[-1]))
                    pyramid_width = widths[-1]
            self.encoder.extend(build_stage(width, has_attention) for _ in range(blocks))

        skips = widths.copy()
        self.decoder.extend([build_stage(widths[-1], has_attention=True), build_stage(widths[-1])])
        for level, (width, has_attention) in enumerate(reversed(levels)):
            if level > 0:
                self.decoder.append(build_stage(widths[-1], resample="up"))
            self.decoder.extend(
                build_stage(width, has_attention and i == blocks, skip=skips.pop()) for i in range(blocks + 1)
            )

        self.head = OutputBlock(widths[-1], shape[0], backend)
        self.widths = widths[1:]
        self.conditioning = Conditioning(
            channels, self.widths, variant, second_time, classes, augment_labels, time_scale
        )
        # Two columns put each stage's seed on a 16-byte boundary, without which compiled blocks copy it.
        masks = torch.randint(2**62, (len(self.widths), 2), generator=torch.Generator().manual_seed(0))
        self.register_buffer("seed_masks", masks, persistent=False)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        s: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        augment: Tensor | None = None,
        seed: Tensor | None = None,
    ) -> Tensor:
        """Return the raw output, channels-last. Two calls with one int64 `seed` share their dropout masks."""
        conditions = self.conditioning(Times(t, s), labels, augment).split(self.widths, dim=1)
        stage_inputs = iter(zip(conditions, self._derive_stage_seeds(seed), strict=True))
        pyramid = iter(self.pyramid)

        original, pyramid_input = x, to_channels_last(pad_to_multiple(x.to(conditions[0].dtype), self.reduction))
        x = to_channels_last(
            apply_conv(self.stem, pyramid_input, self.backend)
        )  # A one-channel input has no layout to propagate.
        skips = [x]
        for stage in self.encoder:
            x = run_block(stage, x, None, *next(stage_inputs), recompute=self.recompute)
            if len(self.pyramid) > 0 and x.shape[2] < pyramid_input.shape[2]:
                x = pyramid_input = next(pyramid)(x, pyramid_input)
            skips.append(x)
        for stage in self.decoder:
            skip = skips.pop() if stage.takes_skip else None
            x = run_block(stage, x, skip, *next(stage_inputs), recompute=self.recompute)
        return crop_like(self.head(x), original)

    def _derive_stage_seeds(self, seed: Tensor | None) -> Sequence[Tensor | None]:
        if not self.training or self.dropout == 0:
            return [None] * len(self.widths)
        if seed is None:
            seed = torch.randint(2**62, (), device=self.seed_masks.device)
        return (self.seed_masks ^ seed)[:, 0].unbind()


def use_channels_last_weights(network: nn.Module) -> None:
    """Store the weights of every `UNet` in `network` channels-last, which saves a copy in each convolution."""
    for module in network.modules():
        if isinstance(module, UNet):
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _check_settings(
    shape: Sequence[int], variant: str, channels: int, multipliers: Sequence[int], blocks: int, dropout: float
) -> None:
    if variant not in get_args(Variant):
        raise ValueError(f"variant must be one of {get_args(Variant)}, not {variant!r}")
    if channels < 4 or channels % 2:
        raise ValueError(f"channels must be even and at least 4, not {channels}")
    if not multipliers or min(multipliers) < 1:
        raise ValueError(f"multipliers must be one or more positive numbers, not {multipliers}")
    if blocks < 1:
        raise ValueError(f"blocks must be at least 1, not {blocks}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be in [0, 1), not {dropout}")
    _, height, width = shape
    factor = 2 ** (len(multipliers) - 1)
    if min(height, width) < factor:
        raise ValueError(f"{len(multipliers)} multipliers need image sides of at least {factor}, not {height}×{width}")
