"""Each op's value, tangent and gradient inside `diffperf.jvp`."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import diffperf
from diffperf import ops
from diffperf.forward_ad.dual import Dual
from diffperf.ops import attention, block_conv
from tests.forward_ad.checks import check_function, error

IMAGE, KERNEL, TOKENS, HEADS = (2, 8, 6, 6), (8, 8, 3, 3), (2, 5, 8), (2, 4, 7, 8)
SEED = torch.tensor(5)
sdpa = F.scaled_dot_product_attention


def fixed(like, *shape):
    """A constant, the same in each dtype."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(like)


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def writes_into_zeros(x):
    out = torch.zeros(4, 6, dtype=x.dtype)
    earlier_view = out[1:]
    out[:, ::2] = x.sin()
    out[:, 1::2] += x
    return earlier_view * out[:3] + out.detach()[:3]


def writes_through_views(x):
    h = x + 1
    kept = h + 0
    h[:, 0].mul_(x[:, 1])
    h.t()[1].sub_(x[:, 2], alpha=2).div_(3)
    h[0] = 2.0
    return F.silu(h, inplace=True) + kept


CASES = {
    "arithmetic": (lambda x, y: (x * y - 2 * x + (3 - y) / 4 + x / (y.square() + 1)).neg(), (3, 4), (4,)),
    "broadcast onto a constant": (lambda x: torch.sub(fixed(x, 3, 4), x, alpha=3) + (fixed(x, 2, 3, 4) + x), (4,)),
    "casts": (lambda x: x.double() * 2 + (x * 0.1).long() + (x > 0) * x, (3, 4)),
    "joins": (lambda x, y: torch.cat([x, fixed(x, 3, 2), torch.stack([y, y], 1)], 1), (3, 4), (3,)),
    "views": (lambda x: x.chunk(2, 1)[1].t().expand(2, -1, -1).reshape(2, -1).unbind()[1][1:].tanh(), (3, 4)),
    "reductions": (lambda x: x.sum(0) + x.mean() + x.flip(0).repeat(2, 1).amax(0) + x.std(0), (3, 4)),
    "indexing": (lambda x: x[torch.tensor([2, 0])] * x[x[:, 0].argmax()], (3, 4)),
    "activations": (lambda x: F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + x.relu() + F.mish(x), (3, 4)),
    "softmax": (lambda x: x.softmax(0) + x.log_softmax(1), (3, 4)),
    "complex": (lambda x: torch.fft.irfft(torch.fft.rfft(x).conj() * torch.fft.rfft(x.square())), (3, 8)),
    "linear": (F.linear, TOKENS, (3, 8), (3,)),
    "linear, constant weight": (lambda x: F.linear(x, fixed(x, 3, 8), fixed(x, 3)), TOKENS),
    "linear, by the bias": (lambda b: F.linear(fixed(b, 5, 8), fixed(b, 3, 8), b), (3,)),
    "baddbmm": (lambda a, x: torch.baddbmm(a, x, x.mT, alpha=0.5, beta=2), (5,), TOKENS),
    "matrix by vector": (lambda x, y: x @ y + (y @ x[0].T), TOKENS, (8,)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, padding=1), IMAGE, KERNEL, (8,)),
    "conv2d, channels-last": (lambda x: F.conv2d(last(x), fixed(x, *KERNEL), fixed(x, 8), padding=1), IMAGE),
    "conv2d, by the weight": (lambda w: F.conv2d(fixed(w, *IMAGE), w, padding=1), KERNEL),
    "conv2d, strided": (lambda x, w, b: F.conv2d(x, w, b, stride=2), IMAGE, KERNEL, (8,)),
    "conv_transpose2d": (lambda x: F.conv_transpose2d(x, fixed(x, *KERNEL), padding=1), IMAGE),
    "resampling": (lambda x: F.interpolate(F.avg_pool2d(x, 2), scale_factor=2) + F.adaptive_avg_pool2d(x, 1), IMAGE),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (8,), (8,)),
    "group_norm, bare": (lambda x: F.group_norm(x, 4), IMAGE),
    "layer_norm": (lambda x: F.layer_norm(x, (8,), fixed(x, 8), fixed(x, 8)) + F.layer_norm(x, (5, 8)), TOKENS),
    "layer_norm, by the weight": (lambda x, w: F.layer_norm(x, (8,), w), TOKENS, (8,)),
    "rms_norm": (lambda x: F.rms_norm(x, (8,), eps=1e-6), TOKENS),
    "batch_norm": (lambda x: F.batch_norm(x, x.new_zeros(8), x.new_ones(8), training=True), IMAGE),
    "sdpa": (sdpa, HEADS, HEADS, HEADS),
    "sdpa, constant keys": (lambda q: sdpa(q, fixed(q, 2, 4, 3, 8), fixed(q, 2, 4, 3, 8), scale=0.2), HEADS),
    "sdpa, causal": (lambda *inputs: sdpa(*inputs, is_causal=True), HEADS, HEADS, HEADS),
    "sdpa, masked": (lambda q, k, v: sdpa(q, k, v, fixed(q, 7, 7) > -0.5), HEADS, HEADS, HEADS),
    "sdpa, by the mask": (sdpa, HEADS, HEADS, HEADS, (7, 7)),
    "sdpa, grouped": (lambda *inputs: sdpa(*inputs, enable_gqa=True), HEADS, (2, 2, 7, 8), (2, 2, 7, 8)),
    "in place": (writes_through_views, (4, 3)),
    "in place, torch's rule": (lambda x: (x * 1).clamp_(min=0).addcmul_(x, x).unsqueeze_(0).transpose_(0, 2), (4, 3)),
    "into a constant": (writes_into_zeros, (4, 3)),
    "added onto a constant": (lambda x: x.new_ones(3, 4).add_(x).mul_(3), (4,)),
    "put into a constant": (lambda x: x.new_zeros(5, 4).index_put_((torch.tensor([3, 0, 1]),), x), (3, 4)),
    "conv3x3": (lambda x, w, b, r: ops.conv3x3(x, w, b, residual=r, scale=0.7), IMAGE, KERNEL, (8,), IMAGE),
    "conv3x3, by the residual": (lambda r: ops.conv3x3(fixed(r, *IMAGE), fixed(r, *KERNEL), residual=r), IMAGE),
    "upsampling conv": (lambda x, w: block_conv(x, w, upsample=True, residual=x, backend="auto"), IMAGE, KERNEL),
    "group_norm_silu": (
        lambda x, w, b, m: ops.group_norm_silu(
            last(x), 2, w, b, add=m[0], scale=m[1], shift=m[2], dropout=0.3, seed=SEED
        ),
        *(IMAGE, (8,), (8,), (3, 2, 8)),
    ),
    "group_norm_silu, by add": (lambda a: ops.group_norm_silu(fixed(a, *IMAGE), 2, None, None, add=a), (2, 8)),
    "layer_norm_modulate": (ops.layer_norm_modulate, TOKENS, (2, 8), (2, 8)),
    "gated_layer_norm_modulate": (
        lambda x, branch, m: torch.cat(ops.gated_layer_norm_modulate(x, branch, *m)),
        *(TOKENS, TOKENS, (3, 2, 8)),
    ),
    "attention": (attention, HEADS, HEADS, HEADS),
    "edm_output": (lambda f, x: ops.edm_output(f, x, 0.7), IMAGE, IMAGE),
    "edm_input": (lambda x: ops.edm_input(x, fixed(x, *IMAGE), 0.7)[1], IMAGE),
    "grouped_mmd": (lambda x: ops.grouped_mmd(x, fixed(x, 3, 4, 5)), (3, 4, 5)),
}


