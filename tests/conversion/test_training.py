"""Converted networks in the Trainer: times, normalisation, the teacher, guidance and checkpoints."""

import diffusers
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import diffperf
from diffperf.conversion.teacher import build_teacher
from diffperf.objectives import EDM, GMMN, IMM, Consistency, MeanFlow
from diffperf.objectives.teacher import apply_teacher
from tests.conversion.models import STABLE, Policy, build_model, build_scheduler, perturb_weights, policy


class Gaussian(nn.Module):
    """The exact velocity for data around `centre` with a deviation of 0.3, and a small network that starts at zero."""

    def __init__(self):
        super().__init__()
        self.time, self.last = nn.Linear(1, 32), nn.Linear(32, 2)
        self.time.weight.data *= 4
        self.last.weight.data.zero_(), self.last.bias.data.zero_()

    def forward(self, z, tau, centre):
        tau = tau[:, None]
        offset, variance = z - (1 - tau) * centre, (0.3 * (1 - tau)) ** 2 + tau**2
        gain, shift = self.last(self.time(tau).tanh()).split(1, 1)
        return offset * ((tau - 0.09 * (1 - tau)) / variance + gain) - centre + shift


@pytest.mark.slow
def test_one_step_student_learns_the_guided_teacher_distribution():
    objective = IMM(mapping="t", k=5, particles=1)
    torch.manual_seed(0)
    network = diffperf.convert(Gaussian(), "flow", objective, time_embedding="time")
    settings = {"teacher": True, "guidance": 2.0, "unconditional": {"centre": 0.0}}
    trainer = diffperf.Trainer(network, objective, optimizer="adam", lr=1e-2, betas=(0.9, 0.95), **settings)
    noise, centre = torch.randn(2000, 1), torch.full((1, 1), 0.4)
    before = trainer.sample(noise, 1, centre=centre)
    assert before.std() < 0.02 and abs(before.mean() - 0.4) < 0.02
    for _ in range(600):
        trainer.step(0.6 + 0.4 * torch.randn(256, 1), centre=centre)
    after = trainer.sample(noise, 1, centre=centre)
    assert abs(after.mean() - 0.8) < 0.05 and abs(after.std() - 0.3) < 0.06


@pytest.mark.parametrize("objective", [IMM(schedule="cosine", sigma_data=0.7), MeanFlow(sigma_data=0.7)])
def test_teacher_preserves_x_t_and_replaces_x0_by_its_guided_estimate(objective):
    model, x0, conditions = policy()
    network = diffperf.convert(model, "flow", objective, time_embedding="time")
    teacher, objective = build_teacher(network, True, objective, 3.0), network.fit_objective(objective)
    perturb_weights(network)  # The student's training must not reach it.
    draws = objective.sample_times_and_noise(x0)
    denoised, new_draws = apply_teacher(objective, teacher, x0, draws, conditions, {"goal": 0.0}, 3.0)
    (given, t, _), (kept, _, _) = (
        objective.make_inputs(*pair, "auto").student for pair in ((x0, draws), (denoised, new_draws))
    )
    assert_close(kept, given, rtol=1e-4, atol=1e-5)

    level = (0.7 * (t * torch.pi / 2).tan() if isinstance(objective, IMM) else 1.4 * t / (1 - t)).float()
    x = x0 + level[:, None, None] * draws[-1] / (0.7 if isinstance(objective, IMM) else 1)
    tau = (level / (1 + level))[:, None, None]
    none, conditional = (model((1 - tau) * x, tau.flatten(), goal) for goal in (torch.zeros(4, 2), conditions["goal"]))
    assert_close(denoised, (1 - tau) * x - tau * (none + 3 * (conditional - none)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "objective", "lora"),
    [("text", IMM(), 2), ("dit", MeanFlow(), None), ("sd3", Consistency(), 2), ("flux", IMM(target="tangent"), 2)],
)
def test_resuming_is_exact_and_checkpoint_omits_frozen_weights(name, objective, lora, tmp_path):
    model, x, conditions = build_model(name)

    def train_network(steps, model=model, start=None):
        trainer = diffperf.Trainer(
            diffperf.convert(model, build_scheduler(name), objective, lora=lora), objective, teacher=True, seed=0
        )
        if start:
            trainer.load(start)
        while trainer.steps < steps:
            trainer.step(x, **conditions)
        return trainer

    whole = train_network(1)
    whole.save(path := tmp_path / "state.safetensors")
    whole.step(x, **conditions)
    assert not whole.network.is_untrained
    assert_close(train_network(2, start=path).network.state_dict(), whole.network.state_dict(), rtol=0, atol=0)
    held = {name for name in load_file(path) if name.startswith("average.")}
    buffers = {f"average.{name}" for name, _ in whole.network.named_buffers()}
    assert held - buffers == {f"average.{name}" for name, p in whole.network.named_parameters() if p.requires_grad}
    with pytest.raises(ValueError, match=r"another (base|teacher)"):
        train_network(1, perturb_weights(build_model(name)[0]), path)


