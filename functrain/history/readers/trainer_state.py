"""Reads the `log_history` of transformers' `trainer_state.json`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from functrain.errors import HistoryError
from functrain.history.readers.series import (
    AFTER_TRAINING,
    LARGEST_STEP,
    ForeignLog,
    Series,
    completed_epochs,
)
from functrain.history.readers.text import LONGEST_LINE, fault, open_text

LARGEST_FILE = 1 << 31  # it is parsed whole, in several times its size

BEFORE_TRAINING = "The evaluation before training is left out, as transformers does not rank it."


def load_json(path: Path) -> Any:
    if path.stat().st_size > LARGEST_FILE:
        raise fault(path, None, f"this file is larger than {LARGEST_FILE >> 30} GiB.")
    try:
        with open_text(path) as file:
            _check_start(file.read(LONGEST_LINE))
            file.seek(0)
            return json.load(file, parse_int=float)
    except MemoryError:
        raise fault(path, None, "this JSON is too large for this machine's memory.") from None
    except RecursionError:
        raise fault(path, None, "this JSON nests too deeply.") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            cause = "this file is empty."
        elif error.pos == len(error.doc) or error.msg.startswith("Unterminated"):
            cause = "the JSON ends early, so the file is cut short."
        else:
            cause = f"this is not valid JSON: {error.msg}."
        raise fault(path, error.lineno, cause) from None


def _check_start(start: str) -> None:
    """Raise for a fault that shows early, before the whole of a large file is in memory."""
    if len(start) == LONGEST_LINE:
        try:
            json.loads(start, parse_int=float)
        except json.JSONDecodeError as error:
            is_at_the_cut = error.pos > len(start) - 16 or error.msg.startswith("Unterminated")
            if not is_at_the_cut:
                raise


def is_log_history(content: list[Any]) -> bool:
    """It may stand alone. It has a "step" in each entry, and never mmengine's "iter"."""
    return all(isinstance(each, dict) and "step" in each and "iter" not in each for each in content)


def _entries(path: Path, state: Any) -> list[Any]:
    if isinstance(state, list):
        return state
    if not isinstance(state, dict) or "log_history" not in state:
        raise fault(path, None, "this JSON has no 'log_history', so it is not a trainer's state.")
    if not isinstance(entries := state["log_history"], list):
        raise fault(path, None, "'log_history' must be one list.")
    return entries


def read_trainer_state(path: Path, state: Any) -> ForeignLog:
    series: defaultdict[str, Series] = defaultdict(Series)
    errors: dict[str, HistoryError] = {}
    notes: dict[str, None] = {}
    ended_at = None
    for index, entry in enumerate(_entries(path, state)):
        step = _pop_step(path, index, entry)
        is_evaluation = any(name.startswith("eval_") for name in entry)
        if "train_runtime" in entry:  # the closing summary, whose numbers are totals
            ended_at = step
        elif is_evaluation and step == ended_at:
            notes[AFTER_TRAINING] = None
        elif is_evaluation and step == 0:
            notes[BEFORE_TRAINING] = None
        else:
            for name, value in entry.items():
                if (number := json_number(value)) is not None:
                    series[name].put(step, number)
                elif value is not None and name not in errors:
                    cause = f"{name!r} is {value!r:.40}, which is not a number."
                    errors[name] = _entry_fault(path, index, cause)
    epochs = completed_epochs(series.pop("epoch", Series()), is_progress=True)
    return ForeignLog(path, {**series, **errors}, epochs, list(notes))


def _pop_step(path: Path, index: int, entry: Any) -> float:
    if not isinstance(entry, dict) or "step" not in entry:
        raise _entry_fault(path, index, "each entry must be an object with a 'step'.")
    step = json_number(found := entry.pop("step"))
    if step is None or not (0 <= step < LARGEST_STEP and step.is_integer()):
        raise _entry_fault(path, index, f"the step {found!r:.40} must be a whole number from 0.")
    return step


def _entry_fault(path: Path, index: int, cause: str) -> HistoryError:
    return HistoryError(f"{path}, log_history[{index}]: {cause}")


def json_number(value: Any) -> float | None:
    if type(value) is float:
        return value
    try:
        return float(value) if isinstance(value, str) else None  # strict JSON has "NaN"
    except ValueError:
        return None
