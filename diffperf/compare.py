"""Compare runs by their scores and by the settings in which they differ: python -m diffperf.compare --help."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

from diffperf.commands.arguments import parse_arguments, prepare_plot_file
from diffperf.commands.messages import handle_user_errors
from diffperf.evaluation.plot import add_legend
from diffperf.evaluation.results import Result, read_results
from diffperf.runs.config import format_flag_value, get_relevant_flags
from diffperf.runs.log import Curve, extract_curve, read_records
from diffperf.runs.run_directory import RunDirectory
from diffperf.runtime.files import write_atomically

__all__: list[str] = []


@dataclass(frozen=True)
class _Flags:
    """Compare runs in a table and a chart. It computes nothing: scores come from --eval.every and diffperf.evaluate."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """The run directories."""
    out: Path | None = None
    """The chart. Defaults to comparison.png in the first run's directory."""
    overwrite: bool = False
    """Replace --out if it exists."""


class _RunHistory:
    """The settings, log and scores of one run."""

    def __init__(self, path: Path) -> None:
        config, data = RunDirectory(path).read_config()
        self.path, self.flags, self.records = path, get_relevant_flags(config), read_records(RunDirectory(path).metrics)
        self.steps = np.array([0, *(record["step"] for record in self.records)])
        speeds = [record.get("images_per_second") or np.inf for record in self.records]
        self._seconds = np.cumsum([0, *(np.diff(self.steps) * config.batch_size / speeds)])

        logged = [record["evaluation"] | {"step": record["step"]} for record in self.records if "evaluation" in record]
        scores: dict[str, dict[int, float]] = defaultdict(dict)
        for result in [*logged, *read_results(path)]:
            scores[_format_score_name(result, data.fingerprint)][result["step"]] = result["distance"]
        self.scores = {name: sorted(points.items()) for name, points in scores.items()}

    def compute_minutes(self, steps: Sequence[int]) -> np.ndarray:
        """Return the training time up to each of `steps`, without evaluations and checkpoints."""
        return np.interp(steps, self.steps, self._seconds) / 60

    def format_last_value(self, points: Curve) -> str:
        if not points:
            return "-"
        step, value = points[-1]
        return f"{value:.4g}" + ("" if step == self.steps[-1] else f" (step {step:,})")


def _format_score_name(result: Result, fingerprint: str) -> str:
    """Return a name that is equal only for comparable scores."""
    metric = result.get("metric", "frechet").replace("frechet", "distance")
    options = [f"{name} {value}" for name, value in result.get("sampling", {}).items() if value is not None]
    parts = [
        f"{metric} of {result['features']} in {result['sampling_steps']} steps",
        f"{result['samples']} samples against {result['reference_samples']}",
        f"seed {result['seed']}",
        *(option for option in options if option != "guidance 1.0"),
        f"reference {result.get('reference_key', fingerprint)[:8]}",
    ]
    return ", ".join(parts)


def _format_table(runs: list[_RunHistory], scores: list[str]) -> str:
    def get_sort_key(run: _RunHistory) -> float:
        return run.scores[scores[0]][-1][1] if scores and scores[0] in run.scores else math.inf

    flags = dict.fromkeys(flag for run in runs for flag in run.flags if flag not in ("steps", "minutes"))
    differing = [flag for flag in flags if len({run.flags[flag] for run in runs if flag in run.flags}) > 1]
    numbered = [f"score {number}" for number in range(1, len(scores) + 1)]
    rows = [["run", "steps", "minutes", *numbered, "held-out loss", "loss", *differing]]
    for run in sorted(runs, key=get_sort_key):
        row = [str(run.path), f"{run.steps[-1]:,}", f"{run.compute_minutes([run.steps[-1]])[0]:.1f}"]
        row += [run.format_last_value(run.scores.get(name, [])) for name in scores]
        row += [run.format_last_value(extract_curve(run.records, loss)) for loss in ("held_out_loss", "loss")]
        row += [format_flag_value(run.flags.get(flag, "-")) for flag in differing]
        rows.append([cell if cell.isprintable() else repr(cell) for cell in row])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    notes = [f"{label}: {name}" for label, name in zip(numbered, scores, strict=True)]
    advice = "Lower is better." if scores else "There are no scores: run diffperf.evaluate, or train with --eval.every."
    return "\n".join([*lines, "", *notes, f"{advice} Losses can rank runs the other way."])


def _plot_runs(runs: list[_RunHistory], scores: list[str]) -> Figure:
    panels = {name: [run.scores.get(name, []) for run in runs] for name in scores[:3]}
    loss = "held_out_loss" if all(extract_curve(run.records, "held_out_loss") for run in runs) else "loss"
    panels[loss.replace("held_out_", "held-out ")] = [extract_curve(run.records, loss) for run in runs]
    figure = Figure(figsize=(1 + 4 * len(panels), 4 + 0.2 * len(runs)), layout="constrained")
    for axes, (name, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for run, points in zip(runs, curves, strict=True):
            axes.plot(run.compute_minutes([step for step, _ in points]), [value for _, value in points], marker=".")
        axes.set_xlabel("minutes of training")
        axes.set_title(name.replace(", ", ",\n", 1), fontsize="small", parse_math=False)
        axes.grid(alpha=0.3)
    add_legend(figure, axes.lines, [str(run.path) for run in runs])
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_user_errors():
        flags = parse_arguments(_Flags, arguments, "compare")
        if not flags.runs:
            raise ValueError("name the run directories to compare")
        if flags.out is not None:
            prepare_plot_file(flags.out, overwrite=flags.overwrite)
        runs = [_RunHistory(path) for path in dict.fromkeys(flags.runs)]
        # The scores that most runs have come first.
        scores = [name for name, _ in Counter(name for run in runs for name in run.scores).most_common()]
        print(_format_table(runs, scores))
        out = flags.out or flags.runs[0] / "comparison.png"
        with write_atomically(out, overwrite=flags.overwrite or not flags.out) as partial:
            _plot_runs(runs, scores).savefig(partial, dpi=120)
        print(f"wrote {out}")


if __name__ == "__main__":
    main()
