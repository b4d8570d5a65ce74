"""diffusers schedulers: copies whose config describes them fully, and the stock scheduler of a fixed step count."""

import inspect
import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from diffperf.runtime.extras import import_extra

_SCHEDULERS = {
    "chain": "DDIM DDIMInverse DDIMParallel DDPM DDPMParallel DEISMultistep DPMSolverMultistep DPMSolverSDE "
    "DPMSolverMultistepInverse DPMSolverSinglestep EulerAncestralDiscrete EulerDiscrete HeunDiscrete KDPM2Discrete "
    "KDPM2AncestralDiscrete LMSDiscrete PNDM RePaint SASolver UniPCMultistep CogVideoXDDIM CogVideoXDPM",
    "flow": "FlowMatchEulerDiscrete FlowMatchHeunDiscrete",
    "edm": "EDMEuler EDMDPMSolverMultistep",
    "score": "ScoreSdeVe",
}
FAMILIES = {f"{name}Scheduler": family for family, names in _SCHEDULERS.items() for name in names.split()}
_ZERO_SNR_SUBSTITUTE = 2**-24  # What Euler, DPM-Solver and UniPC store in place of a last alphas_cumprod of 0.


def get_stock_class(scheduler: Any) -> Any:
    """Return the supported diffusers class that `scheduler` is an instance of, or raise."""
    name = type(scheduler).__name__
    if isinstance(scheduler, type) or not hasattr(scheduler, "to_json_string"):
        raise TypeError(f'the source must be "edm", "flow" or a diffusers scheduler, not {name}')
    for candidate in type(scheduler).__mro__:
        if candidate.__name__ in FAMILIES:
            return candidate
    raise ValueError(f"cannot convert a model of {name}; give the scheduler that the model was trained with")


def get_family(scheduler: Any) -> str:
    """Return "chain" for a schedule of betas, or "flow", "edm" or "score"."""
    family = FAMILIES[get_stock_class(scheduler).__name__]
    return "flow" if getattr(scheduler.config, "use_flow_sigmas", False) else family


def read_alphas_cumprod(scheduler: Any) -> Tensor:
    """Return the float64 table that `scheduler.step` uses, which ends in 0 for zero terminal SNR."""
    table = torch.as_tensor(scheduler.alphas_cumprod).detach().to("cpu", torch.float64, copy=True)
    if table[-1] == _ZERO_SNR_SUBSTITUTE:
        table[-1] = 0
    return table


def compute_noise_levels(scheduler: Any) -> Tensor:
    """Return σ for each timestep of a chain, where the noisy sample is x0 + σ ε."""
    alphas_cumprod = read_alphas_cumprod(scheduler)
    return ((1 - alphas_cumprod) / alphas_cumprod).sqrt()


def rebuild_scheduler(scheduler: Any, scheduler_class: Any = None, **overrides: Any) -> Any:
    """Return a new stock scheduler that steps as `scheduler` does now, and whose JSON config reproduces it.

    A scheduler's config misses values assigned to `scheduler.config`, `set_shift` and replaced betas.

    Args:
        scheduler: Any supported diffusers scheduler. It is not modified.
        scheduler_class: The class of the result. Defaults to the stock class of `scheduler`.
        **overrides: Config values to replace. A smaller `num_train_timesteps` truncates a chain.
    """
    scheduler_class = scheduler_class or get_stock_class(scheduler)
    parameter_names = inspect.signature(scheduler_class.__init__).parameters.keys() - {"self"}
    # Schedulers read attributes of their config, and an assignment to one does not reach the mapping.
    config = {name: value for name, value in vars(scheduler.config).items() if name in parameter_names}
    if "shift" in config:
        config["shift"] = getattr(scheduler, "shift", config["shift"])
    config = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in config.items()} | overrides
    if get_family(scheduler) != "chain":
        return scheduler_class(**config)

    expected = read_alphas_cumprod(scheduler)[: overrides.get("num_train_timesteps")]
    with suppress(NotImplementedError):  # A beta_schedule that `scheduler_class` does not have.
        if torch.equal(read_alphas_cumprod(rebuilt := scheduler_class(**config)), expected):
            return rebuilt
    betas = 1 - expected / torch.cat([expected.new_ones(1), expected[:-1]])
    config |= {"trained_betas": betas.tolist(), "num_train_timesteps": len(betas), "beta_schedule": "linear"}
    config |= {"rescale_betas_zero_snr": False, "snr_shift_scale": 1.0}
    return scheduler_class(**{name: value for name, value in config.items() if name in parameter_names})