def test_teacher_and_ema_share_a_bfloat16_base(tmp_path):
    model, x, _ = build_model("unet")
    network = diffperf.convert(model.bfloat16(), build_scheduler("unet"), IMM(), lora=2)
    trainer = diffperf.Trainer(network, IMM(), teacher=True)
    assert trainer.step(x).isfinite() and trainer.sample(x, 1).isfinite().all() and trainer.objective.min_gap > 0
    for each in (network, trainer.average, trainer._teacher):
        base = {p.data_ptr() for p in each.parameters() if p.dtype == torch.bfloat16}
        assert base == {p.data_ptr() for p in model.parameters()}


@pytest.mark.parametrize("objective", [IMM(), MeanFlow()])
def test_times_stay_within_the_pretrained_noise_levels(objective):
    (model, x, _), seen = build_model("unet", batch=64), []
    model.register_forward_pre_hook(
        lambda _, inputs, named: seen.append((inputs[0], named["timestep"])), with_kwargs=True
    )
    network = diffperf.convert(model, diffusers.DDIMScheduler(prediction_type="v_prediction", **STABLE), objective)
    trainer = diffperf.Trainer(network, objective)
    assert trainer.objective.sample_times_and_noise(torch.empty(4000, 1))[0].max() <= network.objective.t_max < 0.97
    trainer.sample(x, 1)
    assert_close(seen[0][0], x, rtol=0.005, atol=0)  # Its pipeline gives the model the noise itself.
    assert_close(seen[0][1], torch.full((64,), 999.0))


def test_conversion_fixes_the_normalization():
    model, x, conditions = policy()

    def trainer(**units):
        return diffperf.Trainer(diffperf.convert(model, "flow", IMM(), time_embedding="time", **units), IMM(), seed=0)

    plain, scaled, far = trainer(), trainer(mean=torch.tensor([100.0, -5]), scale=40), trainer()
    assert_close(
        scaled.step(40 * x + torch.tensor([100.0, -5]), **conditions), plain.step(x, **conditions), rtol=1e-3, atol=0
    )
    far.step(40 * x + 100, **conditions)
    assert far.units.mean is None
    expected = 40 * plain.sample(x, **conditions) + torch.tensor([100.0, -5])
    assert_close(scaled.sample(x, **conditions), expected, rtol=1e-3, atol=0.05)


def test_conversion_with_normalization_resumes(tmp_path):
    model, x, conditions = policy()
    whole, resumed = (
        diffperf.Trainer(diffperf.convert(model, "flow", IMM(), time_embedding="time", mean=3, scale=2), IMM(), seed=0)
        for _ in range(2)
    )
    whole.step(x, **conditions)
    whole.save(path := tmp_path / "state.safetensors")
    resumed.load(path)
    assert torch.equal(resumed.step(x, **conditions), whole.step(x, **conditions))
    assert torch.equal(resumed.sample(x, **conditions), whole.sample(x, **conditions))


def test_conversion_inherits_the_normalization_of_a_trained_denoiser():
    model = Policy()
    source = diffperf.Trainer(model, EDM())
    source.step(40 * torch.randn(32, 3, 2) + 100, goal=torch.randn(32, 2))
    trainer = diffperf.Trainer(diffperf.convert(source.average, "edm", IMM(), time_embedding="time"), IMM())
    assert trainer.units.mean.min() > 50 and torch.equal(trainer.units.scale, source.units.scale)
    with pytest.raises(ValueError, match="trained as a denoiser"):
        diffperf.convert(source.average, "flow", IMM(), time_embedding="time")


@pytest.mark.parametrize(
    ("objective", "settings", "cause"),
    [
        (IMM(), {"guidance": 2.0}, "needs `teacher`"),
        (IMM(), {"teacher": True, "guidance": 2.0}, "unconditional"),
        (GMMN(), {"teacher": True}, "no use for"),
        (MeanFlow(), {}, "converted for prediction jump"),
        (IMM(schedule="cosine"), {}, "converted for schedule fm"),
    ],
)
def test_incompatible_trainer_settings_raise(objective, settings, cause):
    with pytest.raises(ValueError, match=cause):
        diffperf.Trainer(diffperf.convert(Policy(), "flow", IMM(), time_embedding="time"), objective, **settings)


def test_teacher_must_be_an_untrained_conversion():
    network = diffperf.convert(Policy(), "flow", IMM(), time_embedding="time")
    for student, cause in ((Policy(), "diffperf.convert"), (perturb_weights(network), "has been trained")):
        with pytest.raises(ValueError, match=cause):
            diffperf.Trainer(student, IMM(), teacher=True)


@pytest.mark.slow
@pytest.mark.traced
def test_compiled_training_matches_eager():
    (model, x, conditions), objective = policy(), IMM(k=6)

    def losses(**settings):
        network = diffperf.convert(model, diffusers.DDPMScheduler(10), objective, time_embedding="time")
        trainer = diffperf.Trainer(network, objective, teacher=True, seed=0, **settings)
        return torch.stack([trainer.step(x, **conditions) for _ in range(3)])

    assert_close(losses(compile={"backend": "aot_eager", "fullgraph": True}), losses(), rtol=1e-2, atol=0)
