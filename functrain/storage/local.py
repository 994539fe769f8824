"""File operations under a run's root, on a local disk or at an fsspec URL.

Paths are relative and use slashes. Nothing here expands wildcards, so any folder name is safe.
"""

import errno
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

from functrain.distributed import progress
from functrain.errors import CheckpointError, ConfigError
from functrain.storage.remote import RemoteStorage

SET_ASIDE = "set-aside"

Location = str | os.PathLike[str]


class LocalStorage:
    renames_folders = True

    def __init__(self, root: Location) -> None:
        self._shown = Path(root).expanduser()
        self._root = self._shown.absolute()  # the program may change directory later

    def describe(self, path: str) -> str:
        return str(self._shown / path)

    def is_at(self, folder: Path) -> bool:
        return self._root.resolve() == folder.resolve()

    def folders(self, path: str) -> list[str]:
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self._root / path) as found,
        ):
            return sorted(entry.name for entry in found if entry.is_dir())
        return []

    def files(self, path: str) -> list[str]:
        """Every file below `path`, relative to it."""
        top = self._root / path
        walk = os.walk(top, onerror=_raise_unless_absent)
        found = (Path(folder, name) for folder, _, names in walk for name in names)
        return sorted(file.relative_to(top).as_posix() for file in found)

    def open(self, path: str) -> IO[bytes]:
        progress.tick()
        return (self._root / path).open("rb", buffering=0)

    def local_path(self, path: str) -> Path:
        return self._root / path

    def local_copy(self, path: str) -> AbstractContextManager[Path]:
        return nullcontext(self._root / path)

    def drop_copies(self) -> None:
        """There are none."""

    @contextmanager
    def create(self, path: str) -> Iterator[IO[bytes]]:
        """Write a file that is on the disk when the block ends."""
        target = self._root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def replace(self, path: str, content: bytes) -> None:
        """Write a small file, of which a reader sees the old content or the new."""
        with self.create(f"{path}.partial") as file:
            file.write(content)
        (self._root / f"{path}.partial").replace(self._root / path)
        sync_folder((self._root / path).parent)

    def share(self, source: str, target: str) -> None:
        """Give `target` the content of `source` without writing it again."""
        (self._root / target).parent.mkdir(parents=True, exist_ok=True)
        (self._root / target).hardlink_to(self._root / source)

    def move(self, source: str, target: str) -> None:
        """Move a file or a folder, durably."""
        old, new = self._root / source, self._root / target
        new.parent.mkdir(parents=True, exist_ok=True)
        for folder, _, _ in os.walk(old):
            sync_folder(Path(folder))
        old.rename(new)
        sync_folder(new.parent)
        sync_folder(new.parent.parent)

    def delete(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)
        progress.tick()

    def delete_folder(self, path: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._root / path)

    def delete_if_empty(self, path: str) -> None:
        for folder, _, _ in os.walk(self._root / path, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()

    def has_links(self, path: str) -> bool:
        """Whether deleting below `path` could reach into another folder."""
        top = self._root / path
        inner = (Path(folder, name) for folder, names, _ in os.walk(top) for name in names)
        return top.is_symlink() or any(folder.is_symlink() for folder in inner)


def _raise_unless_absent(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def sync_folder(folder: Path) -> None:
    """Make a folder's entries durable, where the system can."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def is_url(location: object) -> bool:
    return isinstance(location, str) and re.match(r"[A-Za-z][\w+.:-]+://", location) is not None


Storage = LocalStorage | RemoteStorage


def open_storage(location: Location, options: Mapping[str, Any] | None = None) -> Storage:
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"a run's location must be a path or a URL, got {location!r}")
    if isinstance(location, str) and location.startswith("file://"):
        return LocalStorage(location.removeprefix("file://"))
    return (
        RemoteStorage(str(location), options or {}) if is_url(location) else LocalStorage(location)
    )


def read_up_to(stream: Any, size: int) -> bytes:
    """In blocks, since one `read(size)` would set aside that much memory at once."""
    data = bytearray()
    while len(data) < size and (block := stream.read(1 << 22)):
        data += block
    return bytes(data)


def cannot_read(where: str, error: OSError) -> CheckpointError:
    # Not damage: a network fault or a permission must not get a good checkpoint set aside.
    return CheckpointError(f"cannot read {where}: {error}. The checkpoints are as they were.")
