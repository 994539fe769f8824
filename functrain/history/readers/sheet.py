"""A log's numbers by row and column, as its file has them, and how each column becomes a series."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from functrain.errors import HistoryError
from functrain.history.readers.axes import EPOCH_NAMES, INDEX, is_epoch
from functrain.history.readers.cells import Unreadable
from functrain.history.readers.series import (
    AFTER_TRAINING,
    LARGEST_STEP,
    ForeignLog,
    Series,
    completed_epochs,
    drop_late_validation,
    names_an_evaluation,
)
from functrain.history.readers.text import fault, plain_name

# Rows that differ in such a column belong to different curves, and must not replace each other.
GROUPS = frozenset(
    ("split", "phase", "mode", "stage", "set", "subset", "dataset", "type", "tag", "metric", "name")
) | {"key", "run", "run_id", "fold", "seed", "model", "trial", "experiment"}


class Column:
    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = array("I")
        self.values = array("d")
        self.error: HistoryError | None = None


class Sheet:
    """`axis` is the name of the column that numbers the rows. `lines` count in `place`s."""

    def __init__(self, path: Path, axis: str, place: str = "line") -> None:
        self.path, self.axis, self.place = path, axis, place
        self.unit = "epoch" if is_epoch(plain_name(axis)) else "step"
        self.columns: dict[str, Column] = {}
        self.lines, self.groups, self.steps = array("I"), array("q"), array("d")
        self.is_evaluation = bytearray()
        self.notes: list[str] = []

    def fault(self, line: int, cause: str) -> HistoryError:
        return fault(self.path, line, cause, self.place)

    def checked_step(self, step: float) -> float:
        is_step = self.unit == "step"
        if not 0 <= step < LARGEST_STEP or (is_step and not step.is_integer()):
            raise Unreadable(f"must be a {'whole ' * is_step}number from 0 to below 2**53")
        return step

    def add_row(self, line: int, step: float, group: str | None) -> int:
        """`group` is the row's text in the `GROUPS` columns, if there are any."""
        self.steps.append(step)
        self.lines.append(line)
        if group is not None:
            self.groups.append(hash(group))
            self.is_evaluation.append(names_an_evaluation(group))
        return len(self.steps) - 1


def as_log(sheet: Sheet) -> ForeignLog:
    names = [name for name in sheet.columns if plain_name(name) in EPOCH_NAMES]
    epoch = sheet.columns.pop(names[0]) if names else None
    builder = _SeriesBuilder(sheet, epoch)
    if sheet.unit == "epoch":
        epochs = Series()
        for position in builder.in_order(sheet.steps):
            epochs.put(position, position)
    else:
        epochs = builder.epochs()
    columns: dict[str, Series | HistoryError] = {}
    while sheet.columns:  # each column's cells are freed as its series is built
        column = sheet.columns.pop(next(iter(sheet.columns)))
        try:
            columns[column.name] = column.error or builder.build(column)
        except HistoryError as error:
            columns[column.name] = error.with_traceback(None)
    if sheet.unit == "step" and drop_late_validation(columns, epochs):
        sheet.notes.append(AFTER_TRAINING)
    return ForeignLog(sheet.path, columns, completed_epochs(epochs), sheet.notes, sheet.unit)


class _SeriesBuilder:
    """Tells a resume, where the later record wins, from the other reasons for steps to go back."""

    def __init__(self, sheet: Sheet, epoch: Column | None) -> None:
        self._sheet = sheet
        self._epoch = epoch if epoch and not epoch.error else Column("epoch")
        steps = sheet.steps
        self._is_reversed = steps[0] > steps[-1] and all(a >= b for a, b in pairwise(steps))
        if self._is_reversed:
            sheet.notes.append("The rows run from last to first, and are read from the bottom.")
        columns = [each for each in sheet.columns.values() if not each.error]
        self._nan_is_empty = len(columns) > 1 and any(map(self._is_padded_with_nan, columns))
        if self._nan_is_empty:
            sheet.notes.append("NaN fills the gaps in this file, so it is read as an empty cell.")
        self._shared = array("d")

    def _is_padded_with_nan(self, column: Column) -> bool:
        """Whether the column has no empty cell, and a NaN on both sides of every number."""
        values = column.values
        if len(values) < len(self._sheet.steps):
            return False
        if any(a == a and b == b for a, b in pairwise(values)):
            return False
        numbers = sum(value == value for value in values)
        return numbers >= (2 if math.isnan(values[0]) else 3) and 2 * numbers <= len(values)

    def in_order(self, values: Sequence[float]) -> Iterable[float]:
        return reversed(values) if self._is_reversed else values

    def _cells(self, column: Column) -> Iterator[tuple[int, float]]:
        rows = reversed(column.rows) if self._is_reversed else column.rows
        cells = zip(rows, self.in_order(column.values), strict=True)
        return (cell for cell in cells if cell[1] == cell[1]) if self._nan_is_empty else cells

    def epochs(self) -> Series:
        series = Series()
        for row, value in self._cells(self._epoch):
            series.put(self._sheet.steps[row], value)
        return series

    def build(self, column: Column) -> Series:
        series, steps = Series(), self._sheet.steps
        previous, latest = 0, -1.0
        kinds = self._sheet.is_evaluation
        is_split = len(kinds) == len(steps)
        doubt: tuple[int, float] | None = None  # a row that went back, and the step it must pass
        for row, value in self._cells(column):
            step = steps[row]
            if step <= latest:
                self._refuse_other_curve(column, previous, row)
                # A resume repeats a step, or else goes on past the point where the run broke.
                if series.steps[bisect_left(series.steps, step)] != step:
                    if doubt:
                        break
                    doubt = row, latest
            elif doubt and step >= doubt[1]:
                doubt = None
            if is_split and latest >= 0 and kinds[row] != kinds[previous]:
                raise self._fault(
                    row,
                    f"{column.name!r} has rows of both training and evaluation. Give each curve a "
                    "column of its own, or keep the rows of one.",
                )
            series.put(step, value)
            previous, latest = row, step
        if doubt:
            raise self._fault(
                doubt[0],
                f"{column.name!r} goes back from {doubt[1]:.16g} to {steps[doubt[0]]:.16g}, which "
                "could be a resume or rows out of order. Sort the rows, or remove the stale ones.",
            )
        if series.steps == self._shared:
            series.steps = self._shared  # in a dense table, this halves the memory
        self._shared = series.steps
        return series

    def _refuse_other_curve(self, column: Column, previous: int, row: int) -> None:
        sheet = self._sheet
        if len(sheet.groups) == len(sheet.steps) and sheet.groups[previous] != sheet.groups[row]:
            raise self._fault(
                row,
                f"{column.name!r} repeats a {sheet.unit} for another split, run or metric. Give "
                "each curve a column of its own, or keep the rows of one.",
            )
        if sheet.axis == INDEX:
            raise self._fault(
                row,
                "the nameless first column starts again, as when tables are joined, so it does not "
                "number the run. Number the rows anew, or name a column with --step-column.",
            )
        if self._epoch_of(row) >= self._epoch_of(previous) + 1:
            raise self._fault(
                row,
                f"the {sheet.axis} starts again in a new epoch, so it does not number the "
                "run. Use --step-column epoch.",
            )

    def _epoch_of(self, row: int) -> float:
        rows = self._epoch.rows
        place = bisect_left(rows, row)
        return self._epoch.values[place] if place < len(rows) and rows[place] == row else math.nan

    def _fault(self, row: int, cause: str) -> HistoryError:
        return self._sheet.fault(self._sheet.lines[row], cause)
