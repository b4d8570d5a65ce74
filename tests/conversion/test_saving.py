"""What `save_pretrained` writes is the model that was trained, or else nothing is written."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import diffperf
from diffperf.conversion import stock_weights
from diffperf.objectives import IMM
from tests.conversion.models import STABLE, build_model, build_scheduler, perturb_weights, unet

RELEASED = Path(__file__).parent / "released"


def train(network, x, conditions, objective=None):
    trainer = diffperf.Trainer(perturb_weights(network), objective or IMM(), lr=1e-2, seed=0)
    trainer.step(x, **conditions)
    return trainer


def assert_round_trip(trainer, directory, x, conditions, tolerance=1e-4):
    trainer.average.save_pretrained(directory)
    expected = trainer.sample(x, **conditions)
    actual = diffperf.load(directory, device="cpu").sample(x, **conditions)
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("dit", {"lora": 2}, marks=pytest.mark.slow),
        ("learned", {"mean": 3, "scale": 2}),
        ("text", {"lora": peft.LoraConfig(r=2, use_dora=True, target_modules=["to_q"], modules_to_save=["conv_out"])}),
        pytest.param("wan", {"lora": 2}, marks=pytest.mark.slow),
        ("flux", {"num_inference_steps": 3}),
        ("unet", {"num_inference_steps": 3, "lora": 2}),
    ],
)
def test_saved_model_has_stock_keys_and_the_trained_samples(name, options, tmp_path):
    model, x, conditions = build_model(name)
    trainer = train(diffperf.convert(model, build_scheduler(name), IMM(), **options), x, conditions, IMM(t_min=0.02))
    trainer.average.save_pretrained(tmp_path / "fast")
    assert_round_trip(trainer, tmp_path / "fast", x, conditions)
    assert load_file(tmp_path / "fast/diffusion_pytorch_model.safetensors").keys() == model.state_dict().keys()
    with pytest.raises(FileExistsError, match="other files"):
        trainer.average.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "lora", "unfuse"),
    [("text", None, False), ("text", None, True), pytest.param("flux", 2, False, marks=pytest.mark.slow)],
)
def test_fused_projections_are_saved_as_trained(name, lora, unfuse, tmp_path):
    model, x, conditions = build_model(name)
    model.fuse_qkv_projections()
    if unfuse:
        model.unfuse_qkv_projections()
    trainer = train(diffperf.convert(model, build_scheduler(name), IMM(), lora=lora), x, conditions)
    assert_round_trip(trainer, tmp_path, x, conditions)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_adapters(["style", "subject"], [0.5, 0.7]),
        lambda model: model.set_adapters(["style"]),
        lambda model: model.disable_adapters(),
        lambda model: (model.set_adapters(["style", "subject"]), model.fuse_lora(adapter_names=["style"])),
    ],
)
def test_only_the_adapters_that_forward_applies_are_merged(change, tmp_path):
    model, x, conditions = build_model("text")
    for name in ("style", "subject"):
        model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["to_v", "conv1"]), name)
    change(model)
    network = diffperf.convert(model, build_scheduler("text"), IMM())
    assert all(parameter.requires_grad for parameter in network.parameters())
    assert_round_trip(train(network, x, conditions), tmp_path, x, conditions)


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.enable_freeu(s1=0.8, s2=0.3, b1=1.4, b2=1.5), "FreeU.*up_blocks.0.b1 = 1.4"),
        (lambda model: model.conv_in.register_forward_hook(lambda _, __, output: 2 * output), "conv_in.forward has"),
        (lambda model: setattr(model.conv_norm_out, "eps", 0.5), "conv_norm_out.eps = 0.5"),
        (lambda model: setattr(model, "conv_act", torch.nn.ReLU()), "conv_act.forward is not that of SiLU"),
        (lambda model: setattr(model, "head", torch.nn.Linear(1, 1)), "head.bias"),
    ],
)
def test_state_outside_the_config_raises_by_name(change, cause, is_trained, tmp_path):
    model, x, conditions = build_model("text")
    change(model)
    network = diffperf.convert(model, build_scheduler("text"), IMM())
    with pytest.raises(ValueError, match=cause):
        (train(network, x, conditions).average if is_trained else network).save_pretrained(tmp_path / "fast")
    assert not any(tmp_path.iterdir())


def test_failed_check_keeps_the_earlier_directory(tmp_path, monkeypatch):
    model, x, conditions = build_model("unet")
    trainer = train(diffperf.convert(model, build_scheduler("unet"), IMM(), lora=2), x, conditions)
    trainer.average.save_pretrained(tmp_path / "fast")
    before = {path.name: path.read_bytes() for path in (tmp_path / "fast").iterdir()}
    monkeypatch.setattr("diffperf.conversion.lora.merge_layer", lambda layer: layer.base_layer)
    with pytest.raises(ValueError, match="differs from the network's"):
        trainer.average.save_pretrained(tmp_path / "fast")
    assert {path.name: path.read_bytes() for path in (tmp_path / "fast").iterdir()} == before


def test_values_assigned_after_construction_are_saved(tmp_path):
    model, x, conditions = build_model("unet")
    model.config.center_input_sample = True
    scheduler = diffusers.DDPMScheduler(**STABLE)
    scheduler.config.prediction_type = "v_prediction"
    scheduler.alphas_cumprod = diffusers.DDPMScheduler(rescale_betas_zero_snr=True).alphas_cumprod
    trainer = train(diffperf.convert(model, scheduler, IMM()), x, conditions)
    assert_round_trip(trainer, tmp_path, x, conditions)
    saved = diffusers.DDPMScheduler.from_pretrained(tmp_path)
    assert saved.config.prediction_type == "v_prediction"
    assert_close(saved.alphas_cumprod, scheduler.alphas_cumprod)


@pytest.mark.slow
def test_patched_frozen_model_is_saved_in_shards_without_its_path(tmp_path, monkeypatch):
    monkeypatch.setattr(stock_weights, "_MIN_SHARD_BYTES", 1)
    model, x, conditions = build_model("unet")
    model.save_pretrained(tmp_path / "private")
    network = diffperf.convert(
        type(model).from_pretrained(tmp_path / "private"), build_scheduler("unet"), IMM(), lora=2
    )
    diffperf.patch(network.model)
    assert_round_trip(train(network, x, conditions), tmp_path / "fast", x, conditions)
    assert len(list((tmp_path / "fast").glob("*-of-*.safetensors"))) >= 6
    assert "private" not in json.dumps(json.loads((tmp_path / "fast/config.json").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("wan", None), ("wan", 2)])
def test_bfloat16_model_is_saved_in_float32(name, lora, tmp_path):
    model, x, conditions = build_model(name)
    trainer = train(diffperf.convert(model.bfloat16(), build_scheduler(name), IMM(), lora=lora), x, conditions)
    assert_round_trip(trainer, tmp_path, x, conditions, tolerance=0.03)
    assert {value.dtype for value in load_file(tmp_path / "diffusion_pytorch_model.safetensors").values()} == {x.dtype}


def convert_released():
    model = diffusers.UNet2DModel.from_pretrained(RELEASED / "pretrained")
    lora = peft.LoraConfig(r=1, target_modules=["conv1"])
    return diffperf.convert(model, diffusers.DDPMScheduler(), IMM(), lora=lora)


def test_files_of_release_0_2_keep_their_samples(tmp_path):
    """Their noise predictor started at the default `t_max` of that release."""
    expected = load_file(RELEASED / "expected.safetensors")
    shutil.copytree(RELEASED / "saved", tmp_path / "saved")
    diffperf.load(RELEASED / "saved", device="cpu").network.save_pretrained(tmp_path / "saved")
    for loaded in (
        diffperf.load(RELEASED / "saved", device="cpu"),
        diffperf.load(tmp_path / "saved", device="cpu"),
        diffperf.load(RELEASED / "trainer.safetensors", convert_released()),
    ):
        assert (loaded.sample(expected["x"], 2) - expected["samples"]).norm() < 1e-4 * expected["samples"].norm()


def test_checkpoint_of_release_0_2_with_a_loaded_adapter_resumes():
    """That release trained the adapter alone, so the other weights have no optimizer state."""
    model = diffusers.UNet2DModel.from_pretrained(RELEASED / "pretrained")
    network = diffperf.convert(
        peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=["conv1"]), model),
        diffusers.DDPMScheduler(),
        IMM(),
    )
    trainer, expected = diffperf.Trainer(network, IMM()), load_file(RELEASED / "adapter-expected.safetensors")
    trainer.load(RELEASED / "adapter-trainer.safetensors")
    assert (trainer.sample(expected["x"], 2) - expected["samples"]).norm() < 1e-4 * expected["samples"].norm()
    assert_close(trainer.step(expected["x"]), expected["next_loss"], rtol=1e-2, atol=0)


def test_checkpoint_of_release_0_2_resumes():
    expected = load_file(RELEASED / "expected.safetensors")
    trainer = diffperf.Trainer(convert_released(), IMM(), lr=1e-2, teacher=True)
    trainer.load(RELEASED / "trainer.safetensors")
    assert_close(trainer.step(expected["x"]), expected["next_loss"], rtol=1e-2, atol=0)


@pytest.mark.parametrize(
    ("scheduler", "options", "cause"),
    [
        (diffusers.DDPMScheduler(prediction_type="v_prediction"), {}, "prediction_type.*epsilon.*v_prediction"),
        (diffusers.DDPMScheduler(**STABLE), {}, "noise schedule"),
        (diffusers.DDPMScheduler(), {"lora": peft.LoraConfig(r=2, lora_alpha=8)}, r"lora_alpha / r.*\[1\].*\[4\]"),
        (diffusers.DDPMScheduler(), {"num_inference_steps": 4}, "num_inference_steps"),
        (diffusers.DDPMScheduler(), {"time_embedding": "time_embedding.linear_1"}, "time_embedding"),
    ],
)
def test_checkpoint_names_the_difference_of_another_conversion(scheduler, options, cause, tmp_path):
    model, path = unet(), tmp_path / "state.safetensors"
    diffperf.Trainer(diffperf.convert(model, diffusers.DDPMScheduler(), IMM(), lora=2), IMM()).save(path)
    other = diffperf.convert(model, scheduler, IMM(), **{"lora": 2} | options)
    with pytest.raises(ValueError, match=cause):
        diffperf.load(path, other)
    with pytest.raises(ValueError, match=cause):
        diffperf.Trainer(other, IMM()).load(path)


def test_checkpoint_takes_an_equivalent_conversion_and_refuses_another_base(tmp_path):
    (model, x, _), path = build_model("unet"), tmp_path / "state.safetensors"
    trainer = train(diffperf.convert(model, diffusers.DDPMScheduler(), IMM(), lora=2), x, {})
    trainer.save(path)
    loaded = diffperf.load(path, diffperf.convert(model, diffusers.DDIMScheduler(), IMM(), lora=2))
    assert torch.equal(loaded.sample(x), trainer.sample(x))
    diffperf.load(path, diffperf.convert(model.bfloat16(), diffusers.DDPMScheduler(), IMM(), lora=2))
    with pytest.raises(ValueError, match="another base"):
        diffperf.load(path, diffperf.convert(perturb_weights(model), diffusers.DDPMScheduler(), IMM(), lora=2))


@pytest.mark.slow
def test_checkpoint_keeps_the_shift_of_its_first_batch(tmp_path):
    (model, x, conditions), path = build_model("flux"), tmp_path / "state.safetensors"

    def convert():
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
        return diffperf.convert(model, scheduler, IMM(), lora=2, num_inference_steps=2)

    trainer, resumed = train(convert(), x, conditions), diffperf.Trainer(convert(), IMM())
    assert trainer.network.image_token_count == x.shape[1]
    trainer.save(path)
    resumed.load(path)
    for other in (resumed, diffperf.load(path, convert())):
        assert torch.equal(other.sample(x, **conditions), trainer.sample(x, **conditions))


MEASURE_PEAK = """
import sys, diffusers, torch, diffperf
from pathlib import Path
def read_status(name):
    return int(Path("/proc/self/status").read_text().split(name)[1].split()[0]) * 1024
