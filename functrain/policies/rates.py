"""Policies that set the learning rate and other optimizer settings."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

from attrs import evolve, frozen

from functrain.core import checks
from functrain.core.counts import reached
from functrain.core.declaration import Declaration
from functrain.core.description import shown
from functrain.core.effects import SetRate, StepObject, Transition
from functrain.core.events import Event, RunStarted, StageStarted, StepEnded
from functrain.core.monitor import Monitor
from functrain.core.rates import is_rate
from functrain.core.reducer import Policy
from functrain.core.slots import Slot
from functrain.core.state import TrainState, check_unit
from functrain.core.toolkit import (
    SCORE_EVENTS,
    Patience,
    Stall,
    observe,
    rate_target,
    scale_rate,
    set_rate,
)
from functrain.core.triggers import Condition, check_trigger, counted_by
from functrain.errors import ConfigError


@frozen
class FollowSchedule:
    schedule: Callable[[Any], float]
    setting: str
    group: int | None
    optimizer: str | None
    by: str = "steps"

    @property
    def declaration(self) -> Declaration:
        job = f"{self.setting} {rate_target(self.group, self.optimizer)}".removesuffix(" :")
        events = dict.fromkeys([RunStarted, StageStarted, StepEnded, counted_by(self.by)])
        return Declaration(events=events, manages=[job], counts=[self.by])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if type(event) is not StepEnded and not isinstance(
            event, (StepEnded, RunStarted, StageStarted, counted_by(self.by))
        ):
            return state, ()
        is_plain = self.by == "steps" and not state.origin
        position = state.step if is_plain else reached(state, event, self.by)
        value = float(self.schedule(position))
        setting = self.setting
        if (setting == "lr" or is_rate(setting)) and 0 <= value < math.inf:
            return set_rate(
                state, value, group=self.group, optimizer=self.optimizer, setting=setting
            )
        if is_rate(setting) or not math.isfinite(value):
            raise ConfigError(
                f"the schedule {shown(self.schedule)} gives {self.setting} = {value} at step "
                f"{state.step}"
            )
        return state, (SetRate(value, self.setting, self.group, self.optimizer),)


def follow_schedule(
    schedule: Callable[[int], float],
    *,
    by: str = "steps",
    setting: str = "lr",
    group: int | None = None,
    optimizer: str | None = None,
) -> Policy:
    """Before each update, set the rate to `schedule(state.step)` times `state.schedule.scale`.

    `schedule` is any function of the step, such as those in `schedules`. `by` is the unit that the
    schedule's lengths are in, such as "tokens" or another `Count`. The schedule is then given
    `state.progress(by)`, which is what came before the update. Inside a stage, the schedule begins
    with the stage.

    `setting` may be any number in a parameter group, or "beta1" or "beta2". `group` and
    `optimizer` (a key of the runner's objects) narrow it, and then override a wider schedule.
    `state.lr` follows the rate schedule that has neither. A loop with no torch optimizer reads its
    rate from there.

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
        check_unit("by", by),
    )


@frozen
class _Plateau(Stall):
    cooldown: int = 0


@frozen
class ReduceOnPlateau:
    progress: Patience
    factor: float
    patience: int
    cooldown: int
    floor: float

    @cached_property
    def _slot(self) -> Slot[_Plateau]:
        return Slot(f"reduce_on_plateau/{self.progress.monitor.name}", _Plateau())

    @property
    def declaration(self) -> Declaration:
        return Declaration(
            events=SCORE_EVENTS,
            memory=[self._slot.name],
            manages=["reduce_on_plateau"],  # whatever it monitors, as two would race for the floor
            monitors=[self.progress.monitor],
        )

    def __call__(self, state: TrainState, event: Event) -> Transition:
        state, score = observe(self.progress.monitor, state, event)
        if score is None:
            return state, ()
        # Worked out at every score, so that a missing schedule fails long before the plateau.
        lowered, rates = scale_rate(state, self.factor, floor=self.floor)
        slot = self._slot
        memory = self.progress.count(slot.get(state), score)
        if memory.cooldown:
            memory = evolve(memory, bad=0, cooldown=memory.cooldown - 1)
        if memory.bad < self.patience:
            return slot.set(state, memory), ()
        return slot.set(lowered, evolve(memory, bad=0, cooldown=self.cooldown)), rates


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

    Args:
        monitor: The score to watch.
        patience: How many bad evaluations in a row bring a cut.
        factor: What each cut multiplies the rate by.
        cooldown: This many evaluations after a cut cannot count as bad.
        floor: A cut never takes the rate below this, though the schedule itself may.
        min_delta, relative, grace_evaluations: What counts as bad, as in `early_stop`.
    """
    return ReduceOnPlateau(
        Patience(
            monitor, min_delta=min_delta, relative=relative, grace_evaluations=grace_evaluations
        ),
        checks.number("factor", factor, above=0, below=1),
        checks.whole("patience", patience),
        checks.whole("cooldown", cooldown, minimum=0),
        checks.number("floor", floor, minimum=0),
    )


@frozen
class StepScheduler:
    on: Condition | Monitor
    name: str

    @property
    def declaration(self) -> Declaration:
        if isinstance(self.on, Monitor):
            return Declaration(events=SCORE_EVENTS, monitors=[self.on])
        return Declaration(events=(), triggers=[self.on])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if not isinstance(self.on, Monitor):
            return state, (StepObject(self.name),) if self.on(state, event) else ()
        state, score = observe(self.on, state, event)
        return state, (StepObject(self.name, score.value),) if score else ()


def step_scheduler(on: Condition | Monitor, *, name: str = "scheduler") -> Policy:
    """Drive the torch scheduler called `name` in `objects`, which is checkpointed like the rest.

    If `on` is a trigger, it calls `step()` when that fires. If it is a monitor, it calls
    `step(score)` after each evaluation, as `ReduceLROnPlateau` needs.
    """
    if not isinstance(on, Monitor):
        check_trigger(on)
    return StepScheduler(on, checks.text("name", name))
