"""Text files in whatever encoding they were saved, and the limits on what is read."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from functrain.errors import HistoryError

LONGEST_LINE = 1 << 20
MOST_COLUMNS = 10_000


def _as_windows_1252(error: Any) -> tuple[str, int]:
    """Spreadsheets write this code page. A stray byte is never taken for part of a number."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("functrain", _as_windows_1252)


def fault(path: Path, line: int | None, cause: str, place: str = "line") -> HistoryError:
    return HistoryError(f"{path}{'' if line is None else f', {place} {line}'}: {cause}")


def open_text(path: Path) -> TextIO:
    """Open `path` with its own encoding and with every kind of line end read as a newline."""
    with path.open("rb") as file:
        start = file.read(4)
    # Detectors go by what looks like language, and take some tables of numbers for Chinese.
    return path.open(encoding=json.detect_encoding(start), errors="functrain")


def numbered_lines(path: Path, longest: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    """Each line with its number and its newline, which only the last line can lack."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
            if len(line) > longest and line[-1] != "\n":
                raise fault(path, number, f"this line is longer than {longest:,} characters.")
            yield number, line


def plain_name(name: str) -> str:
    """A name without what varies as people type it: case, padding and word separators."""
    return "_".join(name.casefold().replace("_", " ").replace("-", " ").split())
