"""Attention, with and without a tangent, against torch's own in float64."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from diffperf import ops
from diffperf.ops.attention import attention_forward, attention_tangent, resolve_scale
from diffperf.reference import attention as reference
from tests.ops.backends import Backend
from tests.ops.cases import assert_close, make_grad_outputs
from tests.ops.test_tracing import CPU, OpCallRecorder

RESULTS = ("value", "tangent", "gradient of query", "gradient of key", "gradient of value")
REFERENCE = Backend("reference", "reference")

attention = partial(ops.attention, backend="cpu")  # auto leaves these sizes to torch


def sample_qkv(batch_shape=(2, 2), queries=19, keys=21, channels=12, value_channels=None):
    shapes = (queries, channels), (keys, channels), (keys, value_channels or channels)
    return [torch.randn(*batch_shape, *shape) for shape in shapes]


def sample_like(inputs):
    return [torch.randn_like(tensor) for tensor in inputs]


def compute_jvp(inputs, dots, backend, scale=None, attn_mask=None, mask_tangent=None, is_causal=False):
    """Return the output and its tangent, from the kernel or the reference rule of diffperf.jvp."""
    if backend != "reference":
        return list(attention_tangent(*inputs, *dots, scale, backend)[::2])
    out = F.scaled_dot_product_attention(*inputs, attn_mask, is_causal=is_causal, scale=scale)
    options = attn_mask, is_causal, resolve_scale(inputs[0], scale)
    return [out, reference.attention_tangent(out, inputs, [*dots, mask_tangent], *options)]


def compute_vjp(inputs, op=attention, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = op(*leaves, **options)
    return [out, *torch.autograd.grad(out, leaves, make_grad_outputs([out]))]


def run_attention(inputs, dots, backend, **options):
    """Return the tensors that RESULTS names. Only the float32 CPU kernel also returns gradients."""
    inputs, dots, options = tree_map_only(torch.Tensor, lambda x: x.to(backend.device), (inputs, dots, options))
    results = compute_jvp(inputs, dots, backend.name, **options)
    if backend.name == "cpu" and inputs[0].dtype == torch.float32:
        out, *gradients = compute_vjp(inputs, **options)
        assert_bitwise_equal(out, results[0])
        results += gradients
    return results


def run_in_float64(inputs, dots, mask_tangent=None, **options):
    def function(*tensors):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*tensors, **options)

    if mask_tangent is not None:
        inputs, dots = [*inputs, options.pop("attn_mask")], [*dots, mask_tangent]
    leaves = [tensor.double().requires_grad_() for tensor in inputs]
    dots = [torch.zeros_like(leaf) if dot is None else dot.double() for leaf, dot in zip(leaves, dots, strict=True)]
    out, out_dot = torch.func.jvp(function, tuple(leaves), tuple(dots))
    return [out, out_dot, *torch.autograd.grad(out, leaves[:3], make_grad_outputs([out]))]


def assert_matches_float64(inputs, dots, backend, tolerance=1e-5, **options):
    results = run_attention(inputs, dots, backend, **options)
    for name, result, expected in zip(RESULTS, results, run_in_float64(inputs, dots, **options), strict=False):
        assert result.dtype == inputs[0].dtype
        assert_close(result, expected, tolerance, backend, name)
    return results


def assert_bitwise_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def get_tolerance(backend, dtype):
    """Tensor cores, and torch's kernels, round the weights too."""
    return 1e-5 if backend.name == "cpu" or dtype == torch.float32 else torch.finfo(dtype).eps


def test_matches_float64(backend):
    inputs = sample_qkv()
    assert_matches_float64(inputs, sample_like(inputs), backend)


@pytest.mark.parametrize(
    "sizes",
    [((1, 1), 1, 2, 1), ((1, 2), 70, 131, 72), ((1, 1), 33, 16, 17, 72), ((3, 1), 5, 7, 40, 8)],
    ids=str,
)
def test_shapes(backend, sizes):
    inputs = sample_qkv(*sizes)
    assert_matches_float64(inputs, sample_like(inputs), backend, scale=0.2)


