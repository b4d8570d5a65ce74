"""The arithmetic of a network pass. Weights, averages and losses stay float32 throughout."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
PrecisionSetting = Literal["auto", Precision]

HALF_TYPES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    # Each weight is used once in a pass, so the cache of casts saves nothing, and CUDA graphs forbid it.
    dtype = HALF_TYPES.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def autocast_if_needed(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    """Like `autocast`, without the cost of a context that would change nothing."""
    is_needed = precision in HALF_TYPES or torch.is_autocast_enabled(device.type)
    return autocast(precision, device) if is_needed else nullcontext()


def tensor_cores_if_needed(precision: Precision, device: torch.device) -> AbstractContextManager[None]:
    """Like `set_matmul_precision`, without its cost for float32 on a CPU whose flags are at torch's defaults."""
    backends: Any = torch.backends
    if precision == "fp32" and device.type == "cpu" and not backends.cuda.matmul.allow_fp16_accumulation:
        modes = {backends.mkldnn.matmul.fp32_precision, backends.mkldnn.conv.fp32_precision}
        if modes <= {"none", "ieee"}:
            return nullcontext()
    return set_matmul_precision(precision)


@contextmanager
def set_matmul_precision(precision: Precision) -> Iterator[None]:
    """Let a GPU use TF32 only under "tf32", and never sum a product in 16 bits. Restore torch's flags afterwards.

    Torch has a tree of flags, in which one that is not set follows its parent, and older flags that must agree with it.
    """
    backends: Any = torch.backends
    matmul, cudnn, mkldnn = backends.cuda.matmul, backends.cudnn, backends.mkldnn
    mode, convolutions = "tf32" if precision == "tf32" else "ieee", (cudnn.conv, cudnn.rnn)
    fp16 = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction_split_k
    bf16 = matmul.allow_bf16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction_split_k
    fp16_accumulation = matmul.allow_fp16_accumulation
    # A flag shows its own value only while its parents have none. `cudnn` is the parent of all that concern CUDA.
    own = {}
    for flags in (backends, cudnn, matmul, mkldnn.matmul, mkldnn.conv):
        own[flags], flags.fp32_precision = flags.fp32_precision, "none"
    level, settled = torch.get_float32_matmul_precision(), [flags.fp32_precision for flags in convolutions]

    # Convolutions start as TF32 that yields to a parent. That cannot be set again, so such flags are left to follow.
    cudnn.fp32_precision = "ieee"
    pairs = zip(convolutions, settled, strict=True)
    settable = {flags: value for flags, value in pairs if (value, flags.fp32_precision) != ("tf32", "ieee")}
    cudnn.fp32_precision = mode if torch.cuda.is_available() else own[cudnn]
    if len(settable) == len(convolutions):
        cudnn.allow_tf32 = mode == "tf32"
    for flags in settable:
        flags.fp32_precision = mode
    torch.set_float32_matmul_precision("high" if mode == "tf32" else "highest")
    mkldnn.matmul.fp32_precision = mkldnn.conv.fp32_precision = "ieee"
    matmul.allow_fp16_reduced_precision_reduction = False, fp16[1]
    matmul.allow_bf16_reduced_precision_reduction = False, bf16[1]
    matmul.allow_fp16_accumulation = False
    try:
        yield
    finally:
        matmul.allow_fp16_accumulation = fp16_accumulation
        matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction = fp16, bf16
        torch.set_float32_matmul_precision(level)
        if len(settable) == len(convolutions):
            cudnn.allow_tf32 = settled[0] == "tf32"
        for flags, value in (own | settable).items():
            flags.fp32_precision = value
