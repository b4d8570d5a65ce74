import copy
import itertools
import json

import diffusers
import numpy as np
import peft
import pytest
import torch
from diffusers import AutoencoderKL, UNet2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.upsampling import Upsample2D
from torch import nn

import diffperf
from tests.patching.models import (
    Lambda,
    assert_same,
    collect_report,
    compute_error,
    compute_results,
    count_fused_calls,
    create_patched_copy,
    create_resnet_block,
    perturb_parameters,
)


def create_small_unet(**options):
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=2, **blocks, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"time_embedding_norm": "scale_shift", "out_channels": 32, "groups_out": 4},
        {"use_in_shortcut": True, "conv_shortcut_bias": False},
        {"groups": 16},
        {"temb_channels": None, "output_scale_factor": np.sqrt(2.0)},
        {"temb_channels": None, "time_embedding_norm": "group"},
        {"up": True, "skip_time_act": True, "eps": 0.1},
        {"up": True, "kernel": "fir", "use_in_shortcut": True, "conv_shortcut_bias": False},
        {"down": True, "conv_2d_out_channels": 4},
        {"down": True, "kernel": "sde_vp", "time_embedding_norm": "scale_shift"},
    ],
    ids=str,
)
@pytest.mark.parametrize("training", [False, True])
def test_every_variant_keeps_its_outputs_and_gradients(options, training):
    stock = create_resnet_block(**options).train(training)
    patched = create_patched_copy(stock)
    for layout, rows in itertools.product((torch.contiguous_format, torch.channels_last), (3, 1)):
        x = torch.randn(3, 16, 8, 10).contiguous(memory_format=layout)
        temb = None if stock.time_emb_proj is None else torch.randn(rows, 6)
        assert_same(patched, stock, x, temb=temb)
        assert patched(x, temb).stride() == stock(x, temb).stride()
        assert count_fused_calls(patched(x, temb)) == (0 if "kernel" in options else 2)  # A closure cannot be checked.


def test_unusual_arguments_behave_as_in_the_stock_block():
    stock, x = create_resnet_block(temb_channels=None), torch.randn(1, 16, 4, 4)
    assert_same(create_patched_copy(stock), stock, x, torch.randn(1, 16, 4, 4))  # added with no projection
    stock = create_resnet_block()
    patched = create_patched_copy(stock)
    assert_same(patched, stock, x, torch.randn(3, 6))  # one image at three times
    with pytest.warns(FutureWarning, match="scale"):
        patched(x, torch.randn(1, 6), scale=1.0)
    with pytest.raises(ValueError, match="should not be None"):
        create_patched_copy(create_resnet_block(temb_channels=None, time_embedding_norm="scale_shift"))(x, None)


def test_dropout_follows_its_own_layer():
    stock = create_resnet_block(dropout=0.25).eval()
    nn.init.dirac_(stock.conv2.weight), nn.init.zeros_(stock.conv2.bias)
    patched, x, temb = create_patched_copy(stock), torch.randn(4, 16, 16, 16), torch.randn(4, 6)
    assert_same(patched, stock, x, temb)
    patched.dropout.train()
    dropped, full = patched(x, temb) - x, stock(x, temb) - x
    is_dropped = dropped.abs() < 1e-4
    assert is_dropped.float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert compute_error(dropped, full * ~is_dropped / 0.75) < 1e-4
    assert collect_report(patched, x, temb)[0]["group norm + SiLU + dropout"] == 1


@pytest.mark.parametrize("condition", ["default", "scale_shift"])
@pytest.mark.parametrize("mode", ["autocast", torch.bfloat16, torch.float16], ids=str)
def test_16_bits_keep_the_dtype_and_the_accuracy(mode, condition):
    stock = create_resnet_block(time_embedding_norm=condition)
    patched, args = create_patched_copy(stock), (torch.randn(4, 16, 8, 8), torch.randn(4, 6))
    exact = compute_results(copy.deepcopy(stock).double(), *(a.double() for a in args))
    if mode != "autocast":
        stock, patched, args = stock.to(mode), patched.to(mode), [a.to(mode) for a in args]
    with torch.autocast("cpu", enabled=mode == "autocast"):
        assert count_fused_calls(patched(*args)) == 2
        for actual, expected, reference in zip(
            compute_results(patched, *args), compute_results(stock, *args), exact, strict=True
        ):
            assert actual.dtype == expected.dtype
            assert compute_error(actual, reference) < 1.25 * compute_error(expected, reference)


