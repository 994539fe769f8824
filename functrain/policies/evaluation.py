"""Policies that ask for evaluations."""

from attrs import frozen

from functrain.core.effects import Evaluate
from functrain.core.events import EpochEnded, Evaluated, Event, RunEnded, RunStarted
from functrain.core.reducer import Policy, Transition
from functrain.core.state import TrainState
from functrain.core.triggers import Condition, check_trigger

_NEVER = {"step": 0, "mid_epoch": False, "owed": False}


@frozen
class EvaluateOn:
    trigger: Condition

    _memory = "evaluate"

    def __call__(self, state: TrainState, event: Event) -> Transition:
        last = state.slots.get(self._memory, _NEVER)
        if isinstance(event, Evaluated):
            done = {"step": state.step, "mid_epoch": state.batch > 0, "owed": False}
            return state.with_slot(self._memory, done), ()
        if isinstance(event, EpochEnded) and last["mid_epoch"] and last["step"] == state.step:
            # These weights have a score. A second one would count twice against patience.
            return state.with_slot(self._memory, {**last, "mid_epoch": False}), ()
        if (
            self.trigger(state, event)
            or (isinstance(event, RunStarted) and last["owed"])
            or (isinstance(event, RunEnded) and state.healthy and state.step > last["step"])
        ):
            return state.with_slot(self._memory, {**last, "owed": True}), (Evaluate(),)
        return state, ()


def evaluate(trigger: Condition) -> Policy:
    """Evaluate on `trigger`, and at a normal end if steps were taken since the last evaluation.

    An evaluation that a signal cut short runs again on resume.
    """
    check_trigger(trigger)
    return EvaluateOn(trigger)


@frozen
class CheckMonitors:
    def __call__(self, state: TrainState, event: Event) -> Transition:
        return state, (Evaluate(trial=True),) if isinstance(event, RunStarted) else ()


def check_monitors() -> Policy:
    """Evaluate before training, so that a wrong monitor name fails at once. It ranks nothing."""
    return CheckMonitors()
