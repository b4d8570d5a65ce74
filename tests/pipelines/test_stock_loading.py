"""What `save_lora_weights` and `save_pretrained` write is the trained sampler in stock diffusers."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import diffusers
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import diffperf
from diffperf.objectives import IMM
from diffperf.pipelines import adapt_pipeline
from diffperf.pipelines.model_card import format_model_card
from tests.pipelines.tiny import FAMILIES, create_images, create_pipeline, get_size_options

PROMPTS = ["a cat", "the sea", "red", "two birds"]


def distill(pipeline, family, *, scheduler=None, guidance=1.0, **options):
    """Return a trainer after one large step, standard normal noise, and the conditions of PROMPTS."""
    adapter, objective = adapt_pipeline(pipeline), IMM()
    x0, conditions = adapter.encode_batch(create_images(family, 4), PROMPTS)
    options = {"num_inference_steps": 4} | options
    network = diffperf.convert(adapter.denoiser, scheduler or pipeline.scheduler, objective, **options)
    unconditional = adapter.create_text_conditions(adapter.encode_negative_prompt())
    teacher = {"teacher": True, "guidance": guidance, "unconditional": unconditional} if guidance != 1 else {}
    trainer = diffperf.Trainer(network, objective, lr=0.02, warmup_steps=0, seed=0, **teacher)
    trainer.step(x0, **conditions)
    return trainer, torch.randn(x0.shape), conditions


def compute_relative_error(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


@pytest.mark.slow
def test_stock_pipelines_match_the_trainer_without_diffperf(save_pipeline, tmp_path):
    """A LoRA has the pipeline's own grid and CFG. All weights have the adapter's grid, and 3 does not divide 1000."""
    expected = {}
    for family, is_lora in product(FAMILIES, (True, False)):
        case, pipeline = tmp_path / f"{family}-{is_lora}", create_pipeline(family)
        scheduler = adapt_pipeline(pipeline).create_scheduler(3)
        options = {"lora": 2, "guidance": 2.0} if is_lora else {"scheduler": scheduler, "num_inference_steps": 3}
        trainer, noise, conditions = distill(pipeline, family, **options)
        (trainer.average.save_lora_weights if is_lora else trainer.average.save_pretrained)(case / "fast")
        expected[case] = trainer.sample(noise, **conditions)

        call = {"prompt": PROMPTS, **get_size_options(family)}
        pipeline.scheduler, steps = trainer.network.scheduler, trainer.network.num_inference_steps
        untrained = pipeline(**call, num_inference_steps=steps, guidance_scale=1.0, latents=noise, output_type="latent")
        assert compute_relative_error(untrained[0], expected[case]) > 1e-2, case.name
        save_file({"latents": noise}, case / "noise.safetensors")
        (case / "call.json").write_text(json.dumps(call | {"pretrained": str(save_pipeline(family))}))

    subprocess.run([sys.executable, Path(__file__).with_name("stock_process.py"), *expected], check=True)
    outputs = {case: load_file(case / "output.safetensors")["latents"] for case in expected}
    errors = {case.name: compute_relative_error(outputs[case], expected[case]) for case in expected}
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize(
    "settings", [{"lora_alpha": 8, "rank_pattern": {"to_q": 3}}, {"use_dora": True, "lora_alpha": 1}]
)
def test_lora_config_with_its_own_scaling_loads(settings, tmp_path):
    pipeline = create_pipeline("sd")
    lora = LoraConfig(r=2, target_modules=["to_q", "to_v", "conv_out"], **settings)
    trainer, noise, conditions = distill(pipeline, "sd", lora=lora)
    trainer.average.save_lora_weights(tmp_path)
    pipeline.load_lora_weights(tmp_path)
    pipeline.scheduler = diffusers.DDIMScheduler.from_pretrained(tmp_path)
    latents = pipeline(PROMPTS, num_inference_steps=4, guidance_scale=1.0, latents=noise, output_type="latent").images
    assert compute_relative_error(latents, trainer.sample(noise, **conditions)) < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "converted with lora"),
        ({"lora": 2, "num_inference_steps": None}, "converted with num_inference_steps"),
        ({"lora": LoraConfig(target_modules=["to_q"], modules_to_save=["conv_out"])}, "conv_out.* use save_pretrained"),
        ({"lora": LoraConfig(target_modules=["conv_out"], bias="lora_only")}, "conv_out.* use save_pretrained"),
    ],
)
def test_network_that_is_no_stock_lora_is_rejected(options, message, tmp_path):
    trainer, _, _ = distill(create_pipeline("sd"), "sd", **options)
    with pytest.raises(ValueError, match=message):
        trainer.average.save_lora_weights(tmp_path / "fast")
    assert not (tmp_path / "fast").exists()


def test_lora_that_computes_something_else_in_stock_diffusers_is_not_written(tmp_path):
    pipeline = create_pipeline("sd")
    pipeline.unet.conv_norm_out.eps = 1.0
    trainer, _, _ = distill(pipeline, "sd", lora=2)
    with pytest.raises(ValueError, match=r"was not written.*conv_norm_out.eps = 1.0"):
        trainer.average.save_lora_weights(tmp_path / "fast")
    assert not (tmp_path / "fast").exists()


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("someone/model-1.5", "someone/model-1.5"),
        ("/home/me/.cache/hub/models--someone--model/snapshots/0123/unet", "someone/model"),
        ("/home/me/private", None),
        ('someone/model"); print("', None),
    ],
)
def test_model_card_names_only_a_hub_repository(origin, expected):
    pipeline = create_pipeline("sd")
    pipeline.unet.register_to_config(_name_or_path=origin)
    card = format_model_card(
        diffperf.convert(pipeline.unet, pipeline.scheduler, IMM(), num_inference_steps=4), is_lora=True
    )
    assert f'from_pretrained("{expected or "path/to/the/pretrained/pipeline"}")' in card
    assert ("base_model:" in card) == bool(expected) and "/home" not in card


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "wan"])
def test_adapter_scheduler_spans_the_noise_range_without_an_idle_step(family):
    adapter = adapt_pipeline(create_pipeline(family))
    scheduler = diffperf.convert(adapter.denoiser, adapter.create_scheduler(4), IMM(), num_inference_steps=4).scheduler
    scheduler.set_timesteps(4)
    expected = [999.0, 249.0] if family in ("sd", "sdxl") else [1000.0, 500.0]
    assert_close(scheduler.timesteps[[0, -1]].float(), torch.tensor(expected))
