import pytest
import torch
import torch.nn.functional as F

from diffperf import ops
from diffperf.reference.dropout import make_keep_mask
from tests.ops import cases
from tests.ops.cases import assert_close, assert_matches_float64, run_case

pytestmark = pytest.mark.norm

both_layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])


def set_layout(case, channels_last):
    return case.map_data(lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)) if channels_last else case


def test_group_norm_reference_matches_torch():
    case = cases.group_norm_silu().with_options(dropout=0.0, eps=1e-3)
    a = case.arguments(dtype=torch.float64)
    add, scale, shift = (a[name][:, :, None, None] for name in ("add", "scale", "shift"))
    expected = F.silu(F.group_norm(a["x"] + add, 2, a["weight"], a["bias"], 1e-3) * (1 + scale) + shift)
    torch.testing.assert_close(ops.group_norm_silu(**a, backend="reference"), expected)


def test_layer_norm_reference_matches_torch():
    a = cases.gated_layer_norm_modulate().arguments(dtype=torch.float64)
    h = a["x"] + a["gate"][:, None] * a["branch"]
    expected = F.layer_norm(h, (12,), eps=1e-6) * (1 + a["scale"][:, None]) + a["shift"][:, None]
    torch.testing.assert_close(ops.gated_layer_norm_modulate(**a, backend="reference"), (h, expected))


@both_layouts
@pytest.mark.parametrize(
    ("batch", "sample", "groups"),
    [
        (2, (96, 4, 4), 8),
        (2, (64, 8, 8), 16),
        (1, (6, 49, 50), 1),
        (2, (35, 3), 7),
        (2, (8, 2, 3, 4), 4),
        (2, (12,), 2),
    ],
    ids=str,
)
def test_group_norm_shapes(backend, batch, sample, groups, channels_last):
    assert_matches_float64(set_layout(cases.group_norm_silu(batch, sample, groups), channels_last), backend)


@pytest.mark.large
@pytest.mark.heavy
@both_layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("batch", "sample"), [(40, (128, 32, 32)), (40, (384, 16, 16)), (1, (128, 128, 128))], ids=str)
def test_group_norm_at_real_sizes(backend, batch, sample, dtype, channels_last):
    case = cases.group_norm_silu(batch, sample, 32).map_data(lambda x: x.to(dtype))
    assert_matches_float64(set_layout(case, channels_last), backend)


@pytest.mark.parametrize("absent", [("add",), ("scale", "shift"), ("weight", "bias", "shift")], ids=str)
def test_group_norm_parameters_are_optional(backend, absent):
    case = cases.group_norm_silu().with_options(**dict.fromkeys(absent), dropout=0.0)
    assert_matches_float64(cases.replace(case, wrt=tuple(name for name in case.wrt if name not in absent)), backend)


@cases.parametrize_ops(cases.group_norm_silu, cases.gated_layer_norm_modulate)
def test_modulations_may_be_16_bit_chunks_of_a_wider_matrix(backend, make):
    case = make()
    names = [name for name in ("add", "gate", "scale", "shift") if name in case.others]
    chunks = torch.cat([case.others[name] for name in names], dim=1).half().chunk(3, dim=1)
    assert_matches_float64(case.with_options(**dict(zip(names, chunks, strict=True))), backend)


@both_layouts
@pytest.mark.parametrize("far", ["x", "add"])
def test_group_norm_with_large_mean(backend, channels_last, far):
    case = cases.group_norm_silu(2, (12, 16, 16))
    case = case.map_data(lambda x: x + 1e4) if far == "x" else case.with_options(add=case.others["add"] + 1e4)
    assert_matches_float64(set_layout(case, channels_last), backend)


def test_group_norm_with_large_activations(backend):
    case = cases.group_norm_silu()
    assert_matches_float64(case.with_options(weight=case.others["weight"] * 200), backend)


def test_layer_norm_with_large_mean(backend):
    assert_matches_float64(cases.layer_norm_modulate(2, (3, 200)).map_data(lambda x: x + 1e4), backend)


