"""Rewrite the docs' tables and chart from benchmarks/results/: `python -m benchmarks.report`."""

import re
from collections import defaultdict
from statistics import mean

from benchmarks import tables
from benchmarks.records import ROOT, read_record
from benchmarks.runner import compute_speedup, select_best_baseline
from benchmarks.tables import format_speedup, format_table, select_measured

MARKED = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
KERNELS = ("losses", "norms", "convolutions", "sets", "attention")
ACCURACY = ("losses-grouped_mmd-512x3072", "losses-imm_loss-512x3072", "losses-td_loss-512x3072")
ACCURACY += ("convolutions-conv3x3-32x64x64x32", "sets-mmd_of_sets-4096x64-near")
# On an H100. The norm's is a share of the roofline, and the others are ratios.
GOALS = {
    "norms-group_norm_silu-256x128x32x32-fp16": 0.7,
    "steps-imm-56m": 1.5,
    "steps-imm-dit-b2": 1.25,
    "steps-meanflow-dit-b2": 1.5,
    "losses-imm_loss-512x3072": 2,
    "sets-mmd_of_sets-4096x64": 1.5,
    "sets-mmd_of_sets-4096x64-near": 1.5,
}
CONVERSIONS = {
    "source": "pretrained model",
    "untrained": "converted, before any training",
    "data": "converted, on the data",
    "teacher": "converted, with the teacher",
    "nothing": "IMM from scratch",
    "full": "full fine-tuning",
    "lora": "LoRA",
    "lora-bf16": "LoRA on a bfloat16 base",
}


