"""The objects' settings as the program built them. It owns those, and a checkpoint owns the state.

They are those of optimizers, torch's schedulers and averages, and which parameters are frozen.
"""

import inspect
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import torch
import xxhash
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from functrain.checkpoint.program import Settings, counterpart
from functrain.serialization.objects import Overlay, is_optimizer, module_of, named_parameters
from functrain.tensors import schedule_free
from functrain.tensors.modules import plain_parameters, reshard
from functrain.tensors.optimizer_loading import setting_in_place
from functrain.tensors.param_groups import INITIAL, bare

_FROZEN, _FLIPPED = "requires_grad", "flipped"
# These say how an update is computed, and not what it is.
_NOT_SETTINGS = {"foreach", "fused", "capturable", "differentiable", schedule_free.MODE}
_POSITIONS = {"last_epoch", "verbose", "optimizer"}
_LAMBDA_STEPS = (0, 1, *(3**power for power in range(1, 13)))

Values = dict[str, Any]
# The objects of this process's runs. They may have the values that a run left them with.
_used: WeakValueDictionary[int, Any] = WeakValueDictionary()


class BuiltSettings:
    """Make it before anything is loaded."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._built = self._read(bases=True)
        self._trained = self._flags()
        self._used = {name for name, each in objects.items() if id(bare(each)) in _used}
        for each in map(bare, objects.values()):
            with suppress(TypeError):  # if it allows no weak reference
                _used[id(each)] = each

    def _holders(self) -> Iterator[tuple[str, str, int, Any]]:
        """Each parameter group under its key, and each other object under ""."""
        names = {id(each): name for name, each in named_parameters(self._objects).items()}
        for name, value in self._objects.items():
            if not is_optimizer(value):
                yield name, "", 0, value
                continue
            for number, group in enumerate(value.param_groups):
                known = (names[id(each)] for each in group.get("params", ()) if id(each) in names)
                yield name, min(known, default=f"#{number}"), number, group

    def _read(self, *, bases: bool) -> dict[str, dict[str, Values]]:
        found: dict[str, dict[str, Values]] = {}
        for module in self._modules().values():
            reshard(module)
        for name, key, _, holder in self._holders():
            if (values := _of_group(holder, bases) if key else _of_object(holder)) or key:
                kind = {"class": type(bare(self._objects[name])).__name__} if key else {}
                found.setdefault(name, {})[key] = kind | values
        return found

    def _modules(self) -> dict[str, nn.Module]:
        return {n: m for n, each in self._objects.items() if (m := module_of(each)) is not None}

    def _flags(self) -> dict[str, dict[str, bool]]:
        return {
            name: {key: each.requires_grad for key, each in plain_parameters(module).items()}
            for name, module in self._modules().items()
        }

    @contextmanager
    def rebuilding(self) -> Iterator[None]:
        """What a stage's handler changes counts as built, since a resume calls it again."""
        before, flags = self._read(bases=True), self._flags()
        yield
        built, self._built = self._built, self._read(bases=True)
        for name, groups in self._built.items():
            for key, values in groups.items():
                was, old = before.get(name, {}).get(key, {}), built.get(name, {}).get(key, {})
                values |= {k: old[k] for k in old if k in was and was[k] == values.get(k)}
        trained, self._trained = self._trained, self._flags()
        for name, now in self._trained.items():
            now |= {k: trained[name].get(k, now[k]) for k in now if flags[name].get(k) == now[k]}
            if _FROZEN in self._built.get(name, {}).get("", ()):
                self._built[name][""][_FROZEN] = _summary(now)

    def as_built(self) -> Settings:
        return {
            name: {
                key: {"built": values, "used": name in self._used} for key, values in groups.items()
            }
            for name, groups in self._built.items()
        }

    def recorded(self) -> dict[str, dict[str, Any]]:
        """For a checkpoint."""
        record: dict[str, dict[str, Any]] = {}
        for name, groups in self._read(bases=False).items():
            for key, live in groups.items():
                built = self._built.get(name, {}).get(key)
                entry: Values = {"built": {}, "late": True}
                if built is not None:
                    moved = {k: each for k, each in live.items() if each != built.get(k, each)}
                    entry = {"built": _so_far(built, self._objects[name]), "live": moved}
                record.setdefault(name, {})[key] = entry
        for name, flags in self._flags().items():
            was = self._trained[name]
            if flipped := [key for key, each in flags.items() if each != was.get(key, each)]:
                record[name][""][_FLIPPED] = flipped
        return record

    def _freeze_as_saved(self, then: Settings) -> None:
        """Flip the parameters that the run had, unless the program freezes others now."""
        for name, module in self._modules().items():
            saved = then.get(name, {}).get("", {})
            if _FLIPPED in saved and saved["built"].get(_FROZEN) == _summary(self._trained[name]):
                parameters = plain_parameters(module)
                for key in parameters.keys() & saved[_FLIPPED]:
                    parameters[key].requires_grad_(not self._trained[name][key])

    @contextmanager
    def loading(self, then: Settings) -> Iterator[None]:
        """Around a load. Afterwards the program has won wherever it differs from `then`."""
        self._freeze_as_saved(then)
        originals = {
            (name, key): {k: _own(v) for k, v in holder.items()} if key else _arguments(holder)
            for name, key, _, holder in self._holders()
        }
        yield
        for name, key, number, holder in self._holders():
            saved = counterpart(then.get(name, {}), key, number) or {}
            built, own = self._built.get(name, {}).get(key, {}), originals.get((name, key), {})
            for setting, value in built.items():
                was = saved.get("built", {}).get(setting, value)
                if name in self._used and value == saved.get("live", {}).get(setting, was):
                    built[setting] = value = was
                if key and INITIAL + setting in holder and isinstance(value, int | float):
                    holder[INITIAL + setting] = value
                if value != was and key:
                    self._change(name, number, holder, setting, was, own)
                elif value != was and setting in own:
                    setattr(*own[setting])

    def _change(
        self, name: str, number: int, group: Values, setting: str, was: Any, own: Values
    ) -> None:
        value: Any = own.get(INITIAL + setting, own[setting])
        optimizer = self._objects[name]
        schedulers = [
            e for e in self._objects.values() if getattr(e, "optimizer", None) is optimizer
        ]
        if setting == "lr" and schedulers and was:
            # torch's schedulers go on from the group's rate, or from their own copy of its base.
            for scheduler in (inner for each in schedulers for inner in _schedulers_in(each)):
                if number < len(getattr(scheduler, "base_lrs", ())):
                    scheduler.base_lrs[number] = float(value)
            value = float(group["lr"]) * float(value) / was
        group[setting] = setting_in_place(value, group.get(setting))


