"""A block is fused only while it computes what the fused forward pass assumes."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from diffperf.patching.block_check import check_block
from tests.patching.models import (
    ContiguousOnly,
    Lambda,
    ResamplingConv,
    UNetBlock,
    assert_same,
    collect_report,
    compute_error,
    count_fused_calls,
    create_patched_copy,
    create_resnet_block,
    perturb_parameters,
)


@pytest.fixture
def inputs():
    return torch.randn(2, 16, 6, 6), torch.randn(2, 6)


def get_block_reason(block, *args):
    return next((row.reason for row in collect_report(block, *args)[1] if row.computation == "residual block"), None)


class HalveGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 1 * x

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


# Each replaces the forward pass of a block's second norm, and has the reason that the report must give.
DEVIATIONS = {
    "other eps": (lambda norm, x: F.group_norm(x, 4, norm.weight, norm.bias, 1.001 * norm.eps), "output differs"),
    "other sample": (lambda norm, x: nn.GroupNorm.forward(norm, x + 1e-3 * x[:1]), "output differs"),
    "float16": (lambda norm, x: nn.GroupNorm.forward(norm, x).to(torch.float16).to(x.dtype), "output differs"),
    "other gradient": (lambda norm, x: HalveGradient.apply(nn.GroupNorm.forward(norm, x)), "gradient differs"),
    "inactive clamp": (lambda norm, x: nn.GroupNorm.forward(norm, x).clamp(-256, 256), "it calls clamp"),
    "branch on a value": (lambda norm, x: nn.GroupNorm.forward(norm, x) if x[0, 0, 0, 0] else x, "it calls __bool__"),
    "branch on a size": (lambda norm, x: nn.GroupNorm.forward(norm, x) if x.shape[2] < 6 else x, "depend on the size"),
    "detached weight": (lambda norm, x: F.group_norm(x, 4, norm.weight.detach(), norm.bias, norm.eps), "calls detach"),
    "stored tensor": (lambda norm, x: setattr(norm, "stored", x) or nn.GroupNorm.forward(norm, x), "stores"),
    "counter": (lambda norm, x: setattr(norm, "count", norm.count + 1) or nn.GroupNorm.forward(norm, x), "modifies"),
    "buffer": (lambda norm, x: (norm.steps.add_(1), nn.GroupNorm.forward(norm, x))[1], "modifies"),
    "list": (lambda norm, x: nn.GroupNorm.forward(norm, x) * (2 if norm.flags else 1), "cannot be checked"),
}


@pytest.mark.parametrize("name", DEVIATIONS)
def test_a_deviation_is_detected_behind_a_zero_initialized_convolution(name, inputs):
    forward, expected_reason = DEVIATIONS[name]
    stock = UNetBlock()
    stock.norm1 = type("Norm", (nn.GroupNorm,), {"forward": forward})(4, 16)
    stock.norm1.count, stock.norm1.flags, stock.norm1.steps = 0, [], nn.Buffer(torch.zeros(1))
    nn.init.zeros_(stock.conv1.weight)
    patched = create_patched_copy(stock)
    assert expected_reason in get_block_reason(patched, *inputs)
    assert patched.norm1.count == (name == "counter") and patched.norm1.steps == (name == "buffer")


CHANGES = {
    "activation": lambda block: setattr(block, "nonlinearity", nn.Mish()),
    "eps": lambda block: setattr(block.norm2, "eps", 0.5),
    "groups": lambda block: setattr(block.norm1, "num_groups", 4),
    "scale": lambda block: setattr(block, "output_scale_factor", 3.0),
    "padding mode": lambda block: setattr(block.conv2, "padding_mode", "circular"),
    "dilation": lambda block: vars(block.conv1).update(dilation=(2, 2), padding=(2, 2)),
    "no bias": lambda block: setattr(block.conv2, "bias", None),
    "no dropout layer": lambda block: setattr(block, "dropout", nn.Identity()),
    "no convolution": lambda block: setattr(block, "conv1", nn.Tanh()),
    "shortcut": lambda block: setattr(block, "conv_shortcut", nn.Conv2d(16, 16, 1)),
    "layer's forward": lambda block: setattr(block.norm2, "forward", torch.tanh),
    "layer's method": lambda block: setattr(block.conv1, "_conv_forward", lambda x, *_: x),
    "weights": lambda block: block.conv1.weight.data.mul_(2),
    "parametrization": lambda block: parametrizations.weight_norm(block.conv1),
    "memory format": lambda block: block.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_takes_effect(name, inputs):
    stock = create_resnet_block()
    patched = create_patched_copy(stock)
    assert get_block_reason(patched, *inputs) is None
    for block in (patched, stock):
        torch.manual_seed(0)
        CHANGES[name](block)
    assert_same(patched, stock, *inputs)
    assert patched(*inputs).stride() == stock(*inputs).stride()


def test_a_change_to_a_layers_class_takes_effect(inputs, monkeypatch):
    stock = UNetBlock()
    patched = create_patched_copy(stock)
    assert get_block_reason(patched, *inputs) is None
    monkeypatch.setattr(ResamplingConv, "forward", lambda self, x: x * self.bias[:, None, None])
    assert_same(patched, stock, *inputs)


def test_the_check_runs_once_and_changes_no_result(inputs):
    block, outputs = create_patched_copy(UNetBlock(dropout=0.5)), []
    check_block.cache_clear()
    for mode in (torch.inference_mode, torch.enable_grad):
        torch.manual_seed(0)
        with mode():
            outputs.append(block(*inputs))
    assert torch.equal(*outputs) and count_fused_calls(outputs[1]) == 2
    assert check_block.cache_info().misses == 1


@pytest.mark.parametrize(
    "args",
    [((2, 8, 4, 4), (2, 6)), ((2, 16, 4, 4), (2, 5)), ((3, 16, 4, 4), (2, 6)), ((16, 4, 4), (2, 6))],
    ids=str,
)
def test_invalid_inputs_raise_the_stock_error_after_a_valid_call(args, inputs):
    stock, tensors, messages = create_resnet_block(), [torch.randn(shape) for shape in args], []
    for block in (create_patched_copy(stock), stock):
        block(*inputs)
        with pytest.raises(RuntimeError) as raised:
            block(*tensors)
        messages.append(str(raised.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("is_added", [False, True])
def test_recomputation_matches_the_forward_pass_after_a_hook_is_added_or_removed(use_reentrant, is_added, inputs):
    def compute_gradient(changes_hook):
        block, x = create_patched_copy(stock), inputs[0].clone().requires_grad_()
        handle = None if is_added else block.conv1.register_forward_hook(lambda *_: None)
        torch.manual_seed(0)
        output = checkpoint(block, x, inputs[1], use_reentrant=use_reentrant)
        if changes_hook:
            block.conv1.register_forward_hook(lambda *_: None) if is_added else handle.remove()
        output.square().sum().backward()
        return x.grad

    stock = UNetBlock(dropout=0.5)
    assert torch.equal(compute_gradient(True), compute_gradient(False))


def test_code_around_a_block_gets_contiguous_images_and_gradients(inputs):
    stock = Lambda(lambda m, x: ContiguousOnly.apply(m.block(ContiguousOnly.apply(x), inputs[1])))
    stock.block = create_resnet_block()
    patched = create_patched_copy(stock)
    assert_same(patched, stock, inputs[0])
    assert count_fused_calls(patched(inputs[0]), "NormConv") == 2
    output, layouts = patched.block(*inputs), []
    output.register_hook(lambda grad: layouts.append(grad.is_contiguous()))
    output.square().sum().backward()
    assert layouts == [True]


@pytest.mark.parametrize("value", [0.0, 1e9, float("nan")])
def test_zeros_outliers_and_nan_need_no_direct_sum_after_a_norm(value, inputs):
    stock, (x, emb) = perturb_parameters(UNetBlock()), inputs
    x[0, :, 1:3, 2:4] = value
    torch.testing.assert_close(create_patched_copy(stock)(x, emb), stock(x, emb), atol=1e-4, rtol=1e-5, equal_nan=True)


def test_a_zero_initialized_block_is_exactly_the_identity(inputs):
    block = create_patched_copy(create_resnet_block())
    nn.init.zeros_(block.conv2.weight), nn.init.zeros_(block.conv2.bias)
    assert compute_error(output := block(*inputs), inputs[0]) == 0 and count_fused_calls(output) == 2


@pytest.mark.gpu
def test_a_fused_block_is_captured_in_a_cuda_graph(inputs):
    stock, args = create_resnet_block().cuda(), [tensor.cuda() for tensor in inputs]
    patched, graph = create_patched_copy(stock, "triton"), torch.cuda.CUDAGraph()
    assert count_fused_calls(patched(*args)) == 2
    with torch.cuda.graph(graph):
        output = patched(*args)
    graph.replay()
    assert compute_error(output, stock(*args)) < 2e-3 and output.stride() == stock(*args).stride()
