"""Writing files so that they outlast a power cut, and reading them within a limit."""

import errno
import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from functrain.core.checks import unused

#: The folder of a run for what was damaged or in the way. Nothing in it is ever deleted.
SET_ASIDE = "set-aside"

_BLOCK = 1 << 20


def sync_file(file: IO[bytes]) -> None:
    file.flush()
    _sync(file.fileno())


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":  # whose fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # network file systems have only fsync
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Make a folder's entries durable, where the system can."""
    if os.name == "nt":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder, and any above it, durably."""
    missing = list(itertools.takewhile(lambda each: not each.is_dir(), [folder, *folder.parents]))
    for each in reversed(missing):
        each.mkdir(exist_ok=True)
        sync_folder(each.parent)


@contextmanager
def replacing(path: Path, *, durable: bool = True, writer: object = "") -> Iterator[IO[bytes]]:
    """Write a file of which a reader sees the old content, or all of the new.

    Where several may write it at once, `writer` tells them apart.
    """
    make_folder(path.parent)
    partial = path.with_name(f".{path.name}{writer}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
            if durable:
                sync_file(file)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def set_aside(path: Path, run: Path, name: str) -> None:
    """Move a file into the `SET_ASIDE` of the folder `run`, under this name or a like one."""
    (folder := run / SET_ASIDE).mkdir(exist_ok=True)
    path.rename(folder / unused(name, (each.name for each in folder.iterdir())))


def begins_with(file: IO[bytes], start: Path) -> bool:
    file.seek(0)
    with start.open("rb") as other:
        return all(
            file.read(len(block)) == block for block in iter(lambda: other.read(_BLOCK), b"")
        )


def read_up_to(stream: Any, size: int) -> bytes:
    """In blocks, since one `read(size)` would set aside that much memory at once."""
    data = bytearray()
    while len(data) < size and (block := stream.read(_BLOCK)):
        data += block
    return bytes(data)


def names_in(folder: Path) -> list[str]:
    """As they are now. NFS remembers for a minute that a name was missing, but lists afresh."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if folder.is_dir() or folder.name in os.listdir(folder.parent):  # noqa: PTH208
            return os.listdir(folder)  # noqa: PTH208
    return []


def is_at(identity: os.stat_result, path: Path) -> bool:
    """Whether `path` is still the file or folder that it was when `identity` was taken."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.path.samestat(identity, path.stat())
    return False
