"""What W&B and MLflow have in common: one remote run for a run, which follows the run's folder.

A resume continues the remote run of its bookmark. A start from step 0 makes a new one. So does a
fork's first start, and that one names its parent.
"""

import importlib
import importlib.util
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any

import xxhash

from functrain.core.config import plain_config
from functrain.core.redaction import redact_text
from functrain.core.state import TrainState
from functrain.distributed import progress
from functrain.errors import RunFolderError, TrackerError
from functrain.journal.format import BOOKMARKS
from functrain.journal.format import FILE_NAME as JOURNAL
from functrain.journal.outline import read_outline
from functrain.journal.reader import Backwards
from functrain.storage import lock
from functrain.storage.local import LocalStorage
from functrain.storage.log_mirror import read_parent
from functrain.trackers import outbox
from functrain.trackers.connection import Connection, was_interrupted
from functrain.trackers.follower import Bookmark, Connect, Follower, read_bookmark, write_bookmark
from functrain.trackers.protocol import RunInfo, Tracker
from functrain.trackers.values import valid_run, valid_state

# How long a run waits: for a new remote run, at its end with no progress, and after a signal.
_START_SECONDS, _END_SECONDS, _SIGNAL_SECONDS = 120.0, 60.0, 2.5
_POLL_SECONDS = 0.1


