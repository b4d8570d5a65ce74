"""diffperf.train, diffperf.sample and diffperf.export on a text-to-image pipeline and captioned images."""

import gc
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import diffperf
from diffperf import evaluate, export, sample, train
from diffperf.pipelines.stored import StoredPipeline


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # Undoes what the command sets.
    (tmp_path / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(9, 32, 32, 3), dtype=np.uint8)):
        Image.fromarray(pixels[: 8 if index < 4 else 32]).save(f"images/{index}.png")
        (tmp_path / f"images/{index}.txt").write_text(f"{'abcdefghi'[index]} cat $x^{{")


def train_run(pipeline, flags="", out="run"):
    common = (
        f"--data images --resolution 16 --batch-size 4 --steps 2 --lr 0.01 --warmup-steps 0 --device cpu --out {out}"
    )
    train.main(["--init-from", str(pipeline), *common.split(), *flags.split()])


def get_error_message(main, arguments):
    with pytest.raises(SystemExit) as raised:
        main(arguments.split())
    return str(raised.value)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("sdxl", "--lora 2 --teacher --guidance 2 --held-out 1"),
        pytest.param("sd", "", marks=pytest.mark.slow),
        pytest.param("sd3", "--lora 2 --micro-batch-size 1 --activation-checkpointing", marks=pytest.mark.slow),
        pytest.param("flux", "--lora 2 --teacher --guidance 2 --held-out 1", marks=pytest.mark.slow),
    ],
)
def test_exported_run_generates_the_images_of_the_sample_command(family, flags, save_pipeline, tmp_path):
    shutil.copytree(save_pipeline(family), "pretrained")
    train_run("pretrained", flags)
    shutil.rmtree("pretrained")
    export.main(["run", "--format", "diffusers", "--out", "fast"])
    sample.main(["run", "--prompt", "a cat", "--prompt", "the sea", "--num", "2", "--out", "images.npy"])
    images = torch.from_numpy(np.load("images.npy"))

    pipeline = diffusers.DiffusionPipeline.from_pretrained(save_pipeline(family))
    adapter = diffperf.pipelines.adapt_pipeline(pipeline)
    scheduler_class = diffusers.DDIMScheduler if family in ("sd", "sdxl") else diffusers.FlowMatchEulerDiscreteScheduler
    pipeline.scheduler = scheduler_class.from_pretrained("fast")
    draws = [np.random.default_rng([0, index]).standard_normal((4, 8, 8), np.float32) for index in range(2)]
    noise = adapter.pack_latents(torch.from_numpy(np.stack(draws)))

    def generate_images():
        options = {"num_inference_steps": 4, "guidance_scale": 1.0, "height": 16, "width": 16, "output_type": "pt"}
        return pipeline(["a cat", "the sea"], latents=noise, **options).images * 2 - 1

    assert (generate_images() - images).abs().max() > 1e-2
    if "--lora" in flags:
        pipeline.load_lora_weights("fast")
    else:
        pipeline.unet = diffusers.UNet2DConditionModel.from_pretrained("fast")
    assert_close(generate_images(), images, rtol=0, atol=1e-4)
    assert str(tmp_path) not in (tmp_path / "fast" / "README.md").read_text()
    with Image.open("run/samples.png") as preview:
        pretrained, distilled = (np.asarray(preview)[top : top + 128] for top in (56, 198))
    assert pretrained.shape == distilled.shape == (128, 6 * 128, 3) and (pretrained != distilled).any()


