import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from diffperf.optim import Muon
from diffperf.training.ema import ExponentialMovingAverage, lerp_on_device
from diffperf.training.settings import UpdateConfig
from diffperf.training.update import STEPS_BEFORE_SCALE_GROWS, Update, compute_total_norm

OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "radam": torch.optim.RAdam}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_small_network(device="cpu", layers=1):
    convolutions = (nn.Conv2d(3, 3, 3, padding=1) for _ in range(layers))
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(48, 5)).to(device, memory_format=torch.channels_last)


def make_loss_with_gradients(network, gradients):
    return sum((p * gradient).sum() for p, gradient in zip(network.parameters(), gradients, strict=True))


def take_step(update, value=1.0):
    update.backward(sum(parameter.sum() for parameter in update.network.parameters()) * value)
    update.apply()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_update_equals_torch_optim(name, scale_loss, device):
    ours = make_small_network(device)
    reference = copy.deepcopy(ours)
    config = UpdateConfig(optimizer=name, lr=1e-2, warmup_steps=3, weight_decay=0.1, adam_eps=1e-3)
    update = Update(ours, config, scale_loss=scale_loss, keep_target=False)
    optimizer = OPTIMIZERS[name](reference.parameters(), eps=1e-3, weight_decay=0.1)
    for step in range(1, 21):
        gradients = [torch.randn_like(parameter) for parameter in ours.parameters()]
        update.backward(make_loss_with_gradients(ours, gradients))
        update.apply()
        optimizer.param_groups[0]["lr"] = 1e-2 * min(step / 3, 1)
        optimizer.zero_grad()
        make_loss_with_gradients(reference, gradients).backward()
        optimizer.step()
        assert_close(ours.state_dict(), reference.state_dict(), atol=1e-6, rtol=1e-5)


def test_each_ema_follows_its_own_decay():
    network = make_small_network()
    config = UpdateConfig(lr=0.1, ema_decay=0.8, ema_ramp=0.5, target_decay=0.9)
    update = Update(network, config, scale_loss=False, keep_target=True)
    expected = dict.fromkeys(update.averages, network[0].weight.detach().clone())
    for step in range(1, 11):
        take_step(update)
        for name, decay in (("average", min(0.8, 0.5 ** (2 / step))), ("target", 0.9)):
            expected[name] = decay * expected[name] + (1 - decay) * network[0].weight.detach()
            assert_close(update.averages[name].tensors["0.weight"], expected[name])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_bad_gradient_is_skipped_and_counted_and_halves_the_scale(name, bad, device):
    update = Update(make_small_network(device), UpdateConfig(optimizer=name), scale_loss=True, keep_target=True)
    take_step(update)
    before = {key: value.clone() for key, value in update.state_dict().items()}
    update.backward(sum(parameter.sum() for parameter in update.network.parameters()))
    update.network[-1].bias.grad[-1] = bad
    update.apply()
    changed = {key for key, value in update.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {"update.skipped", "update.loss_scale", "update.steps_at_this_scale"}
    assert (update.skipped.item(), update.loss_scale.item()) == (1, 2**15)


def test_the_scale_grows_after_a_run_of_good_steps():
    update = Update(make_small_network(), UpdateConfig(), scale_loss=True, keep_target=False)
    update.state_dict()["update.steps_at_this_scale"].fill_(STEPS_BEFORE_SCALE_GROWS - 1)
    take_step(update)
    assert update.loss_scale == 2**17


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_operations_are_the_same_for_any_network_and_read_no_value(name, monkeypatch):
    def update_as_on_a_gpu(ema, decay, found_inf):
        lerp_on_device(ema.local_tensors, ema.live.get_local_parameters(), decay, found_inf)

    monkeypatch.setattr(ExponentialMovingAverage, "update", update_as_on_a_gpu)

    def operations(layers):
        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args, kwargs=None):
                seen.append(operation)
                return operation(*args, **kwargs or {})

        seen = []
        config = UpdateConfig(optimizer=name, warmup_steps=2, clip_grad_norm=1, lr_schedule="cosine", decay_steps=9)
        update = Update(make_small_network(layers=layers), config, scale_loss=True, keep_target=True)
        update.backward(update.network(torch.randn(1, 3, 4, 4)).sum())
        with Recorder():
            update.apply()
        return seen

    assert operations(1) == operations(10)
    assert torch.ops.aten._local_scalar_dense.default not in operations(1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale_loss", [False, True])
@pytest.mark.parametrize("name", [*OPTIMIZERS, "torch's"])
def test_clipping_betas_and_decay_equal_torchs(name, scale_loss, device):
    ours = make_small_network(device)
    reference, kind = copy.deepcopy(ours).double(), OPTIMIZERS.get(name, torch.optim.Adamax)
    shared = {"clip_grad_norm": 15.0, "lr_schedule": "cosine", "decay_steps": 20, "final_lr_ratio": 0.1}
    own = {"lr": 1e-2, "betas": (0.8, 0.9), "weight_decay": 0.1}
    config = UpdateConfig(optimizer=name, **own, **shared) if name in OPTIMIZERS else UpdateConfig(**shared)
    optimizers = None if name in OPTIMIZERS else [kind(ours.parameters(), **own)]
    update = Update(ours, config, scale_loss=scale_loss, keep_target=False, optimizers=optimizers)
    optimizer = kind(reference.parameters(), **own)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 1e-3)
    for step in range(20):
        gradients = [torch.randn_like(parameter) * (0.1, 3)[step % 2] for parameter in ours.parameters()]
        if step == 7:
            take_step(update, torch.nan)
        update.backward(make_loss_with_gradients(ours, gradients))
        update.apply()
        optimizer.zero_grad()
        make_loss_with_gradients(reference, gradients).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 15.0)
        assert (norm > 15) == step % 2 and update.grad_norm.item() == pytest.approx(norm.item())
        assert update.lr.item() == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
        assert_close(ours.state_dict(), reference.state_dict(), atol=1e-6, rtol=1e-5, check_dtype=False)


