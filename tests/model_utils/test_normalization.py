"""Data in any units trains as scaled data does."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from diffperf import Trainer, samplers
from diffperf.model_utils.normalization import compute_normalization
from diffperf.objectives import EDM, IMM, TD, MeanFlow
from tests.training.own_networks import MLP, POINTS

MEAN, DEVIATION = torch.tensor([420.0, -3e-3, 0.0]), torch.tensor([35.0, 1e-3, 5.0])


def trainer_of(objective, **options):
    torch.manual_seed(0)
    return Trainer(MLP(times=1 if isinstance(objective, EDM) else 2), objective, **options)


@pytest.mark.parametrize("objective", [IMM(), MeanFlow(), TD(), EDM()], ids=lambda objective: type(objective).__name__)
def test_samples_are_the_same_in_any_units(objective):
    def samples(mean, deviation):
        trainer = trainer_of(objective)
        for seed in range(3):
            trainer.step(mean + deviation * torch.randn(32, 3, generator=torch.Generator().manual_seed(seed)))
        return (trainer.sample(POINTS, 2) - mean) / deviation

    assert_close(samples(MEAN, DEVIATION), samples(-7.0, 20.0), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(("shape", "features"), [((), ()), ((5,), (5,)), ((4, 2), (4, 2)), ((4, 3, 3), (4, 1, 1))])
def test_elements_or_channels_get_mean_0_and_deviation_half(shape, features):
    data = 100 * torch.rand(features) + (5 + 5 * torch.rand(features)) * torch.randn(200, *shape)
    units = compute_normalization(data)
    mapped, axes = units.to_model(data), (0, 2, 3) if len(shape) == 3 else 0
    assert units.mean.shape == features
    assert mapped.mean(axes).abs().max() < 1e-4 and (mapped.std(axes) - 0.5).abs().max() < 0.01
    assert_close(units.to_data(mapped), data)


def test_data_that_is_near_already_and_a_stated_deviation_are_left_alone():
    strokes = torch.where(torch.rand(32, 1, 8, 8) < 0.05, torch.rand(32, 1, 8, 8), -1.0)
    for data in (strokes, strokes.flatten(1), torch.rand(2, 3, 8, 8), 0.5 * torch.randn(16, 100)):
        assert compute_normalization(data).to_model(data) is data
    assert compute_normalization(1e-3 * torch.randn(8, 4, 8, 8)).mean is not None
    trainer = trainer_of(IMM(sigma_data=35.0))
    trainer.step(MEAN + POINTS)
    assert trainer.units.mean is None


def test_constants_single_samples_and_bad_rows_are_safe():
    trainer = trainer_of(EDM())
    trainer.step(torch.full((1, 3), torch.nan))
    for row in POINTS:
        assert trainer.step((MEAN + torch.tensor([35.0, 0, 0]) * row)[None]).isfinite()
    assert trainer.units.scale[0].item() == pytest.approx(70 * POINTS[:, 0].std(correction=0).item(), rel=1e-4)
    assert trainer.units.scale[1].item() == pytest.approx(6e-3) and trainer.sample(POINTS, 2).isfinite().all()


@pytest.mark.parametrize(("later", "word"), [(1000.0, "larger"), (0.001, "narrower")])
def test_an_unrepresentative_first_batch_stops_with_a_remedy_that_works(later, word):
    first, rest = 5 * POINTS, 5 * later * POINTS
    trainer = trainer_of(EDM())
    trainer.step(first)
    with pytest.raises(ValueError, match=f"{word}.*measure_units"):
        for _ in range(30):
            trainer.step(rest)
    trainer = trainer_of(EDM())
    trainer.measure_units(torch.cat([first, rest]))
    for batch in (first, *[rest] * 30):
        assert trainer.step(batch).isfinite()


@pytest.mark.parametrize("size", [4, 16])
def test_the_units_travel_with_the_checkpoint(size, tmp_path):
    first, second = trainer_of(IMM()), trainer_of(IMM())
    first.step(MEAN + DEVIATION * POINTS[:size])
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert torch.equal(first.sample(POINTS), second.sample(POINTS))
    assert first.step(MEAN - DEVIATION * POINTS) == second.step(MEAN - DEVIATION * POINTS)
    with pytest.raises(ValueError, match="measured units"):
        trainer_of(IMM(sigma_data=0.5)).load(tmp_path / "state")


def test_the_public_samplers_know_how_a_network_was_trained():
    class Shifted(MLP):
        def forward(self, x, t, s, shift):
            return super().forward(x, t, s) + shift

    trainer, shift = Trainer(Shifted(), IMM(parameterization="euler_fm")), torch.ones(1, 3)
    trainer.step(MEAN + DEVIATION * POINTS, shift=shift)
    network = partial(trainer.average, shift=shift)
    assert torch.equal(samplers.pushforward(network, POINTS, 3), trainer.sample(POINTS, 3, shift=shift))
    with pytest.raises(ValueError, match="trained with parameterization euler_fm"):
        samplers.pushforward(network, POINTS, parameterization="simple_edm")
    with pytest.raises(ValueError, match="learnt a jump"):
        samplers.mean_velocity(network, POINTS)
