"""Sharding a network with FSDP2, one unit at a time, so that no rank holds a whole float32 copy of it.

`torch.distributed.fsdp` is slow to import, so the functions import it when they need it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from diffperf.networks.blocks import Block
from diffperf.runtime.dtensors import is_dtensor
from diffperf.runtime.settings import SettingError
from diffperf.runtime.torch_internals import get_base, get_fsdp_policy, parameter_table, pytree
from diffperf.training.distributed import DistributedContext

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Build modules with their parameters on the meta device and their buffers real, to be filled by `Trainer.load`."""

    def move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(move_to_meta):
        yield


def is_sharded(network: nn.Module) -> bool:
    return any(map(is_dtensor, network.parameters()))


def find_units(network: nn.Module) -> list[nn.Module]:
    """Return the modules whose parameters are gathered together, with each after those that it contains.

    They are the elements of the outermost containers, our `Block`s outside those, the classes that a Hugging Face
    model lists in `_no_split_modules`, and `network` itself.
    """
    listed_classes = {name for module in network.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    use_counts = _count_uses(network)
    units: list[nn.Module] = []

    def visit(parent: nn.Module, is_inside_unit: bool) -> None:
        for module in parent.children():
            is_block = not is_inside_unit and (isinstance(parent, _CONTAINERS) or isinstance(module, Block))
            is_unit = (is_block or type(module).__name__ in listed_classes) and type(module) not in _CONTAINERS
            if is_unit:  # A tied parameter must be in a unit that contains all of its uses.
                own_counts = _count_uses(module)
                is_unit = bool(own_counts) and all(use_counts[key] == count for key, count in own_counts.items())
            visit(module, is_inside_unit or is_unit)
            if is_unit and module not in units:
                units.append(module)

    visit(network, False)
    return [*units, network]


def _count_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def shard_network(
    network: Any, world: DistributedContext, device: torch.device, optimizers: Sequence[Optimizer] = ()
) -> None:
    """Shard `network` in place, with rank 0's weights. Collective: call on every rank.

    `network` may be on any device. Trainable parameters become float32, and those on the meta device become zeros.
    The original tensors are not written to. `optimizers` get the new parameters in place of the original ones.
    """
    from torch.distributed.fsdp import fully_shard

    if device.type == "cuda":
        torch.cuda.set_device(device)
    if is_sharded(network):
        _adopt_sharded_network(network)
        return
    if any(optimizer.state for optimizer in optimizers):
        raise SettingError("`sharding` needs an `optimizer` that has taken no step; continue a run with trainer.load")
    names = {id(parameter): name for name, parameter in network.named_parameters()}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    group_names = [[names.get(id(parameter)) for parameter in group["params"]] for group in groups]

    assert dist.group.WORLD is not None
    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, device.type)
    upcasts_frozen = getattr(network, "shares_pretrained_weights", False)
    for unit in find_units(network):
        world.broadcast(_copy_parameters(unit, device, upcasts_frozen))
        unit.register_forward_hook(_copy_views)
        # Parameters are gathered in float32 and cast by autocast, so the arithmetic is that of one process. The root
        # is resharded too, or it would go on computing with the EMA's weights after a pass without gradients.
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    world.broadcast(list(network.buffers()))
    if upcasts_frozen:
        network.shares_pretrained_weights = False

    sharded = dict(network.named_parameters())
    for group, own_names in zip(groups, group_names, strict=True):
        group["params"] = [sharded.get(name, old) for name, old in zip(own_names, group["params"], strict=True)]


def _copy_parameters(unit: nn.Module, device: torch.device, upcasts_frozen: bool) -> list[Tensor]:
    """Replace the parameters that are not sharded yet by contiguous copies on `device`, and return those."""
    originals = {id(parameter): parameter for parameter in unit.parameters() if not is_dtensor(parameter)}
    copies: dict[int, Tensor] = {}
    for key, original in originals.items():
        is_upcast = original.is_floating_point() and (original.requires_grad or upcasts_frozen)
        dtype = torch.promote_types(original.dtype, torch.float32) if is_upcast else original.dtype
        data = torch.empty(original.shape, dtype=dtype, device=device)
        data = data.zero_() if original.is_meta else data.copy_(original.detach())
        copies[key] = nn.Parameter(data, original.requires_grad)
    for table in map(parameter_table, unit.modules()):
        table.update({name: copies[id(parameter)] for name, parameter in table.items() if id(parameter) in copies})
    return list(copies.values())


def _copy_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place op on a view would drop the hook with which FSDP2 gathers the unit for its backward pass."""

    def is_view(value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and get_base(value) is not value

    has_view = any(map(is_view, pytree.tree_leaves(output)))
    return pytree.tree_map(lambda value: value.clone() if is_view(value) else value, output) if has_view else None


def _adopt_sharded_network(network: Any) -> None:
    """Accept a network to which the user has applied `fully_shard`."""
    if get_fsdp_policy(network) is None:
        raise SettingError("`sharding` needs fully_shard to be applied to the network itself, after its blocks")
    if any(policy and policy.param_dtype for policy in map(get_fsdp_policy, network.modules())):
        raise SettingError("the network's MixedPrecisionPolicy has a param_dtype; remove it, and set `precision`")
    network.set_reshard_after_forward(True)
    for module in filter(get_fsdp_policy, network.modules()):
        module.reshard()