def test_a_vae_is_fused_and_keeps_its_results():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    stock = perturb_parameters(AutoencoderKL(block_out_channels=(8, 16), norm_num_groups=2, **blocks))
    patched, x = create_patched_copy(stock), torch.randn(2, 3, 8, 8)
    assert count_fused_calls(patched(x).sample) == sum(isinstance(m, nn.GroupNorm) for m in stock.modules()) - 2
    fused, _ = collect_report(patched, x)
    assert (fused["residual block"], fused["attention block"], fused["upsampling + 3×3 convolution"]) == (10, 2, 1)
    assert_same(patched, stock, x)
    assert patched(x).sample.stride() == stock(x).sample.stride()


@pytest.mark.parametrize(
    "options", [{}, {"heads": 2, "bias": True, "residual_connection": True, "rescale_output_factor": 1.5}], ids=str
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_attention_is_fused_until_its_processor_or_arguments_differ(options, layout):
    stock = perturb_parameters(Attention(16, **{"heads": 1, "dim_head": 8, "norm_num_groups": 2} | options))
    patched, x = create_patched_copy(stock), torch.randn(2, 16, 6, 8).contiguous(memory_format=layout)
    assert_same(patched, stock, x, temb=torch.randn(2, 6))
    assert patched(x).stride() == stock(x).stride() and count_fused_calls(patched(x)) == 1
    assert_same(patched, stock, x, attention_mask=torch.randn(2, 1, 48))
    for model in (patched, stock):
        model.set_processor(lambda attention, hidden, **_: attention.group_norm(hidden))
    assert_same(patched, stock, x)


@pytest.mark.parametrize("batch_size", [2, 64])
def test_upsampling_keeps_its_strides_and_lets_its_input_be_overwritten(batch_size):
    def forward(m, x):
        output = m.upsample(source := 1 * x)
        source.zero_()
        return output

    stock, x = Lambda(forward), torch.randn(batch_size, 8, 3, 4).contiguous(memory_format=torch.channels_last)
    stock.upsample = Upsample2D(8, use_conv=True)
    patched = create_patched_copy(stock)
    assert_same(patched, stock, x)
    assert patched(x).stride() == stock(x).stride()
    assert collect_report(patched, x)[0]["upsampling + 3×3 convolution"] == 1
    assert_same(patched.upsample, stock.upsample, x, (5, 7))


def test_a_peft_adapter_added_after_the_first_call_trains():
    stock, x, temb = create_resnet_block(), torch.randn(2, 16, 4, 4), torch.randn(2, 6)
    patched = create_patched_copy(stock)
    assert count_fused_calls(patched(x, temb)) == 2
    for model in (patched, stock):
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["conv2"]), model).requires_grad_()
    assert_same(patched, stock, x, temb)


def create_text_to_image():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=2, cross_attention_dim=6, attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    return model, torch.randn(2, 4, 8, 8), {"timestep": 5, "encoder_hidden_states": torch.randn(2, 3, 6)}


def create_dit():
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8).eval()
    return model, torch.randn(2, 4, 8, 8), {"timestep": torch.tensor([3, 700]), "class_labels": torch.tensor([1, 2])}


def create_prompt():
    return {
        "encoder_hidden_states": torch.randn(2, 3, 6),
        "pooled_projections": torch.randn(2, 5),
        "timestep": torch.rand(2),
    }


def create_sd3():
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=6, caption_projection_dim=16, pooled_projection_dim=5, dual_attention_layers=(0,),
    )  # fmt: skip
    return model, torch.randn(2, 4, 8, 8), create_prompt()


def create_flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=6, pooled_projection_dim=5, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    return model, torch.randn(2, 16, 4), create_prompt() | {"img_ids": torch.rand(16, 3), "txt_ids": torch.zeros(3, 3)}


def create_audio():
    model = diffusers.UNet1DModel(
        block_out_channels=(32, 32), extra_in_channels=64,
        down_block_types=("DownBlock1DNoSkip", "DownBlock1D"), up_block_types=("UpBlock1D", "UpBlock1DNoSkip"),
    )  # fmt: skip
    return model.requires_grad_(), torch.randn(2, 2, 32), {"timestep": torch.rand(2)}


