"""Launch planning for the group norm kernels."""

import functools
from typing import NamedTuple

import torch

from diffperf.backends.splitting import ceil_div, split_for_gpu
from diffperf.kernels.common import next_power_of_2

MAX_WARPS = 16  # of 64 threads on AMD


class GroupNormPlan(NamedTuple):
    width: int  # channels per region
    span: int  # positions per split
    splits: int
    block_channels: int
    block_groups: int
    block_positions: int
    warps: int


def _count_region_groups(groups: int, per_group: int, element_size: int, row_bytes: int) -> int:
    """Return the fewest groups whose channels-last run is at least `row_bytes` of whole 32-byte sectors."""
    for count in range(1, groups):
        run = count * per_group * element_size
        if groups % count == 0 and run >= row_bytes and (run % 32 == 0 or run >= 8 * row_bytes):
            return count
    return groups


@functools.lru_cache(maxsize=1024)
def make_plan(
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    channels_last: bool,
    element_size: int,
    device: torch.device,
    *,
    warps: int,
    per_thread: int,
    row_bytes: int,
    warp_kib: int = 1024,
) -> GroupNormPlan:
    per_group = channels // groups
    region_groups = _count_region_groups(groups, per_group, element_size, row_bytes) if channels_last else 1
    width = region_groups * per_group
    block_channels = next_power_of_2(width)

    def get_tile_size(warps: int) -> int:
        return min(max(32 * warps * per_thread // block_channels, 1), next_power_of_2(positions))

    span, splits = split_for_gpu(positions, batch * channels // width, device, max(4 * get_tile_size(warps), 16))
    # More warps per region mean fewer regions in flight, so that the cache holds each between its two reads.
    target_warps = next_power_of_2(ceil_div(min(span, positions) * width * element_size, 1024 * warp_kib))
    warps = max(warps, min(target_warps, MAX_WARPS))
    return GroupNormPlan(
        width, span, splits, block_channels, next_power_of_2(region_groups), get_tile_size(warps), warps
    )
