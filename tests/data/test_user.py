from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, TensorDataset

from diffperf.data.batches import open_batches
from diffperf.data.dataset import UnreadableDataError, summarize_dataset
from diffperf.data.user import wrap_user_dataset

CPU = torch.device("cpu")
LABELS = torch.tensor([0, 1, 2, 3, 4, 5])


class FunctionDataset:
    def __init__(self, item, count=6):
        self.item, self.count = item, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.item(index)


def read_batches(dataset, count=1, **options):
    with open_batches(dataset, **{"batch_size": 6, "seed": 0, "first": 0, "device": CPU, **options}) as stream:
        return list(islice(stream, count))


@pytest.mark.parametrize("shape", [(2,), (4, 7), (3, 4, 5), (2, 3, 4, 5)])
@pytest.mark.parametrize(
    ("wrap", "labelled"),
    [
        (lambda x: x.clone().requires_grad_(), False),
        (lambda x: x.bfloat16(), False),
        (lambda x: x.long().numpy(), False),
        (lambda x: x.tolist(), False),
        (list, False),
        (TensorDataset, False),
        (lambda x: (x.double(), LABELS.tolist()), True),
        (lambda x: TensorDataset(x, LABELS), True),
        (lambda x: list(zip(x.numpy(), range(6), strict=True)), True),
    ],
)
def test_samples_of_any_shape_arrive_as_they_are(shape, wrap, labelled):
    samples = torch.randint(-100, 100, (6, *shape), generator=torch.Generator().manual_seed(0)).float()
    dataset, order = wrap_user_dataset(wrap(samples), "own:data"), np.random.default_rng([0, 0]).permutation(6)
    ((x0, labels, _),) = read_batches(dataset)
    assert torch.equal(x0, samples[order]) and x0.dtype == torch.float32 and x0.is_contiguous()
    assert labels.tolist() == order.tolist() if labelled else labels is None
    summary = summarize_dataset(dataset)
    assert (summary.shape, summary.images, summary.classes) == (shape, False, 6 * labelled)
    assert summary.fingerprint != wrap_user_dataset(wrap(samples + 1), "own:data").fingerprint()


@pytest.mark.parametrize("wrap", [torch.as_tensor, TensorDataset])
def test_only_images_in_range_count_as_images_and_bytes_are_not_rescaled(wrap):
    assert wrap_user_dataset(wrap(torch.ones(6, 3, 4, 4)), "own:data").images
    assert not wrap_user_dataset(wrap(torch.ones(6, 2, 4, 4)), "own:data").images
    dataset = wrap_user_dataset(wrap(torch.full((6, 3, 4, 4), 200, dtype=torch.uint8)), "own:data")
    assert not dataset.images and (read_batches(dataset)[0].x0 == 200).all()


@pytest.mark.parametrize("wrap", [torch.as_tensor, TensorDataset])
def test_other_ranges_keep_their_values_unless_the_flag_calls_them_images(wrap):
    unit = torch.linspace(0, 1, 96).view(6, 1, 4, 4)
    assert wrap_user_dataset(wrap(2 * unit - 1), "own:data").images
    for values in unit, 1e-4 * (unit - 0.5):
        dataset = wrap_user_dataset(wrap(values), "own:data")
        assert not dataset.images and torch.equal(torch.from_numpy(dataset.read(np.arange(6))), values)
        assert wrap_user_dataset(wrap(values), "own:data", version=1).images
    make_image_files = wrap_user_dataset(wrap(unit), "own:data", data_range=(0, 1))
    assert make_image_files.images
    torch.testing.assert_close(torch.from_numpy(make_image_files.read(np.arange(6))), 2 * unit - 1)


def test_random_transforms_resume_and_leave_the_steps_generator_alone():
    state = torch.get_rng_state()
    dataset = wrap_user_dataset(FunctionDataset(lambda index: torch.rand(3)), "own:data")
    whole = torch.cat([batch.x0 for batch in read_batches(dataset, 3)])
    assert torch.equal(state, torch.get_rng_state()) and len(whole.unique(dim=0)) == 18
    assert torch.equal(read_batches(dataset, first=2, rank=1, ranks=2)[0].x0, whole[15:])
    assert not torch.equal(read_batches(dataset, seed=1)[0].x0, whole[:6])


@pytest.mark.parametrize("draw", [torch.rand, np.random.default_rng(0).random])
def test_random_samples_keep_their_fingerprint(draw):
    first, second = (wrap_user_dataset(FunctionDataset(lambda index: draw(3)), "own:data") for _ in range(2))
    assert first.fingerprint() == second.fingerprint()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "not NoneType"),
        ("directory", "not str"),
        ({"x": torch.ones(2, 2)}, "not dict"),
        (ChainDataset([]), "empty dataset"),
        (torch.utils.data.DataLoader([1]), "not DataLoader"),
        ([], "empty"),
        (torch.ones(5), r"\(N, 1\) for numbers"),
        ([1.0, 2.0], r"\(1,\) for numbers"),
        (torch.ones(2, 2, dtype=torch.complex64), "real numbers"),
        (torch.tensor([[0], [torch.inf]]), "sample 1.*infinity"),
        ((torch.ones(3, 2), [0, 1]), "3 samples but 2 labels"),
        ([{"left": torch.ones(2), "right": torch.ones(2)}], "keys left, right; name the sample"),
        ([torch.ones(2), torch.ones(3)], r"sample 1.*\(3,\), not \(2,\)"),
        (TensorDataset(*torch.ones(3, 2, 2)), "3 parts"),
        (TensorDataset(*torch.ones(2, 2, 2)), "--no-labels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_trained_on_is_reported(source, message):
    with pytest.raises(ValueError, match=message) as caught:
        wrap_user_dataset(source, "own:data")
    assert "own:data" in str(caught.value)


def test_labels_that_are_not_needed_may_be_anything():
    assert wrap_user_dataset(TensorDataset(*torch.ones(2, 2, 2)), "own:data", needs_labels=False).labels is None


@pytest.mark.parametrize(
    ("item", "message"), [(lambda index: {}[index], "KeyError"), (lambda index: torch.full([2], torch.nan), "NaN")]
)
def test_a_sample_that_fails_later_is_named(item, message):
    source = FunctionDataset(lambda index: torch.ones(2), count=1)
    dataset = wrap_user_dataset(source, "own:data")
    source.item = item
    with pytest.raises(UnreadableDataError, match=f"sample 0 of own:data.*{message}"):
        read_batches(dataset)
