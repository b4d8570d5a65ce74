"""Before any training, a converted network's flow map is the pretrained model's DDIM step."""

import copy
import math

import diffusers
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffperf
from diffperf.objectives import EDM, IMM, MeanFlow
from tests.conversion.models import (
    STABLE,
    build_model,
    build_scheduler,
    make_times,
    perturb_weights,
    policy,
    take_converted_step,
    unet,
)

OBJECTIVES = [
    IMM(),
    IMM(schedule="cosine", sigma_data=0.8),
    IMM(parameterization="euler_fm"),
    IMM(parameterization="identity"),
    MeanFlow(),
    MeanFlow(sigma_data=1.3),
]


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("source", ["edm", "flow"])
def test_custom_model_matches_ddim_step(source, objective):
    model, x, conditions = policy()
    model, x, goal, sigma_data = model.double(), x.double(), conditions["goal"].double(), objective.sigma_data or 0.5
    network = diffperf.convert(model, source, objective, time_embedding="time")
    for level, lower in ((40.0, 2.0), (0.7, 0.01), (0.001, 0.0)):
        if source == "edm":
            c_in = 1 / math.hypot(level, sigma_data)
            output = model(c_in * x, x.new_full((4,), math.log(level) / 4), goal)
            denoised = (sigma_data * c_in) ** 2 * x + level * sigma_data * c_in * output
        else:
            tau = level / (1 + level)
            denoised = (1 - tau) * x - tau * model((1 - tau) * x, x.new_full((4,), tau), goal)
        expected = denoised + lower / level * (x - denoised)
        assert_close(take_converted_step(network, x, level, lower, goal=goal), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("unet", {}),
        ("unet", {"prediction_type": "sample", "beta_schedule": "squaredcos_cap_v2"}),
        ("unet", {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}),
        ("learned", {}),
        ("text", STABLE),
        ("dit", {}),
    ],
)
@pytest.mark.parametrize("objective", [IMM(), MeanFlow()])
def test_discrete_time_model_matches_diffusers_ddim_step(name, settings, objective):
    model, z, conditions = build_model(name)
    scheduler = diffusers.DDIMScheduler(clip_sample=False, **settings)
    scheduler.set_timesteps(4)
    network = diffperf.convert(model, scheduler, objective).train()  # DiT must drop no label.
    kept = [*scheduler.alphas_cumprod.tolist(), 1.0]
    for timestep in scheduler.timesteps.tolist():
        output = model(z, timestep=torch.full((4,), timestep), **conditions).sample[:, :1]
        expected = scheduler.step(output, timestep, z).prev_sample
        now, then = kept[timestep], kept[max(timestep - 250, -1)]
        actual = take_converted_step(network, z / now**0.5, (1 / now - 1) ** 0.5, (1 / then - 1) ** 0.5, **conditions)
        assert_close(actual * then**0.5, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "scale"), [("sd3", 1000), ("flux", 1)])
def test_flow_transformer_matches_euler_step(name, scale):
    model, z, conditions = build_model(name)
    network = diffperf.convert(model, build_scheduler(name), IMM())
    expected = z - 0.55 * model(z, timestep=torch.full((4,), 0.75 * scale), **conditions).sample
    assert_close(take_converted_step(network, z / 0.25, 3.0, 0.25, **conditions) * 0.8, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "score"])
def test_edm_and_score_sde_schedulers_give_the_denoiser(prediction):
    model, x, _ = build_model("unet")
    sigma = torch.tensor(1.5)
    if prediction == "score":
        model, scheduler = unet(time_embedding_type="fourier"), diffusers.ScoreSdeVeScheduler()
        expected = x + sigma**2 * model(x, sigma).sample
    else:
        scheduler = diffusers.EDMEulerScheduler(sigma_data=0.7, prediction_type=prediction)
        output = model(scheduler.precondition_inputs(x, sigma), scheduler.precondition_noise(sigma)).sample
        expected = scheduler.precondition_outputs(x, output, sigma)
    assert_close(
        take_converted_step(diffperf.convert(model, scheduler, IMM()), x, 1.5, 0), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("prediction", ["epsilon", "sample", "v_prediction"])
@pytest.mark.parametrize("objective", [IMM(t_min=0, t_max=0.99), MeanFlow(t_max=0.99)])
def test_timesteps_are_clamped_and_boundary_outputs_are_finite(objective, prediction):
    (model, x, _), seen = build_model("unet"), []
    model.time_proj.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0]))
    network = diffperf.convert(model, diffusers.DDIMScheduler(prediction_type=prediction, **STABLE), objective)
    last = network.objective.t_max
    assert 0.5 ** isinstance(objective, IMM) * last / (1 - last) == pytest.approx(14.61, abs=0.01)
    t = torch.tensor([0, 1e-9, last, 1], dtype=torch.float64)
    assert network(x, t, torch.zeros(4)).abs().max() < 1e3
    assert_close(seen[0], torch.tensor([0.0, 0, 999, 999]))


