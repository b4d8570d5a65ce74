"""What stands on the ops, run on a GPU: the trainer, NCCL and the drop-ins. The CPU cases prove the tests."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import diffperf
from benchmarks.plain_networks import PlainDiT, PlainUNet
from diffperf import Trainer, compat, ops, patching
from diffperf.backends import registry, self_test
from diffperf.networks import DiT, UNet
from diffperf.nn import MMDLoss
from diffperf.objectives import EDM, IMM, TD, MeanFlow
from diffperf.runtime import devices
from diffperf.runtime.precision import autocast, set_matmul_precision
from diffperf.training import passes
from diffperf.training.distributed import DistributedContext
from tests.compat.toys import Denoiser, Jumper, batch
from tests.patching.models import EDMPrecond

on_each_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)

SHAPE = (3, 8, 8)
OBJECTIVES = {
    "edm": EDM(),
    "td": TD(),
    "imm": IMM(k=6, second_time="stride"),
    "imm-tangent": IMM(target="tangent"),
    "meanflow": MeanFlow(),
}


def make_network(kind, device, **settings):
    torch.manual_seed(1)
    if kind == "dit":
        network = DiT(SHAPE, width=32, depth=2, heads=2, **settings)
    else:
        network = UNet(SHAPE, channels=16, multipliers=(1,), blocks=1, attention=(8,), dropout=0.1, **settings)
    for parameter in network.parameters():
        parameter.detach().add_(torch.randn(parameter.shape), alpha=0.05)
    return network.to(device)


def make_trainer(name, kind, device, backend="auto", **options):
    network = make_network(kind, device, backend=backend, **OBJECTIVES[name].get_network_options())
    options = {"precision": "fp32", "cuda_graphs": False} | options
    return Trainer(network, OBJECTIVES[name], backend=backend, seed=0, **options)


def images(device):
    x0 = torch.rand(8, *SHAPE, generator=torch.Generator().manual_seed(2)) * 2 - 1
    return x0.to(device, memory_format=torch.channels_last)


def loss_and_gradient(trainer):
    torch.manual_seed(3)
    loss = trainer.backward(images(trainer.device), {})
    return loss, torch.cat([parameter.grad.flatten() for parameter in trainer.network.parameters()])


def assert_near(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        assert (a.double() - b.to(a.device)).norm() <= tolerance * b.norm().item()


@on_each_device
@pytest.mark.parametrize("kind", ["unet", "dit"])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_kernels_give_the_trainer_the_references_gradient(device, name, kind):
    fused, plain = (make_trainer(name, kind, device, backend) for backend in ("auto", "reference"))
    assert_near(loss_and_gradient(fused), loss_and_gradient(plain), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kind", "precision"),
    [
        ("imm", "dit", "fp16"),
        ("td", "unet", "fp16"),
        ("edm", "dit", "bf16"),
        ("imm-tangent", "unet", "bf16"),
        ("meanflow", "dit", "fp16"),
    ],
)
def test_a_compiled_cuda_graph_follows_the_eager_steps_in_16_bits(name, kind, precision):
    histories = []
    for options in ({"compile": True, "cuda_graphs": True}, {}):
        trainer = make_trainer(name, kind, "cuda", precision=precision, accumulate=2, lr=1e-3, **options)
        trainer.update.loss_scale.clamp_(max=16)  # so that no step is skipped
        histories.append([torch.stack([trainer.step(images("cuda")) for _ in range(6)])])
        assert trainer.update.applied == 6
    assert_near(*histories, 3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["unet", "dit"])
@pytest.mark.parametrize("name", ["imm-tangent", "meanflow"])
def test_an_uncompiled_cuda_graph_follows_the_eager_steps_with_a_tangent(name, kind):
    trainers = (make_trainer(name, kind, "cuda", cuda_graphs=graphed, lr=1e-3) for graphed in (True, False))
    assert_near(*([torch.stack([trainer.step(images("cuda")) for _ in range(6)])] for trainer in trainers), 1e-3)


@on_each_device
@pytest.mark.parametrize("kind", ["unet", "dit"])
def test_muons_kernels_take_the_references_steps(device, kind):
    def moves(backend, **options):
        trainer = make_trainer("imm", kind, device, backend, optimizer="muon", lr=1e-3, **options)
        weights = [parameter for parameter in trainer.network.parameters() if parameter.ndim > 1]
        before = torch.cat([weight.detach().flatten() for weight in weights])
        for _ in range(4):  # A graph is captured in the third.
            trainer.step(images(device))
        return [torch.cat([weight.detach().flatten() for weight in weights]) - before]

    expected = moves("reference")
    for graphed in {False, device == "cuda"}:
        assert_near(moves("auto", cuda_graphs=graphed), expected, 2e-2)


class Checkpointed(nn.Module):
    """A user's network, with stock dropout in a checkpoint."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.time = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 8))
        self.first, self.last = nn.Conv2d(3, 8, 1), nn.Sequential(nn.SiLU(), nn.Dropout(0.2), nn.Conv2d(8, 3, 1))
        self.recompute = True

    def forward(self, x, t, s=None):
        h = self.first(x) + self.time(t[:, None].to(x))[:, :, None, None]
        return checkpoint(self.last, h, use_reentrant=False) if self.recompute else self.last(h)


