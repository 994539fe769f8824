"""Typed memory for policies. A record is stored as the JSON object of its fields."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Any, Generic, TypeVar, Union, get_args, get_origin, get_type_hints

from attrs import frozen

from functrain.core.state import TrainState
from functrain.core.values import record_fields
from functrain.errors import StateError

T = TypeVar("T")

_SCALARS = frozenset([bool, int, float, str])
_fields = cache(record_fields)  # asked at every read and write of a slot


@frozen
class Slot(Generic[T]):
    """A place in the state called `name`, whose value comes back with the type of `default`.

    It holds JSON values, attrs records, dataclasses and named tuples. A record inside another is
    known by its field's annotation. A field that was added since a save takes its own default.

    >>> from typing import NamedTuple
    >>> class Streak(NamedTuple):
    ...     length: int = 0
    >>> STREAK = Slot("streak", Streak())
    >>> state = STREAK.set(TrainState(), Streak(2))
    >>> STREAK.get(state), state.slots
    (Streak(length=2), {'streak': {'length': 2}})
    """

    name: str
    default: T

    def __attrs_post_init__(self) -> None:
        self.get(TrainState())  # so that a bad name or default fails where it is written

    def get(self, state: TrainState) -> T:
        """The value in `state`, or a copy of the default."""
        if self.name not in state.slots:
            state = self.set(state, self.default)
        try:
            value: T = typed(state.slots[self.name], type(self.default))
        except TypeError as error:
            raise StateError(
                f"slot {self.name!r} holds {state.slots[self.name]!r:.200}, which does not fit "
                f"{type(self.default).__name__}: {error}. To start it anew, rename the slot."
            ) from None
        return value

    def set(self, state: TrainState, value: T) -> TrainState:
        """`state` with `value` in this slot."""
        return state.with_slot(self.name, _plain(value, type(self.default), f"slot {self.name!r}"))


def _plain(value: Any, hint: Any, path: str) -> Any:
    kind, inner = _read(hint)
    if type(value) is kind and kind in _SCALARS:
        return value
    given: Any = type(value)
    fields = _fields(given)
    if given is not kind and value is not None and (fields or _fields(kind)):
        raise StateError(
            f"{path} is given a {type(value).__name__}, and would come back as another type. A "
            "record's class must be that of the slot's default, or be in its field's annotation. "
            "For a list of records, or one that may be None, put it in a field of another record."
        )
    if fields is not None:
        hints = _hints(kind)
        return {
            key: _plain(getattr(value, name), hints.get(name), f"{path}.{name}")
            for key, name in fields.items()
        }
    if isinstance(value, Mapping):
        return {key: _plain(item, inner(-1), f"{path}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, inner(n), f"{path}[{n}]") for n, item in enumerate(value)]
    return value


def typed(stored: Any, hint: Any) -> Any:
    """A frozen JSON value as the type that `hint` gives it."""
    if stored is None:
        return None
    kind, inner = _read(hint)
    if type(stored) is kind and kind in _SCALARS:
        return stored
    if (fields := _fields(kind)) is not None:
        if isinstance(stored, tuple) and issubclass(kind, tuple):  # as a journal has one
            stored = dict(zip(fields, stored, strict=False))
        hints, items = _hints(kind), {**stored}.items()
        return kind(**{key: typed(item, hints.get(fields.get(key, key))) for key, item in items})
    if isinstance(stored, Mapping):
        return {key: typed(item, inner(-1)) for key, item in stored.items()}
    if isinstance(stored, tuple):
        found = [typed(item, inner(n)) for n, item in enumerate(stored)]
        return found if kind is list else tuple(found)
    return stored


@cache
def _read(hint: Any) -> tuple[Any, Any]:
    """The class in an annotation, and a function from an item's position to that item's hint."""
    if get_origin(hint) in (Union, UnionType):
        choices = [each for each in get_args(hint) if each is not type(None)]
        return _read(choices[0] if len(choices) == 1 else None)
    items = [each for each in get_args(hint) if each is not ...] or [None]
    return get_origin(hint) or hint, lambda position: items[min(position, len(items) - 1)]


@cache
def _hints(kind: type) -> dict[str, Any]:
    with suppress(NameError):  # the name of a class that is local to a function
        return get_type_hints(kind)
    return {}
