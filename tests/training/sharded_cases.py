"""The cases of test_sharding.py, and what each rank runs. Arguments: DIRECTORY FUNCTION ... then FUNCTION ..."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

import diffperf
from diffperf import Trainer
from diffperf.networks import DiT, UNet
from diffperf.objectives import EDM, GMMN, IMM, TD, Consistency, MeanFlow
from diffperf.optim import Muon
from diffperf.runtime import sharded_checkpoint
from diffperf.training.sharding import meta_parameters
from tests.training.own_networks import MLP

SHAPE, BATCH_SIZE = (1, 4, 4), 48


class Case(NamedTuple):
    kind: str
    objective: object
    settings: dict = {}  # noqa: RUF012
    tolerance: float = 2e-3  # Of the change of all weights, which Muon and Adam make sensitive to rounding.


CASES = {
    "unet-imm": Case("unet", IMM(k=4), {"accumulate": 2, "clip_grad_norm": 0.01}),
    "unet-td": Case("unet", TD(), {"weight_decay": 0.1}),
    "unet-meanflow": Case("unet", MeanFlow()),
    "dit-edm": Case("dit", EDM(), {"optimizer": "radam"}),
    "dit-tangent": Case("dit", IMM(target="tangent")),
    "dit-fp16": Case("dit", EDM(), {"precision": "fp16"}, 3e-2),
    # Each rank rounds its own gradient to 8 bits, which Muon would amplify.
    "dit-bf16": Case("dit", MeanFlow(), {"precision": "bf16", "optimizer": "adam", "adam_eps": 1e-2}, 3e-2),
    "mlp-gmmn": Case("mlp", GMMN(particles=4)),
    "mlp-consistency": Case("mlp", Consistency(k=4), {"optimizer": torch.optim.AdamW}),
    "mlp-micro-batches": Case("mlp", IMM(k=4), {"micro_batch_size": 3, "optimizer": Muon}),
    "converted": Case("converted", IMM(k=4), {"teacher": True}),
    "lora": Case("lora", IMM(k=4), {"teacher": True}),
}


def build_network(kind, objective, sharding):
    torch.manual_seed(0)
    if kind == "mlp":  # Its last layer has one row, so some shards are empty.
        network = MLP(nn.ReLU(inplace=True), nn.Linear(16, 7), nn.Linear(7, 16), size=16)
        network.layers.append(nn.Sequential(nn.Unflatten(1, (16, 1)), nn.Linear(1, 1), nn.ELU(inplace=True)))
        return network
    if kind in ("converted", "lora"):
        import diffusers

        from tests.conversion.models import unet

        model = unet() if kind == "lora" else unet().bfloat16()
        model.enable_gradient_checkpointing()
        options = {"lora": 2 if kind == "lora" else None, "sharding": None if sharding == "none" else sharding}
        return diffperf.convert(model, diffusers.DDPMScheduler(prediction_type="v_prediction"), objective, **options)
    options = objective.get_network_options() | {"recompute": True}
    if kind == "dit":
        network = DiT(SHAPE, width=16, depth=2, heads=2, **options)
    else:
        network = UNet(SHAPE, channels=8, multipliers=(1, 1), blocks=1, **options)
    for parameter in network.parameters():  # A new network's output layers are zero.
        parameter.detach().add_(torch.randn(parameter.shape), alpha=0.05)
    return network


def build_trainer(name, sharding="none", **overrides):
    kind, objective, settings, _ = CASES[name]
    network, settings = build_network(kind, objective, sharding), settings | overrides
    if isinstance(settings.get("optimizer"), type):
        settings["optimizer"] = settings["optimizer"](network.parameters())
    else:
        settings.setdefault("adam_eps", 1e-4)  # Adam would turn the rounding errors of a zero gradient into steps.
    trainer = Trainer(network, objective, seed=0, sharding=sharding, **settings)
    trainer.update.loss_scale.clamp_(max=64)
    return trainer


def make_batch(trainer, seed):
    """Return this rank's rows of a global batch."""
    x0 = torch.rand(BATCH_SIZE, *SHAPE, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return x0.chunk(trainer.world.size)[trainer.world.rank].to(trainer.device)


def train(trainer, step_count=2):
    """Return the EMA's results. Sampling comes before each step, which it must not affect."""
    noise = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(0)).to(trainer.device)
    sampling_steps = 1 if isinstance(trainer.objective, GMMN) else 2
    for _ in range(step_count):
        with torch.inference_mode():
            trainer.sample(noise, sampling_steps)
        trainer.step(make_batch(trainer, trainer.steps))
    torch.manual_seed(0)  # For stochastic samplers.
    results = {"samples": trainer.sample(noise, sampling_steps), "held_out_loss": trainer.held_out_loss(noise)}
    return {name: value.contiguous() for name, value in (results | {"grad_norm": trainer.update.grad_norm}).items()}


