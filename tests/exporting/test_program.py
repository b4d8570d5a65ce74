"""An exported file runs at every batch size, holds nothing private, and is checked before it is kept."""

import importlib.util
import os
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import diffperf
from diffperf.exporting.formats import open_onnx
from diffperf.exporting.program import write_program
from diffperf.exporting.sampler import Sampler
from diffperf.objectives import IMM, Consistency, MeanFlow
from tests.conversion.models import build_model, build_scheduler, perturb_weights, unet

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SUFFIXES = [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)]


class Network(nn.Module):
    def __init__(self, change=lambda x: x):
        super().__init__()
        self.linear, self.change = nn.Linear(4, 2), change

    def forward(self, x, t, s, **conditions):
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(conditions) if isinstance(leaf, torch.Tensor)]
        return self.change(self.linear(torch.column_stack([x, t, s]))) + sum(tensors)


def open_file(path):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    run_file = open_onnx(path)
    return lambda noise, **conditions: run_file({"noise": noise, **conditions})


@pytest.mark.parametrize("example_size", [pytest.param(1, marks=pytest.mark.slow), 64])
def test_branch_that_only_chooses_a_layout_takes_every_batch_size(example_size, tmp_path):
    sampler = Sampler(Network(lambda x: (x.T * 2).T.contiguous() if x.shape[0] >= 64 else (x.T * 2).T), IMM())
    sampler.export(path := tmp_path / "sampler.pt2", torch.randn(example_size, 2), 1)
    for noise in (torch.randn(size, 2) for size in (1, 63, 64, 300)):
        assert_close(open_file(path)(noise), sampler.sample(noise, 1), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_diffusers_upsampling_takes_every_batch_size(suffix, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    model = unet(block_out_channels=[8, 8], add_attention=False, **blocks)
    network = perturb_weights(diffperf.convert(model, build_scheduler("unet"), IMM()))
    sampler = Sampler(network.eval(), network.objective)
    sampler.export(path := tmp_path / f"sampler{suffix}", torch.randn(4, 1, 4, 4), 1)
    for noise in (torch.randn(size, 1, 4, 4) for size in (1, 63, 64)):
        assert_close(open_file(path)(noise), sampler.sample(noise, 1), **CLOSE)


@pytest.mark.parametrize(
    ("change", "size"),
    [
        (lambda x: x + 1 if x.shape[0] > 100 else x + 2, 101),
        (lambda x: x + 1 if x.shape[0] % 2 else x, 3),
        (lambda x: x.sin() if x.shape[0] == 7 else x.cos(), 7),
        (lambda x: x + 1 if x.shape[0] > 1 else x, 1),
    ],
)
def test_result_that_depends_on_a_branch_on_the_batch_size_raises(change, size, tmp_path):
    with pytest.raises(ValueError, match=f"batch size {size}\\b"):
        Sampler(Network(change), IMM()).export(tmp_path / "sampler.pt2", torch.randn(4, 2), 1)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_file_holds_no_path_source_line_or_example(suffix, tmp_path):
    examples = torch.full((9, 2), 1234.5)
    examples[8] = 0
    options = {"guidance": 2.0, "unconditional": {"context": examples[8:]}, "context": examples[:8]}
    Sampler(Network(), IMM()).export(path := tmp_path / f"sampler{suffix}", torch.randn(8, 2), 1, **options)
    paths = [Path(diffperf.__file__).parent, Path(torch.__file__).parent, Path(__file__).name, tmp_path]
    for private in (*map(os.fsencode, paths), b"torch.column_stack(", examples[0].numpy().tobytes()):
        assert private not in path.read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_text_stays_text_and_any_name_is_an_input(suffix, tmp_path):
    def make_conditions(count):
        keys = ("driver's view", 'a"]) or print(1) #\n', "é.0")
        tensors = {name: torch.randn(count, 2) for name in ("samples", "linear", "add")}
        return {"view": {key: torch.randn(count, 2) for key in keys}, "prompt": "a dog's \\ {toy}", "n": 3, **tensors}

    sampler = Sampler(Network(), IMM())
    sampler.export(path := tmp_path / f"sampler{suffix}", torch.randn(4, 2), 1, **make_conditions(4))
    noise, conditions = torch.randn(5, 2), make_conditions(5)
    assert_close(open_file(path)(noise, **conditions), sampler.sample(noise, 1, **conditions), **CLOSE)


def test_shared_condition_with_as_many_rows_as_the_batch_keeps_its_shape(tmp_path):
    class Mixing(Network):
        def forward(self, x, t, s, extra):
            return super().forward(x, t, s) + extra["table"][3]

    sampler, table, noise = Sampler(Mixing(), IMM()), torch.randn(4, 2), torch.randn(3, 2)
    marked = {"table": diffperf.Shared(table)}
    sampler.export(path := tmp_path / "sampler.pt2", torch.randn(4, 2), 1, extra=marked)
    assert_close(open_file(path)(noise, extra={"table": table}), sampler.sample(noise, 1, extra=marked), **CLOSE)


def test_damaged_weight_fails_the_check_and_the_earlier_file_stays(tmp_path, monkeypatch):
    save, path = torch.export.save, tmp_path / "sampler.pt2"

    def save_other_weights(program, file):
        program.state_dict["network.linear.bias"].data += 1
        save(program, file)
        program.state_dict["network.linear.bias"].data -= 1

    path.write_bytes(b"earlier")
    monkeypatch.setattr(torch.export, "save", save_other_weights)
    with pytest.raises(ValueError, match=r"linear\.bias differs"):
        Sampler(Network(), IMM()).export(path, torch.randn(4, 2), 1)
    assert path.read_bytes() == b"earlier"


def test_too_many_steps_raise_at_once(tmp_path):
    with pytest.raises(ValueError, match="at most 1000"):
        Sampler(Network(), IMM()).export(tmp_path / "sampler.pt2", torch.randn(4, 2), 100_000)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "suffix"), [("unet", ".onnx"), ("flux", ".onnx"), ("flux", ".pt2")])
