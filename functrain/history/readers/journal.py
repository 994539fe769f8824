"""A run's journal as a recording: the events and curves of its true history."""

import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from functrain.core import checks
from functrain.core.events import (
    CheckpointsRemoved,
    Evaluated,
    Event,
    Measured,
    RunStarted,
    StageEnded,
    StageStarted,
    StepEnded,
    class_name,
)
from functrain.core.serialize import decode, from_plain
from functrain.core.slots import typed
from functrain.core.state import TrainState
from functrain.core.values import FLOAT_TAG, freeze
from functrain.errors import ConfigError, HistoryError, StateError
from functrain.history.readers.text import fault, numbered_lines
from functrain.history.recording import Recording
from functrain.journal.format import (
    BUILT_IN_EVENTS,
    LOG,
    LONGEST_LINE,
    MEASURED,
    PLAIN_STEP,
    STEP,
    built_in_event,
    parse,
)
from functrain.journal.logs import Entry, parsed
from functrain.journal.reader import (
    Backwards,
    BadLine,
    Segment,
    event_lines,
    read_segments,
    true_history,
)
from functrain.journal.times import time_of

_MALFORMED = (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError)
_TRAINING = "train/"

Point = tuple[int, Mapping[str, float]]


def _names(points: Iterable[Point]) -> set[str]:
    return {name for _, metrics in points for name in metrics}


