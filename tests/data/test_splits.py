"""Held-out images never enter training unless they are asked for, and a stored run keeps its reading."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

from diffperf import evaluate
from diffperf.data.sources import open_dataset
from diffperf.evaluation.results import read_results
from diffperf.runs.build import open_data
from diffperf.runs.run_directory import RunDirectory
from tests.data.files import encode_flat_png, make_noise, read_all, read_values_and_labels, write_directory, write_zip
from tests.data.test_packed import CIFAR, IMAGES, LABELS, PHOTOS, has_content, idx, write_archive
from tests.training.commands import assert_rejected, run_train


def make_image_files(training, others=""):
    """Training images count from 1, and the others are white."""
    files = {f"{name}.png": encode_flat_png(number, 8, 8) for number, name in enumerate(training.split(), 1)}
    return files | {f"{name}.png": encode_flat_png(255, 8, 8) for name in others.split()}


def values(source, **flags):
    return read_all(open_dataset(source, needs_labels=False, **flags))[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("training", "held", "labels"),
    [
        ("train/1 train/2", "test/1 val/1", None),
        ("TRAIN/a/1 TRAIN/b/1", "Test/a/1 tEsT/c/1 VALID/b/1", [0, 1]),
        ("set/v1/Training/a/1 set/v1/Training/b/1", "set/v1/Testing/1 set/v1/dev/1", [0, 1]),
        ("cat/train/1 dog/train/1", "cat/test/1 dog/validation/1 fox/test/1", [0, 1]),
        ("seg_train/seg_train/a/1 seg_train/seg_train/b/1", "seg_test/seg_test/a/1", [0, 1]),
        ("train2017/1 train2017/2", "val2017/1 test2017/1", None),
        ("trainA/1 trainB/1", "testA/1 testB/1", [0, 1]),
        ("DataTrain/1 DataTrain/2", "DataTest/1", None),
        ("trainset/1 trainset/2", "testset/1 hold-out/1", None),
        ("training_set/1 training_set/2", "test_images/1 test1/1", None),
        ("train/1 train/2", "test_blurry/1 val_256/1", None),
        ("trainval/1 trainval/2", "test/1", None),
        ("train/train/1 train/train/2", "train/valid/1 test/1", None),
        ("train_cats/1 train_dogs/1", "test_cats/1", [0, 1]),
        ("train/cat/1 train/test_tube/1", "test/test_tube/1", [0, 1]),
        ("train_1 train_2", "test_1 Val-7", None),
        ("a/mnist_train_1 b/mnist_train_1", "a/mnist_test_1", [0, 1]),
        ("train_a8f train_c3d", "test_9bc", None),
    ],
)
def test_only_the_training_split_is_read(training, held, labels, store):
    source = store(make_image_files(training, held))
    assert read_values_and_labels(source) == ([1, 2], labels)
    assert len(values(source, data_split="all")) == 2 + len(held.split())


def test_another_split_can_be_asked_for(store):
    source = store(make_image_files("test/a/1 test/b/1", "train/a/1 train/test_tube/1 val/a/1"))
    assert values(source, data_split="test") == [1, 2]
    with pytest.raises(ValueError, match="--data-split val: digits holds no such split"):
        open_dataset("digits", data_split="val")


def test_what_lies_beside_the_splits_is_left_out_and_named(store):
    with pytest.warns(UserWarning, match="and not pred, train_masks, the files beside"):
        assert values(store(make_image_files("train/1", "test/1 val/1 pred/1 train_masks/1 preview"))) == [1]


@pytest.mark.parametrize(
    "names",
    [
        "bus/1 car/1 train/1",
        "a/1 b/1 c/1 d/1 test_tube/1 train/1",
        "bullet_train/1 test_tube/test_tube_1 test_tube/test_tube_2",
        "Dev_Patel/1 Val_Kilmer/1 contest/1 valley/1 latest/1",
        "a/1 a/test a/train_station",
        "ILSVRC2012_val_1 ILSVRC2012_val_2",
    ],
)
def test_names_that_only_sound_like_splits_lose_nothing(names, store):
    assert len(values(store(make_image_files(names)))) == len(names.split())


@pytest.mark.parametrize(
    ("training", "others"),
    [
        ("cats/1 dogs/1", "Test/1"),
        ("images/1", "celeba_val/1"),
        ("train/1", "test/1 bus/1 car/1"),
        ("train/1", "test_blurry/1 extra/1"),
        ("1 2", "test/1"),
        ("1 2", "test_1 test_2"),
    ],
)
def test_ambiguity_is_an_error_that_the_flag_resolves(training, others, store):
    source = store(make_image_files(training, others))
    with pytest.raises(ValueError, match="--data-split"):
        values(source)
    with warnings.catch_warnings(action="ignore"):
        assert values(source, data_split="train") == list(range(1, len(training.split()) + 1))


def test_held_out_data_alone_is_read_only_when_it_is_named(tmp_path):
    files = make_image_files("test/a/1 test/b/1")
    directory, archive = write_directory(tmp_path, files), write_zip(tmp_path, files)
    for source in directory, archive:
        with pytest.raises(ValueError, match=r"no training split.*--data-split test"):
            open_dataset(source)
    assert values(f"{directory}/test") == values(str(Path(archive).rename(tmp_path / "Test.zip"))) == [1, 2]


@pytest.mark.parametrize(("name", "content"), [("meta/test.txt", b"a/0002\n"), ("list_eval_partition.txt", b"0001 0")])
def test_a_list_that_holds_images_out_is_an_error(name, content, store):
    files = make_image_files("images/a/0001 images/a/0002")
    assert values(store(files | {"test_notes.txt": b"nothing of note"})) == [1, 2]
    source = store(files | {name: content})
    with pytest.raises(ValueError, match=f"{name} seems to list held-out.*--data-split all"):
        open_dataset(source)
    assert values(source, data_split="all") == [1, 2]


@pytest.mark.parametrize("manifests", [[""], ["train/", "test/"]])
def test_a_manifest_serves_the_split_that_is_read(manifests, store):
    table = {"train/1.png": 4, "test/1.png": 5}
    manifests = {
        f"{manifest_prefix}dataset.json": {
            "labels": [[k.removeprefix(manifest_prefix), v] for k, v in table.items() if k.startswith(manifest_prefix)]
        }
        for manifest_prefix in manifests
    }
    files = make_image_files("train/1", "test/1") | {
        name: json.dumps(content).encode() for name, content in manifests.items()
    }
    assert read_values_and_labels(store(files)) == ([1], [4])


@pytest.mark.parametrize(
    "names",
    [
        "X_TRAIN Y_TRAIN X_TEST Y_TEST",
        "trainX trainY testX testY",
        "xtrain ytrain xtest ytest",
        "X_tr y_tr X_te y_te",
        "images labels test_images test_labels",
    ],
)
def test_an_npz_gives_one_split_with_its_own_labels(names, tmp_path):
    source = str(tmp_path / "set.npz")
    np.savez(source, **dict(zip(names.split(), (IMAGES, LABELS, IMAGES[::-1], LABELS[::-1]), strict=True)))
    assert has_content(source, IMAGES[:, None], LABELS)
    assert np.array_equal(open_dataset(source, data_split="test").labels, LABELS[::-1])


def test_an_npz_never_falls_back_on_what_is_held_out(tmp_path):
    source = str(tmp_path / "set.npz")
    unreadable = {"x_train": np.array([{}]), "x_test": IMAGES}
    for arrays in {"x_val": IMAGES}, unreadable, {"x": IMAGES, "test_idx": [0]}, {"x": IMAGES, "split": LABELS}:
        np.savez(source, **arrays)
        with pytest.raises(ValueError, match="--data-split"), warnings.catch_warnings(action="ignore"):
            open_dataset(source)
    np.savez(source, x_train=IMAGES, y_test=LABELS)
    assert open_dataset(source).labels is None


@pytest.mark.parametrize(("train", "test"), [("TRAIN-", "T10K-"), ("train/", "test/"), ("", "emnist-test-")])
def test_idx_files_give_their_training_split(train, test, tmp_path):
    directory = write_directory(tmp_path, {f"{test}images-idx3-ubyte": idx(IMAGES[:2])})
    with pytest.raises(ValueError, match="--data-split test"):
        open_dataset(directory)
    write_directory(tmp_path, {f"{train}IMAGES-IDX3-UBYTE": idx(IMAGES), f"{train}LABELS-IDX1-UBYTE": idx(LABELS)})
    assert has_content(directory, IMAGES[:, None], LABELS)
    assert len(open_dataset(directory, data_split="test")) == 2


@pytest.mark.parametrize("pack", [write_archive, write_directory, write_zip])
def test_cifar_gives_its_test_batch_only_when_asked(pack, tmp_path):
    with pytest.raises(ValueError, match="--data-split test"):
        open_dataset(pack(tmp_path, {name.upper(): CIFAR[name] for name in CIFAR if "test" in name}))
    source = pack(tmp_path, {name.upper(): content for name, content in CIFAR.items()})
    assert np.array_equal(read_all(open_dataset(source)), PHOTOS)
    assert np.array_equal(read_all(open_dataset(source, data_split="test")), PHOTOS[4:5])


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def downgrade_to_version_1(run_encode):
    config = json.loads(Path(run_encode, "config.json").read_text())
    for name in ("data_reading", "data_split", "raw_values", "skip_other_files"):
        del config["settings"][name]
    del config["data"]["value_range"]
    config["settings"]["data_range"] = []
    Path(run_encode, "config.json").write_text(json.dumps(config | {"version": 1}))


def test_a_stored_run_goes_on_with_the_values_that_it_began_with(working_directory):
    stored = (make_noise(8, 1, 8, 8) / 255).astype("f4")
    np.save("unit.npy", stored)
    run_train("--data unit.npy --data-range -1 1 --out old --steps 1")
    downgrade_to_version_1("old")
    run_train("--resume --out old --steps 2")
    assert np.array_equal(read_all(open_data(RunDirectory(Path("old")).read_config()[0])), stored)

    run_train("--data unit.npy --out new --steps 1")
    np.save("unit.npy", 2 * stored - 1)
    assert_rejected(run_train, "--resume --out new --steps 2 --accept-changed-data", "another range")


def test_a_stored_run_keeps_its_directories_and_a_new_one_can_be_scored_on_its_test_split(working_directory, capsys):
    source = write_directory(Path(), make_image_files("train/1 train/2 train/3", "test/1 test/2"))
    run_train(f"--data {source} --data-split all --out old --steps 1")
    downgrade_to_version_1("old")
    with pytest.warns(UserWarning, match="still reads test/1.png"):
        assert len(open_data(RunDirectory(Path("old")).read_config()[0])) == 5
    assert_rejected(run_train, "--resume --out old --steps 2 --data-split train", "--accept-changed-data")
    run_train("--resume --out old --steps 2 --data-split train --accept-changed-data")
    assert "on 3 images" in capsys.readouterr().out

    run_train(f"--data {source} --out new --steps 1")
    for flags in "", "--data-split test":
        evaluate.main(f"new --features pixels --metric kid --device cpu {flags}".split())
    assert [result["reference_samples"] for result in read_results(Path("new"))] == [3, 2]
