"""The random numbers of a step: its seed, and how two passes get the same dropout masks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Generator


def derive_step_seed(seed: int, *numbers: int) -> int:
    """Derive a seed from the run's seed and the step number, so that a checkpoint needs no generator state."""
    return int(np.random.SeedSequence(seed, spawn_key=numbers).generate_state(1, np.uint64)[0])


def get_default_generators(device: torch.device) -> list[Generator]:
    """Return the generators that a network on `device` may use, with the device's own last."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


@contextmanager
def preserve_rng_state(generators: Sequence[Generator], seed: int | None = None) -> Iterator[None]:
    """Restore the generators' states after the block, which starts from `seed` if one is given."""
    states = [generator.get_state() for generator in generators]
    try:
        if seed is not None:
            for generator in generators:
                generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def use_generator_state(generator: Generator, other: Generator) -> Iterator[None]:
    """Let a CUDA generator use the state of `other`. A CUDA graph allows this, and forbids rewinding."""
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(other)
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)