def test_float32_matches_float64_near_time_zero():
    model, x, conditions = policy()
    t = torch.tensor([0, 1e-12, 1e-7, 1e-4], dtype=torch.float64)
    network = diffperf.convert(model, "flow", IMM(), time_embedding="time")
    exact = copy.deepcopy(network).double()(x.double(), t, 0 * t, goal=conditions["goal"].double())
    assert_close(network(x, t, 0 * t, **conditions).double(), exact, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["learned", "flux"])
def test_integer_and_rounded_timesteps_resolve_a_small_gap(name):
    (model, x, conditions), seen = build_model(name), []
    embedding = model.time_proj if name == "learned" else model.time_text_embed.time_proj
    embedding.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    network = diffperf.convert(model, build_scheduler(name), MeanFlow())
    t = torch.tensor([0.6373, 0.6374, 0.5, 0.5], dtype=torch.float64)
    with torch.autocast("cpu", torch.bfloat16):
        network(x, t, t, **conditions)
    timestep, embedded = seen[0]
    assert 0 < timestep[1] - timestep[0] < 0.2 and not torch.equal(embedded[0], embedded[1])


def test_convert_preserves_the_model_and_the_rng_state():
    model, x, conditions = build_model("dit")
    model.requires_grad_(False)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    network = diffperf.convert(model, build_scheduler("dit"), IMM())
    assert torch.equal(torch.get_rng_state(), state) and all(p.requires_grad for p in network.parameters())
    perturb_weights(network).train()(x, *make_times(), **conditions)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not any(module._forward_hooks or module.training for module in model.modules())
    assert model.transformer_blocks[0].norm1.emb.class_embedder.dropout_prob == 0.1


def test_stride_embedding_works_with_activation_checkpointing():
    model, x, conditions = build_model("dit")
    network, (t, s) = perturb_weights(diffperf.convert(model, build_scheduler("dit"), IMM())), make_times()

    def gradients():
        first, second = network(x, t, s, **conditions), network(x, t, t, **conditions)
        assert not torch.allclose(first, second, atol=1e-3)
        return torch.autograd.grad((first * second).sum(), list(network.parameters()))

    plain = gradients()
    network.model.enable_gradient_checkpointing()
    assert_close(gradients(), plain)


@pytest.mark.parametrize("name", ["unet", "learned", "dit"])
def test_jvp_matches_finite_differences(name):
    model, x, conditions = build_model(name)
    network, (t, s) = perturb_weights(diffperf.convert(model, build_scheduler(name), MeanFlow())), make_times()
    _, actual = diffperf.jvp(lambda t: network(x, t, s, **conditions), (t,), (torch.ones_like(t),))
    with torch.no_grad():
        expected = (network(x, t + 2e-5, s, **conditions) - network(x, t - 2e-5, s, **conditions)) / 4e-5
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: (unet(), diffusers.DDIMScheduler(prediction_type="velocity")), "prediction_type"),
        (lambda: (unet(), diffusers.DDIMScheduler(3, trained_betas=[0.1, 0.0, 0.1])), "trained_betas"),
        (lambda: (unet(), diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True)), "invert_sigmas"),
        (
            lambda: (
                unet(),
                diffusers.EulerDiscreteScheduler(prediction_type="v_prediction", timestep_type="continuous"),
            ),
            "timestep_type",
        ),
        (lambda: (unet(), diffusers.LCMScheduler()), "LCMScheduler"),
        (lambda: (unet(time_embedding_type="fourier"), diffusers.DDPMScheduler()), "time_embedding_type"),
        (lambda: (unet(), "ddpm"), "'ddpm'"),
        (lambda: (unet(), "flow"), "its scheduler"),
        (lambda: (unet(in_channels=3), "edm"), "in_channels=3"),
        (lambda: (diffusers.Transformer2DModel(1, 4, 4, norm_num_groups=2), "flow"), "of flow matching"),
        (lambda: (diffperf.convert(unet(), "edm", IMM()), "edm"), "converted already"),
        (lambda: (policy()[0], "flow"), "time_embedding.*time, first"),
        (lambda: (diffperf.networks.DiT((1, 2, 2), width=4, depth=1, heads=1, second_time="stride"), "edm"), "already"),
    ],
)
def test_unsupported_source_raises_with_its_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        diffperf.convert(*make(), IMM())


