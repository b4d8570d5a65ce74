"""`patch`, which overrides a module's `forward` by changing its class to a subclass.

A `forward` stored on the instance would stay bound to the original module in DataParallel's replicas, and would form
a reference cycle that EDM's pickling cannot restore. Hooks would be pickled with the model.
"""

import copy
import functools
import inspect
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from diffperf.backends.registry import is_exporting
from diffperf.patching.block_dispatch import run_fused_block
from diffperf.patching.blocks import BlockType, find_block_type
from diffperf.patching.convolutions import CompiledConvolutionMode, call_with_convolution_mode
from diffperf.patching.reporting import LAYER_NORM_REASON
from diffperf.patching.snapshots import get_stock_class
from diffperf.runtime import torch_internals as internals

BACKENDS = ("auto", "reference", "cpu", "triton")  # The norms have no CUDA kernels.


def _create_method(stock_class: Any, name: str, backend: str, block_type: BlockType | None) -> Any:
    """Return an override of the method `name` that runs the fused block, or else replaces the convolutions."""

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stock_method = getattr(stock_class, name)
        if not torch.compiler.is_compiling():
            output = run_fused_block(block_type, self, stock_class, backend, args, kwargs) if block_type else None
            return call_with_convolution_mode(self, stock_method, backend, args, kwargs) if output is None else output
        if is_exporting() or internals.has_function_mode():
            return stock_method(self, *args, **kwargs)
        with CompiledConvolutionMode(backend):
            return stock_method(self, *args, **kwargs)

    # torch.compile limits the number of graphs per code object, so each class needs its own.
    method.__code__ = method.__code__.replace(co_name=f"{name}_of_{stock_class.__name__}")
    return functools.wraps(getattr(stock_class, name))(method)


@functools.cache
def _create_patched_class(stock_class: Any, backend: str, block_type: BlockType | None) -> type[nn.Module]:
    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = object.__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone

    def create_stock_module(self: nn.Module) -> Any:
        module = object.__new__(stock_class)
        vars(module).update(internals.attributes_with_own_children(self))
        return module

    def reduce(self: nn.Module) -> Any:
        """Pickle the stock module, so that the file loads without diffperf."""
        return create_stock_module(self).__reduce__()

    method_name = block_type.method if block_type else "forward"
    members = {
        method_name: _create_method(stock_class, method_name, backend, block_type),
        "__deepcopy__": getattr(stock_class, "__deepcopy__", deep_copy),
        "__reduce__": reduce,
        "__prepare_scriptable__": getattr(stock_class, "__prepare_scriptable__", create_stock_module),
        "__module__": stock_class.__module__,  # diffusers' pipelines save it as the model's library.
        "__doc__": stock_class.__doc__,
        "_diffperf_stock_class": stock_class,
        "_diffperf_backend": backend,
    }
    # Device maps and sharding policies match the class name.
    return type(stock_class)(stock_class.__name__, (stock_class,), members)


def _is_fusion_candidate(module: nn.Module) -> bool:
    """Return whether `module` appears to be a 2-D convolution or a known block."""
    has_filter = any(weight.ndim == 4 for weight in module.parameters(recurse=False))
    return has_filter or isinstance(module, nn.Conv2d) or find_block_type(module) is not None


def _can_override_forward(module: nn.Module, stock_class: type, is_root: bool) -> bool:
    """Torch's own layers keep their class, which libraries compare exactly. Their parent's mode applies to them."""
    forward = inspect.getattr_static(stock_class, "forward")
    if not inspect.isfunction(forward) or forward is nn.Module.forward or "forward" in vars(module):
        return False
    if is_parametrized(module):  # `remove_parametrizations` expects torch's own subclass.
        return False
    source = forward.__module__ or ""
    is_torch_layer = source.startswith("torch.") and not isinstance(module, nn.Sequential)
    return not is_torch_layer or (is_root and ".nn.modules." in source)


def patch(model: nn.Module, *, backend: str = "auto") -> list[str]:
    """Run the known blocks and the other convolutions of `model` on the fused ops, in place.

    Parameters, state dict keys and strides are unchanged, and outputs and gradients agree to rounding.
    `diffperf.patching.report` shows what is fused. It warns if no module changed.

    Args:
        model: Any module, such as a diffusers U-Net or VAE.
        backend: "auto" leaves small layers to torch. "cpu", "triton" and "reference" fuse at every size.

    Returns:
        The names of the changed modules, as in `model.named_modules()`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.SiLU())
        >>> diffperf.patch(model)  # The root module has the empty name.
        ['']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, such as a pipeline's unet, not {type(model).__name__}")
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    internals.require_feature(internals.PATCH)
    candidate_ids = {id(module) for module in model.modules() if _is_fusion_candidate(module)}
    changed_names, reason = [], "no forward that calls its convolutions can be replaced"
    if not candidate_ids:
        reason = f"it has no 2-D convolution, and {LAYER_NORM_REASON}"
    for name, module in model.named_modules():
        stock_class = get_stock_class(module)
        if getattr(type(module), "_diffperf_backend", None) == backend:
            reason = "it is already patched"
        elif _can_override_forward(module, stock_class, not name) and candidate_ids & set(map(id, module.modules())):
            module.__class__ = _create_patched_class(stock_class, backend, find_block_type(module))
            changed_names.append(name)
    if not changed_names:
        warnings.warn(f"diffperf.patch changed nothing in {type(model).__name__} ({reason})", stacklevel=2)
    return changed_names
