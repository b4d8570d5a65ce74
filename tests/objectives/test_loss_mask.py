"""`loss_mask` keeps padding out of every objective's loss."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from diffperf import ops
from diffperf.objectives import EDM, GMMN, IMM, TD, Consistency, MeanFlow

OBJECTIVES = [
    IMM(),
    IMM(target="tangent"),
    Consistency(),
    GMMN(particles=4),
    MeanFlow(),
    MeanFlow(guidance=2.0),
    EDM(),
    TD(),
    TD(family="vp", coupling="shared"),
]
MASK = (torch.arange(7) < torch.tensor([7, 3, 5, 1, 0, 6])[:, None])[:, :, None]  # Six samples do not fill two groups.


class TokenNetwork(nn.Module):
    """Each output token depends on its own input token, and on all of them if `mixes_tokens`."""

    def __init__(self, mixes_tokens):
        super().__init__()
        self.layer, self.mixes_tokens = nn.Linear(2, 2), mixes_tokens

    def forward(self, x, *times, gain=1.0, output_offset=0.0):
        h = x + x.mean(1, keepdim=True) if self.mixes_tokens else x
        return gain * self.layer(h + sum(times)[:, None, None]).tanh() + output_offset


def compute_loss_and_gradients(objective, network, x0, **options):
    if objective.guides_target:
        options |= {"gain": 1.0, "unconditional": {"gain": 0.5}}
    torch.manual_seed(1)
    loss = objective(network, x0, **options)
    return loss, torch.autograd.grad(loss, list(network.parameters()))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_padded_data_and_outputs_never_reach_the_loss(objective):
    network, x0, garbage = TokenNetwork(True), torch.randn(6, 7, 2), torch.where(MASK, 0, torch.nan)
    offset = {"output_offset": garbage} if objective.takes_conditions else {}
    expected = compute_loss_and_gradients(objective, network, x0, loss_mask=MASK)
    assert_close(
        compute_loss_and_gradients(objective, network, x0 + garbage, loss_mask=MASK, **offset), expected, atol=0, rtol=0
    )
    assert expected[0] != compute_loss_and_gradients(objective, network, x0)[0]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_mask_that_is_all_true_changes_no_bit(objective):
    network, x0 = TokenNetwork(True), torch.randn(8, 2, 41).transpose(1, 2)
    masked = compute_loss_and_gradients(objective, network, x0, loss_mask=torch.ones(8, 41, 2, dtype=torch.bool))
    assert_close(masked, compute_loss_and_gradients(objective, network, x0), atol=0, rtol=0)


@pytest.mark.parametrize("objective", [EDM(), TD(), TD(family="ddpm"), MeanFlow()])
def test_a_padded_sample_has_the_squared_error_of_its_valid_elements(objective):
    network, x0 = TokenNetwork(False).double(), torch.randn(6, 7, 2, dtype=torch.float64)

    def compute_losses(x0, random_inputs, mask):
        inputs = objective.prepare_inputs(x0, random_inputs, "reference", mask)
        outputs = objective.run_networks(network, network, inputs)
        return objective.rescale_losses(objective.loss(*outputs, inputs.loss, "reference"), mask)

    random_inputs = objective.sample_times_and_noise(x0)
    losses = compute_losses(x0, random_inputs, MASK.expand_as(x0))
    for row, length in enumerate(MASK.sum((1, 2)).tolist()):
        own_random_inputs = tuple(
            draw[row, None, :length] if draw.ndim == 3 else draw[row, None] for draw in random_inputs
        )
        expected = (
            compute_losses(x0[row, None, :length], own_random_inputs, None)[0] if length else losses.new_zeros(())
        )
        assert_close(losses[row], expected)


def test_imm_compares_the_samples_with_zeros_as_padding():
    objective, network, x0, mask = IMM(a=1, b=4), TokenNetwork(True), torch.randn(4, 7, 2), MASK[:4]
    loss, _ = compute_loss_and_gradients(objective, network, x0, loss_mask=mask)
    torch.manual_seed(1)
    t, r, s, noise = objective.sample_times_and_noise(x0)
    x0, noise = x0.double() * mask, noise.double() * mask
    inputs, network = objective.make_inputs(x0, (t, r, s, noise), "reference"), network.double()
    expected = ops.imm_loss(network(*inputs.student) * mask, network(*inputs.target) * mask, x0, noise, t, r, s)
    assert_close(loss, expected[0].float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("mask", "message"), [(MASK.float(), "boolean"), ([True], "boolean"), (MASK[:, :, 0], "does not broadcast")]
)
def test_an_invalid_mask_is_rejected(mask, message):
    with pytest.raises((TypeError, ValueError), match=f"loss_mask.*{message}"):
        EDM()(TokenNetwork(False), torch.randn(6, 7, 2), loss_mask=mask)
