"""One piece of work at a time on a thread, with its failure kept for the training loop."""

import threading
from collections.abc import Callable

from functrain.distributed import progress


class Background:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.error = error

        # A daemon, so that a save stuck on a dead rank cannot keep this process alive.
        self._thread = threading.Thread(target=run, name="functrain-save", daemon=True)
        progress.unawaited.add(self._thread)
        self._thread.start()

    def join(self, timeout: float | None = None) -> None:
        if self._thread is not None:
            progress.unawaited.discard(self._thread)
            self._thread.join(timeout)

    def wait(self) -> None:
        """Wait, and raise if the work failed.

        The failure stays: the state already names that checkpoint, so the run must not go on.
        """
        self.join()
        if self.error is not None:
            raise self.error

    def when_idle(self, work: Callable[[], object]) -> None:
        """Do `work` now, or on another thread once an abandoned save has ended."""

        def wait_and_work() -> None:
            self.join()
            work()

        if self.busy:
            threading.Thread(target=wait_and_work, daemon=True).start()
        else:
            work()
