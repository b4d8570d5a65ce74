"""Config files and paths are read as users write them, or refused with the file, the key and the cause."""

import codecs
import json
import shutil
import time
from pathlib import Path

import pytest
from PIL import Image

import diffperf
from diffperf import compare, sample
from diffperf.commands.config_file import read_config_file
from tests.training.commands import assert_rejected, run_train

pytestmark = pytest.mark.usefixtures("empty_working_directory")

EXPECTED = {"lr": 0.01, "steps": 1000, "ema-ramp": None, "data-range": (-1, 1), "resolution": (8,), "imm.k": 9}
SETTINGS = {"lr": 0.01, "steps": 1e3, "ema_ramp": None, "data-range": [-1, 1], "resolution": 8, "imm": {"k": 9}}
TOML = 'lr = "0.01"\r\nsteps = 1e3\r\nema_ramp = "None"\r\ndata-range = [-1, 1]\r\nresolution = 8\r\nimm.k = 9\r\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(SETTINGS).encode()),
        ("A.JSON", json.dumps(SETTINGS).encode("utf-16")),
        ("A.TOML", codecs.BOM_UTF8 + TOML.encode()),
        ("settings", TOML.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ordinary_config_files_are_read(name, content):
    Path(name).write_bytes(content)
    assert read_config_file(name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "lr = [0.01, 0.02]", r"a.toml: `lr` must be a number, got \[0.01, 0.02\]"),
        ("a.toml", "lr = -1", "a.toml: `lr` must be positive"),
        ("a.toml", "lr = ", "a.toml is not valid TOML: .*column 6|end of document"),
        ("a.toml", "steps = 1.5", "a.toml: `steps` must be an integer"),
        ("a.toml", "steps = true", "a.toml: `steps` must be an integer"),
        ("a.toml", 'flips = "no"', "a.toml: `flips` must be true or false"),
        ("a.toml", 'objective = "IMN"', "a.toml: `objective` must be one of imm, "),
        ("a.toml", 'betas = ["--help", "--resume"]', "a.toml: `betas` must be a list of 2 numbers"),
        ("a.toml", "out = 2027-01-08", "a.toml: `out` must be a string"),
        ("a.toml", "[imm.k]\nx = 1", "a.toml: `imm.k` must be a number"),
        ("a.toml", "batchsize = 1", "a.toml: the setting 'batchsize' is unknown; did you mean 'batch-size'"),
        ("a.toml", "batch_size = 1\nbatch-size = 2", "a.toml: the setting 'batch-size' is given twice"),
        ("a.toml", 'data = "mine:actions"', "a.toml names the factory mine:actions.*add --data mine:actions"),
        ("a.json", '{"lr": 1, "lr": 2}', "a.json .*'lr' is given twice"),
        ("a.json", '{"lr": 1,}', "a.json is not valid JSON: .*line 1"),
        ("a.json", "[1]", "a.json must hold a JSON object"),
        ("a.json", '{"settings": {}}', "a.json: the key 'version' is missing"),
        ("a.yaml", "lr: 0.01", "a.yaml is not valid TOML.*reads TOML, or JSON"),
    ],
)
def test_config_file_error_names_file_key_and_cause(name, text, message):
    Path(name).write_text(text)
    assert_rejected(run_train, f"--config {name}", message)


@pytest.mark.parametrize("name", ["a.toml", "config.json"])
def test_oversized_config_file_is_rejected_by_name(name):
    with open(name, "wb") as file:
        file.truncate(2**30)
    with pytest.raises(SystemExit, match=f"{name} is larger than the limit of"):
        run_train(f"--config {name}")
    if name == "config.json":
        with pytest.raises(ValueError, match="is larger than the limit of"):
            diffperf.load(".")


def test_tilde_is_expanded_in_every_path(monkeypatch):
    Path("home").mkdir()
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    Path("home/base.toml").write_text('out = "~/runs/a"')
    run_train("--multipliers 1 --steps 1 --config ~/base.toml")
    run_train("--steps 2 --resume --out=~/runs/a")
    sample.main(["~/runs/a", "--num", "1", "--out=~/a.npy"])
    assert diffperf.load("~/runs/a").step == 2
    assert Path("home/a.npy").exists() and not Path("~").exists()
    assert_rejected(run_train, "--out=", "--out is empty")


def test_compare_writes_the_requested_format_or_rejects():
    run_train("--multipliers 1 --steps 1 --out run")
    shutil.copy("run/config.json", "CONFIG.JSON")
    assert read_config_file("CONFIG.JSON") == read_config_file("run")
    for name in ("chart", "chart.txt", "lr0.01"):
        assert_rejected(compare.main, ["run", "--out", name], f"suffix of an image format.*{name}")
    compare.main(["run", "--out", "new/chart.JPG"])
    with Image.open("new/chart.JPG") as image:
        assert image.format == "JPEG"


@pytest.mark.slow
def test_compare_takes_linear_time():
    run_train("--multipliers 1 --steps 1 --out run")
    log, seconds = Path("run/metrics.jsonl"), []
    record = json.loads(log.read_text())
    for line_count in (3_000, 30_000):
        log.write_text("".join(json.dumps(record | {"step": step + 1}) + "\n" for step in range(line_count)))
        start = time.process_time()
        compare.main(["run"])
        seconds.append(time.process_time() - start)
    assert seconds[1] < 12 * seconds[0]
