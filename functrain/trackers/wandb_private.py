"""What W&B has no public way to do: reading its files, and not waiting for its helper process.

A run's file is a LevelDB log of protobuf records. `tests/trackers/` tries all this for real.
"""

import json
import struct
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import suppress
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


def last_value(path: Path, field: str) -> Any:
    """In the file's rows, or None."""
    last = "null"
    for record in records(path):
        for item in record.history.item:
            if (item.key or ".".join(item.nested_key)) == field:
                last = item.value_json
    return json.loads(last)


def uploaded_bytes(run: Any, seconds: float) -> int:
    """Of the run's files. It may be asked while another thread is in `finish`."""
    answer = run._interface.deliver_poll_exit().wait_or(timeout=seconds)
    return int(answer.response.poll_exit_response.pusher_stats.uploaded_bytes)


def _service() -> Any:
    from wandb.sdk import wandb_setup

    return wandb_setup.singleton()._connection


def await_helpers_death(seconds: float) -> bool:
    """Whether it has died. On SIGTERM it first writes what it has."""
    if (helper := getattr(_service(), "_proc", None)) is not None:
        with suppress(subprocess.TimeoutExpired):
            helper._process.wait(seconds)
            return True
    return False


def do_not_wait_at_exit() -> None:
    """Otherwise the process's exit waits until everything is uploaded, which may be never."""
    if (cleanup := getattr(_service(), "_cleanup", None)) is not None:
        cleanup()
