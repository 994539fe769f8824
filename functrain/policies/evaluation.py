"""Policies that ask for evaluations."""

from attrs import evolve, frozen

from functrain.core.declaration import Declaration
from functrain.core.effects import Evaluate
from functrain.core.events import EpochEnded, Evaluated, Event, RunEnded, RunStarted, StepEnded
from functrain.core.reducer import Policy, Transition
from functrain.core.slots import Slot
from functrain.core.state import TrainState
from functrain.core.triggers import Condition, check_trigger, may_fire_on
from functrain.errors import ConfigError


@frozen
class _Last:
    step: int = 0
    mid_epoch: bool = False
    owed: bool = False


_LAST = Slot("evaluate", _Last())
_EVENTS = (RunStarted, EpochEnded, Evaluated, RunEnded)


@frozen
class EvaluateOn:
    trigger: Condition

    @property
    def declaration(self) -> Declaration:
        return Declaration(
            events=_EVENTS, triggers=[self.trigger], memory=[_LAST.name], evaluates=True
        )

    def __call__(self, state: TrainState, event: Event) -> Transition:
        if isinstance(event, Evaluated):
            return _LAST.set(state, _Last(state.step, mid_epoch=state.batch > 0)), ()
        is_due = self.trigger(state, event)
        if not is_due and not isinstance(event, _EVENTS):
            return state, ()
        last = _LAST.get(state)
        if isinstance(event, EpochEnded) and last.mid_epoch and last.step == state.step:
            # These weights have a score. A second one would count twice against patience.
            return _LAST.set(state, evolve(last, mid_epoch=False)), ()
        if (
            is_due
            or (isinstance(event, RunStarted) and last.owed)
            or (isinstance(event, RunEnded) and state.healthy and state.step > last.step)
        ):
            return _LAST.set(state, evolve(last, owed=True)), (Evaluate(),)
        return state, ()


def evaluate(trigger: Condition) -> Policy:
    """Evaluate on `trigger`, and at a normal end if steps were taken since the last evaluation.

    An evaluation that a signal cut short runs again on resume.
    """
    check_trigger(trigger)
    if all(may_fire_on(trigger, kind) is False for kind in (StepEnded, EpochEnded)):
        raise ConfigError(f"{trigger} waits for an evaluation, so it cannot bring one about")
    return EvaluateOn(trigger)


@frozen
class CheckMonitors:
    declaration = Declaration(events=[RunStarted])

    def __call__(self, state: TrainState, event: Event) -> Transition:
        return state, (Evaluate(trial=True),) if isinstance(event, RunStarted) else ()


def check_monitors() -> Policy:
    """Evaluate before training, so that a wrong monitor name fails at once. It ranks nothing."""
    return CheckMonitors()
