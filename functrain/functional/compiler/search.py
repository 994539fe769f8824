"""Finds the Python values that a trace may have read, for a `Watch`.

It starts from the variables of the code that ran, and goes along the attributes and keys that this
code names. What the code reads by computed names is watched whole.
"""

import gc
import inspect
import logging
import os
import random
import sys
import weakref
from abc import ABC
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from operator import attrgetter, call
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from functrain.functional.compiler.code import is_library, reads_of
from functrain.functional.compiler.execution import Execution
from functrain.functional.compiler.trees import PLAIN
from functrain.functional.compiler.watch import Cell
from functrain.tensors.torch_private import (
    GLOBAL_HOOKS,
    MODULE_TABLES,
    accumulation_hooks_of,
    backward_hooks_of,
    buffers_of,
    children_of,
    forward_hooks_of,
    gradient_hooks_of,
    parameters_of,
)

_LONGEST, _MOST_BYTES = 10_000, 2**20
# A longer collection inside an installed package is a registry, which only grows.
_LONGEST_REGISTRY = 32
_COLLECTIONS = list, tuple, deque, set, frozenset
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
_LEAVES = (*PLAIN, Tensor, np.generic)
# Of the classes that are written in C, those whose attributes are all of their state.
_TRANSPARENT = {"SimpleNamespace", "_local", "RLock", "lock", "Generic"}
_TRANSPARENT |= {"dict", "OrderedDict", "defaultdict", "mappingproxy", "list", "deque", "set"}
_TORCH_SETTINGS = torch.get_default_dtype, torch.are_deterministic_algorithms_enabled
_requires_grad = attrgetter("requires_grad")
_BARE = object, ABC, Generic, SimpleNamespace
_CACHED: Any = type(cache(print))
_ABSENT = object()


class _Found(NamedTuple):
    """A value, and how it was reached.

    `name` is the last attribute, variable or key, if the code has it. What is not `is_own` is the
    inner state of an installed package, of which all that cannot be watched counts as constant.
    """

    value: Any
    path: str
    name: object
    is_own: bool


