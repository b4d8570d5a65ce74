"""The tiled MMD of large sets, especially its fallbacks from dot products to differences and to float64."""

import pytest
import torch

from benchmarks.meters import measure_peak_bytes
from diffperf import ops
from diffperf.backends import registry
from diffperf.backends.native import CudaBackend
from diffperf.nn import MMDLoss
from diffperf.reference.mmd import KERNELS
from tests.ops import cases
from tests.ops.backends import Backend
from tests.ops.cases import assert_matches_float64


def test_large_sets_are_accurate_at_a_tiny_gap(backend):
    assert_matches_float64(cases.grouped_mmd(1, (40,), m=97, gap=1e-5).with_options(eps=1e-12), backend)


@pytest.mark.large
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [*((kernel, torch.float32) for kernel in KERNELS), ("laplace", torch.float16), ("laplace", torch.float64)],
)
def test_ragged_tiles_and_coordinates(backend, kernel, dtype):
    tolerances = (1e-11, 1e-11) if dtype == torch.float64 else (1e-5, 1e-4)
    for m, n, size in [(65, 1, 32), (97, 38, 64), (33, 66, 131), (32, 65, 200)]:
        case = cases.grouped_mmd(2, (size,), m, n).map_data(lambda data: data.to(dtype))
        assert_matches_float64(case.with_options(kernel=kernel), backend, tolerances=tolerances)


@pytest.mark.large
@pytest.mark.parametrize("kernel", ["laplace", "rbf"])
@pytest.mark.parametrize("distinct", [2, 128])
@pytest.mark.parametrize("gap", [1e-1, 1e-2, 1e-3, 1e-5])
def test_near_copies_whose_means_differ(backend, kernel, distinct, gap):
    """Two outliers hide the cancellation from the means, and repeated points all round alike."""
    case = cases.grouped_mmd(1, (64,), distinct, gap=gap).map_data(lambda z: z.repeat_interleave(128 // distinct, 1))
    case.data["x"][0, 0] += 1e4
    case.data["y"][0, 0] -= 1e4
    assert_matches_float64(case.with_options(kernel=kernel, eps=1e-12), backend)


@pytest.mark.large
@pytest.mark.parametrize(("unit", "eps"), [(1e25, 1e-8), (1e-25, 0.0)])
def test_squared_distances_beyond_float32(backend, unit, eps):
    case = cases.grouped_mmd(1, (64,), 70, 40).map_data(lambda data: data * unit)
    assert_matches_float64(case.with_options(kernel="energy", eps=eps), backend)


@pytest.mark.large
def test_derivatives_below_float32_range(backend):
    case = cases.grouped_mmd(1, (512,), 70, 40).with_options(scale=3.8)
    _, (grad, _) = assert_matches_float64(case, backend, lambda outputs: [torch.full_like(outputs[0], 1e30)])
    assert 0 < grad.abs().max() < 1e-15


def test_cpu_float64_fallback_is_selective_and_thread_count_invariant():
    y = torch.randn(3, 300, 64)
    case = cases.Case(ops.grouped_mmd, {"x": y + 1e-3 * torch.randn_like(y), "y": y}, ("x",), {"scale": 0.1})
    case.data["x"][1] = torch.randn(300, 64)
    cpu, before, grads = Backend("cpu", "cpu"), torch.get_num_threads(), []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        grads += cases.run_case(case, cpu)[1]
    torch.set_num_threads(before)
    (exact,) = cases.run_case(case.map_data(torch.Tensor.double), cpu)[1]
    assert torch.equal(*grads)
    assert [torch.equal(*pair) for pair in zip(grads[0], exact.float(), strict=True)] == [True, False, True]


def make_ill_conditioned_sets(kind, size, gap):
    x, y = torch.randn(2, 1, 70, size)
    jitter, sides = gap * torch.randn_like(x), torch.tensor([1e3, -1e3]).repeat(35)[:, None]
    if kind == "two points almost at the origin":
        x[0, 0], y[0, 0] = 0, 1e-20
    return {
        "permuted copy": (y.roll(9, 1) + jitter, y),
        "collapsed generator": (0.5 * y[:, :1] + jitter, y),
        "repeated points": (x[:, :2].repeat(1, 35, 1), x[:, :2].repeat(1, 35, 1) + 0.02 * y[:, :1]),
        "shared points": (torch.cat([x[:, :50], y[:, :20]], 1), y),
        "distant clusters": (x + sides, y + sides),
        "far from zero": (x + 1e4, y + 1e4),
    }.get(kind, (x, y))


# Below 1e-4, float64 itself cannot resolve a smooth kernel on a permuted copy.
@pytest.mark.parametrize(("kernel", "size", "gap"), [("laplace", 40, 1e-5), ("rbf", 3, 1e-4)])
@pytest.mark.parametrize(
    "kind",
    [
        *("permuted copy", "collapsed generator", "repeated points", "shared points", "distant clusters"),
        *("far from zero", "two points almost at the origin"),
    ],
)
def test_accurate_where_dot_products_cancel(backend, kind, kernel, size, gap):
    x, y = make_ill_conditioned_sets(kind, size, gap)
    case = cases.grouped_mmd(1, (size,), 70).with_data(x=x, y=y)
    assert_matches_float64(case.with_options(kernel=kernel, eps=0.0 if "origin" in kind else 1e-12), backend)


def test_several_scales_in_one_pass(backend):
    def op(x, y, backend):
        return MMDLoss("rbf", [0.01, 0.05], factors=(1, 0.3), unbiased=True, backend=backend)(x, y)

    data = {"x": torch.randn(130, 20), "y": torch.randn(66, 20) + 0.2}
    assert_matches_float64(cases.Case(op, data, ("x", "y")), backend)


@pytest.mark.parametrize(("kernel", "size"), [*((kernel, 24) for kernel in KERNELS), ("laplace", 3), ("rbf", 130)])
def test_triton_falls_back_to_float64_only_for_ill_conditioned_groups(backend, monkeypatch, kernel, size):
    if backend.name != "triton":
        pytest.skip("Triton's own choice")
    from diffperf.kernels import large_sets

    launch_pass, flags = large_sets.launch_pass, []
    monkeypatch.setattr(
        large_sets, "launch_pass", lambda *arguments: flags.append(arguments[-2]) or launch_pass(*arguments)
    )
    case = cases.grouped_mmd(2, (size,), 66, 66).with_options(kernel=kernel)
    x, y = case.data.values()
    x[0, 1], x[0, 2], x[1] = x[0, 0], x[0, 0] + 0.05, y[1] + 1e-3 * x[1]
    assert_matches_float64(case, backend)
    assert flags[-1].tolist() == [0, 1]


def test_cuda_delegates_large_sets(monkeypatch):
    without_sets = registry.LoadedBackend(CudaBackend(None), ("cpu",), "any launch would fail")
    load = registry.load_backend
    monkeypatch.setattr(registry, "load_backend", lambda name: without_sets if name == "cuda" else load(name))
    assert_matches_float64(cases.large_set_mmd(), Backend("cuda", "cuda"))


def test_memory_is_linear_in_point_count():
    def measure_peak(count):
        x, y = torch.randn(2, count, 4, requires_grad=True)
        return measure_peak_bytes(lambda: MMDLoss("rbf", "median")(x, y).backward(), x.device)

    assert measure_peak(1000) < 4.1 * measure_peak(250)
