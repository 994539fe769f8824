"""Finds the header and the delimiter of a table, and splits its lines into cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from attrs import frozen

from functrain.errors import HistoryError
from functrain.history.readers.axes import INDEX, table_axis
from functrain.history.readers.cells import Unreadable, read_number
from functrain.history.readers.text import (
    LONGEST_LINE,
    MOST_COLUMNS,
    fault,
    numbered_lines,
    plain_name,
)

MOST_TITLE_LINES = 100

_DELIMITERS = ("\t", ";", ",", "|", None)  # None is any run of spaces
_PADDING = "\ufeff\0\x1a"  # from joined files, a crash and DOS
_RULES = " \t\n,;|:=-\"'" + _PADDING
_COMMENT = re.compile(r'[ "]*#(?!N/A|[A-Z/0]+[!?])')  # but not a spreadsheet's #DIV/0!


@frozen
class Layout:
    """`axis` is the plain name of the column that numbers the rows."""

    delimiter: str | None
    axis: str
    header_line: int
    titles: frozenset[str]

    def names(self, cells: Sequence[str]) -> list[str]:
        """The names of the columns, if these cells are a header."""
        names = _column_names(cells)
        return [INDEX, *names[1:]] if self.axis == INDEX and _has_index(names) else names


def _column_names(cells: Sequence[str]) -> list[str]:
    # NumPy and gnuplot put a comment sign before the header.
    return [" ".join(cell.strip(_PADDING).lstrip("# ").split()) for cell in cells]


def _has_index(names: Sequence[str]) -> bool:
    """pandas and R write the rows' numbers under no name, and pandas names that when it reads."""
    is_nameless = any(names[1:]) and plain_name(names[0]) in ("", "unnamed:_0", "index")
    return is_nameless and not any(map(_is_number, names[1:]))


def too_wide(path: Path, line: int) -> HistoryError:
    return fault(path, line, f"this table has more than {MOST_COLUMNS:,} columns.")


def _first_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Enough for a title, a header and a row, each of which may be as long as a line."""
    left = 3 * LONGEST_LINE
    for number, line in islice(numbered_lines(path), MOST_TITLE_LINES + 20):
        yield number, line
        if (left := left - len(line)) < 0:
            return


def find_layout(path: Path, step_column: str | None) -> Layout:
    """The header is the first line that names a step or an epoch and has a number below it."""
    lines = [(number, line) for number, line in _first_lines(path) if line.strip(_RULES)]
    if not lines:
        raise fault(path, None, "this file is empty.")
    unconfirmed, indexed = [], []
    for index, (number, line) in enumerate(lines[: MOST_TITLE_LINES + 1]):
        titles = frozenset(title.strip(_RULES) for _, title in lines[:index])
        below = next((each for _, each in lines[index:] if not _is_aside(each, line)), "")
        for delimiter in _DELIMITERS:
            names = _column_names(_split(line, delimiter)[: MOST_COLUMNS + 1])
            first_row = _split(below, delimiter)
            if not step_column and _has_index(names) and _starts_the_data(first_row, 0):
                indexed.append(Layout(delimiter, INDEX, number, titles))
            names = [plain_name(name) for name in names]
            axis = plain_name(step_column) if step_column else table_axis(names)
            if axis is None or axis not in names or len(names) < 2:
                continue
            layout = Layout(delimiter, axis, number, titles)
            if _starts_the_data(first_row, names.index(axis)):
                return layout
            if delimiter:
                unconfirmed.append(layout)
                break
    if guesses := unconfirmed + indexed:
        return guesses[0]  # reading it will say if anything is wrong with the rows
    if any(min(line) < "\t" for _, line in lines):
        raise fault(path, None, "this is not a text file or a TensorBoard event file.")
    column = repr(step_column) if step_column else "step or epoch"
    raise fault(
        path,
        lines[0][0],
        f"no header with a column called {column} and a metric was found. The file begins "
        f"{lines[0][1].strip()[:80]!r}. Add a header, or name the column with --step-column.",
    )


def _is_aside(line: str, header: str) -> bool:
    return line.strip(_RULES) == header.strip(_RULES) or bool(_COMMENT.match(line))


def _starts_the_data(cells: Sequence[str], axis: int) -> bool:
    return len(cells) > max(axis, 1) and _is_number(cells[axis])


def _is_number(cell: str) -> bool:
    try:
        return read_number(cell, ".", whole=True) is not None
    except Unreadable:
        return False


def _split(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return line.lstrip("# ").split()
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def split_rows(path: Path, layout: Layout) -> Iterator[tuple[int, list[str], bool]]:
    """The header and each row after it: its line, its cells, and whether its line was ended."""
    delimiter = layout.delimiter
    lines = islice(numbered_lines(path), layout.header_line - 1, None)
    for number, line in lines:
        ended = line[-1] == "\n"
        if not (line[0].isdigit() and ended):
            bare = line.strip(_RULES)
            if not bare or bare in layout.titles:
                continue
            if _COMMENT.match(line) and number > layout.header_line:
                continue
            line = line.strip(_PADDING)
        if delimiter is None:
            cells = _split(line, None)
        elif '"' not in line:
            cells = line.rstrip("\n").split(delimiter)
        else:
            cells, ended = _quoted(path, number, line, lines, delimiter)
        if len(cells) > MOST_COLUMNS:
            raise too_wide(path, number)
        yield number, cells, ended


def _quoted(
    path: Path, number: int, line: str, more: Iterator[tuple[int, str]], delimiter: str
) -> tuple[list[str], bool]:
    """Split a row that has quotes, and so may go on in the lines that follow."""
    taken = [line]
    is_open = False

    def pieces() -> Iterator[str]:
        nonlocal is_open
        yield line
        length = len(line)
        for _, following in more:
            taken.append(following)
            length += len(following)
            if length > LONGEST_LINE:
                break
            yield following
        is_open = True

    try:
        cells = next(csv.reader(pieces(), delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise fault(path, number, f"a quoted cell cannot be read: {error}.") from None
    if is_open and len(taken) > 1:
        raise fault(path, number, "a quote opens on this line and never closes.")
    if is_open:
        return [], False
    return cells, taken[-1].endswith("\n")
