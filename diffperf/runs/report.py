"""A run's outputs: the progress bar, the log, trackers, images and periodic evaluation."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor

from diffperf import ops
from diffperf.data.batches import Batch
from diffperf.data.dataset import Dataset, DataSummary
from diffperf.evaluation.scorer import Scorer
from diffperf.model_utils.conditions import map_rows
from diffperf.runs.build import count_parameters, get_step_conditions
from diffperf.runs.config import Config
from diffperf.runs.log import append_record, read_records
from diffperf.runs.model import TrainedModel
from diffperf.runs.plots import save_grid, save_loss_plot, to_pixels
from diffperf.runs.run_directory import RunDirectory
from diffperf.runs.text_to_image import TextToImageTask
from diffperf.runs.trackers import extract_scalars, import_trackers
from diffperf.runtime.files import write_atomically
from diffperf.training.trainer import Trainer

PREVIEW_SAMPLES = 64
MAX_PREVIEW_STEPS = 50
MAX_PREVIEW_CLASSES = 16


def _to_json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


class Report:
    """The constructor imports the extras and loads the feature network, and writes nothing.

    Only the main process enters `open_outputs`. A sharded network needs every rank in each forward pass, so the
    other ranks then call `log_metrics` and `write_images` too, and discard the results.
    """

    def __init__(
        self,
        trainer: Trainer,
        config: Config,
        data: DataSummary,
        dataset: Dataset,
        held_out: Batch | None,
        task: TextToImageTask | None = None,
    ) -> None:
        self._task = task
        self._trainer, self._config, self._data, self._held_out = trainer, config, data, held_out
        self._batch_size = config.batch_size // (trainer.world.size * config.accumulate)
        self._batch_size = min(self._batch_size, config.micro_batch_size or self._batch_size)
        self._is_writer = trainer.world.is_main_process
        self._tracker_factories = import_trackers(config) if self._is_writer else []
        self._noun = "images" if data.images else "samples"
        if config.eval.every:
            trainer.objective.count_network_calls(config.eval.steps)  # Raises for steps that the sampler cannot take.
        if config.eval.every and self._is_writer:
            count, samples = min(config.eval.reference_samples, len(dataset)), config.eval.samples
            self._scorer = Scorer(
                config.eval.features,
                dataset,
                trainer.device,
                reference_count=count,
                sample_count=samples,
                vae=config.vae,
            )
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._progress, self._status = Progress(*columns), ""
        self._start_time = time.perf_counter()

    @contextmanager
    def _use_ema_model(self) -> Iterator[TrainedModel]:
        with self._trainer.use_average() as network:
            yield TrainedModel(network, self._config, self._data)

    @contextmanager
    def open_outputs(self, run: RunDirectory, changed: dict[str, Any]) -> Iterator[None]:
        """Open the progress bar and the trackers. The next line of the log records what was `changed` on resuming."""
        self._run, self._changed, first_step = run, changed, self._trainer.steps
        self._print_header()
        self._logged_step, self._start_time = first_step, time.perf_counter()
        self._bar = self._progress.add_task("", total=self._config.steps, completed=first_step)
        with ExitStack() as stack:
            self._trackers = [stack.enter_context(each(run.path, first_step)) for each in self._tracker_factories]
            stack.enter_context(self._progress)
            yield

    def _print_header(self) -> None:
        trainer, config, noun, device = self._trainer, self._config, self._noun, self._trainer.device
        processes = f", {trainer.world.size} processes" if trainer.world.size > 1 else ""
        parameter_count = count_parameters(trainer.network)
        source = f"{self._data.count:,} {noun}" if self._data.count else f"a stream of {noun}"
        arithmetic = f"precision {config.precision}, CUDA graphs {'on' if config.cuda_graphs else 'off'}"
        print(f"{config.objective} on {source}, with {parameter_count:,} parameters, {arithmetic}")
        print(f"backend: {ops.select_backend(device, config.backend)} on {device}{processes}")
        for flag, (before, now) in self._changed.items():
            print(f"--{flag} changes from {before} to {now}")
        if config.held_out:
            print(f"{config.held_out:,} {noun} are held out")
        length = f"on, for {config.minutes:.3g} minutes" if config.minutes else f"to {config.steps:,}"
        print(f"steps {trainer.steps:,} {length}, into {self._run.path}", flush=True)

    def advance_progress(self, total: int) -> None:
        if self._is_writer:
            self._progress.update(self._bar, advance=1, total=total)

    def log_metrics(self, tally: Tensor, *, held_out: bool, evaluate: bool, signals: list[int]) -> None:
        """Write one line for the steps since the last, whose losses by time bin are in `tally`."""
        (sums, counts), update, step = tally, self._trainer.update, self._trainer.steps
        loss = (sums.sum() / counts.sum()).item()
        seconds, scores = time.perf_counter() - self._start_time, dict[str, Any]()
        if held_out and self._held_out:
            scores["held_out_loss"] = _to_json_number(self._compute_held_out_loss(self._held_out))
        if evaluate and math.isfinite(loss):
            with suppress(InterruptedError, FloatingPointError):
                scores["evaluation"] = self._evaluate(step, signals)
        if not self._is_writer:
            return
        images_per_second = (step - self._logged_step) * self._config.batch_size / seconds
        record: dict[str, Any] = {
            "step": step,
            "loss": _to_json_number(loss),
            "images_per_second": round(images_per_second, 1),
            "grad_norm": _to_json_number(update.grad_norm.item()),
            "lr": update.lr.item(),
            "skipped_steps": update.skipped.item(),
            "loss_scale": update.loss_scale.item(),
            "loss_by_time": [_to_json_number(mean) for mean in (sums / counts).tolist()],
            **scores,
        }
        if self._changed:
            record["changed"], self._changed = self._changed, {}
        append_record(self._run.metrics, record)
        self._log_to_trackers(extract_scalars(record))
        self._status = f"loss {loss:.4g}, {images_per_second:,.0f} {self._noun}/s"
        self._progress.update(self._bar, description=self._status)
        self._logged_step, self._start_time = step, time.perf_counter()

    def write_images(self) -> None:
        """Redraw samples.png and loss.png."""
        save_preview = self._sample_preview() if self._data.images else None
        if not self._is_writer:
            return
        if save_preview:
            with write_atomically(self._run.samples_image) as partial:
                save_preview(partial)
            self._log_to_trackers({"samples": self._run.samples_image})
            if self._config.keep:
                self._run.keep_samples_image(self._trainer.steps)
        with write_atomically(self._run.loss_plot) as partial:
            save_loss_plot(read_records(self._run.metrics), partial)
        if self._status:
            self._progress.print(f"saved step {self._trainer.steps:,}: {self._status}", highlight=False)
        self._start_time = time.perf_counter()

    def _compute_held_out_loss(self, batch: Batch) -> float:
        total, row_count, conditions = 0.0, len(batch.x0), get_step_conditions(self._config, batch)
        group_size = self._trainer.objective.group_size
        batch_size = group_size * math.ceil(self._batch_size / group_size)
        for start in range(0, row_count, batch_size):
            select_rows = itemgetter(slice(start, start + batch_size))
            x0, selected = select_rows(batch.x0), map_rows(select_rows, conditions, row_count)
            total += self._trainer.held_out_loss(x0, start, **selected).item() * len(x0)
        return total / row_count

    def _sample_preview(self) -> Callable[[Path], None]:
        """Sample, and return the function that writes the image. Only a text-to-image run decodes its latents."""
        with self._use_ema_model() as model:
            if task := self._task:
                latents = task.sample_preview(model.network)
                return lambda path: task.save_preview(latents, model.default_steps, path)
            num, steps = PREVIEW_SAMPLES, min(model.default_steps, MAX_PREVIEW_STEPS)
            if model.classes > 1:
                rows = min(model.classes, MAX_PREVIEW_CLASSES)
                model.data, num = replace(model.data, class_counts=(1,) * rows), rows * math.isqrt(num)
            samples = np.concatenate(list(model.generate_samples(num=num, batch_size=self._batch_size, steps=steps)))
            return lambda path: save_grid(to_pixels(samples), path, model.get_labels(range(num)))

    def _check_batches(self, batches: Iterator[np.ndarray], signals: list[int]) -> Iterator[np.ndarray]:
        """Abort an evaluation on a stop signal or on non-finite samples, on all ranks that take part at once."""
        reduce_max = self._trainer.world.all_reduce_max if self._config.is_sharded else int
        for batch in batches:
            if reduce_max(len(signals)):  # A job scheduler allows only seconds for the checkpoint.
                raise InterruptedError
            if reduce_max(int(not np.isfinite(batch).all())):  # The trainer decides whether that ends the run.
                raise FloatingPointError
            yield batch

    def _evaluate(self, step: int, signals: list[int]) -> dict[str, Any]:
        with self._use_ema_model() as model:
            steps, generate = (
                self._config.eval.steps or model.default_steps,
                model.generate_images if self._is_writer else model.generate_samples,
            )
            batches = generate(num=self._config.eval.samples, batch_size=self._batch_size, steps=steps)
            if not self._is_writer:
                deque(self._check_batches(batches, signals), maxlen=0)
                return {}
            result = self._scorer.score(self._check_batches(batches, signals))
        result |= {"seed": 0, "sampling_steps": steps, "reference_key": self._scorer.key}
        line = "step {step:,}: distance {distance:.4g} ({features}, {samples:,} samples, seed {seed})"
        self._progress.print(line.format(step=step, **result), highlight=False, markup=False, emoji=False)
        return result

    def _log_to_trackers(self, values: dict[str, Any]) -> None:
        for log_values in self._trackers:
            log_values(self._trainer.steps, values)
