"""What a trainer puts into a checkpoint, and what it checks before it loads one."""

import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from diffperf.conversion.checkpoints import (
    SIGNATURE_PREFIX,
    check_conversion,
    check_signatures,
    compute_signatures,
    describe_conversion,
    get_frozen_base,
    remove_frozen_base,
    restore_conversion,
)
from diffperf.model_utils.fingerprint import check_fingerprint, compute_fingerprint, restore_input_spec
from diffperf.model_utils.modes import training_mode, unmerge_adapters
from diffperf.runtime.checkpoint import CheckpointReader, find_shape_mismatch, read_training_metadata, save_checkpoint
from diffperf.runtime.dtensors import get_local_tensors
from diffperf.runtime.sharded_checkpoint import run_on_all_ranks, save_sharded_checkpoint
from diffperf.training.normalization import Normalizer
from diffperf.training.optimizers import describe_optimizers, encode_optimizers, load_optimizers
from diffperf.training.update import Update

# Not compared with the trainer's tensors: those that are checked otherwise, or follow from the stored optimizer.
_UNCOMPARED = ("optimizer.", "units.", "second_moment.", "step.", SIGNATURE_PREFIX)


class TrainingState(NamedTuple):
    """The components that a checkpoint stores or identifies. For a sharded network, both methods are collective."""

    update: Update
    normalizer: Normalizer
    prediction_settings: dict[str, Any]
    teacher: nn.Module | None

    def save(self, path: Path, steps: int, notes: dict[str, Any], metadata: dict[str, str]) -> None:
        update, network, base = self.update, self.update.network, get_frozen_base(self.update.network)
        notes |= {
            "meaning": self.prediction_settings,
            "loss_scaled": update.scale_loss,
            "rule": update.config.optimizer,
            "conversion": describe_conversion(network),
            "fingerprint": self._compute_fingerprint(path),
        }
        with unmerge_adapters(network):
            tensors = remove_frozen_base(update.state_dict() | self.normalizer.state_dict(), base)
            tensors |= compute_signatures(base, self.teacher)
            for name, value in tensors.items():
                if not isinstance(value, Tensor):
                    raise TypeError(f"{name} is a {type(value).__name__}, which cannot be saved without a pickle")
            if not update.has_built_in_optimizer:
                notes["optimizer"] = encode_optimizers(update.optimizers, update.live, tensors)
            write = save_sharded_checkpoint if update.live.is_sharded else save_checkpoint
            write(path, tensors, steps, metadata | {"trainer": json.dumps(notes)})

    def _compute_fingerprint(self, path: Path) -> dict[str, Any] | None:
        try:
            with self.update.averages["average"].swap_in():
                return compute_fingerprint(self.update.network)
        except Exception as error:  # The checkpoint is worth more than the check.
            warnings.warn(
                f"loading {path} will not check the network's output, since synthetic inputs raised {error!r}",
                stacklevel=4,
            )
            return None

    def load(self, path: Path, *, takes_optimizer: bool, verify: bool) -> tuple[int, dict[str, Any]]:
        """Restore the state, or raise and leave it unchanged. Return the step count and the checkpoint's notes.

        With `takes_optimizer`, the stored built-in optimizer replaces the trainer's.
        """
        update, network = self.update, self.update.network
        reader, notes = self._open(path), read_training_metadata(path)
        self._check_settings(path, notes, reader, takes_optimizer)
        base = get_frozen_base(network)
        sides = reader.tensors, remove_frozen_base(update.state_dict(), base)
        saved, own = ({name: x for name, x in side.items() if not name.startswith(_UNCOMPARED)} for side in sides)
        if describe_conversion(network) and reader.metadata["version"] in ("1", "2"):
            # Those versions froze the weights under a loaded adapter. Their moments start at zero.
            own = {name: x for name, x in own.items() if name in saved or not name.startswith("first_moment.")}
        if difference := find_shape_mismatch(saved, own):
            raise ValueError(f"{path} belongs to another network or objective: {difference}")
        check_signatures(path, reader.tensors, compute_signatures(base, self.teacher))
        del sides, own

        with torch.no_grad(), training_mode(network):
            if verify and notes["fingerprint"]:
                self._check_output(path, notes, reader)
            self._load_optimizers(notes, reader, takes_optimizer)
            state = update.state_dict()
            stored = {name: tensor for name, tensor in state.items() if name in reader.tensors}
            # An EMA's state includes the network's own buffers, for which the "network." entries count.
            for is_network in (False, True):
                reader.read_into({name: x for name, x in stored.items() if name.startswith("network.") == is_network})
            # Before version 3, all parameters shared one step count.
            trained = (name.removeprefix("first_moment.") for name in stored if name.startswith("first_moment."))
            state |= dict.fromkeys({f"step.{name}" for name in trained} - stored.keys(), update.applied)
            update.load_state_dict(state)
        if not (update.scale_loss and notes["loss_scaled"]):
            update.reset_loss_scale()
        self.normalizer.load_state_dict(reader.tensors)
        restore_conversion(network, notes)
        restore_input_spec(network, notes)
        return reader.step, notes

    def _open(self, path: Path) -> CheckpointReader:
        if not self.update.live.is_sharded:
            return CheckpointReader(path)
        readers: list[CheckpointReader] = []
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        run_on_all_ranks(lambda: readers.append(CheckpointReader(path, rank, world_size)))
        return readers[0]

    def _check_settings(
        self, path: Path, notes: dict[str, Any], reader: CheckpointReader, takes_optimizer: bool
    ) -> None:
        update, normalizer = self.update, self.normalizer
        check_conversion(update.network, notes, path)
        for name, saved in notes["meaning"].items():
            is_checked = name == "time_grid" and notes["conversion"]  # There it may await the training resolution.
            if saved != (own := self.prediction_settings.get(name)) and not is_checked:
                raise ValueError(f"{path} was trained with {name} {saved}, but this trainer has {own}")
        if (was_users := bool(notes["optimizer"])) == update.has_built_in_optimizer:
            raise ValueError(f"{path} was trained {'with' if was_users else 'without'} an optimizer of torch's")
        for key, own in describe_optimizers(update.optimizers, update.live).items() if was_users else ():
            if notes["optimizer"]["layout"][key] != own:
                raise ValueError(f"the optimizers of {path} have other {key} than this trainer's")
        if normalizer.is_stated and normalizer.units.mean is None and "units.mean" in reader.tensors:
            raise ValueError(f"{path} was trained in measured units, but this objective states `sigma_data`")
        rule, own_rule = notes["rule"], update.config.optimizer
        if not takes_optimizer and (rule == "muon") != (own_rule == "muon"):
            raise ValueError(f"{path} was trained with the optimizer {rule}, but this trainer has {own_rule}")

    def _check_output(self, path: Path, notes: dict[str, Any], reader: CheckpointReader) -> None:
        """Give the network the stored EMA for one pass. What that overwrites is kept in host memory meanwhile."""
        network, state = self.update.network, self.update.network.state_dict()
        targets = {f"average.{name}": tensor for name, tensor in state.items()}
        targets = {name: x for name, x in targets.items() if name in reader.tensors and not reader.equals(name, x)}
        local_tensors = get_local_tensors(list(targets.values()))
        backups = [tensor.to("cpu", copy=True) for tensor in local_tensors]
        try:
            reader.read_into(targets)
            network.load_state_dict(state)
            with self.update.live.ensure_resharded():
                check_fingerprint(network, notes, path)
        finally:
            for tensor, backup in zip(local_tensors, backups, strict=True):
                tensor.copy_(backup)
            network.load_state_dict(state)

    def _load_optimizers(self, notes: dict[str, Any], reader: CheckpointReader, takes_optimizer: bool) -> None:
        """Load the user's optimizers, or prepare a built-in one whose state has the stored names."""
        update = self.update
        if update.has_built_in_optimizer:
            # Muon keeps the weights that it had, even if `hidden_weights` would now choose others.
            trained = (name for name in update.live.parameters if f"first_moment.{name}" in reader.tensors)
            hidden_names = [name for name in trained if f"second_moment.{name}" not in reader.tensors]
            update.reset_optimizer(notes["rule"] if takes_optimizer else update.config.optimizer, hidden_names)
        else:
            load_optimizers(update.optimizers, notes["optimizer"], reader.tensors, reader.read_into)
