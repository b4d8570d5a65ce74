import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset

from diffperf import train
from diffperf.data import order, shard_index
from diffperf.data.dataset import UnreadableDataError, summarize_dataset
from diffperf.data.held_out import split_held_out
from diffperf.data.sources import open_dataset
from tests.data.files import (
    encode_flat_png,
    encode_image,
    get_grey_levels,
    make_noise,
    read_all,
    read_batches,
    read_values_and_labels,
    write_tar,
)

SHARD_RANGES = [range(5), range(5, 6), range(6, 24)]


def make_samples(indices):
    members = ({f"{index:03}.png": encode_flat_png(index), f"{index:03}.cls": b"%d" % (index % 3)} for index in indices)
    return {name: content for sample in members for name, content in sample.items()}


@pytest.fixture
def shards(tmp_path):
    directory = tmp_path / "shards [v1]"
    directory.mkdir()
    for number, indices in enumerate(SHARD_RANGES):
        with webdataset.TarWriter(str(directory / f"{number:02}.tar")) as writer:
            for index in indices:
                writer.write(
                    {"__key__": f"{index:03}", "png": encode_flat_png(index), "cls": index % 3, "json": {"id": index}}
                )
        (directory / f"{number:02}.parquet").touch()
    return directory


@pytest.mark.parametrize(
    ("pattern", "count"), [("", 24), ("/{00..01}.tar", 6), ("/00.tar", 5), ("/../*/*.tar", 24), ("/../*/0[01].*", 6)]
)
def test_a_directory_a_pattern_and_one_shard_are_read(pattern, count, shards):
    expected = list(range(count))
    assert read_values_and_labels(f"{shards}{pattern}") == (expected, [index % 3 for index in expected])


def test_compressed_shards_and_the_tar_commands_layout_give_the_same_samples(tmp_path):
    members = make_samples(range(6))
    scattered = {f"./a b/{name.upper()}": members[name] for name in sorted(members, key=lambda name: name[::-1])}
    scattered |= {"./a b/._000.png": b"resource fork", "README.txt": b"notes"}
    expected = summarize_dataset(open_dataset(write_tar(tmp_path / "plain.tar", members)))
    assert expected.class_counts == (2, 2, 2)
    for name, files in {"gzip.tar.gz": members, "scattered.tar": scattered}.items():
        assert summarize_dataset(open_dataset(write_tar(tmp_path / name, files))) == expected


@pytest.mark.parametrize("template", ["{split}/0.tar", "cats-{split}-0000.tar"])
def test_only_the_training_split_is_read(template, tmp_path):
    for split, indices in {"train": [1, 2], "validation": [3]}.items():
        write_tar(tmp_path / template.format(split=split), make_samples(indices))
    assert read_values_and_labels(str(tmp_path))[0] == read_values_and_labels(f"{tmp_path}/**/*.tar")[0] == [1, 2]
    assert len(open_dataset(str(tmp_path), data_split="val")) == 1


def test_ranks_get_distinct_samples_and_any_step_resumes_on_any_number_of_them(shards, monkeypatch):
    monkeypatch.setattr(order, "_BLOCK_SIZE", 5)
    monkeypatch.setattr(order, "_BLOCKS_PER_WINDOW", 2)
    dataset = open_dataset(str(shards))
    options = {"batch_size": 6, "seed": 11}
    steps = np.array([get_grey_levels(batch) for batch in read_batches(dataset, 12, workers=2, **options)])
    epochs = steps.reshape(3, 24)
    assert (np.sort(epochs) == np.arange(24)).all() and len(np.unique(epochs, axis=0)) == 3
    for rank in range(3):
        resumed = read_batches(dataset, 7, first=5, rank=rank, ranks=3, workers=0, **options)
        assert [get_grey_levels(batch) for batch in resumed] == steps[5:, 2 * rank : 2 * rank + 2].tolist()
        assert all(batch.labels.tolist() == [level % 3 for level in get_grey_levels(batch)] for batch in resumed)


