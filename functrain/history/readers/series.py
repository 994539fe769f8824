"""Another tool's log, held as one series of points per metric, and its translation into events."""

import heapq
import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby, repeat
from operator import itemgetter
from pathlib import Path

from functrain.core import checks
from functrain.core.checks import counted
from functrain.core.events import (
    EpochEnded,
    Evaluated,
    Event,
    Measured,
    RunEnded,
    RunStarted,
    StepEnded,
)
from functrain.core.values import FLOAT_TAG
from functrain.errors import HistoryError
from functrain.history.readers.text import fault, plain_name
from functrain.history.recording import Recording, StepsSkipped

# Beyond this a float no longer holds every whole number.
LARGEST_STEP = 2**53
# A log may count tokens as its steps, and an event for each would never end.
MOST_UNRECORDED_STEPS = 1_000_000

AFTER_TRAINING = "An evaluation made after training, perhaps of the best weights, is left out."

_EVALUATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|dev|test|metrics)(?![a-z])")
_RATES = ("lr", "learning_rate", "train/lr", "train/learning_rate")


def names_an_evaluation(text: str) -> bool:
    return bool(_EVALUATION.search(text.casefold()))


class Series:
    """One metric's points by rising step. A point replaces those at or after its step."""

    __slots__ = ("dropped", "steps", "values", "went_back_to")

    def __init__(self) -> None:
        self.steps = array("d")
        self.values = array("d")
        self.dropped = 0
        self.went_back_to = 0.0

    def put(self, step: float, value: float) -> None:
        if self.steps and step <= self.steps[-1]:
            self.rewind(step)
        self.steps.append(step)
        self.values.append(value)

    def rewind(self, step: float) -> None:
        kept = bisect_left(self.steps, step)
        if kept < len(self.steps):
            self.dropped += len(self.steps) - kept
            self.went_back_to = step
            del self.steps[kept:], self.values[kept:]


class ForeignLog(Recording):
    """`columns` has an error in place of each metric that cannot be read. Asking for it raises.

    `epochs` holds the number of epochs completed, if the log tells.
    """

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, Series | HistoryError],
        epochs: Series | None,
        notes: Sequence[str],
        unit: str = "step",
    ) -> None:
        super().__init__(path, unit)
        self.notes += notes
        self._columns = {
            name: each for name, each in columns.items() if name not in ("", FLOAT_TAG)
        }
        self._series = {
            name: each
            for name, each in self._columns.items()
            if isinstance(each, Series) and each.steps
        }
        self._epochs = epochs or Series()
        if not self._columns:
            raise fault(path, None, "no metric is recorded here.")
        self._labels = self._fractional_positions() if unit == "epoch" else None

    def _fractional_positions(self) -> Sequence[float] | None:
        """`state.step` is whole, so it counts the records of a log that goes by part epochs."""
        if all(step.is_integer() for each in self._series.values() for step in each.steps):
            return None
        merged = heapq.merge(*(each.steps for each in self._series.values()))
        return array("d", (step for step, _ in groupby(chain([0.0], merged))))

    def _step(self, position: float) -> int:
        return int(position) if self._labels is None else bisect_left(self._labels, position)

    def label(self, step: int) -> float:
        position = float(step) if self._labels is None else self._labels[step]
        return int(position) if position.is_integer() else position

    @property
    def last_step(self) -> int:
        return self._step(max((each.steps[-1] for each in self._series.values()), default=0))

    def curve(self, name: str) -> tuple[Sequence[int], Sequence[float]]:
        series = self._series[self._find(name)]
        return array("q", map(self._step, series.steps)), series.values

    def _points(self) -> Iterator[tuple[int, Mapping[str, float]]]:
        for position, values in self._rows():
            if named := {name: value for name, value in values.items() if name}:
                yield self._step(position), named

    def _find(self, wanted: str) -> str:
        """The column that `wanted` means: itself, or the only one that is written like it."""
        names, plain = self._columns, plain_name(wanted)
        found = [wanted] if wanted in names else [n for n in names if plain_name(n) == plain]
        if not found:
            listing = checks.alternatives(wanted, self._series)
            raise fault(self.path, None, f"no metric {wanted!r} is recorded. {listing}")
        if len(found) > 1:
            choices = " or ".join(map(repr, found))
            raise fault(self.path, None, f"{wanted!r} could be {choices}. Write it as one of them.")
        name, series = found[0], names[found[0]]
        if isinstance(series, HistoryError):
            raise series.with_traceback(None)
        if not series.steps:
            raise fault(self.path, None, f"{name!r} has no value.")
        if count := sum(map(math.isnan, series.values)):
            self._note(f"{name!r} is NaN in {counted(count, 'evaluation')}, and NaN counts as bad.")
        if series.dropped:
            self._note(
                f"{name!r} goes back to {self.unit} {series.went_back_to:.16g}, as after a resume. "
                f"The later records win, which drops {counted(series.dropped, 'earlier one')}."
            )
        return name

    def events(self, monitors: Sequence[str] = ()) -> Iterator[Event]:
        aliases = {wanted: self._find(wanted) for wanted in monitors}
        scores = set(filter(names_an_evaluation, self._series))
        if not aliases and not scores:
            self._note("No metric is named like an evaluation's. Name the one to monitor.")
        for name, column in self._columns.items():
            if isinstance(column, HistoryError):
                self._note(f"{name!r} is left out. {column}")
        return self._events(aliases, scores)

    def _events(self, aliases: Mapping[str, str], scores: set[str]) -> Iterator[Event]:
        rate = next((name for name in self._series if plain_name(name) in _RATES), "")
        walk = self._can_walk()
        needed = set(aliases.values())
        step = epoch = partial = 0
        yield RunStarted()
        for position, values in self._rows():
            gap, step = self._step(position) - step, self._step(position)
            ended = max(0, int(values.pop("", epoch)) - epoch)
            epoch += ended
            if not walk and (gap > 1 or ended > 1):
                yield StepsSkipped(max(0, gap - 1), max(0, ended - 1))
                gap, ended = min(gap, 1), min(ended, 1)
            yield from repeat(StepEnded(), gap)
            if training := {name: value for name, value in values.items() if name not in scores}:
                yield Measured(step, training, values.get(rate))
            yield from repeat(EpochEnded(), ended)
            if needed <= values.keys() if needed else not scores.isdisjoint(values):
                yield Evaluated(values | {alias: values[name] for alias, name in aliases.items()})
            elif not needed.isdisjoint(values):
                partial += 1
        if partial:
            self._note(
                f"Only some of {', '.join(map(repr, aliases))} are recorded at "
                f"{counted(partial, self.unit)}, where no evaluation is replayed."
            )
        yield RunEnded()

    def _can_walk(self) -> bool:
        recorded = max((len(each.steps) for each in self._series.values()), default=0)
        span = max(self.last_step, max(self._epochs.values, default=0))
        if span - recorded <= MOST_UNRECORDED_STEPS:
            return True
        self._note(
            f"Over {MOST_UNRECORDED_STEPS:,} steps have no record, so replay jumps from one record "
            "to the next. A trigger that falls between two records does not fire."
        )
        return False

    def _rows(self) -> Iterator[tuple[float, dict[str, float]]]:
        """Everything recorded at each position. The epochs completed have the empty name."""
        named = {**self._series, "": self._epochs}
        points = (zip(each.steps, repeat(name), each.values) for name, each in named.items())
        last = self.label(self.last_step)
        for position, group in groupby(heapq.merge(*points), key=itemgetter(0)):
            if position <= last:
                yield position, {name: value for _, name, value in group}


