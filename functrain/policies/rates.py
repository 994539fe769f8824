"""Policies that set the learning rate and other optimizer settings."""

import math
from collections.abc import Callable

from attrs import evolve, frozen

from functrain.core import checks
from functrain.core.effects import SetRate, StepObject
from functrain.core.events import Event, Measured, RunStarted, StepEnded
from functrain.core.monitor import Monitor
from functrain.core.reducer import Policy, Transition
from functrain.core.state import ScheduleState, TrainState, replace
from functrain.core.triggers import Condition, check_trigger
from functrain.core.values import assoc
from functrain.errors import ConfigError
from functrain.policies.scores import EVERY_STEP, Patience, observe, patience_for


@frozen
class FollowSchedule:
    schedule: Callable[[int], float]
    setting: str
    group: int | None
    optimizer: str | None

    _ignores = (Measured,)

    @property
    def _target(self) -> str:
        return f"{self.optimizer or ''}:{'' if self.group is None else self.group}"

    @property
    def _memory(self) -> str:
        return f"{self.setting} {self._target}".removesuffix(" :")

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if not isinstance(event, (StepEnded, RunStarted)):
            return state, ()
        value = float(self.schedule(state.step))
        if not math.isfinite(value) or (value < 0 and self.setting == "lr"):
            raise ConfigError(
                f"the schedule {self.schedule} gives {self.setting} = {value} at step {state.step}"
            )
        if self.setting != "lr":
            return state, (SetRate(value, self.setting, self.group, self.optimizer),)
        old = state.schedule
        if self.group is None and self.optimizer is None:
            new = ScheduleState(state.step, value, old.scale, old.targeted)
        else:
            targeted = assoc(old.targeted, self._target, value)
            new = ScheduleState(state.step, old.value, old.scale, targeted)
        rate = SetRate(value * old.scale, "lr", self.group, self.optimizer)
        return replace(state, schedule=new), (rate,)


def follow_schedule(
    schedule: Callable[[int], float],
    *,
    setting: str = "lr",
    group: int | None = None,
    optimizer: str | None = None,
) -> Policy:
    """Before each update, set the rate to `schedule(state.step)` times `state.schedule.scale`.

    `setting` may be any number in a parameter group, or "beta1" or "beta2". `group` and
    `optimizer` (a key of the runner's objects) narrow it, and then override a wider schedule.
    `state.lr` follows the rate schedule that has neither.

    >>> import functrain as ft
    >>> policy = follow_schedule(lambda step: 0.5**step)
    >>> ft.reduce(policy, ft.TrainState(), ft.StepEnded())[0].lr
    0.5
    """
    checks.function("schedule", schedule, "a schedule such as schedules.constant(value=1e-3)")
    return FollowSchedule(
        schedule,
        checks.text("setting", setting),
        None if group is None else checks.whole("group", group, minimum=0),
        None if optimizer is None else checks.text("optimizer", optimizer),
    )


def scheduled_value(state: TrainState, policy: str) -> float:
    """The rate before scaling: the main schedule's, or else the highest of the others."""
    schedule = state.schedule
    if schedule.value is None and not schedule.targeted:
        raise ConfigError(
            f"{policy} scales a scheduled rate, and no schedule has set one. "
            "Add follow_schedule(schedules.constant(value=...)) to the chain."
        )
    return max(schedule.targeted.values()) if schedule.value is None else schedule.value


def rescale(state: TrainState, scale: float) -> Transition:
    """Set the scale, and apply it to every scheduled rate."""
    state = replace(state, schedule=evolve(state.schedule, scale=scale))
    rates = [] if state.lr is None else [SetRate(state.lr)]
    for target, value in sorted(state.schedule.targeted.items()):
        optimizer, _, group = target.rpartition(":")
        rates.append(SetRate(value * scale, "lr", int(group) if group else None, optimizer or None))
    return state, rates


@frozen
class ReduceOnPlateau:
    progress: Patience
    factor: float
    patience: int
    cooldown: int
    floor: float

    # Two plateaus would race for the floor, so a run has one, whatever it monitors.
    _memory = "reduce_on_plateau"
    _ignores = EVERY_STEP

    def __call__(self, state: TrainState, event: Event) -> Transition:
        state, score = observe(self.progress.monitor, state, event)
        if score is None:
            return state, ()
        value = scheduled_value(state, "reduce_on_plateau")
        slot = f"{self._memory}/{self.progress.monitor.name}"
        old = state.slot(slot)
        memory = self.progress.count(old, score) | {"cooldown": 0}
        if old and old["cooldown"]:
            memory |= {"bad": 0, "cooldown": old["cooldown"] - 1}
        if memory["bad"] < self.patience:
            return state.with_slot(slot, memory), ()
        scale = state.schedule.scale
        lowest = min(scale, self.floor / value) if value else scale if self.floor else 0.0
        state = state.with_slot(slot, memory | {"bad": 0, "cooldown": self.cooldown})
        return rescale(state, max(scale * self.factor, lowest))


def reduce_on_plateau(
    monitor: Monitor,
    *,
    patience: int,
    factor: float = 0.1,
    cooldown: int = 0,
    floor: float = 0.0,
    min_delta: float = 0.0,
    relative: bool = False,
    grace_evaluations: int = 0,
) -> Policy:
    """Multiply the scheduled rate by `factor` on the `patience`-th bad evaluation in a row.

    The next `cooldown` evaluations cannot count as bad. A cut never takes the rate below `floor`,
    though the schedule itself may. The other arguments are as in `early_stop`.
    """
    return ReduceOnPlateau(
        patience_for(monitor, min_delta, relative, grace_evaluations),
        checks.number("factor", factor, above=0, below=1),
        checks.whole("patience", patience),
        checks.whole("cooldown", cooldown, minimum=0),
        checks.number("floor", floor, minimum=0),
    )


@frozen
class StepScheduler:
    on: Condition | Monitor
    name: str

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if not isinstance(self.on, Monitor):
            return state, (StepObject(self.name),) if self.on(state, event) else ()
        state, score = observe(self.on, state, event)
        return state, (StepObject(self.name, score.value),) if score else ()


def step_scheduler(on: Condition | Monitor, *, name: str = "scheduler") -> Policy:
    """Drive the torch scheduler that is `objects[name]`, which is checkpointed like any object.

    With a trigger it calls `step()`. With a monitor it calls `step(score)` after each evaluation,
    as `ReduceLROnPlateau` needs.
    """
    if not isinstance(on, Monitor):
        check_trigger(on)
    return StepScheduler(on, checks.text("name", name))