def test_the_learning_rate_warms_up_decays_and_stays():
    config = UpdateConfig(warmup_steps=2, lr_schedule="linear", decay_steps=6, final_lr_ratio=0.2)
    assert config.compute_lr_factor(torch.arange(1.0, 9)).tolist() == pytest.approx(
        [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]
    )


def test_the_norm_of_millions_of_values_is_accurate():
    assert compute_total_norm([torch.full((2**24 + 5,), 0.1)]).item() == pytest.approx(409.6, rel=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale_loss", [False, True])
def test_the_fused_muon_equals_the_optimizer_and_updates_the_emas(scale_loss, device):
    layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 3, 1)
    ours = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    reference, average = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    own, shared = {"lr": 1e-2, "momentum": 0.9, "weight_decay": 0.1}, {"ema_decay": 0.5, "ema_ramp": None}
    config = UpdateConfig(**own, **shared, warmup_steps=0, clip_grad_norm=15.0)
    update, optimizer = Update(ours, config, scale_loss=scale_loss, keep_target=False), Muon(reference, **own)
    for step in range(6):
        gradients = [torch.randn_like(parameter) * (0.1, 3)[step % 2] for parameter in ours.parameters()]
        if step == 3:
            take_step(update, torch.nan)
        update.backward(make_loss_with_gradients(ours, gradients))
        update.apply()
        optimizer.zero_grad()
        make_loss_with_gradients(reference, gradients).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 15.0)
        optimizer.step()
        average = {name: (value + average[name]) / 2 for name, value in reference.state_dict().items()}
    assert "second_moment.1.weight" not in update.state_dict() and "first_moment.1.weight" in update.state_dict()
    assert_close(ours.state_dict(), reference.state_dict())
    assert_close(dict(update.averages["average"].state_dict()), average)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("decay", [0.0, 0.5, 0.9999])
@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_the_ema_kernel_for_gpus_equals_lerp_in_float64(found_inf, decay, device):
    averages, weights = ([torch.randn(size, device=device) for size in (1001, 3)] for _ in range(2))
    expected = [
        a.double().lerp(w.double(), (1 - decay) * (1 - found_inf)) for a, w in zip(averages, weights, strict=True)
    ]
    expected_weights, scalars = (
        copy.deepcopy(weights),
        torch.tensor([decay, found_inf], dtype=torch.float64, device=device),
    )
    lerp_on_device(averages, weights, scalars[0], scalars[1].float())
    assert_close(averages, expected, check_dtype=False, rtol=0, atol=5e-7)
    assert_close(weights, expected_weights, rtol=0, atol=0)