def drop_late_validation(columns: Mapping[str, Series | HistoryError], epochs: Series) -> bool:
    """Lightning logs a `validate()` that follows `fit` in an epoch of which no step was taken."""
    if len(epochs.steps) < 2 or not all(0 <= each <= LARGEST_STEP for each in epochs.values):
        return False
    last, epoch = epochs.steps[-1], epochs.values[-1]
    earlier = partial(zip, epochs.steps[:-1], epochs.values[:-1])
    length = max(math.ceil((step + 1) / (number + 1)) for step, number in earlier())
    if length < 2 or any(step // length != number for step, number in earlier()):
        return False
    found = {
        n: s
        for n, s in columns.items()
        if isinstance(s, Series) and s.steps[-1:] == array("d", [last])
    }
    scores = [each for name, each in found.items() if len(each.steps) > 1 and name != "epoch"]
    is_late = epochs.values[-2] < epoch and last <= epoch * length
    # A log with a score at every step has one at each epoch's first.
    if not (is_late and scores) or any(
        each.steps[-3:] == array("d", [last - 2, last - 1, last]) for each in scores
    ):
        return False
    if any(not names_an_evaluation(name) for name, each in found.items() if each in scores):
        return False
    for each in (*scores, epochs):  # not in place, since columns may share their steps
        each.steps, each.values = each.steps[:-1], each.values[:-1]
    return True


def completed_epochs(epochs: Series, *, is_progress: bool = False) -> Series:
    """How many epochs are complete at each step where that changes.

    Fractions measure progress, so 2.5 means two. Whole numbers name the epoch under way, from 0
    or from 1, and it ends with the last record that has its number.
    """
    values = epochs.values
    if not all(0 <= value <= LARGEST_STEP for value in values):
        return Series()
    if is_progress or not all(value.is_integer() for value in values):
        counts: Iterator[float] = map(math.floor, values)
    else:
        first = 0 if 0 in values else 1
        following = chain(values[1:], [values[-1] + 1] if values else [])
        counts = (label - first for label in following)
    completed, done = Series(), 0.0
    for step, count in zip(epochs.steps, counts, strict=True):
        if count > done:
            completed.put(step, done := count)
    return completed
