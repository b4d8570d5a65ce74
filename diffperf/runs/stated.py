"""What the user stated for a stored run, and what follows from that under --config and --resume.

A run stores its resolved settings, which give its weights their meaning, and separately the flags that were stated.
--config carries over only the stated flags. --resume keeps the resolved settings, except for a default whose inputs
have changed.
"""

import warnings
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from diffperf.data.dataset import DataSummary
from diffperf.runs.build import build_network
from diffperf.runs.config import DEFAULTS, Config, apply_flags, config_to_flags, get_flag_name, get_relevant_flags
from diffperf.runs.factories import is_factory
from diffperf.runs.presets import Flags, build_presets
from diffperf.runs.resolve import fit_to_data, resolve_config, resolve_for_network
from diffperf.runs.run_directory import NOT_STORED, StoredRun

UNLIMITED_STEPS = 10**9  # Until --minutes has estimated the last step.
# The Trainer resolves these for the device at hand, and only then may it leave fp16 or give up a CUDA graph.
_DEVICE_FLAGS = ("precision", "target-precision", "cuda-graphs")
_NO_SCHEDULE: Flags = {"decay-steps": None, "final-lr-ratio": 0.0}


def record_stated_flags(config: Config, stated: Flags) -> Config:
    """Return the resolved `config` with `stated` attached. Its paths are stored as absolute paths."""
    paths = {"data": config.data, "init-from": config.init_from, "vae": config.vae}
    omitted = set(map(get_flag_name, NOT_STORED))
    return replace(config, stated={flag: paths.get(flag, x) for flag, x in stated.items() if flag not in omitted})


def get_stated_flags(run: StoredRun) -> Flags:
    """Return the flags that were stated for `run`. Before version 3 they were not recorded, and are inferred."""
    return _infer_stated_flags(run.config, run.data) if run.config.stated is None else run.config.stated


def override_flags(base: Flags, given: Flags) -> Flags:
    """Return `base | given`, without the settings of a learning-rate schedule that `given` turns off."""
    omitted = _NO_SCHEDULE if given.get("lr-schedule") == "constant" else ()
    return {flag: value for flag, value in base.items() if flag not in omitted} | given


def configure_resume(run: StoredRun, given: Flags, checkpoint_step: int) -> tuple[Config, Flags]:
    """Return the unresolved settings with which `run` continues under the flags `given`, and all stated flags."""
    stored, stated, resets = config_to_flags(run.config), dict(get_stated_flags(run)), Flags()
    if "steps" in given or "minutes" in given:
        # A new limit replaces the old ones, except for a stated number of steps that has not been reached.
        stated.pop("minutes", None)
        if stated.get("steps", 0) <= checkpoint_step:
            stated.pop("steps", None)
        resets |= {"minutes": None, "steps": stated.get("steps", UNLIMITED_STEPS)}
    stated = override_flags(stated, given)

    derived = list(_DEVICE_FLAGS)
    if any(given.get(flag, stored[flag]) != stored[flag] for flag in ("precision", "target-precision")):
        derived.append("imm.min-gap")
    if stored["decay-steps"] == stored["steps"] and not given.get("final-lr-ratio", stored["final-lr-ratio"]):
        derived.append("decay-steps")
    preset = _get_preset_flags(run.config)
    resets |= {flag: stated.get(flag, preset.get(flag, DEFAULTS[flag])) for flag in derived}
    if given.get("lr-schedule") == "constant":
        resets |= _NO_SCHEDULE
    config = apply_flags(run.config, resets | given)
    if config.steps == UNLIMITED_STEPS and not config.minutes:
        raise ValueError(f"{config.out} has not recorded its time limit; give --minutes or --steps")
    return config, stated


def _get_preset_flags(config: Config) -> Flags:
    return build_presets(config.batch_size)[config.preset] if config.preset else {}


def _infer_stated_flags(config: Config, data: DataSummary) -> Flags:
    """A value counts as stated unless the preset or today's default gives the same."""
    defaults = DEFAULTS | _get_preset_flags(config)
    stated = {flag: x for flag, x in get_relevant_flags(config).items() if x != defaults[flag] and flag != "converted"}
    network = None
    if not config.converted and not is_factory(config.model.network):
        with torch.device("meta"):
            network = build_network(config, data)
    derivable = [
        flag for flag in stated if defaults[flag] in (None, "auto") and flag not in ("precision", "cuda-graphs")
    ]
    for flag in derivable:
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # The others may need this flag.
            if _derive_flags(apply_flags(config, {flag: defaults[flag]}), data, network)[flag] == stated[flag]:
                del stated[flag]
    return stated


def _derive_flags(config: Config, data: DataSummary, network: nn.Module | None) -> Flags:
    config = fit_to_data(resolve_config(config), data)
    resolved = resolve_for_network(config, network or nn.Module(), torch.device("cpu"))
    return config_to_flags(resolved if network else replace(resolved, update=config.update))
