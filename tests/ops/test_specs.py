"""Every op has a spec in `ops.OPS`, and every consumer of the specs covers it."""

from diffperf import ops
from diffperf.doctor import kernel_tests
from diffperf.ops import OPS
from tests.ops import cases, test_attention, test_norm_conv


def test_every_public_op_has_one_spec():
    assert sorted(op.name for op in OPS) == sorted({*ops.__all__, "attention", "norm_conv"} - {"select_backend"})
    assert all(op.call is getattr(ops, op.name) and "cpu" in op.list_backends("cpu") for op in OPS)


def test_every_spec_has_a_case():
    """The networks' internal ops follow autocast and have no 16-bit kernels, so each has its own suite."""
    networks = {test_attention.attention.func, test_norm_conv.make_block_case().op}
    assert {make().op for make in cases.EVERY_OP} | networks == {op.call for op in OPS}


def test_self_test_covers_every_op():
    tested = [example.call.__name__ for examples in kernel_tests.collect_examples().values() for example in examples]
    assert all(any(name.startswith(op.name) for name in tested) for op in OPS)
