"""The check that a block computes what its fused forward pass assumes.

It runs on replicas with random weights, because a zero-initialised convolution or adapter would hide a difference.
Values are compared on a small input, and a trace shows that the same operations run at the real size.
"""

import functools
import math
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from diffperf.patching.blocks import BlockType, FusedLayers
from diffperf.patching.snapshots import ObjectSnapshot, TensorSnapshot, build_replica, snapshot_module
from diffperf.reference.dropout import compute_keep_scale, make_keep_mask
from diffperf.runtime import torch_internals as internals

# Relative errors in float64. EDM's attention computes its backward pass in float32.
TOLERANCES = {"output": 1e-10, "gradient": 1e-5}
CACHE_SIZE = 4096

# A numerical comparison cannot detect a clamp that is not reached, or a branch on a value. It can verify these.
_CASTS = {"to", "type", "type_as", "float"}
_ALLOWED_FUNCTIONS = _CASTS | {
    *("shape", "ndim", "dtype", "device", "size", "dim", "numel", "__len__", "__getitem__", "contiguous"),
    *("view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze", "expand", "tile", "repeat"),
    *("t", "T", "mT", "transpose", "permute", "chunk", "split", "unbind"),
    *("add", "add_", "mul", "mul_", "div", "div_", "addcmul", "matmul", "bmm", "einsum", "linear"),
    *("conv2d", "conv_transpose2d", "avg_pool2d", "interpolate", "group_norm", "silu", "sigmoid", "dropout"),
    *("softmax", "scaled_dot_product_attention"),
}

type Arguments = tuple[tuple[int | str, Any], ...]  # snapshots by position or keyword, the input image first


class CheckResult(NamedTuple):
    """The dtype and memory format of the original block's output, or the `reason` why it cannot be fused."""

    reason: str | None
    dtype: torch.dtype = torch.float32
    memory_format: torch.memory_format = torch.contiguous_format