@pytest.mark.gpu
def test_a_cuda_graph_takes_checkpointing_with_stock_dropout():
    histories = []
    for recompute in (True, False):
        network = Checkpointed().cuda()
        network.recompute = recompute
        trainer = Trainer(network, OBJECTIVES["imm"], cuda_graphs=True, accumulate=2, seed=0)
        histories.append([torch.stack([trainer.step(images("cuda")) for _ in range(6)])])
    assert_near(*histories, 1e-4)


def test_a_checkpoint_runs_again_on_the_generator_that_it_first_ran_on(monkeypatch):
    current, seen = [None], []

    @contextmanager
    def replaced(generator, other):
        current.append(other)
        yield
        current.pop()

    monkeypatch.setattr(passes, "use_generator_state", replaced)
    trainer = Trainer(Checkpointed(), OBJECTIVES["imm"])
    student, target = trainer.passes.twin_generators = [torch.Generator(), torch.Generator()]
    trainer.network.last.register_forward_pre_hook(lambda *_: seen.append(current[-1]))
    trainer.backward(images("cpu"), {})
    assert seen == [target, student, student]


@pytest.mark.parametrize("is_native", [False, True])
def test_bf16_is_compiled_only_where_the_gpu_has_it(monkeypatch, is_native):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: is_native or including_emulation)
    monkeypatch.setattr(
        "diffperf.training.trainer.can_compile", lambda _, p: devices.can_compile(torch.device("cuda"), p)
    )
    monkeypatch.setattr(torch, "compile", lambda function, **options: pytest.fail if is_native else 1 / 0)
    with nullcontext() if is_native else pytest.warns(UserWarning, match="only emulates bf16"):
        trainer = Trainer(Checkpointed(), OBJECTIVES["edm"], precision="bf16", compile=True)
    assert trainer._compiled is is_native


@on_each_device
@pytest.mark.parametrize("lora", [None, 2])
def test_a_converted_network_trains_as_with_plain_pytorch(device, lora):
    if lora:
        pytest.importorskip("peft")

    def losses(backend, **options):
        model = Checkpointed().to(device)
        model.recompute, model.last[1].p = False, 0.0
        network = diffperf.convert(model, "edm", IMM(k=6), lora=lora, time_embedding="time")
        trainer = Trainer(network, network.objective, backend=backend, seed=0, lr=1e-3, **options)
        history = torch.stack([trainer.step(images(device)) for _ in range(5)])
        return history, trainer.sample(images(device), 2)

    expected = losses("reference")
    assert_near(losses("auto"), expected, 1e-2)
    if device == "cuda":
        assert_near(losses("auto", compile=True, cuda_graphs=True), expected, 1e-2)