def build_fixed_step_scheduler(scheduler: Any, step_count: int, max_level: float) -> Any:
    """Return the DDIM or Euler scheduler whose `step_count` steps are a converted network's flow maps.

    It has the grid of `scheduler`, and no clipping. A chain whose grid starts above the noise level `max_level`, or
    whose steps do not end where the next ones start, is truncated and spaced evenly from its last timestep.
    """
    diffusers, family = import_extra("diffusers", "diffusers"), get_family(scheduler)
    if family == "flow":
        overrides: dict[str, Any] = {"stochastic_sampling": False}
        if hasattr(scheduler.config, "flow_shift"):
            overrides["shift"] = scheduler.config.flow_shift
        if step_count == 1:  # The only step starts at σ = 1, which cannot be stretched.
            overrides["shift_terminal"] = None
        return rebuild_scheduler(scheduler, diffusers.FlowMatchEulerDiscreteScheduler, **overrides)
    if family != "chain":
        raise ValueError(f"num_inference_steps needs a scheduler with betas or of flow matching, not {family!r} noise")

    levels = compute_noise_levels(scheduler)
    if getattr(scheduler.config, "prediction_type", "epsilon") == "epsilon":  # Pure noise says nothing about x0.
        levels = levels[levels.isfinite()]
    usable_count = int((levels <= max_level).sum())
    if step_count > usable_count:
        raise ValueError(f"num_inference_steps must be at most {usable_count}, the usable timesteps, got {step_count}")
    overrides = {"clip_sample": False, "thresholding": False, "set_alpha_to_one": True}
    ddim = rebuild_scheduler(scheduler, diffusers.DDIMScheduler, **overrides)
    timesteps, stride = _compute_timesteps(ddim, step_count), len(ddim.alphas_cumprod) // step_count
    is_chained = len(timesteps) == step_count and (timesteps.diff() == -stride).all() and timesteps[-1] < stride
    if is_chained and stride - 1 <= timesteps[0] < usable_count:  # One "leading" step would start at timestep 0.
        return ddim
    overrides |= {"timestep_spacing": "trailing", "steps_offset": 1}
    overrides["num_train_timesteps"] = usable_count // step_count * step_count
    return rebuild_scheduler(scheduler, diffusers.DDIMScheduler, **overrides)


def _compute_timesteps(scheduler: Any, step_count: int) -> Tensor:
    scheduler = type(scheduler).from_config(scheduler.config)
    scheduler.set_timesteps(step_count)
    return scheduler.timesteps


def has_dynamic_shift(scheduler: Any) -> bool:
    return scheduler is not None and bool(getattr(scheduler.config, "use_dynamic_shifting", False))


def fix_dynamic_shift(scheduler: Any, token_count: int | None) -> Any:
    """Return `scheduler` with the static shift of `token_count` image tokens, or by default of its largest size."""
    config = scheduler.config
    if not has_dynamic_shift(scheduler):
        return rebuild_scheduler(scheduler)
    token_count = token_count or config.max_image_seq_len
    fraction = (token_count - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
    mu = config.base_shift + fraction * (config.max_shift - config.base_shift)
    shift = math.exp(mu) if config.time_shift_type == "exponential" else mu
    return rebuild_scheduler(scheduler, use_dynamic_shifting=False, shift=shift)


def compute_grid_levels(scheduler: Any, step_count: int, *, uniform_sigmas: bool) -> Tensor:
    """Return the `step_count` + 1 descending float64 noise levels of a fixed-step scheduler. The first may be inf.

    `uniform_sigmas` is for pipelines that, like Flux's, give `set_timesteps` their own evenly spaced sigmas.
    """
    if get_family(scheduler) == "chain":
        levels = compute_noise_levels(scheduler)[_compute_timesteps(scheduler, step_count)]
        return torch.cat([levels, levels.new_zeros(1)])
    scheduler = rebuild_scheduler(scheduler)
    scheduler.set_timesteps(step_count, sigmas=np.linspace(1, 1 / step_count, step_count) if uniform_sigmas else None)
    sigmas = scheduler.sigmas.double().clamp(max=1)
    return sigmas / (1 - sigmas)
