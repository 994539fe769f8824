"""Reads a run's journal. `functrain.journal.format` explains its segments.

One pass finds the segments that make up the run's true history, and another streams their events.
"""

import json
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import define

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
from functrain.core.serialize import DEEPEST, decode, from_plain, nests_too_deeply
from functrain.core.slots import typed
from functrain.core.state import TrainState
from functrain.core.values import FLOAT_TAG, freeze
from functrain.errors import ConfigError, HistoryError, StateError
from functrain.history.readers.text import fault, numbered_lines
from functrain.history.recording import Recording
from functrain.journal.format import (
    BUILT_IN_EVENTS,
    EVENT,
    FORMAT,
    LONGEST_LINE,
    MEASURED,
    PLAIN_STEP,
    STEP,
    built_in_event,
)

_MALFORMED = (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError)
_TRAINING = "train/"

Point = tuple[int, Mapping[str, float]]


def _names(points: Iterable[Point]) -> set[str]:
    return {name for _, metrics in points for name in metrics}


@define
class Segment:
    """One start of the runner: its first line, and how many events belong to the history.

    `rollback` has the segment's counts of events and of steps at its first one.
    """

    line: int
    note: Mapping[str, Any]
    events: int = 0
    steps: int = 0
    end: tuple[int, Mapping[str, Any]] | None = None
    rollback: tuple[int, int] | None = None


class JournalRecording(Recording):
    """`segments` are those of the true history, oldest first."""

    def __init__(self, path: Path, event_types: Iterable[type] = ()) -> None:
        super().__init__(path)
        self._types = tuple(event_types)
        for kind in self._types:
            if not isinstance(kind, type):
                raise ConfigError(f"event_types must be classes, got {kind!r}")
        self.segments = self._true_history(self._all_segments())
        first, last = self.segments[0], self.segments[-1]
        self.start = self._state(first.line, first.note)
        self.final_state = self._state(*last.end) if last.end else None
        self.config = config if isinstance(config := last.note.get("config"), dict) else {}
        self._last_step = self._state(last.line, last.note).step + last.steps
        if self.start.step:
            self._note(f"The journal begins at step {self.start.step}, from the run's own state.")

    @property
    def last_step(self) -> int:
        return self._last_step

    def first_rollback(self) -> int | None:
        for segment in self.segments:
            if segment.rollback:
                events, steps = segment.rollback
                if events <= segment.events:  # otherwise a crash undid it
                    return self._state(segment.line, segment.note).step + steps
        return None

    def _lines(self) -> Iterator[tuple[int, str]]:
        return numbered_lines(self.path, LONGEST_LINE)

    def _all_segments(self) -> list[Segment]:
        segments: list[Segment] = []
        for number, line in self._lines():
            if segments and line.startswith(EVENT) and line[-1] == "\n":
                segments[-1].events += 1
                segments[-1].steps += line.startswith(STEP)
                continue
            if not line.strip():
                continue
            try:
                record = self._parse(number, line)
            except HistoryError:
                if line[-1] == "\n":
                    raise
                self._note(f"Line {number} is cut short, and is left out.")
                break
            if record.get("record") == "start":
                if type(record.get("format")) is not int:
                    raise fault(self.path, number, "this start record has no format.")
                checks.readable_format(str(self.path), record["format"], FORMAT)
                segments.append(Segment(number, record))
            elif not segments:
                raise fault(self.path, number, "a journal begins with a start record.")
            elif "event" in record:
                segments[-1].events += 1
                segments[-1].steps += record["event"] == "StepEnded"
            elif record.get("record") == "end":
                segments[-1].end = number, record
            elif record.get("record") == "restored" and record.get("weights_only") is False:
                segment = segments[-1]
                segment.rollback = segment.rollback or (segment.events, segment.steps)
        if not segments:
            raise fault(self.path, None, "this journal is empty: the run never started.")
        return segments

    def _true_history(self, segments: list[Segment]) -> list[Segment]:
        history = [segments.pop()]
        while parent := history[-1].note.get("parent"):
            if not isinstance(parent, dict) or type(parent.get("events")) is not int:
                raise fault(self.path, history[-1].line, "this start record's parent is malformed.")
            while segments and segments[-1].note.get("segment") != parent.get("segment"):
                segments.pop()
            if not segments or not 0 <= parent["events"] <= segments[-1].events:
                break  # the checkpoint came without its journal
            segments[-1].events = parent["events"]
            history.append(segments.pop())
        return history[::-1]

    def _parse(self, number: int, line: str) -> dict[str, Any]:
        try:
            record = json.loads(line)
            if line.count("[") + line.count("{") > DEEPEST and nests_too_deeply(record):
                raise RecursionError
        except RecursionError:
            cause = f"this line nests too deeply: the limit is {DEEPEST} levels."
            raise fault(self.path, number, cause) from None
        except ValueError as error:
            raise fault(self.path, number, f"this is not valid JSON: {error!s:.80}.") from None
        if not isinstance(record, dict) or not ("event" in record or "record" in record):
            raise fault(self.path, number, "this is neither an event nor a record of a journal.")
        return record

    def _state(self, number: int, record: Mapping[str, Any]) -> TrainState:
        try:
            return from_plain(record.get("state"))
        except (StateError, OverflowError, RecursionError) as error:
            raise fault(self.path, number, str(error)) from None

    def _event_lines(self) -> Iterator[tuple[int, str, int]]:
        """The lines of the true history, each with the line at which its segment starts."""
        lines = self._lines()
        for segment in self.segments:
            left = segment.events
            while left:
                number, line = next(lines, (0, ""))
                if not line:
                    raise fault(self.path, None, "the journal was replaced while it was read.")
                if number > segment.line and (
                    line.startswith(EVENT)
                    or (line.strip() and "event" in self._parse(number, line))
                ):
                    left -= 1
                    yield number, line, segment.line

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
        return self._picked(name, points, "step or evaluation", name.removeprefix(_TRAINING))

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
        fields = self._parse(number, line)
        name = fields.pop("event", None)
        try:
            if FLOAT_TAG in line:
                fields = decode(fields)
            if name not in BUILT_IN_EVENTS:
                if "fields" not in fields and "repr" not in fields:
                    # If it was a step, leaving it out would shift all that follows.
                    raise ValueError("it is neither built in, nor written as a user's event is")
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
