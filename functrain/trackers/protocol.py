"""What a tracker is told."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from attrs import frozen

from functrain.core.state import TrainState


@frozen
class Histogram:
    """`counts` of values in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: tuple[float, ...]
    mean: float
    std: float


@frozen
class RunInfo:
    """A run as it starts or resumes.

    `limits` has what `stop_after` sets, by unit, such as "steps" or "tokens". `bookmark` is what
    this tracker's `flush` returned for the checkpoint resumed from.
    """

    folder: Path
    state: TrainState
    config: Mapping[str, Any]
    policies: tuple[str, ...] = ()
    limits: Mapping[str, float] = {}
    resumed_from: str | None = None
    bookmark: Any = None


class Tracker(Protocol):
    """Receives a run's logs, on the main rank. Only `log` is required.

    A tracker that raises gets a warning, and the run goes on.

    >>> class Printer(Tracker):
    ...     def log(self, values, step):
    ...         print(step, values)
    >>> Printer().log({"train/loss": 0.5}, 10)
    10 {'train/loss': 0.5}
    """

    def log(self, values: Mapping[str, Any], step: int) -> None:
        """Record flat names with a float, a string, a `Histogram` or a matplotlib figure each."""

    def start(self, run: RunInfo) -> None:
        """The run starts or resumes."""
        return

    def progress(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        """The latest step's metrics and rate, for a live display. At most five calls a second."""
        return

    def flush(self) -> Any:
        """A checkpoint is being saved. Make the logs durable, and return any JSON bookmark."""
        return None

    def close(self, state: TrainState, summary: str) -> None:
        """The run is over, for the reason in `state.stopped`. `summary` says so for people."""
        return
