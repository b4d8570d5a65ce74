"""Seeded property tests over shapes, strides and dtypes."""

import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from diffperf.reference.mmd import KERNELS
from tests.ops import cases
from tests.ops.cases import assert_matches_float64, parametrize_ops

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def randomize_layouts(draw, case, dtypes=DTYPES):
    """Return `case` with a random dtype and memory layout for each tensor."""

    def randomize_layout(data):
        order = draw(st.permutations(range(data.ndim)))
        step, margin = draw(st.sampled_from([(1, 0), (1, 0), (1, 3), (2, 1)]))
        sizes = [data.shape[axis] for axis in order]
        storage = torch.zeros(*sizes[:-1], sizes[-1] * step + margin, dtype=draw(dtypes))
        view = storage[..., margin::step].permute([order.index(axis) for axis in range(data.ndim)])
        return view.copy_(data)

    return case.map_data(randomize_layout)


def seed_torch(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))


@parametrize_ops(cases.edm_loss, cases.td_loss, cases.td_residual, *cases.MAPS)
@given(data=st.data(), batch=st.integers(1, 5), sample=st.lists(st.integers(1, 9), max_size=3))
def test_row_ops(backend, make, data, batch, sample):
    seed_torch(data.draw)
    assert_matches_float64(randomize_layouts(data.draw, make(batch, sample)), backend)


@parametrize_ops(cases.grouped_mmd, cases.imm_loss)
@given(
    data=st.data(),
    groups=st.integers(1, 3),
    m=st.integers(1, 9),
    sample=st.lists(st.integers(1, 12), min_size=1, max_size=2),
    gap=st.sampled_from([1, 1e-2, 1e-4]),
    kernel=st.sampled_from(KERNELS),
)
def test_mmd(backend, make, data, groups, m, sample, gap, kernel):
    seed_torch(data.draw)
    case = make(groups, sample, m=m, gap=gap).with_options(kernel=kernel)
    case = randomize_layouts(data.draw, case)
    # A 16-bit dtype can round a small sample's whole gap away. The stated accuracy needs a difference of 1e-5.
    assume(not torch.equal(*(value.double() for value in list(case.data.values())[:2])))
    assert_matches_float64(case, backend)


@parametrize_ops(cases.group_norm_silu)
@given(
    data=st.data(),
    batch=st.integers(1, 3),
    groups=st.integers(1, 4),
    per_group=st.integers(2, 9),
    spatial=st.lists(st.integers(2, 9), min_size=1, max_size=2),
)
def test_group_norm(backend, make, data, batch, groups, per_group, spatial):
    seed_torch(data.draw)
    assert_matches_float64(randomize_layouts(data.draw, make(batch, (groups * per_group, *spatial), groups)), backend)


@parametrize_ops(cases.layer_norm_modulate)
@given(data=st.data(), batch=st.integers(1, 3), tokens=st.integers(1, 9), channels=st.integers(3, 70))
def test_layer_norm(backend, make, data, batch, tokens, channels):
    seed_torch(data.draw)
    assert_matches_float64(randomize_layouts(data.draw, make(batch, (tokens, channels))), backend)
