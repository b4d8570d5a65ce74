import hashlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch_fidelity.metric_kid import KEY_METRIC_KID_MEAN, kid_features_to_metric

from diffperf.data.batches import convert_to_float_images
from diffperf.data.dataset import ArrayDataset
from diffperf.evaluation.features import load_features
from diffperf.evaluation.metrics import METRICS
from diffperf.evaluation.reference import Reference
from diffperf.evaluation.results import append_result, read_results
from diffperf.evaluation.scorer import Scorer

CPU = torch.device("cpu")


def distance(name, x, y):
    metric = METRICS[name]
    return metric.distance(metric.summarize(x.split(50)), metric.summarize(y.split(50)), CPU)


def pixels(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


@pytest.mark.parametrize(("count", "width"), [(2, 5), (40, 64), (300, 2048)])
def test_kid_is_torch_fidelitys(count, width):
    x, y = torch.randn(2, count, width, generator=torch.Generator().manual_seed(0)).relu()
    y = 1.1 * y
    theirs = kid_features_to_metric(x.double(), y.double(), kid_subsets=1, kid_subset_size=count, verbose=False)
    assert distance("kid", x, y) == pytest.approx(theirs[KEY_METRIC_KID_MEAN], rel=1e-5)


def test_on_few_samples_of_one_distribution_kid_averages_zero_and_the_frechet_distance_does_not():
    draws = torch.randn(40, 200, 16, generator=torch.Generator().manual_seed(0))
    for name, unbiased in (("kid", True), ("frechet", False)):
        values = np.array([distance(name, points[:80], points[80:]) for points in draws])
        assert (abs(values.mean()) < 3 * values.std() / len(values) ** 0.5) == unbiased


@pytest.mark.filterwarnings("error")
def test_kid_caches_the_reference_and_warns_of_no_bias(monkeypatch):
    data, samples = ArrayDataset(pixels((70, 1, 3, 3))), [convert_to_float_images(pixels((30, 1, 3, 3), seed=1))]
    first = Scorer("pixels", data, CPU, metric="kid")
    assert first.key != Scorer("pixels", data, CPU).key
    monkeypatch.delattr(Reference, "iterate_images")
    assert Scorer("pixels", data, CPU, metric="kid").score(samples) == first.score(samples)


@pytest.fixture
def clip(tmp_path):
    from transformers import CLIPConfig, CLIPModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = sizes | {"image_size": 12, "patch_size": 4}
    network = CLIPModel(CLIPConfig(text_config=sizes, vision_config=vision, projection_dim=6, initializer_factor=5.0))
    network.save_pretrained(tmp_path / "clip")
    return network.eval().requires_grad_(False), f"clip:{tmp_path / 'clip'}"


def unit_embeddings(network, images):
    """The central square, by Pillow's bicubic filter in 8 bits, with transformers' constants."""
    from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

    crops = (Image.fromarray(image.transpose(1, 2, 0)).crop((12, 0, 17, 5)) for image in images)
    x = np.stack([image.resize((12, 12), Image.Resampling.BICUBIC) for image in crops])
    mean, deviation = torch.tensor([OPENAI_CLIP_MEAN, OPENAI_CLIP_STD])[..., None, None]
    x = (torch.from_numpy(x).permute(0, 3, 1, 2) / 255 - mean) / deviation
    return network(torch.zeros(1, 1, dtype=torch.long), x).image_embeds.double()


def test_cmmd_is_the_gaussian_mmd_of_unit_clip_embeddings(clip):
    network, name = clip
    data, samples = pixels((70, 3, 5, 30)), pixels((66, 3, 5, 30), seed=1) // 2
    x, y = unit_embeddings(network, data), unit_embeddings(network, samples)
    xx, yy, xy = (torch.exp(-(torch.cdist(a, b) ** 2) / 200).mean().item() for a, b in ((x, x), (y, y), (x, y)))
    with pytest.warns(UserWarning, match="biased upwards"):
        result = Scorer(name, ArrayDataset(data), CPU, metric="cmmd").score([convert_to_float_images(samples)])
    assert result["distance"] == pytest.approx(1000 * (xx + yy - 2 * xy), rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*biased upwards")
def test_scores_of_clips_uncropped_pixels_are_kept_apart(clip, tmp_path):
    network, name = clip
    data = pixels((4, 3, 5, 30))
    scorer = Scorer(name, ArrayDataset(data), CPU, metric="cmmd")
    weights = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in network.state_dict().values()))
    earlier_identity = f"clip:{weights.hexdigest()}"
    assert load_features(name, CPU).identity == f"{earlier_identity} cropped"
    rest = ("seed", "reference", "step", "checkpoint", "sampling_steps", "network_calls", "sampling", "reference_key")
    result = scorer.score([convert_to_float_images(data)]) | dict.fromkeys(rest)
    append_result(tmp_path, {field: value for field, value in result.items() if field != "pixels"})
    append_result(tmp_path, result)
    assert [stored["features"] for stored in read_results(tmp_path)] == [f"{name} with uncropped pixels", name]


def test_cmmd_and_clip_reject_what_they_are_not(clip):
    with pytest.raises(ValueError, match="CMMD is defined on the features clip"):
        Scorer("pixels", ArrayDataset(pixels((4, 1, 3, 3))), CPU, metric="cmmd")
    with pytest.raises(ValueError, match="not a whole DINOv2 model"):
        load_features(clip[1].replace("clip:", "dinov2:", 1), CPU)
