"""From a batch to gradients on the parameters: the teacher, the network passes, the loss and the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.model_utils import Conditions
from diffperf.model_utils.conditions import drop_conditions, map_rows
from diffperf.model_utils.fingerprint import describe_inputs
from diffperf.model_utils.training_record import record_training
from diffperf.objectives.base import Inputs, RandomInputs
from diffperf.objectives.checks import takes_seed
from diffperf.objectives.micro_batches import backward_in_micro_batches
from diffperf.objectives.teacher import apply_teacher
from diffperf.runtime.precision import autocast, tensor_cores_if_needed
from diffperf.runtime.torch_internals import patch_dynamo_config
from diffperf.training.batch import Batch, count_parts, make_row_selector
from diffperf.training.health import DivergenceCheck
from diffperf.training.passes import Passes
from diffperf.training.settings import TrainerConfig
from diffperf.training.update import Update

TIME_BINS = 10
DYNAMO_SETTINGS = {
    # Dynamo counts each shape of a block, with and without gradients, as a recompilation, and allows only 8.
    "recompile_limit": 256,
    # It would cut a graph at DDP's buckets, and the two passes must run the same graph.
    "optimize_ddp": False,
}


class GradientComputation:
    """Accumulates a batch's gradient. `compile_options` are those of `torch.compile`, or None.

    Attributes:
        tally: Of shape (2, TIME_BINS): the sum and the count of the losses in each bin of time.
        divergence_check: The first pass, from which the health check starts, or None.
    """

    def __init__(
        self,
        config: TrainerConfig,
        update: Update,
        passes: Passes,
        teacher: nn.Module | None,
        compile_options: dict[str, Any] | None,
    ) -> None:
        self._update, self._passes, self._teacher = update, passes, teacher
        self._takes_seed, self._is_compiled = takes_seed(config.network), compile_options is not None
        self._loss: Callable[..., Tensor] = type(config.objective).loss  # Unbound: `load` may replace the objective.
        if compile_options is not None:
            self._loss = partial(torch.compile, fullgraph=True, dynamic=False)(self._loss, **compile_options)
        self.loss_histogram = update.applied.new_zeros(2, TIME_BINS)
        self._loss_sums, self._loss_counts = self.loss_histogram
        self.divergence_check: DivergenceCheck | None = None

    def backward(self, config: TrainerConfig, batch: Batch, dropout_seed: Tensor, rank: int) -> Tensor:
        """Add the gradient of the batch's mean loss to the parameters, and return that loss."""
        group_size, losses = config.objective.group_size, []
        parts = batch.split(group_size, count_parts(config, len(batch.x0) // group_size))
        compiler = patch_dynamo_config(DYNAMO_SETTINGS) if self._is_compiled else nullcontext()
        with (
            compiler,
            tensor_cores_if_needed(self._passes.precision, batch.x0.device),
            self._update.live.ensure_resharded(),
        ):
            for index, part in enumerate(parts):
                seed = dropout_seed + (rank * len(parts) + index) if self._takes_seed else None
                divisor, is_last = len(batch.x0) / len(part.x0), index == len(parts) - 1
                losses.append(self._backward_part(config, part, seed, divisor, is_last))
        return sum(losses[1:], losses[0])

    def _backward_part(
        self, config: TrainerConfig, part: Batch, seed: Tensor | None, divisor: float, is_last: bool
    ) -> Tensor:
        objective, passes, unconditional = config.objective, self._passes, config.unconditional or {}
        x0, draws, row_count = part.x0, part.draws, len(part.x0)
        student = target = part.conditions
        if part.dropped is not None:  # The target keeps its conditions, as in the released code of both papers.
            student = drop_conditions(student, unconditional, part.dropped)
        if self._teacher:  # Its path belongs to the student's conditions, dropped or not.
            x0, draws = self._run_teacher(config, self._teacher, *objective.mask_padding(x0, draws, part.mask), student)
            target = student
        if objective.guides_target:
            target = drop_conditions(target, unconditional)
        inputs = objective.prepare_inputs(x0, draws, config.backend, part.mask)

        def select_conditions(conditions: Conditions, rows: slice | None = None) -> Conditions:
            if rows is not None:
                conditions = map_rows(lambda value: value[rows], conditions, row_count)
            if seed is None:
                return conditions
            return {**conditions, "seed": seed if rows is None else seed + (rows.start << 32)}

        def run_networks(run: Callable[..., Any], rows: slice | None, inputs: Inputs) -> Any:
            conditions = select_conditions(student, rows)
            outputs = run(objective, inputs, conditions, select_conditions(target, rows))
            if self.divergence_check is None and not (x0.is_cuda and torch.cuda.is_current_stream_capturing()):
                self._record_inputs(inputs, conditions, outputs[0], x0)
            return outputs

        def backward_loss(*outputs: Any) -> Tensor:
            losses = objective.rescale_losses(self._loss(objective, *outputs, inputs.loss, config.backend), part.mask)
            mean = losses.mean() if divisor == 1 else losses.mean() / divisor
            with passes.use_dropout_generator(
                rewind=False
            ):  # Checkpointing rewinds the generator here, which a CUDA graph forbids.
                self._update.backward(mean)
            self._record_losses(losses.detach(), objective.compute_time_quantile(draws))
            return mean.detach()

        def backward_student(rows: slice, inputs: Inputs, gradient: Tensor) -> None:
            with passes.sync_gradients_if(is_last and rows.stop >= row_count):
                passes.run_student(inputs, select_conditions(student, rows)).backward(gradient)

        if (config.micro_batch_size or row_count) >= row_count:
            with passes.sync_gradients_if(is_last):
                return backward_loss(*run_networks(passes.run, None, inputs))
        return backward_in_micro_batches(
            inputs,
            config.micro_batch_size or row_count,
            network=config.network,
            run_networks=partial(run_networks, passes.run_without_graph),
            backward_loss=backward_loss,
            backward_student=backward_student,
        )

    def _run_teacher(
        self, config: TrainerConfig, teacher: nn.Module, x0: Tensor, draws: RandomInputs, conditions: Conditions
    ) -> tuple[Tensor, RandomInputs]:
        """Apply the teacher to at most `micro_batch_size` samples at a time."""
        row_count, size = len(x0), config.micro_batch_size or len(x0)
        run = partial(apply_teacher, config.objective, teacher, unconditional=config.unconditional)
        with autocast(self._passes.target_precision, x0.device):
            if size >= row_count:
                return run(x0, draws, conditions, guidance=config.guidance)
            per_sample, results = [draw.repeat_interleave(row_count // len(draw), 0) for draw in draws], []
            for start in range(0, row_count, size):
                select = make_row_selector(start, start + size, row_count)
                own_draws, own_conditions = tuple(map(select, per_sample)), map_rows(select, conditions, row_count)
                results.append(run(select(x0), own_draws, own_conditions, guidance=config.guidance))
        return torch.cat([x for x, _ in results]), (*draws[:-1], torch.cat([each[-1] for _, each in results]))

    def _record_inputs(self, inputs: Inputs, conditions: Conditions, output: Tensor, x0: Tensor) -> None:
        self.divergence_check = DivergenceCheck.from_pass(inputs.student, conditions, output, x0)
        described = {name: value for name, value in conditions.items() if not (self._takes_seed and name == "seed")}
        record_training(self._update.network, inputs=describe_inputs(inputs.student, described))

    def _record_losses(self, losses: Tensor, quantiles: Tensor) -> None:
        bins, losses = (quantiles * TIME_BINS).long().clamp_(0, TIME_BINS - 1), losses.double()
        self._loss_sums.index_add_(0, bins, losses)
        self._loss_counts.index_add_(0, bins, torch.ones_like(losses))
