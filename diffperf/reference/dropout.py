"""The seeded dropout mask. csrc/cpu/dropout.h and kernels/src/dropout.py compute the same bits.

Each (sample, channel) gets a random odd factor and a random offset, and each position a random key. An
element is kept when the low 32 bits of factor · key + offset reach the threshold. That is one multiply-add
per element in either memory layout, and the strong hash runs only once per row or column.
"""

import torch
from torch import Tensor

LOW_32 = 0xFFFFFFFF


def compute_drop_threshold(dropout: float) -> int:
    return min(int(dropout * 2**32), LOW_32)


def compute_keep_scale(dropout: float) -> float:
    return 1 / (1 - dropout) if dropout < 1 else 0.0


def _mix(word: Tensor) -> Tensor:
    """A bijective 32-bit hash. Both multipliers are below 2³¹, so int64 never overflows."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & LOW_32
    word = ((word ^ (word >> 15)) * 0x735A2D97) & LOW_32
    return word ^ (word >> 15)


def _hash_index(seed: Tensor, stream: int, index: Tensor) -> Tensor:
    key = _mix(_mix((seed & LOW_32) ^ stream) ^ ((seed >> 32) & LOW_32))
    return _mix(_mix((index & LOW_32) ^ key) ^ _mix(key ^ LOW_32))


def make_keep_mask(seed: Tensor, rows: int, positions: int, dropout: float) -> Tensor:
    """Return the (rows, positions) boolean mask of the elements that dropout keeps."""
    seed = seed.reshape(())
    row = torch.arange(rows, device=seed.device)[:, None]
    factor = _hash_index(seed, 0x243F6A88, row) | 1
    offset = _hash_index(seed, 0x13198A2E, row)
    key = _hash_index(seed, 0x299F31D0, torch.arange(positions, device=seed.device)) >> 1
    return ((factor * key + offset) & LOW_32) >= compute_drop_threshold(dropout)
