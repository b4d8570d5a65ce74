"""Every op under every feature of torch gives the reference's value, or an error that names the remedy."""

import pytest
import torch
from torch import distributed, func
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from diffperf import ops
from diffperf.reference.mmd import KERNELS
from tests.ops import cases
from tests.ops.backends import Backend
from tests.ops.cases import compute_gradients, compute_relative_error, every_op

AUTO = Backend("auto", "auto")
HOOK_ERROR = "hook must unpack to the dtype, shape and device that it packed"


def as_function(case, backend, dtype=None):
    """Return the op as a function of the tensors that require grad, and those tensors."""
    arguments = case.arguments(backend.device, dtype)

    def function(*leaves):
        return case.call(backend, arguments | dict(zip(case.wrt, leaves, strict=True)))

    return function, tuple(arguments[name] for name in case.wrt)


def reduce_to_scalar(outputs):
    return sum((output * make_direction(output)).square().sum() for output in outputs)


def make_direction(like):
    return torch.arange(like.numel(), device=like.device).cos().reshape(like.shape).to(like.dtype)


def detach_all(leaves):
    return tuple(leaf.detach() for leaf in leaves)


def run_forward_ad(function, leaves):
    with forward_ad.dual_level():
        outputs = function(*(forward_ad.make_dual(leaf, make_direction(leaf)) for leaf in detach_all(leaves)))
        return [forward_ad.unpack_dual(output).tangent for output in outputs]


def run_func_jvp(function, leaves):
    return func.jvp(function, detach_all(leaves), tuple(map(make_direction, leaves)))[1]


def run_func_grad(function, leaves):
    return func.grad(lambda leaves: reduce_to_scalar(function(*leaves)))(detach_all(leaves))


def run_func_vmap(function, leaves):
    outputs = func.vmap(function)(*(torch.stack([leaf, leaf + 1]) for leaf in leaves))
    return *outputs, *torch.autograd.grad(reduce_to_scalar(outputs), leaves)


def run_per_sample_gradients(function, leaves):
    return func.vmap(lambda *leaves: run_func_grad(function, leaves))(
        *(torch.stack([leaf, leaf + 1]) for leaf in leaves)
    )


def run_gradient_penalty(function, leaves):
    grads = torch.autograd.grad(reduce_to_scalar(function(*leaves)), leaves, create_graph=True)
    return *grads, *torch.autograd.grad(grads, leaves, [make_direction(grad) for grad in grads])


def run_batched_gradients(function, leaves):
    outputs = function(*leaves)
    grad_outputs = [torch.stack([make_direction(output), make_direction(output) + 1]) for output in outputs]
    return torch.autograd.grad(outputs, leaves, grad_outputs, is_grads_batched=True)


def run_vmap_of_backward(function, leaves):
    outputs = function(*leaves)
    grad_outputs = [torch.stack([make_direction(output), make_direction(output) + 1]) for output in outputs]
    return func.vmap(lambda grad_outputs: torch.autograd.grad(outputs, leaves, grad_outputs))(grad_outputs)


def run_dual_grad_output(function, leaves):
    outputs = function(*leaves)
    with forward_ad.dual_level():
        grad_outputs = [forward_ad.make_dual(torch.ones_like(output), make_direction(output)) for output in outputs]
        return [forward_ad.unpack_dual(grad).tangent for grad in torch.autograd.grad(outputs, leaves, grad_outputs)]


def run_checkpoint(function, leaves):
    return run_gradient_penalty(lambda *leaves: checkpoint(function, *leaves, use_reentrant=False), leaves)


class Tagged(torch.Tensor):
    pass


def run_plain_subclass(function, leaves):
    outputs = function(*(leaf.as_subclass(Tagged) for leaf in leaves))
    return *outputs, *torch.autograd.grad(reduce_to_scalar(outputs), leaves)


def run_wrapper_subclass(function, leaves):
    *others, last = detach_all(leaves)
    return [output.b for output in function(*others, TwoTensor(last, last + 1))[-1:]]


def assert_all_close(results, expected_results, tolerance=1e-4):
    for index, (result, expected) in enumerate(zip(results, expected_results, strict=True)):
        assert result.shape == expected.shape
        assert compute_relative_error(result, expected) <= tolerance, f"result {index}"


@every_op
@pytest.mark.parametrize(
    "feature",
    [
        *(
            run_forward_ad,
            run_func_jvp,
            run_func_grad,
            run_func_vmap,
            run_per_sample_gradients,
            run_gradient_penalty,
            run_batched_gradients,
        ),
        *(run_vmap_of_backward, run_checkpoint, run_plain_subclass, run_wrapper_subclass),
    ],
)
def test_feature_matches_float64(make, feature):
    case = make()
    expected_results = feature(*as_function(case, Backend("reference", "reference"), torch.float64))
    assert_all_close(feature(*as_function(case, AUTO)), expected_results)


