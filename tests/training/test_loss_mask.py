"""Padding reaches neither the loss nor the normalisation statistics."""

import copy

import pytest
import torch
from torch.testing import assert_close

from diffperf import Trainer
from diffperf.objectives import EDM, IMM, TD, MeanFlow
from tests.training.own_networks import MLP

SEQUENCES = torch.tensor([400.0, -3.0]) + torch.tensor([30.0, 0.1]) * torch.randn(
    18, 4, 2, generator=torch.Generator().manual_seed(0)
)
MASK = (torch.arange(4) <= torch.arange(18)[:, None] % 4)[:, :, None]
each_objective = pytest.mark.parametrize(("objective", "times"), [(IMM(), 2), (MeanFlow(), 2), (TD(), 1), (EDM(), 1)])


def train(network, objective, x0, loss_mask):
    trainer = Trainer(copy.deepcopy(network), objective, accumulate=2, seed=0)
    losses = [trainer.step(x0, loss_mask=loss_mask) for _ in range(4)]
    assert trainer.update.applied == 4
    return losses, trainer.held_out_loss(x0, loss_mask=loss_mask), trainer.units, trainer.update.state_dict()


@each_objective
def test_the_values_of_the_padding_change_no_bit(objective, times):
    network = MLP(size=8, times=times)
    results = [train(network, objective, SEQUENCES.where(MASK, padding), MASK) for padding in (0.0, 1e9, torch.nan)]
    assert_close(results[1:], results[:2], rtol=0, atol=0)


@each_objective
def test_a_mask_that_is_all_true_changes_no_bit(objective, times):
    network = MLP(size=8, times=times)
    assert_close(*(train(network, objective, SEQUENCES, mask) for mask in (MASK | True, None)), rtol=0, atol=0)


def test_the_statistics_are_those_of_the_valid_elements():
    trainer = Trainer(MLP(size=8), IMM())
    trainer.measure_units(SEQUENCES.where(MASK, 0.0), loss_mask=MASK)
    for position in range(4):
        valid = SEQUENCES[MASK[:, position, 0], position].double()
        assert_close(trainer.units.mean[position], valid.mean(0).float())
        assert_close(trainer.units.scale[position], 2 * valid.std(0, correction=0).float())


def test_a_position_that_is_always_padding_takes_the_statistics_of_its_channel():
    trainer = Trainer(MLP(size=8), IMM())
    trainer.step(SEQUENCES, loss_mask=torch.arange(4)[:, None] < 3)
    assert_close(trainer.units.mean[3], SEQUENCES[:, :3].double().mean((0, 1)).float())
    assert all(trainer.step(SEQUENCES).isfinite() for _ in range(5))


def test_the_mask_is_flipped_with_the_image_and_rejected_with_augmentation():
    images, mask = torch.rand(16, 1, 2, 2) + 1, torch.tensor([True, False])

    class Recording(EDM):
        def make_inputs(self, x0, draws, backend):
            seen.append(x0)
            return super().make_inputs(x0, draws, backend)

    seen = []
    Trainer(MLP(size=4, times=1), Recording(sigma_data=1.0), flips=True).step(images, loss_mask=mask)
    assert torch.equal(seen[0].sum(3), images[..., 0]) and 0 < seen[0][:, 0, 0, 1].count_nonzero() < 16
    with pytest.raises(ValueError, match=r"augment.*loss_mask"):
        Trainer(MLP(size=4, times=1), EDM(), augment=0.5).step(images, loss_mask=mask)
