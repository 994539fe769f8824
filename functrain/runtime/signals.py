"""Turns signals into a flag that the loop reads between steps."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn

from functrain.data.workers import obey_only_the_parent, was_forked_by_a_loader
from functrain.errors import ConfigError
from functrain.trackers.progress import is_in_a_notebook

#: Stands among the signals' numbers for the run's deadline.
DEADLINE = -signal.SIGTERM


def cause_of(number: int) -> str:
    return "the deadline" if number == DEADLINE else signal.Signals(number).name


class Signals:
    def __init__(self, numbers: Iterable[int]) -> None:
        try:
            self._numbers = [signal.Signals(number) for number in numbers]
        except (TypeError, ValueError):
            raise ConfigError(
                f"signals must be a list such as [signal.SIGTERM, signal.SIGUSR1], got {numbers!r}"
            ) from None
        if uncatchable := {number.name for number in self._numbers} & {"SIGKILL", "SIGSTOP"}:
            raise ConfigError(f"{min(uncatchable)} cannot be caught. Leave it out of signals=.")
        self._earlier: dict[int, Any] = {}
        self._process = os.getpid()
        self._interrupts = 0
        self.received: int | None = None
        self.listener: Callable[[int], object] | None = None

    @property
    def would_catch_sigterm(self) -> bool:
        is_on_main = threading.current_thread() is threading.main_thread()
        return is_on_main and signal.SIGTERM in self._numbers

    def install(self) -> None:
        """Python delivers signals to the main thread only, so elsewhere this does nothing."""
        if threading.current_thread() is threading.main_thread():
            self._process = os.getpid()
            for number in dict.fromkeys(self._numbers):
                self._earlier[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked child inherited this handler, and its parent must be able to terminate it.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
        self.receive(number)

    def receive(self, number: int) -> None:
        self.received = self.received or number
        if self.listener is not None:
            self.listener(self.received)


def _shield_loader_worker() -> None:
    owner = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(owner, Signals) and was_forked_by_a_loader():
        obey_only_the_parent()


# Users' own loaders get no setup from us, so their workers are caught as they are forked.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shield_loader_worker)


def exit_for(number: int) -> NoReturn:
    """Leave with the status that a shell gives a process killed by this signal."""
    if is_in_a_notebook():
        raise KeyboardInterrupt  # stops the cell, where SystemExit would ask how to quit
    raise SystemExit(128 + abs(number))
