"""torch.compile, opcheck, fake tensors and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from diffperf import _cpu, ops
from tests.ops import cases
from tests.ops.backends import Backend
from tests.ops.cases import assert_matches_float64, every_op, parametrize_ops, run_case

pytestmark = pytest.mark.traced

CPU = Backend("cpu", "cpu")


def compile_case(case, **options):
    return cases.replace(case, op=torch.compile(case.op, fullgraph=True, **options))


def assert_same_results(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


def to_channels_last(case):
    return case.map_data(lambda data: data.to(memory_format=torch.channels_last) if data.ndim == 4 else data)


@every_op
def test_traces_with_no_graph_break(backend, make):
    if backend.name == "cpu" and backend.loaded.detail != _cpu.runnable_builds()[0][0]:
        pytest.skip("tracing is the same for every instruction set")
    case = make()
    assert_same_results(run_case(compile_case(case, backend="aot_eager"), backend), run_case(case, backend))


@every_op
def test_under_inductor(make):
    backend = Backend("auto", "auto", "cuda" if torch.cuda.is_available() else "cpu")
    case = to_channels_last(make())
    assert_same_results(run_case(compile_case(case), backend), run_case(case, backend))


@every_op
def test_dynamic_batch_size_does_not_recompile(make):
    counter = CompileCounter()
    op = torch.compile(make().op, fullgraph=True, dynamic=True, backend=counter)
    for batch in (7, 11):
        case = to_channels_last(make(batch))
        assert_same_results(run_case(cases.replace(case, op=op), CPU), run_case(case, CPU))
    assert counter.frame_count == 1


@pytest.mark.parametrize(("make", "name"), [(cases.grouped_mmd, "scale"), (cases.edm_loss, "sigma")])
def test_changing_scalar_does_not_exceed_recompile_limit(make, name):
    case = make()
    traced = compile_case(case, backend="aot_eager")
    for step in range(1, 13):
        number = {name: 0.01 * step}
        assert_same_results(run_case(traced.with_options(**number), CPU), run_case(case.with_options(**number), CPU))


def test_aliased_arguments():
    def compute_losses(x, t):
        sets = x.view(2, 4, -1)
        return ops.grouped_mmd(sets, sets) + ops.imm_loss(x, x, x, x, t, t / 2, t / 4) + ops.edm_output(x, x, 1.0).sum()

    x, t = torch.randn(8, 5, requires_grad=True), torch.rand(2, dtype=torch.float64)
    results = [
        function(x, t)
        for function in (torch.compile(compute_losses, fullgraph=True, backend="aot_eager"), compute_losses)
    ]
    assert_same_results(*[(loss, *torch.autograd.grad(loss.sum(), x)) for loss in results])


class OpCallRecorder(TorchDispatchMode):
    """Records each call of an op in the `diffperf` namespace."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "diffperf":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def record_op_calls(case):
    with OpCallRecorder() as recorder:
        run_case(case, CPU)
        run_case(case.map_data(torch.Tensor.half), CPU)  # a float32 loss's backward pass is an op of its own
    assert len(recorder.calls) >= 2
    return [(op, tree_map_only(torch.Tensor, torch.Tensor.detach, args)) for op, args in recorder.calls]


@every_op
def test_opcheck(make):
    for op, args in record_op_calls(to_channels_last(make())):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["triton", "cuda"])
@every_op
def test_both_passes_trace_on_fake_cuda_tensors(make, name):
    def list_outputs(op, *args):
        return [out for out in tree_leaves(op(*args)) if out is not None]

    def to_fake_cuda(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

    for op, args in record_op_calls(to_channels_last(make())):
        expected = [("cuda", out.shape, out.stride(), out.dtype) for out in list_outputs(op, *args)]
        with FakeTensorMode():
            outputs = list_outputs(op, *tree_map_only(torch.Tensor, to_fake_cuda, args[:-1]), name)
        assert [(out.device.type, out.shape, out.stride(), out.dtype) for out in outputs] == expected


@pytest.mark.gpu
@every_op
def test_a_cuda_graph_replays_on_new_data(backend, make):
    """Capture fails if an op synchronises, and the replay is stale if it left the current stream."""
    if backend.device != "cuda":
        pytest.skip("a CPU backend")
    case, later = make(), make()
    arguments, graph = case.arguments("cuda"), torch.cuda.CUDAGraph()

    def make_ones(outputs):
        return [torch.ones_like(output) for output in outputs]

    expected = run_case(later, backend, make_ones)
    with torch.cuda.graph(graph):
        outputs = case.call(backend, arguments)
        grads = cases.compute_gradients(case, arguments, outputs, make_ones)
    for name, value in later.arguments("cuda").items():
        if isinstance(value, torch.Tensor):
            arguments[name].data.copy_(value)
    graph.replay()
    assert_same_results((outputs, grads), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@parametrize_ops(cases.imm_loss, cases.td_loss, cases.group_norm_silu)
def test_tensors_on_a_gpu_that_is_not_current(backend, make):
    if backend.device != "cuda":
        pytest.skip("a CPU backend")
    assert_matches_float64(make(), cases.replace(backend, device="cuda:1"))
    assert torch.cuda.current_device() == 0
