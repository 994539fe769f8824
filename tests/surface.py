"""Writes docs/api.md, the list of all that is public: `python -m tests.surface`."""

import enum
import importlib
import inspect
import re
from pathlib import Path

from functrain.trackers import Tracker

PAGE = Path(__file__).parent.parent / "docs/api.md"
HOSTS = ["lightning", "transformers", "ignite", "accelerate", "fitlog"]
#: The names of `functrain` itself that only the author of a policy needs.
FOR_POLICIES = {
    *("Policy", "Transition", "Slot", "Declaration", "declare", "declaration_of", "reduce"),
    *("RunStarted", "StepEnded", "Measured", "Evaluated", "EpochEnded", "RunEnded"),
    *("Interrupted", "Failed", "Told", "to_json", "from_json"),
    *("Evaluate", "Log", "Restore", "Save", "SetRate"),
}
#: Each group's introduction and modules.
GROUPS = {
    "Everyday use": (
        "For a training script.",
        [
            *("", ".policies", ".schedules", ".trackers", ".history", ".functional"),
            *(f".integrations.{host}" for host in HOSTS),
            ".errors",
        ],
    ),
    "Writing policies": (
        "Events, effects, the toolkit and tests, for [a policy of your own](policies.md).",
        ["", ".core", ".testing"],
    ),
    "Writing hosts": (
        "For running policies inside [another framework's loop](frameworks.md).",
        [".integrations"],
    ),
}
ALIASES = {
    "Policy": "The type of a policy: a callable `(state, event) -> (state, effects)`.",
    "Transition": "The type of what a policy returns.",
}
LISTED_BASES = [Tracker]
INTRODUCTION = """\
# API

Every public name. These keep working in later releases, and anything not listed here is private.
`help()` on a name gives its details and an example. A record's arguments are also its attributes.
A subclass has the methods of its base. The groups are [everyday use](#everyday-use),
[writing policies](#writing-policies) and [writing hosts](#writing-hosts).
"""


class Text(str):
    __repr__ = str.__str__


def shown(default):
    if isinstance(default, tuple) and any(isinstance(each, enum.Enum) for each in default):
        return Text(f"({', '.join(each.name for each in default)})")
    is_plain = default is inspect.Parameter.empty or not re.search("<|NOTHING", repr(default))
    return default if is_plain and len(repr(default)) < 45 else Text("...")


def signature(value):
    if inspect.isclass(value) and not _ours(value.__init__) and not _ours(value.__new__):
        return ""
    found = inspect.signature(value)
    parameters = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in found.parameters.values()
        if each.name != "self"
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def _ours(function):
    module = getattr(function, "__module__", None) or ""
    return module.startswith(("functrain", "namedtuple"))


def summary(value):
    is_own = not inspect.isclass(value) or vars(value).get("__doc__")
    return " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split()) if is_own else ""


def members(kind):
    # A base class in a private module has no entry of its own, so its members are listed here.
    hidden = [base for base in kind.__bases__ if _ours(base) and "._" in base.__module__]
    for name, member in (each for base in [*hidden, kind] for each in vars(base).items()):
        is_listed = any(name in vars(base) for base in kind.__mro__[1:] if base in LISTED_BASES)
        if not name.startswith("_") and not is_listed:
            if isinstance(member, property):
                yield f"  - `.{name}` {summary(member)}".rstrip()
            elif inspect.isfunction(member) or isinstance(member, classmethod):
                method = getattr(kind, name)
                yield f"  - `.{name}{signature(method)}` {summary(method)}".rstrip()


def entries(module, names):
    for name in sorted(names):
        value = getattr(module, name)
        if name in ALIASES:
            yield f"- `{name}` {ALIASES[name]}"
            continue
        # Schedules come from the functions beside it, so its constructor is not for users.
        arguments = "" if name in ("Schedule", "Simulation", "Recording") else signature(value)
        yield f"- `{name}{arguments}` {summary(value)}".rstrip()
        # An adapter's methods are hooks that its host defines.
        if inspect.isclass(value) and module.__name__.rpartition(".")[2] not in HOSTS:
            yield from members(value)


def render():
    lines = [INTRODUCTION]
    for group, (introduction, paths) in GROUPS.items():
        lines += [f"## {group}", "", introduction, ""]
        for path in paths:
            module = importlib.import_module(f"functrain{path}")
            names = set(module.__all__)
            if not path:
                names = FOR_POLICIES if group == "Writing policies" else names - FOR_POLICIES
            lines += [f"### {module.__name__}", "", *entries(module, names), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
