"""`diffperf.Trainer`: the training step for any network. The commands are built on it."""

import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from diffperf.exporting.sampler import Sampler
from diffperf.model_utils import Conditions, find_module_attribute
from diffperf.model_utils.conditions import pad_batch
from diffperf.model_utils.normalization import Normalization
from diffperf.model_utils.state import BufferSnapshot
from diffperf.model_utils.training_record import record_training
from diffperf.objectives import checks
from diffperf.objectives.base import Objective
from diffperf.objectives.registry import describe_objective
from diffperf.runtime.devices import can_compile
from diffperf.runtime.files import expand_path
from diffperf.runtime.precision import Precision, autocast
from diffperf.runtime.settings import SettingError, extract_settings
from diffperf.training.auto_settings import find_half_precision, resolve_precision, select_float32_precision
from diffperf.training.batch import draw_batch
from diffperf.training.cuda_graph import GraphedStep
from diffperf.training.distributed import DistributedContext
from diffperf.training.ema import ShardedAverage
from diffperf.training.gradients import GradientComputation
from diffperf.training.health import DIVERGENCE_HINT, AsyncMetricReader, make_stalled_error
from diffperf.training.normalization import Normalizer
from diffperf.training.overflow import OverflowMonitor
from diffperf.training.passes import Passes
from diffperf.training.randomness import derive_step_seed, get_default_generators, preserve_rng_state
from diffperf.training.saving import TrainingState
from diffperf.training.settings import TrainerConfig, UpdateConfig
from diffperf.training.setup import distribute_network, resolve_config, resolve_device
from diffperf.training.update import Update


