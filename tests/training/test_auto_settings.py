"""The defaults that follow the device: precision, the fallback from fp16, and CUDA graphs."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from diffperf import Trainer
from diffperf.backends import self_test
from diffperf.networks import DiT, UNet
from diffperf.objectives import IMM
from diffperf.runtime.precision import set_matmul_precision
from diffperf.training import auto_settings
from diffperf.training.auto_settings import resolve_cuda_graphs, resolve_precision
from diffperf.training.cuda_graph import EAGER_STEPS, NetworkState

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CAPABILITIES = {"T4": (7, 5), "A100": (8, 0), "RTX 3090": (8, 6), "RTX 4090": (8, 9), "H100": (9, 0)}
SHAPE = (1, 8, 8)
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class UserNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(1, 1, 1)

    def forward(self, x, t, s=None):
        return self.layer(x)


def build_unet(device="cpu"):
    torch.manual_seed(0)
    network = UNet(SHAPE, channels=16, multipliers=(1,), blocks=1, **IMM().get_network_options())
    for parameter in network.parameters():
        parameter.detach().add_(torch.randn(parameter.shape), alpha=0.05)
    return network.to(device)


def build_batch(device="cpu", batch_size=8):
    return (torch.rand(batch_size, *SHAPE, generator=torch.Generator().manual_seed(1)) * 2 - 1).to(device)


def build_half_model(dtype):
    """A frozen 16-bit base with a float32 adapter."""
    return nn.Sequential(nn.Linear(8, 8, dtype=dtype).requires_grad_(False), nn.Linear(8, 2))


@pytest.fixture(params=CAPABILITIES)
def gpu_name(request, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: CAPABILITIES[request.param])
    return request.param


@pytest.fixture
def auto_is_fp16(monkeypatch):
    """Lets a CPU resolve "auto" as an H100 does."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: CAPABILITIES["H100"])
    monkeypatch.setattr(
        "diffperf.training.trainer.resolve_precision", lambda name, network, _: resolve_precision(name, network, GPU)
    )


def test_auto_precision_follows_the_network_and_the_gpu(gpu_name):
    assert resolve_precision("auto", build_unet(), GPU) == "fp16"
    assert resolve_precision("auto", DiT(SHAPE, width=16, depth=1, heads=1), GPU) == "fp16"
    assert resolve_precision("auto", build_half_model(torch.bfloat16), GPU) == "bf16"
    assert resolve_precision("auto", build_half_model(torch.float16), GPU) == "fp16"
    assert resolve_precision("auto", UserNetwork(), GPU) == ("fp32" if gpu_name == "T4" else "tf32")
    assert resolve_precision("fp32", build_unet(), GPU) == "fp32"


def test_a_cpu_gets_fp32_and_no_graph():
    trainer = Trainer(build_unet(), IMM())
    assert (trainer.precisions, trainer.cuda_graphs, trainer.objective.min_gap) == (("fp32", "fp32"), False, 0)


def test_target_precision_and_min_gap_follow_auto(auto_is_fp16):
    trainer = Trainer(build_unet(), IMM())
    assert (trainer.precisions, trainer.objective.min_gap) == (("fp16", "fp16"), 1e-4)
    trainer = Trainer(build_unet(), IMM(min_gap=0.0), target_precision="fp32")
    assert (trainer.precisions, trainer.objective.min_gap) == (("fp16", "fp32"), 0)


def test_graphs_are_the_default_where_they_apply(gpu_name, monkeypatch):
    monkeypatch.setattr(self_test, "get_result", lambda *_: self_test.SelfTestResult("passed"))
    assert resolve_cuda_graphs(None, build_unet(), GPU, is_supported=True)
    assert not resolve_cuda_graphs(False, build_unet(), GPU, is_supported=True)
    assert not resolve_cuda_graphs(None, build_unet(), GPU, is_supported=False)
    assert not resolve_cuda_graphs(None, build_unet(), CPU, is_supported=True)
    assert not resolve_cuda_graphs(None, UserNetwork(), GPU, is_supported=True)
    assert resolve_cuda_graphs(True, UserNetwork(), GPU, is_supported=True)
    hooked = build_unet()
    hooked.head.register_forward_hook(lambda *_: None)
    assert not resolve_cuda_graphs(None, hooked, GPU, is_supported=True)


def test_a_failed_self_test_turns_graphs_off(monkeypatch):
    monkeypatch.setattr(
        self_test, "get_result", lambda *_: self_test.SelfTestResult("wrong", "a captured step: error 1e+00")
    )
    with pytest.warns(UserWarning, match="without CUDA graphs.*error 1e"):
        assert not resolve_cuda_graphs(None, build_unet(), GPU, is_supported=True)


def make_overflow(network):
    network.stem.weight.detach().mul_(1e6)


