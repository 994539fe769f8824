"""Signs that long work is getting somewhere, for a watchdog to read. No torch here."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

_ticks = 0
_folders: list[Path] = []
# Threads that the loop is not waiting for. Their progress says nothing about the loop's.
unawaited: WeakSet[threading.Thread] = WeakSet()


def tick() -> None:
    """Some work is done, such as a block of a file or a batch of an evaluation."""
    global _ticks
    if threading.current_thread() not in unawaited:
        _ticks += 1


@contextmanager
def watching(folder: Path) -> Iterator[None]:
    """Others' code is writing into `folder` and cannot tick, so its growth counts as progress."""
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.remove(folder)
        tick()


def watched(write: Callable[[Path, Any], object]) -> Callable[[Path, Any], None]:
    """`write`, with the folder that it is given being watched."""

    def write_watched(folder: Path, argument: Any) -> None:
        with watching(folder):
            write(folder, argument)

    return write_watched


def ticks() -> int:
    return _ticks


def bytes_watched() -> int:
    """This may block, as a network file system may."""
    size = 0
    for top in list(_folders):
        for folder, _, names in os.walk(top):
            for name in names:
                with suppress(OSError):  # renamed meanwhile
                    size += Path(folder, name).stat().st_size
    return size
