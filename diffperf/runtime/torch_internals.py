"""Every private name of torch that diffperf needs, since torch may drop one in any release.

Each is looked up once, so a call costs what it costs in torch. One that is missing raises when it is used, and a
feature that cannot do without it asks `get_missing_reason` or `require` before it starts.
"""

import pkgutil
from collections import defaultdict
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

KERNELS, JVP, PATCH = "a compiled back end", "diffperf.jvp", "diffperf.patch"

_missing: dict[str, list[str]] = defaultdict(list)


def _find(path: str, *features: str, otherwise: Any = None) -> Any:
    """Resolve `path`. If it is missing, return `otherwise`, or else a class that raises when it is called."""

    def raise_missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"this part of diffperf needs {path}, which torch {torch.__version__} lacks")

    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        for feature in features:
            _missing[feature].append(path)
        return otherwise or type(path, (), {"__new__": raise_missing})


def get_missing_reason(feature: str) -> str | None:
    names = ", ".join(_missing[feature])
    return f"{feature} needs {names}, which torch {torch.__version__} lacks" if names else None


def require_feature(feature: str) -> None:
    if reason := get_missing_reason(feature):
        raise RuntimeError(reason)


pytree = _find("torch.utils._pytree", JVP, PATCH)
foreach_copy_ = _find("torch._foreach_copy_")
# The public ways to these two are slower, and every call of an op asks.
is_jit_tracing = _find("torch._C._is_tracing", otherwise=lambda: torch.jit.is_tracing())
raw_stream = _find("torch._C._cuda_getCurrentRawStream", otherwise=lambda i: torch.cuda.current_stream(i).cuda_stream)

get_cuda_device = _find("torch._C._cuda_getDevice", otherwise=lambda: torch.cuda.current_device())
_TensorGuards = getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), "TensorGuards", None)

# Active transforms and modes. If a name is missing, one is assumed, for which plain PyTorch is always right.
_find("torch.autograd.forward_ad._current_level", KERNELS, JVP)
is_functorch_active = _find("torch._C._are_functorch_transforms_active", KERNELS, JVP, PATCH, otherwise=lambda: True)
count_dispatch_modes = _find("torch._C._len_torch_dispatch_stack", KERNELS, JVP, otherwise=lambda: 1)
has_function_mode = _find("torch._C._is_torch_function_mode_enabled", PATCH)
is_any_autocast_enabled = _find("torch._C._is_any_autocast_enabled", PATCH)
_dispatch_mode = _find("torch._C._get_dispatch_mode", PATCH)
_PROXY_MODE = _find("torch._C._TorchDispatchModeKey.PROXY", PATCH)
FakeTensor = _find("torch._subclasses.fake_tensor.FakeTensor", JVP)
FunctionalTensor = _find("torch._subclasses.functional_tensor.FunctionalTensor")

# Tensors.
is_lazy_zero = _find("torch.Tensor._is_zerotensor", KERNELS, JVP)
is_batched_gradient = _find("torch._C._functorch.is_legacy_batchedtensor", KERNELS)
is_alias = _find("torch._C._is_alias_of", JVP)
_find("torch.Tensor._version", KERNELS, JVP, PATCH)
_find("torch.Tensor._base", JVP)

# Autograd.
saved_tensor_hooks = _find("torch._C._autograd._top_saved_tensors_default_hooks", KERNELS, JVP, PATCH)
keeps_graph = _find("torch._C._autograd._get_current_graph_task_keep_graph", otherwise=lambda: True)
will_execute = _find("torch._C._will_engine_execute_node", otherwise=lambda node: True)
running_node = _find("torch._C._current_autograd_node", KERNELS)
after_backward_pass = _find("torch.autograd.Variable._execution_engine.queue_callback", KERNELS)
backward_pass_id = _find("torch._C._current_graph_task_id", JVP, PATCH)
count_nodes = _find("torch._C._autograd._get_sequence_nr", JVP)
is_forward_mode_enabled = _find("torch._C._is_fwd_grad_enabled", JVP)
forward_mode_enabled = _find("torch.autograd.forward_ad._set_fwd_grad_enabled", JVP)
load_forward_formulas = _find("torch.autograd.forward_ad._maybe_load_decompositions", JVP)

