"""The logs that a fork starts with: its parent's, as they were at the checkpoint."""

import json
import shutil
import struct
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import Manifest
from functrain.core.redaction import redact_program, redact_text
from functrain.journal.format import EVENT, FILE_NAME, NOTE
from functrain.journal.reader import notes_backwards
from functrain.journal.writer import Journal
from functrain.storage.log_mirror import CURVES, Mirror

_EVENT, _START = EVENT.encode(), f'{NOTE}"start"'.encode()
_MAY_HAVE_SECRETS = _START, f'{NOTE}"end"'.encode(), _EVENT + b'Failed"'
_ABOUT_THE_PARENT = b"_hparams_/session_start_info", b"run/config", b"run/policy", b"run/summary"
_HPARAMS, _FORMER = b"hparams", b"_former"


def inherit_logs(
    parent: Catalog, origin: Manifest, folder: Path, mark: str, storage: str | None
) -> None:
    """Fill `folder`, whose parent folder is free for scratch. `mark` names the first segment."""
    is_here = parent.storage.renames_folders and parent.storage.local_path(FILE_NAME).is_file()
    source = parent.storage.local_path("") if is_here else folder.with_name("fetched")
    if not is_here:
        source.mkdir()
        Mirror(parent.storage, source).fetch()
    bookmarks = origin.bookmarks
    position = bookmarks.get("journal")
    if position and (source / FILE_NAME).is_file():
        with (source / FILE_NAME).open("rb") as old, (folder / FILE_NAME).open("wb") as new:
            if not _copy_journal(old, new, position):
                new.truncate(0)  # the checkpoint came without its journal
    # Format 1 has these in the journal only.
    then = bookmarks if "config" in bookmarks else next(notes_backwards(folder, "start"), {})
    details = {"resumed_from": origin.name, "ranks": origin.ranks, "storage": storage}
    details |= {"config": then.get("config", {}), "policy": then.get("policy", [])}
    with closing(Journal(folder, mark)) as journal:
        journal.start(origin.state, position, redact_program(details))
        journal.flush(durable=True)
    if last := bookmarks.get("trackers", {}).get("TensorBoard"):
        for path in source.glob(CURVES):
            number = path.name.split(".")[-2]
            if number.isdecimal() and int(number) <= last["file"]:
                size = last["bytes"] if int(number) == last["file"] else path.stat().st_size
                _copy_curves(path, folder / path.relative_to(source), size)


def _copy_journal(old: IO[bytes], new: IO[bytes], position: Mapping[str, Any]) -> bool:
    left = None
    for line in old:
        new.write(_without_secrets(line) if line.startswith(_MAY_HAVE_SECRETS) else line)
        if line.startswith(_START):
            if left is not None:
                break
            with suppress(KeyError, ValueError, RecursionError):
                if json.loads(line)["segment"] == position["segment"]:
                    left = position["events"]
        elif left and line.startswith(_EVENT):
            left -= 1
        if left == 0:
            return True
    return False


def _without_secrets(line: bytes) -> bytes:
    """An older release wrote the program, and an exception's text, as they were."""
    with suppress(AttributeError, KeyError, TypeError, ValueError, RecursionError):
        record = redact_program(json.loads(line))
        if "message" in (stop := record.get("state", {}).get("stopped") or record):
            stop["message"] = redact_text(stop["message"])
        if record != json.loads(line):
            return json.dumps(record, separators=(",", ":")).encode() + b"\n"
    return line


def _copy_curves(source: Path, target: Path, size: int) -> None:
    """Every record keeps its length, since the bookmarks of older checkpoints count bytes."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, target)
    with target.open("r+b") as file:
        file.truncate(min(size, target.stat().st_size))
        while len(header := file.read(12)) == 12:
            start, length = file.tell() - 12, struct.unpack("<Q", header[:8])[0]
            if length > size:
                break
            event = file.read(length + 4)[:-4]
            if any(tag in event for tag in _ABOUT_THE_PARENT):
                file.seek(start)
                RecordWriter(file).write(_blanked(event))


def _blanked(event: bytes) -> bytes:
    """TensorBoard would show the parent's hyperparameters, and its texts may have secrets."""
    from tensorboard.compat.proto.event_pb2 import Event

    for value in Event.FromString(event).summary.value:
        texts = [*value.tensor.string_val, value.metadata.plugin_data.content]
        for text in filter(None, texts) if value.tag.encode() in _ABOUT_THE_PARENT else ():
            clear = text.decode(errors="replace")
            if _HPARAMS in value.tag.encode() or redact_text(clear) != clear:
                event = event.replace(text, b" " * len(text))
    return event.replace(_HPARAMS, _FORMER) if _ABOUT_THE_PARENT[0] in event else event