@pytest.mark.parametrize("sample", [(1, 7), (70, 48), (9, 1152)], ids=str)
@cases.parametrize_ops(cases.layer_norm_modulate, cases.gated_layer_norm_modulate)
def test_layer_norm_shapes(backend, make, sample):
    assert_matches_float64(make(2, sample), backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_float32_stream_with_16_bit_branches(backend, dtype):
    case = cases.gated_layer_norm_modulate()
    case = case.with_data(branch=case.data["branch"].to(dtype)).with_options(dtype=dtype)
    (h, y), _ = assert_matches_float64(case, backend)
    assert (h.dtype, y.dtype) == (torch.float32, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_save_input_gives_bitwise_equal_gradients(backend, dtype):
    case = cases.gated_layer_norm_modulate(2, (3, 37))
    case = case.with_data(x=(case.data["x"] + 100).to(dtype))
    (_, grads), (_, expected) = (cases.run_case(case.with_options(save_input=save), backend) for save in (True, False))
    assert all(map(torch.equal, grads, expected))


@pytest.mark.parametrize("wrt", [("x", "branch", "gate", "scale"), ("scale",)], ids=len)
def test_save_input_supports_double_backward(wrt):
    case, found = cases.gated_layer_norm_modulate().with_options(save_input=True), []
    for name in ("cpu", "reference"):
        arguments = case.arguments()
        leaves = [arguments[key].requires_grad_(key in wrt) for key in case.wrt]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        h, y = case.op(**arguments, backend=name)
        grads = torch.autograd.grad((h * y.square()).sum(), leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves))
    assert all(cases.compute_relative_error(*pair) < 1e-4 for pair in zip(*found, strict=True))


def test_normalises_the_rounded_16_bit_sum(backend):
    case = cases.gated_layer_norm_modulate().map_data(torch.Tensor.half).with_options(dtype=torch.float32)
    (h, y), (expected_h, _) = case.call(backend), cases.run_in_float64(case)[0]
    assert_close(h, expected_h, 1e-5, backend)
    scale, shift = case.others["scale"], case.others["shift"]
    assert_close(y, ops.layer_norm_modulate(h.cpu().double(), scale, shift, backend="reference"), 1e-5, backend)


def get_dropped_mask(backend, seed, dropout=0.3):
    x = torch.randn(2, 8, 9, 9, device=backend.device)
    return ops.group_norm_silu(x, 2, None, None, dropout=dropout, seed=seed, backend=backend.name) == 0


def test_dropout_mask_depends_on_seed_or_global_generator(backend):
    first, second = torch.tensor([5, 5 + 2**32], device=backend.device)
    assert torch.equal(get_dropped_mask(backend, first), get_dropped_mask(backend, first))
    assert not torch.equal(get_dropped_mask(backend, first), get_dropped_mask(backend, second))
    masks = []
    for generator_seed in (1, 1, 2):
        torch.manual_seed(generator_seed)
        masks.append(get_dropped_mask(backend, None))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[0], masks[2])


def test_dropout_probabilities(backend):
    assert not get_dropped_mask(backend, None, 0.0).any()
    assert get_dropped_mask(backend, None, 0.9).float().mean().item() == pytest.approx(0.9, abs=0.04)
    assert get_dropped_mask(backend, None, 1.0).all()


def test_dropout_mask_is_uncorrelated():
    masks = torch.stack([make_keep_mask(torch.tensor(seed), 512, 1024, 0.2) for seed in (0, 1)]).double()
    assert masks.mean().item() == pytest.approx(0.8, abs=4 * 0.4 / 1024)
    unit = (masks - 0.8) / 0.4
    assert (unit[0] * unit[1]).mean().abs() < 4 / 724  # between consecutive seeds
    for lines in (unit[0], unit[0].T):
        scores = (lines @ lines.T).fill_diagonal_(0) / lines.shape[1] ** 0.5
        assert scores.std().item() == pytest.approx(1, abs=0.02)
        assert scores.abs().max() < 6.5


def test_backward_stores_neither_activation_nor_mask(backend):
    if backend.name == "reference":
        pytest.skip("the reference saves its intermediate tensors")
    case, saved = cases.group_norm_silu(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        run_case(case, backend)
    large = [tensor for tensor in saved if tensor.numel() >= case.data["x"].numel() // 8]
    assert [torch.equal(tensor.cpu(), case.data["x"]) for tensor in large] == [True]
