import gc
import math
import os
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from diffperf.data import tensor_cache
from diffperf.data.buckets import assign_buckets
from diffperf.data.dataset import UnreadableDataError, summarize_dataset
from diffperf.data.encoded import open_captioned_dataset
from diffperf.data.held_out import split_held_out
from tests.data.files import encode_flat_png, read_batches, write_directory

IMAGE_SIZES = [(20, 20)] * 12 + [(15, 30)] * 6 + [(31, 15)] * 4


class Encoder:
    """A latent's mean is its image's grey level, and an embedding is the number in its caption."""

    size_multiple = 4

    def __init__(self, identity="one", max_image_count=math.inf):
        self.identity, self.max_image_count, self.levels, self.prompts = identity, max_image_count, [], []

    def encode_images(self, images):
        assert images.shape[1] == 3 and not torch.is_grad_enabled()
        if len(self.levels) + len(images) > self.max_image_count:
            raise KeyboardInterrupt
        mean = (images[:, :2, ::4, ::4] + 1) * 127.5
        self.levels += mean[:, 0, 0, 0].round().int().tolist()
        return mean, torch.full_like(mean, 0.01)

    def encode_prompts(self, prompts):
        self.prompts += prompts
        numbers = torch.tensor([float(prompt.split()[-1]) for prompt in prompts])
        return {"text": numbers.bfloat16()[:, None].expand(-1, 3), "mask": numbers > 1}

    def encode_negative_prompt(self):
        return self.encode_prompts(["negative -1"])


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_cache, "_MEAN_CHUNK_ROWS", 4)
    monkeypatch.setattr(tensor_cache, "_MAX_CHUNK_ROWS", 4)
    files = {f"{level:02}.png": encode_flat_png(level, *size) for level, size in enumerate(IMAGE_SIZES)}
    return write_directory(
        tmp_path, files | {f"{level:02}.txt": b"class %d" % (level % 5) for level in range(len(files))}
    )


def get_levels(batch):
    return batch.x0.mean((1, 2, 3)).round().int().tolist()


def test_buckets_keep_the_area_and_rare_ratios_join_their_neighbours():
    image_sizes = np.array([(1000, 1000)] * 3 + [(600, 800)] * 4 + [(1080, 1920), (3000, 100)])
    buckets = assign_buckets(image_sizes, (512, 512), 64)
    expected = {(448, 576): [3, 4, 5, 6], (512, 512): [0, 1, 2], (704, 384): [8], (384, 704): [7]}
    assert {size: indices.tolist() for size, indices in buckets} == expected and buckets[0].size == (448, 576)
    merged = {size: indices.tolist() for size, indices in assign_buckets(image_sizes, (512, 512), 64, 3)}
    assert merged == {(448, 576): [3, 4, 5, 6, 7], (512, 512): [0, 1, 2, 8]}
    assert len(assign_buckets(image_sizes, (64, 64), 64, 100)) == 1
    with pytest.raises(ValueError, match="multiples of 64, got 500×512"):
        assign_buckets(image_sizes, (500, 512), 64)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_come_from_one_bucket_with_their_embeddings_and_equal_frequencies(device, source):
    dataset = open_captioned_dataset(source, Encoder(), (16,))
    assert dataset.bucket_shapes == [(2, 4, 4), (2, 3, 6), (2, 6, 3)] and summarize_dataset(dataset).count == 22
    assert dataset.negative_embeddings["text"].tolist() == [[-1, -1, -1]]
    steps = read_batches(dataset, 22, batch_size=2, device=torch.device(device))
    assert Counter(level for batch in steps for level in get_levels(batch)) == dict.fromkeys(range(22), 2)
    for batch in steps:
        assert batch.conditions["text"].dtype == torch.bfloat16 and batch.conditions["mask"].device.type == device
        assert batch.conditions["text"].tolist() == [[level % 5] * 3 for level in get_levels(batch)]
    make_noise = torch.cat([(batch.x0 - batch.x0.round()).flatten() for batch in steps]) / 0.01
    assert abs(make_noise.mean()) < 0.12 and abs(make_noise.std() - 1) < 0.08  # Four standard errors of 1,488 values.


