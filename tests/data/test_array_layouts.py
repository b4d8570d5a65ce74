"""Arrays as people save them give the images that were meant, or a message with the flag that settles it."""

import numpy as np
import pytest

from diffperf.data import limits
from diffperf.data.batches import convert_to_float_images
from diffperf.data.dataset import summarize_dataset
from diffperf.data.sources import open_dataset
from tests.data.files import encode_flat_png, encode_npy, make_noise, read_all, write_directory

IMAGES = make_noise(5, 3, 6, 8)
LAST = IMAGES.transpose(0, 2, 3, 1)
LABELS = np.array([2, 0, 1, 1, 0])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def open_array(array, **options):
    np.save("images.npy", array)
    return open_dataset("images.npy", **options)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_channels_last_is_the_same_data_as_channels_first(channels):
    images = make_noise(5, channels, 6, 8)
    summary = summarize_dataset(open_array(images))
    dataset = open_array(images.transpose(0, 2, 3, 1).copy())
    assert np.array_equal(read_all(dataset), images) and summarize_dataset(dataset) == summary


@pytest.mark.parametrize(
    ("axes", "stored", "expected"),
    [
        ("hwc", LAST[0], IMAGES[:1]),
        ("chw", IMAGES[0], IMAGES[:1]),
        ("nhw", LAST[0], LAST[0][:, None]),
        ("nchw", LAST, LAST),
        ("nhwc", LAST[:, :3, :4], IMAGES[..., :3, :4]),
        ("nhwc", LAST[..., :2], IMAGES[:, :2]),
    ],
)
def test_the_flag_resolves_the_axes(axes, stored, expected):
    assert np.array_equal(read_all(open_array(stored, data_axes=axes)), expected)


@pytest.mark.parametrize(
    "shape", [(3, 6, 8), (6, 6, 50), (5, 3, 4, 3), (5, 3, 3, 3), (5, 8, 8, 2), (5, 8, 8, 16), (8, 8, 3, 20)]
)
def test_ambiguous_axes_fail_in_a_new_run_and_keep_their_order_in_an_old_one(shape):
    with pytest.raises(ValueError, match="--data-axes"):
        open_array(make_noise(*shape))
    assert open_array(make_noise(*shape), version=1).shape[1:] == shape[-2:]


@pytest.mark.parametrize("shape", [(3, 4, 4), (1, 3, 3), (16, 8, 8), (16, 4, 4), (6, 8, 12), (2, 6, 8)])
def test_plain_channels_first_needs_no_flag(shape):
    assert open_array(make_noise(5, *shape)).shape == shape


def test_flags_that_cannot_hold_are_rejected():
    with pytest.raises(ValueError, match="--data-axes nhw names 3 axes"):
        open_array(IMAGES, data_axes="nhw")
    for ends in (1,), (1, 1), (0, np.inf), (np.nan, 1), (0, 1, 2):
        with pytest.raises(ValueError, match="--data-range must be"):
            open_array(IMAGES, data_range=ends)


@pytest.mark.parametrize(
    ("stored", "ends"),
    [
        (IMAGES / 255, (0, 1)),
        (IMAGES.astype("f4"), (0, 255)),
        (IMAGES.astype("i8"), (0, 255)),
        (IMAGES, (0, 255)),
        (IMAGES.astype(">u2") * 4, (0, 1020)),
        (IMAGES.astype("i2") - 128, (-128, 127)),
    ],
)
def test_the_flag_resolves_the_range(stored, ends):
    np.testing.assert_allclose(
        convert_to_float_images(read_all(open_array(stored, data_range=ends))),
        convert_to_float_images(IMAGES),
        atol=2e-7,
    )


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_masks_become_black_and_white(dtype):
    masks = read_all(open_array((IMAGES > 127).astype(dtype)))
    assert np.array_equal(masks, np.where(IMAGES > 127, 1, -1))


@pytest.mark.parametrize("stored", [IMAGES / 255, LAST / 255, IMAGES.astype("f4"), IMAGES / 127.5 - 1])
def test_floats_in_a_usual_range_need_no_flag(stored):
    dataset = open_array(stored)
    assert dataset.images
    np.testing.assert_allclose(read_all(dataset), convert_to_float_images(IMAGES), atol=2e-7)


