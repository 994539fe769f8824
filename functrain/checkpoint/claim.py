"""One start's claim on the place where its run keeps checkpoints."""

import secrets
import warnings
from contextlib import suppress
from pathlib import Path

from functrain.checkpoint.lineage import Lineage, Owner
from functrain.errors import CheckpointError, FunctrainError, RunFolderError
from functrain.journal.parent import read_parent
from functrain.journal.reader import last_resumable, notes_backwards, segment_of
from functrain.storage.local import Storage
from functrain.storage.log_mirror import Mirror, stored_parent


class Claim:
    """A run's folder has a lock. A storage apart from it has none, so the later starter wins.

    `segment` names this start. All but `is_visible` is for the main rank.
    """

    def __init__(self, storage: Storage, folder: Path) -> None:
        self._storage, self._folder = storage, folder
        self._mirror = None if storage.is_at(folder) else Mirror(storage, folder)
        self._before: Owner | None = None
        self._identity: tuple[int, int] | None = None
        self._has_committed = False
        self.segment = secrets.token_hex(8)

    def take(self) -> None:
        """Try the storage, shut out any other start, and fetch the logs of other machines."""
        if self._mirror is None:
            self._identity = _identity_of(self._folder)
            return
        try:
            before = Owner.read(self._storage)
            is_behind = self._is_behind(before.lineage)
            Owner(self.segment, before.lineage).write(self._storage)
            self._before = before
            if is_behind:
                self._mirror.fetch()
        except FunctrainError:
            raise
        except Exception as error:  # the clients of remote stores have errors of their own
            raise CheckpointError(
                f"cannot use the storage {self._storage.describe('')}: {error}. Check storage=, "
                "storage_options= and the permission to write there."
            ) from error

    def _is_behind(self, lineage: Lineage) -> bool:
        """Whether the storage's run last saved on another machine."""
        # A fork and its parent share a past, and yet are two runs.
        ours, theirs = read_parent(self._folder), stored_parent(self._storage)
        is_parents, segments = ours and ours.mark not in lineage.cuts, set[str | None]()
        for note in notes_backwards(self._folder) if lineage.cuts and not is_parents else ():
            if (segment := segment_of(note)) and segment == lineage.latest:
                return False
            segments.add(segment)
        is_related = theirs.mark in segments if theirs else not segments.isdisjoint(lineage.cuts)
        if lineage.cuts and not is_related and last_resumable(self._folder):
            raise RunFolderError(
                f"the storage {self._storage.describe('')} belongs to another run than the journal "
                f"in {self._folder}. Nothing was changed. Give this run's storage, or go on with "
                "that run in an empty folder."
            )
        return bool(lineage.cuts)

    def is_visible(self) -> bool:
        """On another rank, once the main one has taken it."""
        return self._mirror is None or Owner.read(self._storage).segment == self.segment

    def give_back(self) -> None:
        """A start that was refused, or only looked, must not end a run that is alive."""
        with suppress(Exception):
            if self._before and not self._has_committed:
                self.check()
                self._before.write(self._storage)

    def check(self) -> None:
        # The lock went with the folder. Some file systems renumber, so the journal must agree.
        if self._identity and self._identity != _identity_of(self._folder):
            segments = filter(None, map(segment_of, notes_backwards(self._folder)))
            if next(segments, None) != self.segment:
                raise RunFolderError(
                    f"{self._folder} was moved or deleted while this run was alive, so it must not "
                    "save there. If it was moved, start the run again in its new place."
                )
        if self._mirror and Owner.read(self._storage).segment not in (self.segment, None):
            raise RunFolderError(
                f"another run has started on the storage {self._storage.describe('')} since this "
                "one did, so this one must not save there. If both are wanted, give each a "
                "storage of its own."
            )

    def before_commit(self, lineage: Lineage) -> None:
        """A start that commits nothing leaves the lineage as it was."""
        self.check()
        if not self._has_committed:
            Owner(self.segment, lineage).write(self._storage)
            self._has_committed = True
        self._send_logs()

    def send_logs(self) -> None:
        """For what was logged since the last commit."""
        with suppress(Exception):  # a later start has the storage, or the next commit will tell
            if self._has_committed:
                self.check()
                self._send_logs()

    def _send_logs(self) -> None:
        try:
            if self._mirror:
                self._mirror.send()
        except Exception as error:  # the checkpoint matters more
            warnings.warn(f"could not copy the logs to the storage: {error}", stacklevel=2)


def _identity_of(folder: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        found = folder.stat()
        return found.st_dev, found.st_ino
    return None