def save_results(trainer, results, path):
    trainer.save(path)
    if trainer.world.is_main_process:
        save_file(results, f"{path}.results")


def run_training(directory, *names):
    for name in names:
        trainer = build_trainer(name, "fsdp")
        save_results(trainer, train(trainer), directory / name)


def run_resumed(directory, *names):
    """Continue each checkpoint, in a network that never has whole weights if it is one of ours."""
    for name in names:
        if CASES[name].kind == "unet":
            with meta_parameters():
                network = UNet(
                    SHAPE, channels=8, multipliers=(1, 1), blocks=1, **CASES[name].objective.get_network_options()
                )
            settings = CASES[name].settings | {"adam_eps": 1e-4}
            trainer = Trainer(network, CASES[name].objective, sharding="fsdp", device="cpu", **settings)
        else:
            trainer = build_trainer(name, "fsdp")
        trainer.load(directory / name)
        save_results(trainer, train(trainer), directory / f"{name}-resumed")


def run_killed_save(directory, victim, phase):
    """Save after two steps, and kill the rank `victim` in the next save."""
    trainer = build_trainer("mlp-gmmn", "fsdp")
    save_results(trainer, train(trainer), directory / "killed")
    train(trainer)
    module, name = {"writing": (os, "fsync"), "committing": (sharded_checkpoint, "write_file")}[phase]
    if dist.get_rank() == int(victim):
        setattr(module, name, lambda *arguments: os.kill(os.getpid(), signal.SIGKILL))
    trainer.save(directory / "killed")


def run_errors(directory):
    """What happens on one rank alone must have the same result on all."""
    trainer = build_trainer("unet-imm", "fsdp")
    rank, path = trainer.world.rank, directory / "state"
    train(trainer, 1)
    before = [tensor.clone() for tensor in trainer.update.live.get_local_parameters()]
    trainer.step(make_batch(trainer, 0) * (torch.nan if rank else 1))
    assert trainer.update.skipped == 1 and all(map(torch.equal, before, trainer.update.live.get_local_parameters()))
    trainer.save(path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match=r"rank 1 failed.*No space"):
        if rank == 1:
            patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        trainer.save(path)
    if rank == 1:
        trainer.update.live.get_local_parameters()[0].detach().fill_(torch.inf)
    with pytest.raises(FloatingPointError, match="no longer finite"):
        trainer.save(path)
    trainer.load(path)
    assert trainer.step(make_batch(trainer, 0)).isfinite()


def run_orthogonalization_count(directory):
    from diffperf.optim import hidden_weights, sharded_muon

    trainer, shapes, original = build_trainer("unet-imm", "fsdp"), [], sharded_muon.orthogonalize_by_gram
    sharded_muon.orthogonalize_by_gram = lambda x: shapes.append(x.shape) or original(x)
    trainer.step(make_batch(trainer, 0))
    counts = trainer.world.gather_objects(len(shapes))
    assert sum(counts) == len(hidden_weights(trainer.network)) and max(counts) - min(counts) <= 1


if __name__ == "__main__":
    for command in " ".join(sys.argv[2:]).split(" then "):
        function, *arguments = command.split()
        globals()[function](Path(sys.argv[1]), *arguments)
    gc.collect()
    dist.destroy_process_group()
