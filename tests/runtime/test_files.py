"""Atomic writes under crashes, full disks and concurrent writers."""

import itertools
import json
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from diffperf.commands.sample_files import check_output, write_samples
from diffperf.data.latent_files import write_latents
from diffperf.evaluation.results import append_result
from diffperf.runs.run_directory import RunDirectory
from diffperf.runtime.files import write_atomically, write_directory_atomically

NOISE = np.random.default_rng(0).uniform(-1, 1, (2, 3, 64, 64)).astype(np.float32)


@contextmanager
def full_disk(byte_limit):
    """No file can grow beyond `byte_limit` bytes: the system writes a part, and then fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_writer_that_fails_leaves_no_mark_on_one_that_succeeds(tmp_path):
    path = tmp_path / "out"
    with write_atomically(path) as first:
        first.write_text("first")
        with pytest.raises(KeyError), write_atomically(path) as second:
            second.write_text("second")
            raise KeyError
    assert path.read_text() == "first" and os.listdir(tmp_path) == ["out"]


def test_many_writers_of_one_file_all_succeed(tmp_path):
    def write(number):
        with write_atomically(tmp_path / "out") as partial:
            partial.write_bytes(bytes([number]) * 1000)
        content = (tmp_path / "out").read_bytes()
        return len(content), len(set(content))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write, range(100))) == {(1000, 1)}
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("name", ["out.npy", "out.npz", "out.png", "out"])
def test_of_two_commands_with_one_out_the_later_is_rejected(name, tmp_path):
    def overtaken():
        yield NOISE
        if name == "out":
            with pytest.raises(FileExistsError, match="something else is writing"):
                write_samples(tmp_path / name, [-NOISE], 2, None)
        else:
            write_samples(tmp_path / name, [NOISE], 2, None)
        yield -NOISE

    if name == "out":
        write_samples(tmp_path / name, overtaken(), 4, None)
        assert len(os.listdir(tmp_path / name)) == 4
    else:
        with pytest.raises(FileExistsError, match="meanwhile"):
            write_samples(tmp_path / name, overtaken(), 4, None)
        write_samples(tmp_path / f"alone-{name}", [NOISE], 2, None)
        assert (tmp_path / name).stat().st_size == (tmp_path / f"alone-{name}").stat().st_size


@pytest.mark.slow
def test_what_crashes_leave_blocks_nothing_and_goes_with_the_next_write(tmp_path):
    crash = "import os, sys, diffperf.runtime.files as f\nwith f.write_atomically(f.Path(sys.argv[1])): os._exit(9)"
    for name in ("config.json", "other"):
        assert subprocess.run([sys.executable, "-c", crash, tmp_path / name], check=False).returncode == 9
        assert len(os.listdir(tmp_path)) == 1
    assert RunDirectory(tmp_path).is_unused
    check_output(tmp_path, overwrite=False)
    write_samples(tmp_path, [NOISE], 2, None)
    assert sorted(os.listdir(tmp_path)) == ["000000.png", "000001.png"]


def test_the_longest_name_can_be_written(tmp_path):
    with write_atomically(tmp_path / ("n" * 255)) as partial:
        partial.write_text("whole")
    assert os.listdir(tmp_path) == ["n" * 255]


@pytest.mark.parametrize("name", ["out.npy", "out.npz", "out.png"])
def test_a_full_disk_names_the_samples_file_and_keeps_the_old_one(name, tmp_path):
    (tmp_path / name).write_text("old")
    with pytest.raises(OSError, match=f"^cannot write {tmp_path / name}: "), full_disk(2000):
        write_samples(tmp_path / name, [NOISE], 2, None, overwrite=True)
    assert os.listdir(tmp_path) == [name] and (tmp_path / name).read_text() == "old"


def test_a_full_disk_leaves_only_complete_images(tmp_path):
    with pytest.raises(OSError, match=f"^cannot write {tmp_path}/000002.png: "), full_disk(2000):
        write_samples(tmp_path, [0 * NOISE, NOISE], 4, None)
    assert sorted(os.listdir(tmp_path)) == ["000000.png", "000001.png"]
    with Image.open(tmp_path / "000001.png") as image:
        assert (np.asarray(image) == 128).all()


def test_a_full_disk_names_the_latents(tmp_path):
    path = tmp_path / "latents.zip"
    with pytest.raises(OSError, match=f"^cannot write {path}: "), full_disk(2000), write_atomically(path) as partial:
        write_latents(partial, NOISE, None)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("library", ["torch", "safetensors"])
@pytest.mark.parametrize("is_directory", [False, True])
def test_full_disk_inside_library_names_path_and_cause(library, is_directory, tmp_path):
    path, save = tmp_path / "out", torch.save if library == "torch" else save_file
    writer = write_directory_atomically(path) if is_directory else write_atomically(path)
    with pytest.raises(OSError, match=f"^cannot write {path}: .*File too large"), full_disk(2000), writer as partial:
        save({"weight": torch.zeros(10_000)}, partial / "weights" if is_directory else partial)
    assert not os.listdir(tmp_path)


def test_unrelated_runtime_error_is_not_reported_as_write_error(tmp_path):
    with pytest.raises(RuntimeError, match="unrelated"), write_atomically(tmp_path / "out"):
        raise RuntimeError("unrelated")


@pytest.mark.parametrize(("rename_count", "expected"), [(1, "old"), (2, "old"), (3, "new")])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_directory_writer_killed_after_any_rename_loses_nothing(rename_count, expected, tmp_path):
    def write(name, text, **options):
        with write_directory_atomically(tmp_path / name, **options) as partial:
            (partial / "file").write_text(text)

    write("out", "old")
    if (pid := os.fork()) == 0:
        rename, calls = os.rename, itertools.count(1)
        os.rename = lambda *paths: rename(*paths) or (next(calls) == rename_count and os._exit(9))
        try:
            write("out", "new")
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 9
    write("other", "")
    assert sorted(os.listdir(tmp_path)) == ["other", "out"]
    with pytest.raises(OSError, match="not empty"):
        write("out", "refused", overwrite=False)
    assert (tmp_path / "out/file").read_text() == expected


def test_results_that_are_added_at_once_are_all_kept(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: append_result(tmp_path, {"distance": number}), range(12)))
    lines = (tmp_path / "evaluations.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["distance"] for line in lines) == list(range(12))


def test_a_full_disk_leaves_no_half_of_a_result(tmp_path):
    append_result(tmp_path, {"distance": 1})
    before = (tmp_path / "evaluations.jsonl").read_bytes()
    with pytest.raises(OSError, match=r"^cannot write .*evaluations\.jsonl: "), full_disk(len(before) + 5):
        append_result(tmp_path, {"distance": 2})
    assert (tmp_path / "evaluations.jsonl").read_bytes() == before
