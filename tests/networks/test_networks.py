import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from benchmarks.plain_networks import PlainDiT, PlainUNet
from diffperf.networks import DiT, MinGapTimeEmbedding, UNet
from diffperf.networks.dit import SIZES
from diffperf.networks.unet_blocks import SmoothFilter

KINDS = ["ddpm++", "ncsn++", "dit"]


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def compute_output_and_gradients(network, *inputs, **options):
    output = network(*inputs, **options)
    return output, torch.autograd.grad(output.square().mean(), list(network.parameters()))


def test_unets_have_the_published_parameter_counts():
    with torch.device("meta"):
        large = UNet((3, 32, 32), augment_labels=9)
        small = UNet((3, 32, 32), channels=64, multipliers=(1, 2, 2), blocks=2, augment_labels=9)
    assert (count_parameters(large), count_parameters(small)) == (55_733_891, 6_990_467)


@pytest.mark.parametrize(("size", "millions"), [("S", 33), ("B", 130), ("L", 458), ("XL", 675)])
def test_dits_have_the_published_sizes(size, millions):
    with torch.device("meta"):
        network = DiT((4, 32, 32), classes=1000, **SIZES[size]._asdict())
    assert round(count_parameters(network) / 1e6) == millions


def load_into_plain(plain, network):
    state = network.state_dict()
    for index, embedding in enumerate(network.conditioning.time.children()):
        plain.times.mlps[index][0].load_state_dict(embedding.hidden.state_dict())
        plain.times.mlps[index][2].load_state_dict(embedding.output.state_dict())
    projections = {name: layer for name, layer in plain.named_modules() if name.endswith("projection")}
    for kind in ("weight", "bias"):
        rows = state[f"conditioning.projection.{kind}"].split([p.out_features for p in projections.values()])
        state |= {f"{name}.{kind}": part for name, part in zip(projections, rows, strict=True)}
    if isinstance(network, DiT):
        state["stem.weight"] = state["stem.linear.weight"].unflatten(1, (2, 2, -1)).permute(0, 3, 1, 2)
        state["stem.bias"], state["label.weight"] = (
            state["stem.linear.bias"],
            state["conditioning.label.table"],
        )
    plain.load_state_dict(state, strict=False)


@pytest.mark.parametrize("kind", ["ddpm++", "dit"])
def test_network_equals_the_baseline_of_stock_layers(kind, make_network):
    shape, labels = (3, 16, 24), None
    if kind == "dit":
        network, labels = make_network(kind, shape, second_time="stride", classes=5), torch.tensor([0, 5])
        plain = PlainDiT(shape, width=32, depth=3, heads=2, classes=5, two_times=True)
    else:
        network = make_network(kind, shape, second_time="stride")
        plain = PlainUNet(shape, channels=8, multipliers=(1, 2), blocks=1, dropout=0, two_times=True)
    load_into_plain(plain, network)
    assert count_parameters(plain) == count_parameters(network)

    x, t, s = torch.randn(2, *shape, requires_grad=True), torch.tensor([0.02, 0.01]), torch.tensor([0.005, 0])
    ours, baseline = (model(x, t.double(), s.double(), labels=labels) for model in (network, plain))
    assert_close(ours, baseline, atol=2e-5, rtol=1e-4)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, baseline)), atol=2e-4, rtol=1e-4)


def test_smooth_upsampling_is_bilinear_away_from_the_border():
    x = torch.randn(1, 4, 6, 6)
    bilinear = F.interpolate(x, scale_factor=2, mode="bilinear")
    assert_close(SmoothFilter(4)(x, "up")[..., 1:-1, 1:-1], bilinear[..., 1:-1, 1:-1])


@pytest.mark.parametrize("kind", KINDS)
def test_fused_and_unfused_share_a_state_dict(kind, make_network, batch):
    fused, unfused = make_network(kind), make_network(kind, backend="reference")
    for parameter in unfused.parameters():
        nn.init.zeros_(parameter)
    unfused.load_state_dict(fused.state_dict())
    t = torch.randn(8)
    assert_close(
        *(compute_output_and_gradients(network, batch, t) for network in (fused, unfused)), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 24, 40)])
def test_activations_stay_channels_last_and_16_bit(kind, shape, make_network):
    network, outputs = make_network(kind, shape), []
    for module in network.modules():
        if not isinstance(module, nn.Conv2d | nn.GroupNorm | nn.Linear):  # A hook on these would turn fusion off.
            module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    with torch.autocast("cpu", torch.bfloat16):
        assert network(torch.randn(2, *shape), torch.randn(2)).shape == (2, *shape)
    images = [y for y in outputs if torch.is_tensor(y) and y.ndim == 4]
    assert all(y.dtype == torch.bfloat16 for y in images)
    assert all(y.is_contiguous(memory_format=torch.channels_last) for y in images)


@pytest.mark.parametrize("kind", KINDS)
def test_every_condition_matters(kind, make_network, batch):
    network = make_network(kind, second_time="identity", classes=3)
    t, s, labels = torch.full((8,), 0.5), torch.full((8,), 0.25), torch.zeros(8, dtype=torch.int64)
    output = network(batch, t, s, labels=labels)
    for other in ((t + 0.1, s, labels), (t, s + 0.1, labels), (t, s, labels + 1)):
        assert not torch.allclose(network(batch, *other[:2], labels=other[2]), output, atol=1e-4)
    assert_close(network(batch, t, s), network(batch, t, s, labels=labels + 3))