def _own(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value


def _plain(value: Any) -> Any:
    """A setting as JSON, or `...` for whatever else an object holds."""
    if isinstance(value, torch.Tensor):
        return _plain(value.item()) if not value.ndim else ...
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):  # MultiStepLR's milestones
        return _plain(sorted(value.items(), key=str))
    if callable(value) and not isinstance(value, type | nn.Module):
        return _values_of(value)
    if isinstance(value, list | tuple):
        items = list(map(_plain, value))
        return ... if any(each is ... for each in items) else items
    return value if value is None or isinstance(value, int | str) else ...


def _values_of(function: Any) -> Values:
    found = {}
    with suppress(Exception):  # past the end of a list, or no function of the step
        for step in _LAMBDA_STEPS:
            found[str(step)] = _plain(float(function(step)))
    return found


def _of_group(group: Mapping[str, Any], bases: bool) -> Values:
    keys = (k for k in group if isinstance(k, str) and not k.startswith((INITIAL, "param")))
    values = {k: group.get(INITIAL + k, group[k]) if bases else group[k] for k in keys}
    found = {key: _plain(each) for key, each in values.items() if not callable(each)}
    if bases and isinstance(betas := found.get("betas"), list):
        found["betas"] = [group.get(f"{INITIAL}beta{n}", each) for n, each in enumerate(betas, 1)]
    return {
        key: each for key, each in found.items() if each is not ... and key not in _NOT_SETTINGS
    }


def _of_object(value: Any) -> Values:
    if (module := module_of(value)) is not None:
        flags = {key: each.requires_grad for key, each in plain_parameters(module).items()}
        return {_FROZEN: _summary(flags)}
    if isinstance(value, Overlay):
        return value._settings()
    found = {key: _plain(each) for key, (_, _, each) in _arguments(value).items()}
    found |= {"class": type(value).__name__} if isinstance(value, LRScheduler) else {}
    return {key: each for key, each in sorted(found.items()) if each is not ...}


def _arguments(value: Any) -> dict[str, tuple[Any, str, Any]]:
    """Where a scheduler, and each one inside it, keeps what it was built with."""
    found = {}
    for number, scheduler in enumerate(_schedulers_in(value)):
        for key in inspect.signature(type(scheduler)).parameters.keys() - _POSITIONS:
            names = (each for each in (key, f"{key}s", f"_{key}") if each in vars(scheduler))
            if attribute := next(names, None):
                place = f"{number}.{key}" if number else key
                found[place] = scheduler, attribute, vars(scheduler)[attribute]
    return found


def _so_far(built: Values, value: Any) -> Values:
    """A scheduler's function may change where the run has not been."""

    def cut(each: Any) -> Any:
        if isinstance(each, dict):
            return {step: v for step, v in each.items() if int(step) < value.last_epoch}
        return [cut(item) for item in each] if isinstance(each, list) else each

    return {key: cut(each) for key, each in built.items()}


def _schedulers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, LRScheduler):
        yield value
        for held in vars(value).values():
            for each in held if isinstance(held, list | tuple) else ():
                yield from _schedulers_in(each)


def _summary(flags: Mapping[str, bool]) -> str:
    frozen = sorted(key for key, is_trained in flags.items() if not is_trained)
    mark = xxhash.xxh32_hexdigest(ascii(frozen).encode())
    return f"{len(frozen)} frozen, {mark[:4]}" if frozen else "none frozen"
