"""Reads what a run has logged, from a journal that may still be growing."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import frozen

from functrain.core.serialize import decode
from functrain.journal.format import FILE_NAME, LOG, LONGEST_LINE, NOTE, parse
from functrain.journal.reader import Backwards

_LOG, _START = LOG.encode(), f'{NOTE}"start"'.encode()


@frozen
class Entry:
    """The `log` record of this `number` in its segment, made while the run was at `run_step`."""

    segment: str
    number: int
    run_step: int
    step: int
    time: float
    values: Mapping[str, Any]


@frozen
class Start:
    """A segment went on from `step` of its `parent`. One that `is_first` resumed nothing."""

    segment: str | None
    parent: str | None
    step: int
    is_first: bool = False


def newest_first(folder: Path) -> Iterator[tuple[int, Start | Entry]]:
    """Each with its offset in the file. A spoiled line is passed over."""
    with (folder / FILE_NAME).open("rb") as file:
        size, journal = Backwards.of_open_file(file)
        for depth, line in journal.lines_with_depth():
            if line.startswith((_LOG, _START)) and (found := parsed(line)):
                yield size - depth, found


def entries_from(folder: Path, offset: int) -> Iterator[tuple[int, Entry | None]]:
    """Oldest first, each with the offset after it. The last is None, and says where to go on."""
    with (folder / FILE_NAME).open("rb") as file:
        file.seek(offset)
        while (line := file.readline(LONGEST_LINE)).endswith(b"\n") or len(line) == LONGEST_LINE:
            offset += len(line)
            if line.startswith(_LOG) and isinstance(found := parsed(line), Entry):
                yield offset, found
    yield offset, None


def parsed(line: bytes) -> Start | Entry | None:
    with suppress(KeyError, TypeError, ValueError):
        note = parse(line, FILE_NAME)
        if note["record"] == "log":
            where = note["segment"], note["number"], note["run_step"], note["step"]
            return Entry(*where, note["time"], decode(note["values"]))
        parent = note["parent"] and note["parent"]["segment"]
        return Start(note["segment"], parent, note["state"]["step"], not note.get("resumed_from"))
    return None
