"""Giving up a long evaluation when a signal has arrived.

It happens only at points that the evaluation chooses. An exception thrown from the signal handler
could land anywhere, such as between swapping averaged weights in and swapping them back.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from functrain.distributed.ranks import Ranks

_running: ContextVar[tuple[Callable[[], bool], Ranks] | None] = ContextVar("running", default=None)


class EvaluationCutShort(BaseException):
    """Not an `Exception`, so that a broad `except` in an evaluation does not swallow it."""


@contextmanager
def interruptible(signalled: Callable[[], bool], ranks: Ranks) -> Iterator[None]:
    token = _running.set((signalled, ranks))
    try:
        yield
    finally:
        _running.reset(token)


def signalled_here() -> bool:
    running = _running.get()
    return running is not None and running[0]()


def interruption_point() -> None:
    """In your own evaluation loop, give up if the runner has received a signal.

    `mean_metrics` does this by itself. All ranks must call it equally often. Outside a runner's
    evaluation it does nothing.
    """
    running = _running.get()
    if running is not None and running[1].any(signalled_here()):
        raise EvaluationCutShort
