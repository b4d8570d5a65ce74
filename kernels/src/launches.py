"""Triton launch configurations, which affect only speed. `python -m benchmarks.tune --write` rewrites the numbers.

Launchers read their entry at each call, so that the tuner can change it. Each entry stays on one line.
"""

from typing import TypedDict


class LaunchConfig(TypedDict):
    warps: int


class BlockConfig(LaunchConfig):
    block: int  # maximum columns per program and step


class MmdSumsConfig(LaunchConfig):
    per_thread: int  # adjacent float32 columns per thread


class LargeSetsConfig(LaunchConfig):
    stages: int  # pipeline depth, in tiles
    splits: int  # maximum programs per (tile, set) pair


class GroupNormConfig(LaunchConfig):
    per_thread: int  # tile elements per thread
    row_bytes: int  # minimum contiguous bytes that a program reads in channels-last
    warp_kib: int  # KiB of x per warp above which a program gets more warps


class LayerNormConfig(LaunchConfig):
    tokens: int  # per block; `tokens` and `warps` are scaled from 1,024 channels


class LayerNormBackwardConfig(LayerNormConfig):
    jobs: int  # programs per multiprocessor, each of which writes partial sums


class AttentionConfig(LaunchConfig):
    queries: int  # per block
    keys: int  # per block; halved in float32
    stages: int  # pipeline depth
    key_bytes: int  # per token and step
    value_bytes: int


LaunchTable = TypedDict(
    "LaunchTable",
    {
        "rows.map": BlockConfig,
        "rows.loss": BlockConfig,
        "mmd.sums": MmdSumsConfig,
        "mmd.finish": LaunchConfig,
        "mmd.backward": BlockConfig,
        "sets.float32": LargeSetsConfig,
        "sets.float64": LargeSetsConfig,
        "group_norm.forward": GroupNormConfig,
        "group_norm.backward": GroupNormConfig,
        "group_norm.tangent": GroupNormConfig,
        "layer_norm.forward": LayerNormConfig,
        "layer_norm.backward": LayerNormBackwardConfig,
        "layer_norm.tangent": LayerNormConfig,
        "attention.tangent": AttentionConfig,
    },
)

LAUNCHES: LaunchTable = {
    "rows.map": {"warps": 4, "block": 1024},
    "rows.loss": {"warps": 4, "block": 1024},
    "mmd.sums": {"warps": 4, "per_thread": 4},
    "mmd.finish": {"warps": 2},
    "mmd.backward": {"warps": 4, "block": 512},
    "sets.float32": {"warps": 4, "stages": 2, "splits": 4},
    "sets.float64": {"warps": 4, "stages": 1, "splits": 1},
    "group_norm.forward": {"warps": 4, "per_thread": 16, "row_bytes": 128, "warp_kib": 8},
    "group_norm.backward": {"warps": 4, "per_thread": 8, "row_bytes": 128, "warp_kib": 8},
    "group_norm.tangent": {"warps": 4, "per_thread": 8, "row_bytes": 128, "warp_kib": 8},
    "layer_norm.forward": {"warps": 2, "tokens": 2},
    "layer_norm.backward": {"warps": 2, "tokens": 2, "jobs": 4},
    "layer_norm.tangent": {"warps": 2, "tokens": 1},
    "attention.tangent": {"warps": 4, "queries": 64, "keys": 32, "stages": 2, "key_bytes": 256, "value_bytes": 256},
}
