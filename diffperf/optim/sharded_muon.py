"""Muon's step on DTensors. The momentum is sharded like the weights, and one rank orthogonalises each matrix."""

import math
from itertools import batched
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from diffperf.reference.muon import UPDATE_RMS, orthogonalize_by_gram
from diffperf.runtime.dtensors import get_local_tensors, get_row_counts, get_shard_axis
from diffperf.runtime.precision import set_matmul_precision

_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


def step_sharded_weights(
    weights: list[Any],
    momenta: list[Any],
    *,
    lr: Tensor,
    momentum: float,
    weight_decay: float,
    divisor: Tensor | None,
    finite: Tensor | None,
) -> None:
    """Update DTensors of one mesh and placement, which all have a gradient. Collective: call on every rank.

    The gradients are divided by `divisor`, and nothing changes unless `finite`. The matrices are processed in rounds of
    one for each rank, ordered by size, so a rank holds one whole matrix at a time and the ranks have similar work.
    """
    for weight in weights:
        if weight.dtype != torch.float32:
            raise TypeError(f"Muon takes float32 tensors, not {weight.dtype}; for 16 bits, use autocast")
    group = weights[0].device_mesh.get_group(get_shard_axis(weights[0]))
    gain = 1 - momentum if divisor is None else (1 - momentum) / divisor
    pairs = sorted(zip(weights, momenta, strict=True), key=lambda pair: pair[0].numel())
    with set_matmul_precision("fp32"), torch.autocast(lr.device.type, enabled=False):
        for round_pairs in batched(pairs, group.size()):
            directions = []
            for weight, buffer in round_pairs:
                gradient, old = get_local_tensors([weight.grad, buffer])
                gradient = gradient * gain
                new = F.hardshrink(gradient.add(old, alpha=momentum), _SMALLEST_NORMAL)
                old.copy_(new if finite is None else new.where(finite, old))
                directions.append(gradient.add_(new, alpha=momentum))
            round_weights = [weight for weight, _ in round_pairs]
            updates = _orthogonalize_shards(directions, [weight.shape for weight in round_weights], group)
            for shard, update in zip(get_local_tensors(round_weights), updates, strict=True):
                change = update.view(shard.shape).add_(shard, alpha=weight_decay).mul_(lr)
                shard.sub_(change if finite is None else change.where(finite, 0.0))


def _orthogonalize_shards(shards: list[Tensor], shapes: list[torch.Size], group: Any) -> tuple[Tensor, ...]:
    """Send all shards of matrix i to rank i, and return our flat shard of each orthogonalised, scaled matrix."""
    rank, size = group.rank(), group.size()
    sent_sizes = [shard.numel() for shard in shards] + [0] * (size - len(shards))
    row_count, column_count = (shapes[rank][0], shapes[rank][1:].numel()) if rank < len(shapes) else (0, 0)
    received_sizes = [count * column_count for count in get_row_counts(row_count, size)]
    buffer = torch.cat([shard.flatten() for shard in shards])
    matrix = buffer.new_empty(row_count, column_count)
    dist.all_to_all_single(matrix.view(-1), buffer, received_sizes, sent_sizes, group)
    if row_count:
        wide = matrix if row_count <= column_count else matrix.T
        torch.mul(orthogonalize_by_gram(wide[None])[0], UPDATE_RMS * math.sqrt(wide.shape[1]), out=wide)
    dist.all_to_all_single(buffer, matrix.view(-1), sent_sizes, received_sizes, group)
    return buffer.split(sent_sizes[: len(shards)])