@pytest.mark.parametrize("name", CASES)
def test_value_tangent_and_gradient_match_float64(name):
    function, *shapes = CASES[name]
    check_function(function, *(torch.randn(shape) for shape in shapes))
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("name", ["conv2d", "group_norm", "group_norm, bare", "layer_norm", "sdpa", "sdpa, causal"])
def test_bfloat16(name):
    function, *shapes = CASES[name]
    check_function(function, *(torch.randn(shape).bfloat16() for shape in shapes), tolerance=2e-2)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build of torch cannot copy fake CUDA tensors")
@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_gpus_attention_ops_keep_their_outputs_and_get_a_tangent(kind, is_causal, monkeypatch):
    monkeypatch.setattr("diffperf.ops.spec.Op.select_backend", lambda *_: "triton")
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention").default
    rest = () if kind == "flash" else (None, True)
    with FakeTensorMode():
        inputs = [torch.empty(2, 4, 32, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
        expected = op(*inputs, *rest, 0.0, is_causal)
        actual = op(*(Dual(each, torch.empty_like(each)) for each in inputs), *rest, 0.0, is_causal)
    assert len(actual) == len(expected) and not any(isinstance(each, Dual) for each in actual[1:])
    assert actual[0].tangent.is_cuda and actual[0].tangent.stride() == actual[0].stride() == expected[0].stride()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build of torch cannot copy fake CUDA tensors")
@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_a_gpus_attention_is_computed_once_and_gives_what_torchs_backward_pass_takes(kind, monkeypatch):
    def described(outputs):
        return [(each.shape, each.stride(), each.dtype) if torch.is_tensor(each) else each for each in outputs]

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if Dual in types:
                return NotImplemented
            ran.append(op)
            return op(*args, **(kwargs or {}))

    monkeypatch.setattr("diffperf.ops.spec.Op.select_backend", lambda *_: "triton")
    op, ran = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention").default, []
    rest = () if kind == "flash" else (None, True)
    with FakeTensorMode():
        inputs = [torch.empty(2, 4, tokens, 64, device="cuda", dtype=torch.bfloat16) for tokens in (40, 24, 24)]
        expected = op(*inputs, *rest)
        with Recorder():
            actual = op(*(Dual(each, torch.empty_like(each)) for each in inputs), *rest)
    assert described(actual) == described(expected)
    assert ran.count(torch.ops.diffperf.attention_tangent.default) == 1
    assert ran.count(op) == (kind == "cudnn" or bool(torch.version.hip))


def test_detaching_stops_the_tangent():
    check_function(
        lambda x: x * x.detach() + x.data + (x * 2).detach_(),
        torch.randn(3),
        exact=lambda x: x * x.detach() + 3 * x.detach(),
    )


def test_ops_that_pass_a_tangent_on_do_not_share_it():
    check_function(lambda x: x.add(1).mul_(2) + x.fmod(9).mul_(3) + x, torch.randn(3), exact=lambda x: 6 * x + 2)


def test_dropout_has_one_mask():
    x, direction = torch.rand(500) + 1, torch.randn(500)
    y, tangent = diffperf.jvp(lambda x: F.dropout(x, 0.5), (x,), (direction,))
    assert 200 < y.count_nonzero() < 300
    assert error(tangent, direction * y / x) < 1e-6


def test_attention_dropout_has_one_mask():
    query, value = torch.randn(HEADS), torch.randn(HEADS)
    y, tangent = diffperf.jvp(lambda value: sdpa(query, query, value, dropout_p=0.5), (value,), (value,))
    assert error(tangent, y) < 1e-6 < error(y, sdpa(query, query, value))


def test_a_constant_weight_costs_one_product_for_the_tangent():
    class Counter(TorchDispatchMode):
        products = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if any(isinstance(each, torch.Tensor) and type(each) is not torch.Tensor for each in tree_leaves(args)):
                return NotImplemented
            self.products += any(word in op.name() for word in ("mm", "conv"))
            return op(*args, **(kwargs or {}))

    x, kernel, matrix = torch.randn(IMAGE), torch.randn(KERNEL), torch.randn(6, 6)
    with Counter() as counter:
        diffperf.jvp(lambda x: F.linear(F.conv2d(ops.conv3x3(x, kernel), kernel, padding=1), matrix), (x,), (x,))
    assert counter.products == 6
