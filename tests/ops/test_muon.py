"""Muon's step on every backend, against the published iteration in float64."""

import pytest
import torch

from diffperf.optim.matrices import MuonMatrices
from diffperf.reference.muon import compute_reference_step

SHAPES = [(16, 16, 3, 3), (16, 16, 3, 3), (40, 7, 3, 3), (70, 20), (33, 33), (5, 300), (290, 3, 1, 1), (1, 9), (9, 1)]


class MuonHarness:
    """Weights with their gradients and momenta. Every other convolution weight is channels-last."""

    def __init__(self, backend, shapes=SHAPES, **options):
        self.device = backend.device

        def sample_tensors(scale=1.0):
            tensors = [scale * torch.randn(shape).to(self.device) for shape in shapes]
            last = torch.channels_last
            return [t.to(memory_format=last) if t.ndim == 4 and i % 2 == 0 else t for i, t in enumerate(tensors)]

        self.weights, self.gradients, self.momenta = sample_tensors(0.1), sample_tensors(), sample_tensors(0.1)
        self.matrices = MuonMatrices(self.weights, self.gradients, self.momenta, backend=backend.name, **options)

    def step(self, lr=0.5, **options):
        def to_device(value):
            return torch.tensor(value, device=self.device)

        options |= {name: to_device(options[name]) for name in ("divisor", "finite") if name in options}
        self.matrices.step(to_device(lr).double(), **options)

    def clone_state(self):
        """Return copies of each matrix's weight and momentum."""
        return [[t.clone() for t in each] for each in zip(self.weights, self.momenta, strict=True)]


def compute_error(result, expected):
    return float((result.double() - expected).norm() / expected.norm())


def run_first_step(backend, gradient):
    """Return the weight after one step from zero, and its float64 reference."""
    harness = MuonHarness(backend, [gradient.shape])
    (weight,), (momentum,) = harness.weights, harness.momenta
    expected, _ = compute_reference_step(weight.zero_(), harness.gradients[0].copy_(gradient), momentum.zero_(), 0.5)
    harness.step()
    return weight, expected


def sample_with_spectrum(rows, columns, values):
    left, right = (torch.linalg.qr(torch.randn(side, len(values)).double())[0] for side in (rows, columns))
    return ((left * values) @ right.T).float()


def assert_unchanged(clone_state, before):
    torch.testing.assert_close(clone_state, before, rtol=0, atol=0)


def test_matches_float64(backend):
    harness = MuonHarness(backend, [(5, 2, 3, 3), (300, 66)] if backend.simulated else SHAPES, momentum=0.9)
    before, gradients = harness.clone_state(), [gradient.clone() for gradient in harness.gradients]
    harness.step(weight_decay=0.1, divisor=8.0, finite=True)
    assert_unchanged(harness.gradients, gradients)
    for (weight, momentum), gradient, results in zip(before, gradients, harness.clone_state(), strict=True):
        weight, momentum = compute_reference_step(weight, gradient / 8, momentum, 0.5, 0.9, 0.1)
        assert compute_error(results[1], momentum) < 2e-7
        assert compute_error(results[0], weight) < 3e-5


@pytest.mark.large
@pytest.mark.parametrize("shape", [(128, 1152), (600, 100), (200, 200)], ids=str)
def test_large_matrices(backend, shape):
    assert compute_error(*run_first_step(backend, torch.randn(shape))) < 3e-5


@pytest.mark.large
def test_a_large_gradient_of_rank_one(backend):
    assert compute_error(*run_first_step(backend, sample_with_spectrum(256, 600, torch.ones(1)))) < 2e-3


SPECTRA = {
    "rank one": torch.ones(1),
    "rank eight": torch.logspace(0, -1, 8),
    "a power law": 1 / torch.arange(1, 49) ** 2,
    "eight decades": torch.logspace(0, -8, 48),
    "one spike": torch.cat([torch.ones(1), torch.full((47,), 1e-3)]),
}


