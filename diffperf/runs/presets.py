"""The published recipes, by the names of their flags, and the defaults of diffperf 0.1, on which they are stated."""

import math
from typing import Any

from diffperf.data.dataset import DataSummary
from diffperf.data.latents import IMM_VAE

Flags = dict[str, Any]

VERSION_1_DEFAULTS: Flags = (
    {"steps": 1700, "sigma-data": 0.5, "held-out": 0, "channels": 16, "multipliers": (1, 2), "precision": "fp32"}
    | {"batch-size": 128, "optimizer": "adam", "lr": 2e-3, "warmup-steps": 0, "target-decay": 0.999}
    | {"imm.k": 10, "imm.a": 1, "imm.b": 4, "imm.second-time": "identity", "imm.time-scale": 1000.0}
)

_CIFAR10 = DataSummary(50_000, (3, 32, 32), "", classes=10)
_IMAGENET_LATENTS = DataSummary(1_281_167, (4, 32, 32), "", classes=1000, latent=True)
_LONG_RUN = VERSION_1_DEFAULTS | {"log-every": 100, "checkpoint-every": 5000}
_DDPMPP = _LONG_RUN | {"channels": 128, "multipliers": (2, 2, 2), "blocks": 4, "dropout": 0.13, "augment": 0.12}
_FEW_STEP_CIFAR10 = _DDPMPP | {"dropout": 0.2, "flips": True, "precision": "tf32", "ema-ramp": None}


def get_preset_data(name: str) -> DataSummary:
    return _IMAGENET_LATENTS if name == "imm-imagenet256" else _CIFAR10


def build_presets(batch_size: int = 0) -> dict[str, Flags]:
    """EDM and TD state their schedules in images, so their steps follow `batch_size`, unless that is 0."""
    return {
        "imm-cifar10": _FEW_STEP_CIFAR10
        | {"steps": 1_000_000, "batch-size": 4096, "optimizer": "radam", "lr": 1e-4, "imm.k": 15},
        "imm-imagenet256": _LONG_RUN
        | {"network": "dit-xl", "precision": "fp16", "labels": True, "label-dropout": 0.1, "latents": "imm"}
        | {"vae": IMM_VAE, "steps": 10_000_000, "batch-size": 4096, "optimizer": "adamw", "lr": 1e-4, "ema-ramp": None}
        | {"imm.k": 12, "imm.t-min": 0.0, "imm.second-time": "stride"}
        | {"imm.parameterization": "euler_fm", "imm.a": 2},
        "edm-cifar10": _build_edm_recipe(batch_size or 512, ramp_images=10e6) | {"objective": "edm", "lr": 1e-3},
        "td-cifar10": _build_edm_recipe(batch_size or 512),
        # That code averages over a sample's values, and divides once more by a GPU's 128 samples.
        "td-cifar10-released": _build_edm_recipe(batch_size or 512, ramp_images=10e6)
        | {"labels": True, "td.span": 3, "td.stride": 0.2, "td.weighting": "student", "adam-eps": 128 * 1e-8},
        "td-cifar10-small": _build_edm_recipe(batch_size or 256, images=120e6)
        | {"channels": 64, "multipliers": (1, 2, 2), "blocks": 2, "dropout": 0.1},
        "meanflow-cifar10": _FEW_STEP_CIFAR10
        | {"objective": "meanflow", "steps": 800_000, "batch-size": 1024, "lr": 6e-4, "warmup-steps": 10_000},
    }


def _build_edm_recipe(batch_size: int, *, images: float = 200e6, ramp_images: float = 0) -> Flags:
    return _DDPMPP | {
        "objective": "td",
        "lr": 2e-4,
        "batch-size": batch_size,
        "steps": math.ceil(images / batch_size),
        "warmup-steps": round(ramp_images / batch_size),
        "ema-decay": 0.5 ** (batch_size / 0.5e6),
        "adam-eps": 1e-8 / math.prod(_CIFAR10.shape),  # Released EDM sums over a sample's values, and we average.
    }
