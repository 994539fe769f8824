"""Ends a run that hangs, with every thread's stack in the log.

    steps, ticks, growing files ─▶ the scout ◀─▶ the other ranks' scouts, through their store
                                       ▼
    steps, ticks, SIGTERMs ──────▶ the judge ─▶ exits, or else beats ─▶ the backstop

The scout and the judge are two threads, since a store or a file system may be what hangs. They
look at the step, so a step does nothing for them.
"""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import NoReturn

from functrain.distributed import progress
from functrain.distributed.ranks import Ranks
from functrain.runtime.backstop import Backstop
from functrain.runtime.sigterms import Sigterms

STALLED = 124  # as `timeout` exits

_POLL_SECONDS = 0.25
_SCOUT_SECONDS = 1.0
_BACKSTOP_MARGIN_SECONDS = 2.0
# A SIGTERM this soon after the first is the same request, come by another way.
_ECHO_SECONDS = 2.0
# How long a run may go without progress after such an echo, and after a later SIGTERM.
_ECHO_GRACE_SECONDS = 30.0
_GRACE_SECONDS = 5.0
_KEY = "functrain/progress"


class Watchdog:
    """`step` says how far the run has come, and is called on another thread."""

    def __init__(self, stall_seconds: float | None, ranks: Ranks, step: Callable[[], int]) -> None:
        self._limit = stall_seconds
        self._ranks, self._step = ranks, step
        self._stopped, self._moved = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._sigterms: Sigterms | None = None
        self._backstop: Backstop | None = None
        self._is_armed = self._limit is not None
        self._process = os.getpid()

    def start(self, *, catches_sigterm: bool) -> None:
        self._process = os.getpid()
        if catches_sigterm:
            self._sigterms = Sigterms()
        if self._limit is not None and hasattr(faulthandler, "register"):  # not on Windows
            seconds = self._limit + _BACKSTOP_MARGIN_SECONDS
            self._backstop = Backstop(seconds, self._message(self._stall()))
        for work in (self._scout, self._judge) if self._is_armed or catches_sigterm else ():
            self._threads.append(threading.Thread(target=work, name="functrain-watch", daemon=True))
            self._threads[-1].start()

    def stop(self) -> None:
        if os.getpid() != self._process:  # a forked child that leaves the `with` block
            return
        self._stopped.set()
        while self._threads:
            self._threads.pop().join(_SCOUT_SECONDS)
        parts, self._backstop, self._sigterms = (self._backstop, self._sigterms), None, None
        for part in parts:
            if part is not None:
                part.close()

    def _scout(self) -> None:
        group = self._ranks.group
        store = None if group is None else group.get_group_store()
        step, work, total = self._step(), _work_done(), None
        while not self._stopped.wait(self._pace(_SCOUT_SECONDS)):
            before, step, work = (step, work), self._step(), _work_done()
            has_moved = (step, work) != before
            if work[1] != before[1][1]:
                self._moved.set()
            # Another rank may be waiting for this one's work, and have had two SIGTERMs.
            if store is not None and (self._is_armed or work != before[1]):
                try:
                    seen, total = total, store.add(_KEY, int(has_moved))
                except RuntimeError:  # its host has died, and the run's own calls will say so
                    store = None
                else:
                    if seen is None or total > seen + has_moved:
                        self._moved.set()

    def _judge(self) -> None:
        poll, clock = self._pace(_POLL_SECONDS), monotonic()
        quiet = longest = since_sigterm = 0.0
        patience, sigterms, place = None, 0, (-2, 0)
        while not self._stopped.wait(poll):
            then, clock = clock, monotonic()
            # A long gap means that the job was suspended, and that time is no stall.
            passed = min(clock - then, 2 * poll)
            quiet, since_sigterm = quiet + passed, since_sigterm + passed
            before, place = place, (self._step(), progress.ticks())
            if place != before or self._moved.is_set():
                self._moved.clear()
                quiet, longest = 0.0, max(longest, quiet)
                if backstop := self._backstop:
                    backstop.beat()
            times = listener.times() if (listener := self._sigterms) else []
            if len(times) > max(sigterms, 1):
                is_echo = times[-1] - times[0] < _ECHO_SECONDS
                patience = max(_ECHO_GRACE_SECONDS, 2 * longest) if is_echo else _GRACE_SECONDS
                # Further ones must not put the end off, but a first in earnest gets its grace.
                if not sigterms or times[sigterms - 1] - times[0] < _ECHO_SECONDS:
                    since_sigterm = 0.0
                sigterms, self._is_armed = len(times), True
            if self._limit is not None and quiet >= self._limit + self._pace(_SCOUT_SECONDS):
                self._end(self._stall(), STALLED)
            if patience is not None and min(quiet, since_sigterm) >= patience:
                cause = f"had a second SIGTERM, and made no progress for {patience:.0f} seconds"
                self._end(cause, 128 + signal.SIGTERM)

    def _pace(self, seconds: float) -> float:
        return seconds if self._limit is None else min(seconds, self._limit / 10)

    def _stall(self) -> str:
        return f"has made no progress for stall_seconds={self._limit:g}"

    def _message(self, cause: str) -> str:
        who = f"rank {self._ranks.rank}" if self._ranks.size > 1 else "the run"
        return (
            f"\nfunctrain: {who} {cause}, and exits. Its threads' stacks follow. If it was only "
            "slow, call ft.interruption_point() during the long work.\n"
        )

    def _end(self, cause: str, status: int) -> NoReturn:
        """As a kill would, since nothing can be asked of a thread that hangs."""
        with suppress(OSError, ValueError):
            os.write(2, self._message(cause).encode())
            faulthandler.dump_traceback(2, all_threads=True)
        if self._ranks.size > 1:  # so that the others print theirs before they lose this one
            if backstop := self._backstop:
                backstop.beat()
            sleep(3 * self._pace(_SCOUT_SECONDS))
        os._exit(status)


def _work_done() -> tuple[int, int]:
    return progress.ticks(), progress.bytes_watched()