model = diffusers.DiTTransformer2DModel(num_layers=6, sample_size=4).eval()
objective, labels = diffperf.objectives.IMM(), torch.zeros(4, dtype=torch.long)
trainer = diffperf.Trainer(diffperf.convert(model, diffusers.DDPMScheduler(), objective, lora=2), objective)
trainer.step(noise := torch.randn(4, 4, 4, 4), labels=labels)
Path("/proc/self/clear_refs").write_text("5")
before = read_status("VmRSS:")
if sys.argv[1].endswith(".pt2"):
    trainer.export(sys.argv[1], noise, 1, labels=labels)
else:
    trainer.average.save_pretrained(sys.argv[1])
print((read_status("VmHWM:") - before) / sum(parameter.nbytes for parameter in model.parameters()))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["directory", "sampler.pt2"])
def test_writing_and_checking_take_less_than_half_of_the_models_memory(name, tmp_path):
    command = [sys.executable, "-c", MEASURE_PEAK, tmp_path / name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 0.5


def test_own_loop_records_its_times_and_input_shapes(tmp_path):
    (model, x, conditions), objective = build_model("text"), IMM(t_min=0.1, t_max=0.7)
    model.set_attention_slice(1)  # Another processor with the same results, which only a comparison of outputs accepts.
    network = perturb_weights(diffperf.convert(model, build_scheduler("text"), IMM()))
    objective(network, x, **conditions)
    network.save_pretrained(tmp_path)
    assert_close(
        diffperf.load(tmp_path, device="cpu").sample(x, **conditions), objective.sample(network, x, **conditions)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.01), (torch.bfloat16, 0.1)])
def test_fixed_step_lora_trains_saves_and_exports_on_a_gpu(dtype, tolerance, tmp_path):
    model, x, conditions = build_model("sd3")
    x, conditions = x.cuda(), {name: value.cuda() for name, value in conditions.items()}
    lora = peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"])
    network = diffperf.convert(model.to("cuda", dtype), build_scheduler("sd3"), IMM(), lora=lora, num_inference_steps=1)
    trainer = diffperf.Trainer(network, IMM(), teacher=True, lr=0.02)
    assert all(trainer.step(x, **conditions).isfinite() for _ in range(5))
    trainer.average.save_pretrained(tmp_path / "fast")
    trainer.export(tmp_path / "sampler.pt2", x, **conditions)
    expected = trainer.sample(x, **conditions)
    for sample in (diffperf.load(tmp_path / "fast").sample, torch.export.load(tmp_path / "sampler.pt2").module()):
        assert (sample(x, **conditions) - expected).norm() < tolerance * expected.norm()