@pytest.mark.parametrize(
    ("create_model", "block_count", "unfused_norms"),
    [
        (create_text_to_image, 8, {"group norm", "layer norm"}),
        (create_dit, 0, {"layer norm"}),
        (create_sd3, 0, {"layer norm"}),
        (create_flux, 0, {"layer norm"}),
        (create_audio, 0, {"GroupNorm"}),
    ],
)
@pytest.mark.filterwarnings("ignore:diffperf.patch changed nothing")
def test_other_models_keep_their_results_and_only_known_blocks_are_fused(create_model, block_count, unfused_norms):
    stock, x, inputs = create_model()
    diffperf.patch(patched := copy.deepcopy(perturb_parameters(stock)), backend="cpu")
    assert_same(patched, stock, x, **inputs, tolerance=1e-4)
    fused, left = collect_report(patched, x, **inputs)
    assert (fused["residual block"], fused["group norm + SiLU"]) == (block_count, 2 * block_count)
    assert {row.computation for row in left} - {"convolution", "residual block"} == unfused_norms


@pytest.mark.slow
def test_the_pretrained_ddpm():
    model = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", use_safetensors=True, low_cpu_mem_usage=False)
    x = torch.randn(1, 3, 32, 32)
    expected = compute_results(model, x, 500)
    diffperf.patch(model, backend="cpu")
    actual = compute_results(model, x, 500)
    assert count_fused_calls(actual[0], "NormConv") == 44 and count_fused_calls(actual[0], "GroupNorm") == 6
    assert compute_error(actual[0], expected[0]) < 1e-5
    assert compute_error(actual[1], expected[1]) < 1e-4
    assert compute_error(actual[2], expected[2]) < 1e-4


def test_patched_and_stock_loss_curves_match():
    stock = create_small_unet()
    images, curves = torch.randn(4, 3, 1, 1).expand(-1, -1, 8, 8), []
    for model in (create_patched_copy(stock), stock):
        optimizer, generator = torch.optim.Adam(model.parameters(), 3e-3), torch.Generator().manual_seed(1)
        curves.append([])
        for _ in range(20):
            noise, time = torch.randn(images.shape, generator=generator), torch.randint(1000, (4,), generator=generator)
            loss = (model(images + noise, time).sample - noise).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curves[-1].append(loss.item())
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert curves[0][-1] < 0.7 * curves[0][0]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_gradient_checkpointing_reproduces_dropout_masks(layout):
    plain = create_patched_copy(create_small_unet(dropout=0.3)).to(memory_format=layout)
    checkpointed, x = copy.deepcopy(plain), torch.randn(2, 3, 8, 8).contiguous(memory_format=layout)
    checkpointed.enable_gradient_checkpointing()
    with torch.random.fork_rng(devices=[]):
        expected = compute_results(plain, x, 7)
    assert all(map(torch.equal, compute_results(checkpointed, x, 7), expected))


def test_save_pretrained_writes_a_stock_model(tmp_path):
    stock = create_small_unet()
    stock.save_pretrained(tmp_path / "stock")
    create_patched_copy(stock).save_pretrained(tmp_path / "patched")
    for name in ("config.json", "diffusion_pytorch_model.safetensors"):
        assert (tmp_path / "patched" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()


def test_a_pipeline_saves_the_stock_library_and_class(tmp_path):
    diffusers.DDPMPipeline(create_patched_copy(create_small_unet()), diffusers.DDPMScheduler()).save_pretrained(
        tmp_path
    )
    assert json.loads((tmp_path / "model_index.json").read_text())["unet"] == ["diffusers", "UNet2DModel"]


@pytest.mark.slow
@pytest.mark.traced
def test_one_graph_without_breaks_serves_every_batch_size():
    stock = create_resnet_block(output_scale_factor=np.sqrt(2.0))
    compiled = torch.compile(create_patched_copy(stock, "auto"), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled, stock, torch.randn(3, 16, 4, 5), torch.randn(3, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, stock, torch.randn(7, 16, 100, 101), torch.randn(7, 6))
