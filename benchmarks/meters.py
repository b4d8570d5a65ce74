"""Clocks and gauges."""

import functools
import itertools
import statistics
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[], Any]
Timer = Callable[[], float]  # runs something once, and returns the seconds that it took


@functools.cache
def _get_eviction_buffer() -> torch.Tensor:
    return torch.ones(4 * torch.cuda.get_device_properties().L2_cache_size // 4, device="cuda")


def _evict_gpu_cache() -> None:
    _get_eviction_buffer().sum()  # by reading: a write would leave dirty lines for the timed code to pay for


def build_wall_timer(call: Call, device: torch.device) -> Timer:
    """Wall-clock time, host work included. A GPU starts idle and with a cold cache."""

    def timer() -> float:
        if device.type == "cuda":
            _evict_gpu_cache()
            torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return timer


def build_device_timer(call: Call, device: torch.device) -> Timer:
    """The device's own time. On a GPU that is a CUDA graph's replay, with a cold cache."""
    if device.type != "cuda":
        return build_wall_timer(call, device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def timer() -> float:
        _evict_gpu_cache()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return timer


def measure_median_seconds(call: Call, device: torch.device, repeats: int = 9) -> float:
    timer = build_device_timer(call, device)
    return statistics.median(timer() for _ in range(repeats))


@functools.cache
def measure_copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second by a copy that is far larger than the caches."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**26, device=device)
    target = torch.zeros_like(source)
    # By a kernel on a GPU, as in a graph copy_ becomes a slower memcpy node.
    copy = (lambda: torch.mul(source, 1, out=target)) if device.type == "cuda" else lambda: target.copy_(source)
    return 2 * source.nbytes / measure_median_seconds(copy, device)


@functools.cache
def measure_matmul_throughput(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations in a second of torch's large matrix product."""
    side = 4096 if device.type == "cuda" else 1536
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)
    return 2 * side**3 / measure_median_seconds(lambda: torch.mm(left, right, out=out), device)


def profile_kernels(call: Call, row_count: int = 45) -> str:
    """Return the GPU kernels that take most of the call's time, with their launch counts."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    lines = (f"{event.device_time_total:9.0f} µs {event.count:5} × {event.key[:160]}" for event in events[:row_count])
    total_time, total_count = sum(event.device_time_total for event in events), sum(event.count for event in events)
    return "\n".join([f"{total_time:9.0f} µs {total_count:5} × all kernels", *lines])


def measure_peak_bytes(call: Call, device: torch.device) -> int:
    """The most memory that torch has handed out at any moment of the call, beyond what was in use before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))


def measure_saved_bytes(call: Call, model: torch.nn.Module) -> int:
    """What autograd holds when the call's backward pass starts, or else when it returns, apart from the weights."""
    packed, counts = [], []
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def count() -> int:
        storages = (tensor.untyped_storage() for held in packed if (tensor := held()) is not None)
        return sum({each.data_ptr(): each.nbytes() for each in storages if each.data_ptr() not in weights}.values())

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        alias = tensor.detach()
        if not tensor._is_zerotensor():  # Forward mode's absent tangents have no memory.
            packed.append(weakref.ref(alias))
        return alias

    def unpack(tensor: torch.Tensor) -> torch.Tensor:
        if not counts:
            counts.append(count())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        _kept_alive = call()
    return counts[0] if counts else count()