@pytest.mark.gpu
def test_a_trial_is_held_from_inside_a_capture_and_leaves_the_generators_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    f, graph = images("cuda"), torch.cuda.CUDAGraph()
    expected = ops.edm_output(f, f, 1.0, backend=ops.select_backend("cuda"))  # which also compiles the kernel
    for cache_file in tmp_path.rglob("*.json"):
        cache_file.unlink()
    registry.reset_selection()
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.cuda.graph(graph):
        found = ops.edm_output(f, f, 1.0)
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    graph.replay()
    assert found.equal(expected)
    assert self_test.get_result(ops.select_backend(f.device), "rows", f.device).outcome == "passed"


@on_each_device
def test_a_group_of_one_process_changes_nothing(device, monkeypatch):
    """The trainer skips its collectives when it is alone, so they are switched on by hand."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    alone, joined = (make_trainer("imm", "dit", device, precision="fp16", accumulate=2) for _ in range(2))
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    try:
        joined.passes.distribute(find_unused=False)
        for trainer in (alone, joined):
            trainer.update.loss_scale.fill_(16)
        for _ in range(2):  # DDP regroups its buckets after the first.
            assert_near(loss_and_gradient(joined), loss_and_gradient(alone), 1e-3)
        world = DistributedContext(rank=0, size=2)
        assert world.broadcast_seed(2**63 + 5, joined.device) == 2**63 + 5
        assert world.all_reduce_sum(torch.arange(3, device=device)).tolist() == [0, 1, 2]
    finally:
        distributed.destroy_process_group()


@on_each_device
def test_the_drop_in_edm_loss_is_its_formula_in_float64(device):
    net, (images, labels) = Denoiser().to(device), (tensor.to(device) for tensor in batch())
    with torch.device(device):  # for the tensors that the toy network makes
        loss = compat.EDMLoss(sigma_data=0.4)(net, images, labels)
    (call,) = net.calls
    sigma = call.times[0].double()
    truth = (sigma**2 + 0.4**2) / (0.4 * sigma) ** 2 * (call.output.double() - images) ** 2
    ours, true = (torch.autograd.grad(each.sum(), net.weight, retain_graph=True)[0] for each in (loss, truth))
    assert_near((loss.detach(), ours), (truth.detach().float(), true), 1e-5)
    assert ((call.x - images) / sigma).std().item() == pytest.approx(1, abs=0.3)


@on_each_device
@pytest.mark.parametrize("name", ["TDLossEDMIndexed", "IMMLoss"])
def test_the_drop_in_losses_agree_with_their_plain_path(device, name, monkeypatch):
    net = (Jumper() if name == "IMMLoss" else Denoiser()).to(device)
    inputs = dict(zip(("images", "labels"), (tensor.to(device) for tensor in batch()), strict=True))
    extras = {"IMMLoss": {"device": device}, "TDLossEDMIndexed": {"target_net": Denoiser("target").to(device).eval()}}

    def step():
        torch.manual_seed(0)
        with torch.device(device):  # for the tensors that the toy networks make
            result = getattr(compat, name)()(net=net, **inputs, **extras.get(name, {}))
        loss = result[0] if isinstance(result, tuple) else result
        assert loss.device.type == device
        return loss.detach(), *torch.autograd.grad(loss.sum(), net.weight)

    fused = step()
    monkeypatch.setattr(registry, "resolve_backend", lambda *_: "reference")
    assert_near(fused, step(), 1e-4)


@on_each_device
@pytest.mark.parametrize("kind", ["unet", "dit"])
def test_a_networks_tangent_matches_a_float64_difference(device, kind):
    network, x, t = make_network(kind, device).eval(), images(device), torch.linspace(0.1, 0.9, 8, device=device)
    direction = x.flip(0)
    with set_matmul_precision("fp32"):
        _, tangent = diffperf.jvp(network, (x, t), (direction, torch.ones_like(t)))
    exact = copy.deepcopy(network).double()
    after, before = (exact(x.double() + step * direction.double(), t.double() + step) for step in (1e-6, -1e-6))
    assert_near([tangent], [(after - before) / 2e-6], 1e-4)


def stock_network(kind, device):
    """In torch's own layers, with its inputs."""
    torch.manual_seed(1)
    if kind == "dit":
        network = PlainDiT(SHAPE, width=64, depth=2, heads=2, classes=1, two_times=False)
    else:
        network = PlainUNet(SHAPE, channels=32, multipliers=(1,), blocks=1, dropout=0.0, two_times=False)
    return network.to(device), images(device).contiguous(), torch.linspace(0.1, 0.9, 8, device=device)


