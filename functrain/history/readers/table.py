"""Reads the cells of a CSV or TSV log into a sheet."""

from collections import deque
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path

from functrain.errors import HistoryError
from functrain.history.readers.axes import INDEX, is_step
from functrain.history.readers.cells import (
    Unreadable,
    decimal_mark,
    decimals,
    lacks_exponent,
    read_number,
)
from functrain.history.readers.rows import Layout, find_layout, split_rows, too_wide
from functrain.history.readers.series import ForeignLog
from functrain.history.readers.sheet import GROUPS, Column, Sheet, as_log
from functrain.history.readers.text import MOST_COLUMNS, plain_name

_END: tuple[int, list[str], bool] = (0, [], False)


class _Table(Sheet):
    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path, layout.axis)
        self.layout = layout
        self._mark = decimal_mark((row[1] for row in split_rows(path, layout)), layout.delimiter)
        self._width = self._axis = 0
        self._places: list[tuple[int, Column]] = []
        self._group_places: list[int] = []
        self._recent: deque[list[str]] = deque(maxlen=50)
        self._short: list[tuple[int, int]] = []

    def read(self) -> None:
        rows = split_rows(self.path, self.layout)
        line, header, _ = next(rows, (self.layout.header_line, [], False))
        self._take_header(line, header)
        if self.axis == INDEX:
            self.notes.append("No column names a step, so the nameless first one numbers the rows.")
        for (number, cells, ended), following in pairwise(chain(rows, [_END])):
            if following is _END and self._is_torn(number, cells, ended):
                self.notes.append(f"Line {number} looks cut short, and is left out.")
            else:
                self._take_row(number, cells)
        if len(self._short) == 1:
            # Many short rows are a way of writing. A single one may have lost any of its cells.
            raise self._misfit(*self._short[0], "Give empty cells their delimiters.")
        if not self.steps:
            raise self.fault(line, "no complete row follows this header.")

    def _take_header(self, line: int, cells: Sequence[str]) -> None:
        names = self.layout.names(cells)
        while names and not names[-1]:
            names.pop()
        plain = [plain_name(name) for name in names]
        if plain.count(self.axis) != 1:
            raise self.fault(line, f"a header needs one column called {self.axis!r}.")
        self._width, self._axis = len(names), plain.index(self.axis)
        self._group_places = [place for place, name in enumerate(plain) if name in GROUPS]
        self._places = []
        self._recent.clear()
        known = {plain_name(name): name for name in self.columns}
        seen = set()
        for place, name in enumerate(names):
            if name and place != self._axis:
                name = name if name in self.columns else known.get(plain[place], name)
                column = self.columns.setdefault(name, Column(name))
                if name in seen:
                    column.error = self.fault(line, f"two columns are called {name!r}.")
                seen.add(name)
                self._places.append((place, column))
        if len(self.columns) >= MOST_COLUMNS:  # with those of earlier headers
            raise too_wide(self.path, line)
        if others := [name for name in plain if is_step(name) and name != self.axis]:
            note = f"Rows are numbered by {self.axis!r}, not by {others[0]!r}."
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
        if (len(above) > 1 and fewest >= 4 and not decimals(cell)) or cell == "0":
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
            if self.axis in map(plain_name, self.layout.names(cells)):
                return self._take_header(line, cells)
            if len(cells) <= self._axis:
                raise self._misfit(line, len(cells), "Complete the row or remove it.") from None
            found = cells[self._axis].strip()[:40]
            raise self.fault(line, f"the {self.axis} {found!r} {error}.") from None
        if len(cells) != self._width:
            self._fit(line, cells)
        self._recent.append(cells)
        places = self._group_places
        group = "\n".join(cells[place].strip() for place in places) if places else None
        row = self.add_row(line, step, group)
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
        whole = self.unit == "step"
        step = float(cell) if cell.isdecimal() else read_number(cell, self._mark, whole=whole)
        if step is None:
            raise Unreadable("is empty, and every row needs one")
        return self.checked_step(step)

    def _read_cell(self, line: int, cell: str, column: Column) -> float | None:
        try:
            return read_number(cell, self._mark)
        except Unreadable as error:
            cause = f"{cell.strip()[:40]!r} in the column {column.name!r} {error}."
            column.error = self.fault(line, cause)
            return None

    def _fit(self, line: int, cells: list[str]) -> None:
        if any(cell.strip() for cell in cells[self._width :]):
            advice = "A last column needs a name, and a decimal comma needs quotes or semicolons."
            raise self._misfit(line, len(cells), advice)
        if len(cells) < self._width:
            if self.layout.delimiter is None:
                raise self._misfit(line, len(cells), "Write - in an empty cell.")
            if len(self._short) < 100:
                self._short.append((line, len(cells)))
            cells += [""] * (self._width - len(cells))

    def _misfit(self, line: int, size: int, advice: str) -> HistoryError:
        cause = f"the header has {self._width} columns, and this row has {size}. {advice}"
        return self.fault(line, cause)


def read_table(path: Path, step_column: str | None) -> ForeignLog:
    sheet = _Table(path, find_layout(path, step_column))
    sheet.read()
    return as_log(sheet)
