"""Looks inside a loader, for what wrappers hide: datasets, samplers and private generators."""

import functools
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, DistributedSampler, Sampler

from functrain.tensors.rng import derive_seed

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, torch.Tensor, np.ndarray)
# A longer container holds samples, and not transforms or datasets.
_MOST_ITEMS, _MOST_PARTS = 256, 4096


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MOST_ITEMS else []
    if isinstance(value, FunctionType):
        found = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # a cell may be empty
                found.append(cell.cell_contents)
        return found
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__]
    return list(getattr(value, "__dict__", {}).values())


def generators(*roots: Any) -> list[Any]:
    """The random generators that these objects keep, in a fixed order, without the global ones."""
    shared = torch.default_generator, np.random.rand.__self__, random.random.__self__  # type: ignore[attr-defined]
    seen, queue, found = set(map(id, shared)), list(roots), []
    for value in queue:
        if id(value) in seen or isinstance(value, (*_OPAQUE, random.SystemRandom)):
            continue
        seen.add(id(value))
        if isinstance(value, _GENERATORS):
            found.append(value)
        elif len(seen) < _MOST_PARTS:
            queue += _contents(value)
    return found


def generators_of(loader: Any) -> list[Any]:
    """Those that loading a batch may draw from."""
    if type(loader) in (list, tuple):
        return []
    return generators(getattr(loader, "dataset", loader), getattr(loader, "collate_fn", None))


def states_of(found: Sequence[Any]) -> list[Any]:
    return [_state_of(each) for each in found]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        version, words, gaussian = generator.getstate()
        return "python", (version, np.array(words, dtype=np.uint32), gaussian)
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return "legacy", generator.get_state(legacy=False)
    return "torch", generator.get_state()


def put_back(found: Sequence[Any], states: Sequence[Any]) -> None:
    """Generators of other kinds than were saved belong to a changed dataset, and are left."""
    if [kind for kind, _ in states_of(found)] != [kind for kind, _ in states]:
        return
    for generator, (kind, state) in zip(found, states, strict=True):
        if kind == "python":
            generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
        elif kind == "numpy":
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


@contextmanager
def restored(found: Sequence[Any]) -> Iterator[None]:
    states = states_of(found)
    try:
        yield
    finally:
        put_back(found, states)


def reseed(found: Sequence[Any], seed: int) -> None:
    for index, generator in enumerate(found):
        own = derive_seed(seed, "generator", index)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own >> 31)


def samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None)
    inner = (getattr(each, "sampler", None) for each in (batch_sampler, sampler))
    found = {id(each): each for each in (batch_sampler, sampler, *inner) if each is not None}
    return list(found.values())


def sampler_generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(each, "generator", None) for each in (loader, *samplers(loader)))
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def splitting_sampler(loader: Any) -> Any:
    """The sampler that gives each rank its own part, as timm's do without being torch's."""
    for each in samplers(loader):
        ranks = getattr(each, "num_replicas", None) or getattr(each, "world_size", None)
        is_like_one = type(ranks) is int and ranks > 1 and type(getattr(each, "rank", None)) is int
        if is_like_one or isinstance(each, DistributedSampler):
            return each
    return None


def outermost_with(method: str, *roots: Any) -> list[Any]:
    """Those of these datasets or samplers that have it, or else those that they wrap."""
    seen, queue, found = set(), [each for each in roots if each is not None], []
    for value in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if hasattr(value, method):
            found.append(value)
        elif not isinstance(value, list | tuple):
            for part in _contents(value):
                group = _contents(part) if isinstance(part, dict | list | tuple) else [part]
                queue += [each for each in group if isinstance(each, Dataset | Sampler)]
    return found


def set_epoch(loader: Any, epoch: int) -> None:
    tell_epoch(epoch, loader, getattr(loader, "dataset", None), *samplers(loader))


def tell_epoch(epoch: int, *roots: Any) -> None:
    for each in outermost_with("set_epoch", *roots):
        each.set_epoch(epoch)


def counters(dataset: Any) -> dict[str, int]:
    """Its whole numbers, among which a dataset that counts its own epochs has that count."""
    return {k: v for k, v in getattr(dataset, "__dict__", {}).items() if type(v) is int}
