"""Text files in whatever encoding they were saved, and the limits on what is read."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from functrain.errors import HistoryError

LONGEST_LINE = 1 << 20
DEEPEST_NESTING = 64

_MARKS = (  # UTF-32 comes first, since its mark begins with that of UTF-16
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive, such as a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PAR1": "a Parquet file. Save it as CSV",
}
# The closing quote is optional, so that an unclosed string is passed once and not once per quote.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[][{}]')


def fault(path: Path, line: int | None, cause: str) -> HistoryError:
    return HistoryError(f"{path}{'' if line is None else f', line {line}'}: {cause}")


def open_text(path: Path) -> TextIO:
    """Open `path` with its own encoding and with every kind of line end read as a newline."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise fault(path, None, f"this file is {kind}.")
    # A byte that does not decode becomes U+FFFD, which is never taken for part of a number.
    return path.open(encoding=_encoding(start), errors="replace")


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    sample = start[:64].rstrip(b"\0")
    if sample.count(0) > len(sample) // 4:
        return "utf-16-be" if sample[::2].count(0) > sample[1::2].count(0) else "utf-16-le"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def numbered_lines(path: Path, longest: int = LONGEST_LINE) -> Iterator[tuple[int, str]]:
    """Each line with its number and its newline, which only the last line can lack."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
            if len(line) > longest and line[-1] != "\n":
                raise fault(path, number, f"this line is longer than {longest:,} characters.")
            yield number, line


def nests_too_deep(text: str) -> bool:
    """Whether JSON text nests beyond the limit."""
    if text.count("{") + text.count("[") <= DEEPEST_NESTING:
        return False
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        first = text[token.start()]
        depth += (first in "[{") - (first in "]}")
        if depth > DEEPEST_NESTING:
            return True
    return False


def plain_name(name: str) -> str:
    """A name without what varies as people type it: case, padding and word separators."""
    return "_".join(name.casefold().replace("_", " ").replace("-", " ").split())
