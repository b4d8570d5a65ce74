"""All-pairs statistics of two sets: the median distance, KID and the permutation test."""

import itertools

import pytest
import torch

import diffperf
from diffperf.nn import MMDLoss
from diffperf.ops import two_sample
from diffperf.ops.bandwidths import compute_median_distance
from diffperf.ops.two_sample import polynomial_mmd
from diffperf.reference import mmd, set_statistics


@pytest.fixture
def name(backend):
    if backend.name not in ("cpu", "reference"):
        pytest.skip("on a GPU these are torch's products")
    return backend.name


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(set_statistics, "BLOCK_SIZE", 50)


@pytest.mark.parametrize(("m", "n", "size"), [(1, 1, 1), (3, 2, 5), (70, 61, 131), (300, 150, 20), (200, 200, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_median_is_that_of_all_pooled_pairs(name, m, n, size, dtype):
    x, y = torch.randn(m, size, dtype=dtype) + 100, torch.randn(n, size, dtype=dtype) + 101
    median = torch.pdist(torch.cat([x, y]).double()).median().item()
    assert compute_median_distance(x, y, name).item() == pytest.approx(median, rel=1e-12)


def test_the_median_of_many_sizes_and_of_ties(name):
    for count in range(320, 340):
        points = torch.randint(3, (count, 12)).float()
        expected = torch.pdist(points.double()).median().item()
        assert compute_median_distance(points[:9], points[9:], name).item() == pytest.approx(expected, rel=1e-12)


def test_zero_median_falls_back_to_mean(name):
    x = torch.randn(1, 20).repeat(50, 1)
    y = torch.cat([x[:45], torch.randn(5, 20)])
    mean = torch.pdist(torch.cat([x, y]).double()).square().mean().item()
    assert compute_median_distance(x, y, name).item() == pytest.approx(mean**0.5, rel=1e-12)
    assert MMDLoss("rbf", "median", backend=name)(x, x) == 0


def test_median_is_robust_to_outlier(name):
    x, y = torch.randn(2, 100, 8)
    x[0] = 1e12
    median = torch.pdist(torch.cat([x, y]).double()).median().item()
    assert compute_median_distance(x, y, name).item() == pytest.approx(median, rel=1e-9)


def test_nan_propagates_through_median(name):
    x, y = torch.randn(2, 200, 10)
    x[3, 4] = torch.nan
    assert MMDLoss("rbf", "median", backend=name)(x, y).isnan()


def test_median_subsample_is_unbiased_for_alternating_classes():
    x, y = torch.randn(2, 4096, 3)
    x[::2], y[::2] = 9 * x[::2], 9 * y[::2]
    sample = torch.cat([x, y])[torch.randperm(8192)[:2000]]
    assert compute_median_distance(x, y, "auto").item() == pytest.approx(torch.pdist(sample).median().item(), rel=0.05)


@pytest.mark.parametrize(("m", "n", "size"), [(2, 2, 1), (131, 40, 7), (70, 260, 300)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_kid(name, small_blocks, m, n, size, dtype):
    x, y = torch.rand(size, m).to(dtype).T, (torch.rand(n, size) + 0.05).to(dtype)
    xx, yy, xy = ((u.double() @ v.double().T / size + 1) ** 3 for u, v in ((x, x), (y, y), (x, y)))
    expected = (xx.sum() - xx.trace()) / (m * (m - 1)) + (yy.sum() - yy.trace()) / (n * (n - 1)) - 2 * xy.mean()
    torch.testing.assert_close(polynomial_mmd(x.requires_grad_(), y, backend=name), expected, rtol=1e-10, atol=0)


def test_kid_requires_two_points_per_set():
    with pytest.raises(ValueError, match="y has 1 points"):
        polynomial_mmd(torch.ones(3, 2), torch.ones(1, 2))


@pytest.mark.parametrize("kernel", mmd.KERNELS)
@pytest.mark.parametrize(("m", "n", "size", "splits"), [(1, 2, 1, 9), (100, 37, 20, 150)])
def test_split_statistics_equal_mmd(name, small_blocks, kernel, m, n, size, splits):
    pooled, scales = torch.randn(m + n, size) + 3, torch.tensor([0.02, 0.3], dtype=torch.float64)
    labels, _, statistics, rounding = two_sample.compute_split_statistics(
        name, pooled, m, scales, (kernel, 1, 1e-8), 5, splits
    )
    assert rounding < 1e-4 * statistics.std()
    assert labels.double().sum(0).eq(m).all()
    for split in (0, 1, splits // 2, splits - 1):
        x, y = (pooled[None, labels[:, split] == label].double() for label in (1, 0))
        expected = sum(mmd.grouped_mmd(x, y, scale, kernel, 1, 1e-8, False)[0].item() for scale in scales)
        assert statistics[split].item() == pytest.approx(expected, rel=1e-9, abs=float(rounding))


@pytest.mark.parametrize(("x", "y"), [([0.1, 0.9, 1.3], [1.1, 2.0, 3.7, 2.9]), ([0, 0, 0, 1], [0, 1, 1, 1])])
def test_p_value_converges_to_exact_test_with_ties(name, x, y):
    pooled = torch.tensor(x + y, dtype=torch.float64)
    loss, indices = MMDLoss("rbf", 0.5), range(len(pooled))
    chosen = itertools.combinations(indices, len(x))
    every = torch.stack([loss(pooled[list(c)], pooled[[i for i in indices if i not in c]]) for c in chosen])
    result = diffperf.mmd_test(pooled[: len(x)], pooled[len(x) :], 20_000, kernel="rbf", scale=0.5, backend=name)
    assert result.statistic == pytest.approx(every[0].item(), rel=1e-12)
    assert result.p_value == pytest.approx((every >= every[0] - 1e-12).double().mean().item(), abs=0.012)


def test_indistinguishable_splits_give_p_value_1(name):
    outlier = torch.ones(300, 12)
    outlier[0] = 5
    for pooled in (torch.ones(300, 12), torch.eye(300), outlier):
        assert diffperf.mmd_test(pooled[:150], pooled[150:], 99, backend=name).p_value == 1


@pytest.mark.parametrize(("backend_name", "m", "n"), [("cpu", 20, 20), ("cpu", 130, 30), ("reference", 15, 10)])
def test_false_positive_rate_equals_significance_level(backend_name, m, n):
    samples = [torch.randn(m + n, 10).exp().split([m, n]) for _ in range(400)]
    p = torch.tensor(
        [diffperf.mmd_test(x, y, 99, backend=backend_name).p_value for x, y in samples], dtype=torch.float64
    )
    for level in (0.05, 0.2, 0.5):
        std = (level * (1 - level) / len(p)) ** 0.5
        assert (p <= level).double().mean().item() == pytest.approx(level, abs=3 * std)


def test_shifted_sets_give_minimum_p_value(name):
    x, y = 50 * torch.randn(150, 4, 8), 50 * (torch.randn(100, 4, 8) + 0.3)
    statistic, p = diffperf.mmd_test(x, y, permutations=199, factors=(0.5, 2), backend=name)
    assert p == 1 / 200
    assert statistic == pytest.approx(MMDLoss("laplace", "median", factors=(0.5, 2))(x, y).item(), rel=1e-6)


def test_splits_depend_only_on_seed():
    x, y = torch.randn(2, 50, 3)
    state = torch.get_rng_state()
    first, again, other = (diffperf.mmd_test(x, y, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"permutations": 0}, ValueError, "permutations"),
        ({"permutations": 9.5}, TypeError, "permutations"),
        ({"scale": "mean"}, ValueError, "scale"),
        ({"scale": torch.tensor(-1.0)}, ValueError, "scale"),
        ({"backend": "gpu"}, ValueError, "backend"),
        ({"y": torch.full((5, 2), torch.nan)}, ValueError, "NaN"),
        ({"y": torch.ones(0, 2)}, ValueError, "y has 0 points"),
        ({"y": [[1.0, 2.0]]}, TypeError, "y must be a tensor"),
    ],
)
def test_mmd_test_error_names_argument(options, error, message):
    with pytest.raises(error, match=message):
        diffperf.mmd_test(**{"x": torch.randn(4, 2), "y": torch.randn(5, 2)} | options)
