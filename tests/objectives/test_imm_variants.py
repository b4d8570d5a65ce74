"""Each part of IMM, built from its flags, on data whose right answer is known."""

import math

import pytest
import torch
from torch.testing import assert_close

from diffperf import ops
from diffperf.objectives.registry import OBJECTIVES
from diffperf.reference.schedules import compute_alpha_sigma, compute_flow_map_coefficients
from tests.objectives.inputs import sample_inputs

POINT = torch.tensor([0.4, -0.7, 0.1])
JUMPS = [
    ("fm", "identity"),
    ("fm", "simple_edm"),
    ("fm", "euler_fm"),
    ("cosine", "identity"),
    ("cosine", "simple_edm"),
]


def build(objective="imm", **flags):
    return OBJECTIVES[objective](**{"k": 6} | flags).with_defaults()


def compute_loss(objective, network, x0):
    torch.manual_seed(0)
    student, target, inputs = sample_inputs(objective, x0)
    return objective.loss(network(*student), target and network(*target), inputs, "auto")


def build_exact_network(schedule, parameterization, point):
    """For data that is one point, the exact flow map keeps the noise and shrinks it."""

    def network(scaled, t, s):
        t, s = t[:, None], s[:, None]
        (alpha_t, sigma_t), (alpha_s, sigma_s) = compute_alpha_sigma(t, schedule), compute_alpha_sigma(s, schedule)
        x = scaled * 0.5 * torch.hypot(alpha_t, sigma_t)
        c_skip, c_out = compute_flow_map_coefficients(s, t, schedule, parameterization, 0.5)
        jumped = alpha_s * point + sigma_s / sigma_t * (x - alpha_t * point)
        return torch.where(s == t, 0, (jumped - c_skip * x) / c_out).float()

    return network


@pytest.mark.parametrize(("schedule", "parameterization"), JUMPS)
@pytest.mark.parametrize(
    ("objective", "flags"),
    [
        ("imm", {"mapping": "eta", "kernel": "laplace", "particles": 4}),
        ("imm", {"mapping": "t", "kernel": "rbf", "particles": 3}),
        ("imm", {"mapping": "lambda", "kernel": "energy", "particles": 96}),
        ("imm", {"mapping": "inverse_eta", "kernel": "quadratic", "particles": 2}),
        ("consistency", {"kernel": "pseudo_huber"}),
        ("consistency", {"kernel": "quadratic"}),
        ("gmmn", {}),
    ],
)
def test_the_exact_network_has_no_loss(objective, flags, schedule, parameterization):
    objective, x0 = (
        build(objective, schedule=schedule, parameterization=parameterization, **flags),
        POINT.repeat(192, 1),
    )
    right, wrong = (
        compute_loss(objective, build_exact_network(schedule, parameterization, p), x0) for p in (POINT, -POINT)
    )
    assert right.shape == (192 // objective.particles,)
    assert right.abs().mean() < 1e-4 * wrong.mean()


@pytest.mark.parametrize(
    "flag",
    [
        {"schedule": "cosine"},
        {"parameterization": "euler_fm"},
        {"mapping": "lambda"},
        {"k": 7},
        {"min_gap": 0.1},
        {"t_min": 0.1},
        {"kernel": "rbf"},
        {"bandwidth": 2},
        {"c": 0.5},
        {"a": 1},
        {"b": 1},
    ],
    ids=str,
)
def test_every_flag_reaches_the_loss(flag):
    x0, base = torch.randn(32, 3), {"kernel": "pseudo_huber"}
    plain, changed = (compute_loss(build(**flags), lambda x, t, s: x.sin(), x0) for flags in (base, base | flag))
    assert not torch.allclose(plain, changed, rtol=0.01, atol=0)


def test_consistency_training_compares_two_predictions_of_the_data():
    objective, x0 = build("consistency", t_min=0.0, parameterization="identity"), torch.randn(64, 12).double()
    (_, t, s), (_, r, _), inputs = sample_inputs(objective, x0)
    assert (s == 0).all() and (r < t).all()
    assert_close(r / (1 - r), (t / (1 - t) - 0.994 / 0.006 / 2**6).clamp(min=0))

    # With the identity parameterisation the output is the predicted data, and at r = 0 that is the data itself.
    f, f_target, c = torch.randn_like(x0), torch.randn_like(x0), 0.00054 * math.sqrt(12)
    gap = f - torch.where(r[:, None] == 0, x0, f_target)
    weight = torch.sigmoid(4 - 2 * ((1 - t) / t).log()) / t / ((1 - t) ** 2 + t**2)
    expected = weight * 2 / 12 * ((gap.square().sum(1) + c**2).sqrt() - c)
    assert_close(objective.loss(f, f_target, inputs, "auto"), expected)


def test_gmmn_matches_one_step_samples_to_the_data():
    objective, x0, f = build("gmmn", t_min=0.0, parameterization="identity"), torch.randn(64, 5), torch.randn(64, 5)
    (_, t, s), target, inputs = sample_inputs(objective, x0)
    assert target is None and (t == 0.994).all() and (s == 0).all()
    weight = 1 / (1 + math.exp(-4) * (0.006 / 0.994) ** 2) / 0.994 / (0.006**2 + 0.994**2)
    expected = weight * ops.grouped_mmd(f.view(2, 32, 5), x0.view(2, 32, 5), 1 / 5)
    assert_close(objective.loss(f, None, inputs, "auto"), expected)
