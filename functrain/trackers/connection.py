"""What a follower needs of a service, and what it hands over."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import frozen

from functrain.core.state import TrainState
from functrain.trackers.backlog import Position

#: The name under which a service keeps its own position.
POSITION = "functrain/position"


@frozen
class Row:
    """Floats, histograms, and what `media.content` turns into text or a picture's bytes.

    A service that has this row is at `position`.
    """

    step: int
    time: float
    values: Mapping[str, Any]
    position: Position


class Connection(ABC):
    """One remote run, until a call raises. All but the last two methods run on the follower."""

    #: What a later start needs to find the run again, as JSON values. It has the "id".
    address: Mapping[str, Any]

    @abstractmethod
    def arrived(self, last: Mapping[str, Any]) -> Position | int | None:
        """How far the service has come, if that can be told. `last` has the run's last address.

        For a run that only ever had an outbox, it is the count of rows.
        """

    @abstractmethod
    def prepare(self, position: Position, warn: Callable[[str], None]) -> None:
        """Give the run its config, and mark it as running. Rows will follow from `position`."""

    @abstractmethod
    def send(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def show(self, best: Mapping[str, float], step: int) -> None:
        """Put the best scores where the service lists its runs."""

    @abstractmethod
    def finish(self, state: TrainState) -> bool:
        """End the remote run, and return whether it is sure to have every row."""

    def drop(self) -> None:
        """A call has raised. Make way for another connection."""
        return

    def uploaded(self) -> int:
        """A number that changes while a long call is getting somewhere."""
        return 0

    def abandon(self) -> None:
        """Nobody waits for the call in progress any more, and nor must the process's exit."""
        return


def outcome(state: TrainState) -> dict[str, str]:
    stop = state.stopped
    return {"stop/reason": stop.reason, "stop/message": stop.message} if stop else {}


def was_interrupted(state: TrainState) -> bool:
    return state.stopped is not None and state.stopped.reason == "interrupted"
