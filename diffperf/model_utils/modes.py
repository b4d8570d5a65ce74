"""Training and evaluation mode, in networks whose `train` does more than set a flag, such as merging an adapter."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from diffperf.model_utils.state import preserve_module_state
from diffperf.runtime.torch_internals import TorchDispatchMode, pytree, schema


def overrides_train_method(modules: Sequence[nn.Module]) -> bool:
    kinds = {type(module) for module in modules}
    return any(kind.train is not nn.Module.train or kind.eval is not nn.Module.eval for kind in kinds)


def get_eval_modules(modules: Sequence[nn.Module]) -> set[nn.Module]:
    return {module for module in modules if not module.training}


def set_modes(modules: Sequence[nn.Module], evaluating: Collection[nn.Module]) -> None:
    """`modules` are in the order of `Module.modules`, where a parent, whose call sets its children, comes first."""
    for module in modules:
        if module.training == (module in evaluating):
            module.eval() if module.training else module.train()


class _WriteLogger(TorchDispatchMode):
    """Logs a copy of each tensor before an op writes to it."""

    def __init__(self) -> None:
        super().__init__()
        self.log: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        parameters, keywords = schema(op).arguments, keywords or {}
        given = dict(zip((parameter.name for parameter in parameters), arguments, strict=False)) | keywords
        written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
        self.log += [(tensor, tensor.clone()) for tensor in pytree.tree_leaves(written) if tensor is not None]
        return op(*arguments, **keywords)


@contextmanager
def temporary_mode(network: nn.Module, *, training: bool) -> Iterator[set[int]]:
    """Set the mode inside the block, and restore the network bit for bit, which merging and unmerging would not.

    Yields the addresses of the storages that the change has written to.
    """
    modules = list(network.modules())
    with preserve_module_state(modules):
        if not overrides_train_method(modules):
            for module in modules:
                vars(module)["training"] = training
            yield set()
            return
        evaluating, pointers = get_eval_modules(modules), [(p, p.data) for p in network.parameters()]
        with _WriteLogger() as writes:
            network.train() if training else network.eval()
        try:
            yield {tensor.untyped_storage().data_ptr() for tensor, _ in writes.log}
        finally:
            set_modes(modules, evaluating)
            for parameter, data in pointers:
                parameter.data = data
            for tensor, before in reversed(writes.log):
                tensor.data.copy_(before)


def unmerge_adapters(network: nn.Module) -> AbstractContextManager[set[int]]:
    """Return a context in training mode if an adapter may have merged itself into its base."""
    may_have_merged = overrides_train_method([module for module in network.modules() if not module.training])
    return temporary_mode(network, training=True) if may_have_merged else nullcontext(set())


@contextmanager
def training_mode(network: nn.Module) -> Iterator[None]:
    """Put every module in training mode, in which adapters are unmerged, and keep what the block writes to weights."""
    modules = list(network.modules())
    evaluating = get_eval_modules(modules)
    network.train()
    try:
        yield
    finally:
        set_modes(modules, evaluating)


def load_unmerged(network: nn.Module, state: dict[str, Tensor]) -> None:
    """Load a state dict of training mode, whatever mode the network is in."""
    with training_mode(network):
        network.load_state_dict(state)
