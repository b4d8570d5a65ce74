import multiprocessing
import random
from itertools import count

import numpy as np
import pytest
import torch
import torch.distributed as dist
import webdataset
from PIL import Image
from torch.utils.data import IterableDataset, get_worker_info

from diffperf.data.dataset import UnreadableDataError, summarize_dataset
from diffperf.data.held_out import split_held_out
from diffperf.data.user import wrap_user_dataset
from tests.data.files import encode_flat_png, get_grey_levels, read_batches, write_tar


class Generated(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return iter(self.generate())


def open_stream(generate, **flags):
    return wrap_user_dataset(Generated(generate), "own:data", **flags)


def read_values(dataset, batch_count, **options):
    return [batch.x0.flatten().tolist() for batch in read_batches(dataset, batch_count, **options)]


def generate_shuffled():
    return [[float(index)] for index in random.sample(range(10), 10)]


def test_each_epoch_is_complete_and_any_rank_resumes_at_any_step():
    dataset, state = open_stream(generate_shuffled), random.getstate()
    steps = np.array(read_values(dataset, 15, batch_size=4))
    epochs = steps.reshape(6, 10)
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == 6
    for rank, first in [(0, 1), (1, 5), (1, 11)]:
        resumed = read_values(dataset, 4, batch_size=4, first=first, rank=rank, ranks=2)
        assert resumed == steps[first : first + 4, 2 * rank : 2 * rank + 2].tolist()
    assert summarize_dataset(dataset).count == 0 and random.getstate() == state
    assert read_values(dataset, 1, batch_size=4, first=5 * 10**12)  # Whole epochs are skipped without reading them.


def test_an_infinite_stream_of_random_samples_repeats_by_its_seed():
    dataset = open_stream(lambda: (torch.randn(2) + np.random.rand() for _ in count()))
    steps = read_values(dataset, 3, batch_size=2)
    assert read_values(dataset, 1, batch_size=2, first=2) == steps[2:]
    assert read_values(dataset, 1, batch_size=2, seed=1) != steps[:1]


def test_several_workers_need_a_stream_that_splits_itself():
    dataset = open_stream(lambda: torch.arange(12.0)[get_worker_info().id :: get_worker_info().num_workers, None])
    steps = read_values(dataset, 6, batch_size=2, workers=2)
    assert sorted(np.ravel(steps)) == list(range(12))
    assert read_values(dataset, 3, batch_size=2, workers=2, first=3) == steps[3:]
    with pytest.raises(ValueError, match=r"same samples from own:data.*--workers 1"):
        read_values(open_stream(lambda: torch.arange(12.0)[:, None]), 1, batch_size=2, workers=2)


def read_on_rank(rank, store_path, results):
    sources = [lambda: torch.arange(8.0)[:, None], lambda: torch.arange(8.0)[rank::2, None]]
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 2), rank=rank, world_size=2)
    results.put([read_values(open_stream(source), 2, batch_size=4, rank=rank, ranks=2) for source in sources])
    dist.destroy_process_group()


def test_ranks_cover_a_stream_once_whether_or_not_it_splits_itself(tmp_path):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=read_on_rank, args=(rank, str(tmp_path / "store"), results)) for rank in range(2)]
    for process in ranks:
        process.start()
    values = np.array([results.get(timeout=60) for _ in ranks])
    for process in ranks:
        process.join()
    assert sorted(values[:, 0].ravel()) == sorted(values[:, 1].ravel()) == list(range(8))


@pytest.mark.parametrize("kind", ["map", "iterable", "undecoded"])
def test_hugging_face_images_and_labels(kind):
    datasets = pytest.importorskip("datasets")
    image_feature = datasets.Image(decode=kind != "undecoded")
    features = datasets.Features(img=image_feature, label=datasets.ClassLabel(num_classes=3), id=datasets.Value("int8"))
    images = [{"bytes": encode_flat_png(level, 4 + level, 6), "path": None} for level in range(6)]
    source = datasets.Dataset.from_dict({"img": images, "label": [0, 1, 2] * 2, "id": range(6)}, features)
    source = source if kind == "map" else source.to_iterable_dataset(num_shards=2).shuffle(seed=0)
    with pytest.raises(ValueError, match="add --resolution"):
        wrap_user_dataset(source, "own:data")
    dataset = wrap_user_dataset(source, "own:data", resolution=(4,))
    assert (dataset.shape, dataset.images, dataset.classes) == ((1, 4, 4), True, 3)
    first, second = read_batches(dataset, 2, batch_size=6)
    assert sorted(get_grey_levels(first)) == list(range(6)) and get_grey_levels(first) != get_grey_levels(second)
    assert first.labels.tolist() == [level % 3 for level in get_grey_levels(first)]


def test_a_webdataset_pipeline_is_a_stream(tmp_path):
    path = write_tar(
        tmp_path / "0.tar", {"a.png": encode_flat_png(3), "a.cls": b"1", "b.png": encode_flat_png(9), "b.cls": b"0"}
    )
    source = webdataset.WebDataset(path, shardshuffle=False)
    for pipeline in (source, source.decode("pil").to_tuple("png", "cls")):
        (batch,) = read_batches(wrap_user_dataset(pipeline, "own:data"), 1, batch_size=2)
        assert (get_grey_levels(batch), batch.labels.tolist()) == ([3, 9], [1, 0])


@pytest.mark.parametrize(
    ("make_item", "message"),
    [
        (lambda: {}["key"], "^cannot read own:data: KeyError: 'key'$"),
        (lambda: (Image.new("L", (3, 3)), 0), r"^sample 4 of own:data has the shape \(1, 3, 3\)"),
        (lambda: (b"junk", 0), "^cannot read sample 4 of own:data: it is damaged"),
        (lambda: (Image.new("L", (2, 2)), 5), "label 5, but the run has 2 classes.*num_classes"),
    ],
)
def test_a_later_error_has_a_plain_message_and_comes_with_its_batch(make_item, message, monkeypatch):
    monkeypatch.setattr("diffperf.data.streams._MAX_HEAD_SAMPLES", 2)
    dataset = open_stream(lambda: (make_item() if index == 4 else (Image.new("L", (2, 2)), 1) for index in range(6)))
    assert len(read_batches(dataset, 2, batch_size=2)) == 2
    with pytest.raises(UnreadableDataError, match=message):
        read_batches(dataset, 3, batch_size=2)


def test_a_stream_that_cannot_restart_or_be_held_out_is_reported():
    iterator = iter(torch.ones(3, 2))
    dataset = open_stream(lambda: iterator)
    with pytest.raises(UnreadableDataError, match="iterable more than once"):
        read_batches(dataset, 2, batch_size=2)
    with pytest.raises(ValueError, match="--held-out 1 needs data with an index"):
        split_held_out(dataset, 1)
