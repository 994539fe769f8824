"""The objects' settings as the program built them. It owns those, and a checkpoint owns the state.

They are those of optimizers, schedulers and averages, and which parameters are frozen.
"""

import inspect
import math
from collections.abc import Collection, Iterator, Mapping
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
from functrain.tensors.schedulers import (
    is_scheduler,
    schedulers_in,
    schedulers_of,
    set_rates_again,
    take_up_new_groups,
)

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
        self._originals = self._copies()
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

    def _copies(self) -> dict[tuple[str, str], Values]:
        return {
            (name, key): {k: _own(v) for k, v in holder.items()} if key else _arguments(holder)
            for name, key, _, holder in self._holders()
        }

    def take_as_loaded(self, names: Collection[str]) -> None:
        """A host has loaded these objects already, so they have the values of the checkpoint."""
        self._used.update(names)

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
        for each in self._objects.values():
            take_up_new_groups(each)
        self._originals = self._copies()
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

    def look_again(self, then: Settings) -> None:
        """A program may freeze layers after its host has loaded, and so did it the first time."""
        for name, flags in self._flags().items():
            saved = then.get(name, {}).get("", {}).get("built", {})
            if saved.get(_FROZEN) == _summary(flags):
                self._trained[name], self._built[name][""][_FROZEN] = flags, _summary(flags)

    def as_built(self) -> Settings:
        return {
            name: {
                key: {"built": values, "used": name in self._used} for key, values in groups.items()
            }
            for name, groups in self._built.items()
        }

    def recorded(self, hosted: Collection[str] = ()) -> dict[str, dict[str, Any]]:
        """For a checkpoint. A host knows the parameters of `hosted` optimizers only by position."""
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
        names = {id(each): name for name, each in named_parameters(self._objects).items()}
        for name, key, number, group in self._holders() if hosted else ():
            if key and name in hosted:
                parameters = [names.get(id(each)) for each in group.get("params", ())]
                record[name][key] |= {"number": number, "params": parameters}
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
    def loading(self, then: Settings, anew: Collection[str] = ()) -> Iterator[None]:
        """Around a load, or after a host's. The program then wins wherever it differs from `then`.

        The objects that begin `anew` have been given nothing.
        """
        self._freeze_as_saved(then)
        yield
        kept = {name: each for name, each in then.items() if name not in anew}
        for name, optimizer in self._objects.items():
            if is_optimizer(optimizer) and name in then:
                self._keep_ratios(name, then[name])
        for name, key, number, holder in self._holders():
            saved = counterpart(kept.get(name, {}), key, number) or {}
            built = self._built.get(name, {}).get(key, {})
            own = self._originals.get((name, key), {})
            for setting, value in built.items():
                was = saved.get("built", {}).get(setting, value)
                if name in self._used and value == saved.get("live", {}).get(setting, was):
                    built[setting] = value = was
                # A base that the run has moved stays so, unless the program has another now.
                is_new = value != was or setting not in saved.get("built", {})
                if (
                    key
                    and is_new
                    and INITIAL + setting in holder
                    and isinstance(value, int | float)
                ):
                    holder[INITIAL + setting] = value
                if value != was and key:
                    self._change(name, number, holder, setting, was, own)
                elif value != was and setting in own:
                    setattr(*own[setting])
                    set_rates_again(own[setting][0])
        for name, optimizer in self._objects.items():
            if is_optimizer(optimizer) and name in then:
                self._rejoin_schedulers(name, then, kept)

    def _keep_ratios(self, name: str, then: Mapping[str, Any]) -> None:
        """Groups that the run has added keep their ratio to the first, if that has a new rate."""
        was = next(iter(then.values()))["built"].get("lr")
        now = next(iter(self._built[name].values())).get("lr")
        if name in self._used or not (isinstance(was, float) and isinstance(now, float) and was):
            return
        for owner, key, _, group in self._holders():
            is_late = owner == name and key not in self._built[name]
            if is_late and INITIAL + "lr" in group and now != was:
                group[INITIAL + "lr"] *= now / was

    def _rejoin_schedulers(self, name: str, then: Settings, kept: Settings) -> None:
        """A scheduler and the groups that it drives must be at one point of its course."""
        schedulers = schedulers_of(self._objects[name], self._objects)
        going_on = [each for key, each in schedulers.items() if key in kept]
        is_gone = any(
            "class" in each.get("", {}).get("built", ()) and key not in self._objects
            for key, each in then.items()
        )
        first = next(iter(then[name].values()))
        base, live = first["built"].get("lr"), first.get("live", {}).get("lr")
        for owner, key, number, group in self._holders():
            if owner != name or not (own := self._originals.get((name, key))):
                continue
            if not going_on and (schedulers or is_gone):
                for setting in self._built[name][key].keys() & own.keys():
                    group[setting] = setting_in_place(own[setting], group.get(setting))
            elif going_on and base and not counterpart(kept.get(name, {}), key, number):
                rate = float(own[INITIAL + "lr" if INITIAL + "lr" in own else "lr"])
                for each in going_on:
                    take_up_new_groups(each)
                _set_base(going_on, number, rate)
                rate *= 1 if live is None else live / base
                group["lr"] = setting_in_place(rate, group["lr"])

    def _change(
        self, name: str, number: int, group: Values, setting: str, was: Any, own: Values
    ) -> None:
        value: Any = own.get(INITIAL + setting, own[setting])
        schedulers = list(schedulers_of(self._objects[name], self._objects).values())
        if setting == "lr" and schedulers and was:
            # torch's schedulers go on from the group's rate, or from their own copy of its base.
            _set_base(schedulers, number, float(value))
            value = float(group["lr"]) * float(value) / was
        group[setting] = setting_in_place(value, group.get(setting))


