import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from diffperf.training import distributed


def run_in_two_processes(module, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    script = ["--local-addr=127.0.0.1", "-m", f"tests.training.{module}", *arguments]
    return subprocess.run(launcher + script, cwd=Path(__file__).parents[2], capture_output=True, timeout=300)


@pytest.mark.slow
def test_two_processes_train_like_one_and_continue_bit_for_bit(tmp_path):
    result = run_in_two_processes("trainer_process", tmp_path)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.slow
def test_a_late_thread_of_gloo_does_not_abort_the_exit():
    result = run_in_two_processes("late_thread_process")
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize(
    ("device", "fails", "shuts_down"), [("cuda", True, False), ("cuda", False, True), ("cpu", True, True)]
)
def test_a_process_that_fails_does_not_wait_in_nccls_shutdown(device, fails, shuts_down, monkeypatch):
    calls = []
    monkeypatch.setattr(distributed, "_init_process_group", lambda device: None)
    monkeypatch.setattr(distributed.dist, "destroy_process_group", lambda: calls.append(True))
    with suppress(KeyError), distributed.DistributedContext(0, 2).join_process_group(torch.device(device)):
        if fails:
            raise KeyError
    assert bool(calls) == shuts_down


RENDEZVOUS = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
SRUN = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("environment", "expected", "gpu_index"),
    [
        ({"RANK": "3", "WORLD_SIZE": "4"} | RENDEZVOUS, (3, 4), 1),
        (SRUN | RENDEZVOUS, (5, 8), 1),
        (SRUN | RENDEZVOUS | {"RANK": "2", "WORLD_SIZE": "16", "LOCAL_RANK": "0"}, (2, 16), 0),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, (0, 1), None),
        ({"WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1), None),
    ],
)
def test_each_launcher_gives_the_rank_and_the_gpu(environment, expected, gpu_index, monkeypatch):
    monkeypatch.setattr(distributed.os, "environ", environment)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    found = distributed.DistributedContext.from_environment()
    assert (found.rank, found.size) == expected and found.device("cuda").index == gpu_index


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (SRUN, "SLURM_STEP_NUM_TASKS is 8.*MASTER_ADDR and MASTER_PORT"),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}, "without MASTER_PORT"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK must be below WORLD_SIZE"),
        ({"RANK": "", "WORLD_SIZE": "2"}, "RANK must be a non-negative integer"),
    ],
)
def test_processes_that_cannot_form_one_job_are_an_error(environment, message, monkeypatch):
    monkeypatch.setattr(distributed.os, "environ", environment)
    with pytest.raises(ValueError, match=message):
        distributed.DistributedContext.from_environment()
