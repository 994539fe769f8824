"""What a dataset or a sampler remembers without a state dict: generators, counters and orders."""

import inspect
import io
import operator
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from functrain.tensors.rng import derive_seed

_NUMBERS = (bool, int, float)
_LONGEST_LIST = 10_000
_ABSENT = object()

#: For each object, by attribute: a number, or a list's "numbers", its "order" or only its "length".
Moves = Sequence[Mapping[str, Any]]


def states_of(generators: Sequence[Any]) -> list[Any]:
    return [_state_of(each) for each in generators]


def _kind_of(generator: Any) -> str:
    if isinstance(generator, random.Random):
        return "python"
    if isinstance(generator, np.random.Generator):
        return "numpy"
    return "legacy" if isinstance(generator, np.random.RandomState) else "torch"


def _state_of(generator: Any) -> Any:
    match kind := _kind_of(generator):
        case "python":
            version, words, gaussian = generator.getstate()
            return kind, (version, np.array(words, dtype=np.uint32), gaussian)
        case "numpy":
            return kind, generator.bit_generator.state
        case "legacy":
            return kind, generator.get_state(legacy=False)
    return kind, generator.get_state()


def put_back(generators: Sequence[Any], states: Sequence[Any]) -> None:
    """As far as their kinds agree. Any further ones are new, or belong to a changed dataset."""
    for generator, (kind, state) in zip(generators, states, strict=False):
        if kind != _kind_of(generator):
            return
        if kind == "python":
            generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
        elif kind == "numpy":
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


@contextmanager
def restored(generators: Sequence[Any]) -> Iterator[None]:
    states = states_of(generators)
    try:
        yield
    finally:
        put_back(generators, states)


def reseed(generators: Sequence[Any], seed: int) -> None:
    for index, generator in enumerate(generators):
        own = derive_seed(seed, "generator", index)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own >> 31)


class Attributes:
    """The attributes that these objects have now, to tell later how they have moved."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._objects = list(objects)
        self._built = [dict(_attributes(each)) for each in self._objects]
        self._items = {
            id(value): list(value)
            for built in self._built
            for value in built.values()
            if type(value) is list and len(value) <= _LONGEST_LIST
        }

    def moves(self, objects: Iterable[Any] | None = None) -> list[dict[str, Any]]:
        """Of the objects, or of their copies."""
        return [
            {name: move for name, move in self._changes(each, built) if move is not None}
            for each, built in self._with_built(objects)
        ]

    def has_more(self) -> bool:
        """Whether anything has changed that `put_back` could not bring about, such as a cache."""
        found = [move for pair in self._with_built(None) for _, move in self._changes(*pair)]
        is_lost = any(each is None or _is_length(each) for each in found)
        return is_lost or self.has_iterator()

    def has_iterator(self) -> bool:
        return any(map(holds_iterator, self._objects))

    def put_back(self, moves: Moves, objects: Iterable[Any] | None = None) -> None:
        for (each, built), moved in zip(self._with_built(objects), moves, strict=False):
            for name, move in moved.items():
                if not isinstance(move, dict):
                    vars(each)[name] = move
                elif "numbers" in move:
                    vars(each)[name] = list(move["numbers"])
                elif "order" in move:
                    items = self._items.get(id(built.get(name)), ())
                    if len(items) == len(move["order"]):
                        vars(each)[name] = [items[index] for index in move["order"]]

    def reset(self) -> None:
        for each, built in self._with_built(None):
            if attributes := _attributes(each):
                attributes.clear()
                attributes.update(built)
            for value in built.values():
                if id(value) in self._items:
                    value[:] = self._items[id(value)]

    def _with_built(self, objects: Iterable[Any] | None) -> Iterator[tuple[Any, dict[str, Any]]]:
        return zip(self._objects if objects is None else objects, self._built, strict=False)

    def _changes(self, each: Any, built: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Each attribute that has changed, with its move, or None if it has none."""
        for name, value in _attributes(each).items():
            old = built.get(name, _ABSENT)
            if type(value) in _NUMBERS:
                if type(old) not in _NUMBERS or old != value:
                    yield name, value
            elif type(value) is list and len(value) <= _LONGEST_LIST:
                if (move := _move_of(value, self._items.get(id(old)))) is not _ABSENT:
                    yield name, move
            elif value is not old and not _is_spent(value):
                yield name, {"length": len(value)} if type(value) is list else None


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _is_length(move: Any) -> bool:
    return isinstance(move, dict) and "length" in move


def _move_of(items: list[Any], old: list[Any] | None) -> Any:
    if old is not None and len(old) == len(items):
        if all(map(operator.is_, old, items)):
            return _ABSENT
        # As places, since the items may be paths that another machine has elsewhere.
        places = {id(each): index for index, each in enumerate(old)}
        if all(id(each) in places for each in items):
            return {"order": [places[id(each)] for each in items]}
    return {"numbers": list(items)} if all(type(e) in _NUMBERS for e in items) else None


def _is_spent(value: Any) -> bool:
    """What a pass leaves behind that the next cannot depend on."""
    if isinstance(value, io.IOBase):
        return value.closed
    if inspect.isgenerator(value):
        return inspect.getgeneratorstate(value) == inspect.GEN_CLOSED
    return value is None or isinstance(value, str)


def holds_iterator(value: Any) -> bool:
    """One with more to give, from which a later pass may go on."""
    found = (each for each in _attributes(value).values() if isinstance(each, Iterator))
    return any(
        not (isinstance(each, io.IOBase) or _is_spent(each)) and operator.length_hint(each, 1)
        for each in found
    )
