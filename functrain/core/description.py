"""Policies as JSON values, which is how runs record and compare them.

    {"$call": "KeepLatest", "trigger": {"$call": "every", "steps": 100}, "n": 1}

A record is the call that builds it, with any positional arguments under "$args". What has no
fields to read, such as a function, is `{"$text": "<function f>"}`.

A field of functrain's own is left out while it has its default, so a release may add one, and must
never change a default. A user's fields all count, since editing a default there edits the policy.
"""

import dataclasses
import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeAlias

import attrs

from functrain.core.printing import printed
from functrain.core.redaction import HIDDEN, is_secret, redact, redact_text
from functrain.core.values import MOST_LEVELS, is_scalar, record_fields

Description: TypeAlias = Any

_CALL, _ARGUMENTS, _TEXT = "$call", "$args", "$text"


class Described:
    """A value that is known by the public call that builds it, and not by its fields."""

    __slots__ = ()

    def _built_by(self) -> object:
        """A `call`, or another value that stands for this one."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return shown(self)


def call(name: str, /, *arguments: object, **keywords: object) -> dict[str, object]:
    """A `name` that begins with a dot is a method of the first argument. "|" and "=" join two."""
    return {_CALL: name, **({_ARGUMENTS: arguments} if arguments else {}), **keywords}


def describe(policy: object) -> list[Description]:
    """A JSON value for each member of a chain. It has no secrets, and is the same in any process.

    >>> from functrain import every, policies
    >>> describe(policies.request(every(steps=5), "ping"))
    [{'$call': 'Request', 'trigger': {'$call': 'every', 'steps': 5}, 'effect': 'ping'}]
    """
    whole = described(policy)
    is_chain = isinstance(policy, Described) and whole.get(_CALL) == "chain"
    return whole.get(_ARGUMENTS, []) if is_chain else [whole]


def described(value: object) -> Description:
    """The same for any one value, such as a schedule or an effect."""
    return redact(_plain(value, ()))


def _plain(value: Any, outer: tuple[int, ...]) -> Description:
    if is_scalar(value):
        return value
    if id(value) in outer or len(outer) > MOST_LEVELS:
        return {_TEXT: "<...>"}
    outer = (*outer, id(value))
    if isinstance(value, Described):
        return _plain(value._built_by(), outer)
    if record_fields(type(value)) is not None:
        return _plain(call(type(value).__name__, **_fields(value)), outer)
    if isinstance(value, partial):
        return _plain(call("partial", value.func, *_positional(value), **value.keywords), outer)
    if isinstance(value, dict):
        return {_key(key): _plain(item, outer) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, outer) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((redact(_plain(item, outer)) for item in value), key=_text)
    if isinstance(value, FunctionType | MethodType):
        return {_TEXT: f"<function {getattr(value, '__qualname__', '')}>"}
    return {_TEXT: printed(repr(value))}


def _key(key: object) -> str:
    return key if type(key) is str else printed(repr(key))


def _fields(record: Any) -> dict[str, Any]:
    """Without those that its author keeps out of its repr, which may be caches or secrets."""
    kind = type(record)
    if attrs.has(kind):
        fields = attrs.fields(kind)
    elif dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
    else:
        return dict(record._asdict())
    is_ours = kind.__module__.startswith("functrain.")
    values = ((each, getattr(record, each.name, None)) for each in fields if each.repr is True)
    return {
        each.name: value for each, value in values if not (is_ours and _is_default(each, value))
    }


def _is_default(field: Any, value: object) -> bool:
    return type(value) is type(field.default) and value == field.default


def _positional(function: partial[Any]) -> list[object]:
    """The arguments that a partial has, less those that fill a parameter named as a secret."""
    arguments = list(function.args)
    with suppress(TypeError, ValueError):  # a built-in may have no signature
        for index, name in enumerate([*inspect.signature(function.func).parameters]):
            if index < len(arguments) and is_secret(name, arguments[index]):
                arguments[index] = HIDDEN
    return arguments


def as_text(description: Description) -> str:
    """One line for people. Older runs have a line already, which is only made fit to show.

    >>> as_text({"$call": "KeepLatest", "trigger": {"$call": "every", "steps": 100}, "n": 1})
    'KeepLatest(trigger=every(steps=100), n=1)'
    """
    if isinstance(description, str):
        return redact_text(printed(description))
    return _text(description)


def shown(value: object) -> str:
    """A policy, a schedule or an effect for a message, where its repr might show a secret."""
    return _text(described(value))


def _text(value: Description) -> str:
    match value:
        case {"$text": str(text)}:
            return " ".join(text.split())
        case {"$call": "|", "$args": [first, second]}:
            return f"({_text(first)} | {_text(second)})"
        case {"$call": "=", "$args": [name, item]}:
            return f"{name}={_text(item)}"
        case {"$call": str(name)} if isinstance(value.get(_ARGUMENTS, []), list):
            parts = [*map(_text, value.get(_ARGUMENTS, []))]
            keywords = {key: item for key, item in value.items() if key not in (_CALL, _ARGUMENTS)}
            owner = parts.pop(0) if parts and name.startswith(".") else ""
            parts += (f"{key}={_text(item)}" for key, item in keywords.items())
            return f"{owner}{name}({', '.join(parts)})"
        case Mapping():
            return "{" + ", ".join(f"{key!r}: {_text(item)}" for key, item in value.items()) + "}"
        case [*items]:
            return f"[{', '.join(map(_text, items))}]"
    return repr(value)
