"""Sees SIGTERM arrive while the main thread is stuck in C, where Python's handlers never run.

The interpreter's own C handler writes each signal's number to a descriptor. A process has one such
descriptor, so all its runs share this.
"""

import os
import signal
import socket
import threading
from contextlib import suppress
from time import monotonic

_lock = threading.Lock()
_listeners: list["Sigterms"] = []
_sockets: list[socket.socket] = []
_earlier = -1


class Sigterms:
    """Make and close it on the main thread. `times` may be called on any."""

    def __init__(self) -> None:
        global _earlier
        self._times: list[float] = []
        with _lock:
            if not _listeners:
                _sockets[:] = socket.socketpair()
                for each in _sockets:
                    each.setblocking(False)
                _earlier = signal.set_wakeup_fd(_sockets[1].fileno(), warn_on_full_buffer=False)
            _read()
            _listeners.append(self)

    def times(self) -> list[float]:
        """When each SIGTERM so far was first seen."""
        with _lock:
            _read()
            return list(self._times)

    def close(self) -> None:
        with _lock:
            if self in _listeners:
                _read()
                _listeners.remove(self)
                if not _listeners:
                    _give_back(_earlier)


def _read() -> None:
    with suppress(OSError):  # nothing more has come
        while _sockets and (numbers := _sockets[0].recv(4096)):
            for listener in _listeners:
                listener._times += [monotonic()] * numbers.count(signal.SIGTERM)
            if _earlier != -1:
                os.write(_earlier, numbers)  # asyncio hears of its signals in this way


def _give_back(descriptor: int) -> None:
    try:
        found = signal.set_wakeup_fd(descriptor)
    except (OSError, ValueError):  # its owner has closed it meanwhile
        found = signal.set_wakeup_fd(-1)
    if found != _sockets[1].fileno():  # somebody has taken over since, and keeps it
        signal.set_wakeup_fd(found)
    while _sockets:
        _sockets.pop().close()


def _forget_in_child() -> None:
    """A signal to a forked worker is none to the run."""
    global _lock
    _lock = threading.Lock()
    _listeners.clear()
    if _sockets:
        _give_back(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
