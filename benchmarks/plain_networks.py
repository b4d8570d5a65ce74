"""diffperf's networks in stock PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import nn

BRANCH_SCALE = math.sqrt(0.5)


class Times(nn.Module):
    def __init__(self, features, width, two_times, time_scale, last_frequency):
        super().__init__()
        self.time_scale = time_scale
        self.register_buffer("frequencies", 1e-4 ** (torch.arange(features // 2) / last_frequency))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(1 + two_times)
        )

    def forward(self, t, s):
        times = [t] if s is None else [self.time_scale * t, self.time_scale * (t - s)]
        angles = [torch.outer(time.float(), self.frequencies) for time in times]
        return sum(mlp(torch.cat([a.sin(), a.cos()], 1)) for mlp, a in zip(self.mlps, angles, strict=True))


class GroupNorm(nn.GroupNorm):
    """Runs in the activations' dtype. Autocast would widen them to float32, which is slower."""

    def __init__(self, channels):
        super().__init__(min(32, channels // 4), channels, eps=1e-6)

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return F.group_norm(x, self.num_groups, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)

    def written_out(self, x):
        """Torch 2.14.1 fails to compile `torch.func.jvp` through `F.group_norm`."""
        groups = x.float().unflatten(1, (self.num_groups, -1))
        centred = groups - groups.mean((2, 3, 4), keepdim=True)
        normed = centred * (centred.square().mean((2, 3, 4), keepdim=True) + self.eps).rsqrt()
        return (normed.flatten(1, 2) * self.weight[:, None, None] + self.bias[:, None, None]).to(x.dtype)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, embedding, dropout, resample):
        super().__init__()
        self.resample = {"up": nn.Upsample(scale_factor=2), "down": nn.AvgPool2d(2), None: nn.Identity()}[resample]
        self.norm0, self.conv0 = GroupNorm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.projection = nn.Linear(embedding, outputs)
        self.norm1, self.conv1 = GroupNorm(outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.dropout = nn.Dropout(dropout)
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if resample or inputs != outputs else nn.Identity()

    def forward(self, x, skip, embedding):
        if skip is not None:
            x = torch.cat([x, skip], dim=1)
        with torch.autocast(x.device.type, enabled=False):
            x, h = self.resample(x), self.resample(F.silu(self.norm0(x)))
        h = self.conv0(h).add_(self.projection(embedding)[:, :, None, None])
        h = self.conv1(self.dropout(F.silu(self.norm1(h))))
        return h.add_(self.shortcut(x)) * BRANCH_SCALE


class Attention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = GroupNorm(channels)
        self.qkv, self.output = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x):
        tokens = self.norm(x).flatten(2).transpose(1, 2)[:, None]
        h = self.output(F.scaled_dot_product_attention(*self.qkv(tokens).chunk(3, dim=-1)))
        return (x + h[:, 0].transpose(1, 2).reshape(x.shape)) * BRANCH_SCALE


class Head(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm, self.conv = GroupNorm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)

    def forward(self, x):
        return self.conv(F.silu(self.norm(x)))


class Stage(nn.Module):
    def __init__(self, residual, attention, takes_skip):
        super().__init__()
        self.residual, self.attention, self.takes_skip = residual, attention, takes_skip

    def forward(self, x, skip, embedding):
        return self.attention(self.residual(x, skip, embedding))


class PlainUNet(nn.Module):
    """DDPM++ with attention at height 16."""

    def __init__(self, shape, *, channels, multipliers, blocks, dropout, two_times, time_scale=1000):
        super().__init__()
        self.times = Times(channels, 4 * channels, two_times, time_scale, last_frequency=channels // 2 - 1)
        self.stem = nn.Conv2d(shape[0], channels, 3, padding=1)
        self.encoder, self.decoder, widths = nn.ModuleList(), nn.ModuleList(), [channels]

        def stage(outputs, attends=False, resample=None, skip=0):
            residual = Residual(widths[-1] + skip, outputs, 4 * channels, dropout, resample)
            widths.append(outputs)
            return Stage(residual, Attention(outputs) if attends else nn.Identity(), skip > 0)

        levels = [(channels * factor, shape[1] >> i == 16) for i, factor in enumerate(multipliers)]
        for level, (width, attends) in enumerate(levels):
            if level > 0:
                self.encoder.append(stage(widths[-1], resample="down"))
            self.encoder.extend(stage(width, attends) for _ in range(blocks))
        skips = widths.copy()
        self.decoder.extend([stage(widths[-1], attends=True), stage(widths[-1])])
        for level, (width, attends) in enumerate(reversed(levels)):
            if level > 0:
                self.decoder.append(stage(widths[-1], resample="up"))
            self.decoder.extend(stage(width, attends and i == blocks, skip=skips.pop()) for i in range(blocks + 1))
        self.head = Head(widths[-1], shape[0])

    def forward(self, x, t, s=None, *, labels=None):
        return self.body(x, F.silu(self.times(t, s)))

    def body(self, x, embedding):
        skips = [self.stem(x)]
        for stage in self.encoder:
            skips.append(stage(skips[-1], None, embedding))
        x = skips[-1]
        for stage in self.decoder:
            x = stage(x, skips.pop() if stage.takes_skip else None, embedding)
        return self.head(x)


def modulate(x, shift, scale):
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=1e-6), 1 + scale)