class Search:
    """It leaves out all that is `constant`, by path.

    Attributes:
        cells: What to watch.
        empty: What has to stay empty, such as a module's hooks.
        blind_spots: What cannot be watched, described under its path.
        caches: Each `functools.cache` that now holds tensors of the trace, which have no values.
        may_have_written: Whether the trace may have changed something that is watched.
    """

    def __init__(self, execution: Execution, constant: Collection[str]) -> None:
        self._execution, self._constant = execution, constant
        self._names: set[object] = {"forward", "__call__", "training"}
        self._all_names: set[object] = set()
        self._loose: set[object] = set()
        self._opened: set[object] = set()
        for code, variables in execution.codes.items():
            reads = reads_of(code)
            is_foreign = is_library(variables.get("__name__"))
            (self._all_names if is_foreign else self._names).update(reads.names)
            self._loose |= reads.loose
            self._opened |= reads.opened - {*code.co_varnames, *code.co_cellvars, None}
            if None in reads.opened and execution.is_own(code, variables):
                self._opened.add(None)
        self._all_names |= self._names
        self.cells: list[Cell] = []
        self.caches: list[Any] = []
        codes = execution.codes.items()
        self.may_have_written = any(
            reads_of(c).may_write and execution.is_own(c, g) for c, g in codes
        )
        self.empty: list[Collection[Any]] = []
        self.blind_spots = {k: what for k, what in execution.outside.items() if k not in constant}
        self._seen: dict[object, object] = {}

    def watch(self, path: str, reader: Any, argument: Any, table: Any = None) -> Any:
        if isinstance(table, MappingProxyType):  # as a class shows its dict
            (table,) = gc.get_referents(table)
        self.cells.append(Cell(path, reader, argument, table if isinstance(table, dict) else None))
        return reader(argument)

    def run(self, roots: Mapping[str, object], read: Collection[Tensor]) -> None:
        """`read` are the tensors whose values became Python numbers."""
        for tensor in read:
            self.watch("a tensor's value", _numbers, tensor)
        for setting in _TORCH_SETTINGS:
            self.watch(setting.__name__, call, setting)
        for key in self._execution.environment if "os.environ" not in self._constant else ():
            self.watch("os.environ", os.environ.get if key else _items, key or os.environ)
        for is_own in (True, False):
            waiting = deque(self._globals(is_own))
            if is_own:
                waiting.extendleft(_Found(root, path, None, True) for path, root in roots.items())
                waiting.extend(self._hooks(_Found(None, "torch", None, True), GLOBAL_HOOKS))
            while waiting:
                found = waiting.popleft()
                if not isinstance(found.value, _LEAVES) and found.path not in self._constant:
                    waiting.extend(self._reachable(found))

    def _globals(self, is_own: bool) -> Iterator[_Found]:
        for code, variables in self._execution.codes.items():
            is_foreign = is_library(variables.get("__name__"))
            if is_foreign or self._execution.is_own(code, variables) != is_own:
                continue
            reads, start = reads_of(code), _Found(None, "", None, is_own)
            for name in reads.variables:
                if name in variables:
                    yield from self._entry(start, variables, name, name)
            for name in reads.imports:
                yield _Found(sys.modules.get(name), name, name, is_own)

    def _is_new(self, *key: object, value: object) -> bool:
        is_new = (key := (id(value), *key)) not in self._seen
        self._seen[key] = value
        return is_new

    def _entry(
        self, owner: _Found, table: Mapping[Any, Any], key: Any, path: str
    ) -> Iterator[_Found]:
        if path not in self._constant:
            value = table.get(key)
            if self._is_new("entry", key, value=table):
                self.watch(path, table.get, key, table)
            yield _Found(value, path, key if key in self._names else None, owner.is_own)

    def _reachable(self, found: _Found) -> Iterator[_Found]:
        value = found.value
        is_loose = isinstance(value, dict) and (found.name is None or found.name in self._loose)
        is_open = found.name in self._opened or None in self._opened
        if not self._is_new(is_loose, is_open, value=value):
            return
        if isinstance(value, _GENERATORS):
            self._cannot_follow(found._replace(is_own=True), "a generator of Python's or NumPy's")
        elif isinstance(value, FunctionType):
            yield from self._variables(found)
        elif isinstance(value, type):
            for owner in value.__mro__:
                if not is_library(owner.__module__):
                    yield from self._class(found, owner, is_open)
        elif isinstance(value, ModuleType):
            if not is_library(value.__name__):
                yield from self._named(found, vars(value), "{}.{}", is_open and found.is_own)
        elif (parts := _fixed_parts(value)) is not None:
            yield from (found._replace(value=part, name=None) for part in parts)
        elif isinstance(value, _CACHED):
            if getattr(inspect.unwrap(value), "__code__", None) in self._execution.makers:
                self.caches.append(value)
            yield found._replace(value=value.__wrapped__)
        else:
            yield from self._contents(found, is_loose)
            yield from self._attributes(found, is_open or type(value) in self._execution.opened)

    def _class(self, found: _Found, owner: type, is_open: bool) -> Iterator[_Found]:
        if self._is_new("class", is_open, value=owner):
            is_own = self._execution.is_own_module(owner.__module__)
            start = _Found(owner, owner.__name__, None, found.is_own and is_own)
            yield from self._named(start, vars(owner), "{}.{}", is_open)

    def _contents(self, found: _Found, is_loose: bool) -> Iterator[_Found]:
        value, path = found.value, found.path
        if isinstance(value, dict) and not is_loose:
            yield from self._named(found, value, "{}[{!r}]", False)
        elif isinstance(value, (dict, MappingProxyType, *_COLLECTIONS)):
            if len(value) > _LONGEST_REGISTRY and not found.is_own:
                self.watch(path, len, value)
            elif len(value) > _LONGEST:
                self._cannot_follow(found, f"a collection of over {_LONGEST:,} entries")
            elif isinstance(value, Mapping):
                for key, member in self._whole(path, value):
                    yield _Found(member, f"{path}[{key!r:.40}]", None, found.is_own)
            else:
                if not isinstance(value, tuple | frozenset):
                    self.watch(path, tuple, value)
                for index, member in enumerate(value):
                    yield _Found(member, f"{path}[{index}]", None, found.is_own)
        elif isinstance(value, ContextVar):
            yield found._replace(value=self.watch(path, value.get, None), name=None)
        elif isinstance(value, np.ndarray) and value.dtype.hasobject:
            yield found._replace(value=self.watch(path, _objects, value), name=None)
        elif (size := _size_in_bytes(value)) is not None:
            if size > _MOST_BYTES:
                self._cannot_follow(found, "an array of over 1 MiB")
            else:
                self.watch(
                    path, np.ndarray.tobytes if isinstance(value, np.ndarray) else bytes, value
                )
        elif isinstance(value, Iterator):
            self._cannot_follow(found, "an iterator or a file")
        elif any(map(_hides_state, type(value).__mro__)):
            self._cannot_follow(found, f"a {type(value).__name__}, whose state is not in Python")

    def _whole(self, path: str, table: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        self.watch(path, _items, table, table)
        return list(table.items())

    def _attributes(self, found: _Found, is_open: bool) -> Iterator[_Found]:
        value = found.value
        yield _Found(type(value), found.path, found.name if is_open else None, found.is_own)
        if isinstance(value, nn.Module):
            yield from self._module(found)
        elif found.is_own and id(value) in self._execution.writers:
            self.may_have_written = True
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            yield from self._named(found, attributes, "{}.{}", is_open)
        for owner in type(value).__mro__:
            for name, slot in vars(owner).items() if "__slots__" in vars(owner) else ():
                path = f"{found.path}.{name}"
                is_read = isinstance(slot, MemberDescriptorType) and (
                    is_open or name in self._names
                )
                if is_read and path not in self._constant:
                    yield _Found(
                        self.watch(path, partial(_slot, slot), value), path, name, found.is_own
                    )

    def _named(
        self, found: _Found, table: Mapping[Any, Any], form: str, is_open: bool
    ) -> Iterator[_Found]:
        # A library's code reads only objects of its own classes by name.
        kinds = (found.value if isinstance(found.value, type) else type(found.value)).__mro__
        is_foreign = any(is_library(each.__module__) for each in kinds if each not in _BARE)
        names = self._all_names if is_foreign else self._names
        if self._is_new("keys", is_open, value=table):
            keys = set if is_open and found.is_own else names.intersection
            self.watch(found.path, keys, table, table)
        skipped = MODULE_TABLES if isinstance(found.value, nn.Module) else ()
        for key in list(table):
            is_special = isinstance(key, str) and key.startswith("__") and key != "__wrapped__"
            is_data = not is_special or type(table[key]) is FunctionType
            if (is_open or key in names) and is_data and key not in skipped:
                yield from self._entry(found, table, key, form.format(found.path, key))

    def _module(self, found: _Found) -> Iterator[_Found]:
        module = found.value
        if not self._is_new("module", value=module):
            return
        for table in (children_of(module), parameters_of(module), buffers_of(module)):
            if table:
                self._whole(found.path, table)
            else:
                self.empty.append(table)
        for name, child in children_of(module).items():
            yield _Found(child, f"{found.path}.{name}", name, found.is_own)
        yield from self._hooks(found, (*forward_hooks_of(module), *backward_hooks_of(module)))
        for name, param in parameters_of(module).items():
            path = f"{found.path}.{name}"
            if param is not None and self.watch(path, _requires_grad, param):
                self.watch(path, accumulation_hooks_of, param)
                if (hooks := self.watch(path, gradient_hooks_of, param)) is not None:
                    yield from self._hooks(found._replace(path=path), [hooks])

    def _hooks(self, found: _Found, tables: Collection[Mapping[int, Any]]) -> Iterator[_Found]:
        for hooks in tables:
            if not hooks:
                self.empty.append(hooks)
                continue
            for _, hook in self._whole(f"the hooks of {found.path}", hooks):
                yield _Found(hook, f"{found.path}.hook", None, found.is_own)

    def _variables(self, found: _Found) -> Iterator[_Found]:
        function = found.value
        code, variables = function.__code__, function.__globals__
        if hasattr(function, "__wrapped__"):
            yield found._replace(value=function.__wrapped__)
        if code not in self._execution.codes:
            return
        is_own = self._execution.is_own(code, variables)
        # What an installed function closes over may be the user's, but nothing rebinds it.
        may_be_own = found.is_own and not is_library(variables.get("__name__"))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                value = cell.cell_contents
                if name not in self._constant and name != "__class__":
                    if is_own:
                        self.watch(name, _contents_of, cell)
                    yield _Found(value, name, name, may_be_own)
        names = code.co_varnames[: code.co_argcount][::-1]
        defaults = dict(zip(names, (function.__defaults__ or ())[::-1], strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            yield _Found(value, name, None, may_be_own)
        if is_own:
            yield from self._named(found, vars(function), "{}.{}", False)

    def _cannot_follow(self, found: _Found, what: str) -> None:
        if found.is_own:
            self.blind_spots[found.path] = what


_contents_of = attrgetter("cell_contents")


def _fixed_parts(value: Any) -> Collection[Any] | None:
    """What a callable of Python's own kinds stands for."""
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, BuiltinMethodType):
        return () if isinstance(value.__self__, ModuleType) else (value.__self__,)
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, weakref.ref):
        return (value(),)
    if isinstance(value, logging.Logger):
        return ()
    return None


def _hides_state(kind: type) -> bool:
    """Whether it is written in C, and is neither torch's nor a value that never changes."""
    is_in_c = getattr(vars(kind).get("__new__"), "__self__", None) is kind
    is_value = vars(kind).get("__hash__") is not None or hasattr(kind, "__get__")
    is_known = kind.__module__.startswith(("torch", "numpy", "pybind11", "operator"))
    return is_in_c and not (is_value or is_known or kind.__name__ in _TRANSPARENT)


def _size_in_bytes(value: Any) -> int | None:
    if isinstance(value, np.ndarray):
        return value.nbytes
    try:
        with memoryview(value) as view:
            return view.nbytes
    except TypeError:
        return None


def _slot(slot: MemberDescriptorType, owner: object) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _ABSENT


def _items(table: Mapping[Any, Any]) -> tuple[Any, ...]:
    return *table, *table.values()


def _objects(array: Any) -> tuple[Any, ...]:
    return tuple(array.flat)


def _numbers(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.flatten().tolist())
