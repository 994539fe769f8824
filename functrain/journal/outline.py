"""A small file with a run's latest start and best scores, so that a look at it needs no journal."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from functrain import files
from functrain.core.serialize import to_plain
from functrain.core.state import TrainState
from functrain.journal.format import LONGEST_LINE, parse_object
from functrain.journal.reader import Backwards

FILE_NAME = ".outline.json"


def this_machine() -> str:
    """A digest, since people share their run folders."""
    return xxhash.xxh32_hexdigest(platform.node().encode())


def write_outline(folder: Path, details: Mapping[str, Any], state: TrainState) -> None:
    """`details` are those of the journal's start note."""
    path, content = folder / FILE_NAME, {**details, "state": to_plain(state)}
    if not folder.is_dir():
        return  # it was moved, which the next save will say
    with suppress(OSError):  # a reader then goes to the journal
        try:
            with files.replacing(path, durable=False) as file:
                file.write(json.dumps(content).encode())
        except OSError:
            path.unlink()


def read_outline(folder: Path) -> dict[str, Any]:
    """Or else the last start note, which has the same fields but may be far back."""
    with suppress(OSError, ValueError), (folder / FILE_NAME).open("rb") as file:
        if len(data := files.read_up_to(file, LONGEST_LINE)) < LONGEST_LINE:
            return parse_object(data)
    return next(Backwards.in_folder(folder).notes("start"), {})