@pytest.mark.parametrize("shape", [(48, 200), (70, 48)], ids=str)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_ill_conditioned_gradients(backend, spectrum, shape):
    """The iteration multiplies the weakest directions by 485, and with them the rounding errors."""
    if backend.simulated and (spectrum, shape) not in [("rank one", (70, 48)), ("one spike", (48, 200))]:
        pytest.skip("too slow on the interpreter")
    assert compute_error(*run_first_step(backend, sample_with_spectrum(*shape, SPECTRA[spectrum]))) < 2e-3


def test_constant_gradient_with_correlated_rounding(backend):
    assert compute_error(*run_first_step(backend, torch.full((48, 432), 0.37))) < 2e-3


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e20, 5e37])
def test_update_is_invariant_to_gradient_scale(backend, scale):
    gradient = torch.randn(20, 50)
    assert compute_error(run_first_step(backend, gradient * scale)[0], run_first_step(backend, gradient)[1]) < 3e-5


@pytest.mark.parametrize("scale", [0.0, 1e-42])
def test_zero_or_denormal_gradient_gives_no_update(backend, scale):
    assert run_first_step(backend, torch.randn(20, 50) * scale)[0].abs().max() < 1e-9


def test_denormal_momentum_is_flushed_to_zero(backend):
    harness = MuonHarness(backend, [(4, 6)])
    harness.gradients[0].zero_()
    harness.momenta[0].fill_(1.2e-38)
    harness.step()
    assert not harness.momenta[0].any()
    assert torch.tensor(1e-38) / 4 > 0, "the thread was left flushing denormals"


def test_non_finite_step_is_skipped(backend):
    harness = MuonHarness(backend, SHAPES[2:4])
    before = harness.clone_state()
    harness.gradients[0].fill_(torch.nan)
    harness.step(weight_decay=0.1, divisor=torch.nan, finite=False)
    assert_unchanged(harness.clone_state(), before)


def test_unused_weight_is_unchanged(backend):
    harness = MuonHarness(backend, [(8, 12), (8, 12), (20, 8)])
    before = harness.clone_state()
    harness.gradients[0].fill_(torch.nan)
    harness.step(weight_decay=0.1, unused=[0, 2])
    after = harness.clone_state()
    for index in (0, 2):
        assert_unchanged(after[index], before[index])
    assert (
        compute_error(
            after[1][0], compute_reference_step(before[1][0], harness.gradients[1], before[1][1], 0.5, 0.95, 0.1)[0]
        )
        < 3e-5
    )
    harness.step(unused=[0])
    assert not torch.equal(harness.weights[2], before[2][0])


@pytest.mark.large
def test_result_is_thread_count_invariant(backend):
    """The first two matrices are large enough to be parallelised within the matrix."""
    threads, states = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            harness = MuonHarness(backend, [(170, 600), (610, 165), *SHAPES])
            harness.step()
            states.append(harness.clone_state())
    finally:
        torch.set_num_threads(threads)
    assert_unchanged(*states)


def test_ignores_autocast_and_matmul_precision(backend):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(backend.device, torch.bfloat16):
            assert compute_error(*run_first_step(backend, torch.randn(32, 64))) < 3e-5
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_step_increments_version_counter(backend):
    harness = MuonHarness(backend, [(4, 6)])
    loss = harness.weights[0].requires_grad_().square().sum()
    harness.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("weight", "gradient", "message"),
    [
        (torch.zeros(4), torch.zeros(4), "two or more axes"),
        (torch.zeros(4, 6).half(), torch.zeros(4, 6), "float32"),
        (torch.zeros(4, 6), torch.zeros(4, 5), "its shape and strides"),
        (torch.zeros(6, 4).T, torch.zeros(6, 4).T, "contiguous or channels-last"),
        (torch.zeros(4, 2, 3, 3).to(memory_format=torch.channels_last), torch.zeros(4, 2, 3, 3), "strides"),
    ],
)
def test_rejects_unsupported_tensors(weight, gradient, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MuonMatrices([weight], [gradient], [torch.zeros_like(weight)])


def test_rejects_invalid_step_arguments():
    matrices, one = MuonMatrices(*([torch.zeros(4, 6)] for _ in range(3))), torch.ones(())
    with pytest.raises(TypeError, match="lr must be a tensor"):
        matrices.step(0.1)
    with pytest.raises(IndexError, match="unused"):
        matrices.step(one, unused=[1])
