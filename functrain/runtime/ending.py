"""Closing a run. Nothing here is a collective, since the other ranks may be dead or elsewhere."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from functrain.checkpoint.background import Background

# How long an exception waits for a background save, which may be stuck on a dead rank.
_SAVE_GRACE_SECONDS = 5.0


def let_the_save_end(background: Background, error: BaseException | None, ranks: int) -> None:
    if not isinstance(error, KeyboardInterrupt):
        background.join(_SAVE_GRACE_SECONDS if error and ranks > 1 else None)


def release_when_idle(background: Background, release: Callable[[], object]) -> None:
    """The folder stays locked for as long as an abandoned background save still writes."""

    def wait_and_release() -> None:
        background.join()
        release()

    if background.busy:
        threading.Thread(target=wait_and_release, daemon=True).start()
    else:
        release()


@contextmanager
def as_warning(what: str) -> Iterator[None]:
    """On the way out, a second failure must not hide the first."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"{what}: {error}", stacklevel=3)
