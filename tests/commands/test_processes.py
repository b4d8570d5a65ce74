"""Real processes: killed, signalled, out of disk, and several at once."""

import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import diffperf
from diffperf import evaluate, export, train
from diffperf.data.dataset import UnreadableDataError
from diffperf.runs import loop, report
from diffperf.runs.log import read_records
from diffperf.runs.run_directory import RunDirectory
from diffperf.runtime import checkpoint
from diffperf.training.trainer import Trainer
from tests.runs.test_conversions import create_noise, save_pipeline
from tests.training.commands import RUN_FILES, logged

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("empty_working_directory", "images"),
    pytest.mark.xdist_group("processes"),
]

FLAGS = (
    "--device cpu --data images.npy --channels 8 --multipliers 1 --batch-size 24 --flips --augment 0.3 "
    "--dropout 0.1 --steps 9 --log-every 2 --checkpoint-every 3"
)
# Forking from a server that has imported torch saves seconds a process.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["diffperf.train", "torch._dynamo", "matplotlib.figure", "pytest", "diffusers.models.unets", "peft"]
)


@pytest.fixture
def images():
    np.save("images.npy", np.random.default_rng(0).integers(256, size=(50, 1, 4, 4), dtype=np.uint8))


def before_call(owner, name, number, action):
    original, calls = getattr(owner, name), []

    def wrapped(*arguments, **options):
        calls.append(arguments)
        if len(calls) == number:
            action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


def build_signal_sender(number):
    return lambda *_: os.kill(os.getpid(), number)


def die_in_a_checkpoint(tensors, path):
    path.with_name(".tmp-of-safetensors").write_bytes(b"half a checkpoint")
    build_signal_sender(signal.SIGKILL)()


def die_in_a_line(path, record):
    with path.open("a") as file:
        file.write('{"step": ')
    build_signal_sender(signal.SIGKILL)()


def find_damage(*_):
    raise UnreadableDataError("7.png is damaged")


