"""A recording as a `World`: it answers a policy's requests by reading ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from functrain.checkpoint.retention import Disk
from functrain.core.effects import Effect, Evaluate, Restore
from functrain.core.events import (
    CheckpointsRemoved,
    Diverged,
    Evaluated,
    Event,
    Failed,
    Forked,
    Interrupted,
    Measured,
    RunEnded,
    RunStarted,
    StepEnded,
    TrialEvaluated,
)
from functrain.core.state import Kind, TrainState
from functrain.core.world import Unperformed
from functrain.history.recording import StepsSkipped

_STEPS = (StepEnded, StepsSkipped)


def _is_part_of_a_step(event: Event) -> bool:
    """A guard that answers a step's metrics may first learn that its checkpoint is lost."""
    return isinstance(event, Measured) or (type(event) is CheckpointsRemoved and event.lost)


class BrokenOff(Exception):
    """The recorded run died while it settled an event, so the rest of that never happened."""


class Playback:
    """`disk` has the checkpoints that would exist.

    `final` is the state that the run ended in, if the policy is the run's own.
    """

    def __init__(
        self,
        events: Iterable[Event],
        state: TrainState,
        observe: Callable[[Event, TrainState, Sequence[Effect]], None] | None = None,
        final: TrainState | None = None,
    ) -> None:
        self.disk = Disk.holding(state, "weights")
        self.ready: deque[Any] = deque()
        self.interruption: Interrupted | None = None  # those that happened are in the recording
        self._is_in_a_step = False
        self._source = iter(events)
        self._ahead: deque[Event] = deque()
        self._observe, self._final = observe, final

    def take(self) -> Event | None:
        event = self._ahead.popleft() if self._ahead else next(self._source, None)
        self._is_in_a_step = isinstance(event, StepEnded) or _is_part_of_a_step(event)
        return event

    def _upcoming(self) -> Iterator[Event]:
        """The events to come, which stay to be taken."""
        yield from tuple(self._ahead)
        for event in self._source:
            self._ahead.append(event)
            yield event

    def _peek(self) -> Event | None:
        return self._ahead[0] if self._ahead else next(self._upcoming(), None)

    def trains_on(self) -> bool:
        """Whether the recorded run takes another step before it ends."""
        ends = (each for each in self._upcoming() if isinstance(each, (*_STEPS, RunEnded, Forked)))
        return isinstance(next(ends, None), _STEPS)

    def cut(self, step: int) -> None:
        """End the recording as a run that stops at `step` would: its metrics, then `RunEnded`.

        An evaluation of this step comes last, as the answer to a request at the end.
        """
        measured, evaluated, is_past = [], [], False
        while (event := self.take()) is not None:
            if isinstance(event, Measured) and event.step <= step:
                measured.append(event)
            elif isinstance(event, _STEPS):
                is_past = True  # metrics may still lag behind
            elif is_past:
                break
            elif isinstance(event, Evaluated):
                evaluated.append(event)
        self._source = iter(())
        self._ahead = deque([*measured, RunEnded(), *evaluated[:1]])

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        if isinstance(event, CheckpointsRemoved | Forked):
            gone = event.lacks if isinstance(event, Forked) else event.names
            self.disk.keep_only(self.disk.manifests.keys() - set(gone))
        if self._observe:
            self._observe(event, state, effects)

    def perform(self, effect: Effect, state: TrainState) -> None:
        """A recording cannot be changed."""

    def restore_best(self, monitor: str, state: TrainState) -> None:
        """Nor can its weights."""

    def warn(self, message: str) -> None:
        """The run itself was told."""

    def fetch(self) -> None:
        # Any other event was recorded after all the metrics that were due before it.
        while self._is_in_a_step and _is_part_of_a_step(event := self._peek()):
            self._ahead.popleft()
            self.ready.append(event)

    def diverged(self, state: TrainState) -> Event | None:
        return self.take() if isinstance(self._peek(), Diverged) else None

    def absorbs(self, error: Exception, cause: Unperformed | None, state: TrainState) -> bool:
        return False

    def can_restore(self, effect: Restore) -> bool:
        if is_lost := self._peek() == CheckpointsRemoved([effect.checkpoint], lost=True):
            self._ahead.popleft()
        return not is_lost

    def evaluate(self, request: Evaluate, state: TrainState) -> Event | None:
        event = self._peek()
        if isinstance(event, Failed):
            raise BrokenOff
        name = getattr(event, "name", None)
        is_answer = isinstance(event, TrialEvaluated if request.trial else Evaluated)
        is_answer &= name == request.name or None in (name, request.name)
        return self.take() if is_answer or isinstance(event, Interrupted) else None

    def is_cut_off(self) -> bool:
        return isinstance(self._peek(), RunStarted | Forked | CheckpointsRemoved)

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        if self._final and self._final.saves < state.saves and isinstance(self._peek(), Failed):
            raise BrokenOff  # it was this save that failed
        self.disk.save(state, name, kind)

    def remove(self, keep: frozenset[str]) -> None:
        if isinstance(self._peek(), RunStarted | CheckpointsRemoved):
            raise BrokenOff  # the run was resumed from the save that came before this
        self.disk.keep_only(keep)
