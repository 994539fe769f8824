"""Keeps the clients of stores and services away from the program's `random` stream.

They draw from it to space their retries, and may do so on another thread while training draws too,
so putting the stream back afterwards is no cure. Instead, `random.random` and its siblings are
looked up by context: within `apart()` they are another generator's, and elsewhere the very same
functions as ever. The context follows a call into fsspec's event loop.
"""

import importlib
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from functrain.botocore_private import back_off_with

_is_apart = ContextVar("is_apart", default=False)
_own = random.Random()
_names = vars(random)


def _by_context(name: str) -> Callable[..., Any]:
    """It decides at each call, as a module that is first imported within `apart` may keep it."""
    usual, own = _names[name], getattr(_own, name)
    return lambda *arguments, **options: (own if _is_apart.get() else usual)(*arguments, **options)


_DRAWS = {
    name: _by_context(name)
    for name in random.__all__
    if hasattr(_own, name) and callable(_names[name])
}


def _looked_up(name: str) -> property:
    draw = _DRAWS[name]
    return property(
        lambda _: draw if _is_apart.get() else _names[name],
        lambda _, value: _names.__setitem__(name, value),
        lambda _: _names.__delitem__(name),
    )


class _Random(ModuleType):
    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, ("random",)  # cloudpickle knows only plain modules


for _name in _DRAWS:
    setattr(_Random, _name, _looked_up(_name))


@contextmanager
def apart() -> Iterator[None]:
    """Whatever this block draws from `random`, other threads and later code do not notice."""
    if type(random) is ModuleType:
        random.__class__ = _Random
    back_off_with(_DRAWS["random"])
    token = _is_apart.set(True)
    try:
        yield
    finally:
        _is_apart.reset(token)
