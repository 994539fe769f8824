"""Notices when a Python value that a graph was traced with has changed since.

A trace bakes in such values as a dropout rate or an annealed weight. Most are in dicts, and Python
numbers each change to a dict, so those are read again only when that number has moved.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import chain, compress
from operator import call, eq, is_, ne
from typing import Any, NamedTuple

import numpy as np

from functrain.functional.compiler.compiler_private import dict_version
from functrain.functional.compiler.trees import PLAIN

_VALUES = (*PLAIN, np.generic, set)


class Cell(NamedTuple):
    """`reader(argument)` gives the value. If it has a `table`, it changes only with that."""

    path: str
    reader: Callable[[Any], Any]
    argument: Any
    table: dict[Any, Any] | None = None


class _Cells:
    def __init__(self, cells: Collection[Cell]) -> None:
        self.paths = [cell.path for cell in cells]
        self.readers = [cell.reader for cell in cells]
        self.arguments = [cell.argument for cell in cells]
        self.values = self.read()

    def read(self) -> list[Any]:
        return list(map(call, self.readers, self.arguments))

    def unchanged(self) -> bool:
        if all(map(is_, map(call, self.readers, self.arguments), self.values)):
            return True
        return all(map(_same, self.read(), self.values))

    def drop_scratch(self) -> None:
        for index, now in reversed(list(enumerate(self.read()))):
            if not _same(now, self.values[index]) and _alike(now, self.values[index]):
                for column in (self.paths, self.readers, self.arguments, self.values):
                    del column[index]


class _Collections(_Cells):
    """Lists and the like, whose members it compares all in one go."""

    def unchanged(self) -> bool:
        members = map(chain.from_iterable, (self.arguments, self.values))
        has_sizes = all(map(eq, map(len, self.arguments), map(len, self.values)))
        return (has_sizes and all(map(is_, *members))) or super().unchanged()


class Watch:
    """Over `cells`, and over collections that have to stay `empty`."""

    def __init__(self, cells: Iterable[Cell], empty: Collection[Collection[Any]]) -> None:
        by_table = defaultdict(list)
        for cell in cells:
            by_table[id(cell.table)].append(cell)
        others, self._empty = by_table.pop(id(None), []), empty
        lists = _Collections([cell for cell in others if cell.reader is tuple])
        singles = _Cells([cell for cell in others if cell.reader is not tuple])
        self._others = [each for each in (lists, singles) if each.paths]
        self._tables: list[Any] = [own[0].table for own in by_table.values()]
        self._in_tables = list(map(_Cells, by_table.values()))
        self._versions = list(map(dict_version, self._tables))

    def unchanged(self) -> bool:
        if (versions := list(map(dict_version, self._tables))) != self._versions:
            touched = compress(self._in_tables, map(ne, versions, self._versions))
            if not all(map(_Cells.unchanged, touched)):
                return False
            self._versions = versions
        for cells in self._others:
            if not cells.unchanged():
                return False
        return not any(self._empty)

    def changes(self) -> list[str]:
        return [
            path
            for cells in (*self._in_tables, *self._others)
            for path, now, then in zip(cells.paths, cells.read(), cells.values, strict=True)
            if not _same(now, then)
        ]

    def drop_scratch(self) -> None:
        """After a second trace: what each trace fills with new tensors is none of its input."""
        for cells in (*self._in_tables, *self._others):
            cells.drop_scratch()


def _same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, tuple):
        return len(now) == len(then) and (all(map(is_, now, then)) or all(map(_same, now, then)))
    return isinstance(now, _VALUES) and (bool(now == then) or (now != now and then != then))


def _alike(now: Any, then: Any) -> bool:
    """Whether they differ in nothing but which tensors and objects they hold."""
    if isinstance(now, tuple | list) and type(now) is type(then):
        return len(now) == len(then) and all(map(_alike, now, then))
    return _same(now, then) or (type(now) is type(then) and not isinstance(now, _VALUES))
