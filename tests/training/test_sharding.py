"""`Trainer(sharding="fsdp")`: one rank in this process, and two and three under torchrun with gloo on loopback."""

import os
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import diffperf
from diffperf import Trainer
from diffperf.networks import DiT
from diffperf.objectives import EDM, IMM
from diffperf.runtime.checkpoint import read_checkpoint, read_training_metadata
from diffperf.training.sharding import find_units, meta_parameters
from tests.training.own_networks import MLP, POINTS
from tests.training.sharded_cases import CASES, SHAPE, build_trainer, make_batch, train

PRETRAINED = ["converted", "lora"]
FROM_SCRATCH = [name for name in CASES if name not in PRETRAINED]
RESUMED = ["unet-imm", "unet-td", "dit-edm", "mlp-consistency"]


@pytest.fixture(autouse=True)
def _process_group(monkeypatch):
    """A sharded trainer starts a process group, which later tests must not find."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def run_ranks(rank_count, directory, *arguments, should_fail=False):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={rank_count}", "--standalone"]
    command = [*launcher, "--local-addr=127.0.0.1", "-m", "tests.training.sharded_cases", directory, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, timeout=900)
    errors = result.stderr.decode()
    assert bool(result.returncode) == should_fail, "\n".join(re.findall(r"^\[rank0.*", errors, re.MULTILINE)) or errors
    return errors


def assert_matches_one_process(name, path, step_count=2, results=None, tolerance=None, **settings):
    """Compare a checkpoint and its results with an unsharded run. The error is relative to the weights' change."""
    expected, tolerance = build_trainer(name, **settings), tolerance or CASES[name].tolerance
    initial = {key: value.detach().clone() for key, value in expected.update.live.parameters.items()}
    expected_results, (saved, step, _) = train(expected, step_count), read_checkpoint(path)
    assert step == saved["update.applied"] == step_count
    state = expected.update.state_dict()
    for group in ("network", *expected.update.averages):
        error = torch.cat([(saved[f"{group}.{key}"] - state[f"{group}.{key}"].cpu()).flatten() for key in initial])
        change = torch.cat([(state[f"{group}.{key}"] - initial[key]).flatten() for key in initial])
        assert error.norm() <= tolerance * change.norm().cpu() > 0, (name, group)
    for key, actual in (results or load_file(f"{path}.results")).items():
        assert (actual - expected_results[key]).norm() <= tolerance * expected_results[key].norm(), (name, key)


@pytest.mark.slow
@pytest.mark.parametrize("rank_count", [2, 3])
@pytest.mark.parametrize("names", [FROM_SCRATCH, PRETRAINED], ids=["from scratch", "pretrained"])
def test_sharded_ranks_match_one_process(names, rank_count, tmp_path):
    run_ranks(rank_count, tmp_path, "run_training", *names)
    for name in names:
        assert_matches_one_process(name, tmp_path / name)


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_one_and_on_three(tmp_path):
    run_ranks(2, tmp_path, "run_training", *RESUMED)
    run_ranks(3, tmp_path, "run_resumed", *RESUMED)
    for name in RESUMED:
        assert_matches_one_process(name, tmp_path / f"{name}-resumed", 4)
        trainer = build_trainer(name)
        trainer.load(tmp_path / name)
        results = train(trainer)
        trainer.save(tmp_path / name)
        assert_matches_one_process(name, tmp_path / name, 4, results)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "phase"), [("1", "writing"), ("0", "committing")])
def test_a_rank_killed_during_a_save_loses_nothing(victim, phase, tmp_path):
    assert "SIGKILL" in run_ranks(2, tmp_path, "run_killed_save", victim, phase, should_fail=True)
    path = tmp_path / "killed"
    assert len(list(path.glob("shards-*"))) == 2
    assert_matches_one_process("mlp-gmmn", path)
    trainer = build_trainer("mlp-gmmn", "fsdp")
    trainer.load(path)
    trainer.save(path)
    assert len(list(path.glob("shards-*"))) == 1


@pytest.mark.slow
def test_ranks_agree_on_errors_and_orthogonalize_each_matrix_once(tmp_path):
    run_ranks(2, tmp_path, "run_errors", "then", "run_orthogonalization_count")


@pytest.mark.parametrize("name", ["unet-td", "mlp-micro-batches"])
def test_one_sharded_rank_matches_an_unsharded_process(name, tmp_path):
    trainer = build_trainer(name, "fsdp")
    results = train(trainer)
    trainer.save(tmp_path / "state")
    assert_matches_one_process(name, tmp_path / "state", results=results)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_one_nccl_rank_matches_an_unsharded_gpu(name, tmp_path):
    settings = {"device": "cuda", "precision": CASES[name].settings.get("precision", "fp32"), "cuda_graphs": False}
    trainer = build_trainer(name, "fsdp", **settings)
    train(trainer, 1)
    trainer.save(tmp_path / "state")
    trainer = build_trainer(name, "fsdp", **settings)
    trainer.load(tmp_path / "state")
    results = train(trainer, 1)
    trainer.save(tmp_path / "state")
    # cuDNN chooses other algorithms for the sharded network's contiguous weights.
    assert_matches_one_process(name, tmp_path / "state", 2, results, max(CASES[name].tolerance, 2e-2), **settings)


