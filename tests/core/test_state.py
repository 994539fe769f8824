import copy
import json
import math
import pickle

import attrs
import optree
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import functrain as ft
from functrain.core import ScheduleState
from functrain.errors import ConfigError, FormatVersionError, StateError

keys = st.text(max_size=4).filter(lambda key: key != "$float")
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


def full_state():
    metrics = {"loss": 0.1 + 0.2, "gap": float("nan"), "top": math.inf}
    score = ft.Score(0.5, 7, 1, metrics, 2, "min", "step-00000007")
    return ft.TrainState(
        step=9,
        epoch=1,
        batch=2,
        evaluations=3,
        elapsed=1.5,
        saves=1,
        best={"loss": score},
        top_k={"loss": [score]},
        held={"mine": ["step-00000009"]},
        schedule=ScheduleState(9, 0.5, 0.25, {":1": 0.1}),
        stopped=ft.Stop("finished", "enough"),
        slots={"mine": {"seen": [1, float("nan"), {"low": -math.inf}]}},
    )


def through_optree(state):
    leaves, structure = optree.tree_flatten(state)
    return optree.tree_unflatten(structure, leaves)


ROUND_TRIPS = {
    "json": lambda state: ft.from_json(ft.to_json(state)),
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
    "deepcopy": copy.deepcopy,
    "optree": through_optree,
}


@pytest.mark.parametrize("trip", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_a_state_with_nan_comes_back_equal_and_immutable(trip):
    back = trip(full_state())
    assert back == full_state() and hash(back) == hash(full_state())
    with pytest.raises(TypeError, match="immutable"):
        back.slot("mine")["seen"][2]["low"] = 0


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(json_values)
def test_any_json_value_in_a_slot_survives_every_round_trip(value):
    state = ft.TrainState().with_slot("mine", value)
    for trip in ROUND_TRIPS.values():
        assert trip(state) == state
        assert repr(trip(state).slot("mine")) == repr(state.slot("mine"))


def test_a_dict_in_a_slot_has_the_same_order_before_and_after_json():
    state = ft.TrainState().with_slot("mine", {"b": 1, "a": 2})
    assert list(state.slot("mine")) == list(ROUND_TRIPS["json"](state).slot("mine")) == ["a", "b"]


def test_the_json_is_strict_and_versioned():
    plain = json.loads(ft.to_json(full_state()), parse_constant=pytest.fail)
    assert (plain["format"], plain["step"]) == (2, 9)
    assert plain["best"]["loss"]["metrics"]["loss"] == 0.30000000000000004


def test_optree_sees_the_values_inside_a_state():
    doubled = optree.tree_map(lambda x: 2 * x if type(x) is int else x, full_state())
    assert (doubled.step, doubled.best["loss"].step, doubled.slot("mine")["seen"][0]) == (18, 14, 2)


@pytest.mark.parametrize(
    "change",
    [
        "state.step = 1",
        "del state.slots",
        "state.best['x'] = 1",
        "state.best['loss'].value = 1",
        "state.best['loss'].metrics.update(a=1)",
        "state.top_k['loss'].append(1)",
        "state.held.clear()",
        "state.schedule.scale = 1",
        "state.schedule.targeted.pop(':1')",
        "state.slots.setdefault('x', 1)",
        "state.slot('mine').popitem()",
        "state.slot('mine')['seen'][0] = 2",
        "state.stopped.reason = 'x'",
    ],
)
def test_a_state_is_immutable_all_the_way_down(change):
    state = full_state()
    with pytest.raises((TypeError, AttributeError)):
        exec(change, {"state": state})
    assert state == full_state()


def test_a_slot_does_not_share_the_value_it_was_given():
    value, empty = {"seen": [1]}, ft.TrainState()
    state = empty.with_slot("mine", value)
    value["seen"].append(2)
    assert (state.slot("mine"), empty.slot("mine", "unset")) == ({"seen": (1,)}, "unset")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, {1}]}, r"slot 'mine'\['a'\]\[1\] is a set"),
        ({1: 2}, "has the key 1"),
        ({"$float": "nan"}, r"has the key '\$float'"),
        (b"x", "is a bytes"),
    ],
)
def test_a_slot_refuses_what_json_would_change_and_says_where(value, message):
    with pytest.raises(StateError, match=message):
        ft.TrainState().with_slot("mine", value)


@pytest.mark.parametrize("text", ["", "{", "[]", "null", '{"step": 3}', None])
def test_text_that_is_not_a_state_is_refused(text):
    with pytest.raises(StateError):
        ft.from_json(text)


ONLY_IF_USED = {"evaluated", "stages", "origin", "skipping"}


@pytest.mark.parametrize("field", sorted(attrs.fields_dict(ft.TrainState).keys() - ONLY_IF_USED))
def test_a_missing_field_is_refused_and_never_given_its_default(field):
    plain = json.loads(ft.to_json(full_state()))
    del plain[field]
    with pytest.raises(StateError, match=field):
        ft.from_json(json.dumps(plain))


@pytest.mark.parametrize("change", [{"step": -1}, {"step": "3"}, {"best": []}, {"surprise": 1}])
def test_an_altered_state_is_refused(change):
    with pytest.raises(StateError, match="incomplete or altered"):
        ft.from_json(json.dumps(json.loads(ft.to_json(full_state())) | change))


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(FormatVersionError, match=r"version 3.*Upgrade"):
        ft.from_json('{"format": 3}')


def test_the_rate_is_the_scheduled_value_times_the_scale():
    assert (ft.TrainState().lr, full_state().lr) == (None, 0.125)


def test_a_state_names_what_its_tables_and_holders_keep():
    assert full_state().checkpoints == {"step-00000007", "step-00000009"}
    assert full_state().hold("mine", []).checkpoints == {"step-00000007"}
    assert ft.TrainState().hold("mine", "step-00000001").checkpoints == {"step-00000001"}


@pytest.mark.parametrize(
    ("weak", "strong"),
    [
        ("early_stop", "finished"),
        ("finished", "interrupted"),
        ("interrupted", "failed"),
        ("failed", "diverged"),
    ],
)
def test_the_weightier_stop_wins_in_either_order(weak, strong):
    for first, second in ((weak, strong), (strong, weak)):
        assert ft.TrainState().stop(first, "a").stop(second, "b").stopped.reason == strong


def test_a_stop_needs_a_reason_and_a_message():
    with pytest.raises(ConfigError, match="message must be a non-empty string, got None"):
        ft.TrainState().stop("done", None)
