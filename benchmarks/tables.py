"""Markdown tables of the cases' rows."""

from collections import defaultdict

from benchmarks.cases import CASES
from benchmarks.runner import OURS, compute_speedup, select_best_baseline

MIN_SPEEDUP = 0.95  # No op may fall below this ratio.
UNMEASURED = "Not measured yet."


def format_table(lines, aligned=False):
    """Each line maps a column's name to its cell. Columns that are empty are left out."""
    lines = list(lines)
    names = [name for name in dict.fromkeys(name for line in lines for name in line) if any(x.get(name) for x in lines)]
    rows = [names, ["---"] * len(names), *([line.get(name, "") for name in names] for line in lines)]
    widths = [max(map(len, column)) * aligned for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in rows) if lines else UNMEASURED


def format_speedup(factor):
    text = f"{factor:.2f}×" if factor < 10 else f"{factor:.0f}×"
    return f"**{text}**" if factor < 0.995 else text  # where we lose


def select_measured(rows, *families, headline=False):
    """The cases of these families, or of all but the sweep, that have a row."""
    chosen = (case for case in CASES if (case.family in families if families else case.family != "sweep"))
    return [(case, rows[case.id]) for case in chosen if case.id in rows and (case.headline or not headline)]


def format_machines(rows):
    return f"Measured on {'; '.join(dict.fromkeys(row['machine'] for row in rows))}."


def compute_roofline_fraction(row):
    return row["floor_seconds"] / row["seconds"][OURS] if "floor_seconds" in row else None


def format_speed_cells(case, row, avx2=None):
    ms, share = 1e3 * row["seconds"][OURS], compute_roofline_fraction(row)
    cells = {
        "case": case.title,
        "ms": f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}",
        "speed-up": format_speedup(compute_speedup(row)),
    }
    cells["on AVX2"] = format_speedup(compute_speedup(avx2[case.id])) if case.id in (avx2 or {}) else ""
    return cells | {"of the roofline": f"{share:.0%}" if share else ""}


def format_memory_cells(row):
    kinds = {"MiB saved": row.get("saved_bytes"), "MiB at the peak": row.get("peak_bytes")}
    return {name: f"{x[OURS] / 2**20:.0f} ({x['compiled'] / 2**20:.0f})" if x else "" for name, x in kinds.items()}


def format_error_cells(row):
    def cell(implementation):
        return ", ".join(f"{error:.0e}" for error in row["errors"][implementation])

    return {"our errors": cell(OURS), "plain PyTorch's": cell(select_best_baseline(row["seconds"]))}


def format_sweep(rows, avx2=None):
    """Each op's worst case, and how many of its cases fall below LEAST."""
    ratios, lines = defaultdict(list), []
    for case, row in sorted(select_measured(rows, "sweep"), key=lambda pair: compute_speedup(pair[1])):
        ratios[case.op].append((case, compute_speedup(row)))
    for op, found in ratios.items():
        on_avx2 = [compute_speedup(row) for case, row in select_measured(avx2 or {}, "sweep") if case.op == op]
        lines.append(
            {"worst case": found[0][0].title, "speed-up": format_speedup(found[0][1])}
            | {"worst on AVX2": format_speedup(min(on_avx2)) if on_avx2 else ""}
            | {f"cases below {MIN_SPEEDUP}×": f"{sum(each < MIN_SPEEDUP for _, each in found)} of {len(found)}"}
        )
    return format_table(lines)


def format_slowdowns(rows):
    losing = [
        f"{case.title} ({compute_speedup(row):.2f}×)"
        for case, row in select_measured(rows, "sweep")
        if compute_speedup(row) < MIN_SPEEDUP
    ]
    return f"Below {MIN_SPEEDUP}×: {'; '.join(losing)}." if losing else f"No case falls below {MIN_SPEEDUP}×."


def format_summary(rows):
    """What a run ends by printing."""
    lines = [
        format_speed_cells(case, row)
        | {"over": select_best_baseline(row["seconds"])}
        | (format_error_cells(row) if case.op else {})
        | format_memory_cells(row)
        for case, row in select_measured(rows)
    ]
    parts = [format_table(lines, aligned=True)] * bool(lines) + [format_sweep(rows), format_slowdowns(rows)] * bool(
        select_measured(rows, "sweep")
    )
    notes = (
        "Errors are of the result and of the gradient, against float64. Memory in brackets is the compiled baseline's."
    )
    return "\n\n".join([*parts, f"{notes}\n{format_machines(rows.values())}"])
