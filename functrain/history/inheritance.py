"""The logs that a fork starts with: its parent's, as they were at the checkpoint."""

import json
import shutil
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from attrs import evolve

from functrain import files
from functrain.checkpoint.catalog import Catalog
from functrain.checkpoint.manifest import Manifest
from functrain.core.redaction import redact_program, redact_text
from functrain.history.readers.text import numbered_lines
from functrain.journal.format import EVENT, FILE_NAME, LOG, LONGEST_LINE, MEDIA, NOTE, parse_object
from functrain.journal.reader import BadLine, event_lines, read_segments
from functrain.journal.writer import start_line
from functrain.storage.log_mirror import CURVES, Mirror

_MAY_HAVE_SECRETS = f'{NOTE}"start"', f'{NOTE}"end"', f'{EVENT}Failed"'
_ABOUT_THE_PARENT = b"_hparams_/session_start_info", b"run/config", b"run/policy", b"run/summary"
_HPARAMS, _FORMER = b"hparams", b"_former"


def inherit_logs(
    parent: Catalog, origin: Manifest, folder: Path, mark: str, storage: str | None
) -> None:
    """Fill `folder`, whose parent folder is free for scratch. `mark` names the first segment."""
    if (source := parent.storage.root) is None or not parent.has_journal:
        (source := folder.with_name("fetched")).mkdir()
        Mirror(parent.storage).fetch(source)
    bookmarks = origin.bookmarks
    position = bookmarks.get("journal")
    details = {"resumed_from": origin.name, "ranks": origin.ranks, "storage": storage}
    details |= {"config": bookmarks.get("config", {}), "policy": bookmarks.get("policy", [])}
    details = redact_program(details)
    with files.replacing(folder / FILE_NAME) as journal:
        if position and (source / FILE_NAME).is_file():
            for line in _lines_up_to(source / FILE_NAME, position):
                journal.write(line.encode())
                if line.startswith(LOG) and '"file"' in line:
                    _copy_media(line, source, folder)
        journal.write(f"{start_line(mark, position, details, origin.state)}\n".encode())
    if last := bookmarks.get("trackers", {}).get("TensorBoard"):
        for path in source.glob(CURVES):
            number = path.name.split(".")[-2]
            if number.isdecimal() and int(number) <= last["file"]:
                size = last["bytes"] if int(number) == last["file"] else path.stat().st_size
                _copy_curves(path, folder / path.relative_to(source), size)


def _lines_up_to(path: Path, position: Mapping[str, Any]) -> Iterator[str]:
    """None, if the checkpoint came without its journal."""
    count = 0
    with suppress(BadLine):
        for each in read_segments(numbered_lines(path, LONGEST_LINE), path):
            if each.note["segment"] == position["segment"] and position["events"] <= each.events:
                cut = [evolve(each, events=position["events"])]
                lines = event_lines(numbered_lines(path, LONGEST_LINE), cut, path)
                count = max((number for number, _, _ in lines), default=each.line)
    texts = (line for _, line in numbered_lines(path, LONGEST_LINE))
    for line in islice(texts, count):
        yield _without_secrets(line) if line.startswith(_MAY_HAVE_SECRETS) else line
    if count:  # what the last event had logged
        yield from takewhile(lambda line: line.startswith(LOG) and line.endswith("\n"), texts)


def _copy_media(line: str, source: Path, folder: Path) -> None:
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        values = parse_object(line)["values"].values()
        for name in (Path(v["file"]).name for v in values if isinstance(v, dict) and "file" in v):
            with suppress(FileNotFoundError):
                content = (source / MEDIA / name).read_bytes()
                with files.replacing(folder / MEDIA / name) as copy:
                    copy.write(content)


def _without_secrets(line: str) -> str:
    """An older release wrote the program, and an exception's text, as they were."""
    with suppress(AttributeError, KeyError, TypeError, ValueError, RecursionError):
        record = redact_program(parse_object(line))
        if "message" in (stop := record.get("state", {}).get("stopped") or record):
            stop["message"] = redact_text(stop["message"])
        if record != parse_object(line):
            return json.dumps(record, separators=(",", ":")) + "\n"
    return line


def _copy_curves(source: Path, target: Path, size: int) -> None:
    """Every record keeps its length, since the bookmarks of older checkpoints count bytes."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    with source.open("rb") as original, files.replacing(target) as file:
        shutil.copyfileobj(original, file)
        file.truncate(min(size, file.tell()))
        file.seek(0)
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