@cases.parametrize_ops(*cases.LOSSES, *cases.MAPS, cases.group_norm)  # torch has no tangent for the gradient of SiLU
def test_grad_output_tangent_propagates(make):
    test_feature_matches_float64(make, run_dual_grad_output)


@every_op
def test_explicit_backend_supports_forward_ad_and_double_backward(backend, make):
    case = make()
    for feature in (run_forward_ad, run_gradient_penalty):
        expected_results = feature(*as_function(case, Backend("reference", "reference"), torch.float64))
        assert_all_close(feature(*as_function(case, backend)), expected_results)


@cases.parametrize_ops(*cases.MAPS)
def test_sigma_tangent_propagates(make):
    case = make()
    arguments, step = case.arguments(), 1e-6

    def call_at(sigma, dtype=None):
        return case.call(AUTO, case.arguments(dtype=dtype) | {"sigma": sigma})

    sigma = arguments["sigma"].double()
    above, below = (call_at(sigma + sign * step * make_direction(sigma), torch.float64) for sign in (1, -1))
    assert_all_close(
        run_forward_ad(call_at, [sigma]), [(a - b) / (2 * step) for a, b in zip(above, below, strict=True)]
    )


@cases.parametrize_ops(*cases.PREDICTIONS)
def test_no_gradient_flows_to_targets_under_vmap(make):
    case = make()
    function, leaves = as_function(cases.replace(case, wrt=tuple(case.data)), AUTO)
    reduce_to_scalar(func.vmap(function)(*(leaf[None] for leaf in leaves))).backward()
    assert [leaf.grad is not None for leaf in leaves] == [True] + [False] * (len(leaves) - 1)


@cases.parametrize_ops(cases.grouped_mmd, cases.td_loss)
def test_double_backward_rejects_modified_coefficient(make):
    case = make()
    arguments = case.arguments()
    (loss,) = case.call(AUTO, arguments)
    arguments[next(iter(case.others))].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss.sum(), arguments[case.wrt[0]], create_graph=True)


def test_compiled_op_rejects_double_backward():
    x = torch.randn(2, 4, 3, 3, requires_grad=True)
    loss = torch.compile(lambda x: ops.group_norm_silu(x, 2, None, None).square().sum(), backend="eager")(x)
    (gradient,) = torch.autograd.grad(loss, x, retain_graph=True)
    assert gradient.isfinite().all()
    with pytest.raises(RuntimeError, match="call that part eagerly"):
        torch.autograd.grad(loss, x, create_graph=True)


def negate_lazily(tensor):
    return torch._neg_view(-tensor)


@every_op
def test_lazily_negated_arguments_and_gradients(backend, make):
    case = make()
    arguments = case.arguments(backend.device)
    lazy = {name: negate_lazily(value) if torch.is_tensor(value) else value for name, value in arguments.items()}
    outputs = case.call(backend, lazy)
    grads = compute_gradients(case, arguments, outputs, lambda o: [*map(negate_lazily, cases.make_grad_outputs(o))])
    expected_outputs, expected_grads = cases.run_in_float64(case)
    assert_all_close([*outputs, *grads], [*expected_outputs, *expected_grads])


@every_op
def test_zero_tensor_grad_output(backend, make):
    function, leaves = as_function(make(), backend)
    grads = torch.autograd.grad(sum(output.sgn().sum() for output in function(*leaves)), leaves)
    assert not any(grad.any() for grad in grads)


def compute_gradients_with_hook(case, backend, unpack):
    arguments = case.arguments(backend.device)
    with saved_tensors_hooks(torch.Tensor.detach, unpack):
        outputs = case.call(backend, arguments)
    return compute_gradients(case, arguments, outputs)


