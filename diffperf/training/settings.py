"""The keywords of `Trainer`. Those of `UpdateConfig` and `StepConfig` are also flags of diffperf.train."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from tyro.conf import DisallowNone

from diffperf.model_utils import Conditions, find_module_attribute
from diffperf.objectives.base import Objective
from diffperf.objectives.checks import takes_seed
from diffperf.optim.muon import DEFAULT_MOMENTUM
from diffperf.runtime.precision import Precision, PrecisionSetting
from diffperf.runtime.settings import (
    Finite,
    Fraction,
    FractionBelowOne,
    NonNegative,
    Positive,
    SettingError,
    check_settings,
)
from diffperf.runtime.torch_internals import is_compiled_wrapper

ADAM_LR, TARGET_DECAY, WARMUP_STEPS, FINE_TUNING_CLIP_NORM = 2e-3, 0.999, 20, 1.0
MUON_LR, MUON_LR_PARAMETERS = 5e-3, 700_000  # Above it, lr falls with the cube root of the parameter count.


@dataclass(frozen=True, kw_only=True)
class UpdateConfig:
    """The optimizer, its learning-rate schedule and the EMAs."""

    optimizer: Literal["muon", "adam", "adamw", "radam"] | None = None
    """Defaults to adam for a pretrained model, else muon, which leaves all but the hidden weights to AdamW."""
    lr: Positive[float | None] = None
    """Learning rate. Defaults to 0.002 for the Adams. Muon's is 0.005, and less above 0.7M parameters."""
    warmup_steps: NonNegative[int | None] = None
    """Steps of linear learning-rate warm-up. Default: 20 for a pretrained model, or Muon on ours; else 0."""
    weight_decay: NonNegative[float] = 0.0
    """Decoupled for Muon and AdamW, an L2 penalty otherwise."""
    adam_eps: Positive[float] = 1e-8
    """The eps in the update's denominator."""
    ema_decay: FractionBelowOne[float] = 0.9999
    """Decay of the EMA that is used for sampling."""
    ema_ramp: Positive[float | None] = 0.05
    """Caps that EMA's half-life at this fraction of the steps so far."""
    target_decay: FractionBelowOne[float | None] = None
    """Decay of the EMA that is TD's target. Defaults to 0.999, which --ema-ramp caps under Muon."""
    betas: FractionBelowOne[tuple[float, float]] = (0.9, 0.999)
    """Decays of the gradient's first and second moment."""
    momentum: FractionBelowOne[float] = DEFAULT_MOMENTUM
    """Muon's momentum."""
    clip_grad_norm: Positive[float | Literal["auto"] | None] = "auto"
    """Clip the gradient to this norm, or not at all if None. auto is 1 for a pretrained model, else None."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after the warm-up."""
    decay_steps: Positive[int | None] = None
    """The step at which the decay ends. The command's default is its last step."""
    final_lr_ratio: Fraction[float] = 0.0
    """The final learning rate, as a fraction of --lr."""

    def check(self) -> None:
        check_settings(self)
        if len(self.betas) != 2:
            raise SettingError(f"`betas` must be two numbers, not {self.betas}")
        if self.lr_schedule == "constant" and (self.decay_steps or self.final_lr_ratio):
            raise SettingError("`decay_steps` and `final_lr_ratio` need `lr_schedule` linear or cosine")
        if self.lr_schedule != "constant" and (self.decay_steps or 0) <= (self.warmup_steps or 0):
            raise SettingError(f"`lr_schedule` {self.lr_schedule} needs `decay_steps` above `warmup_steps`")

    def for_network(self, network: nn.Module) -> "UpdateConfig":
        """Resolve each unset setting. `Trainer` and the command take their defaults from here. It is idempotent."""
        fine_tuning_lr = find_module_attribute(network, "fine_tuning_lr")
        optimizer = self.optimizer or ("adam" if fine_tuning_lr else "muon")
        is_muon, lr = optimizer == "muon", ADAM_LR
        if is_muon:
            relative_size = max(1, sum(parameter.numel() for parameter in network.parameters()) / MUON_LR_PARAMETERS)
            lr = float(f"{MUON_LR / relative_size ** (1 / 3):.2g}")
        # The blocks of our networks start near zero, where a full Muon update is too large.
        warmup_steps = WARMUP_STEPS if fine_tuning_lr or (is_muon and takes_seed(network)) else 0
        defaults: dict[str, Any] = {
            "optimizer": optimizer,
            "lr": fine_tuning_lr or lr,
            "warmup_steps": warmup_steps if self.decay_steps is None else min(warmup_steps, self.decay_steps // 10),
            "target_decay": None if is_muon else TARGET_DECAY,
        }
        resolved = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        if self.clip_grad_norm == "auto":
            resolved["clip_grad_norm"] = FINE_TUNING_CLIP_NORM if fine_tuning_lr else None
        return replace(self, **resolved)

    def compute_lr_factor(self, step: Tensor, decay_steps: Tensor | None = None) -> Tensor | None:
        """Return the schedule's factor on the learning rate in update number `step`, or None if it is always 1."""
        warmup = self.warmup_steps or 0
        factor = (step / warmup).clamp(max=1) if warmup else None
        if self.decay_steps is None:
            return factor
        last = self.decay_steps if decay_steps is None else decay_steps
        progress = ((step - (1 + warmup)) / (last - warmup)).clamp(0, 1)
        if self.lr_schedule == "cosine":
            progress = (progress * (math.pi / 2)).sin().square()
        decay = 1 - progress * (1 - self.final_lr_ratio)
        return decay if factor is None else decay * factor


@dataclass(frozen=True, kw_only=True)
class StepConfig:
    """The forward and backward passes of a step."""

    seed: NonNegative[int] = 0
    """Seeds all noise. In a command, it also seeds the initial weights and the order of the data."""
    precision: PrecisionSetting = "auto"
    """Arithmetic of the network. auto is fp32 on a CPU; on a GPU it is fp16 for built-in networks, the weights' own
    type for a 16-bit model, and otherwise tf32. Weights and EMA stay float32."""
    target_precision: Precision | None = None
    """Arithmetic of the target pass. Defaults to --precision."""
    accumulate: Positive[int] = 1
    """Gradient accumulation: split each process's batch into this many passes, to save memory."""
    micro_batch_size: Positive[int | None] = None
    """The most samples in one pass, to save memory. Below IMM's group size, it costs one more forward pass."""
    sharding: Literal["none", "fsdp"] = "none"
    """fsdp shards the parameters, gradients, optimizer state, EMAs and teacher over the processes, with FSDP2."""
    compile: bool = False
    """Run torch.compile on the network's blocks and on the loss."""
    cuda_graphs: Annotated[bool | None, DisallowNone] = None
    """Replay the whole step as a CUDA graph. By default, wherever one applies and has passed its self-test."""
    patience: Positive[int] = 30
    """Stop once this many steps in a row have had a gradient that is zero or not finite."""
    flips: bool = False
    """Flip half of the images horizontally, without conditioning the network on it."""
    augment: Fraction[float] = 0.0
    """Probability of each transform of EDM's non-leaking augmentation, whose labels the network gets as `augment`."""
    teacher: bool = False
    """In a conversion: distil, by letting the frozen pretrained model step from t to r."""
    guidance: Finite[float] = 1.0
    """In a conversion: the weight of the teacher's classifier-free guidance, which the network learns."""

    @property
    def precisions(self) -> tuple[Precision, Precision]:
        """Of the student's pass and the target's, once auto is resolved."""
        precision = cast(Precision, self.precision)
        return precision, self.target_precision or precision


@dataclass(frozen=True)
class TrainerConfig(UpdateConfig, StepConfig):
    """Adds the settings that only Python can give, and widens four whose flags take fewer types."""

    network: nn.Module
    objective: Objective
    _: KW_ONLY
    backend: str = "auto"
    """The backend of the ops."""
    device: torch.device | str | None = None
    """Where to train. Defaults to the network's device. With `sharding`, the network is moved there block by block."""
    unconditional: Conditions | None = None
    """The conditions that mean "none", for guidance and `condition_dropout`."""
    condition_dropout: FractionBelowOne[float | None] = None
    """Fraction of the student's samples that get `unconditional`. Defaults to 0.1 for a guided objective, else 0."""
    optimizer: str | Optimizer | Sequence[Optimizer] | None = None  # type: ignore[assignment]
    """Also a torch.optim optimiser, or a list of them. Without one, `load` takes the file's."""
    compile: bool | dict[str, Any] = False  # type: ignore[assignment]
    """Also a dict of options for `torch.compile`."""
    teacher: bool | nn.Module = False  # type: ignore[assignment]
    """Also another conversion of the same pretrained model."""
    seed: NonNegative[int | None] = None  # type: ignore[assignment]
    """Defaults to the latest one given to `torch.manual_seed`."""

    def __post_init__(self) -> None:
        network, objective = self.network, self.objective
        if not isinstance(network, nn.Module):
            raise TypeError(f"the network must be an nn.Module, not {type(network).__name__}")
        if isinstance(network, nn.parallel.DistributedDataParallel) or is_compiled_wrapper(network):
            raise TypeError("give the plain network: the Trainer distributes it, and compiles it with compile=True")
        if not isinstance(objective, Objective):
            raise TypeError(f"the objective must be an instance such as diffperf.objectives.IMM(), not {objective!r}")
        check_settings(self)
        if not all(isinstance(optimizer, Optimizer) for optimizer in self.user_optimizers or ()):
            raise TypeError("optimizer must be a name such as adam, a torch.optim optimiser or a list of the latter")
        for name in () if self.has_built_in_optimizer else ("lr", "betas", "weight_decay", "adam_eps", "momentum"):
            if getattr(self, name) != getattr(UpdateConfig, name):
                raise SettingError(f"`{name}` would have no effect: an optimizer of torch's has its own")
        if self.guidance != 1 and self.teacher is False:
            raise SettingError("`guidance` is learnt from the teacher, so it needs `teacher`")

    @property
    def has_built_in_optimizer(self) -> bool:
        return isinstance(self.optimizer, str | None)

    @property
    def user_optimizers(self) -> Sequence[Optimizer] | None:
        optimizer: Any = self.optimizer
        if self.has_built_in_optimizer:
            return None
        return optimizer if isinstance(optimizer, Sequence) else [optimizer]
