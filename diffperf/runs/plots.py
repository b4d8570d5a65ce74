"""Grids of samples and the plot of the loss."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from diffperf.runs.log import Record, extract_curve

_MIN_TILE_SIDE = 64  # Pixels. Tiny images are enlarged, or a viewer would blur them.


def to_pixels(samples: np.ndarray) -> np.ndarray:
    """Turn (N, C, H, W) in [-1, 1] into uint8 (N, H, W, C), of the first three channels, or of the first if fewer."""
    shown = samples[:, : 3 if samples.shape[1] >= 3 else 1]
    return np.rint((np.nan_to_num(shown).clip(-1, 1) + 1) * 127.5).astype(np.uint8).transpose(0, 2, 3, 1)


def to_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def save_grid(pixels: np.ndarray, path: Path, labels: np.ndarray | None = None) -> None:
    """Give each class a row. With one class, or one sample of each, the grid is square."""
    count, height, width, channels = pixels.shape
    if labels is not None and 1 < len(np.unique(labels)) < count:
        rows = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    else:
        columns = math.ceil(math.sqrt(count))
        rows = np.split(np.arange(count), range(columns, count, columns))
    grid = np.zeros((len(rows), height + 1, max(map(len, rows)), width + 1, channels), np.uint8)
    for grid_row, row in zip(grid, rows, strict=True):
        grid_row[:height, : len(row), :width] = pixels[row].swapaxes(0, 1)
    image = to_image(grid.reshape(len(rows) * (height + 1), -1, channels)[:-1, :-1])
    zoom = max(1, _MIN_TILE_SIDE // max(height, width))
    image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST).save(path)


def save_loss_plot(records: list[Record], path: Path) -> None:
    """Plot the mean loss, the loss in each time bin, and any held-out losses and scores."""
    from matplotlib import colormaps  # A slow import, which sampling does not need.
    from matplotlib.figure import Figure

    scores = [(record["step"], record["evaluation"]["distance"]) for record in records if "evaluation" in record]
    curves = {"held-out loss": extract_curve(records, "held_out_loss"), "distance": scores}
    curves = {name: points for name, points in curves.items() if points}
    figure = Figure(figsize=(10, 7 if curves else 3.5))
    layout = {"left": 0.08, "right": 0.89, "bottom": 0.08 if curves else 0.15, "top": 0.95, "wspace": 0.25}
    grid = figure.add_gridspec(1 + bool(curves), 2, **layout)  # type: ignore[arg-type]
    mean, by_time, *lower_axes = (figure.add_subplot(grid[cell]) for cell in range(2 + len(curves)))
    for axes, (name, points) in zip(lower_axes, curves.items(), strict=True):
        axes.plot(*zip(*points, strict=True), marker=".")
        axes.set(xlabel="step", ylabel=name)
    mean.plot([record["step"] for record in records], [record["loss"] for record in records], marker=".")
    mean.set(xlabel="step", ylabel="loss")
    binned = [(record["step"], record["loss_by_time"]) for record in records if record.get("loss_by_time")]
    steps, bins = [step for step, _ in binned], list(zip(*(losses for _, losses in binned), strict=False))
    names = {0: " (clean)", len(bins) - 1: " (noisy)"}
    for index, losses in enumerate(bins):
        color, label = colormaps["viridis"](index / len(bins)), f"{index + 1}{names.get(index, '')}"
        by_time.plot(steps, losses, marker=".", markersize=2, linewidth=1, color=color, label=label)
    by_time.set(xlabel="step", ylabel="loss in each time bin")
    if bins:
        by_time.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    figure.savefig(path, dpi=120)
