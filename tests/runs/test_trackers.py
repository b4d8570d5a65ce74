"""--wandb, in offline mode."""

import json
import sys
from pathlib import Path

import pytest

from tests.runs.helpers import train
from tests.training.commands import assert_rejected, logged


def test_missing_wandb_extra_is_named_before_any_writing(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert_rejected(train, "--wandb --out run", r"diffperf\[wandb\]")


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


@pytest.mark.slow
def test_wandb_mirrors_the_log_and_continues_its_run_on_resuming(wandb):
    train("--wandb --steps 2 --out run")
    train("--resume --steps 3 --out run")
    wandb.teardown()
    run_id = Path("run/wandb-id.txt").read_text()
    files = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{run_id}.wandb"}
    content = b"".join(file.read_bytes() for file in files)
    assert all(json.dumps(loss).encode() in content for loss in logged("run", "loss"))
    assert logged("run", "step") == [1, 2, 3] and b"imm.particles" in content
    assert len(list(Path("run/wandb").glob("offline-run-*/files/media/images/samples*.png"))) == 2


@pytest.mark.slow
def test_wandb_error_says_how_to_continue(wandb, monkeypatch):
    def fail_login(**_):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", fail_login)
    with pytest.raises(SystemExit, match=r"No API key configured\. Run `wandb login`.*--resume --out run"):
        train("--wandb --out run")
    train("--resume --no-wandb --out run")
    assert logged("run", "step") == [1]
