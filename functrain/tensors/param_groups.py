"""Applies `SetRate` to parameter groups."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from functrain.core import checks
from functrain.core.effects import SetRate
from functrain.core.state import ScheduleState, TrainState
from functrain.errors import EffectError
from functrain.tensors import schedule_free
from functrain.tensors.optimizer_loading import setting_in_place
from functrain.tensors.own_rate import OwnRate

_BETAS = {"beta1": 0, "beta2": 1}
# Each group keeps the value it was built with under this prefix, as torch's schedulers do.
_INITIAL = "initial_"
_INITIAL_RATE = _INITIAL + "lr"
_FAR_ABOVE = 5


def is_optimizer(value: object) -> bool:
    return hasattr(value, "param_groups")


class Optimizers:
    """The objects that have `param_groups`. Create this before any checkpoint is loaded.

    `sweeping` says that the rates are meant to go far above those that the groups were built with.
    """

    def __init__(self, objects: Mapping[str, Any], *, sweeping: bool = False) -> None:
        self._warns_of_high_rates = not sweeping
        self._all = {name: each for name, each in objects.items() if is_optimizer(each)}
        self._first: Any = next(iter(self._all.values()), None)
        self._claimed: set[tuple[str, str, int | None]] = set()
        self._is_alone = len(self._all) == 1  # and with no narrower schedule
        self._as_built = self.settings()
        # The settings that a resume found where a schedule had left them, until one sets them.
        self._left: set[tuple[str, int, str]] = set()
        self.own_rate = OwnRate()

    def applied_rate(self) -> Any:
        """The first group's rate, as a float or a tensor, or None. It is read for the log alone."""
        if self._first is None:
            self.own_rate.stop_watching()  # a step has been taken without one
            return self.own_rate.value
        return self._first.param_groups[0].get("lr")

    def applied_rates(self) -> Any:
        """The same, but with several optimizers a dict of each one's."""
        if len(self._all) < 2:
            return self.applied_rate()
        return {name: each.param_groups[0].get("lr") for name, each in self._all.items()}

    def after_new_stage(self) -> None:
        """Its handler may have added groups, and the last stage's schedules are gone."""
        for name, groups in self.settings().items():
            self._as_built[name] += groups[len(self._as_built[name]) :]
        self._claimed.clear()

    def settings(self) -> dict[str, list[dict[str, Any]]]:
        """A copy of every group's settings."""
        return {
            name: [
                {key: _copy(value) for key, value in group.items() if key != "params"}
                for group in optimizer.param_groups
            ]
            for name, optimizer in self._all.items()
        }

    def put_back(self, settings: Mapping[str, list[dict[str, Any]]]) -> None:
        for name, groups in settings.items():
            for group, kept in zip(self._all[name].param_groups, groups, strict=False):
                for key, value in kept.items():
                    if key == schedule_free.MODE:  # it says which weights the model has now
                        continue
                    group[key] = setting_in_place(value, group.get(key))

    def after_new_weights(self) -> None:
        """The weights have been restored without the optimizers' state."""
        for optimizer in self._all.values():
            schedule_free.restart_from_weights(optimizer)

    def as_built(self) -> dict[str, list[dict[str, str]]]:
        """The settings that this program gave, as text for a checkpoint."""
        return {
            name: [
                {
                    key: repr(group.get(_INITIAL + key, value))
                    for key, value in group.items()
                    if type(value) in (bool, int, float, tuple) and not key.startswith(_INITIAL)
                }
                for group in groups
            ]
            for name, groups in self._as_built.items()
        }

    def after_resume(
        self, built_then: Mapping[str, list[dict[str, str]]], state: TrainState
    ) -> None:
        """Take the groups' ratios from this program, and not from the one that saved."""
        built_now = self.as_built()
        rates = state.schedule if state.schedule.position == state.step else ScheduleState()
        for name, optimizer in self._all.items():
            for index, built in enumerate(self._as_built[name]):
                group = optimizer.param_groups[index]
                for key in [key for key in group if key.startswith(_INITIAL)]:
                    setting = key.removeprefix(_INITIAL)
                    if key in built or _has(built, setting):
                        group[key] = built[key] if key in built else float(_get(built, setting))
                if index < len(built_then.get(name, ())):
                    then, now = built_then[name][index], built_now[name][index]
                    _warn_of_changes(name, group, then, now)
                    # A policy that sets the rate only now and then may rely on the checkpoint's.
                    is_missed = bool(rates.targeted) or then.get("lr") != now.get("lr")
                    with_rate = rates.value is not None or (is_missed and _INITIAL_RATE in group)
                    moved = _moved(group, built, with_rate=with_rate)
                    self._left.update((name, index, setting) for setting in moved)

    def after_start(self, *, trains_on: bool) -> None:
        """Every schedule has now set its values, so what is left has lost its schedule."""
        left, self._left = sorted(self._left), set()
        firsts = {(name, setting): index for name, index, setting in reversed(left)}
        for (name, setting), index in firsts.items() if trains_on else ():
            value = float(_get(self._all[name].param_groups[index], setting))
            warnings.warn(
                f"no schedule sets the {setting} of {name!r} now, so it stays at {value:g}, where "
                "the last one left it. To change it, use follow_schedule.",
                stacklevel=2,
            )

    def apply(self, effect: SetRate) -> None:
        if effect.group is None and effect.optimizer is None and self._is_alone and not self._left:
            # The usual case, in brief: one group, with a plain rate that was set before.
            groups = self._first.param_groups
            is_plain = effect.setting == "lr" and _INITIAL_RATE in groups[0]
            if is_plain and len(groups) == 1 and type(groups[0]["lr"]) is float:
                groups[0]["lr"] = effect.value
                return
        if not self._all and (effect.setting, effect.group, effect.optimizer) == ("lr", None, None):
            self.own_rate.set(effect.value)
            return
        groups = self._select(effect)
        setting = effect.setting
        built = [built_with(group, setting) for _, _, group in groups]
        for place, (name, index, group) in enumerate(groups):
            self._left.discard((name, index, setting))
            if not (self._claimed and self._has_own_schedule(effect, name, index)):
                factor = ratio(built, place, setting, EffectError)
                set_value(group, setting, effect.value if factor == 1 else effect.value * factor)
                is_high = factor > 1 and effect.value > _FAR_ABOVE * built[0]
                if is_high and setting == "lr" and self._warns_of_high_rates:
                    self._warn_of_high_rate(groups, built, effect.value)

    def _warn_of_high_rate(self, groups: Sequence[Any], built: Sequence[Any], value: float) -> None:
        self._warns_of_high_rates = False
        highest = max(range(len(built)), key=built.__getitem__)
        name, index, _ = groups[highest]
        warnings.warn(
            f"parameter group {index} of {name!r} was built with lr={float(built[highest]):.3g}, "
            f"and the schedule takes it to {float(value * built[highest] / built[0]):.3g}. A "
            f"schedule gives the rate of the first group, built with {float(built[0]):.3g}, and "
            "the others keep their ratio to it. Put the group that the schedule is for first, or "
            "build the groups with their peak rates.",
            stacklevel=2,
        )

    def _select(self, effect: SetRate) -> list[tuple[str, int, dict[str, Any]]]:
        if not self._all:
            raise EffectError(
                f"a policy sets {effect.setting!r}, but there is no optimizer to set it on. "
                "Pass objects={..., 'optimizer': optimizer}."
            )
        if effect.optimizer is not None and effect.optimizer not in self._all:
            raise EffectError(
                f"a policy names the optimizer {effect.optimizer!r}, which is not in objects. "
                + checks.alternatives(effect.optimizer, self._all)
            )
        groups = [
            (name, index, group)
            for name, optimizer in self._all.items()
            if effect.optimizer in (None, name)
            for index, group in enumerate(optimizer.param_groups)
            if effect.group in (None, index)
        ]
        if not groups:
            raise EffectError(
                f"a policy names parameter group {effect.group}, which does not exist"
            )
        if effect.optimizer is not None or effect.group is not None:
            self._is_alone = False
            self._claimed.add((effect.setting, effect.optimizer or "", effect.group))
        return groups

    def _has_own_schedule(self, effect: SetRate, name: str, index: int) -> bool:
        """Whether a narrower schedule than this one drives the group."""
        narrowest_first = [(name, index), ("", index), (name, None), ("", None)]
        narrower = narrowest_first[: narrowest_first.index((effect.optimizer or "", effect.group))]
        return any((effect.setting, *target) in self._claimed for target in narrower)


