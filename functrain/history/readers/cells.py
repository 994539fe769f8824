"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Iterable, Sequence

_MISSING = frozenset(["", "-", "--", "\N{EM DASH}", "na", "n/a", "#n/a", "<na>", "null", "none"])
# Either a fraction or a number of thousands.
_TWO_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL = re.compile(r"[+-]?\d*([.,])\d+([eE][+-]?\d+)?%?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'\s\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_PRINTED_EXPONENT = re.compile(r".*[eE][+-]\d\d")
_MANTISSA = re.compile(r"-?[1-9]([.,]\d*)?([eE][+-]\d)?")
_DECIMALS = re.compile(r"[.,](\d*)$")


class Unreadable(Exception):
    """A cell is not a number beyond doubt. The argument completes a sentence about it."""


def decimal_mark(rows: Iterable[Sequence[str]], delimiter: str | None) -> str:
    """The mark of the first number that can be read only one way, or the delimiter's custom."""
    commas = False
    for cells in rows:
        for cell in map(str.strip, cells):
            if match := _DECIMAL.fullmatch(cell):
                if not _TWO_WAYS.fullmatch(cell):
                    return match[1]
                commas |= match[1] == ","
    return "," if commas and delimiter == ";" else "."


def read_number(cell: str, mark: str, *, whole: bool = False) -> float | None:
    """The cell's value, or None if it is empty. `mark` settles numbers such as 1,234."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if text.casefold() in _MISSING:
        return None
    exponent = ""
    if text.endswith("%"):
        text, exponent = text[:-1].rstrip(), "e-2"
    if not (_TWO_WAYS.fullmatch(text) and mark in text) and (grouped := _GROUPED.fullmatch(text)):
        if _TWO_WAYS.fullmatch(text) and not whole:
            raise Unreadable(
                f"could be {text.replace(',', '.')} or {text.replace(grouped[1], '')}. "
                "Save the file with one decimal mark and no thousands separators"
            )
        text = text.replace(grouped[1], "")
    try:
        return float(text.replace(",", ".") + exponent)
    except ValueError:
        raise Unreadable("is not a number") from None


def lacks_exponent(cell: str, above: str) -> bool:
    """Whether `cell` is the beginning of a number such as 3.1e-05, below one that is written so."""
    return bool(_MANTISSA.fullmatch(cell) and _PRINTED_EXPONENT.fullmatch(above))


def decimals(cell: str) -> int:
    """How many digits follow the decimal mark."""
    match = _DECIMALS.search(cell.strip()[-64:])
    return len(match[1]) if match else 0
