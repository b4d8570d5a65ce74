import copy
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from diffperf.objectives import GMMN, IMM, shared_dropout
from diffperf.objectives.micro_batches import backward_in_micro_batches
from tests.training.own_networks import MLP


def run_objective(objective, network, inputs):
    def run_target(*arguments):
        with torch.no_grad(), shared_dropout("cpu"):
            return network(*arguments)

    return objective.run_networks(network, run_target, inputs)


def run_micro_batches(objective, network, inputs, micro_batch_size):
    return backward_in_micro_batches(
        inputs,
        micro_batch_size,
        network=network,
        run_networks=lambda rows, part: run_objective(objective, network, part),
        backward_loss=lambda f, f_target: objective.loss(f, f_target, inputs.loss, "reference").sum().backward(),
        backward_student=lambda rows, part, gradient: network(*part.student).backward(gradient),
    )


def prepare_group(objective, mask=None):
    x0 = torch.randn(4, 3, dtype=torch.float64)
    return objective.prepare_inputs(x0, objective.sample_times_and_noise(x0), "reference", mask)


@pytest.mark.parametrize("objective", [IMM(), IMM(target="tangent"), GMMN(particles=4)])
@pytest.mark.parametrize("micro_batch_size", [1, 3])
@pytest.mark.parametrize("mask", [None, torch.ones(4, 3, dtype=torch.bool).tril()])
def test_the_gradient_is_that_of_the_whole_group(objective, micro_batch_size, mask):
    network, inputs = MLP().double(), prepare_group(objective, mask)
    loss = objective.loss(*run_objective(objective, network, inputs), inputs.loss, "reference").sum()
    expected = torch.autograd.grad(loss, list(network.parameters()))
    run_micro_batches(objective, network, inputs, micro_batch_size)
    assert_close([parameter.grad for parameter in network.parameters()], list(expected), rtol=1e-7, atol=1e-12)


def test_both_phases_sample_the_same_dropout_masks():
    objective, network = IMM(), MLP(nn.Dropout(0.5)).double()
    inputs, twin = prepare_group(objective), copy.deepcopy(network)
    with shared_dropout("cpu"):
        outputs = [run_objective(objective, twin, inputs.select_rows(slice(row, row + 1))) for row in range(4)]
    objective.loss(*map(torch.cat, zip(*outputs, strict=True)), inputs.loss, "reference").sum().backward()
    run_micro_batches(objective, network, inputs, 1)
    assert_close(*([parameter.grad for parameter in each.parameters()] for each in (network, twin)))


def test_the_activations_of_one_sample_are_alive_at_a_time():
    objective, network, activations, alive_row_counts = IMM(), MLP().double(), [], []

    def count_alive_rows(module, inputs, output):
        activations.append(weakref.ref(output))
        alive_row_counts.append(sum(len(tensor) for reference in activations if (tensor := reference()) is not None))

    network.layers[0].register_forward_hook(count_alive_rows)
    run_micro_batches(objective, network, prepare_group(objective), 1)
    assert alive_row_counts == [1] * 12  # The target, the student, and the student again.
