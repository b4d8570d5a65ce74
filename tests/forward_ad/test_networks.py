"""Whole networks inside `diffperf.jvp`: accuracy, memory, precision, compilation and processes."""

import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from functorch.compile import min_cut_rematerialization_partition as min_cut
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import diffperf
from diffperf.forward_ad.dual import Dual
from diffperf.networks import DiT, UNet
from diffperf.networks.blocks import compile_blocks
from diffperf.runtime.precision import set_matmul_precision
from diffperf.training.distributed import register_gloo_exit_delay
from tests.forward_ad.checks import (
    NETWORK_TOLERANCE,
    check_function,
    check_network,
    error,
    flat,
    randomize_parameters,
    results,
)
from tests.forward_ad.test_jvp import StraightThrough, wrapped

SHAPE = (3, 8, 8)
TIMES = {"second_time": "stride", "time_scale": 1}


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.norm = nn.Linear(2, 8), nn.GroupNorm(2, 8)
        self.stem, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def forward(self, x, t, s):
        h = self.stem(x)
        h += self.time(torch.stack([t, s], 1).sin())[:, :, None, None]
        h = F.silu(self.norm(h), inplace=True)
        return self.head(self.layer(h.flatten(2).mT).mT.reshape(h.shape))


def unet(**options):
    return UNet(
        SHAPE,
        **{"channels": 8, "multipliers": (1, 2), "blocks": 1, "attention": (4,), "dropout": 0.2} | TIMES | options,
    )


NETWORKS = {
    "unet": unet,
    "ncsn++": lambda **options: unet(variant="ncsn++", **options),
    "dit": lambda **options: DiT(SHAPE, width=16, depth=2, heads=2, **TIMES, **options),
    "stock": Stock,
}


def inputs():
    return torch.randn(2, *SHAPE), torch.rand(2), torch.rand(2)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=64):
        yield


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_match_float64(name):
    check_network(randomize_parameters(NETWORKS[name]()), *inputs())


@pytest.mark.parametrize("name", ["unet", "dit"])
def test_checkpointed_networks(name):
    check_network(randomize_parameters(NETWORKS[name](recompute=True)), *inputs())


@pytest.mark.parametrize("name", ["unet", "dit", "stock"])
def test_autocast(name):
    def wrap(network):
        return torch.autocast("cpu", torch.bfloat16)(network.forward)

    check_network(randomize_parameters(NETWORKS[name]()), *inputs(), wrap=wrap, tolerance=0.1)


def count_alive_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_sparse]
    return sum({each.untyped_storage()._cdata: each.untyped_storage().nbytes() for each in tensors}.values())


@pytest.mark.parametrize("name", ["unet", "dit", "stock"])
def test_only_what_an_ordinary_pass_saves_is_alive_at_the_end_of_the_pass(name):
    network, primals = NETWORKS[name](), tuple(each.repeat_interleave(8, 0) for each in inputs())

    def measured(*primals):
        output = network(*primals)
        sizes.append(count_alive_bytes() - before)
        return output

    sizes, before = [], count_alive_bytes()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):  # shows them to gc
        measured(*primals)
        diffperf.jvp(measured, primals, primals)
    ordinary, with_tangent = sizes
    assert ordinary > 20 * primals[0].nbytes
    assert with_tangent < 1.1 * ordinary


def without_duals(graph, _):
    """Generated kernels take addresses, so the graph itself must compute the tangents."""

    def run(*arguments):
        assert not any(isinstance(each, Dual) for each in arguments)
        return graph(*arguments)

    return make_boxed_func(run)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(("name", "recompute"), [("unet", False), ("dit", True)])
