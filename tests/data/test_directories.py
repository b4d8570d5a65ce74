import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from diffperf.data import dataset as dataset_module
from diffperf.data import decoded, image_files, limits
from diffperf.data.batches import open_batches
from diffperf.data.dataset import UnreadableDataError, summarize_dataset
from diffperf.data.sources import open_dataset
from tests.data.files import (
    encode_flat_png,
    encode_image,
    make_noise,
    read_all,
    read_values_and_labels,
    write_directory,
    write_zip,
)

COMPOSED, DECOMPOSED = "\u00e9t\u00e9", "e\u0301te\u0301"


def encode_manifest(labels):
    return json.dumps({"labels": labels}).encode()


@pytest.mark.parametrize("top", ["", "pets/", "download/pets/"])
def test_subdirectories_are_classes_and_system_files_are_skipped(top, store):
    files = {
        "dog/b.PNG": encode_flat_png(4),
        "dog/a.Jpeg": encode_flat_png(3),
        "cat/old/z.webp": encode_flat_png(2),
        "cat/a [1].png": encode_flat_png(1),
    }
    clutter = ".DS_Store", "cat/._a.png", ".ipynb_checkpoints/a.png", "cat/Thumbs.db", "dog/a.txt", "@eaDir/a.png"
    files = {top + name: content for name, content in (files | dict.fromkeys(clutter, b"junk")).items()}
    source = store(files | {"__MACOSX/cat/a.png": b"junk", "README": b"text"})
    assert read_values_and_labels(source) == ([1, 2, 3, 4], [0, 0, 1, 1])
    assert open_dataset(source).classes == 2


@pytest.mark.parametrize("top", ["", "images/"])
def test_one_directory_of_images_has_no_labels(top, store):
    assert read_values_and_labels(store({f"{top}b.png": encode_flat_png(2), f"{top}a.png": encode_flat_png(1)})) == (
        [1, 2],
        None,
    )


def test_an_image_beside_the_subdirectories_matters_only_if_labels_are_needed(store):
    source = store({"a/1.png": encode_flat_png(1), "b/1.png": encode_flat_png(2), "loose.png": encode_flat_png(3)})
    with pytest.raises(ValueError, match=r"loose\.png.*--no-labels"):
        open_dataset(source)
    dataset = open_dataset(source, needs_labels=False)
    assert len(dataset) == 3 and dataset.labels is None


def test_classes_that_only_sound_like_splits_get_no_warning(store):
    assert (
        open_dataset(
            store({f"{name}/1.png": encode_flat_png(1) for name in ("train", "bullet_train", "test_tube")})
        ).classes
        == 3
    )


@pytest.mark.parametrize("labels", [[["a.png", [0.25, -2.0]]], [["a.png", "cat"]], [["a.png", 0.5]], []])
def test_labels_that_are_not_needed_may_be_anything(labels, store):
    dataset = open_dataset(
        store({"a.png": encode_flat_png(1), "dataset.json": encode_manifest(labels)}), needs_labels=False
    )
    assert len(dataset) == 1 and dataset.labels is None


def corrupt_byte(content):
    return content[:100] + bytes([content[100] ^ 255]) + content[101:]


def test_damage_that_would_enter_the_fingerprint_shows_on_opening(store, monkeypatch):
    monkeypatch.setattr(dataset_module, "_ROWS_IN_FINGERPRINT", 1)
    whole = encode_image(make_noise(8, 8, 3))
    with pytest.raises(ValueError, match=r"b\.png: it is damaged"):
        open_dataset(store({"a.png": whole, "b.png": corrupt_byte(whole)}))


