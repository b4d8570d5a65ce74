"""The training loop of diffperf.train."""

import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from diffperf.conversion.copies import copy_frozen
from diffperf.data.batches import Batch, open_batches
from diffperf.data.dataset import Dataset, DataSummary, summarize_dataset
from diffperf.data.held_out import split_held_out
from diffperf.runs.build import build_trainer, get_step_conditions, open_data
from diffperf.runs.config import Config, apply_flags
from diffperf.runs.converted import (
    SaveSource,
    build_or_convert,
    continues_conversion,
    find_kept_source,
    inherit_weights,
    store_source,
)
from diffperf.runs.factories import Factories
from diffperf.runs.init_from import inherit_vae
from diffperf.runs.log import truncate_log
from diffperf.runs.report import Report
from diffperf.runs.resolve import check_batch_split, fit_to_data, read_trainer_settings, resolve_config
from diffperf.runs.resume import check_resumable, find_changes, format_resume_flags, suggest_kept_checkpoint
from diffperf.runs.run_directory import RunDirectory, describe_run
from diffperf.runs.stopping import Deadline, defer_stop_signals
from diffperf.runs.text_to_image import TextToImageTask
from diffperf.training.distributed import DistributedContext
from diffperf.training.health import make_stalled_error
from diffperf.training.sharding import meta_parameters
from diffperf.training.trainer import Trainer

_LINES_BETWEEN_HELD_OUT_LOSSES = 5
_MAX_FINAL_SKIPPED_STEPS = 3
_MEASURED_SAMPLES, _MEASURED_VALUES = 4096, 2**24
_UNREADABLE_DATA = 1000  # A stop reason that exceeds every signal number.
_NO_FACTORIES = Factories()


