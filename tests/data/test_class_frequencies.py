import numpy as np
import pytest

from diffperf.data.dataset import ArrayDataset, assign_proportional_labels, summarize_dataset
from tests.data.files import make_noise


def test_the_summary_counts_each_class():
    assert summarize_dataset(ArrayDataset(make_noise(4, 1, 2, 2), np.array([2, 0, 2, 2]))).class_counts == (1, 0, 3)
    assert summarize_dataset(ArrayDataset(make_noise(4, 1, 2, 2))).class_counts == ()


@pytest.mark.parametrize("counts", [(90, 10), (1, 0, 3), (5, 17, 2, 40), (7,)])
def test_any_number_of_samples_has_the_datas_frequencies(counts):
    labels = assign_proportional_labels(counts, range(2 * sum(counts)))
    running = np.eye(len(counts))[labels].cumsum(0)
    expected = np.arange(1, len(labels) + 1)[:, None] * np.array(counts) / sum(counts)
    assert np.abs(running - expected).max() < 1 and running[sum(counts) - 1].tolist() == list(counts)
    assert np.array_equal(assign_proportional_labels(counts, range(3, 7)), labels[3:7])


def test_equal_classes_take_turns():
    assert assign_proportional_labels((49,) * 7, range(400)).tolist() == [index % 7 for index in range(400)]