def test_damage_found_in_a_batch_is_named_and_its_repair_keeps_the_summary(store, monkeypatch):
    monkeypatch.setattr(dataset_module, "_ROWS_IN_FINGERPRINT", 1)
    whole = encode_image(make_noise(64, 64, 3))
    dataset = open_dataset(store({"a.png": whole, "b.png": corrupt_byte(whole)}))
    stream = open_batches(dataset, batch_size=2, seed=0, first=0, device=torch.device("cpu"))
    with stream as pending, pytest.raises(UnreadableDataError, match=r"b\.png: it is damaged"):
        next(pending)
    assert summarize_dataset(open_dataset(store({"a.png": whole, "b.png": whole}))) == summarize_dataset(dataset)


@pytest.mark.parametrize("summer", [COMPOSED, DECOMPOSED])
def test_accents_sort_the_same_however_they_are_spelled(summer, store):
    assert read_values_and_labels(store({f"{summer}/a.png": encode_flat_png(2), "fall/a.png": encode_flat_png(1)})) == (
        [1, 2],
        [0, 1],
    )


def test_zips_from_macos_and_windows_give_the_same_names(tmp_path):
    labels = encode_manifest([[f"{COMPOSED}/a.png", 5], ["b/b.png", 1], ["b/c\udc82.png", 2]])
    files = {
        "XXXXXXX/a.png": encode_flat_png(3),
        "b\\": b"",
        "b\\b.png": encode_flat_png(1),
        "./b/cY.png": encode_flat_png(2),
        "dataset.json": labels,
    }
    path = Path(write_zip(tmp_path, files))
    # Neither sets the flag for UTF-8, and Windows uses a code page.
    path.write_bytes(path.read_bytes().replace(b"XXXXXXX", DECOMPOSED.encode()).replace(b"cY.png", b"c\x82.png"))
    assert read_values_and_labels(str(path)) == ([1, 2, 3], [1, 2, 5])


def test_formats_that_are_not_read_are_reported(store):
    with pytest.raises(ValueError, match=r"holds no images in a format.*IMG_1\.HEIC"):
        open_dataset(store({"IMG_1.HEIC": b"?"}))
    source = store({"IMG_1.HEIC": b"?", "a.png": encode_flat_png(1), "a.dng": b"?"})
    with pytest.raises(ValueError, match=r"1 of the files, such as .*IMG_1\.HEIC.*--skip-other-files"):
        open_dataset(source)
    with pytest.warns(UserWarning, match=r"2 of the files are not used.*IMG_1\.HEIC"):
        assert len(open_dataset(source, skip_other_files=True)) == 1


def test_mixed_sizes_ask_for_a_resolution(store):
    source = store({"a.png": encode_flat_png(1), "b.png": encode_flat_png(2), "c.png": encode_flat_png(3, 9, 7)})
    with pytest.raises(ValueError, match=r"a\.png is 4×6.*c\.png is 9×7.*--resolution"):
        open_dataset(source)
    assert np.array_equal(read_all(open_dataset(source, (5, 3))), np.arange(1, 4).repeat(15).reshape(3, 1, 5, 3))


def test_links_are_followed_and_loops_are_not(tmp_path):
    root = Path(write_directory(tmp_path, {"a/1.png": encode_flat_png(1)}))
    elsewhere = Path(write_directory(tmp_path / "elsewhere", {"3.png": encode_flat_png(3)}))
    links = {"b": elsewhere, "a/2.png": elsewhere / "3.png", "a/loop": root, "a/up": tmp_path, "b/back": root}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "a/pipe.png")
    assert read_values_and_labels(str(root)) == ([1, 3, 3], [0, 0, 1])
    (root / "c").symlink_to(root / "a")
    with pytest.raises(ValueError, match="are the same directory"):
        open_dataset(str(root))
    (root / "c").unlink()
    (root / "c").symlink_to("unmounted")
    with pytest.raises(ValueError, match="c is a broken symbolic link"):
        open_dataset(str(root))


