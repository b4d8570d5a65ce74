"""Writing the files that the tests read."""

import io
import tarfile
import zipfile
from itertools import islice

import numpy as np
import torch
from PIL import Image

from diffperf.data.batches import open_batches
from diffperf.data.sources import open_dataset


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def encode_flat_png(value, height=4, width=6):
    """A grey PNG whose value tells which file it is."""
    return encode_image(np.full((height, width), value, np.uint8))


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write_directory(location, files):
    for name, content in files.items():
        path = location / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return str(location / "data")


def write_zip(location, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(location / "data.zip", "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return str(location / "data.zip")


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return str(path)


def read_batches(dataset, count, **options):
    with open_batches(dataset, **{"seed": 0, "first": 0, "device": torch.device("cpu"), **options}) as stream:
        return list(islice(stream, count))


def get_grey_levels(batch):
    """Identify the images of a batch that `encode_flat_png` has written."""
    return ((batch.x0[:, 0, 0, 0] + 1) * 127.5).round().int().tolist()


def read_all(dataset):
    return dataset.read(np.arange(len(dataset)))


def read_values_and_labels(source):
    dataset = open_dataset(source)
    return read_all(dataset)[:, 0, 0, 0].tolist(), None if dataset.labels is None else dataset.labels.tolist()
