"""The counter-based generator of the dropout mask, as defined in diffperf/reference/dropout.py."""

import triton
import triton.language as tl


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)


@triton.jit
def _hash_index(seed: tl.tensor, STREAM: tl.constexpr, index: tl.tensor) -> tl.tensor:
    key = _mix(_mix(seed.to(tl.uint32) ^ STREAM) ^ (seed >> 32).to(tl.uint32))
    return _mix(_mix(index.to(tl.uint32) ^ key) ^ _mix(key ^ 0xFFFFFFFF))


@triton.jit
def hash_rows(seed: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the random factor and offset of each (sample, channel) row."""
    return _hash_index(seed, 0x243F6A88, row) | 1, _hash_index(seed, 0x13198A2E, row)


@triton.jit
def is_kept(
    seed: tl.tensor, factor: tl.tensor, offset: tl.tensor, position: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    return factor * (_hash_index(seed, 0x299F31D0, position) >> 1) + offset >= threshold.to(tl.uint32)
