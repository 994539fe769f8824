"""Writes the journal."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from functrain.core.events import Event
from functrain.core.serialize import to_plain
from functrain.core.state import TrainState
from functrain.errors import RunFolderError
from functrain.journal.format import FILE_NAME, event_line, note_line
from functrain.journal.reader import whole_lines_end
from functrain.version import __version__


class Journal:
    """Appends one segment. Events join `waiting`, and `flush` writes them in a batch."""

    def __init__(self, folder: Path, segment: str) -> None:
        self._path = folder / FILE_NAME
        self._segment = segment
        self._events = 0
        self.waiting: list[Event] = []
        self._file = self._path.open("a+b", buffering=0)
        self._size = self._file.truncate(whole_lines_end(self._file))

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

    def note(self, record: str, *, durable: bool = False, **fields: Any) -> None:
        """Write a line that is not an event."""
        self.flush(note_line(record, fields), durable=durable)

    def position(self) -> dict[str, Any]:
        """Make every event so far durable, and say where a resume from here continues."""
        position = {"segment": self._segment, "events": self._events + len(self.waiting)}
        self.note("mark", position=position, durable=True)
        return position

    def flush(self, *extra_lines: str, durable: bool = False) -> None:
        lines = [*map(event_line, self.waiting), *extra_lines, ""]
        data = memoryview("\n".join(lines).encode())
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
            self._size += written
            self._events += len(self.waiting)
            self.waiting.clear()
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