class JournalRecording(Recording):
    """`segments` are those of the true history, oldest first."""

    def __init__(self, path: Path, event_types: Iterable[type] = ()) -> None:
        super().__init__(path)
        self._types = tuple(event_types)
        for kind in self._types:
            if not isinstance(kind, type):
                raise ConfigError(f"event_types must be classes, got {kind!r}")
        self.segments = self._true_history()
        first, last = self.segments[0], self.segments[-1]
        self.start = self._state(first.line, first.note)
        self.final_state = self._state(*last.end) if last.end else None
        self.config = config if isinstance(config := last.note.get("config"), dict) else {}
        self.time = time_of(Backwards.of_file(path))
        self._last_step = self._state(last.line, last.note).step + last.steps
        if self.start.step:
            self._note(f"The journal begins at step {self.start.step}, from the run's own state.")

    @property
    def last_step(self) -> int:
        return self._last_step

    def rollbacks(self) -> list[tuple[int, str]]:
        """The step and the checkpoint of each that no crash has undone."""
        return [
            (self._state(segment.line, segment.note).step + steps, name)
            for segment in self.segments
            for events, steps, name in segment.rollbacks
            if events <= segment.events
        ]

    def first_rollback(self) -> int | None:
        return next((step for step, _ in self.rollbacks()), None)

    def _lines(self) -> Iterator[tuple[int, str]]:
        return numbered_lines(self.path, LONGEST_LINE)

    def _true_history(self) -> list[Segment]:
        try:
            history = true_history(read_segments(self._lines(), self.path))
        except BadLine as error:
            raise fault(self.path, error.number, str(error)) from None
        if damage := history[-1].damage:
            self._note(f"Line {damage.number} is cut short, and is left out with any that follow.")
        return history

    def _state(self, number: int, record: Mapping[str, Any]) -> TrainState:
        try:
            return from_plain(record.get("state"))
        except (StateError, OverflowError, RecursionError) as error:
            raise fault(self.path, number, str(error)) from None

    def _event_lines(self) -> Iterator[tuple[int, str, int]]:
        """The lines of the true history, each with the line at which its segment starts."""
        try:
            yield from event_lines(self._lines(), self.segments, self.path)
        except BadLine as error:
            raise fault(self.path, error.number, str(error)) from None

    def events(self, monitors: Sequence[str] = ()) -> Iterator[Event]:
        started = 0
        for number, line, segment in self._event_lines():
            event = self._event(number, line)
            if type(event) is RunStarted:
                started = segment
            # Once a segment has started, only its policy removes checkpoints. So will replay's.
            is_asked_for = type(event) is CheckpointsRemoved and not event.lost
            # Its own stages, too, have their boundaries where it puts them.
            is_made_anew = type(event) in (StageEnded, StageStarted)
            if event is not None and not (is_made_anew or (is_asked_for and started == segment)):
                yield event

    def count_names(self) -> set[str]:
        steps = (self._event(n, line) for n, line, _ in self._event_lines() if '"counts"' in line)
        return {name for step in steps if type(step) is StepEnded for name in step.counts}

    def curve(self, name: str) -> tuple[Sequence[int], Sequence[float]]:
        evaluations = list(self._evaluations())
        scored = _names(evaluations)
        points = evaluations if name in scored else self._points_beside(scored)
        try:
            return self._picked(name, points, "step or evaluation", name.removeprefix(_TRAINING))
        except HistoryError:
            if not (logged := self._logged(name)):
                raise
            return array("q", logged), array("d", logged.values())

    def _logged(self, name: str) -> dict[int, float]:
        """By step, the last number that was logged under this name and that no crash has undone."""
        ends = [*(self._state(each.line, each.note).step for each in self.segments[1:]), math.inf]
        until = {each.note["segment"]: end for each, end in zip(self.segments, ends, strict=True)}
        entries = (parsed(line.encode()) for _, line in self._lines() if line.startswith(LOG))
        found = {
            each.step: each.values[name]
            for each in entries
            if isinstance(each, Entry) and each.run_step <= until.get(each.segment, -1)
            if type(each.values.get(name)) in (int, float)
        }
        return dict(sorted(found.items()))

    def _scores(self, name: str) -> tuple[Sequence[int], Sequence[float]]:
        return self._picked(name, self._evaluations(), "evaluation", name)

    def _picked(
        self, name: str, points: Iterable[Point], among: str, bare: str
    ) -> tuple[Sequence[int], Sequence[float]]:
        found = {each: (array("q"), array("d")) for each in (name, bare)}
        names: set[str] = set()
        for step, metrics in points:
            names.update(metrics)
            for each in found.keys() & metrics.keys():
                found[each][0].append(step)
                found[each][1].append(metrics[each])
        for steps, values in found.values():
            if steps:
                return steps, values
        listing = checks.alternatives(name, names)
        raise fault(self.path, None, f"no {among} of this run has {name!r}. {listing}")

    def _evaluations(self, *, and_steps: bool = False) -> Iterator[Any]:
        """Each one's step and metrics, and with `and_steps` each `Measured` between them."""
        step = self.start.step
        for number, line, _ in self._event_lines():
            if line.startswith(MEASURED) and not and_steps:
                continue
            event = StepEnded if line.startswith(STEP) else self._event(number, line, quiet=True)
            step += event is StepEnded or type(event) is StepEnded
            if type(event) is Evaluated:
                yield step, event.metrics
            elif type(event) is Measured and and_steps:
                yield event

    def _points(self) -> Iterator[Point]:
        return self._points_beside(_names(self._evaluations()))

    def _points_beside(self, scored: set[str]) -> Iterator[Point]:
        """A training metric gives way if its name is among those `scored` by an evaluation."""
        for each in self._evaluations(and_steps=True):
            if type(each) is not Measured:
                yield each
                continue
            rates = {f"lr/{name}": rate for name, rate in each.rates.items()}
            values = {**({} if each.lr is None else {"lr": each.lr}), **rates, **each.metrics}
            if not scored.isdisjoint(values):
                values = {_TRAINING * (k in scored) + k: value for k, value in values.items()}
            if values:
                yield each.step, values

    def _event(self, number: int, line: str, *, quiet: bool = False) -> Event | None:
        if step := PLAIN_STEP.fullmatch(line):  # half of all lines
            return StepEnded(float(step[1]))
        try:
            fields = parse(line, self.path)
        except ValueError as error:
            raise fault(self.path, number, str(error)) from None
        name = fields.pop("event", None)
        try:
            if FLOAT_TAG in line:
                fields = decode(fields)
            if name not in BUILT_IN_EVENTS:
                return None if quiet else self._users_event(name, fields)
            return built_in_event(name, fields)
        except _MALFORMED as error:
            cause = f"this {name!s:.60} event is malformed: {error!s:.200}"
            raise fault(self.path, number, cause) from None

    def _users_event(self, name: str, record: Mapping[str, Any]) -> Event | None:
        """Build it from a class that the caller gave. A name in a file never causes an import."""
        # A script's classes are in `__main__` when it runs, and elsewhere when it is loaded.
        kinds = [kind for kind in self._types if class_name(kind) == name] or [
            kind for kind in self._types if name.endswith("." + kind.__qualname__)
        ]
        if "fields" not in record:
            self._note(f"{name} events are left out: the journal has only their repr.")
        elif len(kinds) != 1:
            self._note(f"{name} events are left out: their class was not given.")
        else:
            event: Event = typed(freeze(record["fields"], name), kinds[0])
            return event
        return None
