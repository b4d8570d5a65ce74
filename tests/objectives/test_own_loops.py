"""An objective in a user's own loop: frameworks' mixed precision, FSDP2, distillation and sampling."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from diffperf import Trainer, convert, samplers
from diffperf.networks.blocks import Block, has_foreign_layers
from diffperf.objectives import EDM, IMM, TD, MeanFlow
from diffperf.training.randomness import derive_step_seed
from tests.training.own_networks import MLP, POINTS

BF16_POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@pytest.fixture(scope="module")
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def record_times(network):
    times = []
    network.register_forward_pre_hook(lambda module, inputs: times.append(inputs[1]))
    return times


def compute_gaps(network, times):
    IMM()(network, 0.5 * torch.randn(256, 3))
    return times[-1].double() - times[-2].double()


class InnerAutocast(MLP):
    def forward(self, *inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(*inputs).float()


class Bfloat16Weights(MLP):
    def forward(self, *inputs):
        return super().forward(*(tensor.bfloat16() for tensor in inputs)).float()


def prepare_with_accelerate(network):
    accelerate = pytest.importorskip("accelerate")
    try:
        return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(network)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def prepare_with_fabric(network, precision="bf16-mixed"):
    return pytest.importorskip("lightning.fabric").Fabric(accelerator="cpu", precision=precision).setup(network)


@pytest.mark.parametrize(
    ("kind", "prepare", "pass_count"),
    [
        (MLP, prepare_with_accelerate, 2),
        pytest.param(MLP, prepare_with_fabric, 2, marks=pytest.mark.slow),
        pytest.param(MLP, lambda network: prepare_with_fabric(network, "bf16-true"), 2, marks=pytest.mark.slow),
        (Bfloat16Weights, nn.Module.bfloat16, 2),
        (InnerAutocast, lambda network: network, 4),  # Only the first call is repeated.
    ],
)
def test_bfloat16_sets_the_minimum_gap_however_it_is_enabled(kind, prepare, pass_count):
    times = record_times(network := kind())
    network = prepare(network)
    for _ in range(2):
        gaps = compute_gaps(network, times)
        assert gaps.min() > 0 and gaps.median() == pytest.approx(1 / 16, rel=0.02)
    assert len(times) == pass_count + 2


def test_the_minimum_gap_follows_autocast_from_call_to_call():
    times = record_times(network := MLP())
    for is_enabled in (True, False, True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_enabled):
            assert (compute_gaps(network, times).median() > 0.06) == is_enabled
    assert len(times) == 8


def test_times_that_fsdp_casts_stay_distinct(mesh):
    times = record_times(network := MLP())
    gaps = compute_gaps(fully_shard(network, mesh=mesh, mp_policy=BF16_POLICY), times)
    assert times[-1].dtype == torch.bfloat16
    assert gaps.min() > 0 and gaps.median() == pytest.approx(1 / 16, rel=0.02)


def compute_gradient(objective, network, x0, **options):
    torch.manual_seed(3)
    objective(network, x0, **options).backward()
    gradients = [parameter.grad for parameter in network.parameters()]
    return torch.cat([getattr(gradient, "full_tensor", gradient.clone)().flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("kind", "objective"),
    [
        ("ddpm++", IMM(min_gap=1 / 16)),
        ("ncsn++", TD()),
        ("ddpm++", MeanFlow()),
        ("dit", IMM(min_gap=1 / 16)),
        ("dit", MeanFlow()),
    ],
)
@pytest.mark.parametrize("policy", [MixedPrecisionPolicy(), BF16_POLICY], ids=["fp32", "bf16"])
def test_our_networks_shard_under_fsdp(kind, objective, policy, mesh, make_network, batch):
    network = make_network(kind, **objective.get_network_options())
    expected = compute_gradient(objective, copy.deepcopy(network), batch)
    times = record_times(network)
    for module in [*(module for module in network.modules() if isinstance(module, Block)), network]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    error = (compute_gradient(objective, network, batch) - expected).norm() / expected.norm()
    assert error < (0.05 if policy is BF16_POLICY else 1e-5)
    assert objective.sample(network.eval(), batch, 2).isfinite().all()
    assert all(time.element_size() >= 4 for time in times) and not has_foreign_layers(network)


@pytest.mark.slow
def test_fabric_gives_our_network_the_loss_of_autocast(make_network, batch):
    network, objective = make_network("dit", second_time="stride"), IMM()
    twin = copy.deepcopy(network)
    twin.forward = torch.autocast("cpu", torch.bfloat16)(twin.forward)
    losses = []
    for module in (prepare_with_fabric(network), twin):
        torch.manual_seed(3)
        losses.append(objective(module, batch))
    assert_close(*losses)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 8))
        self.input, self.output = nn.Linear(3, 8), nn.Linear(8, 3)

    def forward(self, x, t, label):
        return self.output((self.input(x) + self.time(t) + label[:, None]).tanh())


@pytest.mark.parametrize("objective", [IMM(), MeanFlow()])
@pytest.mark.parametrize("guidance", [1.0, 3.0])
def test_distillation_has_the_trainers_loss(objective, guidance):
    model, options = Denoiser(), {"guidance": guidance, "unconditional": {"label": 0}}
    student, teacher, twin = (convert(model, "flow", objective, time_embedding="time") for _ in range(3))
    expected = Trainer(twin, objective, teacher=True, seed=0, **options).step(POINTS, label=torch.ones(16))
    losses = []
    for teacher_options in ({"teacher": teacher, **options}, {}):
        torch.manual_seed(derive_step_seed(0, 1))
        losses.append(objective(student, POINTS, label=torch.ones(16), **teacher_options))
    assert_close(losses[0], expected)
    assert losses[1] != losses[0]
    losses[0].backward()
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_the_teacher_never_sees_padding():
    model, mask, losses = Denoiser(), torch.tensor([True, True, False]), []
    student, teacher = (convert(model, "flow", IMM(), time_embedding="time") for _ in range(2))
    for x0 in (POINTS, POINTS.masked_fill(~mask, torch.nan)):
        torch.manual_seed(0)
        losses.append(IMM()(student, x0, teacher=teacher, loss_mask=mask, label=torch.ones(16)))
    assert losses[0] == losses[1]


def test_a_conversions_time_grid_and_statistics_apply_behind_ddp(mesh):
    network = convert(Denoiser(), "flow", IMM(), num_inference_steps=3, mean=100.0, scale=2.0)
    inputs, wrapped = [], nn.parallel.DistributedDataParallel(network)
    network.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments))
    IMM()(wrapped, 100 + POINTS, label=torch.ones(16))
    x, _, s = inputs[-1]
    assert x.abs().max() < 10 and set(s.tolist()) <= set(network.objective.time_grid)
    assert (IMM().sample(wrapped, POINTS, label=torch.ones(16)) - 100).abs().max() < 20 and len(inputs) == 2 + 3


class Labelled(MLP):
    def forward(self, x, t, *s, label):
        return super().forward(x, t + label, *s)


@pytest.mark.parametrize("objective", [IMM(sigma_data=2.0), MeanFlow(sigma_data=2.0), EDM(sigma_data=2.0)])
def test_reloaded_and_averaged_weights_sample_with_the_objectives_settings(objective):
    trained, reloaded = (Labelled(times=1 if isinstance(objective, EDM) else 2) for _ in range(2))
    objective(trained, POINTS, label=torch.ones(16))
    reloaded.load_state_dict(trained.state_dict())
    expected = objective.sample(lambda x, *times: trained(x, *(t.float() for t in times), label=1.0), POINTS, 3)
    for network in (trained, reloaded, AveragedModel(reloaded)):
        assert_close(objective.sample(network, POINTS, 3, label=torch.ones(1)), expected)


def test_sampling_takes_guidance_and_get_sampler_options():
    network = Labelled()

    def mix_outputs(x, t, s):
        none, conditional = (network(x, t.float(), s.float(), label=label) for label in (9, 1))
        return none + 3 * (conditional - none)

    options = {"guidance": 3, "unconditional": {"label": 9}, "label": torch.ones(16), "grid": "uniform"}
    expected = samplers.pushforward(mix_outputs, POINTS, grid="uniform", t_min=0.006)
    assert_close(IMM().sample(network, POINTS, **options), expected)
    with pytest.raises(ValueError, match="needs `unconditional`"):
        IMM().sample(network, POINTS, guidance=3, label=1)
    IMM(sigma_data=2.0)(network, POINTS, label=1)
    with pytest.raises(ValueError, match=r"trained with sigma_data 2\.0"):
        IMM().sample(network, POINTS, label=1)


def test_the_examples_in_the_manual_run():
    page, names = (Path(__file__).parents[2] / "docs" / "own-loop.md").read_text(encoding="utf-8"), {}
    for code in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(code, names)
    assert names["samples"].shape == (4, 1, 8, 8) and names["loss"].isfinite()