def test_ranks_get_distinct_samples_of_one_bucket_and_resume_exactly(source):
    training, held_out = split_held_out(open_captioned_dataset(source, Encoder(), (16,)), 3)
    steps = read_batches(training, 30, batch_size=4, workers=0)
    (held,) = read_batches(held_out, 1, batch_size=3, total=1)
    assert all(len(set(get_levels(batch))) == 4 for batch in steps)
    assert sorted([*{level for batch in steps for level in get_levels(batch)}, *get_levels(held)]) == list(range(22))
    assert held.conditions["text"][:, 0].tolist() == [level % 5 for level in get_levels(held)]
    for rank in range(2):
        resumed = read_batches(training, 13, batch_size=4, first=17, rank=rank, ranks=2, workers=0)
        for part, whole in zip(resumed, steps[17:], strict=True):
            assert torch.equal(part.x0, whole.x0.chunk(2)[rank])


def test_an_interrupted_cache_is_completed_and_a_complete_one_calls_no_encoder(source):
    interrupted, resumed, idle = Encoder(max_image_count=10), Encoder(), Encoder()
    with pytest.raises(KeyboardInterrupt):
        open_captioned_dataset(source, interrupted, (16,))
    dataset = open_captioned_dataset(source, resumed, (16,))
    assert len(interrupted.levels) >= 7 and interrupted.levels + resumed.levels == list(range(22))
    assert len(resumed.prompts) == 6
    assert summarize_dataset(open_captioned_dataset(source, idle, (16,))) == summarize_dataset(dataset)
    assert not idle.levels and not idle.prompts
    reference = weakref.ref(resumed)
    del resumed
    gc.collect()
    assert reference() is None and dataset.read_embeddings([13, 1])["text"][:, 0].tolist() == [3, 1]


def test_the_key_covers_the_encoder_the_resolution_the_images_and_the_captions(source):
    fingerprints = [open_captioned_dataset(source, Encoder(), (16,)).fingerprint()]

    def reopen(identity="one", side=16):
        encoder = Encoder(identity)
        fingerprints.append(open_captioned_dataset(source, encoder, (side,)).fingerprint())
        return encoder.levels, encoder.prompts

    assert [len(encode_image) for encode_image in (*reopen("two"), *reopen(side=24))] == [22, 6, 22, 0]
    Path(source, "00.txt").write_text("class 9")
    levels, prompts = reopen()
    assert not levels and "class 9" in prompts
    Path(source, "21.png").write_bytes(encode_flat_png(99, 31, 15))
    levels, prompts = reopen()
    assert 99 in levels and len(levels) <= 4 and not prompts
    assert len(set(fingerprints)) == 5
    os.utime(Path(source, "03.png"), (0, 0))  # An edit may leave the size and the last bytes as they were.
    assert 3 in reopen()[0] and fingerprints[-1] == fingerprints[-2]


def test_concurrent_callers_encode_each_image_once(source, monkeypatch):
    monkeypatch.setattr(tensor_cache, "show_progress", lambda *_: nullcontext(lambda count: None))
    encoders = [Encoder(), Encoder()]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda encoder: open_captioned_dataset(source, encoder, (16,)), encoders)
    assert sorted(encoders[0].levels + encoders[1].levels) == list(range(22))
    assert np.array_equal(first.read(np.arange(12)), second.read(np.arange(12)))


def test_errors_name_the_caption_the_prompt_or_the_cache_file(source, cache_directory):
    encoder = Encoder()
    Path(source, "21.txt").unlink()
    with pytest.raises(ValueError, match=r"21\.png has no caption"):
        open_captioned_dataset(source, encoder, (16,))
    assert not encoder.levels
    Path(source, "21.txt").write_text("class nan")
    with pytest.raises(ValueError, match="embedding of 'class nan' holds NaN"):
        open_captioned_dataset(source, encoder, (16,))
    Path(source, "21.txt").write_text("class 1")
    for path in cache_directory.rglob("*.safetensors"):
        os.truncate(path, 20)
    with pytest.raises(UnreadableDataError, match=r"\.safetensors.*delete it"):
        open_captioned_dataset(source, encoder, (16,))
