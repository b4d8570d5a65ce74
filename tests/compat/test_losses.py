"""The drop-in losses against float64 formulas, and against numbers that the released classes gave.

records/losses.json holds `toys.run_seeded_step` of the classes at the commits named in docs/migration.md.
"""

import math
import pickle

import pytest
import torch
from torch import distributed

from diffperf import compat, ops
from diffperf.compat import EDMLoss, IMMLoss, TDLossEDMIndexed
from diffperf.reference import mmd
from tests.compat.toys import Denoiser, Jumper, batch, brighten, recorded, relative_error, run_seeded_step


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_same_loss_and_gradient(found, expected, by, tolerance):
    assert relative_error(found, expected) < tolerance
    gradients = [torch.autograd.grad(loss.sum(), by, retain_graph=True)[0] for loss in (found, expected)]
    assert relative_error(*gradients) < tolerance


@pytest.mark.parametrize("record", recorded("losses"), ids=lambda record: record["class"])
def test_one_seed_gives_the_released_results(record):
    results = run_seeded_step(getattr(compat, record["class"]), record["options"])
    assert ["class", "options", *results] == list(record)
    for name, found in results.items():
        assert relative_error(found, record[name]) < 1e-5, name


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(5, 2, 3, 3), (5, 7)])
def test_edm_returns_each_elements_weighted_error(dtype, shape):
    net, images = Denoiser(), torch.randn(shape, dtype=dtype)
    loss = EDMLoss(sigma_data=0.7)(net, images)
    (call,) = net.calls
    assert call.times[0].shape == (5, *[1] * (len(shape) - 1))
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    sigma = call.times[0].double()
    c_out = sigma * 0.7 / torch.sqrt(sigma**2 + 0.7**2)
    assert_same_loss_and_gradient(loss, ((call.output.double() - images) / c_out) ** 2, net.weight, 1e-5)


@pytest.mark.parametrize("coupling", ["markov", "shared"])
@pytest.mark.parametrize("weighted", [False, True])
def test_td_equals_the_op_on_raw_outputs(coupling, weighted):
    net, target_net, (images, labels) = Denoiser(), Denoiser("target").eval(), batch(40)
    grid = {"sigma_min": 0.05, "sigma_max": 2.0, "rho": 5.0, "steps": 9}
    loss = TDLossEDMIndexed(lambda_edm=0.1, k_idx=1.5, td_coupling=coupling, weight_td=weighted, **grid)(
        net, target_net, images, labels
    )
    (student,), (target,) = net.calls, target_net.calls
    sigma = student.times[0].double()
    index = 8 * (2**0.2 - sigma**0.2) / (2**0.2 - 0.05**0.2)
    paired = (index >= 0) & (index <= 8 - 1.5 - 0.5)
    assert (index < 0).any() and (index > 8).any() and paired.any()
    assert student.with_grad and not target.with_grad
    assert torch.equal(target.labels, labels[paired])

    def raw_output(call):
        level = call.times[0].double()[:, None, None, None]
        return (call.output * (level**2 + 0.25) - 0.25 * call.x) / (0.5 * level * torch.sqrt(level**2 + 0.25))

    f_target, x_target = torch.full((2, *images.shape), math.nan, dtype=torch.float64)
    f_target[paired], x_target[paired] = raw_output(target), target.x.double()
    options = {"span": 1.5, "stride": 0.5, "lam": 0.1, "weighting": "student" if weighted else "none", **grid}
    expected = ops.td_loss(
        raw_output(student), f_target, images, student.x, x_target, sigma, coupling=coupling, **options
    )
    assert loss.dtype == torch.float32
    assert_same_loss_and_gradient(loss, expected.mean(), net.weight, 1e-5)


def test_td_skips_the_target_pass_when_no_sample_has_a_pair():
    net, target_net, (images, _) = Denoiser(), Denoiser("target"), batch()
    loss = TDLossEDMIndexed(P_mean=math.log(100), P_std=0, lambda_edm=0.5)(net, target_net, images)
    assert not target_net.calls
    assert relative_error(loss, 1.5 * (4 + 1e-4) * (net.calls[0].output - images).square().mean()) < 1e-5


def test_td_takes_a_single_sample():
    net, target_net, (images, labels) = Denoiser(), Denoiser("target"), batch(1)
    assert TDLossEDMIndexed(P_std=0)(net, target_net, images, labels, brighten) > 0
    assert target_net.calls[0].x.shape == images.shape


def test_td_takes_a_grid_that_ends_at_zero():
    for steps in range(2, 40):
        loss = TDLossEDMIndexed(sigma_min=0, rho=2.5, steps=steps, k_idx=3)(Denoiser(), Denoiser(), batch()[0])
        assert loss.isfinite()


