"""Inductive Moment Matching (Zhou, Ermon and Song, 2025), and its special cases: consistency training and GMMN."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from diffperf import ops
from diffperf.networks.embeddings import SecondTime
from diffperf.objectives.base import Inputs, Network, Objective, RandomInputs
from diffperf.objectives.flow_map_form import FlowMapForm
from diffperf.objectives.imm_times import Mapping, compute_target_time, draw_imm_times, sample_grid_times
from diffperf.reference.schedules import (
    T_MAX,
    Parameterization,
    Schedule,
    compute_alpha_sigma,
    convert_eta_to_time,
    reshape_per_sample,
)
from diffperf.runtime.settings import NonNegative, Positive, SettingError, between
from diffperf.samplers import pushforward, restart
from diffperf.samplers.flow_map import check_time_grid

Kernel = Literal["laplace", "rbf", "energy", "quadratic", "pseudo_huber", "imq"]

# The pseudo-Huber constant of improved consistency training, as a multiple of √D.
HUBER_C = 0.00054
# With the paper's 1000, the initial output oscillates in t, which slows training.
TIME_SCALE = 10.0
# The gap and time weight of version 0.1. Consistency and GMMN keep them, as IMM's were not measured for those.
VERSION_1_DEFAULTS: dict[str, Any] = {"k": 10, "a": 1, "b": 4}
# The loss is the difference of two passes, which must exceed their rounding error.
MIN_GAPS = {"fp16": 1e-4, "bf16": 1 / 16}


@dataclass(frozen=True, kw_only=True)
class IMMSettings:
    """Settings of --objective imm, consistency and gmmn."""

    particles: Positive[int | None] = None
    """Samples in a group, M. Defaults to 4 for imm, 1 for consistency, and up to 32 for gmmn."""
    target: Literal["pass", "tangent"] = "pass"
    """The source of the target's output: a second pass at r, or the student's JVP with respect to t."""
    k: Annotated[float | None, between(0, 40)] = None
    """The target starts 2^-k of the mapping's range below the student. Defaults to 12; 10 for consistency."""
    t_min: Annotated[float, between(0, 0.5)] = 0.006
    """The time at which sampling ends."""
    t_max: float | None = None
    """The time at which sampling starts. Defaults to 0.994, or 0.996 for cosine, or a pretrained model's last."""
    min_gap: NonNegative[float | None] = None
    """The minimum of t − r. For two passes it defaults to 1e-4 in fp16 and 1/16 in bf16, else to 0."""
    second_time: SecondTime | None = None
    """The network's second time, s or t − s. Defaults to stride, which is t − s."""
    time_scale: Positive[float | None] = None
    """Multiplies the times before the network embeds them. Defaults to 1 for the target tangent, else 10."""
    schedule: Schedule = "fm"
    """The noise schedule: linear (flow matching) or cosine."""
    parameterization: Parameterization = "simple_edm"
    """The parameterisation of the flow map by the network's output."""
    mapping: Mapping = "eta"
    """The coordinate in which r is a fixed amount below t: η = σ/α, t, the log-SNR or 1/η."""
    kernel: Kernel | None = None
    """The MMD's kernel. Defaults to pseudo_huber for consistency, else laplace."""
    bandwidth: Positive[float] = 1.0
    """Divides the kernel's scale."""
    c: Positive[float | None] = None
    """The constant of pseudo_huber. Defaults to 0.00054 √D."""
    a: NonNegative[float | None] = None
    """The power of α in the time weight. Defaults to 2; 1 for consistency."""
    b: Annotated[float | None, between(-40, 40)] = None
    """The log-SNR above which the time weight decays. Defaults to 2; 4 for consistency."""


