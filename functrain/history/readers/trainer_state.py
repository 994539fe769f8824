"""Reads the `log_history` of transformers' `trainer_state.json`, one entry at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from functrain.errors import HistoryError
from functrain.history.readers.series import LARGEST_STEP, ForeignLog, Series, completed_epochs
from functrain.history.readers.text import (
    DEEPEST_NESTING,
    LONGEST_LINE,
    fault,
    nests_too_deep,
    open_text,
)

AFTER_TRAINING = "An evaluation made after training, perhaps of the best weights, is left out."
BEFORE_TRAINING = "The evaluation before training is left out, as transformers does not rank it."

_SPACE = re.compile(r"[ \t\n]*")
_decode = json.JSONDecoder(parse_int=float).raw_decode


class _Json:
    """A window that slides over JSON text, so that a long list never sits in memory."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def fault(self, cause: str) -> HistoryError:
        return fault(self._path, self.line, cause)

    def peek(self) -> str:
        """The next character that is not a space, with a full window behind it."""
        while True:
            if len(self._text) - self._at <= LONGEST_LINE and (more := self._file.read(1 << 21)):
                self._line = self.line
                self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
            space = _SPACE.match(self._text, self._at)
            if not space or space.end() == self._at:
                return self._text[self._at : self._at + 1]
            self._at = space.end()

    def expect(self, choices: str) -> str:
        if not (found := self.peek()):
            raise self.fault("the JSON ends early, so the file is cut short.")
        if found not in choices:
            wanted = " or ".join(map(repr, choices))
            raise self.fault(f"this is not valid JSON: expected {wanted}, found {found!r}.")
        self._at += 1
        return found

    def value(self) -> Any:
        self.peek()
        too_long = f"this value is longer than {LONGEST_LINE:,} characters."
        too_deep = f"this value nests deeper than {DEEPEST_NESTING} levels."
        try:
            value, end = _decode(self._text, self._at)
        except RecursionError:
            raise self.fault(too_deep) from None
        except json.JSONDecodeError as error:
            reach = len(self._text) if error.msg.startswith("Unterminated") else error.pos
            if reach - self._at > LONGEST_LINE:
                raise self.fault(too_long) from None
            self._at = error.pos
            if not self._text[reach:].strip():
                raise self.fault("the JSON ends early, so the file is cut short.") from None
            raise self.fault(f"this is not valid JSON: {error.msg}.") from None
        if end - self._at > LONGEST_LINE:
            raise self.fault(too_long)
        if nests_too_deep(self._text[self._at : end]):
            raise self.fault(too_deep)
        self._at = end
        return value

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop at each member of a list or an object, for the caller to read it."""
        self.expect(opening)
        if self.peek() == closing:
            self.expect(closing)
            return
        yield
        while self.expect("," + closing) == ",":
            self.peek()
            yield


def _entries(source: _Json) -> Iterator[tuple[int, Any]]:
    """The entries of `log_history` with their lines. The list may also stand alone."""
    if not source.peek():
        raise source.fault("this file is empty.")
    found = False
    for key in _keys(source) if source.peek() != "[" else ["log_history"]:
        if key != "log_history":
            source.value()
            continue
        if found or source.peek() != "[":
            raise source.fault("'log_history' must be one list.")
        found = True
        for _ in source.members("[", "]"):
            yield source.line, source.value()
    if source.peek():
        raise source.fault("more text follows the JSON value, unlike in a trainer_state.json.")
    if not found:
        raise source.fault("this JSON has no 'log_history', so it is not a trainer_state.json.")


def _keys(source: _Json) -> Iterator[Any]:
    for _ in source.members("{", "}"):
        key = source.value()
        source.expect(":")
        yield key


def read_trainer_state(path: Path) -> ForeignLog:
    series: defaultdict[str, Series] = defaultdict(Series)
    errors: dict[str, HistoryError] = {}
    notes: dict[str, None] = {}
    ended_at = None
    with open_text(path) as file:
        for line, entry in _entries(_Json(path, file)):
            step = _pop_step(path, line, entry)
            is_evaluation = any(name.startswith("eval_") for name in entry)
            if "train_runtime" in entry:  # the closing summary, whose numbers are totals
                ended_at = step
            elif is_evaluation and step == ended_at:
                notes[AFTER_TRAINING] = None
            elif is_evaluation and step == 0:
                notes[BEFORE_TRAINING] = None
            else:
                for name, value in entry.items():
                    if (number := _number(value)) is not None:
                        series[name].put(step, number)
                    elif value is not None and name not in errors:
                        cause = f"{name!r} is {value!r:.40}, which is not a number."
                        errors[name] = fault(path, line, cause)
    epochs = completed_epochs(series.pop("epoch", Series()), is_progress=True)
    return ForeignLog(path, {**series, **errors}, epochs, list(notes))


def _pop_step(path: Path, line: int, entry: Any) -> float:
    if not isinstance(entry, dict) or "step" not in entry:
        raise fault(path, line, "each entry of 'log_history' must be an object with a 'step'.")
    step = _number(found := entry.pop("step"))
    if step is None or not (0 <= step < LARGEST_STEP and step.is_integer()):
        raise fault(path, line, f"the step {found!r:.40} must be a whole number from 0.")
    return step


def _number(value: Any) -> float | None:
    if type(value) is float:
        return value
    try:
        return float(value) if isinstance(value, str) else None  # strict JSON has "NaN"
    except ValueError:
        return None