def test_compiled_blocks(name, recompute):
    def wrap(network):
        compile_blocks(network, backend=aot_autograd(fw_compiler=without_duals, partition_fn=min_cut))
        return network

    options = {"multipliers": (1,)} if name == "unet" else {}
    check_network(randomize_parameters(NETWORKS[name](recompute=recompute, **options)), *inputs(), wrap=wrap)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_stock_network(backend):
    check_network(
        randomize_parameters(Stock()), *inputs(), wrap=lambda each: torch.compile(each, backend=backend, fullgraph=True)
    )


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_the_call_itself_compiles_as_one_graph():
    network, primals, tangents = randomize_parameters(Stock()), inputs(), inputs()
    compiled = torch.compile(diffperf.jvp, backend="aot_eager", fullgraph=True)
    actual, expected = (
        results(jvp, network, primals, tangents, list(network.parameters())) for jvp in (compiled, diffperf.jvp)
    )
    assert all(error(*pair) < 1e-5 for pair in zip(actual, expected, strict=True))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_that_must_run_eagerly_keeps_its_tangent():
    def function(x):
        out = torch.zeros(4, 6, dtype=x.dtype)
        out[:, ::2] = x.sin()
        return out.cos() ** 3

    check_function(torch.compile(function, backend="aot_eager"), torch.randn(4, 3), exact=function)
    x = torch.randn(4, 3, requires_grad=True)
    whole = torch.compile(lambda x: diffperf.jvp(function, (x,), (x,)), backend="aot_eager")
    torch.testing.assert_close(whole(x), torch.func.jvp(function, (x,), (x,)))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_a_graph_compiled_earlier_does_not_hide_a_write_into_a_constant():
    def triple(x):
        return 3 * x

    compiled = torch.compile(triple, backend="aot_eager")
    compiled(torch.ones(3))
    with torch.no_grad():
        _, tangent = diffperf.jvp(lambda x: compiled(torch.ones(3).add_(x)), (torch.ones(3),), (torch.ones(3),))
    assert tangent.tolist() == [3] * 3


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_inputs_may_be_changed_viewed_or_get_no_gradient(dynamic):
    def inner(changed, viewed, frozen, detached):
        with torch.no_grad():
            factor = frozen.sin()
        return changed.mul_(factor) * detached.detach(), viewed[1:]

    def around(inner):
        def function(x):
            changed = x.cos()
            return torch.cat([*inner(changed, x.exp(), 2 * x, 3 * x), changed])

        return function

    compiled = torch.compile(inner, backend=aot_autograd(fw_compiler=without_duals), dynamic=dynamic, fullgraph=True)
    check_function(around(compiled), torch.randn(4, 3), exact=around(inner))


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("requires_grad", [False, True])
def test_data_stops_the_tangent_of_a_compiled_input(requires_grad):
    x, compiled = torch.randn(3, requires_grad=requires_grad), torch.compile(lambda x: x * x.data, backend="aot_eager")
    assert torch.equal(diffperf.jvp(compiled, (x,), (torch.ones(3),))[1], x)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_eager_layers_around_a_compiled_checkpoint():
    def around(inner):
        return lambda x: diffperf.ops.group_norm(inner((x @ x.mT).exp()) * x.sum(), 1, None, None).sin()

    compiled = partial(checkpoint, torch.compile(lambda x: x.tanh(), backend="aot_eager"), use_reentrant=False)
    check_function(around(compiled), torch.randn(2, 3, 4) / 3, exact=around(torch.tanh), tolerance=NETWORK_TOLERANCE)


class Rounded(StraightThrough):
    jvp = staticmethod(lambda ctx, tangent: tangent)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_compiled_code_rejects_a_custom_autograd_function(is_inside, requires_grad):
    def run(function):
        primals, tangents = (torch.randn(3, requires_grad=requires_grad),), (torch.ones(3),)
        if is_inside:
            return torch.compile(lambda: diffperf.jvp(function, primals, tangents), backend="aot_eager")()
        return diffperf.jvp(torch.compile(function, backend="eager"), primals, tangents)

    for apply in (Rounded.apply, StraightThrough.apply):
        for function in (lambda x: apply(x) + x, lambda x: apply(x + x)):  # noqa: B023
            torch.compiler.reset()
            with pytest.raises(RuntimeError, match=r"autograd\.Function"):
                run(function)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_inside_a_function_is_rejected_unless_that_is_a_checkpoint():
    compiled, x = torch.compile(lambda x: x.sin(), backend="aot_eager"), torch.randn(3)
    check_function(lambda x: checkpoint(compiled, x, use_reentrant=True), x, exact=torch.sin)
    with torch.no_grad():
        diffperf.jvp(compiled, (x,), (x,))
        with pytest.raises(RuntimeError, match=r"autograd\.Function"):
            diffperf.jvp(wrapped(compiled), (x,), (x,))


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["unet", "dit", "stock"])
@pytest.mark.parametrize("way", ["float32", "bfloat16", "compiled"])
def test_on_a_gpu(name, way):
    def wrap(network):
        if way == "compiled":
            network.compile() if name == "stock" else compile_blocks(network)
        return torch.autocast("cuda", torch.bfloat16, enabled=way == "bfloat16")(network.__call__)

    network, primals = randomize_parameters(NETWORKS[name]()).cuda(), [each.cuda() for each in inputs()]
    with set_matmul_precision("fp32"):
        check_network(network, *primals, wrap=wrap, tolerance=0.1 if way == "bfloat16" else NETWORK_TOLERANCE)


def step_in_two_processes(rank, directory):
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    register_gloo_exit_delay()
    for find_unused in (False, True):
        torch.manual_seed(0)
        network, batches = randomize_parameters(unet(dropout=0.0)), [inputs(), inputs()]
        leaves = list(network.parameters())
        alone = [results(diffperf.jvp, network, batch, batch, leaves) for batch in batches]
        parallel = DistributedDataParallel(network, find_unused_parameters=find_unused)
        for _ in range(2):
            _, tangent, gradient = results(diffperf.jvp, parallel, batches[rank], batches[rank], leaves)
            assert error(tangent, alone[rank][1]) < 1e-6
            assert error(gradient, (alone[0][2] + alone[1][2]) / 2) < 1e-6 < error(gradient, flat(alone[rank][2:]))
    dist.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel_averages_the_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(step_in_two_processes, args=(str(tmp_path),), nprocs=2)
