"""Policies that ask for evaluations."""

from functools import cached_property

from attrs import evolve, frozen

from functrain.core import checks
from functrain.core.declaration import Declaration
from functrain.core.effects import Evaluate, Transition
from functrain.core.events import (
    EpochEnded,
    Evaluated,
    Event,
    RunEnded,
    RunStarted,
    StageEnded,
    StepEnded,
)
from functrain.core.reducer import Policy
from functrain.core.slots import Slot
from functrain.core.state import TrainState
from functrain.core.triggers import Condition, check_trigger, may_fire_on
from functrain.errors import ConfigError


@frozen
class _Last:
    step: int = 0
    mid_epoch: bool = False
    owed: bool = False


_EVENTS = (RunStarted, EpochEnded, Evaluated, RunEnded, StageEnded)


@frozen
class EvaluateOn:
    trigger: Condition
    name: str | None = None

    @cached_property
    def _slot(self) -> Slot[_Last]:
        return Slot("evaluate" if self.name is None else f"evaluate/{self.name}", _Last())

    @property
    def declaration(self) -> Declaration:
        return Declaration(
            events=_EVENTS,
            triggers=[self.trigger],
            memory=[self._slot.name],
            evaluates=True,
            evaluations=[] if self.name is None else [self.name],
        )

    def _is_answer(self, event: Evaluated) -> bool:
        if self.name is None:
            return event.name is None
        return any(key.startswith(self.name + "/") for key in event.metrics)

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if isinstance(event, Evaluated):
            if self._is_answer(event):
                state = self._slot.set(state, _Last(state.step, mid_epoch=state.batch > 0))
            return state, ()
        is_due = self.trigger(state, event)
        if not is_due and not isinstance(event, _EVENTS):
            return state, ()
        last = self._slot.get(state)
        if isinstance(event, EpochEnded) and last.mid_epoch and last.step == state.step:
            # These weights have a score. A second one would count twice against patience.
            return self._slot.set(state, evolve(last, mid_epoch=False)), ()
        is_end = isinstance(event, RunEnded) or (isinstance(event, StageEnded) and event.restores)
        if (
            is_due
            or (isinstance(event, RunStarted) and last.owed)
            or (is_end and state.healthy and state.step > last.step)
        ):
            return self._slot.set(state, evolve(last, owed=True)), (Evaluate(name=self.name),)
        return state, ()


def evaluate(trigger: Condition, *, name: str | None = None) -> Policy:
    """Evaluate on `trigger`, and at a normal end if steps were taken since the last evaluation.

    If the runner's `evaluate` is a dict, `name` chooses one of its evaluations, and otherwise all
    of them run as one. An evaluation that a signal cut short runs again on resume. The end of a
    stage that restores its best weights counts as a normal end.
    """
    check_trigger(trigger)
    if all(may_fire_on(trigger, kind) is False for kind in (StepEnded, EpochEnded)):
        raise ConfigError(f"{trigger} waits for an evaluation, so it cannot bring one about")
    return EvaluateOn(trigger, None if name is None else checks.text("name", name))


@frozen
class CheckMonitors:
    declaration = Declaration(events=[RunStarted])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        return state, (Evaluate(trial=True),) if isinstance(event, RunStarted) else ()


def check_monitors() -> Policy:
    """Evaluate before training, so that a wrong monitor name fails at once. It ranks nothing."""
    return CheckMonitors()
