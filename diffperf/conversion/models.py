"""Model classes: which can be converted, which module embeds the timestep, and what a conversion must change."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from diffperf.conversion.sources import Source
from diffperf.conversion.stride import restore_exact_inputs
from diffperf.model_utils.modes import temporary_mode
from diffperf.networks import DiT, UNet
from diffperf.runtime.torch_internals import is_compiled_wrapper

_TIME_EMBEDDINGS = {
    "UNet1DModel": "time_mlp",
    "UNet2DModel": "time_embedding",
    "UNet2DConditionModel": "time_embedding",
    "DiTTransformer2DModel": r"transformer_blocks\.\d+\.norm1\.emb",
    "SD3Transformer2DModel": "time_text_embed",
    "FluxTransformer2DModel": "time_text_embed",
    "WanTransformer3DModel": r"condition_embedder\.time_embedder",
}
FUSED_PROJECTIONS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}


class InterpolatedEmbedding(nn.Embedding):
    """A learnt embedding of integer timesteps that interpolates linearly between them."""

    def forward(self, input: Tensor) -> Tensor:
        below = input.detach().long().clamp(0, self.num_embeddings - 2)
        low, high = self.weight[below], self.weight[below + 1]
        return low + (input - below)[:, None] * (high - low)


def list_diffusers_classes(model: nn.Module) -> list[str]:
    """Return the names of the diffusers model classes in the MRO of `model`, without importing diffusers."""
    names = [base.__name__ for base in type(model).__mro__ if base.__module__.startswith("diffusers.")]
    return names[: names.index("ModelMixin")] if "ModelMixin" in names else []


def check_model(model: Any, source: Source) -> None:
    name, classes = type(model).__name__, list_diffusers_classes(model)
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, such as a pipeline's unet, not {name}")
    if isinstance(model, nn.parallel.DistributedDataParallel) or is_compiled_wrapper(model):
        raise TypeError(f"model must not be wrapped by torch.compile or DDP, got {name}; pass the module inside")
    if any(isinstance(module, Source) for module in model.modules()):
        raise ValueError("the model is converted already")
    if isinstance(model, UNet | DiT) and hasattr(model.conditioning.time, "second_time"):
        raise ValueError(f"this {name} has a second_time, so it is a few-step network already")
    if next(model.parameters(), None) is None:
        raise ValueError("the model has no parameters")
    _check_weight_storage(model)
    if not classes:
        return
    config: Any = model.config
    inputs, outputs = config.get("in_channels"), config.get("out_channels")
    if inputs and outputs and outputs not in (inputs, 2 * inputs):
        raise ValueError(
            f"cannot convert a model with in_channels={inputs} and out_channels={outputs}; if the other channels "
            "are a condition, wrap it in a module that joins them to the sample"
        )
    if "UNet2DModel" in classes and (config.time_embedding_type == "fourier") != (source.prediction == "score"):
        raise ValueError(
            f"cannot convert a {name} with time_embedding_type={config.time_embedding_type!r} and this source: a "
            "fourier embedding takes σ, and goes with ScoreSdeVeScheduler alone"
        )
    if source.prediction == "flow" and not _find_known_embeddings(model):
        raise ValueError(
            f"cannot convert a {name} of flow matching, since pipelines differ in the scale and the sign of its "
            'timestep; wrap it in a module that fits the source "flow"'
        )
    if source.prediction == "flow" and source.timesteps == 1:
        raise ValueError(f'give a {name} its scheduler as the source: "flow" would call it with a time from 0 to 1')


def _check_weight_storage(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.element_size() == 1:
            raise ValueError(
                f"the parameter {name} is stored as {parameter.dtype}, which cannot train; load the model in "
                "bfloat16, float16 or float32, without enable_layerwise_casting"
            )
    for name, module in model.named_modules():
        hook_names = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
        for hook_name in sorted({"layerwise_casting", "group_offloading"}.intersection(hook_names)):
            raise ValueError(f"{name or 'the model'} has a {hook_name} hook, which replaces weights during a pass")


def count_image_tokens(model: Any, sample_shape: Sequence[int]) -> int:
    """Return the sequence length that a flow transformer makes of one sample."""
    if len(sample_shape) == 2:  # Packed latents.
        return sample_shape[0]
    patch_size = getattr(getattr(model, "config", None), "patch_size", None) or 1
    patch_volume = patch_size**2 if isinstance(patch_size, int) else math.prod(patch_size)
    return math.prod(sample_shape[1:]) // patch_volume


def remove_fused_projections(model: Any) -> None:
    """Undo `fuse_qkv_projections`, because a stock pipeline has no such layers for a LoRA to adapt."""
    fused = [module for module in model.modules() if getattr(module, "fused_projections", False)]
    if fused:
        model.unfuse_qkv_projections()
    for attention in fused:  # diffusers' older attention class keeps the layers.
        attention.fused_projections = False
        for name in FUSED_PROJECTIONS.keys() & dict(attention.named_children()):
            delattr(attention, name)


def prepare_model(model: Any) -> None:
    """Modify `model` in place to take real-valued, unrounded timesteps, and disable its label dropout."""
    classes = list_diffusers_classes(model)
    if "UNet2DModel" in classes and model.config.time_embedding_type == "learned":
        model.time_proj.__class__ = InterpolatedEmbedding
    elif "FluxTransformer2DModel" in classes:
        model.time_text_embed.register_forward_pre_hook(restore_exact_inputs)
    elif "DiTTransformer2DModel" in classes:
        for block in model.transformer_blocks:
            block.norm1.emb.class_embedder.dropout_prob = 0.0


def find_time_embeddings(model: nn.Module, name: str | None) -> list[nn.Module]:
    """Return the modules to whose output t − s is added: the one called `name`, or those known for the class."""
    modules, class_name = dict(model.named_modules(remove_duplicate=False)), type(model).__name__
    hint = f"its modules are {', '.join(list(dict(model.named_children()))[:20]) or 'none'}"
    if name is not None and not (name and name in modules):
        raise ValueError(f"time_embedding is {name!r}, but {class_name} has no such module; {hint}")
    if found := [modules[name]] if name else _find_known_embeddings(model):
        return found
    raise ValueError(f'give time_embedding="name", the module of {class_name} that embeds its time; {hint}')


def _find_known_embeddings(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, UNet | DiT):
        return [model.conditioning.time]
    patterns = [
        _TIME_EMBEDDINGS[class_name] for class_name in list_diffusers_classes(model) if class_name in _TIME_EMBEDDINGS
    ]
    return [module for name, module in model.named_modules() if any(re.fullmatch(each, name) for each in patterns)]


def measure_embedding_width(module: nn.Module, reference: Tensor) -> int:
    """Return the output width for a batch of times or, if `module` needs more inputs, of its last linear layer."""
    for shape in ((2,), (2, 1)):
        ignore_errors = suppress(TypeError, RuntimeError, IndexError, ValueError, AssertionError)
        with ignore_errors, temporary_mode(module, training=False), torch.no_grad():
            output = module.forward(reference.new_ones(shape))
            if isinstance(output, Tensor) and output.ndim >= 2:
                return output.shape[-1]
    if isinstance(module, nn.Embedding):
        raise ValueError("time_embedding names an nn.Embedding of integer timesteps; it must accept real-valued ones")
    if linears := [part for part in module.modules() if isinstance(part, nn.Linear)]:
        return linears[-1].out_features
    raise ValueError("time_embedding must return (batch, width), given the times or from a linear layer")
