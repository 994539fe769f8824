"""A small process that ends a stalled run whose watchdog cannot, as when a C call holds the GIL.

It runs this file as a script, so the file imports only the standard library. faulthandler's timer
would need no process, but there is only one, which pytest uses too, and it goes off when a job
that was suspended wakes.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.25
_PRINTING_SECONDS = 1.0
_running: set["Backstop"] = set()


class Backstop:
    """After `seconds` without a `beat`, it has this process print its stacks, and kills it."""

    def __init__(self, seconds: float, message: str) -> None:
        # This signal's handler is in C, and needs no GIL. Hardly anything else uses the signal.
        faulthandler.register(signal.SIGVTALRM, file=2, all_threads=True)
        _running.add(self)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(seconds), message]
        # It inherits the mask, and so outlives a signal that is sent to the whole job.
        deaf_to = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, deaf_to)
        listening, self._beats = os.pipe()
        os.set_blocking(self._beats, False)
        try:
            self._process = subprocess.Popen(command, stdin=listening, stdout=subprocess.DEVNULL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(listening)

    def beat(self) -> None:
        with suppress(OSError):
            os.write(self._beats, b".")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._beats)
        _running.discard(self)
        if not _running:
            faulthandler.unregister(signal.SIGVTALRM)


def _is_suspended(process: int) -> bool:
    with suppress(OSError):  # only Linux tells
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    return False


def _watch(run: int, seconds: float, message: str) -> None:
    quiet = 0.0  # in polls, as the clock goes on while a job is suspended
    while quiet < seconds:
        has_news = select.select([0], [], [], _POLL_SECONDS)[0]
        # Forked workers may hold the pipe open after the run has died.
        if os.getppid() != run or (has_news and not os.read(0, 4096)):
            return
        quiet = 0.0 if has_news or _is_suspended(run) else quiet + _POLL_SECONDS
    if select.select([], [2], [], _PRINTING_SECONDS)[1]:  # a full pipe may be what hangs the run
        with suppress(OSError):
            os.write(2, message.encode())
    for number in (signal.SIGVTALRM, signal.SIGKILL):
        if os.getppid() == run:
            os.kill(run, number)
            time.sleep(_PRINTING_SECONDS if number != signal.SIGKILL else 0)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