class Transformer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.projection = nn.Linear(width, 6 * width)
        self.qkv, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, embedding):
        shift0, scale0, gate0, shift1, scale1, gate1 = self.projection(embedding)[:, None].chunk(6, dim=2)
        qkv = self.qkv(modulate(x, shift0, scale0)).unflatten(2, (3, self.heads, -1)).unbind(2)
        h = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in qkv))
        x = x + gate0 * self.output(h.transpose(1, 2).flatten(2))
        return x + gate1 * self.contract(F.gelu(self.expand(modulate(x, shift1, scale1)), approximate="tanh"))


class TokenHead(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.projection, self.linear = nn.Linear(width, 2 * width), nn.Linear(width, outputs)

    def forward(self, x, embedding):
        return self.linear(modulate(x, *self.projection(embedding)[:, None].chunk(2, dim=2)))


class PlainDiT(nn.Module):
    """DiT with patches of 2×2."""

    def __init__(self, shape, *, width, depth, heads, classes, two_times, time_scale=1000):
        super().__init__()
        self.times = Times(256, width, two_times, time_scale, last_frequency=128)
        self.label = nn.Embedding(classes + 1, width)
        self.stem = nn.Conv2d(shape[0], width, 2, stride=2)
        rows, columns = torch.meshgrid(torch.arange(shape[1] // 2), torch.arange(shape[2] // 2), indexing="ij")
        frequencies = 1e-4 ** (torch.arange(width // 4) / (width // 4))
        angles = [torch.outer(place.flatten(), frequencies) for place in (columns, rows)]
        self.register_buffer("positions", torch.cat([wave(a) for a in angles for wave in (torch.sin, torch.cos)], 1))
        self.blocks = nn.ModuleList(Transformer(width, heads) for _ in range(depth))
        self.head = TokenHead(width, 4 * shape[0])

    def forward(self, x, t, s=None, *, labels):
        return self.body(x, F.silu(self.times(t, s) + self.label(labels)))

    def body(self, x, embedding):
        h = self.stem(x).flatten(2).transpose(1, 2).contiguous() + self.positions
        for block in self.blocks:
            h = block(h, embedding)
        tiles = self.head(h, embedding).reshape(len(x), x.shape[2] // 2, x.shape[3] // 2, 2, 2, -1)
        return tiles.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


BLOCKS = (Times, Residual, Attention, Head, Transformer, TokenHead)


def copy_weights(ours, plain):
    """Ours projects the embedding for all blocks at once, and embeds patches with a linear layer."""
    state = ours.state_dict()
    times = [tensor for name, tensor in ours.named_parameters() if name.startswith("conditioning.time.")]
    state |= {name: tensor for (name, _), tensor in zip(plain.times.named_parameters("times"), times, strict=True)}
    projections = {name: layer.out_features for name, layer in plain.named_modules() if name.endswith("projection")}
    for kind in ("weight", "bias"):
        rows = state[f"conditioning.projection.{kind}"].split(list(projections.values()))
        state |= {f"{name}.{kind}": part for name, part in zip(projections, rows, strict=True)}
    if isinstance(plain, PlainDiT):
        state["stem.weight"] = state["stem.linear.weight"].unflatten(1, (2, 2, -1)).permute(0, 3, 1, 2)
        state["stem.bias"], state["label.weight"] = state["stem.linear.bias"], state["conditioning.label.table"]
    for name, parameter in plain.named_parameters():
        parameter.detach().copy_(state[name].detach())