# A tensor subclass below autograd.
TorchDispatchMode = _find("torch.utils._python_dispatch.TorchDispatchMode", JVP)
TracingContext = _find("torch._guards.TracingContext", JVP)
UnsupportedOperator = _find("torch._subclasses.fake_tensor.UnsupportedOperatorException", JVP)
no_torch_function = _find("torch._C._disabled_torch_function_impl", JVP)
make_wrapper = _find("torch.Tensor._make_wrapper_subclass", JVP)
correct_aliasing = _find("torch.utils._python_dispatch.return_and_correct_aliasing", JVP)
share_storage = _find("torch._functionalize_unsafe_set", JVP)
set_conjugate, set_negative = _find("torch._C._set_conj", JVP), _find("torch._C._set_neg", JVP)
negated_view = _find("torch._neg_view", JVP)
pop_dispatch_mode = _find("torch._C._pop_torch_dispatch_stack", JVP)
push_dispatch_mode = _find("torch._C._push_on_torch_dispatch_stack", JVP)
_set_pointer_error = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)  # only in GPU builds
_Key, _forced_keys = _find("torch._C.DispatchKey", JVP), _find("torch._C._ForceDispatchKeyGuard", JVP)
_included_keys = _find("torch._C._dispatch_tls_local_include_set", JVP)
_excluded_keys = _find("torch._C._dispatch_tls_local_exclude_set", JVP)
schema = attrgetter("_schema")

# Ops that have rules for their tangents. One that is gone needs none.
COPYING_OPS = _find("torch.ops.aten._to_copy"), _find("torch.ops.aten._unsafe_view")
SOFTMAX_OPS = _find("torch.ops.aten._softmax"), _find("torch.ops.aten._safe_softmax")
softmax_backward = _find("torch.ops.aten._softmax_backward_data")
item_op = _find("torch.ops.aten._local_scalar_dense")
cpu_attention = _find("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu")
cpu_attention_backward = _find("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")
flash_attention = _find("torch.ops.aten._scaled_dot_product_flash_attention")
efficient_attention = _find("torch.ops.aten._scaled_dot_product_efficient_attention")
cudnn_attention = _find("torch.ops.aten._scaled_dot_product_cudnn_attention")

# The trainer's update.
fused_adam_, fused_adamw_ = _find("torch._fused_adam_"), _find("torch._fused_adamw_")
fused_sgd_ = _find("torch._fused_sgd_")
foreach_div_, foreach_lerp_ = _find("torch._foreach_div_"), _find("torch._foreach_lerp_")
foreach_norm = _find("torch._foreach_norm")
update_loss_scale_ = _find("torch._amp_update_scale_")
end_graph_allocation = _find("torch._C._cuda_endAllocateToPool")
broadcast_coalesced = _find("torch.distributed._broadcast_coalesced")

# Modules. Every step reads these tables, for which the public generators are too slow.
buffer_table, parameter_table = attrgetter("_buffers"), attrgetter("_parameters")
member_tables = attrgetter("_modules", "_parameters")
uncompiled_call = attrgetter("_call_impl")
has_global_module_hooks = _find("torch.nn.modules.module._has_any_global_hook", PATCH, otherwise=lambda: True)
module_hook_tables = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_transformed() -> bool:
    """Whether forward mode or a transform of torch.func is active."""
    return getattr(forward_ad, "_current_level", 0) >= 0 or is_functorch_active()


def build_tensor_guard(tensors: list[Tensor]) -> Any:
    """Return a function that tests in C++ whether its arguments have the metadata and dispatch keys of `tensors`.

    It also compares the thread's included and excluded dispatch keys. Where torch lacks it, no tensor passes.
    """
    if _TensorGuards is None:
        return lambda *tensors: False
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_making_fx() -> bool:
    return _dispatch_mode(_PROXY_MODE) is not None


