import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch_fidelity import feature_extractor_inceptionv3 as fidelity

from benchmarks import quality
from diffperf import evaluate, sample, train
from diffperf.evaluation.plot import plot_quality
from diffperf.evaluation.results import read_results
from diffperf.evaluation.scorer import Scorer
from diffperf.runs import report


def run_train(flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "PREVIEW_SAMPLES", 1)
        patch.setattr(report, "save_loss_plot", lambda records, path: None)
        patch.setattr("torch.backends.cudnn.benchmark", False)  # Undoes what the command sets.
        train.main(f"--device cpu --channels 8 --batch-size 8 --steps 1 {flags}".split())


def run_evaluate(flags, scoring="--features pixels --num 6"):
    evaluate.main(f"{flags} --device cpu {scoring}".split())


def results(run):
    return [json.loads(line) for line in Path(run, "evaluations.jsonl").read_text().splitlines()]


def save_images(name, shape=(24, 1, 8, 8), seed=0):
    np.save(name, np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    for objective in ("imm", "edm"):
        run_train(f"--objective {objective} --out {directory / objective}")
    return directory


@pytest.fixture(autouse=True)
def _beside_two_runs(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "work"))


def test_a_result_scores_the_samples_that_the_sample_command_saves(capsys):
    save_images("other.npy")
    drawing = "--steps 2 --seed 3 --churn 1"
    run_evaluate(f"edm --data other.npy {drawing} --batch-size 4", "--features pixels")
    printed = capsys.readouterr()
    sample.main(f"edm --device cpu --out samples --num 24 {drawing}".split())
    a = np.stack([np.asarray(Image.open(path)) for path in Path("samples").iterdir()]).reshape(24, -1) / 127.5
    b = np.load("other.npy").reshape(24, -1) / 127.5
    x, y = ((rows - rows.mean(0)) / 23**0.5 for rows in (a, b))
    expected = np.square(a.mean(0) - b.mean(0)).sum() + (x * x + y * y).sum() - 2 * np.linalg.norm(x @ y.T, "nuc")

    (result,) = results("edm")
    assert result["distance"] == pytest.approx(expected, rel=1e-3)
    stated = {"version": 1, "features": "pixels", "samples": 24, "reference_samples": 24, "reference": "images"}
    assert result.items() >= (stated | {"seed": 3, "step": 1, "sampling_steps": 2, "network_calls": 3}).items()
    assert result["sampling"]["churn"] == 1
    assert "(pixels, 24 samples against 24 images, seed 3) at step 1" in printed.out
    assert "sampling steps 2, network calls 3, churn 1" in printed.out
    assert "biased upwards" in printed.err and not Path("edm/quality.png").exists()


@pytest.mark.slow
def test_only_the_very_same_checkpoint_and_settings_are_reused(capsys):
    run_evaluate("edm --steps 2 3 --churn 1 --churn-range 0 inf")
    assert Image.open("edm/quality.png").format == "PNG"
    capsys.readouterr()
    run_evaluate("edm --steps 3 2 4 --churn 1 --churn-range 0 inf --batch-size 5")
    assert capsys.readouterr().out.count("(stored)") == 2
    assert [result["sampling_steps"] for result in results("edm")] == [2, 3, 4]

    for count, change in enumerate(["", "--seed 1", "--reference-num 9", "--sampler ddim"], start=4):
        run_evaluate(f"edm --steps 2 {change}")
        assert len(results("edm")) == count
    run_train("--objective edm --seed 1 --out other")
    shutil.copy("other/checkpoint.safetensors", "edm")
    run_evaluate("edm --steps 2")
    assert len(results("edm")) == 8


def test_stored_results_are_plotted_without_the_runs_or_the_data(monkeypatch, capsys):
    run_evaluate("imm --steps 1 2")
    run_evaluate("edm --steps 3")
    run_evaluate("imm --steps 4 --seed 1")
    monkeypatch.delattr(evaluate, "load")
    monkeypatch.delattr(evaluate, "open_data")
    capsys.readouterr()
    run_evaluate("imm edm --stored --out plots/both.png", "")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["imm", "imm", "edm", "wrote plots/both.png"]
    assert all("seed 0" in line for line in lines[:3]) and Image.open("plots/both.png").format == "PNG"
    with pytest.raises(SystemExit, match="edm has no such results"):
        run_evaluate("imm edm --stored --seed 1", "")
    with pytest.raises(SystemExit, match="no results with the same"):
        run_evaluate("imm edm --stored --steps 3 4", "")


