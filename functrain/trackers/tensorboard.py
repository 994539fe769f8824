"""TensorBoard: one run, with each point once, however often training resumes.

TensorBoard's readers disagree about `purge_step`, so points logged after the checkpoint are cut
from the files on resume. Those of the checkpoint's own step, such as a test score after the end,
may never be logged again. They move to a small file, from which a new value takes them out.

Events are written at once, not queued, so a kill loses none.
"""

import io
import json
import re
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from functrain import files
from functrain.core.state import TrainState
from functrain.errors import ConfigError
from functrain.trackers.protocol import Histogram, RunInfo, Tracker
from functrain.trackers.values import flat_config, png

# Readers take files in the order of their names, so these are numbered rather than dated.
_FILE = "events.out.tfevents.{:06d}.functrain"
_OUR_FILE = re.compile(r"(?:events\.out\.tfevents|undone)\.(\d+)\.functrain")
_VERSION = "brain.Event:2"
_SAID_BY_EACH_START = re.compile(r"run/(config|policy|summary)|_hparams_/.*")


class TensorBoard(Tracker):
    """Writes to `tensorboard/` in the run's folder."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._number = self._highest_step = 0
        self._late: dict[tuple[str, int], list[bytes]] = {}

    def start(self, run: RunInfo) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        folder = run.folder / "tensorboard"
        files.make_folder(folder)
        mark = run.bookmark or run.parent_bookmark  # a fork has a copy of its parent's files
        last = {"file": 0, "bytes": 0, "step": 0} if run.resumed_from is None else mark
        numbered = _numbered(folder)
        self._number = max([last["file"] if last else 0, *numbered.values()]) + 1
        self._late = _late(numbered, last, run.state.step) if last and run.resumed_from else {}
        if self._late:  # first, so that a kill cannot lose them
            self._late_path, self._number = folder / _FILE.format(self._number), self._number + 1
            self._write_late()
        if last:
            _rewind(numbered, last)
        self._file = (folder / _FILE.format(self._number)).open("xb", buffering=0)
        files.sync_folder(folder)
        self._write(0, file_version=_VERSION)
        # A server that is running has read the cut points already. This tells it to drop them.
        # It drops every curve from that step on, and some may be drawn over samples or tokens.
        kept = last.get("step") if last else None
        self._highest_step = max(run.state.step, _highest_step(folder) if kept is None else kept)
        first_new_step = 0 if run.resumed_from is None else self._highest_step + 1
        self._write(first_new_step, session_log=SessionLog(status=SessionLog.START))
        self._describe(run)

    def _write_late(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        version = Event(wall_time=time.time(), file_version=_VERSION).SerializeToString()
        events = (event for each in self._late.values() for event in each)
        # Readers would take a partial file with "tfevents" in its name for one more.
        with files.replacing(draft := self._late_path.with_name("late")) as file:
            file.writelines(map(_record, (version, *events)))
        draft.replace(self._late_path)
        files.sync_folder(draft.parent)

    def _describe(self, run: RunInfo) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        if run.policies:
            self.log({"run/policy": "\n".join(run.policies)}, run.state.step)
        if hyperparameters := flat_config(run.config):
            text = json.dumps(run.config, indent=2, ensure_ascii=False)
            self.log({"run/config": text}, run.state.step)
            self._write(run.state.step, summary=hparams_pb(hyperparameters).SerializeToString())

    def log(self, values: Mapping[str, Any], step: int) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary(value=[_entry(tag, value) for tag, value in values.items()])
        self._write(step, summary=summary.SerializeToString())
        self._highest_step = max(self._highest_step, int(step))
        if self._late and [tag for tag in values if self._late.pop((tag, step), None)]:
            self._write_late()

    def _write(self, step: int, *, summary: bytes | None = None, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        if self._file is None:
            raise ConfigError("this TensorBoard tracker is not open: start(run) comes first")
        event = Event(wall_time=time.time(), step=step, **content)
        if summary is not None:
            event.summary.MergeFromString(summary)
        record, start = _record(event.SerializeToString()), self._file.tell()
        try:
            if self._file.write(record) != len(record):
                raise OSError(f"no room for a whole event in {self._file.name}")
        except OSError:
            # Readers stop at a torn record, so every later one would be lost with it.
            self._file.truncate(self._file.seek(start))
            raise

    def flush(self) -> Any:
        if self._file is None:
            return None
        files.sync_file(self._file)
        return {"file": self._number, "bytes": self._file.tell(), "step": self._highest_step}

    def close(self, state: TrainState, summary: str) -> None:
        if self._file is not None:
            try:
                if summary:
                    self.log({"run/summary": summary}, state.step)
            finally:
                self._file.close()
                self._file = None


def _record(event: bytes) -> bytes:
    from tensorboard.summary.writer.record_writer import RecordWriter

    record = io.BytesIO()
    RecordWriter(record).write(event)
    return record.getvalue()


def _events(path: Path, offset: int) -> Iterator[bytes]:
    """Up to the first that is torn."""
    with path.open("rb") as file:
        size, _ = path.stat().st_size, file.seek(offset)
        while len(head := file.read(12)) == 12 and (length := int.from_bytes(head[:8], "little")):
            rest = file.read(min(length, size) + 4)
            if _record(rest[:-4]) != head + rest:
                return
            yield rest[:-4]


def _numbered(folder: Path) -> dict[Path, int]:
    matches = filter(None, map(_OUR_FILE.fullmatch, sorted(files.names_in(folder))))
    return {folder / match[0]: int(match[1]) for match in matches}


def _late(
    numbered: Mapping[Path, int], last: Mapping[str, int], step: int
) -> dict[tuple[str, int], list[bytes]]:
    """The events of `step` after the bookmark `last`, by tag. The latest file with a tag counts."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary

    late: dict[tuple[str, int], list[bytes]] = {}
    for path, number in numbered.items():
        if number < last["file"] or path.name != _FILE.format(number):
            continue
        found: dict[tuple[str, int], list[bytes]] = {}
        offset = last["bytes"] if number == last["file"] else 0
        for event in map(Event.FromString, _events(path, offset)):
            for value in event.summary.value if event.step == step else ():
                if not _SAID_BY_EACH_START.fullmatch(value.tag):
                    alone = Event(
                        wall_time=event.wall_time, step=step, summary=Summary(value=[value])
                    )
                    found.setdefault((value.tag, step), []).append(alone.SerializeToString())
        late |= found
    return late


