"""Differential IMM and MeanFlow: their formulas in float64, and their way through the trainer."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.testing import assert_close

from diffperf import Trainer
from diffperf.objectives import GMMN, IMM, Consistency, MeanFlow
from diffperf.samplers import mean_velocity
from tests.training.own_networks import MLP, POINTS, flatten_weights

with_both = pytest.mark.parametrize("objective", [IMM(target="tangent"), MeanFlow()], ids=["imm", "meanflow"])


def gradient(network):
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


def compute_loss_and_gradient(objective, network, x0, random_inputs):
    network.zero_grad()
    inputs = objective.make_inputs(x0, random_inputs, "auto")
    loss = objective.loss(*objective.run_networks(network, torch.no_grad()(network), inputs), inputs.loss, "auto")
    loss.mean().backward()
    return loss.detach(), gradient(network)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (IMM, {}),
        (IMM, {"schedule": "cosine", "parameterization": "identity", "sigma_data": 0.8}),
        (IMM, {"parameterization": "euler_fm", "kernel": "imq"}),
        (Consistency, {}),
    ],
)
def test_a_tangent_is_the_limit_of_two_passes(kind, settings):
    network, x0 = MLP().double(), torch.randn(32, 3, dtype=torch.float64)

    def error(k):
        passes, tangent = (kind(target=target, k=k, mapping="t", **settings) for target in ("pass", "tangent"))
        random_inputs = passes.sample_times_and_noise(x0)
        expected, actual = (
            compute_loss_and_gradient(objective, network, x0, random_inputs)[1] for objective in (passes, tangent)
        )
        return (actual - expected).norm() / expected.norm()

    assert error(20) < 1e-5 and error(4) > 1e-3


@pytest.mark.parametrize(("settings", "power", "eps"), [({}, 0.75, 0.001), ({"power": 1, "eps": 0.5}, 1, 0.5)])
def test_meanflows_loss_and_gradient_are_the_papers(settings, power, eps):
    objective, network, x0 = MeanFlow(**settings), MLP().double(), torch.randn(32, 3, dtype=torch.float64)
    t, r, noise = random_inputs = objective.sample_times_and_noise(x0)
    actual = compute_loss_and_gradient(objective, network, x0, random_inputs)

    def u(t):
        return network((1 - t[:, None]) * x0 + t[:, None] * noise, t, r)

    u_dot = (u(t + 1e-6) - u(t - 1e-6)) / 2e-6
    squared = (u(t) - (noise - x0 - (t - r)[:, None] * u_dot).detach()).square().sum(1)
    expected = squared / (squared.detach() + eps) ** power
    network.zero_grad()
    expected.mean().backward()
    assert_close(actual, (expected, gradient(network)))


def test_meanflows_times_are_the_recipes():
    like = torch.zeros(100_000, 1)
    t, r, noise = random_inputs = MeanFlow().sample_times_and_noise(like)
    assert [value.item() for value in torch.std_mean(t.logit())] == pytest.approx([1.6, -0.6], abs=0.02)
    assert noise.std().item() == pytest.approx(1, abs=0.01) and (r <= t).all()
    # Of the other three quarters, r is drawn above t with probability Φ(−3.4 / (1.6 √2)).
    assert (r == t).double().mean().item() == pytest.approx(0.25 + 0.75 * 0.0665, abs=0.005)
    assert MeanFlow().compute_time_quantile(random_inputs).histc(10, 0, 1).tolist() == pytest.approx(
        [10_000] * 10, rel=0.05
    )
    _, r, _ = MeanFlow(t_mean=30, equal_share=0).sample_times_and_noise(like)
    assert [value.item() for value in torch.std_mean(r.logit())] == pytest.approx([1.6, -4], abs=0.02)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_the_exact_mean_velocity_has_no_loss_and_samples_the_data(steps):
    """Data N(0, 0.25) has z_t = spread(t) z_1. A `sigma_data` of 2 must take data four times as wide to that."""

    def spread(t):
        return torch.hypot(0.5 * (1 - t), t)[:, None]

    def network(z, t, r):
        return z * (1 - spread(r) / spread(t)) / (t - r)[:, None]

    noise, objective = torch.randn(8, 3, dtype=torch.float64), MeanFlow(sigma_data=2)
    assert_close(mean_velocity(network, noise, steps), 0.5 * noise)
    assert_close(objective.sample(network, noise, steps), 2 * noise)

    # With this noise for each sample, the straight path's velocity at t = 0.6 is that of the flow.
    t, r = (torch.full((8,), time, dtype=torch.float64) for time in (0.6, 0.2))
    inputs = objective.make_inputs(4 * 0.25 * 0.4 * noise, (t, r, 0.6 * noise), "auto")
    assert objective.loss(*objective.run_networks(network, None, inputs), inputs.loss, "auto").max() < 1e-20


def test_meanflows_grids():
    def starts(steps, grid=None):
        seen = []
        MeanFlow().sample(lambda z, t, r: seen.append(t.item()) or z, torch.zeros(1, 1), steps, grid=grid)
        return seen

    assert (starts(2), starts(2, "uniform"), starts(4)) == ([1, 0.7], [1, 0.5], [1, 0.75, 0.5, 0.25])
    for steps, grid in ((2, "edm"), (3, "two_step")):
        with pytest.raises(ValueError, match="grid must be uniform"):
            starts(steps, grid)


def test_a_jvp_target_defaults_to_no_minimum_gap_and_time_scale_one():
    filled = IMM(target="tangent").with_defaults(precisions=["fp16"])
    assert (filled.min_gap, filled.second_time, filled.time_scale) == (0, "stride", 1)
    assert MeanFlow().get_network_options() == {"second_time": "stride", "time_scale": 1}
    assert IMM().get_network_options() == GMMN(target="tangent").get_network_options()
    assert IMM().get_network_options()["time_scale"] == 10 and GMMN(target="tangent").list_unused_settings() == [
        "target"
    ]


@with_both
@pytest.mark.parametrize(("kind", "backend"), [("ddpm++", "auto"), ("ddpm++", "reference"), ("dit", "auto")])
def test_a_step_is_one_pass_with_the_float64_gradient(objective, kind, backend, make_network, batch):
    settings = {"dropout": 0.2, "multipliers": (1,)} if kind == "ddpm++" else {"depth": 1}
    network = make_network(kind, classes=3, backend=backend, **objective.get_network_options(), **settings)
    exact, calls = copy.deepcopy(network).double(), []
    network.register_forward_pre_hook(lambda _, inputs, options: calls.append(options), with_kwargs=True)
    trainer = Trainer(network, objective, backend=backend, condition_dropout=0.5)
    torch.manual_seed(0)
    loss = trainer.backward(batch, {"labels": torch.arange(8) % 3})
    (conditions,) = calls
    assert (conditions["labels"] == 3).any()

    torch.manual_seed(0)
    random_inputs = [draw.double() for draw in objective.sample_times_and_noise(batch)]

    def output(t):
        return exact(*objective.make_inputs(batch.double(), (t, *random_inputs[1:]), "auto").student, **conditions)

    with torch.no_grad():
        slope = (output(random_inputs[0] + 1e-6) - output(random_inputs[0] - 1e-6)) / 2e-6
    inputs = objective.make_inputs(batch.double(), random_inputs, "auto")
    expected = objective.loss(output(random_inputs[0]), slope, inputs.loss, "reference").mean()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    assert (gradient(network) - gradient(exact)).norm() < 1e-4 * gradient(exact).norm()


@with_both
def test_accumulation_gives_the_large_batchs_gradient(objective):
    network, gradients = MLP(), []
    for accumulate in (1, 2):
        torch.manual_seed(0)
        Trainer(network, objective, accumulate=accumulate).backward(POINTS, {})
        gradients.append(gradient(network))
    assert_close(*gradients)


@with_both
def test_16_bit_precision_keeps_the_gradient_direction(objective, make_network, batch):
    network, gradients = make_network(multipliers=(1,), **objective.get_network_options()), []
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        Trainer(network, objective, precision=precision).backward(batch, {})
        gradients.append(gradient(network))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99 and not torch.equal(*gradients)


@pytest.mark.slow
@with_both
def test_a_stock_network_learns_two_points(objective):
    network = MLP(nn.SiLU(), nn.Linear(16, 16), size=1)
    trainer, x0 = Trainer(network, objective, lr=0.01, seed=0), torch.tensor([[-0.5], [0.5]])
    for _ in range(600):
        trainer.step(x0[torch.randint(2, (256,))])
    samples = trainer.sample(torch.randn(1000, 1))
    assert (samples.abs() - 0.5).abs().median() < 0.08 and 0.4 < (samples > 0).float().mean() < 0.6


def test_the_time_scale_comes_from_the_network_and_is_saved_with_it(make_network, tmp_path):
    usual, smooth = (make_network(second_time="stride", time_scale=scale) for scale in (None, 1))
    with pytest.raises(ValueError, match="embeds 1000·t"):
        Trainer(usual, MeanFlow())
    Trainer(usual, MeanFlow(time_scale=1000))
    with pytest.raises(ValueError, match="time_scale 10, but the network has 1"):
        Trainer(smooth, MeanFlow(time_scale=10))
    Trainer(smooth, IMM(target="tangent")).save(tmp_path / "state")
    Trainer(smooth, IMM()).load(tmp_path / "state")
    with pytest.raises(ValueError, match="trained with time_scale 1"):
        Trainer(usual, IMM()).load(tmp_path / "state")


@pytest.mark.slow
@pytest.mark.traced
@with_both
@pytest.mark.parametrize("kind", ["ddpm++", "dit", "stock"])
def test_compiling_has_no_break_and_keeps_the_tangent(objective, kind, make_network, batch):
    def trainer(**options):
        torch.manual_seed(0)
        settings = {"dropout": 0.2, "multipliers": (1,)} if kind == "ddpm++" else {"depth": 1, "recompute": True}
        network = (
            MLP(size=192) if kind == "stock" else make_network(kind, **objective.get_network_options(), **settings)
        )
        return Trainer(network, objective, seed=0, **options)

    torch.compiler.reset()
    counters.clear()
    compiler, batch = CompileCounterWithBackend("aot_eager"), batch.contiguous()
    compiled, eager = trainer(compile={"backend": compiler}), trainer()
    assert_close(compiled.step(batch), eager.step(batch))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled.step(batch), eager.step(batch), rtol=1e-4, atol=0)
    assert compiler.frame_count >= (2 if kind == "stock" else 5) and not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize(
    ("objective", "kind", "settings"),
    [(IMM(target="tangent"), "dit", {"depth": 1}), (MeanFlow(), "ddpm++", {"multipliers": (1,)})],
    ids=["imm", "meanflow"],
)
def test_inductor_keeps_the_loss_and_the_gradient(objective, kind, settings, make_network, batch):
    def loss_and_change(compile):
        torch.manual_seed(0)
        network = make_network(kind, **objective.get_network_options(), **settings)
        before = flatten_weights(network)
        optimizer = torch.optim.SGD(network.parameters(), lr=1)
        loss = Trainer(network, objective, optimizer=optimizer, seed=0, compile=compile).step(batch)
        return loss, flatten_weights(network) - before

    torch.compiler.reset()
    (loss, change), (eager_loss, eager_change) = loss_and_change(True), loss_and_change(False)
    assert_close(loss, eager_loss)
    assert (change - eager_change).norm() < 1e-4 * eager_change.norm()
