"""Embeddings of times and class labels."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from diffperf.networks.blocks import initialize_xavier

SecondTime = Literal["identity", "stride"]
Sinusoid = Literal["positional", "transformer", "fourier"]

TIME_SCALE = 1000.0


class Times:
    """A network's times in an opaque object, which FSDP2's policy does not cast on the way into a block."""

    def __init__(self, t: Tensor, s: Tensor | None) -> None:
        self.t, self.s = t, s


def compute_frequencies(sinusoid: Sinusoid, count: int, usual_scale: float) -> Tensor:
    if sinusoid not in get_args(Sinusoid):
        raise ValueError(f"sinusoid must be one of {get_args(Sinusoid)}, not {sinusoid!r}")
    if sinusoid == "fourier":  # NCSN++'s bandwidth of 16 is meant for times of order one.
        return torch.randn(count, dtype=torch.float64) * (2 * math.pi * 16 / usual_scale)
    # DDPM++ ends on the frequency 1e-4, and DiT one index before it.
    last = count - 1 if sinusoid == "positional" else count
    return 1e-4 ** (torch.arange(count, dtype=torch.float64) / last)


class TimeEmbedding(nn.Module):
    """A sinusoid in float64 and a two-layer MLP in the weights' dtype, whatever autocast is on."""

    frequencies: Tensor

    def __init__(
        self, width: int, *, features: int, sinusoid: Sinusoid, time_scale: float | None, usual_scale: float
    ) -> None:
        super().__init__()
        if features < 4 or features % 2:
            raise ValueError(f"features must be even and at least 4, not {features}")
        if time_scale is not None and not 0 < time_scale < math.inf:
            raise ValueError(f"time_scale must be positive and finite, not {time_scale}")
        self.time_scale = usual_scale if time_scale is None else float(time_scale)
        self.register_buffer("frequencies", compute_frequencies(sinusoid, features // 2, usual_scale))
        self.hidden = initialize_xavier(nn.Linear(features, width))
        self.output = initialize_xavier(nn.Linear(width, width))

    def forward(self, t: Tensor, s: Tensor | None = None, offset: Tensor | None = None) -> Tensor:
        if s is not None:
            raise ValueError("s was given to a network with one time input; build it with second_time")
        angles = torch.outer(t.double() * self.time_scale, self.frequencies.double())
        hidden = self.hidden
        weight = hidden.weight if type(hidden) is nn.Linear else next(self.parameters())
        waves = torch.cat([angles.sin(), angles.cos()], dim=1).to(weight.dtype)
        if offset is not None:
            waves = waves + offset
        with torch.autocast(t.device.type, enabled=False):
            return self.output(nn.functional.silu(hidden(waves)))


class MinGapTimeEmbedding(nn.Module):
    """IMM's embedding of two times, which keeps times that are 1e-4 apart distinct under autocast.

    It embeds t and a second time, each with its own float64 sinusoid and its own MLP, and adds the results.
    Call it with (B,) float32 or float64 times t and s in [0, 1], and it returns (B, width).

    Args:
        width: The size of the embedding.
        features: The size of each sinusoid.
        second_time: Whether the second time is s ("identity") or t − s ("stride").
        sinusoid: The frequencies: "positional" (DDPM++), "transformer" (DiT) or "fourier" (NCSN++).
        time_scale: Multiplies the times. Defaults to 1000. Use 1 for an objective that takes a JVP with respect to t.

    Example:
        >>> diffperf.networks.MinGapTimeEmbedding(16)(torch.ones(2), torch.zeros(2)).shape
        torch.Size([2, 16])
    """

    time_dtype = torch.float64  # Objectives and samplers pass the times in this dtype.

    def __init__(
        self,
        width: int,
        *,
        features: int = 256,
        second_time: SecondTime = "stride",
        sinusoid: Sinusoid = "positional",
        time_scale: float | None = None,
    ) -> None:
        super().__init__()
        if second_time not in get_args(SecondTime):
            raise ValueError(f"second_time must be one of {get_args(SecondTime)}, not {second_time!r}")
        self.second_time = second_time
        self.first, self.second = (
            TimeEmbedding(width, features=features, sinusoid=sinusoid, time_scale=time_scale, usual_scale=TIME_SCALE)
            for _ in range(2)
        )

    def forward(self, t: Tensor, s: Tensor, offset: Tensor | None = None) -> Tensor:
        """Map (B,) times in [0, 1] to (B, width). `offset`, (B, features), is added to the sinusoid of t."""
        for name, time in (("t", t), ("s", s)):
            if not isinstance(time, Tensor) or time.dtype not in (torch.float32, torch.float64):
                raise TypeError(
                    f"{name} must be a float64 or float32 tensor: 16 bits cannot resolve t − r. Under FSDP2, call the "
                    "network through an objective, or set cast_forward_inputs=False in its MixedPrecisionPolicy"
                )
        second = t.double() - s.double() if self.second_time == "stride" else s
        return self.first(t, offset=offset) + self.second(second)


def build_time_embedding(
    width: int, features: int, sinusoid: Sinusoid, second_time: SecondTime | None, time_scale: float | None = None
) -> nn.Module:
    """Build the embedding of one or two times. `time_scale` defaults to 1 for one time, and to 1000 for two."""
    if second_time is None:
        return TimeEmbedding(width, features=features, sinusoid=sinusoid, time_scale=time_scale, usual_scale=1.0)
    return MinGapTimeEmbedding(
        width, features=features, second_time=second_time, sinusoid=sinusoid, time_scale=time_scale
    )


class LabelEmbedding(nn.Module):
    """One row for each class, and a last row for "no class". With no classes it adds nothing."""

    def __init__(self, classes: int, width: int, *, std: float, gain: float = 1.0) -> None:
        super().__init__()
        self.gain = gain
        self.table = nn.Parameter(torch.randn(classes + 1, width) * std) if classes else None

    def forward(self, labels: Tensor | None) -> Tensor | None:
        if self.table is None:
            if labels is not None:
                raise ValueError("labels were given to a network without classes")
            return None
        return self.gain * (self.table[-1:] if labels is None else nn.functional.embedding(labels, self.table))
