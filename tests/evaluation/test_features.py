import json
import re
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch_fidelity import feature_extractor_inceptionv3 as fidelity
from torch_fidelity.metric_fid import fid_features_to_statistics

from diffperf.data.dataset import ArrayDataset
from diffperf.evaluation.cache import load_statistics
from diffperf.evaluation.features import load_features, resolve_feature_name
from diffperf.evaluation.results import append_result, filter_results, read_results
from diffperf.evaluation.scorer import Scorer

CPU = torch.device("cpu")


def pixels(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


@pytest.fixture
def download(tmp_path, monkeypatch):
    """The file that stands in for the released Inception weights."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(fidelity, "URL_INCEPTION_V3", (tmp_path / "released.pth").as_uri())
    return tmp_path / "released.pth"


def random_inception():
    with mock.patch.object(fidelity, "load_state_dict_from_url"), mock.patch("torch.nn.Module.load_state_dict"):
        network = fidelity.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        if weight.ndim == 4:  # With torch's own initialisation, the signal would fade away.
            torch.nn.init.kaiming_uniform_(weight, generator=generator)
    return network


@pytest.mark.slow
def test_inception_statistics_are_torch_fidelitys(download):
    network, data = random_inception(), pixels((2, 1, 12, 20))
    torch.save(network.state_dict(), download)
    expected = fid_features_to_statistics(network(torch.from_numpy(data.repeat(3, axis=1)))[0])

    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        key = Scorer("inception", ArrayDataset(data), CPU).key
    assert torch.equal(state, torch.get_rng_state())
    statistics = load_statistics(key)
    covariance = statistics.spread.T @ statistics.spread  # So few images are kept as a factor.
    for ours, theirs in ((statistics.mean, expected["mu"]), (covariance, expected["sigma"])):
        assert np.linalg.norm(ours.numpy() - theirs) < 1e-4 * np.linalg.norm(theirs)
    assert Scorer(f"inception:{download}", ArrayDataset(data), CPU).key == key


def test_a_failed_download_names_the_alternatives_in_one_line(download):
    with pytest.raises(OSError, match=r"\Acannot get the Inception weights.*inception:PATH.*dinov2.*pixels.*\Z"):
        load_features("inception", CPU)


class Marker:
    """Creates a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("local", [True, False])
def test_no_pickle_is_executed(download, tmp_path, local):
    torch.save({"fc.bias": Marker(tmp_path / "ran")}, download)
    with pytest.raises(ValueError, match="not torch-fidelity's file"):
        load_features(f"inception:{download}" if local else "inception", CPU)
    assert not (tmp_path / "ran").exists()


def original_positions(embedding):
    """Keys' cubic with a = -0.75, in float64, at the places where a scale of 16.1 / 37 puts 16 patches among 37."""
    places = (np.arange(16) + 0.5) * 37 / 16.1 - 0.5
    taps = np.arange(-2, 39)
    d = np.abs(places[:, None] - taps)
    weights = np.where(d <= 1, 1.25 * d**3 - 2.25 * d**2 + 1, np.where(d < 2, -0.75 * (d - 1) * (d - 2) ** 2, 0))
    weights = torch.from_numpy(weights @ np.eye(37)[taps.clip(0, 36)])
    grid = torch.einsum("yi,xj,ijd->yxd", weights, weights, embedding[0, 1:].double().view(37, 37, -1))
    return torch.cat([embedding[:, :1], grid.flatten(0, 1)[None].float()], dim=1)


def class_token(network, pixel_values, positions):
    with torch.no_grad(), mock.patch.object(network.embeddings, "interpolate_pos_encoding", return_value=positions):
        return network(pixel_values).last_hidden_state[:, 0]


def test_dinov2_resizes_its_position_embedding_as_the_original_does(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 518, "patch_size": 14}
    network = Dinov2Model(Dinov2Config(**sizes, initializer_range=1.0)).eval().requires_grad_(False)
    network.embeddings.position_embeddings.normal_(std=10)
    network.embeddings.patch_embeddings.projection.weight.div_(10)
    network.save_pretrained(tmp_path)
    images = torch.from_numpy(pixels((2, 3, 224, 224)))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = (images / 255 - mean) / deviation
    expected = class_token(network, x, original_positions(network.embeddings.position_embeddings))
    torch.testing.assert_close(load_features(f"dinov2:{tmp_path}", CPU).extract(images), expected, atol=1e-4, rtol=0)
    assert (network(x).pooler_output - expected).abs().max() > 1e-2


@pytest.mark.filterwarnings("ignore:.*biased upwards")
def test_results_from_transformers_positions_are_kept_apart(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 518, "patch_size": 14}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained(tmp_path)
    name, data = f"dinov2:{tmp_path}", ArrayDataset(pixels((2, 1, 4, 4)))
    scorer = Scorer(name, data, CPU)
    with mock.patch("diffperf.evaluation.features._resize_positions", lambda positions, side: positions):
        assert Scorer(name, data, CPU).key != scorer.key
    new = scorer.score([np.zeros((2, 1, 4, 4))])
    new |= dict.fromkeys(["reference_key", "seed", "reference", "step", "checkpoint", "sampling_steps"], 0)
    new |= {"network_calls": 1, "sampling": {}}
    old = {field: value for field, value in new.items() if field != "positions"}
    (tmp_path / "evaluations.jsonl").write_text(json.dumps(old | {"version": 1, "distance": -1}))
    append_result(tmp_path, new)
    results = read_results(tmp_path)
    assert results[0]["features"] == f"{name} with transformers' positions"
    assert [result["distance"] for result in filter_results(results, {"features": name})] == [new["distance"]]


@pytest.mark.slow
def test_dinov2_features_are_the_class_token_of_the_complete_image():
    from transformers import BitImageProcessor, Dinov2Model

    images = pixels((2, 3, 20, 300))
    features = load_features("dinov2:facebook/dinov2-small", CPU).extract(torch.from_numpy(images))
    resized = [Image.fromarray(x.transpose(1, 2, 0)).resize((224, 224), Image.Resampling.BICUBIC) for x in images]
    processor = BitImageProcessor.from_pretrained("facebook/dinov2-small", do_resize=False, do_center_crop=False)
    network = Dinov2Model.from_pretrained("facebook/dinov2-small", use_kernels=False)
    positions = original_positions(network.embeddings.position_embeddings.data)
    expected = class_token(network, processor(resized, return_tensors="pt").pixel_values, positions)
    torch.testing.assert_close(features, expected, atol=1e-3, rtol=0)
    assert features.shape == (2, 384) and resolve_feature_name("dinov2") == "dinov2:facebook/dinov2-large"


def test_other_weights_in_the_same_directory_get_another_key(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    network, keys = Dinov2Model(Dinov2Config(hidden_size=4, num_hidden_layers=1, num_attention_heads=1)), []
    for change in (0, 0, 1):
        network.layernorm.bias.data[0] += change
        network.save_pretrained(tmp_path / "model")
        keys.append(Scorer(f"dinov2:{tmp_path / 'model'}", ArrayDataset(pixels((2, 1, 4, 4))), CPU).key)
    assert keys[0] == keys[1] != keys[2]


def test_a_directory_without_dinov2_is_rejected(tmp_path):
    from transformers import ViTConfig, ViTModel

    with pytest.raises(OSError, match=rf"\Acannot load the DINOv2 model {re.escape(str(tmp_path))}.*\Z"):
        load_features(f"dinov2:{tmp_path}", CPU)
    ViTModel(ViTConfig(hidden_size=4, num_hidden_layers=1, num_attention_heads=1)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a whole DINOv2 model"):
        load_features(f"dinov2:{tmp_path}", CPU)
