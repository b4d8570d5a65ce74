import math

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from diffperf.data.augment import AUGMENT_LABEL_COUNT, augment, sample_augment_labels


def make_labels(horizontal_flip=0, vertical_flip=0, zoom=0, turn=0, stretch=0, axis=0, right=0, down=0):
    make_rotation_labels, stretching = (
        (math.cos(turn) - 1, math.sin(turn)),
        (stretch * math.cos(axis), stretch * math.sin(axis)),
    )
    return torch.tensor(
        [[horizontal_flip, vertical_flip, zoom, *make_rotation_labels, *stretching, right, down]], dtype=torch.float32
    )


def points(height, width):
    """Each pixel as (right, up) of the centre."""
    return np.stack(np.meshgrid(np.arange(width) - (width - 1) / 2, (height - 1) / 2 - np.arange(height)), axis=-1)


def render_blob(mean, covariance, height, width):
    offsets = points(height, width) - mean
    return np.exp(-0.5 * np.einsum("hwi,ij,hwj->hw", offsets, np.linalg.inv(covariance), offsets))


def make_rotation_labels(angle):
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


@pytest.mark.parametrize("size", [(64, 64), (57, 72)])
@pytest.mark.parametrize(
    "moves",
    [
        {"zoom": 1.5},
        {"zoom": -2},
        {"turn": 0.7},
        {"turn": -2.9},
        {"stretch": 2},
        {"stretch": -2},
        {"stretch": 2, "axis": 1.1},
        {"stretch": -1.5, "axis": -0.4},
        {"right": 0.77},
        {"down": -0.9},
        {"horizontal_flip": 1, "turn": 0.5},
        {
            "horizontal_flip": 1,
            "vertical_flip": 1,
            "zoom": 1,
            "turn": 2,
            "stretch": 1.5,
            "axis": -1,
            "right": -0.6,
            "down": 0.4,
        },
    ],
    ids=str,
)
def test_a_blob_goes_where_its_labels_say(moves, size):
    mean, covariance = np.array([5.0, 3.0]), np.array([[14.0, 3.0], [3.0, 8.0]])
    horizontal_flip, vertical_flip, zoom, turn, stretch, axis, right, down = (
        moves.get(name, 0)
        for name in ("horizontal_flip", "vertical_flip", "zoom", "turn", "stretch", "axis", "right", "down")
    )
    stretching = (
        make_rotation_labels(axis) @ np.diag([2 ** (stretch / 5), 2 ** (-stretch / 5)]) @ make_rotation_labels(-axis)
    )
    matrix = (
        stretching
        @ make_rotation_labels(turn)
        @ np.diag([1 - 2 * horizontal_flip, 1 - 2 * vertical_flip])
        * 2 ** (zoom / 5)
    )
    shift = np.array([right * size[1], -down * size[0]]) / 8
    expected = render_blob(matrix @ mean + shift, matrix @ covariance @ matrix.T, *size)
    result = augment(torch.tensor(render_blob(mean, covariance, *size)).float()[None, None], make_labels(**moves))
    np.testing.assert_allclose(result[0, 0], expected, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_flips_are_exact_beside_warped_images(dtype):
    x = torch.randn(5, 3, 6, 9, dtype=dtype)
    moves = [{}, {"horizontal_flip": 1}, {"vertical_flip": 1}, {"horizontal_flip": 1, "vertical_flip": 1}, {"turn": 1}]
    result = augment(x, torch.cat([make_labels(**move) for move in moves]))
    assert torch.equal(result[:4], torch.stack([x[0], x[1].flip(2), x[2].flip(1), x[3].flip(1, 2)]))
    assert result.dtype == dtype and not torch.equal(result[4], x[4])


def test_resampling_keeps_the_finest_detail_and_reflects_at_the_borders():
    x = torch.randn(1, 3, 16, 24, generator=torch.Generator().manual_seed(0))
    reflected = torch.nn.functional.pad(x, (3, 0, 0, 2), mode="reflect")[..., 2:, :-3]
    assert (augment(x, make_labels(right=1, down=-1)) - reflected).std() < 0.02
    assert (augment(x, make_labels(turn=math.pi)) - x.flip(2, 3)).std() < 0.02


def test_a_shift_by_half_a_pixel_does_not_blur():
    """Bilinear interpolation would take 0.29 off these stripes."""
    phase = math.pi / 2 * torch.arange(41.0).expand(1, 1, 8, 41)
    shifted = augment(phase.cos(), make_labels(right=0.5 * 8 / 41))
    torch.testing.assert_close(shifted, (phase - math.pi / 4).cos(), atol=0.02, rtol=0)


def test_shrinking_does_not_alias():
    stripes = torch.cos(0.8 * math.pi * torch.arange(41.0)).expand(1, 1, 8, 41)
    assert augment(stripes, make_labels(zoom=-5)).abs().max() < 0.05


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 7, 12), (4, 2, 3), (3, 1, 5)])
def test_any_shape_keeps_its_layout_and_a_flat_image_stays_flat(shape, layout):
    torch.manual_seed(0)
    x = torch.full((8, *shape), 0.5).to(memory_format=layout)
    result = augment(x, 3 * sample_augment_labels(8, 1, "cpu"))
    assert result.stride() == x.stride()
    torch.testing.assert_close(result, x)


def test_an_image_depends_on_its_own_labels_alone():
    torch.manual_seed(0)
    x, labels = torch.randn(6, 3, 9, 8), sample_augment_labels(6, 1, "cpu")
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        whole = augment(x, labels)
    torch.testing.assert_close(whole[2:4], augment(x[2:4], labels[2:4]))
    assert torch.equal(state, torch.get_rng_state())


def test_nothing_reads_a_value_on_the_host():
    with FakeTensorMode():
        assert augment(torch.empty(4, 3, 8, 8), sample_augment_labels(4, 0.12, "cpu")).shape == (4, 3, 8, 8)


def test_labels_have_the_papers_distribution():
    torch.manual_seed(0)
    labels, p = sample_augment_labels(200_000, 0.3, "cpu"), 0.3
    assert labels.shape == (200_000, AUGMENT_LABEL_COUNT) and labels.dtype == torch.float32
    on = (labels != 0).double()
    np.testing.assert_allclose(on.mean(0), [0.5, p / 2, p, p, p, p, p / 2, p, p], atol=0.005)
    np.testing.assert_allclose(labels.mean(0), [0.5, p / 2, 0, -p, 0, 0, 0, 0, 0], atol=0.005)
    squares = [0.5, p / 2, p, 1.5 * p, p / 2, 0.75 * p, p / 4, p, p]
    np.testing.assert_allclose(labels.square().mean(0), squares, rtol=0.03)
    assert torch.equal(on[:, 7], on[:, 8])
    np.testing.assert_allclose(torch.corrcoef(on[:, [0, 1, 2, 4, 5, 7]].T), np.eye(6), atol=0.01)
    assert not sample_augment_labels(100, 0, "cpu")[:, 1:].any()


def test_labels_of_the_wrong_shape_are_rejected():
    with pytest.raises(ValueError, match=r"\(B, 9\) labels"):
        augment(torch.zeros(2, 1, 4, 4), torch.zeros(1, 9))
