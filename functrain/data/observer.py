"""How `check_resume` and `rewind` watch and stop a job that knows nothing of it."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from functrain.core.events import Measured, Told
from functrain.core.state import TrainState


class Observer(Protocol):
    #: Whether the run must save where it is stopped, whatever its policy.
    needs_a_checkpoint: bool

    def see_places(self, folder: Path, storage: object) -> None:
        """Before the run touches either."""

    def see_start(self, folder: Path, state: TrainState) -> None: ...

    def see_batch(self, batch: Any) -> None: ...

    def see_step(
        self, state: TrainState, objects: Mapping[str, Any], metrics: Mapping[str, Any], rate: Any
    ) -> str | None:
        """Return a cause to interrupt the run here."""

    def see_metrics(self, event: Measured) -> None: ...

    def commands_at(self, step: int) -> Sequence[Told]:
        """What the run is to be told after this step."""

    def see_end(self, state: TrainState, objects: Mapping[str, Any]) -> None:
        """The run has closed without an error. This raises to end a job that it interrupted."""


class Stopped(BaseException):
    """Ends the job, as the exit after a signal would."""


OBSERVER: ContextVar[Observer | None] = ContextVar("functrain's observer", default=None)
