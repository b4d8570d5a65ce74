"""Accumulation, labels, augmentation and the loss by time bin, within one step."""

import copy

import pytest
import torch
from torch.testing import assert_close

import diffperf
from diffperf.data.augment import augment
from diffperf.objectives import EDM, GMMN, IMM, TD, MeanFlow
from diffperf.training.trainer import Trainer
from tests.training.own_networks import MLP, POINTS, make_stateful_network

OBJECTIVES = [IMM(k=6), TD(), EDM(), TD(family="ddpm", span=20, stride=1)]
IMAGES = torch.rand(24, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
LABELS = torch.arange(24) % 5


def get_class_name(objective):
    return type(objective).__name__


@pytest.fixture
def make_image_trainer(make_network):
    def make(objective, dropout=0.0, **options):
        second_time = "identity" if isinstance(objective, IMM) else None
        network = make_network(
            second_time=second_time, classes=5, augment_labels=9 * ("augment" in options), dropout=dropout
        )
        return Trainer(network, objective, **options)

    return make


def record_calls(network):
    calls = []
    network.register_forward_hook(lambda _, inputs, options, output: calls.append((inputs, options)), with_kwargs=True)
    return calls


@pytest.mark.parametrize("objective", [*OBJECTIVES, GMMN(particles=8)], ids=get_class_name)
def test_accumulation_gives_the_large_batchs_gradient(objective, make_image_trainer):
    def outcome(accumulate):
        trainer = make_image_trainer(objective, accumulate=accumulate, flips=True, augment=0.5, condition_dropout=0.3)
        torch.manual_seed(0)
        loss = trainer.backward(IMAGES.contiguous(memory_format=torch.channels_last), {"labels": LABELS})
        return torch.cat([p.grad.flatten() for p in trainer.network.parameters()]), loss, trainer.loss_histogram

    (whole, *whole_log), (summed, *summed_log) = outcome(1), outcome(3)
    assert (summed - whole).norm() < 1e-4 * whole.norm()
    assert_close(summed_log, whole_log, rtol=1e-4, atol=0)


def test_each_part_has_its_own_dropout_masks_which_its_target_shares(make_image_trainer):
    trainer = make_image_trainer(IMM(), dropout=0.2, accumulate=3)
    calls = record_calls(trainer.network)
    trainer.step(IMAGES, labels=LABELS)
    seeds = [options["seed"].item() for _, options in calls]
    assert seeds[0::2] == seeds[1::2] and len(set(seeds)) == 3


def test_only_the_student_loses_labels_and_both_passes_are_told_the_augmentation(make_image_trainer):
    trainer = make_image_trainer(IMM(), augment=0.5, condition_dropout=0.5)
    calls = record_calls(trainer.network)
    trainer.step(IMAGES, labels=LABELS)
    (_, target), (_, student) = calls
    dropped = student["labels"] == 5
    assert torch.equal(target["labels"], LABELS) and torch.equal(student["labels"][~dropped], LABELS[~dropped])
    assert 4 < dropped.sum() < 20
    assert torch.equal(target["augment"], student["augment"]) and student["augment"].any()


def test_flips_are_hidden_from_the_network_and_the_augmentation_is_not(make_image_trainer):
    def vary(**options):
        class Recording(EDM):
            def make_inputs(self, x0, draws, backend):
                seen.append(x0)
                return super().make_inputs(x0, draws, backend)

        seen, trainer = [], make_image_trainer(Recording(), **options)
        calls = record_calls(trainer.network)
        trainer.step(IMAGES)
        return seen[0], calls[0][1]

    x0, student = vary(flips=True)
    kept, mirrored = ((x0 == images).flatten(1).all(1) for images in (IMAGES, IMAGES.flip(3)))
    assert (kept ^ mirrored).all() and 4 < kept.sum() < 20 and student.keys() == {"seed"}
    x0, student = vary(augment=0.5)
    assert torch.equal(x0, augment(IMAGES, student["augment"]))


@pytest.mark.parametrize("objective", OBJECTIVES, ids=get_class_name)
def test_time_bins_are_equally_likely_and_run_from_little_noise_to_much(objective):
    x0 = torch.zeros(40_000, 1)
    draws = objective.sample_times_and_noise(x0)
    quantiles, times = objective.compute_time_quantile(draws), objective.make_inputs(x0, draws, "auto").student[1]
    assert_close(quantiles.float().histc(10, 0, 1) / len(quantiles), torch.full((10,), 0.1), atol=0.01, rtol=0)
    assert (times[:: len(times) // len(quantiles)][quantiles.argsort()].diff() > -1e-4).all()


def test_the_tally_puts_each_loss_in_its_bin(make_image_trainer):
    class LossIsQuantile(EDM):
        def loss(self, f, f_target, inputs, backend):
            return self.compute_time_quantile(inputs[2:]) + 0 * f.sum()

    trainer = make_image_trainer(LossIsQuantile())
    losses = [trainer.step(IMAGES, labels=LABELS) for _ in range(4)]
    sums, counts = trainer.loss_histogram
    assert (10 * sums / counts).floor().tolist() == list(range(10))
    assert counts.sum() == 96 and sums.sum().item() / 96 == pytest.approx(sum(losses).item() / 4)


def compute_gradient(network, objective, x0=POINTS, conditions=None, mask=None, **settings):
    trainer = Trainer(copy.deepcopy(network), objective, **settings)
    torch.manual_seed(0)
    loss = trainer.backward(x0, conditions or {}, mask)
    gradients = [parameter.grad.flatten() for parameter in trainer.network.parameters() if parameter.grad is not None]
    return torch.cat([loss[None], *gradients])


def test_accumulate_above_the_group_count_is_an_error_except_in_a_later_short_batch():
    trainer = Trainer(MLP(), IMM(), accumulate=4)
    calls = record_calls(trainer.network)
    with pytest.raises(ValueError, match=r"`accumulate` is 4.* 1 group.*micro_batch_size"):
        trainer.step(POINTS[:4])
    trainer.step(POINTS)
    calls.clear()
    trainer.step(POINTS[:4])
    assert [len(inputs[0]) for inputs, _ in calls] == [4, 4]  # The target's pass and the student's.


@pytest.mark.parametrize("settings", [{"accumulate": 3}, *({"micro_batch_size": size} for size in (1, 3, 9))], ids=str)
@pytest.mark.parametrize(
    ("objective", "times"), [(IMM(k=4), 2), (IMM(target="tangent"), 2), (MeanFlow(), 2), (TD(), 1)]
)
def test_uneven_parts_and_micro_batches_give_the_whole_batchs_gradient(objective, times, settings):
    network, mask = MLP(times=times), torch.rand(16, 3) < 0.8
    expected = compute_gradient(network, objective, mask=mask)
    assert (compute_gradient(network, objective, mask=mask, **settings) - expected).norm() < 1e-4 * expected.norm()


def test_no_pass_exceeds_the_micro_batch_size_even_the_teachers():
    class Timed(MLP):
        def __init__(self):
            super().__init__(times=1)
            self.time = torch.nn.Linear(1, 1)

        def forward(self, x, t, shift):
            sizes.append(len(x))
            return super().forward(x + shift, self.time(t[:, None])[:, 0])

    sizes, network = [], diffperf.convert(Timed(), "flow", IMM(k=4), time_embedding="time")
    options = {"conditions": {"shift": POINTS.flip(0)}, "teacher": True, "guidance": 2.0, "unconditional": {"shift": 0}}
    expected = compute_gradient(network, IMM(), **options)
    sizes.clear()
    actual = compute_gradient(network, IMM(), micro_batch_size=1, **options)
    assert set(sizes) == {1} and (actual - expected).norm() < 1e-4 * expected.norm()


def test_both_phases_of_a_micro_batch_share_their_dropout_and_update_buffers_once(make_image_trainer):
    ours, own = (
        make_image_trainer(IMM(), dropout=0.3, micro_batch_size=2),
        Trainer(make_stateful_network(), IMM(), micro_batch_size=2),
    )
    for trainer, x0 in ((ours, IMAGES[:4]), (own, POINTS[:4])):
        outputs = []
        trainer.network.register_forward_hook(lambda module, inputs, output, outputs=outputs: outputs.append(output))
        trainer.step(x0)
        assert len(outputs) == 6
        assert_close(outputs[4:], outputs[1:4:2])
    assert own.network.layers[1].num_batches_tracked == 2
