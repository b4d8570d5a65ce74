"""With `num_inference_steps`, the architecture is unchanged and a stock scheduler is the sampler."""

import json
import math

import diffusers
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import diffperf
from diffperf.objectives import IMM, Consistency, MeanFlow
from tests.conversion.models import STABLE, build_model, build_scheduler, make_times, perturb_weights, policy

Flow = diffusers.FlowMatchEulerDiscreteScheduler
ZERO_SNR = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}


@torch.no_grad()
def run_stock_sampler(name, network, noise, conditions):
    """The denoising loop of a pipeline, with the scheduler as its JSON config restores it."""
    scheduler, step_count = network.scheduler, network.num_inference_steps
    scheduler = type(scheduler).from_config(json.loads(scheduler.to_json_string()))
    sigmas = {"sigmas": np.linspace(1, 1 / step_count, step_count)} if name == "flux" else {}
    scheduler.set_timesteps(step_count, **sigmas)
    for timestep in scheduler.timesteps:
        given = timestep.expand(len(noise)) / (1000 if name == "flux" else 1)
        noise = scheduler.step(network.model(noise, timestep=given, **conditions).sample, timestep, noise).prev_sample
    return noise


@pytest.mark.parametrize(
    ("name", "scheduler", "objective", "step_count"),
    [
        ("text", diffusers.PNDMScheduler(steps_offset=1, **STABLE), IMM(), 4),
        ("unet", diffusers.EulerDiscreteScheduler(**STABLE), IMM(schedule="cosine", sigma_data=0.8), 3),
        ("unet", diffusers.DDPMScheduler(beta_schedule="sigmoid", timestep_spacing="trailing"), IMM(t_max=0.9), 7),
        ("unet", diffusers.DDIMScheduler(**STABLE), IMM(parameterization="euler_fm"), 1),
        ("unet", diffusers.EulerDiscreteScheduler(**ZERO_SNR), IMM(), 2),
        ("sd3", Flow(shift=3, shift_terminal=0.4), IMM(), 4),
        ("sd3", Flow(shift_terminal=0.4), IMM(parameterization="identity"), 1),
        ("flux", Flow(use_dynamic_shifting=True), IMM(), 4),
        ("wan", diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction"), IMM(), 2),
    ],
)
def test_stock_scheduler_matches_trainer_sample(name, scheduler, objective, step_count):
    model, x, conditions = build_model(name)
    network = diffperf.convert(model, scheduler, objective, num_inference_steps=step_count)
    assert network.state_dict().keys() == {f"model.{key}" for key in model.state_dict()}
    trainer = diffperf.Trainer(network, objective, teacher=True, lr=1e-2)
    assert trainer.step(x, **conditions).isfinite()
    expected = run_stock_sampler(name, trainer.average, x, conditions)
    assert (trainer.sample(x, **conditions) - expected).norm() < 2e-5 * expected.norm()


def get_timesteps(scheduler, objective, step_count):
    stock = diffperf.convert(build_model("unet")[0], scheduler, objective, num_inference_steps=step_count).scheduler
    stock.set_timesteps(step_count)
    return stock.timesteps.tolist()


def test_grid_is_the_schedulers_own_unless_ddim_cannot_follow_it():
    leading = diffusers.PNDMScheduler(steps_offset=1, **STABLE)
    trailing = diffusers.DDIMScheduler(timestep_spacing="trailing", **STABLE)
    assert get_timesteps(leading, IMM(), 4) == [751, 501, 251, 1]
    assert get_timesteps(leading, IMM(), 1) == [999]
    assert get_timesteps(trailing, IMM(), 4) == [999, 749, 499, 249]
    assert get_timesteps(trailing, IMM(), 3) == [998, 665, 332]
    first = get_timesteps(trailing, IMM(t_max=0.9), 4)[0]
    assert 4.4 < (1 / trailing.alphas_cumprod[first] - 1).sqrt() <= 4.5


def test_first_sample_shape_fixes_a_dynamic_shift():
    scheduler = Flow(use_dynamic_shifting=True, base_shift=0.5, max_shift=1.15)
    network = diffperf.convert(build_model("flux")[0], scheduler, IMM(), num_inference_steps=2)
    grids = [network.fit_objective(IMM(), sample_shape=(count, 4)).time_grid for count in (256, 1024)]
    assert grids[0] == grids[1]
    assert network.scheduler.shift == pytest.approx(math.exp(0.5))
    assert not network.scheduler.config.use_dynamic_shifting
    stated = diffperf.convert(build_model("sd3")[0], scheduler, IMM(), num_inference_steps=2, sample_shape=(1, 32, 32))
    assert stated.scheduler.shift == pytest.approx(math.exp(0.5))


def test_own_model_needs_no_time_embedding_and_gets_a_uniform_grid():
    model, x, conditions = policy()
    fixed = diffperf.Trainer(diffperf.convert(model, "flow", IMM(t_max=0.9), num_inference_steps=3), IMM())
    free = diffperf.Trainer(diffperf.convert(model, "flow", IMM(t_max=0.9), time_embedding="time"), IMM())
    assert_close(fixed.sample(x, **conditions), free.sample(x, 3, **conditions))
    with pytest.raises(ValueError, match="num_inference_steps"):
        fixed.sample(x, 2, **conditions)
    with pytest.raises(ValueError, match="has been trained"):
        diffperf.Trainer(perturb_weights(fixed.network), IMM(), teacher=True)


@pytest.mark.parametrize(
    ("scheduler", "objective", "step_count"),
    [
        (build_scheduler("unet"), MeanFlow(), 4),
        (build_scheduler("unet"), Consistency(), 4),
        (build_scheduler("unet"), IMM(), 0),
        (build_scheduler("unet"), IMM(), 2.0),
        (build_scheduler("unet"), IMM(), 1001),
        (diffusers.EDMEulerScheduler(), IMM(), 4),
    ],
)
def test_unusable_step_count_raises(scheduler, objective, step_count):
    with pytest.raises(ValueError, match="num_inference_steps"):
        diffperf.convert(build_model("unet")[0], scheduler, objective, num_inference_steps=step_count)


@pytest.mark.parametrize("name", ["text", "flux"])
def test_lora_adapts_the_stock_layers_of_a_model_with_fused_projections(name):
    model, x, conditions = build_model(name)
    plain = diffperf.convert(model, build_scheduler(name), IMM(), lora=2, num_inference_steps=2)
    model.fuse_qkv_projections()
    network = diffperf.convert(model, build_scheduler(name), IMM(), lora=2, num_inference_steps=2)
    assert network.state_dict().keys() == plain.state_dict().keys()
    assert_close(network(x, *make_times(), **conditions), plain(x, *make_times(), **conditions))
