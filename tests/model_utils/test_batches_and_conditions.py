"""Batches and conditions as users bring them, guidance, and each objective's loss as one call."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from diffperf import Trainer, samplers
from diffperf.objectives import EDM, GMMN, IMM, TD, Consistency, MeanFlow
from diffperf.training.randomness import derive_step_seed
from tests.training.own_networks import MLP, POINTS


class Recording(MLP):
    def __init__(self, **options):
        super().__init__(**options)
        self.seen = []

    def forward(self, x, *times, **conditions):
        self.seen.append(conditions)
        return super().forward(x, *times)


class Labelled(MLP):
    def forward(self, x, t, s, label):
        return super().forward(x, t + label, s)


@pytest.mark.parametrize(("size", "rows"), [(1, [0] * 4), (6, [0, 1, 2, 3, 4, 5, 0, 1])])
def test_a_short_batch_is_filled_with_its_own_samples(size, rows):
    network, labels = Labelled(), torch.arange(16.0) / 16
    short, full = (Trainer(copy.deepcopy(network), IMM(sigma_data=1.0), accumulate=len(rows) // 4) for _ in range(2))
    assert short.step(POINTS[:size], label=labels[:size]) == full.step(POINTS[rows], label=labels[rows])


def test_any_condition_reaches_the_network():
    trainer, mask = Trainer(Recording(times=1), EDM(), accumulate=2), torch.ones(5, 5)
    texts, shared = [str(row) for row in range(16)], {"flag": True, "name": "left", "size": (3, 4), "none": None}
    trainer.step(POINTS, texts=texts, mask=mask, gain=torch.tensor(2.0), observation=POINTS[:1], **shared)
    for seen, own in zip(trainer.network.seen, (texts[:8], texts[8:]), strict=True):
        assert all(seen[name] == shared[name] for name in shared)
        assert seen["texts"] == own and seen["mask"] is mask and seen["gain"] == 2
        assert torch.equal(seen["observation"], POINTS[:1].expand(8, 3))
    trainer.sample(POINTS[:5], 2, observation=POINTS[:1], guidance=torch.ones(5))
    assert trainer.network.seen[-1]["observation"].shape == (5, 3) and "guidance" in trainer.network.seen[-1]


def test_guidance_mixes_the_two_outputs():
    trainer, label = Trainer(Labelled(), IMM(sigma_data=0.5), unconditional={"label": 9}), torch.ones(16)
    trainer.step(POINTS, label=label)
    average = trainer.average

    def mixed(x, t, s):
        none, conditional = (average(x, t.float(), s.float(), value * label) for value in (9, 1))
        return none + 3 * (conditional - none)

    assert_close(trainer.sample(POINTS, guidance=3, label=label), samplers.pushforward(mixed, POINTS, t_min=0.006))
    with pytest.raises(ValueError, match="unconditional"):
        Trainer(Labelled(), IMM()).sample(POINTS, guidance=3, label=label)


def test_our_networks_know_their_own_empty_label(make_network, batch):
    trainer, labels = Trainer(make_network(second_time="stride", classes=3), IMM()), torch.zeros(8, dtype=torch.long)
    assert_close(trainer.sample(batch, guidance=0, labels=labels), trainer.sample(batch))


def test_meanflows_guidance_is_in_the_target_and_in_the_tangent():
    network, label, objective = Labelled(), torch.ones(16), MeanFlow(guidance=2.5, sigma_data=0.5)
    torch.manual_seed(1)
    loss = objective(network, POINTS, unconditional={"label": 9}, label=label)
    torch.manual_seed(1)
    t, r, noise = objective.sample_times_and_noise(POINTS)
    exact, x0, label = copy.deepcopy(network).double(), POINTS.double(), label.double()
    z = torch.lerp(x0, noise.double(), t[:, None])
    v = (2.5 * (noise - x0) - 1.5 * exact(z, t, t, 9 * label)).detach()
    u, u_dot = torch.func.jvp(lambda z, t: exact(z, t, r, label), (z, t), (v, torch.ones_like(t)))
    error = (u - (v - (t - r)[:, None] * u_dot).detach()).square().sum(1)
    expected = (error / (error.detach() + 1e-3) ** objective.power).mean()
    assert_close(loss, expected.float())
    gradients = torch.autograd.grad(loss, network.parameters()), torch.autograd.grad(expected, exact.parameters())
    assert_close(*gradients, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_guided_meanflow_drops_conditions_so_that_none_is_learnt():
    trainer = Trainer(Recording(), MeanFlow(guidance=2.0), unconditional={"label": 9})
    trainer.step(torch.randn(200, 3), label=torch.ones(200))
    target, student = (seen["label"] for seen in trainer.network.seen)
    assert (target == 9).all() and 5 < (student == 9).sum() < 40


@pytest.mark.parametrize("kind", [IMM, Consistency, GMMN, MeanFlow, EDM])
def test_an_objective_is_the_trainers_loss_in_one_call(kind):
    objective, x0 = kind(sigma_data=1.0), torch.randn(32, 3)
    network = MLP(nn.BatchNorm1d(16) if kind is IMM else nn.Tanh(), times=1 if kind is EDM else 2)
    trainer = Trainer(copy.deepcopy(network), objective, seed=0)
    torch.manual_seed(derive_step_seed(0, 1))
    (loss := objective(network, x0)).backward()
    assert_close(loss, trainer.step(x0))
    assert_close(nn.utils.get_total_norm([p.grad for p in network.parameters()]), trainer.update.grad_norm)
    assert_close(dict(network.named_buffers()), dict(trainer.network.named_buffers()))


def test_tds_loss_takes_a_target_network():
    network, target = Recording(times=1), Recording(times=1)
    TD()(network, POINTS, target_network=target, flag=True).backward()
    assert network.seen == target.seen == [{"flag": True}] and target.layers[0].weight.grad is None
