import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from diffperf.evaluation.frechet import compute_frechet_distance, compute_statistics


def rows(count, width, seed):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(count, width)) @ generator.normal(size=(width, width)) + generator.normal(size=width)


def distance(a, b):
    return compute_frechet_distance(
        compute_statistics([torch.from_numpy(a)]), compute_statistics([torch.from_numpy(b)])
    )


@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_streamed_statistics_are_numpys_even_far_from_zero(batch_size):
    x = rows(200, 5, 0) + 1e7
    statistics = compute_statistics(torch.from_numpy(x).split(batch_size))
    assert statistics.rows == 200
    np.testing.assert_allclose(statistics.mean, x.mean(0), rtol=1e-14)
    np.testing.assert_allclose(statistics.spread, np.cov(x, rowvar=False), atol=1e-10)


def test_the_distance_is_the_formula_with_a_matrix_square_root():
    a, b = rows(300, 12, 0), rows(200, 12, 1)
    cov_a, cov_b = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b - 2 * sqrtm(cov_a @ cov_b).real)
    assert distance(a, b) == pytest.approx(expected, rel=1e-9)


def test_fewer_rows_than_features_lose_no_accuracy():
    a = rows(100, 300, 0)
    spread = a.var(0, ddof=1).sum()
    # Scaling about the mean by s moves a Gaussian by (s − 1)² tr Σ.
    assert distance(a, 1.01 * (a - a.mean(0)) + a.mean(0)) == pytest.approx(1e-4 * spread, rel=1e-8)
    assert 0 <= distance(a, a) < 1e-12 * spread


@pytest.mark.parametrize("counts", [(5, 9), (5, 90), (90, 19), (20, 19), (2, 20)])
def test_the_span_of_few_rows_gives_the_distance_of_the_full_covariances(counts):
    a, b = rows(counts[0], 20, 0) + 1e4, rows(counts[1], 20, 1) + 1e4
    values, vectors = np.linalg.eigh(np.cov(a, rowvar=False))
    root = vectors * values.clip(0) ** 0.5 @ vectors.T
    cross = (np.linalg.eigvalsh(root @ np.cov(b, rowvar=False) @ root).clip(0) ** 0.5).sum()
    expected = np.square(a.mean(0) - b.mean(0)).sum() + a.var(0, ddof=1).sum() + b.var(0, ddof=1).sum() - 2 * cross
    fits = [compute_statistics(torch.from_numpy(side).split(3)) for side in (a, b)]
    assert compute_frechet_distance(*fits) == pytest.approx(expected, rel=1e-6)
    assert [len(side.spread) for side in fits] == [min(count, 20) for count in counts]


def test_a_collapsed_generator_has_a_finite_distance():
    a = rows(50, 6, 0)
    assert distance(np.zeros((9, 6)), a) == pytest.approx(np.square(a.mean(0)).sum() + a.var(0, ddof=1).sum())


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "at least 2"), ([torch.ones(1, 3)], "at least 2"), ([torch.full((4, 3), torch.inf)], "not finite")],
)
def test_what_has_no_covariance_is_rejected(batches, message):
    with pytest.raises(ValueError, match=message):
        compute_statistics(batches)
