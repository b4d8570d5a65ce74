"""Running the commands in this process, on a tiny network."""

from pathlib import Path

import pytest

from diffperf import sample, train
from diffperf.runs import report
from diffperf.runs.log import read_records

RUN_FILES = {"checkpoint.safetensors", "config.json", "loss.png", "metrics.jsonl", "samples.png"}
SMALL = "--device cpu --channels 8 --batch-size 8 --log-every 1"


def run_train(flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "save_loss_plot", lambda records, path: None)  # It takes longer than the training.
        train.main(f"{SMALL} {flags}".split())


def run_sample(flags):
    sample.main(flags.split())


def contents(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def logged(run, key):
    return [record.get(key) for record in read_records(Path(run, "metrics.jsonl"))]


def assert_rejected(command, flags, message):
    before = contents()
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        command(flags)
    assert contents() == before
