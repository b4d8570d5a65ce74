"""Writing samples as they are generated. Each writer opens its output before it asks for the first batch."""

import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from diffperf.commands.arguments import check_output_file
from diffperf.runs.plots import save_grid, to_image, to_pixels
from diffperf.runtime.files import PARTIAL_PREFIX, create_scratch_directory, name_path_in_errors, write_atomically


def check_output(out: Path, *, overwrite: bool) -> None:
    if out.suffix.lower() in (".npy", ".npz", ".png"):
        check_output_file(out, overwrite=overwrite)
    elif out.exists():
        if any(not path.name.startswith(PARTIAL_PREFIX) for path in out.iterdir()):
            raise FileExistsError(f"{out} is not empty; choose another --out")
    elif out.suffix[1:].isalpha():
        raise ValueError(f"--out must be FILE.npy, FILE.npz, GRID.png or a directory, not a {out.suffix} file")
    elif out.suffix[1:2].isalpha():
        warnings.warn(f"{out.suffix} is not a supported format, so {out} will be a directory of PNGs", stacklevel=2)


def write_samples(
    out: Path, batches: Iterable[np.ndarray], num: int, labels: np.ndarray | None, *, overwrite: bool = False
) -> None:
    """Write `num` samples in the format that the name `out` asks for."""
    suffix = out.suffix.lower()
    directory = out.parent if suffix in (".npy", ".npz", ".png") else out
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(f"cannot write --out {out}: {error.strerror}") from error
    if directory == out:
        _write_images(out, batches)
        return
    with write_atomically(out, overwrite=overwrite) as partial:
        if suffix == ".png":
            save_grid(np.concatenate([to_pixels(batch) for batch in batches]), partial, labels)
        elif suffix == ".npy":
            with partial.open("wb") as file:
                _write_array(file, batches, num)
        else:
            _write_for_adm(partial, batches, num, labels)


def _write_images(out: Path, batches: Iterable[np.ndarray]) -> None:
    """Write each image atomically, so that it remains if a later one fails."""
    with name_path_in_errors(out), create_scratch_directory(out) as scratch:
        # Each command creates its scratch directory first, so two cannot both find `out` empty.
        if any(path.name != scratch.name for path in out.iterdir()):
            raise FileExistsError(f"something else is writing to {out}; choose another --out")
        for index, pixels in enumerate(pixels for batch in batches for pixels in to_pixels(batch)):
            name = f"{index:06d}.png"
            with name_path_in_errors(out / name):
                to_image(pixels).save(scratch / name)
                (scratch / name).replace(out / name)


def _write_array(file: IO[bytes], batches: Iterable[np.ndarray], num: int) -> None:
    for index, batch in enumerate(batches):
        if index == 0:
            header = {"descr": batch.dtype.str, "fortran_order": False, "shape": (num, *batch.shape[1:])}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(batch.tobytes())


def _write_for_adm(path: Path, batches: Iterable[np.ndarray], num: int, labels: np.ndarray | None) -> None:
    """ADM's evaluator reads uint8 (N, H, W, 3) from arr_0. Its sampler puts the labels in arr_1."""
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as file:
            _write_array(file, _convert_to_rgb(batches), num)
        if labels is not None:
            with archive.open("arr_1.npy", "w", force_zip64=True) as file:
                np.save(file, labels)


def _convert_to_rgb(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for batch in batches:
        if batch.shape[1] not in (1, 3):
            raise ValueError(f"a .npz holds RGB images, but the samples have {batch.shape[1]} channels; write a .npy")
        yield to_pixels(batch).repeat(3 // batch.shape[1], axis=3)
