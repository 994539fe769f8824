"""Reads a journal from its end, for a resume. `functrain.history` reads one from its start."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from functrain.core import checks
from functrain.errors import RunFolderError
from functrain.journal.format import FILE_NAME, FORMAT, NOTE, STEP

_BLOCK = 1 << 16
_NOTE, _STEP = NOTE.encode(), STEP.encode()


def notes_backwards(folder: Path) -> Iterator[dict[str, Any]]:
    """The lines that are not events, newest first, reading no more of the file than is asked."""
    for line in _lines_backwards(folder):
        if line.startswith(_NOTE) and (note := _parse(line, folder)):
            yield note


def events_after(folder: Path, position: Mapping[str, Any]) -> list[str]:
    """The names of the events between a position and the next step of its segment."""
    lines: list[bytes] = []
    for line in _lines_backwards(folder):
        if line.startswith(_STEP):
            lines.clear()
        elif not line.startswith(_NOTE):
            lines.append(line)
        elif (note := _parse(line, folder)).get("position") == position:
            events = (_parse(each, folder).get("event") for each in reversed(lines))
            return [name for name in events if isinstance(name, str)]
        elif note.get("segment") == position["segment"]:
            break
        elif note.get("record") == "start":
            lines.clear()
    return []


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
            end, rest = whole_lines_end(file), b""
            while end:
                start = file.seek(max(0, end - _BLOCK))
                lines = (file.read(end - start) + rest).split(b"\n")
                rest, end = lines.pop(0) if start else b"", start
                yield from reversed(lines)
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
