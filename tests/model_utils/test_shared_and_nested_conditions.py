"""Conditions that belong to the whole batch, and an `unconditional` that covers only a part of a nested condition."""

import pytest
import torch
from torch.testing import assert_close

from diffperf import Shared, Trainer
from diffperf.model_utils.conditions import drop_conditions, mark_shared, unwrap_shared
from diffperf.objectives import EDM, IMM
from tests.model_utils.test_batches_and_conditions import Recording


def build_shared_conditions(row_count):
    matrix, rotary = torch.randn(row_count, 3), (torch.randn(row_count, 2), torch.randn(row_count, 2))
    names, row = [str(index) for index in range(row_count)], torch.randn(1, 3)
    known = {"img_ids": matrix, "txt_ids": row, "image_rotary_emb": rotary}
    marked = {"mask": Shared(matrix), "row": Shared(row), "names": Shared(names), "extra": {"ids": Shared(matrix)}}
    return known | marked, known | {"mask": matrix, "row": row, "names": names, "extra": {"ids": matrix}}


def assert_same_conditions(actual, expected):
    assert actual.pop("names") == expected["names"]
    assert_close(actual, {name: value for name, value in expected.items() if name != "names"}, rtol=0, atol=0)


def test_shared_conditions_survive_accumulation_and_sampling():
    trainer, (conditions, expected) = Trainer(Recording(times=1), EDM(), accumulate=2), build_shared_conditions(4)
    trainer.step(torch.randn(4, 3), **conditions)
    trainer.sample(torch.randn(4, 3), 2, **conditions)
    assert len(trainer.network.seen) >= 5
    for seen in trainer.network.seen:
        assert_same_conditions(seen, expected)


def test_shared_conditions_are_not_repeated_with_a_short_batch():
    network, (conditions, expected) = Recording(), build_shared_conditions(3)
    IMM()(network, torch.randn(3, 3), **conditions)
    assert_same_conditions(network.seen[-1], expected)


def test_position_ids_with_a_batch_axis_are_split():
    trainer, img_ids = Trainer(Recording(times=1), EDM(), accumulate=2), torch.randn(4, 5, 3)
    trainer.step(torch.randn(4, 3), img_ids=img_ids)
    assert_close([seen["img_ids"] for seen in trainer.network.seen[-2:]], list(img_ids.chunk(2)))


def test_known_names_are_marked_once():
    ids = torch.zeros(2, 3)
    marked = mark_shared({"img_ids": ids, "txt_ids": Shared(ids), "text": ids})
    assert marked["img_ids"].value is ids and marked["txt_ids"].value is ids and marked["text"] is ids
    assert all(value is ids for value in unwrap_shared(marked).values())


@pytest.mark.parametrize("rows", [None, torch.tensor([True, False])])
def test_keys_that_unconditional_omits_keep_their_values(rows):
    ones, replaced = torch.ones(2, 3), torch.zeros(2, 3) if rows is None else torch.tensor([[0.0] * 3, [1.0] * 3])
    conditions = {"added": {"ids": ones, "text": [ones, {"pooled": ones, "size": ones}]}, "other": ones}
    result = drop_conditions(conditions, {"added": {"text": (torch.zeros(1, 3), {"pooled": 0})}}, rows)
    expected = {"added": {"ids": ones, "text": [replaced, {"pooled": replaced, "size": ones}]}, "other": ones}
    assert_close(result, expected)
    assert list(result["added"]) == ["ids", "text"]


def test_a_shared_condition_takes_the_shape_of_its_unconditional_value():
    result = drop_conditions(
        {"txt_ids": torch.ones(5, 3), "mask": Shared(torch.ones(2))}, {"txt_ids": torch.zeros(1, 3), "mask": 0}
    )
    assert_close(unwrap_shared(result), {"txt_ids": torch.zeros(1, 3), "mask": torch.zeros(2)})


@pytest.mark.parametrize(
    ("unconditional", "message"),
    [
        ({"added": {"typo": 0}}, r"added\['typo'\], which the conditions lack"),
        ({"added": 0}, "structure of the condition added"),
        ({"added": {"text": [0, 0]}}, r"structure of the condition added\['text'\]"),
        ({"added": {"text": torch.zeros(1, 4)}}, r"shape \(1, 4\) for added\['text'\]"),
        ({"mask": 0}, "mask is shared by the batch"),
    ],
)
def test_a_mismatch_names_the_condition(unconditional, message):
    conditions = {"added": {"text": torch.ones(2, 3)}, "mask": Shared(torch.ones(2))}
    with pytest.raises(ValueError, match=message):
        drop_conditions(conditions, unconditional, torch.tensor([True, False]))
