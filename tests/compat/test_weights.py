"""Loading released weights.

Each record holds the names and shapes of a small released network, its constants, and every fifth number of its
output with `toys.make_seeded_weight` as its weights, at the commits named in docs/migration.md.
"""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from diffperf.compat import load_released
from diffperf.compat.weights import convert, is_released
from diffperf.networks import DiT, UNet
from tests.compat.toys import make_seeded_weight, recorded, relative_error, seeded

UNET = {"shape": (2, 8, 8), "channels": 8, "blocks": 1, "attention": ()}
DIT = {"shape": (2, 8, 8), "width": 8, "heads": 2, "patch": 4, "classes": 3}
SETTINGS = {
    "edm-ddpm": UNET | {"multipliers": (1, 2), "attention": (8,), "classes": 3, "augment_labels": 9},
    "edm-ncsn": UNET | {"variant": "ncsn++", "multipliers": (2, 1, 1)},
    "imm-ddpm": UNET | {"multipliers": (1,), "blocks": 2, "classes": 3, "second_time": "identity"},
    "imm-dit": DIT | {"depth": 2, "second_time": "stride"},
    "imm-dit-fourier": DIT | {"depth": 1, "second_time": "identity"},
}


def build(name, **changes):
    return (DiT if "dit" in name else UNet)(**SETTINGS[name] | changes).eval()


def released(name):
    """Sorted by name, as safetensors returns it."""
    record = recorded(name)
    state = {key: make_seeded_weight(key, shape) for key, shape in record["shapes"].items()}
    state |= {key: torch.tensor(values) for key, values in record["constants"].items()}
    return dict(sorted(state.items()))


def compute_output_error(name, network):
    settings = SETTINGS[name]
    inputs = {"x": seeded("x", (2, 2, 8, 8)), "t": torch.tensor([0.5, 0.125])}
    if "second_time" in settings:
        inputs["s"] = torch.tensor([0.375, 0.03125])
    if "classes" in settings:
        inputs["labels"] = torch.tensor([1, 3])  # The second is "no class".
    if "augment_labels" in settings:
        inputs["augment"] = seeded("augment", (2, 9))
    return relative_error(network(**inputs).flatten()[::5], recorded(name)["output"])


@pytest.mark.parametrize("name", SETTINGS)
def test_the_outputs_are_the_released_networks(name):
    network, state = build(name), released(name)
    assert is_released(state) and not is_released(network.state_dict())
    load_released(network, state)
    assert compute_output_error(name, network) < 1e-5


@pytest.mark.parametrize("prefix", ["", "module.model.", "_orig_mod.model."])
def test_a_wrappers_prefix_makes_no_difference(prefix):
    network = build("edm-ddpm")
    load_released(network, {key.replace("model.", prefix): value for key, value in released("edm-ddpm").items()})
    assert compute_output_error("edm-ddpm", network) < 1e-5


def test_loading_overwrites_every_weight():
    network = build("imm-dit")
    for tensor in network.state_dict().values():
        tensor.fill_(torch.nan)
    load_released(network, released("imm-dit"))
    assert compute_output_error("imm-dit", network) < 1e-5


@pytest.mark.parametrize("name", ["edm-ncsn", "imm-dit"])
def test_weights_saved_in_16_bits_convert_to_the_networks_dtypes(name):
    network, state = build(name), released(name)
    exact, rounded = convert(state, network), convert({key: value.bfloat16() for key, value in state.items()}, network)
    for key, ours in network.state_dict().items():
        assert rounded[key].dtype == ours.dtype and relative_error(rounded[key], exact[key]) < 2**-8