def _rewind(numbered: Mapping[Path, int], last: Mapping[str, int]) -> None:
    """Undo what was logged after the bookmark `last`."""
    for path, number in numbered.items():
        if number > last["file"]:
            path.rename(path.with_name(f"undone.{number:06d}.functrain"))
        elif number == last["file"] and path.stat().st_size > last["bytes"]:
            with path.open("r+b") as file:
                file.truncate(last["bytes"])
                files.sync_file(file)


def _highest_step(folder: Path) -> int:
    """For a bookmark of format 1, which does not have it."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    loaders = (LegacyEventFileLoader(str(path)) for path in folder.glob("*tfevents.*.functrain"))
    steps = (event.step for each in loaders for event in each.Load() if event.HasField("summary"))
    return max(steps, default=0)


def _entry(tag: str, value: Any) -> dict[str, Any]:
    """The fields of one `Summary.Value`."""
    if isinstance(value, int | float):
        return {"tag": tag, "simple_value": value}
    if isinstance(value, str):
        # Indented, it is a code block, so Markdown, HTML and image links stay text.
        code = "\n".join(f"    {line}" for line in value.splitlines()).encode(errors="replace")
        tensor = {"dtype": "DT_STRING", "string_val": [code], "tensor_shape": {}}
        return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    if isinstance(value, Histogram):
        return {"tag": tag, "histo": _histogram(value)}
    encoded = png(value)
    width, height = struct.unpack(">II", encoded[16:24])
    image = {"width": width, "height": height, "colorspace": 4, "encoded_image_string": encoded}
    return {"tag": tag, "image": image}


def _histogram(histogram: Histogram) -> dict[str, Any]:
    count = sum(histogram.counts)
    buckets = histogram.counts if histogram.high > histogram.low else (count,)
    width = (histogram.high - histogram.low) / len(buckets)
    return {
        "min": histogram.low,
        "max": histogram.high,
        "num": count,
        "sum": histogram.mean * count,
        "sum_squares": (histogram.std * histogram.std + histogram.mean * histogram.mean) * count,
        "bucket_limit": [histogram.low + width * (index + 1) for index in range(len(buckets))],
        "bucket": buckets,
    }
