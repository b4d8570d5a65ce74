"""An exponential moving average (EMA) of a network's trainable parameters, and computing with it.

Nothing else of the network is copied, so nothing can go stale, and frozen weights are held once.
"""

import copy
import gc
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.model_utils.modes import overrides_train_method, temporary_mode, unmerge_adapters
from diffperf.optim.adam import run_sgd
from diffperf.runtime.dtensors import get_local_tensors
from diffperf.runtime.torch_internals import (
    buffer_table,
    foreach_copy_,
    foreach_lerp_,
    parameter_table,
    pytree,
    replace_call,
    uncompiled_call,
)
from diffperf.training.live import LiveNetwork


class ExponentialMovingAverage:
    """`tensors` has the average of each trainable parameter by name, with that parameter's layout and sharding."""

    def __init__(self, live: LiveNetwork) -> None:
        self.live = live
        self.tensors = {
            name: nn.Parameter(parameter.detach().clone(), requires_grad=False)
            for name, parameter in live.parameters.items()
        }
        self.local_tensors = get_local_tensors(list(self.tensors.values()))

    def update(self, decay: Tensor | float, found_inf: Tensor) -> None:
        """Move 1 − `decay` of the way to the live weights, unless `found_inf` is 1."""
        weights = self.live.get_local_parameters()
        if not found_inf.is_cpu:
            lerp_on_device(self.local_tensors, weights, decay, found_inf)
        elif not found_inf:
            foreach_lerp_(self.local_tensors, weights, 1 - float(decay))

    def state_dict(self) -> dict[str, Any]:
        """Return the network's state dict, with the averages in place of the trainable parameters."""
        averages = {id(parameter): self.tensors[name] for name, parameter in self.live.parameters.items()}
        state = self.live.network.state_dict(keep_vars=True)
        state = {name: self.tensors.get(name, averages.get(id(value), value)) for name, value in state.items()}
        return {name: value.detach() if isinstance(value, Tensor) else value for name, value in state.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(state[name])

    @contextmanager
    def swap_in(self) -> Iterator[set[int]]:
        """Copy the averages into the live network and put it in evaluation mode, and then restore it exactly.

        Closures, cached views and FSDP2 all see these values. Yields the addresses that `eval()` writes to.
        """
        network = self.live.network
        with (
            unmerge_adapters(network),
            self._copy_into_network(),
            temporary_mode(network, training=False) as written,
            self.live.ensure_resharded(),
        ):
            yield written

    @contextmanager
    def _copy_into_network(self) -> Iterator[None]:
        weights = self.live.get_local_parameters()
        backups = list(map(torch.empty_like, weights))
        with torch.no_grad():
            foreach_copy_(backups, weights)
            foreach_copy_(weights, self.local_tensors)
        try:
            yield
        finally:
            with torch.no_grad():
                foreach_copy_(weights, backups)

    def swap_in_for_target_pass(self) -> AbstractContextManager[Any]:
        """Like `swap_in`, for the target pass of every step. It copies nothing for our own unsharded networks."""
        return self._substitute_parameters() if self.live.is_built_in and not self.live.is_sharded else self.swap_in()

    @contextmanager
    def _substitute_parameters(self) -> Iterator[None]:
        """As `torch.func.functional_call` does. Our networks read each parameter from its module, every time."""
        live, modes = self.live, [module.training for module in self.live.modules]

        def set_state(parameters: Mapping[str, Tensor], training_flags: list[bool]) -> None:
            for table, key, name in live.parameter_slots:
                table[key] = parameters[name]
            for module, is_training in zip(live.modules, training_flags, strict=True):
                vars(module)["training"] = is_training

        try:
            set_state(self.tensors, [False] * len(modes))
            yield
        finally:
            set_state(live.parameters, modes)

    def build_module(self) -> nn.Module:
        """Return a frozen network of the user's class in evaluation mode, on the averages and the live buffers."""
        network, modules = self.live.network, list(self.live.network.modules())
        merged_into: set[int] = set()
        if overrides_train_method(modules):
            with self.swap_in() as merged_into:
                pass
        own = {id(parameter): self.tensors[name] for name, parameter in self.live.parameters.items()}
        memo: dict[int, Any] = {}
        with unmerge_adapters(network):
            for tensor in chain.from_iterable(map(_get_tensors, modules)):
                if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                    memo[id(tensor)] = tensor  # Such as a quantised base.
                    continue
                shared = own.get(id(tensor), tensor).detach()
                if shared.untyped_storage().data_ptr() in merged_into:
                    shared = shared.clone()  # Or an `eval()` of the copy would merge into the live network.
                is_parameter = isinstance(tensor, nn.Parameter)
                memo[id(tensor)] = nn.Parameter(shared, requires_grad=False) if is_parameter else shared
            clone = copy.deepcopy(network, memo)
        for module in clone.modules():
            module.training = False
        if overrides_train_method(modules) or _may_reference_original(memo):
            replace_call(clone, _LiveNetworkCall(clone, self))
        return clone


def lerp_on_device(averages: list[Tensor], weights: list[Tensor], decay: Tensor | float, found_inf: Tensor) -> None:
    """Like `_foreach_lerp_` with the weight 1 − `decay`, which that function would read on the host.

    SGD's kernel reads `lr` on the device, and with these options it computes average − lr · (average − weight).
    """
    lr = (1 - decay).float() if isinstance(decay, Tensor) else torch.full_like(found_inf, 1 - decay)
    run_sgd(averages, weights, lr, found_inf, weight_decay=1.0, maximize=True)


class ShardedAverage:
    """`Trainer.average` for a sharded network, which cannot be copied. Call each method on every rank."""

    def __init__(self, average: ExponentialMovingAverage) -> None:
        self._average, self._network, self.state_dict = average, average.live.network, average.state_dict

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._run("__call__", *arguments, **keywords)

    def save_pretrained(self, *arguments: Any, **keywords: Any) -> None:
        self._run("save_pretrained", *arguments, **keywords)

    def save_lora_weights(self, *arguments: Any, **keywords: Any) -> None:
        self._run("save_lora_weights", *arguments, **keywords)

    def _run(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._average.swap_in(), torch.no_grad():
            return getattr(self._network, method)(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a sharded trainer's average has no {name}; use `with trainer.use_average() as network:`")


class _LiveNetworkCall:
    """Calls the live network in place of its copy, which has neither its closures nor what its `eval()` prepares."""

    def __init__(self, clone: nn.Module, average: ExponentialMovingAverage) -> None:
        self._clone, self._average = clone, average
        self._addresses = [parameter.data_ptr() for parameter in clone.parameters()]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or self._is_independent():
            return uncompiled_call(self._clone)(*arguments, **keywords)
        inputs = (leaf for leaf in pytree.tree_leaves((arguments, keywords)) if isinstance(leaf, Tensor))
        if torch.is_grad_enabled() and any(leaf.requires_grad for leaf in inputs):
            return uncompiled_call(self._clone)(*arguments, **keywords)  # A backward pass would find the live weights.
        with self._average.swap_in(), torch.no_grad():
            return self._average.live.network(*arguments, **keywords)

    def _is_independent(self) -> bool:
        """Return whether the copy has been moved, cast or given other layers, and so no longer follows the EMA."""
        return [parameter.data_ptr() for parameter in self._clone.parameters()] != self._addresses


def _get_tensors(module: nn.Module) -> list[Tensor]:
    """Include plain attributes, such as the weight that the older `weight_norm` computes, which cannot be copied."""
    values = chain(parameter_table(module).values(), buffer_table(module).values(), vars(module).values())
    return [value for value in values if isinstance(value, Tensor)]


def _may_reference_original(memo: dict[int, Any]) -> bool:
    """`deepcopy` shares functions and weak references, and lists what it has copied under the memo's own id."""
    held = gc.get_referents(*memo.get(id(memo), ()))
    functions = (value for value in held if isinstance(value, FunctionType))
    from_users = any(not (function.__module__ or "").startswith("torch.") for function in functions)
    return from_users or any(isinstance(value, weakref.ref) for value in held)
