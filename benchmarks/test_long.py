"""The training runs of docs/results.md and of `make gpu-check`, which `--long` chooses."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from benchmarks import convert, precision, quality, recipe, records, runner, steps
from diffperf.commands.memory import keep_freed_memory
from diffperf.data.sources import open_dataset
from diffperf.evaluation.results import read_results
from diffperf.objectives import IMM, TD

CPU = torch.device("cpu")


@pytest.fixture
def run_once(benchmark, device):
    """Run a function once on one thread, so that CPU time is its cost."""
    threads = torch.get_num_threads()
    keep_freed_memory()
    torch.set_num_threads(1)
    yield lambda function, *arguments: benchmark.pedantic(function, arguments)
    torch.set_num_threads(threads)


@pytest.fixture
def select_size(pytestconfig):
    return lambda real, toy: toy if pytestconfig.option.rehearse else real


def require_option(pytestconfig, name):
    return pytestconfig.getoption(name) or pytest.skip(f"needs --{name}")


def run_command(name, *arguments):
    subprocess.run([sys.executable, "-m", f"diffperf.{name}", *map(str, arguments)], check=True)


@pytest.mark.parametrize("name", recipe.COMPARISONS)
def test_recipes(name, run_once, select_size, record, pytestconfig):
    full_size = recipe.COMPARISONS[name]
    data = {
        kind: require_option(pytestconfig, kind) for kind in ("fashion", "cifar") if f"{{{kind}}}" in full_size.flags
    }
    plan = full_size._replace(
        flags=full_size.flags.format(**data),
        steps=select_size(full_size.steps, 6),
        seeds=select_size(full_size.seeds, 1),
    )
    rows = run_once(
        lambda: [row for seed in range(plan.seeds) for row in recipe.compare_recipes(plan, seed, select_size(1000, 8))]
    )
    record("cpu-recipe", {name: records.describe_environment(CPU) | {"rows": rows}})


def test_plain_cost_of_recipes(run_once, select_size, record):
    """For the chart: the best plain step at the first comparison's size, over ours."""
    contest = steps.compare_training(
        CPU, select_size(False, True), network="unet-0.7m", objective="imm", batch=32, scope="network"
    )
    runner.check_results(contest)
    record(
        "cpu-recipe",
        {
            "plain cost": runner.compute_speedup(
                run_once(runner.measure_time, contest, CPU, runner.run_rounds, select_size(15, 1), 0)
            )
        },
    )


def test_conversion_small(run_once, select_size, record, pytestconfig, tmp_path):
    data, run = require_option(pytestconfig, "fashion"), tmp_path / "td"
    steps, *budget = select_size((1944, 90, 2000), (1, 0.1, 4))
    flags = f"{recipe.RELEASED} {recipe.SMALL} --objective td --warmup-steps 100 --device cpu --steps {steps}"
    run_command("train", *flags.split(), "--data", data, "--out", run)
    record("cpu-convert", {"small": run_once(convert.benchmark_small_unet, run, open_dataset(data, (16,)), *budget)})


def test_conversion_cifar(run_once, select_size, record, pytestconfig, tmp_path):
    data, budget = require_option(pytestconfig, "cifar"), select_size((600, 200), (0.1, 2))
    record("cpu-convert", {"cifar": run_once(convert.benchmark_start_time, data, tmp_path, *budget)})


def get_working_directory(pytestconfig, tmp_path, name):
    """Return a directory that outlives an interruption, in pytest's cache. `--cache-clear` starts again."""
    return tmp_path if pytestconfig.option.rehearse else pytestconfig.cache.mkdir(name)


def test_text_to_image(run_once, select_size, record, pytestconfig, tmp_path):
    from benchmarks import text_to_image

    dataset = open_dataset(require_option(pytestconfig, "fashion"), (16,))
    directory = get_working_directory(pytestconfig, tmp_path, "text-to-image")
    budget = select_size((210, 2000), (1, 10))
    record("cpu-convert", {"text-to-image": run_once(text_to_image.run_benchmark, directory, dataset, *budget)})
    print(f"see {directory / 'samples.png'}")


