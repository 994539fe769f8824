"""Which members of a chain have to be called for an event, by what they declare."""

from math import inf
from types import FunctionType, MethodType

from functrain.core.declaration import Declaration, declaration_of
from functrain.core.events import StepEnded
from functrain.core.reducer import Policy, members
from functrain.core.state import TrainState
from functrain.core.triggers import due, earliest, may_fire_on


class Audience(dict[type, list[Policy]]):
    """The policies for each class of event. For `StepEnded`, `of_step` knows better."""

    def __init__(self, policy: Policy) -> None:
        self._members = [(_bound(each), declaration_of(each)) for each in members(policy)]
        self._always = [each for each, declared in self._members if _needs_all(declared, StepEnded)]
        # From these steps and seconds up to those, in this epoch, no trigger fires.
        self._quiet: tuple[float, ...] = (0, 0, 0, 0, -1)
        # The same for each count that a trigger waits for.
        self._quiet_counts: list[tuple[str, float, float]] = []

    def __missing__(self, kind: type) -> list[Policy]:
        self[kind] = [
            each
            for each, declared in self._members
            if _needs_all(declared, kind) or any(may_fire_on(t, kind) for t in declared.triggers)
        ]
        return self[kind]

    def of_step(self, state: TrainState, event: StepEnded) -> list[Policy]:
        """`state` is the one that the policies will see, with its counters moved."""
        step, seconds, last_step, last_seconds, epoch = self._quiet
        is_quiet = step <= state.step < last_step and seconds <= state.elapsed < last_seconds
        if is_quiet and self._quiet_counts:
            is_quiet = self._no_count_is_due(state, event)
        if is_quiet and state.epoch == epoch:
            return self._always
        return self._wake(state, event)

    def _no_count_is_due(self, state: TrainState, event: StepEnded) -> bool:
        return all(
            low + event.counts.get(unit, 0) <= state.progress(unit) < high
            for unit, low, high in self._quiet_counts
        )

    def _wake(self, state: TrainState, event: StepEnded) -> list[Policy]:
        """Ask every trigger when it is due, and note until when none is."""
        awake, dues = [], []
        for each, declared in self._members:
            if id(each) in map(id, self._always):
                awake.append(each)
            elif own := [due(trigger, state, event) for trigger in declared.triggers]:
                dues += own
                if any(state.progress(unit) >= at for one in own for unit, at in one.items()):
                    awake.append(each)
        ends = earliest(*dues)
        last_step, last_seconds = ends.pop("steps", inf), ends.pop("seconds", inf)
        self._quiet = state.step, state.elapsed, last_step, last_seconds, state.epoch
        self._quiet_counts = [(unit, state.progress(unit), end) for unit, end in ends.items()]
        return awake


def _bound(policy: Policy) -> Policy:
    """Python enters an object's bound `__call__` sooner than it does the object."""
    call = vars(type(policy)).get("__call__")
    return MethodType(call, policy) if isinstance(call, FunctionType) else policy


def _needs_all(declared: Declaration, kind: type) -> bool:
    """Whether it has to be shown every event of this class, as far as can be told."""
    if declared.events is None or issubclass(kind, declared.events):
        return True
    return any(may_fire_on(trigger, kind) is None for trigger in declared.triggers)