def test_bfloat16_base_runs(name, suffix, tmp_path):
    model, noise, conditions = build_model(name)
    lora = peft.LoraConfig(r=2, target_modules=["to_q"])
    network = perturb_weights(diffperf.convert(model.bfloat16(), build_scheduler(name), IMM(), lora=lora))
    trainer = diffperf.Trainer(network, IMM())
    trainer.export(path := tmp_path / f"sampler{suffix}", noise, 1, **conditions)
    expected = trainer.sample(noise, 1, **conditions)
    assert (open_file(path)(noise, **conditions) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "has_runtime"), [(IMM(schedule="cosine"), True), (Consistency(), True), (MeanFlow(), False)]
)
def test_onnx_file_of_each_sampler_passes_its_check(objective, has_runtime, tmp_path, monkeypatch):
    if has_runtime:
        pytest.importorskip("onnxruntime")
    else:
        find_spec = importlib.util.find_spec
        monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: None if n == "onnxruntime" else find_spec(n, *a))
    model, noise, conditions = build_model("policy")
    network = diffperf.convert(model, diffusers.DDPMScheduler(), objective, time_embedding="time")
    Sampler(network, network.objective).export(path := tmp_path / "sampler.onnx", noise, 2, **conditions)
    assert open_file(path)(noise, **conditions).isfinite().all()


@pytest.mark.slow
def test_external_onnx_weights_are_written_only_with_their_file(tmp_path, monkeypatch):
    save, path = torch.onnx.ONNXProgram.save, tmp_path / "sampler.onnx"
    monkeypatch.setattr(torch.onnx.ONNXProgram, "save", lambda self, file: save(self, file, external_data=True))
    objective, noise = IMM(), torch.randn(3, 1, 4, 4)
    network = diffperf.networks.UNet(
        (1, 4, 4), channels=8, multipliers=(1,), blocks=1, **objective.get_network_options()
    )
    sampler = Sampler(perturb_weights(network).eval(), objective)
    sampler.export(path, noise, 1)
    assert_close(open_file(path)(noise), sampler.sample(noise, 1), **CLOSE)

    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert before.keys() == {"sampler.onnx", "sampler.onnx.data"}
    perturb_weights(network)
    with pytest.raises(FileExistsError):
        write_program(path, network, lambda module, x, _: module(x, *x[:, 0, 0, :2].T), noise, {}, overwrite=False)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
