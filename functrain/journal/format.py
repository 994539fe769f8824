"""The journal's format: every event of a run, one JSON object a line, only ever appended to.

A line is an event, `{"event": name, ...its fields}`, or a *note*, `{"record": kind, ...}`:

    start     opens a *segment*, once for each start of the runner. It has the state.
    mark      a checkpoint is being saved, with this `position`. Since format 2.
    saved     that checkpoint was committed.
    restored  tensors were loaded, by a rollback or for the best weights.
    removed   `remove_checkpoints` is about to act, on the `checkpoints` named since format 2.
    accepted  changes of the program, or set-ups, that would otherwise have been refused.
    time      where the time has gone, as in each start and end, at the Unix time `at`.
    log       `values` were logged at `step`, while the run was at `run_step`. It has a `number`
              within its `segment`. A text or a picture is the name of a file in `MEDIA`.
    feed      the place of a feed's first batch in this start, and of each that does not follow
              evenly from that. It has the feed's `number`, marks of its `order` and `content`,
              and a `sketch` of that first batch.
    end       the runner closed. It has the final state.

Format 3 added accepted, time, log and feed, and the events Diverged and BatchesSkipped.

A position is a segment and a count of its events. A segment that resumes from a checkpoint has
that position as its `parent`. The run's true history is therefore the last segment, preceded by
that many events of its parent, and so on back. Events past that point were undone by a crash, and
stay in the file for people to read.
"""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from functrain.core import checks, events
from functrain.core.events import Event, Measured, StepEnded
from functrain.core.serialize import DEEPEST, encode, nests_too_deeply
from functrain.core.values import freeze, record_fields
from functrain.errors import StateError

FORMAT = 3
FILE_NAME = "journal.jsonl"
#: The folders beside it: for what is logged as files, and for how far each service has read.
MEDIA, BOOKMARKS = "media", "trackers"

# A start line holds a whole state, with all its tables.
LONGEST_LINE = 1 << 24

_POSITION = {"segment": str, "events": int}
# What readers rely on in each kind of note.
_NOTE_FIELDS: Mapping[str, Mapping[str, Any]] = {
    "start": {"format": int, "segment": str, "parent": dict | None},
    "mark": {"position": dict},
    "saved": {"checkpoint": str, "kind": str},
    "restored": {},
    "removed": {},
    "log": {"segment": str, "number": int, "run_step": int, "step": int, "values": dict},
    "end": {"finished": bool, "state": dict},
}

# How lines begin, for readers that need not parse them all.
NOTE = '{"record":'
LOG = NOTE + '"log"'
EVENT = '{"event":"'
STEP = EVENT + 'StepEnded"'
MEASURED = EVENT + 'Measured"'
PLAIN_STEP = re.compile(re.escape(STEP) + r',"seconds":([0-9]{1,9}\.[0-9]+(?:e-[0-9]+)?)}\n')

BUILT_IN_EVENTS: Mapping[str, type] = {
    kind.__name__: kind
    for kind in (
        events.RunStarted,
        events.StepEnded,
        events.Measured,
        events.Evaluated,
        events.TrialEvaluated,
        events.EpochEnded,
        events.Interrupted,
        events.Diverged,
        events.BatchesSkipped,
        events.Failed,
        events.RunEnded,
        events.CheckpointsRemoved,
        events.StageEnded,
        events.StageStarted,
        events.Told,
        events.Forked,
    )
}

BUILT_IN_LINES = tuple(f'{EVENT}{name}"' for name in BUILT_IN_EVENTS)

_OPTIONAL = ("name", "rates", "lacks")
_to_line = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_quoted = json.encoder.encode_basestring_ascii


def note_line(record: str, fields: Mapping[str, Any]) -> str:
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return _checked({"record": record, "format": FORMAT, "time": time, **fields})


def log_line(fields: Mapping[str, Any]) -> str:
    try:
        line = _to_line({"record": "log", **fields})
    except ValueError:  # which is rare, and tagging costs more than all the rest
        line = _to_line({"record": "log", **encode(fields)})
    return line if len(line) < LONGEST_LINE else _checked(encode(fields))


def _checked(content: Mapping[str, Any]) -> str:
    """A line that every reader will accept."""
    if nests_too_deeply(content) or len(line := _to_line(content)) >= LONGEST_LINE:
        raise StateError(
            f"a line of the journal would be over {LONGEST_LINE >> 20} MiB, or nest deeper than "
            f"{DEEPEST} levels. Keep bulky values out of slots, metrics and config."
        )
    return line