@on_each_device
@pytest.mark.parametrize("healthy_steps", [0, 4])
def test_an_overflow_under_auto_continues_in_tf32(device, healthy_steps, auto_is_fp16, tmp_path):
    trainer, batch = Trainer(build_unet(device), IMM(sigma_data=0.5), seed=0), build_batch(device)
    for _ in range(healthy_steps):
        trainer.step(batch)
    make_overflow(trainer.network)
    with pytest.warns(UserWarning, match="overflowed fp16, so training continues in tf32"):
        losses = [trainer.step(batch) for _ in range(12 if device == "cuda" else 2)]
    assert not losses[0].isfinite() and losses[-1].isfinite()
    assert trainer.precisions == ("tf32", "tf32") and trainer.update.loss_scale == 1 and trainer.update.idle == 0
    trainer.save(tmp_path / "state.safetensors")
    resumed = Trainer(build_unet(device), IMM(sigma_data=0.5))
    resumed.load(tmp_path / "state.safetensors")
    assert resumed.precision == ("tf32" if device == "cuda" else "fp16")


def test_stated_fp16_is_kept_after_an_overflow(auto_is_fp16):
    trainer = Trainer(build_unet(), IMM(sigma_data=0.5), precision="fp16")
    make_overflow(trainer.network)
    assert not trainer.step(build_batch()).isfinite() and trainer.precision == "fp16"


def test_nan_in_the_data_is_no_overflow(auto_is_fp16):
    trainer = Trainer(build_unet(), IMM(sigma_data=0.5))
    assert not trainer.step(build_batch() * torch.nan).isfinite() and trainer.precision == "fp16"


def test_fp16_accumulation_is_off_inside_a_step(request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    with set_matmul_precision("fp16"):
        assert not torch.backends.cuda.matmul.allow_fp16_accumulation
    assert torch.backends.cuda.matmul.allow_fp16_accumulation


@pytest.mark.parametrize(
    "change",
    [
        lambda network: network.head.eval(),
        lambda network: network.head.requires_grad_(False),
        lambda network: setattr(network, "dropout", 0.25),
        lambda network: setattr(network, "seed_masks", network.seed_masks.clone()),
        lambda network: network.head.register_forward_hook(lambda *_: None),
    ],
)
def test_a_change_of_the_networks_state_is_seen_once(change):
    state = NetworkState(build_unet())
    assert not state.refresh()
    change(state.network)
    assert state.refresh() and not state.refresh()


def test_sampling_and_saving_keep_the_networks_state(tmp_path):
    """Otherwise a run would capture its graph again after every checkpoint."""
    trainer, batch = Trainer(build_unet(), IMM(sigma_data=0.5)), build_batch()
    trainer.step(batch)
    state = NetworkState(trainer.network)
    trainer.sample(batch, 2)
    trainer.held_out_loss(batch)
    trainer.save(tmp_path / "state.safetensors")
    assert trainer.average is not trainer.network and not state.refresh()


def compare_with_eager(train):
    """Return the default trainer, once `train` has given it the losses that it gives an eager one."""
    trainers = [
        Trainer(build_unet("cuda"), IMM(k=6), seed=0, lr=1e-3, precision="fp32", cuda_graphs=cuda_graphs)
        for cuda_graphs in (None, False)
    ]
    assert_close(*(torch.stack(train(trainer)) for trainer in trainers), rtol=1e-2, atol=0)
    return trainers[0]


@pytest.mark.gpu
def test_the_default_graph_takes_other_batch_sizes_and_a_frozen_layer():
    def train(trainer):
        losses = [trainer.step(build_batch("cuda", size)) for size in (8, 8, 8, 8, 4, 8)]
        weight = trainer.network.stem.weight.requires_grad_(False)
        before = weight.clone()
        losses += [trainer.step(build_batch("cuda")) for _ in range(EAGER_STEPS + 2)]
        assert weight.equal(before)
        return losses

    assert compare_with_eager(train)._graph.is_captured


@pytest.mark.gpu
@pytest.mark.parametrize("synchronise", [lambda x: x.sum().item(), lambda x: torch.cuda.synchronize()])
def test_a_failed_capture_continues_eagerly(synchronise, monkeypatch):
    monkeypatch.setattr(auto_settings, "REPLAYABLE_PACKAGES", {*auto_settings.REPLAYABLE_PACKAGES, "tests"})

    def train(trainer):
        trainer.network.head.register_forward_hook(lambda _, inputs, output: synchronise(output) and None)
        return [trainer.step(build_batch("cuda")) for _ in range(EAGER_STEPS + 3)]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = compare_with_eager(train)
    (message,) = [str(each.message) for each in caught if "CUDA graphs" in str(each.message)]
    assert "the capture failed" in message and "\n" not in message and not trainer._graph.is_captured
    assert torch.randn(4, device="cuda").isfinite().all()
    assert compare_with_eager(lambda each: [each.step(build_batch("cuda")) for _ in range(4)])._graph.is_captured
