"""A thread that brings one service up to date with a run's folder, and keeps it so.

    connect ─▶ ask how far it has come ─▶ send what is new ⟲ ─▶ finish
       ▲───────────────── after any failure ───────┘

The run never waits for it but at its start and end, and there only for a bounded time.
"""

import itertools
import json
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import evolve

from functrain import files, jitter
from functrain.core.state import TrainState
from functrain.journal import logs
from functrain.journal.logs import Entry, Start
from functrain.trackers import outbox
from functrain.trackers.backlog import Backlog, Position
from functrain.trackers.connection import Connection, Row
from functrain.trackers.media import File, Media, content

Bookmark = Mapping[str, Any]
#: Continues the run of a bookmark, and returns None if that is gone. Given {}, it makes one.
Connect = Callable[[Bookmark], Connection | None]

_VALUES_AT_ONCE = 5000
_LONGEST_PAUSE = 60.0
# Once the run is over. The first try may only find out that a helper process has died.
_LAST_TRIES = 3
_IN_THE_OUTBOX = -1


class Follower:
    """It sends what is new every `seconds`, and keeps its `bookmark` in the file `path`.

    `known` are the bookmarks of runs to continue, best first. The remote run begins with the
    segment `first`, or else with the last start from step 0. The training thread sets `state`, and
    empties `notes`, which are for the user.
    """

    def __init__(
        self,
        connect: Connect,
        known: Sequence[Bookmark],
        folder: Path,
        path: Path,
        first: str | None,
        seconds: float,
    ) -> None:
        self._connect, self._known, self._first = connect, list(known), first
        self._folder, self._path, self._seconds = folder, path, seconds
        self._media = Media(folder)
        self.bookmark: Bookmark | None = known[0] if known else None
        self.state = TrainState()
        self.notes: deque[str] = deque()
        self.connection: Connection | None = None
        self.error: Exception | None = None
        self.batches = 0
        self.is_complete = False
        #: Set once it has connected or failed to, and once it has nothing more to do.
        self.has_tried, self.is_over = threading.Event(), threading.Event()
        self._wake, self._is_ending, self._is_abandoned = threading.Event(), False, False
        self._shown = TrainState().best
        self._older: list[Entry] = []

    def start(self, state: TrainState) -> None:
        self.state = state
        threading.Thread(target=self._run, name="functrain-follow", daemon=True).start()

    def hurry(self) -> None:
        """Send what is new now, unless the service is failing."""
        if self.error is None:
            self._wake.set()

    def end(self, state: TrainState) -> None:
        """Everything has been logged."""
        self.state, self._is_ending = state, True
        self._wake.set()

    def abandon(self) -> None:
        """It stops after the call that it is in."""
        self._is_abandoned = True
        self._wake.set()
        if (connection := self.connection) is not None:
            connection.abandon()

    def _run(self) -> None:
        pause, tries = self._seconds, 0
        with jitter.apart():
            while not (self._is_abandoned or self.is_complete or tries == _LAST_TRIES):
                self._wake.clear()
                is_last = self._is_ending
                try:
                    self._turn(is_last)
                    pause, self.error = self._seconds, None
                except Exception as error:
                    self.error = error
                    self.has_tried.set()
                    self._drop()
                    pause, tries = min(2 * pause, _LONGEST_PAUSE), tries + is_last
                if not self._is_ending:
                    self._wake.wait(pause)
            if not self.is_complete:
                self._drop()
        self.is_over.set()

    def _drop(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            with suppress(Exception):
                connection.drop()

    def _turn(self, is_last: bool) -> None:
        connection, state = self.connection or self._open(), self.state
        for rows in self._batches():
            if self._is_abandoned:
                return
            connection.send(rows)
            self.batches += 1
        if changed := {n: each for n, each in state.best.items() if each != self._shown.get(n)}:
            values = {f"best/{name}": score.value for name, score in changed.items()}
            values |= {f"best_step/{name}": score.step for name, score in changed.items()}
            connection.show(values, state.step)
            self._shown = state.best
        if is_last and not self._is_abandoned:
            if connection.finish(state):
                self._keep({**(self.bookmark or {}), "position": self._backlog.position})
            self.is_complete = True

    def _open(self) -> Connection:
        connection, last = self._find()
        self.connection = connection
        position = self._position(connection, last)
        inherited = {"outbox": last["outbox"]} if "outbox" in last else {}
        self._keep({**connection.address, "position": position, **inherited})
        connection.prepare(position, self.notes.append)
        self.error, self._shown = None, TrainState().best
        self.has_tried.set()
        self._backlog = Backlog(self._newest_first(last.get("outbox")), position, self._is_same)
        self._offset = self._backlog.offset
        return connection

    def _find(self) -> tuple[Connection, Bookmark]:
        for last in self._known:
            if (connection := self._connect(last)) is not None:
                return connection, last
        connection = self._connect({})
        assert connection is not None
        for last in self._known[:1]:
            self.notes.append(
                f"no longer has the run {last['id']}, so the run {connection.address['id']} takes "
                "its place, and gets the logs that the folder has"
            )
            return connection, last
        return connection, {}

    def _position(self, connection: Connection, last: Bookmark) -> Position:
        if connection.address["id"] != last.get("id"):
            return {}
        arrived, noted = connection.arrived(last), last.get("position")
        if isinstance(arrived, Mapping):
            return arrived
        if noted is None and "outbox" in last:
            path = self._path.with_suffix(".jsonl")
            return {outbox.SEGMENT: outbox.rows_there(path, arrived or 0)}
        return noted or {}

    def _keep(self, bookmark: Bookmark) -> None:
        self.bookmark, self._known = bookmark, [bookmark]
        if not self._is_abandoned:  # the folder may be another start's by now
            write_bookmark(self._path, bookmark)

    def _newest_first(self, saved: Bookmark | None) -> Iterator[tuple[int, Start | Entry]]:
        for offset, each in logs.newest_first(self._folder):
            yield offset, each
            if isinstance(each, Start) and (each.is_first or each.segment == self._first):
                break
        if saved:
            self._older = outbox.entries(self._path.with_suffix(".jsonl"), saved)
            before: list[Start | Entry] = [*self._older, Start(None, outbox.SEGMENT, saved["step"])]
            yield from zip(itertools.repeat(_IN_THE_OUTBOX), reversed(before))

    def _is_same(self, *plain: Any) -> bool:
        one, other = (content(self._media.from_journal({"": each})[""]) for each in plain)
        is_nan = all(isinstance(each, float) and math.isnan(each) for each in (one, other))
        return is_nan or bool(one == other)

    def _batches(self) -> Iterator[list[Row]]:
        rows: list[Row] = []
        size = 0
        for entry in self._new_entries():
            if values := self._backlog.take(entry):
                rows.append(self._row(evolve(entry, values=values)))
                size += sum(100 if isinstance(each, dict) else 1 for each in values.values())
            if size >= _VALUES_AT_ONCE:
                yield rows
                rows, size = [], 0
        if rows:
            yield rows

    def _new_entries(self) -> Iterator[Entry]:
        if self._offset == _IN_THE_OUTBOX:
            self._offset = 0
            yield from self._older
        for self._offset, entry in logs.entries_from(self._folder, self._offset):  # noqa: B020
            if entry is not None:
                yield entry

    def _row(self, entry: Entry) -> Row:
        values = self._media.from_journal(entry.values)
        for name, value in list(values.items()):
            if isinstance(value, File) and value.read() is None:
                self.notes.append(f"does not get {value.path}, which was deleted or changed")
                del values[name]
        return Row(entry.step, entry.time, values, self._backlog.position)


def read_bookmark(path: Path) -> Bookmark:
    """Empty if there is none. A checkpoint has an older one, to fall back on."""
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict) and "id" in found:
            return found
    return {}


def write_bookmark(path: Path, bookmark: Bookmark) -> None:
    if path.parent.parent.is_dir():  # a folder that was moved must not come back
        with files.replacing(path) as file:
            file.write(json.dumps(bookmark).encode())
