"""The files that the commands write: arrays, directories and image grids."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import diffperf
from diffperf.runs.model import TrainedModel
from diffperf.runs.plots import save_loss_plot, to_pixels
from tests.runs.helpers import save_classes, train
from tests.training.commands import assert_rejected, run_sample


def tiles(path):
    """Cut a grid of 4×4 images, enlarged 16 times, into (rows, columns, 4, 4)."""
    sheet = np.pad(np.asarray(Image.open(path))[::16, ::16], (0, 1))
    return sheet.reshape(len(sheet) // 5, 5, -1, 5).swapaxes(1, 2)[..., :4, :4]


@pytest.mark.parametrize("channels", [1, 3])
def test_the_npz_is_what_adms_evaluator_reads(channels):
    np.save("images.npy", np.random.default_rng(0).integers(256, size=(8, channels, 6, 8), dtype=np.uint8))
    train("--data images.npy --out run")
    for out in ("a.npy", "a.npz"):
        run_sample(f"run --num 5 --batch-size 2 --out {out}")
    archive, floats = np.load("a.npz"), np.load("a.npy")
    assert archive.files == ["arr_0"] and archive["arr_0"].dtype == np.uint8 and archive["arr_0"].shape == (5, 6, 8, 3)
    assert (archive["arr_0"] == np.rint((floats.transpose(0, 2, 3, 1) + 1) * 127.5)).all()


@pytest.mark.parametrize("out", ["a.npy", "a.npz", "directory"])
def test_ten_times_the_samples_take_no_more_memory(out, monkeypatch):
    train("--out run")
    monkeypatch.setattr(
        TrainedModel, "_generate_batch", lambda _, indices, *__: np.zeros((len(indices), 3, 128, 128), "f4")
    )
    peaks = []
    for num in (12, 120):
        tracemalloc.start()
        run_sample(f"run --num {num} --batch-size 4 --out {num}{out}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("out", ["data.npy/a.npy", "data.npy/a.png", "data.npy/directory"])
def test_an_unwritable_output_is_rejected_before_sampling(out, monkeypatch):
    train("--out run")
    monkeypatch.delattr(TrainedModel, "_generate_batch")
    assert_rejected(run_sample, f"run --out {out}", f"cannot write --out {out}")


def test_a_labelled_grid_has_one_class_a_row():
    save_classes("classes", [4, 1, 1])
    train("--data classes --labels --out run")
    run = diffperf.load("run")
    by_class = np.stack([to_pixels(run.sample(6, label=label).numpy())[..., 0] for label in range(3)]).astype(int)
    preview = np.stack([by_class[label, label::3] for label in range(3)])
    assert np.abs(tiles("run/samples.png") - preview).max() <= 1

    run_sample("run --num 6 --out grid.png")
    grid, labels = tiles("grid.png"), run.get_labels(range(6))
    assert grid.shape[:2] == (3, 4) and not grid[1:, 1:].any()
    for label, count in enumerate([4, 1, 1]):
        assert np.abs(grid[label, :count] - by_class[label, labels == label]).max() <= 1


def test_the_plot_of_the_loss_shows_each_time_bin(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    records = [{"step": 1, "loss": 9}, {"step": 2, "loss": 2, "loss_by_time": [1, None, 3]}]
    save_loss_plot([*records, {"step": 3, "loss": None, "loss_by_time": [4, 5, 6]}], Path("loss.png"))
    mean, by_time = figures[0].axes
    assert list(mean.lines[0].get_ydata()) == [9, 2, None]
    assert [list(line.get_ydata()) for line in by_time.lines] == [[1, 4], [None, 5], [3, 6]]
