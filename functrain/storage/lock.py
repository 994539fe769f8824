"""The run folder: choosing it, and being the only process that writes to it."""

import errno
import itertools
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from functrain import files
from functrain.errors import ConfigError, RunFolderError
from functrain.storage.base import is_url

LOCK_NAME, _LEASE_NAME = ".lock", ".lease"
_LEASE_SECONDS = 30.0
# `is_locked` has the lock for an instant, which must not turn a run away.
_PROBE_SECONDS = 0.25
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}
_descriptors: set[int] = set()


def local(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or is_url(folder) or folder == "":
        raise ConfigError(
            f"folder must be a local path, got {folder!r}. A Runner takes a URL in storage=."
        )
    return Path(folder).expanduser()


def make_fresh(folder: Path) -> Path:
    """Create a new folder beside `folder`, named after it and the time."""
    base = folder.absolute() if folder.name in ("", "..") else folder
    stamped = f"{base.name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for name in itertools.chain([stamped], (f"{stamped}-{n}" for n in itertools.count(2))):
        try:
            files.make_folder(base.parent)
            (base.parent / name).mkdir()
            files.sync_folder(base.parent)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise unwritable(base.parent / name, error) from error
    return base.parent / name


def stamp_like(storage: str | os.PathLike[str], old: Path, fresh: Path) -> str:
    """The storage location with the ending that made `fresh` out of `old`."""
    return os.fspath(storage).rstrip("/") + fresh.name.removeprefix(old.name)


class FolderLock:
    """Creates and locks the folder. The system drops the lock when its owner dies.

    The lock is on a file, as network file systems need. People delete lock files, so where the
    system allows it, the folder itself is locked too.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._descriptor: int | None = None
        try:
            files.make_folder(self._folder)
            self._held = _flock(self._folder) or _lease(self._folder)
            self._identity = (self._folder / LOCK_NAME).stat()
            try:
                self._descriptor = _flock_folder(self._folder)
            except BlockingIOError:
                self.release()
                raise Timeout(str(folder)) from None
        except Timeout:
            raise RunFolderError(
                f"{folder} is in use by a run that is still alive. Stop that run, or choose "
                "another folder. Workers can outlive a torchrun that was killed."
            ) from None
        except OSError as error:
            raise unwritable(folder, error) from error

    def is_intact(self) -> bool:
        """False if its file was deleted or moved, alone or with the folder."""
        return files.is_at(self._identity, self._folder / LOCK_NAME)

    def release(self) -> None:
        self._held.release()
        if self._descriptor is not None and self._descriptor in _descriptors:
            _descriptors.remove(self._descriptor)
            os.close(self._descriptor)
        self._descriptor = None


def _flock_folder(folder: Path) -> int | None:
    """Raises `BlockingIOError` if a run has it."""
    if os.name == "nt":
        return None
    import fcntl

    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _PROBE_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _descriptors.add(descriptor)
            return descriptor
        except OSError as error:
            is_taken = isinstance(error, BlockingIOError)
            if is_taken and time.monotonic() < deadline:
                time.sleep(_PROBE_SECONDS / 10)
                continue
            os.close(descriptor)
            if is_taken:
                raise
            return None  # NFS locks only what is open for writing


def _let_go_in_child() -> None:
    """A forked worker may outlive its run, and must not keep the folder locked."""
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_child)


@contextmanager
def turn_in(folder: Path) -> Iterator[None]:
    """Wait for the lock of a folder that its last holder may delete."""
    while True:
        try:
            files.make_folder(folder)
            held = _flock(folder.absolute()) or _lease(folder.absolute())
            break
        except (Timeout, FileNotFoundError):
            continue
        except OSError as error:
            raise unwritable(folder, error) from error
    try:
        yield
    finally:
        held.release()


def is_locked(folder: Path) -> bool | None:
    """Whether a run has the folder, as far as this machine can see. It writes nothing."""
    with suppress(OSError):
        return time.time() - (folder / _LEASE_NAME).stat().st_mtime < _LEASE_SECONDS
    return _is_flocked(folder) or _is_flocked(folder / LOCK_NAME)


def _is_flocked(path: Path) -> bool | None:
    try:
        import fcntl

        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except (ImportError, OSError):
        return None
    return False


def _flock(folder: Path) -> BaseFileLock | None:
    # filelock's own fallback is a file that would outlive a run killed on another machine.
    held = FileLock(folder / LOCK_NAME, thread_local=False, fallback_to_soft=False)
    try:
        held.acquire(timeout=_PROBE_SECONDS)
    except OSError as error:
        if error.errno in _NO_FLOCK:
            return None
        raise
    return held


def _lease(folder: Path) -> BaseFileLock:
    """For a file system without flock: a claim that ends unless its owner goes on renewing it."""
    (folder / LOCK_NAME).touch()  # the other ranks look for it
    held = SoftFileLease(
        folder / _LEASE_NAME,
        lease_duration=_LEASE_SECONDS,
        heartbeat_interval=_LEASE_SECONDS / 10,
        thread_local=False,
    )
    try:
        held.acquire(timeout=_LEASE_SECONDS / 30)
    except Timeout:
        warnings.warn(
            f"another run has locked {folder}, whose file system has no flock. Waiting up to "
            f"{_LEASE_SECONDS:.0f} seconds to see whether that run is alive.",
            stacklevel=1,
        )
        held.acquire(timeout=_LEASE_SECONDS * 1.1)
    return held


def unwritable(folder: Path | str, error: OSError) -> RunFolderError:
    return RunFolderError(
        f"cannot write to the run folder {folder}: {error}. Its checkpoints are intact. Free some "
        "space, fix the permissions, or copy the folder to a place that can be written."
    )
