"""A conversion under FSDP2: no copy before sharding, and collective saving and exporting."""

import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from torch.testing import assert_close

import diffperf
from diffperf.conversion.teacher import build_teacher
from diffperf.objectives import IMM
from tests.conversion.models import build_model, build_scheduler, make_times


def test_conversion_and_teacher_for_sharding_copy_no_weight():
    model, x, _ = build_model("unet")
    network = diffperf.convert(model.bfloat16(), build_scheduler("unet"), IMM(), sharding="fsdp")
    teacher = build_teacher(network, True, network.objective, 1.0, copy_weights=False)
    for each in (network, teacher):
        assert [p.data_ptr() for p in each.model.parameters()] == [p.data_ptr() for p in model.parameters()]
    with pytest.raises(RuntimeError, match="sharding"):  # Training would write to the caller's model.
        network(x, *make_times())


@pytest.mark.slow
def test_two_ranks_save_and_export_the_samples_of_the_trainer(tmp_path):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-m", *launcher, "-m", __name__, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr[-4000:]
    assert {path.name for path in tmp_path.iterdir()} == {"full", "lora", "sampler.pt2"}


def run_rank(directory):
    model, x, conditions = build_model("sd3")
    lora = peft.LoraConfig(r=2, target_modules=["to_q", "proj_out"])
    for name, options in (("lora", {"lora": lora}), ("full", {"num_inference_steps": 1})):
        network = diffperf.convert(model, build_scheduler("sd3"), IMM(), sharding="fsdp", **options)
        trainer = diffperf.Trainer(network, IMM(), sharding="fsdp", teacher=True, lr=0.05, seed=0, device="cpu")
        trainer.average.save_pretrained(directory / name)
        for _ in range(3):
            trainer.step(x, **conditions)
        trainer.average.save_pretrained(directory / name)
        expected = trainer.sample(x, 1, **conditions)
        assert_close(diffperf.load(directory / name, device="cpu").sample(x, 1, **conditions), expected)
    with pytest.raises((FileExistsError, RuntimeError), match="other files"):
        trainer.average.save_pretrained(directory)
    trainer.export(directory / "sampler.pt2", x, 1, **conditions)
    assert_close(torch.export.load(directory / "sampler.pt2").module()(x, **conditions), expected)
    assert trainer.step(x, **conditions).isfinite()


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
    torch.distributed.destroy_process_group()