def built_with(group: dict[str, Any], setting: str) -> Any:
    """The value that a group began with, which it keeps from the first time that this is asked."""
    if _INITIAL + setting not in group:
        if not _has(group, setting):
            names = [k for k, v in group.items() if type(v) is int or isinstance(v, float)]
            raise EffectError(
                f"a policy sets {setting!r}, which this optimizer does not have. "
                + checks.alternatives(setting, [*names, *(_BETAS if "betas" in group else ())])
            )
        group[_INITIAL + setting] = float(_get(group, setting))
    return group[_INITIAL + setting]


def ratio(built: Sequence[Any], index: int, setting: str, error: type[Exception]) -> float:
    """What a group was built with, over what the first was. A schedule keeps that ratio."""
    if built[index] == built[0]:
        return 1.0
    if not built[0]:
        raise error(
            "a parameter group has no ratio to the first, whose "
            f"{'rate' if setting == 'lr' else setting} is 0: {list(map(float, built))}. Build the "
            "optimizer with the peak values, or give each group a schedule of its own."
        )
    return float(built[index] / built[0])


def _moved(group: Mapping[str, Any], built: Mapping[str, Any], *, with_rate: bool) -> list[str]:
    """The settings that a schedule has changed, less any that a torch scheduler now has."""
    marked = {key.removeprefix(_INITIAL) for key in group if key.startswith(_INITIAL)} - {"lr"}
    return [
        setting
        for setting in (marked | {"lr"} if with_rate else marked)
        if _INITIAL + setting not in built and _has(built, setting) and _has(group, setting)
        if float(_get(group, setting)) != float(_get(built, setting))
    ]