@pytest.mark.parametrize("top", ["", "cifar/"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dataset_json_gives_the_labels(top, encoding, store):
    labels = encode_manifest([["00001\\[[[[.png", 0], [f"00000/{DECOMPOSED}.png", 7]])
    files = {
        f"00000/{COMPOSED}.png": encode_flat_png(1),
        "00001/[[[[.png": encode_flat_png(2),
        "dataset.json": labels.decode().encode(encoding),
    }
    source = store({top + name: content for name, content in files.items()})
    assert read_values_and_labels(source) == ([1, 2], [7, 0])
    assert open_dataset(source).classes == 8


def test_with_null_labels_the_subdirectories_are_no_classes(store):
    files = {
        "00000/a.png": encode_flat_png(1),
        "00001/b.png": encode_flat_png(2),
        "dataset.json": encode_manifest(None),
    }
    assert read_values_and_labels(store(files)) == ([1, 2], None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"labels": [["a.png", ', "Expecting value"),
        (b'{"labels": "\xe9"}', "utf-8"),
        (b"[]", "must be"),
        (encode_manifest(3), "must be a list"),
        (encode_manifest([]), "no label for a.png"),
        (encode_manifest([["a.png", 1], ["./a.png", 2]]), "two labels"),
        *[(encode_manifest([["a.png", label]]), "integer from 0") for label in (-1, 0.5, "cat", True, [0, 1], 100_000)],
        (b'{"labels": null, "diffperf_version": 3}', "version 3"),
        (b'{"labels": ' + b"[" * 17 + b"]" * 17 + b"}", "integer from 0"),
        pytest.param(b"[" * 10_000_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_dataset_json_is_reported(content, message, tmp_path):
    with pytest.raises(ValueError, match=rf"dataset\.json.*{message}"):
        open_dataset(write_directory(tmp_path, {"a.png": encode_flat_png(1), "dataset.json": content}))


def test_files_that_dataset_json_misses_or_does_not_cover_are_reported(store):
    files = {"x/a.png": encode_flat_png(1), "x/dataset.json": encode_manifest([["a.png", 1], ["gone.png", 0]])}
    with pytest.warns(UserWarning, match=r"gone\.png"):
        assert read_values_and_labels(store(files)) == ([1], [1])
    with pytest.raises(ValueError, match="only a part"):
        open_dataset(store(files | {"y/a.png": encode_flat_png(2)}))


def test_the_summary_depends_on_content_alone(tmp_path):
    files = {"a/1.png": encode_flat_png(1), "a/2.png": encode_flat_png(2), "b/3.png": encode_flat_png(3)}
    summary = summarize_dataset(open_dataset(write_directory(tmp_path, files)))
    assert summary == summarize_dataset(
        open_dataset(write_zip(tmp_path, {f"top/{name}": files[name] for name in files}))
    )
    assert (
        summary.fingerprint != open_dataset(write_zip(tmp_path, files | {"a/2.png": encode_flat_png(9)})).fingerprint()
    )
    assert summary.fingerprint != open_dataset(write_zip(tmp_path, files), (4,)).fingerprint()
    moved = summarize_dataset(
        open_dataset(
            write_zip(
                tmp_path, {"a/1.png": encode_flat_png(1), "b/2.png": encode_flat_png(2), "b/3.png": encode_flat_png(3)}
            )
        )
    )
    assert moved.fingerprint == summary.fingerprint and moved.labels_fingerprint != summary.labels_fingerprint


@pytest.mark.parametrize("max_threaded_files", [0, 512])
def test_opening_caches_small_images_and_keeps_the_released_fingerprint(max_threaded_files, store, monkeypatch):
    monkeypatch.setattr(dataset_module, "_ROWS_IN_FINGERPRINT", 2)
    monkeypatch.setattr(image_files, "_MAX_THREADED_FILES", max_threaded_files)
    images = (np.arange(6 * 40 * 40 * 3) % 251).astype(np.uint8).reshape(6, 40, 40, 3)
    dataset = open_dataset(store({f"{i}.ppm": b"P6 40 40 255\n" + image.tobytes() for i, image in enumerate(images)}))
    assert dataset.fingerprint().startswith("274c4f7c83c8cabc")
    assert dataset.is_cheap(6) and np.array_equal(read_all(dataset), images.transpose(0, 3, 1, 2))


def test_a_small_set_is_decoded_once_and_a_large_one_streams(tmp_path, monkeypatch):
    source = write_directory(tmp_path, {"a.png": encode_flat_png(1), "b.png": encode_flat_png(2)})
    small = open_dataset(source)
    monkeypatch.setattr(decoded, "MAX_RESIDENT_BYTES", 47)
    large = open_dataset(source)
    for dataset in small, large:
        assert dataset.read(np.array([1, 0, 1]))[:, 0, 0, 0].tolist() == [2, 1, 2]
    Path(source, "b.png").unlink()
    assert read_all(small)[:, 0, 0, 0].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"cannot read .*b\.png"):
        read_all(large)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_truncation_shows_on_opening_outside_the_fingerprints_rows_too(format, store, monkeypatch):
    monkeypatch.setattr(dataset_module, "_ROWS_IN_FINGERPRINT", 1)
    whole = encode_image(make_noise(64, 64, 3), format)
    with pytest.raises(ValueError, match=r"b\.png: it is damaged"):
        open_dataset(store({"a.png": whole, "b.png": whole[:-200]}))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"?", "damaged"), (encode_flat_png(1, 5, 5), "--resolution"), (encode_image(make_noise(4, 6, 3)), "colour")],
)
def test_a_file_that_opening_did_not_reach_is_checked_when_read(content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_module, "_ROWS_IN_FINGERPRINT", 1)
    monkeypatch.setattr(image_files, "_MAX_INSPECTED_FILES", 1)
    dataset = open_dataset(write_directory(tmp_path, {"a.png": encode_flat_png(1), "b.png": content}))
    with pytest.raises(ValueError, match=rf"b\.png.*{message}"):
        read_all(dataset)


@pytest.mark.parametrize(
    ("limit", "allowed"), [("FILES", 5), ("DIRECTORY_DEPTH", 2), ("CLASSES", 2), ("FILE_BYTES", 200)]
)
def test_limits_hold_exactly(limit, allowed, store, monkeypatch):
    files = {"a/": b"", "a/x/": b"", "b/": b""} if store.func is write_zip else {}
    source = store(files | {"a/x/1.png": encode_flat_png(1).ljust(200), "b/2.png": encode_flat_png(2)})
    monkeypatch.setattr(limits, limit, allowed)
    assert len(open_dataset(source)) == 2
    monkeypatch.setattr(limits, limit, allowed - 1)
    with pytest.raises(ValueError, match=f"(more than|limit is) {allowed - 1}"):
        open_dataset(source)


@pytest.mark.parametrize("limit", ["JSON_BYTES", "ZIP_INDEX_BYTES"])
def test_a_large_index_is_rejected_before_it_is_parsed(limit, tmp_path, monkeypatch):
    source = write_zip(tmp_path, {"a.png": encode_flat_png(1), "dataset.json": b"x" * 101})
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(ValueError, match=r"(more than|limit is) 100"):
        open_dataset(source)


def test_zips_that_cannot_be_read_are_reported(tmp_path):
    path = Path(write_zip(tmp_path, {"a.png": encode_flat_png(1)}, zipfile.ZIP_STORED))
    whole = path.read_bytes()
    entry = whole.index(b"PK\1\2")
    for content, message in [
        (whole[:-30], r"data\.zip: it is damaged or incomplete"),
        (whole.replace(b"IDAT", b"IDAX"), r"a\.png.*CRC"),
        (whole[: entry + 8] + b"\1" + whole[entry + 9 :], "password"),
        (whole[: entry + 10] + b"\x0c" + whole[entry + 11 :], "neither stored nor deflated"),
        (whole[: entry + 41] + b"\xa1" + whole[entry + 42 :], "is a link"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            open_dataset(str(path))
