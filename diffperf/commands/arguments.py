"""Parsing a command's arguments, and checking its output path before any work is done."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tyro

from diffperf.runtime.files import expand_path


def parse_arguments[T](flags_class: type[T], arguments: Sequence[str] | None, command: str) -> T:
    """Parse `arguments` into the dataclass `flags_class`, with `~` expanded in every `Path`."""

    def expand_paths(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(expand_paths, value))
        return expand_path(value) if isinstance(value, Path) else value

    flags: Any = tyro.cli(flags_class, args=arguments, prog=f"python -m diffperf.{command}")
    return replace(flags, **{name: expand_paths(value) for name, value in vars(flags).items()})


def check_output_file(out: Path, *, overwrite: bool) -> None:
    if out.is_dir():
        raise IsADirectoryError(f"{out} is a directory; choose another --out")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists; choose another --out, or add --overwrite")


def prepare_plot_file(out: Path, *, overwrite: bool) -> None:
    """Check that `out` has the suffix of an image format, and create its parent directory."""
    from matplotlib.backend_bases import FigureCanvasBase  # A slow import, which only plotting commands need.

    if out.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--out must have the suffix of an image format, such as .png, .pdf or .svg, got {out}")
    check_output_file(out, overwrite=overwrite)
    out.parent.mkdir(parents=True, exist_ok=True)
