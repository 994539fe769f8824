"""Notices when a Python value that a graph was traced with has changed since.

A trace bakes in such values as a dropout rate or an annealed weight. This finds the places that
they can come from, so that a change traces again instead of going unnoticed. A value whose name
occurs in the code is watched for good. The others beside it may be reached by a computed name, and
are watched until one of their changes has left the graph as it was.
"""

import datetime
import dis
import os
import random
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import compress, starmap
from operator import attrgetter, call, is_, is_not, methodcaller
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from functrain.functional.compiler.trees import PLAIN
from functrain.tensors.torch_private import children_of, forward_hooks_of, parameters_of

# An installed package is followed only this far. Beyond lie its logging and its caches.
_DEPTH = 8
_LONGEST, _LONGEST_UNNAMED = 10_000, 64
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "functrain"}
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
_COLLECTIONS = list, tuple, deque, set, frozenset
_DATA = (*PLAIN, *_COLLECTIONS, dict, Tensor, np.ndarray, np.generic)

_CLOCKS = time.time, time.perf_counter, time.monotonic, datetime.datetime, datetime.date
_OUTSIDE = {id(each): "a clock" for each in _CLOCKS} | {
    id(open): "a file",
    id(os.environ): "the environment",
    id(os.getenv): "the environment",
}
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_requires_grad, _as_bytes = attrgetter("requires_grad"), methodcaller("tobytes")


class _Place(NamedTuple):
    """How a value was reached. `depth` counts the steps since the user's own code."""

    depth: int = 0
    is_named: bool = True
    is_own: bool = True


