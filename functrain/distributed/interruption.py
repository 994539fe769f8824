"""Giving up a long evaluation when a signal has arrived.

It happens only at points that the evaluation chooses. An exception thrown from the signal handler
could land anywhere, such as between swapping averaged weights in and swapping them back.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from functrain.distributed import progress
from functrain.distributed.ranks import Ranks

_running: ContextVar[tuple[Callable[[], bool], Ranks, bool] | None] = ContextVar(
    "running", default=None
)


class EvaluationCutShort(BaseException):
    """Not an `Exception`, so that a broad `except` in an evaluation does not swallow it."""


@contextmanager
def interruptible(
    signalled: Callable[[], bool], ranks: Ranks, is_pipeline: bool = False
) -> Iterator[None]:
    token = _running.set((signalled, ranks, is_pipeline))
    try:
        yield
    finally:
        _running.reset(token)


def signalled_here() -> bool:
    """An evaluation asks once a batch, so this also shows progress."""
    progress.tick()
    running = _running.get()
    return running is not None and running[0]()


def groups_may_stop_apart() -> bool:
    """In a pipeline, one stage's ranks would leave the other stages waiting."""
    running = _running.get()
    return running is None or not running[2]


def interruption_point(*, alone: bool = False) -> None:
    """In your own long loop, show progress, and give up an evaluation if a signal has come.

    `mean_metrics` does this by itself. In a runner's evaluation all ranks must call it equally
    often, unless they pass `alone=True`. With that, or elsewhere, it only shows progress.
    """
    running, is_signalled = _running.get(), signalled_here()
    if running is not None and not alone and running[1].any(is_signalled):
        raise EvaluationCutShort
