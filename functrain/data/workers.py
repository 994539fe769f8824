"""Keeps DataLoader workers alive through a signal, until the run has saved.

Schedulers and torchrun signal every process of a job. A worker that dies of it makes torch raise
in the training loop, before the step in hand can finish.
"""

import inspect
import multiprocessing
import os
import signal
import threading
from functools import cache
from multiprocessing.context import get_spawning_popen
from multiprocessing.util import Finalize
from typing import Any


class ExitNotice:
    """Tells a worker that was not forked from its parent that the parent is exiting.

    Such a worker has threads from before its setup, such as BLAS's. A signal that one of those
    takes has no known sender, so the parent's SIGTERM alone cannot be relied on.
    """

    def __init__(self, reader: Any = None) -> None:
        self.reader = reader

    def __reduce__(self) -> tuple[Any, ...]:
        return ExitNotice, (_exit_pipe(os.getpid()) if get_spawning_popen() else None,)


@cache
def _exit_pipe(process: int) -> Any:
    reader, writer = multiprocessing.Pipe(duplex=False)
    # Unlike atexit, this runs before multiprocessing waits for its children, and in a child too.
    Finalize(None, writer.send_bytes, (b"exit",), exitpriority=0)
    return reader


def obey_only_the_parent(notice: ExitNotice | None = None) -> None:
    """From now on this worker ends on its parent's SIGTERM, or with its parent, and not before."""
    if not hasattr(signal, "sigtimedwait"):
        return
    numbers = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    reader = notice.reader if notice else None
    for number in numbers if reader else ():
        signal.signal(number, lambda number, frame: None)

    def wait() -> None:
        while (parent := multiprocessing.parent_process()) is None or parent.is_alive():
            if reader and reader.poll():
                break
            received = signal.sigtimedwait(numbers, 0.5)
            # Under forkserver, the system takes the fork server for the parent.
            sender = os.getppid() if parent is None else parent.pid
            if received and received.si_signo == signal.SIGTERM and received.si_pid == sender:
                break
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def was_forked_by_a_loader() -> bool:
    """In a child, just after the fork: whether a DataLoader is starting it as a worker."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    return frame is not None