@pytest.mark.parametrize("kind", KINDS)
def test_vmap_equals_a_loop(kind, make_network, batch):
    network, x, t = make_network(kind).eval(), batch, torch.rand(8)
    stacked = torch.stack([x, x.flip(0)])
    assert_close(
        torch.vmap(network, in_dims=(0, None))(stacked, t),
        torch.stack([network(each, t) for each in stacked]),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("second_time", "usual"), [(None, 1), ("stride", 1000)])
def test_the_time_scale_multiplies_the_times(kind, second_time, usual, make_network, batch):
    x, t = batch, torch.rand(8)
    times = (t.double(), t.double() / 3)[: 2 if second_time else 1]
    network, scaled = (make_network(kind, second_time=second_time, time_scale=scale).eval() for scale in (None, 4))
    scaled.load_state_dict(network.state_dict())
    assert_close(scaled(x, *times), network(x, *(time * 4 / usual for time in times)))
    with pytest.raises(ValueError, match="time_scale must be positive"):
        make_network(kind, time_scale=0)


def test_augmentation_labels_matter(make_network, batch):
    network, t = make_network(augment_labels=9), torch.randn(8)
    assert_close(network(batch, t, augment=torch.zeros(8, 9)), network(batch, t))
    assert not torch.allclose(network(batch, t, augment=torch.ones(8, 9)), network(batch, t), atol=1e-4)


def test_dropout_follows_the_seed_and_stops_in_eval_mode(make_network, batch):
    network, t, seed = make_network(dropout=0.3), torch.randn(8), torch.tensor(5)
    assert torch.equal(network(batch, t, seed=seed), network(batch, t, seed=seed))
    assert not torch.equal(network(batch, t, seed=seed), network(batch, t, seed=seed + 1))
    assert not torch.equal(network(batch, t), network(batch, t))
    assert torch.equal(network.eval()(batch, t), make_network()(batch, t))


@pytest.mark.parametrize(("kind", "settings"), [("ncsn++", {"dropout": 0.3}), ("dit", {})])
def test_checkpointing_saves_memory_and_keeps_the_gradient(kind, settings, make_network, batch):
    def run(recompute):
        network, saved = make_network(kind, recompute=recompute, **settings), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x.detach(), lambda x: x):
            return compute_output_and_gradients(network, batch, torch.ones(8)), sum(saved)

    (stored, stored_bytes), (recomputed, recomputed_bytes) = run(False), run(True)
    assert_close(recomputed, stored, atol=0, rtol=0)
    assert recomputed_bytes < 0.6 * stored_bytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("second_time", ["stride", "identity"])
def test_min_gap_keeps_t_and_r_distinct_under_autocast(second_time, dtype):
    embed = MinGapTimeEmbedding(64, second_time=second_time)
    t = torch.linspace(1e-4, 0.994, 5000, dtype=torch.float64)
    r, s = t - 1e-4, torch.zeros_like(t)
    with torch.autocast("cpu", dtype):
        at_t, at_r = embed(t, s), embed(r, s)
    assert torch.equal(at_t, embed(t, s))
    assert (at_t.to(dtype) != at_r.to(dtype)).any(dim=1).all()
    assert ((at_t - at_r).norm(dim=1) / at_t.norm(dim=1)).min() > 5e-3


def test_times_cast_to_fp16_would_collide():
    t = torch.linspace(1e-4, 0.994, 5000, dtype=torch.float64)
    r, late = t - 1e-4, t > 0.512  # There FP16 resolves 0.5, so four in five gaps of 0.1 vanish.
    assert ((1000 * t[late]).half() == (1000 * r[late]).half()).float().mean() > 0.7
    with pytest.raises(TypeError, match="t must be"):
        MinGapTimeEmbedding(8)(t.half(), r)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("ddpm++", {"shape": (3, 1, 8)}, "at least 2"),
        ("ddpm++", {"channels": 3}, "channels"),
        ("ddpm++", {"multipliers": ()}, "multipliers"),
        ("ddpm++", {"second_time": "other"}, "second_time"),
        ("adm", {}, "variant"),
        ("dit", {"patch": 9}, "patch"),
        ("dit", {"heads": 5}, "heads"),
    ],
)
def test_bad_settings_are_named(kind, settings, message, make_network):
    with pytest.raises(ValueError, match=message):
        make_network(kind, **settings)


@pytest.mark.parametrize("kind", ["ddpm++", "ncsn++", "dit"])
def test_odd_sides_are_padded_and_cropped(kind, make_network, batch):
    odd, even, times = make_network(kind, (3, 7, 5)), make_network(kind, (3, 8, 6)), torch.ones(8)
    x = batch[:, :, :7, :5]
    assert_close(odd(x, times), even(torch.nn.functional.pad(x, (0, 1, 0, 1)), times)[:, :, :7, :5])


@pytest.mark.parametrize("name", ["s", "labels", "augment"])
def test_an_input_that_the_network_lacks_is_rejected(name, make_network, batch):
    with pytest.raises(ValueError, match=f"^{name} w"):
        make_network()(batch, torch.ones(8), **{name: torch.zeros(8)})


@pytest.mark.slow
def test_the_unet_compiles_with_dynamic_shapes():
    network = UNet((3, 8, 8), channels=16, multipliers=(1,), blocks=1, attention=(), dropout=0, backend="cpu")
    compiled = torch.compile(network, dynamic=True, fullgraph=True, backend="aot_eager")
    for batch in (4, 6):
        x, t = torch.randn(batch, 3, 8, 8), torch.rand(batch)
        torch.testing.assert_close(compiled(x, t), network(x, t), rtol=1e-5, atol=1e-10)
