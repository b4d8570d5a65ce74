"""Sampling as the commands do it, from networks that are exact for Gaussian data."""

import numpy as np
import pytest
import torch
from torch import nn

from diffperf.commands.messages import handle_user_errors
from diffperf.data.dataset import DataSummary
from diffperf.objectives.td import TDSettings
from diffperf.runs.build import build_objective
from diffperf.runs.config import Config
from diffperf.runs.model import Sampling, TrainedModel
from diffperf.runs.resolve import resolve_config

STD = 0.1
MEANS = torch.tensor([-0.3, 0.1, 0.2])
MEAN_WITHOUT_LABEL = 0.05


class ExactDenoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = nn.Parameter(torch.cat([MEANS, torch.tensor([MEAN_WITHOUT_LABEL])]))

    def forward(self, scaled, time, labels=None):
        mean = MEAN_WITHOUT_LABEL if labels is None else self.means[labels][:, None, None, None]
        sigma = (4 * time).exp()[:, None, None, None]
        norm = sigma**2 + 0.25
        x = scaled * norm.sqrt()
        denoised = mean + (x - mean) * STD**2 / (STD**2 + sigma**2)
        return (denoised - 0.25 / norm * x) * norm.sqrt() / (0.5 * sigma)


def build_model(network, config, side=32):
    return TrainedModel(network, resolve_config(config), DataSummary(1, (1, side, side), "", classes=3))


def draw(model, num=6, batch_size=6, steps=None, **sampling):
    return np.concatenate(
        list(model.generate_samples(num=num, batch_size=batch_size, steps=steps, sampling=Sampling(**sampling)))
    )


@pytest.mark.parametrize(
    ("family", "steps", "sampling"),
    [
        ("edm", 40, {}),
        ("edm", 200, {"churn": 20}),
        ("ve", 400, {}),
        ("vp", 1000, {}),
        ("vp", 200, {"sampler": "heun"}),
        ("ddpm", 1000, {}),
        ("ddim", 1000, {}),
        ("ddim", 1000, {"eta": 0.5}),
    ],
)
def test_each_family_samples_its_data(family, steps, sampling):
    model = build_model(ExactDenoiser(), Config("td", td=TDSettings(family=family)))
    samples = draw(model, steps=steps, **sampling)
    assert samples.mean() == pytest.approx(MEAN_WITHOUT_LABEL, abs=0.005)
    assert samples.std() == pytest.approx(STD, rel=0.06)


@pytest.mark.parametrize(
    ("sampling", "means"),
    [
        ({}, [-0.3, 0.1, 0.2] * 2),
        ({"label": 2}, [0.2] * 6),
        ({"guidance": 0}, [MEAN_WITHOUT_LABEL] * 6),
        ({"guidance": 2, "label": 0}, [2 * -0.3 - MEAN_WITHOUT_LABEL] * 6),
    ],
)
def test_labels_and_guidance_move_the_mean(sampling, means):
    model = build_model(ExactDenoiser(), Config("edm", labels=True, label_dropout=0.1))
    assert draw(model, batch_size=4, **sampling).mean(axis=(1, 2, 3)) == pytest.approx(means, abs=0.015)


@pytest.mark.parametrize(
    ("config", "sampling", "calls"),
    [
        (Config("imm", labels=True, label_dropout=0.1), {"sampler": "restart", "grid": "edm", "guidance": 1.5}, 6),
        (Config("consistency"), {}, 3),
        (Config("meanflow", labels=True, label_dropout=0.1), {"guidance": 1.5}, 6),
        (Config("edm"), {"churn": 5}, 5),
        (Config("td", td=TDSettings(family="ddpm")), {}, 3),
    ],
)
def test_a_stochastic_samplers_noise_depends_only_on_seed_and_index(config, sampling, calls, make_network):
    options, seen = build_objective(config).get_network_options(), []
    model = build_model(make_network(shape=(1, 4, 4), classes=3 * config.labels, **options), config, side=4)
    together = draw(model, 5, 5, steps=3, **sampling)
    model.network.register_forward_hook(lambda *_: seen.append(1))
    np.testing.assert_allclose(draw(model, 4, 3, steps=3, **sampling), together[:4], atol=1e-4)
    assert len(seen) / 2 == model.count_network_calls(3, Sampling(**sampling)) == calls
    assert len(np.unique(together.round(3), axis=0)) == 5


@pytest.mark.parametrize(
    ("config", "sampling", "message"),
    [
        (Config("imm"), {"sampler": "heun"}, "pushforward, restart"),
        (Config("imm"), {"churn": 1}, "--churn does not apply"),
        (Config("edm"), {"grid": "edm"}, "--grid does not apply"),
        (Config("edm"), {"label": 1}, "--labels"),
        (Config("edm", labels=True), {"label": 3}, "between 0 and 2"),
        (Config("edm", labels=True), {"guidance": 2}, "--label-dropout"),
        (Config("gmmn"), {}, "no flow map"),
        (Config("consistency"), {"sampler": "pushforward"}, "no flow map"),
    ],
)
def test_options_that_do_not_fit_the_run_are_rejected(config, sampling, message):
    with pytest.raises(SystemExit, match=message), handle_user_errors():
        draw(build_model(ExactDenoiser(), config), steps=2, **sampling)
