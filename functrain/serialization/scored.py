"""Whose weights a score belongs to, in a run that has an average or a copy of its model.

An average says when it is read, and `mean_metrics` says what it measured on which module. A score
that neither accounts for is left unknown, and then a look-up asks.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from torch import nn
from torch.optim.swa_utils import AveragedModel

from functrain.serialization.objects import Average, Overlay, module_of

_listeners: WeakSet["Scored"] = WeakSet()


def note_read(average: Average | None = None) -> None:
    """None stands for the average in a carry, which does not know its holder."""
    for each in _listeners:
        each._read.update(
            name
            for name, value in each._averages.items()
            if value is average or not (average or isinstance(value, Overlay))
        )


def note_measured(model: nn.Module, means: Mapping[str, float]) -> None:
    for each in _listeners:
        for value in means.values():
            each._measured.setdefault(value, set()).add(each._source_of(model))


class Scored:
    """`names` has the object that each metric came from: "" for the usual one, None if unknown."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._averages = {n: each for n, each in objects.items() if isinstance(each, Average)}
        modules = {n: m for n, each in objects.items() if (m := module_of(each)) is not None}
        usual = modules.pop("model", None)
        self._copies = {
            n: m for n, m in modules.items() if usual is not None and _are_alike(m, usual)
        }
        self._read: set[str] = set()
        self._measured: dict[float, set[str | None]] = {}
        self.names: dict[str, str | None] = {}
        if self._averages or self._copies:
            _listeners.add(self)

    def _source_of(self, model: nn.Module) -> str | None:
        ours = {id(each) for each in model.parameters()}

        def is_it(module: nn.Module) -> bool:
            return any(id(each) in ours for each in module.parameters())

        for name, average in self._averages.items():
            if isinstance(average, Overlay) and average._applied and is_it(average._model):
                return name
        if any(not isinstance(self._averages[name], Overlay) for name in self._read):
            return None  # a module that was made from a carry
        return next((name for name, module in self._copies.items() if is_it(module)), "")

    def begin(self) -> None:
        """An evaluation begins, so what was read or measured before is not part of it."""
        self._read.clear()
        self._measured.clear()

    def end(self, metrics: Mapping[str, float], *, was_watched: bool) -> None:
        """Unless it `was_watched` from `begin`, an average may have been read for other ends."""
        suspects = self._read | {n for n, m in self._copies.items() if isinstance(m, AveragedModel)}
        passes = set().union(*self._measured.values()) - {None}
        is_sole = was_watched and len(metrics) == len(self._read) == 1 and passes <= self._read
        otherwise = min(self._read) if is_sole else None if suspects else ""
        for name, value in metrics.items() if self in _listeners else ():
            sources = self._measured.get(value, {None})
            found = next(iter(sources)) if len(sources) == 1 else None
            self.names[name] = otherwise if found is None else found
        self.begin()

    def close(self) -> None:
        _listeners.discard(self)
        self._averages, self._copies = {}, {}


def _are_alike(one: nn.Module, other: nn.Module) -> bool:
    def shapes(module: nn.Module) -> list[Any]:
        return [None if nn.parameter.is_lazy(p) else p.shape for p in module.parameters()]

    return shapes(one) == shapes(other)
