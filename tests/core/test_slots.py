import dataclasses
from math import isnan, nan
from typing import NamedTuple

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain.errors import ConfigError, StateError


class Point(NamedTuple):
    step: int
    value: float


@dataclasses.dataclass
class Window:
    points: list[Point] = dataclasses.field(default_factory=list)
    peak: Point | None = None


@attrs.frozen
class Memory:
    windows: dict[str, Window] = attrs.Factory(dict)
    pair: tuple[int, Point] = (0, Point(0, 0.0))
    _seen: tuple[Point, ...] = ()


MEMORY = ft.Slot("memory", Memory())
points = st.builds(Point, st.integers(), st.floats(allow_nan=False))
windows = st.builds(Window, st.lists(points, max_size=2), st.none() | points)


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.dictionaries(st.sampled_from("ab"), windows),
    st.tuples(st.integers(), points),
    st.lists(points, max_size=2).map(tuple),
)
def test_nested_records_come_back_as_their_types_after_a_resume(by_name, pair, seen):
    value = Memory(dict(sorted(by_name.items())), pair, seen)
    state = MEMORY.set(ft.TrainState(), value)
    assert repr(MEMORY.get(ft.from_json(ft.to_json(state)))) == repr(value)


def test_the_stored_form_is_plain_json_with_no_class_name():
    state = ft.Slot("w", Window()).set(ft.TrainState(), Window([Point(1, nan)]))
    assert '"w": {"peak": null, "points": [{"step": 1, "value": {"$float": "nan"}}]}' in ft.to_json(
        state
    )
    assert isnan(ft.Slot("w", Window()).get(state).points[0].value)


def test_changing_what_get_returned_changes_neither_the_state_nor_the_default():
    slot, empty = ft.Slot("w", Window()), ft.TrainState()
    state = slot.set(empty, Window())
    for each in (empty, state):
        slot.get(each).points.append(Point(1, 1.0))
        assert slot.get(each) == Window()


def test_a_field_added_since_the_save_takes_its_default_and_a_lost_one_is_named():
    assert MEMORY.get(ft.TrainState().with_slot("memory", {"windows": {}})) == Memory()
    with pytest.raises(StateError, match=r"does not fit Memory.*'gone'.*rename the slot"):
        MEMORY.get(ft.TrainState().with_slot("memory", {"gone": 1}))


def test_plain_values_need_no_record():
    count = ft.Slot("count", 0)
    assert (count.get(ft.TrainState()), count.set(ft.TrainState(), 2.5).slots) == (
        0,
        {"count": 2.5},
    )


@pytest.mark.parametrize(
    ("default", "value", "message"),
    [
        (Window(), Point(1, 1.0), "given a Point"),
        (Window(), {"points": []}, "given a dict"),
        (None, Window(), "given a Window"),
        (Window(), Window([(1, 1.0)]), r"slot 's'.points\[0\] is given a tuple"),
        (Point(0, 0.0), Point({1}, 0.0), "not a JSON value"),
    ],
)
def test_what_would_not_come_back_is_refused_when_it_is_set(default, value, message):
    with pytest.raises(StateError, match=message):
        ft.Slot("s", default).set(ft.TrainState(), value)


def test_a_bad_name_or_default_fails_where_it_is_written():
    with pytest.raises(ConfigError, match="slot name"):
        ft.Slot("", 0)
    with pytest.raises(StateError, match="not a JSON value"):
        ft.Slot("s", Window)
