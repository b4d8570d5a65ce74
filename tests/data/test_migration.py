"""Runs of version 1 keep reading what they began on. The expected values are what release 0.2 reads for them."""

import struct

import numpy as np
import pytest

from diffperf.data.sources import open_dataset
from tests.data.files import encode_flat_png, encode_image, make_noise, read_all, write_directory

IMAGES = make_noise(4, 3, 6, 6)


def test_arrays_keep_their_axes_and_unclipped_values(tmp_path):
    for stored, expected in [
        (IMAGES / 50, IMAGES / 50),
        (IMAGES.transpose(0, 2, 3, 1) // 64, IMAGES // 64),
        (IMAGES[:3, 0], IMAGES[:3, :1]),
    ]:
        np.save(tmp_path / "data.npy", stored)
        dataset = open_dataset(str(tmp_path / "data.npy"), version=1)
        assert dataset.images and np.array_equal(read_all(dataset), expected.astype(dataset.dtype))
        assert (dataset.dtype == np.uint8) == (stored.dtype == np.uint8)


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ({"x_test": IMAGES, "y_test": [3, 2, 1, 0]}, [3, 2, 1, 0]),
        ({"images": IMAGES, "split": [0, 0, 1, 1], "ytrain": [3, 2, 1, 0]}, None),
        ({"pretrain": IMAGES, "other": IMAGES[:2], "pretrain_labels": [1] * 4, "labels": [2] * 4}, [1] * 4),
    ],
)
def test_a_npz_keeps_its_arrays(content, labels, tmp_path):
    np.savez(tmp_path / "data.npz", **content)
    dataset = open_dataset(str(tmp_path / "data.npz"), version=1)
    assert np.array_equal(read_all(dataset), IMAGES) and np.array_equal(dataset.labels, labels)


def test_a_directory_of_idx_files_keeps_its_file(tmp_path):
    content = b"\0\0\x08\x03" + struct.pack(">3I", 4, 6, 6) + IMAGES[:, 0].tobytes()
    source = write_directory(tmp_path, {"t10k-images-idx3-ubyte": content})
    assert np.array_equal(read_all(open_dataset(source, version=1)), IMAGES[:, :1])


def test_image_files_keep_every_split_and_their_dark_16_bit_values(store):
    source = store({"train/a.png": encode_image(np.full((4, 6), 1023, np.uint16)), "test/b.png": encode_flat_png(9)})
    with pytest.warns(UserWarning, match=r"still reads test/b\.png"):
        assert read_all(open_dataset(source, version=1))[:, 0, 0, 0].tolist() == [9, 3]
    assert read_all(open_dataset(source, version=1, data_split="train"))[:, 0, 0, 0].tolist() == [3]
