"""Whether a saved place outlives a change, from a table."""

import pytest

import functrain as ft
from functrain.data.position import BatchLayout, Start, carry_over
from functrain.runtime.feeds import without_a_position

THEN = BatchLayout("Indexed", 0, 100, 4, 0, 1, 1, False, True, "a split", 25)
STREAM = {"kind": "Stream", "length": None}
OWN = {"is_split": True, "is_shared": False}

# Then, now, whether it can be batched anew, and the problem in mid-epoch and between epochs.
CASES = [
    ({}, {}, True, None, None),
    ({}, {"batch_size": 8, "batches": 13}, True, None, None),
    ({}, {"ranks": 3, "width": 3}, False, None, None),
    ({"subsets": None}, {"subsets": "not recorded before"}, True, None, None),
    ({}, {"seed": 1}, True, "seed: 0 -> 1", "seed: 0 -> 1"),
    ({}, {"length": 99}, True, "had 100 samples", "had 100 samples"),
    ({}, {"subsets": "another"}, True, "Subset", "Subset"),
    ({}, {"kind": "Stream"}, True, "another kind", None),
    (STREAM, {"workers": 1}, False, None, None),
    (STREAM, {"workers": 2}, False, "had 0 workers and has 2", None),
    (STREAM | {"workers": 2}, {"batch_size": 8}, False, "order depends on them", None),
    (OWN, {"ranks": 2, "length": 50}, True, "the ranks were 1 and are 2", None),
    (OWN, {"length": 50}, True, "had 100 samples", "had 100 samples"),
]


@pytest.mark.parametrize(("then", "now", "can_rebatch", "midway", "between"), CASES)
def test_a_place_is_carried_over_where_nothing_is_skipped(then, now, can_rebatch, midway, between):
    layouts = THEN._replace(**then), THEN._replace(**then | now)
    for start, expected in ((Start(1, ((5, 4),)), midway), (Start(1), between)):
        carried, problems = carry_over(*layouts, start, can_rebatch=can_rebatch)
        assert carried.samples == start.samples
        assert [expected in each for each in problems] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("batch", "has_feed", "goes_by_epochs", "ranks", "expected"),
    [
        (0, True, True, (1, 2), None),
        (3, False, False, (2, 2), None),
        (3, False, True, (2, 2), "3 steps into epoch 0, and no feed"),
        (3, False, False, (2, 1), "on 2 ranks, and has 1"),
        (3, True, False, (1, 1), "cannot know what was seen"),
    ],
)
def test_a_run_with_no_saved_place_goes_on_only_where_it_needs_none(
    batch, has_feed, goes_by_epochs, ranks, expected
):
    facts = {"has_feed": has_feed, "goes_by_epochs": goes_by_epochs, "ranks": ranks}
    problems = without_a_position(ft.TrainState(batch=batch), **facts)
    assert [expected in each for each in problems] == [True] * bool(expected)