def has_settings(group: Mapping[str, Any], kind: type, saved: Mapping[str, Any]) -> bool:
    """Whether a group like this, in this `kind` of optimizer, was built as the `saved` one was."""
    now = {"class": kind.__name__, **_of_group(group, bases=True)}
    return all(now.get(key) == value for key, value in saved["built"].items())


def _set_base(schedulers: list[Any], number: int, rate: float) -> None:
    for scheduler in (inner for each in schedulers for inner in schedulers_in(each)):
        if number < len(getattr(scheduler, "base_lrs", ())):
            scheduler.base_lrs[number] = rate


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
    found |= {"class": type(value).__name__} if is_scheduler(value) else {}
    return {key: each for key, each in sorted(found.items()) if each is not ...}


def _arguments(value: Any) -> dict[str, tuple[Any, str, Any]]:
    """Where a scheduler, and each one inside it, keeps what it was built with."""
    found = {}
    for number, scheduler in enumerate(schedulers_in(value)):
        for key in _argument_names(scheduler) - _POSITIONS:
            names = (each for each in (key, f"{key}s", f"_{key}") if each in vars(scheduler))
            if attribute := next(names, None):
                place = f"{number}.{key}" if number else key
                found[place] = scheduler, attribute, vars(scheduler)[attribute]
    return found


def _argument_names(scheduler: Any) -> set[str]:
    if isinstance(scheduler, LRScheduler):
        return set(inspect.signature(type(scheduler)).parameters)
    # Other libraries keep what they derive from their arguments, and a load replaces that too.
    return {key for key in vars(scheduler) if not key.startswith("_")}


def _so_far(built: Values, value: Any) -> Values:
    """A scheduler's function may change where the run has not been."""

    def cut(each: Any) -> Any:
        if isinstance(each, dict):
            reached = max((getattr(e, "last_epoch", 0) for e in schedulers_in(value)), default=0)
            return {step: v for step, v in each.items() if int(step) < reached}
        return [cut(item) for item in each] if isinstance(each, list) else each

    return {key: cut(each) for key, each in built.items()}


def _summary(flags: Mapping[str, bool]) -> str:
    frozen = sorted(key for key, is_trained in flags.items() if not is_trained)
    mark = xxhash.xxh32_hexdigest(ascii(frozen).encode())
    return f"{len(frozen)} frozen, {mark[:4]}" if frozen else "none frozen"
