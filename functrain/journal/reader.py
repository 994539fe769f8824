"""Reads a journal: from its end for a resume, and from its start for the run's history."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

from attrs import Factory, define, frozen

from functrain.core.serialize import from_plain
from functrain.core.state import TrainState
from functrain.errors import RunFolderError, StateError
from functrain.journal.format import (
    BUILT_IN_LINES,
    EVENT,
    FILE_NAME,
    LOG,
    LONGEST_LINE,
    MEASURED,
    NOTE,
    STEP,
    parse,
)

_BLOCK = 1 << 16
_NOTE, _LOG, _MEASURED = NOTE.encode(), LOG.encode(), MEASURED.encode()

Note = dict[str, Any]


@frozen
class Backwards:
    """A journal from its end, of which no more is read than is asked for.

    `blocks` gives its bytes, last block first. A resume rests on the checkpoints, so a spoiled
    line is passed over.
    """

    blocks: Callable[[], Iterable[bytes]]
    where: str

    @classmethod
    def in_folder(cls, folder: Path) -> "Backwards":
        return cls.of_file(folder / FILE_NAME)

    @classmethod
    def of_file(cls, path: Path) -> "Backwards":
        return cls(partial(_blocks_backwards, path), str(path))

    @classmethod
    def of_open_file(cls, file: IO[bytes]) -> tuple[int, "Backwards"]:
        """Its size, and the journal as it was at that size."""
        size = file.seek(0, os.SEEK_END)
        return size, cls(lambda: (block for _, block in _blocks_of(file, size)), FILE_NAME)

    def notes(self, kind: str = "") -> Iterator[Note]:
        start = _NOTE + (f'"{kind}"'.encode() if kind else b"")
        found = (self._parse(line) for line in self._lines() if line.startswith(start))
        return filter(None, found)

    def segments(self) -> Iterator[str]:
        """The segment of each start and mark."""
        places = (each.get("position", each) for each in self.notes())
        return (each["segment"] for each in places if "segment" in each)

    def final_state(self) -> TrainState | None:
        """The state that the run ended in, or None if it is alive or was killed."""
        return final_state_in(self._parse(next(filter(bytes.strip, self._lines()), b"")))

    def last_step(self) -> int:
        """How far the run has come. Metrics name their step, so this reads only a few lines."""
        later = 0
        for fields in map(self._parse, self._lines()):
            known = fields if fields.get("event") == "Measured" else fields.get("state")
            if isinstance(known, dict) and type(step := known.get("step")) is int:
                return step + later
            later += fields.get("event") == "StepEnded"
        return later

    def time_spent(self) -> tuple[Mapping[str, Any], float]:
        """The last note that accounts for the run's time, and the seconds of the steps after it."""
        telling = (e for e in self.notes() if "spent" in e or e["record"] in ("start", "end"))
        if "spent" not in next(telling, {}):  # an older format, whose steps need not be parsed
            return {}, 0.0
        later = 0.0
        for fields in map(self._parse, (e for e in self._lines() if not e.startswith(_MEASURED))):
            if isinstance(fields.get("spent"), dict):
                return fields, later
            is_step = fields.get("event") == "StepEnded"
            later += fields["seconds"] if is_step and type(fields.get("seconds")) is float else 0
        return {}, 0.0

    def events_after(self, position: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The events that followed a position in its own segment, as their lines have them.

        They end at a spoiled line, since a power cut may have taken any number of them there.
        """
        lines: list[bytes] = []
        for _, line in self.lines_with_depth():
            if not (line.startswith(_NOTE) and (note := self._parse(line))):
                lines.append(line)
            elif note.get("position") == position:
                found = map(self._parse, reversed(lines))
                return takewhile(lambda event: isinstance(event.get("event"), str), found)
            elif note["record"] == "log":
                continue
            elif note.get("segment") == position["segment"]:
                break
            elif note.get("record") == "start":
                lines.clear()
        return iter(())

    def _parse(self, line: bytes) -> dict[str, Any]:
        with suppress(ValueError):
            return parse(line, self.where)
        return {}

    def _lines(self) -> Iterator[bytes]:
        """Without logs, which say nothing of how the run stands."""
        return (line for _, line in self.lines_with_depth() if not line.startswith(_LOG))

    def lines_with_depth(self) -> Iterator[tuple[int, bytes]]:
        """Each with the count of bytes from its beginning to the journal's end.

        The half line that a kill may have left comes as empty, and so does any that is too long.
        """
        rest, length, depth = list[bytes](), LONGEST_LINE + 1, 0
        for block in self.blocks():
            *lines, last = block.split(b"\n")
            length, depth = length + len(last), depth + len(last)
            rest = [last, *rest] if length <= LONGEST_LINE else []
            if lines:
                yield depth, b"".join(rest)
                for line in reversed(lines[1:]):
                    depth += len(line) + 1
                    yield depth, line
                rest, length, depth = [lines[0]], len(lines[0]), depth + len(lines[0]) + 1
        yield depth, b"".join(rest)


def final_state_in(note: Mapping[str, Any]) -> TrainState | None:
    with suppress(StateError):
        return from_plain(note["state"]) if note.get("record") == "end" else None
    return None


def _blocks_backwards(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from (block for _, block in _blocks_of(file))
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise RunFolderError(f"cannot read {path}: {error}. Nothing was changed.") from error


def _blocks_of(file: IO[bytes], end: int | None = None) -> Iterator[tuple[int, bytes]]:
    end = file.seek(0, os.SEEK_END) if end is None else end
    while end:
        start = file.seek(max(0, end - _BLOCK))
        yield start, file.read(end - start)
        end = start


def whole_lines_end(file: IO[bytes]) -> int:
    """Where the last newline is. A kill may have left half a line after it."""
    ends = (start + each.rfind(b"\n") + 1 for start, each in _blocks_of(file) if b"\n" in each)
    return next(ends, 0)


class BadLine(ValueError):
    def __init__(self, number: int | None, cause: str) -> None:
        super().__init__(cause)
        self.number = number


@define
class Segment:
    """One start of the runner: its first line, and how many events belong to the history.

    `rollbacks` have the segment's counts of events and steps, and the checkpoint.
    `places` are its feeds' notes. `damage` is its
    first bad line, at which the counts end. It `is_synced_past` that line if a save or an end
    follows, so that no power cut can be the cause.
    """

    line: int
    note: Mapping[str, Any]
    events: int = 0
    steps: int = 0
    end: tuple[int, Mapping[str, Any]] | None = None
    rollbacks: list[tuple[int, int, str]] = Factory(list)
    places: list[Mapping[str, Any]] = Factory(list)
    damage: BadLine | None = None
    is_synced_past: bool = False

    def add(self, number: int, fields: Mapping[str, Any]) -> None:
        kind = fields.get("record")
        if self.damage:
            self.is_synced_past |= kind in ("saved", "end")
        elif kind is None:
            self.events += 1
            self.steps += fields["event"] == "StepEnded"
        elif kind == "mark" and (written := fields["position"]["events"]) != self.events:
            self.damage = _miscounted(number, written, self.events, "events")
        elif kind == "feed":
            self.places.append(fields)
        elif kind == "restored" and fields.get("weights_only") is False:
            self.rollbacks.append((self.events, self.steps, str(fields.get("checkpoint"))))
        elif kind == "end":
            first, last = (_step_in(each) for each in (self.note, fields))
            if first is not None and last is not None and last - first != self.steps:
                raise _miscounted(number, last - first, self.steps, "steps")
            self.end = number, fields


def _step_in(note: Mapping[str, Any]) -> int | None:
    step = state.get("step") if isinstance(state := note.get("state"), dict) else None
    return step if type(step) is int else None


def _miscounted(number: int, written: int, found: int, what: str) -> BadLine:
    cause = f"the run wrote {written} {what} between its start and here, and there are {found}"
    return BadLine(number, f"{cause}. Restore the journal from a copy.")


def read_segments(lines: Iterable[tuple[int, str]], where: object) -> list[Segment]:
    """All segments, from numbered lines with their newlines."""
    segments: list[Segment] = []
    last = None
    for number, line in lines:
        if last and line.startswith(BUILT_IN_LINES) and line.endswith("}\n") and not last.damage:
            last.events += 1  # nearly all lines, so they are not parsed here
            last.steps += line.startswith(STEP)
        elif line.strip():
            try:
                if (fields := parse(line, where)).get("record") == "start":
                    segments.append(last := Segment(number, fields))
                elif last is None:
                    raise ValueError("a journal begins with a start record.")
                else:
                    last.add(number, fields)
            except ValueError as error:
                if last is None:
                    raise BadLine(number, str(error)) from None
                last.is_synced_past |= isinstance(error, BadLine)
                last.damage = last.damage or BadLine(number, str(error))
    if not segments:
        raise BadLine(None, "this journal is empty: the run never started.")
    return segments


def true_history(segments: list[Segment]) -> list[Segment]:
    """Those that lead to the last, oldest first, each cut down to the events that were not undone.

    Damage matters only within those, since a power cut may garble whatever followed the last save.
    """
    *earlier, last = segments
    if last.damage and last.is_synced_past:
        raise last.damage
    history = [last]
    while parent := history[-1].note["parent"]:
        skipped = []
        while earlier and earlier[-1].note["segment"] != parent["segment"]:
            skipped.append(earlier.pop())
        if not earlier or not 0 <= parent["events"] <= earlier[-1].events:
            if damage := next((e.damage for e in earlier[-1:] or skipped if e.damage), None):
                raise damage
            break  # the checkpoint came without its journal
        earlier[-1].events = parent["events"]
        history.append(earlier.pop())
    return history[::-1]


def event_lines(
    lines: Iterator[tuple[int, str]], segments: Iterable[Segment], where: object
) -> Iterator[tuple[int, str, int]]:
    """These segments' events, each with its line's number and that of its segment's first line."""
    for segment in segments:
        left = segment.events
        while left:
            number, line = next(lines, (0, ""))
            if not line:
                raise BadLine(None, "the journal was replaced while it was read.")
            if number > segment.line and (
                line.startswith(EVENT)
                or (
                    line.strip() and not line.startswith(LOG) and "record" not in parse(line, where)
                )
            ):
                left -= 1
                yield number, line, segment.line
