"""Notices when a Python value that a graph was traced with has changed since.

A trace bakes in such values as a dropout rate or an annealed weight. This finds the places that
they can be seen to come from, so that a change traces again instead of going unnoticed.
"""

import dis
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from operator import call, is_
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from functrain.functional.compiler.trees import PLAIN
from functrain.tensors.torch_private import forward_hooks_of

_DEPTH = 8
_LONGEST_SEQUENCE = 64
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "functrain"}


class Watch:
    """Follows the roots' variables, and every attribute and key whose name occurs in their code.

    `read` are the tensors whose values became Python numbers.
    """

    def __init__(self, roots: Iterable[object], read: Iterable[Tensor]) -> None:
        self._names: set[object] = {"forward", "__call__"}
        known = 0
        while known < len(self._names):  # A method found late may name an attribute passed earlier.
            known = len(self._names)
            self._readers: list[Callable[[Any], Any]] = []
            self._arguments: list[Any] = []
            self._tables: list[Mapping[Any, Any]] = []
            self._search(roots)
        for tensor in read:
            self._watch(_numbers, tensor)
        self._values = self._read()
        self._sizes, self._keys = list(map(len, self._tables)), self._named_keys()

    def _named_keys(self) -> list[set[object]]:
        return list(map(self._names.intersection, self._tables))

    def unchanged(self) -> bool:
        if (sizes := list(map(len, self._tables))) != self._sizes:
            if self._named_keys() != self._keys:
                return False
            self._sizes = sizes
        now = self._read()
        return all(map(is_, now, self._values)) or all(map(_same, now, self._values))

    def _read(self) -> list[Any]:
        return list(map(call, self._readers, self._arguments))

    def _watch(self, reader: Callable[[Any], Any], argument: Any) -> Any:
        value = reader(argument)
        self._readers.append(reader)
        self._arguments.append(argument)
        return value

    def _search(self, roots: Iterable[object]) -> None:
        seen = {}
        waiting = deque((root, 0) for root in roots)
        while waiting:
            value, depth = waiting.popleft()
            if id(value) in seen or depth > _DEPTH or isinstance(value, (*PLAIN, Tensor)):
                continue
            seen[id(value)] = value
            if isinstance(value, nn.Module):
                waiting.extendleft((child, depth) for child in value.children())
            waiting.extend((found, depth + 1) for found in self._reachable(value))

    def _reachable(self, value: Any) -> Iterator[Any]:
        if isinstance(value, FunctionType):
            yield from self._variables(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, list | tuple | deque | set):
            if len(value) <= _LONGEST_SEQUENCE:
                yield from self._watch(tuple, value)
            else:
                self._watch(len, value)
        elif isinstance(value, type):
            for owner in value.__mro__:
                if not _in_library(owner.__module__):
                    yield from self._entries(vars(owner))
        elif not (isinstance(value, ModuleType) and _in_library(value.__name__)):
            yield type(value)
            if isinstance(value, dict):
                yield from self._entries(value)
                # With none of its keys in the code, it is looped over, unpacked or indexed blindly.
                if len(value) <= _LONGEST_SEQUENCE and self._names.isdisjoint(value):
                    self._watch(tuple, value)
                    yield from self._watch(_values_of, value)
            if isinstance(value, nn.Module):
                yield from self._settings(value)
            yield from self._entries(getattr(value, "__dict__", {}))
            yield from self._slots(value)

    def _slots(self, value: object) -> Iterator[Any]:
        for owner in type(value).__mro__:
            if not _in_library(owner.__module__):
                for name, member in vars(owner).items():
                    if name in self._names and isinstance(member, MemberDescriptorType):
                        yield self._watch(partial(_slot, value), name)

    def _entries(self, table: Mapping[Any, Any]) -> Iterator[Any]:
        self._tables.append(table)
        for key in self._names.intersection(table):
            yield self._watch(table.get, key)

    def _settings(self, module: nn.Module) -> Iterator[Any]:
        """torch's code is not searched for names, so all that is public counts."""
        attributes = vars(module)
        for key in attributes.keys() - self._names:
            if not key.startswith("_"):
                yield self._watch(attributes.get, key)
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
            read |= {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
        for name in read & function.__globals__.keys():
            yield self._watch(function.__globals__.get, name)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield self._watch(cell.__getattribute__, "cell_contents")
        yield from function.__defaults__ or ()
        yield from (function.__kwdefaults__ or {}).values()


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
        return len(now) == len(then) and all(map(_same, now, then))
    return isinstance(now, PLAIN) and bool(now == then)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
