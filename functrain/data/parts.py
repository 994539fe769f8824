"""Looks inside a loader, for what wrappers hide: datasets, samplers and private generators."""

import functools
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, torch.Tensor, np.ndarray)
_CONTAINERS = (dict, list, tuple)
_WRAPPED, _PLAIN = (Dataset, Sampler), {bool, int, float, str, type(None)}
_KNOWN_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "functrain"}
# A longer container holds samples, and not transforms or datasets.
_MOST_ITEMS, _MOST_PARTS = 256, 4096


def contents(value: Any) -> list[Any]:
    if isinstance(value, _CONTAINERS):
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


def held(*roots: Any) -> list[Any]:
    """These objects and all that they hold, in a fixed order."""
    return _walk(list(roots), set(), contents)


def reachable(*roots: Any) -> list[Any]:
    """What they hold, and then what their code names: globals, and their classes' attributes."""
    seen: set[int] = set()
    found = _walk(list(roots), seen, contents)
    named = [each for value in found for each in _named_by(value)]
    return found + _walk(named, seen, _followed)


def _walk(queue: list[Any], seen: set[int], inside: Callable[[Any], list[Any]]) -> list[Any]:
    found = []
    for value in queue:
        if not (id(value) in seen or isinstance(value, _OPAQUE)):
            seen.add(id(value))
            found.append(value)
            if len(seen) < _MOST_PARTS and not isinstance(value, _GENERATORS):
                queue += inside(value)
    return found


def _followed(value: Any) -> list[Any]:
    """A global may be anything, such as a logger, and only some things take part in loading."""
    takes_part = callable(value) or isinstance(value, (*_CONTAINERS, Dataset))
    is_users = not _is_installed(getattr(sys.modules.get(type(value).__module__), "__file__", ""))
    is_followed = takes_part or (is_users and not _is_known(type(value).__module__))
    return contents(value) + _named_by(value) if is_followed else []


def _named_by(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__func__]
    if not isinstance(value, FunctionType):
        classes = (each for each in type(value).__mro__ if not _is_known(each.__module__))
        attributes = (each for kind in classes for each in vars(kind).values())
        return [each.__func__ if type(each) is staticmethod else each for each in attributes]
    if _is_known(value.__module__ or ""):
        return []
    names, scope = _names_in(value.__code__), value.__globals__
    found = [scope[name] for name in names if name in scope]
    modules = [vars(e) for e in found if isinstance(e, ModuleType) and not _is_known(e.__name__)]
    found += [module[name] for module in modules for name in names if name in module]
    if _is_installed(value.__code__.co_filename):  # following a library would lead through it all
        return [each for each in found if isinstance(each, _GENERATORS)]
    return found


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if type(each) is CodeType for name in _names_in(each))
    return *code.co_names, *inner


def _is_known(module: str) -> bool:
    return module.partition(".")[0] in _KNOWN_PACKAGES


def _is_installed(file: str | None) -> bool:
    return any(folder in (file or "") for folder in ("site-packages", "dist-packages"))


def generators(*roots: Any) -> list[Any]:
    """The random generators that these objects use, in a fixed order, without the global ones."""
    shared = torch.default_generator, np.random.rand.__self__, random.random.__self__  # type: ignore[attr-defined]
    found = (each for each in reachable(*roots) if isinstance(each, _GENERATORS))
    return [e for e in found if e not in shared and not isinstance(e, random.SystemRandom)]


def dataset_of(loader: Any) -> Any:
    return loader.dataset if isinstance(loader, DataLoader) else loader


def generators_of(loader: Any) -> list[Any]:
    """Those that loading a batch may draw from."""
    if type(loader) in (list, tuple):
        return []
    return generators(getattr(loader, "dataset", loader), getattr(loader, "collate_fn", None))


def samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None)
    inner = getattr(batch_sampler, "sampler", None), getattr(sampler, "sampler", None)
    return list({id(e): e for e in (batch_sampler, sampler, *inner) if e is not None}.values())


def sampler_generators(loader: Any, its_samplers: list[Any]) -> list[torch.Generator]:
    """Those that torch's samplers take as `generator=`."""
    found = []
    for each in (loader, *its_samplers):
        generator = getattr(each, "generator", None)
        if generator and isinstance(generator, torch.Generator) and generator not in found:
            found.append(generator)
    return found


def splitting_sampler(among: list[Any]) -> Any:
    """The sampler that gives each rank its own part, as timm's do without being torch's."""
    for each in among:
        ranks = getattr(each, "num_replicas", None) or getattr(each, "world_size", None)
        is_like_one = type(ranks) is int and ranks > 1 and type(getattr(each, "rank", None)) is int
        if is_like_one or isinstance(each, DistributedSampler):
            return each
    return None


def nested(*roots: Any, stop: str | None = None) -> list[Any]:
    """These datasets or samplers, and those that they wrap, unless the wrapper has `stop`."""
    found, queue = {}, [each for each in roots if each is not None]
    for value in queue:
        if id(value) in found:
            continue
        found[id(value)] = value
        if isinstance(value, (list, tuple)) or (stop and hasattr(value, stop)):
            continue
        for part in contents(value):
            if type(part) in _PLAIN:
                continue
            if isinstance(part, _WRAPPED):
                queue.append(part)
            elif isinstance(part, _CONTAINERS):
                queue += [each for each in contents(part) if isinstance(each, _WRAPPED)]
    return list(found.values())


def outermost_with(method: str, *roots: Any) -> list[Any]:
    """Those of these datasets or samplers that have it, or else those that they wrap."""
    return [each for each in nested(*roots, stop=method) if hasattr(each, method)]


def tell_epoch(epoch: int, *roots: Any) -> None:
    for each in outermost_with("set_epoch", *roots):
        each.set_epoch(epoch)