@pytest.mark.slow
def test_resumed_run_equals_an_uninterrupted_run_and_encodes_nothing(save_pipeline, monkeypatch, tmp_path):
    train_run(save_pipeline("sd"), "--lora 2 --steps 4", out="whole")
    for method in ("encode_images", "encode_prompts", "encode_negative_prompt"):
        monkeypatch.delattr(StoredPipeline, method)
    train_run(save_pipeline("sd"), "--lora 2")
    train.main(["--resume", "--out", "run", "--steps", "4"])
    assert_close(*(load_file(f"{run}/checkpoint.safetensors") for run in ("run", "whole")), rtol=0, atol=0)
    assert (tmp_path / "run/samples.png").read_bytes() == (tmp_path / "whole/samples.png").read_bytes()

    train.main(["--init-from", "run", "--out", "next", "--steps", "1", "--batch-size", "4", "--device", "cpu"])
    assert diffperf.load("next", device="cpu").config.lora == 2


@pytest.mark.slow
def test_no_encoder_is_in_memory_during_a_step(save_pipeline, monkeypatch):
    def count_encoders():
        kinds = transformers.CLIPTextModel, diffusers.AutoencoderKL
        return sum(type(item) in kinds and item.device.type != "meta" for item in gc.get_objects())

    def record_step(*arguments, **conditions):
        counts.append(count_encoders())
        return step(*arguments, **conditions)

    directory, step, counts = save_pipeline("sd"), diffperf.Trainer.step, []
    gc.collect()
    expected = count_encoders()
    monkeypatch.setattr(diffperf.Trainer, "step", record_step)
    train_run(directory, "--checkpoint-every 1")
    assert counts == [expected, expected]


def test_dry_run_encodes_nothing(save_pipeline, tmp_path, capsys):
    train_run(save_pipeline("flux"), "--dry-run")
    output = capsys.readouterr().out
    assert "num-inference-steps: 4" in output and "9 of 4×8×8" in output
    assert not (tmp_path / "cache" / "diffperf" / "encoded").exists() and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("sd", "", "needs --data"),
        ("sd", "--data images --labels", "--labels does not apply"),
        ("sd", "--data images --guidance 2", "needs --teacher"),
        ("sd", "--data images --objective meanflow", "needs --objective imm"),
        ("sd", "--data images --resolution 20", "multiple"),
        ("wan", "--data images", "is a WanPipeline"),
    ],
)
def test_invalid_training_flags_are_rejected(family, flags, message, save_pipeline):
    assert message in get_error_message(train.main, f"--init-from {save_pipeline(family)} {flags}")


def test_missing_caption_and_damaged_pipeline_are_named(save_pipeline, tmp_path):
    shutil.copytree(save_pipeline("sd"), "sd")
    arguments = "--init-from sd --data images --resolution 16 --out run"
    (tmp_path / "images/3.txt").rename("3.txt")
    assert "3.png" in get_error_message(train.main, arguments)
    (tmp_path / "3.txt").rename("images/3.txt")

    weights = load_file(path := "sd/text_encoder/model.safetensors")
    save_file({name: value for name, value in weights.items() if "final_layer_norm.bias" not in name}, path)
    assert "final_layer_norm.bias" in get_error_message(train.main, arguments)

    index = tmp_path / "sd/model_index.json"
    index.write_text(json.dumps(json.loads(index.read_bytes()) | {"vae": ["custom_module", "Autoencoder"]}))
    assert "must be a class of diffusers or transformers" in get_error_message(train.main, arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_invalid_uses_of_a_run_are_rejected(save_pipeline):
    train_run(save_pipeline("sd"), "--lora 2")
    export.main(["run", "--format", "diffusers", "--out", "fast"])
    for main, flags, message in [
        (sample.main, "--out x.png", "needs --prompt"),
        (sample.main, "--out x.png --prompt cat --guidance 2", "takes only --prompt"),
        (sample.main, "--out x.png --prompt cat --steps 2", "inference-steps 4"),
        (export.main, "--out x.pt2", "--format diffusers"),
        (export.main, "--out fast --format diffusers", "--overwrite"),
        (export.main, "--out images --format diffusers --overwrite", "holds other files"),
        (evaluate.main, "--features pixels", "text-to-image run"),
    ]:
        assert message in get_error_message(main, f"run {flags}")
    export.main(["run", "--format", "diffusers", "--out", "fast", "--overwrite"])
