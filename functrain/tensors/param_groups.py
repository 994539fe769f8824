"""Applies `SetRate` to parameter groups, as `core/rates.py` says."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from functrain.core import checks
from functrain.core.effects import SetRate
from functrain.core.rates import Group, Target, driver_of, group_values
from functrain.errors import EffectError
from functrain.tensors import schedule_free
from functrain.tensors.optimizer_loading import setting_in_place
from functrain.tensors.optimizer_wrappers import bare as bare
from functrain.tensors.optimizer_wrappers import is_optimizer as is_optimizer

_BETAS = {"beta1": 0, "beta2": 1}
#: A group keeps the base of each scheduled setting under this prefix, as torch's schedulers do.
INITIAL = "initial_"
_INITIAL_RATE = INITIAL + "lr"
_FAR_ABOVE = 5


class Optimizers:
    """The objects that have `param_groups`.

    `on_high_rate` is told, once, before a group is taken far above the rate that it was built with.
    With no optimizer, an effect goes `elsewhere`, or the loop is to read `own_rate` for itself.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        on_high_rate: Callable[[str], None] | None = None,
        elsewhere: Callable[[SetRate], object] | None = None,
    ) -> None:
        self._all = {name: each for name, each in objects.items() if is_optimizer(each)}
        self._first: Any = next(iter(self._all.values()), None)
        self._on_high_rate, self._elsewhere = on_high_rate, elsewhere
        # By setting, what each schedule gives now.
        self._scheduled: dict[str, dict[Target, float]] = {}
        self._is_simple = False  # one optimizer, and one schedule for its rate
        self.own_rate: float | None = None

    def applied_rates(self) -> Any:
        """The first group's rate, as a float, a tensor or None. With several, a dict of each's."""
        if len(self._all) > 1:
            return {name: each.param_groups[0].get("lr") for name, each in self._all.items()}
        return self.own_rate if self._first is None else self._first.param_groups[0].get("lr")

    def _groups(self) -> Iterator[tuple[str, int, dict[str, Any]]]:
        for name, optimizer in self._all.items():
            yield from ((name, n, group) for n, group in enumerate(optimizer.param_groups))

    def group_count(self) -> int:
        return len(list(self._groups()))

    def expect(self, effects: Iterable[object]) -> None:
        """These are about to be applied, so that no wider schedule touches a group meanwhile."""
        for each in effects:
            if isinstance(each, SetRate) and self._all:
                self._note(each)

    def _note(self, effect: SetRate) -> dict[Target, float]:
        targets = self._scheduled.setdefault(effect.setting, {})
        if (target := (effect.optimizer, effect.group)) not in targets:
            self._check_target(effect)
        targets[target] = effect.value
        rates = self._scheduled.get("lr", ())
        self._is_simple = len(self._all) == 1 and [*rates] == [(None, None)]
        return targets

    def apply(self, effect: SetRate) -> None:
        is_plain = effect.setting == "lr" and effect.group is None and effect.optimizer is None
        if is_plain and self._is_simple:
            # The usual case, in brief: one group, with a plain rate that was set before.
            groups = self._first.param_groups
            group = groups[0]
            is_known = len(groups) == 1 and _INITIAL_RATE in group and "lr_scale" not in group
            if is_known and type(group["lr"]) is float:
                group["lr"] = self._scheduled["lr"][None, None] = effect.value
                return
        if not self._all and (is_plain or self._elsewhere):
            if self._elsewhere:
                self._elsewhere(effect)
            self.own_rate = effect.value if is_plain else self.own_rate
            return
        for group, value in self._values(effect.setting, self._note(effect)):
            set_value(group, effect.setting, value)

    def _values(self, setting: str, targets: Mapping[Target, float]) -> list[tuple[Any, float]]:
        driven, groups = [], []
        for name, number, group in self._groups():
            if driver_of(Group(name, number, 1), targets):
                scale = group.get("lr_scale") if setting == "lr" else None
                driven.append(group)
                groups.append(Group(name, number, float(built_with(group, setting)), scale))
        values: list[Any] = group_values(groups, targets)
        if setting == "lr" and self._on_high_rate:
            self._check_height(groups, values, targets, self._on_high_rate)
        return list(zip(driven, values, strict=True))

    def scheduled_rates(self) -> list[tuple[dict[str, Any], float]]:
        """Each group that a schedule drives, with the rate that it should have now."""
        targets = self._scheduled.get("lr")
        return self._values("lr", targets) if targets else []

    def look_ahead(self, targets: Mapping[Target, float]) -> None:
        """Check the rates that these schedules will give, without setting any."""
        self._values("lr", targets)

    def _check_height(
        self,
        groups: list[Group],
        values: list[float],
        targets: Mapping[Target, float],
        tell: Callable[[str], None],
    ) -> None:
        for group, value in zip(groups, values, strict=True):
            given = targets[driver_of(group, targets) or (None, None)]
            if group.scale is None and value > given and value > _FAR_ABOVE * group.base:
                tell(
                    f"group {group.number} of {group.optimizer!r} was built with lr="
                    f"{group.base:.3g}, and a schedule's {given:.3g} takes it to {value:.3g}, as "
                    "the groups keep their ratio to the first. Put the group that the schedule is "
                    "for first, or build the groups with their peak rates."
                )
                self._on_high_rate = None
                return

    def _check_target(self, effect: SetRate) -> None:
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
        numbers = (n for name, n, _ in self._groups() if effect.optimizer in (None, name))
        if effect.group is not None and effect.group not in numbers:
            raise EffectError(
                f"a policy names parameter group {effect.group}, which does not exist"
            )

    def to_bases(self, schedules: Mapping[str, Mapping[Target, float]] | None = None) -> None:
        """These schedules, by default all so far, are gone. They are given by setting."""
        for setting, targets in (self._scheduled if schedules is None else schedules).items():
            for name, number, group in self._groups():
                if INITIAL + setting in group and driver_of(Group(name, number, 1), targets):
                    set_value(group, setting, group[INITIAL + setting])
        self._scheduled, self._is_simple = {}, False

    @contextmanager
    def showing_bases(self) -> Iterator[None]:
        """Within the block the groups have their bases, and what it leaves are the new bases.

        A value that a torch scheduler has moved comes back, unless the block changes it.
        """
        hidden = []
        for _, _, group in self._groups():
            for key in [key for key in group if key.startswith(INITIAL)]:
                if _has(group, setting := key.removeprefix(INITIAL)):
                    hidden.append((group, setting, _copy(_get(group, setting)), group.pop(key)))
                    set_value(group, setting, float(hidden[-1][3]))
        try:
            yield
        finally:
            for group, setting, live, base in hidden:
                if float(_get(group, setting)) == float(base) and INITIAL + setting not in group:
                    group[INITIAL + setting] = base
                    set_value(group, setting, float(live))
                else:
                    built_with(group, setting)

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


def built_with(group: dict[str, Any], setting: str) -> Any:
    """The value that a group began with, which it keeps from the first time that this is asked."""
    if INITIAL + setting not in group:
        if not _has(group, setting):
            names = [k for k, v in group.items() if type(v) is int or isinstance(v, float)]
            raise EffectError(
                f"a policy sets {setting!r}, which this optimizer does not have. "
                + checks.alternatives(setting, [*names, *(_BETAS if "betas" in group else ())])
            )
        group[INITIAL + setting] = float(_get(group, setting))
    return group[INITIAL + setting]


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
