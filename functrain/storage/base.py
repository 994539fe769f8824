"""What every storage does: files under a run's root, and folders that exist whole or not at all.

A folder is *committed* once it has its `RECORD`. It is written in a staging place and then
published, and its removal begins with a marker. So a kill or a power cut at any point leaves either
a whole folder or a leftover that `clean_up` recognises.

Paths are relative and use slashes. Nothing here expands wildcards, so any folder name is safe.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from functrain.errors import CheckpointError

Location = str | os.PathLike[str]

RECORD = "manifest.json"
STAGING, REMOVING = ".staging", ".removing"


class Storage(ABC):
    #: Where it is on this machine's disks, if it is.
    root: Path | None = None

    @abstractmethod
    def describe(self, path: str) -> str: ...

    @abstractmethod
    def folders(self, path: str) -> list[str]: ...

    @abstractmethod
    def files(self, path: str) -> list[str]:
        """Every file below `path`, relative to it."""

    @abstractmethod
    def open(self, path: str) -> IO[bytes]: ...

    @abstractmethod
    def local_copy(self, path: str) -> AbstractContextManager[Path]:
        """It stays until `drop_copies`, so that verifying and loading share one download."""

    def drop_copies(self) -> None:
        return

    @abstractmethod
    def create(self, path: str) -> AbstractContextManager[IO[bytes]]:
        """Write a file in a staging place. Its bytes are durable when the block ends."""

    @abstractmethod
    def replace(self, path: str, content: bytes) -> None:
        """Write a small file durably. A reader sees the old content or the new."""

    def touch(self, path: str) -> None:
        """Write an empty file in a staging place."""
        self.replace(path, b"")

    @abstractmethod
    def share(self, source: "Storage", path: str, target: str) -> bool:
        """Give `target` the content of a file without writing it again, if that can be done."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Move a folder, durably."""

    @abstractmethod
    def delete(self, path: str) -> None: ...

    @abstractmethod
    def delete_folder(self, path: str) -> None: ...

    @abstractmethod
    def delete_if_empty(self, path: str) -> None: ...

    def has_links(self, path: str) -> bool:
        """Whether deleting below `path` could reach into another folder."""
        return False

    def is_at(self, folder: Path) -> bool:
        return self.root is not None and self.root.resolve() == folder.resolve()

    @abstractmethod
    def staging(self, folder: str) -> str:
        """Where the files of `folder` are written."""

    @abstractmethod
    def begin(self, folder: str, make_way: Callable[[], None]) -> None:
        """`make_way` frees the name. This or `publish` calls it, as late as the storage allows."""

    @abstractmethod
    def publish(self, folder: str, record: bytes, make_way: Callable[[], None]) -> None: ...

    def discard_staged(self, folder: str) -> None:
        """Delete what was staged apart from `folder`. `clean_up` sees to what is inside it."""
        return

    @abstractmethod
    def _withdraw(self, folder: str) -> None:
        """Give a committed folder the marker `REMOVING`, durably."""

    def _settle_deletions(self, folder: str) -> None:
        return

    def remove(self, folder: str, files: Iterable[str]) -> None:
        """Delete a committed folder's record and these files. Whatever else it has stays."""
        if not self.has_links(folder):
            self._withdraw(folder)
            self._finish_removing(folder, files)

    def _finish_removing(self, folder: str, files: Iterable[str]) -> None:
        for file in (*files, RECORD, STAGING):
            self.delete(f"{folder}/{file}")
        self._settle_deletions(folder)  # the marker must outlive the files that it explains
        self.delete(f"{folder}/{REMOVING}")
        self.delete_if_empty(folder)

    def clean_up(self, folder: str, listed_in: Callable[[str], Collection[str] | None]) -> None:
        """Clear away what a killed save or removal left of `folder`.

        `listed_in` gives the files that a record in it names, or None if that is no sound record.
        """
        files = self.files(folder)
        if self.has_links(folder):
            return
        if REMOVING in files:
            doomed = listed_in(REMOVING) or listed_in(RECORD)
            if doomed or RECORD not in files:
                self._finish_removing(folder, doomed or ())
        elif STAGING in files and listed_in(RECORD):
            self.delete(f"{folder}/{STAGING}")
        elif STAGING in files:
            self.delete_folder(folder)
        elif not files:
            self.delete_if_empty(folder)


def is_url(location: object) -> bool:
    return isinstance(location, str) and re.match(r"[A-Za-z][\w+.:-]+://", location) is not None


def cannot_read(where: str, error: OSError) -> CheckpointError:
    # Not damage: a network fault or a permission must not get a good checkpoint set aside.
    return CheckpointError(f"cannot read {where}: {error}. The checkpoints are as they were.")
