import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.slow
def test_imm_finds_all_eight_modes_in_20_lines(monkeypatch):
    names = run_example("imm_points.py", "", monkeypatch)
    assert names["distances"].median() < 0.07  # The data's own median is 0.035, and a ring with no modes gives 0.14.
    assert names["nearest"].bincount(minlength=8).min() > 150
    assert len((EXAMPLES / "imm_points.py").read_text(encoding="utf-8").splitlines()) <= 20


@pytest.mark.slow
def test_the_policy_resumes_and_reaches_its_goal_on_either_side(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_example("imm_actions.py", "policy.safetensors --steps 300", monkeypatch)
    names = run_example("imm_actions.py", "policy.safetensors", monkeypatch)
    assert names["misses"].median() < 0.08  # A policy that ignores the goal misses it by 0.4.
    assert min((names["swerves"] > 0.3).sum(), (names["swerves"] < -0.3).sum()) > 150


def test_a_resumed_policy_equals_an_unbroken_one(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    whole, _, resumed = (
        run_example("imm_actions.py", f"{name} --steps {n}", monkeypatch) for name, n in ("a6", "b2", "b6")
    )
    assert "resuming after step 2" in capsys.readouterr().out and torch.equal(resumed["plans"], whole["plans"])


@pytest.mark.slow
def test_imm_finds_both_clusters_under_accelerate_in_bfloat16(monkeypatch, request):
    state = pytest.importorskip("accelerate.state")
    request.addfinalizer(lambda: state.AcceleratorState._reset_state(reset_partial_state=True))
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    names = run_example("imm_accelerate.py", "--epochs 20", monkeypatch)
    assert names["network"].diffperf_training["precision"] == "bf16"
    assert names["distances"].median() < 0.05  # The mean of the two clusters is 0.7 from each.
    assert 400 < (names["sides"] > 0).sum() < 600


@pytest.mark.slow
def test_meanflow_learns_padded_sequences_and_validates_under_lightning(monkeypatch, tmp_path):
    pytest.importorskip("lightning")
    monkeypatch.chdir(tmp_path)

    names = run_example("meanflow_lightning.py", "--precision bf16-mixed", monkeypatch)
    assert names["trainer"].callback_metrics["validation_loss"].isfinite()
    assert names["error"] < 0.08  # A network that ignores the height has an error of 0.18.


@pytest.mark.slow
def test_td_fine_tunes_a_diffusers_ddpm_on_its_own_schedule(monkeypatch, tmp_path, capsys):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [16]}
    unet = UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=4, add_attention=False, **blocks)
    DDPMPipeline(unet, DDPMScheduler(50, beta_schedule="squaredcos_cap_v2")).save_pretrained("stock")
    np.save("images.npy", np.full((4, 3, 4, 4), 200, np.uint8))
    names = run_example(
        "td_finetune_ddpm.py", "images.npy tuned --model stock --steps 60 --span 5 --lr 3e-3", monkeypatch
    )

    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert np.mean(losses[-10:]) < 0.5 * np.mean(losses[:10])
    # With x = 0 and a step that adds no noise, the scheduler's step is the gain times the denoised image.
    scheduler = DDPMScheduler(50, beta_schedule="squaredcos_cap_v2", prediction_type="sample")
    monkeypatch.setattr(scheduler, "_get_variance", lambda *_, **__: torch.tensor(0.0))
    gains = [scheduler.step(torch.ones(1, 3), t, torch.zeros(1, 3)).prev_sample[0, 0] for t in range(50)]
    assert_close(names["gain"].float(), torch.stack(gains), rtol=1e-3, atol=0)
    tuned = DDPMPipeline.from_pretrained("tuned")
    assert_close(tuned.unet.state_dict(), names["unet"].cpu().state_dict())
    assert tuned(num_inference_steps=2, output_type="np").images.shape == (1, 4, 4, 3)


@pytest.mark.slow
def test_a_flow_policy_in_millimetres_goes_to_one_call_and_a_file(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = run_example("convert_policy.py", "policy.pt2", monkeypatch)
    (_, clear_before), (miss, clear) = names["before"], names["after"]
    assert clear_before < 0.2 and clear > 0.75  # One step of a flow is the mean of both swerves.
    assert miss < 20  # A policy that ignores the goal misses it by 80 mm.


@pytest.mark.slow
def test_the_example_in_the_manual_of_conversions_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    page, names = (EXAMPLES.parent / "docs" / "convert.md").read_text(encoding="utf-8"), {}
    exec(page.partition("```python\n")[2].partition("```")[0], names)
    assert_close(names["samples"], names["again"], rtol=1e-4, atol=1e-3)
