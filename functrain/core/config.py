"""A run's config as JSON values, and how two configs differ."""

import ast
from argparse import Namespace
from collections.abc import Mapping, MutableSequence
from contextlib import suppress
from typing import Any

from functrain.core.printing import printed, steady
from functrain.core.redaction import HIDDEN, redact, redact_named
from functrain.core.values import MOST_LEVELS, is_scalar, record_fields
from functrain.errors import ConfigError


class _Absent:
    def __repr__(self) -> str:
        return "absent"


#: In `config_changes`, the value of a key that one of the configs lacks.
ABSENT = _Absent()


def plain_config(config: Any) -> dict[str, Any]:
    """A dict, a record or an argparse namespace as JSON values, the same in every process.

    Secrets are hidden, and whatever JSON cannot hold becomes its text.

    >>> plain_config({"layers": {"v", "q"}, "hf_token": "abc", "act": object()})
    {'layers': ['q', 'v'], 'hf_token': '***', 'act': '<object object>'}
    """
    plain = redact(_plain({} if config is None else config, ()))
    if not isinstance(plain, dict):
        raise ConfigError(f"config must be a dict, a record or a Namespace, got {plain!r:.80}")
    return plain


def _plain(value: Any, path: tuple[object, ...]) -> Any:
    if len(path) > MOST_LEVELS:
        raise ConfigError(
            f"config contains itself, or nests deeper than {MOST_LEVELS} levels, under "
            f"{'.'.join(map(str, path[:3]))!r}. Leave that value out."
        )
    fields = record_fields(type(value))
    if isinstance(value, Namespace):
        value = vars(value)
    elif fields is not None and isinstance(value, tuple):  # a list keeps no names to go by
        return [redact_named(name, _plain(getattr(value, name), (*path, name))) for name in fields]
    elif fields is not None:
        value = {name: getattr(value, name) for name in fields.values()}
    elif getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, Mapping):
        return {steady(str(key)): _plain(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, MutableSequence | tuple):  # which Hydra's lists are too
        return [_plain(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, set | frozenset) and all(map(is_scalar, value)):
        # Hidden first, so that a secret has no say in the order.
        return sorted(map(redact, value), key=_order)
    return value if is_scalar(value) else printed(str(value))


def _order(scalar: Any) -> tuple[Any, ...]:
    return scalar is not None, isinstance(scalar, str), scalar


def leaves(config: Mapping[str, Any], separator: str) -> dict[str, Any]:
    """The values that are not dicts, each under the keys that lead to it."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            inner = leaves(value, separator)
            flat |= {f"{key}{separator}{name}": item for name, item in inner.items()}
        else:
            flat[key] = value
    return flat


def config_changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value under each dotted key that differs. Either may be `ABSENT`.

    Both configs are JSON values, as stored by any release. Secrets are neither compared nor shown.

    >>> config_changes({"net": {"width": 2}, "token": "a"}, {"net": {"width": 3}, "seed": 0})
    {'net.width': (2, 3), 'seed': (absent, 0)}
    """
    old, new = leaves(redact(then), "."), leaves(redact(now), ".")
    pairs = {key: (old.get(key, ABSENT), new.get(key, ABSENT)) for key in old | new}
    return {key: pair for key, pair in pairs.items() if not _is_same(*pair)}


def _is_same(one: Any, other: Any) -> bool:
    if one == other or HIDDEN in (one, other):
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return not config_changes(one, other)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(_as_today(one) == _as_today(other))


def _as_today(value: Any) -> Any:
    """Format 2 has a set or an object as Python printed it in that process."""
    if not isinstance(value, str):
        return value
    literal = value.removeprefix("frozenset(").removesuffix(")") if value[:1] == "f" else value
    if value in ("set()", "frozenset()"):
        return []
    if literal.startswith("{"):
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            if isinstance(found := ast.literal_eval(literal), set):
                return _plain(found, ())
    return steady(value)
