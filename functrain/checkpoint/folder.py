"""The run folder: choosing it, and being the only process that writes to it."""

import itertools
import os
import time
import warnings
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from functrain.checkpoint.storage import is_url
from functrain.errors import ConfigError, RunFolderError

LOCK_NAME = ".lock"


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
            (base.parent / name).mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise unwritable(base.parent / name, error) from error
    return base.parent / name


def stamp_like(storage: str | os.PathLike[str], old: Path, fresh: Path) -> str:
    """The storage location with the ending that made `fresh` out of `old`."""
    return os.fspath(storage).rstrip("/") + fresh.name.removeprefix(old.name)


def lock(folder: Path) -> BaseFileLock:
    """Create and lock the folder. The system drops the lock when its owner dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder.absolute() / LOCK_NAME, thread_local=False)
        held.acquire(blocking=False)
    except Timeout:
        raise RunFolderError(
            f"{folder} is in use by a run that is still alive. Stop that run, or choose another "
            "folder. Workers can outlive a torchrun that was killed."
        ) from None
    except OSError as error:
        raise unwritable(folder, error) from error
    return held


def warn_unless_shared(folder: Path) -> None:
    """On another rank, once the main one holds the lock."""
    if not (folder / LOCK_NAME).exists():
        warnings.warn(
            f"this rank's {folder} is not the main rank's, so it could not resume. All ranks need "
            "the same folder on a shared file system, or a storage= URL.",
            stacklevel=4,
        )


def unwritable(folder: Path | str, error: OSError) -> RunFolderError:
    return RunFolderError(
        f"cannot write to the run folder {folder}: {error}. Its checkpoints are intact. Free some "
        "space, fix the permissions, or copy the folder to a place that can be written."
    )
