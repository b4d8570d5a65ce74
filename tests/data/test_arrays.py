import hashlib
import os

import numpy as np
import pytest
import torch

from diffperf.data.batches import convert_to_float_images, open_batches
from diffperf.data.dataset import summarize_dataset
from diffperf.data.sources import open_dataset
from tests.data.files import encode_npy, make_noise, read_all

CPU = torch.device("cpu")


def save_array(tmp_path, array):
    np.save(tmp_path / "images.npy", array)
    return str(tmp_path / "images.npy")


def test_the_digits_fill_the_range():
    digits = read_all(open_dataset("digits"))
    assert (digits.shape, digits.min(), digits.max()) == ((1797, 1, 8, 8), -1, 1)


@pytest.mark.parametrize(("dtype", "ends"), [("u1", [0, 255]), ("f2", [-1, 1]), (">f8", [-1, 1])])
def test_batches_are_float32_channels_last_in_range(dtype, ends, tmp_path):
    images = np.asfortranarray(np.resize(np.array(ends, dtype), (4, 3, 6, 8)))
    with open_batches(open_dataset(save_array(tmp_path, images)), batch_size=4, seed=0, first=0, device=CPU) as stream:
        batch = next(stream).x0
    assert batch.dtype == torch.float32 and batch.is_contiguous(memory_format=torch.channels_last)
    assert batch[0, 0, 0, :2].tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((8, 8, 3), np.uint8), r"one \(H, W, C\) image.*--data-axes hwc"),
        (np.zeros((4, 1, 8, 8), complex), "real numbers"),
        (np.zeros((4, 64), np.uint8), "must hold images"),
        (np.zeros((0, 1, 8, 8), np.uint8), "must hold images"),
        (np.zeros((4, 1, 8, 8), np.int64), "int64.*--data-range"),
        (np.array([0, 0, np.nan]).reshape(3, 1, 1, 1), "sample 2"),
        (np.array([{"pickled": True}]), "as a .npy array of numbers"),
    ],
)
def test_bad_arrays_are_reported(array, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_dataset(save_array(tmp_path, array))


@pytest.mark.parametrize("length", [0, 20, 200])
def test_a_truncated_file_is_named(length, tmp_path):
    path = save_array(tmp_path, np.zeros((4, 1, 8, 8)))
    with open(path, "r+b") as file:
        file.truncate(length)
    with pytest.raises(ValueError, match=r"images\.npy"):
        open_dataset(path)


def test_a_damaged_header_is_named(tmp_path):
    (tmp_path / "images.npy").write_bytes(encode_npy(make_noise(2, 5, 5)).replace(b"}", b"(", 1))
    with pytest.raises(ValueError, match=r"images\.npy"):
        open_dataset(str(tmp_path / "images.npy"))


def test_the_digits_keep_the_fingerprint_of_released_runs_and_have_labels():
    summary = summarize_dataset(open_dataset("digits"))
    assert summary.fingerprint == "d7d04b86efaf5dda99139aa15af40f3b0b149492a26aa9602e320167dec277d2"
    assert summary.classes == 10 and summary.labels_fingerprint


@pytest.mark.parametrize("dtype", ["u1", "f2", ">f8"])
def test_an_array_keeps_the_fingerprint_of_released_runs(dtype, tmp_path):
    images = np.asfortranarray((make_noise(800, 2, 5, 6) / (1 if dtype == "u1" else 255)).astype(dtype))
    summary = summarize_dataset(open_dataset(save_array(tmp_path, images), data_range=() if dtype == "u1" else (0, 1)))
    assert summary.fingerprint == hashlib.sha256(images[::3].tobytes()).hexdigest()
    assert (summary.count, summary.shape, summary.classes, summary.labels_fingerprint) == (800, (2, 5, 6), 0, "")


def test_an_array_is_known_by_its_content_whatever_its_name(tmp_path):
    os.rename(save_array(tmp_path, make_noise(2, 5, 6)), tmp_path / "images.bin")
    assert np.array_equal(read_all(open_dataset(str(tmp_path / "images.bin"))), make_noise(2, 1, 5, 6))


def test_an_array_larger_than_memory_is_mapped(tmp_path):
    images = np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (2**26, 3, 32, 32))
    images[-1] = 7
    assert open_dataset(str(tmp_path / "sparse.npy")).read(np.array([2**26 - 1, 0])).mean() == 3.5
    (tmp_path / "sparse.npy").unlink()


def test_bytes_and_floats_are_resized_alike(tmp_path):
    images = make_noise(3, 2, 12, 20) // 2 + 64  # Bytes would be clipped between the two passes.
    from_bytes = read_all(open_dataset(save_array(tmp_path, images), (6,)))
    floats = open_dataset(save_array(tmp_path, convert_to_float_images(images)), (6,))
    assert floats.shape == (2, 6, 6)
    assert (
        np.abs(convert_to_float_images(from_bytes) - read_all(floats)).max() < 1.5 / 127.5
    )  # Two passes, each rounded.
    assert np.array_equal(read_all(open_dataset(save_array(tmp_path, images), (12,))), images[..., 4:16])


def test_resized_digits_keep_their_range_and_labels():
    small, large = open_dataset("digits"), open_dataset("digits", (16, 12))
    images = large.read(np.arange(20))
    assert (images.shape, images.min(), images.max()) == ((20, 1, 16, 12), -1, 1)
    assert np.array_equal(small.labels, large.labels) and small.fingerprint() != large.fingerprint()


@pytest.mark.parametrize("resolution", [(0,), (8, -1), (8, 8, 8), (8193,)])
def test_a_bad_resolution_is_rejected(resolution):
    with pytest.raises(ValueError, match="--resolution"):
        open_dataset("digits", resolution)


def test_what_is_no_source_is_reported(tmp_path):
    (tmp_path / "notes.txt").write_text("no images")
    os.mkfifo(tmp_path / "pipe")
    for name, message in ("notes.txt", "a directory, a zip"), ("pipe", "regular file"), ("", "holds no images"):
        with pytest.raises(ValueError, match=message):
            open_dataset(str(tmp_path / name))
    for source in "", str(tmp_path / "absent"):
        with pytest.raises(FileNotFoundError):
            open_dataset(source)
