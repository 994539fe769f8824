"""How `check_resume` watches and stops a job that knows nothing of it."""

from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

from functrain.core.state import TrainState


class Observer(Protocol):
    def see_places(self, folder: Path, storage: object) -> None:
        """Before the run touches either."""

    def see_start(self, folder: Path, state: TrainState) -> None: ...

    def see_batch(self, batch: Any) -> None: ...

    def see_step(
        self, state: TrainState, objects: Mapping[str, Any], metrics: Mapping[str, Any], rate: Any
    ) -> bool:
        """Return whether to interrupt the run here."""

    def see_end(self, state: TrainState, objects: Mapping[str, Any]) -> None:
        """The run has closed without an error. This raises to end a job that it interrupted."""


OBSERVER: ContextVar[Observer | None] = ContextVar("functrain's observer", default=None)
