"""Splits a reduction into spans when there are too few samples to occupy a device."""

import functools

import torch

# Spans start on a boundary that suits every vector width.
SPAN_ALIGNMENT = 1024


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


@functools.lru_cache(maxsize=1024)
def split_length(
    length: int, job_count: int, target_job_count: int, alignment: int = SPAN_ALIGNMENT
) -> tuple[int, int]:
    """Return the (span, count) that split `length` so that `job_count` jobs become about `target_job_count`.

    `span` is a multiple of `alignment`. The result depends only on the arguments, so the summation order is
    deterministic.
    """
    span = ceil_div(length, ceil_div(target_job_count, job_count) * alignment) * alignment
    return span, ceil_div(length, span)


@functools.cache
def get_multiprocessor_count(device: torch.device) -> int:
    if device.type != "cuda":
        return 4  # an interpreter or emulator: small, so that small tests reach both split and whole rows
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.lru_cache(maxsize=1024)
def split_for_gpu(
    length: int, job_count: int, device: torch.device, alignment: int = SPAN_ALIGNMENT
) -> tuple[int, int]:
    """Call `split_length`, but split only if half the GPU would be idle, since a split costs a second launch."""
    multiprocessor_count = get_multiprocessor_count(device)
    return split_length(
        length, job_count, 4 * multiprocessor_count if 2 * job_count < multiprocessor_count else 1, alignment
    )
