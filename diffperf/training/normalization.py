"""Estimating the normalisation statistics from the first batches, and checking that later batches agree with them."""

import torch
from torch import Tensor, nn

from diffperf.model_utils import find_module_attribute
from diffperf.model_utils.normalization import DATA_STD, Normalization, compute_normalization, group_by_feature
from diffperf.model_utils.training_record import get_recorded_normalization, record_training
from diffperf.objectives.base import Objective, zero_padding
from diffperf.training.distributed import DistributedContext

MIN_SAMPLE_COUNT = 16
_MAX_SCALE_RATIO = 10
# A batch outside that ratio adds 1 to a decaying score. The limits are 3 batches if too large, and 22 if too small.
_SCORE_DECAY, _SCORE_LIMITS = 0.9, (2.5, 9.0)


class Normalizer:
    """Maps training batches to the network's scale.

    Attributes:
        units: The normalisation statistics. They are final once `samples` is None.
        samples: The samples so far, with NaN as padding, while there are fewer than MIN_SAMPLE_COUNT.
        scores: Of shape (2,): how often recent batches were too large, and too small.
        is_stated: Whether the objective's `sigma_data` or a conversion fixes the statistics.
    """

    def __init__(
        self, network: nn.Module, objective: Objective, world: DistributedContext, device: torch.device
    ) -> None:
        self._network, self._world, self.scores = network, world, torch.zeros(2, device=device)
        self.is_stated = objective.sigma_data is not None or bool(find_module_attribute(network, "fixed_units"))
        # A pretrained network expects the statistics that it was trained with.
        self._set_units(
            Normalization(*find_module_attribute(network, "source_units") or ())
            if self.is_stated
            else get_recorded_normalization(network)
        )
        self.samples = None if self.is_stated or self.units.mean is not None else torch.empty(0)
        self._checks_batches = not self.is_stated

    def _set_units(self, units: Normalization) -> None:
        self.units = units
        record_training(self._network, units=tuple(units))

    def fit(self, samples: Tensor, mask: Tensor | None) -> None:
        """Fix the statistics from `samples`, and check no later batch against them."""
        self.samples, self._checks_batches = torch.empty(0), False
        self._add_samples(samples, mask, min_count=1)

    def normalize_batch(self, x0: Tensor, mask: Tensor | None) -> Tensor:
        """Return `x0` normalised, with zeros as padding. It also updates the statistics, or else the scores."""
        if self.samples is not None:
            self._add_samples(x0, mask, MIN_SAMPLE_COUNT)
        x0 = zero_padding(self.units.to_model(x0), mask)
        if self._checks_batches and self.samples is None:
            self._update_scores(x0, mask)
        return x0

    def _add_samples(self, x0: Tensor, mask: Tensor | None, min_count: int) -> None:
        """Collective. A sample with no valid element, or with a non-finite one, is left out."""
        rows = x0.masked_fill(x0.isnan(), torch.inf)
        rows = self._world.all_gather_rows(rows if mask is None else rows.masked_fill_(~mask, torch.nan))
        flat = rows.reshape(len(rows), -1)
        rows = rows[~flat.isinf().any(1) & ~flat.isnan().all(1)]
        if self.samples is not None and self.samples.shape[1:] == rows.shape[1:]:
            rows = torch.cat([self.samples, rows])
        if len(rows):
            self._set_units(
                Normalization(*(None if part is None else part.to(x0.device) for part in compute_normalization(rows)))
            )
        self.samples = rows if len(rows) < min_count else None

    def _update_scores(self, x0: Tensor, mask: Tensor | None) -> None:
        values, is_valid = group_by_feature(x0), None if mask is None else group_by_feature(mask)
        count = values.shape[1] if is_valid is None else is_valid.sum(1)
        is_too_large = (values.square().sum(1) > count * (_MAX_SCALE_RATIO * DATA_STD) ** 2).any()
        self.scores.mul_(_SCORE_DECAY)[0].add_(is_too_large)
        if self.units.mean is not None and values.shape[1] >= MIN_SAMPLE_COUNT // 2:
            if is_valid is None:
                ranges = values.amax(1) - values.amin(1)  # About four standard deviations, or 0 for a constant.
            else:
                ranges = values.where(is_valid, -torch.inf).amax(1) - values.where(is_valid, torch.inf).amin(1)
                ranges = ranges.where(is_valid.sum(1) >= MIN_SAMPLE_COUNT // 2, 0)
            self.scores[1].add_(((ranges > 0) & (ranges < DATA_STD / _MAX_SCALE_RATIO)).any())

    def check_scores(self, scores: list[float]) -> None:
        for score, limit, comparison in zip(scores, _SCORE_LIMITS, ("larger", "narrower"), strict=True):
            if score > limit:
                raise ValueError(
                    f"after normalisation, recent batches are over {_MAX_SCALE_RATIO} times {comparison} than the "
                    "first, from which the statistics were taken. Shuffle the data; or give representative samples to "
                    "`trainer.measure_units` before the first step; or normalise it yourself and set `sigma_data`"
                )

    def state_dict(self) -> dict[str, Tensor]:
        state = {"mean": self.units.mean, "scale": self.units.scale, "samples": self.samples}
        state["scores"] = self.scores if self._checks_batches else None
        return {f"units.{name}": tensor for name, tensor in state.items() if tensor is not None}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """A state without statistics means that the data is not normalised."""
        device, names = self.scores.device, ("units.mean", "units.scale")
        self._set_units(Normalization(*(state[name].to(device, copy=True) for name in names if name in state)))
        if not self.is_stated:
            self.samples, self._checks_batches = state.get("units.samples"), "units.scores" in state
            self.scores.copy_(state.get("units.scores", torch.zeros(2)))