def is_in_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, for which torch turns forward mode off."""
    return not is_forward_mode_enabled() and not torch.is_inference_mode_enabled()


def get_function_class(node: Any) -> type | None:
    """The `autograd.Function` that a `grad_fn` belongs to."""
    return getattr(node, "_forward_cls", None)


def is_below_autograd() -> bool:
    return _excluded_keys().has(_Key.AutogradFunctionality)


def above_autograd() -> Any:
    """A context that gives a `__torch_dispatch__` back what torch's forward mode needs."""
    excluded = _excluded_keys()
    for key in (_Key.AutogradFunctionality, _Key.ADInplaceOrView, _Key.ZeroTensor, _Key.Conjugate, _Key.Negative):
        excluded = excluded.remove(key)
    return _forced_keys(_included_keys(), excluded)


def get_version(tensor: Tensor) -> int:
    """It changes with every write that autograd sees. An inference tensor counts none."""
    return -1 if tensor.is_inference() else tensor._version


def get_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def guard_memory(wrapper: Tensor, value: Tensor, message: str) -> None:
    """A wrapper's data pointer is null. Make reading it an error or, where torch cannot, give it the value's memory."""
    if _set_pointer_error is None:
        memory = value.untyped_storage()[:]  # a storage of its own, or torch.compile would take the two for aliases
        share_storage(wrapper, value.new_empty(0).set_(memory, value.storage_offset(), value.shape, value.stride()))
    else:
        _set_pointer_error(wrapper.untyped_storage()._cdata, message)


def patch_dynamo_config(settings: dict[str, Any]) -> Any:
    """Return a context that patches Dynamo's config. Dynamo is slow to import, so it is looked up on use."""
    return _find("torch._dynamo.config.patch")(settings)


def is_compiled_wrapper(module: Any) -> bool:
    return hasattr(module, "_orig_mod")


def is_customised(module: nn.Module) -> bool:
    """Whether `module` has a hook, or a `forward` of its own. Dynamo guards on these tables only through `vars`."""
    own = vars(module)
    hooks = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return True if hooks else "forward" in own


def get_fsdp_policy(module: nn.Module) -> Any:
    """The `MixedPrecisionPolicy` of a unit of FSDP2, or None for any other module."""
    get_state = getattr(type(module), "_get_fsdp_state", None)
    return None if get_state is None else get_state(module)._mp_policy


def get_fabric_precision(module: nn.Module) -> str | None:
    """The precision, such as "bf16-mixed", if `module` is the wrapper that Lightning Fabric returns."""
    return getattr(getattr(vars(module).get("_strategy"), "precision", None), "precision", None)


def is_enabled(autocast: torch.autocast) -> bool:
    return autocast._enabled


def get_output_dtypes(node: Any) -> list[torch.dtype]:
    """The dtypes of the tensors whose `grad_fn` is `node`."""
    return [metadata.dtype for metadata in node._input_metadata]


def intercept_detach(callback: Any) -> Any:
    """Call `callback(tensor)` after any in-place detach of a subclass, or under a dispatch mode.

    `detach_` ends in autograd's kernel, so `__torch_dispatch__` never sees it. Returns a library that must stay alive.
    """
    key, op = _Key.PythonTLSSnapshot, torch.ops.aten.detach_.default

    def detach_(keys: Any, tensor: Tensor) -> Tensor:
        if not is_below_autograd():  # where the op does nothing
            op.redispatch(keys.remove(key), tensor)
        callback(tensor)
        return tensor

    library = torch.library.Library("aten", "IMPL")
    library.impl("detach_", detach_, key.name, with_keyset=True)
    return library


def insert_forward_pre_hook(module: nn.Module, hook: Any, index: int) -> Any:
    """Register `hook` to run after the first `index` pre-hooks of `module`, and return its handle."""
    earlier_keys = list(module._forward_pre_hooks)[:index]
    handle = module.register_forward_pre_hook(hook, prepend=True)
    for key in reversed(earlier_keys):
        module._forward_pre_hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]
    return handle


def replace_call(module: nn.Module, call: Any) -> None:
    """As `module.compile()` does. Torch drops it from copies and pickles."""
    module._compiled_call_impl = call


def attributes_with_own_children(module: nn.Module) -> dict[str, Any]:
    """For a copy of `module` whose submodules can be replaced."""
    return vars(module) | {"_modules": module._modules.copy()}