@pytest.mark.parametrize(
    ("stored", "ends", "message"),
    [
        (IMAGES // 15 % 17, (), "nearly black"),
        (IMAGES // 16 * 1.0, (), "no usual range"),
        (IMAGES * 4.0, (), "no usual range"),
        (IMAGES / 60 - 2, (), "no usual range"),
        (IMAGES / 255 - 0.03, (), "no usual range"),
        (IMAGES / 1000 + 0.7, (), "no usual range"),
        (IMAGES.astype("u2") * 4, (), "unknown"),
        (IMAGES.astype("f4"), (0, 1), "far outside"),
    ],
)
def test_an_ambiguous_range_is_an_error_that_names_the_flag(stored, ends, message):
    with pytest.raises(ValueError, match=f"{message}.*--data-range"):
        open_array(stored, data_range=ends)
    dataset = open_array(stored, raw_values=True)
    assert not dataset.images and np.array_equal(read_all(dataset), stored.astype("f4"))


def test_what_overshoots_a_stated_range_is_clipped():
    assert abs(read_all(open_array(IMAGES / 240 - 0.03, data_range=(0, 1)))).max() == 1


@pytest.mark.parametrize(
    ("shape", "scale"),
    [((4, 8, 8), 5), ((16, 8, 8), 5), ((2, 8, 8), 0.1), ((1, 8, 8), 1e-6), ((16, 7), 300), ((7,), 9)],
)
def test_what_cannot_be_images_keeps_its_values(shape, scale):
    stored = scale * np.random.default_rng(0).standard_normal((5, *shape), np.float32)
    np.savez("values.npz", values=stored, labels=LABELS)
    for dataset in open_array(stored), open_dataset("values.npz"):
        assert not summarize_dataset(dataset).images and np.array_equal(read_all(dataset).reshape(stored.shape), stored)


def test_bright_images_can_be_confirmed_to_lie_in_the_usual_range():
    bright = (IMAGES / 255).astype("f4")
    assert np.array_equal(read_all(open_array(bright, data_range=(-1, 1))), bright)


def test_what_follows_the_first_array_is_not_skipped(tmp_path):
    (tmp_path / "images.npy").write_bytes(encode_npy(IMAGES) * 2)
    with pytest.raises(ValueError, match=r"several calls of np\.save"):
        open_dataset("images.npy")
    (tmp_path / "images.npy").write_bytes(encode_npy(IMAGES) + IMAGES.tobytes())
    with pytest.warns(UserWarning, match="the rest is not used"):
        assert len(open_dataset("images.npy")) == 5


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("arrays", "labelled"),
    [
        ({"arr_0": LAST, "arr_1": LABELS}, True),
        ({"arr_0": LAST, "mu": np.zeros(5), "sigma": np.eye(5)}, False),
        ({"images": IMAGES, "ids": LABELS}, False),
        ({"x_train": LAST, "y_train": LABELS.astype("f4"), "x_test": LAST[::-1], "y_test": LABELS[::-1]}, True),
        ({"train_images": LAST, "train_labels": LABELS[:, None], "val_images": LAST[:2], "val_labels": [0, 1]}, True),
    ],
)
def test_an_npz_gives_its_training_images_and_labels(arrays, labelled, save):
    save("images.npz", **arrays)
    dataset = open_dataset("images.npz")
    assert np.array_equal(read_all(dataset), IMAGES)
    assert np.array_equal(dataset.labels, LABELS if labelled else None)


@pytest.mark.parametrize("labels", [np.eye(5), LABELS - 1, LABELS / 2, LABELS[:4], np.array(list("abcde"))])
def test_labels_that_are_no_classes_matter_only_if_they_are_needed(labels):
    np.savez("images.npz", images=IMAGES, labels=labels)
    with pytest.raises(ValueError, match=r"labels in images\.npz.*--no-labels"):
        open_dataset("images.npz")
    assert open_dataset("images.npz", needs_labels=False).labels is None


def test_an_npz_that_cannot_be_used_is_reported(tmp_path, monkeypatch):
    np.savez("two.npz", real=IMAGES, fake=IMAGES)
    with pytest.raises(ValueError, match=r"holds fake \(5, 3, 6, 8\), real"):
        open_dataset("two.npz")
    np.savez("images.npz", images=IMAGES, names=np.array([{"pickled": True}]))
    with pytest.warns(UserWarning, match="names.npy.*never loaded"):
        assert len(open_dataset("images.npz")) == 5
    np.savez("images.npz", images=IMAGES)
    whole = (tmp_path / "images.npz").read_bytes()
    (tmp_path / "flipped.npz").write_bytes(whole.replace(IMAGES.tobytes()[:8], bytes(8)))
    with pytest.raises(ValueError, match=r"flipped\.npz.*CRC"):
        open_dataset("flipped.npz")
    monkeypatch.setattr(limits, "NPZ_BYTES", IMAGES.nbytes)
    with pytest.raises(ValueError, match="unpacks to more than 720 bytes"):
        open_dataset("images.npz")


@pytest.mark.parametrize("option", [{"data_range": (0, 1)}, {"data_axes": "nhwc"}, {"latents": "imm"}, {"vae": "own"}])
def test_a_flag_without_effect_gets_a_warning(option, tmp_path):
    directory = write_directory(tmp_path, {"a.png": encode_flat_png(1)})
    with pytest.raises(ValueError, match="--data-range is for 16-bit grey"):
        open_dataset(directory, data_range=(0, 1))
    for source in ["digits"] if "data_range" in option else ["digits", directory]:
        with pytest.warns(UserWarning, match=f"--{next(iter(option)).replace('_', '-')} has no effect"):
            open_dataset(source, **option)
