"""Keeps DataLoader workers alive through a signal, until the run has saved.

Schedulers and torchrun signal every process of a job. A worker that dies of it makes torch raise
in the training loop, before the step in hand can finish.
"""

import inspect
import multiprocessing
import os
import signal
import threading


def obey_only_the_parent() -> None:
    """From now on this worker ends on its parent's SIGTERM, or with its parent, and not before."""
    if not hasattr(signal, "sigtimedwait"):
        return
    numbers = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def wait() -> None:
        # Under forkserver, the system takes the fork server for the parent.
        while (parent := multiprocessing.parent_process()) is None or parent.is_alive():
            received = signal.sigtimedwait(numbers, 1.0)
            senders = os.getppid(), parent and parent.pid
            if received and received.si_signo == signal.SIGTERM and received.si_pid in senders:
                break
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def was_forked_by_a_loader() -> bool:
    """In a child, just after the fork: whether a DataLoader is starting it as a worker."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    return frame is not None
