"""`diffperf.jvp`'s interface, and the parts of torch that must work inside it."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import diffperf
from tests.forward_ad.checks import check_function, error
from tests.patching.models import create_patched_copy


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.detach().round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = jvp = staticmethod(lambda ctx, grad: -grad)


def wrapped(function, is_in_place=False):
    """As a Function whose derivative is not that of its forward pass."""

    class Surrogate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(*[x] * is_in_place)
            return function(x)

        backward = jvp = staticmethod(lambda ctx, grad: grad)

    return Surrogate.apply


@torch.library.custom_op("tangent_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def run(function, **options):
    return diffperf.jvp(function, (torch.randn(3, requires_grad=True),), (torch.randn(3),), **options)


def test_trees_and_aux_are_those_of_torch():
    def function(pair, named):
        return {"a": pair[0] * named["x"], "b": [pair[1], torch.ones(2), pair[1].argmax()]}, {"aux": pair[0].exp()}

    primals, tangents = (([torch.randn(3), torch.randn(2)], {"x": torch.randn(3)}) for _ in range(2))
    actual = diffperf.jvp(function, primals, tangents, has_aux=True)
    torch.testing.assert_close(actual, torch.func.jvp(function, primals, tangents, has_aux=True))
    assert type(actual[2]["aux"]) is torch.Tensor


def test_the_arguments_are_left_alone():
    x, direction = torch.ones(1).expand(3), torch.ones(3, dtype=torch.float64)
    y, tangent = diffperf.jvp(lambda x: x.mul_(2), (x,), (direction,))
    assert x.tolist() == direction.tolist() == [1] * 3 and y.tolist() == tangent.tolist() == [2] * 3


@pytest.mark.parametrize(
    ("primals", "tangents", "message"),
    [
        (torch.ones(2), torch.ones(2), "must be a tuple"),
        ((), (), "at least one"),
        ((torch.ones(2),), (torch.ones(2), torch.ones(2)), "one structure"),
        ((torch.ones(2),), (torch.ones(1),), "has shape"),
        ((torch.ones(2).long(),), (torch.ones(2),), "primal 0 must be a floating-point tensor"),
        ((torch.ones(2),), (1.0,), "tangent 0 must be a floating-point tensor"),
    ],
)
def test_bad_arguments(primals, tangents, message):
    with pytest.raises((TypeError, ValueError), match=message):
        diffperf.jvp(torch.sin, primals, tangents)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x.detach(), {"strict": True}, "independent of the primals"),
        (lambda x: x, {"has_aux": True}, r"\(output, aux\)"),
        (lambda x: (x, 1), {}, "must be tensors"),
        (StraightThrough.apply, {}, "through an autograd.Function"),
        (Reverse.apply, {}, "through the autograd.Function Reverse"),
        (double, {}, "no rule for tangent_tests.double"),
        (lambda x: torch.cdist(x[:, None], x[:, None], p=3), {}, "forward AD"),
        (lambda x: torch.autograd.grad(x.sin().sum(), x)[0], {}, "cannot run a backward pass"),
        (lambda x: diffperf.jvp(torch.sin, (x,), (x,))[1], {}, "inside itself"),
        (lambda x: x.data_ptr(), {}, "data pointer"),
    ],
)
def test_losing_a_tangent_raises_and_restores_the_global_state(function, options, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        run(function, **options)
    check_function(torch.sin, torch.randn(3))
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None


FUNCTIONS = {
    "no op": Reverse.apply,
    "no op, on a buffer": lambda x: Reverse.apply(torch.zeros(x.shape).add_(x)),
    "ops": wrapped(torch.round),
    "a view": wrapped(lambda x: x[:]),
    "a comparison": wrapped(lambda x: (x > 0).float()),
    "data": wrapped(lambda x: x.data.round()),
    "a list": wrapped(lambda x: torch.tensor(x.tolist())),
    "a buffer": wrapped(lambda x: torch.empty_like(x).copy_(x)),
    "in place": wrapped(torch.Tensor.round_, is_in_place=True),
    "our op": wrapped(lambda x: diffperf.ops.group_norm(x, 1, None, None)),
    "a patched model": wrapped(lambda x: create_patched_copy(nn.Sequential(nn.Conv2d(1, 1, 1)))(x[None])[0]),
}
READERS = {
    "the result": lambda h: h,
    "a view": torch.flatten,
    "our op": lambda h: diffperf.ops.group_norm(h, 1, torch.ones(2, requires_grad=True), None),
    "a checkpoint": lambda h: checkpoint(torch.mul, h, torch.ones(1, requires_grad=True), use_reentrant=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_custom_autograd_function_is_rejected_in_every_use(name):
    for reader, requires_grad in itertools.product(READERS.values(), (False, True)):
        x = torch.randn(1, 2, 3, requires_grad=requires_grad)
        with pytest.raises(NotImplementedError, match=r"autograd\.Function.*torch\.func\.jvp"):
            diffperf.jvp(lambda x: reader(FUNCTIONS[name](2 * x)), (x,), (x,))  # noqa: B023


def test_a_function_may_work_on_what_has_no_tangent():
    check_function(lambda x: x * Reverse.apply(x.detach()), torch.randn(5), exact=lambda x: x * x.detach())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    layer = nn.Linear(3, 3)
    with mode():
        x = torch.randn(2, 3)
        y, tangent = diffperf.jvp(lambda x: layer(x).view(6), (x,), (x,))
    assert not y.requires_grad and error(tangent, F.linear(x, layer.weight.detach()).view(6)) < 1e-6


def test_a_tensor_that_outlives_its_pass_is_a_constant():
    kept = []
    run(lambda x: kept.append(x.exp()) or x)
    x = torch.randn(3)
    _, tangent = diffperf.jvp(lambda x: x * kept[0][:3], (x,), (torch.ones(3),))
    assert tangent.tolist() == kept[0].tolist()


def test_changing_a_saved_tensor_is_still_an_error():
    for y in (run(lambda x: x.exp().add_(1))[0], run(torch.exp)[0].add_(1)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def block(x, extra):
        return F.scaled_dot_product_attention(x.tanh(), x * extra[0], x).sin()

    def function(x):
        return checkpoint(block, x.cos(), (x.detach() if reentrant else x.exp(),), use_reentrant=reentrant)

    check_function(
        function, torch.randn(1, 2, 5, 4), exact=lambda x: block(x.cos(), (x.detach() if reentrant else x.exp(),))
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_whole_call_can_be_checkpointed(reentrant):
    x = torch.randn(5, requires_grad=True)
    y, tangent = checkpoint(
        lambda x: diffperf.jvp(lambda x: x.sin().exp(), (x,), (torch.ones(5),)), x, use_reentrant=reentrant
    )
    y.sum().backward()
    assert error(x.grad, tangent) < 1e-6


def test_module_hooks_and_second_derivatives():
    layer, seen = nn.Linear(3, 3), []
    layer.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0]))
    x = torch.randn(3, requires_grad=True)
    y, tangent = diffperf.jvp(lambda x: layer(x).sin(), (x,), (torch.ones(3),))
    assert error(tangent, layer(x).cos() * layer.weight.sum(1)) < 1e-6
    penalties = [
        torch.autograd.grad(each.sum(), x, create_graph=True)[0].square().sum() for each in (y, layer(x).sin())
    ]
    assert error(*(torch.autograd.grad(penalty, layer.weight)[0] for penalty in penalties)) < 1e-6
    assert type(seen[0]) is torch.Tensor
