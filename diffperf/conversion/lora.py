"""LoRA through peft: adding the adapters, and merging them. Importing this file needs peft."""

import copy
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

ADAPTER = "few_step"


class _AdaptedWeight:
    """Make `weight` include the adapter, for code that reads it, as our U-Net and torch's attention do."""

    @property
    def has_effective_weight(self: Any) -> bool:
        """Whether our U-Net may fuse this layer, which would skip an adapter's dropout and bias."""
        return isinstance(self.lora_dropout[ADAPTER], nn.Identity) and self.lora_B[ADAPTER].bias is None

    @property
    def weight(self: Any) -> Tensor:
        frozen = self.base_layer.weight
        return frozen if self.disable_adapters else frozen + self.get_delta_weight(ADAPTER).to(frozen.dtype)


class Linear(_AdaptedWeight, lora.Linear):
    pass


class Conv2d(_AdaptedWeight, lora.Conv2d):
    pass


def add_adapters(model: nn.Module, rank_or_config: Any) -> None:
    """Freeze `model`, and adapt the layers of a `LoraConfig`, or with a rank all linear layers and convolutions."""
    if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise ValueError("the model has adapters already; merge and unload them, or convert it without lora")
    if isinstance(rank_or_config, LoraConfig):
        config = copy.deepcopy(rank_or_config)
        if config.init_lora_weights not in (True, "gaussian"):
            raise ValueError(f"init_lora_weights={config.init_lora_weights!r} would modify the pretrained weights")
    elif isinstance(rank_or_config, int) and not isinstance(rank_or_config, bool) and rank_or_config > 0:
        config = LoraConfig(r=rank_or_config, lora_alpha=rank_or_config)
    else:
        raise ValueError(f"lora must be a positive rank or a peft.LoraConfig, got {rank_or_config!r}")
    if config.target_modules is None:
        names = [name.replace(".", r"\.") for name, module in model.named_modules() if _is_adaptable(module)]
        config.target_modules = "|".join(names)  # A list would also match the ends of other names.
    inject_adapter_in_model(config, model, ADAPTER)
    for layer in model.modules():
        if type(layer) in (lora.Linear, lora.Conv2d) and not layer.lora_variant:
            layer.__class__ = Linear if type(layer) is lora.Linear else Conv2d


def _is_adaptable(module: Any) -> bool:
    """A subclass with its own forward may not be linear in its weight, as merging needs."""
    if type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return module.groups == 1 and set(module.dilation) == {1} and module.padding_mode == "zeros"
    return type(module).forward is nn.Linear.forward


def disable_new_adapters(model: nn.Module) -> None:
    """Skip the adapters of an untrained copy, whose contribution is zero."""
    for layer in model.modules():
        if isinstance(layer, lora.LoraLayer) and ADAPTER in layer.r:
            layer.enable_adapters(False)


@torch.no_grad()
def merge_layer(layer: Any) -> nn.Module:
    """Return the plain layer inside a peft wrapper, changed in place to compute what the wrapper's forward does."""
    if not isinstance(layer, BaseTunerLayer):  # A trainable copy, of `modules_to_save`.
        names = [name for name in layer.active_adapters if name in layer.modules_to_save]
        return layer.modules_to_save[names[0]] if names and not layer.disable_adapters else layer.original_module
    if layer.disable_adapters and layer.merged:
        layer.unmerge()
    elif not layer.disable_adapters and not layer.merged:  # Once any adapter is merged, forward applies no other.
        layer.merge()
    return layer.get_base_layer()