@pytest.mark.large
@pytest.mark.heavy
@pytest.mark.parametrize(
    "sizes",
    [
        ((2, 1), 256, 256, 128),
        ((3, 6), 256, 256, 64),
        ((1, 2), 1000, 77, 40),
        ((1, 1), 8, 40000, 16),
        ((1, 1), 64, 64, 256),
    ],
    ids=str,
)
def test_real_sizes(backend, sizes):
    inputs = sample_qkv(*sizes)
    assert_matches_float64(inputs, sample_like(inputs), backend)


@pytest.mark.parametrize("tangent_inputs", [(0,), (1,), (2,), (0, 2), ()], ids=str)
def test_tangents_are_optional(backend, tangent_inputs):
    inputs = sample_qkv((1, 2))
    assert_matches_float64(
        inputs, [dot if i in tangent_inputs else None for i, dot in enumerate(sample_like(inputs))], backend
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_data(backend, dtype):
    inputs = [tensor.to(dtype) for tensor in sample_qkv((1, 2), channels=40)]
    assert_matches_float64(inputs, sample_like(inputs), backend, get_tolerance(backend, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_accurate_with_common_offset_in_key_tangents(backend, dtype):
    """A common offset shifts all of a query's scores equally, so the softmax weights do not change."""
    inputs = [tensor.to(dtype) for tensor in sample_qkv((1, 1), keys=100)]
    query_dot, key_dot, value_dot = sample_like(inputs)
    dots = [query_dot, key_dot + (200 if dtype == torch.float16 else 10), value_dot]
    assert_matches_float64(inputs, dots, backend, get_tolerance(backend, dtype))


def test_negative_scale(backend):
    inputs = sample_qkv((1, 1))
    assert_matches_float64(inputs, sample_like(inputs), backend, scale=-0.3)


def test_log_sum_exp_matches_float64(backend):
    if backend.name == "reference":
        pytest.skip("it has none")
    query, key, value = inputs = sample_qkv(keys=70)
    out, lse = attention_forward(*(tensor.to(backend.device) for tensor in inputs), 0.4, backend.name)
    assert_close(lse, (0.4 * query.double() @ key.double().mT).logsumexp(-1), 1e-6, backend)
    assert_close(out, reference.attention(query.double(), key.double(), value.double(), 0.4), 1e-5, backend)


def test_fused_qkv_slices_keep_their_layout(backend):
    inputs, dots = ([part.transpose(1, 2) for part in torch.randn(2, 20, 3, 2, 16).unbind(2)] for _ in range(2))
    results = assert_matches_float64(inputs, dots, backend)
    if backend.name != "reference":
        assert all(result.transpose(1, 2).is_contiguous() for result in results)


def test_strided_channels_and_shared_keys(backend):
    query, key, value = sample_qkv()
    inputs = [query.mT.contiguous().mT, key[:, :1].expand_as(key), value.repeat_interleave(2, -1)[..., ::2]]
    dots = [torch.ones(()).expand_as(query), None, torch.randn_like(value).double()]
    expected_results = run_in_float64(*tree_map_only(torch.Tensor, torch.Tensor.contiguous, (inputs, dots)))
    for result, expected in zip(run_attention(inputs, dots, backend), expected_results, strict=False):
        assert_close(result, expected, 1e-5, backend)


def test_scores_beyond_the_range_of_exp(backend):
    """They are whole numbers, which float32 holds exactly."""
    query, key, value = (tensor.round() for tensor in sample_qkv((1, 1), keys=150, channels=4))
    query[..., 0], key[..., 0] = 20, key[..., 0].clamp(-1, 0) * 10 + 10
    inputs = [query, key, value]
    dots = sample_like(inputs)
    results, expected_results = run_attention(inputs, dots, backend, scale=1.0), run_in_float64(inputs, dots, scale=1.0)
    for result, expected, tolerance in zip(results, expected_results, (1e-5, 1e-5, None, 1e-4, 1e-4), strict=False):
        if tolerance:  # the gradient of the query is what is left of terms that cancel
            assert_close(result, expected, tolerance, backend)


def test_deterministic_and_nan_is_isolated_to_its_head(backend):
    inputs = sample_qkv()
    dots = sample_like(inputs)
    clean = run_attention(inputs, dots, backend)
    inputs[1][0, 0, 3, 3] = torch.nan
    for result, expected in zip(run_attention(inputs, dots, backend), clean, strict=True):
        assert result[0, 0].isnan().any()
        assert torch.equal(result.flatten(0, 1)[1:], expected.flatten(0, 1)[1:])


@pytest.mark.large
def test_result_is_thread_count_invariant(backend):
    if backend.name != "cpu":
        pytest.skip("only the C++ has threads")
    inputs = sample_qkv((1, 2), 600, 50, 24)
    dots, threads = sample_like(inputs), torch.get_num_threads()
    expected = assert_matches_float64(inputs, dots, backend)
    torch.set_num_threads(threads + 2)
    try:
        assert_bitwise_equal(run_attention(inputs, dots, backend), expected)
    finally:
        torch.set_num_threads(threads)


class MaxNumelTracker(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.size = max([self.size, *(out.numel() for out in tree_leaves(result) if isinstance(out, torch.Tensor))])
        return result


@pytest.mark.parametrize(
    ("backend_under_test", "options"), [(CPU, {}), (REFERENCE, {"is_causal": True})], ids=["kernel", "masked"]
)
def test_score_matrix_is_not_materialised(monkeypatch, backend_under_test, options):
    monkeypatch.setitem(reference.BLOCK_SCORES, "cpu", 1)
    inputs = sample_qkv((2, 2), 128, 128, 8)
    with MaxNumelTracker() as largest:
        run_attention(inputs, sample_like(inputs), backend_under_test, **options)
    assert largest.size <= 2 * 2 * 16 * 128


def make_mask_with_empty_row():
    mask = torch.rand(2, 1, 40, 21) < 0.6
    mask[0, 0, 17] = False
    return {"attn_mask": mask}


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"is_causal": True},
        make_mask_with_empty_row,
        lambda: {"attn_mask": torch.randn(2, 1, 1, 21), "mask_tangent": torch.randn(2, 1, 1, 21)},
        lambda: {"attn_mask": torch.randn(40, 21), "mask_tangent": torch.randn(40, 21), "scale": 0.5},
    ],
    ids=["causal", "boolean", "by key", "by pair"],
)
def test_blocked_reference_jvp_supports_masks(monkeypatch, options):
    monkeypatch.setitem(reference.BLOCK_SCORES, "cpu", 1)
    inputs = sample_qkv(queries=40)
    assert_matches_float64(inputs, sample_like(inputs), REFERENCE, **options())


def test_reference_jvp_supports_float64_broadcast_and_empty_inputs():
    inputs = [tensor.double() for tensor in sample_qkv()]
    assert_matches_float64(inputs, sample_like(inputs), REFERENCE, 1e-12)
    for inputs in (
        [sample_qkv((2, 4))[0], *sample_qkv((2, 1))[1:]],
        sample_qkv((0, 2)),
        sample_qkv(queries=0),
        sample_qkv(keys=0),
    ):
        assert_matches_float64(inputs, sample_like(inputs), REFERENCE)


def test_unsupported_inputs_fall_back_to_torch():
    others = [
        sample_qkv(()),
        sample_qkv((2, 1, 2)),
        [sample_qkv((2, 4))[0], *sample_qkv((2, 1))[1:]],
        [tensor.double() for tensor in sample_qkv()],
    ]
    for inputs in (*others, sample_qkv((0, 2)), sample_qkv(queries=0), sample_qkv(keys=0)):
        assert_bitwise_equal(compute_vjp(inputs), compute_vjp(inputs, F.scaled_dot_product_attention))


@pytest.mark.parametrize(
    ("sizes", "uses_kernel"),
    [(((8, 1), 256, 256, 128), True), (((1, 1), 64, 64, 16), False), (((8, 4), 16, 2048, 64), False)],
    ids=["the U-Net's", "little work", "few queries"],
)
def test_auto_selects_torch_where_it_is_faster(monkeypatch, sizes, uses_kernel):
    monkeypatch.setattr(sys.modules["diffperf.ops.attention"], "_HAS_WIDE_VECTORS", True)
    with OpCallRecorder() as recorder:
        ops.attention(*sample_qkv(*sizes))
    assert len(recorder.calls) == uses_kernel


def test_rejects_invalid_arguments():
    query, key, value = sample_qkv()
    with pytest.raises(RuntimeError, match="needs shape"):
        attention_tangent(query, key, value, None, query, None, None, "cpu")
    with pytest.raises(RuntimeError, match="same dtype"):
        attention(query, key.half(), value)
    with pytest.raises(RuntimeError):
        attention(query, key[..., 1:], value)
    for corrupt in (lambda x: x[:1], lambda x: x[..., :1], lambda x: x.flatten()):
        with torch.autograd.graph.saved_tensors_hooks(corrupt, lambda x: x), pytest.raises(RuntimeError, match="hook"):
            attention(query.requires_grad_(), key, value).sum().backward()


def test_follows_autocast():
    inputs = sample_qkv()
    with torch.autocast("cpu", torch.bfloat16):
        assert_bitwise_equal(attention(*inputs), F.scaled_dot_product_attention(*inputs))


def test_second_derivatives_and_transforms():
    def compute_derivatives(op, query, key, value):
        (grad,) = torch.autograd.grad(op(query.requires_grad_(), key, value).square().sum(), query, create_graph=True)
        return [
            *torch.autograd.grad(grad.square().sum(), query),
            torch.func.jvp(op, (query, key, value), (query, value, key))[1],
            torch.func.grad(lambda key: op(query, key, value).square().sum())(key),
            torch.func.vmap(op)(query, key, value),
        ]

    inputs = sample_qkv()
    with sdpa_kernel(SDPBackend.MATH):
        expected_results = compute_derivatives(F.scaled_dot_product_attention, *(tensor.double() for tensor in inputs))
    for result, expected in zip(compute_derivatives(attention, *inputs), expected_results, strict=True):
        assert_close(result, expected, 1e-5, CPU)


@pytest.mark.traced
def test_dynamic_shapes_do_not_recompile():
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, batch, tokens in (("default", 3, 19), ("fail_on_recompile", 5, 70)):
        query, value = torch.randn(batch, tokens, 2, 2, 12).transpose(1, 3).unbind(2)
        inputs = [query, torch.randn(batch, 2, tokens, 12), value]
        with torch.compiler.set_stance(stance):
            assert_bitwise_equal(compute_vjp(inputs, compiled), compute_vjp(inputs))


@pytest.mark.traced
def test_aliased_query_key_and_value():
    def self_attention(x):
        return attention(x, x, x)

    x, compiled = sample_qkv()[0].requires_grad_(), torch.compile(self_attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(op(x).square().sum(), x) for op in (compiled, self_attention)))


@pytest.mark.traced
def test_opcheck():
    inputs = sample_qkv()
    with OpCallRecorder() as recorder:
        run_attention(inputs, [None, *sample_like(inputs)[1:]], CPU)
    assert len(recorder.calls) == 3
    for op, arguments in recorder.calls:
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.traced
def test_export_uses_torch_attention():
    class Layer(torch.nn.Module):
        def forward(self, query, key, value):
            return ops.attention(query, key, value)

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(Layer(), tuple(sample_qkv((9, 2), 256, 256, 64)), dynamic_shapes=[batch] * 3)
    assert "diffperf" not in program.graph_module.code
    inputs = sample_qkv((1, 2), 256, 256, 64)
    torch.testing.assert_close(program.module()(*inputs), attention(*inputs))
