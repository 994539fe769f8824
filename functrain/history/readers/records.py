"""Reads JSON objects, one a line or all in one list, into a sheet. Each key is a column."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from attrs import Factory, define

from functrain.core.checks import alternatives, counted
from functrain.history.readers.axes import is_epoch, ranked
from functrain.history.readers.cells import Unreadable
from functrain.history.readers.rows import MOST_TITLE_LINES
from functrain.history.readers.series import ForeignLog
from functrain.history.readers.sheet import GROUPS, Column, Sheet, as_log
from functrain.history.readers.text import (
    LONGEST_LINE,
    MOST_COLUMNS,
    fault,
    numbered_lines,
    open_text,
    plain_name,
)
from functrain.history.readers.trainer_state import json_number

Record = Mapping[str, Any]
Numbered = Iterator[tuple[int, Record]]

_PADDING = " \t\n\ufeff\0\x1a"  # from joined files, a crash and DOS
_SAMPLE = 2000
_LONGEST_NAME = 4096
_TOO_MANY_KEYS = f"this log has more than {MOST_COLUMNS:,} keys."
_NOT_AN_OBJECT = "this line is not one JSON object. Mend it or remove it."
_parse = json.JSONDecoder(parse_int=float).decode


def is_json_lines(path: Path) -> bool:
    """Whether its first object, perhaps below a title, is a line and not a trainer's state."""
    with open_text(path) as file:
        for _ in range(MOST_TITLE_LINES):
            line = file.readline(LONGEST_LINE).strip(_PADDING)
            if line == "[" or line.startswith(("{", "[{")):
                with suppress(ValueError, RecursionError):
                    return line[0] == "{" and "log_history" not in _parse(line)
                break
    return False


def read_json_lines(path: Path, step_column: str | None) -> ForeignLog:
    return _read(path, "line", lambda notes: _lines(path, notes), step_column)


def read_json_list(path: Path, entries: Sequence[Any], step_column: str | None) -> ForeignLog:
    def records(notes: list[str]) -> Numbered:
        for number, entry in enumerate(entries, 1):
            if not isinstance(entry, dict):
                raise fault(path, number, "each entry must be an object.", "entry")
            try:
                yield number, _flat(entry)
            except Unreadable as error:
                raise fault(path, number, str(error), "entry") from None

    return _read(path, "entry", records, step_column)


@define
class _Key:
    """How many records have a key, its first few values, and whether a later one differs."""

    count: int = 0
    first: list[float | None] = Factory(list)
    moves: bool = False


class _Sample:
    """What the first records tell of each key. They may be too large to keep."""

    def __init__(self) -> None:
        self.size = 0
        self.keys: defaultdict[str, _Key] = defaultdict(_Key)
        self.beside_epoch_and_iter: set[str] = set()

    def add(self, record: Record) -> None:
        self.size += 1
        for name, value in record.items():
            key, number = self.keys[name], json_number(value)
            key.count += 1
            if key.count <= 3:
                key.first.append(number)
            key.moves |= number not in key.first[:1]
        if "epoch" in record and "iter" in record:
            self.beside_epoch_and_iter.update(record)


def _read(
    path: Path, place: str, source: Callable[[list[str]], Numbered], step_column: str | None
) -> ForeignLog:
    """`source` gives the records from the start, and adds to the notes that it is given."""
    sample = _Sample()
    for number, record in islice(source([]), _SAMPLE):
        sample.add(record)
        if len(sample.keys) > MOST_COLUMNS:
            raise fault(path, number, _TOO_MANY_KEYS, place)
    sheet = Sheet(path, _find_axis(path, sample, step_column), place)
    records = source(sheet.notes)
    is_mmengine = sheet.axis in sample.beside_epoch_and_iter
    if is_mmengine and not step_column and _evaluates_by_epoch(source([]), sheet.axis):
        sheet.notes.append(
            f"An evaluation's {sheet.axis!r} is its epoch, so the log is read by epochs, with the "
            "last training record of each."
        )
        records, sheet.axis, sheet.unit = _by_epoch(records, sheet.axis), "epoch", "epoch"
    _fill(sheet, records, sorted(key for key in sample.keys if plain_name(key) in GROUPS))
    return as_log(sheet)


def _lines(path: Path, notes: list[str]) -> Numbered:
    has_begun, broken = False, None
    for number, line in numbered_lines(path):
        line = line.strip(_PADDING)
        if not line or line[0] == "#" or not (has_begun or line[0] == "{"):
            continue
        if broken:
            raise fault(path, broken, _NOT_AN_OBJECT)
        has_begun = True
        try:
            record = _flat(_parse(line)) if line[0] == "{" else None
        except ValueError:
            record = None
        except Unreadable as error:
            raise fault(path, number, str(error)) from None
        except RecursionError:
            raise fault(path, number, "this JSON nests too deeply.") from None
        if record is not None:
            yield number, record
        elif line[0] == "{" and line.count("{") <= line.count("}"):
            raise fault(path, number, _NOT_AN_OBJECT)  # it is closed, so it was not cut short
        else:
            broken = number
    if broken:
        notes.append(f"Line {broken} looks cut short, and is left out.")


