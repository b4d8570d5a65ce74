"""Preparing a trainer's network and settings: the device, replication or sharding, the teacher and the defaults."""

from dataclasses import replace

import torch
from torch import nn

from diffperf.conversion.teacher import build_teacher
from diffperf.networks.unet import use_channels_last_weights
from diffperf.objectives import checks
from diffperf.runtime.settings import SettingError
from diffperf.training.auto_settings import resolve_cuda_graphs
from diffperf.training.distributed import DistributedContext
from diffperf.training.live import get_trainable_parameters
from diffperf.training.settings import TrainerConfig
from diffperf.training.sharding import is_sharded, shard_network

GUIDED_CONDITION_DROPOUT = 0.1


def resolve_device(config: TrainerConfig) -> torch.device:
    """Return the stated device, or else the network's. A GPU has its index."""
    name, parameter = next(iter(get_trainable_parameters(config.network).items()))
    device = torch.device(parameter.device if config.device is None else config.device)
    if device.type not in ("cpu", "cuda"):
        source = f"{name} is on" if config.device is None else "`device` is"
        raise SettingError(f"the network must train on the CPU or on one CUDA GPU, but {source} {device}")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is None:
        own = DistributedContext.from_environment().device("cuda")
        return torch.device("cuda", torch.cuda.current_device()) if own.index is None else own
    return device


def distribute_network(config: TrainerConfig, world: DistributedContext, device: torch.device) -> nn.Module | None:
    """Put the network on `device` with rank 0's weights, replicated or sharded. Return the teacher, treated alike."""
    network, shards = config.network, config.sharding == "fsdp"
    if not shards and (is_sharded(network) or getattr(network, "shares_pretrained_weights", False)):
        raise SettingError("the network is sharded, or was converted for that, so `sharding` must be fsdp")
    if shards and config.cuda_graphs:
        raise SettingError("`cuda_graphs` cannot capture a step under `sharding`")
    if config.teacher is True and is_sharded(network):
        raise SettingError("`teacher` cannot copy a sharded network; give the Trainer the network before sharding")
    if not shards:
        use_channels_last_weights(network if config.device is None else network.to(device))
        world.broadcast([*network.parameters(), *network.buffers()])
    teacher = None
    if config.teacher is not False:
        objective = checks.fit_objective_to_network(config.objective, network)
        teacher = build_teacher(network, config.teacher, objective, config.guidance, copy_weights=not shards)
        shard_network(teacher, world, device) if shards else teacher.to(device)
    if shards:
        shard_network(network, world, device, config.user_optimizers or ())
    return teacher


def resolve_config(config: TrainerConfig, world: DistributedContext, device: torch.device) -> TrainerConfig:
    """Resolve the settings that depend on the processes, the device and the objective. Collective."""
    network, objective = config.network, checks.fit_objective_to_network(config.objective, config.network)
    is_one_gpu = device.type == "cuda" and world.size == 1 and config.sharding == "none"
    splits_groups = (config.micro_batch_size or objective.group_size) < objective.group_size
    supports_graphs = is_one_gpu and config.has_built_in_optimizer and not splits_groups
    if config.cuda_graphs and not supports_graphs:
        raise SettingError(
            "`cuda_graphs` needs a GPU, a single process, a built-in optimizer, and no `micro_batch_size` below the "
            "group size"
        )
    unconditional, dropout = config.unconditional or checks.get_null_label(network), config.condition_dropout
    if (dropout or objective.guides_target) and not unconditional:
        raise SettingError(f"guidance and `condition_dropout` need {checks.UNCONDITIONAL}")
    checks.check_guidance(config.guidance, unconditional)
    return replace(
        config,
        device=device,
        cuda_graphs=resolve_cuda_graphs(config.cuda_graphs, network, device, supports_graphs),
        seed=world.broadcast_seed(torch.initial_seed() if config.seed is None else config.seed, device),
        unconditional=unconditional,
        condition_dropout=GUIDED_CONDITION_DROPOUT * objective.guides_target if dropout is None else dropout,
        teacher=config.teacher is not False,  # The user's module would keep its unsharded weights alive.
    )