def test_the_order_of_a_billion_samples_is_fixed_and_needs_no_permutation_of_them(shards):
    dataset = open_dataset(str(shards))
    dataset.count = 10**9
    tracemalloc.start()
    try:
        indices = order.select_indices(split_held_out(dataset, 256)[0], seed=0, step=10**7, batch_size=256)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**25 and len(set(indices)) == 256
    assert indices[0] == 807618666  # Stored runs resume by this order.


def test_the_index_is_reused_until_a_shard_changes(shards, monkeypatch):
    open_dataset(str(shards))
    with monkeypatch.context() as patch:
        patch.delattr(shard_index, "_write_index")
        assert len(open_dataset(str(shards))) == 24
    write_tar(shards / "01.tar", make_samples([50, 51]))
    assert read_values_and_labels(str(shards))[0][4:8] == [4, 50, 51, 6]


@pytest.mark.parametrize("length", [0, 700, 1024, 1100, 2048])
def test_a_truncated_shard_is_named(length, tmp_path):
    write_tar(tmp_path / "0.tar", make_samples([0]))
    os.truncate(write_tar(tmp_path / "1.tar", make_samples([1, 2])), length)
    with pytest.raises(UnreadableDataError, match=r"^cannot read \S*1\.tar: it is damaged or incomplete"):
        open_dataset(str(tmp_path))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a.png": encode_flat_png(1), "a.mask.png": encode_flat_png(2)}, r"0\.tar.*exactly one image.*a\.mask\.png"),
        ({"a.png": encode_flat_png(1), "b.heic": b"?"}, r"exactly one image.*b\.heic"),
        ({"a.png": encode_flat_png(1), "a.cls": b"cat"}, r"0\.tar/a\.png needs a \.cls member.*--no-labels"),
        ({"a.png": encode_flat_png(1), "a.cls": b"1", "b.png": encode_flat_png(1)}, r"b\.png needs a \.cls member"),
        ({"a.png": encode_flat_png(1), "b.png": encode_flat_png(1, 5, 5)}, r"b\.png is 5×5; add --resolution"),
        ({"a.png": encode_flat_png(1)[:-20]}, r"0\.tar/a\.png: it is damaged"),
        ({"a.pyd": b"pickle"}, "hold no images"),
    ],
)
def test_bad_samples_are_named(members, message, tmp_path):
    write_tar(tmp_path / "0.tar", members)
    with pytest.raises(ValueError, match=message):
        open_dataset(str(tmp_path))


def test_a_missing_shard_of_a_pattern_is_named(shards):
    with pytest.raises(FileNotFoundError, match=r"03\.tar does not exist"):
        open_dataset(f"{shards}/{{00..99}}.tar")


def test_an_archive_beside_images_is_not_a_shard(tmp_path):
    write_tar(tmp_path / "download.tar", make_samples([1]))
    (tmp_path / "a.png").write_bytes(encode_flat_png(7))
    with pytest.warns(UserWarning, match=r"not used, such as .*download\.tar"):
        assert read_all(open_dataset(str(tmp_path))).max() == 7


def test_a_run_on_shards_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(2):
        images = make_noise(7, 8, 8, 3, seed=number)
        write_tar(
            Path(f"data/{number}.tar"), {f"{index}.png": encode_image(image) for index, image in enumerate(images)}
        )
    flags = "--data data/{0..1}.tar --objective edm --batch-size 4 --log-every 1 --multipliers 1 --device cpu"
    monkeypatch.setattr("diffperf.runs.report.Report.write_images", lambda *_, **__: None)
    train.main(f"{flags} --lr-schedule constant --warmup-steps 0 --steps 5 --out whole".split())
    train.main(f"{flags} --lr-schedule constant --warmup-steps 0 --steps 2 --out resumed".split())
    train.main(["--resume", "--out", "resumed", "--steps", "5", "--workers", "1"])
    whole, resumed = (
        [json.loads(line)["loss"] for line in Path(run_encode, "metrics.jsonl").read_text().splitlines()]
        for run_encode in ("whole", "resumed")
    )
    assert len(set(whole)) == 5 and torch.equal(torch.tensor(whole), torch.tensor(resumed))
