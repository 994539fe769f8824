"""Writes the journal."""

import os
import shutil
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from functrain import files
from functrain.core.events import Event
from functrain.core.serialize import to_plain
from functrain.core.state import TrainState
from functrain.errors import RunFolderError
from functrain.journal.format import FILE_NAME, NOTE, event_line, log_line, note_line
from functrain.journal.reader import whole_lines_end
from functrain.version import __version__

# Which bounds a line, however many parameters have their histograms logged.
_VALUES_A_LINE = 1000


def start_line(
    segment: str, parent: Mapping[str, Any] | None, details: Mapping[str, Any], state: TrainState
) -> str:
    """`parent` is the `position` stored in the checkpoint resumed from."""
    place = {"functrain": __version__, "segment": segment, "parent": parent}
    return note_line("start", {**place, **details, "state": to_plain(state)})


def append_note(folder: Path, record: str) -> None:
    """Add a note to a journal that no run has open."""
    Journal(folder, "", note_line(record, {})).close()


class Journal:
    """Appends one segment. Events join `waiting`, and `flush` writes them in a batch.

    `first_line` is from `start_line`. Only `note_apart` may be called on another thread.
    """

    def __init__(self, folder: Path, segment: str, first_line: str) -> None:
        self._path, self._segment = folder / FILE_NAME, segment
        self._events, self._logs, self._turn = 0, 0, threading.Lock()
        self.waiting: list[Event] = []
        try:
            self._folder = folder.stat()
            if is_new := not self._path.exists():
                with files.replacing(self._path) as file:  # so that it always begins with a start
                    file.write(f"{first_line}\n".encode())
            self._open()
        except OSError as error:
            raise self._unwritable(error) from error
        if not is_new:
            self.flush(first_line)

    def _open(self) -> None:
        self._file = self._path.open("a+b", buffering=0)
        self._file.truncate(whole_lines_end(self._file))
        self._identity, self._size = self._path.stat(), self._file.seek(0, os.SEEK_END)

    def note(self, record: str, *, durable: bool = False, **fields: Any) -> None:
        """Write a line that is not an event, after the events so far."""
        self.flush(note_line(record, fields), durable=durable)

    def note_apart(self, record: str, **fields: Any) -> None:
        """Write a note whose place among the events means nothing, unless the segment has ended."""
        self._write([note_line(record, fields)], durable=False)

    def log(self, values: Mapping[str, Any], step: int, run_step: int) -> None:
        """Write it at once, since no later event may come to bring it along."""
        lines: list[str] = []
        items, when = iter(values.items()), round(time.time(), 3)
        while part := dict(islice(items, _VALUES_A_LINE)):
            place = {"segment": self._segment, "number": self._logs + len(lines)}
            steps = {"run_step": run_step, "step": step}
            lines.append(log_line({**place, **steps, "time": when, "values": part}))
        self.flush(*lines)
        self._logs += len(lines)

    def position(self) -> dict[str, Any]:
        """Make every event so far durable, and say where a resume from here continues."""
        position = {"segment": self._segment, "events": self._events + len(self.waiting)}
        self.note("mark", position=position, durable=True)
        return position

    def flush(self, *extra_lines: str, durable: bool = False) -> None:
        self._write([*map(event_line, self.waiting), *extra_lines], durable)
        self._events += len(self.waiting)
        self.waiting.clear()

    def _write(self, lines: list[str], durable: bool) -> None:
        data = memoryview("\n".join([*lines, ""]).encode())
        with self._turn:
            if self._file.closed:
                return
            written = 0
            try:
                self._put_back_if_replaced()
                self._refuse_if_taken()
                while written < len(data):
                    written += self._file.write(data[written:])
                if durable:
                    files.sync_file(self._file)
            except OSError as error:
                with suppress(OSError):  # half a line would spoil the next one too
                    self._file.truncate(self._file.seek(0, os.SEEK_END) - written)
                raise self._unwritable(error) from error
            self._size += written

    def _refuse_if_taken(self) -> None:
        """A lock can be lost, as on a file system without flock. Then the later start wins."""
        if (size := self._file.seek(0, os.SEEK_END)) > self._size:
            self._file.seek(self._size)
            if f'{NOTE}"start"'.encode() in files.read_up_to(self._file, size - self._size):
                raise RunFolderError(
                    f"another run has started in {self._path.parent} since this one did, so this "
                    "one must not write there. If both are wanted, give each a folder of its own."
                )
        self._size = size

    def _put_back_if_replaced(self) -> None:
        """rsync, git and editors put another file in its place. The open one has it all still."""
        folder = self._path.parent
        if files.is_at(self._identity, self._path) or not files.is_at(self._folder, folder):
            return
        if self._path.exists() and not files.begins_with(self._file, self._path):
            files.set_aside(self._path, folder, FILE_NAME)
        with files.replacing(self._path) as file:
            self._file.seek(0)
            shutil.copyfileobj(self._file, file)
        with self._file:
            self._open()

    def _unwritable(self, error: OSError) -> RunFolderError:
        return RunFolderError(
            f"cannot write {self._path}: {error}. Earlier checkpoints are intact. Free some "
            "space or fix the permissions, then run the same command again."
        )

    def close(self) -> None:
        with self._turn:
            self._file.close()
