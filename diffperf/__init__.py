"""Fused kernels for few-step diffusion training. The drop-in ops are in `diffperf.ops`."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"
__all__ = ["Shared", "Trainer", "__version__", "convert", "jvp", "load", "mmd_test", "patch"]

# Not in __all__, where a star import would let our `nn` hide torch's.
_PUBLIC_MODULES = ("compat", "networks", "nn", "objectives", "ops", "optim", "pipelines", "samplers")
_HOMES = {
    "Shared": "model_utils.conditions",
    "Trainer": "training.trainer",
    "convert": "conversion",
    "jvp": "forward_ad",
    "load": "exporting.loading",
    "mmd_test": "ops.two_sample",
    "patch": "patching",
}

if TYPE_CHECKING:
    from diffperf import compat, networks, nn, objectives, ops, optim, pipelines, samplers  # noqa: F401
    from diffperf.conversion import convert
    from diffperf.exporting.loading import load
    from diffperf.forward_ad import jvp
    from diffperf.model_utils.conditions import Shared
    from diffperf.ops.two_sample import mmd_test
    from diffperf.patching import patch
    from diffperf.training.trainer import Trainer
else:

    def __getattr__(name: str) -> object:
        """Import on first use, because all of these load torch."""
        if name in _HOMES:
            return getattr(importlib.import_module(f"diffperf.{_HOMES[name]}"), name)
        if name in _PUBLIC_MODULES:
            return importlib.import_module(f"diffperf.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
