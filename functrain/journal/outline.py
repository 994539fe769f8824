"""A small file with a run's latest start and best scores, so that a look at it needs no journal."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from functrain.core.serialize import to_plain
from functrain.core.state import TrainState
from functrain.journal.reader import notes_backwards

FILE_NAME = ".outline.json"


def this_machine() -> str:
    """A digest, since people share their run folders."""
    return xxhash.xxh32_hexdigest(platform.node().encode())


def write_outline(folder: Path, details: Mapping[str, Any], state: TrainState) -> None:
    """`details` are those of the journal's start note."""
    path, content = folder / FILE_NAME, {**details, "state": to_plain(state)}
    with suppress(OSError):  # a reader then goes to the journal
        try:
            path.with_suffix(".partial").write_text(json.dumps(content), encoding="utf-8")
            path.with_suffix(".partial").replace(path)
        except OSError:
            path.unlink()


def read_outline(folder: Path) -> dict[str, Any]:
    """Or else the last start note, which has the same fields but may be far back."""
    with suppress(OSError, TypeError, ValueError, RecursionError):
        return dict(json.loads((folder / FILE_NAME).read_bytes()))
    return next(notes_backwards(folder, "start"), {})