def group_rows(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def format_headline():
    found = select_measured(read_record("cpu"), headline=True)
    lines = (
        {"forward and backward": c.title, "over the best plain PyTorch": format_speedup(compute_speedup(row))}
        for c, row in found
    )
    return f"{format_table(lines)}\n\n{tables.format_machines(row for _, row in found)}"


def format_cpu_speed(*families):
    avx2 = read_record("cpu-avx2")
    return format_table(
        tables.format_speed_cells(case, row, avx2) | tables.format_memory_cells(row)
        for case, row in select_measured(read_record("cpu"), *families)
    )


def format_accuracy():
    found = (
        (case, row) for case, row in select_measured(read_record("cpu")) if case.id in ACCURACY and "errors" in row
    )
    return format_table({"case": case.title} | tables.format_error_cells(row) for case, row in found)


def format_recipes():
    """At the end of each experiment: the mean over the seeds, and their range."""

    def format_row(name, implementation, rows):
        cells = {"experiment": name, "recipe": implementation, "seeds": str(len(rows))}
        cells["CPU seconds"] = f"{mean(row['seconds'] for row in rows):.0f}"
        for nfe in rows[0]["distances"]:
            found = [row["distances"][nfe] for row in rows]
            spread = f" ({min(found):.3g}–{max(found):.3g})" * (len(found) > 1)
            cells[_format_nfe(nfe)] = f"{mean(found):.3g}{spread}"
        return cells

    experiments = {
        name: group_rows(experiment["rows"], "mark")[1]
        for name, experiment in read_record("cpu-recipe").items()
        if name != "plain cost"
    }
    return format_table(
        format_row(name, *pair) for name, rows in experiments.items() for pair in group_rows(rows, "contender").items()
    )


def _format_nfe(count):
    return f"NFE {count}"


def plot_recipes():
    """Plain PyTorch does the released recipe's mathematics, so its curve is that one at its own cost of a step."""
    from matplotlib.figure import Figure

    results = read_record("cpu-recipe")
    rows = group_rows(results["Fashion-MNIST"]["rows"], "contender")
    curves = {
        "plain PyTorch, released recipe": (rows["released"], results["plain cost"]),
        "diffperf's kernels, released recipe": (rows["released"], 1),
        "diffperf's kernels, default recipe": (rows["default"], 1),
    }
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for axes, nfe in zip(figure.subplots(1, 3, sharey=True), "124", strict=True):
        for label, (found, cost) in curves.items():
            marks = group_rows(found, "mark").values()
            seconds = [cost * mean(row["seconds"] for row in mark) for mark in marks]
            axes.loglog(seconds, [mean(row["distances"][nfe] for row in mark) for mark in marks], "o-", label=label)
        axes.set(xlabel="CPU seconds", title=_format_nfe(nfe))
        for axis, ticks in ((axes.xaxis, (10, 30, 100, 300, 1000)), (axes.yaxis, (5, 10, 20, 50, 100))):
            low, high = axis.get_view_interval()
            axis.set_ticks([tick for tick in ticks if low <= tick <= high])
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("distance (lower is better)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def format_conversions(kind):
    rows = read_record("cpu-convert")[kind]
    nfe_values = sorted({count for row in rows.values() for count in row["distances"]}, key=int)

    def format_row(name):
        found, seconds = rows[name]["distances"], rows[name].get("seconds")
        cells = {_format_nfe(n): f"{found[n]:.{found[n] < 100:d}f}" if n in found else "" for n in nfe_values}
        return {"model": CONVERSIONS.get(name, name), "CPU seconds": str(seconds or "")} | cells

    return format_table(map(format_row, sorted(rows, key=[*CONVERSIONS, *rows].index)))


def format_conversion_memory():
    return format_table(
        {"training": CONVERSIONS[name], "parameters": f"{row['trained'] / 1e6:.1f}M"}
        | {"peak, MB": f"{row['peak_bytes'] / 1e6:,.0f}"}
        for name, row in read_record("cpu-convert")["memory"].items()
    )


def format_text_to_image_table():
    """Each cell lists the seeds."""
    columns = {"distance": ("distance", ".2f"), "DINOv2": ("dinov2", ".0f"), "prompt accuracy": ("accuracy", ".1%")}

    def format_cell(seeds, key, number_format):
        return ", ".join(format(seed[key], number_format) for seed in seeds if key in seed)

    return format_table(
        {"model": name} | {title: format_cell(seeds, *column) for title, column in columns.items()}
        for name, seeds in read_record("cpu-convert")["text-to-image"].items()
    )


def format_gaps():
    forms = {"imm": "two passes", "imm-tangent": "tangent"}
    return format_table(
        {"k": str(k)} | {f"{forms[row['objective']]}, {row['precision']}": f"{row['degrees']:.2g}°" for row in rows}
        for k, rows in group_rows(read_record("cpu-gaps")["gaps"], "k").items()
    )


def format_precisions():
    return format_table(
        {"objective": objective, "student": student}
        | {f"target {row['target_precision']}": f"{row['degrees']:.2g}°" for row in rows}
        | {"between batches": f"{rows[0]['degrees_between_batches']:.0f}°"}
        for objective, found in group_rows(read_record("gpu").get("precision", {}).get("rows", ()), "objective").items()
        for student, rows in group_rows(found, "precision").items()
    )


def format_gpu_stages():
    record = read_record("gpu")
    stages = [row | {"name": key.removeprefix("stage ")} for key, row in record.items() if key.startswith("stage ")]
    lines = (
        {"stages": ", ".join(row["name"] for row in rows), "outcome": outcome, "commit": commit}
        for commit, found in group_rows(stages, "commit").items()
        for outcome, rows in group_rows(found, "outcome").items()
    )
    return "\n\n".join([tables.format_machines(stages), format_table(lines)])


def format_goals(record):
    def format_row(case):
        read_from, shown = (
            (tables.compute_roofline_fraction, "{:.0%}") if case.family == "norms" else (compute_speedup, "{:.2f}×")
        )
        cells = {"case": case.title + ", share of the roofline" * (case.family == "norms")}
        cells |= {"goal": shown.format(GOALS[case.id]), "measured": "no"}
        if case.id in record:
            figure = read_from(record[case.id])
            cells["measured"] = f"{shown.format(figure)}, {'met' if figure >= GOALS[case.id] else 'missed'}"
            cells["commit"] = record[case.id]["commit"]
        return cells

    return format_table(format_row(case) for case in tables.CASES if case.id in GOALS)


def format_gpu_kernels(*families):
    return format_table(
        {
            "case": case.title,
            "in a CUDA graph": format_speedup(compute_speedup(row)),
            "eager": format_speedup(compute_speedup({"seconds": row["call_seconds"]})),
        }
        for case, row in select_measured(read_record("gpu"), *families)
    )


def format_gpu_steps(*families):
    return format_table(
        tables.format_speed_cells(case, row)
        | {"baseline ms": f"{1e3 * row['seconds'][select_best_baseline(row['seconds'])]:.3g}"}
        for case, row in select_measured(read_record("gpu"), *families)
    )


def format_gpu_recipes():
    return format_table(
        {"recipe": row["recipe"], "minutes": f"{row['minutes']:g}", "NFE": str(row["network_calls"])}
        | {"features": row["features"], "distance": f"{row['distance']:.3g}"}
        for row in read_record("gpu").get("recipes", {}).get("rows", ())
    )


def format_gpu_record():
    """Return a heading and a table for each part of the record that has been measured."""
    if "stage build" not in (record := read_record("gpu")):
        return "There is no record of this version, so the goals above are unmeasured."
    sections = {
        "Goals": format_goals(record),
        "Steps against plain PyTorch": format_gpu_steps("steps", "muon"),
        "The defaults against float32 without a CUDA graph": format_gpu_steps("defaults"),
        "Ops": format_gpu_kernels("losses", "norms", "sets", "attention"),
        "Recipes in equal time": format_gpu_recipes(),
    }
    measured_sections = (f"### {title}\n\n{table}" for title, table in sections.items() if table != tables.UNMEASURED)
    return "\n\n".join([format_gpu_stages(), *measured_sections])


# What a marker in any page is filled with.
SECTIONS = {
    "headline": format_headline,
    "cpu-machines": lambda: tables.format_machines(
        row for name in ("cpu", "cpu-avx2") for row in read_record(name).values() if "seconds" in row
    ),
    "cpu-steps": lambda: format_cpu_speed("steps", "patch"),
    "cpu-kernels": lambda: format_cpu_speed(*KERNELS),
    "cpu-accuracy": format_accuracy,
    "cpu-rest": lambda: format_cpu_speed("muon", "trainer", "loading"),
    "cpu-sweep": lambda: tables.format_sweep(read_record("cpu"), read_record("cpu-avx2")),
    "cpu-recipe": format_recipes,
    "cpu-gaps": format_gaps,
    "text-to-image": format_text_to_image_table,
    "convert-small": lambda: format_conversions("small"),
    "convert-cifar": lambda: format_conversions("cifar"),
    "convert-memory": format_conversion_memory,
    "gpu-record": format_gpu_record,
    "gpu-precision": format_precisions,
}


def list_pages():
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def fill_sections(page):
    return MARKED.sub(lambda match: f"{match[1]}{SECTIONS[match[2]]()}\n{match[3]}", page)


if __name__ == "__main__":
    for path in list_pages():
        path.write_text(fill_sections(path.read_text(encoding="utf-8")), encoding="utf-8")
    plot_recipes().savefig(ROOT / "docs" / "results" / "recipe.png", dpi=110)
