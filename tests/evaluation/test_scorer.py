import numpy as np
import pytest
import torch

from diffperf.data.batches import convert_to_float_images
from diffperf.data.dataset import ArrayDataset
from diffperf.data.latents import VAE, sample_latents
from diffperf.data.user import wrap_user_dataset
from diffperf.evaluation import cache as cache_module
from diffperf.evaluation.reference import Reference
from diffperf.evaluation.scorer import Scorer

pytestmark = pytest.mark.filterwarnings("ignore:.*biased upwards")


def pixels(count=600, shape=(1, 3, 4), seed=0):
    return np.random.default_rng(seed).integers(40, 200, (count, *shape), dtype=np.uint8)


def scorer_of(images, **options):
    return Scorer("pixels", ArrayDataset(images), "cpu", **options)


def test_a_hundred_brighter_images_score_their_shift_with_the_count_and_a_warning():
    data = pixels(100, (3, 8, 8))
    with pytest.warns(UserWarning, match="100 samples against 100 images.*biased"):
        result = scorer_of(data).score(np.array_split(convert_to_float_images(data + 10), 3))
    distance = pytest.approx(192 * (10 / 127.5) ** 2)
    counts = {"samples": 100, "reference_samples": 100}
    assert result == {"distance": distance, "metric": "frechet", "features": "pixels", **counts}


@pytest.mark.filterwarnings("error")
def test_enough_images_get_no_warning():
    data = pixels(10_000)
    assert scorer_of(data, batch_size=5000).score([convert_to_float_images(data)])["samples"] == 10_000


@pytest.mark.parametrize("side", [32, 40, 128])
def test_few_large_images_are_scored_by_their_pixels(side):
    data = pixels(16, (3, side, side))
    samples, values = [convert_to_float_images(data + 10)], 3 * side**2
    assert scorer_of(data).score(samples)["distance"] == pytest.approx(values * (10 / 127.5) ** 2)
    x, y = (side.reshape(16, -1) / 127.5 - 1 for side in (data, data + 10))
    xx, yy, xy = ((u @ v.T / values + 1) ** 3 for u, v in ((x, x), (y, y), (x, y)))
    kid = (xx.sum() - xx.trace() + yy.sum() - yy.trace()) / (16 * 15) - 2 * xy.mean()
    assert scorer_of(data, metric="kid").score(samples)["distance"] == pytest.approx(kid, rel=1e-5)


def test_more_pixels_than_memory_holds_are_rejected_before_any_work():
    with pytest.raises(ValueError, match=r"at most 5,461 images .* not 50,000; lower --num"):
        scorer_of(pixels(4, (3, 128, 128)), sample_count=50_000)


def test_samples_are_rounded_and_clipped_as_a_saved_image_is():
    data = pixels()
    data[:, 0, 0, 0] = 255
    samples = convert_to_float_images(data) - 0.4 / 127.5
    samples[:, 0, 0, 0] = 3
    assert scorer_of(data).score([samples])["distance"] < 1e-12


def test_a_subset_is_sampled_from_all_of_a_sorted_dataset():
    data = np.repeat(np.uint8([0, 255]), 1000).reshape(-1, 1, 1, 1)
    result = scorer_of(data, reference_count=400).score([convert_to_float_images(data)])
    assert result["reference_samples"] == 400 and result["distance"] < 0.02  # The first 400 would give 2.


def test_statistics_are_computed_once(monkeypatch, cache):
    samples = [convert_to_float_images(pixels(seed=1))]
    first = scorer_of(pixels()).score(samples)
    monkeypatch.delattr(Reference, "iterate_images")
    assert scorer_of(pixels(), batch_size=7).score(samples)["distance"] == pytest.approx(first["distance"])
    assert len(list(cache.iterdir())) == 1


