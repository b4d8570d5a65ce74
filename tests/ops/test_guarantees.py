"""The guarantees of docs/ops.md, for every op on every backend."""

import pytest
import torch

from tests.ops import cases
from tests.ops.cases import assert_matches_float64, compute_gradients, every_op, parametrize_ops, run_case

HALF_DTYPES = [torch.float16, torch.bfloat16]


def assert_bitwise_equal(first, second):
    for a, b in zip([*first[0], *first[1]], [*second[0], *second[1]], strict=True):
        assert torch.equal(a, b)


@every_op
def test_matches_float64(backend, make):
    outputs, _ = assert_matches_float64(make(), backend)
    assert all(output.dtype == torch.float32 for output in outputs)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@parametrize_ops(*cases.LOSSES, *cases.MAPS, *cases.NORMS[:-1], cases.conv3x3)
def test_16_bit_data_is_rounded_once(backend, make, dtype):
    sample = (5, 24) if make is cases.layer_norm_modulate else (6, 4, 3)
    outputs, _ = assert_matches_float64(make(sample=sample).map_data(lambda data: data.to(dtype)), backend)
    assert outputs[0].dtype == (torch.float32 if make in cases.LOSSES else dtype)


@parametrize_ops(*cases.LOSSES, *cases.MAPS)
@pytest.mark.parametrize("sample", [(3, 4, 5), (8, 33)], ids=["ragged", "whole vectors"])
def test_dtypes_may_be_mixed(backend, make, sample):
    case = make(sample=(8, 3) if make is cases.large_set_mmd else sample)
    dtypes = [torch.float16, torch.float32, torch.bfloat16, torch.float32, torch.float16]
    mixed = {name: value.to(dtype) for (name, value), dtype in zip(case.data.items(), dtypes, strict=False)}
    assert_matches_float64(case.with_data(**mixed), backend)


@every_op
def test_float64_data_gives_float64_accuracy(backend, make):
    case = make()
    case = case.map_data(torch.Tensor.double).with_options(
        **{name: case.others[name].double() for name in case.wrt if name in case.others}
    )
    outputs, _ = assert_matches_float64(case, backend, tolerances=(1e-11, 1e-11))
    assert outputs[0].dtype == torch.float64


@every_op
def test_strided_columns(backend, make):
    assert_matches_float64(make().map_data(lambda data: data.repeat_interleave(2, -1)[..., ::2]), backend)


@every_op
def test_data_at_an_odd_address(backend, make):
    def misalign(data):
        return torch.cat([data.new_zeros(1), data.flatten()])[1:].view(data.shape)

    assert_matches_float64(make().map_data(misalign), backend)


@every_op
def test_grad_output_with_stride_0(backend, make):
    assert_matches_float64(make(), backend, lambda outputs: [out.new_ones(()).expand_as(out) for out in outputs])


@parametrize_ops(*cases.LOSSES)
def test_losses_weighted_before_the_sum(backend, make):
    _, grads = assert_matches_float64(make(batch=2), backend, lambda outputs: [outputs[0].new_tensor([0, 2])])
    assert not grads[0][0].any()


@every_op
def test_inputs_and_grad_outputs_are_not_modified(backend, make):
    case = make()
    arguments = case.arguments(backend.device)
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    outputs = case.call(backend, arguments)
    grad_outputs = cases.make_grad_outputs(outputs)
    compute_gradients(case, arguments, outputs, lambda _: grad_outputs)
    for tensor, original in zip(tensors + grad_outputs, before + cases.make_grad_outputs(outputs), strict=True):
        assert torch.equal(tensor, original)


@every_op
def test_repeated_backward_and_rerun_are_bitwise_equal(backend, make):
    case = make()
    arguments = case.arguments(backend.device)
    outputs = case.call(backend, arguments)
    leaves, grad_outputs = [arguments[name] for name in case.wrt], cases.make_grad_outputs(outputs)
    first, *later = (
        torch.autograd.grad(outputs, leaves, grad_outputs, retain_graph=keep) for keep in (True, True, False)
    )
    for grads in later:
        assert_bitwise_equal((outputs, first), (outputs, grads))
    assert_bitwise_equal((outputs, first), run_case(case, backend))


@every_op
def test_ignores_autocast(backend, make):
    case = make()
    with torch.autocast(backend.device, torch.bfloat16):
        under_autocast = run_case(case, backend)
    assert_bitwise_equal(under_autocast, run_case(case, backend))


@every_op
def test_no_grad_gives_same_outputs(backend, make):
    case = make()
    with torch.no_grad():
        untracked = case.call(backend)
    for output, tracked in zip(untracked, case.call(backend), strict=True):
        assert not output.requires_grad
        torch.testing.assert_close(output, tracked, rtol=1e-6, atol=0)


