"""The journal: every event of a run, one JSON object a line, only ever appended to.

Each start of the runner opens a *segment*. A checkpoint remembers how many events its segment had,
and the segment that resumes from it says so. The run's true history is therefore the last
segment, preceded by that many events of its parent, and so on back. Events past that point were
undone by a crash, and stay in the file for people to read.
"""

import dataclasses
import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import attrs

from functrain.core import checks, events
from functrain.core.events import Event, Measured, StepEnded
from functrain.core.serialize import encode, to_plain
from functrain.core.state import TrainState
from functrain.core.values import freeze
from functrain.errors import RunFolderError, StateError
from functrain.version import __version__

FORMAT = 1
FILE_NAME = "journal.jsonl"

BUILT_IN_EVENTS: Mapping[str, type] = {
    kind.__name__: kind
    for kind in (
        events.RunStarted,
        events.StepEnded,
        events.Measured,
        events.Evaluated,
        events.TrialEvaluated,
        events.EpochEnded,
        events.Interrupted,
        events.Failed,
        events.RunEnded,
        events.CheckpointsRemoved,
    )
}

_BLOCK = 1 << 16
_MOST_WAITING = 512
_ROUTINE = (StepEnded, Measured)
_to_line = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

_quoted = json.encoder.encode_basestring_ascii


class Journal:
    """Appends one segment. Events wait in memory and are written in batches."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._segment = secrets.token_hex(8)
        self._events = 0
        self._waiting: list[Event] = []
        self._file = self._path.open("a+b", buffering=0)
        self._size = self._file.truncate(_after_last_newline(self._file))

    def start(
        self, state: TrainState, parent: Mapping[str, Any] | None, details: Mapping[str, Any]
    ) -> None:
        """Open the segment. `parent` is the `position` stored in the checkpoint resumed from."""
        self.note(
            "start",
            functrain=__version__,
            segment=self._segment,
            parent=parent,
            **details,
            state=to_plain(state),
        )

    def append(self, event: Event) -> None:
        self._waiting.append(event)
        # A user's event may be mutable, so it cannot wait to be encoded.
        if type(event) not in _ROUTINE or len(self._waiting) >= _MOST_WAITING:
            self.flush()

    def note(self, record: str, **fields: Any) -> None:
        """Write a line that is not an event: "start", "saved", "restored", "removed" or "end"."""
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self.flush(_to_line({"record": record, "format": FORMAT, "time": time, **fields}))

    def position(self) -> dict[str, Any]:
        """Make every event so far durable, and say where a resume from here continues."""
        self.flush(durable=True)
        return {"segment": self._segment, "events": self._events}

    def flush(self, *extra_lines: str, durable: bool = False) -> None:
        lines = [*map(_event_line, self._waiting), *extra_lines, ""]
        data = memoryview("\n".join(lines).encode())
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
            self._size += written
            self._events += len(self._waiting)
            self._waiting.clear()
            if durable:
                os.fsync(self._file.fileno())
        except OSError as error:
            self._file.truncate(self._size)  # half a line would spoil the next one too
            raise RunFolderError(
                f"cannot write {self._path}: {error}. Earlier checkpoints are intact. Free some "
                "space or fix the permissions, then run the same command again."
            ) from error

    def close(self) -> None:
        self._file.close()


def _event_line(event: Any) -> str:
    kind = type(event)
    if kind is StepEnded:
        return f'{{"event":"StepEnded","seconds":{event.seconds!r}}}'
    if kind is Measured and type(event.lr) is float and type(event.step) is int:
        # Half of all lines. By hand it takes a quarter of the time, if no value needs tagging.
        pairs = ",".join([f"{_quoted(name)}:{value!r}" for name, value in event.metrics.items()])
        if math.isfinite(sum(event.metrics.values(), event.lr)):
            fields = f'"step":{event.step},"metrics":{{{pairs}}},"lr":{event.lr!r}'
            return f'{{"event":"Measured",{fields}}}'
    if BUILT_IN_EVENTS.get(kind.__name__) is kind:
        return _to_line({"event": kind.__name__, **encode(event)})
    name = events.class_name(kind)
    try:
        return _to_line({"event": name, "fields": encode(freeze(_fields(event), name))})
    except StateError:
        return _to_line({"event": name, "repr": f"{event!r:.1000}"})


def _fields(event: Any) -> Any:
    if attrs.has(type(event)):
        return {each.alias: getattr(event, each.name) for each in attrs.fields(type(event))}
    if dataclasses.is_dataclass(event):
        return {each.name: getattr(event, each.name) for each in dataclasses.fields(event)}
    if hasattr(event, "_asdict"):
        return event._asdict()
    raise StateError("the event is not a record")


def _after_last_newline(file: Any) -> int:
    end: int = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - _BLOCK))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            return int(start + newline + 1)
        end = start
    return 0


def notes_backwards(folder: Path) -> Iterator[dict[str, Any]]:
    """The lines that are not events, newest first, reading no more of the file than is asked."""
    path = folder / FILE_NAME
    try:
        with path.open("rb") as file:
            for line in _lines_backwards(file):
                if line.startswith(b'{"record":') and (note := _parse_note(line, path)):
                    yield note
    except FileNotFoundError:
        return
    except OSError as error:
        raise RunFolderError(f"cannot read {path}: {error}. Nothing was changed.") from error


def _lines_backwards(file: Any) -> Iterator[bytes]:
    end, rest = _after_last_newline(file), b""
    while end:
        start = file.seek(max(0, end - _BLOCK))
        lines = (file.read(end - start) + rest).split(b"\n")
        rest, end = lines.pop(0) if start else b"", start
        yield from reversed(lines)


def _parse_note(line: bytes, path: Path) -> dict[str, Any] | None:
    try:
        note: dict[str, Any] = json.loads(line)
    except ValueError:
        return None  # a resume rests on the checkpoints, so a spoiled line must not block it
    if isinstance(note.get("format"), int):
        checks.readable_format(str(path), note["format"], FORMAT)
    return note
