"""The user's network while it is trained: its trainable parameters, its modules and their modes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.model_utils.modes import get_eval_modules, set_modes
from diffperf.networks.blocks import has_foreign_layers
from diffperf.objectives.checks import takes_seed
from diffperf.runtime.dtensors import get_local_tensors, is_dtensor
from diffperf.runtime.torch_internals import get_fsdp_policy, member_tables, parameter_table

_AFTER_CONSTRUCTION = "after the Trainer was made; make a new Trainer"


def is_built_in(network: nn.Module) -> bool:
    return takes_seed(network) and not has_foreign_layers(network)


def get_trainable_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that require a gradient, by name. There must be one, and none may be lazy."""
    parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    if not parameters:
        raise ValueError("the network has no parameter that requires a gradient")
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"the parameter {name} has no shape yet; call the network once before training it")
    return parameters


def _prepare_parameters(parameters: dict[str, nn.Parameter]) -> None:
    """Check what the fused kernels need, and make a parameter dense if it is a strided slice of another tensor."""
    first = next(iter(parameters.values()))
    for name, parameter in parameters.items():
        if parameter.dtype != torch.float32:
            raise TypeError(f"the parameter {name} must be float32, not {parameter.dtype}; for 16 bits, set precision")
        if parameter.device != first.device or first.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the network must be on the CPU or on one CUDA GPU, but {name} is on {parameter.device}")
        if getattr(parameter, "device_mesh", None) != getattr(first, "device_mesh", None):
            raise ValueError(f"all trainable parameters must be sharded over one device mesh, but {name} is not")
        if not is_dtensor(parameter) and parameter.stride() != torch.empty_like(parameter, device="meta").stride():
            parameter.data = parameter.data.clone()


class LiveNetwork:
    """The network that is optimised, as opposed to its EMAs.

    Attributes:
        parameters: The trainable parameters by name. They are DTensors if `is_sharded`.
        modules: All modules, cached because `Module.modules` is slow.
        parameter_slots: For each use of a trainable parameter: its module's table, its key there, and its name.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network, self.is_built_in = network, is_built_in(network)
        self.parameters = get_trainable_parameters(network)
        _prepare_parameters(self.parameters)
        self._parameter_list: list[Tensor] = list(self.parameters.values())
        self.is_sharded, self.device = is_dtensor(self._parameter_list[0]), self._parameter_list[0].device
        # The aliases keep the memory allocated, so a parameter that is moved cannot return to the same address.
        self._aliases = [] if self.is_sharded else [parameter.detach() for parameter in self._parameter_list]
        self._eval_modules: set[nn.Module] | None = None
        self._index_modules()
        self.train()

    def _index_modules(self) -> None:
        self.modules = list(self.network.modules())
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        tables = map(parameter_table, self.modules)
        self.parameter_slots = [(t, key, names[id(p)]) for t in tables for key, p in t.items() if id(p) in names]
        self._frozen = [parameter for parameter in self.network.parameters() if not parameter.requires_grad]
        self._member_ids = self._get_member_ids()

    def _get_member_ids(self) -> list[int]:
        """Return the ids of all submodules and parameters. Every step calls this, so the loops are left to C."""
        tables = filter(None, chain.from_iterable(map(member_tables, self.modules)))
        return list(map(id, chain.from_iterable(map(methodcaller("values"), tables))))

    def get_local_parameters(self) -> list[Tensor]:
        """Return the trainable parameters, or this rank's shards of them."""
        return get_local_tensors(self._parameter_list) if self.is_sharded else self._parameter_list

    def ensure_resharded(self) -> AbstractContextManager[None]:
        """Return a context for passes through the network, which leaves a sharded one usable whatever they do."""
        return _ensure_resharded(self.network) if self.is_sharded else nullcontext()

    def check(self) -> None:
        """Raise a RuntimeError if a parameter would silently stop training, or never start."""
        if self._get_member_ids() != self._member_ids or any(map(attrgetter("requires_grad"), self._frozen)):
            now = dict(self.network.named_parameters())
            for name in [*self.parameters, *(name for name, parameter in now.items() if parameter.requires_grad)]:
                if now.get(name) is not self.parameters.get(name):
                    change = "replaced or removed" if name in self.parameters else "added or unfrozen"
                    raise RuntimeError(f"the parameter {name} was {change} {_AFTER_CONSTRUCTION}")
            if self.is_built_in and not is_built_in(self.network):
                raise RuntimeError(f"a layer was added to the network {_AFTER_CONSTRUCTION}")
            self._index_modules()
        if self.has_moved():
            raise RuntimeError(f"the network was moved or cast {_AFTER_CONSTRUCTION}")

    def has_moved(self) -> bool:
        """Return whether a parameter has other memory now, which the EMAs' layouts and a CUDA graph do not follow."""
        expected = list(map(Tensor.data_ptr, self._aliases))
        return not self.is_sharded and list(map(Tensor.data_ptr, self._parameter_list)) != expected

    def train(self) -> None:
        """Undo an `eval()` of the whole network. Parts that were in evaluation mode before it stay so."""
        if self.network.training:
            self._eval_modules = get_eval_modules(self.modules)
            return
        if self._eval_modules is None:  # It came that way, so only a frozen norm shows that its statistics must stay.
            self._eval_modules = set(filter(_is_frozen_norm, self.modules))
        self.network.train()
        set_modes(self.modules, self._eval_modules | get_eval_modules(self.modules))

    def clear_gradients(self) -> None:
        for parameter in self._parameter_list:
            parameter.grad = None

    def increment_versions(self) -> None:
        """Tell caches of the weights about an update, since fused kernels and CUDA graphs leave the versions alone."""
        torch.autograd.graph.increment_version(self._parameter_list)


@contextmanager
def _ensure_resharded(network: Any) -> Iterator[None]:
    """A pass that raises leaves units gathered, and FSDP2 would use those stale weights in the next pass."""
    is_grad_enabled, is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    try:
        # FSDP2 keeps the buffers of its first gather, which training cannot use if they are inference tensors.
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled and not is_inference):
            yield
    finally:
        if not all(map(is_dtensor, network.parameters())):
            if hasattr(network, "reset_iter_state"):  # Older versions of torch lack it.
                network.reset_iter_state()
            for module in filter(get_fsdp_policy, network.modules()):
                module.reshard()


def _is_frozen_norm(module: nn.Module) -> bool:
    parameters = list(module.parameters(recurse=False))
    keeps_statistics = getattr(module, "track_running_stats", False)
    return keeps_statistics and bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
