"""Values worked out independently of this package."""

import pytest
import torch

from diffperf import ops

pytestmark = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)


@pytest.fixture
def tensor(backend, dtype):
    return lambda values, dtype=dtype: torch.tensor(values, dtype=dtype, device=backend.device)


@pytest.fixture
def data(tensor):
    """f, f_target, x0 and noise."""
    rows = [[0.3, -0.2, 0.1, 0.4], [0.25, -0.1, 0.2, 0.3], [0.5, -0.5, -0.25, 1], [0.1, 0.2, -0.3, 0.4]]
    return [tensor(row).reshape(2, 2) for row in rows]


def assert_values(result, expected):
    assert result.tolist() == pytest.approx(expected, rel=1e-8 if result.dtype == torch.float64 else 1e-5)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("laplace", 0.381672308),
        ("rbf", 0.445692174),
        ("energy", 0.470441503),
        ("quadratic", 0.3125),
        ("pseudo_huber", 0.193679502),
    ],
)
def test_grouped_mmd(backend, tensor, kernel, expected):
    x, y = tensor([[[0, 1], [2, -1]]]), tensor([[[0.5, 1], [1, 0]]])
    assert_values(ops.grouped_mmd(x, y, 0.5, kernel=kernel, backend=backend.name), [expected])


def test_unbiased_terms(backend, tensor):
    x, y = tensor([[[0], [2]]]), tensor([[[1], [4], [5]]])
    loss, terms = ops.grouped_mmd(x, y, kernel="energy", unbiased=True, return_terms=True, backend=backend.name)
    assert_values(terms[0], [-2, -(3 + 4 + 1) / 3, -(1 + 4 + 5 + 1 + 2 + 3) / 6])
    assert_values(loss, [2 / 3])


@pytest.mark.parametrize(
    ("schedule", "parameterization", "expected"),
    [
        ("fm", "simple_edm", 0.587333155),
        ("fm", "euler_fm", 0.469302715),
        ("cosine", "identity", 0.0874213727),
    ],
)
def test_imm_loss(backend, tensor, data, schedule, parameterization, expected):
    times = [tensor([time], torch.float64) for time in (0.6, 0.55, 0.2)]
    loss = ops.imm_loss(*data, *times, schedule=schedule, parameterization=parameterization, backend=backend.name)
    assert_values(loss, [expected])


def test_edm_loss(backend, tensor, data):
    f, _, x0, noise = data
    assert_values(ops.edm_loss(f, x0, x0 + noise, tensor([1, 100]), backend=backend.name), [0.458314269, 1.45991525])


def test_edm_input_and_output(backend, tensor):
    # σ = 1.2 and σ_d = 0.5 give √n = 1.3.
    x, scaled = ops.edm_input(tensor([[0.2]]), tensor([[2]]), 1.2, backend=backend.name)
    assert_values(torch.cat([x, scaled]).flatten(), [2.6, 2])
    assert_values(ops.edm_output(tensor([[1.3]]), x, 1.2, backend=backend.name)[0], [0.6 + 2.6 * 0.25 / 1.69])


@pytest.mark.parametrize(
    ("weighting", "expected"), [("pair", 0.242401661), ("student", 0.252688156), ("none", 0.229479729)]
)
def test_td_loss(backend, tensor, data, weighting, expected):
    f, f_target, x0, noise = data
    arguments = (f, f_target, x0, x0 + noise, x0 + noise / 2, tensor([1, 100]))
    assert_values(ops.td_loss(*arguments, weighting=weighting, backend=backend.name), [expected, 2.18987288])


def test_td_residual(backend, tensor):
    loss = ops.td_residual(tensor([[1, 2]]), tensor([[0, 4]]), tensor([[3, 3]]), 0.5, 2.0, 3.0, backend=backend.name)
    assert_values(loss, [3 * ((1 - 6) ** 2 + (0.5 + 2) ** 2) / 2])