def test_any_change_of_the_reference_changes_the_key():
    data, edited = pixels(), pixels()
    edited[1, 0, 0, 0] += 1
    assert ArrayDataset(data).fingerprint() == ArrayDataset(edited).fingerprint()
    scorers = [*map(scorer_of, (data, edited, data.reshape(-1, 1, 4, 3))), scorer_of(data, reference_count=599)]
    assert len({scorer.key for scorer in scorers}) == 4


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "version"])
def test_a_damaged_cache_is_recomputed(damage, cache):
    samples = [convert_to_float_images(pixels(seed=1))]
    expected = scorer_of(pixels()).score(samples)
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    flipped = whole[:-2] + bytes([whole[-2] ^ 8]) + whole[-1:]
    other_version = whole.replace(b'"version":"1"', b'"version":"0"')
    path.write_bytes({"empty": b"", "cut": whole[:-9], "flipped": flipped, "version": other_version}[damage])
    assert cache_module.load_statistics(path.stem) is None
    assert scorer_of(pixels()).score(samples) == expected
    assert cache_module.load_statistics(path.stem).rows == 600


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="could not cache"):
        assert scorer_of(pixels()).score([convert_to_float_images(pixels())])["distance"] < 1e-12


def test_latents_are_decoded_and_the_vae_is_part_of_the_key(tiny_vae):
    moments = np.random.default_rng(0).normal(size=(20, 8, 2, 2)).astype(np.float32)
    moments[:, 4:] = 0
    dataset = ArrayDataset(moments)
    dataset.latent, dataset.shape = True, (4, 2, 2)
    directory = tiny_vae()
    decoded = VAE(directory, "cpu").decode(torch.from_numpy(sample_latents(moments, 5, np.arange(20)))).numpy()
    state = torch.get_rng_state()
    scorer = Scorer("pixels", dataset, "cpu", vae=directory)
    assert scorer.reference == "decoded latents" and scorer.score([decoded])["distance"] < 1e-5
    assert torch.equal(state, torch.get_rng_state())
    assert Scorer("pixels", dataset, "cpu", vae=directory, batch_size=3).key == scorer.key
    assert Scorer("pixels", dataset, "cpu", vae=tiny_vae(seed=1)).key != scorer.key


def test_latents_are_decoded_by_their_own_vae_and_convention(tiny_vae):
    moments = np.random.default_rng(0).normal(size=(20, 8, 2, 2)).astype(np.float32)
    moments[:, 4:] = 0
    dataset = ArrayDataset(moments)
    dataset.latent, dataset.shape, dataset.convention, dataset.vae = True, (4, 2, 2), "edm2", tiny_vae()
    latents = torch.from_numpy(sample_latents(moments, 0, np.arange(20), "edm2"))
    scorer = Scorer("pixels", dataset, "cpu")
    right, wrong = (scorer.score([VAE(dataset.vae, "cpu", name).decode(latents).numpy()]) for name in ("edm2", "imm"))
    assert right["distance"] < 1e-5 and wrong["distance"] > 1


@pytest.mark.parametrize("wrap", [np.asarray, list])
def test_a_table_is_scored_by_its_values_as_they_are(wrap):
    table = np.random.default_rng(0).normal(50, 20, (100, 3)).astype(np.float32)
    dataset = wrap_user_dataset(wrap(table), "own:data")
    assert Scorer("pixels", dataset, "cpu").score([table + 2])["distance"] == pytest.approx(3 * 2**2, rel=1e-5)
    with pytest.raises(ValueError, match="which this data is not; use pixels"):
        Scorer("inception", dataset, "cpu")


@pytest.mark.parametrize(
    ("features", "shape", "count", "message"),
    [
        ("inception", (2, 4, 4), None, "grey or RGB"),
        ("pixels", (1, 4, 4), 5, "to the 4 that the data has, not 5"),
        ("vgg", (1, 4, 4), None, "features must be"),
        ("dinov2:", (1, 4, 4), None, "features must be"),
        ("pixels:x", (1, 4, 4), None, "features must be"),
    ],
)
def test_bad_settings_are_rejected(features, shape, count, message):
    with pytest.raises(ValueError, match=message):
        Scorer(features, ArrayDataset(pixels(4, shape)), "cpu", reference_count=count)


@pytest.mark.parametrize(
    ("samples", "message"), [(np.zeros((4, 1, 4, 3)), "shape"), (np.full((4, 1, 3, 4), np.nan), "diverged")]
)
def test_bad_samples_are_rejected(samples, message):
    with pytest.raises(ValueError, match=message):
        scorer_of(pixels()).score([samples])
