"""`read`: finds the record of a run in a file or a folder, and picks its reader."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from functrain.core import checks
from functrain.errors import ConfigError, HistoryError
from functrain.history.readers.journal import JournalRecording
from functrain.history.readers.records import is_json_lines, read_json_lines, read_json_list
from functrain.history.readers.table import read_table
from functrain.history.readers.text import LONGEST_LINE, fault, open_text
from functrain.history.readers.trainer_state import is_log_history, load_json, read_trainer_state
from functrain.history.recording import Recording
from functrain.journal.format import BUILT_IN_EVENTS
from functrain.journal.format import FILE_NAME as JOURNAL
from functrain.storage.base import is_url

_TRAINER_STATE = "trainer_state.json"
_USUAL_NAMES = (JOURNAL, _TRAINER_STATE, "metrics.csv", "results.csv")
_TABLES = (".csv", ".tsv")
_JSON_LINES = (".jsonl", ".ndjson")
# mmengine, detectron2, Ray Tune and DETR. A folder's other JSON and text files are seldom logs.
_JSON_LINES_NAMES = ("scalars.json", "metrics.json", "result.json", "log.txt")
_JOURNAL_LINE = re.compile(
    r'\s*\{\s*("record":\s*"\w+",\s*"format"|"event":\s*"(' + "|".join(BUILT_IN_EVENTS) + ')")'
)
_MOST_FILES = 100_000
_NOT_A_LOG = {
    b"version https://git-lfs": "a Git LFS pointer to the log. Fetch the log with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1": "a Parquet file. Save it as CSV",
}


def read(
    path: str | os.PathLike[str],
    *,
    step_column: str | None = None,
    event_types: Iterable[type] = (),
) -> Recording:
    """Read a run folder, TensorBoard's files, `trainer_state.json`, CSV, TSV or JSON Lines.

    Args:
        path: The log, or a folder that holds it.
        step_column: The column or key that numbers the rows, if it has an unusual name.
        event_types: Your own event classes, without which a journal's such events are left out.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "log.csv").write_text("Epoch;Val Loss\\n1;0,9\\n2;0,5\\n")
    ...     steps, values = read(folder).curve("val_loss")
    >>> list(steps), list(values)
    ([1, 2], [0.9, 0.5])
    """
    if not isinstance(path, str | os.PathLike) or is_url(path):
        raise ConfigError(f"path must be a local file or folder, got {path!r}")
    if step_column is not None:
        checks.text("step_column", step_column)
    given = Path(path).expanduser()
    try:
        files = _search(given) if given.is_dir() else [given]
        if given.exists() and not all(file.is_file() for file in files):
            raise fault(given, None, "this is not a regular file. Save it to one first.")
        return _read_files(given, files, step_column, event_types)
    except OSError as error:
        raise HistoryError(f"cannot read {error.filename or given}: {error.strerror}.") from None


def _read_files(
    given: Path, files: Sequence[Path], step_column: str | None, event_types: Iterable[type]
) -> Recording:
    first = files[0]
    for file in files:
        _refuse_other_formats(file)
    kind = "events" if _is_event_file(first) else _kind_of_text(first)
    if kind == "table":
        return read_table(first, step_column)
    if kind == "lines":
        return read_json_lines(first, step_column)
    content = load_json(first) if kind == "json" else None
    if isinstance(content, list) and (step_column or not is_log_history(content)):
        return read_json_list(first, content, step_column)
    if step_column is not None:
        raise ConfigError(f"a step column applies to tables and JSON Lines, and {first} is neither")
    if kind == "events":
        from functrain.history.readers.event_files import (
            read_event_files,  # protobuf is slow to import
        )

        return read_event_files(given, files)
    if kind == "journal":
        return JournalRecording(first, event_types)
    return read_trainer_state(first, content)


def _refuse_other_formats(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(32)
    for magic, kind in _NOT_A_LOG.items():
        if start.startswith(magic):
            raise fault(path, None, f"this file is {kind}.")


def _is_event_file(path: Path) -> bool:
    # TensorBoard's download button names a CSV after its run.
    return "tfevents" in path.name and path.suffix.lower() not in (*_TABLES, *_JSON_LINES, ".json")


def _kind_of_text(path: Path) -> str:
    with open_text(path) as file:
        start = file.read(LONGEST_LINE + 1)
    if path.name == JOURNAL or _JOURNAL_LINE.match(start):
        return "journal"
    is_one_long_line = len(start) > LONGEST_LINE and "\n" not in start
    if (is_one_long_line and path.suffix.lower() in _JSON_LINES) or is_json_lines(path):
        return "lines"
    is_json = path.suffix.lower() == ".json" or re.match(r'\s*(\[\s*)?\{\s*"', start)
    return "json" if is_json else "table"


def _search(folder: Path) -> list[Path]:
    """The fullest record in `folder`: one file, or all its event files."""
    for name in _USUAL_NAMES:
        if (folder / name).is_file():
            return [folder / name]
    states = {
        int(number): file
        for file in folder.glob(f"checkpoint-*/{_TRAINER_STATE}")
        if (number := file.parent.name.removeprefix("checkpoint-")).isdecimal()
    }
    if states:
        return [states[max(states)]]
    walk = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    files = sorted(islice(walk, _MOST_FILES + 1))
    if len(files) > _MOST_FILES:
        raise fault(
            folder, None, f"this folder has over {_MOST_FILES:,} files. Give the log itself."
        )
    if event_files := [file for file in files if _is_event_file(file)]:
        return event_files
    logs = [file for file in files if file.name in _USUAL_NAMES or file.suffix.lower() in _TABLES]
    logs = logs or [
        file for file in files if file.name in _JSON_LINES_NAMES or file.suffix in _JSON_LINES
    ]
    if len(logs) > 1:
        some = ", ".join(str(file.relative_to(folder)) for file in logs[:5])
        raise fault(folder, None, f"this folder has {len(logs)} logs, such as {some}. Give one.")
    if not logs:
        cause = f"this folder has no {JOURNAL}, {_TRAINER_STATE}, event file, table or JSON Lines."
        raise fault(folder, None, cause)
    return logs