def fill_the_disk(*_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


FAULTS = {
    "before the settings": (RunDirectory, "write_config", 1, build_signal_sender(signal.SIGKILL)),
    "in the first checkpoint": (checkpoint, "save_file", 1, die_in_a_checkpoint),
    "in a later checkpoint": (checkpoint, "save_file", 2, die_in_a_checkpoint),
    "in a line of the log": (report, "append_record", 4, die_in_a_line),
    "in the last image grids": (report, "save_grid", 3, build_signal_sender(signal.SIGKILL)),
    "SIGINT": (Trainer, "step", 5, build_signal_sender(signal.SIGINT)),
    "SIGTERM": (Trainer, "step", 5, build_signal_sender(signal.SIGTERM)),
    "damaged data": (loop, "next", 3, find_damage),
    "full disk": (checkpoint, "save_file", 2, fill_the_disk),
}


def run_child(flags, fault, environment, base_flags):
    os.environ.update(environment)
    report.PREVIEW_SAMPLES = 4
    report.save_loss_plot = lambda records, path: None
    loop.next = next  # So that a fault can be injected into the reading of a batch.
    if fault:
        before_call(*FAULTS[fault])
    train.main(f"{base_flags} {flags}".split())


def run_processes(flags, fault=None, processes=1, base_flags=FLAGS):
    """Run the trainer to its end. The fault is injected into the last process only."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    children = []
    for rank in range(processes):
        environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
        arguments = flags, fault if rank == processes - 1 else None, environment if processes > 1 else {}, base_flags
        children.append(CONTEXT.Process(target=run_child, args=arguments, daemon=True))
        children[-1].start()
    for process in children:
        process.join(300)
    return [process.exitcode for process in children]


def assert_same_state(first, second):
    assert_close(*(load_file(f"{run}/checkpoint.safetensors") for run in (first, second)), atol=0, rtol=0)


def test_a_killed_run_resumes_bit_for_bit(subtests):
    assert run_processes("--out whole") == [0]
    for fault in list(FAULTS)[:5]:
        with subtests.test(fault):
            out = fault.replace(" ", "-")
            assert run_processes(f"--out {out}", fault) == [-signal.SIGKILL]
            assert run_processes(f"--out {out} --resume") == [0]
            assert_same_state("whole", out)
            for key in ("step", "loss", "loss_by_time"):
                assert logged(out, key) == logged("whole", key)
            assert {path.name for path in Path(out).iterdir()} == RUN_FILES


def test_a_signal_saves_and_exits():
    assert run_processes("--out whole") == [0]
    for name, code in (("SIGINT", 130), ("SIGTERM", 143)):
        assert run_processes(f"--out {name}", name) == [code]
        assert load_file(f"{name}/checkpoint.safetensors")["update.applied"] == 5
        assert run_processes(f"--out {name} --resume") == [0]
        assert_same_state("whole", name)
        assert logged(name, "step") == [2, 3, 4, 5, 6, 8, 9]


def test_a_full_disk_leaves_the_last_checkpoint_whole():
    assert run_processes("--out run", "full disk") == [1]
    assert load_file("run/checkpoint.safetensors")["update.applied"] == 3
    assert {path.name for path in Path("run").iterdir()} == RUN_FILES


def test_torchrun_with_two_processes_trains_like_one_that_accumulates(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(train.__file__).parents[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = f"-m torch.distributed.run {launcher} -m diffperf.train {FLAGS} --out two"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2 processes") == done.stdout.count("done:") == 1 and "warning" not in done.stderr
    assert run_processes("--out one --accumulate 2") == [0]
    assert_close(*(load_file(f"{run}/checkpoint.safetensors") for run in ("one", "two")), atol=1e-5, rtol=1e-4)
    assert logged("two", "loss") == pytest.approx(logged("one", "loss"), rel=1e-5)
    assert run_processes("--out two --resume --steps 10") == [0]  # Saved distributed, loaded plain.


def test_three_processes_stop_together_and_resume_bit_for_bit():
    flags = "--objective td --accumulate 2 --activation-checkpointing"
    assert run_processes(f"{flags} --out whole", processes=3) == [0] * 3
    assert run_processes(f"{flags} --out broken", "SIGTERM", processes=3) == [143] * 3
    assert run_processes(f"{flags} --out broken --resume", "damaged data", processes=3) == [1] * 3
    assert load_file("broken/checkpoint.safetensors")["update.applied"] == 7
    assert run_processes(f"{flags} --out broken --resume", processes=3) == [0] * 3
    assert_same_state("whole", "broken")


def assert_same_samples(first, second, **options):
    samples = (diffperf.load(run, device="cpu", **options).sample(4, steps=2) for run in (first, second))
    assert_close(*samples, atol=1e-4, rtol=0)


def test_sharded_run_matches_one_process_and_resumes_on_other_process_counts():
    flags = "--dropout 0 --held-out 4 --keep 2 --eval.every 3 --eval.features pixels --eval.samples 8"
    assert run_processes(f"{flags} --out whole") == [0]
    run = "runs/imm"
    assert run_processes(f"{flags} --sharding fsdp", "SIGTERM", processes=2) == [143] * 2
    assert Path(run, "checkpoint").is_dir() and diffperf.load(run).step == 5
    assert run_processes(f"{flags} --out {run} --resume --steps 7", processes=3) == [0] * 3
    assert_same_samples("whole", run, checkpoint=6)
    assert diffperf.load(f"{run}/checkpoint", diffperf.load(run).network).step == 7

    evaluate.main(f"{run} --device cpu --features pixels --num 4".split())
    export.main(f"{run} --out sampler.pt2".split())
    exported = torch.export.load("sampler.pt2").module()(create_noise(3, (1, 4, 4)))
    assert_close(exported, diffperf.load(run, device="cpu").sample(3), atol=1e-4, rtol=0)

    assert run_processes(f"{flags} --out {run} --resume --sharding none") == [0]
    assert {path.name for path in Path(run).glob("checkpoint*")} == {"checkpoint.safetensors", "checkpoints"}
    assert RunDirectory(Path(run)).list_kept_steps() == [6, 7]
    assert_same_samples("whole", run)
    expected, actual = ({r["step"]: r for r in read_records(Path(x, "metrics.jsonl"))} for x in ("whole", run))
    for step in (3, 6):
        for get_score in (lambda r: r["held_out_loss"], lambda r: r["evaluation"]["distance"]):
            assert get_score(actual[step]) == pytest.approx(get_score(expected[step]), rel=1e-3)


@pytest.mark.parametrize("flags", ["--teacher", "--teacher --lora 2"])
def test_sharded_distillation_matches_one_process(flags):
    save_pipeline()
    common = f"--device cpu --data images.npy --batch-size 8 --adam-eps 1e-4 --warmup-steps 0 {flags}"
    for name, sharding, processes in (("one", "none", 1), ("two", "fsdp", 2)):
        for step_flags in (
            f"--init-from stock --steps 1 --out {name}",
            f"--resume --steps 2 --out {name}",
            f"--init-from {name} --steps 1 --out {name}-continued",
        ):
            codes = run_processes(f"{step_flags} --sharding {sharding}", processes=processes, base_flags=common)
            assert codes == [0] * processes
    assert_same_samples("one-continued", "two-continued")
