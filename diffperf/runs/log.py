"""A run's metrics.jsonl. Lines that the trainer did not write are ignored and preserved."""

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Curve = list[tuple[int, float]]  # Steps and their values, in order.


def append_record(path: Path, record: Record) -> None:
    with path.open("a") as file:
        file.write(json.dumps(record, allow_nan=False) + "\n")


def read_records(path: Path) -> list[Record]:
    return [record for line in _read_lines(path) if (record := _parse_record(line))]


def extract_curve(records: list[Record], field: str) -> Curve:
    return [(record["step"], record[field]) for record in records if record.get(field) is not None]


def truncate_log(path: Path, step: int) -> None:
    """Drop the records after `step`, which will be trained again, and one that a crash truncated."""
    lines = _read_lines(path)
    kept = [line if line.endswith(b"\n") else line + b"\n" for line in lines if _should_keep_line(line, step)]
    common_line_count = next(
        (index for index, (old, new) in enumerate(zip(lines, kept, strict=False)) if old != new), len(kept)
    )
    with path.open("ab") as file:  # In place, because the run's lock is on this file.
        file.truncate(sum(map(len, lines[:common_line_count])))
        file.writelines(kept[common_line_count:])


def _read_lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _should_keep_line(line: bytes, step: int) -> bool:
    if record := _parse_record(line):
        return record["step"] <= step
    return line.endswith(b"\n") or not line.startswith(b"{")


def _parse_record(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match record:
        case {"step": int(), "loss": float() | int() | None}:
            return record
    return None
