"""IDX files and CIFAR-10."""

import gzip
import io
import struct
import tarfile

import numpy as np
import pytest

from diffperf.data import limits
from diffperf.data.sources import open_dataset
from tests.data.files import encode_flat_png, make_noise, read_all, write_directory

IMAGES, LABELS = make_noise(5, 4, 6), np.array([3, 0, 2, 2, 1], np.uint8)
PHOTOS, CLASSES = make_noise(10, 3, 32, 32), np.arange(10)[::-1]
RECORDS = [bytes([label]) + photo.tobytes() for label, photo in zip(CLASSES, PHOTOS, strict=True)]
CIFAR = {f"cifar-10-batches-bin/data_batch_{n}.bin": b"".join(RECORDS[2 * n - 2 : 2 * n]) for n in (3, 1, 5, 2, 4)}
CIFAR |= {"cifar-10-batches-bin/test_batch.bin": RECORDS[4], "cifar-10-batches-bin/readme.html": b"text"}
FIRST = "cifar-10-batches-bin/data_batch_1.bin"


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_archive(location, files, name="cifar-10-binary.tar.gz"):
    with tarfile.open(location / name, "w" if name.endswith(".tar") else "w:gz") as archive:
        for member, content in files.items():
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return str(location / name)


def has_content(source, images, labels):
    dataset = open_dataset(source)
    assert dataset.labels.dtype == np.int64 and read_all(dataset).dtype == np.uint8
    return np.array_equal(read_all(dataset), images) and np.array_equal(dataset.labels, labels)


@pytest.mark.parametrize(("top", "dash", "gz"), [("", "-", ".gz"), ("", ".", ""), ("MNIST/raw/", "-", "")])
def test_an_idx_directory_means_its_training_split_and_a_file_finds_its_labels(top, dash, gz, tmp_path):
    arrays = {"train-images-idx3": IMAGES, "train-labels-idx1": LABELS}
    arrays |= {"t10k-images-idx3": IMAGES[3:], "t10k-labels-idx1": LABELS[3:]}
    pack = gzip.compress if gz else bytes
    files = {f"{top}{name}-ubyte{gz}".replace("-idx", f"{dash}idx"): pack(idx(arrays[name])) for name in arrays}
    directory = write_directory(tmp_path, files | {f"{top}train-images-idx3-ubyte.gz": gzip.compress(idx(IMAGES))})
    assert has_content(directory, IMAGES[:, None], LABELS)
    assert has_content(f"{directory}/{top}t10k-images{dash}idx3-ubyte{gz}", IMAGES[3:, None], LABELS[3:])


def test_idx_images_need_no_labels_and_no_special_name(tmp_path):
    dataset = open_dataset(write_directory(tmp_path, {"mine.idx": idx(IMAGES)}) + "/mine.idx")
    assert np.array_equal(read_all(dataset), IMAGES[:, None]) and dataset.labels is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images-idx3-ubyte": idx(IMAGES)[:-1]}, "shorter"),
        ({"images-idx3-ubyte": idx(IMAGES)[:10]}, "damaged"),
        ({"images-idx3-ubyte": idx(LABELS)}, "not an IDX file of images"),
        ({"images-idx3-ubyte": idx(IMAGES[:0])}, "may hold 1 to"),
        ({"images-idx3-ubyte": struct.pack(">4I", 0x803, 2**21 + 1, 32, 32)}, "2,147,483,648 bytes"),
        ({"images-idx3-ubyte.gz": gzip.compress(idx(IMAGES) + bytes(10**6))}, "longer"),
        ({"images-idx3-ubyte.gz": gzip.compress(idx(IMAGES))[:-4]}, "damaged"),
        ({"images-idx3-ubyte": idx(IMAGES), "labels-idx1-ubyte": idx(LABELS[1:])}, "5 images"),
        ({"a-train-images-idx3-ubyte": b"", "b-train-images-idx3-ubyte": b""}, "different sets"),
    ],
)
def test_bad_idx_files_are_named(files, message, tmp_path):
    with pytest.raises(ValueError, match=f"images-idx3-ubyte.*{message}"):
        open_dataset(write_directory(tmp_path, files))


def test_a_preview_beside_idx_files_are_not_the_data(tmp_path):
    files = {"images-idx3-ubyte": idx(IMAGES), "labels-idx1-ubyte": idx(LABELS), "preview.png": encode_flat_png(0)}
    with pytest.warns(UserWarning, match=r"preview\.png"):
        assert has_content(write_directory(tmp_path, files), IMAGES[:, None], LABELS)


@pytest.mark.parametrize("name", ["cifar-10-binary.tar.gz", "cifar-10-binary.tar"])
def test_the_cifar_archive_gives_the_training_batches_in_order(name, tmp_path):
    assert has_content(write_archive(tmp_path, CIFAR, name), PHOTOS, CLASSES)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_unpacked_cifar_is_the_same(store):
    assert has_content(store(CIFAR | {"cifar-10-batches-py/data_batch_1": b"pickle"}), PHOTOS, CLASSES)


def test_one_cifar_batch_can_be_named(tmp_path):
    assert has_content(
        write_directory(tmp_path, CIFAR) + "/cifar-10-batches-bin/test_batch.bin", PHOTOS[4:5], CLASSES[4:5]
    )


@pytest.mark.parametrize("pack", [write_archive, write_directory])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"cifar-10-batches-py/data_batch_1": b"pickle"}, "get cifar-10-binary.tar.gz"),
        (CIFAR | {FIRST: RECORDS[0][:-1]}, "data_batch_1.bin: it is damaged"),
        (CIFAR | {FIRST: b"\x0a" * 3073}, "the label 10"),
        (CIFAR | {f"copy/{FIRST}": RECORDS[0]}, "twice"),
    ],
)
def test_bad_cifar_is_reported(pack, files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        open_dataset(pack(tmp_path, files))


def test_missing_cifar_batches_are_reported(tmp_path):
    with pytest.warns(UserWarning, match=r"lacks data_batch_2\.bin"):
        assert has_content(write_archive(tmp_path, {FIRST: CIFAR[FIRST]}), PHOTOS[:2], CLASSES[:2])


@pytest.mark.parametrize("length", [0, 5000, -4])
def test_an_unfinished_download_is_named(length, tmp_path):
    write_archive(tmp_path, CIFAR)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"binary\.tar\.gz: it is damaged or incomplete"):
        open_dataset(str(path))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.heic": encode_flat_png(1)}, "neither CIFAR-10's batches nor the images of a WebDataset shard"),
        ({"a": b"", "b": b"", "c": b"", FIRST: RECORDS[0]}, "more than 3 files"),
        ({"large": bytes(50_001)}, "more than 50,000 bytes"),
        ({"long name" * 10_000: b""}, "more than 50,000 bytes"),
    ],
)
def test_other_tars_are_rejected(files, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "CIFAR_BYTES", 50_000)
    monkeypatch.setattr(limits, "CIFAR_MEMBERS", 3)
    with pytest.raises(ValueError, match=message):
        open_dataset(write_archive(tmp_path, files))
