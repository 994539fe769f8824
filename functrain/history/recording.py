"""What every reader returns: a recorded run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attrs import frozen

from functrain.core.events import Event
from functrain.core.state import TrainState
from functrain.journal.times import Times

if TYPE_CHECKING:
    from pandas import DataFrame


@frozen
class StepsSkipped:
    """Replay moves the counters by these `steps` and `epochs`, with no event for each."""

    steps: int
    epochs: int = 0


class Recording(ABC):
    """A recorded run, from `read`.

    `path` is what was read, and `start` the state before the first event. `notes` has a sentence
    for each thing that was left out or taken in a certain way, and grows as the events are read.
    `unit` is "step", or "epoch" for a file that has no steps. `final_state` is the state that the
    run ended in, or None if it was killed, is live, or is another tool's. `config` is the one that
    the runner was last given, and is empty for another tool's log. `time` has the seconds spent on
    `data`, `steps`, `evaluation`, `saving`, `repeated` steps and `down` between starts, if known.
    """

    def __init__(self, path: Path, unit: str = "step") -> None:
        self.path = path
        self.unit = unit
        self.start = TrainState()
        self.final_state: TrainState | None = None
        self.notes: list[str] = []
        self.config: dict[str, Any] = {}
        self.time: Times | None = None

    @abstractmethod
    def events(self, monitors: Sequence[str] = ()) -> Iterator[Event]:
        """The run's events, in order.

        Another tool's log does not mark its evaluations. They are the steps that have all of
        `monitors`, or with none given, any metric named like `val_loss` or `eval/accuracy`.
        """

    @abstractmethod
    def curve(self, name: str) -> tuple[Sequence[int], Sequence[float]]:
        """The `state.step` and the value of each point of the metric with this `name`.

        In a run folder, evaluations are searched first, then training metrics and rates, and then
        all else that was logged. If an evaluation and a step have the name, "train/" before it asks
        for the training one.
        """

    def _scores(self, name: str) -> tuple[Sequence[int], Sequence[float]]:
        """The same, but only if a monitor could have heard it."""
        return self.curve(name)

    @abstractmethod
    def _points(self) -> Iterator[tuple[int, Mapping[str, float]]]:
        """Metrics under the names that `curve` takes. A step may come more than once."""

    def to_frame(self) -> "DataFrame":
        """A pandas table with a row for each step with a metric, and a column for each curve."""
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                "to_frame needs pandas, which is functrain's `pandas` extra. In a clone of "
                'functrain, run: pip install ".[pandas]"'
            ) from error
        rows: dict[int, dict[str, float]] = {}
        for step, values in self._points():
            rows.setdefault(step, {}).update(values)
        index = pd.Index([self.label(step) for step in rows], name=self.unit)
        return pd.DataFrame(list(rows.values()), index=index, dtype=float).sort_index()

    @property
    @abstractmethod
    def last_step(self) -> int:
        """The `state.step` at which the recording ends."""

    def count_names(self) -> set[str]:
        """The names of the counts that any of its steps has."""
        return set()

    def label(self, step: int) -> float:
        """The file's number for a state's `step`. They differ only for fractional epochs."""
        return step

    def _note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def __repr__(self) -> str:
        return f"<Recording of {self.path}>"
