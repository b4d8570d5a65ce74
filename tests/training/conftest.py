import pytest
import torch

from diffperf.networks import DiT, UNet
from diffperf.objectives import EDM, IMM, TD
from diffperf.runs import report
from diffperf.training.trainer import Trainer

OBJECTIVES = {"imm": IMM(k=8), "td": TD(), "edm": EDM()}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def empty_working_directory(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(report, "PREVIEW_SAMPLES", 4)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # Undoes what the command sets.


@pytest.fixture(params=OBJECTIVES)
def objective(request):
    return request.param


@pytest.fixture
def make_network():
    """Tiny networks for 3×8×8 images. Their weights are perturbed, or most would have no effect."""

    def make(kind="ddpm++", shape=(3, 8, 8), **settings):
        torch.manual_seed(1)
        if kind == "dit":
            network = DiT(shape, **{"width": 32, "depth": 3, "heads": 2} | settings)
        else:
            network = UNet(shape, variant=kind, **{"channels": 8, "multipliers": (1, 2), "blocks": 1} | settings)
        for parameter in network.parameters():
            parameter.detach().add_(torch.randn(parameter.shape), alpha=0.05)
        return network

    return make


@pytest.fixture
def make_trainer(make_network):
    def make(objective, kind="ddpm++", *, device="cpu", backend="auto", options=None, **settings):
        second_time = "stride" if objective == "imm" else None
        network = make_network(kind, second_time=second_time, backend=backend, **settings).to(device)
        options = {"precision": "fp32", "cuda_graphs": False} | (options or {})
        return Trainer(network, OBJECTIVES[objective], lr=1e-3, backend=backend, seed=0, **options)

    return make


@pytest.fixture
def batch():
    images = torch.rand(8, 3, 8, 8, generator=torch.Generator().manual_seed(2)) * 2 - 1
    return images.contiguous(memory_format=torch.channels_last)
