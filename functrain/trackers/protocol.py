"""What a tracker is told."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from attrs import frozen

from functrain.core.state import TrainState


@frozen
class Histogram:
    """How a tracker receives a tensor: `counts` of its values in equal bins from `low` to `high`.

    `mean` and `std` are those of the values themselves.
    """

    low: float
    high: float
    counts: tuple[float, ...]
    mean: float
    std: float


@frozen
class RunInfo:
    """A run as it starts or resumes.

    Args:
        folder: The run's folder.
        state: The state that it starts from.
        config: The runner's `config`, as JSON values.
        policies: A line of text for each policy in the chain.
        limits: What `stop_after` sets, by unit, such as "steps" or "tokens".
        resumed_from: The name of the checkpoint that was loaded, if any.
        bookmark: What this tracker's `flush` returned for that checkpoint.
        forked_from: The folder of the run's parent, if it is a fork.
        parent_bookmark: Takes the place of `bookmark` when a fork loads a checkpoint that its
            parent wrote, so that no tracker goes on writing to the parent's record by mistake.
    """

    folder: Path
    state: TrainState
    config: Mapping[str, Any]
    policies: tuple[str, ...] = ()
    limits: Mapping[str, float] = {}
    resumed_from: str | None = None
    bookmark: Any = None
    forked_from: str | None = None
    parent_bookmark: Any = None


class Tracker(Protocol):
    """Receives a run's logs, on the main rank. Only `log` is required.

    It is called on the training thread. If it cannot start a new run, that is an error. After
    that it only gets a warning for raising, since the run's folder has all that is logged.

    >>> class Printer(Tracker):
    ...     def log(self, values, step):
    ...         print(step, values)
    >>> Printer().log({"train/loss": 0.5}, 10)
    10 {'train/loss': 0.5}
    """

    def log(self, values: Mapping[str, Any], step: int) -> None:
        """Record `values` at `step`. Each is a float, string, `Histogram`, `Image` or figure."""

    def start(self, run: RunInfo) -> None:
        """The run that `run` describes starts or resumes."""
        return

    def progress(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        """The latest `state`, `metrics` and rate, for a display. At most five calls a second."""
        return

    def flush(self) -> Any:
        """A checkpoint is being saved. Make the logs durable, and return any JSON bookmark."""
        return None

    def close(self, state: TrainState, summary: str) -> None:
        """The run is over. Its last `state` has the reason, and `summary` says it for people."""
        return