def with_gradient(network, output, *others):
    gradients = torch.autograd.grad(output.float().square().mean(), list(network.parameters()))
    return output.detach(), torch.cat([gradient.flatten() for gradient in gradients]), *others


@on_each_device
@pytest.mark.parametrize("kind", ["unet", "dit"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 2e-2)])
def test_jvp_of_stock_layers_gives_torchs_tangent_and_gradient(device, kind, precision, tolerance):
    network, x, t = stock_network(kind, device)
    network = EDMPrecond().to(device) if kind == "unet" else network  # It has blocks that `patch` knows.
    function = network if kind == "unet" else partial(network, labels=t.long())
    arguments = function, (x, t), (x.flip(0), torch.ones_like(t))
    with set_matmul_precision("fp32"), sdpa_kernel(SDPBackend.MATH):
        expected = with_gradient(network, *torch.func.jvp(*arguments))
    with set_matmul_precision(precision):
        with autocast(precision, x.device):
            results = diffperf.jvp(*arguments)
        assert_near(with_gradient(network, *results), expected, tolerance)


@on_each_device
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_jvp_passes_through_each_of_torchs_attention_kernels(device, kernel, is_causal):
    if device == "cpu" and kernel != "FLASH_ATTENTION":
        pytest.skip("a kernel for GPUs")
    data = torch.randn(2, 3, 2, 4, 128, 64, generator=torch.Generator().manual_seed(0)).half().to(device)

    def results(jvp, kernel, data):
        inputs = data[0].clone().requires_grad_()
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            out, tangent = jvp(lambda x: scaled_dot_product_attention(*x, is_causal=is_causal), (inputs,), (data[1],))
        return out.detach(), tangent.detach(), *torch.autograd.grad(out, inputs, data[1, 0])

    assert_near(results(diffperf.jvp, kernel, data), results(torch.func.jvp, "MATH", data.double()), 3e-3)


@on_each_device
@pytest.mark.parametrize("kind", ["unet", "dit"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 2e-2)])
def test_a_patched_network_keeps_its_gradient_and_tangent(device, kind, precision, tolerance):
    network, x, t = stock_network(kind, device)
    network = EDMPrecond().to(device) if kind == "unet" else network  # It has blocks that `patch` knows.
    function = network if kind == "unet" else partial(network, labels=t.long())
    arguments = function, (x, t), (x.flip(0), torch.ones_like(t))
    with set_matmul_precision("fp32"), sdpa_kernel(SDPBackend.MATH):
        expected = with_gradient(network, *torch.func.jvp(*arguments))
    diffperf.patch(network, backend="triton" if device == "cuda" else "cpu")
    with set_matmul_precision(precision):
        with autocast(precision, x.device):
            with patching.report(network) as found:
                output = arguments[0](x, t)
            results = diffperf.jvp(*arguments)
        assert sum(row.is_fused for row in found.rows if "norm" in row.computation) == (5 if kind == "unet" else 0)
        assert_near(with_gradient(network, output), expected[:2], tolerance)
        assert_near(with_gradient(network, *results), expected, tolerance)


@on_each_device
@pytest.mark.parametrize("kernel", ["laplace", "rbf"])
def test_two_large_sets_are_compared_as_in_float64(device, kernel):
    x, y = torch.randn(2, 300, 40, generator=torch.Generator().manual_seed(0)).to(device)
    y, options = y[:200] + 0.5, {"kernel": kernel, "scale": "median", "factors": (0.5, 1, 2)}

    def results(x, y, backend):
        loss = MMDLoss(**options, backend=backend)(x.requires_grad_(), y)
        test = diffperf.mmd_test(x, y, 99, **options, backend=backend)
        assert test.p_value == pytest.approx(0.01)
        return loss.detach(), *torch.autograd.grad(loss, x), torch.as_tensor(test.statistic)

    assert_near(results(x.clone(), y, "auto"), results(x.double(), y.double(), "reference"), 1e-4)
