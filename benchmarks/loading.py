"""One epoch over image files or WebDataset shards, against a plain `DataLoader` with and without workers."""

import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.runner import OURS, Comparison, check_error
from diffperf.data.batches import open_batches
from diffperf.data.sources import open_dataset
from diffperf.data.workers import get_default_worker_count

_SHARD_COUNT = 8


def write_images(directory, count, size, suffix):
    """Write blurred noise with a little grain, which compresses roughly as photographs do. Return the paths."""
    generator = np.random.default_rng(0)
    paths = [Path(directory, f"{index:06d}.{suffix}") for index in range(count)]
    for path in paths:
        coarse = Image.fromarray(generator.integers(240, size=(size[1] // 8, size[0] // 8, 3), dtype=np.uint8))
        pixels = np.asarray(coarse.resize(size, Image.Resampling.BILINEAR))
        Image.fromarray(pixels + generator.integers(16, size=pixels.shape, dtype=np.uint8)).save(path, quality=90)
    return paths


def pack_shards(paths, shard_count):
    """Move the files into shards beside them, and return the shards' paths."""
    shards = [str(paths[0].parent / f"{number}.tar") for number in range(shard_count)]
    for number, shard in enumerate(shards):
        with webdataset.TarWriter(shard) as writer:
            for path in paths[number::shard_count]:
                writer.write({"__key__": path.stem, path.suffix[1:]: path.read_bytes()})
                path.unlink()
    return shards


def load_image(file, side):
    with Image.open(file) as image:
        left = (image.width - image.height) // 2
        square = image.crop((left, 0, left + image.height, image.height))
    return np.array(square.resize((side, side), Image.Resampling.LANCZOS))


class ImageDataset(Dataset):
    def __init__(self, paths, side):
        self.paths, self.side = paths, side

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return load_image(self.paths[index], self.side)


def build_comparison(device, tiny, *, count, size, suffix, side, first_epoch=True, sharded=False):
    """Our first epoch includes opening the data and starting workers. The baseline's workers are already running."""
    count, batch_size = (4, 2) if tiny else (count, 128)
    directory = tempfile.TemporaryDirectory()
    paths = write_images(directory.name, count, size, suffix)
    baseline = ImageDataset(paths, side)
    if sharded:
        samples = webdataset.WebDataset(pack_shards(paths, min(count, _SHARD_COUNT)), shardshuffle=False)
        baseline = samples.map(lambda sample: load_image(io.BytesIO(sample[suffix]), side))

    def read_epoch(dataset=None):
        dataset = open_dataset(directory.name, (side,)) if dataset is None else dataset
        with open_batches(
            dataset, batch_size=batch_size, seed=0, first=0, device=device, total=count // batch_size
        ) as stream:
            return torch.cat([batch.x0 for batch in stream])

    def read_baseline_epoch(loader):
        return torch.cat([batch.to(device).permute(0, 3, 1, 2) / 127.5 - 1 for batch in loader])

    def check_images(results):
        """Each image must come once, in any order."""
        expected, errors = results["eager"].flatten(1), {}
        for name, images in results.items():
            nearest = images.flatten(1)[torch.cdist(expected, images.flatten(1)).argmin(1)]
            errors[name] = [check_error(name, (nearest - expected).abs().max().item(), 1e-6)]
        return errors

    loaders = {"eager": DataLoader(baseline, batch_size)}
    if not tiny:
        workers = {"num_workers": get_default_worker_count(), "multiprocessing_context": "fork"}
        loaders["workers"] = DataLoader(baseline, batch_size, persistent_workers=True, **workers)
    ours = read_epoch if first_epoch else partial(read_epoch, open_dataset(directory.name, (side,)))
    calls = {name: partial(read_baseline_epoch, loader) for name, loader in loaders.items()}
    return Comparison({OURS: ours} | calls, check_images)
