"""The choice of a device, and what it can do."""

import re
import warnings
from collections.abc import Sequence

import torch


def select_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device {name} is not available: torch sees {torch.cuda.device_count()} GPUs")
    return device


def can_compile(device: torch.device, precisions: Sequence[str]) -> bool:
    """Below sm_80 Inductor skips a frame that has bfloat16 in it, and `fullgraph=True` makes that an error."""
    if device.type != "cuda" or "bf16" not in precisions:
        return True
    with torch.cuda.device(device):
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return True
    warnings.warn("this GPU only emulates bf16, so nothing is compiled; fp16 is faster on it", stacklevel=3)
    return False