def assert_rejected(network, state, message):
    before = {key: value.clone() for key, value in network.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        load_released(network, state)
    assert all(torch.equal(value, before[key]) for key, value in network.state_dict().items())


@pytest.mark.parametrize(
    ("name", "setting", "values"),
    [
        ("edm-ddpm", "variant", ["ncsn++"]),
        ("edm-ddpm", "shape", [(3, 8, 8)]),
        ("edm-ddpm", "channels", [16]),
        ("edm-ddpm", "multipliers", [(1,), (1, 2, 2), (1, 1), (1, 3), (2, 1)]),
        ("edm-ddpm", "blocks", [2]),
        ("edm-ddpm", "attention", [(), (4,), (8, 4)]),
        ("edm-ddpm", "classes", [0, 4]),
        ("edm-ddpm", "augment_labels", [0, 8]),
        ("edm-ddpm", "second_time", ["identity"]),
        ("edm-ncsn", "variant", ["ddpm++"]),
        ("edm-ncsn", "multipliers", [(2, 1), (3, 1, 1)]),
        ("edm-ncsn", "classes", [3]),
        ("imm-ddpm", "second_time", [None]),
        ("imm-ddpm", "blocks", [1]),
        ("imm-ddpm", "variant", ["ncsn++"]),
        ("imm-dit", "shape", [(3, 8, 8), (2, 16, 16), (2, 4, 16)]),
        ("imm-dit", "width", [16]),
        ("imm-dit", "depth", [1, 3]),
        ("imm-dit", "patch", [2]),
        ("imm-dit", "classes", [0, 2]),
        ("imm-dit", "second_time", [None]),
    ],
)
def test_a_wrong_setting_is_named_with_a_tensor(name, setting, values):
    state = released(name)
    for value in values:
        assert_rejected(build(name, **{setting: value}), state, rf"tensor '[\w.]+'.*`{setting}`")


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("edm-ncsn", "dec.8x8_block1.norm1.bias", None, "lack"),
        ("edm-ncsn", "step", torch.tensor(3), "nothing else"),
        ("edm-ncsn", "out_conv.weight", torch.ones(1), "ADM"),
        ("edm-ncsn", "enc.4x4_aux_skip.weight", torch.ones(1), "'skip'"),
        ("edm-ncsn", "enc.4x4_down.skip.resample_filter", torch.full((1, 1, 4, 4), 1 / 16), "filters"),
        ("imm-dit", "model.pos_embed", torch.zeros(1, 4, 8), "trained position"),
        ("imm-dit", "model.final_layer.linear.weight", torch.ones(64, 8), "learn_sigma"),
        ("imm-dit", "model.blocks.0.attn.q_norm.weight", torch.ones(4), "qk_norm"),
    ],
)
def test_an_odd_tensor_is_named(name, key, value, message):
    state = {key: value for key, value in (released(name) | {key: value}).items() if value is not None}
    assert_rejected(build(name), state, f"'{key}'.*{message}")


def test_a_released_width_needs_its_number_of_heads():
    def widened(shape):
        return [size * 48 if size in (8, 16, 24, 48) else size for size in shape]

    network = build("imm-dit", width=384, heads=12)
    state = {key: torch.zeros(widened(shape)) for key, shape in recorded("imm-dit")["shapes"].items()}
    for index in range(2):
        mlp = f"model.blocks.{index}.mlp"
        state[f"{mlp}.fc1.weight"], state[f"{mlp}.fc1.bias"] = torch.zeros(1536, 384), torch.zeros(1536)
        state[f"{mlp}.fc2.weight"] = torch.zeros(384, 1536)
    state["model.pos_embed"] = network.stem.positions[None]
    assert_rejected(network, state, "6 heads, not 12: change `heads`")
    assert convert(state, build("imm-dit", width=384, heads=6)).keys() == network.state_dict().keys()


def test_other_networks_and_other_weights_are_rejected():
    assert_rejected(build("edm-ddpm"), released("imm-dit"), "belongs to a DiT")
    assert_rejected(build("imm-dit"), released("edm-ddpm"), "belongs to a UNet")
    assert_rejected(build("imm-dit"), build("imm-dit").state_dict(), "not the weights of a released")
    with pytest.raises(TypeError, match="Linear"):
        load_released(torch.nn.Linear(1, 1), released("imm-dit"))


def test_the_guides_example_runs(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if "load_released" in code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("diffperf.networks.UNet", lambda *_, **__: build("edm-ddpm"))  # the example's, but small
    save_file(released("edm-ddpm"), "released.safetensors")
    names = {}
    exec(example, names)
    assert compute_output_error("edm-ddpm", names["network"]) < 1e-5
