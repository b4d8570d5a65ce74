"""The student's and the target's forward pass: precision, dropout masks, compilation and DDP."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from diffperf.model_utils import Conditions, call_network, time_dtype
from diffperf.model_utils.state import preserve_module_state
from diffperf.networks.blocks import compile_blocks
from diffperf.objectives.base import Inputs, Objective
from diffperf.runtime.precision import HALF_TYPES, Precision, autocast_if_needed, set_matmul_precision
from diffperf.runtime.settings import SettingError
from diffperf.training.ema import ExponentialMovingAverage
from diffperf.training.live import LiveNetwork
from diffperf.training.randomness import get_default_generators, preserve_rng_state, use_generator_state


class _FunctionModule(nn.Module):
    """DDP wraps this, so that an objective may call the network any number of times, and under `torch.func`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class Passes:
    """Calls the network for an objective.

    Args:
        live: The student.
        target: The EMA whose weights the target pass uses, or None for the student's.
        precisions: Of the student's pass and the target's.
        compile: The options of `torch.compile`, or None.
        graphed: Whether the step may be captured in a CUDA graph.
    """

    def __init__(
        self,
        live: LiveNetwork,
        target: ExponentialMovingAverage | None,
        precisions: tuple[Precision, Precision],
        compile: dict[str, Any] | None = None,
        graphed: bool = False,
    ) -> None:
        self.precision, self.target_precision = precisions
        network, device = live.network, live.device
        self._device, self._times, self._is_built_in = device, time_dtype(network), live.is_built_in
        self._live, self._network, self._target = live, network, target
        self._student: Any = network
        if compile is not None and self._is_built_in:
            compile_blocks(network, **compile)
        elif compile is not None:
            self._student = partial(torch.compile, dynamic=False)(network, **compile)
        if device.type == "cuda" and "autotune" in str(compile):  # That reads torch's older flag for TF32.
            torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        self._ddp: DistributedDataParallel | None = None

        self._share_masks = target is None and not self._is_built_in
        # Inductor may lay out and number its random ops differently without gradients, so both passes use one graph.
        self._target_has_gradients = self._share_masks and compile is not None
        other_kernels = compile is not None or device.type == "cuda"
        self._masks_may_differ = self._share_masks and other_kernels and len(set(map(HALF_TYPES.get, precisions))) > 1
        self._generators = get_default_generators(device)
        # In a CUDA graph each pass has a generator of its own. With equal seeds, both generate the same masks.
        self.twin_generators = [torch.Generator(device) for _ in range(2 if graphed and self._share_masks else 0)]

    def distribute(self, *, find_unused: bool) -> None:
        self._ddp = DistributedDataParallel(_FunctionModule(self._student), find_unused_parameters=find_unused)

    def sync_gradients_if(self, is_last: bool) -> AbstractContextManager[None]:
        """DDP all-reduces only in the last part of a batch. FSDP2 reduces each part, so it holds no whole gradient."""
        return nullcontext() if is_last or self._ddp is None else self._ddp.no_sync()

    def run(self, objective: Objective, inputs: Inputs, student: Conditions, target: Conditions) -> Any:
        """Let the objective call the networks, each with its conditions."""
        arguments = partial(self._call_student, student), partial(self._call_target, target), inputs
        return self._run_under_ddp(objective.run_networks, *arguments)

    def run_student(self, inputs: Inputs, conditions: Conditions) -> Tensor:
        return self._run_under_ddp(self._call_student, conditions, *inputs.student)

    def run_without_graph(self, objective: Objective, inputs: Inputs, student: Conditions, target: Conditions) -> Any:
        """Like `run`, for outputs that no backward pass follows. Compiled, it uses the graph of `run_student`."""
        with torch.set_grad_enabled(self._student is not self._network):
            passes = partial(self._call_student, student), partial(self._call_target, target)
            return objective.run_networks(*passes, inputs)

    def _run_under_ddp(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments) if self._ddp is None else self._ddp(function, *arguments)

    def _call_student(self, conditions: Conditions, *inputs: Tensor) -> Tensor:
        with self.use_dropout_generator(rewind=False), autocast_if_needed(self.precision, self._device):
            return call_network(self._student, inputs, conditions, self._times)

    def _call_target(self, conditions: Conditions, *inputs: Tensor) -> Tensor:
        with (
            self._use_target_state(),
            self.use_dropout_generator(rewind=True),
            self._forbid_random_ops() if self._masks_may_differ else nullcontext(),
            torch.set_grad_enabled(self._target_has_gradients),
            nullcontext() if self.target_precision == self.precision else set_matmul_precision(self.target_precision),
            autocast_if_needed(self.target_precision, self._device),
        ):
            return call_network(self._student, inputs, conditions, self._times).detach()

    @torch.no_grad()
    def run_without_side_effects(
        self, precision: Precision, inputs: tuple[Tensor, ...], conditions: Conditions
    ) -> Tensor:
        """Run the student, and restore its buffers and the generators."""
        modules = list(self._network.modules())
        with (
            preserve_module_state(modules),
            preserve_rng_state(self._generators),
            self._live.ensure_resharded(),
            autocast_if_needed(precision, self._device),
        ):
            return call_network(self._network, inputs, conditions, self._times)

    def _use_target_state(self) -> AbstractContextManager[Any]:
        """Only the student's pass may change a network's state, and both start from the same."""
        if self._target is not None:
            return self._target.swap_in_for_target_pass()
        return nullcontext() if self._is_built_in else preserve_module_state(self._live.modules)

    @contextmanager
    def _forbid_random_ops(self) -> Iterator[None]:
        """Kernels of two dtypes generate different masks from one state. The first pass shows if there are any."""
        before = self._generators[-1].get_state()
        yield
        if not torch.equal(before, self._generators[-1].get_state()):
            raise SettingError("passes in two dtypes cannot share the masks of stock dropout; omit `target_precision`")
        self._masks_may_differ = False

    def use_dropout_generator(self, *, rewind: bool) -> AbstractContextManager[None]:
        """Return a pass's context. The target's has `rewind`, so that the student's gets the same dropout masks."""
        if self.twin_generators:
            return use_generator_state(self._generators[-1], self.twin_generators[rewind])
        return preserve_rng_state(self._generators) if rewind and self._share_masks else nullcontext()
