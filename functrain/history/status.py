"""What can be told of a run from the end of its journal, its outline and its lock."""

import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from attrs import frozen

from functrain.checkpoint.catalog import Catalog
from functrain.core.description import Description
from functrain.core.serialize import from_plain
from functrain.core.state import TrainState
from functrain.errors import RunFolderError, StateError
from functrain.history.readers.policies import recorded_policies
from functrain.journal.format import FILE_NAME as JOURNAL
from functrain.journal.outline import read_outline, this_machine
from functrain.journal.parent import Parent
from functrain.journal.reader import Backwards
from functrain.journal.times import Times, parsed, time_of
from functrain.storage.lock import is_locked
from functrain.storage.log_mirror import read_parent

# Not every shared file system shows one machine's locks to another.
_RECENT_SECONDS = 60


@frozen
class Status:
    """`state` has the stage and the best scores as they are now, but may be from before `step`.

    `idle` is the seconds since the run last wrote to its journal.
    """

    status: str
    step: int
    state: TrainState
    config: Mapping[str, Any]
    policy: tuple[Description, ...]
    accepted: tuple[str, ...]
    parent: Parent | None
    idle: float | None = None
    time: Times | None = None


def read_status(catalog: Catalog) -> Status:
    storage = catalog.storage
    parent = read_parent(storage)
    if storage.root and catalog.has_journal:
        return _at_folder(storage.root, parent)
    if (newest := next(catalog.facts().own(), None)) is None:
        raise RunFolderError(
            f"{storage.describe('')} has no {JOURNAL} and no checkpoint, so it is not a functrain "
            "run. Give the folder that the Runner was given."
        )
    state = newest.state
    status = state.stopped.reason if state.stopped else "unknown"
    return Status(
        status,
        state.step,
        state,
        *_program(newest.bookmarks),
        parent,
        None,
        parsed(newest.bookmarks.get("spent")),
    )


def _at_folder(folder: Path, parent: Parent | None) -> Status:
    is_alive, outline = is_locked(folder), read_outline(folder)
    # After the lock, so that a run that ends meanwhile is not taken for killed.
    journal = Backwards.in_folder(folder)
    state, written = journal.final_state(), (folder / JOURNAL).stat().st_mtime
    if state is not None:
        with suppress(KeyError, StopIteration, TypeError, ValueError):  # a copy has a newer date
            written = datetime.fromisoformat(next(journal.notes())["time"]).timestamp()
    idle = max(0.0, time.time() - written)
    if state is not None:
        status = state.stopped.reason if state.stopped else "ended"
        return Status(status, state.step, state, *_program(outline), parent, idle, time_of(journal))
    is_elsewhere = is_alive is None or outline.get("machine", this_machine()) != this_machine()
    if is_alive or (is_elsewhere and idle < _RECENT_SECONDS):
        status = "running"
    elif parent and outline.get("segment") == parent.mark:
        status = "forked"
    else:
        status = "silent" if is_elsewhere else "killed"
    state = TrainState()
    with suppress(StateError):
        state = from_plain(outline.get("state"))
    return Status(
        status, journal.last_step(), state, *_program(outline), parent, idle, time_of(journal)
    )


def _program(
    fields: Mapping[str, Any],
) -> tuple[Mapping[str, Any], tuple[Description, ...], tuple[str, ...]]:
    config = fields.get("config")
    accepted: tuple[str, ...] = ()
    with suppress(TypeError, ValueError):
        accepted = tuple(
            f"at step {step}, {name}: {text}" for step, name, text in fields.get("accepted", ())
        )
    return config if isinstance(config, Mapping) else {}, tuple(recorded_policies(fields)), accepted
