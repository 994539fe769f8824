"""Which members of a chain have to be called for an event, by what they declare."""

from collections.abc import Sequence

from functrain.core.declaration import Declaration, declaration_of
from functrain.core.events import Event, StepEnded
from functrain.core.reducer import Policy, members
from functrain.core.state import TrainState
from functrain.core.triggers import NEVER, NOW, Due, due, may_fire_on, sooner


class Audience:
    def __init__(self, policy: Policy) -> None:
        self._members = [(each, declaration_of(each)) for each in members(policy)]
        self._by_kind: dict[type, Sequence[Policy]] = {}
        # In this epoch, from the first pair of steps and seconds up to the second, the only
        # policies that need `StepEnded` are those that always do.
        self._epoch, self._since, self._until = -1, NOW, NOW
        self._always = [each for each, declared in self._members if _needs_all(declared, StepEnded)]

    def of(self, state: TrainState, event: Event) -> Sequence[Policy]:
        """`state` is the one that the policies will see, with its counters moved."""
        if type(event) is StepEnded:
            (step, seconds), (last_step, last_seconds) = self._since, self._until
            is_quiet = step <= state.step < last_step and seconds <= state.elapsed < last_seconds
            return (
                self._always
                if is_quiet and state.epoch == self._epoch
                else self._wake(state, event)
            )
        kind = type(event)
        if kind not in self._by_kind:
            self._by_kind[kind] = [
                each
                for each, declared in self._members
                if _needs_all(declared, kind)
                or any(may_fire_on(t, kind) for t in declared.triggers)
            ]
        return self._by_kind[kind]

    def _wake(self, state: TrainState, event: StepEnded) -> Sequence[Policy]:
        self._epoch, self._since, self._until = state.epoch, (state.step, state.elapsed), NEVER
        awake = []
        for each, declared in self._members:
            if _needs_all(declared, StepEnded):
                awake.append(each)
                continue
            next_due: Due = sooner(NEVER, *(due(t, state, event) for t in declared.triggers))
            if state.step >= next_due[0] or state.elapsed >= next_due[1]:
                awake.append(each)
            self._until = sooner(self._until, next_due)
        return awake


def _needs_all(declared: Declaration, kind: type) -> bool:
    """Whether it has to be shown every event of this class, as far as can be told."""
    if declared.events is None or issubclass(kind, declared.events):
        return True
    return any(may_fire_on(trigger, kind) is None for trigger in declared.triggers)
