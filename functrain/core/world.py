"""What a driver acts on."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

from functrain.core.effects import Effect, Evaluate, Restore
from functrain.core.events import Event, Interrupted, Measured
from functrain.core.state import Kind, TrainState


class World(Protocol):
    """Whatever carries out effects: a real run, a simulation or a recording."""

    #: The metrics that have arrived, and that policies have not yet seen.
    ready: deque[Measured]
    #: A request to stop that has arrived.
    interruption: Interrupted | None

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

    def save(self, state: TrainState, name: str, kind: Kind) -> None:
        """Commit a checkpoint, then delete those that `Disk.commit` names."""

    def remove(self, keep: frozenset[str]) -> None:
        """Delete all the run's checkpoints except these and dumps."""

    def is_cut_off(self) -> bool:
        """Whether the run goes on from here only after a restart, which a recording knows."""

    def warn(self, message: str) -> None:
        """Tell the user of something that did not go as a policy or a loop asked."""
