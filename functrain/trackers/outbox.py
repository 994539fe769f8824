"""Reads the *outbox* in which a run of format 2 noted all that it handed to a service.

The first line names the remote run. Each other is a row: its number among the run's logs, its index
in what the service was sent or None if it is known to be there, a step, a time and the values.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from functrain.journal.logs import Entry

#: Its rows are followed as a segment of this name, which comes before the journal's.
SEGMENT = "outbox"


def header(path: Path) -> dict[str, Any]:
    """Empty if there is no outbox."""
    found = next(_lines(path), None)
    return found if isinstance(found, dict) else {}


def entries(path: Path, saved: Mapping[str, int]) -> list[Entry]:
    """`saved` has the "step" of the checkpoint that the run went on from, and its "number"."""
    found = []
    for place, (number, _, step, time, values) in enumerate(_rows(path)):
        is_kept = number < saved["number"] or step == saved["step"]
        run_step = min(step, saved["step"]) if is_kept else max(step, saved["step"] + 1)
        values = {name: _decoded(each) for name, each in values.items()}
        found.append(Entry(SEGMENT, place, run_step, step, time, values))
    return found


def rows_there(path: Path, arrived: int) -> int:
    """How many of its rows a service has, whose own count of rows is `arrived`."""
    return sum(index is None or index < arrived for _, index, *_ in _rows(path))


def _rows(path: Path) -> Iterator[list[Any]]:
    return (line for line in _lines(path) if isinstance(line, list))


def _lines(path: Path) -> Iterator[Any]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # torn by a kill or a full disk
                yield json.loads(line)


def _decoded(value: Any) -> Any:
    return base64.b64decode(value["png"]) if isinstance(value, dict) and "png" in value else value
