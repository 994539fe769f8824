"""How a feed finds the run whose loop reads it, so that it is checkpointed without being named."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol
from weakref import WeakSet

from functrain.core.state import TrainState


class Reader(Protocol):
    #: The seconds for which its feeds have kept the loop waiting.
    waited: float

    def meet(self, feed: Any, state: TrainState) -> bool:
        """Before `feed` gives the batch for `state`: take it up, if that is this run's to do."""

    def note_place(self, feed: Any, place: Mapping[str, Any]) -> None:
        """`feed` has given the batch at this place, and those that follow go on evenly from it."""

    def object_to(self, problems: Sequence[str]) -> None:
        """The data does not go on as it should. This raises, unless that is accepted."""


#: The runs that have started and not finished.
READERS: WeakSet[Reader] = WeakSet()