class Watch:
    """Follows the roots' variables, and every attribute and key whose name occurs in their code.

    `read` are the tensors whose values became Python numbers. `blind_spot` describes something
    that the code reads and that cannot be watched, if there is any.
    """

    def __init__(self, roots: Iterable[object], read: Iterable[Tensor]) -> None:
        self._names: set[object] = {"forward", "__call__"}
        self._own_names: set[object] = set()
        known = 0
        while known < len(self._names):  # A method found late may name an attribute passed earlier.
            known = len(self._names)
            self._readers: list[Callable[[Any], Any]] = []
            self._arguments: list[Any] = []
            self._is_named: list[bool] = []
            self._tables: list[Mapping[Any, Any]] = []
            self.blind_spot: str | None = None
            self._search(roots)
        self._place = _Place()
        for tensor in read:
            self._watch(_numbers, tensor)
        self._values = self._read()
        self._sizes, self._keys = list(map(len, self._tables)), self._named_keys()
        self._may_grow = [False] * len(self._tables)

    def _named_keys(self) -> list[set[object]]:
        return list(map(self._names.intersection, self._tables))

    def unchanged(self) -> bool:
        if (sizes := list(map(len, self._tables))) != self._sizes:
            pairs = zip(sizes, self._sizes, self._may_grow, strict=True)
            if self._named_keys() != self._keys or not all(a == b or may for a, b, may in pairs):
                return False
            self._sizes = sizes
        if all(map(is_, map(call, self._readers, self._arguments), self._values)):
            return True
        now = self._read()
        # Most are the very objects that they were, and only the others need a call each.
        others = compress(zip(now, self._values), map(is_not, now, self._values))  # noqa: B905
        return all(starmap(_same, others))

    def excuse(self) -> None:
        """The graph would be the same now, so what has changed and has no name is not read."""
        for index, same in reversed(list(enumerate(map(_same, self._read(), self._values)))):
            if not (same or self._is_named[index]):
                for column in (self._readers, self._arguments, self._is_named, self._values):
                    del column[index]
        for index, (table, size) in enumerate(zip(self._tables, self._sizes, strict=True)):
            self._may_grow[index] |= len(table) != size

    def _read(self) -> list[Any]:
        return list(map(call, self._readers, self._arguments))

    def _watch(self, reader: Callable[[Any], Any], argument: Any, is_named: bool = True) -> Any:
        value = reader(argument)
        self._readers.append(reader)
        self._arguments.append(argument)
        self._is_named.append(is_named and self._place.is_named)
        return value

    def _search(self, roots: Iterable[object]) -> None:
        seen = {}
        waiting = deque((root, _Place()) for root in roots)
        unnamed: deque[tuple[object, _Place]] = deque()
        while waiting or unnamed:
            value, place = (waiting or unnamed).popleft()
            if id(value) in seen or isinstance(value, (*PLAIN, Tensor)) or place.depth > _DEPTH:
                continue
            if isinstance(value, FunctionType):
                place = place._replace(is_own=_is_own(value))
            seen[id(value)], self._place = value, place
            self._others: list[object] = []
            if isinstance(value, nn.Module):
                waiting.extendleft((child, place) for child in value.children())
            onward = place._replace(depth=0 if place.is_own else place.depth + 1)
            found = [(each, onward) for each in self._reachable(value)]
            (waiting if place.is_named else unnamed).extend(found)
            unnamed.extend((each, onward._replace(is_named=False)) for each in self._others)

    def _reachable(self, value: Any) -> Iterator[Any]:
        if id(value) in _OUTSIDE:
            self._cannot_follow(_OUTSIDE[id(value)])
        elif isinstance(value, _GENERATORS):
            self._cannot_follow("random numbers from a generator of Python's or NumPy's")
        elif isinstance(value, FunctionType):
            yield from self._variables(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, _COLLECTIONS):
            if self._is_short(len(value)):
                yield from self._watch(tuple, value)
            else:
                self._watch(len, value)
        elif isinstance(value, np.ndarray):
            if self._is_short(value.size):
                self._watch(_as_bytes, value)
        elif isinstance(value, type):
            for owner in value.__mro__:
                if not _in_library(owner.__module__):
                    yield from self._entries(vars(owner), others=False)
        elif isinstance(value, ModuleType):
            if not _in_library(value.__name__):
                yield from self._entries(vars(value), others=False)
            elif value in (time, datetime, os):
                found = (each for key, each in vars(value).items() if key in self._own_names)
                yield from (each for each in found if id(each) in _OUTSIDE)
        else:
            yield from self._parts(value)

    def _parts(self, value: Any) -> Iterator[Any]:
        yield type(value)
        if isinstance(value, Iterator) and "next" in self._own_names:
            self._cannot_follow("the next item of an iterator")
        if isinstance(value, dict):
            # With none of its keys in the code, it is looped over, unpacked or indexed blindly.
            if not self._names.isdisjoint(value):
                yield from self._entries(value)
            elif self._is_short(len(value)):
                self._watch(tuple, value)
                yield from self._watch(_values_of, value)
        if isinstance(value, nn.Module):
            yield from self._settings(value)
        attributes = getattr(value, "__dict__", {})
        yield from self._entries(attributes, others=not isinstance(value, nn.Module))
        for owner in type(value).__mro__:
            if not _in_library(owner.__module__):
                for name, member in vars(owner).items():
                    if isinstance(member, MemberDescriptorType):
                        found = self._watch(partial(_slot, value), name, name in self._names)
                        yield from [found] * (name in self._names)

    def _is_short(self, length: int) -> bool:
        if length > _LONGEST:
            self._cannot_follow(f"a list, dict or array of over {_LONGEST:,} entries")
        return length <= (_LONGEST if self._place.is_named else _LONGEST_UNNAMED)

    def _cannot_follow(self, what: str) -> None:
        if self._place.is_named and self._place.is_own:
            self.blind_spot = what

    def _entries(self, table: Mapping[Any, Any], others: bool = True) -> Iterator[Any]:
        self._tables.append(table)
        for key in self._names.intersection(table):
            yield self._watch(table.get, key)
        if others and self._is_short(len(table)):
            for key in table.keys() - self._names:
                if isinstance(table[key], _DATA):
                    self._others.append(self._watch(table.get, key, is_named=False))

    def _settings(self, module: nn.Module) -> Iterator[Any]:
        """torch's code is not searched for names, so all that is public counts."""
        attributes = vars(module)
        for key in attributes.keys() - self._names:
            if not key.startswith("_"):
                yield self._watch(attributes.get, key)
        for table in (children_of(module), parameters_of(module)):
            self._tables.append(table)
        for key in children_of(module):
            self._watch(children_of(module).get, key)
        for param in module.parameters(recurse=False):
            self._watch(_requires_grad, param)
        for hooks in forward_hooks_of(module):
            self._watch(tuple, hooks)
            yield from hooks.values()

    def _variables(self, function: FunctionType) -> Iterator[Any]:
        if hasattr(function, "__wrapped__"):
            yield function.__wrapped__
        if _in_library(function.__globals__.get("__name__")):
            return
        read = set()
        for code in _codes(function.__code__):
            self._names.update(code.co_names, code.co_consts)
            if self._place.is_own:
                self._own_names.update(code.co_names)
            read |= {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
        for name in read & function.__globals__.keys():
            yield self._watch(function.__globals__.get, name)
        if "open" in read - function.__globals__.keys():
            yield open
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield self._watch(cell.__getattribute__, "cell_contents")
        yield from function.__defaults__ or ()
        yield from (function.__kwdefaults__ or {}).values()


def _is_own(function: FunctionType) -> bool:
    is_installed = function.__code__.co_filename.startswith(_INSTALLED)
    return not (is_installed or _in_library(function.__globals__.get("__name__")))


def _slot(owner: object, name: str) -> Any:
    return getattr(owner, name, None)


def _values_of(table: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(table.values())


def _numbers(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.flatten().tolist())


def _in_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, tuple):
        return len(now) == len(then) and (all(map(is_, now, then)) or all(map(_same, now, then)))
    return isinstance(now, PLAIN) and bool(now == then)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
