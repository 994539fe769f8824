"""Reads a CSV or TSV log: first its cells as they stand, then each column as a series."""

import math
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path

from functrain.errors import HistoryError
from functrain.history.readers.cells import (
    Unreadable,
    decimal_mark,
    decimals,
    lacks_exponent,
    read_number,
)
from functrain.history.readers.rows import (
    EPOCH_NAMES,
    MOST_COLUMNS,
    STEP_NAMES,
    Layout,
    column_names,
    find_layout,
    split_rows,
)
from functrain.history.readers.series import (
    LARGEST_STEP,
    ForeignLog,
    Series,
    completed_epochs,
    names_an_evaluation,
)
from functrain.history.readers.text import fault, plain_name

# Rows that differ in such a column belong to different curves, and must not replace each other.
_GROUPS = frozenset(
    ("split", "phase", "mode", "stage", "set", "subset", "dataset", "type", "tag", "metric", "name")
) | {"key", "run", "run_id", "fold", "seed", "model", "trial", "experiment"}
_END: tuple[int, list[str], bool] = (0, [], False)


class _Column:
    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = array("I")
        self.values = array("d")
        self.error: HistoryError | None = None


class _Sheet:
    """The table's numbers by column, in the order of the file."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path, self.layout = path, layout
        self.columns: dict[str, _Column] = {}
        self.lines, self.groups, self.steps = array("I"), array("q"), array("d")
        self.is_evaluation = bytearray()
        self.notes: list[str] = []
        self.unit = "epoch" if layout.axis in EPOCH_NAMES else "step"
        self._mark = decimal_mark((row[1] for row in split_rows(path, layout)), layout.delimiter)
        self._width = self._axis = 0
        self._places: list[tuple[int, _Column]] = []
        self._group_places: list[int] = []
        self._recent: deque[list[str]] = deque(maxlen=50)
        self._short: list[tuple[int, int]] = []

    def read(self) -> None:
        rows = split_rows(self.path, self.layout)
        line, header, _ = next(rows, (self.layout.header_line, [], False))
        self._take_header(line, header)
        for (number, cells, ended), following in pairwise(chain(rows, [_END])):
            if following is _END and self._is_torn(number, cells, ended):
                self.notes.append(f"Line {number} looks cut short, and is left out.")
            else:
                self._take_row(number, cells)
        if len(self._short) == 1:
            # Many short rows are a way of writing. A single one may have lost any of its cells.
            raise self._misfit(*self._short[0], "Give empty cells their delimiters.")
        if not self.steps:
            raise fault(self.path, line, "no complete row follows this header.")

    def _take_header(self, line: int, cells: Sequence[str]) -> None:
        if max(len(cells), len(self.columns)) > MOST_COLUMNS:
            raise fault(self.path, line, f"this table has more than {MOST_COLUMNS:,} columns.")
        names = column_names(cells)
        while names and not names[-1]:
            names.pop()
        plain = [plain_name(name) for name in names]
        if plain.count(self.layout.axis) != 1:
            raise fault(self.path, line, f"a header needs one column called {self.layout.axis!r}.")
        self._width, self._axis = len(names), plain.index(self.layout.axis)
        self._group_places = [place for place, name in enumerate(plain) if name in _GROUPS]
        self._places = []
        self._recent.clear()
        known = {plain_name(name): name for name in self.columns}
        seen = set()
        for place, name in enumerate(names):
            if name and place != self._axis:
                name = name if name in self.columns else known.get(plain[place], name)
                column = self.columns.setdefault(name, _Column(name))
                if name in seen:
                    column.error = fault(self.path, line, f"two columns are called {name!r}.")
                seen.add(name)
                self._places.append((place, column))
        if others := [name for name in plain if name in STEP_NAMES and name != self.layout.axis]:
            note = f"Rows are numbered by {self.layout.axis!r}, not by {others[0]!r}."
            self.notes += [] if note in self.notes else [note]

    def _is_torn(self, line: int, cells: Sequence[str], ended: bool) -> bool:
        """Whether the last row was cut as it was written. A file typed by hand may end so too."""
        if len(cells) < self._width:
            return not any(len(cells) == size for _, size in self._short)
        if ended or len(cells) > self._width:
            return False
        cell = cells[-1].strip()
        above = [row[self._width - 1].strip() for row in self._recent]
        if not cell:
            return bool(above) and all(above)
        above = [each for each in above if each]
        if not self._is_number(cell) or cell[-1] in ".,-":
            return all(map(self._is_number, above))
        if self._axis == self._width - 1:
            step = read_number(cell, self._mark, whole=True) or 0
            is_rising = bool(self.steps) and self.steps[0] <= self.steps[-1]
            return is_rising and (step, len(cell)) < (
                self.steps[-1],
                len(above[-1]) if above else 0,
            )
        if above and lacks_exponent(cell, above[-1]):
            return True
        fewest = min(map(decimals, above), default=0)
        if decimals(cell) >= fewest or cell[-1].isalpha() or "e" in cell.casefold():
            return False
        if (len(above) > 1 and fewest >= 4 and decimals(cell) <= 2) or cell == "0":
            return True
        self.notes.append(f"Line {line} has no line end. Its last cell, {cell}, is taken as whole.")
        return False

    def _is_number(self, cell: str) -> bool:
        try:
            read_number(cell, self._mark, whole=True)
        except Unreadable:
            return False
        return True

    def _take_row(self, line: int, cells: list[str]) -> None:
        try:
            step = self._read_step(cells[self._axis] if self._axis < len(cells) else "")
        except Unreadable as error:
            if self.layout.axis in map(plain_name, column_names(cells)):
                return self._take_header(line, cells)
            if len(cells) <= self._axis:
                raise self._misfit(line, len(cells), "Complete the row or remove it.") from None
            found = cells[self._axis].strip()[:40]
            raise fault(self.path, line, f"the {self.layout.axis} {found!r} {error}.") from None
        if len(cells) != self._width:
            self._fit(line, cells)
        self._recent.append(cells)
        row = len(self.steps)
        self.steps.append(step)
        self.lines.append(line)
        if self._group_places:
            group = "\n".join(cells[place].strip() for place in self._group_places)
            self.groups.append(hash(group))
            self.is_evaluation.append(names_an_evaluation(group))
        is_plain = self._mark == "."
        for place, column in self._places:
            if not (cell := cells[place]) or column.error:
                continue
            try:
                value = float(cell) if is_plain else self._read_cell(line, cell, column)
            except ValueError:
                value = self._read_cell(line, cell, column)
            if value is not None:
                column.rows.append(row)
                column.values.append(value)
        return None

    def _read_step(self, cell: str) -> float:
        is_step = self.unit == "step"
        step = float(cell) if cell.isdecimal() else read_number(cell, self._mark, whole=is_step)
        if step is None:
            raise Unreadable("is empty, and every row needs one")
        if not 0 <= step < LARGEST_STEP or (is_step and not step.is_integer()):
            raise Unreadable(f"must be a {'whole ' * is_step}number from 0 to below 2**53")
        return step

    def _read_cell(self, line: int, cell: str, column: _Column) -> float | None:
        try:
            return read_number(cell, self._mark)
        except Unreadable as error:
            cause = f"{cell.strip()[:40]!r} in the column {column.name!r} {error}."
            column.error = fault(self.path, line, cause)
            return None

    def _fit(self, line: int, cells: list[str]) -> None:
        if any(cell.strip() for cell in cells[self._width :]):
            raise self._misfit(line, len(cells), "A decimal comma needs quotes or semicolons.")
        if len(cells) < self._width:
            if self.layout.delimiter is None:
                raise self._misfit(line, len(cells), "Write - in an empty cell.")
            if len(self._short) < 100:
                self._short.append((line, len(cells)))
            cells += [""] * (self._width - len(cells))

    def _misfit(self, line: int, size: int, advice: str) -> HistoryError:
        cause = f"the header has {self._width} columns, and this row has {size}. {advice}"
        return fault(self.path, line, cause)


def read_table(path: Path, step_column: str | None) -> ForeignLog:
    sheet = _Sheet(path, find_layout(path, step_column))
    sheet.read()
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
    return ForeignLog(path, columns, completed_epochs(epochs), sheet.notes, sheet.unit)


class _SeriesBuilder:
    """Tells a resume, where the later record wins, from the other reasons for steps to go back."""

    def __init__(self, sheet: _Sheet, epoch: _Column | None) -> None:
        self._sheet = sheet
        self._epoch = epoch if epoch and not epoch.error else _Column("epoch")
        steps = sheet.steps
        self._is_reversed = steps[0] > steps[-1] and all(a >= b for a, b in pairwise(steps))
        if self._is_reversed:
            sheet.notes.append("The rows run from last to first, and are read from the bottom.")
        columns = [each for each in sheet.columns.values() if not each.error]
        self._nan_is_empty = len(columns) > 1 and any(map(self._is_padded_with_nan, columns))
        if self._nan_is_empty:
            sheet.notes.append("NaN fills the gaps in this file, so it is read as an empty cell.")
        self._shared = array("d")

    def _is_padded_with_nan(self, column: _Column) -> bool:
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

    def _cells(self, column: _Column) -> Iterator[tuple[int, float]]:
        rows = reversed(column.rows) if self._is_reversed else column.rows
        cells = zip(rows, self.in_order(column.values), strict=True)
        return (cell for cell in cells if cell[1] == cell[1]) if self._nan_is_empty else cells

    def epochs(self) -> Series:
        series = Series()
        for row, value in self._cells(self._epoch):
            series.put(self._sheet.steps[row], value)
        return series

    def build(self, column: _Column) -> Series:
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

    def _refuse_other_curve(self, column: _Column, previous: int, row: int) -> None:
        sheet = self._sheet
        if len(sheet.groups) == len(sheet.steps) and sheet.groups[previous] != sheet.groups[row]:
            raise self._fault(
                row,
                f"{column.name!r} repeats a {sheet.unit} for another split, run or metric. Give "
                "each curve a column of its own, or keep the rows of one.",
            )
        if self._epoch_of(row) >= self._epoch_of(previous) + 1:
            raise self._fault(
                row,
                f"the {sheet.layout.axis} starts again in a new epoch, so it does not number the "
                "run. Use --step-column epoch.",
            )

    def _epoch_of(self, row: int) -> float:
        rows = self._epoch.rows
        place = bisect_left(rows, row)
        return self._epoch.values[place] if place < len(rows) and rows[place] == row else math.nan

    def _fault(self, row: int, cause: str) -> HistoryError:
        return fault(self._sheet.path, self._sheet.lines[row], cause)
