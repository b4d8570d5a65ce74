"""The flags of diffperf.train, which override a config file, a stored run, a preset and the defaults."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import tyro

from diffperf.commands.config_file import read_config_file
from diffperf.runs.build import NETWORK_FLAGS, build_objective
from diffperf.runs.config import DEFAULTS, Config, apply_flags, config_to_flags, get_flag_name, get_relevant_flags
from diffperf.runs.converted import inherit_from_source
from diffperf.runs.factories import Factories, import_factory, is_factory
from diffperf.runs.presets import Flags, build_presets
from diffperf.runs.resolve import resolve_config
from diffperf.runs.resume import defines_new_run
from diffperf.runs.run_directory import RunDirectory
from diffperf.runs.stated import UNLIMITED_STEPS, configure_resume, override_flags, record_stated_flags
from diffperf.runtime.files import expand_path
from diffperf.runtime.precision import HALF_TYPES

_FILE_DATA_FLAGS = ("data-axes", "data-split", "skip-other-files", "latents", "vae")
_PATH_FLAGS = ("out", "data", "init-from", "vae")


def parse_flags(arguments: Sequence[str]) -> tuple[Config, Factories]:
    """Return the resolved settings, and the factories that `arguments` themselves name."""
    typed = _parse_typed_flags(arguments)
    file = typed.get("config")
    from_file = {} if file is None else read_config_file(file)
    given = override_flags(from_file, typed)
    for flag in ("network", "data"):
        if flag not in typed and is_factory(name := from_file.get(flag)) and not Path(str(name)).exists():
            raise ValueError(
                f"--config {file} names the factory {name}, but a file never makes code run; add --{flag} {name}"
            )
    if given.get("out") == "":
        raise ValueError("--out is empty")
    given |= {flag: str(expand_path(given[flag])) for flag in _PATH_FLAGS if (given.get(flag) or "").startswith("~")}
    config = apply_flags(Config(), given)
    if config.resume and config.out is None:
        raise ValueError("--resume needs --out, the directory of the run to continue")
    if config.resume and config.out is not None and not (run := RunDirectory(Path(config.out))).is_unused:
        config, stated = configure_resume(run.read_stored_run(), given, run.read_checkpoint_step())
    else:
        config, stated = _configure_new_run(config, given), given
    config = record_stated_flags(resolve_config(config), stated)
    for flag, reason in _find_ineffective_flags(config, given):
        warnings.warn(f"--{flag} has no effect {reason}", stacklevel=2)
    update = config.update
    if update.lr_schedule != "constant" and not update.final_lr_ratio and (update.decay_steps or 0) < config.steps:
        raise ValueError(
            f"the learning rate would be 0 after step {update.decay_steps:,}; raise --decay-steps or --final-lr-ratio"
        )
    data = typed.get("data") if is_factory(config.data) else None  # A file's name can have the same form.
    return config, Factories(import_factory("--network", typed.get("network")), import_factory("--data", data))


def _parse_typed_flags(arguments: Sequence[str]) -> Flags:
    """Return the flags that `arguments` give, including those with their default value."""
    values = config_to_flags(tyro.cli(Config, args=arguments, prog="python -m diffperf.train"))
    names = {
        get_flag_name(word[2:].partition("=")[0]).removeprefix("no-") for word in arguments if word.startswith("--")
    }
    return {flag: value for flag, value in values.items() if flag in names or value != DEFAULTS[flag]}


def _configure_new_run(config: Config, given: Flags) -> Config:
    if config.resume and not defines_new_run(given):
        raise ValueError(f"{config.out} has no config.json to resume from; give the flags of the run to start it")
    if config.preset is not None:
        recipe = build_presets(max(given.get("batch-size", 0), 0))[config.preset]
        if build_objective(apply_flags(Config(), recipe | given)).has_tangent:
            recipe = recipe | {"imm.second-time": "stride", "imm.time-scale": 1.0}
        elif (recipe | given).get("precision") in HALF_TYPES:
            recipe = recipe | {"imm.second-time": "stride"}
        config = apply_flags(Config(), override_flags(recipe, given))
    if config.minutes and "steps" not in given:
        config = replace(config, steps=UNLIMITED_STEPS)
    if config.init_from:
        config = inherit_from_source(config, given)
    return replace(config, latents_inherited=config.latents is not None and "latents" not in given)


def _find_ineffective_flags(config: Config, given: Collection[str]) -> Iterator[tuple[str, str]]:
    objective, network = build_objective(config), config.model.network
    network_flags = {flag for flags in NETWORK_FLAGS.values() for flag in flags} - {"augment"}
    built_in_flags = {*network_flags, "network"} - {"activation-checkpointing"}
    unused = [*DEFAULTS.keys() - get_relevant_flags(config).keys()]
    unused += ["target-precision"] * (not objective.has_target) + ["target-decay"] * (not objective.target_average)
    overruled = [get_flag_name(name, objective.group) for name in objective.list_unused_settings()]
    flags_by_reason = {
        f"on --objective {config.objective}": unused,
        "with the objective's other settings": overruled,
        f"on --network {network}": network_flags.difference(NETWORK_FLAGS.get(network, ())),
        "on a diffusers model": built_in_flags if config.converted in ("diffusers", "pipeline") else (),
        f"on --data {config.data}": _FILE_DATA_FLAGS if is_factory(config.data) else (),
        "without --eval.every": [flag for flag in given if flag.startswith("eval.") and not config.eval.every],
        "when it is empty": ["vae"] * (config.vae == ""),
        f"on --optimizer {config.update.optimizer}": ["momentum"] * (config.update.optimizer not in ("muon", None)),
        "without --resume": ["accept-changed-data"] * (not config.resume),
    }
    return ((flag, reason) for reason, flags in flags_by_reason.items() for flag in given if flag in flags)