def test_invalid_objective_or_time_embedding_raises():
    model, x, conditions = policy()
    with pytest.raises(TypeError, match="not EDM"):
        diffperf.convert(model, "flow", EDM(), time_embedding="time")
    with pytest.raises(ValueError, match="no such module"):
        diffperf.convert(model, "flow", IMM(), time_embedding="clock")
    model.unused = nn.Linear(1, 16)
    with pytest.raises(ValueError, match="never called"):
        diffperf.convert(model, "flow", IMM(), time_embedding="unused")(x, *make_times(), **conditions)


def assert_same_conversion(actual, expected):
    model, x, _ = build_model("unet")
    networks = [diffperf.convert(model, scheduler, IMM()) for scheduler in (actual, expected)]
    assert networks[0].objective.t_max == pytest.approx(networks[1].objective.t_max)
    assert_close(*(network(x, *make_times()) for network in networks), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["EulerDiscrete", "EulerAncestralDiscrete", "DPMSolverMultistep", "UniPCMultistep"])
@pytest.mark.parametrize("betas", [{}, STABLE])
def test_zero_terminal_snr_is_read_as_with_ddim(name, betas):
    settings = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, **betas}
    assert_same_conversion(getattr(diffusers, f"{name}Scheduler")(**settings), diffusers.DDIMScheduler(**settings))


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_scheduler_is_read_as_it_steps():
    assigned, ignored = diffusers.DDIMScheduler(), diffusers.DDIMScheduler()
    assigned.config.prediction_type = "v_prediction"
    assert_same_conversion(assigned, diffusers.DDIMScheduler(prediction_type="v_prediction"))
    ignored.config.beta_end = 0.5  # The betas were computed before.
    assert_same_conversion(ignored, diffusers.DDIMScheduler())
    from_tensor = diffusers.DDPMScheduler(trained_betas=torch.linspace(2e-4, 0.015, 1000))
    assert_same_conversion(from_tensor, diffusers.DDIMScheduler(beta_start=2e-4, beta_end=0.015))
    flow = diffusers.FlowMatchEulerDiscreteScheduler()
    flow.set_shift(5.0)
    assert diffperf.convert(build_model("sd3")[0], flow, IMM(), num_inference_steps=2).scheduler.config.shift == 5


def test_noise_predictor_starts_low_and_the_trainer_inherits_stated_settings():
    def resolve(converted, trained, **settings):
        network = diffperf.convert(unet(), diffusers.DDPMScheduler(**settings), converted)
        return diffperf.Trainer(network, trained).objective

    assert resolve(IMM(), IMM()).t_max == 0.9
    assert resolve(MeanFlow(), MeanFlow()).t_max == 0.818
    assert resolve(IMM(), IMM(), prediction_type="v_prediction").t_max is None
    assert resolve(IMM(t_max=0.8), IMM(t_max=0.95)).t_max == 0.95
    inherited = resolve(IMM(t_max=0.8, k=5, particles=2), IMM())
    assert (inherited.t_max, inherited.k, inherited.particles, inherited.a) == (0.8, 5, 2, 1)


def test_float8_weights_raise():
    model = unet()
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        diffperf.convert(model, diffusers.DDPMScheduler(), IMM(), lora=2)


def test_bfloat16_flux_embeds_the_exact_guidance_and_positions():
    flux, x, conditions = build_model("flux")
    model, seen = type(flux).from_config(flux.config, guidance_embeds=True).bfloat16(), []
    for embedding in (model.time_text_embed.time_proj, model.pos_embed):
        embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    conditions |= {"guidance": torch.full((4,), 3.5), "img_ids": torch.full((5, 3), 257.0)}
    diffperf.convert(model, build_scheduler("flux"), IMM(), lora=2)(x, *make_times(), **conditions)
    assert seen[1].tolist() == [3500] * 4 and seen[2].max().item() == 257


@pytest.mark.parametrize("name", ["unet", "learned", "text", "dit", "sd3", "flux", "wan"])
def test_every_test_model_depends_on_its_timestep(name):
    """A group norm with one channel a group cancels the time embedding, and would hide any error in the times."""
    model, x, conditions = build_model(name)
    first, second = (model(x, timestep=torch.full((4,), time), **conditions).sample for time in (1, 800))
    assert (first - second).norm() > 1e-3 * first.norm()
