"""A patched model under copying, pickling, DDP, FSDP2, adapters, hooks and tracing."""

import copy
import itertools
import pickle
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize

import diffperf
from benchmarks.plain_networks import Head
from diffperf.training.distributed import register_gloo_exit_delay
from tests.patching.models import (
    EDMPrecond,
    ResamplingConv,
    UNetBlock,
    assert_same,
    collect_report,
    compute_error,
    compute_results,
    count_fused_calls,
    create_patched_copy,
    create_resnet_block,
    perturb_parameters,
)

NEEDS_TORCHSCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


@pytest.fixture
def inputs():
    return torch.randn(2, 3, 4, 4), torch.tensor([0.5, 2.0])


def test_parameters_keys_repr_and_rng_state_are_unchanged():
    model = EDMPrecond()
    parameters, keys, text, random_state = (
        [*model.parameters()],
        [*model.state_dict()],
        repr(model),
        torch.get_rng_state(),
    )
    diffperf.patch(model)
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert repr(model) == text
    assert isinstance(model.model.up, UNetBlock)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_patching_again_changes_only_the_backend(inputs):
    model = create_patched_copy(EDMPrecond())
    with pytest.warns(UserWarning, match="already patched"):
        assert diffperf.patch(model, backend="cpu") == []
    assert "model.up" in diffperf.patch(model, backend="reference")
    assert count_fused_calls(model(*inputs)) == 0
    assert type(model).__bases__ == (EDMPrecond,)


def test_a_deep_copy_is_patched_and_has_its_own_weights_and_mode(inputs):
    stock = EDMPrecond(dropout=0.5)
    original = create_patched_copy(stock)
    ema = copy.deepcopy(original).eval()
    perturb_parameters(original)
    assert count_fused_calls(ema(*inputs)) == 5
    assert_same(ema, stock.eval(), *inputs)


def test_a_data_parallel_replica_uses_its_own_layers():
    stock, other = UNetBlock(), perturb_parameters(UNetBlock())
    replica = create_patched_copy(stock)._replicate_for_data_parallel()
    replica._modules = other._modules
    assert_same(replica, other, torch.randn(2, 16, 4, 4), torch.randn(2, 6))


def test_a_pickle_holds_the_stock_model(inputs):
    for stock, args in ((EDMPrecond(), inputs), (create_resnet_block(), (torch.randn(2, 16, 4, 4), torch.randn(2, 6)))):
        patched = create_patched_copy(stock)
        snapshot = pickle.dumps(patched)
        assert b"diffperf" not in snapshot
        loaded = pickle.loads(snapshot)
        assert type(loaded) is type(stock)
        assert torch.equal(loaded(*args), stock(*args))
        assert count_fused_calls(patched(*args)) > 0


@pytest.fixture
def process_group(tmp_path):
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_distributed_data_parallel(inputs, process_group):
    stock = EDMPrecond()
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(stock))
    assert diffperf.patch(wrapped, backend="cpu")[0] == "module"
    for model in (wrapped, stock) * 2:  # the second step fails if the first left a gradient out
        model(*inputs).square().sum().backward()
    assert (
        compute_error(*(torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (wrapped, stock))) < 1e-5
    )


def train_sharded(rank, path):
    """Shard the blocks, and then also their norms, whose weights are gathered only while the norm runs."""
    distributed.init_process_group("gloo", store=distributed.FileStore(path, 2), rank=rank, world_size=2)
    register_gloo_exit_delay()
    mesh, times = distributed.init_device_mesh("cpu", (2,)), torch.tensor([0.5, 2.0])
    args = torch.ones(2, 3, 4, 4).cumsum(2), times
    for is_patched_first, shards_norms in itertools.product((False, True), repeat=2):
        torch.manual_seed(0)
        stock = EDMPrecond()
        model = create_patched_copy(stock) if is_patched_first else copy.deepcopy(stock)
        for module in reversed(list(model.modules())):
            if isinstance(module, EDMPrecond | UNetBlock) or (shards_norms and isinstance(module, nn.GroupNorm)):
                fully_shard(module, mesh=mesh)
        if not is_patched_first:
            diffperf.patch(model, backend="cpu")
        for item in (stock, model) * 2:
            (output := item(*args)).square().sum().backward()
        assert count_fused_calls(output) == (0 if shards_norms else 5) and count_fused_calls(output, "Conv") > 0
        grads = torch.cat([item.grad.full_tensor().flatten() for item in model.parameters()])
        assert compute_error(grads, torch.cat([item.grad.flatten() for item in stock.parameters()])) < 1e-5
    distributed.destroy_process_group()


@pytest.mark.slow
def test_fsdp2_before_or_after_the_patch(tmp_path):
    torch.multiprocessing.spawn(train_sharded, (str(tmp_path / "store"),), nprocs=2)


class LowRankAdapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.update = base, nn.Sequential(nn.Conv2d(16, 2, 1), nn.Conv2d(2, 16, 1))
        self.weight, self.bias = base.weight, base.bias  # as PEFT's layers show them

    def forward(self, x):
        return self.base(x) + self.update(x)


@pytest.mark.parametrize("name", ["conv1", "norm1"])
def test_adapters_added_later_take_effect(name):
    stock = UNetBlock()
    patched, args = create_patched_copy(stock), (torch.randn(2, 16, 4, 4), torch.randn(2, 6))
    assert count_fused_calls(patched(*args)) == 2
    setattr(stock, name, LowRankAdapter(getattr(stock, name)))
    setattr(patched, name, copy.deepcopy(getattr(stock, name)))
    assert_same(patched, stock, *args)
    assert count_fused_calls(patched(*args), "Conv") >= 2


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_hooks_added_later_run(register):
    block, args, called = create_patched_copy(UNetBlock(heads=1)), (torch.randn(2, 16, 4, 4), torch.randn(2, 6)), []
    assert count_fused_calls(block(*args)) == 3
    with register(block.norm2, lambda module, *_: called.append(module)):
        compute_results(block, *args)
    assert block.norm2 in called
    assert count_fused_calls(block(*args)) == 3


def test_a_forward_replaced_later_runs(monkeypatch):
    block, x, emb = create_patched_copy(UNetBlock()), torch.randn(2, 16, 4, 4), torch.randn(2, 6)
    assert count_fused_calls(block(x, emb)) == 2
    block.norm0.forward = torch.zeros_like
    assert compute_error(block(x, emb) - block(-x, emb), 2 * block.skip_scale * x) < 1e-5
    del block.norm0.forward
    monkeypatch.setattr(UNetBlock, "forward", lambda self, x, emb: emb)
    assert block(x, emb) is emb


def test_a_forward_on_the_instance_runs_and_its_submodules_are_patched(inputs):
    model = EDMPrecond()
    model.forward = lambda *args: 2 * EDMPrecond.forward(model, *args)
    expected = model(*inputs)
    assert diffperf.patch(model, backend="cpu")[0] == "model"
    assert compute_error(output := model(*inputs), expected) < 1e-5
    assert count_fused_calls(output) == 5


def test_a_hook_on_a_block_does_not_prevent_fusion(inputs):
    model = create_patched_copy(EDMPrecond())
    model.model.down.register_forward_hook(lambda *_: None)
    assert collect_report(model, *inputs)[0]["group norm + SiLU"] == 3


def test_a_parametrisation_can_be_removed_later():
    model = nn.Sequential(ResamplingConv(8, 8, 3))
    parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    diffperf.patch(model)
    parametrize.remove_parametrizations(model[0], "weight")
    assert type(model[0]) is ResamplingConv


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=NEEDS_TORCHSCRIPT),
        pytest.param(lambda model, x: torch.jit.script(model), marks=NEEDS_TORCHSCRIPT),
        lambda model, x: torch.fx.symbolic_trace(model),
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module(), marks=pytest.mark.slow),
    ],
    ids=["trace", "script", "fx", "export"],
)
def test_tracers_record_the_stock_forward(trace):
    stock, x = perturb_parameters(Head(8, 4)), torch.randn(2, 8, 4, 4)
    stock.norm = nn.GroupNorm(2, 8)
    traced = trace(create_patched_copy(stock, "auto"), x)
    assert "diffperf" not in traced.code
    assert torch.equal(traced(x), stock(x))


def test_invalid_arguments_raise_and_an_unchanged_model_warns():
    with pytest.warns(UserWarning, match="changed nothing in Linear .it has no 2-D convolution.*checkpointing"):
        assert diffperf.patch(nn.Linear(2, 2)) == []
    with pytest.raises(TypeError, match="model must be"):
        diffperf.patch(object())
    with pytest.raises(ValueError, match="backend must be"):
        diffperf.patch(UNetBlock(), backend="cuda")


def test_a_model_is_patched_before_it_has_weights_and_in_any_mode():
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert "model.up" in diffperf.patch(EDMPrecond())


@pytest.mark.slow
def test_importing_diffperf_does_not_load_torch():
    subprocess.run([sys.executable, "-c", "import sys, diffperf; assert 'torch' not in sys.modules"], check=True)


def test_diffusers_is_not_needed(monkeypatch):
    for name in list(sys.modules):
        if name.startswith(("diffusers", "diffperf.patching")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    monkeypatch.setattr(diffperf, "patching", None, raising=False)  # so that the fresh import is undone here too
    assert "model.up" in diffperf.patch(EDMPrecond())