def _flat(record: Record) -> dict[str, Any]:
    """Names are held to a length, since each nested one repeats all the keys above it."""
    flat: dict[str, Any] = {}
    levels = [("", iter(record.items()))]
    while levels:
        prefix, items = levels[-1]
        for key, value in items:
            if len(name := prefix + key) > _LONGEST_NAME:
                raise Unreadable(f"a key is longer than {_LONGEST_NAME:,} characters.")
            if type(value) is dict:
                levels.append((name + "/", iter(value.items())))
                break
            if value is not None and value != "":
                flat[name] = value
            if len(flat) > MOST_COLUMNS:
                raise Unreadable(_TOO_MANY_KEYS)
        else:
            levels.pop()
    return flat


def _find_axis(path: Path, sample: _Sample, step_column: str | None) -> str:
    """The likeliest key that most lines have, and that moves. Settings have such names too."""
    seen = sample.keys
    # A tracker's own "_step" counts its calls, so any other step comes first.
    keys = sorted(seen, key=lambda key: key.startswith("_"))
    if step_column:
        keys.sort(key=lambda key: key != step_column)
    names = [plain_name(step_column)] if step_column else ranked(map(plain_name, keys))
    found = [key for name in names for key in keys if plain_name(key) == name]
    if step_column and found:
        return found[0]
    if not found:
        wanted = repr(step_column) if step_column else "step or epoch"
        raise fault(
            path,
            None,
            f"this JSON has no 'log_history', and no key called {wanted}. Name the key that "
            f"numbers its records with --step-column. {alternatives(step_column or 'step', seen)}",
        )

    def doubts(key: str) -> tuple[bool, ...]:
        known, epoch = seen[key], is_epoch(plain_name(key))
        is_odd = any(each is None or not (epoch or each.is_integer()) for each in known.first)
        return is_odd, not known.moves, 2 * known.count <= sample.size, epoch, key[0] == "_"

    return min(found, key=doubts)


def _evaluates_by_epoch(records: Numbered, axis: str) -> bool:
    """mmengine counts updates in its training lines, and epochs in the others, under one key."""
    evaluations = (
        (before, after[axis])
        for (_, before), (_, after) in pairwise(records)
        if "epoch" in before and "epoch" not in after and axis in after
    )
    pairs = list(islice(evaluations, 5))
    is_epoch_each_time = all(step == before["epoch"] for before, step in pairs)
    return is_epoch_each_time and any(step != before.get(axis, step) for before, step in pairs)


def _by_epoch(records: Numbered, axis: str) -> Numbered:
    waiting: tuple[int, Record] | None = None
    for line, record in records:
        if waiting and record.get("epoch") != waiting[1]["epoch"]:
            yield waiting
        waiting = (line, record) if "epoch" in record else None
        if not waiting:
            yield line, {"epoch" if key == axis else key: each for key, each in record.items()}
    if waiting:
        yield waiting


def _fill(sheet: Sheet, records: Numbered, groups: Sequence[str]) -> None:
    axis, columns = sheet.axis, sheet.columns
    unnumbered, first_lines, keys = 0, dict[str, int](), set[str]()
    for line, record in records:
        keys.update(record)
        if len(keys) > MOST_COLUMNS:
            raise sheet.fault(line, _TOO_MANY_KEYS)
        if axis not in record:
            if numbers := [key for key, each in record.items() if json_number(each) is not None]:
                unnumbered += 1
                first_lines |= {key: line for key in numbers if key not in first_lines}
            continue
        group = "\n".join(str(record.get(key, "")) for key in groups) if groups else None
        row = sheet.add_row(line, _step(sheet, line, record[axis]), group)
        for key, value in record.items():
            if key == axis:
                continue
            column = columns.get(key) or columns.setdefault(key, Column(key))
            if (number := json_number(value)) is not None:
                column.rows.append(row)
                column.values.append(number)
            elif column.error is None:
                cause = f"{key!r} is {value!r:.40}, which is not a number."
                column.error = sheet.fault(line, cause)
    for key, line in first_lines.items():
        if key not in columns:
            columns[key] = Column(key)
            cause = f"{key!r} is only in records with no {axis!r}. Name another with --step-column."
            columns[key].error = sheet.fault(line, cause)
    if unnumbered:
        sheet.notes.append(
            f"{counted(unnumbered, 'record')} with no {axis!r}, from {sheet.place} "
            f"{min(first_lines.values())} on, {'is' if unnumbered == 1 else 'are'} left out."
        )


def _step(sheet: Sheet, line: int, value: Any) -> float:
    try:
        if (step := json_number(value)) is None:
            raise Unreadable("is not a number")
        return sheet.checked_step(step)
    except Unreadable as error:
        raise sheet.fault(line, f"the {sheet.axis} {value!r:.40} {error}.") from None