@parametrize_ops(cases.grouped_mmd, cases.large_set_mmd, *cases.MAPS)
def test_gradient_of_second_input_only(backend, make):
    case = make()
    assert_matches_float64(cases.replace(case, wrt=case.wrt[1:]), backend)


@parametrize_ops(*cases.PREDICTIONS)
def test_no_gradient_flows_to_targets(backend, make):
    case = make()
    arguments = cases.replace(case, wrt=tuple(case.data)).arguments(backend.device)
    case.call(backend, arguments)[0].sum().backward()
    assert tuple(name for name in case.data if arguments[name].grad is not None) == case.wrt


@parametrize_ops(cases.imm_loss, cases.edm_loss, cases.td_loss, cases.td_residual)
def test_loss_scale_prevents_float16_underflow(backend, make):
    case = make(sample=(2048,))
    prediction = case.wrt[0]
    case = case.with_data(**{prediction: case.data[prediction].half()})
    # Unscaled, a mean over 2**17 samples leaves gradients that float16 rounds to zero.
    _, (grad,) = assert_matches_float64(case, backend, lambda outputs: [torch.full_like(outputs[0], 65536 / 2**17)])
    assert (grad.float() / 65536).half().eq(0).float().mean() > 0.5
    assert grad.ne(0).float().mean() > 0.99


@parametrize_ops(*cases.PREDICTIONS, *cases.MAPS, *cases.NORMS[:2], cases.conv3x3)
def test_channels_last_stays_channels_last_without_a_copy(backend, make):
    case = make().map_data(lambda data: data.contiguous(memory_format=torch.channels_last))
    outputs, grads = assert_matches_float64(case, backend)
    if backend.name == "reference":
        grads = ()  # autograd picks their layout
    for result in (*outputs, *grads[: len(case.data)]):
        assert result.ndim != 4 or result.is_contiguous(memory_format=torch.channels_last)
    if backend.name != "reference" and not backend.simulated:
        arguments = case.arguments(backend.device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            case.call(backend, arguments)
        assert "aten::copy_" not in {event.name for event in profile.events()}


@parametrize_ops(*cases.LOSSES, *cases.MAPS)
def test_layouts_may_be_mixed(backend, make):
    case = make()
    name = case.wrt[0]
    assert_matches_float64(case.with_data(**{name: case.data[name].mT.contiguous().mT}), backend)


@every_op
def test_an_empty_batch_gives_an_empty_result(backend, make):
    outputs, grads = run_case(make(batch=0), backend)
    assert all(len(output) == 0 for output in outputs)
    assert not any(grad.any() for grad in grads)


@every_op
def test_nan_is_isolated_to_its_sample(backend, make):
    case = make()
    clean_outputs, clean_grads = run_case(case, backend)
    name = case.wrt[0]
    corrupted = case.data[name].clone()
    corrupted.view(-1)[1] = torch.nan
    outputs, grads = run_case(case.with_data(**{name: corrupted}), backend)
    assert outputs[0][0].isnan().any()
    assert torch.equal(outputs[0][1:], clean_outputs[0][1:])
    others = len(grads[0]) // len(outputs[0])
    assert torch.equal(grads[0][others:], clean_grads[0][others:])


@parametrize_ops(*cases.LOSSES, *cases.MAPS)
def test_strided_and_scalar_coefficients(backend, make):
    case = make()
    strided = {name: value.repeat_interleave(2)[::2] for name, value in case.others.items()}
    assert_matches_float64(case.with_options(**strided), backend)
    if make is not cases.imm_loss:
        assert_matches_float64(case.with_options(**dict.fromkeys(case.others, 0.3)), backend)
        columns = {name: value.half()[:, None, None, None] for name, value in case.others.items()}
        assert_matches_float64(case.with_options(**columns), backend)


@parametrize_ops(cases.grouped_mmd, *cases.PREDICTIONS, *cases.MAPS)
def test_one_long_sample_is_split_deterministically(backend, make):
    case = make(batch=1, sample=(2300 if backend.simulated else 70_004,))
    assert_bitwise_equal(assert_matches_float64(case, backend), run_case(case, backend))


@every_op
def test_the_reference_passes_gradcheck(make):
    case = make(batch=2, sample=(4, 3)) if make is not cases.large_set_mmd else cases.grouped_mmd(2, (3,), 3, 2)
    if make is cases.meanflow_loss:  # whose divisor takes no gradient
        case = case.with_options(power=0)
    arguments = case.arguments(dtype=torch.float64)

    def function(*leaves):
        return case.op(**arguments | dict(zip(case.wrt, leaves, strict=True)), backend="reference")

    assert torch.autograd.gradcheck(function, [arguments[name] for name in case.wrt], eps=1e-7)
