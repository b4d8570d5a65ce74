"""Replaying a whole training step as one CUDA graph, which takes Python and kernel launches off the clock."""

import gc
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.backends.self_test import summarize_error
from diffperf.runtime.torch_internals import end_graph_allocation, module_hook_tables, pytree
from diffperf.training.auto_settings import is_replayable

# Compiling, autotuning and the libraries' first allocations must be over before the capture.
EAGER_STEPS = 2


def describe_inputs(inputs: tuple[Any, ...]) -> tuple[list[Any], Any]:
    """Return what a graph fixes of nested inputs: each tensor's dtype and shape, the other values, and the nesting."""
    leaves, structure = pytree.tree_flatten(inputs)
    return [(x.dtype, tuple(x.shape)) if isinstance(x, Tensor) else repr(x) for x in leaves], structure


def copy_inputs(static_inputs: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Copy nested inputs to the fixed addresses that a graph reads, which the first call allocates."""
    static_inputs = static_inputs or pytree.tree_map_only(Tensor, torch.empty_like, inputs)
    (expected, expected_structure), (actual, structure) = describe_inputs(static_inputs), describe_inputs(inputs)
    if structure != expected_structure:
        raise ValueError("a CUDA graph needs the same conditions, in the same order, in every step")
    if actual != expected:
        raise ValueError(
            "a CUDA graph needs tensors of one dtype and shape, and other inputs of one value: "
            f"expected {expected}, got {actual}"
        )
    for destination, source in zip(pytree.tree_leaves(static_inputs), pytree.tree_leaves(inputs), strict=True):
        if isinstance(source, Tensor):
            destination.copy_(source)
    return static_inputs


class NetworkState:
    """The Python state of a network that a graph fixes: modes, attributes, hooks, buffers and `requires_grad`."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._snapshot()

    def _snapshot(self) -> None:
        modules, self._parameters = list(self.network.modules()), list(self.network.parameters())
        attributes = [vars(module) for module in modules]
        # Tables of submodules, buffers and hooks, and those of adapters' scales, change in place.
        tables = [value for each in attributes for value in each.values() if isinstance(value, dict) and value]
        self._views = [table.values() for table in (*attributes, *tables)]
        self._hook_tables = [table for module in modules for table in module_hook_tables(module)]
        self._values = list(chain.from_iterable(self._views))  # Keeps them alive, so that no id is reused.
        self._key = self._compute_key()

    def _compute_key(self) -> tuple[Any, ...]:
        identities = list(map(id, chain.from_iterable(self._views)))
        return identities, sum(map(len, self._hook_tables)), [each.requires_grad for each in self._parameters]

    def refresh(self) -> bool:
        """Return whether the state has changed since the last call."""
        if has_changed := self._compute_key() != self._key:
            self._snapshot()
        return has_changed


class GraphedStep:
    """Wrap a step whose tensor inputs keep their shapes. Every call, from the first, is exactly one step.

    Args:
        step: Takes the batch and other nested inputs, and returns the loss.
        device: The GPU.
        generators: Those that the step draws from, apart from the default one.
        network: The step is captured again when this network's Python state changes between two steps.
        is_optional: Run a step eagerly where a graph does not apply, in place of raising an error.
    """

    def __init__(
        self,
        step: Callable[..., Tensor],
        device: torch.device,
        generators: Sequence[torch.Generator] = (),
        network: nn.Module | None = None,
        *,
        is_optional: bool = False,
    ) -> None:
        self._step, self._device, self._generators, self._is_optional = step, device, generators, is_optional
        self._network_state = None if network is None else NetworkState(network)
        self._stream = torch.cuda.Stream(device)
        self._static_inputs: tuple[Any, ...] = ()
        self._graph: torch.cuda.CUDAGraph | None = None
        self._loss = torch.empty(())
        self._eager_steps_left, self._is_disabled = EAGER_STEPS, False

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self, *inputs: Any) -> Tensor:
        with torch.cuda.device(self._device):
            if self._is_disabled or not self._accepts(inputs):
                return self._run_eagerly(inputs)
            self._static_inputs = copy_inputs(self._static_inputs, inputs)
            if self._network_state and self._network_state.refresh():
                self._graph, self._eager_steps_left = None, EAGER_STEPS
            if self._graph is None and not self._eager_steps_left:
                self._capture()
            if self._graph is None:
                self._eager_steps_left = max(self._eager_steps_left - 1, 0)
                return self._run_eagerly(self._static_inputs)
            self._graph.replay()
            return self._loss.clone()

    def _accepts(self, inputs: tuple[Any, ...]) -> bool:
        """Another batch size, such as an epoch's last, is never an error."""
        if not self._static_inputs:
            return True
        if self._is_optional:
            return describe_inputs(inputs) == describe_inputs(self._static_inputs)
        return len(inputs[0]) == len(self._static_inputs[0])

    def _run_eagerly(self, inputs: tuple[Any, ...]) -> Tensor:
        """Run on the capture's stream, for which the libraries then have their workspaces."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._step(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        if self._network_state:
            self._network_state.refresh()  # What the step itself rebinds is no change by the user.
        return loss.clone()

    def _capture(self) -> None:
        if self._is_optional and (reason := self._find_obstacle()):
            self._disable(reason)
            return
        try:
            self._graph, self._loss = self._record(lambda: self._step(*self._static_inputs))
        except RuntimeError as error:
            if not self._is_optional:
                raise
            self._disable(f"the capture failed ({summarize_error(error)})")
        if self._network_state:
            self._network_state.refresh()

    def _find_obstacle(self) -> str | None:
        if self._network_state and not is_replayable(self._network_state.network):
            return "the network has gained a hook or a layer whose Python code a replay would skip"
        # A graph keeps its activations' memory to itself, and an eager step or sampling then needs as much again.
        if torch.cuda.max_memory_allocated() > torch.cuda.get_device_properties().total_memory / 2:
            return "a step takes over half of the GPU's memory"
        return None

    def _disable(self, reason: str) -> None:
        self._is_disabled = True
        warnings.warn(f"training continues without CUDA graphs: {reason}", stacklevel=2)

    def _record(self, function: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Capture `function` without running it. After a failure, streams and generators work as before."""
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        # Later versions of torch find them by themselves, and plan to drop this method.
        for generator in self._generators if hasattr(graph, "register_generator_state") else ():
            graph.register_generator_state(generator)
        gc.collect()  # Destroying an earlier trainer's graph would invalidate this capture.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            # Under the default mode, a data loader's thread that pins memory would invalidate the capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = function()
            except BaseException:
                self._abort_capture(graph, pool)
                raise
            graph.capture_end()
        return graph, result

    def _abort_capture(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # It was invalidated, and torch has left the allocator and the generators capturing.
            with suppress(RuntimeError):
                end_graph_allocation(torch.cuda.current_device(), pool)
            self._record(lambda: torch.zeros((), device=self._device))  # A complete capture resets the generators.
