import enum
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import pytest

import functrain as ft
from functrain.core.config import ABSENT, config_changes, plain_config
from functrain.errors import ConfigError, MetricError


class Color(enum.Enum):
    RED = 1
    BLUE = 2


class Login(NamedTuple):
    user: str
    password: str


@dataclass
class Hub:
    repo: str
    token: str


class Adapter:
    def __repr__(self):
        return "Adapter(layers={'v', 'q'}, api_key='abc')"


def gelu(x, token=None):
    return x


# A value, what is recorded now, and what format 2 has for it.
FORMS = [
    ({8, 0, 10}, [0, 8, 10], "{8, 0, 10}"),
    (frozenset(["v", "q, k"]), ["q, k", "v"], "frozenset({'v', 'q, k'})"),
    ({"a", 1, None}, [None, 1, "a"], "{'a', 1, None}"),
    (set(), [], "set()"),
    ({(2, 1), (1, 2)}, "{(1, 2), (2, 1)}", "{(2, 1), (1, 2)}"),
    (set(Color), "{<Color.BLUE: 2>, <Color.RED: 1>}", "{<Color.RED: 1>, <Color.BLUE: 2>}"),
    ([{"on": {2, 1}}], [{"on": [1, 2]}], [{"on": "{2, 1}"}]),
    (object(), "<object object>", "<object object at 0x7f10c8a3e2a0>"),
    (
        partial(gelu, token="abc"),
        "functools.partial(<function gelu>, token='***')",
        "functools.partial(<function gelu at 0x7f10c8a3e2a0>, token='old')",
    ),
    (Adapter(), "Adapter(layers={'q', 'v'}, api_key='***')", repr(Adapter())),
    (Login("me", "abc"), ["me", "***"], ["me", "old"]),
    (Hub("a/b", "abc"), {"repo": "a/b", "token": "***"}, {"repo": "a/b", "token": "old"}),
    (PurePosixPath("a/b"), "a/b", "a/b"),
    (float("nan"), "nan", "nan"),
]


@pytest.mark.parametrize(("value", "plain", "stored"), FORMS)
def test_a_value_has_one_plain_form_which_equals_what_format_2_stored(value, plain, stored):
    assert plain_config(Namespace(x=value)) == {"x": plain}
    assert config_changes({"x": stored}, {"x": plain}) == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('{"answer": A, "reason": R}', '{"reason": R, "answer": A}'),
        ("{question, context}", "{context, question}"),
        ("Choose from {'yes', 'no'}", "Choose from {'no', 'yes'}"),
        ([{"widths": [1, 2, 3, 4]}], [{"widths": [1, 3, 2, 4]}]),
        ([1, 2], [1, 2, 3]),
        ([1, 2], "[1, 2]"),
        (None, "None"),
        ("{1, 2}", [1, 3]),
    ],
)
def test_values_that_differ_are_a_change_however_alike_their_text(old, new):
    assert config_changes({"a": {"b": old}}, {"a": {"b": new}}) == {"a.b": (old, new)}


def test_a_key_that_comes_or_goes_is_a_change_unless_it_is_a_secret():
    then = {"lr": 1, "gone": None, "hf_token": None, "api_key": "a", "argv": ["--token=a", "-v"]}
    now = {"lr": 1.0, "new": {"x": 0}, "hf_token": "b", "argv": ["--token=b", "-v"]}
    assert config_changes(then, now) == {"gone": (None, ABSENT), "new.x": (ABSENT, 0)}


def test_a_change_beside_a_secret_is_found_and_shown_without_it():
    then, now = ({"db": f"pg://me:{word}@{host}"} for word, host in ("aa", "bb"))
    assert config_changes(then, now) == {"db": ("pg://me@a", "pg://me@b")}


def test_a_config_or_metrics_that_contain_themselves_are_refused():
    loop = {}
    loop["one"] = loop["other"] = loop
    with pytest.raises(ConfigError, match=r"contains itself.*'one\.one\.one'"):
        plain_config(loop)
    with pytest.raises(MetricError, match="contain themselves"):
        ft.Evaluated(loop)
