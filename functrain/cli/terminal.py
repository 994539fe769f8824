"""Output. Names and messages come from files, so their control characters are escaped."""

import sys
from collections.abc import Sequence
from typing import TextIO

from functrain.core import printing


def printable(text: str) -> str:
    """As trackers print it, but on one line, so that a name cannot add a row."""
    return printing.printable(text).replace("\n", r"\n")


def _write(stream: TextIO, line: str) -> None:
    encoding = stream.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def say(line: str = "") -> None:
    _write(sys.stdout, line)


def complain(line: str) -> None:
    _write(sys.stderr, line)


def table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())
