import json
import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import attrs
import pytest

import functrain as ft
from functrain import every, schedules
from functrain import policies as p
from functrain.core.description import as_text, describe
from functrain.history.readers.policies import is_among

LOSS = ft.Monitor("loss", mode="min")
TICK = every(steps=1)


def notify(token, state, event, channel=None):
    return state, ()


def late(state, event):
    return state.step > 5


class Login(NamedTuple):
    user: str
    password: str


@dataclass
class Mine:
    value: object
    limit: float = 2.0
    cache: object = field(default=None, repr=False)

    def __call__(self, state, event):
        return state, ()

    def method(self, state, event):
        return state, ()


def test_a_chain_is_one_value_for_each_member():
    rate = p.follow_schedule(schedules.constant(value=0.5), by="tokens")
    assert describe(ft.chain(rate, ft.chain(p.early_stop(LOSS, patience=3), late))) == [
        {
            "$call": "FollowSchedule",
            "schedule": {"$call": "constant", "value": 0.5},
            "setting": "lr",
            "group": None,
            "optimizer": None,
            "by": "tokens",
        },
        {
            "$call": "EarlyStop",
            "progress": {
                "$call": "Patience",
                "monitor": {"$call": "Monitor", "metric": "loss", "mode": "min"},
            },
            "patience": 3,
            "target": None,
        },
        {"$text": "<function late>"},
    ]
    assert describe(ft.chain()) == []


# A policy, its line for people, and what format 2 has for it.
FORMS = [
    (late, "<function late>", "late"),
    (Mine(1).method, "<function Mine.method>", "Mine.method"),
    (
        Mine({"b", "a"}, cache=object()),
        "Mine(value=['a', 'b'], limit=2.0)",
        "Mine(value={'b', 'a'}, limit=2.0)",
    ),
    (
        Mine({1: (object(),)}, math.inf),
        "Mine(value={'1': [<object object>]}, limit=inf)",
        "Mine(value={1: (<object object at 0x7f10c8a3e2a0>,)}, limit=inf)",
    ),
    (
        partial(notify, token="new"),
        "partial(<function notify>, token='***')",
        "functools.partial(<function notify at 0x7f10c8a3e2a0>, token='old')",
    ),
    (
        p.request((TICK | late).unless(late), Login("me", "new")),
        "Request(trigger=(every(steps=1) | <function late>).unless(<function late>), "
        "effect=Login(user='me', password='***'))",
        "Request(trigger=(every(steps=1) | <function late at 0x7f10c8a3e2a0>).unless(late), "
        "effect=Login(user='me', password='old'))",
    ),
    (
        p.when(Mine(1).method, ft.chain(p.request(every(5, of="rows"), ft.Save()))),
        "When(condition=<function Mine.method>, "
        "policy=chain(Request(trigger=every(5, of='rows'), effect=Save())))",
        "When(condition=<bound method Mine.method of Mine(value=1, limit=2.0)>, policy=Chain("
        "policies=(Request(trigger=every(5, of='rows'), effect=Save(weights_only=False)),)))",
    ),
    (
        ft.declare(ft.chain(p.trace(), late), ft.Declaration()),
        "declare(chain(TraceEvents(), <function late>))",
        "TraceEvents(), late",
    ),
    (
        p.stages({"a": ft.chain(late, p.trace()), "b": p.stop_after(tokens=3)}),
        "stages(a=[<function late>, TraceEvents()], "
        "b=[StopAfter(steps=None, epochs=None, seconds=None, counts={'tokens': 3})])",
        "stages(a=[<late>, TraceEvents()], "
        "b=[StopAfter(steps=None, epochs=None, seconds=None, counts={'tokens': 3})])",
    ),
]


@pytest.mark.parametrize(("policy", "text", "stored"), FORMS)
def test_a_description_is_strict_json_reads_as_a_call_and_is_known_in_older_runs(
    policy, text, stored
):
    (description,) = describe(policy)
    assert json.loads(json.dumps(description, allow_nan=False)) == description
    assert as_text(description) == text
    assert [old for _, _, old in FORMS if is_among(description, [old])] == [stored]


def test_an_older_runs_line_is_shown_without_addresses_or_secrets():
    assert as_text("A(f=<function f at 0x7f10c8a3e2a0>, key={2, 1}, api_key='abc')") == (
        "A(f=<function f>, key={1, 2}, api_key='***')"
    )


def test_a_secret_is_found_by_its_parameter_and_inside_a_schedule():
    assert as_text(*describe(partial(notify, "abc"))) == "partial(<function notify>, '***')"
    rate = schedules.clamp(partial(notify, token="abc"), minimum=0)
    assert "abc" not in json.dumps(describe(p.follow_schedule(rate)))


def test_a_field_that_a_release_adds_changes_nothing_until_it_is_used():
    def rule(**fields):
        kind = attrs.make_class("Rule", {"k": attrs.field(), **fields})
        kind.__module__ = "functrain.policies"
        return kind

    later = rule(unit=attrs.field(default="steps"))
    assert describe(rule()(1)) == describe(later(1)) == [{"$call": "Rule", "k": 1}]
    assert describe(later(1, "epochs")) == [{"$call": "Rule", "k": 1, "unit": "epochs"}]


def test_the_order_of_keywords_is_no_difference_and_that_of_stages_is():
    one, other = (
        schedules.linear(start=1, end=0, steps=2),
        schedules.linear(steps=2, end=0, start=1.0),
    )
    assert describe(p.follow_schedule(one)) == describe(p.follow_schedule(other))
    assert describe(p.stages({"a": late, "b": late})) != describe(p.stages({"b": late, "a": late}))


def test_a_policy_that_contains_itself_is_cut_off_there():
    policy = Mine([])
    policy.value += [policy, policy]
    assert as_text(*describe(policy)) == "Mine(value=[<...>, <...>], limit=2.0)"