def _warn_of_changes(
    name: str, group: Mapping[str, Any], then: Mapping[str, str], now: Mapping[str, str]
) -> None:
    """A checkpoint's settings override the program's, as in torch, unless a schedule sets them."""
    for key, value in now.items():
        is_overridden = _INITIAL + key not in group and repr(group.get(key)) != value
        if then.get(key, value) != value and is_overridden:
            warnings.warn(
                f"{name!r} is now built with {key}={value}, but resumes with the checkpoint's "
                f"{group.get(key)}. To change it, use follow_schedule.",
                stacklevel=2,
            )


def _copy(value: Any) -> Any:
    if type(value) is tuple:  # betas may be tensors too
        return tuple(map(_copy, value))
    return value.clone() if isinstance(value, torch.Tensor) else value


def _has(group: Mapping[str, Any], setting: str) -> bool:
    if setting in _BETAS and "betas" in group:
        return True
    return isinstance(group.get(setting), int | float | torch.Tensor)


def _get(group: Mapping[str, Any], setting: str) -> Any:
    return group[setting] if setting in group else group["betas"][_BETAS[setting]]


def set_value(group: dict[str, Any], setting: str, value: float) -> None:
    current = _get(group, setting)
    if type(current) is not float and isinstance(current, torch.Tensor):
        current.fill_(value)  # in place, since a compiled or captured step holds this tensor
    elif setting in group:
        group[setting] = value
    else:
        group["betas"] = tuple(
            value if index == _BETAS[setting] else beta for index, beta in enumerate(group["betas"])
        )
