"""The plot of quality against the cost of sampling."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from diffperf.evaluation.metrics import METRICS
from diffperf.evaluation.results import Result


def add_legend(figure: Figure, lines: Sequence[Artist], names: Sequence[str]) -> None:
    """Name the lines below the figure."""
    # The names are set afterwards, as plain text: matplotlib gives a meaning to dollars and to a first underscore.
    legend = figure.legend(lines, ["run"] * len(names), loc="outside lower center", frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def plot_quality(runs: dict[Path, list[Result]]) -> Figure:
    """Draw comparable results: a line for each run and set of sampling options, against steps and against NFE."""
    lines = _group_results(runs)
    results = [result for line in lines.values() for result in line]
    figure = Figure(figsize=(9, 4 + 0.2 * len(lines)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, cost in zip(panels, ("sampling_steps", "network_calls"), strict=True):
        for line in lines.values():
            axes.plot([result[cost] for result in line], [result["distance"] for result in line], marker="o")
        axes.set(xscale="log", xlabel=cost.replace("_", " "))
        ticks = sorted({result[cost] for result in results})
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3, which="both")
    panels[0].set_ylabel(f"{METRICS[results[0]['metric']].title} (lower is better)")
    if all(result["distance"] > 0 for result in results):
        panels[0].set_yscale("log")
        panels[0].yaxis.set_major_formatter("{x:g}")
        panels[0].yaxis.set(minor_locator=LogLocator(subs=(2, 3, 5)), minor_formatter="{x:g}")
    add_legend(figure, panels[0].lines, list(lines))
    title = "{features}: {samples} samples against {reference_samples} {reference}, seed {seed}"
    figure.suptitle(title.format_map(results[0]), parse_math=False)
    return figure


def _group_results(runs: dict[Path, list[Result]]) -> dict[str, list[Result]]:
    lines: dict[str, list[Result]] = defaultdict(list)
    for run, results in runs.items():
        for result in sorted(results, key=lambda result: result["sampling_steps"]):
            options = [(name, value) for name, value in result["sampling"].items() if value is not None]
            # Only the options that tell this run's lines apart.
            distinguishing = [f"{k} {v}" for k, v in options if any(other["sampling"].get(k) != v for other in results)]
            lines[", ".join([f"{run} at step {result['step']}", *distinguishing])].append(result)
    return lines