def event_name(event: Event) -> str:
    kind = type(event)
    return kind.__name__ if BUILT_IN_EVENTS.get(kind.__name__) is kind else events.class_name(kind)


def event_line(event: Any) -> str:
    kind = type(event)
    if kind is StepEnded:
        if not event.counts:
            return f'{STEP},"seconds":{event.seconds!r}}}'
        counts = ",".join([f"{_quoted(name)}:{value}" for name, value in event.counts.items()])
        return f'{STEP},"seconds":{event.seconds!r},"counts":{{{counts}}}}}'
    if kind is Measured and type(event.lr) is float and type(event.step) is int and not event.rates:
        # Half of all lines. By hand it takes a quarter of the time, if no value needs tagging.
        pairs = ",".join([f"{_quoted(name)}:{value!r}" for name, value in event.metrics.items()])
        if math.isfinite(sum(event.metrics.values(), event.lr)):
            return f'{MEASURED},"step":{event.step},"metrics":{{{pairs}}},"lr":{event.lr!r}}}'
    name, names = event_name(event), record_fields(kind)
    if name in BUILT_IN_EVENTS:
        used = {k: each for k, each in encode(event).items() if each or k not in _OPTIONAL}
        return _checked({"event": name, **used})
    if names is not None:
        with suppress(StateError, RecursionError):
            fields = freeze({key: getattr(event, each) for key, each in names.items()}, name)
            return _checked({"event": name, "fields": encode(fields)})
    return _to_line({"event": name, "repr": f"{event!r:.1000}"})


def parse_object(line: str | bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line)
        if len(line) > 2 * DEEPEST and nests_too_deeply(fields):
            raise RecursionError
    except RecursionError:
        raise ValueError(f"this line nests too deeply: the limit is {DEEPEST} levels.") from None
    except ValueError as error:
        raise ValueError(f"this is not valid JSON: {error!s:.80}.") from None
    if not isinstance(fields, dict):
        raise ValueError("this is neither an event nor a record of a journal.")
    return fields


def parse(line: str | bytes, where: object) -> dict[str, Any]:
    """The fields of an event or a note. A `ValueError` says what is wrong with any other line."""
    fields = parse_object(line)
    if "event" not in fields and "record" not in fields:
        raise ValueError("this is neither an event nor a record of a journal.")
    if "record" in fields:
        if type(fields.get("format")) is int:
            checks.readable_format(str(where), fields["format"], FORMAT)
        _check_note(fields)
    elif str(fields["event"]) not in BUILT_IN_EVENTS and not {"fields", "repr"} & fields.keys():
        # If it was a step, leaving it out would shift all that follows.
        raise ValueError(
            f"the event {fields['event']!s:.60} is neither built in, nor written as a user's is."
        )
    return fields


def _check_note(note: Mapping[str, Any]) -> None:
    kind = str(note["record"])
    for name, expected in _NOTE_FIELDS.get(kind, {}).items():
        if name not in note:
            raise ValueError(f"this {kind} record has no {name}.")
        is_sound = isinstance(value := note[name], expected)
        if is_sound and name in ("parent", "position") and value is not None:
            is_sound = all(type(value.get(key)) is each for key, each in _POSITION.items())
        if not is_sound:
            raise ValueError(f"this {kind} record's {name} is malformed.")


def built_in_event(name: str, fields: Mapping[str, Any]) -> Event:
    """The event of a line. Events trust their maker, but a file may have been edited."""
    event = BUILT_IN_EVENTS[name](**fields)
    if type(event) is StepEnded:
        is_sound = type(event.seconds) in (int, float) and abs(float(event.seconds)) < 1e18
        is_sound &= all(type(each) is int and each >= 0 for each in event.counts.values())
    elif type(event) is events.BatchesSkipped:
        is_sound = type(event.steps) is int and event.steps > 0
    elif type(event) is Measured:
        is_sound = type(event.step) is int and type(event.lr) in (int, float, type(None))
    else:
        texts = [getattr(event, "cause", ""), getattr(event, "message", "")]
        texts += [*getattr(event, "kinds", ()), *getattr(event, "names", ())]
        texts += getattr(event, "lacks", ())
        is_sound = all(type(text) is str for text in texts)
    if not is_sound:
        raise TypeError("a field has the wrong type")
    return event