@dataclass(frozen=True, kw_only=True)
class IMM(IMMSettings, Objective):
    """Inductive Moment Matching (arxiv.org/abs/2503.07565): an MMD between the flow maps to s from t and from r.

    The network is called as `network(scaled x, t, s)`. The samplers are pushforward (the default) and restart.

    Example:
        >>> network = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1, second_time="stride", time_scale=1)
        >>> diffperf.objectives.IMM()(network, 0.5 * torch.randn(4, 1, 4, 4)).backward()
    """

    settings_class = IMMSettings
    group = "imm"
    prediction = "jump"
    predicts_with = ("second_time", "schedule", "parameterization", "time_scale")
    samplers: ClassVar = {"pushforward": ("grid",), "restart": ("grid",)}
    default_sampler = "pushforward"
    time_count = 3
    converts = takes_time_grid = True
    defaults: ClassVar[dict[str, Any]] = {"particles": 4, "kernel": "laplace", "k": 12, "a": 2, "b": 2}

    time_grid: tuple[float, ...] | None = None
    """Descending times t_N > ... > t_0 of a fixed number of steps. They replace `t_max` and `t_min`."""
    initial_std: Positive[float | None] = None
    """With `time_grid`, the standard deviation of x at t_N, as a multiple of `sigma_data`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time_grid is not None:
            if not self.takes_time_grid:
                raise SettingError(f"a fixed number of steps (`time_grid`) needs IMM, not {type(self).__name__}")
            object.__setattr__(self, "time_grid", check_time_grid(self.time_grid))
        elif not self.t_min < self.last_time < 1:
            raise SettingError(f"`t_max` must be above `t_min` and below 1, not {self.t_max}", self.group)
        if self.parameterization == "euler_fm" and self.schedule != "fm":
            raise SettingError("`parameterization` euler_fm needs `schedule` fm", self.group)
        if self.mapping in ("lambda", "inverse_eta") and self.t_min == 0:
            raise SettingError(f"`mapping` {self.mapping} needs `t_min` above 0, such as 0.005", self.group)

    def with_defaults(self, *, precisions: Collection[str] = (), batch_size: int | None = None) -> Self:
        default_gap = 0.0 if self.has_tangent else max((MIN_GAPS.get(name, 0.0) for name in precisions), default=0.0)
        min_gap = default_gap if self.min_gap is None else self.min_gap
        defaults = {name: self._get_setting(name) for name in self.defaults}
        return replace(self, **defaults, **self.get_network_options(), min_gap=min_gap)

    def migrate_defaults(self, saved: dict[str, Any]) -> Self:
        return replace(
            self,
            **{name: (VERSION_1_DEFAULTS | saved)[name] for name in VERSION_1_DEFAULTS if getattr(self, name) is None},
        )

    def _get_setting(self, name: str) -> Any:
        value = getattr(self, name)
        return self.defaults[name] if value is None else value

    def list_unused_settings(self) -> list[str]:
        return ["c"] if self.c is not None and self._get_setting("kernel") != "pseudo_huber" else []

    def get_sampler_options(self) -> dict[str, Any]:
        names = "schedule", "parameterization", "t_min", "t_max"
        grid = {"time_grid": self.time_grid, "initial_std": self.initial_std} if self.time_grid else {}
        return super().get_sampler_options() | {name: getattr(self, name) for name in names} | grid

    def get_network_options(self) -> dict[str, Any]:
        time_scale = self.time_scale or (1.0 if self.has_tangent else TIME_SCALE)
        return {"second_time": self.second_time or "stride", "time_scale": time_scale}

    @property
    def has_target(self) -> bool:
        return self.target == "pass"

    @property
    def has_tangent(self) -> bool:
        return self.target == "tangent"

    @property
    def group_size(self) -> int:
        return self.particles or self.defaults["particles"]

    @property
    def default_steps(self) -> int:
        return len(self.time_grid) - 1 if self.time_grid else 2

    @property
    def last_time(self) -> float:
        if self.time_grid:
            return self.time_grid[0]
        return T_MAX[self.schedule] if self.t_max is None else self.t_max

    def sample_times(self, groups: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        options: dict[str, Any] = {"schedule": self.schedule, "mapping": self.mapping, "device": device}
        options |= {"k": self._get_setting("k"), "min_gap": self.min_gap or 0.0}
        if self.time_grid:
            return sample_grid_times(groups, self.time_grid, **options)
        return draw_imm_times(groups, t_min=self.t_min, t_max=self.t_max, **options)

    def sample_times_and_noise(self, like: Tensor) -> RandomInputs:
        groups, remainder = divmod(len(like), self.group_size)
        if remainder:
            raise ValueError(f"the batch of {len(like)} is not a multiple of the {self.group_size} particles")
        return *self.sample_times(groups, like.device), torch.empty_like(like).normal_(std=self.data_std)

    def round_times(self, random_inputs: RandomInputs, dtype: torch.dtype) -> RandomInputs:
        """Round the times to `dtype`, keeping r below t, so that the loss uses those that the network receives."""
        t, r, s = (time.to(dtype) for time in random_inputs[:3])
        r = torch.minimum(r, torch.nextafter(t, torch.zeros_like(t)))
        return t.double(), r.double(), torch.minimum(s, r).double(), *random_inputs[3:]

    def make_inputs(self, x0: Tensor, random_inputs: RandomInputs, backend: str) -> Inputs:
        t, r, s, noise = random_inputs

        def make_network_inputs(start: Tensor) -> tuple[Tensor, ...]:
            start, end = start.repeat_interleave(self.group_size), s.repeat_interleave(self.group_size)
            alpha, sigma = compute_alpha_sigma(start, self.schedule)
            input_std = self.data_std * torch.hypot(alpha, sigma)
            x = torch.addcmul(
                x0 * reshape_per_sample(alpha / input_std, x0), noise, reshape_per_sample(sigma / input_std, x0)
            )
            return x, start, end

        student, target = make_network_inputs(t), None
        if self.has_target:
            target = make_network_inputs(r)
        elif self.has_tangent:
            target = (self._compute_input_velocity(x0, noise, student[1]),)
        return Inputs(student, target, (x0, noise, t, r, s))

    def _compute_input_velocity(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """Return dx/dt of the scaled input (x0 cos φ + noise sin φ) / sigma_data, where tan φ = σ/α."""
        alpha, sigma = compute_alpha_sigma(t, self.schedule)
        angular_velocity = (1 if self.schedule == "fm" else math.pi / 2) / (alpha**2 + sigma**2)  # dφ/dt
        gain = angular_velocity / (self.data_std * torch.hypot(alpha, sigma))
        return torch.addcmul(x0 * reshape_per_sample(-sigma * gain, x0), noise, reshape_per_sample(alpha * gain, x0))

    def loss(self, f: Tensor, f_target: Tensor | None, inputs: tuple[Tensor, ...], backend: str) -> Tensor:
        return ops.imm_loss(
            f,
            inputs[0] if f_target is None else f_target,  # Without a target pass r = s, where that has no effect.
            *inputs,
            schedule=self.schedule,
            parameterization=self.parameterization,
            sigma_data=self.data_std,
            a=self._get_setting("a"),
            b=self._get_setting("b"),
            kernel=self._get_setting("kernel"),
            bandwidth=self.bandwidth,
            c=self.c or HUBER_C * math.sqrt(math.prod(f.shape[1:])),
            tangent=self.has_tangent,
            backend=backend,
        )

    @property
    def noise_std(self) -> float:
        return self.data_std

    def ddim_form(self, t: Tensor) -> FlowMapForm:
        alpha, sigma = compute_alpha_sigma(t, self.schedule)
        scale, one = (alpha**2 + sigma**2).rsqrt(), torch.ones_like(t)
        signal, input_std = alpha * scale / self.data_std, sigma * scale
        if self.parameterization == "simple_edm":
            return FlowMapForm(signal, input_std, -input_std / self.data_std, alpha * scale)
        if self.parameterization == "euler_fm":
            return FlowMapForm(signal, input_std, -one / self.data_std, one)
        return FlowMapForm(signal, input_std, one, torch.zeros_like(t))

    def compute_time_of_level(self, sigma: float) -> float | None:
        t = float(
            convert_eta_to_time(torch.tensor(sigma / self.data_std, dtype=torch.float64, device="cpu"), self.schedule)
        )
        return t if t < self.last_time else None

    def compute_time_quantile(self, random_inputs: RandomInputs) -> Tensor:
        lowest = self.time_grid[-1] if self.time_grid else self.t_min
        return (random_inputs[0] - lowest) / (self.last_time - lowest)

    def supports_sampling(self, sampler: str, steps: int) -> bool:
        return True

    def run_sampler(self, name: str, network: Network, noise: Tensor, steps: int, **options: Any) -> Tensor:
        if not self.supports_sampling(name, steps):
            raise SettingError(
                f"{type(self).__name__} has learnt no flow map for the sampler {name} with `steps` {steps}"
            )
        randn_like, _ = options.pop("randn_like"), options.pop("backend")  # Neither sampler calls an op.
        options |= self.get_sampler_options()
        if name == "restart":
            return restart(network, noise, steps, randn_like=randn_like, **options)
        return pushforward(network, noise, steps, **options)


class Consistency(IMM):
    """Consistency training: IMM with one particle, in which every flow map ends at the data.

    Example:
        >>> network = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1, second_time="stride", time_scale=1)
        >>> diffperf.objectives.Consistency()(network, 0.5 * torch.randn(4, 1, 4, 4)).backward()
    """

    default_sampler = "restart"
    takes_time_grid = False
    defaults = VERSION_1_DEFAULTS | {"particles": 1, "kernel": "pseudo_huber"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size != 1:
            raise SettingError("consistency needs `particles` 1", self.group)

    def sample_times(self, groups: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        t, _, _ = super().sample_times(groups, device)
        r = compute_target_time(t, self.t_min, self.last_time, self._get_setting("k"), self.schedule, self.mapping)
        return t, torch.minimum(r, t - (self.min_gap or 0.0)).clamp(min=self.t_min), torch.full_like(t, self.t_min)

    def supports_sampling(self, sampler: str, steps: int) -> bool:
        return steps == 1 or sampler == "restart"


class GMMN(IMM):
    """A generative moment matching network: an MMD between one-step samples and the data. It takes no conditions.

    Example:
        >>> network = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1, second_time="stride", time_scale=1)
        >>> diffperf.objectives.GMMN(particles=4)(network, 0.5 * torch.randn(4, 1, 4, 4)).backward()
    """

    takes_conditions = False  # The loss compares whole groups, so no sample is paired with its condition.
    has_target = has_tangent = takes_time_grid = False
    default_steps = 1
    defaults = VERSION_1_DEFAULTS | {"particles": 32, "kernel": "laplace"}

    def with_defaults(self, *, precisions: Collection[str] = (), batch_size: int | None = None) -> Self:
        particles = self.particles or min(batch_size or self.group_size, self.group_size)
        return replace(super().with_defaults(precisions=precisions), particles=particles)

    def list_unused_settings(self) -> list[str]:
        default_values = {
            "target": (IMMSettings.target,),
            "k": (None, self.defaults["k"]),
            "mapping": (IMMSettings.mapping,),
        }
        changed = [name for name, values in default_values.items() if getattr(self, name) not in values]
        return super().list_unused_settings() + changed

    def sample_times(self, groups: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        t = torch.full((groups,), self.last_time, dtype=torch.float64, device=device)
        return t, torch.full_like(t, self.t_min), torch.full_like(t, self.t_min)

    def supports_sampling(self, sampler: str, steps: int) -> bool:
        return steps == 1