class Trainer:
    """Trains a network with an objective of `diffperf.objectives`, on one process or several.

    Args:
        network: A plain module, called as `network(x, *times, **conditions)`, that returns a tensor shaped like x.
        objective: Such as `IMM()` or `MeanFlow()`.
        **settings: The fields of `TrainerConfig`. Most are flags of `diffperf.train` too. Each can be read as an
            attribute, with its default resolved, and only `lr` can be set.

    Example:
        >>> network = diffperf.networks.UNet((1, 4, 4), channels=8, multipliers=(1,), blocks=1, second_time="stride")
        >>> trainer = diffperf.Trainer(network, diffperf.objectives.IMM(), clip_grad_norm=1.0)
        >>> loss = trainer.step(torch.rand(8, 1, 4, 4) * 2 - 1)
        >>> trainer.save("state.safetensors")
        >>> trainer.load("state.safetensors")
        >>> trainer.sample(torch.randn(2, 1, 4, 4), steps=2).shape
        torch.Size([2, 1, 4, 4])
    """

    __signature__ = inspect.signature(TrainerConfig)
    network: nn.Module
    objective: Objective

    def __init__(self, network: nn.Module, objective: Objective, **settings: Any) -> None:
        config = TrainerConfig(network, objective, **settings)
        self._stated_objective, self._saved_settings = objective, None
        self._takes_saved_optimizer, self._graph_is_optional = config.optimizer is None, config.cuda_graphs is None
        self.device = device = resolve_device(config)
        self.world = DistributedContext.join(device, needs_group=config.sharding != "none")
        has_meta = any(parameter.is_meta for parameter in network.parameters())
        self._needs_load = config.sharding != "none" and self.world.gather_objects(has_meta)[0]  # Rank 0's are used.
        self._teacher = distribute_network(config, self.world, device)

        # A 16-bit model computes in its weights' type, whatever the precision is.
        self._precision_is_automatic = config.precision == "auto" and not find_half_precision(network)
        precision = resolve_precision(config.precision, network, device)
        self.config = config = resolve_config(replace(config, precision=precision), self.world, device)
        self._fit_objective()
        update_settings = extract_settings(config, UpdateConfig)
        if not config.has_built_in_optimizer:
            del update_settings["optimizer"]
        self.update = update = Update(
            network,
            UpdateConfig(**update_settings),
            scale_loss=precision == "fp16",
            keep_target=objective.target_average,
            optimizers=config.user_optimizers,
            backend=config.backend,
        )
        self._copy_update_settings()
        self._live, self._normalizer = update.live, Normalizer(network, self.objective, self.world, device)

        options = config.compile if isinstance(config.compile, dict) else {} if config.compile else None
        self._compiled = options is not None and can_compile(device, config.precisions)
        options, target = options if self._compiled else None, update.averages.get("target")
        self.passes = Passes(self._live, target, config.precisions, options, bool(config.cuda_graphs))
        self._gradients = GradientComputation(config, update, self.passes, self._teacher, options)
        self._ddp_needs_warm_up = False
        if self.world.size > 1 and not self._live.is_sharded:
            # Our networks use every parameter, unless the input for the augmentation's labels is left empty.
            uses_all = self._live.is_built_in and (
                find_module_attribute(network, "augment") is None or config.augment > 0
            )
            self.passes.distribute(find_unused=not uses_all)
            self._ddp_needs_warm_up = uses_all
        self._set_precision(precision)
        self.steps, self.loss_histogram, self._generators = (
            0,
            self._gradients.loss_histogram,
            get_default_generators(device),
        )
        self._largest_group_count = 0

    def _fit_objective(self, sample_shape: Sequence[int] | None = None) -> None:
        """Resolve the stated objective for the network, the precisions and any checkpoint that was loaded."""
        precisions = self.config.precisions
        objective = checks.fit_objective_to_network(self._stated_objective, self.network, precisions, sample_shape)
        self._prediction_settings = objective.resolve_prediction_settings(self.network)
        if self._saved_settings is not None:
            objective = objective.migrate_defaults(self._saved_settings)
        self.config = replace(self.config, objective=objective.with_defaults(precisions=precisions))
        record_training(
            self.network, **self.objective.get_sampler_record(), objective=describe_objective(self.objective)
        )

    def _copy_update_settings(self) -> None:
        if self.update.has_built_in_optimizer:
            self.config = replace(self.config, **extract_settings(self.update.config, UpdateConfig))

    def _set_precision(self, precision: Precision) -> None:
        """Use `precision` from the next step on, which also discards the CUDA graph. A stated target's is kept."""
        self.config = replace(self.config, precision=precision)
        self.passes.precision, self.passes.target_precision = self.config.precisions
        self.update.scale_loss = precision == "fp16"
        if not self.update.scale_loss:
            self.update.loss_scale.fill_(1)
        record_training(self.network, precision=precision)
        self.can_leave_fp16 = self._precision_is_automatic and precision == "fp16"
        self._overflow = OverflowMonitor(self.device, self.world.size) if self.can_leave_fp16 else None
        self._metric_reader, self._graph = AsyncMetricReader(), None
        if self.config.cuda_graphs:
            generators, is_optional = self.passes.twin_generators, self._graph_is_optional
            self._graph = GraphedStep(self._run_step, self.device, generators, self.network, is_optional=is_optional)

    @property
    def lr(self) -> float | None:
        """The learning rate before the warm-up and the decay, or None for an optimizer of the user's."""
        return self.config.lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self.update.set_lr(lr)
        self._copy_update_settings()

    @property
    def units(self) -> Normalization:
        """The normalisation statistics: the network sees (x0 − mean) / scale, or x0 if both are None."""
        return self._normalizer.units

    def measure_units(self, samples: Tensor, loss_mask: Tensor | None = None) -> None:
        """Take the normalisation statistics from `samples`, instead of from the first batch. Call it on every rank.

        Args:
            samples: Float32 data of shape (N, ...), on any device.
            loss_mask: As in `step`.
        """
        if self.steps or self._normalizer.is_stated:
            raise ValueError("measure_units must precede the first step, and needs an objective without sigma_data")
        checks.check_samples("samples", samples, {}, self.objective, getattr(samples, "device", self.device))
        mask = checks.expand_loss_mask(loss_mask, samples)
        self._normalizer.fit(samples.to(self.device), None if mask is None else mask.to(self.device))

    def step(self, x0: Tensor, /, *, loss_mask: Tensor | None = None, **conditions: Any) -> Tensor:
        """Update the network on this process's batch, without synchronising with the device.

        Args:
            x0: The float32 data, of shape (B, ...).
            loss_mask: A boolean tensor that broadcasts to `x0`, and is False on padding. The network does not get it.
            **conditions: The network's keyword arguments.

        Returns:
            The batch's mean loss, of shape ().
        """
        given, mask = self._check_batch(x0, conditions, loss_mask)
        self._live.check()
        self._live.train()
        group_size = self.config.objective.group_size
        x0, given = pad_batch(self._normalizer.normalize_batch(x0, mask), given, group_size)
        mask = None if mask is None else pad_batch(mask, {}, group_size)[0]
        if self._ddp_needs_warm_up:
            self._warm_up_ddp(x0, given, mask)

        seed = derive_step_seed(self.seed, self.steps + 1)
        for generator in self.passes.twin_generators:
            generator.manual_seed(seed ^ 1)
        with preserve_rng_state(self._generators, seed):
            loss = (self._graph or self._run_step)(x0, given, mask)
        self._live.increment_versions()
        self.steps += 1

        if self._overflow and self._overflow.poll():
            self._set_precision(select_float32_precision(self.device))
            self.update.idle.zero_()
            self._gradients.divergence_check = None
            warnings.warn(f"a forward pass overflowed fp16, so training continues in {self.precision}", stacklevel=2)
        if metrics := self._metric_reader.read(self.steps, self.update.idle, self._normalizer.scores):
            step, idle, scores = metrics
            self._normalizer.check_scores(scores)
            if idle >= self.config.patience:
                raise make_stalled_error(step, idle)
        return loss

    def _run_step(self, x0: Tensor, conditions: Conditions, mask: Tensor | None) -> Tensor:
        """The part of a step that runs on the device, and that a CUDA graph captures."""
        buffers = BufferSnapshot([] if self._live.is_built_in else self._live.modules)
        loss = self.backward(x0, conditions, mask)
        if self._overflow:
            self._overflow.record(loss, (x0, conditions))
        buffers.restore_unless(self.update.apply())  # A skipped batch's NaN would stay in a running mean for ever.
        return loss

    def backward(self, x0: Tensor, conditions: Conditions, mask: Tensor | None = None) -> Tensor:
        """Leave the gradient of all processes' batches on the parameters, and return the mean loss of this one."""
        world = self.world
        self._live.clear_gradients()
        batch, dropout_seed = draw_batch(self.config, world, x0, conditions, mask)
        if world.size > 1:  # Stock dropout must not repeat one mask in every process.
            self._generators[-1].manual_seed(derive_step_seed(self.seed, self.steps + 1, world.rank))
        loss = self._gradients.backward(self.config, batch, dropout_seed, world.rank)
        if (
            world.size > 1 and not self._live.is_built_in
        ):  # So that every process has the state that the first one saves.
            world.broadcast(list(self.network.buffers()))
        return loss

    def _check_batch(self, x0: Tensor, conditions: Conditions, loss_mask: Any) -> tuple[Conditions, Tensor | None]:
        """Return the conditions and the mask with a row for each sample. The first batch also fixes a resolution."""
        self._check_loaded()
        config = self.config
        given = checks.check_batch(x0, conditions, config.objective, self.device)
        mask = checks.expand_loss_mask(loss_mask, x0)
        if (config.flips or config.augment) and x0.ndim != 4:
            raise SettingError(f"`flips` and `augment` need images (B, C, H, W), not {tuple(x0.shape)}")
        if config.augment and mask is not None:
            raise SettingError("`augment` moves and interpolates pixels, so it cannot take a loss_mask")
        # After a full batch, a shorter one, such as an epoch's last, just takes fewer passes.
        group_count = max(self._largest_group_count, -(-len(x0) // config.objective.group_size))
        if group_count < config.accumulate:
            raise SettingError(
                f"`accumulate` is {config.accumulate}, but the batch of {len(x0)} has only {group_count} group(s) of "
                f"{config.objective.group_size} sample(s); to run fewer samples at a time, set `micro_batch_size`"
            )
        if not self._largest_group_count and find_module_attribute(self.network, "fit_objective"):
            self._fit_objective(self.world.gather_objects(tuple(x0.shape[1:]))[0])
        self._largest_group_count = group_count
        return given, mask

    def _check_loaded(self) -> None:
        if self._needs_load:
            raise RuntimeError("the network had parameters on the meta device, so call trainer.load first")

    def _warm_up_ddp(self, x0: Tensor, conditions: Conditions, mask: Tensor | None) -> None:
        """Run one backward pass and discard it.

        Unless it looks for unused parameters, DDP regroups the gradients after its first pass, which changes the order
        of their sums across three or more processes. A resumed run would round differently from an unbroken one.
        """
        with preserve_rng_state(self._generators):
            self.backward(x0, conditions, mask)
        self.loss_histogram.zero_()
        self._ddp_needs_warm_up = False

    @property
    def average(self) -> Any:
        """The network with the EMA's weights, in evaluation mode. Under sharding, a `ShardedAverage`."""
        average = self.update.averages["average"]
        return ShardedAverage(average) if self._live.is_sharded else average.build_module()

    @contextmanager
    def use_average(self) -> Iterator[nn.Module]:
        """Yield the live network with the EMA's weights, in evaluation mode and without gradients."""
        self._check_loaded()
        with torch.no_grad(), self._disable_compile(), self.update.averages["average"].swap_in():
            yield self.network

    def _disable_compile(self) -> AbstractContextManager[Any]:
        """Our networks' blocks are compiled in place, for the shapes of training."""
        return torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()

    def sample(
        self,
        noise: Tensor,
        /,
        steps: int | None = None,
        *,
        sampler: str | None = None,
        sampler_options: dict[str, Any] | None = None,
        guidance: float | Tensor | None = None,
        unconditional: Conditions | None = None,
        **conditions: Any,
    ) -> Tensor:
        """Sample with the EMA's weights. Collective under sharding.

        Args:
            noise: Standard normal float32 noise, of shape (B, ...).
            steps: The number of sampling steps. Defaults to the objective's.
            sampler: The name of one of the objective's samplers.
            sampler_options: Its options: `grid`, `eta`, `churn`, `churn_range` or `churn_noise`.
            guidance: The weight of classifier-free guidance. A tensor is passed to the network as a condition.
            unconditional: Replaces the trainer's `unconditional`.
            **conditions: The network's keyword arguments.

        Returns:
            The samples in the data's scale, with the shape of `noise`.
        """
        conditions |= {"guidance": guidance, "unconditional": unconditional}
        with self.use_average() as network:
            live = Sampler(network, self.objective, self.steps, self.unconditional, self.backend)
            return live.sample(noise, steps, sampler=sampler, sampler_options=sampler_options, **conditions)

    def export(self, path: str | PathLike[str], noise: Tensor, /, steps: int | None = None, **arguments: Any) -> None:
        """Write `sample`, with these arguments, as a .pt2 or .onnx file that runs without diffperf.

        The file takes the noise and the conditions, in any batch size. Rank 0 writes it. Collective under sharding.

        Args:
            path: The file, whose suffix selects the format.
            noise: An example of shape (B, ...).
            steps: The number of sampling steps.
            **arguments: The other keywords of `sample`, with example conditions.
        """
        if self.world.is_main_process or self._live.is_sharded:
            self.check_health()
            with self.use_average() if self._live.is_sharded else nullcontext(self.average) as network:
                Sampler(network, self.objective, self.steps, self.unconditional).export(path, noise, steps, **arguments)

    def held_out_loss(
        self, x0: Tensor, seed: int = 0, /, *, loss_mask: Tensor | None = None, **conditions: Any
    ) -> Tensor:
        """Compute the EMA's validation loss. Collective under sharding.

        Args:
            x0: The float32 data, of shape (B, ...).
            seed: Determines the times and the noise, so that losses of different steps are comparable.
            loss_mask: As in `step`.
            **conditions: The network's keyword arguments.

        Returns:
            The mean loss, of shape ().
        """
        given = checks.check_batch(x0, conditions, self.objective, self.device)
        options = {"unconditional": self.unconditional, "backend": self.backend, "loss_mask": loss_mask}
        with (
            self.use_average() as network,
            preserve_rng_state(self._generators, seed),
            autocast(self.precision, self.device),
        ):
            return self.objective.compute_mean_loss(network, x0, given, **options)

    def check_health(self) -> None:
        """Raise a FloatingPointError if training has diverged. Collective under sharding."""
        self._check_loaded()
        gather = self.world.gather_objects if self._live.is_sharded else lambda value: [value]
        check, divergence = self._gradients.divergence_check, None
        if not all(gather(check is not None and math.isfinite(check.rms))):  # Its batch was not finite.
            check = self._gradients.divergence_check = None
        weights = [*self._live.get_local_parameters(), *self.update.averages["average"].local_tensors]
        if not all(gather(bool(torch.stack([weight.isfinite().all() for weight in weights]).all()))):
            divergence = "the weights are no longer finite"
        elif check is not None and not self._live.has_moved():
            with self._disable_compile():  # An overflow of fp16 is no divergence while training can leave that type.
                divergence = check.find_divergence(
                    partial(self.passes.run_without_side_effects, "fp32" if self.can_leave_fp16 else self.precision)
                )
        for message in filter(None, gather(divergence)):
            raise FloatingPointError(f"training has diverged by step {self.steps:,}: {message}. {DIVERGENCE_HINT}")

    def save(self, path: str | PathLike[str], metadata: dict[str, str] | None = None) -> None:
        """Write the whole state atomically, unless training has diverged.

        Rank 0 writes one safetensors file. Under sharding it is collective, and all ranks write into a directory.

        Args:
            path: The file or directory.
            metadata: Strings to store in the safetensors header.
        """
        if self.world.is_main_process or self._live.is_sharded:
            self.check_health()
            notes = {"seed": self.seed, "precision": self.precision, "objective": describe_objective(self.objective)}
            with self._disable_compile():
                self._get_state().save(expand_path(path), self.steps, notes, metadata or {})

    def load(self, path: str | PathLike[str], *, verify: bool = True) -> None:
        """Continue from a file or directory of `save`, written by any number of processes. Collective under sharding.

        The settings stay this trainer's, and so does an optimizer that it names. After an error, nothing has changed.

        Args:
            path: The file or directory.
            verify: Whether the network must reproduce the saved one's output on synthetic inputs.
        """
        with self._disable_compile():
            options = {"takes_optimizer": self._takes_saved_optimizer, "verify": verify}
            self.steps, notes = self._get_state().load(expand_path(path), **options)
        self._saved_settings, self._needs_load = notes["settings"], False
        self.config = replace(self.config, seed=self.seed if notes["seed"] is None else notes["seed"])
        self._copy_update_settings()
        has_left_fp16 = self.device.type == "cuda" and notes["precision"] in ("fp32", "tf32")
        self._set_precision(notes["precision"] if self._precision_is_automatic and has_left_fp16 else self.precision)
        self._fit_objective()

    def _get_state(self) -> TrainingState:
        return TrainingState(self.update, self._normalizer, self._prediction_settings, self._teacher)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _make_read_only_setting(name: str) -> property:
    def raise_error(trainer: Trainer, value: Any) -> None:
        raise AttributeError(f"a Trainer's {name} cannot be set, only its lr; `load` its state into a new Trainer")

    return property(attrgetter(f"config.{name}"), raise_error)


for _name in {*(field.name for field in fields(TrainerConfig)), "precisions", "learning_rate"} - {"lr", "device"}:
    setattr(Trainer, _name, _make_read_only_setting(_name))
