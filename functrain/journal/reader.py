"""Reads a journal from its end, for a resume. `functrain.history` reads one from its start."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from functrain.core import checks
from functrain.core.serialize import from_plain
from functrain.core.state import TrainState
from functrain.errors import RunFolderError, StateError
from functrain.journal.format import FILE_NAME, FORMAT, LONGEST_LINE, NOTE

_BLOCK = 1 << 16
_NOTE = NOTE.encode()
_POSITION = {"segment": str, "events": int}
# What a resume relies on in each kind of note.
_FIELDS: Mapping[str, Mapping[str, Any]] = {
    "start": {"segment": str, "parent": dict | None},
    "mark": {"position": dict},
    "saved": {"checkpoint": str, "kind": str},
    "restored": {},
    "removed": {},
    "end": {"finished": bool, "state": dict},
}


def notes_backwards(folder: Path, kind: str = "") -> Iterator[dict[str, Any]]:
    """The notes, or those of a kind, newest first, reading no more of the file than is asked."""
    start = _NOTE + (f'"{kind}"'.encode() if kind else b"")
    for line in _lines_backwards(folder):
        if line.startswith(start) and _is_note(note := _parse(line, folder)):
            yield note


def last_resumable(folder: Path) -> str | None:
    """The name of the last checkpoint that the run saved as resumable, or resumed from."""
    for note in notes_backwards(folder):
        name = (
            note.get("checkpoint") if note.get("kind") == "resumable" else note.get("resumed_from")
        )
        if isinstance(name, str):
            return name
    return None


def final_state(folder: Path) -> TrainState | None:
    """The state that the run ended in, or None if it is alive or was killed."""
    line = next(filter(bytes.strip, _lines_backwards(folder)), b"")
    note = _parse(line, folder) if line.startswith(_NOTE) else {}
    with suppress(StateError):
        return from_plain(note["state"]) if _is_note(note) and note["record"] == "end" else None
    return None


def last_step(folder: Path) -> int:
    """How far the run has come. Metrics name their step, so this reads only a few lines."""
    later = 0
    for line in _lines_backwards(folder):
        fields = _parse(line, folder)
        known = fields if fields.get("event") == "Measured" else fields.get("state")
        if isinstance(known, dict) and type(step := known.get("step")) is int:
            return step + later
        later += fields.get("event") == "StepEnded"
    return later


def segment_of(note: Mapping[str, Any]) -> str | None:
    """The segment that a start or a mark belongs to."""
    is_mark = note["record"] == "mark"
    segment: str | None = (note["position"] if is_mark else note).get("segment")
    return segment


def events_after(folder: Path, position: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The events that followed a position in its own segment, as their lines have them."""
    lines: list[bytes] = []
    for line in _lines_backwards(folder):
        if not line.startswith(_NOTE):
            lines.append(line)
        elif (note := _parse(line, folder)).get("position") == position:
            found = (_parse(each, folder) for each in reversed(lines))
            return (event for event in found if isinstance(event.get("event"), str))
        elif note.get("segment") == position["segment"]:
            break
        elif note.get("record") == "start":
            lines.clear()
    return iter(())


def _is_note(note: Mapping[str, Any]) -> bool:
    def has(fields: Mapping[str, Any], found: Mapping[str, Any]) -> bool:
        return all(isinstance(found.get(name, ...), kind) for name, kind in fields.items())

    fields = _FIELDS.get(str(note.get("record")))
    if fields is None or not has(fields, note):
        return False
    return all(
        has(_POSITION, note[key])
        for key in ("parent", "position")
        if key in fields and note[key] is not None
    )


def whole_lines_end(file: IO[bytes]) -> int:
    """Where the last newline is. A kill may have left half a line after it."""
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - _BLOCK))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            return start + newline + 1
        end = start
    return 0


def _lines_backwards(folder: Path) -> Iterator[bytes]:
    try:
        with (folder / FILE_NAME).open("rb") as file:
            end, rest, length = whole_lines_end(file), list[bytes](), 0
            while end:
                start = file.seek(max(0, end - _BLOCK))
                *lines, last = file.read(end - start).split(b"\n")
                end, length = start, length + len(last)
                rest = [last, *rest] if length <= LONGEST_LINE else []  # else it is passed over
                if lines:
                    yield b"".join(rest)
                    yield from reversed(lines[1:])
                    rest, length = [lines[0]], len(lines[0])
            yield b"".join(rest)
    except FileNotFoundError:
        return
    except OSError as error:
        path = folder / FILE_NAME
        raise RunFolderError(f"cannot read {path}: {error}. Nothing was changed.") from error


def _parse(line: bytes, folder: Path) -> dict[str, Any]:
    try:
        fields = dict(json.loads(line))
    except (TypeError, ValueError, RecursionError):
        return {}  # a resume rests on the checkpoints, so a spoiled line must not block it
    if isinstance(fields.get("format"), int):
        checks.readable_format(str(folder / FILE_NAME), fields["format"], FORMAT)
    return fields
