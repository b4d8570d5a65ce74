"""The control flow of `make gpu-check` and of tuning. `ARGS=--rehearse` runs the real stages on a CPU."""

import json
import math
import subprocess
import sys

import pytest

from benchmarks import gpu_check, records, report, tune
from benchmarks.gpu_check import ROOT, Stage
from diffperf.kernels.launches import LAUNCHES


def script(source):
    return [sys.executable, "-c", source]


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Runs toy stages after a build that fails, and returns the exit status and the record."""
    measure = (
        "import fcntl, os, json; fcntl.flock(lock := open('lock'), fcntl.LOCK_EX); open('first');"
        "os.makedirs('rows/measures'); json.dump({'toy': {'seconds': 1}}, open('rows/measures/rehearsal.json', 'w'))"
    )
    stages = {
        "build": Stage(0, script("raise SystemExit('broken')")),
        "is-missing": Stage(1, ["no-such-program"]),
        "measures": Stage(1, script(measure), is_timed=True),
        "first": Stage(1, script("import time; time.sleep(0.5); open('first', 'w')")),
        "extra": Stage(2, script("pass"), by_default=False),
    }
    monkeypatch.setattr(gpu_check, "plan_stages", lambda *_: stages)
    monkeypatch.setattr(gpu_check, "WORK_DIRECTORY", tmp_path / "staged")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse", "--out", str(tmp_path / "result.json"), *words])
        with pytest.raises(SystemExit) as stop:
            gpu_check.main()
        return stop.value.code, json.loads((tmp_path / "result.json").read_text())

    return run


@pytest.mark.slow
def test_a_failing_stage_does_not_stop_the_others_and_chosen_stages_amend_the_record(check, tmp_path):
    status, record = check("--commit=old")
    assert status
    assert {name: row.get("outcome") for name, row in record.items()} == {
        "stage build": "failed",
        "stage is-missing": "failed",
        "stage first": "passed",
        "stage measures": "passed",  # which it can only after "first" has ended
        "toy": None,
    }
    assert record["stage build"]["last_line"] == "broken"

    _, record = check("--commit=new", "first", "extra")
    assert {name for name, row in record.items() if row["commit"] == "new"} == {
        "stage build",
        "stage first",
        "stage extra",
    }
    assert record["toy"]["seconds"] == 1
    assert check("misspelt") == (2, record)

    path = tmp_path / "result.json"
    path.write_text(path.read_text().replace("a rehearsal on the CPU", "another GPU"))
    status, kept = check("first")
    assert "another GPU" in status and kept["stage first"]["commit"] == "new"


@pytest.mark.slow
def test_a_stage_that_hangs_is_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "WORK_DIRECTORY", tmp_path)
    stages = {"hangs": Stage(0, script("import signal; signal.pause()"))}
    assert list(gpu_check.run_stages(stages, 0, True)) == [("hangs", "ran out of time")]


@pytest.mark.slow
def test_the_rehearsal_of_the_first_timed_stages_gives_every_goal_a_figure(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # With it, pytest-benchmark times nothing.
    stages = [stage for stage in gpu_check.plan_stages(rehearse=True).values() if stage.is_timed and stage.wave == 1]
    assert all(stage.by_default for stage in stages)
    asked = " or ".join(f"({stage.command[stage.command.index('-k') + 1]})" for stage in stages)
    goals = " or ".join(f"{name}]" for name in report.GOALS)
    words = ["-k", f"({asked}) and ({goals})", "--rehearse", f"--record={tmp_path}"]
    subprocess.run(gpu_check.build_python_command("pytest -q benchmarks", *words), cwd=ROOT, check=True)
    table = report.format_goals(records.read_record("rehearsal", tmp_path))
    assert table.count(", met") + table.count(", missed") == len(report.GOALS)


def test_a_small_gpu_runs_one_small_stage_at_a_time():
    stages = gpu_check.plan_stages(small=True, has_triton=False)
    assert len({stage.wave for stage in stages.values()}) == len(stages)
    words = " ".join(word for stage in stages.values() if stage.by_default for word in stage.command)
    assert "imm-7m" in words and not [word for word in ("56m", "dit-b2", "-m huge", "cuda,triton") if word in words]


def test_the_files_with_gpu_tests_are_found():
    assert "tests/runtime/test_devices.py" in gpu_check.plan_stages()["gpu-tests"].command


@pytest.mark.slow
def test_only_a_missing_optional_package_excuses_a_test_file(tmp_path):
    (tmp_path / "conftest.py").write_text("import sys; sys.modules['diffusers'] = None")
    (tmp_path / "test_optional.py").write_text("import diffusers")
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    command = gpu_check.build_python_command("pytest -q -p benchmarks.optional_packages", str(tmp_path))
    assert "1 skipped, 1 error" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


def test_tuning_finds_the_cheapest_settings_that_work():
    def cost(launch):
        return math.inf if launch["block"] > 512 else 1 + abs(math.log(launch["block"] / 1024)) + 8 / launch["warps"]

    start = {"warps": 2, "block": 32, "idle": 4}
    assert tune.search_settings(start, cost, math.inf) == {"warps": 16, "block": 512, "idle": 4}
    assert tune.search_settings(start, cost, deadline=0) == start


@pytest.mark.parametrize("entry", LAUNCHES)
def test_tuning_can_tune_and_rewrite_each_entry(entry):
    doubled, names = {name: 2 * value for name, value in LAUNCHES[entry].items()}, {}
    exec(tune.rewrite_entry((ROOT / "kernels/src/launches.py").read_text(encoding="utf-8"), entry, doubled), names)
    assert names["LAUNCHES"] == LAUNCHES | {entry: doubled}
    assert tune.get_workloads(entry)