class _RestrictedMode(TorchFunctionMode):
    """Rejects functions outside `_ALLOWED_FUNCTIONS`, seeds dropout, and keeps float64 tensors in float64."""

    def __init__(self) -> None:
        super().__init__()
        self.seed = torch.tensor([1])
        self.results: list[weakref.ref[Tensor]] = []
        self.trace: list[tuple[Any, ...]] = []  # each call's function name and float arguments

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name not in _ALLOWED_FUNCTIONS:
            raise ValueError(f"it calls {name}")
        if name != "contiguous":  # diffusers calls it for large inputs only.
            floats = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, float)]
            self.trace.append((name, *floats))
        result = (self._apply_dropout if function is F.dropout else function)(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not any(result is argument for argument in args):
            if name in _CASTS and (args[0].dtype, result.dtype) == (torch.float64, torch.float32):
                return args[0]
            self.results.append(weakref.ref(result))
        return result

    def _apply_dropout(self, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        if not training or p == 0 or x.is_meta or x.dtype != torch.float64:  # Only `_compare_results` reads values.
            return x
        return (
            x
            * make_keep_mask(self.seed, math.prod(x.shape[:2]), math.prod(x.shape[2:]), p).view(x.shape)
            * compute_keep_scale(p)
        )


def _call(function: Callable[..., Tensor], arguments: dict[int | str, Any]) -> Tensor:
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return function(*[value for key, value in arguments.items() if isinstance(key, int)], **keywords)


@functools.lru_cache(CACHE_SIZE)
def _compare_results(block_type: BlockType, snapshot: ObjectSnapshot, arguments: Arguments) -> list[Any]:
    """Raise unless both forward passes give the same output and input gradients. Return the original one's trace."""
    generator = torch.Generator().manual_seed(0)

    def sample_tensor(like: TensorSnapshot, bound: float | None = None) -> Tensor:
        bound = bound or 2 / math.sqrt(math.prod(like.shape[1:]))
        return torch.empty(like.shape, dtype=torch.float64).uniform_(-bound, bound, generator=generator)

    def compute_results(output: Tensor) -> list[Tensor]:
        grad_output = torch.arange(output.numel(), dtype=output.dtype).sin().view(output.shape)
        grads = torch.autograd.grad(output, leaves, grad_output, materialize_grads=True)
        # One vector, because the embedding's gradient is rounding noise if each group has one channel.
        return [output.detach().clone(), torch.cat([grad.flatten() for grad in grads])]

    def get_state() -> tuple[Any, ...]:
        return snapshot_module(block, snapshot.cls), *map(
            internals.get_version, (*block.parameters(), *block.buffers())
        )

    block, mode = build_replica(snapshot, sample_tensor), _RestrictedMode()
    inputs = {key: build_replica(value, functools.partial(sample_tensor, bound=1.0)) for key, value in arguments}
    leaves = [value.requires_grad_() for value in inputs.values() if isinstance(value, Tensor)]
    initial_state = get_state()
    with mode:
        output = _call(getattr(block, block_type.method), inputs)
    expected = compute_results(output)
    del output
    if get_state() != initial_state or any(result() is not None for result in mode.results):
        raise ValueError("it modifies its state or stores an intermediate tensor")
    fused_forward = functools.partial(block_type.run, FusedLayers("reference", mode.seed), block)
    results = compute_results(_call(fused_forward, inputs))
    for actual, reference, (name, tolerance) in zip(results, expected, TOLERANCES.items(), strict=True):
        if actual.shape != reference.shape or not (actual - reference).norm() <= tolerance * reference.norm():
            raise ValueError(f"its {name} differs from the known block's")
    return mode.trace


def _trace_forward(block_type: BlockType, snapshot: ObjectSnapshot, arguments: Arguments) -> list[Any]:
    """Return the trace of the original forward pass on the meta device, where any size is free."""

    def create_meta_tensor(like: TensorSnapshot) -> Tensor:
        return torch.empty(like.shape, dtype=torch.float64, device="meta")

    block = build_replica(snapshot, create_meta_tensor)
    inputs = {key: build_replica(value, create_meta_tensor) for key, value in arguments}
    with _RestrictedMode() as mode:
        _call(getattr(block, block_type.method), inputs)
    return mode.trace


@functools.lru_cache(CACHE_SIZE)
def _infer_output_format(
    block_type: BlockType, snapshot: ObjectSnapshot, arguments: Arguments, autocast_dtype: torch.dtype | None
) -> CheckResult:
    """Run the original forward pass on zeros, with the real batch size, dtypes, layouts and device."""

    def create_zeros(like: TensorSnapshot) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    block = build_replica(snapshot, create_zeros)
    inputs = {key: build_replica(value, create_zeros) for key, value in arguments}
    with torch.autocast(arguments[0][1].device.type, autocast_dtype, autocast_dtype is not None), _RestrictedMode():
        output = _call(getattr(block, block_type.method), inputs)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        if output.is_contiguous(memory_format=memory_format):
            return CheckResult(None, output.dtype, memory_format)
    raise ValueError("its output is neither contiguous nor channels-last")


def _crop_arguments(arguments: Arguments, max_batch_size: int) -> Arguments:
    """Return `arguments` with at most `max_batch_size` samples, and 5 × 7 pixels of unchanged parities."""

    def crop(tensor: TensorSnapshot) -> TensorSnapshot:
        shape = list(tensor.shape)
        if shape[:1] == [batch_size]:
            shape[0] = min(batch_size, max_batch_size)
        if len(shape) == 4:
            shape[2:] = min(shape[2], 4 + shape[2] % 2), min(shape[3], 6 + shape[3] % 2)
        return tensor._replace(shape=tuple(shape))

    batch_size = arguments[0][1].shape[0]
    return tuple((key, crop(value) if isinstance(value, TensorSnapshot) else value) for key, value in arguments)


@functools.lru_cache(CACHE_SIZE)
def check_block(
    block_type: BlockType, snapshot: ObjectSnapshot, arguments: Arguments, autocast_dtype: torch.dtype | None
) -> CheckResult:
    """Return whether `block_type.run` can replace the forward pass of the block in `snapshot`, for `arguments`."""

    def run_check() -> CheckResult:
        try:
            trace = _compare_results(block_type, snapshot, _crop_arguments(arguments, max_batch_size=2))
            if trace != _trace_forward(block_type, snapshot, arguments):
                raise ValueError("its operations depend on the size of its input")
            full_batch = _crop_arguments(arguments, max_batch_size=arguments[0][1].shape[0])
            return _infer_output_format(block_type, snapshot, full_batch, autocast_dtype)
        except Exception as error:  # If the call itself is invalid, the original forward pass raises next.
            return CheckResult(f"the check failed: {error}".splitlines()[0])

    # A new thread has none of the caller's grad mode, autocast, dispatch modes or saved-tensor hooks.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(run_check).result()
