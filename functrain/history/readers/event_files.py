"""Reads the scalars in TensorBoard event files.

TensorBoard's own reader takes a damaged record for the end of the file, and says nothing.
"""

import os
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, types_pb2

from functrain.errors import HistoryError
from functrain.history.readers.series import (
    AFTER_TRAINING,
    LARGEST_STEP,
    ForeignLog,
    Series,
    completed_epochs,
    drop_late_validation,
)
from functrain.history.readers.text import LONGEST_LINE, fault
from functrain.history.readers.trainer_state import BEFORE_TRAINING

_HEADER = struct.Struct("<QI")
# A record may have numbers beside a picture, as all that one call logs.
_LARGEST_RECORD = 1 << 24
_TENSORS = {
    types_pb2.DT_FLOAT: ("<f", "float_val"),
    types_pb2.DT_DOUBLE: ("<d", "double_val"),
    types_pb2.DT_INT32: ("<i", "int_val"),
    types_pb2.DT_INT64: ("<q", "int64_val"),
}


def _checksum(data: bytes) -> int:
    """Masked CRC-32C. TensorBoard's function for it is a Python loop, and needs NumPy."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _events(path: Path, notes: dict[str, None]) -> Iterator[Any]:
    with path.open("rb") as file:
        size, at = os.fstat(file.fileno()).st_size, 0
        while at + _HEADER.size <= size:
            header = file.read(_HEADER.size)
            length, checksum = _HEADER.unpack(header)
            if checksum != _checksum(header[:8]):
                if not (header + file.read(LONGEST_LINE)).strip(b"\0") and file.tell() >= size:
                    break  # a crash can leave zeros where the last records should be
                raise _damaged(path, at)
            if (end := at + _HEADER.size + length + 4) > size:
                break
            if length > _LARGEST_RECORD:  # a video or a graph
                notes[f"Records of over {_LARGEST_RECORD >> 20} MiB are left out."] = None
                file.seek(end)
            else:
                data, checksum = file.read(length), int.from_bytes(file.read(4), "little")
                try:
                    event = event_pb2.Event.FromString(data)
                except DecodeError:
                    raise _damaged(path, at) from None
                # A damaged image or histogram is no reason to refuse the scalars.
                if checksum != _checksum(data) and (length < 512 or _has_scalar(event)):
                    raise _damaged(path, at)
                yield event
            at = end
    if at < size:
        notes[f"The last record of {path.name} is cut short, and is left out."] = None


def _damaged(path: Path, at: int) -> HistoryError:
    return fault(path, None, f"the record at byte {at} is damaged, or this is not an event file.")


def _has_scalar(event: Any) -> bool:
    return any(_scalar(value) is not None for value in event.summary.value)


def _scalar(value: Any) -> float | None:
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return float(value.simple_value)
    tensor = value.tensor
    if kind != "tensor" or tensor.dtype not in _TENSORS or tensor.tensor_shape.dim:
        return None
    if value.metadata.plugin_data.plugin_name not in ("", "scalars"):
        return None
    layout, field = _TENSORS[tensor.dtype]
    if len(tensor.tensor_content) == struct.calcsize(layout):
        return float(struct.unpack(layout, tensor.tensor_content)[0])
    return next(map(float, getattr(tensor, field)), None)


def _read_run(files: Sequence[Path], notes: dict[str, None]) -> dict[str, Series]:
    """The curves of one folder, whose files follow each other in time."""
    series: defaultdict[str, Series] = defaultdict(Series)
    ended_at = None  # the step of transformers' closing summary
    for path in sorted(files, key=lambda path: (_started(path), path.name)):
        for event in _events(path, notes):
            step = event.step
            if not 0 <= step < LARGEST_STEP:
                notes["Records with a step outside 0 to 2**53 are left out."] = None
                continue
            if event.session_log.status == event_pb2.SessionLog.START:  # the writer's purge_step
                for each in series.values():
                    each.rewind(step)
            for value in event.summary.value:
                if (number := _scalar(value)) is None:
                    continue
                tag = value.tag
                if tag == "train/train_runtime":
                    ended_at = step
                elif step == ended_at and tag.startswith("eval/"):
                    notes[AFTER_TRAINING] = None
                else:
                    series[tag].put(step, number)
                    ended_at = ended_at if step == ended_at else None
    if "train/epoch" in series and "eval/runtime" in series:  # transformers wrote this
        for tag, each in series.items():
            if tag.startswith("eval/") and each.steps and each.steps[0] == 0:
                del each.steps[0], each.values[0]
                notes[BEFORE_TRAINING] = None
    return series


def _started(path: Path) -> float:
    """File names count whole seconds, which is too coarse for a quick restart."""
    return next((float(event.wall_time) for event in _events(path, {})), 0.0)


def read_event_files(path: Path, files: Sequence[Path]) -> ForeignLog:
    """With files in several folders, a tag's name begins with its folder, as in `train/loss`."""
    runs = defaultdict(list)
    for file in files:
        runs[file.parent].append(file)
    root = Path(os.path.commonpath(list(runs)))
    notes: dict[str, None] = {}
    columns: dict[str, Series | HistoryError] = {}
    epochs, is_progress = Series(), False
    for folder, run in sorted(runs.items()):
        prefix = "" if folder == root else folder.relative_to(root).as_posix() + "/"
        for tag, series in _read_run(run, notes).items():
            name = prefix + tag
            if name in ("epoch", "train/epoch"):
                epochs, is_progress = series, name == "train/epoch"
            elif name in columns:
                columns[name] = fault(path, None, f"two folders have {name!r}. Give one of them.")
            else:
                columns[name] = series
    if not is_progress and drop_late_validation(columns, epochs):
        notes[AFTER_TRAINING] = None
    return ForeignLog(path, columns, completed_epochs(epochs, is_progress=is_progress), list(notes))
