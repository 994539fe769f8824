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
from functrain.journal.format import EVENT, FILE_NAME, NOTE
from functrain.journal.reader import notes_backwards
from functrain.journal.writer import Journal
from functrain.storage.log_mirror import CURVES, Mirror

_EVENT, _START = EVENT.encode(), f'{NOTE}"start"'.encode()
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
        journal.start(origin.state, position, details)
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
        new.write(line)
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


def _copy_curves(source: Path, target: Path, size: int) -> None:
    """TensorBoard shows the first hyperparameters that a run has, so the parent's are hidden.

    Every record keeps its length, since the bookmarks of older checkpoints count bytes.
    """
    from tensorboard.summary.writer.record_writer import RecordWriter

    target.parent.mkdir(exist_ok=True)
    shutil.copyfile(source, target)
    with target.open("r+b") as file:
        file.truncate(min(size, target.stat().st_size))
        for _ in range(8):  # they are among a file's first records
            start, header = file.tell(), file.read(12)
            if len(header) < 12 or (length := struct.unpack("<Q", header[:8])[0]) > size:
                break
            event = file.read(length + 4)[:-4]
            if b"_hparams_/session_start_info" in event:
                file.seek(start)
                RecordWriter(file).write(event.replace(_HPARAMS, _FORMER))
