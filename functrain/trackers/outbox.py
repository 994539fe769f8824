"""A file of the logs that were handed to a service, so that a kill neither loses nor repeats any.

A service's client sends late, so a kill loses logs from before the checkpoint. And a service takes
nothing back, so it keeps logs from after it. A resume learns from this file which those are.

The first line is a header that names the remote run. Each other line is a `Row`.
"""

import base64
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from attrs import asdict, astuple, frozen

from functrain.trackers.protocol import Histogram


@frozen
class Row:
    """One call of `log`. `values` are floats, strings, histograms, and bytes for pictures.

    `number` counts the run's logs, and goes back with a resume. `index` is the row's place in what
    the service has been sent, or None once it is known to be there.
    """

    number: int
    index: int | None
    step: int
    time: float
    values: Mapping[str, Any]

    def is_among_first(self, arrived: float) -> bool:
        return self.index is None or self.index < arrived


class Outbox:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: IO[bytes] | None = None

    def header(self) -> dict[str, Any]:
        """Empty if there is no outbox."""
        found = next(self._lines(), None)
        return found if isinstance(found, dict) else {}

    def rows(self) -> Iterator[Row]:
        for line in self._lines():
            if isinstance(line, list):
                number, index, step, time, values = line
                yield Row(number, index, step, time, {n: _decoded(v) for n, v in values.items()})

    def _lines(self) -> Iterator[Any]:
        if self.path.exists():
            with self.path.open("rb") as file:
                for line in file:
                    try:
                        yield json.loads(line)
                    except ValueError:
                        continue  # torn by a kill or a full disk

    def replace(self, header: Mapping[str, Any], rows: Iterable[Row]) -> None:
        """Begin again with these rows, all at once."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        with draft.open("wb") as file:
            file.write(json.dumps(header).encode() + b"\n")
            file.writelines(map(_line, rows))
            file.flush()
            os.fsync(file.fileno())
        self.close()
        draft.replace(self.path)
        self._file = self.path.open("ab", buffering=0)

    def add(self, row: Row) -> None:
        if self._file is not None:
            self._file.write(_line(row))

    def sync(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def is_same(left: Any, right: Any) -> bool:
    both_nan = all(isinstance(each, float) and math.isnan(each) for each in (left, right))
    return both_nan or bool(left == right)


def _line(row: Row) -> bytes:
    return json.dumps(astuple(row, recurse=False), default=_encoded).encode() + b"\n"


def _encoded(value: Histogram | bytes) -> dict[str, Any]:
    return {"png": base64.b64encode(value).decode()} if isinstance(value, bytes) else asdict(value)


def _decoded(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "png" in value:
        return base64.b64decode(value["png"])
    return Histogram(**{**value, "counts": tuple(value["counts"])})
