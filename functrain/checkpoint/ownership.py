"""One start's right to write where its run keeps checkpoints."""

import json
import secrets
import warnings
from contextlib import suppress
from pathlib import Path

from attrs import field, frozen

from functrain import files
from functrain.checkpoint.facts import Tail
from functrain.checkpoint.lineage import Lineage
from functrain.errors import CheckpointError, FunctrainError, RunFolderError
from functrain.journal.reader import Backwards
from functrain.serialization.layout import LARGEST_MANIFEST
from functrain.storage.base import Storage, cannot_read
from functrain.storage.local import LocalStorage
from functrain.storage.lock import LOCK_NAME, FolderLock
from functrain.storage.log_mirror import Mirror, read_parent

_OWNER = ".owner"


@frozen
class Owner:
    """The file in which a storage names its run's lineage, and the `segment` that may commit."""

    segment: str | None = None
    lineage: Lineage = field(factory=Lineage)

    @classmethod
    def read(cls, storage: Storage) -> "Owner":
        try:
            with storage.open(_OWNER) as file:
                content = json.loads(files.read_up_to(file, LARGEST_MANIFEST))
            cuts = {key: cut and int(cut) for key, cut in content["lineage"].items()}
            return cls(content["segment"], Lineage(cuts))
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except OSError as error:
            raise cannot_read(storage.describe(_OWNER), error) from error
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            return cls()  # the checkpoints and the journal say the same, only more slowly

    def write(self, storage: Storage) -> None:
        content = {"segment": self.segment, "lineage": self.lineage.cuts}
        storage.replace(_OWNER, json.dumps(content).encode())


class Ownership:
    """A run's folder has a lock. A storage apart from it has none, so the later starter wins.

    `segment` names this start. All but `is_visible` is for the main rank.
    """

    def __init__(self, storage: Storage, folder: Path) -> None:
        self._storage, self._folder = storage, folder
        self._mirror = None if storage.is_at(folder) else Mirror(storage)
        self._lock: FolderLock | None = None
        self._before: Owner | None = None
        self._has_committed = False
        self.segment = secrets.token_hex(8)

    def lock(self, shown: Path) -> None:
        self._lock = FolderLock(shown)

    def compare_journals(self) -> tuple[bool, bool]:
        """Whether the storage's run last saved on another machine, and whether it is a stranger."""
        lineage = Owner.read(self._storage).lineage if self._mirror else Lineage()
        if not lineage.cuts:
            return False, False
        # A fork and its parent share a past, and yet are two runs.
        ours, segments = read_parent(LocalStorage(self._folder)), set[str]()
        journal = Backwards.in_folder(self._folder)
        is_parents = ours and ours.mark not in lineage.cuts
        for segment in () if is_parents else journal.segments():
            if segment == lineage.latest:
                return False, False
            segments.add(segment)
        theirs = read_parent(self._storage)
        is_related = theirs.mark in segments if theirs else not segments.isdisjoint(lineage.cuts)
        return True, not is_related and bool(Tail.of(journal.notes()).resumable)

    def take(self) -> bool:
        """Try the storage, and shut out any other start. False if the lock has done so."""
        try:
            if self._mirror and self._before is None:
                self._before = Owner.read(self._storage)
                Owner(self.segment, self._before.lineage).write(self._storage)
        except FunctrainError:
            raise
        except Exception as error:  # the clients of remote stores have errors of their own
            raise CheckpointError(
                f"cannot use the storage {self._storage.describe('')}: {error}. Check storage=, "
                "storage_options= and the permission to write there."
            ) from error
        return self._mirror is not None

    def fetch_logs(self) -> None:
        Mirror(self._storage).fetch(self._folder)

    def is_visible(self) -> bool:
        """On another rank, once the main one has taken it."""
        if self._mirror is None:
            return (self._folder / LOCK_NAME).exists()
        return Owner.read(self._storage).segment == self.segment

    def check(self) -> None:
        # Some file systems renumber their files, so the journal must agree that the lock is gone.
        if self._lock and not self._lock.is_intact():
            latest = next(Backwards.in_folder(self._folder).segments(), None)
            if latest != self.segment and (latest or not self._mirror):
                raise RunFolderError(
                    f"{self._folder} was moved or deleted while this run was alive, or lost its "
                    "lock to another run, so this one must not save there. If it was moved, start "
                    "the run again in its new place."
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
        self.send_logs()  # first, as another machine takes them to be as new as the lineage
        if not self._has_committed:
            Owner(self.segment, lineage).write(self._storage)
            self._has_committed = True

    def send_logs(self) -> None:
        try:
            if self._mirror:
                self._mirror.send(self._folder)
        except Exception as error:  # the checkpoint matters more
            warnings.warn(f"could not copy the logs to the storage: {error}", stacklevel=2)

    def close(self) -> None:
        """A start that was refused, or only looked, must not end a run that is alive."""
        with suppress(Exception):  # a later start has the storage
            if self._has_committed or self._before:
                self.check()
            if self._has_committed:
                self.send_logs()
            elif self._before:
                self._before.write(self._storage)
        if self._lock:
            self._lock.release()
