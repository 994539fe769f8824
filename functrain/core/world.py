"""What a driver acts on."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from functrain.core.effects import Effect, Evaluate, Restore
from functrain.core.events import Event, Interrupted, Measured
from functrain.core.state import Kind, Score, TrainState
from functrain.errors import CheckpointError


class Unperformed(NamedTuple):
    """An `effect` that failed, and the `state` and `event` that asked for it.

    For an `Evaluate` the event is its answer, on which a policy has failed.
    """

    state: TrainState
    event: Event
    effect: Effect


class World(Protocol):
    """Whatever carries out effects: a real run, a simulation or a recording."""

    #: The metrics that have arrived, and that policies have not yet seen.
    ready: deque[Measured]

    @property
    def interruption(self) -> Interrupted | None:
        """A request to stop that has arrived."""

    def fetch(self) -> None:
        """Make the metrics of all steps so far `ready`."""

    def record(self, event: Event, state: TrainState, effects: Sequence[Effect]) -> None:
        """Note that `event` was reduced, with this result."""

    def perform(self, effect: Effect, state: TrainState) -> None:
        """Carry out any effect that the methods below do not cover, or raise."""

    def evaluate(self, request: Evaluate, state: TrainState) -> Event | None:
        """Return the result, or the event that cut it short, or None if there is neither."""

    def can_restore(self, effect: Restore) -> bool:
        """False if this held checkpoint turns out to be lost or damaged."""

    def restore_best(self, monitor: str, state: TrainState) -> None:
        """Load the weights that have the best score under this name, or raise."""

    def diverged(self, state: TrainState) -> Event | None:
        """`Diverged` if the weights are ruined, which no guard may have seen."""

    def absorbs(self, error: Exception, cause: Unperformed | None, state: TrainState) -> bool:
        """Whether the run is sound despite an evaluation's or an effect's error, and may save."""

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        """Commit a checkpoint, then delete those that it releases."""

    def remove(self, keep: frozenset[str]) -> None:
        """Delete all the run's checkpoints except these and dumps."""

    def is_cut_off(self) -> bool:
        """Whether the run goes on from here only after a restart, which a recording knows."""

    def warn(self, message: str) -> None:
        """Tell the user of something that did not go as a policy or a loop asked."""


def best_to_restore(state: TrainState, monitor: str) -> Score:
    """The best, and never the next best."""
    if (best := state.best.get(monitor)) is None or best.checkpoint is None:
        why = f"that of step {best.step} was not saved" if best else "it has had no finite score"
        raise CheckpointError(
            f"a policy restores the best {monitor}, and {why}. The model has its last weights. To "
            "end the run with those, take restore_best out of the chain."
        )
    return best
