"""Everything on the API page explains each of its arguments."""

import importlib
import inspect
import re

import pytest

from tests import surface


def callables(path):
    """The functions, classes and methods that the page shows with their arguments."""
    module = importlib.import_module(path)
    sections = surface.PAGE.read_text().split(f"### {path}\n")[1:]
    assert sections, path
    section = "".join(each.split("\n#")[0] for each in sections)
    for indent, name, bracket in re.findall(r"^( *)- `\.?(\w+)(\(?)", section, re.M):
        if not indent:
            owner, value = name, getattr(module, name)
        if bracket:
            yield (f"{owner}.{name}", getattr(value, name)) if indent else (name, value)


def faults(value):
    """An argument needs an entry under `Args:`, or its own name in backticks in a sentence."""
    prose = (inspect.getdoc(value) or "").partition(">>>")[0]
    entries = re.findall(r"^    (\w+(?:, \w+)*): \S+ \S+", prose.partition("Args:")[2], re.M)
    listed = {name for entry in entries for name in entry.split(", ")}
    named = set(re.findall(r"`\*{0,2}(\w+)[`=]", prose))
    arguments = set(inspect.signature(value).parameters) - {"self"}
    unexplained = [f"{name} is not explained" for name in sorted(arguments - listed - named)]
    return unexplained + [f"{name} is no argument" for name in sorted(listed - arguments)]


@pytest.mark.parametrize(
    "path", sorted({f"functrain{each}" for _, paths in surface.GROUPS.values() for each in paths})
)
def test_each_argument_is_explained_and_none_that_is_gone(path):
    assert {name: found for name, value in callables(path) if (found := faults(value))} == {}


def test_a_name_in_an_example_or_a_formula_is_no_explanation():
    def scale(value, factor, floor, clip):
        """Multiply `value`, as in `value * factor`.

        Args:
            floor: The least result.
            ceiling: The greatest result.

        >>> clip = "`clip`"
        """

    assert faults(scale) == [
        "clip is not explained",
        "factor is not explained",
        "ceiling is no argument",
    ]