@pytest.mark.gpu
def test_a_sharded_step_does_not_synchronize():
    trainer = build_trainer("unet-imm", "fsdp", device="cuda")
    batch = make_batch(trainer, 0)
    trainer.step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.precision == "fp16" and loss.isfinite()


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize("name", ["dit-edm", "mlp-micro-batches"])
def test_a_sharded_network_compiles(name, tmp_path):
    trainer = build_trainer(name, "fsdp", compile={"backend": "aot_eager"})
    results = train(trainer)
    trainer.save(tmp_path / "state")
    assert_matches_one_process(name, tmp_path / "state", results=results)


def test_either_format_loads_into_and_is_replaced_by_either_trainer(tmp_path):
    plain, sharded, path = Trainer(MLP(), IMM()), Trainer(MLP(), IMM(), sharding="fsdp"), tmp_path / "state"
    for writer, reader in ((plain, sharded), (sharded, plain)) * 2:
        writer.step(POINTS)
        writer.save(path)
        reader.load(path)
        assert reader.steps == writer.steps and read_training_metadata(path)["fingerprint"]
        assert_close(reader.sample(POINTS), writer.sample(POINTS))
    assert [entry.name for entry in tmp_path.iterdir()] == ["state"]
    assert {file.suffix for file in path.rglob("*") if file.is_file()} == {".safetensors"}
    assert_close(diffperf.load(path, MLP()).sample(POINTS), sharded.sample(POINTS))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\x01"), "does not match its checksum"),
        (lambda file: file.unlink(), "is missing"),
        (lambda file: shutil.copy(file, file.with_stem("other")), "is not listed in the header"),
    ],
)
def test_a_damaged_shard_is_named(damage, message, tmp_path):
    trainer = Trainer(MLP(), IMM(), sharding="fsdp")
    trainer.save(tmp_path / "state")
    damage(next((tmp_path / "state").glob("shards-*/*")))
    with pytest.raises(ValueError, match=f"damaged: .*safetensors {message}"):
        trainer.load(tmp_path / "state")


def test_the_unsharded_weights_are_freed_and_never_written():
    network = MLP().bfloat16()
    kept, freed = network.layers[0].weight, weakref.ref(network.layers[2].weight)
    before = kept.clone()
    trainer = Trainer(network, IMM(), sharding="fsdp", optimizer=torch.optim.SGD(network.parameters(), 0.1))
    trainer.step(POINTS)
    assert freed() is None and torch.equal(kept, before)
    assert network.layers[0].weight.dtype == torch.float32 and not torch.equal(
        network.layers[0].weight.full_tensor(), before
    )


def test_the_units_are_the_blocks_and_keep_tied_parameters_together():
    network = DiT(SHAPE, width=8, depth=3, heads=1)
    assert find_units(network) == [network.conditioning, network.stem, *network.blocks, network.head, network]
    network.blocks[1].qkv.weight = network.blocks[0].qkv.weight
    assert find_units(network) == [network.conditioning, network.stem, network.blocks[2], network.head, network]


def test_a_pass_that_raises_leaves_no_stale_weights():
    trainers = [build_trainer("mlp-gmmn", "fsdp", ema_ramp=None) for _ in range(2)]
    for trainer in trainers:
        train(trainer, 1)
    with trainers[0].network.layers[2].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        trainers[0].sample(make_batch(trainers[0], 0))
    assert_close(*(train(trainer) for trainer in trainers), rtol=0, atol=0)


def test_the_sharded_average_is_callable_and_says_what_it_lacks():
    trainer, times = Trainer(MLP(), IMM(), sharding="fsdp", ema_ramp=None), torch.rand(2, 16)
    trainer.step(POINTS)
    expected = MLP()
    expected.load_state_dict({name: value.full_tensor() for name, value in trainer.average.state_dict().items()})
    assert_close(trainer.average(POINTS, *times), expected(POINTS, *times))
    with pytest.raises(AttributeError, match=r"no parameters.*use_average"):
        trainer.average.parameters()


def test_a_network_that_the_user_has_sharded_trains_alike():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def build(**options):
        torch.manual_seed(0)
        return fully_shard(MLP(nn.Linear(16, 16)), mesh=mesh, **options)

    torch.manual_seed(0)
    expected = Trainer(MLP(nn.Linear(16, 16)), IMM(), sharding="fsdp", ema_ramp=None)
    mesh = expected.network.layers[0].weight.device_mesh
    actual = Trainer(build(), IMM(), sharding="fsdp", ema_ramp=None)
    for _ in range(3):
        assert_close(*((trainer.step(POINTS), trainer.sample(POINTS)) for trainer in (actual, expected)))
    with pytest.raises(ValueError, match="`sharding` must be fsdp"):
        Trainer(build(), IMM())
    with pytest.raises(ValueError, match=r"param_dtype.*`precision`"):
        Trainer(build(mp_policy=MixedPrecisionPolicy(torch.bfloat16)), IMM(), sharding="fsdp")


def test_a_network_on_the_meta_device_must_be_loaded_first(tmp_path):
    with meta_parameters():
        network = MLP(times=1)
    trainer = Trainer(network, EDM(), sharding="fsdp", device="cpu")
    for call in (trainer.step, trainer.sample, lambda _: trainer.save(tmp_path / "state")):
        with pytest.raises(RuntimeError, match=r"meta device.*trainer\.load"):
            call(POINTS)