class Service(Tracker):
    """`package` is the service's module, and functrain's extra for it."""

    #: How often it is sent what is new.
    _seconds: float

    def __init__(self, package: str, destination: object) -> None:
        # Not imported, since that takes seconds and only the main rank needs it.
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"trackers.{type(self).__name__} needs the package {package}. In your clone of "
                f'functrain, run: pip install ".[{package}]"',
                name=package,
            )
        self._package = package
        # A run may log to two places with one class, and each needs a bookmark.
        self._file_name = f"{package}-{xxhash.xxh32_hexdigest(repr(destination).encode())}.json"
        self._follower: Follower | None = None
        self._ended: float | None = None
        #: Whether the process has been asked to end.
        self._is_signalled: Callable[[], bool] = bool

    @abstractmethod
    def _connector(self, run: RunInfo, parent: Mapping[str, Any], left: Bookmark) -> Connect:
        """`parent` is how a fork names its parent. `left` is a run that nothing will resume."""

    def start(self, run: RunInfo) -> None:
        importlib.import_module(self._package)  # here, as a loader may fork at any moment
        folder = self._folder = run.folder.absolute()
        path, parent = folder / BOOKMARKS / self._file_name, read_parent(LocalStorage(folder))
        parents_id = (run.parent_bookmark or {}).get("id")
        last = read_bookmark(path) or _adopted(path.with_suffix(".jsonl"), run)
        if run.resumed_from is None:
            known = []
            for stale in (path, path.with_suffix(".jsonl")):
                stale.unlink(missing_ok=True)
        else:
            known = _to_continue(last, run.bookmark or {}, parents_id)
            if last in known and not path.exists():
                write_bookmark(path, last)
        named = {"folder": parent.folder, "step": parent.step} if parent else {}
        named |= {"run_id": parents_id} if parents_id else {}
        connect = self._connector(valid_run(run), named, {} if run.resumed_from else last)
        first = parent.mark if parent else None
        self._follower = Follower(connect, known, folder, path, first, self._seconds)
        self._ended, self._has_warned = None, False
        self._follower.start(valid_state(run.state))
        if not known and (run.resumed_from is None or (parent and parent.step == run.state.step)):
            self._await_new_run(self._follower)

    def _await_new_run(self, follower: Follower) -> None:
        """A wrong address or key is best found now. A signal comes first, and may be the cause."""
        deadline = monotonic() + _START_SECONDS
        while not (follower.has_tried.wait(_POLL_SECONDS) or self._is_signalled()):
            progress.tick()
            if monotonic() >= deadline:
                break
        has_failed = follower.error is not None or not follower.has_tried.is_set()
        if has_failed and not self._is_signalled():
            follower.abandon()
            raise follower.error or TimeoutError(
                f"no answer in {_START_SECONDS:.0f} seconds. Check its server and address"
            )

    def _connection(self) -> Connection | None:
        """For calls of the user's own, which may wait for the service where the run does not."""
        while (follower := self._follower) and not follower.has_tried.wait(_POLL_SECONDS):
            if self._is_signalled() or self._ended is not None:
                break
        return follower.connection if follower else None

    def log(self, values: Mapping[str, Any], step: int) -> None:
        """The follower reads them from the journal."""

    def progress(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        if (follower := self._follower) is not None:
            follower.state = state
            self._pass_on_notes(follower)
            if (error := follower.error) is not None and not self._has_warned:
                self._has_warned = True
                self._warn(f"is failing, and will catch up from the run's folder: {error!r}")

    def flush(self) -> Any:
        if self._follower is None:
            return None
        self._follower.hurry()
        return self._follower.bookmark

    def _end(self, state: TrainState) -> None:
        """The first half of `close`, so that several services can share the time."""
        if self._follower is not None and self._ended is None:
            self._ended = monotonic()
            self._follower.end(valid_state(state))

    def close(self, state: TrainState, summary: str) -> None:
        if problem := self._await_end(state, is_urgent=was_interrupted(state)):
            self._warn(
                f"lacks this run's last logs or its end: {problem}. They are in {self._folder}. "
                "The run's next start sends them, and so does this tracker's catch_up(folder)."
            )

    def _await_end(self, state: TrainState, *, is_urgent: bool) -> str | None:
        """Returns why the service is not up to date, if it is not."""
        self._end(state)
        if (follower := self._follower) is None or (ended := self._ended) is None:
            return None
        moved, place = ended, None
        try:
            while not follower.is_over.wait(_POLL_SECONDS):
                progress.tick()
                if is_urgent or self._is_signalled():
                    if monotonic() - ended >= _SIGNAL_SECONDS:
                        break
                    continue
                connection = follower.connection
                before, place = place, (follower.batches, connection and connection.uploaded())
                moved = moved if place == before else monotonic()
                if monotonic() - moved >= _END_SECONDS:
                    break
        finally:
            if not follower.is_over.is_set():
                follower.abandon()
        self._pass_on_notes(follower)
        if follower.is_complete:
            return None
        return repr(follower.error) if follower.error else "it did not answer in time"

    def _pass_on_notes(self, follower: Follower) -> None:
        while follower.notes:
            self._warn(follower.notes.popleft())

    def _warn(self, text: str) -> None:
        warnings.warn(redact_text(f"{type(self).__name__} {text}"), stacklevel=3)

    def catch_up(self, folder: str | os.PathLike[str]) -> None:
        """Send whatever the service lacks of the run in `folder`, which must not be alive.

        This needs no model and no checkpoint. It raises `TrackerError` if the service fails.
        """
        root = lock.local(folder)
        if not (root / JOURNAL).is_file():
            raise RunFolderError(f"{folder} has no {JOURNAL}. Give the folder of a Runner.")
        path = root / BOOKMARKS / self._file_name
        if path.with_suffix(".jsonl").exists() and not path.exists():
            raise TrackerError(
                f"{folder} was last run by an older release. Start its program, which catches up."
            )
        held = lock.FolderLock(root)
        try:
            config = plain_config(read_outline(root).get("config"))
            journal = Backwards.in_folder(root)
            state = journal.final_state() or TrainState(step=journal.last_step()).stop(
                "interrupted", "it was killed"
            )
            self.start(RunInfo(root, state, config, resumed_from="its folder"))
            if problem := self._await_end(state, is_urgent=False):
                raise TrackerError(redact_text(f"{type(self).__name__} failed: {problem}"))
        finally:
            held.release()


def _adopted(path: Path, run: RunInfo) -> Bookmark:
    """The bookmark of a run that has an outbox, which is read as it was at this start."""
    if not (header := outbox.header(path)):
        return {}
    mark = run.bookmark if run.bookmark and run.bookmark["id"] == header["id"] else {}
    return {**header, "outbox": {"number": mark.get("number", 0), "step": run.state.step}}


def _to_continue(last: Bookmark, saved: Bookmark, parents_id: str | None) -> list[Bookmark]:
    """The folder's bookmark is the newer. The checkpoint's says which run is this one's."""
    known = [last] if last.get("id") == saved.get("id") else [saved, last]
    return [each for each in known if each and each["id"] != parents_id]