def test_the_plot_has_a_line_for_each_run_and_sampler_and_keeps_names_as_text():
    run_evaluate("imm edm --steps 3 2")
    run_evaluate("imm --steps 2 --sampler restart")
    figure = plot_quality({Path(r"_$\oops$"): read_results(Path("imm")), Path("edm"): read_results(Path("edm"))})
    figure.draw_without_rendering()
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert names == [r"_$\oops$ at step 1", r"_$\oops$ at step 1, sampler restart", "edm at step 1"]
    by_steps, by_calls = (axes.lines[2].get_xydata().tolist() for axes in figure.axes)
    three, two = (result["distance"] for result in results("edm"))
    assert by_steps == [[2, two], [3, three]] and by_calls == [[3, two], [5, three]]


def test_metrics_are_stored_and_plotted_apart(capsys):
    run_evaluate("imm")
    (released,) = results("imm")
    del released["metric"]
    Path("imm/evaluations.jsonl").write_text(json.dumps(released) + "\n")
    run_evaluate("imm --metric kid")
    assert [result["metric"] for result in read_results(Path("imm"))] == ["frechet", "kid"]
    capsys.readouterr()
    for flags, start in [("--stored", "imm: KID "), ("--stored --metric frechet", "imm: distance "), ("", "imm: dist")]:
        run_evaluate(f"imm {flags}")
        (line,) = [line for line in capsys.readouterr().out.splitlines() if "(stored)" in line]
        assert line.startswith(start)
    assert plot_quality({Path("imm"): read_results(Path("imm"))[1:]}).axes[0].get_ylabel().startswith("KID")


def test_a_truncated_line_corrupts_no_other(capsys):
    run_evaluate("imm")
    with Path("imm/evaluations.jsonl").open("a") as file:
        file.write('{"version": 1, "dist')
    run_evaluate("imm --seed 1")
    assert "line 2 of imm/evaluations.jsonl" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="line 2"):
        assert [result["seed"] for result in read_results(Path("imm"))] == [0, 1]


@pytest.mark.slow
def test_a_latent_run_says_what_it_was_compared_with(tiny_vae):
    Path("latents").mkdir()
    Path("latents/dataset.json").write_text('{"labels": null}')
    for index, moments in enumerate(np.random.default_rng(0).random((8, 8, 4, 4), np.float32)):
        np.save(f"latents/{index}.npy", moments)
    run_train(f"--data latents --vae {tiny_vae()} --out latent")
    save_images("real.npy", (9, 3, 16, 16))
    run_evaluate("latent")
    with pytest.raises(SystemExit, match=r"shape \(3, 8, 8\), but the data has \(3, 16, 16\)"):
        run_evaluate("latent --data real.npy")
    run_evaluate("latent --data real.npy --resolution 8")
    references = [(result["reference"], result["reference_samples"]) for result in results("latent")]
    assert references == [("decoded latents", 8), ("images", 9)]
    with pytest.raises(SystemExit, match="imm does not use the VAE"):
        run_evaluate("imm --data latents")


def test_data_that_has_changed_is_not_taken_for_the_training_data():
    save_images("data.npy")
    run_train("--data data.npy --out mine")
    with pytest.raises(SystemExit, match="imm was trained on other images"):
        run_evaluate("mine imm")
    save_images("data.npy", seed=1)
    with pytest.raises(SystemExit, match="mine was trained on other images"):
        run_evaluate("mine")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("imm missing", "missing is not a run directory"),
        ("imm edm --sampler restart", "edm: --sampler must be one of"),
        ("imm --steps 2 0", "--steps must be at least 1"),
        ("imm --num 1", "--num must be at least 2"),
        ("imm --seed -1", "--seed must be at least 0"),
        ("imm --features vgg", "features must be"),
        ("imm --resolution 16", "generates samples of shape"),
        ("imm --out plot", "suffix of an image format"),
        ("imm --out imm/samples.png", "add --overwrite"),
        ("imm --stored --guidance 2", "--stored selects only"),
    ],
)
def test_bad_options_are_rejected_before_the_slow_work(flags, message, monkeypatch):
    monkeypatch.delattr(Scorer, "__init__")
    with pytest.raises(SystemExit, match=message):
        run_evaluate(flags, "")


def test_the_default_is_inception_and_offline_that_is_one_line(monkeypatch):
    monkeypatch.setattr(fidelity, "URL_INCEPTION_V3", Path("absent.pth").absolute().as_uri())
    monkeypatch.setenv("TORCH_HOME", "torch")
    with pytest.raises(SystemExit, match=r"\Aerror: cannot get the Inception weights.*pixels.*\Z"):
        run_evaluate("imm", "")


def test_the_digits_benchmark_agrees_but_for_rounding_to_8_bits():
    run_evaluate("imm")
    unrounded = quality.score(Path("imm"), 6, None, 0)["frechet_distance"]
    assert unrounded == pytest.approx(results("imm")[0]["distance"], rel=0.01)
