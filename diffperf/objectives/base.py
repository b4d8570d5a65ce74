"""The interface of an objective, and the loss and sampling calls that all objectives share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from diffperf.forward_ad import jvp
from diffperf.model_utils import Conditions, bind_guidance, call_network, find_module_attribute, time_dtype
from diffperf.model_utils.conditions import drop_conditions, expand_conditions, pad_batch
from diffperf.model_utils.fingerprint import describe_inputs
from diffperf.model_utils.forward import protect_times, takes_exact_times
from diffperf.model_utils.normalization import DATA_STD
from diffperf.model_utils.state import preserve_module_state
from diffperf.model_utils.training_record import get_recorded_normalization, get_training_record, record_training
from diffperf.model_utils.wrappers import find_graph_precision, find_input_dtype, find_precision, list_wrappers
from diffperf.objectives.checks import check_guidance, expand_loss_mask, fit_objective_to_network, get_null_label
from diffperf.objectives.teacher import apply_teacher, check_teacher
from diffperf.runtime.settings import Positive, SettingError, check_setting, check_settings, extract_settings
from diffperf.runtime.torch_internals import is_compiled_wrapper
from diffperf.samplers.trained import check_trained_options

Network = Callable[..., Tensor]
RandnLike = Callable[[Tensor], Tensor]
# Times and noise, with one row for each sample or group, so that equal chunks belong to equal parts of a batch.
RandomInputs = tuple[Tensor, ...]
SMOOTH_TIME_SCALE = 100  # With a larger `time_scale`, the JVP with respect to t is too large to train on.


class Inputs(NamedTuple):
    """The arguments of the student pass, the target pass and the loss, for one batch.

    If a JVP replaces the target pass, `target` holds dx/dt of the student's input.
    `mask` is the loss mask with the shape of the batch, or None.
    """

    student: tuple[Tensor, ...]
    target: tuple[Tensor, ...] | None
    loss: tuple[Tensor, ...]
    mask: Tensor | None = None

    def select_rows(self, rows: slice) -> "Inputs":
        """Return the network arguments and the mask of the samples in `rows`. `loss` stays whole."""
        target = self.target and tuple(tensor[rows] for tensor in self.target)
        mask = None if self.mask is None else self.mask[rows]
        return Inputs(tuple(tensor[rows] for tensor in self.student), target, self.loss, mask)


@dataclass(frozen=True, kw_only=True)
class Objective(ABC):
    """A training loss and its samplers. A subclass inherits its settings from `settings_class`."""

    settings_class: ClassVar[Any] = None  # A dataclass whose fields become flags.
    group: ClassVar[str | None] = None  # The prefix of those flags, and their section of config.json.
    prediction: ClassVar[str]  # The kind of the network's output. Objectives with the same kind can share weights.
    predicts_with: ClassVar[tuple[str, ...]] = ()  # The settings beside `sigma_data` that the output depends on.
    samplers: ClassVar[dict[str, tuple[str, ...]]]  # The options of each sampler.
    target_average: ClassVar[bool] = False  # Whether the target network is an EMA of the student.
    time_count: ClassVar[int] = 1  # The number of times at the start of `RandomInputs`. The rest is noise.
    takes_conditions: ClassVar[bool] = True
    takes_time_grid: ClassVar[bool] = False  # Whether it can be trained for a fixed number of steps.
    converts: ClassVar[bool] = False  # Whether it has the flow map interface that `diffperf.convert` needs.

    # A subclass overrides these with properties where they depend on its settings.
    has_target: ClassVar[Any] = False  # Whether a second pass gives the target.
    has_tangent: ClassVar[Any] = False  # Whether the target comes from the student's JVP with respect to t.
    guides_target: ClassVar[Any] = False  # Whether the target pass is unconditional, for classifier-free guidance.
    group_size: ClassVar[Any] = 1  # The number of samples that share a loss, such as IMM's particles.
    default_sampler: ClassVar[Any]
    default_steps: ClassVar[Any]

    sigma_data: Positive[float | None] = None
    """The data's standard deviation. If unset, a trainer normalises the data to a standard deviation of 0.5."""

    def __post_init__(self) -> None:
        check_setting("sigma_data", self.sigma_data, Positive[float])  # Its flag has no prefix.
        check_settings(self, self.group)

    def __call__(
        self,
        network: nn.Module,
        x0: Tensor,
        /,
        *,
        target_network: nn.Module | None = None,
        teacher: nn.Module | None = None,
        unconditional: Conditions | None = None,
        loss_mask: Tensor | None = None,
        **conditions: Any,
    ) -> Tensor:
        """Sample times and noise, call the network, and return the batch's mean loss.

        Args:
            network: The student, plain or wrapped by DDP, FSDP2, Accelerate, Fabric or `torch.compile`.
            x0: The batch, of shape (B, ...).
            target_network: TD's EMA of the network. Defaults to `network`.
            teacher: A second, untrained result of `diffperf.convert` to distil from.
            unconditional: The conditions that mean "none", for classifier-free guidance.
            loss_mask: A boolean tensor that broadcasts to `x0`, and is False on padding.
            **conditions: The network's keyword arguments. With `teacher`, a number as `guidance` is instead the
                teacher's weight of classifier-free guidance.

        Returns:
            A scalar.

        Example:
            >>> network = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1, second_time="stride", classes=3)
            >>> x0, labels = 0.5 * torch.randn(4, 1, 4, 4), torch.randint(3, (4,))
            >>> diffperf.objectives.IMM()(network, x0, loss_mask=torch.arange(4) < 3, labels=labels).backward()
        """
        has_guidance = teacher is not None and not isinstance(conditions.get("guidance"), Tensor)
        guidance = conditions.pop("guidance", None) if has_guidance else None
        conditions = dict(expand_conditions(conditions, len(x0), x0.device))
        options: dict[str, Any] = {"target_network": target_network, "unconditional": unconditional}
        options |= {"teacher": teacher, "guidance": 1.0 if guidance is None else guidance, "loss_mask": loss_mask}
        plain = list_wrappers(network)[-1]

        def resolve_objective(precision: str) -> Objective:
            objective = fit_objective_to_network(self, network, (precision,), x0.shape[1:]).with_defaults(
                precisions=[precision]
            )
            record_training(plain, **objective.get_sampler_record(), precision=precision)
            return objective

        precision = find_precision(network, x0)
        if precision == "fp32":  # A cast inside `forward` shows only in a graph. The first one is inspected.
            precision = get_training_record(plain).get("graph_precision")  # type: ignore[assignment]
        objective = resolve_objective(precision or "fp32")
        loss = objective.compute_mean_loss(network, x0, conditions, **options)
        if precision is None and loss.requires_grad and not torch.compiler.is_compiling():
            record_training(plain, graph_precision=(precision := find_graph_precision(loss)))
            if (corrected := resolve_objective(precision)) != objective:
                del loss  # Frees the activations.
                loss = corrected.compute_mean_loss(network, x0, conditions, **options)
        return loss

    def compute_mean_loss(
        self,
        network: nn.Module,
        x0: Tensor,
        conditions: Conditions,
        *,
        target_network: nn.Module | None = None,
        teacher: nn.Module | None = None,
        guidance: float = 1.0,
        unconditional: Conditions | None = None,
        loss_mask: Tensor | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Return the batch's mean loss as `__call__` does, but without resolving unset settings."""
        self.check_conditions(conditions)
        if self.guides_target and not unconditional:
            raise SettingError('`guidance` needs `unconditional`, the conditions that mean "none"')
        mask = expand_loss_mask(loss_mask, x0)
        mask = None if mask is None else pad_batch(mask, {}, self.group_size)[0]
        plain = (wrappers := list_wrappers(network))[-1]
        x0, conditions = pad_batch(get_recorded_normalization(plain).to_model(x0), conditions, self.group_size)
        dtype, target_network = time_dtype(network), network if target_network is None else target_network
        target_conditions = drop_conditions(conditions, unconditional or {}) if self.guides_target else conditions
        # Two compiled graphs, one with gradients and one without, need not sample the same dropout masks.
        is_compiled = any(map(is_compiled_wrapper, wrappers))
        uses_same_graph = torch.is_grad_enabled() and target_network is network and is_compiled

        def run_target(*inputs: Tensor) -> Tensor:
            with (
                preserve_module_state(list(target_network.modules())),
                shared_dropout(x0.device),
                torch.set_grad_enabled(uses_same_graph),
            ):
                return call_network(protect_times(target_network), inputs, target_conditions, dtype).detach()

        random_inputs = self.sample_times_and_noise(x0)
        if (input_dtype := find_input_dtype(network)) and not takes_exact_times(network):
            random_inputs = self.round_times(random_inputs, input_dtype)
        if teacher is not None:
            check_teacher(self, network, teacher, guidance)
            check_guidance(guidance, unconditional or {})
            x0, random_inputs = self.mask_padding(x0, random_inputs, mask)
            x0, random_inputs = apply_teacher(self, teacher, x0, random_inputs, conditions, unconditional, guidance)
        inputs, student = self.prepare_inputs(x0, random_inputs, backend, mask), protect_times(network)
        if "inputs" not in get_training_record(plain) and not torch.compiler.is_compiling():  # For `save_pretrained`.
            record_training(plain, inputs=describe_inputs(inputs.student, conditions))
        outputs = self.run_networks(
            lambda *inputs: call_network(student, inputs, conditions, dtype), run_target, inputs
        )
        return self.rescale_losses(self.loss(*outputs, inputs.loss, backend), mask).mean()

    @property
    def data_std(self) -> float:
        """The standard deviation of the data after normalisation."""
        return self.sigma_data or DATA_STD

    def check_conditions(self, conditions: Conditions) -> None:
        if conditions and not self.takes_conditions:
            raise ValueError(f"{type(self).__name__} takes no conditions, but got {', '.join(conditions)}")

    def with_defaults(self, *, precisions: Collection[str] = (), batch_size: int | None = None) -> Self:
        """Return a copy with defaults for the settings that are None. `precisions` are those of the passes."""
        return self

    def migrate_defaults(self, saved: dict[str, Any]) -> Self:
        """Migrate a checkpoint: where a default has changed, use the `saved` setting or else that of version 0.1."""
        return self

    def settings(self) -> Any:
        return self.settings_class and self.settings_class(**extract_settings(self, self.settings_class))

    def prediction_settings(self) -> dict[str, Any]:
        """Return the kind of prediction, and the settings that determine the meaning of the network's output."""
        settings = {name: getattr(self, name) for name in self.predicts_with}
        return {"prediction": self.prediction, "sigma_data": self.data_std} | settings

    def resolve_prediction_settings(self, network: nn.Module) -> dict[str, Any]:
        """Return `prediction_settings`, with the values of `second_time` and `time_scale` that `network` declares."""
        stated = self.prediction_settings()
        network_settings = {
            name: find_module_attribute(network, name) for name in self.get_network_options() if name in stated
        }
        # An attribute of that name may be unrelated, such as a learnable `time_scale` parameter.
        network_settings = {
            name: value if isinstance(value, str | int | float) else None for name, value in network_settings.items()
        }
        for name, value in network_settings.items():
            if None not in (stated[name], value) and stated[name] != value:
                raise ValueError(f"the objective has {name} {stated[name]}, but the network has {value}")
        if stated.get("time_scale") is None:
            self.check_time_scale(network_settings.get("time_scale") or 1)
        return stated | network_settings

    def check_time_scale(self, scale: float) -> None:
        if self.has_tangent and scale > SMOOTH_TIME_SCALE:
            raise SettingError(
                f"the network embeds {scale:g}·t, whose JVP is too large to train on. "
                f"Use a network with a time scale of 1, or two passes, or state `time_scale` {scale:g} to continue",
                self.group,
            )

    def get_sampler_options(self) -> dict[str, Any]:
        """Return the keyword arguments that configure a function of `diffperf.samplers` for this objective."""
        return {"sigma_data": self.data_std}

    def get_sampler_record(self) -> dict[str, Any]:
        return {"prediction": self.prediction, "options": self.get_sampler_options()}

    def list_unused_settings(self) -> list[str]:
        """Return the names of the changed settings that have no effect, given the other settings."""
        return []

    def get_network_options(self) -> dict[str, Any]:
        """Return the keyword arguments with which to build a `UNet` or a `DiT` for this objective."""
        return {}

    @abstractmethod
    def sample_times_and_noise(self, like: Tensor) -> RandomInputs:
        """Sample times and noise. All randomness is here, so neither compiling nor splitting a batch changes it."""

    @abstractmethod
    def make_inputs(self, x0: Tensor, random_inputs: RandomInputs, backend: str) -> Inputs:
        """Mix `x0` with the noise, and return the arguments of both passes and of the loss."""

    def round_times(self, random_inputs: RandomInputs, dtype: torch.dtype) -> RandomInputs:
        """Return `draws` for a network that gets its times in the 16-bit `dtype`, if rounding could merge two."""
        return random_inputs

    def mask_padding(self, x0: Tensor, random_inputs: RandomInputs, mask: Tensor | None) -> tuple[Tensor, RandomInputs]:
        """Return `x0` and `draws` with the data and the noise set to zero where `mask` is False."""
        if mask is None:
            return x0, random_inputs
        times, noises = random_inputs[: self.time_count], random_inputs[self.time_count :]
        return zero_padding(x0, mask), (*times, *(zero_padding(noise, mask) for noise in noises))

    def prepare_inputs(
        self, x0: Tensor, random_inputs: RandomInputs, backend: str, mask: Tensor | None = None
    ) -> Inputs:
        """Call `make_inputs` with the padding set to zero. `mask` comes from `expand_loss_mask`."""
        if mask is None:
            return self.make_inputs(x0, random_inputs, backend)
        return self.make_inputs(*self.mask_padding(x0, random_inputs, mask), backend)._replace(mask=mask)

    def rescale_losses(self, losses: Tensor, mask: Tensor | None) -> Tensor:
        """Turn means over all elements into means over the valid ones. Sums and distances need no correction."""
        return losses

    def run_networks(self, student: Network, target: Network, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """Return the first two arguments of `loss`. Both callables apply their own conditions and precision."""
        if self.has_tangent:
            assert inputs.target is not None
            x, t, *other_times = inputs.student
            f, f_dot = jvp(lambda x, t: student(x, t, *other_times), (x, t), (*inputs.target, torch.ones_like(t)))
            return zero_padding(f, inputs.mask), zero_padding(f_dot, inputs.mask)
        # The target runs first, so that its activations are freed before the student's are allocated.
        f_target = None if inputs.target is None else zero_padding(target(*inputs.target), inputs.mask)
        return zero_padding(student(*inputs.student), inputs.mask), f_target

    @abstractmethod
    def loss(self, f: Tensor, f_target: Tensor | None, inputs: tuple[Tensor, ...], backend: str) -> Tensor:
        """Return the loss of each sample or group. It must compile as one graph."""

    @abstractmethod
    def compute_time_quantile(self, random_inputs: RandomInputs) -> Tensor:
        """Return, for each loss, the quantile of its time in the training distribution."""

    @abstractmethod
    def run_sampler(self, name: str, network: Network, noise: Tensor, steps: int, **options: Any) -> Tensor:
        """Run the sampler `name` with its entry of `samplers`, `randn_like` and `backend` as `options`."""

    def sample(
        self,
        network: Network,
        noise: Tensor,
        steps: int | None = None,
        *,
        sampler: str | None = None,
        randn_like: RandnLike = torch.randn_like,
        backend: str = "auto",
        **options: Any,
    ) -> Tensor:
        """Turn standard normal `noise` into samples, with this objective's settings.

        Args:
            network: A module in evaluation mode, or a function of x and the times.
            noise: A tensor of shape (B, ...).
            steps: The number of steps. Defaults to the objective's.
            sampler: One of the objective's `samplers`.
            randn_like: The source of a stochastic sampler's noise.
            backend: The backend of the ops.
            **options: The sampler's options, such as `grid` or `eta`. For a module, a number as `guidance` turns on
                classifier-free guidance against the conditions `unconditional`, and other keywords are its conditions.

        Returns:
            Samples with the shape of `noise`.

        Example:
            >>> network = diffperf.networks.DiT((1, 4, 4), width=8, depth=1, heads=1, second_time="stride", classes=3)
            >>> noise, labels = torch.randn(2, 1, 4, 4), torch.tensor([0, 2])
            >>> diffperf.objectives.IMM().sample(network.eval(), noise, steps=2, labels=labels).shape
            torch.Size([2, 1, 4, 4])
        """
        if isinstance(network, nn.Module):
            objective, plain = fit_objective_to_network(self, network), list_wrappers(network)[-1]
            check_trained_options(plain, objective.prediction, objective.get_sampler_options())
            option_names = {option for names in self.samplers.values() for option in names}
            conditions = {name: options.pop(name) for name in list(options) if name not in option_names}
            function = objective._bind_conditions(network, noise, conditions)
            options |= {"sampler": sampler, "randn_like": randn_like, "backend": backend}
            return get_recorded_normalization(plain).to_data(objective.sample(function, noise, steps, **options))
        name, steps = sampler or self.default_sampler, self.default_steps if steps is None else steps
        if name not in self.samplers:
            raise SettingError(f"`sampler` must be one of {', '.join(self.samplers)} for {type(self).__name__}")
        if steps < 1:
            raise SettingError(f"`steps` must be at least 1, not {steps}")
        options = {option: value for option, value in options.items() if value is not None}
        for option in options:
            if option not in self.samplers[name]:
                raise SettingError(f"`{option}` does not apply to the {name} sampler")
        return self.run_sampler(name, network, noise, steps, randn_like=randn_like, backend=backend, **options)

    def _bind_conditions(self, network: nn.Module, noise: Tensor, conditions: dict[str, Any]) -> Network:
        """Return `network` as a function of x and the times. A tensor as `guidance` is a condition, as Flux has."""
        unconditional = conditions.pop("unconditional", None) or get_null_label(list_wrappers(network)[-1])
        weight = None if isinstance(conditions.get("guidance"), Tensor) else conditions.pop("guidance", None)
        check_guidance(weight := 1.0 if weight is None else weight, unconditional)
        self.check_conditions(conditions)
        given = expand_conditions(conditions, len(noise), noise.device)
        return bind_guidance(network, given, given if weight == 1 else drop_conditions(given, unconditional), weight)

    def count_network_calls(self, steps: int | None = None, sampler: str | None = None, **options: Any) -> int:
        """Return the NFE of a sampler, by running it on a stub network, which also validates `options`."""
        call_inputs: list[Tensor] = []

        def record_call(x: Tensor, *times: Tensor) -> Tensor:
            call_inputs.append(x)
            return x

        options |= {"sampler": sampler, "randn_like": torch.zeros_like, "backend": "reference"}
        self.sample(record_call, torch.zeros(1, 1), steps, **options)
        return len(call_inputs)


def zero_padding(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return `values` with zeros where `mask` is False, even in place of NaN, in the memory layout of `values`."""
    # `torch.where` may take the layout of `mask`, and the layout decides the order of the losses' sums.
    return values if mask is None else values.clone().masked_fill_(~mask, 0)


def shared_dropout(device: torch.device | str) -> AbstractContextManager[None]:
    """Restore torch's generator states on exit, so that the next pass samples the same dropout masks.

    The network may be compiled, but this block must stay outside compiled code and CUDA graphs. There,
    pass one `seed` to `ops.group_norm_silu` in both passes instead.

    Args:
        device: The device on which the network runs.

    Returns:
        A context manager for the first of the two passes.

    Example:
        >>> dropout, x = torch.nn.Dropout(), torch.ones(8)
        >>> with diffperf.objectives.shared_dropout(x.device), torch.no_grad():
        ...     f_target = dropout(x)
        >>> torch.equal(dropout(x), f_target)
        True
    """
    device = torch.device(device)
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)