def make_strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def reverse_memory_order(tensor):
    order = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def cast_to_float64(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


@every_op
def test_value_preserving_hooks(backend, make):
    if backend.name == "reference":
        pytest.skip("torch's own ops")
    case = make()
    expected_results = cases.run_in_float64(case)[1]
    for unpack in (make_strided, reverse_memory_order, negate_lazily, cast_to_float64):
        assert_all_close(compute_gradients_with_hook(case, backend, unpack), expected_results)


CORRUPTING_HOOKS = {
    "bfloat16": torch.Tensor.bfloat16,
    "float32": torch.Tensor.float,
    "flat": torch.flatten,
    "one number": lambda tensor: tensor.flatten()[0],
    "one more axis": lambda tensor: tensor[None],
    "fewer rows": lambda tensor: tensor[:-1] if len(tensor) > 1 else tensor,
    "fewer columns": lambda tensor: tensor[..., :-1] if tensor.ndim > 1 else tensor,
}


@every_op
@pytest.mark.parametrize("name", CORRUPTING_HOOKS)
def test_corrupting_hook_gives_correct_gradient_or_error(make, name):
    case, saved = make(), []
    expected_results = cases.run_in_float64(case)[1]
    compute_gradients_with_hook(case, AUTO, lambda tensor: saved.append(tensor) or tensor)
    for corrupted in range(max(1, len(saved))):
        positions = iter(range(len(saved)))

        def unpack(tensor, corrupted=corrupted, positions=positions):
            return CORRUPTING_HOOKS[name](tensor) if next(positions) == corrupted else tensor

        try:
            grads = compute_gradients_with_hook(case, AUTO, unpack)
        except RuntimeError as error:
            assert HOOK_ERROR in str(error)
        else:
            assert_all_close(grads, expected_results, 0.02)


@every_op
def test_compressing_hook_adds_only_rounding_error(make):
    def round_to_bfloat16(tensor):
        return tensor.bfloat16().to(tensor.dtype) if tensor.is_floating_point() else tensor

    case = make()
    assert_all_close(compute_gradients_with_hook(case, AUTO, round_to_bfloat16), cases.run_in_float64(case)[1], 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@cases.parametrize_ops(cases.grouped_mmd, cases.imm_loss)
def test_compressing_hook_on_compiled_mmd_adds_only_rounding_error(make, compiler):
    torch.compiler.reset()
    case = make()
    expected_results, arguments = cases.run_in_float64(case)[1], case.arguments()
    compiled = torch.compile(lambda: case.call(AUTO, arguments), backend=compiler, fullgraph=True)
    compiled()  # The graph is traced without the hook, and has no guard on it.
    with saved_tensors_hooks(lambda tensor: tensor.detach().bfloat16().to(tensor.dtype), lambda tensor: tensor):
        outputs = compiled()
    assert_all_close(compute_gradients(case, arguments, outputs), expected_results, 0.02)


@pytest.mark.parametrize("name", CORRUPTING_HOOKS)
@cases.parametrize_ops(cases.grouped_mmd, cases.imm_loss)
def test_mmd_rejects_corrupted_state(make, name):
    """A hook on one node, like one on a compiled graph, also applies to tensors that bypass the global hooks."""
    case = make()
    arguments = case.arguments()
    outputs = case.call(AUTO, arguments)
    outputs[0].grad_fn._raw_saved_tensors[-1].register_hooks(torch.Tensor.detach, CORRUPTING_HOOKS[name])
    with pytest.raises(RuntimeError, match=HOOK_ERROR):
        compute_gradients(case, arguments, outputs)


@pytest.fixture(scope="module")
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.slow
@every_op
def test_dtensors(make, mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def distribute_arguments(case):
        return {
            name: distribute_tensor(value, mesh, [Shard(0) if name in case.data else Replicate()])
            if torch.is_tensor(value)
            else value
            for name, value in case.arguments().items()
        }

    case = make()
    if "dropout" in case.others:
        with pytest.raises(TypeError, match="to_local"):
            case.call(AUTO, distribute_arguments(case))
        case = case.with_options(dropout=0.0)
    if "sigma" in case.others:
        case = case.with_options(sigma=0.7)
    arguments = distribute_arguments(case)
    outputs = [output.full_tensor() for output in case.call(AUTO, arguments)]
    grads = [grad.full_tensor() for grad in compute_gradients(case, arguments, outputs)]
    expected_outputs, expected_grads = cases.run_in_float64(case)
    assert_all_close([*outputs, *grads], [*expected_outputs, *expected_grads])


@pytest.mark.traced
@every_op
@pytest.mark.parametrize("strict", [False, True], ids=["default", "strict"])
def test_exported_program_contains_only_torch_ops(make, strict):
    case = make()
    arguments = {name: value.detach() if torch.is_tensor(value) else value for name, value in case.arguments().items()}

    class Call(torch.nn.Module):
        def forward(self, arguments):
            return case.op(**arguments)

    program = torch.export.export(Call(), (arguments,), strict=strict)
    assert "diffperf" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(arguments), case.op(**arguments))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("m", "n"), [(4, 4), (3, 2), (65, 2)])
def test_an_infinite_point_gives_a_loss_that_is_not_finite(backend, kernel, m, n):
    x, y = torch.randn(2, m, 3, device=backend.device), torch.randn(2, n, 3, device=backend.device)
    x[0, 1, 2] = torch.inf
    for unbiased, sets in ((False, (x, y)), (True, (x, y)), (True, (y, x))):
        loss = ops.grouped_mmd(*sets, kernel=kernel, unbiased=unbiased, backend=backend.name)
        assert loss.isfinite().tolist() == [False, True]