def test_ddpm_cifar10(run_once, select_size, record, pytestconfig, tmp_path):
    from benchmarks import ddpm_cifar

    data = require_option(pytestconfig, "cifar")
    directory, budget = get_working_directory(pytestconfig, tmp_path, "ddpm-cifar10"), select_size((3600, 2000), (1, 8))
    record("cpu-convert", {"ddpm-cifar10": run_once(ddpm_cifar.run_benchmark, directory, data, *budget)})
    print(f"see {directory / 'samples.png'}")


def test_conversion_memory(run_once, select_size, record):
    record("cpu-convert", {"memory": run_once(convert.measure_peak_memory, select_size(12, 1))})


def test_gaps(run_once, select_size, record):
    """IMM's gradient as the gap shrinks, with the minimum gap that each precision has by default."""

    def generate_rows():
        for name, target in (("imm", "pass"), ("imm-tangent", "tangent")):
            form = IMM(target=target, sigma_data=0.5)
            trained = precision.TrainedNetwork(
                form, CPU, channels=16, steps=select_size(400, 1), count=3, batch_size=select_size(128, 4)
            )
            for k, pair in product(select_size((10, 12, 15), (10,)), [("fp16", "fp16"), ("bf16", "bf16")]):
                objective = replace(form, k=k).with_defaults(precisions=pair)
                yield from ({"objective": name, "k": k} | row for row in trained.angles(objective, [pair]))

    record("cpu-gaps", {"gaps": run_once(list, generate_rows())})


def test_precisions(run_once, select_size, record, device):
    if select_size(device.type != "cuda", False):
        pytest.skip("needs a GPU")

    def generate_rows():
        for name, objective in (("imm", IMM(min_gap=1e-4, sigma_data=0.5)), ("td", TD(sigma_data=0.5))):
            sizes = {
                "channels": select_size(32, 8),
                "steps": select_size(400, 1),
                "count": select_size(5, 2),
                "batch_size": select_size(128, 4),
            }
            pairs = product(["fp32", "tf32", "fp16", "bf16"], repeat=2)
            angles = precision.TrainedNetwork(objective, device, **sizes).angles(objective, pairs)
            yield from ({"objective": name} | row for row in angles)

    record("gpu", {"precision": records.describe_environment(device) | {"rows": run_once(list, generate_rows())}})


@pytest.mark.parametrize(
    "flags", [[], ["--imm.target=tangent"], ["--objective=meanflow"]], ids=["passes", "tangent", "meanflow"]
)
def test_quality(flags, run_once, select_size, device, tmp_path):
    """The default run, stopped halfway and continued, must generate every digit. A rehearsal's four steps need not."""
    train = partial(run_command, "train", *flags, f"--device={device}", f"--out={tmp_path / 'run'}")
    train(f"--steps={select_size(425, 2)}")
    train(f"--steps={select_size(850, 4)}", "--resume")
    print(result := run_once(quality.score, tmp_path / "run", select_size(2000, 20), 2, 0))
    assert result["frechet_distance"] <= select_size(quality.MAX_DISTANCE, float("inf"))
    assert min(result["shares"]) >= select_size(quality.MIN_CLASS_FRACTION, 0)


def test_equal_minutes(run_once, select_size, record, device, pytestconfig, tmp_path):
    """Both recipes on --data for --minutes each, scored by --features."""
    option, data = pytestconfig.option, require_option(pytestconfig, "data")

    def generate_rows():
        for name, preset in (("released", recipe.RELEASED_IMM.split()), ("default", [])):
            run, on = tmp_path / name, f"--device={device}"
            run_command("train", *preset, f"--data={data}", f"--minutes={option.minutes}", f"--out={run}", on)
            scoring = f"--features={option.features}", f"--num={select_size(10_000, 16)}"
            run_command("evaluate", run, *scoring, on, "--steps", 1, 2, 4)
            yield from ({"recipe": name, "minutes": option.minutes} | result for result in read_results(run))

    record(
        "gpu" if device.type == "cuda" else "cpu",
        {"race": records.describe_environment(device) | {"rows": run_once(list, generate_rows())}},
    )