def test_td_passes_the_whole_gradient_to_images_that_need_one():
    net = Denoiser().double().eval()

    def loss(images):
        torch.manual_seed(0)
        return TDLossEDMIndexed(weight_td=True)(net, lambda x, *_, **__: torch.ones_like(x), images)

    assert torch.autograd.gradcheck(loss, batch(3)[0].double().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("particles", [1, 4, 72])
def test_imm_keeps_float64_accuracy_in_the_compiled_op(particles, monkeypatch):
    monkeypatch.delattr(mmd, "grouped_mmd")  # so that the plain PyTorch fallback cannot pass
    net, (images, _) = Jumper(), batch(72)
    loss, logs = IMMLoss(sigma=0.5, matrix_size=particles, k=12, a=3, b=1)(net, images, device="cpu")
    student, target = (call.output.reshape(-1, particles, 18) for call in net.calls)
    t, s = (time.flatten()[::particles] for time in net.calls[0].times)

    def similarity(u, v):
        distance = ((u[:, :, None] - v[:, None]) ** 2).sum(3).clamp(min=1e-8).sqrt()
        return torch.exp(-distance * (2 / (t - s) / 18 / 0.5)[:, None, None]).mean((1, 2))

    terms = similarity(student, student), similarity(target, target), similarity(student, target)
    assert loss.dtype == torch.float64
    expected = ((1 - t) ** 3 + 1) * (terms[0] + terms[1] - 2 * terms[2])
    assert_same_loss_and_gradient(loss, expected, net.calls[0].output, 1e-8)
    for name, term in zip(("inter_sample_sim", "inter_gt_sim", "cross_sim"), terms, strict=True):
        assert relative_error(logs[name], term) < 1e-12


def test_imm_shares_dropout_and_drops_only_the_students_labels():
    net, (images, labels) = Jumper(), batch(40)
    IMMLoss(label_dropout=0.5)(net, images, labels, brighten, "cpu")
    student, target = net.calls
    assert torch.equal(student.mask, target.mask) and (student.mask == 0).any()
    assert student.with_grad and not target.with_grad
    assert list(student.options) == ["augment_labels"] and target.options["force_fp32"] is True
    kept = student.labels.any(1)
    assert 10 < kept.sum() < 30 and torch.equal(student.labels[kept], labels[kept])
    assert torch.equal(target.labels, batch(40)[1])


def test_imm_takes_the_time_distribution_from_the_wrapper():
    net = Jumper()
    net.eps = net.nt_low = 0.0
    IMMLoss(sample_t_mode="own", P_mean=0.3, P_std=0.7, vae=None)(net, batch()[0], device="cpu", unused=1)
    law = {"sample_mode": "own", "P_mean": 0.3, "P_std": 0.7, "low": 0.0, "log_low": -math.inf}
    for_t, for_s = net.draws
    assert for_t == law | {"high": 9.0, "log_high": math.log(9.0)}
    t = net.calls[0].times[0][::4]
    assert relative_error(for_s.pop("high"), t / (1 - t)) < 1e-12
    assert relative_error(for_s.pop("log_high"), t.logit()) < 1e-12
    assert for_s == law


def test_imm_needs_no_device_argument_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert IMMLoss()(Jumper(), batch()[0])[0].shape == (3,)


def test_imm_returns_a_nan_loss_as_nan():
    net, (images, _) = Jumper(), batch()
    images[5] = math.nan
    loss, logs = IMMLoss()(net, images, device="cpu")
    assert logs["loss"].isnan().tolist() == loss.isnan().tolist() == [False, True, False]
    assert torch.autograd.grad(loss.mean(), net.weight)[0].isnan().all()  # so a loss scaler skips the step


def test_imm_trains_through_distributed_data_parallel(monkeypatch):
    def gradient(net):
        for _ in range(2):  # A second step fails if the target's pass has upset the reducer.
            torch.manual_seed(0)
            IMMLoss()(net, *batch(), device="cpu")[0].mean().backward()
        return next(net.parameters()).grad

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert torch.equal(gradient(torch.nn.parallel.DistributedDataParallel(Jumper())), gradient(Jumper()))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("loss", [EDMLoss(P_std=2), TDLossEDMIndexed(k_idx=2), IMMLoss(k=3, vae=lambda: None)])
def test_a_loss_survives_the_released_loops_snapshots(loss):
    assert vars(pickle.loads(pickle.dumps(loss))) == vars(loss)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: TDLossEDMIndexed(td_coupling="free"), "td_coupling"),
        (lambda: TDLossEDMIndexed(steps=1), "steps"),
        (lambda: TDLossEDMIndexed(sigma_min=90), "sigma_min"),
        (lambda: IMMLoss(matrix_size=0), "matrix_size"),
        (lambda: IMMLoss(sample_repeat=2), "sample_repeat"),
        (lambda: IMMLoss(matrix_size=5)(Jumper(), batch()[0]), "batch of 12 .* matrix_size"),
    ],
)
def test_invalid_settings_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