def run_training(config: Config, factories: Factories = _NO_FACTORIES) -> RunDirectory | None:
    """Start or resume the run that `config` describes. Invalid settings raise before anything is written.

    Only the main process returns the run directory.
    """
    config, world = resolve_config(config), DistributedContext.from_environment()
    deadline = Deadline(config.minutes) if config.minutes else None
    device = world.device(config.device)
    check_batch_split(config, world.size)
    resumed_run = RunDirectory(Path(config.out)) if config.resume and config.out is not None else None
    task = None
    if config.is_text_to_image:
        task = TextToImageTask(config, str(find_kept_source(config, resumed_run) or config.init_from), device)
    dataset = task.dataset if task else open_data(config, factories.data)
    data = summarize_dataset(dataset)
    config = fit_to_data(config, data)
    training_data, held_out = split_held_out(dataset, config.held_out or 0)
    if resumed_run:
        check_resumable(resumed_run, config, data)
    has_checkpoint = resumed_run is not None and resumed_run.checkpoint.exists()
    if config.init_from is not None and not has_checkpoint:
        config = inherit_vae(config, data)
    network, teacher, save_source = _prepare_network(config, data, factories, resumed_run, world)

    with world.join_process_group(device), ExitStack() as stack:
        trainer = build_trainer(config, data, network, teacher, task.unconditional if task else None, device)
        if task and (world.is_main_process or config.is_sharded):
            with trainer.use_average() as initial_network:
                task.sample_baseline(initial_network, is_pretrained=not continues_conversion(config, resumed_run))
        if config.sigma_data is None and not (has_checkpoint or config.converted) and trainer.units.mean is None:
            sample_count = min(len(dataset), _MEASURED_SAMPLES, max(16, _MEASURED_VALUES // math.prod(data.shape)))
            trainer.measure_units(_read_first_batch(dataset, sample_count, torch.device("cpu")).x0)
        if resumed_run and world.is_main_process:
            stack.enter_context(resumed_run.hold_lock())
        if resumed_run and has_checkpoint:
            with suggest_kept_checkpoint(resumed_run):
                trainer.load(resumed_run.checkpoint)
            if trainer.steps > config.steps:
                raise ValueError(f"--steps {config.steps} is the total, and the run is already at step {trainer.steps}")
        config = read_trainer_settings(config, trainer)
        changed = find_changes(resumed_run, config, data) if resumed_run and has_checkpoint else {}
        report = None
        if world.is_main_process or config.is_sharded:
            held_out_batch = _read_first_batch(held_out, len(held_out), device) if held_out else None
            held_out_batch = task.prepare_batch(held_out_batch) if task and held_out_batch else held_out_batch
            report = Report(trainer, config, data, dataset, held_out_batch, task)
        run = resumed_run or RunDirectory.create(config.out, config.objective, world)
        if report and world.is_main_process:
            if not resumed_run:
                stack.enter_context(run.hold_lock())
            run.write_config(config, data)
            store_source(run, save_source)
            truncate_log(run.metrics, trainer.steps)
            stack.enter_context(report.open_outputs(run, changed))
        del save_source, teacher  # They hold the pretrained weights.
        if world.all_reduce_max(trainer.steps) != trainer.steps:
            raise ValueError(f"the processes see different checkpoints; all machines must share {config.out}")
        loop = _TrainingLoop(trainer, config, data, run, report, deadline, bool(changed), task)
        try:
            signal_number = loop.run_steps(training_data)
        except Exception as error:
            if world.is_main_process:
                error.add_note(loop.format_resume_advice(run))
            raise
    if signal_number:
        if world.is_main_process:
            print(loop.format_resume_advice(run), file=sys.stderr)
        sys.exit(128 + signal_number)
    return run if world.is_main_process else None


def _prepare_network(
    config: Config, data: DataSummary, factories: Factories, resumed_run: RunDirectory | None, world: DistributedContext
) -> tuple[torch.nn.Module, bool | torch.nn.Module, SaveSource | None]:
    """Return the network with its initial weights, the Trainer's `teacher`, and the pretrained model's writer."""
    has_checkpoint = resumed_run is not None and resumed_run.checkpoint.exists()
    # The parameters of a sharded network come from the checkpoint or from rank 0, so the others need no memory.
    is_filled_later = has_checkpoint or not (world.is_main_process or config.init_from)
    is_built_in = not (config.converted or factories.network)
    with meta_parameters() if config.is_sharded and is_built_in and is_filled_later else nullcontext():
        network, save_source = build_or_convert(config, data, factories.network, resumed_run)
    if not config.is_sharded:  # Otherwise the Trainer moves one block at a time.
        network.to(world.device(config.device))
    teacher: bool | torch.nn.Module = config.teacher
    if config.init_from is not None and not has_checkpoint:
        if config.teacher and continues_conversion(config, resumed_run):
            teacher = copy_frozen(network)  # The pretrained weights, before those of the earlier run replace them.
        inherit_weights(network, config, data)
    return network, teacher, save_source


def _read_first_batch(dataset: Dataset, count: int, device: torch.device) -> Batch:
    with open_batches(dataset, batch_size=count, seed=0, first=0, device=device, total=1) as batch_iterator:
        return next(batch_iterator)


def _try_read_batch(batch_iterator: Iterator[Batch]) -> Batch | Exception:
    """Return the next batch or its exception, which is raised only after all ranks have stopped and saved."""
    try:
        return next(batch_iterator)
    except Exception as error:
        return error


@dataclass
class _TrainingLoop:
    """Only the main process writes to `run`. The others have a `report` if the network is sharded."""

    trainer: Trainer
    config: Config
    data: DataSummary
    run: RunDirectory
    report: Report | None
    deadline: Deadline | None
    has_changed_settings: bool
    task: TextToImageTask | None

    def __post_init__(self) -> None:
        self._first_step = self._saved_step = self.trainer.steps
        self._max_steps = self.config.steps

    def run_steps(self, dataset: Dataset) -> int:
        """Train until the last step and return 0, or until a stop signal and return its number."""
        trainer, world, config = self.trainer, self.trainer.world, self.config
        if trainer.steps == config.steps:
            if self.report:  # It may have been stopped between its last checkpoint and its images.
                self.report.write_images()
            return 0
        loader_options = {"batch_size": config.batch_size, "seed": config.seed, "rank": world.rank, "ranks": world.size}
        stream = open_batches(
            dataset, first=trainer.steps, device=trainer.device, workers=config.workers, **loader_options
        )
        with defer_stop_signals() as signals, stream as raw_batches:
            batch_iterator = map(self.task.prepare_batch, raw_batches) if self.task else raw_batches
            batch = _try_read_batch(batch_iterator)
            stop_reason = world.all_reduce_max(_UNREADABLE_DATA if isinstance(batch, Exception) else 0)
            while not stop_reason and trainer.steps < self.config.steps:
                assert isinstance(batch, Batch)
                loss = trainer.step(batch.x0, **get_step_conditions(config, batch))
                if self.deadline and (
                    last_step := world.all_reduce_max(self.deadline.estimate_last_step(trainer.steps))
                ):
                    self._set_last_step(min(last_step, self._max_steps))
                if trainer.steps < self.config.steps:
                    batch = _try_read_batch(batch_iterator)
                stop_reason = world.all_reduce_max(
                    _UNREADABLE_DATA if isinstance(batch, Exception) else max(signals, default=0)
                )
                self._log_and_save(loss, bool(stop_reason), signals)
            if stop_reason and trainer.steps > self._saved_step:
                self._save_checkpoint()
            if stop_reason:
                world.all_reduce_max(0)  # torchrun ends all processes once one exits, so they wait for the checkpoint.
        if stop_reason != _UNREADABLE_DATA:
            return stop_reason
        error = batch if isinstance(batch, Exception) else ValueError("another process could not read its data")
        error.add_note("If you replace or delete what cannot be read, add --accept-changed-data")
        raise error

    def _log_and_save(self, loss: torch.Tensor, should_stop: bool, signals: list[int]) -> None:
        trainer, config, report, step = self.trainer, self.config, self.report, self.trainer.steps
        is_last = step == config.steps
        should_save = is_last or step % config.checkpoint_every == 0
        should_evaluate = not should_stop and config.eval.every is not None and step % config.eval.every == 0
        if report:
            report.advance_progress(config.steps)
        if should_stop or should_save or should_evaluate or step % config.log_every == 0:
            tally = trainer.world.all_reduce_sum(trainer.loss_histogram)
            trainer.loss_histogram.zero_()
            if report:
                held_out = (
                    should_save or should_evaluate or step % (_LINES_BETWEEN_HELD_OUT_LOSSES * config.log_every) == 0
                )
                report.log_metrics(
                    tally, held_out=held_out and not should_stop, evaluate=should_evaluate, signals=signals
                )
        if not should_save:
            return
        # Steps skipped for an overflow are no fault if the loss scale, or the fallback from fp16, has yet to react.
        can_recover = trainer.update.scale_loss and (trainer.can_leave_fp16 or loss.isfinite())
        skipped_count = trainer.world.all_reduce_max(0 if can_recover else int(trainer.update.idle))
        if is_last and skipped_count >= min(_MAX_FINAL_SKIPPED_STEPS, step - self._first_step):
            trainer.check_health()
            raise make_stalled_error(step, skipped_count)
        # While steps are being skipped, the last healthy checkpoint is not replaced.
        if report and not should_stop and (is_last or not skipped_count):
            self._save_checkpoint()
            report.write_images()

    def _set_last_step(self, step: int) -> None:
        """End the run at `step`, and with it a learning-rate decay that follows the run's length."""
        flags, update = {"steps": step}, self.config.update
        if update.decay_steps == self.config.steps and "decay-steps" not in (self.config.stated or {}):
            flags = dict.fromkeys(("steps", "decay-steps"), max(step, (update.warmup_steps or 0) + 1))
            self.trainer.update.decay_steps.fill_(flags["steps"])
        if flags["steps"] != self.config.steps:
            self.config = apply_flags(self.config, flags)

    def _save_checkpoint(self) -> None:
        """Collective if the network is sharded."""
        trainer, run, previous_step, is_sharded = self.trainer, self.run, self._saved_step, self.config.is_sharded
        if not (trainer.world.is_main_process or is_sharded):
            return
        minutes = None if self.deadline is None else self.deadline.get_remaining_minutes()
        config = replace(read_trainer_settings(self.config, trainer), minutes=minutes)
        if previous_step:
            self._keep_checkpoint(previous_step)
        trainer.save(run.get_checkpoint_path(is_sharded=is_sharded), {"run": describe_run(config, self.data)})
        self._saved_step = trainer.steps
        if trainer.world.is_main_process:
            run.remove_checkpoint(is_sharded=not is_sharded)
            if not previous_step or config != self.config:  # After the first checkpoint, a missing one is a lost one.
                run.write_config(config, self.data)

    def _keep_checkpoint(self, step: int) -> None:
        """Copy the checkpoint of `step`, which is about to be replaced, if --keep or changed settings call for it."""
        world, is_pinned = self.trainer.world, self.has_changed_settings and step == self._first_step
        if not (is_pinned or self.config.keep):
            return
        self.trainer.check_health()  # Before a kept checkpoint is deleted.
        if world.is_main_process and is_pinned:  # No health check can tell whether the new settings are worse.
            self.run.pin_checkpoint(step)
            print(f"step {step:,}, from before the change, is kept as {self.run.get_kept_path(step)}")
        elif world.is_main_process:
            self.run.keep_checkpoint(step, self.config.keep)
        if self.config.is_sharded:
            world.all_reduce_max(0)  # No rank may write its shard during the copy.

    def format_resume_advice(self, run: RunDirectory) -> str:
        step = self._saved_step
        state = f"Step {step:,} is saved; continue" if step else "Nothing was saved yet; start again"
        return f"{state} with {format_resume_flags(run, self.config)}"
