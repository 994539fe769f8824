"""Reads the file in which W&B keeps a run until `wandb sync`. W&B has no public way to read it.

The file is a LevelDB log of protobuf records. `tests/trackers/test_remote.py` reads real ones.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_MAGIC, _BLOCK = b":W&B", 32768
_HEADER = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


def records(path: Path) -> Iterator[Any]:
    """Every record up to the first that is torn."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    with path.open("rb") as file:
        if not file.read(7).startswith(_MAGIC):
            return
        pieces = b""
        while True:
            if (left := -file.tell() % _BLOCK) < _HEADER.size:
                file.read(left)
            if len(header := file.read(_HEADER.size)) < _HEADER.size:
                return
            checksum, length, kind = _HEADER.unpack(header)
            piece = file.read(length)
            if checksum != zlib.crc32(bytes([kind]) + piece):
                return
            pieces += piece
            if kind in (_WHOLE, _LAST):
                yield Record.FromString(pieces)
                pieces = b""


def rows_in(path: Path) -> int:
    return sum(record.HasField("history") for record in records(path))
