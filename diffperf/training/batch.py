"""A batch inside a step: its random draws, and its split into the parts of gradient accumulation."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from diffperf.data.augment import augment, sample_augment_labels
from diffperf.model_utils import Conditions
from diffperf.model_utils.conditions import map_rows
from diffperf.objectives.base import RandomInputs
from diffperf.training.distributed import DistributedContext
from diffperf.training.settings import TrainerConfig


class Batch(NamedTuple):
    """Whole groups of samples, with everything that has a row for each sample or group."""

    x0: Tensor
    conditions: Conditions
    mask: Tensor | None
    draws: RandomInputs
    dropped: Tensor | None  # The samples whose student gets the unconditional values.

    def split(self, group_size: int, part_count: int) -> list["Batch"]:
        """Return `part_count` batches, whose sizes differ by at most one group."""
        if part_count == 1:
            return [self]
        group_count = len(self.x0) // group_size
        bounds = [index * group_count // part_count * group_size for index in range(part_count + 1)]
        return [self._select_rows(start, stop) for start, stop in pairwise(bounds)]

    def _select_rows(self, start: int, stop: int) -> "Batch":
        select = make_row_selector(start, stop, len(self.x0))
        conditions = map_rows(select, self.conditions, len(self.x0))
        return Batch(
            select(self.x0), conditions, select(self.mask), tuple(map(select, self.draws)), select(self.dropped)
        )


def make_row_selector(start: int, stop: int, row_count: int) -> Callable[[Any], Any]:
    """Return a function that selects these rows, also from None and from values with one entry for each group."""

    def select(value: Any) -> Any:
        return None if value is None else value[start * len(value) // row_count : stop * len(value) // row_count]

    return select


def count_parts(config: TrainerConfig, group_count: int) -> int:
    """Return the number of backward passes that `accumulate` and `micro_batch_size` ask for. None splits a group."""
    part_count = config.accumulate
    if config.micro_batch_size:
        groups_per_part = max(config.micro_batch_size // config.objective.group_size, 1)
        part_count = max(part_count, -(-group_count // groups_per_part))
    return min(part_count, group_count)


def draw_batch(
    config: TrainerConfig, world: DistributedContext, x0: Tensor, conditions: Conditions, mask: Tensor | None
) -> tuple[Batch, Tensor]:
    """Draw the times, the noise and the augmentation. Return the augmented batch, and a seed for dropout.

    Every rank draws for the global batch and keeps its own rows, so the result does not depend on the world size.
    """
    row_count, like, device = len(x0) * world.size, x0, x0.device
    select = make_row_selector(world.rank * len(x0), (world.rank + 1) * len(x0), row_count)
    if world.size > 1:
        like = x0.new_empty_strided((row_count, *x0.shape[1:]), (x0[0].numel(), *x0.stride()[1:]))
    draws, dropout_seed, dropped = (
        config.objective.sample_times_and_noise(like),
        torch.randint(2**62, (), device=device),
        None,
    )
    if world.size > 1:
        draws = tuple(map(select, draws))
    if config.flips:
        flipped = select(torch.rand(row_count, device=device) < 0.5)[:, None, None, None]
        x0 = torch.where(flipped, x0.flip(3), x0)
        mask = None if mask is None else torch.where(flipped, mask.flip(3), mask)
    if config.augment:
        labels = select(sample_augment_labels(row_count, config.augment, device))
        x0, conditions = augment(x0, labels), {**conditions, "augment": labels}
    if config.condition_dropout:
        dropped = select(torch.rand(row_count, device=device) < config.condition_dropout)
    return Batch(x0, conditions, mask, draws, dropped), dropout_seed
